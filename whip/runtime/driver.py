"""The driver of live runs, regenerations and tests, which differ only in their effect handler and clock.

It drives one run tree: a root run and the child runs that it invokes. External events go on one queue, ordered by
time. The driver dequeues one event and steps the executors until they are idle before it dequeues the next, so the log
records the order in which events were observed and a regeneration can reproduce it.

An effect executes only after its request is durable, except that a run's start may share a sync with the outcome of a
fast repeatable first effect. If another writer appends to the log first, the driver discards its unsaved commits,
reloads the log and requeues the events that it had dequeued.
"""

import asyncio
from functools import partial
from heapq import heappop
from typing import Protocol

from whip.errors import WhipError
from whip.history import events as ev
from whip.history.effects import PERFORMED_KINDS, Outcome
from whip.history.ids import derive_child_run_id
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.runtime.active_run import ActiveRun
from whip.runtime.clock import Clock
from whip.runtime.compiled_program import CompiledProgram
from whip.runtime.derived_events import build_child_outcome, build_child_start, build_stall_event
from whip.runtime.effect_tasks import EffectKey, EffectTasks, Work
from whip.runtime.event_queue import LAST_ORDER, Action, EventQueue, ScheduledEvent
from whip.runtime.handlers.base import EffectHandler
from whip.schema.types import Json
from whip.store.backends.base import ConflictError

_COMMITS_PER_TURN = 500  # After this many commits, the driver saves and yields to the event loop.
_BYTES_PER_TURN = 4_000_000  # It also does so after one run has committed this many bytes.
_STAY_LOADED_MICROS = 250_000  # For a timer due this soon, waiting is cheaper than suspending and resuming.
_STEP_POLL_SECONDS = 0.05  # How often to ask a running executor whether its step has become a long one.


class RunPersistence(Protocol):
    """Saves and reloads a run tree."""

    async def save_tree(self, driver: Driver, is_stopping: bool) -> None:
        """Store the driver's unsaved commits. Raise `ConflictError` if another writer appended to a run's log."""

    async def reload_tree(self, driver: Driver) -> None: ...

    def watch_messages(self) -> None: ...

    def is_alone(self) -> bool:
        """Return whether this run tree is the only user of the event loop."""


class Driver:
    def __init__(
        self, program: CompiledProgram, handler: EffectHandler, clock: Clock, persistence: RunPersistence | None = None
    ) -> None:
        self.program = program
        self.handler = handler
        self.clock = clock
        self.root: ActiveRun
        self.runs: dict[str, ActiveRun] = {}
        self.unsaved: dict[str, ActiveRun] = {}
        self.tasks = EffectTasks(clock)
        self.stalled: WhipError | None = None
        self.draining = False
        self._persistence = persistence
        self._queue = EventQueue()
        self._runnable: dict[str, ActiveRun] = {}
        self._busy_runs: set[str] = set()
        self._is_mid_step = False
        self._now = 0
        self._unsaved_commits = 0
        self._started_effects: set[EffectKey] = set()
        self._parked: set[str] = set()
        self._has_messages = False
        self._crash: BaseException | None = None
        self._stay_loaded_until = 0
        self._last_timer_due = 0
        self._is_interrupted = False
        self._may_start_unsaved = False

    # Initialization

    def start_run(self, run_id: str, started: ev.RunStarted, facts: list[tuple[str, Json]] | None = None) -> None:
        self._now = self.clock.now()
        self.root = self._add_run(run_id, started.workflow, RunState(), None)
        self._may_start_unsaved = started.mode == "live" and started.key is None  # A key must first win its race.
        self.root.executor.start(started, self._now, facts or ())
        self.handler.on_loaded(self, is_resumed=False)

    def restore_tree(self, tree: RunTree, first_event: ev.Event | None = None) -> None:
        """Replace the driver's state with the run tree `tree`. Commit `first_event` before any other event."""
        self._now = self.clock.now()
        self._started_effects -= self.tasks.queued.keys()
        self.tasks.queued.clear()
        self._queue.requeue_events(self._queue.dequeued)
        self._queue.requeue_events(self._queue.deferred)
        self._close_executors()
        self.runs, self._runnable, self.unsaved, self._unsaved_commits, self._parked = {}, {}, {}, 0, set()
        self.root = self._restore_run(tree, None)
        if tree.state.start.mode == "live":  # The log is ahead of a system clock that was set back.
            self._now = max(self._now, *(run.state.now for run in self.runs.values()))
        if first_event:
            self.root.recorder.commit_events([first_event], self._now)
        for run in list(self.runs.values()):
            self._read_inbox(run)
        self.handler.on_loaded(self, is_resumed=isinstance(first_event, ev.RunResumed))
        for run in list(self.runs.values()):
            self._resume_effects(run)

    def _restore_run(self, tree: RunTree, parent: tuple[str, str] | None) -> ActiveRun:
        run = self._add_run(tree.run, tree.state.start.workflow, tree.state, parent)
        run.children = {effect: self._restore_run(child, (tree.run, effect)) for effect, child in tree.children.items()}
        return run

    def _add_run(self, run_id: str, workflow: str, state: RunState, parent: tuple[str, str] | None) -> ActiveRun:
        run = ActiveRun(run_id, self.program, workflow, state, parent, partial(self._wake_run, run_id))
        self.runs[run_id] = self._runnable[run_id] = run
        return run

    def _wake_run(self, run_id: str) -> None:
        if run := self.runs.get(run_id):
            if run_id in self._busy_runs:  # Its step has taken a noticeable time.
                self._now = max(self._now, self.clock.now())
            self._runnable[run_id] = run
            self.tasks.wake_driver()

    def _close_executors(self) -> None:
        self._busy_runs.clear()
        for run in self.runs.values():
            run.executor.close()

    def _read_inbox(self, run: ActiveRun) -> None:
        """Queue the signals in the inbox of `run`. Apply other messages before a rule can start an outward effect."""
        for received in list(run.state.inbox):
            if isinstance(received.message, ev.SignalReceived):
                self.schedule_action(received.at, run, partial(_consume_signal, received.at))
            else:
                run.recorder.consume_message(run.state.inbox.index(received), self._now)
        self._dispatch_commits(run)

    def _resume_effects(self, run: ActiveRun) -> None:
        state = run.state
        for effect in list(state.pending.values()):
            if (run.id, effect.id) not in self._started_effects and not effect.unknown_reason:
                self._start_effect(run, effect, resumed=True)
        for effect in list(state.awaiting_outcome.values()):
            if (run.id, effect.id) not in self._started_effects:
                self.handler.recover_abandoned_effect(self, run, effect)
        for milestone in state.milestones:
            self._notify_parent(run, milestone)
        if state.end:
            self._notify_parent(run, state.end)
        self._dispatch_commits(run)

    # Interface for effect handlers

    def schedule_action(
        self, due: int, run: ActiveRun, action: Action, effect: Effect | None = None, order: int = LAST_ORDER
    ) -> None:
        """Schedule `action` on `run` at time `due`. `order` breaks ties; the action is dropped if `effect` settles."""
        self._queue.push_event(due, order, run.id, action, effect.id if effect else None, False)

    def schedule_outcome(
        self,
        run: ActiveRun,
        effect: Effect,
        outcome: Outcome,
        source: ev.OutcomeSource = "",
        *,
        at: int | None = None,
        order: int = LAST_ORDER,
        number: int | None = None,
    ) -> None:
        """Schedule `outcome` to be recorded for `effect` at time `at` (default: the current time)."""
        self._enqueue_outcome(run.id, effect.id, outcome, source, self._now if at is None else at, order, number)

    def execute_effect(self, run: ActiveRun, effect: Effect, work: Work, source: ev.OutcomeSource = "") -> None:
        """Execute `work` once the request for `effect` is durable. A `WhipError` from `work` stalls the run tree."""
        self.tasks.queued[run.id, effect.id] = work, source, effect.outward and not source

    def mark_stalled(self, error: WhipError) -> None:
        """Stop stepping the executors because of `error`. Outcomes of running effects are still logged."""
        self.stalled = self.stalled or error

    def mark_unknown(self, run: ActiveRun, effect: Effect, reason: str) -> None:
        """Record that the outward `effect` may or may not have happened, which parks `run` while it is pending."""
        run.recorder.commit_events([ev.EffectUnknown(effect.id, reason)], max(self._now, run.state.now))

    def record_timeout(self, run: ActiveRun, effect: Effect) -> None:
        run.recorder.record_timeout(effect, self._now)

    def record_diagnostic(self, run: ActiveRun, code: str, message: str) -> None:
        run.recorder.commit_events([ev.DiagnosticNoted(code, message)], run.state.now)

    def release_held_effects(self) -> None:
        """Release the held effects that have been declared repeatable since they were requested."""
        for run in self.runs.values():
            run.recorder.release_held_effects(self._now)

    def deliver_signal(self, run: ActiveRun, signal: ev.SignalReceived, now: int) -> None:
        """Commit `signal` to `run` and consume it, bypassing the store. Used by regenerations and tests."""
        run.recorder.commit_events([signal], now)
        run.recorder.consume_message(len(run.state.inbox) - 1, now)
        self._runnable[run.id] = run

    def start_child(self, parent: ActiveRun, effect: Effect, now: int) -> ActiveRun:
        child_id = derive_child_run_id(parent.id, effect.id)
        child = self._add_run(child_id, effect.request.target, RunState(), (parent.id, effect.id))
        child.executor.start(build_child_start(parent.id, parent.state.start, effect), now)
        parent.children[effect.id] = child
        return child

    def report_milestone(
        self, parent: str, effect: str, name: str, value: Json, at: int, order: int = LAST_ORDER
    ) -> None:
        def commit_milestone(run: ActiveRun, now: int) -> None:
            if name not in (run.state.effects[effect].milestones or ()):
                run.recorder.commit_events([ev.EffectReached(effect, name, value)], now)

        self._queue.push_event(at, order, parent, commit_milestone, effect, False)

    def record_retry(self, run: ActiveRun, effect: Effect, attempt: int, reason: str) -> None:
        def commit_retry(run: ActiveRun, now: int) -> None:
            run.recorder.commit_events([ev.EffectRetried(effect.id, attempt, reason)], now)

        self._queue.push_event(self.clock.now(), LAST_ORDER, run.id, commit_retry, effect.id, True)
        self.tasks.wake_driver()

    @property
    def may_block(self) -> bool:
        """Whether the effect that is starting can block the event loop without delaying other work."""
        tasks, persistence = self.tasks, self._persistence
        is_only = len(tasks.queued) == 1 and not tasks.running and self.get_next_due() is None
        return is_only and persistence is not None and persistence.is_alone()

    # Interface for the run manager and persistence

    def notify_message(self) -> None:
        self._has_messages = True
        self.tasks.wake_driver()

    def can_append_after(self, commit: ev.Commit) -> bool:
        """Return whether the driver's unsaved commits can be appended after `commit`, stored by another writer.

        `commit` must contain only signals, and must be later than the last expired timer if any commit is unsaved.
        """
        is_signal = all(type(event) is ev.SignalReceived for event in commit.events)
        return is_signal and (commit.at > self._last_timer_due or not self.unsaved)

    def add_signals(self, commits_by_run: dict[str, list[ev.Commit]]) -> None:
        """Apply `commits_by_run`, signals that are already stored, and mark all unsaved commits as saved."""
        for run_id, commits in commits_by_run.items():
            for commit in commits:
                self.runs[run_id].state.apply_commit(commit)
                self._now = max(self._now, commit.at)
                self.schedule_action(commit.at, self.runs[run_id], partial(_consume_signal, commit.at))
        self._handle_saved()

    def request_drain(self, *, force: bool = False) -> None:
        """Stop stepping, and suspend once running effects are logged. `force` cancels the repeatable ones."""
        self.draining = True
        self.handler.on_drain(self)
        if force:
            self.tasks.cancel_repeatable()
        self.tasks.wake_driver()

    def handle_cancellation(self) -> None:
        """Drain before propagating a task cancellation. Raise `CancelledError` at once if already draining."""
        if self.draining:
            raise asyncio.CancelledError
        self._is_interrupted = True
        self.request_drain(force=True)

    @property
    def is_parked(self) -> bool:
        return bool(self._parked)

    @property
    def has_scheduled_outcomes(self) -> bool:
        return any(event.is_outcome and not event.is_obsolete(self.runs) for event in self._queue.heap)

    @property
    def is_busy(self) -> bool:
        """Whether any effect is running or queued to start, or an executor is working outside the driver."""
        return bool(self.tasks.running or self.tasks.queued or (self._busy_runs and not self._is_frozen))

    def get_next_due(self) -> int | None:
        return self._queue.get_next_due(self.runs) if self._queue.heap else None

    async def drive_tree(self) -> None:
        """Step the executors and execute effects until the run tree finishes or suspends."""
        persistence, tasks, is_stopping = self._persistence, self.tasks, False
        self._runnable |= self.runs
        try:
            while not is_stopping:
                if self._has_messages and persistence and not self._is_mid_step:
                    self._has_messages = False
                    await persistence.reload_tree(self)
                hit_limit, is_stopping = self._run_turn()
                if self._is_mid_step:
                    await self._wait_for_wakeup(_STEP_POLL_SECONDS)
                    continue
                is_first_effect, self._may_start_unsaved = self._may_start_unsaved and self.may_block, False
                if is_first_effect and self.program.has_fast_start and not tasks.has_queued_outward:
                    tasks.start_queued(self._handle_result)
                    self.program.has_fast_start = not tasks.running
                    continue
                if persistence and (is_stopping or self._unsaved_commits):
                    try:
                        await persistence.save_tree(self, is_stopping)
                    except ConflictError:
                        self._has_messages, is_stopping = True, False
                        continue
                self._handle_saved()
                if is_first_effect:
                    self.program.has_fast_start = not tasks.running
                if self._is_interrupted:
                    tasks.cancel_repeatable()
                if hit_limit:
                    await self._wait_for_wakeup(0)
                elif not is_stopping and (timeout := self._get_sleep_seconds()) != 0:
                    if persistence:
                        persistence.watch_messages()
                    await self._wait_for_wakeup(timeout)
            if self._is_interrupted:
                raise asyncio.CancelledError
        finally:
            if tasks.running:
                tasks.cancel_repeatable()
            self._close_executors()
            self.handler.close()

    async def _wait_for_wakeup(self, timeout: float | None) -> None:
        try:
            await (asyncio.sleep(0) if timeout == 0 else self.tasks.wait_for_wakeup(timeout))
        except asyncio.CancelledError:
            self.handle_cancellation()

    def _run_turn(self) -> tuple[bool, bool]:
        """Process all due work. Return (whether the commit limit was reached, whether the tree stopped)."""
        while not (hit_limit := self._process_due_work()) and not (is_busy := self.is_busy) and self._advance_clock():
            pass
        if self._crash:
            raise self._crash
        if hit_limit or is_busy or self._should_stay_loaded():
            return hit_limit, False
        self._commit_suspension()
        return False, True

    # State transitions, without I/O

    @property
    def _is_frozen(self) -> bool:
        return bool(self.stalled or self.draining or self._parked)

    def _process_due_work(self) -> bool:
        """Step executors and process due events. Return True if it stopped early, for a save or in mid-step."""
        runnable, heap = self._runnable, self._queue.heap
        self._is_mid_step = False
        while True:
            while runnable:
                run = next(iter(runnable.values()))
                is_finished = self._is_frozen or self._step_run(run)
                if self._is_mid_step:
                    return True
                if is_finished:
                    del runnable[run.id]
                self._dispatch_commits(run)
                if not is_finished:
                    return True
            if not heap or heap[0].due > max(self.clock.now(), self._now):
                return False
            self._process_event(heappop(heap))

    def _step_run(self, run: ActiveRun) -> bool:
        """Step the executor of `run` until it has no work. Return False if the commit limit came first."""
        executor, now, remaining = run.executor, self._now, _COMMITS_PER_TURN - self._unsaved_commits
        state, max_byte_count = run.state, run.state.loop_byte_count + _BYTES_PER_TURN
        try:
            while remaining > 0 and executor.step(now):
                remaining = remaining - 1 if state.loop_byte_count < max_byte_count else 0
        except WhipError as error:
            self.mark_stalled(error)
            return True
        if executor.activity == "running":
            self._is_mid_step = True
        elif executor.activity == "busy":
            self._busy_runs.add(run.id)
        elif self._busy_runs:
            self._busy_runs.discard(run.id)
        while run.postponed and not executor.is_replaying and not self._is_mid_step:
            effect, resumed = run.postponed.pop(0)
            if effect.status == "pending":
                self._start_performed_effect(run, effect, resumed=resumed)
            elif effect.id in run.state.awaiting_outcome:
                self.handler.recover_abandoned_effect(self, run, effect)
        return remaining > 0

    def _process_event(self, event: ScheduledEvent) -> None:
        if event.is_obsolete(self.runs):
            self._queue.dequeued.append(event)
            return
        run, was_frozen = self.runs[event.run], self._is_frozen
        is_real_time = not self.clock.is_virtual  # Virtual time stands still while the tree is frozen.
        if was_frozen and not event.is_outcome and not (is_real_time and (run.id, event.effect) in self.tasks.running):
            self._queue.deferred.append(event)
            return
        self._queue.dequeued.append(event)
        if is_real_time or not self.stalled:
            self._now = max(self._now, self.clock.get_timestamp(event.due))
        event.action(run, self._now)
        self._runnable[run.id] = run
        if was_frozen:
            self._dispatch_commits(run)

    def _dispatch_commits(self, run: ActiveRun) -> None:
        """Collect the new commits of `run` as unsaved, and start or settle the effects that they name."""
        state = run.state
        while commits := run.recorder.drain_commits():
            run.unsaved += commits
            self.unsaved[run.id] = run
            self._unsaved_commits += len(commits)
            for commit in commits:
                for event in commit.events:
                    if type(event) is ev.EffectRequested:
                        if effect := state.pending.get(event.effect):
                            self._start_effect(run, effect, resumed=False)
                    elif type(event) in _DISPATCHED_EVENTS:
                        self._dispatch_event(run, event)
        if state.parked:
            self._parked.add(run.id)
        elif run.id in self._parked:
            self._parked.remove(run.id)
            self._runnable |= self.runs
            self._queue.requeue_events(self._queue.deferred)

    def _dispatch_event(self, run: ActiveRun, event: ev.Event) -> None:
        if isinstance(event, _SETTLING_EVENTS):
            effect = run.state.effects[event.effect]
            if effect.request.kind == "agent.tell":
                self.handler.on_turn_settled(run, effect)
            if effect.outcome is None:
                self._abandon_effect(run, effect)
        elif isinstance(event, ev.EffectRetried):
            retried = run.state.pending.get(event.effect)
            if retried and retried.outward and (run.id, retried.id) not in self.tasks.running:
                self._start_effect(run, retried, resumed=False)
        elif isinstance(event, _PARENT_EVENTS):
            self._notify_parent(run, event)

    def _start_effect(self, run: ActiveRun, effect: Effect, *, resumed: bool) -> None:
        key, kind = effect.id, effect.request.kind
        if effect.due is not None:
            self.schedule_action(effect.due, run, lambda run, now: self._fire_timer(run, key, now), effect)
        if effect.deadline is not None:
            self.schedule_action(effect.deadline, run, lambda run, now: self._expire_effect(run, key, now), effect)
        if kind in PERFORMED_KINDS:
            self._start_performed_effect(run, effect, resumed=resumed)
        elif kind == "workflow.invoke" and key not in run.children:
            self.handler.invoke_workflow(self, run, effect, self._now)

    def _start_performed_effect(self, run: ActiveRun, effect: Effect, *, resumed: bool) -> None:
        if run.executor.is_replaying:
            run.postponed.append((effect, resumed))
        else:
            self._started_effects.add((run.id, effect.id))
            self.handler.start_effect(self, run, effect, resumed)

    def _fire_timer(self, run: ActiveRun, key: str, now: int) -> None:
        timer = run.state.effects[key]
        if timer.due is not None and timer.due <= now:
            self._last_timer_due = max(self._last_timer_due, timer.due)
            run.recorder.record_outcome(timer, Outcome(), now, self.handler.get_timer_source(now))

    def _expire_effect(self, run: ActiveRun, key: str, now: int) -> None:
        effect = run.state.effects[key]
        if effect.deadline is None or effect.deadline > now:
            return
        self._last_timer_due = max(self._last_timer_due, effect.deadline)
        if effect.status == "pending" and not effect.unknown_reason:
            self.handler.expire_effect(self, run, effect)
            if effect.status == "pending" and not effect.unknown_reason and not self.stalled:
                # A nested effect parked the run tree. Retry the timeout after that effect is resolved.
                self.schedule_action(now, run, lambda run, now: self._expire_effect(run, key, now), effect)
        # Do not wait for an outward effect past its deadline. Its outcome can still arrive through the inbox.
        for owner, part in run.walk_effect(effect):
            if (owner.id, part.id) in self.tasks.outward:
                self.tasks.detach_or_cancel((owner.id, part.id))
            self._dispatch_commits(owner)

    def _abandon_effect(self, run: ActiveRun, effect: Effect) -> None:
        key = run.id, effect.id
        if (child := run.children.get(effect.id)) and not child.state.end:
            child.recorder.end_run(ev.RunCancelled("its parent stopped waiting for it"), self._now)
            self._dispatch_commits(child)
        elif not effect.outward:
            self._started_effects.discard(key)
            self.tasks.detach_or_cancel(key)

    def _notify_parent(self, child: ActiveRun, event: ev.MilestoneEmitted | ev.Terminal) -> None:
        if child.parent is None:
            return
        if isinstance(event, ev.MilestoneEmitted):
            self.report_milestone(*child.parent, event.name, event.value, self._now)
        else:
            outcome, key = build_child_outcome(event), child.parent[1]

            def record_outcome(parent: ActiveRun, now: int) -> None:
                parent.recorder.record_outcome(parent.state.effects[key], outcome, now)

            self._queue.push_event(self._now, LAST_ORDER, child.parent[0], record_outcome, key, False)

    def _enqueue_outcome(
        self, run_id: str, key: str, outcome: Outcome, source: ev.OutcomeSource, at: int, order: int, number: int | None
    ) -> None:
        def record_outcome(run: ActiveRun, now: int) -> None:
            effect = run.state.effects[key]
            if self._is_frozen or not self.handler.defer_outcome(self, run, effect, reschedule):
                run.recorder.record_outcome(effect, outcome, now, source, number)

        def reschedule() -> None:
            self._enqueue_outcome(run_id, key, outcome, source, self._now, LAST_ORDER, number)

        self._queue.push_event(at, order, run_id, record_outcome, key, True)

    def _advance_clock(self) -> bool:
        """Let the handler schedule events, or advance a virtual clock to the next one. Return whether either did."""
        if self._is_frozen:
            return False
        if self.handler.on_idle(self):
            return True
        due = self.get_next_due()
        return due is not None and not self.stalled and self.clock.jump_to(due)

    def _should_stay_loaded(self) -> bool:
        if self._is_frozen or self.clock.is_virtual or (due := self.get_next_due()) is None:
            return False
        self._stay_loaded_until = self._stay_loaded_until or self.clock.now() + _STAY_LOADED_MICROS
        return due <= self._stay_loaded_until

    def _commit_suspension(self) -> None:
        root = self.root
        if self.stalled and not root.state.end:
            root.recorder.commit_events([build_stall_event(self.stalled)], self._now)
            self._dispatch_commits(root)
        for run_id, key in self.tasks.outward:
            if (run := self.runs.get(run_id)) and key in run.state.awaiting_outcome:
                self.mark_unknown(run, run.state.effects[key], "it is past its deadline, and has not reported")
                self._dispatch_commits(run)

    # Effect execution

    def _handle_saved(self) -> None:
        tasks, self._unsaved_commits = self.tasks, 0
        self._queue.dequeued.clear()
        while self.unsaved:
            run = self.unsaved.popitem()[1]
            run.unsaved = []
            while run.recorder.save_callbacks:
                run.recorder.save_callbacks.pop()()
        if tasks.finished:
            tasks.discard_logged(lambda run_id, key: self.runs[run_id].state.effects[key].outcome is not None)
        if tasks.queued:
            tasks.start_queued(self._handle_result)

    def _handle_result(self, key: EffectKey, source: ev.OutcomeSource, result: Outcome | BaseException) -> None:
        if isinstance(result, Outcome):
            if result.failure and (error := self.handler.get_stall_error(result.failure)):
                self.mark_stalled(error)
            else:
                self._enqueue_outcome(*key, result, source, self.clock.now(), LAST_ORDER, None)
        elif isinstance(result, WhipError):
            self.mark_stalled(result)
        else:
            self._crash = result

    def _get_sleep_seconds(self) -> float | None:
        """Return the seconds until the next event is due, or None to wait until a running effect finishes."""
        if self._has_messages or self._crash or self._runnable:
            return 0
        if (due := self.get_next_due()) is None:
            return None if self.is_busy else 0
        return max(due - self.clock.now(), 0) / 1e6


_SETTLING_EVENTS = (ev.EffectCompleted, ev.EffectFailed, ev.EffectCancelled, ev.EffectTimedOut)
_PARENT_EVENTS = (ev.MilestoneEmitted, ev.RunCompleted, ev.RunFailed, ev.RunCancelled)
_DISPATCHED_EVENTS = frozenset({*_SETTLING_EVENTS, *_PARENT_EVENTS, ev.EffectRetried})


def _consume_signal(received_by: int, run: ActiveRun, now: int) -> None:
    """Consume the oldest signal if it arrived by `received_by`. After a reload it may have been consumed already."""
    if run.state.inbox and run.state.inbox[0].at <= received_by:
        run.recorder.consume_message(0, now)
