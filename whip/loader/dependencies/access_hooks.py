"""Observes what Python code opens, lists, tests for, connects to, starts and reads from the environment.

An audit hook sees most of these. Python raises no audit event for `os.environ`, `os.stat` and `os.access`, so
those are wrapped. Each access is attributed to the current call and to the project frame on the stack.
"""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH110, PTH113, PTH118

import genericpath
import os
import pkgutil
import re
import sys
import threading
from collections.abc import Callable, Iterator, KeysView
from contextlib import suppress
from functools import cache, update_wrapper
from types import FrameType
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from whip.loader.dependencies import environment, keys
from whip.loader.dependencies.file_hashes import ABSENT, FileSnapshot
from whip.loader.dependencies.locations import is_system_path
from whip.loader.dependencies.read_tracking import (
    TRACKER_GLOBAL,
    CallReads,
    FileReadTracker,
    active_calls,
    current_call,
)
from whip.loader.dependencies.script_hashes import hash_scripts

_WRITE_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# Modules through which an access still counts as made directly by their caller.
_THIN_WRAPPERS = frozenset({"codecs", "collections.abc", "genericpath", "glob", "os", "pathlib"})
# Modules and functions whose accesses describe the interpreter or the machine.
_MACHINERY_MODULES = frozenset(
    {"_frozen_importlib", "ctypes.util", "importlib._bootstrap", "importlib.metadata", "inspect", "platform", "uuid"}
)
_MACHINERY_FUNCTIONS = frozenset({"_get_default_tempdir", "_rmtree_safe_fd_step", "getproxies_environment"})


class _Access(NamedTuple):
    tracker: FileReadTracker
    frame: FrameType | None
    """The innermost project `<module>` frame, else the outermost project frame."""
    calls: list[CallReads]
    is_direct: bool
    """Whether project code made the access itself, rather than through a library."""
    is_machinery: bool
    """Whether it is part of importing a library, or of inspecting the machine."""

    @property
    def is_importing(self) -> bool:
        return self.frame is not None and self.frame.f_code.co_name == "<module>"

    def record_read(self, key: str, *, may_write: bool = False) -> None:
        if self.tracker.is_written(key):
            return
        digest = self.tracker.snapshot.files.hash_path(key) or ABSENT
        if self.frame is not None and (self.is_importing or not self.calls):
            self.tracker.record_module_read(self.frame.f_globals["__whip_name__"], self.frame.f_lineno, key, digest)
        for call in self.calls:
            call.add_read(key, digest, may_write)

    def record_metadata_read(self, prefix: str, target: object) -> None:
        path = None if self.is_machinery else self.tracker.get_tracked_path(target, excluded_suffixes=())
        if path and (self.is_direct or not is_system_path(path)):
            self.record_read(prefix + path)

    def record_write(self, target: object, *, is_removal: bool = False) -> None:
        if not self.is_importing and (path := self.tracker.get_tracked_path(target, excluded_suffixes=(".pyc",))):
            self.tracker.record_write(path, is_removal=is_removal)


def _find_accesses(caller: FrameType | None) -> list[_Access]:
    """Return an `_Access` for each read tracker to which a file or variable access by the frame `caller` belongs.

    The list is empty if whip's own code made the access.
    """
    project_frame: FrameType | None = None
    is_direct, is_machinery, is_pool_thread, has_user_frame = True, False, False, False
    frame = caller
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if TRACKER_GLOBAL in frame.f_globals:
            project_frame, has_user_frame = frame, True
            if frame.f_code.co_name == "<module>":
                break
        elif name == "whip.scope" and frame.f_code.co_name == "call_in_scope":
            pass  # It lies between a thread pool's frames and those of its job.
        elif name.startswith("whip."):
            if not has_user_frame:
                return []
            break
        elif name == "asyncio.events":  # The frames below a task belong to whatever started the event loop.
            break
        elif project_frame is None:
            is_direct &= name in _THIN_WRAPPERS
            is_machinery |= name in _MACHINERY_MODULES or frame.f_code.co_name in _MACHINERY_FUNCTIONS
            is_pool_thread |= name == "concurrent.futures.thread"
            has_user_frame |= name.partition(".")[0] not in sys.stdlib_module_names
        frame = frame.f_back
    call = current_call.get()
    # A library function on a thread pool has no call context, so attribute its reads to all active calls.
    calls = [call] if call else list(active_calls) if project_frame is None and is_pool_thread else []
    trackers = {project_frame.f_globals[TRACKER_GLOBAL]} if project_frame else {call.tracker for call in calls}
    return [
        _Access(tracker, project_frame, [call for call in calls if call.tracker is tracker], is_direct, is_machinery)
        for tracker in trackers
    ]


def _report_access(caller: FrameType | None, handler: Callable[..., None], *args: Any) -> None:
    for access in _find_accesses(caller):
        with suppress(OSError, ValueError):  # The observed operation is about to raise its own, clearer error.
            handler(access, *args)


def _handle_open(access: _Access, target: object, mode: object, flags: int) -> None:
    if flags & _WRITE_FLAGS:
        access.record_write(target)
    elif path := access.tracker.get_tracked_path(target):
        absolute = os.path.join(access.tracker.snapshot.files.root, path)
        is_outside = path.startswith(("/", "../"))
        if (access.is_machinery and is_outside) or (not os.path.isfile(absolute) and os.path.exists(absolute)):
            return
        if environment.is_dotenv_name(path.rpartition("/")[2]):
            access.record_read(keys.DOTENV + path)
        else:
            prefix = keys.SYSTEM_FILE if is_system_path(path) and not access.is_direct else ""
            access.record_read(prefix + path, may_write=bool(flags & os.O_RDWR))


def _handle_exec(access: _Access, code: Any) -> None:
    path = access.tracker.get_tracked_path(code.co_filename, excluded_suffixes=())
    if path and not (access.is_machinery and path.startswith(("/", "../"))):
        access.record_read(path)


def _handle_listing(access: _Access, target: object) -> None:
    access.record_metadata_read(keys.LISTING, "." if target is None else target)


def _handle_existence_test(access: _Access, target: object) -> None:
    if isinstance(target, str | bytes | os.PathLike) and not environment.is_dotenv_name(
        os.fsdecode(target).rpartition("/")[2]
    ):
        access.record_metadata_read(keys.EXISTS, target)
    elif path := access.tracker.get_tracked_path(target):
        access.record_read(keys.DOTENV + path)


def _handle_mkdir(access: _Access, target: Any, mode: int, directory_descriptor: int) -> None:
    if directory_descriptor == -1 and not os.path.exists(target) and (path := access.tracker.get_tracked_path(target)):
        access.tracker.record_new_directory(path)


def _handle_remove(access: _Access, target: object, directory_descriptor: int) -> None:
    if directory_descriptor == -1:
        access.record_write(target, is_removal=True)


def _handle_rename(access: _Access, source: object, destination: object, *descriptors: int) -> None:
    access.record_write(source, is_removal=True)
    access.record_write(destination)


def _handle_sqlite_connect(access: _Access, database: Any) -> None:
    name = os.fsdecode(database)
    if name.startswith("file:"):
        name = "" if "mode=memory" in name else unquote(urlsplit(name).path)
    if name not in ("", ":memory:") and (path := access.tracker.get_tracked_path(name)):
        if access.frame is not None and access.is_importing:
            access.tracker.defer_module_read(access.frame, keys.DATABASE + path)
        else:
            access.record_read(keys.DATABASE + path, may_write=True)


def _handle_subprocess(access: _Access, executable: object, argv: Any, cwd: Any = None, env: object = None) -> None:
    if access.is_machinery:
        return
    if not access.calls:
        if access.frame is not None and access.is_importing:
            access.tracker.defer_module_read(access.frame, keys.PROJECT_FILES)
        return
    for call in access.calls:
        call.begin_subprocess()
    for path, may_write in _iter_argument_files(access.tracker, list(map(os.fsdecode, argv)), os.fsdecode(cwd or ".")):
        access.record_read(path, may_write=may_write)


def _iter_argument_files(tracker: FileReadTracker, argv: list[str], cwd: str) -> Iterator[tuple[str, bool]]:
    """Yield each file that `argv` names or that a named script imports, and whether the subprocess may write to it."""
    names = [*argv, *re.findall(r"[\w./+@-]+", argv[2])] if argv[1:2] == ["-c"] and argv[2:] else argv
    for name in names:
        candidate = os.path.join(cwd, name.rpartition("=")[2])
        path = tracker.get_tracked_path(candidate, excluded_suffixes=()) if os.path.isfile(candidate) else None
        if path and not is_system_path(path) and not environment.is_dotenv_name(path.rpartition("/")[2]):
            yield path, True
            if path.endswith(".py"):
                yield from ((script, False) for script in hash_scripts([path], FileSnapshot(tracker.snapshot.files)))


def _handle_variable_read(access: _Access, name: str) -> None:
    if not access.is_machinery and environment.is_tracked_variable(name, access.is_direct):
        access.record_read(keys.VARIABLE + name)


_AUDIT_HANDLERS: dict[str, Callable[..., None]] = {
    "exec": _handle_exec,
    "open": _handle_open,
    "os.listdir": _handle_listing,
    "os.mkdir": _handle_mkdir,
    "os.remove": _handle_remove,
    "os.rename": _handle_rename,
    "os.rmdir": _handle_remove,
    "os.scandir": _handle_listing,
    "os.system": lambda access, command: _handle_subprocess(access, None, ["sh", "-c", command]),
    "sqlite3.connect": _handle_sqlite_connect,
    "subprocess.Popen": _handle_subprocess,
}


def _handle_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDIT_HANDLERS and (event != "exec" or getattr(args[0], "co_filename", "").endswith(".py")):
        _report_access(sys._getframe().f_back, _AUDIT_HANDLERS[event], *args)


_copy_site = threading.local()


class _ObservedEnviron(os._Environ):  # type: ignore[type-arg]
    """Replaces the class of `os.environ`, to record which variables project code reads and sets.

    Copying the environment reads every variable, so it is recorded once, as `keys.NAMED_VARIABLES`.
    """

    def __getitem__(self, name: str) -> Any:
        caller = sys._getframe(1)
        is_copy = caller.f_code.co_qualname in ("ItemsView.__iter__", "ValuesView.__iter__")
        if not is_copy and type(name) is str and getattr(_copy_site, "value", None) != (caller.f_code, caller.f_lasti):
            _report_access(caller, _handle_variable_read, name)
        return super().__getitem__(name)

    def __setitem__(self, name: str, value: str) -> None:
        if accesses := _find_accesses(sys._getframe(1)):
            environment.record_assignment(name, value, accesses[0].tracker)
        else:
            environment.forget_assignment(name)
        super().__setitem__(name, value)

    def __iter__(self) -> Iterator[Any]:
        _report_access(sys._getframe(1), _handle_variable_read, "*")
        return super().__iter__()

    def keys(self) -> KeysView[Any]:
        caller = sys._getframe(1)  # `dict(environ)` calls `keys` and then `__getitem__` from one instruction.
        _copy_site.value = (caller.f_code, caller.f_lasti)
        return super().keys()


class _ObservedOs:
    """Replaces `os` inside `genericpath`, which implements `os.path.exists`, `Path.is_file` and their relatives."""

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)

    def stat(self, path: Any) -> os.stat_result:
        _report_access(sys._getframe(1), _handle_existence_test, path)
        return os.stat(path)  # noqa: PTH116

    def lstat(self, path: Any) -> os.stat_result:
        _report_access(sys._getframe(1), _handle_existence_test, path)
        return os.lstat(path)


class _ObservedFileTest:
    """Wraps `os.stat`, `os.lstat` or `os.access`. Like them, and unlike a function, it does not bind as a method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __call__(self, /, path: Any, *args: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        # Libraries call these too often to inspect the stack each time. What they go on to open is observed.
        is_direct = TRACKER_GLOBAL in caller.f_globals or caller.f_globals.get("__name__") == "pathlib"
        if is_direct and options.get("dir_fd") is None:
            _report_access(caller, _handle_existence_test, path)
        return self._function(path, *args, **options)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str]]:
        return pkgutil.resolve_name, (f"os:{self._function.__name__}",)


def _wrap_file_tests() -> None:
    capabilities = (os.supports_dir_fd, os.supports_effective_ids, os.supports_fd, os.supports_follow_symlinks)
    for name in ("access", "lstat", "stat"):
        function = getattr(os, name)
        setattr(os, name, wrapper := _ObservedFileTest(function))
        for functions in capabilities:  # `shutil` looks the functions up in these sets.
            if function in functions:
                functions.add(wrapper)


@cache
def install_hooks() -> None:
    sys.addaudithook(_handle_audit_event)
    if type(os.environ) is os._Environ:  # A test may have replaced it with a dict.
        os.environ.__class__ = _ObservedEnviron
    vars(genericpath)["os"] = _ObservedOs()
    _wrap_file_tests()
