"""Tracks what tools read, so that cached results become stale when one of those dependencies changes.

`access_hooks` attributes each read to the current call. What was read can outlive that call or import in a cache or a
global, so every later call of a tool that reaches the same state also reports the dependency, with its hash at read
time. If it changes, modules are re-imported.
"""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH122

import os
import sys
import threading
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType

from whip.loader.dependencies import environment, keys
from whip.loader.dependencies.ast_analysis import TopLevelStatement
from whip.loader.dependencies.file_hashes import ABSENT, FileSnapshot, compute_hash
from whip.loader.dependencies.reachability import CodeAnalyzer

TRACKER_GLOBAL = "__whip_reads__"
"""Name of the module global that holds the `FileReadTracker`. It identifies a stack frame as project code."""

CHANGED = "changed"
"""The hash recorded for a file read with two different contents. It matches no file, so dependent results are stale."""

_GLOB_THRESHOLD = 32  # More files than this that match one glob are recorded as that glob, to keep outcomes small.
_CODE_SUFFIXES = (".py", ".pyc", ".pyi", ".so")
_PATH_PREFIXES = ("", keys.DATABASE, keys.DOTENV, keys.EXISTS, keys.LISTING, keys.SYSTEM_FILE)


class _ReadSet:
    """Paths and globs, with their hashes at read time."""

    def __init__(self, snapshot: FileSnapshot) -> None:
        self.hashes: dict[str, str] = {}
        self._snapshot = snapshot

    def add_read(self, path: str, digest: str) -> bool:
        """Record that `path` was read with hash `digest`. Return whether `hashes` changed."""
        if self.hashes.get(path) == digest:
            return False
        globs = _list_covering_keys(path)
        if glob := next((glob for glob in globs if glob in self.hashes), None):
            differs = self._get_member_hash(glob, path) != digest
            if differs:
                self.hashes[glob] = CHANGED
            return differs
        self.hashes[path] = CHANGED if path in self.hashes else digest
        for glob in globs if len(self.hashes) > _GLOB_THRESHOLD else ():
            self._collapse_into_glob(glob)
        return True

    def _get_member_hash(self, glob: str, path: str) -> str:
        if glob.startswith(keys.LISTING):
            return self._snapshot.files.hash_path(path) or ABSENT
        return self._snapshot.hash_matching_files(glob).get(path, ABSENT)

    def _collapse_into_glob(self, glob: str) -> None:
        members = [path for path in self.hashes if glob in _list_covering_keys(path)]
        if len(members) > _GLOB_THRESHOLD:
            recorded = {path: self.hashes.pop(path) for path in members}
            is_unchanged = all(
                digest == self._get_member_hash(glob, path) or ("*" in path and digest != CHANGED)
                for path, digest in recorded.items()
            )
            if not is_unchanged:
                self.hashes[glob] = CHANGED
            elif glob.startswith(keys.LISTING):
                self.hashes[glob] = self._snapshot.hash_path(glob) or ABSENT
            else:
                self.hashes[glob] = compute_hash(self._snapshot.hash_matching_files(glob))


@lru_cache(maxsize=65536)
def _list_covering_keys(key: str) -> tuple[str, ...]:
    """Return the broader dependency keys that can replace `key`.

    For the file `docs/a.md` they are globs such as `docs/*.md`; for an existence test, the directory's listing.
    """
    prefix, path = keys.split_key(key)
    directory, slash, name = path.rpartition("/")
    if prefix:
        return (keys.LISTING + (directory or slash or "."),) if prefix == keys.EXISTS else ()
    suffix = os.path.splitext(name)[1]
    # Globs skip hidden paths, and a bare `*` would match everything.
    if "/." in f"/{path}".replace("/..", "") or not (slash or suffix):
        return ()
    if path.startswith(("/", "../")):
        return (f"{directory}/*{suffix}",)
    return (f"{directory}/*{suffix}", f"{directory.partition('/')[0]}/**/*{suffix}") if slash else (f"*{suffix}",)


class FileReadTracker:
    """Records the files and other dependencies that the modules of one `ModuleImporter` read.

    A module may cache what it read, so a read can also be a dependency of later tool calls.
    """

    def __init__(self, snapshot: FileSnapshot, analyzer: CodeAnalyzer, pins_directory: str) -> None:
        self.snapshot = snapshot
        self.databases: frozenset[str] = frozenset()
        """The keys of the databases to which a connection may be open."""
        self._analyzer = analyzer
        self._pins_prefix = f"{os.path.relpath(pins_directory, snapshot.files.root)}/"
        # Keyed by the statements that may hold the content.
        self._retained_reads: dict[frozenset[TopLevelStatement], _ReadSet] = {}
        self._holders_by_statement: dict[TopLevelStatement, frozenset[TopLevelStatement]] = {}
        self._hashes_by_tool: dict[str, dict[str, str]] = {}
        self._import_hashes: dict[str, dict[str, str]] = {}
        self._deferred_reads: dict[str, set[tuple[int, str]]] = {}
        self._dotenv_hashes: dict[str, str] = {}
        self._written: set[str] = set()
        self._new_directories: set[str] = set()
        self._lock = threading.RLock()

    def get_tracked_path(self, target: object, excluded_suffixes: tuple[str, ...] = _CODE_SUFFIXES) -> str | None:
        """Return `target` as a key of `reads`, or None if it is code, a pin, or in the Python installation."""
        if not isinstance(target, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(target)
        if not name or name.endswith(excluded_suffixes):
            return None
        path = self.snapshot.files.locator.get_dependency_path(name)
        return None if path is None or f"{path}/".startswith(self._pins_prefix) else path

    def is_written(self, key: str) -> bool:
        """Return whether the dependency `key` names a file that tools write, or is in a directory that they created."""
        prefix, path = keys.split_key(key)
        if prefix not in _PATH_PREFIXES:
            return False
        if path in self._written:
            return True
        while self._new_directories and path and path not in self._new_directories:
            path = path.rpartition("/")[0]
        return path in self._new_directories

    def record_tool_read(self, reference: str, path: str, digest: str) -> None:
        with self._lock:
            self._record_dotenv(path, digest)
            if state := self._analyzer.analyze_function(reference).stateful_statements:
                self._retain_read(state, path, digest)

    def replace_tool_read(self, reference: str, key: str, digest: str) -> None:
        """Record that the tool `reference` read the dependency `key`, and replace all its earlier hashes with `digest`.

        This is for a dependency that changed only because tools wrote new files.
        """
        with self._lock:
            self.snapshot.untrack_path(key)
            for holders, read_set in self._retained_reads.items():
                if key in read_set.hashes:
                    del read_set.hashes[key]
                    self._retain_read(holders, key, digest)
            self.record_tool_read(reference, key, digest)

    def record_module_read(self, module: str, line: int, path: str, digest: str | None) -> None:
        """Record a read of `path` at `line` of `module` outside any call: at import time or on a project thread."""
        with self._lock:
            self._record_dotenv(path, digest or ABSENT)
            outline = self._analyzer.get_outline(module)
            if statement := outline and outline.find_statement(line):
                if statement not in self._holders_by_statement:
                    reachable = self._analyzer.analyze_statement(statement)
                    self._holders_by_statement[statement] = reachable.stateful_statements | {statement}
                self._retain_read(self._holders_by_statement[statement], path, digest)

    def defer_module_read(self, frame: FrameType, key: str) -> None:
        """Record `key` once the module of `frame` is imported, because the import may still create or change it."""
        self._deferred_reads.setdefault(frame.f_globals["__whip_name__"], set()).add((frame.f_lineno, key))

    def finish_import(self, module: str) -> None:
        for line, key in self._deferred_reads.pop(module, ()):
            self.forget_read(key)
            self.record_module_read(module, line, key, self.snapshot.files.hash_path(key))

    def record_write(self, path: str, *, is_removal: bool = False) -> None:
        """Stop tracking `path`: a file that tools write is mutable state, and not a dependency."""
        with self._lock:
            is_known = self.is_written(path)
            for key in () if is_known else (prefix + path for prefix in _PATH_PREFIXES):
                self.forget_read(key)
                for call in active_calls.copy():
                    call.opened.pop(key, None)
            if is_removal and path.startswith(("/", "../")):  # Temporary files would otherwise accumulate.
                self._written.discard(path)
                self._new_directories.discard(path)
            elif not is_known:
                self._written.add(path)
            if not is_removal and not path.startswith(("/", "../")):
                self.snapshot.files.written.add_paths({path: None})

    def record_new_directory(self, path: str) -> None:
        """Stop tracking everything under `path`, which a tool is creating."""
        with self._lock:
            self.record_write(path)
            self._new_directories.add(path)

    def forget_read(self, key: str) -> None:
        with self._lock:
            self.snapshot.untrack_path(key)
            self.databases -= {key}
            if [read_set.hashes.pop(key) for read_set in self._retained_reads.values() if key in read_set.hashes]:
                self._hashes_by_tool = {}

    def revert_stale_dotenv(self) -> None:
        """If a `.env` file has changed, unset what was loaded from it: `load_dotenv` keeps a variable that is set."""
        if self.snapshot.files.find_changed_paths(self._dotenv_hashes):
            environment.revert_assignments(self)

    def collect_hashes(self, reference: str, opened: dict[str, str]) -> dict[str, str]:
        """Return the dependency hashes of one call of the tool `reference`.

        They are `opened`, which that call read, plus what the tool imports or may have cached from earlier reads.
        """
        if not opened and (hashes := self._hashes_by_tool.get(reference)) is not None:
            return hashes
        with self._lock:
            read_set = _ReadSet(self.snapshot)
            read_set.hashes = dict(self._get_retained_hashes(reference))
            opened = opened.copy()
            for path, digest in opened.items():
                is_implied = path.startswith(keys.EXISTS) and path.removeprefix(keys.EXISTS) in opened
                if not is_implied and not self.is_written(path):
                    read_set.add_read(path, digest)
            return read_set.hashes

    def get_import_hashes(self, reference: str) -> dict[str, str]:
        """Return the hashes of the external modules and installed packages that the function `reference` imports."""
        if reference not in self._import_hashes:
            module, files, finder = reference.partition(":")[0], self.snapshot.files, self._analyzer.finder
            hashes = {
                path: source.digest
                for source in finder.find_import_closure([module])
                if source.is_external and (path := files.locator.get_dependency_path(source.path or ""))
            }
            imported = {module, *self._analyzer.analyze_function(reference).imported_modules}
            for name in {name.partition(".")[0] for name in imported} - sys.stdlib_module_names - {"", "whip"}:
                if finder.find_module(name) is None:
                    hashes[keys.PACKAGE + name] = files.hash_path(keys.PACKAGE + name) or ABSENT
            self._import_hashes[reference] = hashes
        return self._import_hashes[reference]

    def _get_retained_hashes(self, reference: str) -> dict[str, str]:
        if reference not in self._hashes_by_tool:
            reached = self._analyzer.analyze_function(reference).statements
            hashes = dict(self.get_import_hashes(reference))
            for holders, read_set in self._retained_reads.items():
                for path, digest in read_set.hashes.items() if not holders.isdisjoint(reached) else ():
                    hashes[path] = digest if hashes.get(path, digest) == digest else CHANGED
            self._hashes_by_tool[reference] = hashes
        return self._hashes_by_tool[reference]

    def _record_dotenv(self, key: str, digest: str) -> None:
        if key.startswith(keys.DOTENV):  # Its values outlive the call, in `os.environ`.
            self._dotenv_hashes.setdefault(key, digest)
            self.snapshot.record_hash(key, digest or None)

    def _retain_read(self, holders: frozenset[TopLevelStatement], path: str, digest: str | None) -> None:
        self.snapshot.record_hash(path, digest or None)
        if path.startswith(keys.DATABASE):
            self.databases |= {path}
        if self._retained_reads.setdefault(holders, _ReadSet(self.snapshot)).add_read(path, digest or ABSENT):
            self._hashes_by_tool = {}


class CallReads:
    """A context manager that collects the dependencies of one call of the function `reference`."""

    __slots__ = ("_has_subprocess", "_possibly_written", "_token", "opened", "reference", "tracker")

    def __init__(self, tracker: FileReadTracker, reference: str) -> None:
        self.tracker = tracker
        self.reference = reference
        self.opened: dict[str, str] = {}
        self._possibly_written: dict[str, str] = {}
        self._has_subprocess = False

    def __enter__(self) -> None:
        for key in self.tracker.databases:
            self._possibly_written[key] = self.tracker.snapshot.files.hash_path(key) or ABSENT
        self._token = current_call.set(self)
        active_calls.add(self)

    def __exit__(self, *error: object) -> None:
        current_call.reset(self._token)
        active_calls.discard(self)
        if self._has_subprocess:
            self._end_subprocess()
        if self._possibly_written:
            for key in self.tracker.snapshot.files.find_changed_paths(self._possibly_written.copy()):
                self.tracker.record_write(keys.split_key(key)[1])

    def add_read(self, path: str, digest: str, may_write: bool) -> None:
        earlier = self.opened.get(path)
        if may_write or (digest == ABSENT and keys.split_key(path)[0] in ("", keys.EXISTS)):
            self._possibly_written.setdefault(path, digest)
        if earlier != digest:
            # A listing changes with the call's own writes, which its hash excludes only once they are known.
            self.opened[path] = digest if earlier is None or path.startswith(keys.LISTING) else CHANGED
            # Record immediately: a concurrent call may use the cached content and finish before this one.
            self.tracker.record_tool_read(self.reference, path, digest)

    def begin_subprocess(self) -> None:
        if not self._has_subprocess and self in active_calls:
            self._has_subprocess = True
            self.tracker.snapshot.files.tree.begin_subprocess()

    def collect_hashes(self) -> dict[str, str]:
        return self.tracker.collect_hashes(self.reference, self.opened)

    def _end_subprocess(self) -> None:
        self._has_subprocess = False
        reads = self.tracker.snapshot.files.tree.end_subprocess()
        self.opened |= reads
        for key in (keys.PROJECT_FILES, keys.NAMED_VARIABLES):
            self.tracker.replace_tool_read(self.reference, key, reads[key])


current_call: ContextVar[CallReads | None] = ContextVar("whip_call_reads", default=None)
active_calls: set[CallReads] = set()
