"""The store's guarantees, on both backends."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.logs import build_append_write, build_fact_commit, build_start_write
from tests.support.project_fixture import wait_until
from whip.errors import StoreError, WhipError
from whip.store import schema
from whip.store.backends.base import ConflictError
from whip.store.log import DamagedLogError, Stream, Write
from whip.store.store import Store, StoredEdition
from whip.store.tables import agent_slots, runs


def run_concurrently(count, work):
    barrier = threading.Barrier(count)

    def run_after_barrier(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run_after_barrier, range(count)))


def generate_value(rng, depth=0):
    kind = rng.randrange(7 if depth < 3 else 5)
    if kind < 2:
        return "".join(rng.choices("a \0\"\\'%?$é😀\n", k=rng.choice([0, 5, 300, 5000])))
    if kind < 5:
        return rng.choice([None, True, rng.randint(-(2**63), 2**63 - 1), rng.random() * 10 ** rng.randint(-30, 30)])
    items = [generate_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 5 else {f"k{index}": item for index, item in enumerate(items)}


def test_random_commits_round_trip_across_writers(store, open_store, address):
    rng = random.Random(7)
    for number in range(12):
        run, commits = f"ins_{number}", []
        store.log.write_batch([build_start_write(run)])
        stream = Stream(run, 1)
        for at in range(8):
            if rng.random() < 0.3:
                stream = Stream(run, stream.seq)
            more, write = [build_fact_commit(generate_value(rng), at) for _ in range(rng.randint(1, 3))], Write()
            stream.append_commits(more, write)
            store.log.write_batch([write])
            commits += more
        assert open_store(address).log.read_commits(run)[1:] == commits


def test_exactly_one_concurrent_append_succeeds(store, open_store, address):
    store.log.write_batch([build_start_write("ins_a")])
    writers = [open_store(address) for _ in range(4)]

    def try_append(number, seq):
        try:
            writers[number].log.write_batch([build_append_write("ins_a", seq, build_fact_commit(number))])
        except ConflictError:
            return False
        return True

    for seq in range(1, 8):
        won = run_concurrently(4, lambda number, seq=seq: try_append(number, seq))
        assert won.count(True) == 1
        assert store.log.read_commits("ins_a")[seq:] == [build_fact_commit(won.index(True))]


def test_batch_with_one_conflict_stores_nothing(store):
    store.log.write_batch([build_start_write("ins_a")])
    with pytest.raises(ConflictError):
        store.log.write_batch(
            [build_start_write("ins_b", value="x" * 9000), build_append_write("ins_a", 0, build_fact_commit(1))]
        )
    assert store.runs.get_run("ins_b") is None
    assert store.db.query("SELECT COUNT(*) FROM blobs") == [(0,)]
    store.log.write_batch([build_start_write("ins_b")])


def test_append_to_missing_run_raises_conflict(store):
    with pytest.raises(ConflictError):
        store.log.write_batch([build_append_write("ins_gone", 1, build_fact_commit(1))])


@pytest.mark.parametrize("stop", [RuntimeError, KeyboardInterrupt])
def test_exception_rolls_back_nested_transactions(store, stop):
    with pytest.raises(stop), store.db.transaction():
        store.log.write_batch([build_start_write("ins_a")])
        assert store.runs.get_run("ins_a")
        store.log.write_batch([build_start_write("ins_b")])
        raise stop
    store.log.write_batch([build_start_write("ins_c")])
    assert [row.id for row in store.runs.search_runs()] == ["ins_c"]


def test_exclusive_transactions_are_serialized(store, open_store, address):
    store.db.execute("INSERT INTO meta VALUES ('count', '0')")
    others = [open_store(address).db for _ in range(4)]

    def add_ten(number):
        db = others[number]
        for _ in range(10):
            with db.transaction(exclusive=True):
                ((count,),) = db.query("SELECT value FROM meta WHERE name = 'count'")
                db.execute("UPDATE meta SET value = ? WHERE name = 'count'", (str(int(count) + 1),))

    run_concurrently(4, add_ten)
    assert store.db.query("SELECT value FROM meta WHERE name = 'count'") == [("40",)]


def test_threads_can_share_store(store):
    run_concurrently(
        6, lambda number: [store.log.write_batch([build_start_write(f"ins_{number}_{index}")]) for index in range(10)]
    )
    assert len(store.runs.search_runs()) == 60


def test_concurrent_first_use_creates_tables_once(address):
    def open_and_write(number):
        with closing(Store(address)) as store:
            store.log.write_batch([build_start_write(f"ins_{number}")])

    run_concurrently(8, open_and_write)
    with closing(Store(address)) as store:
        assert len(store.runs.search_runs()) == 8


def test_newer_store_format_is_rejected(store, address):
    store.db.execute("UPDATE meta SET value = '99' WHERE name = 'format'")
    with pytest.raises(WhipError, match="has format 99"):
        Store(address)


def test_every_table_has_primary_key():
    assert [table.name for table in schema.get_table_layouts() if not table.key] == []


def test_backends_return_same_types_and_order(store):
    db = store.db
    rows = [(2**62, "a", 0.1 + 0.2, True), (2, "B", 3, 0), (3, "_ ? % ' \\", 1e-300, 1.0), (4, "é", None, False)]
    db.execute_many("INSERT INTO live_runs (run, panel, latency, fixture) VALUES (?, ?, ?, ?)", rows)
    fetched = db.query("SELECT run, panel, latency, fixture FROM live_runs WHERE panel <> '?' ORDER BY panel")
    assert repr(fetched) == repr(
        [(2, "B", 3.0, 0), (3, rows[2][1], 1e-300, 1), (2**62, "a", 0.1 + 0.2, 1), (4, "é", None, 0)]
    )
    assert repr(db.query("SELECT SUM(fixture), AVG(fixture) FROM live_runs")) == "[(2, 0.5)]"
    assert db.execute("DELETE FROM live_runs WHERE run < ?", (4,)) == 2


def test_nul_character_does_not_truncate_reason(store):
    store.log.write_batch([build_start_write("ins_a", reason="before\0after")])
    assert store.runs.get_run("ins_a").reason.endswith("after")
    assert store.runs.get_run("ins_a\0b") is None


def test_shared_large_value_is_stored_once(store):
    prompt = random.Random(1).randbytes(50_000).hex()
    store.log.write_batch([build_start_write(f"ins_{number}", value=prompt) for number in range(20)])
    assert store.db.query("SELECT COUNT(*) FROM blobs") == [(1,)]
    assert store.log.read_start_event("ins_19").input == {"in": prompt}


def test_value_larger_than_socket_buffer_is_stored(store):
    value = random.Random(2).randbytes(4_000_000).hex()
    store.log.write_batch([build_start_write("ins_a", value=value)])
    assert store.log.read_start_event("ins_a").input == {"in": value}


def test_missing_log_row_raises_damaged_log_error(store):
    store.log.write_batch(
        [
            build_start_write("ins_a"),
            build_append_write("ins_a", 1, build_fact_commit(1)),
            build_append_write("ins_a", 2, build_fact_commit(2)),
        ]
    )
    store.db.execute("DELETE FROM log WHERE seq = 2")
    with pytest.raises(DamagedLogError):
        store.log.read_commits("ins_a")


def test_add_edition_is_idempotent(store):
    edition = StoredEdition("e", "p", "v", "{}", "[]")
    store.add_edition(edition)
    store.add_edition(edition)
    assert store.get_edition("e") == edition


def test_run_is_found_by_unique_prefix_or_last(store):
    store.log.write_batch(
        [build_start_write("ins_ab1"), build_start_write("ins_ab2"), build_start_write("ins_ff0", mode="regen")]
    )
    assert [store.runs.find_run(name).id for name in ("ab1", "ins_f", "last")] == ["ins_ab1", "ins_ff0", "ins_ab2"]
    with pytest.raises(WhipError, match="several"):
        store.runs.find_run("ab")


def test_each_due_run_is_claimed_by_one_worker(store, open_store, address):
    store.log.write_batch([build_start_write(f"ins_{number}", wake_at=number) for number in range(300)])
    workers = [open_store(address) for _ in range(4)]

    def claim_all(number):
        claimed = []
        while more := workers[number].runs.claim_due(f"w{number}", 199, 7):
            claimed += [row.id for row in more]
        return claimed

    claims = [run for claimed in run_concurrently(4, claim_all) for run in claimed]
    assert sorted(claims) == sorted(f"ins_{number}" for number in range(200))
    assert store.runs.get_next_due() == 200


def test_unread_message_keeps_released_run_due(store):
    store.log.write_batch([build_start_write("ins_a", wake_at=0)])
    (row,) = store.runs.claim_due("me", 1, 1)
    store.runs.wake_run("ins_a")
    assert store.runs.list_with_messages("me") == ["ins_a"]
    store.db.execute(*runs.release_run(row, None))
    assert store.runs.get_next_due() == runs.NOW


def test_notification_reaches_other_connection_after_commit(store, open_store, address):
    listener = open_store(address).db
    listener.poll_notifications()
    assert not listener.poll_notifications()
    write = build_start_write("ins_a", wake_at=0)
    write.notify = True
    store.log.write_batch([write])
    wait_until(listener.poll_notifications)
    assert not listener.poll_notifications()


def test_runs_and_agent_slots_are_released_only_when_owner_dies(store, address, start_process):
    store.log.write_batch([build_start_write("ins_a", wake_at=0)])
    assert agent_slots.acquire_slot(store.db, "writer", 1, "them") == 0
    child = start_process(address, "store.db.register_owner('them'); store.runs.claim_due('them', 1, 1)")
    store.runs.release_orphans()
    assert store.runs.claim_run("ins_a", "me") is None
    assert agent_slots.acquire_slot(store.db, "writer", 1, "me") is None
    child.kill()
    child.wait()
    store.runs.release_orphans()
    assert [row.id for row in store.runs.claim_due("me", 1, 9)] == ["ins_a"]
    assert agent_slots.acquire_slot(store.db, "writer", 1, "me") == 0


def test_owner_is_dead_after_closing_store(store, open_store, address):
    other = open_store(address)
    other.db.register_owner("them")
    assert store.db.is_alive("them")
    other.close()
    assert not store.db.is_alive("them")
    with pytest.raises(StoreError):
        other.runs.get_run("ins_a")


def test_agent_capacity_holds_across_connections(store, open_store, address):
    workers = [open_store(address).db for _ in range(6)]
    for number, db in enumerate(workers):
        db.register_owner(f"w{number}")
    slots = run_concurrently(6, lambda number: agent_slots.acquire_slot(workers[number], "writer", 2, f"w{number}"))
    assert sorted(slot for slot in slots if slot is not None) == [0, 1]


def test_store_is_usable_after_reclaiming_space(store):
    store.log.write_batch([build_start_write("ins_a", value=7)])
    store.db.reuse_space()
    store.db.reclaim_space()
    assert store.log.read_start_event("ins_a").input == {"in": 7}
