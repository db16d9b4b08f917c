"""Runs a workflow's function on a thread of its own, and passes its requests to the executor as actions.

The body never touches the run's state. It appends to `actions` and blocks or awaits; the executor, on the driver's
thread, reads the actions and resolves them. The executor delivers one outcome and waits until the body is idle before
it delivers the next, so a re-execution sees the same interleaving.
"""

import asyncio
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from math import ceil
from pathlib import Path
from time import monotonic
from types import FrameType
from typing import Any

from msgspec import Struct

from whip.effects.call import LocalEffect
from whip.effects.http.protocols import run_blocking
from whip.effects.thread_pool import EAGER_WAIT_SECONDS, create_held_lock
from whip.errors import BlockedError, WhipError
from whip.history.effects import EffectRequest, Outcome
from whip.history.run_state import Effect
from whip.program.protocols import Activity
from whip.python_workflow.event_loop import WorkflowLoop
from whip.python_workflow.http_interceptor import BodyInterceptor
from whip.python_workflow.io_guard import install_io_guard
from whip.python_workflow.library_hooks import install_library_hooks
from whip.schema.validation import format_duration
from whip.scope import Scope, call_in_scope, current_scope, is_in_coroutine, propagate_scope_to_threads

STEP_SECONDS = 1.0
"""How long the driver waits for a body to become idle before it saves the log and goes on without that."""


class Invocation(Struct, eq=False):
    """An effect `request` that the workflow function has made, and whose outcome it waits for."""

    request: EffectRequest
    local: LocalEffect | None = None
    is_outward: bool = False
    same_if: tuple[str, ...] | None = None
    """The arguments by which an outward request is matched with the log. None means all."""
    timeout_seconds: float | None = None
    delay_seconds: float | None = None
    on_outcome: Callable[[Outcome | None], None] | None = None
    """Called on the driver's thread. None as the argument means that the body is being discarded."""
    on_match: Callable[[Outcome], None] | None = None
    """Called on the driver's thread with the logged outcome, as soon as the request is found in the log."""
    is_cancelled: bool = False
    effect_id: str = ""
    due: int = 0
    """For a timer, when it expires in the body's own time."""
    effect: Effect | None = None
    """Its entry in the run's state, once it has one."""

    @property
    def is_executed(self) -> bool:
        """Whether the effect's outcome came from executing it in this process, not from a recording or a person."""
        return self.effect is not None and self.effect.source in ("", "stand_in")


class Progress(Outcome, frozen=True):
    """A partial result of a running effect, such as some events of a stream. It is not logged."""


class Cancellation(Struct):
    invocation: Invocation


class MarkAction(Struct):
    name: str


class UndeclaredIo(Struct):
    """Reports that the workflow function is about to do I/O outside a tool. It blocks until `permit` is set."""

    description: str
    permit: threading.Event


class Completion(Struct):
    result: Any = None
    error: BaseException | None = None


type Action = Invocation | Cancellation | MarkAction | UndeclaredIo | Completion


class Body(Scope):
    def __init__(self, seed: str, started_at: int, wake_driver: Callable[[], None]) -> None:
        self.actions: deque[Action] = deque()
        self.notify_driver = wake_driver
        self._blocked_drivers: list[threading.Lock] = []
        self._may_wait = True
        self.now = self._started_at = started_at
        self.is_reexecuting = True
        self.error: WhipError | None = None
        """Why the run cannot go on, through no fault in its logic. It stays set if the body catches the exception."""
        self.uses_threads = False
        """Whether work may be under way on a thread that cannot be observed, so that idleness is uncertain."""
        self.on_io = self._on_io
        self.http_interceptor = BodyInterceptor(self)
        self._seed = seed
        self._generators: dict[str, random.Random] = {}
        self._lock = threading.Lock()
        self._loop: WorkflowLoop | None = None
        self._thread: threading.Thread | None = None
        self._blocked: set[Invocation] = set()
        self._io_permit: threading.Event | None = None
        self._undelivered_count = 0
        self._is_idle = self._has_real_work = self._is_closed = False
        self._step_deadline = 0.0

    # Called on the driver's thread

    def start_function(self, function: Callable[[], Any], *, is_async: bool) -> None:
        install_io_guard()
        install_library_hooks(Body)
        propagate_scope_to_threads()
        context = copy_context()
        context.run(current_scope.set, None)
        run = partial(self._run_coroutine if is_async else self._run_function, function)
        self._thread = threading.Thread(target=run, name="whip-workflow", daemon=True, context=context)
        self._step_deadline = monotonic() + STEP_SECONDS
        call_in_scope(None, self._thread.start)

    @property
    def activity(self) -> Activity:
        if self._is_idle:
            return "busy" if self._has_real_work else "idle"
        return "running" if monotonic() < self._step_deadline else "busy"

    def wait_for_step(self) -> None:
        """Block for up to `EAGER_WAIT_SECONDS`, once per step, until the workflow function becomes idle.

        Most steps take less time than waking the driver asynchronously would.
        """
        if not self._may_wait:
            return
        self._may_wait = False
        self._blocked_drivers.append(is_woken := create_held_lock())
        if not self._is_idle and not self.error:
            is_woken.acquire(timeout=EAGER_WAIT_SECONDS)
        self._blocked_drivers.clear()

    def deliver_outcome(self, invocation: Invocation, outcome: Outcome, now: int) -> None:
        self._may_wait = True
        with self._lock:
            if not isinstance(outcome, Progress):
                self.now, self._io_permit = max(self.now, now), None
            # While another thread is blocked, this one may wait for it without telling. The body's loop does tell.
            is_observed = self._loop is not None and self._loop.job_count >= len(self._blocked)
            has_other_blocked = invocation in self._blocked and len(self._blocked) > 1
            self._is_idle = (has_other_blocked and not is_observed) or self._is_closed
            self._blocked.discard(invocation)
            self._step_deadline = monotonic() + STEP_SECONDS
            if invocation.on_outcome:
                invocation.on_outcome(outcome)

    def discard(self) -> None:
        """Unwind the function. Whatever it still requests raises `CancelledError`, and its I/O is refused."""
        with self._lock:
            while self._blocked:  # A thread may still wait after the function has returned, and would prevent exit.
                if on_outcome := self._blocked.pop().on_outcome:
                    on_outcome(None)
            if self._is_closed:
                return
            self._is_closed = self.is_reexecuting = True
        if self._io_permit:
            self._io_permit.set()
        if loop := self._loop:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_cancel_tasks, loop)

    # Called on the body's threads

    def wake_driver(self) -> None:
        try:
            self._blocked_drivers.pop().release()
        except IndexError:
            self.notify_driver()

    def _run_function(self, function: Callable[[], Any]) -> None:
        current_scope.set(self)
        try:
            try:
                result = function()
            finally:
                run_blocking(self.http_interceptor.close_streams())
        except BaseException as error:
            self._complete(Completion(error=error))
        else:
            self._complete(Completion(result))

    def _run_coroutine(self, function: Callable[[], Any]) -> None:
        async def run_function() -> None:
            current_scope.set(self)
            try:
                self._check_open()
                try:
                    result = function()
                    result = await result if isawaitable(result) else result
                finally:
                    await self.http_interceptor.close_streams()
                self._complete(Completion(result))
            except BaseException as error:
                self._complete(Completion(error=error))

        self._loop = loop = WorkflowLoop(self)
        with suppress(BaseException), asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(run_function())
        self._complete(Completion(error=SystemExit("a task stopped the workflow's event loop")))

    def _complete(self, completion: Completion) -> None:
        with self._lock:
            if self._is_closed:
                return
            self.actions.append(completion)
            self._is_closed = self._is_idle = True
            self._has_real_work = False
        self.wake_driver()

    @property
    def is_open(self) -> bool:
        return not (self._is_closed or self.error)

    @property
    def has_ended_live(self) -> bool:
        """Whether this live run has completed, so that any caller is a thread that outlived the workflow function."""
        return self._is_closed and not self.is_reexecuting

    def _check_open(self) -> None:
        if not self.is_open:
            raise asyncio.CancelledError

    def emit_action(self, action: Action) -> None:
        self._check_open()
        self.actions.append(action)
        if self.activity != "running":
            self.wake_driver()

    @contextmanager
    def track_thread_job(self) -> Iterator[None]:
        """Keep the workflow's event loop from counting as idle while the block awaits work on another thread."""
        with self._lock:
            self._undelivered_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._undelivered_count -= 1

    @property
    def blocked_count(self) -> int:
        return len(self._blocked)

    def on_loop_idle(self, has_real_work: bool) -> None:
        with self._lock:
            if self._undelivered_count or self._is_closed:
                return
            self._is_idle, self._has_real_work = True, has_real_work
        self.wake_driver()

    def wait_for_outcome(self, invocation: Invocation) -> Outcome:
        """Block this thread until `invocation` has its outcome."""
        outcomes: list[Outcome | None] = []
        is_resolved = create_held_lock()

        def on_outcome(outcome: Outcome | None) -> None:
            outcomes.append(outcome)
            is_resolved.release()

        invocation.on_outcome = on_outcome
        self.block_on(invocation)
        is_resolved.acquire()
        if outcomes[0] is None:
            raise asyncio.CancelledError
        return outcomes[0]

    async def await_outcome(self, invocation: Invocation) -> Outcome:
        """Await the outcome of `invocation`, on the body's own event loop or on one that the body has started."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[Outcome] = loop.create_future()

        def resolve_future(outcome: Outcome | None) -> None:
            if outcome is None:
                future.cancel()
            elif not future.done():
                future.set_result(outcome)

        def resolve_threadsafe(outcome: Outcome | None) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(resolve_future, outcome)

        if loop is self._loop:
            invocation.on_outcome = partial(self.call_on_loop, resolve_future)
            self.emit_action(invocation)
        else:
            invocation.on_outcome = resolve_threadsafe
            self.block_on(invocation)
        try:
            return await future
        except asyncio.CancelledError:
            self.cancel_invocation(invocation)
            raise

    def owns_loop(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        return loop is self._loop

    def block_on(self, invocation: Invocation, has_update: Callable[[], bool] | None = None) -> None:
        """Submit `invocation` to the driver, and mark the workflow function as idle until its outcome arrives.

        Pass `has_update` if `invocation` is already submitted. If it returns True, nothing is marked.
        """
        is_certain = threading.current_thread() is self._thread and not is_in_coroutine()
        with self._lock:
            self._check_open()
            if has_update is None:
                self.actions.append(invocation)
            elif has_update():
                return
            self._blocked.add(invocation)
            self.uses_threads |= not is_certain
            if self._loop and self._loop.job_count and threading.current_thread() is not self._thread:
                self._loop.call_soon_threadsafe(lambda: None)  # The loop knows whether its other jobs are blocked too.
                if self.activity == "running":
                    return
            else:
                self._is_idle = True
        self.wake_driver()

    def cancel_invocation(self, invocation: Invocation) -> None:
        if not (self._is_closed or self.error or invocation.is_cancelled):
            invocation.is_cancelled = True
            with self._lock:
                self._blocked.discard(invocation)
            self.emit_action(Cancellation(invocation))

    def call_on_loop(self, callback: Callable[[Outcome | None], None], outcome: Outcome | None) -> None:
        """Schedule `callback` on the body's loop, which is not idle until it has run. The caller holds the lock."""

        def run_callback() -> None:
            with self._lock:
                self._undelivered_count -= 1
            callback(outcome)

        if self._loop and not self._is_closed:
            self._undelivered_count += 1
            self._loop.call_soon_threadsafe(run_callback)

    @property
    def elapsed_seconds(self) -> float:
        return (self.now - self._started_at) / 1e6

    def start_timer(self, delay: float, call_site: str, is_sleep: bool, fire: Callable[[], None]) -> Callable[[], None]:
        if self._is_closed or self.error:
            fire()
            return lambda: None
        args = {"after": format_delay(delay), "in": call_site} | ({"sleep": True} if is_sleep else {})
        timer = Invocation(EffectRequest("timer.wait", "asyncio", args), delay_seconds=max(delay, 0.0))
        timer.due = self.now + to_micros(delay)
        timer.on_outcome = partial(self.call_on_loop, lambda _: fire())
        self.emit_action(timer)
        return partial(self.cancel_invocation, timer)

    def get_time_micros(self) -> int:
        return self.now

    def get_generator(self, purpose: str) -> random.Random:
        """Return the run's random number generator for `purpose`. Every re-execution gets the same sequence."""
        return self._generators.setdefault(purpose, random.Random(f"{self._seed} {purpose}"))

    def _on_io(self, action: str, frame: FrameType | None) -> None:
        if self.has_ended_live:
            return
        location = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "a thread of the workflow"
        description = f"{location} {action} outside a tool"
        if not self.is_reexecuting:
            with self._lock:
                if self._io_permit is None:
                    self._io_permit, self._step_deadline = threading.Event(), 0.0
                    self.actions.append(UndeclaredIo(description, self._io_permit))
                    self.wake_driver()
                permit = self._io_permit
            permit.wait()
        if self.is_reexecuting:
            hint = "move it into a function with @whip.tool, or @whip.tool(repeatable=True) if it only reads"
            raise self.block_run(BlockedError(f"{description}, which a re-execution must not do", hint))

    def block_run(self, error: WhipError) -> WhipError:
        """Stop the run because of `error`, whatever the body does next. Return `error`, for the caller to raise."""
        self.error, self._step_deadline = self.error or error, 0.0
        self.wake_driver()
        return error


MAX_DELAY_SECONDS = 1000 * 365 * 24 * 3600.0


def to_micros(seconds: float) -> int:
    """Return `seconds` in microseconds, rounded up so that a timer never fires before its deadline."""
    return ceil(min(max(seconds, 0), MAX_DELAY_SECONDS) * 1e6)


def format_delay(seconds: float) -> str:
    """Return `seconds` as a duration in whole milliseconds, such as `1500ms`."""
    return format_duration(round(min(max(seconds, 0), MAX_DELAY_SECONDS) * 1000))


def _cancel_tasks(loop: asyncio.AbstractEventLoop) -> None:
    for task in asyncio.all_tasks(loop):
        task.cancel()
