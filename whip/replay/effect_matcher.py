"""Matches a regeneration's requests to equal recorded requests, in order. Each recorded effect matches once."""

from collections import deque

from whip.history.effects import EffectRequest
from whip.history.run_state import Effect
from whip.pins.model import Pin, RecordedEffect
from whip.replay.planner import ReplayPlan
from whip.replay.request_keys import build_request_key
from whip.replay.surrogate_lookups import is_reusable_lookup
from whip.runtime.executable_program import ExecutableProgram


class RecordedEffectMatcher:
    def __init__(self, pin: Pin, plan: ReplayPlan, program: ExecutableProgram) -> None:
        self._program = program
        self._renamed = {pin.recording.workflow: program.loaded.workflow.name}
        self._unindexed: dict[str, list[tuple[str, RecordedEffect]]] = {}
        """By tool name, or "" for other kinds. A framework's tool has its options only once it has been requested."""
        self._unused: dict[bytes, deque[RecordedEffect]] = {}
        self._outward_only: set[int] = set()
        """The indexes of the recorded effects that answer only a request that is held."""
        self._matches: dict[tuple[str, str], RecordedEffect | None] = {}
        self.unmatched_outward: dict[int, RecordedEffect] = {}
        """Recorded outward effects that the regeneration has not requested yet, by index."""
        self.first_new_outward: EffectRequest | None = None

        cut = pin.cut_seq if plan.mode == "prefix-replay" else 0
        for recorded in pin.recorded_effects if may_match_recording(pin, plan, program) else ():
            effect, workflow = recorded.effect, self._renamed.get(recorded.workflow, recorded.workflow)
            if is_settled_in_prefix(recorded, pin, cut):
                continue
            held = workflow in program.workflows and program.get_workflow(workflow).is_outward(effect.request)
            is_reusable = plan.may_replay(pin, recorded) or is_reusable_lookup(pin, recorded, workflow, program)
            if held or is_reusable:
                self._unindexed.setdefault(_get_tool_name(effect.request), []).append((workflow, recorded))
            if held and not is_reusable:
                self._outward_only.add(recorded.index)
            if held and (effect.outward or not self._is_undeclared(workflow, effect.request)):
                self.unmatched_outward[recorded.index] = recorded

    def _is_undeclared(self, workflow: str, request: EffectRequest) -> bool:
        return request.kind == "tool.call" and request.target not in self._program.workflows[workflow].tools

    def match_effect(self, run: str, workflow: str, effect: Effect) -> RecordedEffect | None:
        """Return the recorded effect that matches `effect`, if any. Repeated calls return the same match."""
        if (run, effect.id) not in self._matches:
            for owner, unindexed in self._unindexed.pop(_get_tool_name(effect.request), ()):
                key = build_request_key(self._program, owner, unindexed.effect.request)
                self._unused.setdefault(key, deque()).append(unindexed)
            candidates = self._unused and self._unused.get(build_request_key(self._program, workflow, effect.request))
            is_held = effect.outward or self._program.get_workflow(workflow).is_outward(effect.request)
            while candidates and not is_held and candidates[0].index in self._outward_only:
                self.unmatched_outward.pop(candidates.popleft().index, None)
            self._matches[run, effect.id] = recorded = candidates.popleft() if candidates else None
            if recorded:
                self.unmatched_outward.pop(recorded.index, None)
            elif effect.outward:
                self.first_new_outward = self.first_new_outward or effect.request
        return self._matches[run, effect.id]


def _get_tool_name(request: EffectRequest) -> str:
    return request.target if request.kind == "tool.call" else ""


def may_match_recording(pin: Pin, plan: ReplayPlan, program: ExecutableProgram) -> bool:
    """Return whether regenerating `pin` under `plan` could match any request to a recorded effect.

    It cannot under prefix-replay if only repeatable effects follow the cut, because those are re-executed.
    """
    if plan.mode != "prefix-replay" or plan.follow or pin.trace.children or pin.prefix.pending:
        return True
    if pin.recording.redaction:  # A request with a surrogate gets its recorded answer after the cut too.
        return True
    is_outward = program.get_workflow(program.loaded.workflow.name).is_outward
    return any(is_outward(effect.request) for effect in pin.trace.state.get_effects_unsettled_at(pin.cut_seq))


def is_settled_in_prefix(recorded: RecordedEffect, pin: Pin, cut: int) -> bool:
    """Return whether `recorded` ended before event number `cut`, or is in a child run whose outcome is recorded."""
    effect, top = recorded.effect, recorded.top_level
    if top.requested_seq > cut:
        return False
    if pin.trace.state.effects.get(effect.id) is effect:
        return effect.id in pin.prefix.effects and effect.id not in pin.prefix.pending
    return top.outcome is not None or top.id not in pin.prefix.pending
