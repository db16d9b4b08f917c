"""PostgreSQL failure modes: disconnects, server restarts, frozen clients and invalid URLs."""

import gc
import os
import signal
import threading
import time
from urllib.parse import quote

import pytest

from tests.support.logs import build_append_write, build_fact_commit, build_start_write
from tests.support.postgres import PASSWORD, find_free_port
from tests.support.project_fixture import wait_until
from tests.support.tcp_proxy import TcpProxy
from whip.errors import StoreError, WhipError
from whip.store.backends.base import ConflictError
from whip.store.log import Write
from whip.store.store import Store
from whip.store.tables import agent_slots, releases

pytestmark = pytest.mark.postgres

STEP = "INSERT INTO release_steps (workflow, version, step, made_at, detail) VALUES ('W', 'v', 'gate', 1, ?)"


@pytest.fixture
def address(server):
    return server.create_database()


@pytest.fixture
def relay(server):
    with TcpProxy(server.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_store(relay, server, address, open_store, monkeypatch):
    """The store, connected through the TCP proxy."""
    monkeypatch.setattr(
        "whip.store.backends.postgres_connection.PLAN_SECONDS", 3600
    )  # Dropping plans is a round trip of its own.
    return open_store(address.replace(f":{server.port}/", f":{relay.port}/"))


def test_group_commit_takes_one_round_trip(proxied_store, relay):
    before = relay.round_trips
    group = [build_start_write(f"ins_{number}") for number in range(20)]
    proxied_store.log.write_batch([*group, Write(statements=[(STEP, ("a",))], notify=True)])
    assert relay.round_trips - before == 1


@pytest.mark.parametrize("lose", ["request", "reply"])
def test_group_commit_applies_once_after_lost_request_or_reply(proxied_store, relay, store, lose):
    relay.schedule_disconnect(lose)
    proxied_store.log.write_batch([build_start_write("ins_a"), Write(statements=[(STEP, ("once",))])])
    assert relay.disconnect_count == 1
    assert releases.list_steps(store.db, "gate") == ["once"]


@pytest.mark.parametrize("after", range(3))
@pytest.mark.parametrize("lose", ["request", "reply"])
def test_transaction_continues_after_disconnect(proxied_store, relay, store, lose, after):
    relay.schedule_disconnect(lose, after)
    with proxied_store.db.transaction(exclusive=True):
        proxied_store.db.execute(STEP, ("first",))
        assert releases.list_steps(proxied_store.db, "gate") == ["first"]
        proxied_store.db.execute_many(STEP, [("second",)])
    assert relay.disconnect_count == 1
    assert releases.list_steps(store.db, "gate") == ["first", "second"]


@pytest.mark.parametrize("after", range(3))
@pytest.mark.parametrize("lose", ["request", "reply"])
def test_claim_returns_every_claimed_run_after_disconnect(proxied_store, relay, store, lose, after):
    store.log.write_batch([build_start_write(f"ins_{number}", wake_at=number) for number in range(6)])
    relay.schedule_disconnect(lose, after, then=lambda: store.runs.claim_due("them", 9, 1))
    claimed = proxied_store.runs.claim_due("me", 9, 2)
    assert relay.disconnect_count == 1
    assert len(claimed) == 2
    assert {row.id for row in claimed} == {row.id for row in store.runs.select_where("owner = 'me'")}


def test_transaction_rolls_back_if_read_changed_during_disconnect(proxied_store, relay, store):
    relay.schedule_disconnect("request", 1, then=lambda: store.db.execute(STEP, ("theirs",)))
    with pytest.raises(ConflictError), proxied_store.db.transaction(exclusive=True):
        if not releases.list_steps(proxied_store.db, "gate"):
            proxied_store.db.execute(STEP, ("mine",))
    assert releases.list_steps(proxied_store.db, "gate") == ["theirs"]


def test_transaction_with_ignored_error_does_not_commit(store):
    with pytest.raises(ConflictError), store.db.transaction():
        store.db.execute(STEP, ("a",))
        with pytest.raises(ConflictError):
            store.db.execute("INSERT INTO meta VALUES ('format', '1')")
    assert releases.list_steps(store.db, "gate") == []


def test_deadlock_is_retried(store, open_store, address):
    store.log.write_batch([build_start_write("ins_a"), build_start_write("ins_b")])
    barrier = threading.Barrier(2)

    def update_runs(db, first, second):
        with db.transaction():
            db.execute("UPDATE runs SET started_at = started_at + 1 WHERE id = ?", (first,))
            barrier.wait()
            db.execute("UPDATE runs SET started_at = started_at + 1 WHERE id = ?", (second,))

    other = threading.Thread(target=update_runs, args=(open_store(address).db, "ins_b", "ins_a"))
    other.start()
    update_runs(store.db, "ins_a", "ins_b")
    other.join()
    assert [row.started_at for row in store.runs.search_runs()] == [3, 3]


def test_claim_skips_locked_runs(store, open_store, address):
    store.log.write_batch([build_start_write("ins_a", wake_at=1), build_start_write("ins_b", wake_at=2)])
    with store.db.transaction():
        store.runs.claim_due("slow", 9, 1)
        assert [row.id for row in open_store(address).runs.claim_due("quick", 9, 2)] == ["ins_b"]


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_call_waits_for_server_restart_and_loses_no_commit(store, server, address, open_store, mode):
    server.execute_as_admin(f"ALTER DATABASE {address.rpartition('/')[2]} SET synchronous_commit = off")
    async_commit_store = open_store(address)
    assert async_commit_store.db.query("SELECT current_setting('synchronous_commit')") == [("on",)]
    store.db.poll_notifications()
    async_commit_store.log.write_batch([build_start_write("ins_a")])
    server.stop(mode)
    starter = threading.Timer(0.3, server.start)
    starter.start()
    store.log.write_batch([build_append_write("ins_a", 1, build_fact_commit(1))])
    starter.join()
    assert len(store.log.read_commits("ins_a")) == 2
    assert store.db.poll_notifications(), "notifications may have been missed during the restart"


def test_frozen_process_loses_runs_and_locks_when_lease_expires(store, address, start_process, monkeypatch):
    monkeypatch.setenv("WHIP_LEASE_SECONDS", "2")
    store.log.write_batch([build_start_write("ins_a", wake_at=0)])
    code = """
store.db.register_owner('them'); store.runs.claim_due('them', 1, 1)
held = store.db.transaction(); held.__enter__(); store.runs.acknowledge_messages('ins_a', 'them')"""
    child = start_process(address, code)
    time.sleep(2.5)
    assert store.db.is_alive("them"), "a lease is renewed"
    os.kill(child.pid, signal.SIGSTOP)
    wait_until(lambda: store.runs.release_orphans() or store.runs.claim_due("me", 1, 1), 30)
    os.kill(child.pid, signal.SIGCONT)
    wait_until(lambda: store.db.is_alive("them"))
    assert store.runs.get_run("ins_a").owner == "me"


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_server_restart_extends_every_lease(store, server, address, start_process, monkeypatch, mode):
    monkeypatch.setenv("WHIP_LEASE_SECONDS", "1")
    child = start_process(address, "store.db.register_owner('them')")
    server.stop(mode)
    child.kill()
    time.sleep(1)
    server.start()
    monkeypatch.setenv("WHIP_LEASE_SECONDS", "3")
    assert store.db.is_alive("them")
    assert store.db.is_alive("them")
    wait_until(lambda: not store.db.is_alive("them"))


def test_claims_are_released_after_outage_longer_than_reconnect_timeout(server, address, open_store, monkeypatch):
    monkeypatch.setattr("whip.store.backends.postgres.RECONNECT_TIMEOUT_SECONDS", 0.1)
    store = open_store(address)
    store.db.register_owner("me")
    store.log.write_batch([build_start_write("ins_a", wake_at=0)])
    store.runs.claim_due("me", 1, 1)
    agent_slots.acquire_slot(store.db, "writer", 1, "me")
    server.stop()
    with pytest.raises(StoreError, match="cannot reach the store"):
        store.runs.release_claims("me", "ins_a")
    server.start()
    wait_until(lambda: store.runs.get_next_due() == 0 and not store.db.query("SELECT * FROM seats"))


def test_reclaim_space_removes_deleted_rows_from_database_files(store, server, address):
    ((number,),) = store.db.query("SELECT oid FROM pg_database WHERE datname = current_database()")

    def is_on_disk():
        server.execute_as_admin("CHECKPOINT")
        return any(
            b"private words" in file.read_bytes() for file in (server.directory / f"data/base/{number}").iterdir()
        )

    store.db.execute_many(STEP, [("private words",), ("others",)])
    store.db.execute("DELETE FROM release_steps WHERE detail = ?", ("private words",))
    assert is_on_disk()
    store.db.reclaim_space()
    assert not is_on_disk()


def test_tables_are_isolated_from_application_schema(server, address, open_store):
    server.execute_as_admin("CREATE TABLE runs (theirs INT); CREATE TABLE meta (theirs INT)", address)
    open_store(address).log.write_batch([build_start_write("ins_a")])
    assert server.execute_as_admin("SELECT id FROM whip.runs", address) == [("ins_a",)]
    assert open_store(f"{address}?options=-csearch_path%3Dstaging").runs.search_runs() == []


def test_text_is_ordered_bytewise_in_any_locale(server, open_store):
    store = open_store(server.create_database("TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'da'"))
    store.log.write_batch([build_start_write(run) for run in ("ins_aa1", "ins_B", "ins_a0")])
    assert store.db.query("SELECT id FROM runs ORDER BY id") == [("ins_B",), ("ins_a0",), ("ins_aa1",)]


def test_non_utf8_database_is_rejected(server):
    with pytest.raises(WhipError, match="LATIN1"):
        Store(server.create_database("TEMPLATE template0 ENCODING 'LATIN1'"))


def test_missing_create_privilege_is_named_in_error(server, address):
    with pytest.raises(StoreError, match="grant the user CREATE"):
        Store(address.rpartition("/")[0] + "/postgres")


@pytest.mark.parametrize("encode_password", [str, lambda password: quote(password, safe="")])
def test_password_may_contain_url_characters(server, address, open_store, encode_password):
    password, user = "s3@cr/et:x?y#z", f"user_{address.rpartition('/')[2]}"
    server.execute_as_admin(f"CREATE ROLE {user} LOGIN PASSWORD '{password}' IN ROLE whip")
    store = open_store(address.replace(f"whip:{PASSWORD}", f"{user}:{encode_password(password)}"))
    assert store.db.name == f"postgresql://{address.rpartition('@')[2]}"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("whip:hunter2@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("whip:hun@hunter2@127.0.0.1:{closed}/postgres", "refused"),
        ("whip:12/hunter2@127.0.0.1:{closed}/postgres", "refused"),
        ("whip:hunter2%zz@127.0.0.1:{port}/postgres?nonsense=1", "cannot be read"),
        ("127.0.0.1:{port}/postgres?user=whip&password=hunter2%zz", "cannot be read"),
        ("127.0.0.1:{port}/postgres?user=whip&password=a&hunter2", "cannot be read"),
        ("127.0.0.1:{port}/postgres?user=whip&password=a@hunter2", "password authentication failed"),
        ("127.0.0.1:{port}/postgres&password=hunter2", "cannot be read"),
        ("127.0.0.1:{port}/postgres;user=whip;password=hunter2", "cannot be read"),
        ("127.0.0.1:{port}/postgres?sslmode=disable%26password%3Dhunter2", "cannot be read"),
        ("me@server:hunter2@127.0.0.1:{port}/postgres", 'failed for user "me@server"'),
        ("whip:hunter2/postgres", "cannot be read"),
        ("whip:{password}@127.0.0.1:{port}/nowhere", '"nowhere" does not exist'),
    ],
)
def test_invalid_url_error_omits_password(server, monkeypatch, url, cause):
    monkeypatch.setattr("whip.store.backends.postgres._INITIAL_TIMEOUT_SECONDS", 0)
    with pytest.raises(WhipError, match=cause) as raised:
        Store("postgresql://" + url.format(port=server.port, closed=find_free_port(), password=PASSWORD))
    assert "hunter2" not in str(raised.value)
    assert PASSWORD not in str(raised.value)
    assert raised.value.__cause__ is None


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_garbage_collected_store_releases_lease(store, address, monkeypatch):
    monkeypatch.setenv("WHIP_LEASE_SECONDS", "1")
    Store(address).db.register_owner("them")

    def is_gone():
        gc.collect()
        return not store.db.is_alive("them")

    wait_until(is_gone, 30)
