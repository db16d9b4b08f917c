"""The options and the result of one case (one pin under one version). Serializable, to cross process boundaries."""

from msgspec import Struct

from whip.schema.types import Json
from whip.scoring.readings import Reading

UNFINISHED = ("blocked", "error")
"""The statuses of a case that a retry resumes."""


class CaseOptions(Struct, frozen=True):
    require_full_coverage: bool = True
    """The case must exercise the whole version. The first stored regeneration that did is reused."""
    from_start: bool = False
    reexecute: frozenset[int] = frozenset()
    """The numbers of the prefix effects to re-execute instead of replaying."""
    include_details: bool = True
    """Fill in the detail fields of `Case`. If false, a fully scored case is not read from the log."""
    score_recording: bool = False
    """Also score the pin's recording."""
    follow: int = 0
    """The number of leading recorded effects to replay, even after the cut."""
    skip_model_judges: bool = False
    hash_behavior: bool = False


class HeldRequest(Struct, frozen=True, gc=False):
    """An outward request that was logged and not executed."""

    kind: str
    target: str
    args: dict[str, Json]
    answered_by: str
    """The source of its outcome: "recorded", "stand_in", "held" (a default success), or empty if it has none."""


class Case(Struct, kw_only=True):
    """The result of one pin under one version, shared by `suppose`, `settle`, `gate` and `improve`."""

    scenario: str
    run: str
    status: str
    """The run's status, "blocked" or "error"."""
    mode: str
    mode_reason: str | None = None
    """Why `mode` is input-replay."""
    degraded: bool = False
    """Whether input-replay was forced because the prefix is invalid, rather than requested."""
    unexercised: tuple[str, ...] = ()
    """Edits before the cut that the case did not execute. With any, it never counts toward a verdict."""
    reason: str | None = None
    """Why it failed, is blocked or is an error."""
    outage: bool = False
    """Whether a service that the next case also needs was unavailable."""
    reused_from: int | None = None
    """When it was regenerated, in microseconds since 1970, if an earlier command did that."""
    rerolled: bool = False
    """Whether it was regenerated again because a file that it read has changed."""
    reads: dict[str, str] = {}
    """The project files that it depends on, with their hashes."""
    readings: dict[str, Reading] = {}
    """By gauge, with the `std.` gauges. They are not yet validated against the gauge's `Scale`."""
    recorded_readings: dict[str, Reading] = {}

    # Filled in only with `CaseOptions.include_details`.
    result: Json = None
    failure_kind: str | None = None
    recorded_failure_kind: str | None = None
    recorded_status: str | None = None
    recorded_result: Json = None
    events_replayed: int = 0
    refires: int = 0
    model_calls: int = 0
    """The number of model calls that were executed rather than replayed."""
    shared_calls: int = 0
    """The number of model calls that took the answer that another regeneration of the pin had received."""
    behavior: str = ""
    """With `CaseOptions.hash_behavior`, a hash of the run's requests, outcomes and result."""
    held: list[HeldRequest] = []
    outward: dict[str, str] = {}
    """By tool or command, a hash of its outward requests in the whole run."""
    recorded_outward: dict[str, str] = {}
    asked_afresh: tuple[int, ...] = ()
    """The numbers of the prefix's repeatable effects whose recorded outcomes input-replay did not use."""


class Estimate(Struct):
    """The cost that a dry run predicts from the model calls in the recordings."""

    cases: int = 0
    """The number of cases that would be regenerated."""
    calls: int = 0
    """The number of model calls, including those of judges."""
    most_cases: int = 0
    most_calls: int = 0
    """The upper bounds, reached if no verdict stops sampling early."""

    def add_estimate(self, other: Estimate) -> None:
        self.cases += other.cases
        self.calls += other.calls
        self.most_cases += other.most_cases
        self.most_calls += other.most_calls

    def add_case(self, regenerates: bool, calls: int, *, likely: bool = True) -> None:
        self.cases += regenerates * likely
        self.calls += calls * likely
        self.most_cases += regenerates
        self.most_calls += calls
