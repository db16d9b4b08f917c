"""Collects the cases, repeats and bar samples that a gate decides on, or estimates their cost."""

import asyncio
from collections.abc import Sequence

from whip.experiments.case_result import Estimate
from whip.experiments.spot_check import format_stale_note
from whip.gate.bar_sampling import BarSampler
from whip.gate.flaky import repeat_critical_failures
from whip.gate.paired_evaluation import PairedEvaluation
from whip.gate.removed_failures import add_removed_failures
from whip.gate.result import GateEstimate, GateResult, GaugeDefinition
from whip.gate.statistics import mark_side
from whip.gate.suite_changes import build_definitions
from whip.gate.variant import LocalVariant
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.runtime.clock import get_time_micros
from whip.stats.sequential import BarEvidence
from whip.store.backends.base import Database


class EvidenceCollector:
    """Evaluates the pins in `headers` for a gate, and stores their cases in `result`.

    `all_headers` also has the pins that a filter excluded.
    """

    def __init__(
        self,
        result: GateResult,
        evaluation: PairedEvaluation,
        headers: Sequence[PinHeader],
        all_headers: Sequence[PinHeader],
        db: Database,
        pins: PinRepository,
    ) -> None:
        self._result, self._evaluation, self._headers = result, evaluation, headers
        self._all_headers, self._db, self._pins = all_headers, db, pins
        self._names = [header.name for header in headers]

    @property
    def definitions(self) -> list[GaugeDefinition]:
        evaluation = self._evaluation
        return build_definitions(*evaluation.gauges, evaluation.disputed, self._result.accepted_gauge_changes)

    async def collect_evidence(
        self, candidate: LocalVariant, pin_directory: str, concurrency: int, *, again: bool
    ) -> dict[str, BarEvidence]:
        """Evaluate the pins, store their cases in the gate result, and return the evidence for each bar.

        If stored regenerations turn out to be stale, start over and re-execute every pin, as `again` does.
        """
        result, evaluation, started_at = self._result, self._evaluation, get_time_micros()
        await evaluation.evaluate_pins(self._names, again=again)
        definitions = self.definitions
        headers = sorted(self._headers, key=lambda header: header.name)
        result.cases = evaluation.build_gate_cases(headers, definitions, pin_directory)
        for case in result.cases:
            mark_side(case.baseline, definitions)
            mark_side(case.candidate, definitions)
        await repeat_critical_failures(evaluation, result.cases, definitions)
        sampler = await self._create_bar_sampler()
        await sampler.sample_inputs(concurrency)
        for cases, may_reexecute in (
            () if again else ((evaluation.candidate_cases, False), (evaluation.sampled_cases, True))
        ):
            if reason := await candidate.find_staleness(cases, started_at, may_reexecute=may_reexecute):
                result.notes.append(format_stale_note(reason))
                return await self.collect_evidence(candidate, pin_directory, concurrency, again=True)
        sampler.add_findings()
        return sampler.evidence

    async def estimate_cost(self, audited_gauges: Sequence[str], *, again: bool) -> GateEstimate:
        """Return the number of pins that the change reaches and the cost of the gate. No effect is executed."""
        old_costs, new_costs = await self._evaluation.estimate_pins(self._names, again=again)
        estimate = GateEstimate(pins=len(self._names), reached=len(self._names) - len(self._evaluation.unreached))
        for cost in (*old_costs, *new_costs):
            estimate.add_case(cost.regenerates, cost.calls)
        await (await self._create_bar_sampler()).add_costs(estimate)
        audits = await self._evaluation.audit_candidate(
            audited_gauges, self._all_headers, self._result.alpha, dry_run=True
        )
        for audit in audits.values():  # It may share cases with the samples for the bars, so the sum is conservative.
            estimate.add_estimate(audit.estimate or Estimate())
        return estimate

    async def _create_bar_sampler(self) -> BarSampler:
        result, definitions = self._result, self.definitions
        await asyncio.to_thread(add_removed_failures, result, definitions, self._db, self._pins, self._all_headers)
        result.notes[:] = dict.fromkeys(result.notes)  # A new attempt adds the same notes.
        return BarSampler(self._evaluation, result, definitions, self._headers)
