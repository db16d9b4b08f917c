"""The database interface. The store's SQL is written once against it, with `?` placeholders."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from whip.errors import DiskFullError

type Params = Sequence[Any]
type Statement = tuple[str, Params]


class ConflictError(Exception):
    """A write violated a constraint, usually because of a concurrent writer. The transaction was rolled back."""


def build_disk_full_error(store: str, cause: str) -> DiskFullError:
    hint = (
        "is the disk full? Nothing acknowledged is lost. Free some space; then `whip worker --until-idle` continues "
        "live runs, and any other command can be run again"
    )
    return DiskFullError(f"cannot write to the store {store}: {cause}", hint)


def escape_nul(text: str) -> str:
    """Replace NUL characters, which PostgreSQL rejects. JSON escapes them, so only free-text reasons are affected."""
    return text.replace("\0", "␀")


class Database(ABC):
    """A thread-safe connection. Every failure raises `ConflictError` or `StoreError`."""

    dialect: ClassVar[dict[str, str]]
    """The backend's SQL for the placeholders `{serial}` (auto-increment key), `{blob}`, `{compact}` (suffix of a table
    that is read only by primary key) and `{skip_locked}` (suffix of a SELECT whose rows will be claimed)."""

    is_local: ClassVar[bool]
    """Whether calls are fast enough to run directly on an event loop that whip owns."""

    name: str
    """The store's address without its password, for messages."""

    after_failed_write: Callable[[str], None] | None = None
    """Called with each registered owner when the database is writable again after a failed write."""

    @abstractmethod
    def query(self, sql: str, params: Params = ()) -> list[tuple[Any, ...]]: ...

    @abstractmethod
    def execute(self, sql: str, params: Params = ()) -> int:
        """Execute `sql` and return the number of changed rows. Outside a transaction, it commits at once."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Iterable[Params]) -> None:
        """Execute `sql` for each of `rows`. It may be buffered, so a later call can raise its `ConflictError`."""

    @abstractmethod
    def transaction(self, *, exclusive: bool = False) -> AbstractContextManager[object]:
        """Return a transaction that is durable on exit. A nested transaction joins the outer one.

        `exclusive` transactions are serialized, so what one reads is still current when it writes.
        """

    @abstractmethod
    def list_columns(self, table: str) -> list[str]:
        """Return the column names of `table` in order, or an empty list if it does not exist."""

    def has_table(self, table: str) -> bool:
        return bool(self.list_columns(table))

    def create_tables(self, statements: Iterable[str]) -> None:
        """Initialize an empty database: create the backend's own tables, then execute the DDL `statements`."""
        self.execute_ddl(statements)

    def execute_ddl(self, statements: Iterable[str]) -> None:
        """Execute `statements`, which may contain `dialect` placeholders. Call this within an exclusive transaction."""
        for statement in statements:
            self.execute(statement.format_map(self.dialect))

    def lock_tables(self, tables: Sequence[str]) -> None:  # noqa: B027 (a SQLite transaction locks all tables)
        """Block other writers of `tables` until the transaction ends."""

    def reset_sequence(self, table: str, column: str) -> None:  # noqa: B027 (automatic in SQLite)
        """Set the sequence of a `{serial}` column to its highest value, after inserts with explicit keys."""

    @abstractmethod
    def notify_workers(self) -> None:
        """Notify other processes, when the transaction commits, that there is work."""

    @abstractmethod
    def poll_notifications(self) -> bool:
        """Return whether another process may have sent a notification since the last call. Never blocks."""

    @abstractmethod
    def register_owner(self, owner: str) -> None:
        """Mark `owner` as alive until `close` is called or this process exits."""

    @abstractmethod
    def is_alive(self, owner: str) -> bool: ...

    def shorten_reconnect_timeout(self) -> None:  # noqa: B027 (SQLite never reconnects)
        """Shorten the reconnect timeout until the server next responds. Safe to call from a signal handler."""

    def check_integrity(self) -> list[str]:
        """Return the errors that the database's own integrity check reports."""
        return []

    @abstractmethod
    def reclaim_space(self) -> None:
        """Compact the database, so that its files contain no data from deleted rows."""

    def reuse_space(self) -> None:
        """Make deleted rows' space reusable. On PostgreSQL this does not rewrite files or block other processes."""
        self.reclaim_space()

    @abstractmethod
    def close(self) -> None: ...
