"""Decodes a TOML file into a msgspec schema, with errors that name the line and the cause.

No message quotes a value, because any value could be a password.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec
from msgspec import Struct

from whip.errors import WhipError, suggest_name

MAX_BYTES = 1024 * 1024

type KeyPath = tuple[str | int, ...]
_TYPE_NAMES = {str: "text", bool: "a boolean", int: "a number", float: "a number", list: "a list", dict: "a table"}
_API_KEY = r"\bsk-(?=[\w-]*\d)[\w-]{20,}"
_KEY_HINT = 'keep it in an environment variable, and name that under [models.NAME]: api_key_env = "OPENAI_API_KEY"'


class TomlFile:
    """The text of the TOML file at `path`. A missing file is treated as empty."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = _read_text(path)

    def decode_as[T: Struct](self, schema: type[T]) -> T:
        """Parse the file and convert it to `schema`.

        Each field of `schema` is a Struct, a list of Structs, or `Annotated[type, "what an error says is expected"]`.
        """
        values = _parse_toml(self._path, self._text) if self._text else {}
        self._validate_value(values, schema, ())
        return msgspec.convert(values, schema)

    def build_error(self, key_path: KeyPath, message: str, hint: str | None = None) -> WhipError:
        """Return an error whose `message` is prefixed with the file and the line of `key_path`."""
        return WhipError(f"{self._path}:{_find_line(self._text, key_path)}: {message}", hint)

    def _validate_value(self, value: object, annotation: Any, key_path: KeyPath) -> None:
        name = format_key(key_path)
        if isinstance(annotation, type):
            if not isinstance(value, dict):
                raise self._build_type_error(key_path, value, f"a table, written [{name}]")
            field_types = {field.name: field.type for field in msgspec.structs.fields(annotation)}
            for key, item in value.items():
                if key not in field_types:
                    raise self._build_unknown_key_error(key_path, key, list(field_types))
                self._validate_value(item, field_types[key], (*key_path, key))
        elif get_origin(annotation) is list:
            if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
                raise self._build_type_error(key_path, value, f"a list of tables, each written [[{name}]]")
            for index, item in enumerate(value):
                self._validate_value(item, get_args(annotation)[0], (*key_path, index))
        else:
            try:
                msgspec.convert(value, annotation)
            except msgspec.ValidationError:
                raise self._build_type_error(key_path, value, get_args(annotation)[-1]) from None

    def _build_type_error(self, key_path: KeyPath, value: object, expected: str) -> WhipError:
        name, actual = format_key(key_path), _TYPE_NAMES.get(type(value), "a date")
        if isinstance(value, str) and (not value.strip() or "\0" in value):
            return self.build_error(key_path, f"`{name}` is blank or contains a NUL", "remove it, or give it a value")
        # A value of the expected type violates a constraint, such as a range, which `expected` already states.
        suffix = "" if actual.removeprefix("a ") in expected.split() else f", not {actual}"
        return self.build_error(key_path, f"`{name}` must be {expected}{suffix}")

    def _build_unknown_key_error(self, table_path: KeyPath, key: str, valid_keys: Sequence[str]) -> WhipError:
        key_path = (*table_path, key)
        if re.search(r"(?i)(api_?key|token|secret|password)$", key):
            return self.build_error(key_path, f"`{format_key(key_path)}` would put a key in a file", _KEY_HINT)
        if key in ("program", "store", "pins"):
            hint = f"`{key}` goes above the first [table]"
        else:
            hint = suggest_name(key, valid_keys) or f"the keys here are {', '.join(valid_keys)}"
        return self.build_error(key_path, f"unknown key `{format_key(key_path)}`", hint)


def format_key(key_path: KeyPath) -> str:
    """Return the dotted name of `key_path`, without list indexes."""
    return ".".join(part for part in key_path if isinstance(part, str))


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise WhipError(f"{path} is larger than {MAX_BYTES:,} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except UnicodeDecodeError:
        raise WhipError(f"{path} is not UTF-8 text", "save it as UTF-8") from None
    except OSError as error:
        raise WhipError(f"cannot read {path}: {error.strerror}") from None
    if match := re.search(_API_KEY, text):
        line = text.count("\n", 0, match.start()) + 1
        raise WhipError(f"{path}:{line}: this line holds what looks like an API key", _KEY_HINT)
    return text


def _parse_toml(path: Path, text: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        character, hint = error.doc[error.pos : error.pos + 1], None
        if not character.isascii() and not character.isprintable():
            hint = f"there is an invisible character there, U+{ord(character):04X}: type the line again"
        elif error.msg == "Invalid value":
            hint = 'TOML needs text in straight quotes, as in pins = "pins", and true or false in lower case'
        raise WhipError(f"{path}:{error.lineno}:{error.colno}: not valid TOML: {error.msg}", hint) from None
    except RecursionError:
        raise WhipError(f"{path}: its lists or tables nest too deeply") from None
    except ValueError as error:  # An integer with more digits than Python converts.
        raise WhipError(f"{path}: not valid TOML: {error}") from None


def _find_line(text: str, key_path: KeyPath) -> int:
    """Return the first line whose key shares the longest prefix with `key_path`. tomllib reports no positions."""

    def count_common_parts(entry: tuple[int, KeyPath]) -> int:
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(entry[1], key_path, strict=False))))

    return max(_iter_line_keys(text), key=count_common_parts, default=(1, ()))[0]


def _iter_line_keys(text: str) -> Iterator[tuple[int, KeyPath]]:
    """Yield (line number, full key path) for each table header and assignment in `text`."""
    table_path: KeyPath = ()
    array_indexes: dict[KeyPath, int] = {}
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"""\s*(\[{0,2})([\w.\-"' \t]+)[\]=]""", line):
            brackets, parts = match[1], tuple(part.strip(" \t\"'") for part in match[2].split("."))
            if brackets == "[[":
                array_indexes[parts] = array_indexes.get(parts, -1) + 1
                table_path = (*parts, array_indexes[parts])
            elif brackets:
                table_path = parts
            yield line_number, table_path if brackets else (*table_path, *parts)
