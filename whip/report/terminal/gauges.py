"""Formats the output of `whip gauges`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from whip.live_scores.backfill import Sampled
from whip.live_scores.gauge_summary import GaugeRow
from whip.receipts.repository import VERSION_DIGITS
from whip.report.terminal.formatting import format_count, format_table, format_time
from whip.report.terminal.suppose import format_cost, format_gauge_value
from whip.stats.audit import format_audit_status

_MAX_VERSIONS = 8


def format_gauges(rows: Sequence[GaugeRow]) -> Iterator[str]:
    if not rows:
        yield "no readings yet: declare a gauge, then `whip run` or `whip suppose`"
    versions = [list(version_rows) for _, version_rows in groupby(rows, lambda row: (row.workflow, row.version))]
    shown = [
        version_rows
        for index, version_rows in enumerate(versions)
        if index < _MAX_VERSIONS or any(row.drift for row in version_rows)
    ]
    for index, version_rows in enumerate(shown):
        first = version_rows[0]
        version = (
            f"version {first.version[:VERSION_DIGITS]}" if first.version else "no version: its tools changed mid-run"
        )
        yield from [""] * bool(index)
        program = " --model ".join((first.program, *first.model_swaps))
        program += f" · {', '.join(first.models)}" * bool(first.models)
        yield f"{first.workflow} · {program} · {version}{' (current)' * first.current}"
        yield from (
            f"  {line}"
            for line in format_table(("gauge", "live", "regen", "bar", "verdict"), map(_format_cells, version_rows))
        )
        yield from (f"  · {row.gauge}: {remark}" for row in version_rows for remark in _format_remarks(row))
    if len(shown) < len(versions):
        yield f"and {format_count(len(versions) - len(shown), 'older version')}: --json has them all"


def _format_cells(row: GaugeRow) -> tuple[str, ...]:
    live, regen = (
        f"{format_gauge_value(row.gauge, mean)} (N={n:,})" if n else "-"
        for mean, n in ((row.live_mean, row.live), (row.regen_mean, row.regen))
    )
    if row.verdict:
        verdict = f"{row.verdict} (N={row.settled_n:,}{', sealed' * row.sealed}, {format_audit_status(row.audited)})"
    elif row.certified_by and not row.stale:
        verdict = f"certified by a gate ({format_audit_status(row.certificate_audited)})"
    else:
        verdict = "stale" if row.stale else "not settled" if row.bar else ""
    return row.gauge, live, regen, row.bar or "", verdict


def _format_remarks(row: GaugeRow) -> Iterator[str]:
    if row.drift:
        yield (
            f"DRIFT: live runs contradict the certified bar, as of {row.drift.run} at {format_time(row.drift.at)}. "
            f"`whip pin --failing {row.gauge}` keeps them, and `whip gauges {row.gauge} --acknowledge` clears this"
        )
    if row.stale:
        yield f"{row.stale} since the last `whip settle`"
    if row.live_errors:
        yield f"the judge could not score {format_count(row.live_errors, 'live run')}: {row.live_error}"
    if row.gauge.startswith("std."):
        return
    if row.fixture:
        yield f"{format_count(row.fixture, 'reading')} on the fixture model, which never counts toward a verdict"
    if row.partial:
        yield f"{format_count(row.partial, 'regeneration')} did not exercise an edit before the cut"


def format_sampled(sampled: Sampled, *, dry_run: bool) -> str:
    runs, usage = format_count(sampled.runs, "live run"), format_cost(sampled.calls, sampled.spend)
    if dry_run:
        return f"dry run: judging {runs} would take about {usage}"
    if stopped := sampled.outage or sampled.paused:
        return f"judged {runs} with {usage}, then stopped: {stopped}"
    return f"judged {runs} with {usage}" if sampled.runs else "no recent live run is waiting for a model judge"
