"""The half of an executor that is the same for every front end: it records outcomes, timeouts and messages."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Protocol

import msgspec

from whip.errors import WhipError
from whip.history import events as ev
from whip.history.deduplication import LARGE_EVENT_BYTES
from whip.history.effects import MODEL_KINDS, EffectRequest, Failure, Outcome
from whip.history.fact_index import IndexSpec
from whip.history.ids import build_fact_id, compute_short_hash, encode_canonical
from whip.history.run_state import SHORT_RUN_EVENTS, Effect, RunState
from whip.history.shared_values import ValueInterner
from whip.program.spec import WorkflowSpec
from whip.schema.types import Json
from whip.schema.validation import render_value

_BYTES_PER_MB = 1_000_000
_UNINTERRUPTED = "with no signal or timer in between"
_encode = msgspec.json.Encoder().encode


class LoopLimits(Protocol):
    """The limits at which a run fails as a loop. See `whip.config.settings.Limits`."""

    @property
    def commits(self) -> int: ...

    @property
    def model_calls(self) -> int: ...

    @property
    def logged_mb(self) -> int: ...

    @property
    def stored_mb(self) -> int: ...


class WorkflowPolicy(Protocol):
    """A workflow's declarations, with the project's run limits and its classification of effects as outward."""

    spec: WorkflowSpec
    limits: LoopLimits

    def is_outward(self, request: EffectRequest) -> bool: ...

    def validate_result(self, request: EffectRequest, value: Json) -> Json:
        """Return `value` normalized to the result type of `request`, or raise `InvalidValueError`."""


class CommitListener(Protocol):
    def on_commit(self, commit: ev.Commit) -> None:
        """Take note of `commit`, which has just been applied to the run's state."""

    def derive_events(self, effect: Effect, value: Json, now: int) -> list[ev.Event]:
        """Return the events that belong in the same commit as the completion of `effect` with `value`."""


@lru_cache(maxsize=1024)
def _get_signal_index_spec(name: str) -> IndexSpec:
    """Return the same `IndexSpec` object for each `name`, because a run's state keeps one index per object."""
    return IndexSpec(name)


class EventRecorder:
    """Makes the commits of one run and applies them to `state`. The driver collects them with `drain_commits`."""

    listener: CommitListener

    def __init__(self, policy: WorkflowPolicy, state: RunState, wake_driver: Callable[[], None] = lambda: None) -> None:
        self.policy = policy
        self.state = state
        self.wake_driver = wake_driver
        self.save_callbacks: list[Callable[[], None]] = []
        """Each is called once, when the commits made so far are durable."""
        self._new_commits: list[ev.Commit] = []
        self._undispatched: set[str] = set()
        self._signal_waits: dict[str, tuple[IndexSpec, deque[Effect]]] = {}
        for effect in state.pending.values():
            if effect.request.kind == "signal.wait":
                self._add_signal_wait(effect)

    def commit_events(self, events: list[ev.Event], now: int) -> None:
        if self.state.seq > SHORT_RUN_EVENTS:
            events = self._measure_and_intern(events)
        commit = ev.Commit(now, events)
        self.state.apply_commit(commit)
        self._new_commits.append(commit)
        for event in events:
            if type(event) is ev.EffectRequested:
                self._undispatched.add(event.effect)
                if event.request.kind == "signal.wait":
                    self._add_signal_wait(self.state.effects[event.effect])
        self.listener.on_commit(commit)

    def _measure_and_intern(self, events: list[ev.Event]) -> list[ev.Event]:
        """Count the bytes of `events`, and return them sharing memory with the earlier events that they repeat."""
        state, size = self.state, len(_encode(events))
        state.loop_byte_count += size
        if size <= LARGE_EVENT_BYTES:
            return events
        state.interner = state.interner or ValueInterner()
        return list(map(state.interner.intern_event, events))

    def extend_last_commit(self, events: list[ev.Event], now: int) -> None:
        """Add `events` to the last commit if the driver has not collected it, and otherwise commit them."""
        self.commit_events(events, now)
        commits = self._new_commits
        if len(commits) > 1 and commits[-2].at == now:
            commits[-2:] = [ev.Commit(now, commits[-2].events + commits[-1].events)]

    def drain_commits(self) -> list[ev.Commit]:
        """Return the commits made since the last call. The effects that they request then count as in flight."""
        commits, self._new_commits = self._new_commits, []
        self._undispatched.clear()
        return commits

    # External inputs

    def record_outcome(
        self, effect: Effect, outcome: Outcome, now: int, source: ev.OutcomeSource = "", index: int | None = None
    ) -> None:
        """Commit `outcome` for `effect`, unless it has one. If replayed, `index` is its index in the recording."""
        if effect.outcome is None:
            self.commit_events(self.build_outcome_events(effect, outcome, now, source, index), now)

    def record_timeout(self, effect: Effect, now: int) -> None:
        timed_out = ev.EffectTimedOut(effect.id, self._is_outward_in_flight(effect))
        self.commit_events([timed_out, *self.cancel_parts(effect)], now)

    def consume_message(self, index: int, now: int) -> None:
        """Act on the message at `index` in the inbox. A signal becomes a fact."""
        state, message = self.state, self.state.inbox[index].message
        events: list[ev.Event] = [ev.InboxTaken(index)]
        if isinstance(message, ev.EffectResolved):
            events += self._build_resolution_events(message, now)
        elif state.end:
            pass
        elif isinstance(message, ev.SignalReceived):
            key = compute_short_hash(encode_canonical((message.name, message.data)))
            events.append(
                ev.FactRecorded(build_fact_id(key, state.get_generation(key) + 1), message.name, message.data)
            )
        else:
            events += self.build_end_events(ev.RunCancelled(message.reason))
        self.commit_events(events, now)

    def release_held_effects(self, now: int) -> None:
        """Commit `EffectUnheld` for each held effect that has since been declared repeatable, so that it executes."""
        held = [effect for effect in self.state.pending.values() if effect.outward]
        if released := [effect for effect in held if not self.policy.is_outward(effect.request)]:
            self.commit_events([ev.EffectUnheld(effect.id) for effect in released], now)

    def end_run(self, terminal: ev.Terminal, now: int) -> None:
        self.commit_events(self.build_end_events(terminal), now)

    # Signal waits

    def _add_signal_wait(self, effect: Effect) -> None:
        name = effect.request.target
        self._signal_waits.setdefault(name, (_get_signal_index_spec(name), deque()))[1].append(effect)

    def complete_signal_wait(self, now: int) -> bool:
        """Complete the oldest wait for which a signal has arrived, consuming it. Return whether there was one."""
        ready = []
        for spec, waiters in self._signal_waits.values():
            while waiters and waiters[0].status != "pending":
                waiters.popleft()
            if waiters and (signal := next(iter(self.state.get_index(spec).get_bucket(None)), None)):
                ready.append((waiters[0], signal))
        if ready:
            effect, signal = min(ready, key=lambda pair: pair[0].requested_seq)
            self.commit_events([ev.FactConsumed(signal.id), ev.EffectCompleted(effect.id, signal.value)], now)
        return bool(ready)

    # Event construction

    def describe_exceeded_limit(self, events: Iterable[ev.Event]) -> str | None:
        """Describe the limit that the run has reached or that committing `events` would exceed, if any."""
        state, limits = self.state, self.policy.limits
        if state.loop_commit_count >= limits.commits:
            return f"over {limits.commits:,} commits {_UNINTERRUPTED}"
        if state.loop_byte_count > limits.logged_mb * _BYTES_PER_MB:
            return f"over {limits.logged_mb:,} MB of events {_UNINTERRUPTED}"
        if state.deduplicator and state.deduplicator.stored_bytes > limits.stored_mb * _BYTES_PER_MB:
            return f"over {limits.stored_mb:,} MB stored for one run"
        call_count = 0
        for event in events:
            call_count += type(event) is ev.EffectRequested and event.request.kind in MODEL_KINDS
        if call_count and state.loop_model_call_count + call_count > limits.model_calls:
            return f"over {limits.model_calls:,} model calls {_UNINTERRUPTED}"
        return None

    def build_outcome_events(
        self, effect: Effect, outcome: Outcome, now: int, source: ev.OutcomeSource = "", index: int | None = None
    ) -> list[ev.Event]:
        failure, request = outcome.failure, effect.request
        if failure is None:
            try:
                is_checked = request.kind != "agent.step"
                value = self.policy.validate_result(request, outcome.value) if is_checked else outcome.value
                event = ev.EffectCompleted(
                    effect.id, value, outcome.usage, outcome.reads, source, index, outcome.types, outcome.calls
                )
                if request.kind == "tool.call" or effect.status != "pending":
                    return [event]
                return [event, *self.listener.derive_events(effect, value, now)]
            except WhipError as error:
                reason = f"its result is not of the declared type: {error.message}"
                failure = Failure("invalid_output", reason, raw=render_value(outcome.value))
        return [ev.EffectFailed(effect.id, failure, outcome.usage, outcome.reads, source, index, outcome.calls)]

    def _build_resolution_events(self, resolution: ev.EffectResolved, now: int) -> list[ev.Event]:
        effect = self.state.effects.get(resolution.effect)
        if effect is None or effect.outcome is not None:  # The effect's own outcome arrived first.
            return []
        if not resolution.retry:
            outcome = Outcome(resolution.value, resolution.failure, types=resolution.types)
            return self.build_outcome_events(effect, outcome, now, "resolved" if resolution.by else "")
        if effect.id not in self.state.parked:
            return []
        return [ev.EffectRetried(effect.id, effect.retries + 1, f"{resolution.by} reported that it never ran")]

    def build_end_events(self, terminal: ev.Terminal) -> list[ev.Event]:
        return [*(self.build_cancel_event(effect) for effect in self.state.pending.values()), terminal]

    def cancel_parts(self, composite: Effect) -> list[ev.Event]:
        """Return the events that cancel the pending parts of `composite`, recursively."""
        events: list[ev.Event] = []
        for part in composite.parts.effects if composite.parts else ():
            if part.status == "pending":
                events += (self.build_cancel_event(part), *self.cancel_parts(part))
        return events

    def build_cancel_event(self, effect: Effect) -> ev.EffectCancelled:
        return ev.EffectCancelled(effect.id, self._is_outward_in_flight(effect))

    def _is_outward_in_flight(self, effect: Effect) -> bool:
        return effect.outward and effect.id not in self._undispatched and effect.unknown_reason is None
