"""Asyncio helpers: a concurrent map with a limit, and cancellation shielding."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

_GC_THRESHOLD = 50_000


class TaskSpawner(Protocol):
    def spawn_task[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]: ...


async def await_shielded[T](future: asyncio.Future[T]) -> T:
    """Await `future` without cancelling it if the caller is cancelled.

    Unlike `asyncio.shield`, this logs no traceback if `future` fails after the caller was cancelled.
    """
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        raise
    return future.result()


async def map_concurrently[A, T](
    spawner: TaskSpawner,
    work: Callable[[A], Awaitable[T]],
    items: Sequence[A],
    concurrency: int,
    progress: Callable[[int, int], None] | None = None,
) -> list[T]:
    """Return `work(item)` for each of `items`, in order, running at most `concurrency` calls at a time.

    After an error or a cancellation no further call starts. Running calls are not cancelled, because they may have
    paid for a model response or started an outward effect.
    """
    results: dict[int, T] = {}
    remaining = enumerate(items)
    errors: list[BaseException] = []

    async def process_items() -> None:
        for index, item in remaining:
            try:
                results[index] = await work(item)
                if progress:
                    progress(len(results), len(items))
            except Exception as error:
                errors.append(error)
            if errors:
                return

    if items:
        try:
            with _raise_gc_threshold():
                await asyncio.wait([spawner.spawn_task(process_items()) for _ in range(min(concurrency, len(items)))])
        except asyncio.CancelledError as cancelled:
            errors.append(cancelled)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


@contextmanager
def _raise_gc_threshold() -> Iterator[None]:
    """Raise the young-generation GC threshold. At the default, collections take a seventh of concurrent runs' time."""
    previous = gc.get_threshold()
    if is_raised := 0 < previous[0] < _GC_THRESHOLD:
        gc.set_threshold(_GC_THRESHOLD, *previous[1:])
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(*previous)
