"""Caches state derived from long logs, so that the cost of a signal does not grow with the length of the log."""

from whip.cache import BoundedCache
from whip.store.tables.runs import RunRow

MIN_CACHED_EVENTS = 50
"""The minimum event count at which a run's state is cached."""

_MAX_ENTRIES = 10_000


class StateCache[T]:
    def __init__(self) -> None:
        # The start time distinguishes a run from a deleted run with the same id.
        self._entries = BoundedCache[tuple[str, int], T](_MAX_ENTRIES)

    def pop_entry(self, row: RunRow) -> T | None:
        return self._entries.pop_entry((row.id, row.started_at))

    def put_entry(self, row: RunRow, event_count: int, value: T, size: int) -> None:
        """Cache `value`, which takes about `size` bytes, if its log of `event_count` events is long."""
        if event_count >= MIN_CACHED_EVENTS:
            self._entries.put_entry((row.id, row.started_at), value, size)
