"""The stored form of an event that repeats earlier values, and the reader of that form.

Such an event is stored without the repeated parts and with one more key, `copies`, which lists what to insert where.
That key is outside the event's data, so no value can be mistaken for a reference and none needs escaping.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct, structs

from whip.history.events import Commit, Event

COPIES_KEY = b'"copies"'
MAX_COPIES_PER_EVENT = 8192
MAX_COPIES_PER_TARGET = 64
_POINTER_BYTES = 8

type ValuePath = tuple[str | int, ...]
"""The field names, keys and indexes that lead to a value."""

_encode = msgspec.json.Encoder().encode


class Copy(Struct, frozen=True, gc=False):
    """A reference that replaces repeated data in a stored event.

    To expand it, insert `range` of the string, list or object at `source` into the one at `to`, before the index `at`.
    """

    to: ValuePath
    at: int
    source: ValuePath = msgspec.field(name="from")
    """The number of this or an earlier event, followed by a path in that event."""
    range: tuple[int, int]
    size: int
    """`measure_part` of the range, so that a reader knows the expanded size before it expands anything."""


class _EventCopies(Struct, gc=False):
    copies: tuple[Copy, ...] = ()


class CommitCopies(Struct, gc=False):
    """A schema for decoding only the `Copy` references in the JSON of a stored commit."""

    events: list[_EventCopies]


class InvalidCopyError(ValueError):
    pass


def measure_part(part: Any) -> int:
    """Return the length of a string `part`, or the bytes that a list or object `part` needs as JSON or in memory."""
    return len(part) if isinstance(part, str) else max(len(_encode(part)), _POINTER_BYTES * len(part))


def slice_value(value: Any, start: int, end: int | None) -> Any:
    """Return a range of the characters, items or entries of `value`."""
    return dict(islice(value.items(), start, end)) if isinstance(value, dict) else value[start:end]


def sum_copy_sizes(commits: Iterable[CommitCopies]) -> int:
    return sum(max(copy.size, 0) for commit in commits for event in commit.events for copy in event.copies)


def expand_commit(
    commit: Commit, stored: CommitCopies, seq: int, sources: dict[int, Event], *, check_sizes: bool = False
) -> Commit:
    """Return `commit` with the repeated data restored that the `Copy` references in `stored` stand for.

    `commit` follows event number `seq`. `sources` has the earlier events by number, and receives those of `commit`. The
    result shares values with them.
    """
    events = []
    for number, (event, stored_event) in enumerate(zip(commit.events, stored.events, strict=True), seq + 1):
        sources[number] = event
        if stored_event.copies:
            _apply_copies(stored_event.copies, number, sources, check_sizes)
        events.append(sources[number])
    return Commit(commit.at, events)


def _apply_copies(copies: Sequence[Copy], number: int, sources: dict[int, Event], check_sizes: bool) -> None:
    if len(copies) > MAX_COPIES_PER_EVENT or max(Counter(copy.to for copy in copies).values()) > MAX_COPIES_PER_TARGET:
        raise InvalidCopyError(f"event {number} has too many copies")
    previous_target: ValuePath = ()
    for copy in copies:
        if (number, *previous_target)[: len(copy.source)] == copy.source:  # The part may contain the private lists.
            previous_target = ()
        try:
            part = _read_part(copy, sources, check_sizes)
            sources[number] = _insert_part(sources[number], copy.to, copy.at, part, previous_target)
        except (InvalidCopyError, RecursionError) as error:
            source = _encode(copy.source).decode()[:200]
            raise InvalidCopyError(f"event {number} has an invalid copy from {source}: {error}") from None
        previous_target = copy.to


def _read_part(copy: Copy, sources: Mapping[int, Event], check_size: bool) -> Any:
    number = copy.source[0] if copy.source else None
    if not isinstance(number, int) or number not in sources:
        raise InvalidCopyError("there is no earlier event with that number")
    value: Any = sources[number]
    for step in copy.source[1:]:
        value = _get_child(value, step)
    start, end = copy.range
    if not isinstance(value, str | list | dict) or not 0 <= start <= end <= len(value):
        raise InvalidCopyError(f"the value has no range from {start} to {end}")
    part = value if end - start == len(value) else slice_value(value, start, end)
    if check_size and (size := measure_part(part)) > copy.size:
        raise InvalidCopyError(f"its size is {size:,}, not {copy.size:,}")
    return part


def _get_child(value: Any, step: str | int) -> Any:
    if isinstance(value, Struct) and step in value.__struct_fields__:
        return getattr(value, str(step))
    is_index = isinstance(value, list | tuple) and isinstance(step, int) and 0 <= step < len(value)
    if is_index or (isinstance(value, dict) and step in value):
        return value[step]
    raise InvalidCopyError(f"there is no field, key or index {step!r:.100}")


def _insert_part(value: Any, path: ValuePath, index: int, part: Any, private_path: ValuePath) -> Any:
    """Return `value` with `part` inserted at `path`.

    Only the containers along `private_path`, which the previous insertion created and nothing else references, are
    mutated. So no copy can change another value or create a cycle.
    """
    if path:
        step = path[0]
        child_path = private_path[1:] if private_path[:1] == path[:1] else ()
        child = _insert_part(_get_child(value, step), path[1:], index, part, child_path)
        if isinstance(value, Struct):
            return structs.replace(value, **{str(step): child})
        if isinstance(value, tuple):
            return (*value[: int(step)], child, *value[int(step) + 1 :])
        container = value if private_path else value.copy()
        container[step] = child
        return container
    if type(value) is not type(part) or not 0 <= index <= len(value):
        raise InvalidCopyError(f"its target is not a {type(part).__name__} with the index {index}")
    if not value:
        return part
    head, tail = slice_value(value, 0, index), slice_value(value, index, None)
    return head | part | tail if isinstance(value, dict) else head + part + tail
