"""The resources that a project opens on first use: its store, its runtime and the event loops for sync calls."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import asyncio

    from whip.api.sync_runner import SyncRunner
    from whip.api.workspace import Workspace
    from whip.effects.budget import Budget
    from whip.history.run_tree import RunTree
    from whip.loader.program_loader import LoadedProgram
    from whip.receipts.import_guard import ImportGuard
    from whip.runtime.context import RuntimeContext
    from whip.runtime.executable_program import ExecutableProgram
    from whip.runtime.persistence.group_commit import GroupCommitWriter
    from whip.runtime.run_manager import RunManager
    from whip.store.backends.base import Database
    from whip.store.log import Log
    from whip.store.store import Store
    from whip.store.tables.runs import RunTable

CLOSE_GRACE_SECONDS = 5.0


class LazyStore:
    """A store that is opened on first use, and again after `close`."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._lock = threading.RLock()
        self._store: Store | None = None
        self._connection: Database | None = None  # Set before `_store`, so that opening can be interrupted.

    @property
    def exists(self) -> bool:
        """Whether the store can be opened without creating a file. Read-only calls check this first."""
        return self._store is not None or "://" in self._address or Path(self._address).exists()

    @property
    def db(self) -> Database:
        return self.open().db

    @property
    def log(self) -> Log:
        return self.open().log

    @property
    def runs(self) -> RunTable:
        return self.open().runs

    def open(self) -> Store:
        if self._store is None:
            from whip.store.store import Store

            with self._lock:
                if self._store is None:
                    self._store = Store(self._address, self._set_connection)
        return self._store

    def _set_connection(self, db: Database) -> None:
        self._connection = db

    def stop_reconnecting(self) -> None:
        """Stop waiting for an unreachable database server, so that Ctrl-C takes effect promptly."""
        if self._connection:
            self._connection.shorten_reconnect_timeout()

    def close(self) -> None:
        if store := self._store:
            self._store = self._connection = None
            store.close()


class Runtime:
    """A project's runtime context, with one run manager per event loop."""

    def __init__(
        self,
        workspace: Workspace,
        store: LazyStore,
        *,
        before_live_run: Callable[[LoadedProgram], None],
        after_live_run: Callable[[LoadedProgram, RunTree], Awaitable[None]],
    ) -> None:
        """`before_live_run` raises to refuse a live run. `after_live_run` is awaited when one finishes or suspends."""
        self.before_live_run = before_live_run
        self.stop_reconnecting = store.stop_reconnecting
        self._after_live_run = after_live_run
        self._workspace = workspace
        self._store = store
        self._lock = threading.RLock()
        self._context: RuntimeContext | None = None
        self._managers: dict[asyncio.AbstractEventLoop, RunManager] = {}
        self._runners: list[SyncRunner] = []
        self._idle_runners: list[SyncRunner] = []

    @property
    def context(self) -> RuntimeContext:
        if self._context is None:
            from whip.runtime.context import RuntimeContext

            with self._lock:
                if self._context is None:
                    store, loader = self._store.open(), self._workspace.loader
                    self._context = RuntimeContext(store, loader, self.before_live_run, self._after_live_run)
        return self._context

    @property
    def import_guard(self) -> ImportGuard:
        return self._workspace.import_guard

    def is_current(self, context: RuntimeContext) -> bool:
        """Return whether `context` is the open context, and not one from before `close`."""
        return context is self._context

    @property
    def manager(self) -> RunManager:
        """The run manager of the running event loop."""
        import asyncio

        loop = asyncio.get_running_loop()
        if (manager := self._managers.get(loop)) is None:
            from whip.runtime.run_manager import RunManager

            for other_loop in list(self._managers):
                if other_loop.is_closed():
                    self._managers.pop(other_loop, None)
            own_loop = any(runner.loop is loop for runner in list(self._runners))
            manager = self._managers[loop] = RunManager(self.context, own_loop=own_loop)
        return manager

    @property
    def writer(self) -> GroupCommitWriter:
        """The group commit writer of the running event loop. Async code accesses the store through it."""
        return self.manager.writer

    async def prepare_program(
        self, loaded: LoadedProgram, *, live: bool, budget: Budget | None = None
    ) -> ExecutableProgram:
        """Return `loaded` ready to execute. Raise if it would fail midway or, for a `live` run, is not approved."""
        self.context.dispatcher.check_ready(loaded, budget)
        if live:
            self.before_live_run(loaded)
        return await self.manager.get_executable(loaded)

    def run_sync[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()`, flush its writes and return its result. Concurrent threads each use a pooled loop."""
        try:
            runner = self._idle_runners.pop()
        except IndexError:
            from whip.api.sync_runner import SyncRunner

            self._runners.append(runner := SyncRunner())

        async def call_and_flush() -> T:
            result = await function()
            if runner.loop in self._managers:
                await self.writer.flush()
            return result

        try:
            return runner.run(call_and_flush(), self.stop_reconnecting)
        finally:
            if (manager := self._managers.get(runner.loop)) and manager.late_tasks:
                runner.finish_in_background(
                    manager.late_tasks, CLOSE_GRACE_SECONDS, on_done=lambda: self._idle_runners.append(runner)
                )
            elif runner in self._runners:  # Otherwise another thread has closed it.
                self._idle_runners.append(runner)

    async def shut_down_manager(self) -> None:
        """Shut down the run manager of the running event loop, if it has one, and close its model clients."""
        import asyncio

        context = self._context
        if manager := self._managers.pop(asyncio.get_running_loop(), None):
            await manager.shut_down(CLOSE_GRACE_SECONDS)
            if context:
                await context.dispatcher.aclose()

    def close(self) -> None:
        """Shut down the event loops of sync calls, and close the store."""
        try:
            while self._runners:
                self._runners.pop().close(self.shut_down_manager())
        finally:
            self._idle_runners.clear()
            self._managers.clear()
            self._context = None
            self._store.close()
