"""Executes the rules of one run.

The driver records one external input, such as an outcome or a signal, and calls `step` until it returns False. Each
call makes at most one commit. Time is a parameter, so the same inputs always produce the same commits.
"""

from collections import deque
from collections.abc import Iterable

from whip.errors import WhipError
from whip.history import events as ev
from whip.history.effects import PERFORMED_KINDS, Outcome
from whip.history.ids import parse_firing_id, parse_rule_name, parse_slot
from whip.history.run_state import Effect, Firing, get_failure
from whip.language.ir import AGENT_TURN_FACT, After
from whip.program.protocols import Activity
from whip.program.recorder import EventRecorder
from whip.rule_engine.commit_builder import CommitBuilder
from whip.rule_engine.compiler import Action, CompiledBlock, CompiledWorkflow, build_request_event
from whip.rule_engine.composite_effects import TurnQueue, advance_each, advance_turn, build_turn_fact
from whip.rule_engine.matcher import Matcher, RuleMatch
from whip.schema.types import ClassType, Json, ListType

_TRIGGER_STATUSES = {
    "succeeds": ("completed",),
    "fails": ("failed",),
    "times_out": ("timed_out",),
    "cancelled": ("cancelled",),
    "completes": ("completed", "failed", "timed_out", "cancelled"),
    "reaches": (),
}


class RuleExecutor:
    """The `WorkflowExecutor` of the rule language. It works only in `step`, and resumes from the run state alone."""

    activity: Activity = "idle"
    is_replaying = False

    def __init__(self, rules: CompiledWorkflow, recorder: EventRecorder) -> None:
        self.rules = rules
        self.state = state = recorder.state
        self._recorder = recorder
        self._matcher = Matcher(rules.patterns, state)
        self._changed_firings = deque([*state.open_firings, *map(parse_firing_id, state.unhandled)])
        self._changed_composites: deque[Effect] = deque()
        self._turns: TurnQueue | None = None
        for effect in state.pending.values():
            self._track_effect(effect)
        self.remaining_firings: int | None = None
        """The number of rule firings left, for tests that run a fixed number of steps; None for no limit."""

    def start(self, started: ev.RunStarted, now: int, facts: Iterable[tuple[str, Json]] = ()) -> None:
        workflow, builder = self.rules.workflow, CommitBuilder(self.state, now)
        builder.events.append(started)
        for name, value in started.input.items():
            declared = workflow.inputs[name]
            builder.record_fact(declared.fact, value if isinstance(declared.type, ClassType) else {"value": value})
        for table in workflow.tables:
            for row in table.rows:
                builder.record_fact(table.type.name, row)
        for name, value in facts:
            builder.record_fact(name, value)
        self._recorder.commit_events(builder.events, now)

    def get_local_effect(self, effect_id: str) -> None:
        return None

    def close(self) -> None:
        pass

    def on_commit(self, commit: ev.Commit) -> None:
        state = self.state
        for event in commit.events:
            if type(event) is ev.FactRecorded:
                self._matcher.add_fact(state.facts[event.fact])
            elif type(event) is ev.EffectRequested:
                if event.request.kind not in PERFORMED_KINDS:
                    self._track_effect(state.effects[event.effect])
            elif isinstance(event, _PROGRESS_EVENTS):
                effect = state.effects[event.effect]
                if type(event) is ev.EffectStarted:
                    self._changed_composites.append(effect)
                elif effect.parent_id and type(event) is not ev.EffectReached:
                    self._changed_composites.append(state.effects[effect.parent_id])
                else:
                    self._changed_firings.append(parse_firing_id(effect.id))

    def _track_effect(self, effect: Effect) -> None:
        """Register `effect` if the executor completes it itself: an `each` or an agent turn."""
        kind = effect.request.kind
        if kind == "each" or effect.started:
            self._changed_composites.append(effect)
        if kind == "agent.tell":
            self._turns = self._turns or TurnQueue(self.rules.workflow.agents)
            self._turns.add_turn(effect)

    # Derived commits

    def step(self, now: int) -> bool:
        """Make the next commit. Return False if there is none."""
        if self.state.end or self.state.parked:
            return False
        while self._changed_composites:
            if self._advance_composite(self._changed_composites.popleft(), now):
                return True
        while self._changed_firings:
            if self._advance_firing(self._changed_firings[0], now):
                return True
            self._changed_firings.popleft()
        if self._turns and (turn := self._turns.pop_startable_turn()):
            self._recorder.commit_events([ev.EffectStarted(turn.id)], now)
            return True
        if self.remaining_firings != 0 and (match := self._matcher.pop_match()):
            self._fire_rule(match, now)
            return True
        # Last, so that rules triggered by a signal fire before a `wait` consumes it.
        return self._recorder.complete_signal_wait(now)

    def _fire_rule(self, match: RuleMatch, now: int) -> None:
        if match.error:
            message = f"the guard of rule `{match.rule}` could not be evaluated: {match.error}"
            self._recorder.end_run(ev.RunFailed("guard_error", message), now)
        else:
            if self.remaining_firings:
                self.remaining_firings -= 1
            firing = Firing(match.firing, match.rule, list(match.facts), (), {})
            self._run_action(firing, None, self.rules.get_body(match.rule).run, now)

    def _advance_firing(self, firing_id: str, now: int) -> bool:
        """Run a ready `after` block, report an unhandled failure or end the firing. Return whether it committed."""
        state = self.state
        firing, blocks = state.open_firings.get(firing_id), self.rules.get_body(parse_rule_name(firing_id)).blocks
        awaiting = False
        for name in firing.waits if firing else ():
            block = blocks[name]
            effect = state.effects.get(f"{firing_id}/{block.after.slot}")
            if firing and effect and _is_ready(block.after, effect):
                self._run_action(firing, block, block.run, now)
                return True
            awaiting = awaiting or (effect is not None and effect.status == "pending")
        for effect in state.unhandled.values():
            if parse_firing_id(effect.id) == firing_id and not (awaiting and _may_be_handled(effect, blocks.values())):
                self._report_unhandled_failure(effect, now)
                return True
        if firing and not awaiting:
            self._recorder.commit_events(
                [ev.RuleCommitted(firing.rule, firing_id, ""), *self._build_mark_events(firing)], now
            )
            return True
        return False

    def _run_action(self, firing: Firing, block: CompiledBlock | None, action: Action, now: int) -> None:
        state = self.state
        builder = CommitBuilder(state, now, dict(firing.bindings), firing.facts, firing.id)
        builder.is_outward = self._recorder.policy.is_outward
        try:
            action(builder)
        except WhipError as error:
            return self._recorder.end_run(ev.RunFailed("invalid_value", f"rule `{firing.rule}`: {error.message}"), now)
        if not builder.terminal and (loop := self._detect_loop(builder.events)):
            return self._recorder.end_run(loop, now)

        after = handles = None
        if block:
            after = block.after.block
            if state.unhandled and block.after.on != "reaches":
                handles = key if (key := f"{firing.id}/{block.after.slot}") in state.unhandled else None
        events = builder.events
        if builder.terminal:
            events = [event for event in events if type(event) is not ev.EffectRequested]
            *cancellations, terminal = self._recorder.build_end_events(builder.terminal)
            events += (*cancellations, *self._build_mark_events(firing), terminal)
            return self._recorder.commit_events(
                [ev.RuleCommitted(firing.rule, firing.id, after, (), handles), *events], now
            )

        if builder.cancels:
            events += self._build_cancel_events(builder)
        remaining = [name for name in firing.waits if name != after] + builder.waits
        waits = self._filter_waiting_blocks(firing, remaining, events)
        bindings = {k: v for k, v in builder.locals.items() if k not in firing.bindings} if waits else {}
        events.insert(0, ev.RuleCommitted(firing.rule, firing.id, after, waits, handles, bindings))
        if not waits:
            events += self._build_mark_events(firing)
        elif builder.waits:
            self._changed_firings.append(firing.id)  # A new block may be for an effect that has settled already.
        return self._recorder.commit_events(events, now)

    def _filter_waiting_blocks(self, firing: Firing, waits: list[str], events: list[ev.Event]) -> tuple[str, ...]:
        """Return the names of the `after` blocks in `waits` that can still run once `events` are committed.

        The result is empty if no requested effect is left to trigger any of them.
        """
        if not waits:
            return ()
        changes = {e.effect: _STATUS_AFTER[type(e)] for e in events if isinstance(e, _STATUS_EVENTS)}
        blocks, reachable, awaiting = self.rules.get_body(firing.rule).blocks, [], False
        for name in waits:
            after = blocks[name].after
            key = f"{firing.id}/{after.slot}"
            effect = self.state.effects.get(key)
            status = changes.get(key) or (effect and effect.status)
            if status is None:  # Another block may yet request it.
                reachable.append(name)
            elif status == "pending" or status in _TRIGGER_STATUSES[after.on] or (effect and _is_ready(after, effect)):
                reachable.append(name)
                awaiting = True
        return tuple(reachable) if awaiting else ()

    def _build_mark_events(self, firing: Firing) -> list[ev.Event]:
        return [ev.MarkReached(mark, firing.id) for mark in self.rules.marks.get(firing.rule, ())]

    def _detect_loop(self, events: Iterable[ev.Event]) -> ev.RunFailed | None:
        if not (excess := self._recorder.describe_exceeded_limit(events)):
            return None
        counts = self.state.loop_rule_counts
        max_count = max(counts.values(), default=0)
        looping = ", ".join(f"`{rule}`" for rule, count in counts.items() if count * 10 >= max_count)
        reason = f"{excess}; the rules that loop: {looping or 'none'}"
        return ev.RunFailed("loop", f"{reason} (see [limits] in whip.toml)")

    def _report_unhandled_failure(self, effect: Effect, now: int) -> None:
        failure, request = get_failure(effect), effect.request
        subject = f"`{request.target or parse_slot(effect.id)}` in rule `{parse_rule_name(effect.id)}`"
        message = f"{subject} {failure.reason}" if failure.kind == "timeout" else f"{subject} failed: {failure.reason}"
        if self.rules.workflow.service:
            self._recorder.commit_events([ev.DiagnosticNoted(failure.kind, message, effect.id)], now)
        else:
            self._recorder.end_run(ev.RunFailed(failure.kind, message), now)

    def _advance_composite(self, composite: Effect, now: int) -> bool:
        if composite.status != "pending":
            return False
        is_each = composite.request.kind == "each"
        progress = advance_each(composite) if is_each else advance_turn(composite, self.state, self.rules)
        recorder = self._recorder
        if isinstance(progress, Outcome):
            events = recorder.cancel_parts(composite) + recorder.build_outcome_events(composite, progress, now)
            recorder.commit_events(events, now)
        elif progress:
            is_outward = recorder.policy.is_outward
            events = [build_request_event(key, request, is_outward(request), now) for key, request in progress.items()]
            loop = self._detect_loop(events)
            self._recorder.commit_events(self._recorder.build_end_events(loop) if loop else events, now)
        return progress != {}

    def derive_events(self, effect: Effect, value: Json, now: int) -> list[ev.Event]:
        """Return the events that record facts from the `value` of an agent turn or an `exec … each`."""
        request, builder = effect.request, CommitBuilder(self.state, now)
        if request.kind == "agent.tell":
            fact = build_turn_fact(effect, value) if request.shape else value
            builder.record_fact(AGENT_TURN_FACT, fact, allow_duplicate=True)
        elif request.kind == "exec.command" and request.args.get("each"):
            returns = self.rules.get_result_type(request)
            if isinstance(returns, ListType) and isinstance(returns.item, ClassType):
                for item in value:
                    builder.record_fact(returns.item.name, item, allow_duplicate=True)
        return builder.events

    def _build_cancel_events(self, builder: CommitBuilder) -> list[ev.Event]:
        events: list[ev.Event] = []
        for key in dict.fromkeys(builder.cancels):
            if effect := self.state.pending.get(key):
                events += (self._recorder.build_cancel_event(effect), *self._recorder.cancel_parts(effect))
            elif any(type(event) is ev.EffectRequested and event.effect == key for event in builder.events):
                events.append(ev.EffectCancelled(key))
        return events


_PROGRESS_EVENTS = (
    ev.EffectCompleted,
    ev.EffectFailed,
    ev.EffectTimedOut,
    ev.EffectCancelled,
    ev.EffectStarted,
    ev.EffectReached,
)
_STATUS_EVENTS = (ev.EffectRequested, ev.EffectCancelled)
_STATUS_AFTER = {ev.EffectRequested: "pending", ev.EffectCancelled: "cancelled"}


def _is_ready(after: After, effect: Effect) -> bool:
    if after.on == "reaches":
        return after.milestone in (effect.milestones or ())
    return effect.status in _TRIGGER_STATUSES[after.on]


def _may_be_handled(effect: Effect, blocks: Iterable[CompiledBlock]) -> bool:
    slot = parse_slot(effect.id)
    return any(block.after.slot == slot and effect.status in _TRIGGER_STATUSES[block.after.on] for block in blocks)
