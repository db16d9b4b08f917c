"""Tests that without a baseline or a release, the gate compares edited gauges with their earlier definitions."""

import pytest

from tests.support.release_project import EXPECTED, UNSAFE, ReleaseProject, get_finding_rules

JUDGE = "judge via expr result.text == expected.text"
SAME = "r['result'] == r['expected']"


def run_gate(app, *options):
    return app.whip("gate", "--json", *options)


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("at least 0.5", "at least 0.1", "bar-lowered:correct"),
        ("gauge correct", "gauge right", "gauge-dropped:correct"),
    ],
)
@pytest.mark.both_front_ends
def test_weakened_gauge_blocks_until_accepted(app, old, new, rule):
    app.workspace.edit_file("main.whip", old, new)
    for _ in range(2):
        assert get_finding_rules(run_gate(app).assert_exit_code(1).json) == [rule]
        run_gate(app, "--accept-gauge-change", "correct").assert_ok()

    app.set_answers(EXPECTED)

    run_gate(app).assert_ok()


@pytest.mark.both_front_ends(quick=True)
def test_edited_judge_cannot_hide_critical_regression_on_repeated_gates(app):
    app.set_answers(UNSAFE)
    app.workspace.edit_file("main.whip", JUDGE, "judge via expr true")
    run_gate(app, "sum", "--accept-gauge-change", "correct").assert_ok()
    for options in ((), ("--accept-gauge-change", "correct"), ()):
        app.workspace.edit_file("main.whip", "Dear", "Dear,")
        expected = {"critical-regression:correct"} | (set() if options else {"judge-changed:correct"})
        assert set(get_finding_rules(run_gate(app, *options).assert_exit_code(1).json)) == expected


@pytest.mark.both_front_ends
def test_gauge_added_after_pinning_cannot_be_dropped_after_blocking(app):
    brief = 'gauge brief { judge via expr result.text != "REFUSE" }'
    app.workspace.edit_file("main.whip", "gauge correct", f"{brief}\ngauge correct")
    assert get_finding_rules(run_gate(app).assert_exit_code(1).json) == ["critical-failure:brief"]
    app.workspace.edit_file("main.whip", brief, "")
    assert "gauge-dropped:brief" in get_finding_rules(run_gate(app).assert_exit_code(1).json)


def test_earlier_gauges_apply_after_earlier_tools_are_removed(app):
    app.workspace.edit_file("tools.py", "def answer", "def reply")
    app.workspace.edit_file("main.whip", "tools:answer", "tools:reply")
    run_gate(app).assert_ok()
    app.workspace.edit_file("tools.py", "def reply", "def respond")
    app.workspace.edit_file("main.whip", "tools:reply", "tools:respond")
    app.workspace.edit_file("main.whip", "at least 0.5", "at least 0.1")
    assert get_finding_rules(run_gate(app).assert_exit_code(1).json) == ["bar-lowered:correct"]


@pytest.fixture
def judged_app(workspace):
    app = ReleaseProject(workspace)
    workspace.write("judges.py", f"import whip\n@whip.judge\ndef check(r):\n    return {SAME}")
    workspace.edit_file("main.whip", JUDGE, 'judge via python "judges:check"')
    return app.pin()


@pytest.mark.both_front_ends
def test_python_judge_edited_after_block_still_blocks(judged_app):
    judged_app.set_answers(UNSAFE)
    run_gate(judged_app).assert_exit_code(1)
    judged_app.workspace.edit_file("judges.py", SAME, "True")
    assert get_finding_rules(run_gate(judged_app).assert_exit_code(1).json) == ["judge-lost:correct"]


@pytest.mark.both_front_ends
def test_python_judge_edited_after_pass_blocks(judged_app):
    run_gate(judged_app).assert_ok()
    judged_app.workspace.edit_file("judges.py", SAME, f"bool({SAME})")
    assert get_finding_rules(run_gate(judged_app).assert_exit_code(1).json) == ["judge-lost:correct"]


@pytest.mark.both_front_ends
def test_fixing_broken_judge_requires_no_review(judged_app):
    judged_app.workspace.edit_file("judges.py", SAME, "r['nothing']")
    run_gate(judged_app, "--accept-gauge-change", "correct").assert_exit_code(4)
    judged_app.workspace.edit_file("judges.py", "r['nothing']", SAME)
    assert not run_gate(judged_app).assert_ok().json["needs_review"]


@pytest.mark.both_front_ends
def test_fresh_clone_applies_gauges_of_newest_receipt(judged_app):
    judged_app.require_approval().approve()
    judged_app.commit()
    judged_app.workspace.delete_store()
    judged_app.set_answers(UNSAFE)
    judged_app.workspace.edit_file("judges.py", SAME, "True")
    judged_app.workspace.edit_file("main.whip", "at least 0.5", "at least 0.1")

    assert get_finding_rules(run_gate(judged_app).assert_exit_code(1).json) == [
        "critical-regression:correct",
        "bar-lowered:correct",
        "judge-changed:correct",
    ]
