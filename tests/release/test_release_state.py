"""Tests that release history, revocation and certificates survive the loss of the store."""

import json
import shutil

import pytest

from tests.support.release_project import ReleaseProject

QUESTION = {"question": {"id": "sum"}}


def roll_back(app, version):
    return app.whip("rollback", version, "--key", app.get_key_path(), "--json")


def list_history(app):
    return [(row["kind"], row["version"]) for row in app.whip("releases", "--json").assert_ok().rows]


@pytest.mark.slow
@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.both_front_ends
def test_rolled_back_version_is_untrusted_and_cannot_be_released(app, versions, has_store):
    first, second = versions
    rollback = roll_back(app, first).assert_ok().json
    if not has_store:
        app.workspace.delete_store()
    app.workspace.pop_call_counts()

    assert f"rolled back by {rollback['file']}" in app.whip("trust").assert_exit_code(1).out
    app.whip("run", "main.whip", "--input", QUESTION).assert_exit_code(1)
    app.whip("release").assert_exit_code(1)

    assert (app.workspace.pop_call_counts(), app.published) == ({}, [first, second])
    assert list_history(app) == [("rollback", first), ("release", second), ("release", first)]


@pytest.mark.both_front_ends
def test_rollback_revokes_in_running_process_until_new_signature(app, versions):
    first, second = versions
    project = app.workspace.project
    assert project.trust()
    roll_back(app, first).assert_ok()
    assert not project.trust()

    roll_back(app, second).assert_ok()
    assert project.trust()
    roll_back(app, first).assert_ok()
    assert not project.trust()

    assert "was rolled back" in "".join(project.approve(key=app.get_key_path()).notes)
    assert project.trust()


@pytest.mark.both_front_ends
def test_revocation_outlasts_removal_of_its_signer(app, versions):
    approvers, other_key = (app.root / "approvers").read_text(), app.get_key_path("other")
    app.workspace.write("approvers", f"{approvers}other@example.com {other_key.with_suffix('.pub').read_text()}")
    app.whip("rollback", versions[0], "--key", other_key).assert_ok()

    app.workspace.write("approvers", approvers)

    assert "rolled back" in app.whip("trust").assert_exit_code(1).out


@pytest.mark.both_front_ends
def test_fresh_store_continues_release_history(app, versions):
    first, second = versions
    app.commit()
    app.workspace.delete_store()

    assert "already the current release" in app.whip("release").assert_exit_code(1).err
    baseline = app.whip("gate", "--json").assert_ok().json["baseline"]
    assert (baseline["kind"], baseline["version"]) == ("release", second)
    app.workspace.edit_file("main.whip", "Dear friend", "Dear customer")
    assert "is a rollback" in app.whip("release").assert_exit_code(1).err
    assert roll_back(app, first).assert_ok().json["previous"] == second
    assert app.published == [first, second, first]


def test_rollback_refuses_edited_receipt_of_target(app, versions):
    target = app.workspace.project.releases()[-1]
    app.workspace.delete_store()
    app.workspace.edit_file(target.file, '"program": "main.whip"', '"program": "other.whip"')

    assert "signature does not match" in roll_back(app, versions[0]).assert_exit_code(1).err


@pytest.mark.both_front_ends
def test_next_release_step_writes_history_that_only_the_store_has(app, versions):
    shutil.rmtree(app.root / "releases/history")
    roll_back(app, versions[0]).assert_ok()
    app.workspace.delete_store()

    assert [kind for kind, _ in list_history(app)] == ["rollback", "release", "release"]


def test_damaged_history_file_is_named(app):
    app.workspace.write("releases/history/Desk-1.json", "<<<<<<< HEAD")

    assert "releases/history/Desk-1.json is damaged" in app.whip("releases").assert_exit_code(2).err


@pytest.mark.parametrize("source", ["store", "receipt"])
@pytest.mark.both_front_ends
def test_certificate_of_gate_starts_drift_detection(workspace, source):
    app = ReleaseProject(workspace)
    workspace.edit_file("main.whip", "result.text == expected.text", 'result.text != "wrong"')
    answers = {f"topic-{letter}": letter * 3 for letter in "abcdefghijkl"}
    app.set_answers(answers | {"new": "wrong"})
    for name in answers:
        workspace.project.pin(app.run_question(name).id, at="drafted", name=name)
    certified_by = "the gate"
    if source == "receipt":
        certified_by = app.require_approval().approve("--require", "correct:certified")["file"]
        assert json.loads((app.root / certified_by).read_text())["certificates"]["correct"]["threshold"] == 0.5
        workspace.delete_store()
    else:
        app.whip("gate", "--require", "correct:certified").assert_ok()

    workspace.project.run_many("main.whip", [{"question": {"id": f"new#{number}"}} for number in range(40)])

    (row,) = workspace.project.gauges("correct")
    assert row.certified_by == certified_by and row.drift.after < 40
    assert "DRIFT" in app.whip("gauges").out
    assert "drift" in {group.kind for group in workspace.project.flags()}
