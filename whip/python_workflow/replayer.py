"""Feeds a body the outcomes in its run's log, and checks that it makes the requests that the log has.

A request is matched by its content and its occurrence, never by its position. Outcomes are delivered in their logged
order, one at a time, each when the body has finished with the one before.
"""

from collections import Counter, deque
from collections.abc import Callable
from hashlib import sha256
from time import monotonic

from whip.config.redaction import redact_secrets
from whip.errors import BlockedError
from whip.history.effects import EffectRequest, Outcome, describe_request
from whip.history.ids import encode_canonical
from whip.history.run_state import Effect, RunState, get_failure
from whip.program.protocols import Activity
from whip.python_workflow.body import Action, Body, Cancellation, Completion, Invocation, MarkAction
from whip.python_workflow.nondeterminism import suggest_recorded_call

_THREAD_GRACE_SECONDS = 2.0
"""How long a body that uses threads may seem idle before a missing request counts as a difference."""
_MAX_UNRECORDED_SLEEPS = 10_000
_DESCRIPTION_LENGTH = 120


class DivergenceError(BlockedError):
    """The re-executed workflow function diverged from its log. The message shows the recorded and new request."""


class Replayer:
    def __init__(self, body: Body, state: RunState, describe_completion: Callable[[Completion], str]) -> None:
        self.body = body
        self.state = state
        self.activity: Activity = "running"
        self.new_actions: list[Action] = []
        """What the body has done that the log does not have yet."""
        self.waiting: dict[str, Invocation] = {}
        """By effect id, the logged invocations that have not received their outcome."""
        self.occurrences = Counter[str]()
        """By the rest of an effect id, the highest occurrence number that is known to be in use."""
        effects = [effect for effect in state.effects.values() if effect.parent_id is None]
        settled = sorted((e for e in effects if e.status not in ("pending", "cancelled")), key=lambda e: e.settled_seq)
        self.deliveries = deque(effect.id for effect in settled)
        self._recorded_delivery_count = len(settled)
        self._unrequested = {effect.id: effect for effect in effects}
        self._by_target: dict[tuple[str, str], list[Effect]] = {}
        for effect in effects:
            self._by_target.setdefault((effect.request.kind, effect.request.target), []).append(effect)
        self._by_key: dict[object, dict[bytes, deque[Effect]]] = {}
        self._recorded_marks = Counter(mark.name for mark in state.marks)
        self._steps_with_io = {diagnostic.about for diagnostic in state.diagnostics}
        self._describe_completion = describe_completion
        self._idle_since: float | None = None
        self._unrecorded_sleep_count = 0
        self.is_replaying = bool(effects)
        self.step_id = "step start"
        """Identifies the stretch of the body that runs after the last delivered outcome."""
        self._update_io_guard()

    def collect_actions(self) -> bool:
        """Process the workflow function's queued requests and other actions. Return False if it is still running."""
        body = self.body
        body.wait_for_step()
        self.activity = body.activity
        if body.error:
            raise body.error
        if self.activity == "running":
            return False
        while body.actions:
            self._idle_since = None
            self._accept_action(action := body.actions.popleft())
            if isinstance(action, Invocation) and action.on_match and action.effect and action.effect.outcome:
                action.on_match(action.effect.outcome)
                if body.activity == "running":
                    self.activity = "running"
                    return False
        return True

    def _accept_action(self, action: Action) -> None:
        if isinstance(action, Invocation):
            if self.is_replaying and (effect := self._pop_recorded_effect(action)):
                action.effect, self.waiting[effect.id] = effect, action
                return
        elif isinstance(action, MarkAction):
            self._recorded_marks[action.name] -= 1
            if self._recorded_marks[action.name] >= 0 or self._recorded_delivery_count:
                return
        elif isinstance(action, Cancellation):
            effect = action.invocation.effect
            if effect is None:
                self.new_actions.remove(action.invocation)
                return
            if self.waiting.pop(effect.id, None) is None or effect.id not in self.state.pending:
                return
        self.new_actions.append(action)

    def _pop_recorded_effect(self, invocation: Invocation) -> Effect | None:
        request, same_if = redact_secrets(invocation.request), invocation.same_if
        group = request.kind, request.target
        if (group, same_if) not in self._by_key:
            index = self._by_key[group, same_if] = {}
            for effect in self._by_target.get(group, ()):
                index.setdefault(_build_key(redact_secrets(effect.request), same_if), deque()).append(effect)
        candidates = self._by_key[group, same_if].get(_build_key(request, same_if))
        while candidates:
            if recorded := self._unrequested.pop(candidates.popleft().id, None):
                return recorded
        return None

    def deliver_next_outcome(self) -> bool:
        """Deliver the next outcome in the log, if the body waits for it. Return whether there may be more to do."""
        if not self.deliveries:
            return False
        effect = self.state.effects[self.deliveries[0]]
        is_recorded = self._recorded_delivery_count > 0
        if is_recorded and self._fire_unrecorded_timer(effect):
            return True
        if effect.id in self._unrequested and not is_loop_timer(effect.request):
            return self._report_missing_request(effect)
        self.deliveries.popleft()
        self._recorded_delivery_count -= is_recorded
        self._unrequested.pop(effect.id, None)
        if invocation := self.waiting.pop(effect.id, None):
            self.step_id = f"step {effect.id}"
            self._update_io_guard()
            outcome = effect.outcome if effect.status != "timed_out" else None
            invocation.effect = effect
            self.body.deliver_outcome(invocation, outcome or Outcome(failure=get_failure(effect)), effect.settled_at)
        return True

    def advance_replay(self) -> bool:
        """Do the next step of replaying the log, and return False if that must wait for the workflow function.

        Raise `DivergenceError` if the function's requests differ from the log.
        """
        if self._recorded_delivery_count:
            return self.deliver_next_outcome()
        for effect in self._unrequested.values():
            if effect.status == "pending" and not is_loop_timer(effect.request):
                return self._report_missing_request(effect)
        for invocation in list(self.waiting.values()):
            if invocation.effect and invocation.effect.status == "cancelled":
                if not is_loop_timer(invocation.request):
                    request = _describe_request(invocation.request)
                    raise DivergenceError(f"the recorded run stopped waiting for {request}, and this one does not")
                del self.waiting[invocation.effect.id]
                invocation.effect = None
                self.new_actions.insert(0, invocation)
        for effect in self._unrequested.values():
            if effect.status == "pending":  # A timer that this execution does not need.
                self.new_actions.insert(0, Cancellation(Invocation(effect.request, effect=effect)))
        self.is_replaying = False
        self._by_key, self._by_target, self._unrequested = {}, {}, {}
        return True

    def _update_io_guard(self) -> None:
        """Set `body.is_reexecuting`, which forbids I/O outside tools.

        I/O is allowed only in a step of a live run that no earlier execution has completed or done I/O in.
        """
        state = self.state
        is_new_step = not self._recorded_delivery_count and self.step_id not in self._steps_with_io
        self.body.is_reexecuting = state.start.mode != "live" or not is_new_step

    def _fire_unrecorded_timer(self, next_effect: Effect) -> bool:
        """Fire an unlogged sleep that keeps the workflow from requesting `next_effect`, and return whether one fired.

        Raise `DivergenceError` if an unlogged timeout would expire before the outcome of `next_effect`.
        """
        timers = [a for a in self.new_actions if isinstance(a, Invocation) and is_loop_timer(a.request)]
        is_blocked = next_effect.id in self._unrequested and not is_loop_timer(next_effect.request)
        for timer in sorted(timers, key=lambda timer: timer.due):
            is_sleep = "sleep" in timer.request.args
            if timer.due < next_effect.settled_at and not is_sleep:
                timeout, request = timer.request.args["after"], _describe_request(next_effect.request)
                raise DivergenceError(f"a timeout of {timeout} expires before the recorded outcome of {request}")
            if is_sleep and is_blocked and self._unrecorded_sleep_count < _MAX_UNRECORDED_SLEEPS:
                self._unrecorded_sleep_count += 1
                self.new_actions.remove(timer)
                self.body.deliver_outcome(timer, Outcome(), self.body.now)
                return True
        return False

    def _report_missing_request(self, recorded: Effect) -> bool:
        """Return False if the workflow may still make the request `recorded`, or else raise `DivergenceError`."""
        completion = next((action for action in self.new_actions if isinstance(action, Completion)), None)
        if completion is None and self.activity != "idle":
            return False
        if completion is None and self.body.uses_threads:
            self._idle_since = self._idle_since or monotonic()
            if monotonic() - self._idle_since < _THREAD_GRACE_SECONDS:
                self.activity = "running"
                return False
        requests = [a.request for a in self.new_actions if isinstance(a, Invocation) and not is_loop_timer(a.request)]
        current = next((r for r in requests if r.target == recorded.request.target), next(iter(requests), None))
        if current is None:
            behaviour = self._describe_completion(completion) if completion else "does not request it"
            raise DivergenceError(f"recorded {_describe_request(recorded.request)}; the current code {behaviour}")
        raise DivergenceError(
            describe_difference(recorded.request, redact_secrets(current)),
            suggest_recorded_call(recorded.request.args, current.args),
        )


def is_loop_timer(request: EffectRequest) -> bool:
    """Return whether `request` is for a timer of the event loop. Libraries set those too, so the log may differ."""
    return request.kind == "timer.wait" and bool(request.target)


def _build_key(request: EffectRequest, same_if: tuple[str, ...] | None) -> bytes:
    args = request.args
    if same_if is not None:
        args = {name: args.get(name) for name in same_if}
    elif is_loop_timer(request) and "sleep" in args:  # Backoff and jitter make its length vary.
        args = {"in": args["in"]}
    return sha256(encode_canonical(args)).digest()


def _describe_request(request: EffectRequest) -> str:
    return describe_request(request, _DESCRIPTION_LENGTH)


def describe_difference(recorded: EffectRequest, current: EffectRequest) -> str:
    """Return both requests as calls. If that would cut off the difference, quote the text around it."""
    old, new = _describe_request(recorded), _describe_request(current)
    if old != new:
        return f"recorded {old}; current {new}"
    old, new = (encode_canonical(request.args).decode() for request in (recorded, current))
    start = max(next((i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), 0) - 40, 0)
    end = start + _DESCRIPTION_LENGTH
    return f"in {recorded.target or recorded.kind}, recorded …{old[start:end]}…; current …{new[start:end]}…"
