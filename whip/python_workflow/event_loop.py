"""The event loop of one async workflow body: a real loop whose timers and clock are those of the run."""

import asyncio
import selectors
import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from types import FrameType
from typing import Any, Protocol

from whip.scope import current_scope

_DEBOUNCERS = ("_wait_for_next_item",)
"""Pydantic AI batches a stream with timeouts that it computes from the real clock. Like sleeps, they vary in length."""


class LoopOwner(Protocol):
    """The body that a `WorkflowLoop` runs."""

    @property
    def elapsed_seconds(self) -> float: ...

    @property
    def blocked_count(self) -> int:
        """The number of outcomes that other threads wait for."""

    def start_timer(self, delay: float, call_site: str, is_sleep: bool, fire: Callable[[], None]) -> Callable[[], None]:
        """Call `fire` on the loop after `delay` seconds of the run's time. Return a function that cancels that."""

    def on_loop_idle(self, has_real_work: bool) -> None:
        """The loop is about to block. `has_real_work` means that it waits for a socket or a real timer."""


class _IdleSelector(selectors.PollSelector):
    def __init__(self, on_idle: Callable[[bool], None]) -> None:
        super().__init__()
        self._on_idle = on_idle

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout != 0:
            self._on_idle(timeout is not None or len(self.get_map()) > 1)  # One is the loop's own wake-up socket.
        return super().select(timeout)


class _RunTimer(asyncio.TimerHandle):
    """A handle for a durable timer, which the run's driver fires instead of the event loop's scheduler."""

    __slots__ = ("on_cancel",)
    on_cancel: Callable[[], None]

    def cancel(self) -> None:
        self.on_cancel()
        super().cancel()


class WorkflowLoop(asyncio.SelectorEventLoop):
    """The event loop of an async workflow. Timers set in the scope of `owner` are durable; all others are ordinary."""

    def __init__(self, owner: LoopOwner) -> None:
        self._owner = owner
        self.job_count = 0
        super().__init__(_IdleSelector(self._on_idle))

    def _on_idle(self, has_real_work: bool) -> None:
        if self.job_count <= self._owner.blocked_count:
            self._owner.on_loop_idle(has_real_work)

    @property
    def _is_in_body(self) -> bool:
        scope: object = current_scope.get()
        return scope is self._owner

    def time(self) -> float:
        return self._owner.elapsed_seconds if self._is_in_body else super().time()

    def call_at[*Ts](
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> asyncio.TimerHandle:
        if not self._is_in_body:
            return super().call_at(when, callback, *args, context=context)
        context = context or copy_context()
        timer = _RunTimer(when, callback, args, self, context)

        def run_callback() -> None:
            if not timer.cancelled():
                callback(*args)

        def fire_timer() -> None:
            self.call_soon(run_callback, context=context)

        timer.on_cancel = self._owner.start_timer(when - self.time(), *_find_call_site(), fire_timer)
        return timer

    def run_in_executor[T, *Ts](self, executor: Any, func: Callable[[*Ts], T], *args: *Ts) -> asyncio.Future[T]:
        """Run `func` on a thread. The loop does not count as idle until it has the result."""
        self.job_count += 1  # First, because the job may block before `submit` returns.
        try:
            future = super().run_in_executor(executor, func, *args)
        except BaseException:
            self.job_count -= 1
            raise
        future.add_done_callback(self._finish_job)
        return future

    def _finish_job(self, _: object) -> None:
        self.job_count -= 1


def _find_call_site() -> tuple[str, bool]:
    """Return the name of the function that is setting an asyncio timer, and whether it is a sleep (not a timeout)."""
    frame: FrameType | None = sys._getframe(2)
    is_sleep = False
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("asyncio."):
        is_sleep = is_sleep or frame.f_code is asyncio.sleep.__code__
        frame = frame.f_back
    name = frame.f_code.co_qualname if frame else ""
    return name, is_sleep or name.startswith(_DEBOUNCERS)
