"""Indexes the stored runs in the background, so that the first search does not have to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from whip.api.resources import LazyStore
from whip.errors import WhipError
from whip.search.finder import search_runs
from whip.store.tables.runs import RunFilter


@contextmanager
def index_in_background(store: LazyStore) -> Iterator[None]:
    """Index the runs of `store` on a thread, newest first, until all are indexed or the block ends."""
    stop_requested = threading.Event()

    def index_runs() -> None:
        with suppress(WhipError):  # A search reports the same error.
            for _ in search_runs(store.open(), RunFilter(), (), ()) if store.exists else ():
                if stop_requested.is_set():
                    return

    thread = threading.Thread(target=index_runs, name="whip-index")
    thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        thread.join()
