"""Converts what a Python function returns to plain JSON data."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import msgspec

from whip.config.redaction import redact_secrets
from whip.schema.types import ANY, Json
from whip.schema.validation import InvalidValueError, check_size, get_validator

_SCALAR_TYPES = frozenset({int, float, bool, type(None)})
_validate_json = get_validator(ANY)


def to_plain(value: Any) -> Json:
    """Convert `value` (a dataclass, Struct, pydantic model or similar) to dicts and lists.

    The result is a copy, so mutating `value` later cannot change a run.
    """
    if hasattr(value, "_asdict"):
        value = value._asdict()
    return msgspec.to_builtins(value, builtin_types=(bytes, bytearray), str_keys=True, enc_hook=encode_object)


def convert_result(result: Any) -> Json:
    """Return `result` as valid JSON data without secrets. Raise `InvalidValueError` if it cannot be recorded."""
    if type(result) in _SCALAR_TYPES:
        return _validate_json(result)
    value = _validate_json(result if type(result) is str else to_plain(result))
    check_size(value)
    return redact_secrets(value)


def encode_object(value: Any) -> Any:
    """The `enc_hook` for objects that msgspec does not know."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars.
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, PurePath | str):
        return str(value)
    raise InvalidValueError(
        f"a Python {type(value).__name__} is not plain data, a dataclass, a Struct or a pydantic model"
    )
