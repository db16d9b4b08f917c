"""Formats claims, flags and the result of `whip reconcile`."""

from collections.abc import Iterator, Sequence

from whip.monitoring.claim_evaluation import ClaimsReport
from whip.monitoring.flag_policy import FlagDecision, Reconciled
from whip.report.terminal.formatting import format_count, format_table, format_time
from whip.store.tables.flags import FlagClass


def format_claims(report: ClaimsReport) -> Iterator[str]:
    counts = ", ".join(f"{count} {status}" for status, count in report.counts.items())
    yield f"{format_count(len(report.claims), 'claim')} in the ledger: {counts}"
    order = ("regressed", "verified", "pending")
    rows = [
        (c.id, c.metric, f"{c.baseline:.10g}", "-" if c.now is None else f"{c.now:.6g}", c.verdict, c.reason)
        for verdict in order
        for c in report.claims
        if c.verdict == verdict
    ]
    if rows:
        yield from format_table(
            ("id", "metric", "baseline", "now", "verdict", "reason"), rows, right=("baseline", "now")
        )
    if skipped := len(report.claims) - len(rows):
        yield f"skipped, because the ledger already has their verdict: {skipped:,}"


def format_flags(classes: Sequence[FlagClass]) -> Iterator[str]:
    if not classes:
        yield "no open flags"
    for group in classes:
        counts = f"{group.open:,} open" + f", {group.closed:,} closed" * bool(group.closed)
        yield f"{_format_title(group)}: {counts} · last {format_time(group.last_at)}"
        for flag in group.flags:
            yield f"  {flag.id}  {format_time(flag.happened_at)}  " + "  ".join(filter(None, (flag.run, flag.evidence)))
            if flag.closed_at:
                yield f"    {'retired' if flag.closed_by == 'reconcile' else 'closed by hand'}: {flag.reason}"
        if (more := group.open - sum(not flag.closed_at for flag in group.flags)) > 0:
            yield f"  … and {more:,} more: whip flags --class {group.id}"
        if group.open and group.kind == "reading":
            yield f"  · to keep them as pins: whip pin --failing {group.gauge} --as {group.gauge}"


def format_reconciled(result: Reconciled) -> Iterator[str]:
    retire = "retired" if result.applied else "would retire"
    for decision in sorted(result.classes, key=lambda decision: decision.action != "retire"):
        action = retire if decision.action == "retire" else "stays open"
        yield f"{action}: {_format_title(decision)}, {format_count(decision.open, 'flag')}"
        yield f"  · {decision.reason}"
    yield f"{retire} {format_count(result.retired, 'flag')}; {result.kept:,} still open"
    if not result.applied:
        yield "this was a dry run, and nothing was written" + ": --apply retires them" * bool(result.retired)


def _format_title(group: FlagClass | FlagDecision) -> str:
    rule = f"on {group.rule}" if group.kind == "reading" and group.rule else group.rule
    return " ".join(filter(None, (group.id, group.workflow, group.gauge, rule)))
