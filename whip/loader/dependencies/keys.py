"""The keys of a `reads` mapping. A key is a file's path or glob, or one of these prefixes followed by a name."""

from collections.abc import Mapping

DATABASE = "database: "
DESCRIPTION = "description: "
"""The docstring of a tool ("module:function") that an agent's model was shown."""
DOTENV = "dotenv: "
"""The values in a `.env` file, without credentials."""
EXISTS = "exists: "
LISTING = "listing: "
MODEL_OVERRIDE = "model override: "
"""A model that code called through an SDK, and what `--model` replaced it with. Only a `LoadedProgram` can check it."""
PACKAGE = "package: "
"""The versions of the distribution that provides a top-level module, and of its requirements."""
SERVED_MODEL = "served model: "
"""A configured model and the id that its server reported. Only a new response can show that it has changed."""
SUBPROCESS = "subprocess: "
SYSTEM_FILE = "system file: "
"""A file of the operating system or of the user's account that a library opened, such as a certificate bundle."""
VARIABLE = "environment: "
WRITTEN = "written: "
"""A project file that a subprocess wrote. It is state, so receipts exclude it."""

NAMED_VARIABLES = f"{VARIABLE}*"
"""The environment variables that the project's code names. It stands for reads that cannot be attributed to one."""
PROJECT_FILES = f"{SUBPROCESS}project files"

CONSTANT = "seen"
"""The hash of a `MODEL_OVERRIDE`, `SERVED_MODEL` or `WRITTEN` key, whose name is its whole content."""
DIRECTORY = "directory"
"""The hash of an `EXISTS` key for a directory."""

_HOST_PREFIXES = (
    *(DATABASE, DESCRIPTION, DOTENV, MODEL_OVERRIDE, PACKAGE, SERVED_MODEL),
    *(SUBPROCESS, SYSTEM_FILE, VARIABLE, WRITTEN),
)
_PREFIXES = frozenset({*_HOST_PREFIXES, EXISTS, LISTING})
_LABELS = {
    DATABASE: "database `{}`",
    DESCRIPTION: "the description of `{}`",
    DOTENV: "a value in `{}`",
    EXISTS: "the existence of `{}`",
    LISTING: "the listing of `{}`",
    PACKAGE: "package `{}`",
    VARIABLE: "environment variable `{}`",
}


def split_key(key: str) -> tuple[str, str]:
    """Return the prefix of `key`, which is empty for a path or a glob, and the rest."""
    kind, separator, name = key.partition(": ")
    return (kind + separator, name) if kind + separator in _PREFIXES else ("", key)


def build_served_model_reads(alias: str, served_id: str) -> dict[str, str]:
    """Return a dependency entry that records that the server answered for the model `alias` with the model `served_id`.

    Return {} if `served_id` is empty, because the server reported none.
    """
    return {f"{SERVED_MODEL}{alias} -> {served_id}": CONSTANT} if served_id else {}


def parse_served_model(key: str) -> tuple[str, str]:
    """Return the alias and the served id of a `SERVED_MODEL` key."""
    alias, _, served_id = key.removeprefix(SERVED_MODEL).partition(" -> ")
    return alias, served_id


def format_model_override(api: str, model_id: str, override_digest: str) -> str:
    """Return the dependency key that records which model override applied to a call of `model_id` through `api`.

    `override_digest` is the hash of the replacing model's settings, or empty if `model_id` was not replaced.
    """
    return f"{MODEL_OVERRIDE}{api} {model_id} -> {override_digest}"


def parse_model_override(key: str) -> tuple[str, str]:
    """Return the API and the requested model id of a `MODEL_OVERRIDE` key."""
    api, _, model_id = key.removeprefix(MODEL_OVERRIDE).rpartition(" -> ")[0].partition(" ")
    return api, model_id


def describe_key(key: str) -> str:
    """Return `key` as a noun phrase for messages, such as "environment variable `MODE`"."""
    if key == PROJECT_FILES:
        return "a project file that a subprocess may read"
    if key == NAMED_VARIABLES:
        return "an environment variable that the project's code names"
    if key.startswith(MODEL_OVERRIDE):
        return f"model `{parse_model_override(key)[1]}`"
    prefix, name = split_key(key)
    return _LABELS.get(prefix, "file `{}`").format(name)


def select_portable_reads(reads: Mapping[str, str]) -> dict[str, str]:
    """Return the `reads` that must be equal in CI and in production, and that a receipt therefore binds."""
    return {key: digest for key, digest in reads.items() if not key.startswith(_HOST_PREFIXES) and digest != DIRECTORY}
