"""Finds changes for the worse that the pins neither prove nor rule out: a net loss, and results that nothing scored."""

from collections.abc import Sequence

from whip.gate.requirements import format_more_pins
from whip.gate.result import GateCase, GaugeSummary
from whip.gate.statistics import GaugeStatistics
from whip.stats.betting import MAX_ADDITIONAL_READINGS

MARGIN = 0.05
"""The fraction of a gauge's range by which a candidate may be worse, if that bound is proven."""
_MAX_NAMES = 10


def explain_net_loss(summary: GaugeSummary, statistics: GaugeStatistics, *, against_recordings: bool) -> str | None:
    """Return a message if the candidate is worse on more cases than it is better, but the test is inconclusive.

    Return None if, on the gauge of `summary`, the candidate is proven worse, is proven to be within `MARGIN` of the
    baseline, or has a certified bar.
    """
    pairs, alpha = summary.pairs, statistics.alpha
    if pairs.losses <= pairs.wins or pairs.worse or (summary.standing and summary.standing.verdict == "certified"):
        return None
    tests = [statistics.build_pairs(missing_difference=1).build_inferiority_test()]
    if not against_recordings:
        tests.append(statistics.build_pairs(missing_difference=-1).build_non_inferiority_test(MARGIN))
        if tests[-1].is_significant(alpha):
            return None
    estimates = filter(None, (test.estimate_needed_at_current_rate(alpha) for test in tests))
    needed = min(estimates, default=None)
    outlook = (
        f"about {format_more_pins(needed)} would decide"
        if needed
        else f"at this rate not even {format_more_pins(MAX_ADDITIONAL_READINGS)} would decide"
    )
    unproven = (
        "recordings cannot prove it non-inferior (--baseline can)"
        if against_recordings
        else f"it is not proven non-inferior at a margin of {MARGIN:g}"
    )
    lost = format_names(statistics.list_lost_cases())
    return f"it lost {pairs.losses:,} ({lost}), won {pairs.wins:,} and tied {pairs.ties:,}, and {unproven}; {outlook}"


def explain_unscored_changes(cases: Sequence[GateCase]) -> str | None:
    """Return the evidence that some of `cases` changed their result where no gauge applies, or None if none did."""
    names = [
        case.case
        for case in cases
        if case.baseline.mark == case.candidate.mark == "skipped"
        and (case.baseline.status, case.baseline.result) != (case.candidate.status, case.candidate.result)
    ]
    if not names:
        return None
    return f"the result changed where no gauge applies, in {len(names):,} of {len(cases):,}: {format_names(names)}"


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_NAMES
    return ", ".join(names[:_MAX_NAMES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")
