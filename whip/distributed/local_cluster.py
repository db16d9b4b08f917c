"""Starts the cluster for `--cluster local`: a scheduler in this process, and one worker process per core.

Dask's `LocalCluster` is not used, because its workers import the user's script again and repeat its side effects.
A scheduler runs any code that it receives, so this one accepts only TLS connections with a temporary key.
"""

# Much of Dask has no annotations.
# mypy: allow-untyped-calls

import asyncio
import gc
import logging
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import dask
from distributed import Scheduler, Security, Worker

_ON_LOOPBACK: dict[str, Any] = {
    "host": "127.0.0.1",
    "port": 0,
    "protocol": "tls",
    "dashboard": False,
    "dashboard_address": "127.0.0.1:0",
}
_SETTINGS: dict[str, Any] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
_START_SECONDS = 60
# Garbage collection would take a quarter of the import time.
_WORKER_SCRIPT = f"import gc; gc.disable(); from {__name__} import run_worker; run_worker()"


@asynccontextmanager
async def start_local_cluster() -> AsyncIterator[tuple[str, Security]]:
    """Start the cluster, and yield its scheduler address and TLS credentials."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    worker_config: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="whip-cluster-"))
        stack.enter_context(dask.config.set(_SETTINGS))
        supervisors = [asyncio.create_task(_supervise_worker(worker_config)) for _ in range(cores)]
        try:
            security = await asyncio.to_thread(Security.temporary)  # The workers start concurrently.
            scheduler = Scheduler(security=security, local_directory=directory, **_ON_LOOPBACK)
            await stack.enter_async_context(scheduler)
            worker_config.set_result(pickle.dumps((scheduler.address, security, directory)))
            with suppress(TimeoutError):
                async with asyncio.timeout(_START_SECONDS):
                    while len(scheduler.workers) < cores:
                        await asyncio.sleep(0.02)
            yield scheduler.address, security
        finally:
            for supervisor in supervisors:
                supervisor.cancel()
            await asyncio.wait(supervisors)


async def _supervise_worker(worker_config: asyncio.Future[bytes]) -> None:
    while True:
        # Tool output goes to stderr. The new session keeps Ctrl-C from the worker; this process kills it.
        command = (sys.executable, "-P", "-u", "-c", _WORKER_SCRIPT)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, stdout=2, env=environment, start_new_session=True
        )
        try:
            if worker.stdin:
                worker.stdin.write(await worker_config)
            await worker.wait()
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            await worker.wait()


def run_worker() -> None:
    import whip.distributed.tasks  # noqa: F401 (imported early, so that no case's latency includes the import)

    gc.freeze()
    gc.enable()
    asyncio.run(_serve_tasks())


async def _serve_tasks() -> None:
    """Run a Dask worker until standard input closes, which happens however the parent process exits."""
    address, security, directory = pickle.load(sys.stdin.buffer)
    asyncio.get_running_loop().add_reader(os.dup(0), os.killpg, 0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    dask.config.set(_SETTINGS)
    options = {"nthreads": 1, "memory_limit": 0, "local_directory": directory, **_ON_LOOPBACK}
    async with Worker(address, security=security, **options) as worker:
        await worker.finished()
