"""Copies a store into an empty one, on either backend, in one transaction that is verified by reading it back."""

from collections.abc import Callable, Iterator
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from whip.errors import StoreError, WhipError
from whip.store import schema
from whip.store.backends.base import Database, escape_nul
from whip.store.schema import TableLayout
from whip.store.store import connect_database, is_url
from whip.store.tables.runs import NOW

_MAX_BATCH_ROWS = 5000
_BATCH_BYTES = 4 * 1024 * 1024

_Rows = list[tuple[Any, ...]]


class Copied(Struct, frozen=True):
    """The result of a store copy. `source` and `target` omit passwords. `tables` maps table names to row counts."""

    source: str
    target: str
    runs: int
    rows: int
    tables: dict[str, int]
    verified: bool = True


def copy_store(source: str, target: str, progress: Callable[[int, int], None] | None = None) -> Copied:
    if not is_url(source) and not Path(source).is_file():
        raise WhipError(f"there is no store at {source}")
    if not is_url(target) and Path(target).is_dir():
        raise WhipError(f"{target} is a directory", "pass the path of the store file")
    tables = schema.get_table_layouts()
    with closing(connect_database(source)) as source_db:
        if not source_db.has_table("meta"):
            raise WhipError(f"there is no store at {source_db.name}")
        schema.prepare_database(source_db)
        _require_idle(source_db)
        with closing(connect_database(target)) as target_db:
            schema.prepare_database(target_db)
            _require_empty(target_db, tables)
            # An empty source may be an alias of the target, and copying it would deadlock.
            counts = (
                _copy_tables(source_db, target_db, tables, progress)
                if _find_nonempty_table(source_db, tables)
                else _count_rows(source_db, tables)
            )
            return Copied(source_db.name, target_db.name, counts["runs"], sum(counts.values()), counts)


def _copy_tables(
    source_db: Database, target_db: Database, tables: list[TableLayout], progress: Callable[[int, int], None] | None
) -> dict[str, int]:
    names = [table.name for table in tables]
    with source_db.transaction(), target_db.transaction():
        source_db.lock_tables(names)
        target_db.lock_tables(names)
        _require_idle(source_db)
        _require_empty(target_db, tables)
        counts, copied_count = _count_rows(source_db, tables), 0
        target_db.execute("DELETE FROM meta")
        for table in tables:
            insert = f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.columns))})"
            written, read_back = sha256(), sha256()
            for rows, content in _iter_batches(source_db, table):
                target_db.execute_many(insert, rows)
                target_db.query("SELECT 1")  # Flush the buffered inserts, to bound memory use.
                written.update(content)
                copied_count += len(rows)
                if progress:
                    progress(copied_count, sum(counts.values()))
            for _, content in _iter_batches(target_db, table):
                read_back.update(content)
            if (
                read_back.digest() != written.digest()
                or _count_rows(target_db, [table])[table.name] != counts[table.name]
            ):
                raise StoreError(
                    f"the table `{table.name}` reads back differently from {target_db.name}; nothing was copied"
                )
            if table.has_serial_key:
                target_db.reset_sequence(table.name, table.key[0])
    return counts


def _iter_batches(db: Database, table: TableLayout) -> Iterator[tuple[_Rows, bytes]]:
    """Yield the rows of `table` in batches, in key order, each batch with a backend-independent encoding."""
    key, key_indexes = ", ".join(table.key), [table.columns.index(column) for column in table.key]
    after = f"WHERE ({key}) > ({', '.join('?' * len(key_indexes))})"
    last: list[Any] = []
    size = 1
    while rows := db.query(f"SELECT * FROM {table.name} {after * bool(last)} ORDER BY {key} LIMIT ?", (*last, size)):
        last = [rows[-1][index] for index in key_indexes]
        plain = ([escape_nul(value) if isinstance(value, str) else value for value in row] for row in rows)
        content = b"".join(map(msgspec.msgpack.encode, plain))
        yield rows, content
        size = max(1, min(size * 4, _MAX_BATCH_ROWS, _BATCH_BYTES * len(rows) // len(content)))


def _count_rows(db: Database, tables: list[TableLayout]) -> dict[str, int]:
    return {table.name: db.query(f"SELECT COUNT(*) FROM {table.name}")[0][0] for table in tables}


def _find_nonempty_table(db: Database, tables: list[TableLayout]) -> str | None:
    return next((t.name for t in tables if t.name != "meta" and db.query(f"SELECT 1 FROM {t.name} LIMIT 1")), None)


def _require_empty(db: Database, tables: list[TableLayout]) -> None:
    if used := _find_nonempty_table(db, tables):
        raise WhipError(f"the store {db.name} is not empty: it has {used}", "copy into a new file or database")


def _require_idle(db: Database) -> None:
    """Raise if a live process owns a run in `db`. The run would continue in both stores and repeat outward effects."""
    for owner, run in db.query(f"SELECT owner, MIN(id) FROM runs WHERE wake_at < {NOW} GROUP BY owner"):
        if db.is_alive(owner):
            raise WhipError(f"a process is still working on run {run} in {db.name}", "stop its workers first")
