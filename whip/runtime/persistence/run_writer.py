"""Loads and saves a run tree while one process drives it."""

from asyncio import CancelledError
from collections.abc import Callable
from itertools import islice

from whip.history import events as ev
from whip.history.deduplication import EventDeduplicator
from whip.history.ids import compute_input_hash, derive_child_run_id
from whip.history.run_state import RunState
from whip.history.run_tree import RunTree
from whip.runtime.active_run import ActiveRun
from whip.runtime.clock import get_time_micros
from whip.runtime.driver import Driver
from whip.runtime.persistence import state_cache
from whip.runtime.persistence.group_commit import GroupCommitWriter
from whip.store.backends.base import ConflictError
from whip.store.log import Log, Stream, Write
from whip.store.tables import runs
from whip.store.tables.runs import RunRow

STALLED_RETRY_MICROS = 60_000_000


class OwnershipLostError(Exception):
    """Another process claimed the run tree, or it was deleted."""


def read_run_tree(log: Log, run_id: str, prefix: RunState | None = None) -> RunTree | None:
    """Read `run_id` and its descendants from `log`. A regeneration's events are applied to `prefix`, in place."""
    return _update_tree(log, RunTree(run_id, prefix or RunState()), 0)


def _update_tree(log: Log, cached: RunTree, seq: int) -> RunTree | None:
    """Update `cached`, whose root has applied its events up to `seq`, from `log`. Return None if it has no log."""
    run_id, state = cached.run, cached.state
    state.deduplicator, initial_seq = state.deduplicator or EventDeduplicator(), state.seq
    known = [*cached.children, *state.pending] if seq else list(state.effects)
    effect_count = len(state.effects)
    for commit in log.iter_commits(run_id, seq, state.deduplicator):
        state.apply_commit(commit)
    if state.end:
        state.deduplicator = None
    if state.seq == initial_seq and not seq:
        return None
    children = {}
    added = list(islice(reversed(state.effects), len(state.effects) - effect_count))[::-1]
    for key in dict.fromkeys((*known, *added)):
        if state.effects[key].request.kind == "workflow.invoke":
            child = cached.children.get(key) or RunTree(derive_child_run_id(run_id, key), RunState())
            if updated := _update_tree(log, child, child.state.seq):
                children[key] = updated
    return RunTree(run_id, state, children)


def get_status(state: RunState, *, parked: bool = False) -> tuple[str, str | None]:
    """Return the (status, reason) of a finished or suspended run. `parked` is whether any run in its tree is parked."""
    if state.end:
        return state.status, None if isinstance(state.end, ev.RunCompleted) else state.end.reason or None
    for effect in state.parked.values():
        return "parked", f"the outcome of `{effect.request.target}` is unknown: {effect.unknown_reason}"
    if parked:
        return "parked", "the outcome of an effect of a related run is unknown"
    if state.stall:
        live_status = "parked" if state.stall.cause == "blocked" else "waiting"
        return live_status if state.start.mode == "live" else state.stall.cause, state.stall.reason
    return "waiting", None


def build_run_row(run_id: str, state: RunState, version: str | None, root: str | None = None) -> RunRow:
    start = state.start
    started_at, scenario = state.started_at, None
    if start.mode != "live":
        started_at, scenario = get_time_micros(), start.origin.scenario if start.origin else None
    return RunRow(
        run_id,
        start.workflow,
        start.edition,
        version,
        start.mode,
        started_at,
        compute_input_hash(start.input),
        root,
        scenario,
    )


def _count_stored_events(run: ActiveRun) -> int:
    """Return the number of stored events of `run`, excluding a regeneration's prefix."""
    state = run.state
    prefix = state.start.origin.cut_seq if state.start.origin else 0
    return state.seq - prefix - sum([len(commit.events) for commit in run.unsaved])


def _create_stream(driver: Driver, run: ActiveRun, seq: int) -> Stream:
    run.state.deduplicator = run.state.deduplicator or EventDeduplicator()
    return Stream(run.id, seq, driver.program.program.long_literals, run.state.deduplicator)


def _discard_sources(driver: Driver) -> None:
    """Reset each run's deduplicator after a failed write, so that later events never refer to unstored ones."""
    for run in driver.runs.values():
        if run.state.deduplicator:
            run.state.deduplicator.discard_sources()


class RunWriter:
    def __init__(
        self,
        writer: GroupCommitWriter,
        owner: str,
        run_id: str,
        version: str | None,
        watch_messages: Callable[[], None],
        prefix: Callable[[], RunState] | None = None,
    ) -> None:
        self.rows: dict[str, RunRow] = {}
        self.saved = False
        """Whether the run tree exists in the store."""
        self.watch_messages = watch_messages
        self.is_alone = writer.is_alone
        self._writer = writer
        self._owner = owner
        self._run = run_id
        self._version = version
        self._prefix = prefix
        self._streams: dict[str, Stream] = {}

    async def load_tree(self, cached: RunTree | None = None) -> RunTree:
        """Read the claimed run tree. `cached` is an earlier state of a live run tree, and is updated in place."""
        tree = await self._writer.call_store(self._read_tree, cached)
        self.saved = True
        return tree

    def _read_tree(self, cached: RunTree | None) -> RunTree:
        log = self._writer.store.log
        if cached:
            tree = _update_tree(log, cached, cached.state.seq)
        else:
            tree = read_run_tree(log, self._run, self._prefix() if self._prefix else None)
        if not tree:
            raise OwnershipLostError
        self._read_rows()
        return tree

    def _read_rows(self) -> None:
        rows = self._writer.store.runs.select_where("id = ? OR root = ?", (self._run, self._run))
        if not rows:
            raise OwnershipLostError
        self.rows, self._streams = {row.id: row for row in rows}, {}

    async def reload_tree(self, driver: Driver) -> None:
        call, state, signals = self._writer.call_store, driver.root.state, None
        # Clear the message flag before reading the log, so that a message sent in between is not missed.
        if not self.saved or not await call(self._writer.store.runs.acknowledge_messages, self._run, self._owner):
            raise OwnershipLostError
        is_reload_costly = state.seq >= state_cache.MIN_CACHED_EVENTS or driver.program.program.is_reexecuted
        while state.start.mode == "live" and is_reload_costly:
            try:
                signals = await call(self._save_after_signals, driver)
                break
            except ConflictError:
                _discard_sources(driver)
        if signals is None:
            driver.restore_tree(await self.load_tree())
        else:
            driver.add_signals(signals)

    def _save_after_signals(self, driver: Driver) -> dict[str, list[ev.Commit]] | None:
        """Store the driver's unsaved commits after the signals that another writer has appended to the logs.

        Return the signals' commits by run id, or None if they conflict with the unsaved commits. If every signal forced
        a full reload, a run with a long log and frequent signals would never commit.
        """
        store = self._writer.store
        with store.db.transaction():
            self._read_rows()
            commits_by_run = {
                run_id: store.log.read_commits(run_id, _count_stored_events(run)) for run_id, run in driver.runs.items()
            }
            for run_id, commits in commits_by_run.items():
                if not all(map(driver.can_append_after, commits)):
                    return None
                if commits:
                    seq = _count_stored_events(driver.runs[run_id]) + sum(len(commit.events) for commit in commits)
                    self._streams[run_id] = _create_stream(driver, driver.runs[run_id], seq)
            store.log.write_batch([self._build_write(driver, False)])
        return commits_by_run

    async def save_tree(self, driver: Driver, is_stopping: bool) -> None:
        written = self._writer.submit_write(self._build_write(driver, is_stopping))
        try:
            await written
        except CancelledError:
            driver.handle_cancellation()
            written.result()
        finally:
            if not written.done() or written.exception():
                _discard_sources(driver)
        self.saved = True

    def _build_write(self, driver: Driver, is_stopping: bool) -> Write:
        write = Write()
        for run in driver.runs.values() if is_stopping else driver.unsaved.values():
            is_root, is_new = run is driver.root, run.id not in self.rows
            if is_new:
                self._create_row(driver, run)
            row = self.rows[run.id]
            changed = self._update_row(row, driver, run, is_stopping)
            if run.unsaved:
                self._get_stream(driver, run).append_commits(run.unsaved, write)
                if run.state.end:  # A stream holds 4 KB, and a run may have thousands of children.
                    del self._streams[run.id]
                    run.state.deduplicator = None
            if is_root and is_stopping:
                row.wake_at = self._get_wake_time(driver)
                if not is_new:
                    write.statements.append(runs.release_run(row, row.wake_at))
                row.owner = None
            elif changed and not is_new:
                write.statements.append(runs.update_status(row))
            if is_new:
                write.new_runs.append(runs.row_values(row))
        return write

    def _get_stream(self, driver: Driver, run: ActiveRun) -> Stream:
        if (stream := self._streams.get(run.id)) is None:
            stream = self._streams[run.id] = _create_stream(driver, run, _count_stored_events(run))
        return stream

    def _create_row(self, driver: Driver, run: ActiveRun) -> None:
        is_root = run is driver.root
        self.rows[run.id] = row = build_run_row(run.id, run.state, self._version, None if is_root else self._run)
        if is_root:
            row.owner, row.wake_at = self._owner, runs.OWNED

    def _update_row(self, row: RunRow, driver: Driver, run: ActiveRun, is_stopping: bool) -> bool:
        state, before = run.state, (row.status, row.reason, row.version)
        if is_stopping or state.end or driver.is_parked:
            row.status, row.reason = get_status(state, parked=driver.is_parked)
        else:
            row.status, row.reason = "running", None
        if state.end and not row.ended_at:
            row.ended_at = state.ended_at if row.mode == "live" else get_time_micros()
        if driver.root.state.changed_to:
            row.version = None
        return before != (row.status, row.reason, row.version)

    def _get_wake_time(self, driver: Driver) -> int | None:
        state = driver.root.state
        if state.start.mode != "live" or state.end or driver.is_parked:
            return None
        if driver.draining:
            return runs.NOW
        due = get_time_micros() + STALLED_RETRY_MICROS if driver.stalled else driver.get_next_due()
        return None if due is None else max(due, runs.NOW)
