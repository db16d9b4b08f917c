"""The table definitions and the store format version."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module

from msgspec import Struct

from whip.errors import WhipError
from whip.store.backends.base import Database
from whip.store.backends.sqlite import Sqlite

FORMAT = 2
"""A later format may add tables, indexes, and nullable columns at the end of a table. `prepare_database` adds them."""

TABLES = (
    "CREATE TABLE meta (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    # A program is source text. An edition is that text with one version of the tools and models.
    "CREATE TABLE programs (hash TEXT PRIMARY KEY, source TEXT NOT NULL)",
    """CREATE TABLE editions (
        id TEXT PRIMARY KEY, program TEXT NOT NULL REFERENCES programs, version TEXT NOT NULL, manifest TEXT NOT NULL,
        models TEXT
    )""",
    # Derived from the log, except `owner` and `wake_at`, which form the work queue.
    """CREATE TABLE runs (
        n {serial}, id TEXT NOT NULL UNIQUE, workflow TEXT NOT NULL, edition TEXT NOT NULL, version TEXT,
        mode TEXT NOT NULL, status TEXT NOT NULL, reason TEXT, started_at BIGINT NOT NULL, ended_at BIGINT,
        input_hash TEXT NOT NULL, root TEXT, scenario TEXT, owner TEXT, wake_at BIGINT
    )""",
    "CREATE INDEX runs_to_wake ON runs (wake_at) WHERE wake_at IS NOT NULL",
    "CREATE INDEX runs_by_root ON runs (root) WHERE root IS NOT NULL",
    # A row holds whole commits, from event `seq` to `last_seq`. The primary key rejects concurrent appends.
    """CREATE TABLE log (
        run BIGINT NOT NULL, seq BIGINT NOT NULL, last_seq BIGINT NOT NULL, data {blob} NOT NULL,
        PRIMARY KEY (run, seq)
    ) {compact}""",
    "CREATE TABLE blobs (hash TEXT PRIMARY KEY, data {blob} NOT NULL)",
    """CREATE TABLE blob_uses (
        hash TEXT NOT NULL REFERENCES blobs, run BIGINT NOT NULL, PRIMARY KEY (hash, run)
    ) {compact}""",
    """CREATE TABLE seats (
        agent TEXT NOT NULL, seat BIGINT NOT NULL, owner TEXT NOT NULL, PRIMARY KEY (agent, seat)
    )""",
)

TABLE_MODULES: tuple[str, ...] = ("evidence", "answers", "releases", "flags", "campaigns", "pruned_keys", "search")
"""The modules of `whip.store.tables` that define their own `TABLES`."""


def list_ddl_statements() -> list[str]:
    """Return the statements that create a new store, in order."""
    modules = [import_module(f"whip.store.tables.{name}") for name in TABLE_MODULES]
    return [*TABLES, *(statement for module in modules for statement in module.TABLES)]


class TableLayout(Struct, frozen=True):
    name: str
    columns: list[str]
    key: list[str]
    has_serial_key: bool
    """Whether its key is a `{serial}`."""


@contextmanager
def _open_reference_schema() -> Iterator[sqlite3.Connection]:
    """Yield an in-memory SQLite database that has the schema of `FORMAT`."""
    with closing(sqlite3.connect(":memory:")) as connection:
        for statement in list_ddl_statements():
            connection.execute(statement.format_map(Sqlite.dialect))
        yield connection


def get_table_layouts() -> list[TableLayout]:
    """Return each table's columns and key, in dependency order."""
    tables = []
    with _open_reference_schema() as connection:
        for (name,) in connection.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid"
        ).fetchall():
            columns = connection.execute("SELECT name FROM pragma_table_info(?)", (name,)).fetchall()
            key = connection.execute(
                "SELECT name, type FROM pragma_table_info(?) WHERE pk ORDER BY pk", (name,)
            ).fetchall()
            has_serial_key = [kind for _, kind in key] == ["INTEGER"]
            tables.append(
                TableLayout(name, [column for (column,) in columns], [column for column, _ in key], has_serial_key)
            )
    return tables


def prepare_database(db: Database) -> None:
    """Create the tables if `db` is empty, or upgrade it to `FORMAT`, in one transaction. Raise if it is newer."""
    if _read_format(db) == FORMAT:
        return
    with db.transaction(exclusive=True):
        version = _read_format(db)  # Another process may have prepared it while this one waited for the lock.
        if version is None:
            db.create_tables(list_ddl_statements())
            db.execute("INSERT INTO meta VALUES ('format', ?)", (str(FORMAT),))
        elif version < FORMAT:
            db.execute_ddl(_list_upgrade_statements(db))
            db.execute("UPDATE meta SET value = ? WHERE name = 'format'", (str(FORMAT),))


def _read_format(db: Database) -> int | None:
    """Return the format of `db`, or None if it is empty. Raise if the format is newer than `FORMAT`."""
    if not db.has_table("meta"):
        return None
    version = int(db.query("SELECT value FROM meta WHERE name = 'format'")[0][0])
    if version > FORMAT:
        raise WhipError(f"the store {db.name} has format {version}, and this whip reads up to {FORMAT}", "upgrade whip")
    return version


def _list_upgrade_statements(db: Database) -> list[str]:
    """Return the statements that add the tables, columns and indexes that `db` lacks."""
    statements = []
    with _open_reference_schema() as reference:
        # Each statement of `list_ddl_statements` creates one row that has SQL.
        objects = reference.execute("SELECT type, name FROM sqlite_master WHERE sql NOTNULL ORDER BY rowid").fetchall()
        for (kind, name), statement in zip(objects, list_ddl_statements(), strict=True):
            if kind == "index":
                statements.append(statement.replace("INDEX", "INDEX IF NOT EXISTS", 1))
            elif existing_columns := db.list_columns(name):
                statements += [
                    f"ALTER TABLE {name} ADD COLUMN {column} {column_type.replace('BLOB', '{blob}')}"
                    for column, column_type in reference.execute("SELECT name, type FROM pragma_table_info(?)", (name,))
                    if column not in existing_columns
                ]
            else:
                statements.append(statement)
    return statements
