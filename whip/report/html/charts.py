"""Computes chart geometry. Coordinates are percentages of the plot, so it fits any width without scaling its text."""

from collections.abc import Sequence
from itertools import groupby
from math import floor, log

from msgspec import Struct

from whip.report.html.view_model import LiveSeries, SettleSummary
from whip.report.terminal.formatting import format_time
from whip.stats.sequential import LEVELS

_MAX_POINTS = 400
_MAX_FAILURE_DOTS = 60
_VERSION_LENGTH = 7
_MIN_LABEL_GAP = 14.0


class ReferenceLine(Struct, frozen=True):
    """A horizontal or vertical reference line."""

    at: float
    label: str
    kind: str = "grid"
    title: str = ""


class Dot(Struct, frozen=True):
    x: float
    y: float
    kind: str
    title: str


class Chart(Struct, kw_only=True):
    lines: list[tuple[str, str]]
    """The CSS class and the SVG `points` attribute of each polyline."""
    rows: list[ReferenceLine]
    columns: list[ReferenceLine] = []
    dots: list[Dot] = []
    ends: tuple[str, str]
    """The labels at the two ends of the horizontal axis."""
    axis: str


def _format_points(points: Sequence[tuple[float, float]]) -> str:
    stride = len(points) // _MAX_POINTS + 1
    return " ".join(f"{x:.2f},{y:.2f}" for x, y in [*points[:-1:stride], points[-1]])


def build_evidence_chart(settled: SettleSummary) -> Chart:
    """Plot the e-values of `settled` on a log scale, which spaces the levels evenly. Values are clamped to the plot."""
    top, sample_count = -log(settled.alpha), len(settled.curve)
    high, low = 1.14, -0.5

    def scale_y(level: float) -> float:
        return 100 * (high - min(max(level, low), high)) / (high - low)

    def get_position(number: int, e: float) -> tuple[float, float]:
        return 100 * number / sample_count, scale_y(log(e) / top if e else low)

    met = [get_position(number, e) for number, e in enumerate([1.0, *(point.e_met for point in settled.curve)])]
    unmet = [get_position(number, e) for number, e in enumerate([1.0, *(point.e_not for point in settled.curve)])]
    failures = [
        Dot(*met[number], "missing" if point.x is None else "failed", f"sample {number:,}")
        for number, point in enumerate(settled.curve, 1)
        if not point.x
    ]
    is_refuted, last = settled.verdict == "refuted", settled.curve[-1]
    last_dot = (
        Dot(*unmet[-1], "against", f"E = {last.e_not:.3g}")
        if is_refuted
        else Dot(*met[-1], "for", f"E = {last.e_met:.3g}")
    )
    levels = [
        ReferenceLine(
            scale_y(k / LEVELS),
            f"{k}/{LEVELS}",
            "goal" if k == LEVELS else "level",
            f"E = {settled.alpha ** (-k / LEVELS):.3g}",
        )
        for k in range(1, LEVELS + 1)
    ]
    return Chart(
        lines=[("against", _format_points(unmet)), ("for", _format_points(met))],
        rows=[ReferenceLine(scale_y(0), "0"), *levels],
        dots=[*(failures if len(failures) <= _MAX_FAILURE_DOTS else ()), last_dot],
        ends=("0", f"{sample_count:,}"),
        axis="samples",
    )


def build_live_chart(live: LiveSeries) -> Chart:
    """Plot the mean readings of `live`, one line per version, with runs evenly spaced in start order."""
    values = [item.mean for item in live.stretches] + ([] if live.bar is None else [live.bar])
    low, high = (min(floor(min(values) * 10 - 0.5), 8) / 10, 1.0) if live.is_rate else (min(values), max(values))
    low = max(low, 0.0) if live.is_rate else low
    margin = (high - low) * 0.08 or 1.0

    def scale_y(value: float) -> float:
        return 100 * (high + margin - value) / (high - low + 2 * margin)

    def format_value(value: float) -> str:
        return f"{value:.0%}" if live.is_rate else f"{value:.3g}"

    lines, dots = [], []
    for version, windows in groupby(live.stretches, lambda item: item.version):
        version_dots = [
            Dot(
                50 * (item.first + item.last + 1) / live.n,
                scale_y(item.mean),
                "live",
                f"{format_value(item.mean)} over {item.n:,} runs from {format_time(item.started_at)}, "
                f"version {version[:_VERSION_LENGTH]}",
            )
            for item in windows
        ]
        lines.append(("live", _format_points([(dot.x, dot.y) for dot in version_dots])))
        dots += version_dots
    rows = [] if live.bar is None else [ReferenceLine(scale_y(live.bar), format_value(live.bar), "goal", "the bar")]
    rows += [
        ReferenceLine(scale_y(v), format_value(v))
        for v in {low, high}
        if all(abs(scale_y(v) - row.at) > 8 for row in rows)
    ]
    columns: list[ReferenceLine] = []
    for item in live.moments:
        at, title = (
            100 * item.place / live.n,
            f"{item.kind} of {item.version[:_VERSION_LENGTH]}, {format_time(item.at)}",
        )
        is_drift = item.kind == "drift"
        overlaps = any(c.label and at - c.at < _MIN_LABEL_GAP and (c.kind == "drift") == is_drift for c in columns)
        columns.append(ReferenceLine(at, "" if overlaps else item.kind, item.kind, title))
    ends = format_time(live.since)[:-3], format_time(live.until)[:-3]
    return Chart(lines=lines, rows=rows, columns=columns, dots=dots, ends=ends, axis="")
