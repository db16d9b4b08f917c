"""The worker loop: claims and resumes runs that are new, signalled, due, or orphaned by a dead process."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from whip.errors import Outage, WhipError
from whip.runtime.clock import get_time_micros
from whip.runtime.concurrency import await_shielded
from whip.runtime.persistence.run_writer import STALLED_RETRY_MICROS, OwnershipLostError
from whip.runtime.run_manager import DriveResult, RunManager
from whip.store.log import DamagedLogError
from whip.store.tables.runs import RunRow

_POLL_SECONDS = 0.01
_SWEEP_SECONDS = 1.0
_CLAIM_BATCH_SIZE = 64


class Worker:
    def __init__(
        self,
        manager: RunManager,
        concurrency: int,
        on_stop: Callable[[DriveResult], None],
        on_error: Callable[[WhipError], None],
    ) -> None:
        self._manager = manager
        self._concurrency = concurrency
        self._on_stop = on_stop
        self._on_error = on_error
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wakeup = asyncio.Event()
        self._stopping = False
        self._until_idle = False
        self._crash: BaseException | None = None

    def stop(self) -> None:
        self._stopping = True
        self._wakeup.set()

    async def process_runs(self, *, until_idle: bool, grace: float) -> None:
        """Process runs until stopped. With `until_idle`, return when no run is due, and raise store errors."""
        loop, context = asyncio.get_running_loop(), self._manager.context

        def wake_worker() -> None:
            loop.call_soon_threadsafe(self._wakeup.set)

        context.listeners.append(wake_worker)
        claim_task = loop.create_task(self._claim_runs(until_idle))
        try:
            await await_shielded(claim_task)  # Cancelling in the middle of a claim would leak the claimed runs.
        finally:
            self.stop()
            await asyncio.wait([claim_task])
            context.listeners.remove(wake_worker)
            await self._manager.shut_down(grace, self._tasks)
        if self._crash:
            raise self._crash

    async def _claim_runs(self, until_idle: bool) -> None:
        loop, manager = asyncio.get_running_loop(), self._manager
        runs, call = manager.store.runs, manager.writer.call_store
        self._until_idle, next_sweep = until_idle, 0.0
        while not self._stopping:
            self._wakeup.clear()
            was_idle, due = not self._tasks, None
            try:
                if not next_sweep:
                    await call(runs.retry_stalled)
                if loop.time() >= next_sweep or (until_idle and was_idle):
                    next_sweep = loop.time() + _SWEEP_SECONDS
                    await call(runs.release_orphans)
                limit = min(self._concurrency - len(self._tasks), _CLAIM_BATCH_SIZE)
                claimed = await call(runs.claim_due, manager.context.owner, get_time_micros(), limit) if limit else []
                for row in claimed:
                    self._tasks[row.id] = manager.spawn_task(self._process_run(row, self._tasks.get(row.id)))
                if claimed:
                    await asyncio.sleep(0)
                    continue
                if until_idle and was_idle:
                    return
                due = await call(runs.get_next_due) if limit else None
            except WhipError as error:
                self._handle_error(error)
            timeout = next_sweep - loop.time()
            await self._wait_for_work(timeout if due is None else min(timeout, (due - get_time_micros()) / 1e6))

    async def _wait_for_work(self, seconds: float) -> None:
        loop, db = asyncio.get_running_loop(), self._manager.store.db
        deadline = loop.time() + seconds
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._wakeup.wait()
                    return
            with suppress(WhipError):
                if await self._manager.writer.call_store(db.poll_notifications):
                    return
            if loop.time() >= deadline:
                return

    async def _process_run(self, row: RunRow, previous_task: asyncio.Task[None] | None) -> None:
        try:
            if previous_task:  # The previous task has released the run, but may still be scoring it.
                await previous_task
            if result := await self._resume_run(row):
                self._on_stop(result)
        except WhipError as error:
            self._handle_error(error)
            await asyncio.sleep(0 if self._stopping else _SWEEP_SECONDS)
        except Exception as error:
            self._crash = error
            self.stop()
        finally:
            if self._tasks.get(row.id) is asyncio.current_task():
                del self._tasks[row.id]
            self._wakeup.set()

    async def _resume_run(self, row: RunRow) -> DriveResult | None:
        """Resume `row`. If the run is corrupt or crashes, report the error and postpone it so that others proceed."""
        try:
            return await self._manager.resume_run(row)
        except OwnershipLostError:
            return None
        except Exception as error:
            if isinstance(error, WhipError) and not isinstance(error, DamagedLogError):
                raise
            await self._manager.writer.call_store(
                self._manager.store.runs.postpone_run, row.id, get_time_micros() + STALLED_RETRY_MICROS
            )
            self._on_error(
                error if isinstance(error, WhipError) else Outage(f"an internal error stopped {row.id}: {error!r}")
            )
            return None

    def _handle_error(self, error: WhipError) -> None:
        if self._until_idle:
            self._crash = error
            self.stop()
        else:
            self._on_error(error)
