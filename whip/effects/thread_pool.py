"""An unbounded pool of daemon threads for blocking calls.

Before a worker starts a job while other jobs or results are queued, it wakes one spare worker. The spare needs the GIL,
so it takes over only if the job blocks or runs long. Many fast jobs therefore run on one thread, and their results
reach the event loop in one callback and share one commit; slow jobs get a thread each.

`ThreadPoolExecutor` does not serve: it joins its threads at exit, so a tool that hangs would block Ctrl-C, it never
ends idle threads, and it wakes the event loop once per result.
"""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import Any
from weakref import WeakSet

_IDLE_SECONDS = 20.0
EAGER_WAIT_SECONDS = 0.002
"""How long an event loop may block for a thread, which is cheaper than being woken by it."""

type _Future = asyncio.Future[Any]
type _Job = tuple[_Future, Context, Callable[..., Any], tuple[Any, ...]]
type _Result = tuple[_Future, Any, BaseException | None]


def run_in_thread[T](function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """Call `function(*args)` on a worker thread. Cancelling the future skips the call only if it has not started."""
    future = asyncio.get_running_loop().create_future()
    _pool.submit_job((future, copy_context(), function, args))
    return future


def run_in_thread_eagerly[T](function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
    """Call `function` on a worker thread at once, and block the event loop up to `EAGER_WAIT_SECONDS` for the result.

    A fast call returns a completed future, which saves the loop a wake-up and several iterations.
    """
    future = asyncio.get_running_loop().create_future()
    _pool.submit_and_wait((future, copy_context(), function, args))
    return future


def create_held_lock() -> threading.Lock:
    """Return a lock that blocks its next `acquire` until another thread releases it: a cheap `threading.Event`."""
    lock = threading.Lock()
    lock.acquire()
    return lock


class _ThreadPool:
    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        # Woken last in, first out, so that surplus workers time out.
        self._idle_workers: dict[threading.Lock, None] = {}
        self._is_spare_waking = False
        self._scheduled_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
        self._results: deque[_Result] = deque()
        self._blocked_loops: dict[asyncio.AbstractEventLoop, tuple[threading.Lock, list[_Result]]] = {}

    def submit_job(self, job: _Job) -> None:
        """Queue `job`. A worker is woken after the loop's ready callbacks, so that they do not contend for the GIL."""
        self._jobs.append(job)
        if (loop := job[0].get_loop()) not in self._scheduled_loops:
            self._scheduled_loops.add(loop)
            loop.call_soon(self._start_jobs, loop)

    def submit_and_wait(self, job: _Job) -> None:
        loop, ready, batch = job[0].get_loop(), create_held_lock(), list[_Result]()
        self._blocked_loops[loop] = ready, batch
        try:
            self._jobs.append(job)
            self._wake_spare()
            ready.acquire(timeout=EAGER_WAIT_SECONDS)
        finally:
            if self._blocked_loops.pop(loop, None) is None:  # A worker removed the entry in order to fill `batch`.
                if not batch:
                    ready.acquire()
                _resolve_futures(batch)

    def _start_jobs(self, loop: asyncio.AbstractEventLoop) -> None:
        self._scheduled_loops.discard(loop)
        if self._jobs:
            self._wake_spare()

    def _wake_spare(self) -> None:
        with self._lock:
            if self._is_spare_waking:
                return
            self._is_spare_waking = True
            if self._idle_workers:
                self._idle_workers.popitem()[0].release()
                return
        try:
            threading.Thread(target=self._run_worker, name="whip-tool", daemon=True).start()
        except RuntimeError:  # The system's thread limit is reached, so the jobs wait for the existing workers.
            self._is_spare_waking = False
            self._flush_results()

    def _run_worker(self) -> None:
        wake_lock = create_held_lock()
        while True:
            self._is_spare_waking = False
            self._flush_results()
            self._drain_jobs()
            with self._lock:
                self._idle_workers[wake_lock] = None
            self._flush_results()  # Last, so that the woken event loop does not have to wait for the GIL.
            if not wake_lock.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if wake_lock in self._idle_workers:
                        del self._idle_workers[wake_lock]
                        return
                wake_lock.acquire()  # Another thread released it just as the wait timed out.

    def _drain_jobs(self) -> None:
        while True:
            try:
                future, context, function, args = self._jobs.popleft()
            except IndexError:
                return
            if (self._jobs or self._results) and not self._is_spare_waking:
                self._wake_spare()
            if not future.cancelled():
                try:
                    self._results.append((future, context.run(function, *args), None))
                except BaseException as error:
                    self._results.append((future, None, error))

    def _flush_results(self) -> None:
        """Send the queued results to their event loops, one batch per loop, since each wake-up releases the GIL."""
        batches: dict[asyncio.AbstractEventLoop, list[_Result]] = {}
        with suppress(IndexError):
            while True:
                result = self._results.popleft()
                batches.setdefault(result[0].get_loop(), []).append(result)
        for loop, batch in batches.items():
            if waiter := self._blocked_loops.pop(loop, None):
                ready, delivered = waiter
                delivered.extend(batch)
                ready.release()
            else:
                with suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(_resolve_futures, batch)


def _resolve_futures(batch: list[_Result]) -> None:
    for future, result, error in batch:
        if future.done():
            continue
        if error is None:
            future.set_result(result)
        else:  # `Future.set_exception` does not accept StopIteration.
            future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)


_pool = _ThreadPool()
os.register_at_fork(after_in_child=_pool.reset_state)
