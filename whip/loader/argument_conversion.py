"""Converts a tool call's JSON arguments to the types that the Python function's annotations declare."""

import sys
from collections.abc import Callable
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any, get_type_hints

import msgspec

from whip.schema.types import (
    BOOL,
    DURATION,
    FLOAT,
    INT,
    STRING,
    ClassType,
    Json,
    ListType,
    MapType,
    OptionalType,
    Type,
)
from whip.schema.validation import parse_duration

_PRIMITIVE_TYPES: dict[Type, object] = {STRING: str, INT: int, FLOAT: float, BOOL: bool}


def resolve_annotation(function: Callable[..., Any], annotation: object) -> Any:
    """Evaluate `annotation` in the globals of `function`. Return `Any` on failure, as for a TYPE_CHECKING import."""
    namespace = getattr(function, "__globals__", None) or getattr(sys.modules.get(function.__module__), "__dict__", {})
    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return get_type_hints(holder, namespace, {}, include_extras=True)["value"]
    except Exception:
        return Any


def build_converter(annotation: Any, declared_type: Type) -> Callable[[Json], Any] | None:
    """Return a converter from JSON to `annotation`, or None if none is needed. It raises ValueError on a mismatch."""
    if declared_type in _PRIMITIVE_TYPES and annotation in (Any, _PRIMITIVE_TYPES[declared_type]):
        return None
    if annotation in (Any, dict, list):
        return _copy_json

    def convert_value(value: Json) -> Any:
        try:
            try:
                return msgspec.convert(_copy_json(value), annotation, strict=False, dec_hook=_decode_custom_type)
            except msgspec.ValidationError:
                return msgspec.convert(
                    _convert_durations_to_iso(_copy_json(value), declared_type),
                    annotation,
                    dec_hook=_decode_custom_type,
                )
        except NameError, NotImplementedError, TypeError:  # `annotation` has no JSON conversion, such as a Protocol.
            return _copy_json(value)

    return convert_value


def _copy_json(value: Json) -> Json:
    """Deep-copy `value`. It is shared with the run's facts, which a tool must not be able to mutate."""
    return msgspec.json.decode(msgspec.json.encode(value))


def _decode_custom_type(target_type: Any, value: Json) -> Any:
    if hasattr(target_type, "model_validate"):
        return target_type.model_validate(value)
    if isinstance(target_type, type) and issubclass(target_type, PurePath):
        return target_type(value)
    raise NotImplementedError


def _convert_durations_to_iso(value: Json, declared_type: Type) -> Json:
    """Rewrite the durations in `value` from whip's form (`30s`) to ISO 8601, which msgspec needs for `timedelta`."""
    match declared_type:
        case _ if value is None:
            return None
        case OptionalType(inner_type):
            return _convert_durations_to_iso(value, inner_type)
        case ListType(item_type):
            return [_convert_durations_to_iso(element, item_type) for element in value]
        case MapType(item_type):
            return {key: _convert_durations_to_iso(element, item_type) for key, element in value.items()}
        case ClassType():
            return {
                key: _convert_durations_to_iso(element, declared_type.fields[key].type)
                for key, element in value.items()
            }
    if declared_type == DURATION:
        millis = parse_duration(value)
        return f"{'-' * (millis < 0)}PT{abs(millis) / 1000:.3f}S"
    return value
