"""The `pruned_keys` table: the idempotency keys of pruned or forgotten live runs, so that a retry repeats nothing.

A run's id is a hash of its key, so the table holds neither the key nor the input.
"""

from collections.abc import Iterable

from whip.store.backends.base import Database
from whip.store.log import DamagedLogError, Log

TABLES = ("CREATE TABLE pruned_keys (run TEXT PRIMARY KEY, status TEXT NOT NULL) {compact}",)


def save_pruned_keys(db: Database, roots: Iterable[str]) -> None:
    """Record each live run in `roots` that was started with a key. Call this in the transaction that deletes them."""
    log = Log(db)
    sql = "INSERT INTO pruned_keys SELECT id, status FROM runs WHERE id = ? AND mode = 'live' ON CONFLICT DO NOTHING"
    db.execute_many(sql, [(run,) for run in roots if _may_have_key(log, run)])


def get_pruned_status(db: Database, run: str) -> str | None:
    """Return the final status of `run` if it was started with a key and then pruned or forgotten."""
    return next((status for (status,) in db.query("SELECT status FROM pruned_keys WHERE run = ?", (run,))), None)


def _may_have_key(log: Log, run: str) -> bool:
    try:
        return log.read_start_event(run).key is not None
    except DamagedLogError:
        return True
