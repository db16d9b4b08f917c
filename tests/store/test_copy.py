"""`whip store copy`, between every pair of backends."""

import re

import pytest

from tests.support.cli import Cli
from tests.support.logs import build_append_write, build_fact_commit, build_start_write
from tests.support.postgres import PASSWORD
from whip.errors import StoreError
from whip.store import schema
from whip.store.copy import copy_store


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.postgres)])
def target(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "copy.db")
    return request.getfixturevalue("server").create_database()


@pytest.fixture
def whip(tmp_path):
    return Cli(tmp_path)


def dump_tables(store):
    return {
        t.name: store.db.query(f"SELECT * FROM {t.name} ORDER BY {', '.join(t.key)}")
        for t in schema.get_table_layouts()
    }


def fill_every_table(store):
    """Insert 30 rows into each table. Digit strings are valid for every column type except blobs."""
    blobs = re.findall(r"(\w+) \{blob\}", " ".join(schema.list_ddl_statements()))
    for table in schema.get_table_layouts():
        insert = f"INSERT INTO {table.name} VALUES ({', '.join('?' * len(table.columns))})"
        rows = [[b"\0\xff" if name in blobs else str(n) for name in table.columns] for n in range(9000, 9030)]
        store.db.execute_many(insert, rows)


def test_every_row_of_every_table_is_copied(whip, store, address, target, open_store):
    store.log.write_batch(
        [build_start_write("ins_a", value="é" * 9000), build_append_write("ins_a", 1, build_fact_commit(0.1))]
    )
    fill_every_table(store)
    before = dump_tables(store)
    done = whip("store", "copy", address, target, "--json").assert_ok()
    assert dump_tables(open_store(target)) == dump_tables(store) == before
    assert done.json["tables"] == {name: len(rows) for name, rows in before.items()}
    assert (done.json["runs"], done.json["verified"]) == (31, True)
    assert PASSWORD not in done.out + done.err


def test_new_runs_are_numbered_after_copied_runs(store, address, target, open_store):
    store.log.write_batch([build_start_write(f"ins_{number}", reason="a\0b") for number in range(5)])
    copy_store(address, target)
    copy = open_store(target)
    copy.log.write_batch([build_start_write("ins_new")])
    assert [row.id for row in copy.runs.search_runs(limit=2)] == ["ins_new", "ins_4"]


def test_nonempty_target_is_not_overwritten(whip, store, address, target, open_store):
    store.log.write_batch([build_start_write("ins_a")])
    open_store(target).log.write_batch([build_start_write("ins_theirs")])
    for location in (target, address):
        assert "is not empty" in whip("store", "copy", address, location).assert_exit_code(2).err
    assert [row.id for row in open_store(target).runs.search_runs()] == ["ins_theirs"]


def test_copying_empty_store_onto_itself_does_not_deadlock(store, address):
    assert copy_store(address, address).runs == 0


def test_missing_source_is_error_and_creates_no_file(whip, address, tmp_path):
    assert "there is no store at" in whip("store", "copy", address, "copy.db").assert_exit_code(2).err
    assert list(tmp_path.glob("*.db")) == []


def test_copy_is_rejected_while_worker_owns_run(whip, store, address, start_process, open_store, tmp_path):
    store.log.write_batch([build_start_write("ins_a", wake_at=0)])
    worker = start_process(address, "store.db.register_owner('them'); store.runs.claim_due('them', 1, 1)")
    assert "still working on run ins_a" in whip("store", "copy", address, "copy.db").assert_exit_code(2).err
    worker.kill()
    worker.wait()
    assert "copied 1 run " in whip("store", "copy", address, "copy.db").assert_ok().out
    copy = open_store(str(tmp_path / "copy.db"))
    copy.runs.release_orphans()
    assert copy.runs.get_next_due() == 0


def test_interrupted_copy_rolls_back_and_can_be_retried(store, address, target, open_store):
    store.log.write_batch([build_start_write(f"ins_{number}") for number in range(50)])

    def interrupt_halfway(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        copy_store(address, target, interrupt_halfway)
    assert open_store(target).runs.search_runs() == []
    assert copy_store(address, target).runs == 50


def test_copy_rolls_back_on_verification_mismatch(store, address, open_store, tmp_path):
    store.log.write_batch([build_start_write("ins_a")])
    faulty = open_store(str(tmp_path / "copy.db"))
    faulty.db.execute("CREATE TRIGGER rot AFTER INSERT ON log BEGIN UPDATE log SET last_seq = 7; END")
    with pytest.raises(StoreError, match="`log` reads back differently"):
        copy_store(address, faulty.db.name)
    assert faulty.runs.search_runs() == []


@pytest.mark.parametrize(
    "invalid_address", ["mysql://me:hunter2@db/x", "host=db password=hunter2", "", ".", "notes.txt"]
)
def test_invalid_address_is_rejected_and_left_unchanged(whip, open_store, tmp_path, invalid_address):
    open_store(str(tmp_path / "old.db")).log.write_batch([build_start_write("ins_a")])
    notes = whip.write("notes.txt", "not a database, but worth keeping\n" * 9)
    for arguments in (("old.db", invalid_address), (invalid_address, "new.db")):
        assert "hunter2" not in whip("store", "copy", *arguments).assert_exit_code(2).err
    assert notes.read_text() == "not a database, but worth keeping\n" * 9
