"""Event types of a run's log. Tags and field names are the storage format and must not be renamed.

Times are microseconds since the epoch.
"""

from typing import Literal

from msgspec import Struct

from whip.history.effects import EffectRequest, Failure, NestedCall, Usage
from whip.schema.types import Json

type RunMode = Literal["live", "rehearsal", "regen", "test"]
type OutcomeSource = Literal["", "recorded", "shared", "stand_in", "held", "resolved", "virtual"]
"""The origin of an effect's outcome. Empty means that the effect was executed."""


class BaseEvent(Struct, frozen=True, omit_defaults=True, gc=False, tag_field="type"):
    pass


class Origin(Struct, frozen=True, omit_defaults=True):
    """The source pin of a regeneration, whose events follow the first `cut_seq` events of that pin's recording."""

    scenario: str
    checksum: str
    cut_seq: int = 0


class RunStarted(BaseEvent, frozen=True, tag="run.started"):
    run: str  # The id visible to the program. A regeneration keeps its source's id so that results are comparable.
    workflow: str
    edition: str  # The id of the stored program text and version.
    input: dict[str, Json]
    mode: RunMode = "live"
    key: str | None = None
    parent: str | None = None
    origin: Origin | None = None
    seed: str = ""  # For the random values of a Python workflow.


class RunResumed(BaseEvent, frozen=True, tag="run.resumed"):
    """A process resumed an unfinished run. Appending this event also fences off the previous owner."""

    changed_to: str | None = None  # The current version, if tools or models changed since the run started.


class RunStalled(BaseEvent, frozen=True, tag="run.stalled"):
    """Execution stopped for a cause external to the program. The run keeps its state and can be resumed."""

    cause: Literal["blocked", "error", "paused"]
    reason: str
    lost_answer: bool = False
    """Whether a model may have generated an answer that the error discarded."""


class RunCompleted(BaseEvent, frozen=True, tag="run.completed"):
    name: str
    result: Json
    types: Json = None


class RunFailed(BaseEvent, frozen=True, tag="run.failed"):
    """`kind` is "fail" (the `fail` statement), "invalid_value", "loop", or the kind of an unhandled failure."""

    kind: str
    reason: str
    name: str = ""
    error: Json = None


class RunCancelled(BaseEvent, frozen=True, tag="run.cancelled"):
    reason: str = ""


class RuleCommitted(BaseEvent, frozen=True, tag="rule.committed"):
    """One commit of a rule firing: the rule body (`after` is None), an `after` block, or the end marker ("")."""

    rule: str
    firing: str
    after: str | None = None
    waits: tuple[str, ...] = ()  # The `after` blocks that may still run. Empty when the firing is finished.
    handles: str | None = None  # The id of the failed effect that this block handled.
    bindings: dict[str, Json] = {}


class FactRecorded(BaseEvent, frozen=True, tag="fact.recorded"):
    fact: str
    name: str
    value: Json


class FactConsumed(BaseEvent, frozen=True, tag="fact.consumed"):
    fact: str


class MarkReached(BaseEvent, frozen=True, tag="mark.reached"):
    mark: str
    firing: str


class MilestoneEmitted(BaseEvent, frozen=True, tag="milestone.emitted"):
    name: str
    value: Json


class DiagnosticNoted(BaseEvent, frozen=True, tag="diagnostic.noted"):
    code: str
    message: str
    about: str = ""  # The id of the firing whose guard failed, or of an effect.


class ReadsNoted(BaseEvent, frozen=True, tag="reads.noted"):
    """Records the hashes of the files and other dependencies that a Python workflow's body read outside any tool."""

    reads: dict[str, str]


class EffectRequested(BaseEvent, frozen=True, tag="effect.requested"):
    effect: str
    request: EffectRequest
    outward: bool = False
    due: int | None = None  # When a timer fires.
    deadline: int | None = None  # When it times out.


class EffectStarted(BaseEvent, frozen=True, tag="effect.started"):
    """An agent turn started because its agent had capacity. Other effects start once their request is durable."""

    effect: str


class EffectRetried(BaseEvent, frozen=True, tag="effect.retried"):
    effect: str
    attempt: int
    reason: str


class EffectReached(BaseEvent, frozen=True, tag="effect.reached"):
    effect: str
    milestone: str
    value: Json


class EffectCompleted(BaseEvent, frozen=True, tag="effect.completed"):
    effect: str
    value: Json = None
    usage: Usage | None = None
    reads: dict[str, str] = {}
    source: OutcomeSource = ""
    answer: int | None = None  # The index of the recorded effect whose outcome was reused. Each is used once.
    types: Json = None
    calls: tuple[NestedCall, ...] = ()


class EffectFailed(BaseEvent, frozen=True, tag="effect.failed"):
    effect: str
    failure: Failure
    usage: Usage | None = None
    reads: dict[str, str] = {}
    source: OutcomeSource = ""
    answer: int | None = None
    calls: tuple[NestedCall, ...] = ()


class EffectTimedOut(BaseEvent, frozen=True, tag="effect.timed_out"):
    effect: str
    owed: bool = False  # True for an outward effect in flight, whose outcome must still be logged.


class EffectCancelled(BaseEvent, frozen=True, tag="effect.cancelled"):
    effect: str
    owed: bool = False


class EffectUnknown(BaseEvent, frozen=True, tag="effect.unknown"):
    """An outward effect may or may not have happened. While it is pending, the run is parked."""

    effect: str
    reason: str


class EffectUnheld(BaseEvent, frozen=True, tag="effect.unheld"):
    """An effect that blocked an experiment has since been declared repeatable."""

    effect: str


# Any process may append the next three events to a log. Each stays in the run's inbox until the driver consumes it.


class SignalReceived(BaseEvent, frozen=True, tag="signal.received"):
    name: str
    data: Json
    key: str | None = None


class CancelRequested(BaseEvent, frozen=True, tag="cancel.requested"):
    reason: str = ""


class EffectResolved(BaseEvent, frozen=True, tag="effect.resolved"):
    """The resolution of an effect with unknown outcome: a `value`, a `failure`, or `retry` if it never ran."""

    effect: str
    value: Json = None
    failure: Failure | None = None
    retry: bool = False
    by: str = ""
    types: Json = None


class InboxTaken(BaseEvent, frozen=True, tag="inbox.taken"):
    """Records that this commit consumed the message at index `place` of the run's inbox.

    `place` is 0, unless the run is parked and leaves earlier signals queued.
    """

    place: int = 0


# Plain unions, because `isinstance` takes no `type` alias.
Message = SignalReceived | CancelRequested | EffectResolved
Terminal = RunCompleted | RunFailed | RunCancelled
Event = (
    RunStarted | RunResumed | RunStalled | Terminal | RuleCommitted | FactRecorded | FactConsumed | MarkReached
    | MilestoneEmitted | DiagnosticNoted | EffectRequested | EffectStarted | EffectRetried | EffectReached
    | EffectCompleted | EffectFailed | EffectTimedOut | EffectCancelled | EffectUnknown | EffectUnheld
    | Message | InboxTaken | ReadsNoted
)  # fmt: skip


class Commit(Struct, frozen=True, gc=False):
    """Events that are appended to the log atomically."""

    at: int
    events: list[Event]
