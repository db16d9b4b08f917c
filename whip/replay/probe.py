"""Replays a pin in memory until the program makes a request that has no stored outcome. Nothing is executed."""

from collections.abc import Mapping

from msgspec import Struct

from whip.errors import BlockedError
from whip.history.run_state import Effect
from whip.pins.model import Pin, RecordedEffect
from whip.program.components import list_request_components
from whip.replay.handler import ReplayHandler
from whip.runtime.active_run import ActiveRun
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectScheduler


class Probe(Struct, frozen=True):
    """The result of replaying a pin without executing effects: how many recorded requests a version repeats."""

    followed: int = 0
    """The number of leading recorded effects that the version requests too, and whose outcomes are current."""
    behavior: str = ""
    """The run's `hash_behavior` if it made exactly the recorded requests, otherwise empty."""
    is_as_recorded: bool = False
    """Whether `behavior` is also that of the recording."""


class ProbeHandler(ReplayHandler):
    """A replay handler that executes nothing: it stalls the run at the first request that has no stored outcome."""

    def start_new_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        driver.mark_stalled(BlockedError("the request has no stored outcome"))


def count_current_effects(pin: Pin, program: ExecutableProgram, recorded_hashes: Mapping[str, str]) -> int:
    """Return the index of the first recorded effect after the cut whose outcome is stale, or else the effect count.

    An outcome is stale if it was an outage, or if its tool, model or files differ in `program`. `recorded_hashes` are
    the component hashes of the version that made the recording.
    """
    renamed = {pin.recording.workflow: program.loaded.workflow.name}

    def is_current(recorded: RecordedEffect) -> bool:
        workflow, effect = renamed.get(recorded.workflow, recorded.workflow), recorded.effect
        if workflow not in program.workflows:
            return False
        if program.get_workflow(workflow).is_outward(effect.request):
            return True
        old_hashes = map(recorded_hashes.get, list_request_components(recorded.workflow, effect.request))
        new_hashes = map(program.get_component_hash, list_request_components(workflow, effect.request))
        if effect.outward or [*old_hashes] != [*new_hashes]:
            return False
        if (outcome := effect.outcome) is None:
            return True
        is_outage = outcome.failure is not None and outcome.failure.kind == "outage"
        return not is_outage and not program.loaded.find_changed_reads(outcome.reads)

    effects = pin.recorded_effects
    stale = (recorded.index for recorded in effects if not pin.is_in_prefix(recorded) and not is_current(recorded))
    return next(stale, len(effects))
