"""The `WorkflowExecutor` of Python workflows: commits what a body does beyond its log."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from time import time_ns
from typing import Protocol

from whip.cache import BoundedCache
from whip.effects.call import LocalEffect
from whip.errors import BlockedError
from whip.history import events as ev
from whip.history.ids import hash_request_content
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.program.protocols import Activity
from whip.program.recorder import EventRecorder
from whip.python_workflow.body import Action, Cancellation, Completion, Invocation, MarkAction, UndeclaredIo, to_micros
from whip.python_workflow.replayer import DivergenceError, Replayer, is_loop_timer
from whip.schema.types import Json

_MAX_SUSPENDED_BODIES = 2000
_THREAD_BYTES = 64 * 1024
_SETTLING_EVENTS = (ev.EffectCompleted, ev.EffectFailed, ev.EffectTimedOut)

completions: ContextVar[dict[str, Completion] | None] = ContextVar("whip_completions", default=None)
"""If set, receives the result or exception object of each run that ends in this context, by run id."""


class Execution(Protocol):
    """One execution of a workflow's function, from its start."""

    replayer: Replayer

    def build_terminal(self, completion: Completion) -> ev.Terminal: ...

    def collect_reads(self) -> dict[str, str]:
        """Return the dependencies that the body itself has been seen to use."""


type StartExecution = Callable[[RunState, Callable[[], None]], Execution]

# An event loop holds two file descriptors, and the application needs most of the limit.
_suspended = BoundedCache[object, tuple[Execution, int]](min(_MAX_SUSPENDED_BODIES, os.sysconf("SC_OPEN_MAX") // 8))
"""The executions of live runs that only wait, each with its number of effects and marks.

Resuming such a run in the same process continues its execution instead of repeating it.
"""


class PythonExecutor:
    def __init__(self, start_execution: StartExecution, recorder: EventRecorder) -> None:
        self.activity: Activity = "idle"
        self._start_execution = start_execution
        self._recorder = recorder
        self._state = recorder.state
        self._execution: Execution | None = None

        self._has_history = bool(self._state.effects)
        self._resume_suspended_execution()

    @property
    def is_replaying(self) -> bool:
        return self._execution.replayer.is_replaying if self._execution else self._has_history

    def start(self, started: ev.RunStarted, now: int, facts: Iterable[tuple[str, Json]] = ()) -> None:
        self._recorder.commit_events([started], now)

    def on_commit(self, commit: ev.Commit) -> None:
        if self._execution:
            replayer, effects = self._execution.replayer, self._state.effects
            settled = (event.effect for event in commit.events if isinstance(event, _SETTLING_EVENTS))
            replayer.deliveries.extend(key for key in settled if effects[key].parent_id is None)

    def derive_events(self, effect: Effect, value: Json, now: int) -> list[ev.Event]:
        return []

    def get_local_effect(self, effect_id: str) -> LocalEffect | None:
        invocation = self._execution and self._execution.replayer.waiting.get(effect_id)
        return invocation.local if invocation else None

    def step(self, now: int) -> bool:
        state = self._state
        if state.end or state.parked:
            self.activity = "idle"
            return False
        execution = self._execution = self._execution or self._start_execution(state, self._build_waker())
        replayer, has_work = execution.replayer, False
        if replayer.collect_actions():
            if replayer.is_replaying:
                has_work = self._advance_replay(replayer, now)
            elif replayer.new_actions:
                has_work = self._commit_actions(execution, now)
            else:
                has_work = replayer.deliver_next_outcome() or self._recorder.complete_signal_wait(now)
        self.activity = "busy" if replayer.activity == "idle" and self._needs_process() else replayer.activity
        return has_work

    def _advance_replay(self, replayer: Replayer, now: int) -> bool:
        if any(isinstance(action, UndeclaredIo) for action in replayer.new_actions):
            for action in [action for action in replayer.new_actions if isinstance(action, UndeclaredIo)]:
                replayer.new_actions.remove(action)
                self._commit_undeclared_io(action, replayer, now)
        try:
            return replayer.advance_replay()
        except DivergenceError as error:
            message = f"the workflow does not repeat its recorded requests: {error.message}"
            raise DivergenceError(message, error.hint or "restore the code that made those requests") from None

    def _needs_process(self) -> bool:
        """Return whether this process must keep the idle workflow function alive, instead of suspending the run."""
        pending = self._state.pending.values()
        if self._state.start.mode == "live":  # As in any Python program, `asyncio.sleep` keeps the process.
            return all(is_loop_timer(effect.request) for effect in pending)
        return not pending

    def _build_waker(self) -> Callable[[], None]:
        loop, wake_driver = asyncio.get_running_loop(), self._recorder.wake_driver

        def wake_threadsafe() -> None:
            with suppress(RuntimeError):  # The driver's loop has closed.
                loop.call_soon_threadsafe(wake_driver)

        return wake_threadsafe

    # Committing

    def _commit_actions(self, execution: Execution, now: int) -> bool:
        """Commit the requests, marks and other actions that the workflow function has produced since the last call.

        Each mark ends a commit. The first such commit is merged with that of the outcome that preceded it.
        """
        recorder, replayer = self._recorder, execution.replayer
        actions, replayer.new_actions = replayer.new_actions, []
        events: list[ev.Event] = []
        known_reads = self._state.reads
        if reads := {
            key: digest for key, digest in execution.collect_reads().items() if known_reads.get(key) != digest
        }:
            events.append(ev.ReadsNoted(reads))
        commit_marked = recorder.extend_last_commit
        for action in actions:
            events += self._build_events(action, replayer, now)
            if isinstance(action, MarkAction):
                commit_marked(events, now)
                events, commit_marked = [], recorder.commit_events
            elif isinstance(action, UndeclaredIo):
                self._commit_undeclared_io(action, replayer, now)
        completion = actions[-1] if isinstance(actions[-1], Completion) else None
        if not completion and (excess := recorder.describe_exceeded_limit(events)):
            reason = f"{excess} (see [limits] in whip.toml)"
            recorder.end_run(ev.RunFailed("loop", reason), now)
        elif events:
            recorder.commit_events(events, now)
        for action in actions:
            if isinstance(action, Invocation) and action.effect_id:
                action.effect = self._state.effects.get(action.effect_id)
        if completion:
            self._end_run(execution, completion, now)
        return True

    def _build_events(self, action: Action, replayer: Replayer, now: int) -> list[ev.Event]:
        if isinstance(action, MarkAction):
            return [ev.MarkReached(action.name, "")]
        if isinstance(action, Cancellation) and (effect := action.invocation.effect):
            is_pending = effect.id in self._state.pending
            pending = self._state.pending[effect.id] if is_pending else None
            return (
                [self._recorder.build_cancel_event(pending), *self._recorder.cancel_parts(pending)] if pending else []
            )
        if not isinstance(action, Invocation):
            return []
        request = action.request
        action.effect_id = self._allocate_effect_id(action, replayer.occurrences)
        replayer.waiting[action.effect_id] = action
        base = max(now, time_ns() // 1000) if self._state.start.mode == "live" else now
        due = None if action.delay_seconds is None else base + to_micros(action.delay_seconds)
        deadline = None if action.timeout_seconds is None else base + to_micros(action.timeout_seconds)
        is_outward = action.is_outward or self._recorder.policy.is_outward(request)
        return [ev.EffectRequested(action.effect_id, request, is_outward, due, deadline)]

    def _allocate_effect_id(self, invocation: Invocation, occurrences: Counter[str]) -> str:
        """Return an unused effect id for `invocation`, of the form `WORKFLOW@REQUEST_HASH/OCCURRENCE`."""
        prefix = f"{self._state.start.workflow}@{hash_request_content(invocation.request)}"
        while True:
            occurrences[prefix] += 1
            if (effect_id := f"{prefix}/{occurrences[prefix]}") not in self._state.effects:
                return effect_id

    def _commit_undeclared_io(self, action: UndeclaredIo, replayer: Replayer, now: int) -> None:
        """Log that the workflow does I/O outside a tool, and unblock `action` once that commit is durable.

        The logged diagnostic keeps any later execution of this step from repeating the I/O.
        """
        message = f"{action.description}, so this run cannot be re-executed"
        self._recorder.commit_events([ev.DiagnosticNoted("undeclared_io", message, replayer.step_id)], now)
        self._recorder.save_callbacks.append(action.permit.set)

    def _end_run(self, execution: Execution, completion: Completion, now: int) -> None:
        error = completion.error
        if isinstance(error, RuntimeError) and "different event loop" in str(error):
            hint = "each run has its own event loop: use shared locks, queues and connections inside a tool"
            raise BlockedError(f"the workflow's body uses an object of another event loop: {error}", hint)
        self._recorder.end_run(execution.build_terminal(completion), now)
        if (receiver := completions.get()) is not None:
            receiver[self._state.start.run] = completion

    # Suspending

    @property
    def _suspension_key(self) -> object:
        return self._start_execution, self._state.start.run, self._state.start.seed

    def _resume_suspended_execution(self) -> None:
        state = self._state
        if state.start.mode != "live":
            return
        execution, size = _suspended.pop_entry(self._suspension_key) or (None, 0)
        if execution is None:
            return
        replayer = execution.replayer
        if size == len(state.effects) + len(state.marks) and replayer.waiting.keys() == _get_pending_ids(state):
            replayer.state, replayer.body.notify_driver, self._execution = state, self._build_waker(), execution
        else:
            replayer.body.discard()

    def close(self) -> None:
        execution, self._execution, state = self._execution, None, self._state
        if execution is None:
            return
        replayer, body = execution.replayer, execution.replayer.body
        has_work = replayer.is_replaying or replayer.deliveries or replayer.new_actions or body.actions or body.error
        if has_work or state.end or state.start.mode != "live" or body.activity != "idle":
            body.discard()
            return
        entry, size = (execution, len(state.effects) + len(state.marks)), RunTree("", state).estimate_bytes()
        for stale, _ in _suspended.put_entry(self._suspension_key, entry, _THREAD_BYTES + size):
            stale.replayer.body.discard()


def _get_pending_ids(state: RunState) -> set[str]:
    return {key for key, effect in state.pending.items() if effect.parent_id is None}
