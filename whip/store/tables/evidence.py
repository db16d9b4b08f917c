"""The tables of regenerations and their readings, the sample orders of `settle`, and the scores of live runs.

Write functions return statements, so that they can share a transaction with log writes.
"""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct, structs

from whip.store.backends.base import Database, Statement

TABLES = (
    "CREATE TABLE attempts (version TEXT NOT NULL, attempt BIGINT NOT NULL, PRIMARY KEY (version, attempt))",
    """CREATE TABLE trials (
        version TEXT NOT NULL, attempt BIGINT NOT NULL, pin TEXT NOT NULL, roll BIGINT NOT NULL, run TEXT NOT NULL,
        scenario TEXT NOT NULL, input_hash TEXT NOT NULL, sealed BIGINT NOT NULL, plan TEXT NOT NULL,
        status TEXT NOT NULL, reads TEXT NOT NULL, measures TEXT NOT NULL, recorded TEXT NOT NULL,
        made_at BIGINT NOT NULL, pruned BIGINT NOT NULL, workflow TEXT, input_key TEXT, output TEXT,
        PRIMARY KEY (version, attempt, pin, run)
    ) {compact}""",
    "CREATE INDEX trials_by_pin ON trials (pin)",
    # `subject` is a regeneration's run id or, for a recording, its pin's checksum.
    """CREATE TABLE readings (
        subject TEXT NOT NULL, gauge TEXT NOT NULL, judge TEXT NOT NULL, label TEXT NOT NULL, files TEXT NOT NULL,
        reading TEXT NOT NULL, made_at BIGINT NOT NULL, PRIMARY KEY (subject, gauge, judge, label, files)
    ) {compact}""",
    """CREATE TABLE ledgers (
        id TEXT PRIMARY KEY, workflow TEXT NOT NULL, gauge TEXT NOT NULL, version TEXT NOT NULL,
        attempt BIGINT NOT NULL, sealed BIGINT NOT NULL, tries BIGINT NOT NULL, counted BIGINT NOT NULL,
        known TEXT, standing TEXT, audited BIGINT
    )""",
    """CREATE TABLE draws (
        ledger TEXT NOT NULL, input_hash TEXT NOT NULL, place BIGINT NOT NULL, owed BIGINT NOT NULL,
        PRIMARY KEY (ledger, input_hash)
    ) {compact}""",
    # `panel` identifies the judges that scored the run. It is empty while the run awaits rescoring.
    """CREATE TABLE live_runs (
        run BIGINT NOT NULL, panel TEXT NOT NULL, expected TEXT, latency DOUBLE PRECISION, tokens DOUBLE PRECISION,
        spend DOUBLE PRECISION, cache_hit DOUBLE PRECISION, fixture BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (run)
    ) {compact}""",
    # `reason` is separate from `reading` so that equal readings can be grouped.
    """CREATE TABLE live_readings (
        run BIGINT NOT NULL, gauge TEXT NOT NULL, judge TEXT NOT NULL, reading TEXT NOT NULL, reason TEXT NOT NULL,
        PRIMARY KEY (run, gauge)
    ) {compact}""",
    # The runs and pin checksums that `forget` erased, so that a judge that was still running stores no reason.
    "CREATE TABLE erasures (subject TEXT PRIMARY KEY, erased_at BIGINT NOT NULL) {compact}",
    """CREATE TABLE drift_acknowledgements (
        version TEXT NOT NULL, gauge TEXT NOT NULL, made_at BIGINT NOT NULL, PRIMARY KEY (version, gauge, made_at)
    )""",
)

_CHUNK_SIZE = 500
_RUN = "(SELECT n FROM runs WHERE id = ?)"


class RegenerationRecord(Struct, gc=False):
    """A row of `trials`: one regeneration of one pin under one version. It outlives the pin and the run's log."""

    version: str
    attempt: int
    pin: str
    """The checksum of the pin's recording."""
    roll: int
    """The number of earlier regenerations of the pin."""
    run: str
    scenario: str
    input_hash: str
    sealed: int
    plan: str
    status: str
    reads: str
    measures: str
    recorded: str
    """The metrics of the recording, or empty if the recorded run had not finished."""
    made_at: int
    pruned: int = 0
    workflow: str | None = None
    input_key: str | None = None
    """The pin's `input_key`. This and `workflow` are None in a row written under format 1."""
    output: str | None = None
    """The hash that human verdicts are bound to. None until an audit needs it."""


class StoredReading(Struct, gc=False):
    subject: str
    gauge: str
    judge: str
    label: str
    files: str
    reading: str
    made_at: int


class StoredSampleOrder(Struct):
    id: str
    workflow: str
    gauge: str
    version: str
    attempt: int
    sealed: int
    tries: int = 1
    """The number of samplings. It increases when files that the tools read change, which forces a resample."""
    counted: int = 0
    """The number of samples that the last `settle` counted."""
    known: str | None = None
    """The pins that existed when the current verdict was reached, if there is one."""
    standing: str | None = None
    audited: int | None = None


class StoredSample(Struct, gc=False):
    input_key: str
    place: int
    owed: int = 0
    """Whether the input was pinned after a verdict, and so must be counted before the next verdict."""


def _build_insert(table: str, row: type[Struct], on_conflict: str) -> str:
    return f"INSERT INTO {table} VALUES ({', '.join('?' * len(row.__struct_fields__))}) ON CONFLICT {on_conflict}"


def _build_update_clause(*columns: str) -> str:
    return "DO UPDATE SET " + ", ".join(f"{column} = excluded.{column}" for column in columns)


_SAVE_REGENERATION = _build_insert(
    "trials",
    RegenerationRecord,
    f"(version, attempt, pin, run) {_build_update_clause('status', 'reads', 'measures', 'made_at', 'output')}",
)
_SAVE_READING = f"""INSERT INTO readings SELECT {", ".join("?" * len(StoredReading.__struct_fields__))}
    WHERE NOT EXISTS (SELECT 1 FROM erasures WHERE subject IN (?, ?) AND erased_at >= ?) ON CONFLICT DO NOTHING"""
_SAVE_SAMPLE_ORDER = _build_insert(
    "ledgers", StoredSampleOrder, f"(id) {_build_update_clause('tries', 'counted', 'known', 'standing')}"
)


def _intern_strings(row: Sequence[Any]) -> list[Any]:
    """Return `row` with shared strings. Most of its columns are equal in all rows of a large corpus."""
    return [sys.intern(value) if type(value) is str else value for value in row]


def _iter_chunks(values: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield `values` in chunks, each as (placeholder list `(?, ?, …)`, chunk)."""
    items = list(values)
    for start in range(0, len(items), _CHUNK_SIZE):
        chunk = items[start : start + _CHUNK_SIZE]
        yield f"({', '.join('?' * len(chunk))})", chunk


# Experiments


def get_attempt(db: Database, version: str) -> int:
    return db.query("SELECT MAX(attempt) FROM attempts WHERE version = ?", (version,))[0][0] or 1


def start_attempt(db: Database, version: str, attempt: int) -> None:
    db.execute("INSERT INTO attempts VALUES (?, ?) ON CONFLICT DO NOTHING", (version, attempt))


def list_regeneration_records(db: Database, version: str, attempt: int) -> list[RegenerationRecord]:
    """Return the regeneration records of `version` and `attempt`, oldest first for each pin."""
    sql = "SELECT * FROM trials WHERE version = ? AND attempt = ? ORDER BY roll, made_at"
    return [RegenerationRecord(*_intern_strings(row)) for row in db.query(sql, (version, attempt))]


def list_pin_regeneration_records(db: Database, checksum: str) -> list[RegenerationRecord]:
    """Return the regeneration records of the pin with `checksum` under all versions, oldest first."""
    sql = "SELECT * FROM trials WHERE pin = ? ORDER BY made_at"
    return [RegenerationRecord(*row) for row in db.query(sql, (checksum,))]


def list_regenerated_pins(db: Database) -> list[str]:
    """Return the checksum of each pin that has a regeneration under any version."""
    return [checksum for (checksum,) in db.query("SELECT DISTINCT pin FROM trials")]


def iter_pin_regenerations(db: Database, checksums: Iterable[str]) -> Iterator[tuple[Any, ...]]:
    """Yield (run id, checksum, name, workflow, input hash, input key, sealed) for the regenerations of `checksums`."""
    sql = """SELECT run, pin, trials.scenario, COALESCE(trials.workflow, runs.workflow), trials.input_hash, input_key,
        sealed FROM trials LEFT JOIN runs ON runs.id = run WHERE pin IN {} ORDER BY made_at DESC"""
    for placeholders, chunk in _iter_chunks(checksums):
        yield from db.query(sql.format(placeholders), chunk)


def list_used_versions(db: Database) -> list[tuple[str, str | None, str]]:
    """Return the distinct (workflow, version, edition) of live runs and regenerations, most recently used first."""
    return db.query(
        """SELECT workflow, version, edition FROM runs WHERE root IS NULL AND mode IN ('live', 'regen')
        GROUP BY workflow, version, edition ORDER BY MAX(n) DESC"""
    )


def save_regeneration_record(record: RegenerationRecord) -> Statement:
    return _SAVE_REGENERATION, structs.astuple(record)


def update_pin_input(db: Database, pin: str, input_hash: str, input_key: str) -> None:
    """Attribute the regenerations of the checksum `pin` to the input of its redacted replacement."""
    db.execute("UPDATE trials SET input_hash = ?, input_key = ? WHERE pin = ?", (input_hash, input_key, pin))


def iter_readings(db: Database, subjects: Iterable[str]) -> Iterator[StoredReading]:
    """Yield the readings of `subjects`, oldest first for each subject."""
    for placeholders, chunk in _iter_chunks(subjects):
        for row in db.query(f"SELECT * FROM readings WHERE subject IN {placeholders} ORDER BY made_at", chunk):
            yield StoredReading(*_intern_strings(row))


def save_reading(reading: StoredReading, pin: str, since: int) -> Statement:
    """Return the statement that stores `reading`, unless its subject or the checksum `pin` was erased after `since`."""
    return _SAVE_READING, (*structs.astuple(reading), reading.subject, pin, since)


def list_sample_orders(db: Database, condition: str = "1 = 1", params: Sequence[Any] = ()) -> list[StoredSampleOrder]:
    sql = f"SELECT * FROM ledgers WHERE {condition} ORDER BY attempt, sealed"
    return [StoredSampleOrder(*row) for row in db.query(sql, params)]


def list_version_sample_orders(db: Database, version: str) -> list[StoredSampleOrder]:
    return list_sample_orders(db, "version = ?", (version,))


def count_tries(db: Database, order: StoredSampleOrder) -> tuple[int, int]:
    """Return how many versions `settle` has tested on the workflow and gauge of `order`, and their total tries.

    Only sample orders with the same `sealed` and `audited` settings count.
    """
    sql = """SELECT COUNT(DISTINCT version), SUM(tries) FROM ledgers
        WHERE workflow = ? AND gauge = ? AND sealed = ? AND COALESCE(audited, 0) = ?"""
    versions, tries = db.query(sql, (order.workflow, order.gauge, order.sealed, order.audited or 0))[0]
    return versions, int(tries or 0)


def save_sample_order(ledger: StoredSampleOrder) -> Statement:
    return _SAVE_SAMPLE_ORDER, structs.astuple(ledger)


def list_samples(db: Database, ledger: str) -> list[StoredSample]:
    sql = "SELECT input_hash, place, owed FROM draws WHERE ledger = ? ORDER BY place, input_hash"
    return [StoredSample(*row) for row in db.query(sql, (ledger,))]


def save_sample(ledger: str, sample: StoredSample) -> Statement:
    sql = f"INSERT INTO draws VALUES (?, ?, ?, ?) ON CONFLICT (ledger, input_hash) {_build_update_clause('owed')}"
    return sql, (ledger, *structs.astuple(sample))


def delete_samples(ledger: str, first_index: int) -> Statement:
    """Return the statement that deletes speculative samples from `first_index` on, which the verdict did not use."""
    return "DELETE FROM draws WHERE ledger = ? AND place >= ?", (ledger, first_index)


# Live runs

_MEASURES = ("latency", "tokens", "spend", "cache_hit", "fixture")
_SCORED = f"""INSERT INTO live_runs (run, panel, expected, {", ".join(_MEASURES)})
    SELECT n, ?, ?, ?, ?, ?, ?, ? FROM runs WHERE id = ? ON CONFLICT (run) {_build_update_clause(*_MEASURES)},
    panel = CASE WHEN COALESCE(live_runs.expected, '') = COALESCE(excluded.expected, '')
    THEN excluded.panel ELSE '' END"""
_SAVE_LIVE_READING = f"""INSERT INTO live_readings SELECT n, ?, ?, ?, ? FROM runs WHERE id = ?
    ON CONFLICT (run, gauge) {_build_update_clause("judge", "reading", "reason")}"""
_IS_SCORABLE = "mode = 'live' AND root IS NULL AND status IN ('completed', 'failed', 'waiting')"
_LIVE = "live_readings JOIN runs ON n = run"


def save_live_run(run: str, panel: str, measures: Sequence[float | None], expected: str) -> Statement:
    """Return the statement that stores the metrics `measures` of the live `run`, scored with the gauge set id `panel`.

    If the run's label differs from `expected`, the label that it was scored with, the run awaits rescoring.
    """
    return _SCORED, (panel, expected or None, *measures, run)


def save_live_reading(run: str, gauge: str, judge: str, reading: str, reason: str) -> Statement:
    return _SAVE_LIVE_READING, (gauge, judge, reading, reason, run)


def drop_live_reading(run: str, gauge: str) -> Statement:
    return f"DELETE FROM live_readings WHERE run = {_RUN} AND gauge = ?", (run, gauge)


def save_live_label(run: str, expected: str) -> Statement:
    sql = f"""INSERT INTO live_runs (run, panel, expected) SELECT n, '', ? FROM runs WHERE id = ?
        ON CONFLICT (run) {_build_update_clause("panel", "expected")}
        WHERE COALESCE(live_runs.expected, '') <> excluded.expected"""
    return sql, (expected, run)


def get_live_labels(db: Database, runs: Iterable[str]) -> dict[str, str]:
    sql = "SELECT id, expected FROM runs JOIN live_runs ON run = n WHERE expected IS NOT NULL AND id IN {}"
    return {
        run: label
        for placeholders, chunk in _iter_chunks(runs)
        for run, label in db.query(sql.format(placeholders), chunk)
    }


def list_used_gauge_sets(db: Database) -> list[tuple[str, str | None, str, bool]]:
    """Return the distinct (edition, version, gauge set id or '', has ended) of finished or waiting live runs."""
    sql = f"""SELECT DISTINCT edition, version, COALESCE(panel, ''), status = 'waiting'
        FROM runs LEFT JOIN live_runs ON run = n WHERE {_IS_SCORABLE}"""
    return [(edition, version, panel, not waiting) for edition, version, panel, waiting in db.query(sql)]


def list_runs_scored_by(db: Database, edition: str, version: str | None, panel: str, ended: bool) -> list[str]:
    sql = f"""SELECT id FROM runs LEFT JOIN live_runs ON run = n WHERE {_IS_SCORABLE} AND edition = ?
        AND COALESCE(version, '') = ? AND COALESCE(panel, '') = ? AND status {"<>" if ended else "="} 'waiting'"""
    return [run for (run,) in db.query(sql, (edition, version or "", panel))]


def list_readings_with_reads(db: Database) -> list[str]:
    """Return the distinct JSON values of `live_readings.reading` that record files opened by their judge."""
    sql = "SELECT DISTINCT reading FROM live_readings WHERE reading LIKE ?"
    return [reading for (reading,) in db.query(sql, ('%"reads":{%',))]


def iter_runs_with_readings(db: Database, readings: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (run id, gauge) for each live reading that is in `readings`."""
    for placeholders, chunk in _iter_chunks(readings):
        yield from db.query(f"SELECT id, gauge FROM {_LIVE} WHERE reading IN {placeholders}", chunk)


def list_recent_runs(db: Database, limit: int) -> list[tuple[str, str, str | None]]:
    """Return the (id, edition, version) of the `limit` newest scored live runs."""
    sql = "SELECT id, edition, version FROM live_runs JOIN runs ON n = run WHERE latency >= 0 ORDER BY run DESC LIMIT ?"
    return db.query(sql, (limit,))


def iter_live_readings(db: Database, runs: Iterable[str]) -> Iterator[tuple[str, str, str, str, str]]:
    """Yield (run id, gauge, judge, reading, reason) for each live reading of `runs`."""
    for placeholders, chunk in _iter_chunks(runs):
        yield from db.query(
            f"SELECT id, gauge, judge, reading, live_readings.reason FROM {_LIVE} WHERE id IN {placeholders}", chunk
        )


def count_live_readings(db: Database) -> list[tuple[str, str | None, str, str, str, int, str]]:
    """Return (workflow, version, gauge, judge, reading, run count, one reason) for each distinct live reading."""
    columns = "workflow, version, gauge, judge, reading"
    return db.query(f"SELECT {columns}, COUNT(*), MAX(live_readings.reason) FROM {_LIVE} GROUP BY {columns}")


def sum_live_metrics(db: Database) -> list[tuple[Any, ...]]:
    """Return a row per (workflow, version, uses fixture model), ending in the count and sum of each live metric."""
    sums = ", ".join(f"COUNT({name}), SUM({name})" for name in _MEASURES[:-1])
    columns = "workflow, version, fixture"
    return db.query(f"SELECT {columns}, {sums} FROM live_runs JOIN runs ON n = run GROUP BY {columns}")


def list_gauge_readings(db: Database, gauge: str) -> list[tuple[str, str, str | None, str]]:
    """Return (run id, workflow, version, reading) for each live reading of `gauge`, oldest first."""
    return db.query(f"SELECT id, workflow, version, reading FROM {_LIVE} WHERE gauge = ? ORDER BY n", (gauge,))


def get_live_series(db: Database, gauge: str, version: str, since: int) -> list[tuple[int, int, str, str]]:
    """Return (start time, run number, judge, reading) for `gauge` under `version` from `since`, by start time."""
    sql = f"SELECT started_at, n, judge, reading FROM {_LIVE} WHERE gauge = ? AND version = ? AND started_at >= ?"
    return sorted(db.query(sql, (gauge, version, since)))  # The rows are almost sorted, so this takes linear time.


def get_run_id(db: Database, number: int) -> str:
    return str(db.query("SELECT id FROM runs WHERE n = ?", (number,))[0][0])


def get_acknowledgement_time(db: Database, version: str, gauge: str) -> int:
    sql = "SELECT MAX(made_at) FROM drift_acknowledgements WHERE version = ? AND gauge = ?"
    return db.query(sql, (version, gauge))[0][0] or 0


def acknowledge_drift(version: str, gauge: str, at: int) -> Statement:
    return "INSERT INTO drift_acknowledgements VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (version, gauge, at)


# Deleting. Call these before the runs themselves are deleted, in the same transaction.


def record_erasures(db: Database, subjects: Iterable[str], at: int) -> None:
    sql = f"INSERT INTO erasures VALUES (?, ?) ON CONFLICT (subject) {_build_update_clause('erased_at')}"
    db.execute_many(sql, [(subject, at) for subject in subjects])


def erase_evidence(db: Database, run_ids: Collection[str], input_hashes: Collection[str]) -> None:
    """Delete all evidence about `run_ids`, and about every pin whose input is in `input_hashes`."""
    with db.transaction():
        _delete_live_scores(db, run_ids)
        for column, values in (("run", run_ids), ("input_hash", input_hashes)):
            for placeholders, chunk in _iter_chunks(values):
                matching = f"FROM trials WHERE {column} IN {placeholders}"
                db.execute(f"DELETE FROM readings WHERE subject IN (SELECT run {matching})", chunk)
                db.execute(f"DELETE FROM readings WHERE subject IN (SELECT pin {matching})", chunk)
                for key_column in ("input_hash", "input_key"):
                    db.execute(f"DELETE FROM draws WHERE input_hash IN (SELECT {key_column} {matching})", chunk)
                db.execute(f"DELETE {matching}", chunk)
        for placeholders, chunk in _iter_chunks(input_hashes):
            db.execute(f"DELETE FROM draws WHERE input_hash IN {placeholders}", chunk)


def prune_evidence(db: Database, run_ids: Collection[str]) -> None:
    """Delete the live scores of `run_ids`. Regeneration records stay, so that a failure cannot be resampled."""
    with db.transaction():
        _delete_live_scores(db, run_ids)
        pruned_ids = set(run_ids)
        keys = db.query("SELECT version, attempt, pin, run FROM trials WHERE pruned = 0")
        db.execute_many(
            "UPDATE trials SET pruned = 1 WHERE version = ? AND attempt = ? AND pin = ? AND run = ?",
            [key for key in keys if key[-1] in pruned_ids],
        )


def _delete_live_scores(db: Database, run_ids: Collection[str]) -> None:
    for table in ("live_readings", "live_runs"):
        db.execute_many(f"DELETE FROM {table} WHERE run = {_RUN}", [(run,) for run in run_ids])
