"""The SQLite backend, in WAL mode with an fsync per transaction."""

import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet, finalize

from whip.errors import StoreError, WhipError
from whip.files import create_private_directory
from whip.store.backends.base import ConflictError, Database, Params, build_disk_full_error

_BUSY_SECONDS = 60.0


class Sqlite(Database):
    dialect: ClassVar[dict[str, str]] = {
        "serial": "INTEGER PRIMARY KEY",
        "blob": "BLOB",
        "compact": "WITHOUT ROWID",
        "skip_locked": "",  # A writer locks the whole file.
    }
    is_local = True

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._owners_directory = path.with_name(f"{path.name}-owners")
        self._path = path.absolute()
        self._owner_locks: dict[Path, int] = {}
        self._lock = threading.RLock()
        self._depth = 0
        self._seen_version = -1
        self._is_closed = False
        try:
            _create_private_file(path)
        except OSError as error:
            raise self._translate_error(error) from None
        _open_databases.add(self)
        finalize(self, _release_owner_locks, self._owner_locks)  # A project need not be closed.
        self.query("SELECT 1")

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        """The connection, which is opened on first use and reopened after a fork."""
        if self._is_closed:
            raise sqlite3.ProgrammingError("it has been closed")
        connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        _use_wal(connection)
        # Without `fullfsync`, a commit on macOS may stay in the drive's cache.
        connection.executescript(
            "PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA foreign_keys=ON; PRAGMA cache_size=-16000"
        )
        return connection

    def _close_connection(self) -> None:
        if not self._depth and (connection := vars(self).pop("_connection", None)):
            connection.close()
            self._seen_version = -1

    def query(self, sql: str, params: Params = ()) -> list[tuple[Any, ...]]:
        with self._lock:
            try:
                return self._connection.execute(sql, params).fetchall()
            except sqlite3.Error as error:
                raise self._translate_error(error) from None

    def execute(self, sql: str, params: Params = ()) -> int:
        with self._lock:
            try:
                return self._connection.execute(sql, params).rowcount
            except sqlite3.Error as error:
                raise self._translate_error(error) from None

    def execute_many(self, sql: str, rows: Iterable[Params]) -> None:
        with self:
            try:
                self._connection.executemany(sql, rows)
            except sqlite3.Error as error:
                raise self._translate_error(error) from None

    def transaction(self, *, exclusive: bool = False) -> AbstractContextManager[object]:
        return self

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if not self._depth:
                # IMMEDIATE, because upgrading a read transaction fails at once instead of waiting for the lock.
                self.execute("BEGIN IMMEDIATE")
        except BaseException:
            self._lock.release()
            raise
        self._depth += 1

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        try:
            if not self._depth and not error_type:
                self.execute("COMMIT")
        finally:
            if not self._depth and self._connection.in_transaction:
                with suppress(sqlite3.Error):
                    self._connection.rollback()
            self._lock.release()

    def list_columns(self, table: str) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM pragma_table_info(?)", (table,))]

    def notify_workers(self) -> None:
        """Do nothing: every commit changes `data_version`, which other processes poll."""

    def poll_notifications(self) -> bool:
        seen, self._seen_version = self._seen_version, int(self.query("PRAGMA data_version")[0][0])
        return seen != self._seen_version

    # An owner is alive while it holds a file lock, which the kernel releases when its process exits. No lease needs
    # renewal, so a slow tool never loses its run, and a killed process's runs can be claimed at once.

    def register_owner(self, owner: str) -> None:
        path = self._owners_directory / owner
        try:
            self._owners_directory.mkdir(0o700, exist_ok=True)
            self._owner_locks[path] = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._owner_locks[path], fcntl.LOCK_EX)
        except OSError as error:
            raise self._translate_error(error) from None

    def is_alive(self, owner: str) -> bool:
        path = self._owners_directory / owner
        try:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                path.unlink()
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def check_integrity(self) -> list[str]:
        with self._lock:
            try:
                return [
                    message for (message,) in self._connection.execute("PRAGMA integrity_check(10)") if message != "ok"
                ]
            except sqlite3.DatabaseError as error:
                return [str(error)]

    def reclaim_space(self) -> None:
        self.execute("VACUUM")
        deadline = time.monotonic() + _BUSY_SECONDS
        # A checkpoint does not wait for another process's checkpoint, which the VACUUM may have triggered.
        while self.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]:
            if time.monotonic() > deadline:
                raise StoreError(f"a reader kept {self.name} from being compacted", "run the same command again")
            time.sleep(0.02)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._close_connection()
            _release_owner_locks(self._owner_locks)

    def _translate_error(self, error: Exception) -> Exception:
        if isinstance(error, sqlite3.IntegrityError):
            return ConflictError(str(error))
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_NOTADB:
            return WhipError(f"{self.name} is not a whip store", "point `store` in whip.toml at another file")
        cause = str(error.strerror if isinstance(error, OSError) else error)
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) or cause == "No space left on device":
            return build_disk_full_error(self.name, cause)
        return StoreError(f"cannot use the store {self.name}: {cause}")


def _use_wal(connection: sqlite3.Connection) -> None:
    # Switching a new file to WAL does not wait for other processes that are doing the same.
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _release_owner_locks(owner_locks: dict[Path, int]) -> None:
    while owner_locks:
        path, descriptor = owner_locks.popitem()
        path.unlink(missing_ok=True)
        os.close(descriptor)


# A connection must not cross a fork. In the child, SQLite would assume that it holds the parent's locks, even on a new
# connection, and another process could then delete the write-ahead log while it is in use.

_open_databases: WeakSet[Sqlite] = WeakSet()
_locked_for_fork: list[Sqlite] = []
_fork_lock = threading.RLock()


def _before_fork() -> None:
    _fork_lock.acquire()
    for db in list(_open_databases):
        db._lock.acquire()
        _locked_for_fork.append(db)
        db._close_connection()


def _after_fork() -> None:
    while _locked_for_fork:
        _locked_for_fork.pop()._lock.release()
    _fork_lock.release()


def _after_fork_in_child() -> None:
    for db in _locked_for_fork:
        db._is_closed = True
        while db._owner_locks:  # Otherwise the parent would appear alive until its child exits.
            os.close(db._owner_locks.popitem()[1])
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


def _create_private_file(path: Path) -> None:
    """Create `path` and its directory with owner-only permissions, and git-ignore `.whip`. Runs contain user data."""
    if path.exists():
        return
    create_private_directory(path.parent)
    # Exclusive, because closing a second descriptor on an open database would drop this process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600))
