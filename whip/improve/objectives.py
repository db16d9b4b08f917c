"""Evaluates a candidate's cases against a campaign's objectives and constraints. Pure.

Reasons name gauges and pins but never quote case data, so they can stay in the store after an input is erased.
"""

from collections.abc import Collection, Iterator, Sequence

from msgspec import structs

from whip.experiments.case_result import UNFINISHED
from whip.gate.result import GateCase, GaugeDefinition, GaugeSummary
from whip.gate.statistics import GaugeStatistics, mark_side
from whip.improve.results import CandidateComparison, Goals
from whip.program import spec
from whip.scoring.readings import Scale
from whip.stats.betting import ALPHA, TOLERANCE
from whip.stats.pairs import compute_p_better

LIKELY_WORSE = 0.1
"""A guard rejects below this P(better), as at two losses and no win. It favours rejection, so it needs no proof."""
LIKELY_BETTER = 0.95
"""The P(better) that a candidate needs on the open pins to be tested on the holdout."""
_COUNTED = ("pass", "fail", "scored")
_COST_TOLERANCES = {"std.tokens": 0.0, "std.spend": 0.0, "std.latency": 1000.0}
"""The gauges that are guarded by default, each with the increase that is permitted even if it doubles the mean."""


def apply_target_directions(
    definitions: Sequence[GaugeDefinition], targets: Sequence[spec.Reach]
) -> list[GaugeDefinition]:
    """Return `definitions` with each gauge's direction of improvement set by its entry in `targets`, if any."""
    lower = {target.gauge: target.direction == "at most" for target in targets}
    return [
        definition
        if lower.get(definition.name, definition.scale.lower_is_better) == definition.scale.lower_is_better
        else structs.replace(definition, scale=Scale(None, definition.scale.bounds, lower[definition.name]))
        for definition in definitions
    ]


class Scoreboard:
    """Compares candidate and baseline on `cases`. Each gauge omits the cases for which the baseline has no reading."""

    def __init__(
        self, cases: Sequence[GateCase], definitions: Sequence[GaugeDefinition], targets: Sequence[spec.Reach] = ()
    ) -> None:
        for case in cases:
            mark_side(case.baseline, definitions)
            mark_side(case.candidate, definitions)
        self.cases = cases
        self.declared = [definition.name for definition in definitions if definition.owner != "whip"]
        self._declared_statistics = {
            definition.name: self._compute_statistics(definition) for definition in definitions
        }
        self._target_statistics = {
            definition.name: self._declared_statistics[definition.name]
            if definition in definitions
            else self._compute_statistics(definition)
            for definition in apply_target_directions(definitions, targets)
        }
        self.gauges = {name: statistics.build_summary() for name, statistics in self._target_statistics.items()}

    def _compute_statistics(self, definition: GaugeDefinition) -> GaugeStatistics:
        return GaugeStatistics(
            definition, [case for case in self.cases if case.baseline.marks[definition.name] != "unscored"], ALPHA
        )

    def get_comparison(self) -> CandidateComparison:
        return CandidateComparison(len(self.cases), self.gauges)

    def get_refuted_gauges(self) -> list[str]:
        return [
            name
            for name, statistics in self._declared_statistics.items()
            if statistics.evidence and statistics.evidence.verdict == "refuted"
        ]

    def reaches_target(self, target: spec.Reach) -> bool:
        mean = self.gauges[target.gauge].candidate.mean
        above = 1 if target.direction == "at least" else -1
        return mean is not None and above * (mean - target.threshold) >= -TOLERANCE

    def get_failing_cases(self, focus: Collection[str]) -> list[GateCase]:
        """Return the cases that fail a gauge in `focus`. For a gauge with only scores, return the worse half."""
        names = set[str]()
        for gauge in focus:
            scale = self.gauges[gauge].exam.scale
            counted = [case for case in self.cases if case.candidate.marks[gauge] in _COUNTED]
            failing = [case for case in counted if scale.is_passing(case.candidate.readings[gauge]) is False]
            scored = [case for case in counted if case.candidate.readings[gauge].score is not None]
            scored.sort(key=lambda case: case.candidate.readings[gauge].score or 0, reverse=scale.lower_is_better)
            names.update(case.case for case in failing or scored[: (len(scored) + 1) // 2])
        return [case for case in self.cases if case.case in names]

    def compute_gain(self, goals: Goals) -> float:
        """Return the candidate's net win rate, (wins - losses) / pairs, summed over the gauges to improve."""
        pairs = [self._target_statistics[gauge].build_pairs(missing_difference=-1) for gauge in goals.focus]
        return sum((counts.wins - counts.losses) / counts.n for counts in pairs if counts.n)

    def has_any_gain(self, goals: Goals) -> bool:
        return any(self.gauges[gauge].pairs.wins > self.gauges[gauge].pairs.losses for gauge in goals.focus)

    def is_promising(self, goals: Goals) -> bool:
        return any(self.gauges[gauge].pairs.p_better >= LIKELY_BETTER for gauge in goals.focus)

    def is_proven_better(self, goals: Goals, alpha: float) -> bool:
        return any(
            self._target_statistics[gauge]
            .build_pairs(missing_difference=-1)
            .build_superiority_test()
            .is_significant(alpha)
            for gauge in goals.focus
        )

    def iter_case_violations(self, goals: Goals) -> Iterator[str]:
        """Yield a reason for each case that alone rejects the candidate: not run, not scored, or a critical failure."""
        watched = {*self.declared, *goals.focus, *goals.bands, *(target.gauge for target in goals.held)}
        released = {name for name in goals.sacrificed if self._declared_statistics[name].definition.scale.bar is None}
        for case in self.cases:
            old, new = case.baseline, case.candidate
            if new.status in UNFINISHED and old.status not in UNFINISHED:
                yield f"the case `{case.case}` is {new.status} under it, so it cannot be verified"
            for gauge in sorted(watched if case.critical else watched - released):
                if case.critical and old.marks[gauge] == "pass" and new.marks[gauge] != "pass":
                    yield f"it breaks the critical case `{case.case}` on `{gauge}`"
                elif old.marks[gauge] in _COUNTED and new.marks[gauge] not in _COUNTED:
                    yield f"`{gauge}` scores the case `{case.case}` for the baseline and not for it"

    def iter_losses(self, gauges: Collection[str]) -> Iterator[str]:
        for gauge in gauges:
            if (pairs := self.gauges[gauge].pairs).p_better < LIKELY_WORSE:
                yield f"it makes `{gauge}` worse: it lost {pairs.losses} pairs and won {pairs.wins}"

    def iter_regressions(self, goals: Goals) -> Iterator[str]:
        """Yield a reason for each constraint in `goals` on which the candidate is worse than the baseline."""
        yield from self.iter_case_violations(goals)
        yield from self.iter_losses([name for name in (*goals.focus, *goals.guarded) if name not in goals.bands])
        for gauge, band in goals.bands.items():
            if _exceeds_band(summary := self.gauges[gauge], band):
                change = f"{summary.baseline.mean:.4g} -> {summary.candidate.mean:.4g}"
                yield f"it takes `{gauge}` out of its band of {band:g} percent: {change}"
        for gauge in goals.cost_guards:
            old, new = self.gauges[gauge].baseline.mean, self.gauges[gauge].candidate.mean
            if old is not None and new is not None and new - old > max(old, _COST_TOLERANCES[gauge]) + TOLERANCE:
                yield (
                    f"it more than doubles `{gauge}`: {old:.4g} -> {new:.4g} "
                    f"(to permit that, add `sacrifice {gauge}` or a `guard` to the campaign)"
                )
        for target in goals.held:
            if self.gauges[target.gauge].candidate.scored and not self.reaches_target(target):
                yield f"it gives up the target `{target.gauge} {target.direction} {target.threshold:g}`"
        yield from (f"it takes `{name}` below its bar" for name in self.declared if self._falls_below_bar(name))
        completions = [
            (case.baseline.status == "completed", case.candidate.status == "completed") for case in self.cases
        ]
        if compute_p_better(completions.count((False, True)), lost := completions.count((True, False))) < LIKELY_WORSE:
            yield f"{lost} runs that the baseline completes do not complete under it"

    def iter_gate_blockers(self) -> Iterator[str]:
        """Yield the critical failures and refuted bars that would block the gate, even if the baseline has them too."""
        yield from self.iter_critical_failures()
        yield from (f"the bar of `{name}` is refuted under it" for name in self.get_refuted_gauges())

    def iter_critical_failures(self) -> Iterator[str]:
        failing = (case for case in self.cases if case.critical and case.candidate.mark != "pass")
        return (f"it does not pass the critical case `{case.case}`" for case in failing)

    def _falls_below_bar(self, gauge: str) -> bool:
        statistics = self._declared_statistics[gauge]
        if (new := statistics.evidence) is None or not new.n:
            return False
        old = GaugeStatistics(
            statistics.definition, [structs.replace(c, candidate=c.baseline) for c in statistics.cases], ALPHA
        ).evidence
        return bool(old and old.n and old.total / old.n >= new.b - TOLERANCE > new.total / new.n)


def _exceeds_band(summary: GaugeSummary, band: float) -> bool:
    old, new = summary.baseline.mean, summary.candidate.mean
    if old is None or new is None:
        return False
    return (new - old if summary.exam.scale.lower_is_better else old - new) > abs(old) * band / 100 + TOLERANCE


def build_goals(declared: spec.Campaign, baseline: Scoreboard) -> Goals:
    """Build the goals of the `declared` campaign. `baseline` compares the baseline with itself."""
    held = tuple(target for target in declared.reach if baseline.reaches_target(target))
    targets = tuple(target for target in declared.reach if target not in held)
    focus = tuple(dict.fromkeys((*declared.ascend, *(target.gauge for target in targets))))
    named = {*focus, *(target.gauge for target in held), *dict(declared.guard), *declared.sacrifice}
    guarded = tuple(name for name in baseline.declared if name not in named)
    # Spend follows tokens, so a campaign that names either has set its own limit on both.
    named.update(() if named.isdisjoint(("std.tokens", "std.spend")) else ("std.tokens", "std.spend"))
    cost_guards = tuple(name for name in _COST_TOLERANCES if name not in named)
    return Goals(focus, targets, held, dict(declared.guard), guarded, declared.sacrifice, cost_guards)
