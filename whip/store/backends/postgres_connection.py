"""A pipelined PostgreSQL connection that sends many statements per round trip and never exposes its password."""

import re
import select
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import psycopg
from psycopg import pq
from psycopg.abc import Buffer
from psycopg.adapt import Loader, Transformer
from psycopg.conninfo import conninfo_to_dict

from whip.config.postgres_url import build_invalid_url_error, parse_postgres_url
from whip.errors import StoreError, WhipError
from whip.store.backends.base import Params, Statement, escape_nul

_DEFAULTS = {
    "connect_timeout": "5",
    # Without keepalives, a connection to an unreachable host would block for hours.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
}
_SETTINGS = {
    "default_transaction_isolation": "read committed",
    "idle_in_transaction_session_timeout": "60s",  # A frozen process must not keep its locks.
    "extra_float_digits": "3",
    # The store's SQL is written for its indexes regardless of statistics, and is too simple to benefit from JIT.
    "enable_seqscan": "off",
    "random_page_cost": "1.1",
    "jit": "off",
}
_SEARCH_PATH_OPTION = re.compile(r"(?:-c\s*|--)search_path=((?:\\.|\S)+)")
BEGIN: Statement = ("BEGIN ISOLATION LEVEL READ COMMITTED", ())
COMMIT: Statement = ("COMMIT", ())
_POOLED_POLL_SECONDS = 0.1
PLAN_SECONDS = 1.0
"""How long query plans are cached. The server would keep a small table's plan until it next analyzes the table."""
_MAX_PREPARED = 256
_MAX_PREPARED_PARAMETERS = 32  # More parameters indicate an IN list, whose length varies between calls.
_OK = (pq.ExecStatus.COMMAND_OK, pq.ExecStatus.TUPLES_OK)


class DisconnectedError(Exception):
    """The connection failed. The last statements may or may not have executed."""


class StatementError(Exception):
    """The server rejected a statement and skipped the rest of the pipeline."""

    def __init__(self, error: psycopg.Error) -> None:
        super().__init__(error.diag.message_primary)
        self.code = error.sqlstate or ""
        self.table = error.diag.table_name


class QueryResult(NamedTuple):
    rows: list[tuple[Any, ...]]
    changed: int

    def __hash__(self) -> int:
        return hash((self.changed, *self.rows))


class PostgresAddress:
    """The connection options parsed from a URL. `name` is the URL without credentials."""

    def __init__(self, url: str) -> None:
        user, password, location, query = parse_postgres_url(url)
        login = {name: value for name, value in (("user", user), ("password", password)) if value}
        try:
            url_options = conninfo_to_dict(f"postgresql://{location}{query.replace('@', '%40')}")
        except psycopg.Error, ValueError:  # Its message may quote any part of the URL.
            raise build_invalid_url_error() from None
        self.options: dict[str, Any] = {**_DEFAULTS, **login, **url_options}
        self.search_path = "whip"
        # A pooler rejects or ignores startup options, so `search_path` is applied with the other settings.
        if matches := _SEARCH_PATH_OPTION.findall(self.options.get("options", "")):
            self.search_path = re.sub(r"\\(.)", r"\1", matches[-1])
            self.options["options"] = _SEARCH_PATH_OPTION.sub("", self.options["options"]).strip() or None
        host, port, database = (self.options.get(part, "") for part in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{':' * bool(port)}{port}/{database}"


class PipelinedConnection:
    """A connection for one thread at a time. After `DisconnectedError`, the next call reconnects.

    Behind a pooler, each transaction may run in a different server session that other clients share. The connection
    then keeps no session state: its settings are local to each transaction, and it neither prepares nor listens.
    """

    def __init__(self, address: PostgresAddress, label: str) -> None:
        """`label` is the connection's `application_name` on the server, unless it is pooled."""
        self._address = address
        self._label = label
        self._connection: psycopg.Connection[Any] | None = None
        self._prepared: dict[str, bytes] = {}
        self._numbers = count()
        self._is_listening = False
        self._planned_at = self._polled_at = time.monotonic()
        self.is_pooled = False
        """Whether the most recent connection was to a pooler."""

    def send_statements(self, statements: Sequence[Statement]) -> list[QueryResult]:
        connection = self._connection or self._open_connection()
        try:
            is_idle = connection.pgconn.transaction_status == pq.TransactionStatus.IDLE
            if is_idle and self.is_pooled:
                return self._run_with_local_settings(connection, statements)
            if is_idle and time.monotonic() > self._planned_at + PLAN_SECONDS:
                self._planned_at = time.monotonic()
                self._run_pipeline(connection, [("DISCARD PLANS", ())])
            return self._run_pipeline(connection, statements)
        except StatementError:
            raise
        except BaseException as error:  # After any interruption, the protocol state is unknown.
            self.close()
            if isinstance(error, psycopg.OperationalError):
                raise DisconnectedError(_get_first_line(error)) from None
            raise

    def _run_with_local_settings(
        self, connection: psycopg.Connection[Any], statements: Sequence[Statement]
    ) -> list[QueryResult]:
        """Run `statements` in a transaction that has the store's settings: their own, or else one around them."""
        if statements[0][0].startswith("VACUUM"):  # It cannot run in a transaction.
            return self._run_pipeline(connection, statements)
        opening = [BEGIN, _build_settings_statement(self._address.search_path, is_local=True)]
        if statements[0] == BEGIN:
            return self._run_pipeline(connection, [*opening, *statements[1:]])[1:]
        try:
            return self._run_pipeline(connection, [*opening, *statements, COMMIT])[2:-1]
        except StatementError:
            self.roll_back()
            raise

    def roll_back(self) -> None:
        if self._connection and self._connection.pgconn.transaction_status != pq.TransactionStatus.IDLE:
            try:
                self.send_statements([("ROLLBACK", ())])
            except DisconnectedError, StatementError:
                self.close()

    def poll_channel(self, channel: str) -> bool:
        """Return whether a notification on `channel` has arrived or may have been missed."""
        if self.is_pooled:
            if is_due := time.monotonic() > self._polled_at + _POOLED_POLL_SECONDS:
                self._polled_at = time.monotonic()
            return is_due
        if self._connection is None or not self._is_listening:
            self.send_statements([(f"LISTEN {channel}", ())])
            self._is_listening = True
            return True
        pgconn = self._connection.pgconn
        try:
            pgconn.consume_input()
        except psycopg.OperationalError:
            self.close()
            return True
        return bool(list(iter(pgconn.notifies, None)))

    def get_socket(self) -> int | None:
        return self._connection.pgconn.socket if self._connection else None

    def close(self) -> None:
        connection, self._connection, self._prepared, self._is_listening = self._connection, None, {}, False
        if connection:
            connection.close()

    def _open_connection(self) -> psycopg.Connection[Any]:
        options = {**self._address.options, "client_encoding": "UTF8"}
        try:
            self._connection = connection = psycopg.connect(autocommit=True, **options)
        except psycopg.OperationalError as error:
            raise DisconnectedError(_get_first_line(error)) from None
        except (psycopg.Error, UnicodeError) as error:
            raise WhipError(f"cannot use the store {self._address.name}: {_get_first_line(error)}") from None
        if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
            self.close()
            hint = "create the database with ENCODING 'UTF8'"
            raise WhipError(
                f"the store {self._address.name} keeps text as {encoding}, which cannot hold all text", hint
            )
        connection.adapters.register_loader("numeric", _NumberLoader)
        try:
            self.is_pooled = _detect_pooler(connection)
            if not self.is_pooled:
                # Not a startup parameter, because PgBouncer would leave it set for clients that send none.
                label = "SELECT set_config('application_name', ?, false)", (self._label,)
                self.send_statements([label, _build_settings_statement(self._address.search_path, is_local=False)])
        except (StatementError, psycopg.Error) as error:
            self.close()
            if isinstance(error, psycopg.OperationalError) and "statement pooling" not in str(error):
                raise DisconnectedError(_get_first_line(error)) from None
            raise StoreError(f"cannot use the store {self._address.name}: {_get_first_line(error)}") from None
        return connection

    # psycopg's cursors cost several times the server's time for a small row, so this uses libpq's pipeline directly.

    def _run_pipeline(self, connection: psycopg.Connection[Any], statements: Sequence[Statement]) -> list[QueryResult]:
        pgconn = connection.pgconn
        pgconn.enter_pipeline_mode()
        preparing = self._queue_statements(pgconn, statements)
        pgconn.pipeline_sync()
        poll = select.poll()
        while pgconn.flush():
            poll.register(pgconn.socket, select.POLLIN | select.POLLOUT)
            poll.poll()
            pgconn.consume_input()
        poll.register(pgconn.socket, select.POLLIN)
        results, rejection = [], None
        for index in count():
            reply = _read_reply(pgconn, poll)
            if (status := reply.status) == pq.ExecStatus.PIPELINE_SYNC:
                break
            if status == pq.ExecStatus.FATAL_ERROR:
                error = psycopg.errors.error_from_result(reply)
                if error.diag.severity_nonlocalized != "ERROR":
                    raise psycopg.OperationalError(error.diag.message_primary or str(error))
                rejection = StatementError(error)
            if index in preparing:
                if status not in _OK:
                    del self._prepared[preparing[index]]
            elif status in _OK:
                results.append(
                    QueryResult(_load_rows(connection, reply) if reply.ntuples else [], reply.command_tuples or 0)
                )
        pgconn.exit_pipeline_mode()
        if rejection:
            raise rejection
        return results

    def _queue_statements(self, pgconn: pq.abc.PGconn, statements: Sequence[Statement]) -> dict[int, str]:
        """Queue `statements` on the pipeline. Return the SQL of each PREPARE among them, by the index of its reply."""
        prepared, preparing = self._prepared, dict[int, str]()
        max_prepared = 0 if self.is_pooled else _MAX_PREPARED
        for index, (sql, params) in enumerate(statements):
            if sql not in prepared and len(params) <= _MAX_PREPARED_PARAMETERS and len(prepared) < max_prepared:
                preparing[index + len(preparing)] = sql
                prepared[sql] = b"s%d" % next(self._numbers)
                pgconn.send_prepare(prepared[sql], _number_placeholders(sql))
            values, formats = _encode_params(params)
            if name := prepared.get(sql):
                pgconn.send_query_prepared(name, values, formats)
            else:
                pgconn.send_query_params(_number_placeholders(sql), values, None, formats)
        return preparing


def _detect_pooler(connection: psycopg.Connection[Any]) -> bool:
    """Return whether `connection` is to a pooler, which announces a process id other than the server's."""
    with connection.transaction():  # A pooler in statement mode rejects this.
        return connection.execute("SELECT pg_backend_pid()").fetchone() != (connection.info.backend_pid,)


def _build_settings_statement(search_path: str, *, is_local: bool) -> Statement:
    """Return the statement that applies the store's settings to the session, or with `is_local` to the transaction."""
    values = {name: f"'{value}'" for name, value in _SETTINGS.items()} | {
        "search_path": "?",
        "synchronous_commit": "COALESCE(NULLIF(current_setting('synchronous_commit'), 'off'), 'on')",
    }
    calls = ", ".join(f"set_config('{name}', {value}, {is_local})" for name, value in values.items())
    return f"SELECT {calls}", (search_path,)


def _read_reply(pgconn: pq.abc.PGconn, poll: select.poll) -> pq.abc.PGresult:
    while True:
        while pgconn.is_busy():
            poll.poll()
            pgconn.consume_input()
        if reply := pgconn.get_result():  # None separates the results of consecutive statements.
            return reply
        if pgconn.status == pq.ConnStatus.BAD:
            raise psycopg.OperationalError("the server closed the connection")


def _load_rows(connection: psycopg.Connection[Any], reply: pq.abc.PGresult) -> list[tuple[Any, ...]]:
    reader = Transformer(connection)
    reader.set_pgresult(reply)
    return reader.load_rows(0, reply.ntuples, tuple)


class _NumberLoader(Loader):
    """Loads NUMERIC values as `int` or `float`, like SQLite, instead of `Decimal`."""

    def load(self, data: Buffer) -> int | float:
        text = bytes(data)
        return float(text) if b"." in text else int(text)


def _encode_params(params: Params) -> tuple[list[bytes | None], list[int]]:
    """Return libpq's (values, formats) for `params`: binary for bytes, and otherwise text that the server casts."""
    values: list[bytes | None] = []
    formats = [0] * len(params)
    for value in params:
        if isinstance(value, str):
            value = escape_nul(value).encode(errors="replace")
        elif isinstance(value, int):
            value = b"%d" % value
        elif isinstance(value, float):
            value = b"%.17g" % value
        elif value is not None:
            formats[len(values)] = 1
        values.append(value)
    return values, formats


@lru_cache(maxsize=_MAX_PREPARED)
def _number_placeholders(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"'[^']*'|\?", lambda match: f"${next(numbers)}" if match[0] == "?" else match[0], sql).encode()


def _get_first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].removeprefix("connection failed: ").split())
