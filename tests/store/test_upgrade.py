"""Opening a store of an earlier format adds the tables, columns and indexes that it lacks."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.formats.sample import SAMPLES
from whip.errors import StoreError
from whip.store import schema
from whip.store.store import Store, connect_database, is_url

FORMAT_1_SCRIPT = (SAMPLES / "1/store.sql").read_text()


@pytest.fixture
def old_address(address):
    """Return the address of a store with the schema of the format 1 sample and one program."""
    with closing(sqlite3.connect(":memory:")) as sample:
        sample.executescript(FORMAT_1_SCRIPT)
        rows = sample.execute("SELECT sql FROM sqlite_master WHERE sql NOTNULL ORDER BY name != 'programs', rowid")
        statements = [
            sql.replace("INTEGER PRIMARY KEY", "{serial}").replace("BLOB", "{blob}").replace("WITHOUT ROWID", "")
            for (sql,) in rows
        ]
    statements.sort(key=lambda sql: ("INDEX" in sql, "REFERENCES" in sql))
    with closing(connect_database(address)) as db, db.transaction(exclusive=True):
        db.create_tables(statements)
        db.execute("INSERT INTO meta VALUES ('format', '1')")
        db.execute("INSERT INTO programs VALUES ('hash', 'source')")
    return address


def extend_schema(monkeypatch, *statements):
    current = [
        sql.replace("source TEXT NOT NULL", "source TEXT NOT NULL, title TEXT, icon {blob}")
        if "TABLE programs" in sql
        else sql
        for sql in schema.list_ddl_statements()
    ]
    monkeypatch.setattr(schema, "list_ddl_statements", lambda: [*current, *statements])


def list_indexes(db, address):
    postgres_sql = "SELECT indexname FROM pg_indexes WHERE schemaname = 'whip'"
    return {name for (name,) in db.query(postgres_sql if is_url(address) else "SELECT name FROM sqlite_master")}


def test_upgraded_store_has_current_columns_in_order(old_address, open_store):
    db = open_store(old_address).db

    layouts = schema.get_table_layouts()
    assert [db.list_columns(table.name) for table in layouts] == [table.columns for table in layouts]
    assert db.query("SELECT value FROM meta WHERE name = 'format'") == [(str(schema.FORMAT),)]


def test_concurrent_openers_add_tables_columns_and_indexes(old_address, monkeypatch, open_store):
    extend_schema(
        monkeypatch, "CREATE TABLE extras (n {serial}, data {blob})", "CREATE INDEX by_title ON programs (title)"
    )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: Store(old_address).close(), range(6)))

    db = open_store(old_address).db
    db.execute("UPDATE programs SET icon = ?", (b"\0\xff",))
    assert db.query("SELECT hash, source, title, icon FROM programs") == [("hash", "source", None, b"\0\xff")]
    assert db.list_columns("extras") == ["n", "data"]
    assert "by_title" in list_indexes(db, old_address)


def test_failed_upgrade_changes_nothing(old_address, monkeypatch):
    extend_schema(monkeypatch, "CREATE TABLE extras (n {serial})")
    with closing(connect_database(old_address)) as db:
        db.execute("CREATE INDEX extras ON programs (source)")

        with pytest.raises(StoreError, match="extras"):
            Store(old_address)

        assert db.list_columns("programs") == ["hash", "source"]
        assert db.query("SELECT value FROM meta") == [("1",)]
