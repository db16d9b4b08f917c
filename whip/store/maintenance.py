"""Whole-store queries for verifying, repairing and deleting runs."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from time import time_ns

import msgspec

from whip.history.events import Commit
from whip.store.backends.base import Database
from whip.store.log import Log
from whip.store.tables import answers, campaigns, evidence, flags, pruned_keys
from whip.store.tables.runs import COLUMNS, FINISHED, RunRow

_PAGE_SIZE = 2000
_RUN = "(SELECT n FROM runs WHERE id = ?)"
# A regeneration cannot receive messages, so a waiting one counts as finished.
_IS_FINISHED = f"(status IN ({', '.join(map(repr, FINISHED))}) OR (status = 'waiting' AND mode = 'regen'))"


def count_runs(db: Database) -> int:
    return int(db.query("SELECT COUNT(*) FROM runs")[0][0])


def iter_runs(db: Database) -> Iterator[RunRow]:
    """Yield all runs, oldest first. Pagination bounds memory use and avoids blocking writers."""
    last = -1
    while page := db.query(f"SELECT n, {COLUMNS} FROM runs WHERE n > ? ORDER BY n LIMIT {_PAGE_SIZE}", (last,)):
        last = page[-1][0]
        yield from (RunRow(*row[1:]) for row in page)


def get_disk_size(db: Database) -> int | None:
    """Return the size of the store's files in bytes, or None for PostgreSQL."""
    if not db.is_local:
        return None
    return sum(path.stat().st_size for path in (Path(db.name), Path(f"{db.name}-wal")) if path.exists())


# Verification


class AuditedLog(Log):
    """A log reader that also verifies the blobs that a run references."""

    def audit_run(self, run: str) -> Iterator[Commit]:
        """Yield the commits of `run`, and note the blobs that they use for `list_untracked_blobs`."""
        self._used: list[str] = []
        return self.iter_commits(run)

    def list_untracked_blobs(self, run: str) -> list[str]:
        """Return the hashes of the blobs that the audit of `run` has read and that are missing from `blob_uses`."""
        sql = f"SELECT 1 FROM blob_uses WHERE hash = ? AND run = {_RUN}"
        return [name for name in self._used if not self._db.query(sql, (name, run))]

    def _read_blob(self, name: str) -> bytes:
        content = super()._read_blob(name)
        if not sha256(content).hexdigest().startswith(name):
            raise zlib.error(f"the stored value {name} does not match its hash")
        self._used.append(name)
        return content


def count_orphan_logs(db: Database) -> int:
    sql = "SELECT COUNT(*) FROM log WHERE seq = 1 AND NOT EXISTS (SELECT 1 FROM runs WHERE n = log.run)"
    return int(db.query(sql)[0][0])


def get_edition_versions(db: Database) -> dict[str, str]:
    """Return the version of each edition (a stored program source with its tools and models), by edition id."""
    return dict(db.query("SELECT id, version FROM editions JOIN programs ON hash = program"))


def repair_run(db: Database, original: RunRow, rebuilt: RunRow, untracked: Sequence[str]) -> bool:
    """Replace the row `original` with `rebuilt` and register `untracked` blobs. Return False if the row changed."""
    names = RunRow.__struct_fields__
    with db.transaction(exclusive=True):
        if db.query(f"SELECT {COLUMNS} FROM runs WHERE id = ?", (original.id,)) != [msgspec.structs.astuple(original)]:
            return False
        sql = f"UPDATE runs SET {', '.join(f'{name} = ?' for name in names)} WHERE id = ?"
        db.execute(sql, (*msgspec.structs.astuple(rebuilt), original.id))
        db.execute_many(f"INSERT INTO blob_uses VALUES (?, {_RUN})", [(name, original.id) for name in untracked])
    return True


# Deletion. A run is deleted together with its descendants.


def list_finished_before(db: Database, time: int) -> list[tuple[str, str]]:
    """Return the (id, mode) of each unowned root run that finished before `time`."""
    idle = "root IS NULL AND owner IS NULL AND wake_at IS NULL"
    is_old = "COALESCE(ended_at, started_at) < ?"
    return db.query(f"SELECT id, mode FROM runs WHERE {idle} AND {_IS_FINISHED} AND {is_old} ORDER BY n", (time,))


def count_unfinished_before(db: Database, time: int) -> int:
    sql = f"SELECT COUNT(*) FROM runs WHERE root IS NULL AND NOT {_IS_FINISHED} AND started_at < ?"
    return int(db.query(sql, (time,))[0][0])


def prune_runs(db: Database, roots: Collection[str]) -> None:
    with db.transaction():
        run_ids = _find_tree_runs(db, roots)
        pruned_keys.save_pruned_keys(db, roots)
        evidence.prune_evidence(db, run_ids.values())
        answers.delete_answers(db, run_ids.values())
        _delete_runs(db, run_ids)


def erase_runs(db: Database, roots: Collection[str], inputs: Collection[str], pins: Collection[str]) -> None:
    """Erase the run trees of `roots`, and all data about the input hashes `inputs` and the pin checksums `pins`."""
    with db.transaction():
        run_ids = _find_tree_runs(db, roots)
        pruned_keys.save_pruned_keys(db, roots)
        evidence.record_erasures(db, [*run_ids.values(), *pins], time_ns() // 1000)
        evidence.erase_evidence(db, run_ids.values(), inputs)
        answers.delete_answers(db, run_ids.values())
        flags.erase_flags(db, run_ids.values(), inputs)
        campaigns.erase_exposures(db, inputs)
        db.execute_many("DELETE FROM readings WHERE subject = ?", [(pin,) for pin in pins])
        _delete_runs(db, run_ids)


def erase_untraceable_text(db: Database, pins: Collection[str]) -> None:
    """Erase judges' reasons and `whip improve` prompts whose run and pin are deleted, as they may quote any input.

    `pins` are the checksums of the remaining pins. Scores are kept, so that a failure cannot be resampled.
    """
    for version in (erased := campaigns.erase_quoting_candidates(db, pins)):
        _drop_version(db, version)
    trials = db.query("SELECT run, pin, version FROM trials")
    traceable = {*pins, *(run for run, pin, version in trials if pin in pins and version not in erased)}
    sql = """SELECT DISTINCT subject, reading FROM readings
        WHERE reading LIKE ? AND NOT EXISTS (SELECT 1 FROM runs WHERE id = subject)"""
    changes = []
    for subject, text in db.query(sql, ('%"reason":%',)):
        if subject not in traceable:
            kept = {name: value for name, value in msgspec.json.decode(text).items() if name != "reason"}
            changes.append((msgspec.json.encode(kept).decode(), subject, text))
    db.execute_many("UPDATE readings SET reading = ? WHERE subject = ? AND reading = ?", changes)
    pruned = "run IS NOT NULL AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.id = flags.run)"
    db.execute(f"UPDATE flags SET evidence = 'its run has been pruned' WHERE {pruned}")


def _drop_version(db: Database, version: str) -> None:
    """Delete the regenerations of `version`, which contain its prompts, and its program unless a run still uses it."""
    sql = "SELECT id FROM runs WHERE version = ? AND mode = 'regen' AND root IS NULL"
    prune_runs(db, [run for (run,) in db.query(sql, (version,))])
    unused = "version = ? AND NOT EXISTS (SELECT 1 FROM runs WHERE edition = editions.id)"
    programs = db.query(f"SELECT program FROM editions WHERE {unused}", (version,))
    db.execute(f"DELETE FROM editions WHERE {unused}", (version,))
    sql = "DELETE FROM programs WHERE hash = ? AND NOT EXISTS (SELECT 1 FROM editions WHERE program = hash)"
    db.execute_many(sql, programs)


def _find_tree_runs(db: Database, roots: Collection[str]) -> dict[int, str]:
    run_ids: dict[int, str] = {}
    root_ids = list(roots)
    for start in range(0, len(root_ids), _PAGE_SIZE):
        page = root_ids[start : start + _PAGE_SIZE]
        for column in ("id", "root"):
            run_ids.update(db.query(f"SELECT n, id FROM runs WHERE {column} IN ({', '.join('?' * len(page))})", page))
    return run_ids


def _delete_runs(db: Database, numbers: Iterable[int]) -> None:
    in_order = [(number,) for number in sorted(numbers)]
    db.execute_many("DELETE FROM log WHERE run = ?", in_order)
    db.execute_many("DELETE FROM runs WHERE n = ?", in_order)
    db.execute("DELETE FROM blob_uses WHERE NOT EXISTS (SELECT 1 FROM runs WHERE n = blob_uses.run)")
    db.execute("DELETE FROM blobs WHERE NOT EXISTS (SELECT 1 FROM blob_uses WHERE blob_uses.hash = blobs.hash)")
