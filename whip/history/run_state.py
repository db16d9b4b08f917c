"""The state of a run, computed by folding its events. No program is needed."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from whip.history import events as ev
from whip.history.deduplication import EventDeduplicator
from whip.history.effects import MODEL_KINDS, EffectRequest, Failure, Outcome
from whip.history.fact_index import Fact, FactIndex, IndexSpec
from whip.history.ids import parse_fact_ids
from whip.history.shared_text import TextPool, expand_texts
from whip.history.shared_values import ValueInterner
from whip.schema.types import Json
from whip.schema.validation import format_duration

type EffectStatus = Literal["pending", "completed", "failed", "timed_out", "cancelled"]
type Status = Literal["running", "completed", "failed", "cancelled"]


class Effect(Struct):
    id: str
    request: EffectRequest
    outward: bool
    requested_at: int
    requested_seq: int
    due: int | None
    deadline: int | None
    parent_id: str | None
    """The id of the enclosing `each` or agent turn; None if a rule requested the effect."""
    status: EffectStatus = "pending"
    """The status visible to the program. An outcome that arrives after a timeout or cancellation does not change it."""
    outcome: Outcome | None = None
    source: ev.OutcomeSource = ""
    recorded_index: int | None = None
    settled_at: int = 0
    settled_seq: int = 0
    started: bool = False
    retries: int = 0
    unknown_reason: str | None = None
    milestones: dict[str, Json] | None = None
    parts: EffectParts | None = None


class _PastEffect(Effect):
    """A completed effect whose long strings are in a `TextPool`."""

    @property  # type: ignore[misc]
    def request(self) -> EffectRequest:  # type: ignore[override]
        return _map_request(super().request, expand_texts)

    @property  # type: ignore[misc]
    def outcome(self) -> Outcome | None:  # type: ignore[override]
        outcome = super().outcome
        return outcome and replace(outcome, value=expand_texts(outcome.value))


class _PastFact(Fact):
    """A consumed fact whose long strings are in a `TextPool`."""

    @property  # type: ignore[misc]
    def value(self) -> Json:
        return expand_texts(super().value)


def _map_request(request: EffectRequest, convert: Callable[[Json], Json]) -> EffectRequest:
    args, prompt = convert(request.args), convert(request.prompt)
    return request if args is request.args and prompt is request.prompt else replace(request, args=args, prompt=prompt)


class EffectParts(Struct):
    """The sub-effects of an `each` or of an agent turn."""

    effects: list[Effect] = []
    pending: int = 0
    first_failed: Effect | None = None


class Firing(Struct):
    id: str
    rule: str
    facts: list[Fact]
    waits: tuple[str, ...]
    bindings: dict[str, Json]


class ReachedMark(Struct, frozen=True):
    name: str
    firing: str
    cut_seq: int  # The sequence number of the last event in the mark's commit.


class ReceivedMessage(Struct, frozen=True):
    at: int
    seq: int
    message: ev.Message


SHORT_RUN_EVENTS = 64
"""Up to this many events, nothing is done to measure or reduce the memory of a run."""

_NOT_STARTED = ev.RunStarted("", "", "", {})


class RunState(Struct, eq=False):
    start: ev.RunStarted = _NOT_STARTED
    end: ev.Terminal | None = None
    status: Status = "running"
    stall: ev.RunStalled | None = None
    lost_answer_count: int = 0
    changed_to: str | None = None
    started_at: int = 0
    ended_at: int = 0
    now: int = 0
    seq: int = 0

    facts: dict[str, Fact] = {}
    """All recorded facts, including consumed ones."""
    live_facts: dict[str, Fact] = {}
    generations: dict[str, int] = {}
    fired: set[str] = set()
    firings_by_rule: dict[str, int] = {}
    open_firings: dict[str, Firing] = {}

    effects: dict[str, Effect] = {}
    pending: dict[str, Effect] = {}
    unhandled: dict[str, Effect] = {}
    awaiting_outcome: dict[str, Effect] = {}
    """Outward effects that timed out or were cancelled in flight and have no logged outcome yet."""
    parked: dict[str, Effect] = {}
    metered: dict[str, None] = {}
    """Ids of the model calls and of other effects that reported usage."""
    reads: dict[str, str] = {}
    """Hashes of the project files that the run's effects read, by relative path."""

    inbox: deque[ReceivedMessage] = field(default_factory=deque)
    signals: list[ReceivedMessage] = []
    marks: list[ReachedMark] = []
    milestones: list[ev.MilestoneEmitted] = []
    diagnostics: list[ev.DiagnosticNoted] = []

    # Counters since the last signal or timer, which distinguish an infinite loop from a long-lived run.
    loop_commit_count: int = 0
    loop_model_call_count: int = 0
    loop_byte_count: int = 0  # Counted by the recorder, so it also restarts when the log is read again.
    loop_rule_counts: dict[str, int] = {}

    deduplicator: EventDeduplicator | None = None
    """Indexes the run's stored events. It stays with a cached state, so that a resumed run can copy from them."""
    interner: ValueInterner | None = None

    _indexes: dict[str, dict[IndexSpec, FactIndex]] = {}
    _effect_rows: dict[str, Fact] | None = None
    _commit_end: int = 0
    _texts: TextPool | None = None

    @classmethod
    def from_commits(cls, commits: Iterable[ev.Commit]) -> RunState:
        state = cls()
        for commit in commits:
            state.apply_commit(commit)
        return state

    @property
    def result(self) -> Json:
        return self.end.result if isinstance(self.end, ev.RunCompleted) else None

    @property
    def failure_kind(self) -> str | None:
        return self.end.kind if isinstance(self.end, ev.RunFailed) else None

    def apply_commit(self, commit: ev.Commit) -> None:
        self.now = commit.at
        self._commit_end = self.seq + len(commit.events)
        for event in commit.events:
            self.seq += 1
            _EVENT_HANDLERS[type(event)](self, event)

    def fork(self) -> RunState:
        """Return an independent copy. Settled effects and consumed facts are immutable, so they are shared."""
        values = list(astuple(self))
        for index in _CONTAINER_FIELD_INDEXES:
            values[index] = values[index].copy()
        clone = RunState(*values)
        clone._indexes = {}
        clone._effect_rows = clone._texts = clone.deduplicator = clone.interner = None
        for key, fact in self.live_facts.items():
            clone.facts[key] = clone.live_facts[key] = replace(fact)
        for key, firing in self.open_firings.items():
            clone.open_firings[key] = replace(firing, facts=[clone.facts[fact.id] for fact in firing.facts])
        if self.pending or self.awaiting_outcome:
            clone._copy_unsettled_effects()
        return clone

    def _copy_unsettled_effects(self) -> None:
        unsettled = {key: replace(effect) for key, effect in (self.pending | self.awaiting_outcome).items()}
        self.effects |= unsettled
        for view in (self.pending, self.awaiting_outcome, self.parked, self.unhandled):
            view.update({key: self.effects[key] for key in view})
        for effect in unsettled.values():
            if effect.parts:
                effect.parts = replace(effect.parts, effects=[self.effects[part.id] for part in effect.parts.effects])

    def get_effects_unsettled_at(self, cut_seq: int) -> list[Effect]:
        """Return the effects that had not settled by event `cut_seq`."""
        return [effect for effect in self.effects.values() if not 0 < effect.settled_seq <= cut_seq]

    def get_generation(self, content_hash: str) -> int:
        """Return how many facts with `content_hash` have been recorded."""
        return self.generations.get(content_hash, 1) if content_hash in self.facts else 0

    def is_held(self, effect: Effect) -> bool:
        """Return whether `effect` is outward, and an experiment logged it without executing it."""
        was_executed = effect.outcome is not None and effect.source in ("", "resolved")
        return effect.outward and self.start.mode != "live" and not was_executed

    def has_live_trigger(self, mark: str | None) -> bool:
        """Return whether the facts that triggered the last rule firing to reach `mark` are all still unconsumed.

        If so, they could trigger a rule again.
        """
        facts = parse_fact_ids(next(reached.firing for reached in reversed(self.marks) if reached.name == mark))
        return bool(facts) and all(fact in self.live_facts for fact in facts)

    def get_index(self, spec: IndexSpec) -> FactIndex:
        """Return the index for `spec`, which is built on first use and then maintained incrementally."""
        by_spec = self._indexes.setdefault(spec.name, {})
        if spec not in by_spec:
            index = FactIndex(spec)
            rows = self._get_effect_rows() if spec.name.startswith("effect ") else self.live_facts
            for fact in rows.values():
                if fact.name == spec.name:
                    index.update_fact(fact)
            by_spec[spec] = index
        return by_spec[spec]

    def _update_indexes(self, fact: Fact) -> None:
        if indexes := self._indexes.get(fact.name):
            for index in indexes.values():
                index.update_fact(fact)

    def _get_effect_rows(self) -> dict[str, Fact]:
        """Return the effects as pseudo-facts, so that fact queries apply to them. Built on first use."""
        if self._effect_rows is None:
            self._effect_rows = {}
            for effect in self.effects.values():
                self._refresh_row(effect, self._effect_rows)
        return self._effect_rows

    def _refresh_row(self, effect: Effect, rows: dict[str, Fact]) -> None:
        if old := rows.get(effect.id):
            old.live = False
            self._update_indexes(old)
        request = effect.request
        value = {"id": effect.id, "kind": request.kind, "target": request.target, "status": effect.status}
        rows[effect.id] = row = Fact(effect.id, f"effect {request.kind}", value, effect.requested_seq)
        self._update_indexes(row)

    def _on_run_started(self, event: ev.RunStarted) -> None:
        self.start = event
        if self.seq == 1:  # A later RunStarted begins a regeneration after its prefix.
            self.started_at = self.now

    def _on_run_resumed(self, event: ev.RunResumed) -> None:
        self.stall = None
        self.changed_to = event.changed_to or self.changed_to

    def _on_run_stalled(self, event: ev.RunStalled) -> None:
        self.stall = event
        self.lost_answer_count += event.lost_answer

    def _on_run_ended(self, event: ev.Terminal) -> None:
        self.end = event
        self.status = _TERMINAL_STATUS[type(event)]
        self.ended_at = self.now
        self.stall = None
        self.open_firings.clear()
        self.unhandled.clear()

    def _on_rule_committed(self, event: ev.RuleCommitted) -> None:
        rule, firing = event.rule, event.firing
        self.loop_commit_count += 1
        if event.after is None:
            self.fired.add(firing)
            self.firings_by_rule[rule] = self.firings_by_rule.get(rule, 0) + 1
            self.loop_rule_counts[rule] = self.loop_rule_counts.get(rule, 0) + 1
            if event.waits:
                facts = [self.facts[fact] for fact in parse_fact_ids(firing)]
                self.open_firings[firing] = Firing(firing, rule, facts, event.waits, event.bindings)
            return
        if event.handles:
            self.unhandled.pop(event.handles, None)
        if event.waits:
            open_firing = self.open_firings[firing]
            open_firing.waits = event.waits
            if event.bindings:
                open_firing.bindings = open_firing.bindings | event.bindings
        else:
            del self.open_firings[firing]

    def _on_fact_recorded(self, event: ev.FactRecorded) -> None:
        key = event.fact
        self.facts[key] = self.live_facts[key] = fact = Fact(key, event.name, event.value, self.seq)
        if "." in key:
            content, _, generation = key.partition(".")
            self.generations[content] = int(generation)
        if self._indexes:
            self._update_indexes(fact)

    def _on_fact_consumed(self, event: ev.FactConsumed) -> None:
        fact = self.live_facts.pop(event.fact)
        fact.live = False
        if self._indexes:
            self._update_indexes(fact)
        if self.seq > SHORT_RUN_EVENTS and (value := self._share_texts(fact.value)) is not fact.value:
            self.facts[fact.id] = _PastFact(fact.id, fact.name, value, fact.order, live=False)

    def _share_texts(self, value: Json) -> Json:
        self._texts = self._texts or TextPool()
        return self._texts.share_texts(value)

    def _on_mark_reached(self, event: ev.MarkReached) -> None:
        self.marks.append(ReachedMark(event.mark, event.firing, self._commit_end))

    def _on_milestone_emitted(self, event: ev.MilestoneEmitted) -> None:
        self.milestones.append(event)

    def _on_diagnostic_noted(self, event: ev.DiagnosticNoted) -> None:
        self.diagnostics.append(event)
        self.unhandled.pop(event.about, None)

    def _on_reads_noted(self, event: ev.ReadsNoted) -> None:
        self.reads |= event.reads

    def _on_effect_requested(self, event: ev.EffectRequested) -> None:
        key = event.effect
        if not self.fired:  # Without rules, a request is the unit of progress.
            self.loop_commit_count += 1
        parent = self.effects[key.rpartition("/")[0]] if key.count("/") > 1 else None
        parent_id = parent.id if parent else None
        effect = Effect(key, event.request, event.outward, self.now, self.seq, event.due, event.deadline, parent_id)
        self.effects[key] = self.pending[key] = effect
        if parent:
            parent.parts = parts = parent.parts or EffectParts()
            parts.effects.append(effect)
            parts.pending += 1
        if event.request.kind in MODEL_KINDS:
            self.loop_model_call_count += 1
            self.metered[key] = None
        if self._effect_rows is not None:
            self._refresh_row(effect, self._effect_rows)

    def _on_effect_started(self, event: ev.EffectStarted) -> None:
        self.effects[event.effect].started = True

    def _on_effect_retried(self, event: ev.EffectRetried) -> None:
        effect = self.effects[event.effect]
        effect.retries += 1
        if self.parked.pop(effect.id, None):  # A manual retry, to which the original deadline does not apply.
            effect.unknown_reason = effect.deadline = None

    def _on_effect_reached(self, event: ev.EffectReached) -> None:
        effect = self.effects[event.effect]
        effect.milestones = {event.milestone: event.value} | (effect.milestones or {})

    def _on_effect_completed(self, event: ev.EffectCompleted) -> None:
        outcome = Outcome(event.value, None, event.usage, event.reads, event.types, event.calls)
        effect = self._store_outcome(event, outcome, "completed")
        if effect.due is not None and event.source != "virtual":
            self._reset_loop_counters()
        if self.seq > SHORT_RUN_EVENTS and effect.parent_id is None and effect.status == "completed":
            request, value = _map_request(effect.request, self._share_texts), self._share_texts(outcome.value)
            if request is not effect.request or value is not outcome.value:
                shared = replace(effect, request=request, outcome=replace(outcome, value=value))
                self.effects[effect.id] = _PastEffect(*astuple(shared))

    def _on_effect_failed(self, event: ev.EffectFailed) -> None:
        self._store_outcome(event, Outcome(None, event.failure, event.usage, event.reads, None, event.calls), "failed")

    def _store_outcome(
        self, event: ev.EffectCompleted | ev.EffectFailed, outcome: Outcome, status: EffectStatus
    ) -> Effect:
        effect = self.effects[event.effect]
        effect.outcome, effect.source, effect.recorded_index, effect.unknown_reason = (
            outcome,
            event.source,
            event.answer,
            None,
        )
        if event.reads:
            self.reads |= event.reads
        if event.usage:
            self.metered[effect.id] = None
        if effect.status == "pending":
            self._settle_effect(effect, status)
        else:
            self.awaiting_outcome.pop(effect.id, None)
            effect.settled_at, effect.settled_seq = self.now, self.seq
        return effect

    def _on_effect_aborted(self, event: ev.EffectTimedOut | ev.EffectCancelled) -> None:
        effect = self.effects[event.effect]
        self._settle_effect(effect, "timed_out" if isinstance(event, ev.EffectTimedOut) else "cancelled")
        if event.owed:
            self.awaiting_outcome[effect.id] = effect

    def _settle_effect(self, effect: Effect, status: EffectStatus) -> None:
        del self.pending[effect.id]
        effect.status, effect.settled_at, effect.settled_seq = status, self.now, self.seq
        if self.parked:
            self.parked.pop(effect.id, None)
        if effect.parent_id and (parts := self.effects[effect.parent_id].parts):
            parts.pending -= 1
            if status != "completed" and parts.first_failed is None:
                parts.first_failed = effect
        elif status == "failed" or status == "timed_out":
            self.unhandled[effect.id] = effect
        if self._effect_rows is not None:
            self._refresh_row(effect, self._effect_rows)

    def _on_effect_unknown(self, event: ev.EffectUnknown) -> None:
        effect = self.effects[event.effect]
        effect.unknown_reason = event.reason
        if effect.status == "pending":
            self.parked[effect.id] = effect
        else:
            self.awaiting_outcome.pop(effect.id, None)

    def _on_effect_unheld(self, event: ev.EffectUnheld) -> None:
        self.effects[event.effect].outward = False

    def _on_message_received(self, event: ev.Message) -> None:
        received = ReceivedMessage(self.now, self.seq, event)
        self.inbox.append(received)
        if isinstance(event, ev.SignalReceived):
            self.signals.append(received)

    def _on_inbox_taken(self, event: ev.InboxTaken) -> None:
        if isinstance(self.inbox[event.place].message, ev.SignalReceived):
            self._reset_loop_counters()
        del self.inbox[event.place]

    def _reset_loop_counters(self) -> None:
        self.loop_commit_count = self.loop_model_call_count = self.loop_byte_count = 0
        self.loop_rule_counts = {}


def count_model_calls(effect: Effect) -> int:
    """Return 1 for a model call, and for a tool the number of model calls that were captured inside it."""
    return 1 if effect.request.kind in MODEL_KINDS else len(effect.outcome.calls) if effect.outcome else 0


def get_failure(effect: Effect) -> Failure:
    """Return the failure of an `effect` that failed, timed out or was cancelled."""
    if effect.status == "failed" and effect.outcome and effect.outcome.failure:
        return effect.outcome.failure
    if effect.status == "timed_out":
        waited = ((effect.deadline or effect.settled_at) - effect.requested_at) // 1000
        return Failure("timeout", f"timed out after {format_duration(max(waited, 0))}")
    return Failure("cancelled", "cancelled")


_CONTAINER_FIELD_INDEXES = [
    index for index, value in enumerate(astuple(RunState())) if type(value) in (dict, set, list, deque)
]
_TERMINAL_STATUS: dict[type, Status] = {
    ev.RunCompleted: "completed",
    ev.RunFailed: "failed",
    ev.RunCancelled: "cancelled",
}
_EVENT_HANDLERS: dict[type, Callable[[RunState, Any], None]] = {
    ev.RunStarted: RunState._on_run_started,
    ev.RunResumed: RunState._on_run_resumed,
    ev.RunStalled: RunState._on_run_stalled,
    ev.RunCompleted: RunState._on_run_ended,
    ev.RunFailed: RunState._on_run_ended,
    ev.RunCancelled: RunState._on_run_ended,
    ev.RuleCommitted: RunState._on_rule_committed,
    ev.FactRecorded: RunState._on_fact_recorded,
    ev.FactConsumed: RunState._on_fact_consumed,
    ev.MarkReached: RunState._on_mark_reached,
    ev.MilestoneEmitted: RunState._on_milestone_emitted,
    ev.DiagnosticNoted: RunState._on_diagnostic_noted,
    ev.ReadsNoted: RunState._on_reads_noted,
    ev.EffectRequested: RunState._on_effect_requested,
    ev.EffectStarted: RunState._on_effect_started,
    ev.EffectRetried: RunState._on_effect_retried,
    ev.EffectReached: RunState._on_effect_reached,
    ev.EffectCompleted: RunState._on_effect_completed,
    ev.EffectFailed: RunState._on_effect_failed,
    ev.EffectTimedOut: RunState._on_effect_aborted,
    ev.EffectCancelled: RunState._on_effect_aborted,
    ev.EffectUnknown: RunState._on_effect_unknown,
    ev.EffectUnheld: RunState._on_effect_unheld,
    ev.SignalReceived: RunState._on_message_received,
    ev.CancelRequested: RunState._on_message_received,
    ev.EffectResolved: RunState._on_message_received,
    ev.InboxTaken: RunState._on_inbox_taken,
}
