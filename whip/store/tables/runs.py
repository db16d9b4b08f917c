"""The `runs` table: an index over the log, and the workers' queue.

Only the root of a run tree is claimed or woken; its descendants are driven with it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any

import msgspec
from msgspec import Struct

from whip.errors import WhipError
from whip.store.backends.base import Database, Statement

# `wake_at` is NULL if the run has no work, and otherwise a time or one of these values. One index then serves claims,
# message polling and the search for dead owners.
NOW = 0
OWNED = -1
OWNED_WITH_MESSAGES = -2

FINISHED = ("completed", "failed", "cancelled")


class RunRow(Struct, gc=False):
    id: str
    workflow: str
    edition: str
    version: str | None
    """None if the tools or models changed while it ran."""
    mode: str
    started_at: int
    input_hash: str
    root: str | None
    """The id of the root of the run tree, or None if this run is the root."""
    scenario: str | None
    status: str = "running"
    reason: str | None = None
    ended_at: int | None = None
    owner: str | None = None
    wake_at: int | None = None


COLUMNS = ", ".join(RunRow.__struct_fields__)
INSERT_RUN = f"INSERT INTO runs ({COLUMNS}) VALUES ({', '.join('?' * len(RunRow.__struct_fields__))})"
row_values = msgspec.structs.astuple

_SUMMARY = "status = ?, reason = ?, ended_at = ?, version = ?"
_UPDATE_STATUS = f"UPDATE runs SET {_SUMMARY} WHERE id = ?"
_RELEASE = f"""UPDATE runs SET {_SUMMARY}, owner = NULL,
    wake_at = CASE WHEN wake_at = {OWNED_WITH_MESSAGES} THEN {NOW} ELSE CAST(? AS BIGINT) END
    WHERE id = ? AND owner = ?"""
_CLAIM = f"owner = ?, wake_at = {OWNED}"


def update_status(row: RunRow) -> Statement:
    return _UPDATE_STATUS, (row.status, row.reason, row.ended_at, row.version, row.id)


def release_run(row: RunRow, wake_at: int | None) -> Statement:
    """Return the statement that releases `row` until `wake_at`, or makes it due now if it has unread messages."""
    return _RELEASE, (row.status, row.reason, row.ended_at, row.version, wake_at, row.id, row.owner)


class RunFilter(Struct, frozen=True, kw_only=True):
    modes: Sequence[str] = ("live", "rehearsal")
    statuses: Sequence[str] = ()
    workflow: str | None = None
    since: int | None = None
    children: bool = False
    before: int | None = None
    """The exclusive upper bound of the run number."""

    def build_condition(self) -> Statement:
        """Return the filter as an SQL condition on `runs`, with its parameters."""
        conditions = [f"mode IN ({', '.join('?' * len(self.modes))})"] + ([] if self.children else ["root IS NULL"])
        params: list[Any] = [*self.modes]
        if self.statuses:
            conditions.append(f"status IN ({', '.join('?' * len(self.statuses))})")
            params += self.statuses
        for condition, value in (
            ("workflow = ?", self.workflow),
            ("started_at >= ?", self.since),
            ("n < ?", self.before),
        ):
            if value is not None:
                conditions.append(condition)
                params.append(value)
        return " AND ".join(conditions), params


class RunTable:
    def __init__(self, db: Database) -> None:
        self._db = db

    def select_where(self, condition: str, params: Sequence[Any] = ()) -> list[RunRow]:
        return [RunRow(*row) for row in self._db.query(f"SELECT {COLUMNS} FROM runs WHERE {condition}", params)]

    def list_regenerations(self, pin: str) -> list[RunRow]:
        """Return the root runs that regenerated the pin named `pin`, newest first."""
        return self.select_where("scenario = ? AND mode = 'regen' AND root IS NULL ORDER BY n DESC", (pin,))

    def list_latest_regenerations(self) -> list[RunRow]:
        """Return the newest regeneration of each edition and version, newest first."""
        newest = "SELECT MAX(n) FROM runs WHERE mode = 'regen' AND root IS NULL GROUP BY edition, version"
        return self.select_where(f"n IN ({newest}) ORDER BY n DESC")

    def get_run(self, run: str) -> RunRow | None:
        return next(iter(self.select_where("id = ?", (run,))), None)

    def find_run(self, reference: str) -> RunRow:
        """Return the run with the id or unique id prefix `reference`. `last` is the newest live run or rehearsal."""
        if reference == "last":
            if rows := self.select_where("mode <> 'regen' AND root IS NULL ORDER BY n DESC LIMIT 1"):
                return rows[0]
            raise WhipError("there are no runs yet", "start one with `whip run`")
        prefix = reference.rstrip("….")
        prefix = prefix if prefix.startswith("ins_") else f"ins_{prefix}"
        if not (reference and prefix.isascii() and prefix.isprintable()):
            rows = []
        else:  # Ids are hexadecimal, and every collation sorts `g` after hexadecimal digits.
            rows = self.select_where("id >= ? AND id < ? ORDER BY id LIMIT 6", (prefix, f"{prefix}g"))
        rows = [row for row in rows if row.id.startswith(prefix)]
        if not rows:
            raise WhipError(f"there is no run {reference!r}", "`whip runs` lists them")
        if len(rows) > 1:
            candidates = ", ".join(row.id for row in rows[:5])
            raise WhipError(f"{reference!r} matches several runs: {candidates}", "use a longer prefix")
        return rows[0]

    def get_run_number(self, run: str) -> int | None:
        """Return the number of `run`, which is greater for a newer run."""
        return next((number for (number,) in self._db.query("SELECT n FROM runs WHERE id = ?", (run,))), None)

    def search_runs(self, *, limit: int | None = None, **filters: Any) -> list[RunRow]:
        """Call `select_runs` with the `RunFilter` that has the fields `filters`."""
        return self.select_runs(RunFilter(**filters), limit)

    def select_runs(self, run_filter: RunFilter, limit: int | None = None) -> list[RunRow]:
        """Return the newest `limit` runs that pass `run_filter`, newest first."""
        condition, params = run_filter.build_condition()
        tail = "" if limit is None else f" LIMIT {int(limit)}"
        return self.select_where(f"{condition} ORDER BY n DESC{tail}", params)

    def iter_runs_among(self, runs: Iterable[str], run_filter: RunFilter) -> Iterator[RunRow]:
        """Yield the rows of `runs`, which are ids ordered newest first, that pass `run_filter`."""
        condition, params = run_filter.build_condition()
        for batch in batched(runs, 500, strict=False):
            placeholders = ", ".join("?" * len(batch))
            yield from self.select_where(f"id IN ({placeholders}) AND {condition} ORDER BY n DESC", [*batch, *params])

    # The work queue

    def claim_due(self, owner: str, now: int, limit: int) -> list[RunRow]:
        due = f"SELECT n FROM runs WHERE wake_at BETWEEN {NOW} AND ? ORDER BY wake_at LIMIT ?"
        if not self._db.query(due, (now, 1)):  # An idle worker takes no write lock.
            return []
        locked = f"{due} {self._db.dialect['skip_locked']}"
        sql = f"WITH due AS MATERIALIZED ({locked}) UPDATE runs SET {_CLAIM} WHERE n IN (SELECT n FROM due)"
        return [RunRow(*row) for row in self._db.query(f"{sql} RETURNING {COLUMNS}", (now, limit, owner))]

    def claim_run(self, run: str, owner: str) -> RunRow | None:
        """Claim `run` for `owner`. Return None if it does not exist or a live process owns it."""
        row = self.get_run(run)
        if row is None or (row.owner and self._db.is_alive(row.owner)):
            return None
        sql = f"UPDATE runs SET {_CLAIM} WHERE id = ? AND COALESCE(owner, '') = ? RETURNING {COLUMNS}"
        return next((RunRow(*values) for values in self._db.query(sql, (owner, run, row.owner or ""))), None)

    def acknowledge_messages(self, run: str, owner: str) -> bool:
        """Clear the unread-message flag of `run`. Return False if `owner` has lost the claim."""
        return bool(self._db.execute(f"UPDATE runs SET wake_at = {OWNED} WHERE id = ? AND owner = ?", (run, owner)))

    def wake_run(self, run: str) -> None:
        wake_at = f"CASE WHEN owner IS NULL THEN {NOW} ELSE {OWNED_WITH_MESSAGES} END"
        self._db.execute(f"UPDATE runs SET wake_at = {wake_at} WHERE id = ?", (run,))
        self._db.notify_workers()

    def list_with_messages(self, owner: str) -> list[str]:
        rows = self._db.query(f"SELECT id FROM runs WHERE wake_at = {OWNED_WITH_MESSAGES} AND owner = ?", (owner,))
        return [run for (run,) in rows]

    def get_next_due(self) -> int | None:
        rows = self._db.query(f"SELECT wake_at FROM runs WHERE wake_at >= {NOW} ORDER BY wake_at LIMIT 1")
        return rows[0][0] if rows else None

    def release_orphans(self) -> None:
        """Release the runs of dead owners. Live runs are requeued; other runs wait for their command to be rerun."""
        for (owner,) in self._db.query(f"SELECT DISTINCT owner FROM runs WHERE wake_at < {NOW}"):
            if not self._db.is_alive(owner):
                self.release_claims(owner)

    def release_claims(self, owner: str, run: str | None = None) -> None:
        run_filter, params = (" AND id = ?", (owner, run)) if run else ("", (owner,))
        wake = f"CASE WHEN mode = 'live' THEN {NOW} END"
        self._db.execute(
            f"UPDATE runs SET owner = NULL, wake_at = {wake} WHERE wake_at < {NOW} AND owner = ?{run_filter}", params
        )

    def postpone_run(self, run: str, until: int) -> None:
        self._db.execute("UPDATE runs SET wake_at = ? WHERE id = ? AND owner IS NULL", (until, run))

    def retry_stalled(self) -> None:
        stalled = f"wake_at > {NOW} AND status IN ('waiting', 'parked') AND reason IS NOT NULL"
        self._db.execute(f"UPDATE runs SET wake_at = {NOW} WHERE {stalled}")
