"""Group commit: all pending writes share one transaction and one fsync."""

import asyncio
from collections.abc import Callable

from whip.store.backends.base import ConflictError, Statement
from whip.store.log import Write
from whip.store.store import Store

RETRY_SECONDS = 1.0
_MAX_UNBATCHED_WRITES = 32
_Batch = list[tuple[Write, "asyncio.Future[None] | None"]]


class _UncancellableFuture(asyncio.Future[None]):
    """A future that cannot be cancelled. A task that awaits it receives its cancellation after the write finishes."""

    def cancel(self, msg: object = None) -> bool:
        return False


class GroupCommitWriter:
    """Batches one event loop's writes to the store."""

    def __init__(self, store: Store, is_alone: Callable[[], bool] | None) -> None:
        """`is_alone` returns whether a single run is using the event loop.

        Pass None if the application owns the loop; the store is then called only from worker threads.
        """
        self.store = store
        self.is_alone = is_alone or bool
        self._inline = is_alone is not None and store.db.is_local
        self._unbatched_count = 0
        self._loop = asyncio.get_running_loop()
        self._pending: _Batch = []
        self._is_writing = False
        self._unreported_error: Exception | None = None

    def submit_write(self, write: Write) -> asyncio.Future[None]:
        """Return a future that resolves when `write` is durable. A `ConflictError` fails only the conflicting write."""
        # A single run has nothing to batch with, so write at once. Yield periodically for timers and Ctrl-C.
        if self._inline and not self._pending and self._unbatched_count < _MAX_UNBATCHED_WRITES and self.is_alone():
            self._unbatched_count += 1
            future = self._loop.create_future()
            self._resolve_futures([(write, future)], self._store_writes([write]))
        else:
            self._unbatched_count = 0
            self._enqueue_write(write, future := _UncancellableFuture(loop=self._loop))
        return future

    async def write_statements(self, *statements: Statement) -> None:
        """Store `statements` atomically, and wait until they are durable."""
        await self.submit_write(Write(statements=list(statements)))

    def enqueue_statements(self, *statements: Statement) -> None:
        """Queue `statements` to be stored atomically, no later than any subsequent write."""
        self._enqueue_write(Write(statements=list(statements)), None)

    def enqueue_with_retry(self, statement: Statement) -> None:
        """Queue `statement` for the next group commit, and retry it every `RETRY_SECONDS` until it is stored."""

        def retry_on_error(future: asyncio.Future[None]) -> None:
            if future.exception():
                self._loop.call_later(RETRY_SECONDS, self.enqueue_with_retry, statement)

        self._enqueue_write(Write(statements=[statement]), future := self._loop.create_future())
        future.add_done_callback(retry_on_error)

    async def flush(self) -> None:
        """Wait for all queued writes, and raise the first error from `enqueue_statements`."""
        if self._pending or self._is_writing:
            await self.submit_write(Write())
        if error := self._unreported_error:
            self._unreported_error = None
            raise error

    async def call_store[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the blocking store function `function`, in a worker thread unless inline calls are allowed."""
        return function(*args, **kwargs) if self._inline else await asyncio.to_thread(function, *args, **kwargs)

    def _enqueue_write(self, write: Write, future: asyncio.Future[None] | None) -> None:
        if not self._pending and not self._is_writing:
            self._loop.call_soon(self._write_group)
        self._pending.append((write, future))

    def _write_group(self) -> None:
        group, self._pending = self._pending, []
        writes = [write for write, _ in group]
        if self._inline:
            self._resolve_futures(group, self._store_writes(writes))
        else:
            self._is_writing = True
            stored = self._loop.run_in_executor(None, self._store_writes, writes)
            stored.add_done_callback(lambda _: self._finish_group(group, stored.result()))

    def _finish_group(self, group: _Batch, errors: list[Exception | None]) -> None:
        self._is_writing = False
        self._resolve_futures(group, errors)
        if self._pending:
            self._write_group()

    def _store_writes(self, writes: list[Write]) -> list[Exception | None]:
        try:
            self.store.log.write_batch(writes)
        except Exception as error:
            if isinstance(error, ConflictError) and (half := len(writes) // 2):
                return self._store_writes(writes[:half]) + self._store_writes(writes[half:])
            return [error] * len(writes)
        return [None] * len(writes)

    def _resolve_futures(self, group: _Batch, errors: list[Exception | None]) -> None:
        for (_, future), error in zip(group, errors, strict=True):
            if future is None:
                self._unreported_error = self._unreported_error or error
            elif error:
                future.set_exception(error)
            else:
                future.set_result(None)
