"""The effect handler of a regeneration: replays matching recorded outcomes and signals with their recorded timing."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from whip.effects.budget import Budget
from whip.effects.dispatcher import Dispatcher
from whip.errors import BlockedError
from whip.history import events as ev
from whip.history.effects import PERFORMED_KINDS, describe_request
from whip.history.run_state import Effect, ReceivedMessage
from whip.history.run_tree import RunTree
from whip.pins.model import Pin, get_top_level_effect
from whip.replay.effect_matcher import RecordedEffectMatcher
from whip.replay.planner import ReplayPlan
from whip.replay.shared_answers import SharedAnswers
from whip.replay.signal_order import SignalOrder
from whip.replay.surrogate_lookups import build_surrogate_error, contains_surrogate
from whip.runtime.active_run import ActiveRun
from whip.runtime.clock import VirtualClock
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectScheduler
from whip.runtime.handlers.rehearsal import RehearsalHandler, StandIn
from whip.schema.validation import InvalidValueError, get_validator, render_value


class _RecordedSignal(Struct, frozen=True):
    run: str
    received: ReceivedMessage
    signal: ev.SignalReceived
    source: RunTree


class ReplayHandler(RehearsalHandler):
    def __init__(
        self,
        pin: Pin,
        plan: ReplayPlan,
        program: ExecutableProgram,
        dispatch: Dispatcher,
        budget: Budget | None,
        stand_in: StandIn | None,
        answers: SharedAnswers,
    ) -> None:
        super().__init__(program, dispatch, budget, stand_in)
        self.replayed: set[int] = set()
        """The indexes of the recorded effects that this handler has replayed."""
        self._answers = answers
        self._shared_effects: list[tuple[str, str]] = []
        """The run and effect ids of the requests that may still be waiting for a shared answer."""
        self._pin = pin
        self._cut = pin.cut_seq if plan.mode == "prefix-replay" else 0
        self._matcher = RecordedEffectMatcher(pin, plan, program)
        self._counterparts: dict[str, RunTree] = {}
        self._waiting_signals: deque[_RecordedSignal] = deque()
        self._signal_orders: dict[str, SignalOrder] = {}

    def on_loaded(self, driver: EffectScheduler, *, is_resumed: bool) -> None:
        """Match the effects that the run has already requested to the recording, in request order.

        A resumed regeneration then has the same matches as an uninterrupted one.
        """
        super().on_loaded(driver, is_resumed=is_resumed)
        root, requested = driver.root, []
        for run in driver.runs.values():
            if run.id not in self._counterparts:
                self._bind_counterpart(driver, run)
            cut = self._cut if run is root else 0
            if run.state.seq > cut + 1 or run.state.pending:
                effects = run.state.get_effects_unsettled_at(cut)
                requested += [(run, effect) for effect in effects if effect.request.kind in PERFORMED_KINDS]
        for run, effect in sorted(requested, key=lambda pair: pair[1].requested_at):
            match = self._matcher.match_effect(run.id, run.workflow, effect)
            if not effect.outward and (match is None or (effect.outcome and effect.source != "recorded")):
                self._answers.assign_key(run.id, run.workflow, effect)

    def start_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, resumed: bool) -> None:
        match = self._matcher.match_effect(run.id, run.workflow, effect)
        if match is None or not match.effect.settled_at or self.find_type_mismatch(run, effect):
            self._start_unmatched(driver, run, effect)
        else:
            recorded = match.effect
            self.replayed.add(match.index)
            at = effect.requested_at + recorded.settled_at - recorded.requested_at
            if recorded.outcome:
                driver.schedule_outcome(
                    run, effect, recorded.outcome, "recorded", at=at, order=recorded.settled_seq, number=match.index
                )
            else:  # The recording has no outcome. Treat the request as new once it has waited longer than recorded.
                key = effect.id
                driver.schedule_action(
                    at + 1, run, lambda m, _: self._start_unmatched(driver, m, m.state.effects[key]), effect
                )
        if self._waiting_signals:
            driver.schedule_action(run.state.now, run, lambda _, now: self._deliver_signal(driver, now))

    def find_type_mismatch(self, run: ActiveRun, effect: Effect) -> str | None:
        match = self._matcher.match_effect(run.id, run.workflow, effect)
        outcome = match.effect.outcome if match and match.effect.request.shape != effect.request.shape else None
        if outcome and not outcome.failure:
            try:
                run.policy.validate_result(effect.request, outcome.value)
            except InvalidValueError as error:
                return error.message
        return None

    def _start_unmatched(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        request = effect.request
        if effect.status != "pending":
            return
        if request.kind == "exec.command" and not self.loaded.allows_command(request.target):
            # The allow list depends on the environment, so a `not_allowed` failure is no evidence about the program.
            hint = f"add to whip.toml: [exec] allow = {render_value([request.target])}"
            driver.mark_stalled(BlockedError(f"{describe_request(request)} is not allowed here", hint))
            return
        is_held = effect.outward or run.policy.is_outward(request)
        if not is_held and contains_surrogate(self._pin, request):
            driver.mark_stalled(build_surrogate_error(request))
            return
        answer = None if is_held else self._answers.find_answer(run.id, run.workflow, effect)
        if answer is None:
            self.start_new_effect(driver, run, effect)
            return
        key, at = effect.id, effect.requested_at + answer.duration
        self._shared_effects.append((run.id, key))
        if answer.outcome:
            driver.schedule_outcome(run, effect, answer.outcome, "shared", at=at)
        else:  # Another version stopped waiting for it. Execute it only if this one waits longer.
            driver.schedule_action(
                at + 1, run, lambda owner, _: self.start_new_effect(driver, owner, owner.state.effects[key]), effect
            )

    def start_new_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        """Execute or hold `effect`, which has neither a recorded nor a shared outcome."""
        super().start_effect(driver, run, effect, False)

    def _awaits_call(self, driver: EffectScheduler, signal: _RecordedSignal) -> bool:
        """Return whether delivery of `signal` must wait for a running effect to end.

        An effect that reuses another regeneration's outcome counts as running for the original call's duration.
        """
        self._shared_effects = [
            (run, key) for run, key in self._shared_effects if key in driver.runs[run].state.pending
        ]
        return bool(driver.is_busy or self._shared_effects) and not _arrived_during_call(signal)

    def invoke_workflow(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, now: int) -> None:
        recorded = self._pin.trace
        if run is not driver.root or get_top_level_effect(effect, run.state).requested_seq > self._cut:
            source = None
        else:
            source = recorded.state.effects.get(effect.id)
        if source is None or source.outcome is None or get_top_level_effect(source, recorded.state).outcome is None:
            self._bind_counterpart(driver, driver.start_child(run, effect, now))
            return
        for commit in self._pin.recording.log.commits:
            for event in commit.events:
                if isinstance(event, ev.EffectReached) and event.effect == effect.id:
                    driver.report_milestone(run.id, effect.id, event.milestone, event.value, commit.at, 0)
        driver.schedule_outcome(run, effect, source.outcome, "recorded", at=source.settled_at, order=source.settled_seq)

    def get_timer_source(self, now: int) -> ev.OutcomeSource:
        return "" if now <= self._pin.trace.state.now else "virtual"

    # Signals

    def defer_outcome(
        self, driver: EffectScheduler, run: ActiveRun, effect: Effect, reschedule: Callable[[], None]
    ) -> bool:
        if (order := self._signal_orders.get(run.id)) is None:
            return False
        if self._waiting_signals:  # The next signal may be waiting for this outcome.
            driver.schedule_action(run.state.now, run, lambda _, now: self._deliver_signal(driver, now))
        return order.defer_outcome(effect, reschedule)

    def _bind_counterpart(self, driver: EffectScheduler, run: ActiveRun) -> None:
        """Find the run in the pin's recording that corresponds to `run`, and schedule the signals that it received."""
        counterpart: RunTree | None = self._pin.trace
        if run.parent:
            parent = self._counterparts.get(run.parent[0])
            bound_ids = {tree.run for tree in self._counterparts.values()}
            start = run.state.start
            children = [c for c in (parent.children.values() if parent else ()) if c.run not in bound_ids]
            candidates = [child for child in children if child.state.start.workflow == start.workflow]
            counterpart = next(
                (child for child in candidates if child.state.start.input == start.input), next(iter(candidates), None)
            )
        if counterpart is None:
            return
        self._counterparts[run.id] = counterpart
        if not counterpart.state.signals:
            return
        cut = 0 if run.parent else self._cut
        delivered = sum(received.seq > cut for received in run.state.signals)
        signals = [
            _RecordedSignal(run.id, received, received.message, counterpart)
            for received in counterpart.state.signals
            if received.seq > cut
            and isinstance(received.message, ev.SignalReceived)
            and run.policy.spec.get_signal_type(received.message.name)
        ]
        self._signal_orders[run.id] = SignalOrder(counterpart.state, (s.received.seq for s in signals[delivered:]))
        for signal in signals[delivered:]:
            self._schedule_signal(driver, run, signal)

    def _schedule_signal(self, driver: EffectScheduler, run: ActiveRun, signal: _RecordedSignal) -> None:
        def enqueue_signal(_: ActiveRun, now: int) -> None:
            self._waiting_signals.append(signal)
            self._deliver_signal(driver, now)

        driver.schedule_action(signal.received.at, run, enqueue_signal, order=signal.received.seq)

    def _deliver_signal(self, driver: EffectScheduler, now: int) -> None:
        """Deliver the next recorded signal once the outward requests that preceded it have been repeated.

        A signal may be a reply to such a request, so it is invalid for a run that requested something else.
        """
        while self._waiting_signals and driver.runs[self._waiting_signals[0].run].state.end:
            self._waiting_signals.popleft()
        if not self._waiting_signals:
            return
        waiting = self._waiting_signals[0]
        if self._find_unrepeated_request(waiting) or self._awaits_call(driver, waiting):
            return
        if self._awaits_outcome(driver, waiting):
            return
        if new := self._matcher.first_new_outward:
            driver.mark_stalled(
                _build_blocked_error(waiting, f"{describe_request(new)} is not a request of the recorded run")
            )
            return
        run, name = driver.runs[waiting.run], waiting.signal.name
        try:
            data = get_validator(run.policy.spec.get_signal_type(name))(waiting.signal.data)
        except InvalidValueError as error:
            driver.mark_stalled(
                _build_blocked_error(waiting, f"its data does not match the declared type: {error.message}")
            )
            return
        self._waiting_signals.popleft()
        driver.deliver_signal(run, ev.SignalReceived(name, data, waiting.signal.key), now)
        self._signal_orders[run.id].mark_delivered()
        if self._waiting_signals:
            driver.schedule_action(now, driver.root, lambda _, later: self._deliver_signal(driver, later))

    def _awaits_outcome(self, driver: EffectScheduler, signal: _RecordedSignal) -> bool:
        state = driver.runs[signal.run].state
        return not state.end and self._signal_orders[signal.run].awaits_outcome(state)

    def _find_unrepeated_request(self, signal: _RecordedSignal) -> Effect | None:
        unmatched = (recorded.effect for recorded in self._matcher.unmatched_outward.values())
        return next((effect for effect in unmatched if effect.requested_at < signal.received.at), None)

    def on_idle(self, driver: EffectScheduler) -> bool:
        clock = driver.clock
        if isinstance(clock, VirtualClock) and clock.horizon is not None and driver.has_scheduled_outcomes:
            clock.horizon = max(clock.horizon, driver.get_next_due() or 0)
        if not self._waiting_signals or driver.root.state.end:
            return False
        waiting = self._waiting_signals[0]
        if self._awaits_call(driver, waiting):
            return False
        missing = self._find_unrepeated_request(waiting)
        if driver.runs[waiting.run].state.end or not (missing or self._awaits_outcome(driver, waiting)):
            driver.schedule_action(clock.now(), driver.root, lambda _, now: self._deliver_signal(driver, now))
            return True
        if not driver.has_scheduled_outcomes and any(order.abandon_order() for order in self._signal_orders.values()):
            return True
        if missing and not driver.has_scheduled_outcomes:
            new = self._matcher.first_new_outward
            instead = f"; it requested {describe_request(new)}" if new else ""
            reason = f"this run has not requested {describe_request(missing.request)}{instead}"
            driver.mark_stalled(_build_blocked_error(waiting, reason))
        return False


def _arrived_during_call(signal: _RecordedSignal) -> bool:
    at = signal.received.at
    calls = (effect for effect in signal.source.iter_effects() if effect.request.kind in PERFORMED_KINDS)
    return any(effect.requested_at < at and (not effect.settled_at or at < effect.settled_at) for effect in calls)


def _build_blocked_error(signal: _RecordedSignal, reason: str) -> BlockedError:
    hint = "if a difference in some argument does not matter, list the others in @whip.tool(same_if=[…])"
    return BlockedError(f"the recorded signal `{signal.signal.name}` cannot be delivered again: {reason}", hint)
