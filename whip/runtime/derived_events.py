"""The events and outcomes that the driver derives from a child run or from an error. Pure."""

from whip.effects.model.errors import ProviderOutage
from whip.errors import BlockedError, Paused, WhipError
from whip.history import events as ev
from whip.history.effects import Failure, Outcome
from whip.history.ids import compute_input_hash, derive_child_run_id
from whip.history.run_state import Effect


def build_child_start(parent_id: str, parent: ev.RunStarted, effect: Effect) -> ev.RunStarted:
    """Return the first event of the child that `effect` invokes. `parent` is the first event of `parent_id`."""
    logical_id, request = derive_child_run_id(parent.run, effect.id), effect.request
    seed = parent.seed and compute_input_hash((parent.seed, effect.id))
    return ev.RunStarted(
        logical_id, request.target, parent.edition, request.args, parent.mode, None, parent_id, None, seed
    )


def build_child_outcome(end: ev.Terminal) -> Outcome:
    """Return the outcome that a parent sees when its child ends with `end`."""
    if isinstance(end, ev.RunCompleted):
        return Outcome(end.result, types=end.types)
    if isinstance(end, ev.RunCancelled):
        return Outcome(failure=Failure("child_failed", "the child was cancelled"))
    fields = end.error if isinstance(end.error, dict) else {"value": end.error} if end.kind == "fail" else {}
    return Outcome(failure=Failure("child_failed", end.reason, fields=fields))


def build_stall_event(error: WhipError) -> ev.RunStalled:
    if isinstance(error, BlockedError):
        return ev.RunStalled("blocked", str(error))
    lost_answer = isinstance(error, ProviderOutage) and error.lost_answer
    return ev.RunStalled("paused" if isinstance(error, Paused) else "error", str(error), lost_answer)
