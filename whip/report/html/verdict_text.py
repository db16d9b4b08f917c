"""Formats a report's verdict for the page and for the terminal."""

from collections.abc import Iterator

from msgspec import Struct

from whip.receipts.repository import VERSION_DIGITS
from whip.report.html.block_reasons import explain_block
from whip.report.html.view_model import Report, SettleSummary
from whip.report.terminal.formatting import format_count, format_list
from whip.report.terminal.gate import format_headline, format_variant
from whip.report.terminal.settle import format_audit_counts, format_basis, format_error_event
from whip.report.terminal.suppose import format_probability
from whip.stats.sequential import LEVELS

TONES = {"certified": "good", "pass": "good", "refuted": "bad", "block": "bad"}
_BIASED_SELECTIONS = ("hand", "failing", "dataset", "trace")


class VerdictText(Struct, frozen=True):
    title: str
    tone: str
    sentence: str
    details: list[str]


def build_verdict_text(report: Report) -> VerdictText:
    tone = TONES.get(report.verdict, "open")
    if report.kind == "gate":
        result = report.result
        details = [f"require {d.demand}: {'met' if d.met else 'NOT MET'}, {d.reason}" for d in result.demands]
        details += [f"filtered by {', '.join(result.filters)}, so it cannot be approved"] * bool(result.filters)
        if result.passed:
            return VerdictText("Pass", tone, format_headline(result), details + result.notes)
        return VerdictText("Blocked", tone, explain_block(result), [format_headline(result), *details, *result.notes])
    title, program = report.verdict.capitalize(), report.result.candidate.label
    details = [
        f"`{settled.gauge}` was settled, but {settled.stale} since" for settled in report.settled if settled.stale
    ]
    details += [f"`whip settle {gauge} --program {program}` decides its bar" for gauge in report.unsettled]
    if report.settled and (lead := report.settled[0]).verdict:
        return VerdictText(
            title, tone, format_sentence(lead), [format_statistics(lead), *format_caveats(lead), *details]
        )
    if report.cases:
        message = f"{program} was tried on {format_count(len(report.cases), 'pin')}. That decides no verdict."
    else:
        message = f"{program} has not been tried on a pin in its current version."
    return VerdictText(title, tone, message, details)


def explain_duplicates(report: Report) -> str:
    distinct = format_count(len(report.cases) - report.duplicate_count, "distinct input")
    return (
        f"The {len(report.cases):,} cases have {distinct}. Duplicate inputs count once in pairs won and lost and "
        "toward a bar, so those counts can be lower than the counts of cases."
    )


def format_sentence(settled: SettleSummary) -> str:
    predicate = {"certified": "meets", "refuted": "misses"}.get(
        settled.verdict or "", "is not yet shown to meet or miss"
    )
    return (
        f"`{settled.gauge}` {predicate} its bar of {settled.bar}"
        + " on the sealed pins" * settled.sealed
        + f", as {'people review' if settled.audited else 'its judge scores'} it."
    )


def format_statistics(settled: SettleSummary) -> str:
    level = f"level {settled.level}/{LEVELS}"
    if settled.audited:
        return f"{format_audit_counts(settled.n, settled.reviews)} · {level}"
    if settled.p_bar_met is None:
        return f"no informative readings at N=0 · {level}"
    is_pass_fail = settled.passed + settled.failed == settled.n
    observed = f"{settled.passed:,} of {settled.n:,} passed" if is_pass_fail else f"N={settled.n:,}"
    return f"{observed} · P(bar met){format_probability(settled.p_bar_met)} · {level}"


def format_caveats(settled: SettleSummary) -> Iterator[str]:
    yield format_basis(settled.gauge, audited=settled.audited)
    if settled.holes:
        yield f"{format_count(settled.holes, 'sample')} gave no reading, which counts against both verdicts"
    if settled.verdict == "undetermined" and settled.more_needed:
        yield f"it needs at least {format_count(settled.more_needed, 'more passing pin')}"
    if settled.verdict == "certified":
        risk = min(1.0, settled.tries * settled.alpha)
        yield (
            f"risk of {format_error_event(audited=settled.audited)}: up to {risk:.3g}, over "
            f"{format_count(settled.tries, 'try', 'tries')} at this bar"
        )
        if any(method in settled.chosen for method in _BIASED_SELECTIONS):
            yield "it holds for inputs like the pinned ones, which need not be like production's"


def format_report(report: Report) -> Iterator[str]:
    result = report.result
    about = f"{result.candidate.label} (version {(result.candidate.version or '')[:VERSION_DIGITS]})"
    yield f"report: {report.verdict} · {about if report.kind == 'evidence' else format_variant(result.candidate)}"
    for settled in report.settled:
        status = f"{settled.verdict} ({format_statistics(settled)})" if settled.verdict else f"stale: {settled.stale}"
        yield f"  {settled.gauge}{' (sealed)' * settled.sealed}: {status}{', unaudited' * (not settled.audited)}"
    if report.cases:
        counts = format_list(f"{count:,} {change}" for change, count in report.changes.items())
        yield f"  {format_count(len(report.cases), 'case')}: {counts}"
    yield f"wrote {report.file}"
