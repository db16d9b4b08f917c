"""Remembers which project files tools and commands write, so that every process excludes the same files as state."""

import json
import os
import stat
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from whip.files import create_private_directory
from whip.loader.dependencies.stat_cache import Signature, StatCache

type _Entries = dict[str, Signature | None]
_NO_ENTRIES: _Entries = {}


class WrittenFiles:
    """The content of `.whip/written.json`: each written path, with its signature if a subprocess wrote it.

    A subprocess's write is inferred from a change during the call, which could also be the user's edit. Such a file is
    therefore state only while it has that signature.
    """

    def __init__(self, root: Path) -> None:
        self._path = root / ".whip" / "written.json"
        self._cache = StatCache(stat.S_ISREG, _read_entries)
        self._unsaved: _Entries = {}
        self._is_used = False
        self._lock = threading.Lock()

    def add_paths(self, entries: Mapping[str, Signature | None]) -> None:
        """Add the written paths in `entries`.

        They are saved to disk only if a directory listing or a subprocess is a dependency.
        """
        with self._lock:
            self._unsaved |= entries
        if self._is_used:
            self.load_entries()

    def load_entries(self) -> _Entries:
        self._is_used = True
        with self._lock:
            saved = self._cache.get(str(self._path)) or _NO_ENTRIES
            if self._unsaved.items() <= saved.items():
                self._unsaved = {}
                return saved
            entries = saved | self._unsaved
            with suppress(OSError):  # In a read-only project the entries stay in memory.
                create_private_directory(self._path.parent)
                temporary = self._path.with_suffix(f".{os.getpid()}")  # A cache of observations, so it needs no sync.
                temporary.write_text(json.dumps(entries))  # Unlike msgspec, json accepts non-UTF-8 file names.
                temporary.replace(self._path)
                self._unsaved = {}
            return entries


def _read_entries(path: str) -> _Entries:
    return msgspec.convert(json.loads(Path(path).read_bytes()), dict[str, Signature | None])
