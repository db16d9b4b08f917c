"""Process liveness on PostgreSQL. A process holds one lease, timed by the server, for all its runs and agent slots.

A lease ends when it is not renewed in time (a frozen or partitioned process), or as soon as its process has no
connection (a killed process). After a server restart, every lease is extended by a full term to allow reconnecting.
Behind a pooler the server's connections do not belong to one process, so a lease ends only by expiring.

Safety does not depend on leases: a process that is wrongly considered dead fails the log's sequence check.
"""

import math
import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakMethod

from whip.errors import WhipError
from whip.store.backends.base import Database, Statement
from whip.store.backends.postgres_connection import (
    DisconnectedError,
    PipelinedConnection,
    PostgresAddress,
    StatementError,
)

TABLE = """CREATE TABLE leases (
    owner TEXT PRIMARY KEY, client TEXT, server_since TIMESTAMPTZ NOT NULL, ends_at TIMESTAMPTZ NOT NULL
)"""

_DEFAULT_SECONDS = 10.0
_RENEWALS_PER_LEASE = 5
_SECONDS_TO_RECONNECT = 0.3

# Recovery from a crash keeps the postmaster, but resets the statistics.
_SERVER_SINCE = "GREATEST(pg_postmaster_start_time(), (SELECT stats_reset FROM pg_stat_bgwriter))"
_END = "clock_timestamp() + make_interval(secs => ?)"
_RENEW = f"""INSERT INTO leases VALUES (?, ?, {_SERVER_SINCE}, {_END}) ON CONFLICT (owner)
    DO UPDATE SET client = excluded.client, server_since = excluded.server_since, ends_at = excluded.ends_at"""
_CONNECTIONS = "FROM pg_stat_activity WHERE application_name = client"
_SELECT_STATUS = f"""SELECT server_since <> {_SERVER_SINCE}, ends_at < clock_timestamp(),
    client IS NULL OR EXISTS (SELECT {_CONNECTIONS}) FROM leases WHERE owner = ?"""
_EXTEND = f"""UPDATE leases SET client = NULL, server_since = {_SERVER_SINCE}, ends_at = {_END}
    WHERE owner = ? AND server_since <> {_SERVER_SINCE}"""
# A frozen process may be inside a transaction that locks the runs to be claimed.
_TERMINATE_CONNECTIONS = f"""SELECT (SELECT COUNT(pg_terminate_backend(pid)) {_CONNECTIONS} AND usename = current_user)
    FROM leases WHERE owner = ? AND ends_at < clock_timestamp()"""


def get_lease_seconds() -> float:
    setting = os.environ.get("WHIP_LEASE_SECONDS", "").strip()
    with suppress(ValueError):
        if 1 <= (seconds := float(setting or _DEFAULT_SECONDS)) < math.inf:
            return seconds
    raise WhipError(f"WHIP_LEASE_SECONDS must be a number from 1 up, not {setting!r}")


def is_alive(db: Database, owner: str) -> bool:
    for delay in (0, _SECONDS_TO_RECONNECT):
        time.sleep(delay)
        if not (rows := db.query(_SELECT_STATUS, (owner,))):
            return False
        server_has_restarted, has_expired, is_connected = rows[0]
        if server_has_restarted:
            db.execute(_EXTEND, (get_lease_seconds(), owner))
            return True
        if has_expired:
            db.query(_TERMINATE_CONNECTIONS, (owner,))
            break
        if is_connected:
            return True
    db.execute("DELETE FROM leases WHERE owner = ?", (owner,))
    return False


class Lease:
    """A lease renewed on its own thread and connection, so that slow tools and long transactions cannot delay it."""

    def __init__(
        self,
        address: PostgresAddress,
        client: str,
        owner: str,
        after_renewal: Callable[[str], None],
        *,
        is_pooled: bool,
    ) -> None:
        seconds = get_lease_seconds()
        self.owner = owner
        self.renewal: Statement = _RENEW, (owner, None if is_pooled else client, seconds)
        self._interval = seconds / _RENEWALS_PER_LEASE
        self._connection = PipelinedConnection(address, client)
        self._after_renewal = WeakMethod(after_renewal)  # The lease ends if an unclosed project is garbage-collected.
        self._thread = threading.Thread(target=self._renew_until_stopped, name="whip-lease", daemon=True)

    def start_renewal(self) -> None:
        self._stopped, self._stop = os.pipe()
        self._thread.start()

    def stop_renewal(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._stop, b".")
        os.close(self._stop)
        self._thread.join(self._interval)

    def _renew_until_stopped(self) -> None:
        delay, backoff = 0.0, 0.02
        while self._wait_for_renewal(delay):
            if not (after_renewal := self._after_renewal()):
                os.close(self._stop)
                break
            try:
                self._connection.send_statements([self.renewal])
                after_renewal(self.owner)
                delay, backoff = self._interval, 0.02
            except DisconnectedError, StatementError, WhipError:
                delay, backoff = backoff, min(backoff * 2, self._interval)
            del after_renewal
        self._connection.close()
        os.close(self._stopped)

    def _wait_for_renewal(self, seconds: float) -> bool:
        """Sleep for `seconds`, or until the server closes the connection. Return False if `stop` was called."""
        poll = select.poll()
        for descriptor in (self._stopped, self._connection.get_socket()):
            if descriptor is not None:
                poll.register(descriptor, select.POLLIN)
        return self._stopped not in dict(poll.poll(seconds * 1000))
