"""Tests that only experiments import code that no receipt covers."""

import sys

import pytest

from tests.support.release_project import OLD, ReleaseProject

JUDGE = (
    "import whip\nfrom tools import called\n\n@whip.judge\ndef check(record):\n    called('judged')\n    return True\n"
)
COMMANDS = [
    ["gauges"],
    ["gauges", "--program", "main.whip"],
    ["flags"],
    ["claims"],
    ["report"],
    ["doctor"],
    ["reconcile"],
    ["label", "labels.csv", "--key", "id"],
    ["diff", "sum", "--program", "main.whip"],
    ["pin", "last", "--as", "again"],
]


@pytest.fixture
def judged_app(workspace):
    app = ReleaseProject(workspace)
    workspace.write("judges.py", JUDGE)
    workspace.edit_file("main.whip", "expr result.text == expected.text", 'python "judges:check"')
    workspace.write("labels.csv", "id,expected.text\nsum,4\n")
    workspace.write("improvements.yml", "improvements: []\n")
    app.pin(["sum", "safety"]).require_approval().release()
    return app


@pytest.mark.slow
@pytest.mark.parametrize("file", ["tools.py", "judges.py"])
@pytest.mark.both_front_ends
def test_commands_that_are_not_experiments_import_no_unapproved_code(judged_app, file):
    app = judged_app
    app.workspace.write(file, (app.root / file).read_text() + "called('imported')\n")
    app.whip.run_subprocess("settle", "correct").assert_exit_code(3)
    assert app.workspace.pop_call_counts()["imported"] == 1

    for command in COMMANDS:
        app.whip(*command).assert_ok()
        assert app.workspace.pop_call_counts() == {}, command

    assert "no receipt covers" in app.whip("doctor").out
    (row,) = [row for row in app.whip("gauges", "correct", "--json").rows if row["current"]]
    assert (row["regen"], row["regen_mean"]) == (2, 1.0)


def test_live_run_is_scored_by_edited_judge_only_after_approval(judged_app):
    app, project = judged_app, judged_app.workspace.project
    app.workspace.edit_file("judges.py", "return True", "return bool(record)")
    app.workspace.pop_call_counts()

    assert app.run_question("greet").result == {"text": OLD["greet"]}

    (row,) = project.gauges("correct")
    assert app.workspace.pop_call_counts() == {"answer": 1, "send": 1}
    assert row.live_errors == 1 and "no receipt covers" in row.live_error
    app.approve("--accept-gauge-change", "correct")
    (row,) = project.gauges("correct")
    assert (row.live, row.live_errors) == (3, 0)


def test_edited_script_of_command_judge_does_not_run_on_live_run(workspace):
    app = ReleaseProject(workspace)
    workspace.write("judge.py", "print('true')")
    workspace.edit_file("main.whip", "expr result.text == expected.text", f'exec "{sys.executable} -S judge.py"')
    app.require_approval('[exec]\nallow = ["*judge.py"]')
    rehearsal = workspace.project.run("main.whip", {"question": {"id": "sum"}}, rehearse=True)
    workspace.project.pin(rehearsal.id, name="sum")
    app.approve()
    workspace.write("judge.py", "open('ran', 'w')\nprint('true')")

    app.run_question("greet")

    assert workspace.project.gauges("correct")[0].live_errors == 1
    assert not (app.root / "ran").exists()
