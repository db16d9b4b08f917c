"""Replaces the parts of a large event that earlier events contain with copies. `whip.history.copies` reads them.

It knows nothing about messages or tools: it matches ranges of list items, of object entries and of characters.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import msgspec
from msgspec import Struct, structs

from whip.history import events as ev
from whip.history.copies import (
    COPIES_KEY,
    MAX_COPIES_PER_EVENT,
    MAX_COPIES_PER_TARGET,
    Copy,
    ValuePath,
    measure_part,
    slice_value,
)
from whip.history.text_overlap import Overlap, find_overlap

LARGE_EVENT_BYTES = 2048
"""An event up to this size is stored whole."""

_MIN_COPY_BYTES = 200  # A copy takes about 120 bytes itself.
_MIN_OVERLAP_LENGTH = 512
_MAX_COMPARED_TEXTS = 8
_MAX_SEQUENCE_LENGTH = 100_000
_MAX_INDEXED_BYTES = 32 << 20
_MAX_UNINDEXED_COMMITS = 64
# An object with fewer keys, at a smaller depth, is an envelope such as a request's arguments. Only its values match.
_MIN_MATCHED_KEYS, _MIN_MATCHED_DEPTH = 16, 4

_NO_MATCH = None, 0, 0

_encode = msgspec.json.Encoder().encode


class _Source(Struct, eq=False):
    """A string, list or object that later events can copy from."""

    location: ValuePath
    keys: list[Any]
    """The string itself, or the JSON of each item or entry. Unlike `==`, JSON distinguishes 1, 1.0 and true."""
    size: int


class EventDeduplicator:
    """Indexes the recent values of one sequence of events, in bounded memory."""

    __slots__ = ("_copies", "_index", "_indexed_bytes", "_number", "_sources", "_texts", "_unindexed", "stored_bytes")

    def __init__(self) -> None:
        self.stored_bytes = 0
        """The size of the events so far, as JSON with copies. Whoever reads or writes them adds to it."""
        self._unindexed: deque[tuple[int, ev.Commit]] = deque(maxlen=_MAX_UNINDEXED_COMMITS)
        self._index: dict[str | bytes, tuple[_Source, int]] = {}
        self._sources: dict[_Source, None] = {}
        self._texts: list[_Source] = []
        self._indexed_bytes = self._number = 0
        self._copies: list[Copy] = []

    def discard_sources(self) -> None:
        """Clear the index, so that no later event references the events so far. Call it if some were not stored."""
        self._unindexed.clear()
        self._index, self._sources, self._texts, self._indexed_bytes = {}, {}, [], 0

    def add_commits(self, commits: Iterable[ev.Commit], seq: int) -> None:
        """Let later events reference the data in `commits`, which follow event number `seq`.

        They are indexed lazily.
        """
        for commit in commits:
            self._unindexed.append((seq, commit))
            seq += len(commit.events)

    def encode_events(self, commit: ev.Commit, seq: int, encode: Callable[[ev.Event], bytes] = _encode) -> list[bytes]:
        """Return the stored JSON of each event of `commit`, which follows event number `seq`.

        `encode` is called with what remains of each large event.
        """
        texts = list(map(_encode, commit.events))
        for index, event in enumerate(commit.events):
            if len(texts[index]) > LARGE_EVENT_BYTES:
                self._index_pending_events()
                text = encode(self._reduce_event(event, seq + index + 1))
                texts[index] = b"%s,%s:%s}" % (text[:-1], COPIES_KEY, _encode(self._copies)) if self._copies else text
            elif len(texts[index]) > _MIN_COPY_BYTES:
                self._unindexed.append((seq + index, ev.Commit(commit.at, [event])))
        return texts

    def _index_pending_events(self) -> None:
        """Index the events that `add_commits` queued.

        Of the requests to one target only the last is indexed, since it contains most of the data of the others.
        """
        latest: dict[object, tuple[int, ev.Event]] = {}
        for seq, commit in self._unindexed:
            for number, event in enumerate(commit.events, seq + 1):
                key = (event.request.kind, event.request.target) if type(event) is ev.EffectRequested else number
                latest[key] = number, event
        self._unindexed.clear()
        for number, event in sorted(latest.values(), key=lambda entry: entry[0]):
            self._reduce_event(event, number)

    def _reduce_event(self, event: ev.Event, number: int) -> Any:
        """Return `event`, the log's event `number`, without its repeated data.

        Set `_copies` to the references to it.
        """
        self._number, self._copies = number, []
        return self._reduce_value(event, ())

    def _reduce_value(self, value: Any, path: ValuePath) -> Any:
        kind = type(value)
        if kind is str:
            return self._reduce_text(value, path) if len(value) >= _MIN_COPY_BYTES else value
        if kind is list:
            return self._reduce_sequence(value, path) if len(value) <= _MAX_SEQUENCE_LENGTH else value
        if kind is dict and len(value) <= _MAX_SEQUENCE_LENGTH and all(type(key) is str for key in value):
            if len(value) >= _MIN_MATCHED_KEYS or len(path) >= _MIN_MATCHED_DEPTH:
                return self._reduce_sequence(value, path)
            return {key: self._reduce_value(item, (*path, key)) for key, item in value.items()}
        if kind is tuple:
            return tuple([self._reduce_value(item, (*path, index)) for index, item in enumerate(value)])
        if isinstance(value, Struct):
            fields = structs.asdict(value).items()
            return structs.replace(value, **{name: self._reduce_value(item, (*path, name)) for name, item in fields})
        return value

    def _reduce_sequence(self, value: Any, path: ValuePath) -> Any:
        """Return the list or object `value` without the ranges that can be copied."""
        is_object = type(value) is dict
        entries = list(value.items() if is_object else enumerate(value))
        keys = [b":" + _encode(entry) for entry in entries] if is_object else list(map(_encode, value))
        if (size := sum(map(len, keys))) < _MIN_COPY_BYTES:
            return value
        remaining, superseded, index, copy_count = [], [], 0, 0
        while index < len(keys):
            source, start, count = self._match_range(keys, index) if copy_count < MAX_COPIES_PER_TARGET else _NO_MATCH
            copied_bytes = sum(map(len, keys[index : index + count]))
            if source and copied_bytes >= _MIN_COPY_BYTES:
                self._add_copy(path, index, source, start, slice_value(value, index, index + count))
                superseded += [source] * (4 * copied_bytes >= 3 * source.size)
                index, copy_count = index + count, copy_count + 1
            else:
                step, item = entries[index]
                is_large = len(keys[index]) >= _MIN_COPY_BYTES
                remaining.append((step, self._reduce_value(item, (*path, step)) if is_large else item))
                index += 1
        for source in superseded:
            self._remove_source(source)
        self._add_source(_Source((self._number, *path), keys, size))
        return dict(remaining) if is_object else [item for _, item in remaining]

    def _match_range(self, keys: list[bytes], index: int) -> tuple[_Source | None, int, int]:
        """Find an earlier value that contains the items whose hashes start at `keys[index]`.

        Return that value (or None), the start of the match in it, and the number of matching items.
        """
        if len(self._copies) >= MAX_COPIES_PER_EVENT or (match := self._index.get(keys[index])) is None:
            return _NO_MATCH
        source, start = match
        count, limit = 1, min(len(keys) - index, len(source.keys) - start)
        while count < limit and keys[index + count] == source.keys[start + count]:
            count += 1
        return source, start, count

    def _reduce_text(self, text: str, path: ValuePath) -> str:
        if (match := self._index.get(text)) and len(self._copies) < MAX_COPIES_PER_EVENT:
            self._add_copy(path, 0, match[0], 0, text)
            return ""
        matches = self._match_text(text, 0, MAX_COPIES_PER_EVENT - len(self._copies))
        remaining, end = [], 0
        for (length, start, source_start), source in matches:
            self._add_copy(path, start, source, source_start, text[start : start + length])
            remaining.append(text[end:start])
            end = start + length
            if not start and length == source.size:  # `text` extends it.
                self._remove_source(source)
        self._add_source(source := _Source((self._number, *path), [text], len(text)))
        if len(text) >= _MIN_OVERLAP_LENGTH:
            self._texts = [source, *islice(self._texts, _MAX_COMPARED_TEXTS - 1)]
        return "".join([*remaining, text[end:]])

    def _match_text(self, text: str, offset: int, max_count: int) -> list[tuple[Overlap, _Source]]:
        """Return up to `max_count` disjoint substrings that `text` shares with recently logged strings, left to right.

        `offset` is the index of `text` in the enclosing string, and is added to each start index.
        """
        best = None
        for source in self._texts if len(text) >= _MIN_OVERLAP_LENGTH and max_count > 0 else ():
            overlap = find_overlap(text, source.keys[0])
            if overlap.length >= (best[0].length + 1 if best else _MIN_OVERLAP_LENGTH):
                best = overlap, source
                if len(text) - overlap.length < _MIN_OVERLAP_LENGTH:
                    break
        if best is None:
            return []
        (length, start, source_start), source = best
        side_count = min(max_count - 1, _MAX_COMPARED_TEXTS) // 2
        return [
            *self._match_text(text[:start], offset, side_count),
            (Overlap(length, offset + start, source_start), source),
            *self._match_text(text[start + length :], offset + start + length, side_count),
        ]

    def _add_copy(self, path: ValuePath, index: int, source: _Source, start: int, part: Any) -> None:
        self._copies.append(Copy(path, index, source.location, (start, start + len(part)), measure_part(part)))

    def _add_source(self, source: _Source) -> None:
        keys = source.keys
        self._index.update({keys[index]: (source, index) for index in reversed(range(len(keys)))})
        self._sources[source] = None
        self._indexed_bytes += source.size
        while self._indexed_bytes > _MAX_INDEXED_BYTES + source.size:
            self._remove_source(next(iter(self._sources)))

    def _remove_source(self, source: _Source) -> None:
        if source in self._sources:
            del self._sources[source]
            self._indexed_bytes -= source.size
            for key in source.keys:
                if (match := self._index.get(key)) and match[0] is source:
                    del self._index[key]
