"""The content of a report, as plain data."""

from collections import Counter
from typing import Literal

from msgspec import Struct, structs, to_builtins

from whip.gate.result import GateResult, Mark
from whip.live_scores.gauge_summary import GaugeRow
from whip.report.timeline import Timeline
from whip.schema.types import Json
from whip.stats.sequential import EvidencePoint, Verdict

CHANGES = ("critical", "regressed", "unverified", "improved", "uncompared", "unchanged")
"""The kinds of change, in display order. A case is `uncompared` if its old side has no reading."""
MAX_TEXT_LENGTH = 4000
"""The length limit of a step's text. A long input recurs in many steps, and is shown in full only once."""


class ReportReading(Struct, frozen=True, omit_defaults=True, gc=False):
    mark: str
    score: float | None = None
    reason: str = ""


class ReportSide(Struct, omit_defaults=True):
    """The result of the old or the new side of one case."""

    status: str
    mark: Mark
    result: Json = None
    run: str | None = None
    reason: str = ""
    mode: str = ""
    mode_reason: str = ""
    readings: dict[str, ReportReading] = {}
    measures: dict[str, float] = {}
    """The known values of the `std.` gauges."""
    timeline: Timeline | None = None


class ReportCase(Struct, omit_defaults=True):
    case: str
    change: str
    old: ReportSide
    new: ReportSide
    input: Json = None
    expected: Json = None
    tags: tuple[str, ...] = ()
    critical: bool = False
    sealed: bool = False
    withheld: bool = False
    """Whether the content is omitted because the pin is sealed."""
    mark: str | None = None
    """The name of the mark at the pin's cut."""
    note: str = ""
    is_regression: bool = False
    """Whether the case is `regressed`, or is `critical` and passed a gauge before that it fails."""


class SettleSummary(Struct, kw_only=True):
    """The result of a gauge's latest `settle`, with its e-values after each sample."""

    gauge: str
    bar: str
    sealed: bool
    verdict: Verdict | None
    """None if it is `stale`."""
    stale: str | None
    n: int
    level: int
    alpha: float
    made_at: int
    audited: bool = False
    reviews: int = 0
    """The number of human verdicts that an audit counted."""
    passed: int = 0
    failed: int = 0
    holes: int = 0
    p_bar_met: float | None = None
    more_needed: int | None = None
    tries: int = 1
    chosen: dict[str, int] = {}
    curve: list[EvidencePoint] = []


class ReadingWindow(Struct, frozen=True):
    """Consecutive live readings of one version. `first` and `last` index all of the gauge's readings by start time."""

    version: str
    first: int
    last: int
    n: int
    mean: float
    started_at: int


class ChartMarker(Struct, frozen=True):
    kind: Literal["release", "rollback", "drift"]
    version: str
    at: int
    place: int


class LiveSeries(Struct, kw_only=True):
    gauge: str
    n: int
    since: int
    until: int
    is_rate: bool
    """Whether the means are pass rates, as opposed to mean scores."""
    bar: float | None
    stretches: list[ReadingWindow]
    moments: list[ChartMarker]


class Report(Struct, kw_only=True):
    kind: Literal["gate", "evidence"]
    result: GateResult
    """The totals and, for a gate, the findings and requirements. Its cases are moved to `cases`."""
    cases: list[ReportCase] = []
    bars: dict[str, str] = {}
    settled: list[SettleSummary] = []
    live: list[LiveSeries] = []
    versions: list[GaugeRow] = []
    notes: list[str] = []
    finding_cases: dict[str, str] = {}
    """The name of the case that each finding is about, by fingerprint."""
    duplicate_count: int = 0
    """The number of cases less the number of distinct inputs."""
    file: str | None = None
    """The path of the written page."""

    @property
    def verdict(self) -> str:
        """The verdict of the gate or of `settle`, or "partly certified", "not settled" or "no evidence"."""
        if self.kind == "gate":
            return self.result.gate
        verdicts = {summary.verdict for summary in self.settled if summary.verdict}
        if verdicts == {"certified"}:
            return "partly certified" if self.unsettled else "certified"
        if verdicts:
            return "refuted" if "refuted" in verdicts else "undetermined"
        return "not settled" if self.cases or self.settled else "no evidence"

    @property
    def unsettled(self) -> list[str]:
        """The gauges that have a bar but no current verdict."""
        return [gauge for gauge in self.bars if not any(s.gauge == gauge and s.verdict for s in self.settled)]

    @property
    def changes(self) -> dict[str, int]:
        counts = Counter(case.change for case in self.cases)
        return {change: counts[change] for change in CHANGES if counts[change]}

    @property
    def filter_counts(self) -> dict[str, int]:
        """The case count for each filter of the page, by kind of change. `regressed` includes critical regressions."""
        counts = self.changes | {"regressed": sum(case.is_regression for case in self.cases)}
        return {change: counts[change] for change in CHANGES if counts.get(change)}

    def to_json(self) -> dict[str, Json]:
        """Return the report as JSON data, without timelines and curves."""
        candidate = self.result.candidate
        cases = [
            {"case": case.case, "change": case.change, "old": case.old.mark, "new": case.new.mark, "run": case.new.run}
            for case in self.cases
        ]
        settled = [{k: v for k, v in structs.asdict(summary).items() if k != "curve"} for summary in self.settled]
        metadata = {"workflow": self.result.workflow, "program": candidate.label, "version": candidate.version}
        content = {"changes": self.changes, "settled": settled, "live": to_builtins(self.live), "notes": self.notes}
        return {"file": self.file, "verdict": self.verdict, **metadata, **content, "cases": cases}
