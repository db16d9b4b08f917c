"""Detects I/O that a workflow's body performs outside a tool, before it happens.

An audit hook sees new connections, subprocesses and file system changes. It does not see a socket, file or database
connection that is already open, so `sys.monitoring` also reports calls of methods such as `send`, `write` and
`execute`. Every other call site is disabled on its first call, and then costs nothing.
"""

import _csv
import gc
import io
import marshal
import os
import pickle
import socket
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

from whip.python_workflow.call_arguments import iter_named_arguments
from whip.scope import current_scope

_MONITORING_IDS = (4, 3)  # CPython assigns 0, 1, 2 and 5 to debuggers, coverage, profilers and optimizers.
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_AUDITED_ACTIONS = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.sendmsg"), "uses a socket"),
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.fork", "os.forkpty"),
        "starts a process",
    ),
    **dict.fromkeys(
        ("open", "os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.truncate", "os.link", "os.symlink", "os.chmod"),
        "writes a file",
    ),
    **dict.fromkeys(("os.chown", "os.utime", "os.setxattr", "os.removexattr"), "writes a file"),
    **dict.fromkeys(("os.kill", "os.killpg"), "signals a process"),
}
_MONITORED_NAMES = frozenset(
    {"send", "sendall", "sendfile", "write", "writelines", "execute", "executemany", "executescript", "copy", "stream"}
    | {"writev", "pwrite", "pwritev", "truncate", "writerow", "writerows", "print", "dump"}
)
_DESCRIPTOR_WRITERS = (os.write, os.writev, os.pwrite, os.pwritev)
_ARGUMENT_WRITERS = (print, pickle.dump, marshal.dump)
"""These call `write` from C, on a file that is not their first argument."""
_DATABASE_PACKAGES = frozenset({"sqlite3", "psycopg", "psycopg2"})
_ALLOWED_MODULES = (
    *("logging.", "loguru.", "structlog.", "warnings.", "_py_warnings."),
    *("opentelemetry.", "sentry_sdk.", "logfire.", "langfuse.", "langsmith.", "ddtrace.", "agents.tracing."),
    *("google.auth.", "azure.identity.", "msal.", "tiktoken."),  # They fetch an access token or a vocabulary.
    # LiteLLM fetches these tables once per process, so a re-execution may or may not ask for them.
    *("litellm.anthropic_beta_headers_manager.", "litellm.litellm_core_utils.get_model_cost_map."),
    *("platform.", "distro."),  # The SDKs name the operating system in a header, and finding it starts `uname`.
)


@cache
def install_io_guard() -> None:
    """Report I/O in this process to the current scope's `on_io`, from now on."""
    sys.addaudithook(_on_audit_event)
    monitoring = sys.monitoring
    tool_id = next(tool_id for tool_id in _MONITORING_IDS if monitoring.get_tool(tool_id) is None)
    monitoring.use_tool_id(tool_id, "whip")
    monitoring.register_callback(tool_id, monitoring.events.CALL, _on_call)
    monitoring.set_events(tool_id, monitoring.events.CALL)


def _on_audit_event(event: str, args: tuple[Any, ...]) -> None:
    if event not in _AUDITED_ACTIONS or (scope := current_scope.get()) is None or scope.on_io is None:
        return
    if event == "open" and (not args[2] & _WRITE_FLAGS or args[0] == os.devnull or isinstance(args[0], int)):
        return
    if event != "os.mkdir" or not os.access(args[0], os.F_OK):
        report_io(scope.on_io, _AUDITED_ACTIONS[event], sys._getframe(1))


def _on_call(code: CodeType, offset: int, function: Any, first_argument: object) -> object:
    # A proxy or a mock may compute its attributes, so only real functions are asked for their name.
    if type(function).__module__ != "builtins" or getattr(function, "__name__", "") not in _MONITORED_NAMES:
        return sys.monitoring.DISABLE
    if (scope := current_scope.get()) is not None and scope.on_io is not None and code.co_name != "_write_to_self":
        frame = sys._getframe(1)
        if function in _ARGUMENT_WRITERS:
            action = "writes a file" if any(map(_is_output_file, iter_named_arguments(frame, offset))) else None
        elif function in _DESCRIPTOR_WRITERS:
            action = None if first_argument in (1, 2) else "writes a file"
        else:
            action = _describe_action(getattr(function, "__self__", first_argument))
        if action:
            report_io(scope.on_io, action, frame)
    return None


def _describe_action(receiver: object) -> str | None:
    """Return the side effect of calling a monitored method of `receiver`, or None if there is none."""
    if isinstance(receiver, _csv.Writer):  # It refers to the bound `write` method of its file.
        is_file = any(_is_output_file(getattr(referent, "__self__", None)) for referent in gc.get_referents(receiver))
        return "writes a file" if is_file else None
    if isinstance(receiver, socket.socket):
        return "uses a socket"
    if any(cls.__module__.partition(".")[0] in _DATABASE_PACKAGES for cls in type(receiver).__mro__):
        return "runs a database statement" if hasattr(receiver, "close") else None
    return "writes a file" if _is_output_file(receiver) else None


def _is_output_file(value: object) -> bool:
    """Return whether `value` is a writable file of the operating system, other than stdout and stderr."""
    if not isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom | io.FileIO):
        return False
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    if any(value is stream or value is getattr(stream, "buffer", None) for stream in streams):
        return False
    try:
        return value.fileno() > 2 and value.writable()
    except OSError, ValueError:  # It is in memory, or closed.
        return False


def report_io(on_io: Callable[[str, FrameType | None], None], action: str, frame: FrameType | None) -> None:
    """Call `on_io` with the innermost frame of the project's code, unless the I/O is exempt."""
    if not is_exempt_io(frame):
        while frame is not None and "__whip_name__" not in frame.f_globals:
            frame = frame.f_back
        on_io(action, frame)


def is_exempt_io(frame: FrameType | None) -> bool:
    """Return whether logging, telemetry or an import asks for the I/O that `frame` is about to do."""
    is_in_project = False
    while frame is not None:
        if frame.f_code.co_name == "<module>" or frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        is_in_project = is_in_project or "__whip_name__" in frame.f_globals
        if not is_in_project and f"{frame.f_globals.get('__name__')}.".startswith(_ALLOWED_MODULES):
            return True
        frame = frame.f_back
    return False
