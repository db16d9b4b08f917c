"""Decides the bars of a gate on fresh suffixes of the candidate, in the order of `settle` and with early stopping.

The gate's paired cases cannot decide a bar: they follow recordings, which may have been pinned for their outcome.
"""

from collections import defaultdict
from collections.abc import Sequence

from whip.experiments.case_result import CaseOptions, Estimate
from whip.experiments.sample_order import get_sample_sort_key
from whip.gate.findings import UNVERIFIED, Finding
from whip.gate.paired_evaluation import PairedEvaluation
from whip.gate.result import CaseSide, GateCase, GateResult, GaugeDefinition
from whip.gate.statistics import find_worst_reading
from whip.pins.model import PinHeader
from whip.stats.sequential import BarEvidence


class BarSampler:
    """Samples the pins in `headers` for each of `definitions` that has a bar."""

    def __init__(
        self,
        evaluation: PairedEvaluation,
        result: GateResult,
        definitions: Sequence[GaugeDefinition],
        headers: Sequence[PinHeader],
    ) -> None:
        self._evaluation, self._result = evaluation, result
        self._definitions = [definition for definition in definitions if definition.scale.bar]
        self.evidence = {
            definition.name: BarEvidence(
                threshold, [None] * result.removed_failures.get(definition.name, 0), alpha=result.alpha
            )
            for definition in definitions
            if (threshold := definition.scale.normalized_threshold) is not None
        }
        names_by_input: dict[str, list[str]] = defaultdict(list)
        for header in headers:
            names_by_input[header.input_key].append(header.name)
        keys = sorted(names_by_input, key=lambda key: get_sample_sort_key(result.candidate.version or "", key))
        self._inputs = [names_by_input[key] for key in keys]
        self._unscored: dict[str, tuple[GateCase, CaseSide]] = {}

    async def sample_inputs(self, concurrency: int) -> None:
        """Sample inputs in batches into `evidence`, until every bar is decided or no input is left.

        `mark_side` must already have been applied to the cases of the gate result.
        """
        cases, counted = {case.case: case for case in self._result.cases}, 0
        while counted < len(self._inputs) and (undecided := self._list_undecided()):
            size = self._count_needed_inputs(max(concurrency, counted // 4))  # Batches grow, to bound their number.
            batch = [[cases[name] for name in names] for names in self._inputs[counted : counted + size]]
            await self._sample_batch(batch, undecided)
            counted += size

    async def add_costs(self, estimate: Estimate) -> None:
        """Add to `estimate` the cost of the regenerations that the bars need in addition to the gate's paired cases.

        Only the fewest inputs that could certify the bars count as likely.
        """
        if not self._definitions:
            return
        options, likely_count = self._evaluation.options, self._count_needed_inputs(len(self._inputs))
        names = [name for names in self._inputs for name in names if options[name].follow]
        costs = await self._evaluation.estimate_samples(names, self._definitions)
        for index, input_names in enumerate(self._inputs):
            for cost in filter(None, map(costs.get, input_names)):
                estimate.add_case(cost.regenerates, cost.calls, likely=index < likely_count)

    def add_findings(self) -> None:
        """Add an error to the result for each bar that is undetermined and has an unscored sample."""
        for definition in self._list_undecided():
            if definition.name not in self._unscored or definition.waived:
                continue
            case, sample = self._unscored[definition.name]
            reading = sample.readings[definition.name]
            is_outage = "error" in (sample.status, reading.status)
            self._result.outages += is_outage
            reason = (sample.reason or reading.reason).replace("\nhint: ", "; ")
            rule, evidence = f"{UNVERIFIED}bar:{definition.name}", f"a sample for the bar was not scored: {reason}"
            self._result.findings.append(
                Finding("gauges", "error", case.file, case.line, rule, evidence, "upstream" if is_outage else "local")
            )

    def _list_undecided(self) -> list[GaugeDefinition]:
        return [bar for bar in self._definitions if self.evidence[bar.name].verdict == "undetermined"]

    def _count_needed_inputs(self, limit: int) -> int:
        """Return the fewest inputs, up to `limit`, that could certify every undecided bar."""
        counts = (self.evidence[bar.name].count_readings_to_certify(limit) for bar in self._list_undecided())
        return max((1, *counts))

    async def _sample_batch(self, batch: list[list[GateCase]], definitions: list[GaugeDefinition]) -> None:
        names = [case.case for cases in batch for case in cases if self._needs_sample(case, definitions)]
        samples = await self._evaluation.sample_candidate(dict.fromkeys(names, CaseOptions()), definitions)
        for definition in definitions:
            evidence = self.evidence[definition.name]
            for cases in batch:
                if evidence.verdict != "undetermined":
                    break
                sides = [samples.get(case.case, case.candidate) for case in cases]
                if reading := find_worst_reading(definition, sides):
                    evidence.add_reading(definition.scale.normalize_reading(reading) if reading.counts else None)
                for case, side in zip(cases, sides, strict=True):
                    if side.marks[definition.name] == "unscored" != case.candidate.marks[definition.name]:
                        self._unscored.setdefault(definition.name, (case, side))

    def _needs_sample(self, case: GateCase, definitions: list[GaugeDefinition]) -> bool:
        """Return whether regenerating `case` could give a reading for one of `definitions`.

        It cannot for a gauge on which the case is already unscored, or whose label the case lacks.
        """
        return any(
            case.candidate.marks[definition.name] != "unscored"
            and not self._evaluation.lacks_label(case.case, case.expected, definition)
            for definition in definitions
        )
