"""The project files that a subprocess may read. Its reads cannot be observed, so it depends on all of them."""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH122, PTH123

import fcntl
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from whip.loader.dependencies import keys
from whip.loader.dependencies.environment import is_dotenv_name, select_named_variables
from whip.loader.dependencies.locations import EXCLUDED_NAMES, is_virtual_environment
from whip.loader.dependencies.stat_cache import Signature, StatCache, get_signature, is_reliable

if TYPE_CHECKING:
    from whip.loader.dependencies.file_hashes import FileHashes

SHELL_SUFFIXES = (".sh", ".bash", ".zsh")
SCRIPT_SUFFIXES = (
    *SHELL_SUFFIXES,
    *(".awk", ".cjs", ".go", ".java", ".jl", ".jq", ".js", ".lua", ".mjs", ".php", ".pl", ".py", ".R", ".rb"),
    *(".sed", ".ts"),
)
MAX_SCANNED_BYTES = 1024 * 1024

_DATABASE_SUFFIXES = (".db", ".duckdb", ".sqlite", ".sqlite3")
_IGNORED_NAMES = EXCLUDED_NAMES | {"findings.jsonl", "gate.json", "junit.xml", "report.html", "summary.md"}
_OUTPUT_SUFFIXES = (".log", ".out", ".pyc", "~")
_JOURNAL_SUFFIXES = ("-journal", "-shm", "-wal")
_DOCUMENT = re.compile(r"(docs?|tests?)/.*|(.*/)?(CHANGELOG|LICEN[CS]E|NOTICE|README)[^/]*|.*\.(adoc|ipynb|md|pdf|rst)")
_WORD = re.compile(r"\w+(?:[.-]\w+)+|\w+")
_CACHE_SECONDS = 1
_STREAM_DESCRIPTOR_LIMIT = 32


class _Scan:
    """The files under the root at one time."""

    def __init__(self, tree: ProjectTree, files: FileHashes, previous: _Scan | None) -> None:
        """Scan the project. If no file has changed since `previous`, reuse what that scan has computed."""
        self._scanned_at_ns = time.time_ns()
        self.signatures = dict(tree.iter_signatures())
        self.expires_at = time.monotonic() + _CACHE_SECONDS
        self._tree, self._files = tree, files
        if previous and previous.signatures == self.signatures and previous._is_reusable():
            computed = vars(previous).keys() & {"words", "hashes", "digest", "_written"}
            vars(self).update({name: vars(previous)[name] for name in computed})

    def _is_reusable(self) -> bool:
        return self._written is self._files.written.load_entries() and all(
            is_reliable(signature, self._scanned_at_ns)
            and not (path.endswith(_DATABASE_SUFFIXES) and os.access(f"{self._files.root}/{path}-wal", os.F_OK))
            for path, signature in self.signatures.items()
        )

    @cached_property
    def _written(self) -> Mapping[str, Signature | None]:
        return self._files.written.load_entries()

    @cached_property
    def words(self) -> frozenset[str]:
        """All identifiers and file names in the project's code, converted to upper case."""
        scripts = (
            path
            for path, signature in self.signatures.items()
            if (path.endswith((*SCRIPT_SUFFIXES, ".whip")) or not os.path.splitext(path)[1])
            and signature[2] <= MAX_SCANNED_BYTES
            and not _DOCUMENT.fullmatch(path)
            and not is_dotenv_name(path.rpartition("/")[2])
        )
        return frozenset().union(*(self._tree.words.get(f"{self._files.root}/{path}") or () for path in scripts))

    @cached_property
    def hashes(self) -> dict[str, str]:
        written = self._written
        dependencies = (
            _build_key(path)
            for path, signature in self.signatures.items()
            if written.get(path, ()) not in (None, signature) and not path.endswith(".whip") and self._is_input(path)
        )
        return {key: self._files.hash_path(key) or "" for key in dependencies}

    @cached_property
    def digest(self) -> str:
        return self._tree.compute_hash(ascii(sorted(self.hashes.items())))

    @cached_property
    def variables_digest(self) -> str:
        return self._tree.compute_hash(ascii(sorted(select_named_variables(self.words).items())))

    def _is_input(self, path: str) -> bool:
        """Return whether a subprocess is assumed to read `path`.

        Documentation and tests are excluded, unless the project's code names the file or one of its directories.
        """
        return not _DOCUMENT.fullmatch(path) or not self.words.isdisjoint(path.upper().split("/"))


class ProjectTree:
    def __init__(self, files: FileHashes, compute_hash: Callable[[str], str]) -> None:
        self.compute_hash = compute_hash
        self.words = StatCache(stat.S_ISREG, _read_words)
        self._files = files
        self._scan: _Scan | None = None
        self._running_count = 0
        self._lock = threading.RLock()

    def get_scan(self) -> _Scan:
        """Return the cached scan of the project's files, and rescan if it has expired.

        There is no rescan while a subprocess runs, because the files that it writes are not yet known.
        """
        with self._lock:
            if self._scan is None or (not self._running_count and time.monotonic() >= self._scan.expires_at):
                self._scan = _Scan(self, self._files, self._scan)
            return self._scan

    def expire_scan(self) -> None:
        if scan := self._scan:
            scan.expires_at = 0

    def begin_subprocess(self) -> None:
        with self._lock:
            self.expire_scan()
            self.get_scan()
            self._running_count += 1

    def end_subprocess(self) -> dict[str, str]:
        """Record the files that changed since `begin_subprocess` as written, and return the subprocess's `reads`."""
        with self._lock:
            before = self.get_scan()
            self._running_count -= 1
            after = self._scan = _Scan(self, self._files, self._scan)
            written = {
                path: signature
                for path, signature in after.signatures.items()
                if before.signatures.get(path) != signature and not path.endswith(SCRIPT_SUFFIXES)
            }
            known = self._files.written.load_entries()
            self._files.written.add_paths({path: written[path] for path in written if known.get(path, ()) is not None})
            dependencies = (keys.PROJECT_FILES, keys.NAMED_VARIABLES, *(keys.WRITTEN + path for path in written))
            return {key: self._files.hash_path(key) or "" for key in dependencies}

    def exclude_whip_files(self, directory: str, names: Iterable[str]) -> list[str]:
        """Return the `names` in `directory` (empty, or ending in `/`) except whip's files and SQLite's journals."""
        whip_paths = self._files.list_whip_paths()
        return [
            name
            for name in names
            if name not in _IGNORED_NAMES
            and directory + name not in whip_paths
            and not name.endswith(_JOURNAL_SUFFIXES)
        ]

    def iter_signatures(self) -> Iterator[tuple[str, Signature]]:
        """Yield each project file, except hidden files, logs, virtual environments and whip's files."""
        root, pending, streams = self._files.root, [""], _list_output_streams()
        while pending:
            directory = pending.pop()
            listing = self._files.list_directory(f"{root}/{directory}")
            for name in self.exclude_whip_files(directory, listing):
                path = directory + name
                if listing[name]:
                    absolute = f"{root}/{path}"
                    if not (name.startswith(".") or is_virtual_environment(absolute) or _is_link_cycle(absolute)):
                        pending.append(f"{path}/")
                elif (is_dotenv_name(name) or not name.startswith(".")) and not name.endswith(_OUTPUT_SUFFIXES):
                    with suppress(OSError):
                        status = os.stat(f"{root}/{path}")  # noqa: PTH116
                        if (status.st_dev, status.st_ino) in streams:
                            self._files.written.add_paths({path: None})
                        elif stat.S_ISREG(status.st_mode):
                            yield path, get_signature(status)


def _build_key(path: str) -> str:
    if path.endswith(_DATABASE_SUFFIXES):
        return keys.DATABASE + path
    return keys.DOTENV + path if is_dotenv_name(path.rpartition("/")[2]) else path


def _is_link_cycle(directory: str) -> bool:
    """Return whether `directory` is a symlink that leads to a directory through which it was reached."""
    if not os.path.islink(directory):  # noqa: PTH114
        return False
    target, ancestors = os.path.realpath(directory), accumulate(directory.split("/")[:-1], "{}/{}".format)
    return any(f"{os.path.realpath(ancestor or '/')}/".startswith(f"{target}/") for ancestor in ancestors)


def _list_output_streams() -> set[tuple[int, int]]:
    """Return the device and inode of each write-only descriptor, such as a duplicate of a redirected stdout."""
    streams = set()
    for descriptor in range(1, _STREAM_DESCRIPTOR_LIMIT):
        with suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
                status = os.fstat(descriptor)
                streams.add((status.st_dev, status.st_ino))
    return streams


def _read_words(path: str) -> frozenset[str]:
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read().upper()
    return frozenset((*_WORD.findall(text), *re.findall(r"\w+", text)))
