"""Validates the arguments of ready-made judges, and rejects those with which every run would pass."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from whip.errors import WhipError, format_install_hint
from whip.schema.types import Json

LABEL_KEY = "$expected"
_CONSTRAINING_KEYWORDS = frozenset({"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not"})
_ASSERTION = r"\$|\\[Zzb]|\(\?<?!"  # With one of these, a pattern can match "" and still reject other texts.


@dataclass(frozen=True)
class Label:
    """A reference to the field `path` of a case's `expected` value. As JSON it is `{LABEL_KEY: path}`."""

    path: str


class MissingValueError(LookupError):
    """Raised when a value has no field at the requested dotted path."""


def encode_argument(value: Any) -> Json:
    """Return `value` as JSON. A class becomes its JSON Schema."""
    match value:
        case Label(path):
            return {LABEL_KEY: str(path)}
        case dict():
            return {str(key): encode_argument(item) for key, item in value.items()}
        case list() | tuple():
            return [*map(encode_argument, value)]
        case type():
            return value.model_json_schema() if hasattr(value, "model_json_schema") else msgspec.json.schema(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    return msgspec.json.decode(msgspec.json.encode(value, order="deterministic"))


def iter_label_paths(value: Json) -> Iterator[str]:
    if isinstance(value, dict) and LABEL_KEY in value:
        yield value[LABEL_KEY]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_label_paths(item)


def resolve_labels(value: Json, expected: Json) -> Json:
    """Replace each label reference in `value`. Raise `MissingValueError` if `expected` lacks one."""
    if isinstance(value, dict) and LABEL_KEY in value:
        path = f"expected.{value[LABEL_KEY]}".rstrip(".")
        return get_field({} if expected is None else {"expected": expected}, path)
    if isinstance(value, dict):
        return {key: resolve_labels(item, expected) for key, item in value.items()}
    return [resolve_labels(item, expected) for item in value] if isinstance(value, list) else value


def get_field(value: Json, path: str) -> Json:
    """Return the field of `value` at the dotted `path`, in which a number indexes a list."""
    for name in path.split("."):
        if isinstance(value, dict) and name in value:
            value = value[name]
        elif isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            raise MissingValueError(path)
    return value


def validate_arguments(judge: str, arguments: dict[str, Json]) -> None:
    """Raise `WhipError` for an invalid argument of `judge`. A label reference is validated once it is resolved."""
    for name, value in arguments.items():
        is_valid, expectation = _RULES[name]
        is_deferred = name not in ("of", "model", "criteria") and next(iter_label_paths(value), None) is not None
        if not is_deferred and not is_valid(value) and (judge, name, value) != ("rubric", "of", "messages"):
            raise WhipError(f"`{name}` of `{judge}` must be {expectation}; got {repr(value)[:200]}")


def get_schema_validator(definition: Json) -> Any:
    """Return a validator for the JSON Schema `definition`. It never fetches a remote `$ref`."""
    return _build_schema_validator(msgspec.json.encode(definition))


@lru_cache(maxsize=64)
def _build_schema_validator(encoded_definition: bytes) -> Any:
    definition = msgspec.json.decode(encoded_definition)
    try:
        from jsonschema import Draft202012Validator, SchemaError, validators
        from referencing import Registry
    except ImportError:
        raise WhipError("the judge `schema` needs jsonschema", format_install_hint("jsonschema")) from None
    validator = validators.validator_for(definition, Draft202012Validator)
    try:
        validator.check_schema(definition)
    except SchemaError as error:
        raise WhipError(f"`definition` of `schema` is not a JSON Schema: {error.message}") from None
    return validator(definition, registry=Registry(), format_checker=validator.FORMAT_CHECKER)


def _is_text(value: Json) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _is_text_list(value: Json) -> bool:
    return isinstance(value, list) and bool(value) and all(map(_is_text, value))


def _is_positive(value: Json) -> bool:
    return type(value) is int and value > 0


def _is_selective_pattern(value: Json) -> bool:
    try:
        return isinstance(value, str) and (not re.search(value, "") or bool(re.search(_ASSERTION, value)))
    except re.PatternError as error:
        raise WhipError(f"`pattern` of `regex` is not a regular expression: {error}") from None


def _is_selective_schema(value: Json) -> bool:
    return (
        isinstance(value, dict) and not _CONSTRAINING_KEYWORDS.isdisjoint(value) and bool(get_schema_validator(value))
    )


_FLAG: tuple[Callable[[Json], bool], str] = (lambda value: isinstance(value, bool), "true or false")
_RULES: dict[str, tuple[Callable[[Json], bool], str]] = {
    "tool": (_is_text, "the name of a tool"),
    "tools": (_is_text_list, "a list of one or more tool names"),
    "args": (lambda value: value is None or isinstance(value, dict), "a mapping of argument names to values"),
    "times": (lambda value: value is None or _is_positive(value), "a positive integer (for zero, use `not_called`)"),
    "limit": (_is_positive, "a positive integer"),
    "only": _FLAG,
    "ignore_case": _FLAG,
    "value": (lambda _: True, ""),
    "reference": (lambda _: True, ""),
    "text": (lambda value: _is_text(value) or _is_text_list(value), "a non-blank text or a list of them"),
    "pattern": (_is_selective_pattern, "a regular expression that does not match every text"),
    "definition": (_is_selective_schema, 'a JSON Schema with a "type", without which other types of value pass'),
    "criteria": (_is_text, "a non-blank text"),
    "model": (_is_text, "the name of a model in whip.toml"),
    "of": (
        lambda value: isinstance(value, str) and bool(re.fullmatch(r"reply|result(\.[^.]+)*", value)),
        '"result", a field such as "result.body", or "reply"',
    ),
}
