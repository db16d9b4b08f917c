"""Guesses which unrecorded source made two executions of the same code differ."""

import re

from whip.history.ids import encode_canonical
from whip.schema.types import Json

_SOURCES = (
    (r"\b[0-9a-f]{8}-?[0-9a-f]{4}-?4[0-9a-f]{3}-?[0-9a-f]{4}-?[0-9a-f]{12}\b", "a UUID", "whip.uuid4()"),
    (r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?|\d{4}-\d\d-\d\d|(?<!\.)\b[12]\d{9}(?:\.?\d+)?\b", "the time", "whip.now()"),
    (r"\b0\.\d{8,}", "a random number", "whip.random()"),
)


def suggest_recorded_call(recorded: Json, current: Json) -> str | None:
    """Return a hint to use whip's deterministic call, if `recorded` and `current` differ in a value such as a UUID."""
    old, new = encode_canonical(recorded).decode(), encode_canonical(current).decode()
    for pattern, description, call in _SOURCES:
        old_values, new_values = re.findall(pattern, old), re.findall(pattern, new)
        if old_values and new_values and old_values != new_values:
            return f"{description} differs between executions: use {call}"
    return None
