"""Adapts libraries that do work on threads or loops of their own to the event loop of a workflow's body."""

from contextvars import copy_context
from functools import cache
from typing import Any

from whip.effects.background_loop import get_background_loop
from whip.effects.import_hooks import register_import_hook
from whip.scope import current_scope


@cache
def install_library_hooks(body_class: type[Any]) -> None:
    """Install the hooks, which apply only while the current scope is an instance of `body_class`."""

    def patch_anyio(backend: Any) -> None:
        original = backend.AsyncIOBackend.run_sync_in_worker_thread.__func__

        async def run_in_worker_thread(*args: Any, **kwargs: Any) -> Any:
            if not isinstance(body := current_scope.get(), body_class):
                return await original(*args, **kwargs)
            with body.track_thread_job():
                return await original(*args, **kwargs)

        backend.AsyncIOBackend.run_sync_in_worker_thread = classmethod(run_in_worker_thread)

    def patch_litellm(logging_worker: Any) -> None:
        original = logging_worker.LoggingWorker.ensure_initialized_and_enqueue

        def enqueue_callback(worker: Any, async_coroutine: Any, *args: Any, **kwargs: Any) -> None:
            """Queue a LiteLLM callback on the background event loop, so that LiteLLM's only worker stays on one loop.

            A re-execution drops the callback, which may have side effects.
            """
            if not isinstance(body := current_scope.get(), body_class):
                original(worker, async_coroutine, *args, **kwargs)
            elif body.is_reexecuting:
                async_coroutine.close()
                for on_discard in filter(None, (*args, kwargs.get("on_discard"))):
                    on_discard()
            else:
                context = copy_context()
                context.run(current_scope.set, None)
                get_background_loop().call_soon_threadsafe(
                    lambda: original(worker, async_coroutine, *args, **kwargs), context=context
                )

        logging_worker.LoggingWorker.ensure_initialized_and_enqueue = enqueue_callback

    register_import_hook("anyio._backends._asyncio", patch_anyio)
    register_import_hook("litellm.litellm_core_utils.logging_worker", patch_litellm)
