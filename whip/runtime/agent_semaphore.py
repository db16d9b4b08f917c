"""Limits each agent's concurrent turns to its capacity, across all live runs and processes."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from whip.runtime.concurrency import await_shielded
from whip.runtime.persistence.group_commit import GroupCommitWriter
from whip.store.tables import agent_slots

_POLL_SECONDS = 0.02


class AgentPermit(Struct, frozen=True):
    release: Callable[[], None]


class AgentSemaphore:
    def __init__(self, writer: GroupCommitWriter, owner: str) -> None:
        self._writer = writer
        self._owner = owner
        self._waiters: dict[str, tuple[asyncio.Lock, asyncio.Event]] = {}

    async def acquire_permit(self, agent: str, capacity: int) -> AgentPermit:
        lock, released = self._waiters.setdefault(agent, (asyncio.Lock(), asyncio.Event()))
        async with lock:  # Only one waiter per agent polls the store.
            while True:
                released.clear()
                await self._writer.flush()
                if permit := await self._try_acquire(agent, capacity, released):
                    return permit
                timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, released.set)
                await released.wait()
                timer.cancel()

    async def _try_acquire(self, agent: str, capacity: int, released: asyncio.Event) -> AgentPermit | None:
        def release_slot(slot: int | None) -> None:
            if slot is not None:
                self._writer.enqueue_with_retry(agent_slots.release_slot(agent, slot, self._owner))
                released.set()

        db = self._writer.store.db
        acquisition = asyncio.ensure_future(
            self._writer.call_store(agent_slots.acquire_slot, db, agent, capacity, self._owner)
        )
        try:
            slot = await await_shielded(acquisition)
        except asyncio.CancelledError:  # The store may still grant the slot, which must then be released.
            acquisition.add_done_callback(
                lambda done: release_slot(None if done.cancelled() or done.exception() else done.result())
            )
            raise
        return None if slot is None else AgentPermit(partial(release_slot, slot))
