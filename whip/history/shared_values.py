"""Makes events share the items that they repeat, and reads events without visiting those items again.

Events that are decoded from a store or a pin share them already. Event data is never mutated, so sharing is safe.
"""

from collections.abc import Iterable, Iterator
from itertools import batched, chain, repeat
from typing import Any

import msgspec
from msgspec import Struct, structs

from whip.history import events as ev
from whip.history.text_overlap import count_common_prefix
from whip.schema.types import Json

_COMMITS_PER_TEXT = 16
_CONTEXT_LENGTH = 4096
_MAX_UNFILTERED_BYTES = 1 << 16
_encode = msgspec.json.Encoder().encode


def get_fields(struct: Struct) -> dict[str, Json]:
    """Return `msgspec.to_builtins(struct)` without copying the JSON data in the event or request `struct`."""
    nested = {
        name: value
        for name, value in structs.asdict(struct).items()
        if isinstance(value, dict | list | tuple | Struct) and value
    }
    fields: dict[str, Json] = msgspec.to_builtins(structs.replace(struct, **dict.fromkeys(nested, 0)))
    for name, value in nested.items():
        if isinstance(value, tuple):
            fields[name] = tuple([get_fields(item) if isinstance(item, Struct) else item for item in value])
        else:
            fields[name] = get_fields(value) if isinstance(value, Struct) else value
    return fields


def _get_subject(event: ev.Event) -> object:
    """Return a key that is equal for events that are likely to repeat each other's data."""
    if type(event) is ev.EffectRequested:
        return event.request.kind, event.request.target
    return type(event), getattr(event, "name", "")


class ValueInterner:
    def __init__(self) -> None:
        self._previous: dict[object, Json] = {}

    def intern_event(self, event: ev.Event) -> ev.Event:
        """Return a copy of `event` that saves memory by sharing equal values with the previous similar event.

        Events are similar if their `_get_subject` is equal.
        """
        if type(event) is ev.EffectRequested:
            args = self._intern_value(event, event.request.args)
            return structs.replace(event, request=structs.replace(event.request, args=args))
        if type(event) is ev.FactRecorded or type(event) is ev.EffectCompleted:
            return structs.replace(event, value=self._intern_value(event, event.value))
        return event

    def _intern_value(self, event: ev.Event, value: Json) -> Json:
        subject = _get_subject(event)
        interned = _reuse_equal_parts(value, self._previous.get(subject))
        if interned is not value and _encode(interned) != _encode(value):  # `==` ignores key order, and 1 == 1.0.
            interned = value
        self._previous[subject] = interned
        return interned


def _reuse_equal_parts(value: Json, previous: Json) -> Json:
    if type(value) is not type(previous):
        return value
    if type(value) is dict:
        return {key: _reuse_equal_parts(item, previous.get(key)) for key, item in value.items()}
    if type(value) is list:
        return [old if old == item else item for item, old in zip(value, chain(previous, repeat(None)), strict=False)]
    return previous if type(value) is str and value == previous else value


class RepetitionFilter:
    """Omits the list items that an event repeats from an earlier one, so that a search of a log sees each item once."""

    def __init__(self, *, trim_texts: bool = False) -> None:
        """With `trim_texts`, a long string loses the start that it repeats, up to a space well before the new text."""
        self._trim_texts = trim_texts
        self._previous: dict[object, dict[str, Json]] = {}

    def get_new_fields(self, event: ev.Event, subject: object = None) -> dict[str, Json]:
        """Return the fields of `event`, omitting list items that were in the previous event of the same series.

        A series is the events with the same `_get_subject(event)` and `subject`, such as the results of one tool.
        """
        key, fields = (_get_subject(event), subject), get_fields(event)
        previous, self._previous[key] = self._previous.get(key), fields
        return dict(self._omit_repeated(fields, previous))

    def _omit_repeated(self, value: Any, previous: Any) -> Any:
        kind = type(value) if type(value) is type(previous) else None
        if kind is dict:
            return {key: self._omit_repeated(item, previous.get(key)) for key, item in value.items()}
        if kind is list:
            shared = set(map(id, previous))
            return [item for item in value if id(item) not in shared]
        if kind is str and self._trim_texts and (end := count_common_prefix(value, previous) - _CONTEXT_LENGTH) > 0:
            return value[max(value.rfind(" ", 0, end), 0) :]
        return value


def iter_distinct_json(commits: Iterable[ev.Commit]) -> Iterator[str]:
    """Yield JSON texts that together contain every value of `commits`, with few repetitions."""
    repetitions = RepetitionFilter(trim_texts=True)
    for batch in batched(commits, _COMMITS_PER_TEXT, strict=False):
        if len(text := _encode(batch)) > _MAX_UNFILTERED_BYTES:
            text = _encode([repetitions.get_new_fields(event) for commit in batch for event in commit.events])
        yield text.decode()
