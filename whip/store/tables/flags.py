"""The flag tables, and the queries over live runs that claims use.

A handled flag is closed with a reason, not deleted.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

from whip.store.backends.base import Database, Statement

TABLES = (
    """CREATE TABLE flags (
        class_id TEXT NOT NULL, id TEXT NOT NULL, kind TEXT NOT NULL, workflow TEXT NOT NULL, gauge TEXT NOT NULL,
        rule TEXT NOT NULL, happened_at BIGINT NOT NULL, evidence TEXT NOT NULL, run TEXT, version TEXT,
        examiner TEXT NOT NULL, closed_at BIGINT, closed_by TEXT, reason TEXT, PRIMARY KEY (class_id, id)
    ) {compact}""",
    # The result of regenerating a flagged run. Without it, a nightly job would resample until the run passed.
    """CREATE TABLE flag_retrials (
        run TEXT NOT NULL, terms TEXT NOT NULL, passed BIGINT NOT NULL, PRIMARY KEY (run, terms)
    ) {compact}""",
    "CREATE TABLE flag_exclusions (pattern TEXT PRIMARY KEY, seen_at BIGINT NOT NULL)",
)


class Flag(Struct, gc=False):
    """A recorded failure in live traffic. Times are microseconds since the epoch."""

    class_id: str
    id: str
    kind: str
    """A failed `reading`, `drift`, or a regressed `claim`."""
    workflow: str
    gauge: str
    rule: str
    happened_at: int
    """For a reading, the run's start time, so that a late label is not attributed to a later version."""
    evidence: str
    run: str | None = None
    version: str | None = None
    examiner: str = ""
    """A hash of the gauge definition under which the reading failed."""
    closed_at: int | None = None
    closed_by: str | None = None
    """`hand` or `reconcile`."""
    reason: str | None = None


class FlagClass(Struct):
    id: str
    kind: str
    workflow: str
    gauge: str
    rule: str
    open: int
    closed: int
    first_at: int
    last_at: int
    flags: list[Flag] = []
    """The newest flags of the class, up to the requested limit."""


_RAISE = f"""INSERT INTO flags SELECT {", ".join("?" * len(Flag.__struct_fields__))}
    WHERE NOT EXISTS (SELECT 1 FROM erasures WHERE subject = ? AND erased_at >= ?) ON CONFLICT DO NOTHING"""
_CLOSE = "UPDATE flags SET closed_at = ?, closed_by = ?, reason = ? WHERE class_id = ? AND id = ? AND closed_at IS NULL"


def raise_flag(flag: Flag) -> Statement:
    """Return the statement that inserts `flag`. It does nothing if the flag exists or its run was erased."""
    return _RAISE, (*structs.astuple(flag), flag.run or "", flag.happened_at)


def list_flag_classes(db: Database) -> list[FlagClass]:
    sql = """SELECT class_id, MIN(kind), MIN(workflow), MIN(gauge), MIN(rule), COUNT(*) - COUNT(closed_at),
        COUNT(closed_at), MIN(happened_at), MAX(happened_at) FROM flags GROUP BY class_id"""
    return sorted((FlagClass(*row) for row in db.query(sql)), key=lambda group: (-group.open, group.id))


def list_class_flags(
    db: Database, class_id: str, *, include_closed: bool = False, limit: int | None = None
) -> list[Flag]:
    """Return the flags of the class `class_id`, newest first."""
    open_filter, limit_clause = (
        "" if include_closed else "AND closed_at IS NULL",
        "" if limit is None else f"LIMIT {limit:d}",
    )
    return _select_flags(db, f"class_id = ? {open_filter} ORDER BY happened_at DESC, id {limit_clause}", (class_id,))


def find_by_prefix(db: Database, prefix: str) -> list[Flag]:
    return _select_flags(db, "SUBSTR(id, 1, ?) = ? LIMIT 2", (len(prefix), prefix))


def count_since(db: Database, class_id: str, since: int) -> int:
    sql = "SELECT COUNT(*) FROM flags WHERE class_id = ? AND happened_at >= ?"
    return int(db.query(sql, (class_id, since))[0][0])


def count_live_runs(db: Database, workflow: str, since: int) -> int:
    """Count the finished or waiting live runs of `workflow` ('' for all) that started at or after `since`."""
    sql = """SELECT COUNT(*) FROM runs WHERE mode = 'live' AND root IS NULL AND started_at >= ?
        AND status IN ('completed', 'failed', 'waiting') AND ? IN (workflow, '')"""
    return int(db.query(sql, (since, workflow))[0][0])


def list_live_readings(db: Database, workflow: str, gauge: str) -> list[tuple[int, str, str]]:
    """Return (start time, judge, reading) for each live run with a reading of `gauge`, by start time."""
    sql = """SELECT started_at, judge, reading FROM live_readings JOIN runs ON n = run
        WHERE gauge = ? AND workflow = ? ORDER BY started_at, n"""
    return db.query(sql, (gauge, workflow))


def list_live_metrics(db: Database, workflow: str, measure: str) -> list[tuple[int, float]]:
    """Return (start time, value of the `live_runs` column `measure`), excluding runs that used the fixture model."""
    sql = f"""SELECT started_at, {measure} FROM live_runs JOIN runs ON n = run
        WHERE workflow = ? AND {measure} IS NOT NULL AND fixture = 0 ORDER BY started_at, n"""
    return db.query(sql, (workflow,))


def get_switch_time(db: Database, workflow: str, version: str) -> int:
    """Return when live runs of `workflow` last switched to `version`, or 0 if they never did."""

    def query_start_time(aggregate: str, condition: str, *params: str | int) -> int:
        sql = f"SELECT {aggregate}(started_at) FROM runs WHERE mode = 'live' AND workflow = ? AND {condition}"
        return db.query(sql, (workflow, version, *params))[0][0] or 0

    last_other = query_start_time("MAX", "version <> ? AND started_at < ?", query_start_time("MAX", "version = ?"))
    return query_start_time("MIN", "version = ? AND started_at > ?", last_other)


def close_flags(db: Database, flags: Iterable[Flag]) -> None:
    """Store the `closed_at`, `closed_by` and `reason` of each of `flags`."""
    with db.transaction():
        db.execute_many(_CLOSE, [(f.closed_at, f.closed_by, f.reason, f.class_id, f.id) for f in flags])


def get_retrials(db: Database) -> dict[tuple[str, str], bool]:
    return {(run, terms): bool(passed) for run, terms, passed in db.query("SELECT * FROM flag_retrials")}


def add_retrial(run: str, terms: str, passed: bool) -> Statement:
    return "INSERT INTO flag_retrials VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (run, terms, int(passed))


def get_exclusions(db: Database) -> dict[str, int]:
    """Return the time at which each exclusion pattern was first seen."""
    return dict(db.query("SELECT pattern, seen_at FROM flag_exclusions"))


def save_exclusions(db: Database, patterns: Sequence[str], at: int) -> None:
    """Replace the stored exclusions with `patterns`. New and re-added patterns get the time `at`."""
    stored = get_exclusions(db)
    if stored.keys() != set(patterns):
        with db.transaction():
            db.execute_many(
                "DELETE FROM flag_exclusions WHERE pattern = ?", [(p,) for p in stored if p not in patterns]
            )
            db.execute_many(
                "INSERT INTO flag_exclusions VALUES (?, ?) ON CONFLICT DO NOTHING", [(p, at) for p in patterns]
            )


def erase_flags(db: Database, run_ids: Iterable[str], input_hashes: Iterable[str]) -> None:
    """Delete the flags of `run_ids` and their `flag_retrials` rows, since a flag's evidence may quote its run."""
    erased_ids = set(run_ids)
    keys = [key for run, *key in db.query("SELECT run, class_id, id FROM flags") if run in erased_ids]
    with db.transaction():
        db.execute_many("DELETE FROM flags WHERE class_id = ? AND id = ?", keys)
        db.execute_many("DELETE FROM flag_retrials WHERE run = ?", [(run,) for run in erased_ids])


def _select_flags(db: Database, condition: str, params: Sequence[Any]) -> list[Flag]:
    return [Flag(*row) for row in db.query(f"SELECT * FROM flags WHERE {condition}", params)]
