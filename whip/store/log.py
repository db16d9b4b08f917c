"""The append-only log: one stream of events per run, numbered from 1."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import batched, groupby
from operator import itemgetter

import msgspec
from msgspec import Struct

from whip.config.redaction import redact_secrets
from whip.errors import StoreError
from whip.history.deduplication import EventDeduplicator
from whip.history.events import Commit, RunStarted
from whip.store.backends.base import Database, Params, Statement
from whip.store.codec import EarlierRowsNeededError, RowEncoder, decode_rows, opens_stream
from whip.store.tables.runs import INSERT_RUN

_RUN = "(SELECT n FROM runs WHERE id = ?)"
_APPEND = f"INSERT INTO log VALUES ({_RUN}, ?, ?, ?)"
_ROWS = f"SELECT seq, last_seq, data FROM log WHERE run = {_RUN} AND seq > ? ORDER BY seq"
_RUNS_PER_QUERY = 500
_USE_BLOB = f"INSERT INTO blob_uses VALUES (?, {_RUN}) ON CONFLICT DO NOTHING"


class Write(Struct):
    """One writer's atomic set of changes. Several can share a transaction."""

    new_runs: list[Params] = []
    rows: list[Params] = []
    blobs: list[tuple[str, str, bytes]] = []
    statements: list[Statement] = []
    notify: bool = False  # Whether to notify other processes that there is work.

    @property
    def is_one_row(self) -> bool:
        return len(self.rows) == 1 and not (self.new_runs or self.blobs or self.statements or self.notify)


class Stream:
    """Appends to one run's log. After a failed write, read the log again and create a new stream."""

    __slots__ = ("_packer", "run", "seq")

    def __init__(
        self, run: str, seq: int = 0, shared_text: Sequence[str] = (), deduplicator: EventDeduplicator | None = None
    ) -> None:
        """`deduplicator` knows the stored events of `run`, so that new events can copy from them."""
        self.run = run
        self.seq = seq
        self._packer = RowEncoder(shared_text, deduplicator or EventDeduplicator())

    def append_commits(self, commits: list[Commit], write: Write) -> None:
        """Add `commits` to `write`, which raises `ConflictError` if another writer has appended after `seq`."""
        blobs: dict[str, bytes] = {}
        first = self.seq + 1
        for commit in commits:
            self.seq += len(commit.events)
        write.rows.append((self.run, first, self.seq, self._packer.encode_row(commits, first - 1, blobs)))
        if blobs:
            write.blobs += [(self.run, name, content) for name, content in blobs.items()]


class DamagedLogError(StoreError):
    def __init__(self, run: str, cause: object) -> None:
        super().__init__(f"the log of run {run} is damaged: {cause}", "restore the store from a backup")


class Log:
    def __init__(self, db: Database) -> None:
        self._db = db

    def write_batch(self, writes: Sequence[Write]) -> None:
        """Store `writes` in one transaction, which is durable on return."""
        db = self._db
        if db.is_local and len(writes) == 1 and writes[0].is_one_row:
            db.execute(_APPEND, writes[0].rows[0])  # The common case for a single run. One statement is atomic.
            return
        with db.transaction():
            if new_runs := [run for write in writes for run in write.new_runs]:
                db.execute_many(INSERT_RUN, redact_secrets(new_runs))
            if rows := [row for write in writes for row in write.rows]:
                db.execute_many(_APPEND, rows)
            if blobs := [blob for write in writes for blob in write.blobs]:
                self._write_blobs(blobs)
            for sql, group in groupby([statement for write in writes for statement in write.statements], itemgetter(0)):
                db.execute_many(sql, redact_secrets([params for _, params in group]))
            if any(write.notify for write in writes):
                db.notify_workers()

    def _write_blobs(self, blobs: list[tuple[str, str, bytes]]) -> None:
        for name, content in {name: content for _, name, content in blobs}.items():
            if not self._db.query("SELECT 1 FROM blobs WHERE hash = ?", (name,)):
                packed = zlib.compress(content, 1)
                self._db.execute("INSERT INTO blobs VALUES (?, ?) ON CONFLICT DO NOTHING", (name, packed))
        self._db.execute_many(_USE_BLOB, [(name, run) for run, name, _ in blobs])

    def read_commits(self, run: str, after: int = 0) -> list[Commit]:
        """Return the commits of `run` after event number `after` (a commit boundary), or [] for an unknown run."""
        return list(self.iter_commits(run, after))

    def iter_commits(self, run: str, after: int = 0, deduplicator: EventDeduplicator | None = None) -> Iterator[Commit]:
        """Yield what `read_commits` returns, decoding a row at a time, and add it to `deduplicator`."""
        rows = self._db.query(_ROWS, (run, after))
        if not (after and rows) or opens_stream(rows[0][2]):
            with suppress(EarlierRowsNeededError):
                yield from self._decode_rows(run, rows, after, deduplicator=deduplicator)
                return
        seq = 0
        for commit in self.iter_commits(run):
            if seq >= after:
                if deduplicator:
                    deduplicator.add_commits([commit], seq)
                yield commit
            seq += len(commit.events)

    def read_logs(self, runs: Sequence[str]) -> dict[str, list[Commit]]:
        """Return the commits of each of `runs`, by run id. Unknown runs and damaged logs are omitted."""
        logs, read_blob = {}, cache(self._read_blob)
        for batch in batched(runs, _RUNS_PER_QUERY, strict=False):
            placeholders = ", ".join("?" * len(batch))
            ids = dict(self._db.query(f"SELECT n, id FROM runs WHERE id IN ({placeholders})", batch))
            # Without the range, PostgreSQL scans the whole log unless its statistics are current.
            condition = f"run BETWEEN ? AND ? AND run IN ({', '.join('?' * len(ids))})"
            sql = f"SELECT run, seq, last_seq, data FROM log WHERE {condition}"
            rows = self._db.query(sql, (min(ids), max(ids), *ids)) if ids else []
            for number, group in groupby(sorted(rows), itemgetter(0)):
                with suppress(DamagedLogError):
                    logs[ids[number]] = list(self._decode_rows(ids[number], [row[1:] for row in group], 0, read_blob))
        return logs

    def _decode_rows(
        self,
        run: str,
        rows: Sequence[Params],
        seq: int,
        read_blob: Callable[[str], bytes] | None = None,
        deduplicator: EventDeduplicator | None = None,
    ) -> Iterator[Commit]:
        try:
            for (first, last, _), (decoded, size) in zip(
                rows, decode_rows([row[2] for row in rows], read_blob or cache(self._read_blob), seq), strict=True
            ):
                if first != seq + 1 or last != seq + sum([len(commit.events) for commit in decoded]):
                    raise DamagedLogError(run, f"events are missing after number {seq}")
                if deduplicator:
                    deduplicator.add_commits(decoded, seq)
                    deduplicator.stored_bytes += size
                seq = last
                yield from decoded
        except (zlib.error, msgspec.DecodeError, ValueError, LookupError) as error:
            raise DamagedLogError(run, f"after event {seq}, {error}") from None

    def read_start_event(self, run: str) -> RunStarted:
        commits = list(self._decode_rows(run, self._db.query(f"{_ROWS} LIMIT 1", (run, 0)), 0))
        if not commits or not isinstance(started := commits[0].events[0], RunStarted):
            raise DamagedLogError(run, "it has no start")
        return started

    def _read_blob(self, name: str) -> bytes:
        rows = self._db.query("SELECT data FROM blobs WHERE hash = ?", (name,))
        if not rows:
            raise LookupError(f"the stored value {name} is missing")
        return zlib.decompress(rows[0][0])
