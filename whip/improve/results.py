"""The stored records of a campaign and its candidates, which `--json` also prints."""

from typing import Literal

from msgspec import Struct

from whip.gate.result import GaugeSummary
from whip.program.spec import Reach

PROPOSER = "proposer"
UNHELD_OUT = "unheld-out"

type Status = Literal["running", "paused", "outage", "finished"]
type Fate = Literal[
    "untried", "contender", "invalid", "dropped", "breach", "weak", "unconfirmed", "not-held", "outranked", "held"
]
"""
untried      not evaluated yet
contender    better on the open pins; awaiting the holdout
invalid      rejected before any case ran
dropped      rejected early, after some of the open pins
breach       violated a limit or a guard
weak         not clearly better on the open pins
unconfirmed  better on the open pins, but no holdout was available
not-held     rejected by the holdout
outranked    the holdout accepted another candidate first
held         accepted by the holdout
"""


class Goals(Struct, frozen=True):
    """A campaign's objectives and constraints, resolved against the baseline's scores."""

    focus: tuple[str, ...] = ()
    targets: tuple[Reach, ...] = ()
    held: tuple[Reach, ...] = ()
    """The targets that the baseline already reaches, which a candidate must also reach."""
    bands: dict[str, float] = {}
    """The permitted loss per gauge, in percent of the baseline's mean."""
    guarded: tuple[str, ...] = ()
    sacrificed: tuple[str, ...] = ()
    cost_guards: tuple[str, ...] = ()
    """The `std.` gauges that the campaign does not name. Their means may at most double."""


class CandidateComparison(Struct, frozen=True):
    """Per-gauge comparisons of a candidate with the baseline, both regenerated."""

    cases: int
    gauges: dict[str, GaugeSummary]


class Adoption(Struct, frozen=True):
    by: str
    at: int
    files: list[str]


class Candidate(Struct, kw_only=True):
    id: str
    source: str
    """The candidate's file, or "proposer"."""
    verdict: Literal["proposed", "rejected", "pending"] = "pending"
    fate: Fate = "untried"
    reason: str = ""
    fault: str = ""
    """The error message from `check` or from the model, which may quote the candidate."""
    version: str = ""
    parent: str | None = None
    """The candidate that the proposer started from, if not the baseline."""
    diff: str = ""
    forgotten: bool = False
    """Whether its text was erased, because it may have quoted an input that was forgotten."""
    merit: tuple[int, float] | None = None
    """(targets reached, gain) on the open pins. None if the candidate made anything worse."""
    open: CandidateComparison | None = None
    sealed: CandidateComparison | None = None
    """The holdout results, set only for the accepted candidate so that a rejection reveals nothing else."""
    opened: bool = False
    adopted: Adoption | None = None

    def set_fate(self, fate: Fate, reason: str) -> None:
        self.fate, self.reason = fate, reason
        self.verdict = "proposed" if fate == "held" else "pending" if fate == "contender" else "rejected"


class PinCounts(Struct):
    """The numbers of distinct inputs that a campaign can use."""

    open: int
    holdout: int = 0
    """The holdout inputs that were still usable when the campaign began."""
    retired: int = 0
    split: bool = False
    """Whether a third of the pins were split off as the holdout because none was sealed."""


class Campaign(Struct, kw_only=True):
    campaign: str
    """The campaign id."""
    name: str | None
    """The declared name, or None for a campaign that repairs a refuted bar."""
    status: Status = "running"
    workflow: str
    program: str
    version: str
    models: tuple[str, ...] = ()
    sources: dict[str, str]
    """The hash of each source file of the baseline, by path."""
    basis: str
    """A hash of the baseline, its judges and its pins. The campaign can resume only while it is unchanged."""
    started_at: int
    rounds: int
    """The maximum number of candidates that the proposer may write."""
    redacted: bool = False
    goals: Goals | None = None
    pins: PinCounts
    openings: int = 0
    """The number of times that this and earlier campaigns have opened the holdout."""
    tags: list[str] = []
    notes: list[str] = []
    calls: int = 0
    spend: float = 0.0
    unpriced: int = 0
    stopped: str | None = None
    """Why this call stopped before the campaign finished."""
    candidates: list[Candidate] = []

    @property
    def proposed(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.verdict == "proposed"]

    @property
    def exit_code(self) -> int:
        return {"finished": 0, "outage": 4}.get(self.status, 3)
