"""Removes secrets, the values of credentials in the environment and in `.env` files, from stored and displayed data.

The secrets belong to the process, as its environment does. `read_settings` registers each project's `.env` files.
"""

import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct

from whip.config.models import ModelSettings

REDACTED = "[redacted]"

# Local servers take placeholder keys such as "none" or "postgres". Redacting those would corrupt ordinary text.
KEY_PATTERN = r"""(?x)(?<![\w-])(?:
    (?:sk|xai|pplx|glpat|xox[abeprs])-(?=[\w-]*[0-9])(?=[\w-]*[A-Za-z0-9]{12})[\w-]{20,}
    | (?:[sr]k_(?:live|test)|whsec|gh[opsur]|github_pat|hf|gsk|npm|shpat)_(?=\w*[0-9A-Z])\w{20,}
    | A[KS]IA[A-Z0-9]{16}\b | AIza[\w-]{35} | SG\.[\w-]{22}\.[\w-]{43}
    | eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}
    | (?<=Bearer\ )(?=[\w.~+/-]*[0-9])[\w.~+/-]{20,}=*
    | -----BEGIN\ [A-Z\ ]*PRIVATE\ KEY-----(?:[^-]|-(?!----))*(?:-----END\ [A-Z\ ]*PRIVATE\ KEY-----)?
)"""
"""Matches the formats of well-known credentials."""

_MIN_KEY_LENGTH = 8
_PLACEHOLDERS = frozenset({"not-needed", "lm-studio", "placeholder", "anything", "whatever", "not needed"})
_WORD_OR_NUMBER = re.compile(r"[A-Za-z][a-z]{0,11}|[\d.]{1,11}")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/]+)@")
_DOTENV_NAME = re.compile(r"(?!.*\.(example|sample|template|dist)$)(\.env(\..+)?|.+\.env)")
_DOTENV_CACHE_SECONDS = 0.25
_MAX_POLLED_PROJECTS = 8

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CREDENTIAL_WORDS = frozenset({"KEY", "KEYS", "TOKEN", "PAT", "PASS", "AUTH", "AUTHORIZATION", "BEARER", "COOKIE"})
_CREDENTIAL_SUFFIXES = (
    *("SECRET", "SECRETS", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS"),
    *("APIKEY", "ACCESSKEY", "SECRETKEY", "PRIVATEKEY", "TOKEN"),
)
# The last word of a name that describes a credential (`TOKEN_URL`), and a word that gives `KEY` another meaning.
_DESCRIPTIVE_WORDS = frozenset(
    [
        "FILE",
        "PATH",
        "DIR",
        "DIRECTORY",
        "SOCK",
        "URL",
        "URI",
        "ENDPOINT",
        "HOST",
        "PORT",
        "DOMAIN",
        "REGION",
        "NAME",
        "USER",
        "USERNAME",
        "EMAIL",
        "HEADER",
        "TYPE",
        "MODE",
        "METHOD",
        "PROVIDER",
        "PREFIX",
        "FIELD",
        "COLUMN",
        "ENV",
        "VERSION",
        "ENABLED",
        "REQUIRED",
        "LIMIT",
        "BUDGET",
        "COUNT",
        "LENGTH",
        "SIZE",
        "TTL",
        "TIMEOUT",
        "SECONDS",
        "RATE",
        "THRESHOLD",
        "SCORE",
        "PRICE",
        "COST",
        "FORMAT",
        "ALGORITHM",
        "SCOPE",
        "SCOPES",
        "ISSUER",
        "AUDIENCE",
    ]
)
_NON_CREDENTIAL_KEY = re.compile(
    r"(?:^|_)(?:SORT|PARTITION|PRIMARY|FOREIGN|CACHE|ROUTING|LOOKUP|GROUP|OBJECT|PROJECT|PUBLIC|GPG)_KEYS?$"
)


def is_credential_name(name: str) -> bool:
    """Return whether the environment variable `name` holds a credential: `SEARCH_API_KEY` does, `MAX_TOKENS` not."""
    words = [word.upper() for word in _NAME_WORD.findall(name)]
    if not words or words[-1] in _DESCRIPTIVE_WORDS or _NON_CREDENTIAL_KEY.search("_".join(words)):
        return False
    return (words[-1] == "PWD" and len(words) > 1) or any(
        word in _CREDENTIAL_WORDS or word.endswith(_CREDENTIAL_SUFFIXES) for word in words
    )


class _SecretCache:
    """The process's secrets. They are collected again when the environment or a `.env` file changes."""

    def __init__(self) -> None:
        self.values: list[str] = []
        self.encoded_values: list[bytes] = []
        """Each of `values` as it appears inside a JSON string."""
        self._lock = threading.RLock()
        self._environment: dict[bytes, bytes] = {}
        self._key_variables: set[str] = set()
        self._roots: list[Path] = []
        self._dotenv_files: dict[Path, tuple[object, list[tuple[str, str]]]] = {}
        """The (stat signature, variables) of each file that has been read."""
        self._expires_at = 0.0

    def add_project(self, root: Path, key_variables: Iterable[str]) -> None:
        with self._lock:
            self._roots = [*(other for other in self._roots if other != root), root][-_MAX_POLLED_PROJECTS:]
            self._key_variables.update(key_variables)
            self._expires_at = 0.0

    def refresh_values(self) -> None:
        # Iterating `os.environ` decodes every variable, which costs more than a commit. Its dict compares at once.
        environment: dict[bytes, bytes] = vars(os.environ)["_data"]
        if environment == self._environment and time.monotonic() < self._expires_at:
            return
        with self._lock:
            snapshot = environment.copy()
            if self._read_dotenv_files() or snapshot != self._environment or not self._expires_at:
                variables = [(os.fsdecode(name), os.fsdecode(value)) for name, value in snapshot.items()]
                variables += [variable for _, entries in self._dotenv_files.values() for variable in entries]
                secrets = {secret for name, value in variables for secret in self._iter_secrets(name, value.strip())}
                self.values = sorted({form for secret in secrets for form in _list_forms(secret)}, key=len)[::-1]
                self.encoded_values = [_encode(value)[1:-1] for value in self.values]
            self._environment, self._expires_at = snapshot, time.monotonic() + _DOTENV_CACHE_SECONDS

    def _iter_secrets(self, name: str, value: str) -> Iterator[str]:
        if (
            name in self._key_variables
            or (name == "WHIP_STORE" and "://" in value)
            or (is_credential_name(name) and not (_WORD_OR_NUMBER.fullmatch(value) or _is_existing_path(value)))
        ):
            yield value
        for password in _URL_PASSWORD.findall(value):
            if not _WORD_OR_NUMBER.fullmatch(password):
                yield from (password, unquote(password))

    def _read_dotenv_files(self) -> bool:
        """Read the `.env` files that are new or changed, and return whether there were any."""
        paths = {parent / ".env" for root in self._roots for parent in root.parents}
        for root in self._roots:
            with suppress(OSError):
                paths.update(path for path in root.iterdir() if _DOTENV_NAME.fullmatch(path.name))
        has_changed = False
        for path in filter(os.path.isfile, paths):
            with suppress(OSError):
                stat = path.stat()
                signature = (stat.st_mtime_ns, stat.st_size)
                if path not in self._dotenv_files or self._dotenv_files[path][0] != signature:
                    self._dotenv_files[path], has_changed = (signature, _parse_dotenv(path)), True
        return has_changed


def _is_existing_path(value: str) -> bool:
    return value.startswith("/") and os.path.exists(value)  # noqa: PTH110 (never raises)


def _parse_dotenv(path: Path) -> list[tuple[str, str]]:
    from dotenv.parser import parse_stream

    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return [(entry.key, entry.value) for entry in parse_stream(stream) if entry.key and entry.value]


def _list_forms(secret: str) -> list[str]:
    """Return `secret` as written, and as an error message may quote it: in a URL, in JSON or in a `repr`."""
    secret = secret.encode(errors="replace").decode()
    if len(secret) < _MIN_KEY_LENGTH or secret in _PLACEHOLDERS:
        return []
    return [secret, quote(secret), quote(secret, safe=""), _encode(secret)[1:-1].decode(), repr(secret)[1:-1]]


_encode = msgspec.json.Encoder().encode
_cache = _SecretCache()


def register_project(root: Path, models: Iterable[ModelSettings]) -> None:
    """Treat the keys of `models`, and the credentials in the `.env` files in and above `root`, as secrets."""
    _cache.add_project(root, (model.api_key_env for model in models if model.api_key_env))


def redact_secrets[T](value: T) -> T:
    """Return `value` (text, JSON data, or a Struct such as an event or a request) with each secret redacted.

    If it contains no secret, `value` itself is returned. The log stores `redact_secrets(event)` for each event.
    """
    _cache.refresh_values()
    if not _cache.values or not (isinstance(value, str) or contains_secret(_encode(value))):
        return value
    redacted: T = redact_json(value, _cache.values)
    return redacted


def contains_secret(encoded_json: bytes) -> bool:
    _cache.refresh_values()
    return any(map(encoded_json.__contains__, _cache.encoded_values))


class HasModels(Protocol):
    @property
    def models(self) -> Mapping[str, ModelSettings]: ...


def redact_text(text: str, settings: HasModels) -> str:
    """Replace each secret in `text`, including the API keys of `settings`, with `REDACTED`."""
    return replace_secrets(text, list_secrets(settings.models.values()))


def list_secrets(models: Iterable[ModelSettings] = ()) -> list[str]:
    """Return all secrets and the keys of `models`, longest first so that one containing another is redacted whole."""
    _cache.refresh_values()
    keys = {os.environ.get(model.api_key_env, "").strip() for model in models if model.api_key_env}
    if forms := [form for key in keys.difference(_cache.values) for form in _list_forms(key)]:
        return sorted({*forms, *_cache.values}, key=len, reverse=True)
    return _cache.values


def replace_secrets(text: str, keys: Iterable[str]) -> str:
    for key in keys:
        text = text.replace(key, REDACTED)
    return text


def redact_json(data: Any, keys: Sequence[str]) -> Any:
    """Return `data`, which is JSON data that may contain Structs and tuples, with `keys` redacted from every string."""
    if not keys:
        return data
    if isinstance(data, str):
        return replace_secrets(data, keys)
    if isinstance(data, dict):
        return {redact_json(name, keys): redact_json(value, keys) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(redact_json(item, keys) for item in data)
    if isinstance(data, Struct):
        return msgspec.structs.replace(data, **redact_json(msgspec.structs.asdict(data), keys))
    return data
