"""The asyncio tasks that execute the effects of one run tree."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from whip.history.effects import Outcome
from whip.history.events import OutcomeSource
from whip.runtime.clock import Clock

type EffectKey = tuple[str, str]
"""A run id and an effect id."""
type Work = Callable[[], Awaitable[Outcome]]
type ResultCallback = Callable[[EffectKey, OutcomeSource, Outcome | BaseException], None]


class EffectTasks:
    __slots__ = ("_clock", "_wakeup", "finished", "outward", "queued", "running")

    def __init__(self, clock: Clock) -> None:
        self.queued: dict[EffectKey, tuple[Work, OutcomeSource, bool]] = {}
        self.running: dict[EffectKey, asyncio.Future[Outcome]] = {}
        self.outward: dict[EffectKey, asyncio.Future[Outcome]] = {}
        """Tasks of outward effects whose outcome is not yet durable. They may outlive the driver."""
        self.finished: list[EffectKey] = []
        """The keys in `outward` whose task has finished."""
        self._clock = clock
        self._wakeup: asyncio.Future[None] | None = None

    @property
    def has_queued_outward(self) -> bool:
        return any(is_outward for _, _, is_outward in self.queued.values())

    def start_queued(self, callback: ResultCallback) -> None:
        self._clock.set_executing(True)
        for key, (work, source, is_outward) in self.queued.items():
            self.running[key] = task = asyncio.ensure_future(_start_work(work))
            if is_outward:
                self.outward[key] = task
            if task.done():
                self._handle_done(callback, key, source, task)
            else:
                task.add_done_callback(partial(self._handle_done, callback, key, source))
        self.queued.clear()

    def _handle_done(
        self, callback: ResultCallback, key: EffectKey, source: OutcomeSource, task: asyncio.Future[Outcome]
    ) -> None:
        if not task.cancelled():
            callback(key, source, task.exception() or task.result())
        if key in self.outward:
            self.finished.append(key)
        if self.running.get(key) is task:
            del self.running[key]
            self._clock.set_executing(bool(self.running))
        self.wake_driver()

    def discard_logged(self, is_logged: Callable[[str, str], bool]) -> None:
        finished, self.finished = self.finished, []
        for key in finished:
            if is_logged(*key):
                self.outward.pop(key, None)
            else:
                self.finished.append(key)

    def detach_or_cancel(self, key: EffectKey) -> None:
        """Stop waiting for the effect `key`. Cancel its task unless the effect is outward."""
        self.queued.pop(key, None)
        if task := self.running.pop(key, None):
            self._clock.set_executing(bool(self.running))
            if key not in self.outward:
                task.cancel()

    def cancel_repeatable(self) -> None:
        for key in [key for key in self.running if key not in self.outward]:
            self.detach_or_cancel(key)

    async def wait_for_wakeup(self, seconds: float | None) -> None:
        loop = asyncio.get_running_loop()
        self._wakeup = loop.create_future()
        timer = None if seconds is None else loop.call_later(seconds, self.wake_driver)
        try:
            await self._wakeup
        finally:
            self._wakeup = None
            if timer:
                timer.cancel()

    def wake_driver(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)


def _start_work(work: Work) -> Awaitable[Outcome]:
    try:
        return work()
    except Exception as error:
        failed = asyncio.get_running_loop().create_future()
        failed.set_exception(error)
        return failed
