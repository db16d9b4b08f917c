"""A store behind PgBouncer works, and leaves no state in the server sessions that other clients share."""

import time
from contextlib import closing

import pytest

from tests.runtime.test_running import ONE_CALL, TOOLS
from tests.support.pgbouncer import start_pgbouncer
from tests.support.project_fixture import wait_until
from whip.errors import StoreError
from whip.store.backends.base import ConflictError
from whip.store.store import Store

pytestmark = pytest.mark.postgres

SESSION_STATE = """SELECT (SELECT array_agg(name || '=' || setting ORDER BY name) FROM pg_settings),
    (SELECT COUNT(*) FROM pg_prepared_statements), (SELECT COUNT(*) FROM pg_listening_channels())"""


def read_session_state(url):
    import psycopg

    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:
        return connection.execute(SESSION_STATE).fetchone()


@pytest.mark.parametrize(("pool_mode", "pool_size"), [("transaction", 1), ("transaction", 3), ("session", 10)])
def test_commands_work_and_leave_no_session_state(server, workspace, pool_mode, pool_size):
    workspace.write_tools(TOOLS)
    program, names = workspace.write_program(ONE_CALL), [f"n{number}" for number in range(20)]
    with start_pgbouncer(server, server.create_database(), pool_mode=pool_mode, pool_size=pool_size) as url:
        before = read_session_state(url)
        workspace.write("whip.toml", f'store = "{url}"')
        runs = [workspace.project.start(program, {"name": name}) for name in names]
        workspace.project.work(until_idle=True)
        results = [workspace.project.status(run.id).result for run in runs]
        workspace.cli("verify").assert_ok()
        workspace.cli("forget", "name=n0", "--apply").assert_ok()
        after = read_session_state(url)
        workspace.close()

    assert after == before
    assert (results, workspace.pop_call_counts()) == ([name.upper() for name in names], {"work": 20})


def test_schema_option_and_settings_apply_to_every_transaction(server):
    database = server.create_database()
    server.execute_as_admin(f"ALTER DATABASE {database.rpartition('/')[2]} SET synchronous_commit = off")
    settings = "SELECT current_schema(), current_setting('synchronous_commit')"
    with start_pgbouncer(server, database) as url, closing(Store(f"{url}?options=-csearch_path%3Dstaging")) as store:
        with pytest.raises(ConflictError):
            store.db.execute("INSERT INTO meta VALUES ('format', '0')")
        with pytest.raises(StoreError, match="absent"):
            store.db.query("SELECT * FROM absent")

        assert store.db.query(settings) == [("staging", "on")]
        with store.db.transaction():
            assert store.db.query(settings) == [("staging", "on")]


def test_owner_is_alive_until_its_lease_expires(server, start_process, monkeypatch):
    monkeypatch.setenv("WHIP_LEASE_SECONDS", "2")
    with start_pgbouncer(server, server.create_database(), pool_size=1) as url, closing(Store(url)) as store:
        child = start_process(url, "store.db.register_owner('child')")
        assert store.db.is_alive("child")

        child.kill()

        wait_until(lambda: not store.db.is_alive("child"), 10)


def test_statement_mode_is_refused_at_once(server):
    with start_pgbouncer(server, server.create_database(), pool_mode="statement") as url:
        started_at = time.monotonic()
        with pytest.raises(StoreError, match=r"cannot use the store .* statement pooling mode"):
            Store(url)

        assert time.monotonic() - started_at < 2
