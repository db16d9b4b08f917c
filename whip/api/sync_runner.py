"""Runs coroutines from sync code on a private event loop."""

import asyncio
import atexit
import os
import signal
import threading
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from whip.errors import WhipError

_CLOSED_MESSAGE = "the project was closed during this call"


class _SelfClosingLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def __del__(self) -> None:
        """Close the loop, except in a forked child: that would unregister the parent's files from the selector."""
        if not self.is_closed() and self._pid == os.getpid() and not self.is_running():
            self.close()


class SyncRunner:
    """A replacement for `asyncio.Runner`, whose signal handling calls `repr` on the whole result of each call."""

    def __init__(self) -> None:
        self.loop = _SelfClosingLoop()
        self._in_use = threading.RLock()
        self._task: asyncio.Task[Any] | None = None

    def run[T](self, coroutine: Coroutine[Any, Any, T], on_interrupt: Callable[[], None] = lambda: None) -> T:
        """Run `coroutine` to completion and return its result. `on_interrupt` is called on Ctrl-C."""
        if _is_loop_running():
            return _call_in_thread(self.run, coroutine)
        with self._in_use:
            if self.loop.is_closed():
                coroutine.close()
                raise WhipError(_CLOSED_MESSAGE)
            self._task = task = self.loop.create_task(coroutine)
            try:
                return self._run_interruptibly(task, on_interrupt)
            except asyncio.CancelledError:
                raise WhipError(_CLOSED_MESSAGE) from None
            finally:
                self._task = None

    def _run_interruptibly[T](self, task: asyncio.Task[T], on_interrupt: Callable[[], None]) -> T:
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return self.loop.run_until_complete(task)

        def handle_interrupt(*_: object) -> None:
            """Cancel `task` on the first SIGINT, and raise `KeyboardInterrupt` on the second."""
            on_interrupt()
            if task.cancelling() or not task.cancel():
                raise KeyboardInterrupt
            self.loop.call_soon_threadsafe(lambda: None)

        signal.signal(signal.SIGINT, handle_interrupt)
        try:
            result = self.loop.run_until_complete(task)
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if task.cancelling():
            raise KeyboardInterrupt
        return result

    def finish_in_background(
        self, tasks: Collection[asyncio.Task[None]], exit_timeout: float, on_done: Callable[[], None]
    ) -> None:
        """Run the loop on a thread until `tasks` are done. Interpreter exit waits up to `exit_timeout` seconds."""

        async def wait_for_tasks() -> None:
            while tasks:
                await asyncio.wait(tasks)

        def run_loop() -> None:
            with suppress(WhipError):
                self.run(wait_for_tasks())
                on_done()
            atexit.unregister(thread.join)

        thread = threading.Thread(target=run_loop, name="whip-loop", daemon=True)
        atexit.register(thread.join, exit_timeout)
        thread.start()

    def close(self, cleanup: Coroutine[Any, Any, None]) -> None:
        """Cancel any call in progress on another thread, run `cleanup`, and close the loop."""
        if _is_loop_running():
            return _call_in_thread(self.close, cleanup)
        cancelled = None
        while not self._in_use.acquire(timeout=0.01):
            if (task := self._task) and task is not cancelled:
                self.loop.call_soon_threadsafe((cancelled := task).cancel)
        try:
            self.run(cleanup)
        finally:
            self.run(_cancel_remaining_tasks())
            self.loop.close()
            self._in_use.release()


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _call_in_thread[T](function: Callable[[Coroutine[Any, Any, T]], T], coroutine: Coroutine[Any, Any, T]) -> T:
    """Return `function(coroutine)` from a new thread, for a caller with a running event loop, such as a notebook."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, function, coroutine).result()


async def _cancel_remaining_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.01)
    await asyncio.get_running_loop().shutdown_asyncgens()
