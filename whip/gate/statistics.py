"""Statistics for one gauge definition: totals over cases, and evidence over distinct inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import fsum

from whip.experiments.case_result import UNFINISHED
from whip.experiments.settle import Settlement
from whip.gate.result import (
    BarStatus,
    CaseSide,
    GateCase,
    GaugeDefinition,
    GaugeSummary,
    Mark,
    MarkCounts,
    PairedStatistics,
)
from whip.scoring.builtin_gauges import compare_readings
from whip.scoring.readings import NOT_JUDGED, Reading, Scale
from whip.stats import bars
from whip.stats.pairs import PairedDifferences, compute_p_better
from whip.stats.sequential import BarEvidence

_ABSENT = Reading("missing", reason="it has no reading")


def mark_side(side: CaseSide, definitions: Sequence[GaugeDefinition]) -> None:
    """Classify each reading of `side`, one version's result for a pin, as pass, fail, scored, unscored or skipped.

    The readings are validated against `definitions`. `side.marks` gets each class, and `side.mark` the overall one.
    """
    for definition in definitions:
        reading = side.readings[definition.name] = definition.scale.validate_reading(
            side.readings.get(definition.name, _ABSENT)
        )
        side.marks[definition.name] = "unscored" if side.status in UNFINISHED else _get_mark(definition.scale, reading)
    declared = {
        side.marks[definition.name]
        for definition in definitions
        if definition.owner != "whip" and not definition.waived
    }
    order: tuple[Mark, ...] = ("fail", "unscored", "pass", "scored")
    side.mark = (
        "unscored" if side.status in UNFINISHED else next((mark for mark in order if mark in declared), "skipped")
    )


def _get_mark(scale: Scale, reading: Reading) -> Mark:
    if not reading.counts:
        return "skipped" if reading.status == "skipped" else "unscored"
    passed = scale.is_passing(reading)
    return "scored" if passed is None else "pass" if passed else "fail"


def find_worst_reading(definition: GaugeDefinition, sides: Iterable[CaseSide]) -> Reading | None:
    """Return the worst reading among `sides`, or None if the gauge of `definition` applies to none of them."""
    name, worst = definition.name, None
    for side in sides:
        if side.marks[name] == "unscored":
            return _ABSENT
        reading = side.readings[name]
        if side.marks[name] != "skipped" and (worst is None or definition.scale.find_winner(worst, reading) == -1):
            worst = reading
    return worst


def count_marks(marks: Iterable[Mark], values: Sequence[float] = ()) -> MarkCounts:
    counts = Counter(marks)
    scored = counts["pass"] + counts["fail"] + counts["scored"]
    return MarkCounts(
        counts["pass"],
        counts["fail"],
        scored,
        counts["unscored"],
        counts["skipped"],
        counts.total(),
        _compute_mean(values),
    )


def _compute_mean(values: Sequence[float]) -> float | None:
    return fsum(value / len(values) for value in values) if values else None


class GaugeStatistics:
    """Computes one gauge's statistics over the `cases` of a gate.

    Each input counts once, with its worst reading. An input with a missing reading counts against every claim.
    """

    def __init__(
        self, definition: GaugeDefinition, cases: Sequence[GateCase], alpha: float, removed_count: int = 0
    ) -> None:
        """`removed_count` is the number of failing inputs whose pins were removed. Each is a missing reading."""
        self.definition = definition
        self.cases = cases
        self.alpha = alpha
        by_input: dict[str, list[GateCase]] = defaultdict(list)
        for case in cases:
            by_input[case.input_key or case.input_hash].append(case)
        self._values: list[float | None] = [None] * removed_count
        self._pairs: list[tuple[Reading, Reading]] = []
        self.missing_count = 0
        self.sampled_evidence: BarEvidence | None = None
        """The evidence for the bar, if it comes from fresh samples instead of `cases`."""
        self.audit: Settlement | None = None
        """The audit that decides the bar instead of `evidence`, if one is required."""
        unjudged_count = 0
        for group in by_input.values():
            unjudged_count += all(case.candidate.readings[definition.name] == NOT_JUDGED for case in group)
            old = find_worst_reading(definition, [case.baseline for case in group])
            new = find_worst_reading(definition, [case.candidate for case in group])
            # Any rerun tends to beat a recording that was selected for failing, so that win counts as a tie.
            is_selected = any(case.chosen == "failing" and case.baseline.mode == "recording" for case in group)
            is_biased = is_selected and old and new and definition.scale.find_winner(old, new) == 1
            self._add_input(new if is_biased and new and new.counts else old, new)
        self._winners = [compare_readings(definition.gauge, definition.scale, old, new) for old, new in self._pairs]
        self._differences = [
            (definition.scale.compute_difference(old, new) or 0.0) if winner else 0.0
            for (old, new), winner in zip(self._pairs, self._winners, strict=True)
        ]
        for values in (self._winners, self._differences):  # Equal runs are a tie under any judge.
            values.extend([0.0] * unjudged_count)

    @property
    def evidence(self) -> BarEvidence | None:
        if self.sampled_evidence:
            return self.sampled_evidence
        threshold = self.definition.scale.normalized_threshold
        return None if threshold is None else BarEvidence(threshold, self._values, alpha=self.alpha)

    def build_pairs(self, missing_difference: float) -> PairedDifferences:
        """Return the paired differences, with `missing_difference` (the claim's worst case) for each missing pair."""
        return PairedDifferences([*self._differences, *[missing_difference] * self.missing_count])

    def list_lost_cases(self) -> list[str]:
        """Return the names of the cases in which the candidate's reading is worse than the baseline's."""
        name, scale = self.definition.name, self.definition.scale
        readings = ((case.case, case.baseline.readings[name], case.candidate.readings[name]) for case in self.cases)
        return [case for case, old, new in readings if old.counts and new.counts and scale.find_winner(old, new) == -1]

    def build_summary(self) -> GaugeSummary:
        old, new = [case.baseline for case in self.cases], [case.candidate for case in self.cases]
        return GaugeSummary(
            self.definition,
            self._count_marks(old),
            self._count_marks(new),
            self._compare_pairs(),
            self._get_bar_status(),
        )

    def _add_input(self, old: Reading | None, new: Reading | None) -> None:
        if new is None:
            return
        self._values.append(self.definition.scale.normalize_reading(new) if new.counts else None)
        if old is None:
            return
        if old.counts and new.counts and self.definition.scale.compute_difference(old, new) is not None:
            self._pairs.append((old, new))
        else:
            self.missing_count += 1

    def _count_marks(self, sides: list[CaseSide]) -> MarkCounts:
        name, scale = self.definition.name, self.definition.scale
        values = (scale.get_value(side.readings[name]) for side in sides if side.marks[name] != "unscored")
        return count_marks((side.marks[name] for side in sides), [value for value in values if value is not None])

    def _compare_pairs(self) -> PairedStatistics:
        scale = self.definition.scale
        winners = Counter(self._winners)
        values = ((scale.get_value(old), scale.get_value(new)) for old, new in self._pairs)
        mean_difference = _compute_mean([new - old for old, new in values if old is not None and new is not None])
        better, worse = (
            self.build_pairs(missing_difference=-1).build_superiority_test(),
            self.build_pairs(missing_difference=1).build_inferiority_test(),
        )
        wins, losses = winners[1], winners[-1]
        return PairedStatistics(
            wins,
            losses,
            winners[0],
            compute_p_better(wins, losses),
            mean_difference,
            better.e,
            worse.e,
            worse.is_significant(self.alpha),
        )

    def _get_bar_status(self) -> BarStatus | None:
        bar, evidence = self.definition.scale.bar, self.audit or self.evidence
        if bar is None or evidence is None:
            return None
        p_bar_met = evidence.p_bar_met if evidence.n else None
        return BarStatus(
            bars.format_bar(bar),
            evidence.verdict,
            evidence.n,
            evidence.level,
            p_bar_met,
            evidence.more_needed,
            evidence.more_at_pace,
            self.audit is not None,
        )
