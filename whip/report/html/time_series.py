"""Builds a report's time series: the e-values of each `settle`, and the live readings."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from math import fsum

from whip.experiments.case_runner import CaseRunner
from whip.experiments.regeneration_records import is_countable, select_representative
from whip.experiments.sample_order import SampledInput, SampleOrder, decode_verdict
from whip.experiments.selection import select_settle_pins
from whip.experiments.settle import find_worst_value
from whip.gate.records import ReleaseHistory
from whip.live_scores.gauge_summary import GaugeRow, GaugeSummarizer
from whip.pins.model import PinHeader
from whip.report.html.view_model import ChartMarker, LiveSeries, ReadingWindow, Report, SettleSummary
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.readings import Reading, decode_reading
from whip.stats.audit import scale_pass_rate
from whip.stats.sequential import BarEvidence, EvidencePoint
from whip.store.tables import evidence as tables

_WINDOW_COUNT, _MIN_WINDOW_SIZE = 60, 10
_MISSING_READING = Reading("missing")
_VERDICT_ORDER = ("refuted", "undetermined", "certified", None)


def add_time_series(
    report: Report, runner: CaseRunner, headers: Sequence[PinHeader], overview: GaugeSummarizer
) -> None:
    """Fill in the `versions`, `settled` and `live` fields of `report`, without writing to the store."""
    workflow = runner.loaded.workflow
    rows = [row for row in overview.build_rows() if row.workflow == workflow.name and row.gauge not in BUILTIN_GAUGES]
    report.versions = [row for row in rows if row.live or row.regen or row.settled_at]
    current_rows = [row for row in rows if row.version == runner.loaded.version and row.gauge in workflow.gauges]
    settled = [result for row in current_rows for result in _load_settled(runner, headers, row)]
    report.settled = sorted(settled, key=lambda result: _VERDICT_ORDER.index(result.verdict))
    report.live = [live for gauge in workflow.gauges if (live := _build_live_series(runner, gauge, rows))]
    history = ReleaseHistory(runner.run_manager.store.db, runner.loaded.settings)
    gate = history.get_latest_gate(workflow.name, runner.loaded.version)
    if gate and report.kind == "evidence":
        message = f"its latest gate {'was blocked' if gate.error_count else 'passed'}, against {gate.baseline.label}"
        report.notes.insert(0, f"{message}: `whip gate --out DIR` writes a gate's own report")


def _load_settled(runner: CaseRunner, headers: Sequence[PinHeader], row: GaugeRow) -> Iterator[SettleSummary]:
    """Yield the stored `settle` result that `row` refers to, if there is one."""
    db = runner.run_manager.store.db
    for stored in tables.list_sample_orders(db, "version = ? AND gauge = ?", (row.version, row.gauge)):
        if (standing := decode_verdict(stored)) is None or standing.made_at != row.settled_at:
            continue
        settled = SettleSummary(
            gauge=row.gauge,
            bar=standing.bar,
            sealed=row.sealed,
            verdict=row.verdict,
            stale=row.stale,
            n=standing.n,
            level=standing.level,
            alpha=standing.alpha,
            made_at=standing.made_at,
            audited=row.audited,
            tries=tables.count_tries(db, stored)[1],
        )
        if row.verdict:
            pins = select_settle_pins(headers, row.sealed)
            sampled = SampleOrder(runner, row.gauge, pins, sealed=row.sealed, audited=row.audited).inputs[
                : stored.counted
            ]
            settled.chosen = dict(Counter(pin.recorded.chosen for entry in sampled for pin in entry.pins))
            if audit := standing.audit:
                settled.reviews = len(audit.verdicts)
                _rebuild_curve(settled, audit.values, scale_pass_rate(standing.b))
            else:
                _rebuild_curve(settled, _iter_values(runner, row.gauge, sampled), standing.b)
        yield settled


def _iter_values(runner: CaseRunner, gauge: str, sampled: Sequence[SampledInput]) -> Iterator[float | None]:
    scale = runner.gauge_set.scales[gauge]
    for entry in sampled:
        readings = [reading for _, reading in entry.retained_readings] + [
            _get_reading(runner, pin, gauge) for pin in entry.pins
        ]
        if xs := [
            scale.normalize_reading(item) if item.counts else None for item in readings if item.status != "skipped"
        ]:
            yield find_worst_value(xs)


def _rebuild_curve(settled: SettleSummary, values: Iterable[float | None], threshold: float) -> None:
    evidence = BarEvidence(threshold, alpha=settled.alpha)
    for x in values:
        evidence.add_reading(x)
        settled.curve.append(EvidencePoint(evidence.e_met, evidence.e_not, x))
    settled.n, settled.passed, settled.failed = evidence.n, evidence.passes, evidence.failures
    settled.holes, settled.more_needed = evidence.missing_count, evidence.more_needed
    settled.p_bar_met = evidence.p_bar_met if evidence.n else None


def _get_reading(runner: CaseRunner, pin: PinHeader, gauge: str) -> Reading:
    record = select_representative(runner.records.get(pin.checksum, []), runner.loaded.files)
    return (
        runner.scorer.get_stored_readings(record.run, pin).get(gauge, _MISSING_READING)
        if record and is_countable(record)
        else _MISSING_READING
    )


def _build_live_series(runner: CaseRunner, gauge: str, rows: Sequence[GaugeRow]) -> LiveSeries | None:
    db, scale = runner.run_manager.store.db, runner.gauge_set.scales[gauge]
    is_rate = scale.bar is not None and scale.bar.statistic != "mean"

    @cache
    def decode_value(text: str) -> float | None:
        reading = scale.validate_reading(decode_reading(text))
        return None if not reading.counts else scale.normalize_reading(reading) if is_rate else scale.get_value(reading)

    gauge_rows = [row for row in rows if row.gauge == gauge and row.live]
    series = sorted(
        (at, number, row.version, value)
        for row in gauge_rows
        if row.version
        for at, number, judge, text in tables.get_live_series(db, gauge, row.version, 0)
        if (row.version != runner.loaded.version or judge == runner.gauge_set.ids[gauge])
        and (value := decode_value(text)) is not None
    )
    if not series:
        return None
    starts, by_version = [item[0] for item in series], defaultdict[str, list[int]](list)
    for index, (_, _, version, _) in enumerate(series):
        by_version[version].append(index)
    size, windows = max(_MIN_WINDOW_SIZE, len(series) // _WINDOW_COUNT), []
    for version, indexes in by_version.items():
        parts = max(1, len(indexes) // size)
        for part in range(parts):
            window = indexes[part * len(indexes) // parts : (part + 1) * len(indexes) // parts]
            mean = fsum(series[index][3] / len(window) for index in window)
            windows.append(ReadingWindow(version, window[0], window[-1], len(window), mean, starts[window[0]]))
    releases = ReleaseHistory(db, runner.loaded.settings).list_releases(runner.loaded.workflow.name)
    markers = [
        ChartMarker(item.kind, item.version, item.made_at, bisect_left(starts, item.made_at)) for item in releases
    ]
    markers += [
        ChartMarker("drift", r.version or "", r.drift.at, bisect_left(starts, r.drift.at))
        for r in gauge_rows
        if r.drift
    ]
    return LiveSeries(
        gauge=gauge,
        n=len(series),
        since=starts[0],
        until=starts[-1],
        is_rate=is_rate,
        bar=scale.normalized_threshold if is_rate else scale.bar.threshold if scale.bar else None,
        stretches=windows,
        moments=sorted(markers, key=lambda item: item.at),
    )
