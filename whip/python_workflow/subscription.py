"""Lets a body receive the progress of an effect before its outcome."""

import asyncio
from contextlib import suppress
from queue import SimpleQueue

from whip.history.effects import Outcome
from whip.python_workflow.body import Body, Invocation, Progress


class Subscription:
    """Receives the updates of `invocation`: any `Progress`, then its outcome. Reads block unless `is_async` is set."""

    def __init__(self, body: Body, invocation: Invocation, *, is_async: bool) -> None:
        self._body = body
        self._invocation = invocation
        self._loop = asyncio.get_running_loop() if is_async else None
        self._updates: SimpleQueue[Outcome | None] = SimpleQueue()
        self._has_update = asyncio.Event()
        self._last_update: list[Outcome | None] = []
        self._is_on_body_loop = is_async and body.owns_loop(self._loop)
        self.is_on_foreign_loop = is_async and not self._is_on_body_loop
        invocation.on_outcome = self._put_update

    async def start(self) -> Outcome:
        """Request the effect, and return its first update."""
        if self._is_on_body_loop:
            self._body.emit_action(self._invocation)
        else:
            self._body.block_on(self._invocation)
        try:
            return await self._wait_for_update()
        except asyncio.CancelledError:
            self._body.cancel_invocation(self._invocation)
            raise

    async def get_update(self) -> Outcome:

        if not self._is_on_body_loop:
            self._body.block_on(self._invocation, lambda: bool(self._last_update) or not self._updates.empty())
        return await self._wait_for_update()

    async def _wait_for_update(self) -> Outcome:
        while self._loop and self._updates.empty() and not self._last_update:
            self._has_update.clear()
            await self._has_update.wait()
        update = self._last_update[0] if self._last_update else self._updates.get()
        if not isinstance(update, Progress):
            self._last_update = [update]
        if update is None:
            raise asyncio.CancelledError
        return update

    def publish(self, value: object) -> None:
        """Pass `value` to the body as a `Progress`. It is called on the driver's thread."""
        self._body.deliver_outcome(self._invocation, Progress(value), 0)

    def _put_update(self, update: Outcome | None) -> None:
        self._updates.put(update)
        if self._loop and self.is_on_foreign_loop:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._has_update.set)
        # Even for a sync reader: the body's loop must report again that it is idle.
        self._body.call_on_loop(lambda _: self._has_update.set() if self._is_on_body_loop else None, update)
