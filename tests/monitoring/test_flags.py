import hashlib

import pytest

from tests.support.release_project import EXPECTED, OLD, ReleaseProject
from whip.store import schema

CLASS = hashlib.sha1(b"Desk|correct|").hexdigest()[:12]


def run_live(app, *names):
    runs = [app.run_question(name) for name in names]
    app.workspace.close()
    return runs


def run_reconcile(app, *options):
    decisions = app.whip("reconcile", "--json", *options).assert_ok().json["classes"]
    (decision,) = (entry for entry in decisions if entry["id"] == CLASS)
    return decision["action"], decision["reason"]


def count_open_flags(app):
    return sum(entry["open"] for entry in app.whip("flags", "--json").assert_ok().rows)


def dump_tables(app):
    with app.workspace.connect_database() as db:
        return {table.name: set(db.query(f"SELECT * FROM {table.name}")) for table in schema.get_table_layouts()}


def test_only_failed_live_reading_opens_flag(app):
    failed, _ = run_live(app, "greet", "sum")
    app.whip("run", "main.whip", "--input", {"question": {"id": "date"}}, "--rehearse").assert_ok()

    (group,) = app.whip("flags", "--json").assert_ok().rows

    assert (group["id"], group["open"], group["flags"][0]["run"]) == (CLASS, 1, failed.id)
    assert "whip pin --failing correct" in app.whip("flags").out


def test_flag_or_class_is_closed_manually_with_reason(app):
    run_live(app, "greet", "date", "unit")
    flag = app.workspace.project.flags()[0].flags[0].id
    app.whip("flags", "close", flag, "--reason", " ").assert_exit_code(2)
    app.whip("flags", "close", "flg_000000", "--reason", "gone").assert_exit_code(2)

    app.whip("flags", "close", flag[:10], "--reason", "a test run").assert_ok()
    assert count_open_flags(app) == 2
    app.whip("flags", "close", CLASS, "--reason", "known").assert_ok()

    assert count_open_flags(app) == 0
    assert [entry.reason for entry in app.workspace.project.flags(closed=True)[0].flags] == [
        "a test run",
        "known",
        "known",
    ]


def test_excluded_class_retires_after_live_runs_without_flags(app):
    run_live(app, "greet", "date")
    assert run_reconcile(app)[0] == "keep"
    app.configure('[flags]\nexclude = ["correct"]')
    assert "no live runs since" in run_reconcile(app, "--apply")[1]
    run_live(app, "unit")

    before = dump_tables(app)
    action, reason = run_reconcile(app)
    assert (action, dump_tables(app), count_open_flags(app)) == ("retire", before, 2)

    assert run_reconcile(app, "--apply") == (action, reason)
    assert [entry.reason for entry in app.workspace.project.flags(closed=True)[0].flags] == [reason] * 2
    after = dump_tables(app)
    assert app.whip("reconcile", "--apply", "--json").assert_ok().json["retired"] == 0
    assert dump_tables(app) == after


def test_one_flag_after_fix_keeps_class_open(app):
    run_live(app, "greet", "date")
    app.set_answers(EXPECTED | {"unit": "5000"})
    app.require_approval().release()
    run_live(app, "sum", "unit")

    message = app.whip("reconcile", "--apply").assert_ok().out

    assert "1 fresh flag since release" in message and "keeps the whole class open" in message
    assert count_open_flags(app) == 3


@pytest.mark.slow
def test_reading_class_retires_only_when_flagged_runs_pass_under_current_release(app):
    _, still_wrong = run_live(app, "greet", "date")
    app.set_answers(OLD | {"greet": "hello"})
    app.require_approval().commit()
    app.release()
    run_live(app, "sum")
    assert f"run {still_wrong.id} still fails" in run_reconcile(app, "--apply")[1]

    app.set_answers(EXPECTED)
    assert "not the release's" in run_reconcile(app, "--apply")[1]
    app.release()
    assert "no live runs since" in run_reconcile(app, "--apply")[1]
    run_live(app, "sum")
    app.workspace.pop_call_counts()

    before = dump_tables(app)
    assert (run_reconcile(app)[0], dump_tables(app)) == ("retire", before)
    assert "its own runs pass when regenerated (2 of 2)" in run_reconcile(app, "--apply")[1]
    assert (count_open_flags(app), app.workspace.pop_call_counts()) == (0, {"answer": 4})


@pytest.mark.slow
def test_recheck_under_next_release_shares_answers_until_run_is_deleted(app):
    run_live(app, "greet")
    app.require_approval()
    call_counts = []
    for old, new in (("Dear customer", "Dear friend"), ("Dear friend", "Dear reader")):
        app.workspace.edit_file("main.whip", old, new)
        app.release()
        run_live(app, "sum")
        app.workspace.pop_call_counts()
        assert "still fails" in run_reconcile(app, "--apply")[1]
        call_counts.append(app.workspace.pop_call_counts())

    assert call_counts == [{"answer": 1}, {}]
    app.whip("forget", "id=greet", "--apply").assert_ok()
    assert not [row for row in dump_tables(app)["answers"] if '"hi"' in row[-1]]


def test_failed_recheck_is_not_resampled(app):
    run_live(app, "greet")
    app.set_answers(OLD | {"unit": "5 km"})
    app.require_approval().release()
    run_live(app, "sum")
    app.workspace.pop_call_counts()

    assert run_reconcile(app, "--apply") == run_reconcile(app, "--apply")
    assert app.workspace.pop_call_counts() == {"answer": 1}


@pytest.mark.parametrize(
    ("old", "new", "message"), [("gauge correct", "gauge other", "is gone"), ('["hello"', '["hi", "hello"', "edited")]
)
def test_removing_or_weakening_gauge_retires_no_flag(app, old, new, message):
    run_live(app, "greet")
    app.workspace.edit_file("main.whip", old, new)
    app.require_approval().release(gate=("--accept-gauge-change", "correct"))
    run_live(app, "sum")

    assert message in run_reconcile(app, "--apply")[1]
    assert app.workspace.project.flags(CLASS)[0].open == 1


def test_late_failing_label_opens_flag(workspace):
    app = ReleaseProject(workspace)
    run_live(app, "greet", "sum")
    workspace.write("labels.csv", "id,text\ngreet,hello\nsum,4\n")
    app.whip("label", "labels.csv", "--key", "id").assert_ok()
    assert count_open_flags(app) == 1


def test_drift_opens_flag_and_closing_it_acknowledges_drift(app):
    answers = {f"other_{name}": text for name, text in EXPECTED.items()}  # Distinct results make distinct inputs.
    app.set_answers(OLD | answers | {"fee": "free"})
    app.workspace.edit_file("main.whip", '["hello"', '["free", "hello"')
    for name in (*answers, "fee"):
        app.workspace.project.pin(app.run_question(name).id, at="drafted", name=name)
    app.whip("settle", "correct").assert_ok()
    run_live(app, *["greet"] * 25)

    (drift,) = [entry for entry in app.whip("flags", "--json").rows if entry["kind"] == "drift"]
    app.whip("flags", "close", drift["id"], "--reason", "seen").assert_ok()

    assert not any(row.drift for row in app.workspace.project.gauges())
    assert count_open_flags(app) == 25
