"""Estimates the cost of a case without running it."""

from msgspec import Struct

from whip.experiments.case_result import UNFINISHED, CaseOptions
from whip.experiments.case_runner import CaseRunner
from whip.history.run_state import count_model_calls
from whip.pins.model import Pin
from whip.replay.planner import ReplayPlan
from whip.scoring.readings import Reading


class CaseCost(Struct, frozen=True):
    regenerates: bool
    calls: int
    readings: dict[str, Reading]
    """The readings that are already stored."""


async def estimate_cost(runner: CaseRunner, pin: Pin, options: CaseOptions) -> CaseCost:
    """Estimate the cost of `pin`. With `options.score_recording`, preload the recording's readings first."""
    plan, record = runner.plan_case(pin, options)
    header, regenerates = pin.header, record is None or record.status in UNFINISHED
    readings = runner.scorer.get_stored_readings(record.run, header) if record else {}
    sides = [
        readings,
        *([runner.scorer.get_stored_readings(header.checksum, header)] if options.score_recording else ()),
    ]
    judged = [
        gauge
        for gauge in runner.gauge_set.model_judges
        if not runner.gauge_set.get_skip_reason(gauge, header.name, header.expected)
    ]
    calls = sum(gauge not in side for side in sides for gauge in judged)
    calls *= not options.skip_model_judges
    workflow_calls = _count_workflow_calls(runner, pin, plan) if regenerates else 0
    if workflow_calls and not await runner.has_all_outcomes(pin, plan):
        calls += workflow_calls
    return CaseCost(regenerates, calls, readings)


def _count_workflow_calls(runner: CaseRunner, pin: Pin, plan: ReplayPlan) -> int:
    """Estimate how many model calls a regeneration of `pin` makes: the recorded ones that `plan` cannot replay.

    In input-replay, that is all of them if a rule or an agent was edited.
    """
    program = runner.run_manager.context.get_executable(runner.loaded)
    model_answers = [answer for answer in pin.recorded_effects for _ in range(count_model_calls(answer.effect))]
    if not model_answers or not program.model_call_sites:
        return program.model_call_sites
    components = pin.recording.used.items() if plan.mode == "input-replay" else ()
    is_edited = any(
        name.startswith(("rule ", "agent ")) and program.manifest.get(name) != digest for name, digest in components
    )
    if plan.follow:  # The version has already been seen to make the recorded requests up to there.
        return max(1, sum(answer.index >= plan.follow for answer in model_answers))
    return sum(is_edited or not pin.is_in_prefix(answer) or answer.index in plan.reexecute for answer in model_answers)
