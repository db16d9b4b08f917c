"""Locates a project and builds its `Settings` from `whip.toml` and environment variables."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from whip.config.file_schema import CheckTable, OtelSettings, RedactionTable, RootTable, ToolTable
from whip.config.models import ModelSettings, parse_model_settings
from whip.config.postgres_url import parse_postgres_url
from whip.config.redaction import register_project
from whip.config.toml_reader import KeyPath, TomlFile, format_key
from whip.errors import WhipError

FILE_NAME = "whip.toml"


class ExecSettings(Struct, frozen=True):
    """Globs that are matched against a command as written in the program, before interpolation."""

    allow: tuple[str, ...] = ()
    repeatable: tuple[str, ...] = ()

    def allows_command(self, command: str) -> bool:
        return _matches_any_glob(command, self.allow)

    def is_repeatable(self, command: str) -> bool:
        return _matches_any_glob(command, self.repeatable)


class HttpSettings(Struct, frozen=True):
    """Globs for a request's URL without its query. One that starts with a method matches only that method."""

    repeatable: tuple[str, ...] = ()

    def is_repeatable(self, target: str) -> bool:
        """Return whether the request `target` ("METHOD URL") matches a `repeatable` glob."""
        return any(_matches_any_glob(text, self.repeatable) for text in (target, target.partition(" ")[2]))


class VersionSettings(Struct, frozen=True):
    files: tuple[str, ...] = ()


class Limits(Struct, frozen=True):
    """The maximum work that a run may do between two signals or timers, and its maximum size."""

    commits: int = 250_000
    model_calls: int = 1000
    logged_mb: int = 2000
    """Megabytes of events as JSON, counting a repeated value every time."""
    stored_mb: int = 500
    """Megabytes of all the run's events as stored, before compression. Signals and timers do not reset it."""


class ReleaseSettings(Struct, frozen=True):
    approvers: Path | None = None  # An allowed-signers file.
    publish: str | None = None  # A command, split by POSIX quoting.


class CheckSettings(Struct, frozen=True):
    """A user-defined command that prints findings for the gate."""

    id: str
    command: str  # Split by POSIX quoting.
    blocks: bool
    timeout: float  # Seconds.


class FlagSettings(Struct, frozen=True):
    exclude: tuple[str, ...] = ()


class Settings(Struct, frozen=True):
    """A project's validated settings. All paths are absolute."""

    root: Path
    store: str  # A path or a postgresql:// URL. It may contain a password, so display `store_label` instead.
    pins: Path
    program: Path | None = None
    models: dict[str, ModelSettings] = {}
    exec: ExecSettings = ExecSettings()
    http: HttpSettings = HttpSettings()
    version: VersionSettings = VersionSettings()
    limits: Limits = Limits()
    release: ReleaseSettings = ReleaseSettings()
    checks: tuple[CheckSettings, ...] = ()
    flags: FlagSettings = FlagSettings()
    otel: OtelSettings = OtelSettings()
    redaction: RedactionTable = RedactionTable()
    tools: dict[str, ToolTable] = {}

    @property
    def executable_tools(self) -> set[str]:
        """The names in `tools` that an experiment may execute."""
        return {name for name, table in self.tools.items() if table.repeatable or table.inline}

    @property
    def store_label(self) -> str:
        return f"postgresql://{parse_postgres_url(self.store).location}" if "://" in self.store else self.store

    def __repr__(self) -> str:
        return f"Settings(root={str(self.root)!r}, store={self.store_label!r})"


def find_settings(start: Path) -> Settings:
    """Return the settings of the nearest directory at or above `start` with a `whip.toml`, else the defaults."""
    start = start.resolve()
    if start.is_file():
        start = start.parent
    if not start.is_dir():
        raise WhipError(f"there is no directory {start}", "`whip init DIR` makes a new project")
    return read_settings(next((path for path in (start, *start.parents) if (path / FILE_NAME).exists()), start))


def read_settings(root: Path) -> Settings:
    """Return the settings of the project in `root`, without searching parent directories."""
    file = TomlFile(root / FILE_NAME)
    config = file.decode_as(RootTable)
    version_globs = _to_tuple(config.version.files)
    if any(glob.startswith(("/", "~")) for glob in version_globs):
        message = "`version.files` must be relative to the project"
        raise file.build_error(("version", "files"), message, "write them as prompts/*.txt")
    extra_allowed = filter(None, (glob.strip() for glob in os.environ.get("WHIP_EXEC_ALLOW", "").split(":")))
    approvers = os.environ.get("WHIP_APPROVERS", "").strip() or config.release.approvers
    settings = Settings(
        root=root,
        store=_resolve_store(file, root, config.store),
        pins=_resolve_path(root, config.pins or "pins"),
        program=_resolve_path(root, config.program) if config.program else None,
        models={name: _parse_model(file, name, table) for name, table in config.models.items()},
        exec=ExecSettings((*_to_tuple(config.exec.allow), *extra_allowed), _to_tuple(config.exec.repeatable)),
        http=HttpSettings(_to_tuple(config.http.repeatable)),
        version=VersionSettings(version_globs),
        limits=Limits(**{key: int(count) for key, count in asdict(config.limits).items() if count}),
        release=ReleaseSettings(
            _resolve_path(root, approvers) if approvers else None,
            _parse_command(file, ("release", "publish"), config.release.publish),
        ),
        checks=_parse_checks(file, config.checks),
        flags=FlagSettings(_to_tuple(config.flags.exclude)),
        otel=config.otel,
        redaction=config.redaction,
        tools=config.tools,
    )
    register_project(root, settings.models.values())
    return settings


def _to_tuple(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value


def _matches_any_glob(command: str, globs: tuple[str, ...]) -> bool:
    # `scripts/*` must not allow `scripts/../other`, so a glob must also match with the `DIR/../` segments removed.
    normalized, removed_count = command, 1
    while removed_count:
        normalized, removed_count = re.subn(r"(?<![^/\s'\"=])(?!\.\.?/)[^/\s'\"=]+/(\.?/)*\.\./", "", normalized)
    return any(fnmatchcase(command, glob) and ("../" in glob or fnmatchcase(normalized, glob)) for glob in globs)


def _resolve_path(root: Path, text: str) -> Path:
    return Path(os.path.normpath(root / os.path.expanduser(text)))  # noqa: PTH111 (Path's raises on an unknown user)


def resolve_store_address(root: Path, text: str) -> str | None:
    """Return `text` as a postgresql:// URL or as an absolute path under `root`, or None if it is neither."""
    scheme, is_url, address = text.partition("://")
    if is_url and scheme.lower() in ("postgres", "postgresql"):
        parse_postgres_url(text)
        return f"postgresql://{address}"
    has_credentials = re.search(r"(?i)\b(password|dbname|host)\s*=|^postgres(ql)?:|:[^/]*@", text)
    if is_url or has_credentials or text.strip() in ("", ":memory:"):
        return None
    return str(_resolve_path(root, text))


def _resolve_store(file: TomlFile, root: Path, configured: str | None) -> str:
    override = os.environ.get("WHIP_STORE", "").strip()
    if address := resolve_store_address(root, override or configured or ".whip/store.db"):
        return address
    message = "must be the path of a file or a postgresql:// URL"
    raise WhipError(f"WHIP_STORE {message}") if override else file.build_error(("store",), f"`store` {message}")


def _parse_model(file: TomlFile, name: str, table: object) -> ModelSettings:
    try:
        return parse_model_settings(name, table)
    except WhipError as error:
        quoted_keys = re.findall(r"`([\w-]+)", error.message)
        raise file.build_error(("models", name, *quoted_keys[:1]), error.message, error.hint) from None


def _parse_command(file: TomlFile, key_path: KeyPath, value: str | tuple[str, ...] | None) -> str | None:
    """Return `value`, a command line or a list of arguments, as a command line with POSIX quoting."""
    if value is None:
        return None
    import shlex

    command = value if isinstance(value, str) else shlex.join(value)
    try:
        if shlex.split(command):
            return command
    except ValueError as error:
        message = f"`{format_key(key_path)}` cannot be split into arguments: {str(error).lower()}"
        raise file.build_error(key_path, message) from None
    raise file.build_error(key_path, f"`{format_key(key_path)}` names no command")


def _parse_checks(file: TomlFile, tables: list[CheckTable]) -> tuple[CheckSettings, ...]:
    checks: dict[str, CheckSettings] = {}
    for index, table in enumerate(tables):
        command = _parse_command(file, ("checks", index, "command"), table.command)
        if command is None:
            hint = 'for example command = "python3 scripts/lint.py"'
            raise file.build_error(("checks", index), "a check needs a `command`", hint)
        name = table.id or table.check_id or table.name or command
        if name in checks:
            raise file.build_error(("checks", index), f"two checks are called `{name}`", "give each a unique `id`")
        checks[name] = CheckSettings(name, command, table.blocks, table.timeout)
    return tuple(checks.values())
