"""Validates plain data against value types, and parses and formats times and durations."""

import re
from collections.abc import Callable
from functools import lru_cache
from math import isfinite
from typing import TYPE_CHECKING

import msgspec

from whip.errors import WhipError, suggest_name
from whip.schema.types import (
    Choice,
    ClassType,
    Json,
    ListType,
    MapType,
    OmittableType,
    OptionalType,
    Scalar,
    SumType,
    Type,
    get_variant_names,
)

if TYPE_CHECKING:
    from datetime import datetime

MAX_PAYLOAD_BYTES = 16 * 1024 * 1024  # The maximum JSON size of a value that a run receives or records.
MAX_DEPTH = 100  # The maximum nesting depth of lists, maps and records in one value.
MIN_INT, MAX_INT = -(2**63), 2**63 - 1

UNIT_MILLIS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_NUMBER = r"(\d{1,18}(?:\.\d{1,9})?)"
_DURATION = f"(-?)(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?(?:{_NUMBER}ms)?"
_ISO_DURATION = rf"(-?)P(?:{_NUMBER}W)?(?:{_NUMBER}D)?(?:T(?=\d)(?:{_NUMBER}H)?(?:{_NUMBER}M)?(?:{_NUMBER}S)?)?"
_ISO_UNIT_MILLIS = (604_800_000, 86_400_000, 3_600_000, 60_000, 1000)

type _Validator = Callable[[Json, int], Json]  # Takes a value and its nesting depth; returns the normalized value.


class InvalidValueError(WhipError):
    """Raised for a value that does not match its type. `path` is the keys and indexes of the invalid part."""

    def __init__(self, problem: str, path: tuple[str | int, ...] = (), hint: str | None = None) -> None:
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{_truncate_text(step)}" for step in path)
        location = steps.removeprefix(".")
        super().__init__(f"{location}: {problem}" if location else problem, hint)
        self.problem = problem
        self.path = path

    def prepend_path(self, *steps: str | int) -> InvalidValueError:
        """Return a copy of this error with `steps` prepended to `path`."""
        return InvalidValueError(self.problem, (*steps, *self.path), self.hint)


@lru_cache(maxsize=4096)
def get_validator(type: Type) -> Callable[[Json], Json]:
    """Return a function that validates a value against `type` and normalizes it, or raises `InvalidValueError`."""
    validate_value = _compile_type(type)
    return lambda value: validate_value(value, 0)


def check_size(value: Json) -> None:
    """Raise `InvalidValueError` if the JSON encoding of `value` exceeds `MAX_PAYLOAD_BYTES`."""
    size = len(msgspec.json.encode(value))
    if size > MAX_PAYLOAD_BYTES:
        raise InvalidValueError(f"the value takes {size:,} bytes, and the limit is {MAX_PAYLOAD_BYTES:,}")


def format_type(type: Type) -> str:
    """Format `type` in `.whip` syntax."""
    match type:
        case Scalar(name):
            return name
        case ListType(item):
            return f"{_format_operand(item)}[]"
        case OptionalType(inner):
            return f"{_format_operand(inner)}?"
        case MapType(item):
            return f"map<{format_type(item)}>"
        case Choice(values, "agent"):
            return f"AgentRef<{' | '.join(map(str, values))}>"
        case Choice(values, _, name):
            return name or " | ".join(map(render_json, values))
        case ClassType() if not type.name:
            return "{ " + "  ".join(f"{name} {format_type(field.type)}" for name, field in type.fields.items()) + " }"
    return type.name


def render_value(value: Json) -> str:
    """Return the text that `{{ value }}` inserts: a string unchanged, and any other value as JSON."""
    return value if isinstance(value, str) else render_json(value)


@lru_cache(maxsize=1024)
def parse_duration(text: str) -> int:
    """Parse a duration such as `30s`, `1h30m` or `PT30S` into milliseconds."""
    iso = "P" in text
    match = re.fullmatch(_ISO_DURATION if iso else _DURATION, text, re.ASCII)
    if match is None or not any(match.groups()[1:]):
        raise _build_mismatch_error('a duration such as "30s"', text)
    sign, *amounts = match.groups()
    units = _ISO_UNIT_MILLIS if iso else UNIT_MILLIS.values()
    millis = sum(
        round(float(n) * unit) if "." in n else int(n) * unit for n, unit in zip(amounts, units, strict=True) if n
    )
    if millis > MAX_INT // 1024:  # Adding the duration to any time must not overflow.
        raise InvalidValueError(f"the duration {_format_value(text)} is too long")
    return -millis if sign else millis


def format_duration(millis: int) -> str:
    """Format `millis` in the largest unit that divides it exactly."""
    if millis == 0:
        return "0s"
    return next(f"{millis // size}{unit}" for unit, size in UNIT_MILLIS.items() if millis % size == 0)


def parse_time(text: str) -> int:
    """Parse an ISO-8601 time with a UTC offset into milliseconds since the Unix epoch."""
    return round(_parse_datetime(text).timestamp() * 1000)


def shift_time(text: str, millis: int) -> str:
    """Add `millis` to the ISO-8601 time `text`, keeping its UTC offset."""
    from datetime import timedelta

    try:
        shifted = _parse_datetime(text) + timedelta(milliseconds=millis)
    except OverflowError:
        message = f"{format_duration(millis)} after {_format_value(text)} is not within the years 1 to 9999"
        raise InvalidValueError(message) from None
    timespec = "auto" if shifted.microsecond % 1000 or not shifted.microsecond else "milliseconds"
    formatted = shifted.isoformat(timespec=timespec)
    return formatted.replace("+00:00", "Z") if text.endswith(("Z", "z")) else formatted


def _parse_datetime(text: str) -> datetime:
    from datetime import datetime

    try:
        parsed = datetime.fromisoformat(str.upper(text))
    except TypeError, ValueError:  # TypeError: `text` comes from a field that is null at run time.
        parsed = None
    if parsed is None or parsed.tzinfo is None:
        raise _build_mismatch_error('a time with an offset, such as "2027-01-31T09:00:00Z"', text)
    return parsed


def render_json(value: Json) -> str:
    return msgspec.json.encode(value).decode()


def _format_operand(type: Type) -> str:
    is_union = isinstance(type, Choice) and type.kind == "literal" and len(type.values) > 1
    return f"({format_type(type)})" if is_union else format_type(type)


def _truncate_text(text: str) -> str:
    truncated = text if len(text) <= 60 else f"{text[:57]}…"
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in truncated)


def _format_value(value: Json) -> str:
    if isinstance(value, str):
        return f'"{_truncate_text(value)}"'
    if isinstance(value, int) and not MIN_INT <= value <= MAX_INT:
        return "a number that does not fit in 64 bits"
    if isinstance(value, float):
        return str(value)
    if value is None or isinstance(value, int):
        return render_json(value)
    if isinstance(value, dict):
        return "an object"
    return "a list" if isinstance(value, list | tuple) else f"a Python {type(value).__name__}"


def _build_mismatch_error(expected: str, value: Json) -> InvalidValueError:
    return InvalidValueError(f"expected {expected}, got {_format_value(value)}")


def _build_depth_error() -> InvalidValueError:
    return InvalidValueError(f"the value nests more than {MAX_DEPTH} levels deep")


def _locate_error(error: InvalidValueError, step: str | int) -> InvalidValueError:
    return error if error.problem.startswith("the value nests") else error.prepend_path(step)


def _validate_string(value: Json, depth: int) -> str:
    if not isinstance(value, str):
        raise _build_mismatch_error("a string", value)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidValueError("the text holds half of a surrogate pair, which is no character") from None
    return value if type(value) is str else str.__str__(value)


def _validate_int(value: Json, depth: int) -> int:
    if type(value) is int and MIN_INT <= value <= MAX_INT:
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:  # In JSON, 3.0 and 3 are equal.
        return int(value)
    raise _build_mismatch_error("an int", value)


def _validate_float(value: Json, depth: int) -> float:
    if (isinstance(value, float) and isfinite(value)) or (type(value) is int and abs(value) < 1e308):
        return float(value) + 0.0  # Normalizes -0.0 to 0.0, so equal values have equal encodings.
    raise _build_mismatch_error("a number", value)


def _validate_bool(value: Json, depth: int) -> bool:
    if type(value) is not bool:
        raise _build_mismatch_error("true or false", value)
    return value


def _validate_null(value: Json, depth: int) -> None:
    if value is not None:
        raise _build_mismatch_error("null", value)


def _validate_time(value: Json, depth: int) -> str:
    if not isinstance(value, str):
        raise _build_mismatch_error("a time", value)
    _parse_datetime(_validate_string(value, depth))
    return value


def _validate_duration(value: Json, depth: int) -> str:
    if not isinstance(value, str):
        raise _build_mismatch_error('a duration such as "30s"', value)
    parse_duration(value)
    return value


def _validate_any(value: Json, depth: int) -> Json:
    if value is None or type(value) is bool:
        return value
    if isinstance(value, str):
        return _validate_string(value, depth)
    if isinstance(value, float):
        return _validate_float(value, depth)
    if isinstance(value, int):
        return _validate_int(value, depth)
    if isinstance(value, dict):
        return _validate_any_map(value, depth)
    if isinstance(value, list | tuple):
        return _validate_any_list(value, depth)
    raise _build_mismatch_error("JSON data", value)


def _compile_list(validate_item: _Validator) -> _Validator:
    def validate_value(value: Json, depth: int) -> Json:
        if not isinstance(value, list | tuple):
            raise _build_mismatch_error("a list", value)
        if depth >= MAX_DEPTH:
            raise _build_depth_error()
        items: list[Json] = []
        try:
            for element in value:
                items.append(validate_item(element, depth + 1))  # On error, `len(items)` is the index.
        except InvalidValueError as error:
            raise _locate_error(error, len(items)) from None
        return items

    return validate_value


def _compile_map(validate_item: _Validator) -> _Validator:
    def validate_value(value: Json, depth: int) -> Json:
        if not isinstance(value, dict):
            raise _build_mismatch_error("an object", value)
        if depth >= MAX_DEPTH:
            raise _build_depth_error()
        entries = {}
        for key, element in value.items():
            if not isinstance(key, str):
                raise _build_mismatch_error("keys that are strings", key)
            try:
                entries[_validate_string(key, depth)] = validate_item(element, depth + 1)
            except InvalidValueError as error:
                raise _locate_error(error, key) from None
        return entries

    return validate_value


def _compile_choice(choice: Choice) -> _Validator:
    values, members = choice.values, choice.members

    def validate_value(value: Json, depth: int) -> Json:
        if isinstance(value, str | int) and (type(value), value) in members:
            return value
        remainder = [f"{len(values) - 8} others"] if len(values) > 8 else []
        *others, last = [*map(_format_value, values[:8]), *remainder]
        names = [option for option in values if isinstance(option, str)]
        hint = suggest_name(value[:100], names) if isinstance(value, str) else None
        expected = f"{', '.join(others)} or {last}" if others else last
        raise InvalidValueError(f"expected {expected}, got {_format_value(value)}", hint=hint)

    return validate_value


def _compile_record(type: ClassType, tag: str = "") -> _Validator:
    """Return a validator for `type` that also keeps the key `tag`. Fields compile lazily to allow recursive types."""
    fields: list[tuple[str, _Validator, bool, tuple[str, str] | None]] = []
    field_names = {*type.fields, tag} if tag else set(type.fields)

    def validate_value(value: Json, depth: int) -> Json:
        nonlocal fields
        if not isinstance(value, dict):
            raise _build_mismatch_error(f"an object ({format_type(type)})", value)
        if depth >= MAX_DEPTH:
            raise _build_depth_error()
        if not field_names.issuperset(value):
            key = str(next(key for key in value if key not in field_names))
            raise InvalidValueError(f"not a field of {format_type(type)}", (key,), suggest_name(key[:100], field_names))
        if not fields:
            fields = [
                (n, _compile_type(f.type), isinstance(f.type, OptionalType), f.when) for n, f in type.fields.items()
            ]
        record = {tag: value[tag]} if tag else {}
        for name, validate_field, optional, when in fields:
            field_value = value.get(name)
            if field_value is None and (optional or (when and value.get(when[0]) != when[1])):
                declared = type.fields[name].type
                if not (isinstance(declared, OmittableType) and declared.is_omitted(value, name)):
                    record[name] = None
            elif field_value is None and name not in value:
                condition = f", which is required when {when[0]} is {_format_value(when[1])}" if when else ""
                raise InvalidValueError(f"missing; expected {format_type(type.fields[name].type)}{condition}", (name,))
            else:
                try:
                    record[name] = validate_field(field_value, depth + 1)
                except InvalidValueError as error:
                    raise _locate_error(error, name) from None
        return record

    return validate_value


def _compile_sum(type: SumType) -> _Validator:
    validate_variant = _compile_choice(get_variant_names(type))
    payloads = {name: _compile_record(payload, "variant") for name, payload in type.variants.items()}

    def validate_value(value: Json, depth: int) -> Json:
        if not isinstance(value, dict):
            raise _build_mismatch_error(f"an object with a `variant` ({type.name})", value)
        try:
            name = validate_variant(value.get("variant"), depth)
        except InvalidValueError as error:
            raise error.prepend_path("variant") from None
        return payloads[name](value, depth)

    return validate_value


_validate_any_list, _validate_any_map = _compile_list(_validate_any), _compile_map(_validate_any)
_SCALARS: dict[str, _Validator] = {
    "string": _validate_string, "int": _validate_int, "float": _validate_float, "bool": _validate_bool,
    "time": _validate_time, "duration": _validate_duration, "null": _validate_null, "any": _validate_any,
}  # fmt: skip


def _compile_type(type: Type) -> _Validator:
    match type:
        case Scalar(name):
            return _SCALARS[name]
        case ListType(item):
            return _compile_list(_compile_type(item))
        case MapType(item):
            return _compile_map(_compile_type(item))
        case OptionalType(inner):
            validate_inner = _compile_type(inner)
            return lambda value, depth: None if value is None else validate_inner(value, depth)
        case Choice():
            return _compile_choice(type)
        case ClassType():
            return _compile_record(type)
    return _compile_sum(type)
