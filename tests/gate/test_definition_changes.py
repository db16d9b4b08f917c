"""Tests that the gate blocks on edits that its cases cannot test: of outward tools, and of the pins' judges."""

import json
import sys

import pytest

from tests.support.release_project import EXPECTED, UNSAFE, ReleaseProject, get_finding_rules

EXPR_JUDGE = "expr result.text == expected.text"
PYTHON_JUDGE = "import whip\n@whip.judge\ndef check(r):\n    return r['result'] == r['expected']"


def get_errors(app, *options):
    return get_finding_rules(app.whip("gate", "--json", *options).assert_exit_code(1).json)


def break_outward_tool(app):
    app.workspace.edit_file("tools.py", 'called("send", text)', 'called("send", txet)')


def convert_pins_to_format_1(app):
    for file in (app.root / "pins").glob("*.json"):
        pin = json.loads(file.read_text())
        del pin["definitions"]
        file.write_text(json.dumps(pin | {"format": 1}))


@pytest.mark.slow
@pytest.mark.parametrize("baseline", ["recordings", "fresh clone", "format 1 pins", "file", "revision", "release"])
@pytest.mark.both_front_ends
def test_edited_outward_tool_blocks_until_accepted_in_receipt(app, baseline):
    options = {"file": ["--baseline", "old.whip"], "revision": ["--baseline", "main"]}.get(baseline, [])
    app.workspace.write_variant("", "", name="old.whip")
    app.require_approval().commit()
    if baseline == "release":
        app.release()
    elif baseline == "fresh clone":
        app.workspace.delete_store()
    elif baseline == "format 1 pins":
        convert_pins_to_format_1(app)
    break_outward_tool(app)

    assert get_errors(app, *options) == ["tool-changed:send"]
    app.whip("approve", "--key", app.get_key_path()).assert_exit_code(1)

    approval = app.approve(*options, "--accept-tool-change", "send")
    assert json.loads((app.root / approval["file"]).read_text())["accepted_tool_changes"] == ["send"]


@pytest.mark.slow
@pytest.mark.both_front_ends(quick=True)
def test_acceptance_covers_only_the_accepted_code(app):
    break_outward_tool(app)
    app.whip("gate", "sum", "--accept-tool-change", "send").assert_ok()
    assert get_errors(app) == ["tool-changed:send"]
    app.whip("gate", "--accept-tool-change", "send").assert_ok()

    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    assert app.approve()["accepted_tool_changes"] == ["send"]

    app.workspace.edit_file("tools.py", "txet", "txt")
    assert get_errors(app) == ["tool-changed:send"]


@pytest.mark.both_front_ends
def test_pinning_old_run_again_does_not_hide_edited_tool(app):
    break_outward_tool(app)
    for pin in app.workspace.project.pins():
        app.workspace.project.pin(pin.run, at="drafted", name=pin.scenario, expected=pin.expected, force=True)

    assert get_errors(app) == ["tool-changed:send"]


def test_edited_script_of_outward_command_blocks(workspace):
    app, command = ReleaseProject(workspace), f"{sys.executable} -S notify.py"
    app.configure('[exec]\nallow = ["*notify.py"]')
    workspace.write("notify.py", "")
    workspace.edit_file("main.whip", 'call send("Dear customer: {{ d.text }}")', f'exec "{command}"')
    app.pin(["sum"])
    workspace.write("notify.py", "undefined")

    assert get_errors(app) == [f"tool-changed:{command}"]
    app.whip("gate", "--accept-tool-change", command).assert_ok()


@pytest.mark.both_front_ends
def test_edit_of_repeatable_tool_needs_no_acceptance_and_cannot_be_accepted(app):
    app.set_answers(EXPECTED)

    assert app.approve()["accepted_tool_changes"] == []
    assert "no outward tool" in app.whip("gate", "--accept-tool-change", "answer").assert_exit_code(2).err


@pytest.mark.both_front_ends
def test_format_1_pins_without_store_ask_for_review(app):
    convert_pins_to_format_1(app)
    app.workspace.delete_store()
    break_outward_tool(app)

    gate = app.whip("gate", "--json").assert_ok().json

    assert gate["needs_review"] and "tool-unknown" in get_finding_rules(gate, "warning")


@pytest.mark.both_front_ends(quick=True)
def test_settle_names_edited_outward_tool_as_not_exercised(app):
    assert app.workspace.project.settle("correct").unexercised == ()
    break_outward_tool(app)

    assert app.workspace.project.settle("correct").unexercised == ("send",)
    assert "not exercised: outward send" in app.whip("settle", "correct").out


@pytest.mark.parametrize(
    ("judge", "has_store", "options"),
    [("python", True, []), ("python", False, []), ("python", True, ["--baseline", "old.whip"]), ("expr", False, [])],
)
@pytest.mark.both_front_ends
def test_weakened_judge_blocks_until_accepted(workspace, judge, has_store, options):
    app = ReleaseProject(workspace)
    if judge == "python":
        workspace.write("judges.py", PYTHON_JUDGE)
        workspace.edit_file("main.whip", EXPR_JUDGE, 'python "judges:check"')
    app.workspace.write_variant("", "", name="old.whip")
    app.pin().set_answers(UNSAFE)
    if judge == "python":
        workspace.edit_file("judges.py", "r['result'] == r['expected']", "True")
    else:
        workspace.edit_file("main.whip", EXPR_JUDGE, "expr true")
    app.pin(["sum#2"])  # One pin with the weakened judge does not override the others.
    if not has_store:
        workspace.delete_store()

    for _ in range(2):
        assert get_errors(app, *options) == ["judge-changed:correct"]
    gate = app.whip("gate", "--json", *options, "--accept-gauge-change", "correct").assert_ok().json
    assert gate["accepted_gauge_changes"] == ["correct"]


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [("least 0.5", "least 0.1", "bar-lowered:correct"), ("gauge correct", "gauge right", "gauge-dropped:correct")],
)
@pytest.mark.both_front_ends
def test_fresh_clone_detects_weakened_gauge_until_it_is_approved(app, old, new, rule):
    app.require_approval().workspace.delete_store()
    app.workspace.edit_file("main.whip", old, new)
    assert get_errors(app) == [rule]

    app.approve("--accept-gauge-change", "correct")
    app.workspace.delete_store()

    app.whip("gate").assert_ok()


@pytest.mark.both_front_ends
def test_raised_bar_and_new_label_need_no_acceptance_and_keep_recorded_judge(app):
    app.workspace.write("labels.csv", "id,expected.text\ngreet,hi\n")
    before = json.loads((app.root / "pins/greet.json").read_text())["definitions"]
    app.workspace.edit_file("main.whip", "least 0.5", "least 0.6")
    app.whip("label", "labels.csv", "--key", "id").assert_ok()
    app.workspace.delete_store()

    app.whip("gate").assert_ok()
    assert json.loads((app.root / "pins/greet.json").read_text())["definitions"] == before


@pytest.mark.parametrize(
    ("function", "is_released", "rule"),
    [
        ("deliver", False, "tool-changed:send"),
        ("deliver", True, "tool-changed:send"),
        ("compare", False, "judge-changed:correct"),
    ],
)
@pytest.mark.both_front_ends
def test_edit_in_sibling_package_blocks(workspace, monkeypatch, function, is_released, rule):
    app, sibling = ReleaseProject(workspace), workspace.root.with_name("src") / "desk_shared.py"
    sibling.parent.mkdir()
    sibling.write_text("def deliver(text):\n    return None\n\ndef compare(a, b):\n    return a == b\n")
    monkeypatch.syspath_prepend(sibling.parent)
    workspace.edit_file("tools.py", 'called("send", text)', "import desk_shared; desk_shared.deliver(text)")
    judge = PYTHON_JUDGE.replace("r['result'] == r['expected']", "desk_shared.compare(r['result'], r['expected'])")
    workspace.write("judges.py", f"import desk_shared\n{judge}")
    workspace.edit_file("main.whip", EXPR_JUDGE, 'python "judges:check"')
    app.pin()
    if is_released:
        app.require_approval().approve()
        app.whip("release").assert_ok()
    options = ["--baseline", "main.whip"] * is_released

    old, new = {"deliver": ("None", "undefined"), "compare": ("a == b", "True")}[function]
    sibling.write_text(sibling.read_text().replace(old, new))

    assert get_errors(app, *options) == [rule]
