"""Replays a recording from its input on its recorded outcomes alone. No tool or model is called, nothing is stored."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from whip.effects.dispatcher import Dispatcher
from whip.errors import BlockedError
from whip.history import events as ev
from whip.history.run_state import Effect
from whip.pins.model import Pin, PinHeader, Recording
from whip.replay.handler import ReplayHandler
from whip.replay.planner import ReplayPlan
from whip.replay.shared_answers import SharedAnswers
from whip.runtime.active_run import ActiveRun
from whip.runtime.clock import VirtualClock
from whip.runtime.driver import Driver
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectScheduler


class _RecordedOnlyHandler(ReplayHandler):
    def _start_unmatched(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        if effect.status == "pending":
            driver.mark_stalled(BlockedError(f"its request to `{effect.request.target}` is not the recorded one"))


def find_divergence(recording: Recording, program: ExecutableProgram) -> str | None:
    """Return how `program` departs from `recording` when it is given the recorded outcomes, or None if it does not."""
    # With the cut at the end, every recorded outcome is in the prefix and may be reused.
    whole = replace(recording, cut_seq=sum(len(commit.events) for commit in recording.log.commits), redaction=None)
    with ThreadPoolExecutor(1) as executor:  # The caller's thread may have a running event loop.
        return executor.submit(asyncio.run, _replay_pin(Pin(PinHeader("", "", whole), whole), program)).result()


async def _replay_pin(pin: Pin, program: ExecutableProgram) -> str | None:
    recorded, dispatcher = pin.trace.state, Dispatcher(program.loaded.settings)
    handler = _RecordedOnlyHandler(
        pin, ReplayPlan("input-replay"), program, dispatcher, None, None, SharedAnswers(program)
    )
    driver = Driver(program, handler, VirtualClock(recorded.started_at, None if recorded.end else recorded.now))
    driver.start_run(pin.recording.run, replace(recorded.start, mode="regen", parent=None))
    await driver.drive_tree()
    state = driver.root.state
    if driver.stalled:
        return driver.stalled.message
    if [mark.name for mark in state.marks] != [mark.name for mark in recorded.marks]:
        return "it reaches other marks"
    if not isinstance(recorded.end, ev.RunCancelled) and state.end != recorded.end:
        return "it ends with another result"
    return None
