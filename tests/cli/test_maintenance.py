import os
import sqlite3
import zlib
from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.support.postgres import PostgresServer
from whip.history import events as ev
from whip.store.log import Stream, Write
from whip.store.store import Store

SECRET = "my-very-private-words"
LONG = "".join(f"{n:x}z" for n in range(2000))  # Long enough to be stored as a deduplicated blob.


def get_store_path(whip):
    return whip.directory / ".whip" / "store.db"


def execute_sql(whip, statement):
    with closing(sqlite3.connect(get_store_path(whip))) as db, db:
        return db.execute(statement).fetchall()


def list_run_ids(whip, *options):
    return [row["run"] for row in whip("runs", "--json", *options).assert_ok().rows]


def rewrite_log(whip, run, change):
    """Replace the stored commits of `run` with the result of applying `change` to them."""
    with closing(Store(str(get_store_path(whip)))) as store:
        commits, write = store.log.read_commits(run), Write()
        change(commits)
        store.db.execute("DELETE FROM log WHERE run = (SELECT n FROM runs WHERE id = ?)", (run,))
        Stream(run).append_commits(commits, write)
        store.log.write_batch([write])


def find_last_event(commits, kind):
    return next((c, e) for c in reversed(commits) for e in c.events if isinstance(e, kind))


@pytest.fixture
def populated(whip, ticket):
    """A CLI runner whose store contains every kind of run."""
    ticket(LONG), ticket("boom"), ticket("hello", "T-2", "--rehearse")
    whip("pin", "last", "at", "assessed", "--as", "cut").assert_ok()
    whip("run", "family.whip", "--input", {"id": "O-1", "buyer": "Z"}).assert_ok()
    whip("run", "payment.whip", "--input", "5", "--rehearse").assert_exit_code(3)
    whip("run", "approval.whip", "--input", "5").assert_ok()
    whip("cancel", "last").assert_ok()
    whip("run", "approval.whip", "--input", "5").assert_ok()
    whip("suppose", "cut").assert_ok()
    return whip


def test_verify_accepts_consistent_store(populated, workspace):
    workspace.project.start("approval.whip", 6)
    verification = populated("verify", "--json").assert_ok().json
    assert (
        verification["ok"],
        verification["problems"],
        verification["runs"],
        verification["pins"],
        verification["unfolded"],
    ) == (True, [], 10, 1, 0)
    populated("unpin", "cut").assert_ok()
    assert populated("verify", "--json").assert_ok().json["unfolded"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("DELETE FROM log WHERE run = 1 AND seq = 1", "damaged"),
        ("DELETE FROM log WHERE run = 1", "no start"),
        ("UPDATE log SET data = x'4f00ff' WHERE run = 1 AND seq > 1", "damaged"),
        (f"UPDATE blobs SET data = x'{zlib.compress(b'other').hex()}'", "does not match its hash"),
        ("DELETE FROM blobs", "missing"),
        ("DELETE FROM programs", "lost its program"),
        ("DELETE FROM runs WHERE n = 1", "lacks 1"),
        ("DELETE FROM runs WHERE workflow = 'Child'", "its child"),
    ],
)
def test_verify_reports_corrupt_log_without_repairing_it(populated, damage, expected):
    execute_sql(populated, damage)
    assert expected in populated("verify", "--repair").assert_exit_code(1).out


def test_verify_reports_corrupt_database_file(populated):
    ((page,),) = execute_sql(populated, "SELECT rootpage FROM sqlite_master WHERE name = 'log'")
    with get_store_path(populated).open("r+b") as file:
        file.seek((page - 1) * execute_sql(populated, "PRAGMA page_size")[0][0])
        file.write(b"\xff" * 64)
    assert "is damaged" in populated("verify").assert_exit_code(1).out


def test_verify_reports_corrupt_pin(populated):
    pin = populated.directory / "pins" / "cut.json"
    pin.write_text(pin.read_text().replace("hello", "jello"))
    assert "pins/cut.json is damaged" in populated("verify").assert_exit_code(1).out


def test_verify_detects_and_repairs_table_that_differs_from_log(populated):
    original_rows = execute_sql(populated, "SELECT * FROM runs WHERE mode = 'live' AND status <> 'waiting'")
    for damage in (
        "UPDATE runs SET status = 'completed' WHERE status = 'failed'",
        "UPDATE runs SET status = 'waiting', ended_at = NULL WHERE n = 1",
        "UPDATE runs SET mode = 'live' WHERE mode = 'regen'",
        "UPDATE runs SET input_hash = '', version = 'other', workflow = 'Other' WHERE n = 1",
        "UPDATE runs SET root = NULL",
        "UPDATE runs SET wake_at = NULL",
        "DELETE FROM blob_uses",
    ):
        execute_sql(populated, damage)
        assert "--repair" in populated("verify").assert_exit_code(1).out, damage
        assert "repaired" in populated("verify", "--repair").assert_ok().out
        populated("verify").assert_ok()
    assert execute_sql(populated, "SELECT * FROM runs WHERE mode = 'live' AND status <> 'waiting'") == original_rows


def move_mark_to_own_commit(commits):
    commit, mark = find_last_event(commits, ev.MarkReached)
    commit.events.remove(mark)
    commits.insert(commits.index(commit) + 1, ev.Commit(commit.at, [mark]))


def duplicate_event(kind):
    def change(commits):
        commit, event = find_last_event(commits, kind)
        commits.insert(commits.index(commit) + 1, ev.Commit(commit.at, [event]))

    return change


def alter_event(kind, **fields):
    def change(commits):
        commit, event = find_last_event(commits, kind)
        commit.events[commit.events.index(event)] = replace(event, **fields)

    return change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (move_mark_to_own_commit, "apart from the commit"),
        (duplicate_event(ev.RunStarted), "starts a second time"),
        (duplicate_event(ev.RunCompleted), "goes on after its end"),
        (duplicate_event(ev.FactRecorded), "recorded a second time"),
        (duplicate_event(ev.FactConsumed), "not there"),
        (duplicate_event(ev.EffectRequested), "requested a second time"),
        (duplicate_event(ev.EffectCompleted), "second outcome"),
        (alter_event(ev.RuleCommitted, after=None), "fires a second time"),
        (alter_event(ev.FactRecorded, value={}), "does not match its hash"),
        (alter_event(ev.RunStarted, mode="rehearsal"), "ran the outward effect `send`"),
        (list.pop, "status 'completed'"),
    ],
)
def test_verify_reports_log_invariant_violation(whip, ticket, change, expected):
    ticket()
    run = ticket()
    rewrite_log(whip, run, change)
    problems = whip("verify", "--json").assert_exit_code(1).json["problems"]
    assert {problem["run"] for problem in problems} == {run}
    assert any(expected in problem["problem"] for problem in problems)


def test_prune_requires_apply_and_keeps_unfinished_runs(populated, workspace):
    before, unfinished = list_run_ids(populated), list_run_ids(populated, "--status", "waiting", "--status", "blocked")
    plan = populated("prune", "--older-than", "0s", "--json").assert_ok().json
    assert plan == {"applied": False, "runs": 5, "regenerations": 1, "kept_unfinished": 2, "freed_bytes": None}
    assert "nothing to prune" in populated("prune", "--older-than", "1h", "--apply").assert_ok().out
    assert list_run_ids(populated) == before

    assert populated("prune", "--older-than", "0s", "--yes", "--json").assert_ok().json["runs"] == 5
    assert list_run_ids(populated, "--children") == unfinished
    assert execute_sql(populated, "SELECT COUNT(*) FROM blobs") == [(0,)]
    populated("verify").assert_ok()
    populated("suppose", "cut").assert_ok()
    assert (
        "paid" in populated("signal", "last", "refund.decision", "--data", {"approved": True}, "--wait").assert_ok().out
    )


def test_prune_deletes_waiting_regeneration(whip, workspace):
    workspace.edit_file("approval.whip", " timeout 24h", "")
    run = whip("run", "approval.whip", "--input", "5", "--json").assert_ok().json["run"]
    whip("pin", run, "--as", "open").assert_ok()
    whip("suppose", "open", "--program", "approval.whip").assert_ok()
    assert list_run_ids(whip, "--regen", "--status", "waiting")
    whip("prune", "--older-than", "0s", "--apply").assert_ok()
    assert (list_run_ids(whip), list_run_ids(whip, "--regen")) == ([run], [])


def test_prune_frees_disk_space(whip, workspace):
    workspace.project.run_many(None, [{"id": str(n), "text": os.urandom(4000).hex()} for n in range(50)])
    workspace.close()
    before = get_store_path(whip).stat().st_size
    assert whip("prune", "--older-than", "0s", "--apply", "--json").assert_ok().json["freed_bytes"] > 200_000
    assert get_store_path(whip).stat().st_size < before - 200_000


@pytest.mark.parametrize("age", ["30", "-1d", "old", ""])
def test_prune_rejects_invalid_age(whip, ticket, age):
    run = ticket()
    whip("prune", f"--older-than={age}", "--apply").assert_exit_code(2)
    assert list_run_ids(whip) == [run]


def find_files_containing(whip, pieces):
    files = [
        path for directory in (".whip", "pins") for path in (whip.directory / directory).rglob("*") if path.is_file()
    ]
    return [path.name for path in files if any(piece in path.read_bytes() for piece in pieces)]


def test_forget_erases_input_from_every_file(whip, workspace, ticket):
    kept = ticket(LONG, "T-0", customer="C-2")
    whip("pin", kept, "at", "assessed", "--as", "kept").assert_ok()
    target = [ticket(text, "T-1", customer="C-1") for text in (SECRET, "boom " + SECRET, LONG + SECRET, LONG)]
    whip("pin", target[0], "at", "assessed", "--as", "theirs").assert_ok()
    workspace.write_variant("text a.text  priority", 'text "{{ a.text }}!"  priority')
    whip("suppose", "--all", "--program", "new.whip").assert_ok()
    # The log is compressed, so the files are searched for the stored bytes.
    stored = {data for (data,) in execute_sql(whip, "SELECT data FROM log UNION SELECT data FROM blobs")}
    assert find_files_containing(whip, [SECRET.encode()])

    plan = whip("forget", "customer=C-1", "--json").assert_ok().json
    assert (plan["runs"], plan["pins"], len(plan["regenerations"])) == (target, ["theirs"], 1)
    assert len(list_run_ids(whip)) == 5

    with whip.start("worker") as worker:  # An open connection prevents removal of the write-ahead log.
        try:
            assert "serving" in worker.stderr.readline()
            assert whip("forget", "ticket.customer=C-1", "--apply", "--json").assert_ok().json == plan | {
                "applied": True
            }
            remaining = {data for (data,) in execute_sql(whip, "SELECT data FROM log UNION SELECT data FROM blobs")}
            deleted = stored - remaining
            assert len(deleted) > len(target)
            ends = {
                end for data in deleted for end in (data[:40], data[-40:]) if not any(end in row for row in remaining)
            }
            assert len(ends) >= len(deleted)
            assert find_files_containing(whip, [SECRET.encode(), b'"C-1"', *ends]) == []
        finally:
            worker.kill()
    assert list_run_ids(whip) == [kept]
    assert whip("status", kept, "--json").json["result"]["text"] == LONG
    assert whip("verify", "--json").assert_ok().json["runs"] == 2
    assert whip("forget", "customer=C-1", "--apply").assert_ok().out == "no run and no pin has that value\n"


@pytest.mark.parametrize("unpin", [False, True])
def test_forget_erases_judge_reasons_of_pruned_runs(whip, workspace, ticket, unpin):
    ticket(SECRET)
    whip("pin", "last", "at", "assessed", "--as", "theirs").assert_ok()
    whip(
        "suppose", "theirs", "--program", workspace.write_variant("text a.text  priority", 'text ""  priority')
    ).assert_ok()
    whip("prune", "--older-than", "0s", "--apply").assert_ok()
    if unpin:
        whip("unpin", "theirs").assert_ok()
    assert "store.db" in find_files_containing(whip, [SECRET.encode()])
    whip("forget", "id=T-1", "--apply").assert_ok()
    assert find_files_containing(whip, [SECRET.encode()]) == []


def test_forget_match_in_child_deletes_run_tree_and_pins(whip):
    target, other = (whip("run", "family.whip", "--input", {"id": "O", "buyer": b}, "--json").json for b in "AB")
    whip("pin", target["run"], "--as", "parent").assert_ok()
    whip("pin", target["children"][0], "--as", "child").assert_ok()
    for match in ("order.buyer=A", "person.name=A"):
        plan = whip("forget", match, "--json").assert_ok().json
        assert (plan["runs"], plan["pins"]) == ([target["run"]], ["child", "parent"])
    whip("forget", "person.name=A", "--apply").assert_ok()
    assert set(list_run_ids(whip, "--children")) == {other["run"], *other["children"]}
    whip("verify").assert_ok()


def test_forget_deletes_unfinished_runs_and_matches_whole_values(whip):
    five, fifty = (whip("run", "approval.whip", "--input", amount, "--json").json["run"] for amount in (5, 50))
    assert f"not yet ended: {five}" in whip("forget", "amount=5", "--apply").assert_ok().out
    assert list_run_ids(whip) == [fifty]


@pytest.mark.parametrize(
    ("match", "expected"), [("T-1", "FIELD=VALUE"), ("id=", "a value"), ("=T-1", "a field"), ("idd=T-1", "ticket.id")]
)
def test_forget_with_invalid_match_deletes_nothing(whip, ticket, match, expected):
    run = ticket()
    assert expected in whip("forget", match, "--apply").assert_exit_code(2).err
    assert list_run_ids(whip) == [run]


def test_forget_accepts_declared_field_that_no_input_sets(whip, ticket):
    ticket()
    assert whip("forget", "customer=C-1", "--json").assert_ok().json["runs"] == []


def test_forget_reports_unreadable_runs(whip, ticket):
    damaged, _ = ticket(), ticket()
    execute_sql(whip, "UPDATE log SET data = x'4f00ff' WHERE run = 1")
    assert whip("forget", "id=T-1", "--apply", "--json").assert_exit_code(3).json["unreadable"] == [damaged]


@pytest.mark.postgres
def test_maintenance_commands_work_on_postgresql(whip, workspace, ticket):
    with PostgresServer() as server:
        whip.env["WHIP_STORE"] = server.create_database()
        target, _ = ticket(SECRET, "T-1"), ticket(LONG, "T-2")
        whip("pin", target, "at", "assessed", "--as", "theirs").assert_ok()
        whip("suppose", "theirs").assert_ok()
        assert whip("verify", "--json").assert_ok().json["runs"] == 3
        assert whip("forget", "id=T-1", "--apply", "--json").assert_ok().json["runs"] == [target]
        tables = [path for path in (server.directory / "data" / "base").rglob("*") if path.is_file()]
        server.execute_as_admin("CHECKPOINT")
        assert not [path for path in tables if path.exists() and SECRET.encode() in path.read_bytes()]
        assert whip("prune", "--older-than", "0s", "--apply", "--json").assert_ok().json["runs"] == 1
        assert whip("verify", "--json").assert_ok().json["runs"] == 0
