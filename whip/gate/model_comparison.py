"""Runs `whip suppose --compare-models`: evaluates one program under several models, each paired with the first."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, structs

from whip.effects.budget import Budget
from whip.errors import BlockedError, Outage
from whip.experiments.case_result import UNFINISHED, Estimate
from whip.gate.baseline import Baseline
from whip.gate.net_loss import MARGIN
from whip.gate.paired_evaluation import PairedEvaluation
from whip.gate.result import CaseSide, GateCase, GaugeDefinition, MarkCounts, PairedStatistics, VariantIdentity
from whip.gate.statistics import GaugeStatistics, mark_side
from whip.gate.suite_changes import build_definitions
from whip.gate.variant import LocalVariant, Progress
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.runtime.run_manager import RunManager
from whip.stats.betting import ALPHA

type PairedVerdict = Literal["better", "worse", "non-inferior", "undetermined"]


class ModelScore(Struct, frozen=True):
    """One gauge under one model. The first model has no `pairs` or `verdict`."""

    counts: MarkCounts
    pairs: PairedStatistics | None = None
    verdict: PairedVerdict | None = None
    """What is proven against the first model. "non-inferior" means within a margin of 0.05."""


class ModelRow(Struct, frozen=True):
    model: str
    """The model's name, as it was requested."""
    version: str
    gauges: dict[str, ModelScore]
    """By gauge, with the `std.` gauges."""
    blocked: dict[str, str]
    """The reason that each blocked case has no result, by pin."""
    errors: dict[str, str]
    """The error of each case that could not be run or judged, by pin."""


class ModelComparison(Struct, kw_only=True):
    workflow: str
    program: str
    pins: int
    models: list[ModelRow] = []
    model_calls: int = 0
    spend: float = 0.0
    notes: list[str] = []
    estimate: Estimate | None = None
    """Set only by a dry run, which has no other results."""

    @property
    def exit_code(self) -> int:
        if any(row.errors for row in self.models):
            return Outage.exit_code
        return BlockedError.exit_code if any(row.blocked for row in self.models) else 0


async def compare_models(
    run_manager: RunManager,
    programs: Mapping[str, LoadedProgram],
    pins: PinRepository,
    headers: Sequence[PinHeader],
    budget: Budget,
    *,
    again: bool,
    dry_run: bool,
    concurrency: int,
    progress: Progress | None,
) -> ModelComparison:
    """Compare `programs`, which maps each model's name to the program under that model, on the pins in `headers`."""
    (first_name, first), *others = (
        (name, LocalVariant(run_manager, loaded, pins, budget)) for name, loaded in programs.items()
    )
    baseline = Baseline(VariantIdentity("program", first_name, first.profile.version), first)
    definitions = build_definitions(first.profile.gauges, first.profile.gauges, (), ())
    rows, epoch = list[ModelRow](), 0
    result = ModelComparison(
        workflow=first.profile.workflow, program=first.profile.program, pins=len(headers), models=rows
    )
    names = [header.name for header in headers]
    for name, variant in others:
        evaluation = PairedEvaluation(variant, baseline, concurrency, progress)
        if dry_run:
            old_costs, new_costs = await evaluation.estimate_pins(names, again=again)
            costs = new_costs if result.estimate else old_costs + new_costs
            result.estimate = result.estimate or Estimate()
            for cost in costs:
                result.estimate.add_case(cost.regenerates, cost.calls)
            continue
        await evaluation.evaluate_pins(names, again=again, epoch=epoch)
        epoch = variant.epoch
        cases = evaluation.build_gate_cases(headers, definitions)
        for case in cases:
            mark_side(case.baseline, definitions)
            mark_side(case.candidate, definitions)
        if not rows:
            own_cases = [structs.replace(case, candidate=case.baseline) for case in cases]
            rows.append(_build_row(first_name, first.profile.version, own_cases, definitions, is_paired=False))
        rows.append(_build_row(name, variant.profile.version, cases, definitions, is_paired=True))
    result.model_calls, result.spend = budget.calls, budget.spend
    return result


def _build_row(
    name: str, version: str, cases: list[GateCase], definitions: list[GaugeDefinition], *, is_paired: bool
) -> ModelRow:
    scores = {}
    for definition in definitions:
        statistics = GaugeStatistics(definition, cases, ALPHA)
        summary = statistics.build_summary()
        paired = (summary.pairs, _decide_verdict(statistics)) if is_paired else (None, None)
        scores[definition.name] = ModelScore(summary.candidate, *paired)
    blocked = {case.case: case.candidate.reason for case in cases if case.candidate.status == "blocked"}
    errors = {case.case: error for case in cases if (error := _find_error(case.candidate))}
    return ModelRow(name, version, scores, blocked, errors)


def _decide_verdict(statistics: GaugeStatistics) -> PairedVerdict:
    pairs = statistics.build_pairs(missing_difference=-1)
    if statistics.build_pairs(missing_difference=1).build_inferiority_test().is_significant():
        return "worse"
    if pairs.build_superiority_test().is_significant():
        return "better"
    return "non-inferior" if pairs.build_non_inferiority_test(MARGIN).is_significant() else "undetermined"


def _find_error(side: CaseSide) -> str | None:
    if side.status in UNFINISHED:
        return side.reason if side.status == "error" else None
    return next((reading.reason for reading in side.readings.values() if reading.status == "error"), None)
