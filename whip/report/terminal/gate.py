"""Formats a gate result. The Markdown and HTML reports share these phrases."""

from collections import Counter
from collections.abc import Iterator

from whip.errors import BlockedError
from whip.gate.findings import SEVERITIES
from whip.gate.result import (
    BarStatus,
    GateCase,
    GateEstimate,
    GateResult,
    GaugeSummary,
    MarkCounts,
    PairedStatistics,
    VariantIdentity,
)
from whip.receipts.repository import VERSION_DIGITS
from whip.report.terminal.formatting import format_count
from whip.report.terminal.suppose import format_estimate, format_probability
from whip.stats.audit import format_audit_status

_MAX_FINDINGS = {"error": 50, "warning": 20, "info": 10}
_MAX_CASES, _MAX_IMPROVED_CASES = 40, 5


def format_gate(result: GateResult) -> Iterator[str]:
    yield format_headline(result)
    for severity in SEVERITIES:
        findings = [finding for finding in result.findings if finding.severity == severity]
        for finding in findings[: _MAX_FINDINGS[severity]]:
            yield f"  {severity}[{finding.rule}] {finding.file}:{finding.line}" + " (follow up)" * finding.follow_up
            yield f"    {finding.evidence}"
        if more := len(findings[_MAX_FINDINGS[severity] :]):
            yield f"  … and {format_count(more, severity)} more: see --json or --out"
    if result.cases:
        yield ""
        yield from _format_cases(result.cases)
        yield ""
        yield from _format_tallies("cases passed", result.baseline_total, result.candidate_total)
    for summary in select_gauges(result):
        yield from _format_gauge(summary)
    yield ""
    yield from format_context(result)


def format_gate_estimate(estimate: GateEstimate) -> Iterator[str]:
    yield f"dry run: the change reaches {estimate.reached:,} of {format_count(estimate.pins, 'pin')}"
    yield format_estimate(estimate)


def format_headline(result: GateResult) -> str:
    parts = [format_count(result.error_count, "error"), format_count(result.warning_count, "warning")]
    parts += [f"{result.info_count} info"] * bool(result.info_count) + ["needs review"] * result.needs_review
    suffix = ""
    if result.outages == result.error_count > 0:
        suffix = " · only outages or broken judges block it: run it again"
    elif result.exit_code == BlockedError.exit_code:
        suffix = " · undecided: add pins or labels, or read the cases and pass --accept-regressions"
    return f"gate: {result.gate.upper()} ({', '.join(parts)}){suffix}"


def _format_cases(cases: list[GateCase]) -> Iterator[str]:
    problem_count = sum(case.change not in ("improved", "unchanged") for case in cases)
    shown = cases
    if len(cases) > _MAX_CASES:
        shown = [
            case for case in cases[: min(_MAX_CASES, problem_count + _MAX_IMPROVED_CASES)] if case.change != "unchanged"
        ]
    width = min(40, max((len(case.case) for case in shown), default=0))
    for case in shown:
        yield f"  {case.change:<10}  {case.case:<{width}}  {format_marks(case)}"
    if omitted := Counter(case.change for case in cases[len(shown) :]):
        yield f"  … and {', '.join(f'{count:,} {change}' for change, count in omitted.items())}"


def _format_tallies(name: str, old: MarkCounts, new: MarkCounts) -> Iterator[str]:
    yield f"{name}: {format_totals(old, new)}"
    yield f"  · baseline: {format_counts(old)} · candidate: {format_counts(new)}"


def _format_gauge(summary: GaugeSummary) -> Iterator[str]:
    definition = summary.exam
    owner = (
        " (the baseline's, waived)"
        if definition.waived
        else " (the baseline's)"
        if definition.owner == "baseline"
        else ""
    )
    yield from _format_tallies(f"{definition.name}{owner}", summary.baseline, summary.candidate)
    yield f"  · {format_pairs(summary.pairs)}"
    if summary.standing:
        yield f"  · bar {format_bar_status(summary.standing)}"


def select_gauges(result: GateResult) -> list[GaugeSummary]:
    """Return the gauges to display. A `std.` gauge is included only if it is required or shows model usage."""
    required = {demand.exam for demand in result.demands}
    return [
        summary
        for name, summary in result.gauges.items()
        if summary.exam.owner != "whip"
        or name in required
        or (name in ("std.spend", "std.tokens") and (summary.baseline.mean or summary.candidate.mean))
    ]


def format_marks(case: GateCase) -> str:
    sides = (case.baseline, case.candidate)
    return " -> ".join((side.status if side.status in ("blocked", "error") else side.mark).upper() for side in sides)


def format_totals(old: MarkCounts, new: MarkCounts) -> str:
    means = " -> ".join("none" if tally.mean is None else f"{tally.mean:.4g}" for tally in (old, new))
    if not any(tally.passed or tally.failed for tally in (old, new)) and (old.mean, new.mean) != (None, None):
        return f"mean {means}"
    return " -> ".join(f"{tally.passed}/{tally.all}" for tally in (old, new))


def format_counts(tally: MarkCounts) -> str:
    skipped = f", {tally.skipped} skipped" if tally.skipped else ""
    return f"{tally.scored} scored, {tally.errored} errored{skipped}, {tally.all} in all"


def format_pairs(paired: PairedStatistics) -> str:
    n = paired.wins + paired.losses + paired.ties
    if not n:
        return "no pairs"
    difference = "" if paired.mean_difference is None else f" · mean difference {paired.mean_difference:+.4g}"
    record = f"{paired.wins} won, {paired.losses} lost, {paired.ties} tied"
    return f"{record} · P(better){format_probability(paired.p_better)}{difference} · N={format_count(n, 'pair')}"


def format_bar_status(bar: BarStatus) -> str:
    if bar.p_bar_met is None:
        return f"{bar.bar}: {bar.verdict} (no informative readings at N=0), {format_audit_status(bar.audited)}"
    level = f"level {bar.level}/3, where 3 certifies"
    return (
        f"{bar.bar}: {bar.verdict} (P(bar met){format_probability(bar.p_bar_met)} "
        f"· {level} · N={bar.n}), {format_audit_status(bar.audited)}"
    )


def format_context(result: GateResult) -> Iterator[str]:
    """Yield the lines for the requirements, the compared variants, the filters and the notes of `result`."""
    for demand in result.demands:
        under = "" if demand.demand.startswith(f"{demand.exam}:") else f" under {demand.exam}"
        yield f"require {demand.demand}{under}: {'met' if demand.met else 'NOT MET'}, {demand.reason}"
    if any(case.reached is not None for case in result.cases):
        reached_count = sum(bool(case.reached) for case in result.cases)
        yield f"the change reached {reached_count:,} of {format_count(len(result.cases), 'pin')}"
    yield f"candidate: {format_variant(result.candidate)}"
    if result.baseline.kind != "none":
        yield f"baseline: {format_variant(result.baseline)}"
    if result.filters:
        yield f"filtered by {', '.join(result.filters)}, so this gate cannot be approved"
    yield from result.notes


def format_variant(variant: VariantIdentity) -> str:
    if variant.kind == "recordings":
        return "the recordings (no --baseline was given, and there is no current release)"
    details = ["the current release"] * (variant.kind == "release")
    details += [
        f"{name} {value[:VERSION_DIGITS]}" for name in ("revision", "version") if (value := getattr(variant, name))
    ]
    details += ["regen"] * bool(variant.version)
    return f"{variant.label} ({', '.join(details)})" if details else variant.label
