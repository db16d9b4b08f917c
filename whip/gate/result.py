"""The result of a gate. It is serialized as `gate.json`, and every other output format is derived from it."""

import hashlib
import os
from typing import Literal

import msgspec
from msgspec import Struct, structs

from whip.errors import BlockedError, Outage, Refused, WhipError
from whip.experiments.case_result import Estimate
from whip.experiments.settle import PendingReview
from whip.gate.findings import Finding, Severity
from whip.loader.dependencies.file_hashes import compute_hash
from whip.schema.types import Json
from whip.scoring.readings import Reading, Scale
from whip.stats.sequential import Verdict

FORMAT = 2

type Mark = Literal["pass", "fail", "scored", "skipped", "unscored"]
"""`scored`: a number that is neither a pass nor a fail. `unscored`: the gauge applies but the reading is missing."""
type Change = Literal["critical", "regressed", "unverified", "improved", "unchanged"]
CHANGES: tuple[Change, ...] = ("critical", "regressed", "unverified", "improved", "unchanged")
"""In display order."""


class GaugeDefinition(Struct, frozen=True):
    """A gauge as the baseline or the candidate defines it.

    The results of both programs are scored with it. A gauge that the two programs define differently has two
    definitions, and the baseline's keeps the gauge's name.
    """

    name: str
    gauge: str
    scale: Scale
    owner: Literal["both", "baseline", "candidate", "whip"] = "both"
    """The `std.` gauges have the owner "whip", and block a gate only through `--require`."""
    by_model: bool = False
    waived: bool = False
    """Whether this is a baseline definition that `--accept-gauge-change` names."""
    file: str = ""
    line: int = 1


class CaseSide(Struct):
    """One version's result for one pin, in the format of `gate.json`."""

    status: str
    """The run's status, "blocked" or "error"."""
    result: Json = None
    run: str | None = None
    reason: str = ""
    """Why it failed, was blocked or is an error."""
    mode: str = ""
    mode_reason: str = ""
    held: list[Json] = []
    reused_from: int | None = None
    """When the regeneration was made, in microseconds since 1970, if an earlier command made it."""
    readings: dict[str, Reading] = {}
    """By the name of the gauge definition."""
    marks: dict[str, Mark] = {}
    mark: Mark = "unscored"
    """The aggregate of `marks` over the declared gauges."""
    failure_kind: str | None = None


class GateCase(Struct):
    case: str
    file: str
    input_hash: str
    baseline: CaseSide
    candidate: CaseSide
    line: int = 1
    critical: bool = False
    expected: Json = None
    tags: tuple[str, ...] = ()
    change: Change = "unchanged"
    note: str = ""
    """The evidence of its most severe finding."""
    findings: tuple[str, ...] = ()
    """The fingerprints of its findings."""
    reached: bool | None = None
    """Whether the versions differ in a request, an outcome or the result. None for saved outputs."""
    repeats: int = 0
    """How often the candidate was repeated, because this critical case failed under both versions."""
    flaky: tuple[str, ...] = ()
    """The gauges that it passed in one of those repeats."""
    input_key: str = ""
    """Equal for cases that count as one distinct input. If it is empty, `input_hash` applies."""
    chosen: str = ""
    """How the pin's run was selected."""


class MarkCounts(Struct, frozen=True):
    """The number of cases with each outcome on one gauge, and their mean score.

    `all` is `scored` + `errored` + `skipped`. A blocked case counts as errored.
    """

    passed: int = 0
    failed: int = 0
    scored: int = 0
    errored: int = 0
    skipped: int = 0
    all: int = 0
    mean: float | None = None


class BarStatus(Struct, frozen=True):
    """The candidate's verdict and evidence for one bar."""

    bar: str
    verdict: Verdict
    n: int
    level: int
    p_bar_met: float | None
    more_needed: int | None
    more_at_pace: int | None
    audited: bool = False
    """Whether human verdicts decided it. Otherwise it is only about the judge's scores."""


class PairedStatistics(Struct, frozen=True):
    """The comparison of the candidate with the baseline, with one pair for each distinct input."""

    wins: int
    losses: int
    ties: int
    p_better: float
    mean_difference: float | None
    e_better: float
    e_worse: float
    worse: bool


class GaugeSummary(Struct, frozen=True):
    exam: GaugeDefinition
    baseline: MarkCounts
    candidate: MarkCounts
    pairs: PairedStatistics
    standing: BarStatus | None = None


class RequirementResult(Struct, frozen=True):
    demand: str
    exam: str
    met: bool
    reason: str
    more_needed: int | None = None
    pending_reviews: tuple[PendingReview, ...] = ()


class VariantIdentity(Struct, frozen=True):
    """Identifies the baseline or the candidate."""

    kind: Literal["program", "revision", "release", "recordings", "outputs", "none"]
    label: str
    version: str | None = None
    revision: str | None = None


class GateBasis(Struct, frozen=True):
    """The hashes of the pins, gauges and files that a gate's verdict depends on."""

    pins: dict[str, str] = {}
    gauges: dict[str, str] = {}
    reads: dict[str, str] = {}
    """The files that tools read."""
    judge_reads: dict[str, str] = {}


class GateEstimate(Estimate):
    """What a gate would cost. The upper bounds apply if no bar is decided early."""

    pins: int = 0
    reached: int = 0
    """The number of pins on which a version leaves the recording, or on which the results differ."""


class GateResult(Struct, kw_only=True):
    workflow: str = ""
    candidate: VariantIdentity
    baseline: VariantIdentity
    made_at: int = 0
    """Microseconds since 1970."""
    alpha: float = 0.05
    filters: tuple[str, ...] = ()
    accepted_gauge_changes: tuple[str, ...] = ()
    accepted_pin_changes: tuple[str, ...] = ()
    removed_failures: dict[str, int] = {}
    """By gauge definition, the failing inputs whose pins were removed with no reason. They count against its bar."""
    accepted_regressions: bool = False
    """Whether `--accept-regressions` turned undecided regressions into warnings."""
    needs_review: bool = False
    notes: list[str] = []
    baseline_total: MarkCounts = MarkCounts()
    candidate_total: MarkCounts = MarkCounts()
    gauges: dict[str, GaugeSummary] = {}
    demands: list[RequirementResult] = []
    findings: list[Finding] = []
    outages: int = 0
    """The number of errors that are caused by an outage or a failed judge."""
    cases: list[GateCase] = []
    basis: GateBasis = GateBasis()

    estimate: GateEstimate | None = None
    """Set only by a dry run, which has no other results and never passes."""

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    @property
    def error_count(self) -> int:
        return self.count("error")

    @property
    def warning_count(self) -> int:
        return self.count("warning")

    @property
    def info_count(self) -> int:
        return self.count("info")

    @property
    def passed(self) -> bool:
        return self.error_count == 0 and self.estimate is None

    @property
    def gate(self) -> Literal["pass", "block"]:
        return "pass" if self.passed else "block"

    @property
    def exit_code(self) -> int:
        if not self.error_count:
            return 0
        undecided_count = sum(finding.is_undecided and finding.severity == "error" for finding in self.findings)
        if self.outages + undecided_count < self.error_count:
            return Refused.exit_code
        return Outage.exit_code if self.outages else BlockedError.exit_code

    def to_json(self) -> dict[str, Json]:
        """Return the content of `gate.json`: the summary, the fields, and a `hash` of both."""
        data = self._build_unhashed(msgspec.to_builtins(self.cases))
        return data | {"hash": compute_hash(data)}

    def compute_hash(self) -> str:
        """Return the `hash` of `to_json`, with only one case at a time held as plain data."""
        cases = (msgspec.json.encode(msgspec.to_builtins(case), order="sorted") for case in self.cases)
        marker = os.urandom(16).hex()
        head, _, tail = msgspec.json.encode(self._build_unhashed([marker]), order="sorted").partition(
            f'"{marker}"'.encode()
        )
        digest = hashlib.sha256(head)
        for index, case in enumerate(cases):
            digest.update(b"," + case if index else case)
        digest.update(tail)
        return digest.hexdigest()

    def _build_unhashed(self, cases: list[Json]) -> dict[str, Json]:
        return {
            "format": FORMAT,
            "gate": self.gate,
            "error_count": self.error_count,
            "warning_count": self.warning_count,
            "info_count": self.info_count,
            "total": len(self.findings),
            "exit_code": self.exit_code,
            **msgspec.to_builtins(structs.replace(self, findings=[], cases=[])),
            "cases": cases,
            "findings": [finding.to_json() for finding in self.findings],
        }

    @staticmethod
    def from_json(data: Json, name: str) -> GateResult:
        """Validate and decode the content of a `gate.json`. `name` is the file name for error messages."""
        if not isinstance(data, dict) or not isinstance(data.get("format"), int) or "gate" not in data:
            raise WhipError(f"{name} is not a gate's result", "`whip gate --out DIR` writes DIR/gate.json")
        if data["format"] > FORMAT:
            raise WhipError(f"{name} has format {data['format']}, and this whip reads up to {FORMAT}", "upgrade whip")
        if data.get("hash") != compute_hash({key: value for key, value in data.items() if key != "hash"}):
            raise Refused(f"{name} was changed after the gate wrote it", "run `whip gate` again")
        try:
            result = msgspec.convert(data | {"findings": []}, GateResult)
            result.findings = [Finding.from_json(finding) for finding in data["findings"]]
        except (msgspec.ValidationError, KeyError, TypeError, AttributeError) as error:
            raise WhipError(f"{name} is damaged: {error}") from None
        return result
