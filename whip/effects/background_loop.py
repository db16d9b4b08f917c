"""One event loop for the whole process, for libraries whose connections or queues outlive a run's own loop."""

import asyncio
import threading

from whip.scope import call_in_scope

_loops: list[asyncio.AbstractEventLoop] = []
_lock = threading.Lock()


def get_background_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if not _loops:
            _loops.append(asyncio.new_event_loop())
            call_in_scope(None, threading.Thread(target=_loops[0].run_forever, name="whip-loop", daemon=True).start)
        return _loops[0]
