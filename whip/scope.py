"""Tracks on whose behalf users' code is running: a workflow's body, a tool or a judge.

Decorated functions consult the current scope, so the same call is an effect in a workflow, is refused in an
experiment's tool, and is an ordinary call outside whip. Users' modules import this one, so it loads almost nothing.
"""

import sys
import time
from collections.abc import Callable, Container
from contextvars import ContextVar
from functools import cache, partial, wraps
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

from whip.errors import BlockedError, WhipError

if TYPE_CHECKING:
    from random import Random

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and keyword arguments of a call."""


TOOL_ATTRIBUTE = "__whip_tool__"


class ToolDeclaration(NamedTuple):
    """A function and the options that `@whip.tool` gave it."""

    function: Callable[..., Any]
    repeatable: bool
    idempotent: bool
    same_if: tuple[str, ...] | None
    stand_in: Callable[..., Any] | None

    @property
    def name(self) -> str:
        qualified_name = getattr(self.function, "__qualname__", type(self.function).__name__)
        return qualified_name.rpartition("<locals>.")[2]


class DispatchedTool(NamedTuple):
    """A tool that an agent framework is about to call. Its `function` may or may not have `@whip.tool`."""

    name: str
    """The name by which the model calls it."""
    function: Callable[..., Any]
    injected: frozenset[str] = frozenset()
    """The parameters that the framework supplies. They are not part of the request."""
    is_awaited: bool = False
    """Whether the framework awaits the call, also that of a sync function."""
    context: object = None
    """The application's object that the function receives and may change."""
    state: object = None
    """The graph's state, which the function may update through its result."""
    call_id: str = ""

    @property
    def declaration(self) -> ToolDeclaration | None:
        return getattr(self.function, TOOL_ATTRIBUTE, None)


class Scope:
    """Decides what a call of a decorated function does. This base class just makes the call."""

    is_inherited = True
    """Whether a thread that is started in this scope stays in it."""
    on_io: Callable[[str, FrameType | None], None] | None = None
    """If set, it is called before any I/O with a description and the project's frame, and may raise."""

    def call_tool(self, tool: ToolDeclaration, arguments: Arguments) -> Any:
        """Return what calling `tool` returns, which for an async tool is an awaitable."""
        return tool.function(*arguments[0], **arguments[1])

    def call_workflow(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Return what calling the workflow's own, undecorated `function` returns."""
        return function(*arguments[0], **arguments[1])

    def intercept_tool(self, tool: DispatchedTool) -> Callable[..., Any] | None:
        """Return what a framework must call in place of `tool.function`, or None if it may call that."""
        return None

    def stop_experiment(self, error: BlockedError) -> None:
        """Raise `error` if outward tools must not run here. The experiment stops even if the caller catches it."""

    def record_mark(self, name: str) -> None:
        pass

    def sleep(self, seconds: float) -> Any:
        return sys.modules["asyncio"].sleep(seconds) if is_in_coroutine() else time.sleep(max(seconds, 0))

    def wait_for_signal(self, name: str, annotation: Any, timeout_seconds: float | None) -> Any:
        raise WhipError("`whip.wait_for_signal` must be called in a workflow's body, outside any tool")

    def get_time_micros(self) -> int:
        return time.time_ns() // 1000

    def get_generator(self, purpose: str) -> Random:
        from random import SystemRandom

        return SystemRandom()


class CallScope(Scope):
    """The scope of one call of a tool or a judge, as a context manager.

    With `holds_outward`, an outward function is refused before it runs, and the `with` block raises `BlockedError`
    even if the caller catches that. A framework's undeclared tool is outward unless `executable_tools` names it.
    """

    def __init__(self, caller: str, holds_outward: bool, executable_tools: Container[str] = ()) -> None:
        self._executable_tools = executable_tools
        self._caller = caller
        self._holds_outward = holds_outward
        self._error: BlockedError | None = None

    def __enter__(self) -> Self:
        self._token = current_scope.set(self)
        if self._holds_outward:
            propagate_scope_to_threads()
            holding_scopes.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        current_scope.reset(self._token)
        if self._holds_outward:
            holding_scopes.discard(self)
            if self._error:
                raise self._error

    def call_tool(self, tool: ToolDeclaration, arguments: Arguments) -> Any:
        if self._holds_outward and not tool.repeatable:
            raise self.refuse_tool(tool)
        return super().call_tool(tool, arguments)

    def intercept_tool(self, tool: DispatchedTool) -> None:
        is_executable = tool.declaration.repeatable if tool.declaration else tool.name in self._executable_tools
        if self._holds_outward and not is_executable:
            raise self.refuse_tool(tool)

    def stop_experiment(self, error: BlockedError) -> None:
        if self._holds_outward:
            self._error = error
            raise error

    def refuse_tool(self, tool: ToolDeclaration | DispatchedTool) -> BlockedError:
        message = f"{self._caller} calls the outward tool `{tool.name}`, which must not run in an experiment or a judge"
        hint = f"call `{tool.name}` from the workflow, or declare it repeatable if it only reads or computes"
        if isinstance(tool, DispatchedTool):
            hint = f"run the agent in a Python workflow, or declare `{tool.name}` repeatable if it only reads"
        self._error = BlockedError(message, hint)
        return self._error


class HoldingScope(Protocol):
    def refuse_tool(self, tool: ToolDeclaration) -> WhipError:
        """Block the work of this scope because of a call of the outward `tool`, and return the error to raise."""


holding_scopes: set[HoldingScope] = set()
"""The calls and bodies in progress during which no outward tool may run."""


def refuse_during_experiment(tool: ToolDeclaration) -> None:
    """Raise if an experiment's call is in progress. A thread without a scope may be working for any of them."""
    if errors := [scope.refuse_tool(tool) for scope in holding_scopes.copy()]:
        raise errors[0]


def is_in_coroutine() -> bool:
    """Return whether an event loop is running on this thread."""
    try:
        return "asyncio" in sys.modules and bool(sys.modules["asyncio"].get_running_loop())
    except RuntimeError:
        return False


current_scope: ContextVar[Scope | None] = ContextVar("whip_scope", default=None)


def call_in_scope[T](scope: Scope | None, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    token = current_scope.set(scope)
    try:
        return function(*args, **kwargs)
    finally:
        current_scope.reset(token)


@cache
def propagate_scope_to_threads() -> None:
    """Make threads and thread pool jobs inherit the scope that starts them, which Python's default does not."""
    from concurrent.futures import ThreadPoolExecutor
    from threading import Thread

    start, submit = Thread.start, ThreadPoolExecutor.submit

    @wraps(start)
    def start_thread(thread: Thread) -> None:
        if (scope := current_scope.get()) is not None and scope.is_inherited:
            vars(thread)["run"] = partial(call_in_scope, scope, thread.run)
        start(thread)

    def submit_job(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (scope := current_scope.get()) is None:
            return submit(pool, function, *args, **kwargs)
        # A worker thread that this starts outlives the scope, so only the job inherits it.
        return call_in_scope(None, submit, pool, partial(call_in_scope, scope, function), *args, **kwargs)

    for cls, name, replacement in ((Thread, "start", start_thread), (ThreadPoolExecutor, "submit", submit_job)):
        setattr(cls, name, replacement)
