"""Starts, resumes and releases a project's runs on one event loop."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Struct

from whip.effects.budget import Budget
from whip.errors import StoreError, WhipError
from whip.history import events as ev
from whip.history.effects import Outcome
from whip.history.ids import compute_input_hash, compute_short_hash
from whip.history.run_state import RunState
from whip.history.run_tree import RunTree
from whip.loader.program_loader import LoadedProgram
from whip.runtime.agent_semaphore import AgentSemaphore
from whip.runtime.clock import Clock, VirtualClock, get_time_micros
from whip.runtime.concurrency import await_shielded
from whip.runtime.context import RuntimeContext
from whip.runtime.driver import Driver
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectHandler
from whip.runtime.handlers.live import LiveHandler
from whip.runtime.handlers.rehearsal import RehearsalHandler
from whip.runtime.messaging import sender
from whip.runtime.persistence.group_commit import RETRY_SECONDS, GroupCommitWriter
from whip.runtime.persistence.run_writer import OwnershipLostError, RunWriter, build_run_row, read_run_tree
from whip.schema.types import Json
from whip.schema.validation import InvalidValueError
from whip.store.backends.base import ConflictError
from whip.store.log import Stream, Write
from whip.store.tables import pruned_keys, runs
from whip.store.tables.runs import RunRow

POLL_SECONDS = 0.02
_REAL_CLOCK = Clock()


class DriveResult(Struct):
    """A run tree that has finished or suspended."""

    row: RunRow
    tree: RunTree
    stalled: WhipError | None = None


def generate_run_id(*key: str) -> str:
    """Return a random run id, or one derived from `key` so that the store's unique constraint deduplicates starts."""
    return f"ins_{compute_short_hash(chr(0).join(key).encode(errors='replace')) if key else os.urandom(8).hex()}"


class RunManager:
    def __init__(self, context: RuntimeContext, *, own_loop: bool) -> None:
        self.context = context
        self.store = context.store
        self.writer = GroupCommitWriter(context.store, self._is_alone if own_loop else None)
        self.drivers: dict[str, Driver] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self.late_tasks: set[asyncio.Task[None]] = set()
        """Tasks that each await an outward effect that outlived its driver."""
        self._loop = asyncio.get_running_loop()
        self._owner = context.owner
        self._semaphore = AgentSemaphore(self.writer, self._owner)
        self._own_loop = own_loop
        self._is_watching = False
        self._poll_task: asyncio.Task[None] | None = None

    def spawn_task[T](self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def _shield_run[T](self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        """Shield `work` on an application's event loop, so that cancelling the caller does not cancel the run."""
        return work if self._own_loop or asyncio.current_task() in self.tasks else await_shielded(self.spawn_task(work))

    async def get_executable(self, loaded: LoadedProgram) -> ExecutableProgram:
        return self.context.executables.get(loaded) or await self.writer.call_store(self.context.get_executable, loaded)

    # Live runs and rehearsals

    async def execute_run(
        self,
        program: ExecutableProgram,
        inputs: dict[str, Json],
        *,
        key: str | None = None,
        rehearse: bool = False,
        budget: Budget | None = None,
    ) -> DriveResult:
        """Start a run, or find the run with idempotency key `key`, and drive it until it finishes or suspends."""
        started = self._build_start_event(program, inputs, key, rehearse)
        while True:
            if key is not None and await self.writer.call_store(self._find_existing_run, started) is not None:
                return await self.drive_or_wait(started.run, lambda row: self.resume_run(row, budget))
            handler, clock = self._create_handler(program, started.mode, budget, get_time_micros())
            run_writer = self.create_run_writer(started.run, program.loaded.version)
            driver = Driver(program, handler, clock, run_writer)
            driver.start_run(started.run, started)
            with suppress(OwnershipLostError):
                return await self._shield_run(self._drive_and_score(program, driver, run_writer))
            if key is None or run_writer.saved:  # Otherwise a concurrent start with the same key won.
                return await self.drive_or_wait(started.run, lambda row: self.resume_run(row, budget))

    async def enqueue_run(
        self, program: ExecutableProgram, inputs: dict[str, Json], *, key: str | None = None
    ) -> DriveResult:
        """Store a new run for a worker to execute. Return the existing run if `key` was already used."""
        started, write = self._build_start_event(program, inputs, key, False), Write()
        if key is not None and (existing := await self.writer.call_store(self._read_existing_run, started)):
            return existing
        driver = Driver(program, EffectHandler(), _REAL_CLOCK)
        driver.start_run(started.run, started)
        row = build_run_row(started.run, driver.root.state, program.loaded.version)
        row.wake_at = row.started_at
        write.new_runs.append(runs.row_values(row))
        Stream(row.id, 0, program.program.long_literals).append_commits(driver.root.recorder.drain_commits(), write)
        write.notify = True
        try:
            await self.writer.submit_write(write)
        except ConflictError:
            if existing := await self.writer.call_store(self._read_existing_run, started):
                return existing
            raise StoreError(f"the store refused the start of {row.id}") from None
        self.context.notify_listeners()
        return DriveResult(row, driver.root.build_tree())

    def _build_start_event(
        self, program: ExecutableProgram, inputs: dict[str, Json], key: str | None, rehearse: bool
    ) -> ev.RunStarted:
        try:
            program.program.check_input(program.loaded.workflow.name, inputs)
        except InvalidValueError as error:
            raise WhipError(f"the input does not fit `{program.loaded.workflow.name}`: {error.message}") from None
        mode: ev.RunMode = "rehearsal" if rehearse else "live"
        run = generate_run_id() if key is None else generate_run_id(mode, key)
        seed = os.urandom(16).hex() if program.loaded.workflow.needs_seed else ""
        return ev.RunStarted(run, program.loaded.workflow.name, program.id, inputs, mode, key, seed=seed)

    def _read_existing_run(self, started: ev.RunStarted) -> DriveResult | None:
        row = self._find_existing_run(started)
        return DriveResult(row, tree) if row and (tree := read_run_tree(self.store.log, row.id)) else None

    def _find_existing_run(self, started: ev.RunStarted) -> RunRow | None:
        row = self.store.runs.get_run(started.run)
        if row is None and (status := pruned_keys.get_pruned_status(self.store.db, started.run)):
            message = f"the key {started.key!r} started run {started.run}, which was deleted with status {status}"
            raise WhipError(message, "to start another run, use a new key")
        if row and (row.workflow, row.input_hash) != (started.workflow, compute_input_hash(started.input)):
            other = "input" if row.workflow == started.workflow else "workflow"
            raise WhipError(f"the key {started.key!r} started run {row.id} with another {other}", "use a new key")
        return row

    def _create_handler(
        self, program: ExecutableProgram, mode: str, budget: Budget | None, now: int
    ) -> tuple[EffectHandler, Clock]:
        if mode == "live":
            return LiveHandler(program, self.context.dispatcher, self._semaphore, self.send_message), _REAL_CLOCK
        is_service = program.loaded.workflow.service  # A service's timers would advance a virtual clock forever.
        return RehearsalHandler(program, self.context.dispatcher, budget), VirtualClock(
            now, now if is_service else None
        )

    async def resume_run(self, row: RunRow, budget: Budget | None = None) -> DriveResult:
        """Resume the run `row`, which this process has claimed. Its mode selects the effect handler."""
        run_writer = self.create_run_writer(row.id, row.version)
        with self.release_on_error(row.id):
            tree = await run_writer.load_tree(self.context.suspended_trees.pop_entry(row))
            state = tree.state
            try:
                program = await self.writer.call_store(self._load_approved_program, row, tree)
            except StoreError:
                raise
            except WhipError as error:
                # The tools cannot be loaded, but the run can still be cancelled and receive messages.
                compiled = await self.writer.call_store(self.context.get_compiled_program, row.edition)
                driver = Driver(compiled, EffectHandler(), _REAL_CLOCK, run_writer)
                driver.mark_stalled(error)
                driver.restore_tree(tree)
                return await self.drive_tree(driver, run_writer)
            changed_to = None if program.id == row.edition else program.loaded.version
            driver = Driver(program, *self._create_handler(program, row.mode, budget, state.now), run_writer)
            driver.restore_tree(tree, None if state.end else ev.RunResumed(changed_to))
        return await self._drive_and_score(program, driver, run_writer)

    def _load_approved_program(self, row: RunRow, tree: RunTree) -> ExecutableProgram:
        def check_approval(loaded: LoadedProgram) -> None:
            has_begun = tree.state.fired or tree.state.effects
            if row.mode == "live" and not tree.state.end and (loaded.version != row.version or not has_begun):
                self.context.may_start(loaded)  # This version has not been checked for approval yet.

        program = self.context.restore_executable(row.edition, check_approval)
        check_approval(program.loaded)
        return program

    async def _drive_and_score(self, program: ExecutableProgram, driver: Driver, run_writer: RunWriter) -> DriveResult:
        result = await self.drive_tree(driver, run_writer)
        if result.row.mode == "live" and not result.stalled and result.row.wake_at != runs.NOW:
            await self.context.on_stop(program.loaded, result.tree)
            if not (state := result.tree.state).end:
                self.context.suspended_trees.put_entry(result.row, state.seq, result.tree, result.tree.estimate_bytes())
        return result

    async def send_message(self, run: str, message: ev.Message) -> bool:
        root = await self.writer.call_store(sender.send_message, self.context, run, message)
        if root in self.drivers:
            self.drivers[root].notify_message()
        return root is not None

    # Runs of any mode

    def create_run_writer(
        self, run: str, version: str | None, prefix: Callable[[], RunState] | None = None
    ) -> RunWriter:
        return RunWriter(self.writer, self._owner, run, version, self._watch_messages, prefix)

    async def drive_or_wait(
        self,
        run: str,
        resume: Callable[[RunRow], Coroutine[Any, Any, DriveResult]],
        prefix: Callable[[], RunState] | None = None,
    ) -> DriveResult:
        """Wait until `run` finishes or suspends, calling `resume` on it if it has work and no live owner."""
        while True:
            if not (row := await self.writer.call_store(self.store.runs.get_run, run)):
                raise WhipError(f"run {run} has been deleted")
            if row.owner is None and not _has_work(row):
                if tree := await self.writer.call_store(
                    read_run_tree, self.store.log, run, prefix() if prefix else None
                ):
                    return DriveResult(row, tree)
            elif result := await self._shield_run(self._try_resume(run, resume)):
                return result

    async def resume_when_due(self, run: str) -> DriveResult:
        """Wait until the suspended `run` has a message, a due timer or a new status, and then resume it."""
        while row := await self.writer.call_store(self.store.runs.get_run, run):
            if row.status != "waiting" or _has_work(row):
                break
            await asyncio.sleep(POLL_SECONDS)
        return await self.drive_or_wait(run, self.resume_run)

    async def wait_until_finished(self, row: RunRow) -> None:
        """Drive or wait for the run `row` until it finishes. Its owner may still be awaiting an outward effect."""
        while (
            current := await self.writer.call_store(self.store.runs.get_run, row.id)
        ) and current.status not in runs.FINISHED:
            await self._shield_run(self._try_resume(row.root or row.id, self.resume_run))

    async def _try_resume(
        self, run: str, resume: Callable[[RunRow], Coroutine[Any, Any, DriveResult]]
    ) -> DriveResult | None:
        if claimed := await self.writer.call_store(self.store.runs.claim_run, run, self._owner):
            with suppress(OwnershipLostError):
                return await resume(claimed)
        await asyncio.sleep(POLL_SECONDS)
        return None

    async def drive_tree(self, driver: Driver, run_writer: RunWriter) -> DriveResult:
        run = driver.root.id
        while run in self.drivers:
            if not run_writer.saved and await self.writer.call_store(self.store.runs.get_run, run) is not None:
                raise OwnershipLostError
            # Either the other driver has not stored the run yet, or it has lost the claim and is about to stop.
            await asyncio.sleep(POLL_SECONDS)
        self.drivers[run] = driver
        try:
            with self.context.tracing.trace_driver(driver):
                await driver.drive_tree()
        except BaseException as error:
            if run_writer.saved and not isinstance(error, OwnershipLostError):
                self._release_claim(run)
            raise
        finally:
            del self.drivers[run]
            for (owner, effect), task in driver.tasks.outward.items():
                late_task = self._loop.create_task(self._send_late_outcome(owner, effect, task))
                self.late_tasks.add(late_task)
                late_task.add_done_callback(self.late_tasks.discard)
        return DriveResult(run_writer.rows[run], driver.root.build_tree(), driver.stalled)

    @contextmanager
    def release_on_error(self, run: str) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._release_claim(run)
            raise

    def _release_claim(self, run: str) -> None:
        try:
            self.store.runs.release_claims(self._owner, run)
        except WhipError:
            if self.store.db.is_local and not self._loop.is_closed():  # On PostgreSQL the lease expires instead.
                self._loop.call_later(RETRY_SECONDS, self._release_claim, run)

    async def _send_late_outcome(self, run: str, effect: str, task: asyncio.Future[Outcome]) -> None:
        """Await `task`, an outward effect that outlived its driver, and send its outcome to the run's inbox."""
        with suppress(WhipError):  # The outcome then stays unknown.
            outcome = await task
            while True:
                try:
                    await self.send_message(
                        run, ev.EffectResolved(effect, outcome.value, outcome.failure, types=outcome.types)
                    )
                    return
                except StoreError:  # Only this process knows the outcome, so retry until it exits.
                    await asyncio.sleep(RETRY_SECONDS)

    def _is_alone(self) -> bool:
        return len(self.drivers) <= 1 >= len(self.tasks) and not self.late_tasks and not self.context.listeners

    def _watch_messages(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_later(POLL_SECONDS, self._start_poll)

    def _start_poll(self) -> None:
        if self.drivers:
            self._poll_task = self._loop.create_task(self._poll_messages())
        else:
            self._is_watching = False

    async def _poll_messages(self) -> None:
        with suppress(StoreError):  # The drivers hit the same error and report it.
            for run in await self.writer.call_store(self.store.runs.list_with_messages, self._owner):
                if driver := self.drivers.get(run):
                    driver.notify_message()
        self._is_watching = False
        if self.drivers:
            self._watch_messages()

    async def shut_down(self, grace: float, only: Mapping[str, asyncio.Task[None]] | None = None) -> None:
        """Drain all runs, or those in `only`. Repeatable effects get `grace` seconds; outward ones run to the end."""
        deadline = self._loop.time() + grace
        while tasks := list(self.tasks if only is None else only.values()):
            for run, driver in self.drivers.items():
                if only is None or run in only:
                    driver.request_drain(force=self._loop.time() >= deadline)
            await asyncio.wait(tasks, timeout=POLL_SECONDS)
        if self.late_tasks:  # These effects are already past their deadlines.
            await asyncio.wait(self.late_tasks, timeout=grace)
        if self._poll_task:
            await self._poll_task
        await self.writer.flush()


def _has_work(row: RunRow) -> bool:
    if row.wake_at is not None and row.wake_at <= get_time_micros():
        return True
    is_stalled = bool(row.reason) if row.status == "waiting" else row.status == "parked" and row.wake_at is not None
    return is_stalled or row.status in ("running", "blocked", "error", "paused")
