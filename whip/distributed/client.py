"""Submits tasks to a Dask cluster. Experiments execute only repeatable effects, so Dask may safely retry a task."""

# Much of Dask has no annotations.
# mypy: allow-untyped-calls

import asyncio
import logging
import os
import pickle
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import cast

from distributed import Client, KilledWorker
from msgspec import structs

from whip.distributed.local_cluster import start_local_cluster
from whip.distributed.tasks import EffectTask, JudgeTask, ProjectSpec, TaskRefusal, run_task
from whip.effects.call import Call
from whip.errors import Outage, WhipError
from whip.history.effects import Outcome
from whip.loader.program_loader import LoadedProgram
from whip.schema.types import Json
from whip.scoring.readings import Reading

CONNECT_SECONDS = 10.0
WORKERLESS_SECONDS = 30.0
"""How long the cluster may have no workers, for example while its only worker restarts."""
_RESUME_HINT = "run the same command again to resume"


@asynccontextmanager
async def connect_cluster(address: str) -> AsyncIterator[Cluster]:
    async with AsyncExitStack() as stack:
        for log in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL)  # Failures are reported as case outcomes, without tracebacks.
        security = None
        if address == "local":
            address, security = await stack.enter_async_context(start_local_cluster())
        elif not address.rpartition(":")[2].isdigit():
            raise WhipError(f"--cluster {address!r} is not an address", "give tcp://HOST:PORT of a scheduler, or local")
        try:
            client = Client(
                address, asynchronous=True, set_as_default=False, security=security, timeout=CONNECT_SECONDS
            )
            stack.push_async_callback(client.close)
            await client
        except OSError:
            raise Outage(f"cannot reach the Dask scheduler at {address}", "is it running?") from None
        except (ValueError, TypeError, RuntimeError) as error:
            raise WhipError(f"cannot use the Dask scheduler at {address}: {error}") from None
        cluster = Cluster(client, address, is_local=security is not None)
        await cluster.wait_for_workers()
        yield cluster


class Cluster:
    def __init__(self, client: Client, address: str, *, is_local: bool) -> None:
        self._is_local = is_local
        self._client = client
        self._name = f"the Dask cluster at {address}"
        self._projects: dict[LoadedProgram, ProjectSpec] = {}
        self._refusals: dict[tuple[LoadedProgram, str], dict[str, str]] = {}
        """By (program, gauge name or "" for tools): the reason that each worker refused the task."""
        self._failure: Outage | None = None
        # Calls wait here rather than on the cluster, so that queue time is excluded from their runs' latency.
        self._capacity = asyncio.Condition()
        self._thread_count = self._busy_count = 0
        self._counted_at = 0.0

    async def execute_effect(self, loaded: LoadedProgram, workflow: str, call: Call) -> Outcome:
        async with self._acquire_slot(call.on_queue):
            return cast(
                Outcome,
                await self._dispatch_task(
                    loaded,
                    "",
                    EffectTask(workflow, structs.replace(call, on_queue=None, local=None, models=None, budget=None)),
                ),
            )

    async def run_judge(self, loaded: LoadedProgram, gauge: str, identity: object, run: str, record: Json) -> Reading:
        async with self._acquire_slot(None):
            return cast(Reading, await self._dispatch_task(loaded, gauge, JudgeTask(gauge, identity, run, record)))

    @asynccontextmanager
    async def _acquire_slot(self, on_queue: Callable[[bool], None] | None) -> AsyncIterator[None]:
        with ExitStack() as queued:
            if on_queue:
                on_queue(True)
                queued.callback(on_queue, False)
            async with self._capacity:
                await self._capacity.wait_for(lambda: self._busy_count < self._thread_count)
                self._busy_count += 1
        try:
            if time.monotonic() > self._counted_at + 1:  # Refresh the thread count: workers may join or leave.
                await self.wait_for_workers()
            yield
        finally:
            self._busy_count -= 1
            async with self._capacity:
                self._capacity.notify_all()

    async def wait_for_workers(self) -> list[str]:
        """Wait for at least one worker and return all addresses. After one `Outage`, every later call fails at once."""
        deadline = time.monotonic() + WORKERLESS_SECONDS
        while not self._failure:
            try:
                if thread_counts := await self._client.nthreads():
                    self._thread_count, self._counted_at = sum(thread_counts.values()), time.monotonic()
                    return list(thread_counts)
            except OSError, AttributeError, RuntimeError:  # Dask raises each of these without a scheduler.
                self._failure = Outage(f"{self._name} is out of reach", _RESUME_HINT)
            if time.monotonic() > deadline:
                self._failure = Outage(f"{self._name} has no workers", "start some with `dask worker ADDRESS`")
            await asyncio.sleep(0.05)
        raise self._failure

    async def _dispatch_task(
        self, loaded: LoadedProgram, gauge: str, task: EffectTask | JudgeTask
    ) -> Outcome | Reading:
        if loaded not in self._projects:
            self._projects[loaded] = _describe_project(loaded, self._is_local)
        payload = pickle.dumps((self._projects[loaded], task))
        refusals = self._refusals.setdefault((loaded, gauge), {})
        while True:
            eligible = (
                [worker for worker in await self.wait_for_workers() if worker not in refusals] if refusals else None
            )
            if eligible == []:
                raise Outage(next(iter(refusals.values())), "give every worker the same copy of the project")
            worker, reply = await self._submit_with_retry(payload, eligible)
            result: Outcome | Reading | TaskRefusal = pickle.loads(reply)
            if not isinstance(result, TaskRefusal):
                if not (changed := loaded.files.find_changed_paths(result.reads)):
                    return result
                result = TaskRefusal(f"its copy of the project has another version of {changed[0]}")
            if worker not in refusals:
                refusals[worker] = f"the Dask worker {worker} refused the case: {result.reason}"
                logging.getLogger("whip").warning("warning: %s", refusals[worker])

    async def _submit_with_retry(self, payload: bytes, eligible: list[str] | None) -> tuple[str, bytes]:
        if self._failure:
            raise self._failure
        try:
            return await self._submit_once(payload, eligible) or await self._submit_with_retry(payload, None)
        except KilledWorker:
            raise Outage("every Dask worker that ran the case died", "run it without --cluster") from None
        except Outage:
            raise
        except Exception as error:
            await self.wait_for_workers()
            hint = "the scheduler and its workers need the same whip and Python as this machine"
            raise Outage(f"{self._name} could not run the case: {type(error).__name__}: {error}", hint) from None

    async def _submit_once(self, payload: bytes, eligible: list[str] | None) -> tuple[str, bytes] | None:
        """Submit `payload` and await the reply. Return None if all `eligible` workers leave, where Dask would hang."""
        future = self._client.submit(run_task, payload, key=f"whip-{os.urandom(8).hex()}", workers=eligible)
        reply: asyncio.Future[tuple[str, bytes]] = asyncio.ensure_future(future)
        try:
            while not (await asyncio.wait([reply], timeout=1))[0]:
                present = await self.wait_for_workers()
                if eligible and set(eligible).isdisjoint(present):
                    return None
            if reply.cancelled():  # Dask cancelled it. Propagating that would cancel the whole command.
                raise Outage(f"{self._name} dropped the case", _RESUME_HINT)
            return reply.result()
        finally:
            reply.cancel()
            future.release()


def _describe_project(loaded: LoadedProgram, is_local: bool) -> ProjectSpec:
    settings, is_saved = loaded.settings, False
    with suppress(OSError, UnicodeDecodeError):
        texts = {name: (settings.root / name).read_bytes().decode("utf-8-sig") for name in loaded.source.files}
        is_saved = texts == loaded.source.files
    return ProjectSpec(settings.root, is_local, settings.exec, loaded.source, is_saved, loaded.version)
