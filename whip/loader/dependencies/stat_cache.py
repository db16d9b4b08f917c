"""Caches a value that is computed from a file until the file's `stat` signature changes."""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH116

import os
import time
from collections.abc import Callable

type Signature = tuple[int, int, int, int]

# File timestamps have limited resolution, so a second edit within one tick leaves them unchanged. A file is therefore
# cached only once its last change is more than one tick old.
_TICK_NS = 50_000_000
_WHOLE_SECOND_TICK_NS = 2_100_000_000


def get_signature(status: os.stat_result) -> Signature:
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino


def is_reliable(signature: Signature, read_at_ns: int) -> bool:
    """Return whether every edit after `read_at_ns` changes `signature`."""
    return read_at_ns - signature[1] > (_TICK_NS if signature[1] % 10**9 else _WHOLE_SECOND_TICK_NS)


class StatCache[T]:
    def __init__(self, has_file_type: Callable[[int], bool], read: Callable[[str], T]) -> None:
        self._has_file_type = has_file_type
        self._read = read
        self._entries: dict[str, tuple[Signature, T]] = {}

    def get(self, path: str) -> T | None:
        now = time.time_ns()
        try:
            status = os.stat(path)
            signature = get_signature(status)
            cached = self._entries.get(path)
            if cached is not None and cached[0] == signature:
                return cached[1]
            if not self._has_file_type(status.st_mode):
                return None
            value = self._read(path)
        except OSError, ValueError:
            return None
        if is_reliable(signature, now):
            self._entries[path] = (signature, value)
        return value
