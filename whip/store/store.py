"""Opens a store from a file path or a PostgreSQL URL."""

import threading
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from whip.errors import StoreError, WhipError, format_install_hint
from whip.store import schema
from whip.store.backends.base import Database
from whip.store.backends.sqlite import Sqlite
from whip.store.log import Log
from whip.store.tables.runs import RunTable


class StoredEdition(Struct, frozen=True):
    """A program's source with one version of its tools and models. `source` and `manifest` are JSON."""

    id: str
    program: str
    version: str
    source: str
    manifest: str
    models: str | None = None
    """The ids of the models that it calls, as a JSON array. None in a row written under format 1."""


class Store:
    def __init__(self, address: str, on_connect: Callable[[Database], None] = lambda _: None) -> None:
        """`address` is a file's path or a `postgresql://` URL."""
        self.db = connect_database(address)
        on_connect(self.db)
        try:
            schema.prepare_database(self.db)
        except BaseException:
            self.db.close()
            raise
        self.log = Log(self.db)
        self.runs = RunTable(self.db)
        self.index_lock = threading.Lock()
        """Held while runs are indexed for search, so that concurrent searches do not index the same runs."""
        self.db.after_failed_write = self._release_owner

    def _release_owner(self, owner: str) -> None:
        """Release the runs and agent slots of `owner`, which would otherwise stay claimed after a failed write."""
        self.runs.release_claims(owner)
        self.db.execute("DELETE FROM seats WHERE owner = ?", (owner,))
        self.db.notify_workers()

    def close(self) -> None:
        self.db.close()

    def has_edition(self, edition: str) -> bool:
        return bool(self.db.query("SELECT 1 FROM editions WHERE id = ?", (edition,)))

    def find_manifest(self, version: str) -> str | None:
        """Return the JSON manifest of a stored program of `version`, or None if the store has none."""
        rows = self.db.query("SELECT manifest FROM editions WHERE version = ? LIMIT 1", (version,))
        return rows[0][0] if rows else None

    def add_edition(self, edition: StoredEdition) -> None:
        with self.db.transaction():
            add = "INSERT INTO {} ON CONFLICT DO NOTHING".format
            self.db.execute(add("programs VALUES (?, ?)"), (edition.program, edition.source))
            self.db.execute(
                add("editions VALUES (?, ?, ?, ?, ?)"),
                (edition.id, edition.program, edition.version, edition.manifest, edition.models),
            )

    def get_edition(self, get_edition: str) -> StoredEdition:
        sql = """SELECT id, program, version, source, manifest, models
            FROM editions JOIN programs ON hash = program WHERE id = ?"""
        for row in self.db.query(sql, (get_edition,)):
            return StoredEdition(*row)
        raise StoreError(f"the store has lost the program {get_edition}", "restore the store from a backup")


def is_url(address: str) -> bool:
    return address.startswith("postgresql://")


def connect_database(address: str) -> Database:
    if not is_url(address):
        return Sqlite(Path(address))
    try:
        from whip.store.backends.postgres import Postgres
    except ImportError:
        raise WhipError("a store on PostgreSQL needs psycopg", format_install_hint("postgres")) from None
    return Postgres(address)
