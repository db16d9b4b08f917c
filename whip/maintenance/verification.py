"""Checks each run's log against the runtime's invariants, and its row in `runs` against one rebuilt from the log."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from msgspec import Struct, structs

from whip.config.redaction import REDACTED
from whip.history import events as ev
from whip.history.ids import compute_short_hash, derive_child_run_id, encode_canonical
from whip.history.run_state import RunState
from whip.runtime.persistence.run_writer import build_run_row, get_status
from whip.store import maintenance
from whip.store.backends.base import escape_nul
from whip.store.log import DamagedLogError
from whip.store.store import Store
from whip.store.tables.runs import FINISHED, NOW, OWNED, RunRow

type PrefixLoader = Callable[[ev.Origin], RunState | None]
"""Returns the state that a regeneration starts from, or None if its pin was deleted."""

_ONLY_WHILE_RUNNING = (
    ev.RuleCommitted | ev.FactRecorded | ev.FactConsumed | ev.MarkReached | ev.EffectRequested | ev.Terminal
)


class Problem(Struct, frozen=True):
    run: str | None
    problem: str
    repairable: bool = False
    """Whether the log is intact and only data derived from it is wrong."""
    repaired: bool = False


class Verification(Struct):
    ok: bool = True
    runs: int = 0
    events: int = 0
    pins: int = 0
    unfolded: int = 0
    """The number of regenerations that were decoded but not replayed, because their pin was deleted."""
    problems: list[Problem] = []


class _InvariantError(Exception):
    """The log violates an invariant."""


class _Audit(Struct):
    events: int = 0
    folded: bool = True
    problems: list[Problem] = []
    rebuilt: RunRow | None = None
    untracked_blobs: list[str] = []


def verify_store(
    store: Store, prefixes: PrefixLoader, *, repair: bool = False, progress: Callable[[int, int], None] | None = None
) -> Verification:
    """Verify every run in `store`, and fix derived rows if `repair` is set. Other processes may keep writing."""
    db = store.db
    if damage := db.check_integrity():
        return Verification(False, problems=[Problem(None, f"{db.name} is damaged: {message}") for message in damage])
    verification, auditor, total = Verification(), _Auditor(store, prefixes), maintenance.count_runs(db)
    if orphan_count := maintenance.count_orphan_logs(db):
        verification.problems.append(
            Problem(None, f"the table of runs lacks {orphan_count:,} of the runs that the log has")
        )
    for initial_row in maintenance.iter_runs(db):
        row, audit = auditor.audit_until_stable(initial_row)
        if repair and audit.rebuilt and maintenance.repair_run(db, row, audit.rebuilt, audit.untracked_blobs):
            audit.problems = [structs.replace(problem, repaired=True) for problem in audit.problems]
        verification.runs += 1
        verification.events += audit.events
        verification.unfolded += not audit.folded
        verification.problems += audit.problems
        if progress:
            progress(verification.runs, max(total, verification.runs))
    verification.ok = all(problem.repaired for problem in verification.problems)
    return verification


class _Auditor:
    def __init__(self, store: Store, prefixes: PrefixLoader) -> None:
        self._store = store
        self._log = maintenance.AuditedLog(store.db)
        self._prefixes = prefixes
        self._versions: dict[str, str] = {}

    def audit_until_stable(self, row: RunRow) -> tuple[RunRow, _Audit]:
        """Audit `row` until two audits agree, because the run may advance between reading its row and its log."""
        audit = self._audit_run(row)
        while audit.problems:
            if (latest := self._store.runs.get_run(row.id)) is None:
                return row, _Audit()
            latest_audit = self._audit_run(latest)
            if (latest, latest_audit) == (row, audit):
                break
            row, audit = latest, latest_audit
        return row, audit

    def _audit_run(self, row: RunRow) -> _Audit:
        audit = _Audit()
        try:
            commits = _count_events(self._log.audit_run(row.id), audit)
            first = next(commits, ev.Commit(0, []))
            start = first.events[0] if first.events else None
            if not isinstance(start, ev.RunStarted):
                raise _InvariantError("its log has no start")
            state = self._prefixes(start.origin) if start.origin and start.origin.cut_seq else RunState()
            if state is None:
                audit.folded = False
                deque(commits, maxlen=0)  # Decoding still verifies the rows.
                return audit
            _fold_strictly(state, chain([first], commits))
            audit.untracked_blobs = self._log.list_untracked_blobs(row.id)
            rebuilt = self._rebuild_row(row, state)
        except (DamagedLogError, _InvariantError) as error:
            text = (
                error.message.replace(f"the log of run {row.id}", "its log")
                if isinstance(error, DamagedLogError)
                else error
            )
            audit.problems = [Problem(row.id, str(text))]
            return audit
        untracked = [f"its use of the blob {name} is missing from blob_uses" for name in audit.untracked_blobs]
        texts = [*_describe_differences(row, rebuilt), *untracked]
        if texts:
            audit.problems, audit.rebuilt = [Problem(row.id, text, repairable=True) for text in texts], rebuilt
        return audit

    def _rebuild_row(self, row: RunRow, state: RunState) -> RunRow:
        """Return the row that `state` implies. Fields that the log does not determine are copied from `row`."""
        start, runs = state.start, self._store.runs
        if start.edition not in self._versions:
            self._versions = maintenance.get_edition_versions(self._store.db)
        if start.edition not in self._versions:
            raise _InvariantError("the store has lost its program")
        version, root = None if state.changed_to else self._versions[start.edition], None
        if start.parent:
            if (parent := runs.get_run(start.parent)) is None:
                raise _InvariantError(f"its parent {start.parent} is missing")
            version, root = row.version and version, parent.root or parent.id  # Only the root logs a version change.
        if start.mode == "live":
            self._require_children(row.id, state)
        rebuilt = build_run_row(row.id, state, version, root)
        rebuilt.status, rebuilt.reason = _get_expected_status(row, state, is_root=root is None)
        rebuilt.ended_at = state.ended_at if state.end else None
        rebuilt.owner, rebuilt.wake_at = row.owner, row.wake_at
        if start.mode != "live":  # The log's timestamps are virtual.
            rebuilt.started_at = row.started_at
            rebuilt.ended_at = (row.ended_at or row.started_at) if state.end else None
        elif root is None and row.wake_at is None and _has_work(rebuilt.status, state):
            rebuilt.wake_at = OWNED if row.owner else NOW
        return rebuilt

    def _require_children(self, run: str, state: RunState) -> None:
        for key, effect in state.effects.items():
            if effect.request.kind == "workflow.invoke" and effect.status == "completed":
                child = derive_child_run_id(run, key)
                if self._store.runs.get_run(child) is None:
                    raise _InvariantError(f"its child {child} is missing")


def _get_expected_status(row: RunRow, state: RunState, *, is_root: bool) -> tuple[str, str | None]:
    """Return the (status, reason) that `row` should have, given the `state` rebuilt from its log.

    The row of an unfinished run that is owned, queued or a child may lag behind the log, so its values are accepted.
    """
    may_lag = not is_root or row.owner is not None or row.wake_at is not None or row.status == "running"
    if not state.end and may_lag and row.status not in FINISHED:
        return row.status, row.reason
    has_children = any(effect.request.kind == "workflow.invoke" for effect in state.pending.values())
    return get_status(state, parked=row.status == "parked" and has_children)


def _has_work(status: str, state: RunState) -> bool:
    if status == "parked" or state.end:
        return False
    is_timed = any(effect.due or effect.deadline for effect in state.pending.values())
    return status == "running" or bool(state.inbox) or is_timed


def _describe_differences(row: RunRow, rebuilt: RunRow) -> Iterator[str]:
    for name in RunRow.__struct_fields__ if row != rebuilt else ():
        stored, expected = getattr(row, name), getattr(rebuilt, name)
        if name == "reason" and expected and stored == escape_nul(expected):  # As PostgreSQL stores it.
            continue
        if stored != expected and name == "wake_at":
            yield "it has work to do, but is in no worker's queue"
        elif stored != expected:
            yield f"the table of runs has {name} {stored!r}, and the log gives {expected!r}"


def _count_events(commits: Iterable[ev.Commit], audit: _Audit) -> Iterator[ev.Commit]:
    for commit in commits:
        audit.events += len(commit.events)
        yield commit


def _fold_strictly(state: RunState, commits: Iterable[ev.Commit]) -> None:
    for number, commit in enumerate(commits):
        first = state.seq + 1
        try:
            for violation in _find_violations(state, commit, is_first=number == 0):
                raise _InvariantError(f"in the commit at event {first}, {violation}")
            state.apply_commit(commit)
        except LookupError as error:
            raise _InvariantError(
                f"the commit at event {first} refers to something that is not there: {error}"
            ) from None


def _find_violations(state: RunState, commit: ev.Commit, *, is_first: bool) -> Iterator[str]:
    """Yield the invariants that `commit` violates when applied to `state`. `State.apply` detects the others."""
    firing, ended = None, state.end is not None and not is_first
    for index, event in enumerate(commit.events):
        if ended and isinstance(event, _ONLY_WHILE_RUNNING):
            yield "the run goes on after its end"
        elif type(event) is ev.FactRecorded:
            if event.fact in state.facts:
                yield f"the fact {event.fact} is recorded a second time"
            content = encode_canonical((event.name, event.value))
            if not event.fact.startswith(compute_short_hash(content)) and REDACTED.encode() not in content:
                yield f"the content of the fact {event.fact} does not match its hash"
        elif type(event) is ev.RuleCommitted:
            firing = event
            if event.after is None and event.firing in state.fired:
                yield f"rule `{event.rule}` fires a second time on the same facts"
        elif type(event) is ev.MarkReached and event.firing:  # A Python workflow's mark belongs to no firing.
            if firing is None or firing.firing != event.firing or firing.waits:
                yield f"the mark `{event.mark}` is apart from the commit that finishes its firing"
        elif type(event) is ev.EffectRequested:
            if event.effect in state.effects:
                yield f"the effect {event.effect} is requested a second time"
        elif type(event) is ev.EffectCompleted or type(event) is ev.EffectFailed:
            yield from _find_outcome_violations(state, event)
        elif type(event) is ev.RunStarted:
            if index or not is_first:
                yield "the run starts a second time"
        elif isinstance(event, ev.Terminal):
            ended = True


def _find_outcome_violations(state: RunState, event: ev.EffectCompleted | ev.EffectFailed) -> Iterator[str]:
    effect = state.effects[event.effect]
    if effect.outcome is not None:
        yield f"the effect {effect.id} has a second outcome"
    refused = isinstance(event, ev.EffectFailed) and event.failure.kind == "not_allowed"
    if effect.outward and not event.source and not refused and state.start.mode != "live":
        yield f"an experiment ran the outward effect `{effect.request.target}`"
