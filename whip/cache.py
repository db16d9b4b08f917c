"""A cache of mutable values within a memory budget."""

import threading
from collections import OrderedDict

MAX_CACHE_BYTES = 256 * 2**20


class BoundedCache[K, V]:
    """Evicts the oldest entries beyond `max_count` or `MAX_CACHE_BYTES`, but never the newest.

    Reading an entry removes it, so threads never share a value.
    """

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count

        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._size = 0
        self._lock = threading.RLock()

    def pop_entry(self, key: K) -> V | None:
        with self._lock:
            value, size = self._entries.pop(key, (None, 0))
            self._size -= size
            return value

    def put_entry(self, key: K, value: V, size: int) -> list[V]:
        """Store `value`, which takes about `size` bytes, and return the values that it replaces or evicts."""
        with self._lock:
            removed = [self.pop_entry(key)]
            self._entries[key] = value, size
            self._size += size
            while len(self._entries) > (1 if self._size > MAX_CACHE_BYTES else max(self._max_count, 1)):
                removed.append(self.pop_entry(next(iter(self._entries))))
        return [value for value in removed if value is not None]
