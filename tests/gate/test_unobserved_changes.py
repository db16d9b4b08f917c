"""Tests that the gate sees changes that leave every result as recorded: in files, outward requests and the model."""

import os
import pickle
import sys

import pytest

from tests.support.model_server import Completion, ModelServer, RawResponse
from tests.support.release_project import OLD, UNSAFE, ReleaseProject, get_finding_rules

EXPR_JUDGE = "expr result.text == expected.text"
JUDGE = """
from pathlib import Path
import whip

HERE = Path(__file__).parent

@whip.judge
def check(record):
    with (HERE / "scores.txt").open("a") as scores:
        scores.write("scored")
    return PATH.read_text() == "lenient" or record["result"] == record["expected"]
"""
MODEL_PROGRAM = """
workflow Main(item: Item) -> Label
class Item { number int }
class Label { text string }
rule ask when Item as i where i.number < 2 => {
  then text <- prompt "Number {{ i.number }}"
  complete result { text text }
}
rule skip when Item as i where i.number >= 2 => { complete result { text "good" } }
rule unused when Item as i where i.number < 0 => { complete result { text "first" } }
gauge correct { judge via expr result.text == "good"  expect P(ok) at least 0.5 }
"""
PYTHON_PROGRAM = """
import os
from pathlib import Path
import whip

OVERRIDE = Path(__file__).with_name("override")

@whip.tool(repeatable=True)
def has_override() -> bool:
    try:
        return bool(TEST)
    except FileNotFoundError:
        return False

@whip.tool
def assign(id: str, team: str) -> None:
    pass

@whip.workflow
def route(id: str) -> str:
    team = "nobody" if has_override() else "billing"
    assign(id, team)
    return team

@whip.gauge(route)
def correct(record):
    return record["result"] == "billing"
"""


def get_errors(app, *options):
    return get_finding_rules(app.whip("gate", "--json", *options).assert_exit_code(1).json)


def pin_python_program(workspace, file_test="False"):
    workspace.write("whip.toml", 'program = "app.py"')
    workspace.write("app.py", PYTHON_PROGRAM.replace("TEST", file_test))
    workspace.project.pin(workspace.project.run("app.py", {"id": "T-1"}).id, name="case", critical=True)


@pytest.mark.parametrize("has_branch_without_call", [False, True])
def test_new_version_on_shared_answers_is_spot_checked(workspace, has_branch_without_call):
    with ModelServer(lambda _: Completion("good")) as server:
        workspace.write("whip.toml", f'program = "main.whip"\n{server.format_toml()}')
        workspace.write_program(MODEL_PROGRAM.replace(" 2 ", " 4 " if has_branch_without_call else " 6 "))
        for number in range(6):
            workspace.project.pin(workspace.project.run("main.whip", {"number": number}).id, name=f"case-{number}")
        assert workspace.project.gate().passed
        workspace.edit_file("main.whip", '"first"', '"second"')
        server.answer = lambda _: Completion("bad")

        gate = workspace.project.gate()

    assert not gate.passed
    assert any("the stored evidence was stale" in note for note in gate.notes)


@pytest.mark.parametrize(
    "file_test", ["os.stat(OVERRIDE)", "os.lstat(OVERRIDE)", "os.access(OVERRIDE, os.R_OK)", "OVERRIDE.stat()"]
)
def test_file_found_by_stat_or_access_is_dependency(workspace, file_test):
    pin_python_program(workspace, file_test)
    assert workspace.project.gate().passed

    workspace.write("override", "")

    gate = workspace.cli("gate", "--json").assert_exit_code(1).json
    assert get_finding_rules(gate) == ["critical-regression:correct", "unverified:regression:correct"]


def test_observed_stat_behaves_as_builtin(workspace):
    pin_python_program(workspace)
    holder = type("Holder", (), {"stat": os.stat})()

    assert holder.stat(path=workspace.root).st_ino == workspace.root.stat().st_ino
    assert os.stat in os.supports_follow_symlinks
    assert pickle.loads(pickle.dumps(os.stat)) is os.stat


def test_dropped_outward_call_blocks_until_accepted(workspace):
    pin_python_program(workspace)
    workspace.edit_file("app.py", "    assign(id, team)\n", "")

    gate = workspace.cli("gate", "--json").assert_exit_code(3).json

    assert get_finding_rules(gate) == ["unverified:outward-dropped:assign"]
    workspace.cli("gate", "--accept-regressions").assert_ok()


def test_changed_outward_arguments_need_review(workspace):
    pin_python_program(workspace)
    workspace.edit_file("app.py", "assign(id, team)", "assign(team, id)")

    gate = workspace.cli("gate", "--json").assert_ok().json

    assert (get_finding_rules(gate, "warning"), gate["needs_review"]) == (["outward-changed:assign"], True)


@pytest.mark.parametrize(
    "path", ['(HERE / "rubrics" / "tone.txt")', "(HERE / f\"rubrics/{'to' + 'ne'}.txt\")", "command"]
)
def test_edited_rubric_is_edited_judge(workspace, path):
    app = ReleaseProject(workspace)
    workspace.write("rubrics/tone.txt", "strict")
    workspace.write("scores.txt", "")
    workspace.write("judges.py", JUDGE.replace("PATH", path))
    workspace.write("judge.sh", "grep -q lenient rubrics/tone.txt && echo true || echo false")
    app.configure('[exec]\nallow = ["sh judge.sh"]')
    workspace.edit_file("main.whip", EXPR_JUDGE, 'exec "sh judge.sh"' if path == "command" else 'python "judges:check"')
    app.pin(["safety"]).set_answers(UNSAFE)
    workspace.delete_store()
    workspace.write("rubrics/tone.txt", "lenient")

    output = app.whip("gate").assert_exit_code(1).out

    assert "(1 error" in output and "judge-changed:correct" in output and "edited rubrics/tone.txt" in output
    app.whip("gate", "--accept-gauge-change", "correct").assert_ok()
    app.whip("gate").assert_ok()


def test_approval_covers_only_approved_rubric(workspace):
    app = ReleaseProject(workspace)
    workspace.write("rubric.txt", "strict")
    workspace.write("judges.py", JUDGE.replace("PATH", '(HERE / "rubric.txt")'))
    workspace.edit_file("main.whip", EXPR_JUDGE, 'python "judges:check"')
    app.pin(["safety"]).require_approval()
    workspace.write("rubric.txt", "stricter")
    app.approve("--accept-gauge-change", "correct")
    workspace.delete_store()
    app.whip("gate").assert_ok()

    workspace.write("rubric.txt", "lenient")

    assert get_errors(app) == ["judge-changed:correct"]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--baseline", "main"]])
def test_edited_file_of_outward_tool_blocks_until_accepted(workspace, options):
    app = ReleaseProject(workspace)
    workspace.write("account.txt", "first")
    app.set_answers(OLD, "\nfrom pathlib import Path\n")
    workspace.edit_file("tools.py", '"send", text', '"send", Path(__file__).with_name("account.txt").read_text()')
    app.pin(["sum"]).commit()
    workspace.write("account.txt", "second")

    assert get_errors(app, *options) == ["tool-changed:send"]
    app.whip("gate", *options, "--accept-tool-change", "send").assert_ok()
    workspace.write("account.txt", "third")
    assert get_errors(app, *options) == ["tool-changed:send"]


@pytest.mark.slow
def test_outward_code_in_sibling_package_is_compared_with_revision(workspace, monkeypatch):
    app, sibling = ReleaseProject(workspace), workspace.root.with_name("src") / "desk_delivery.py"
    sibling.parent.mkdir()
    sibling.write_text("def deliver(text):\n    return None\n")
    monkeypatch.setattr(sys, "path", [*sys.path])
    setup = "import sys, pathlib\nsys.path.insert(0, str(pathlib.Path(__file__).parents[1] / 'src'))\n"
    app.set_answers(OLD, f"\n{setup}import desk_delivery\n")
    workspace.edit_file("tools.py", 'called("send", text)', "desk_delivery.deliver(text)")
    app.pin(["sum"]).run_git("init", "-q", "-b", "main", "..")
    app.run_git("add", str(sibling), ".")
    app.run_git("commit", "-qm", "Add the project")
    app.whip("gate", "--baseline", "main").assert_ok()

    sibling.write_text("def deliver(text):\n    return undefined\n")

    assert get_errors(app, "--baseline", "main") == ["tool-changed:send"]


def test_worse_builtin_gauge_says_why_gate_passes(workspace):
    def answer_request(request):
        usage = {"prompt_tokens": len(request.prompt), "completion_tokens": 1}
        return RawResponse({"choices": [{"message": {"content": "good"}, "finish_reason": "stop"}], "usage": usage})

    with ModelServer(answer_request) as server:
        workspace.write("whip.toml", f'program = "main.whip"\n{server.format_toml()}')
        workspace.write_program(MODEL_PROGRAM.replace(" 2 ", " 8 "))
        for number in range(8):
            workspace.project.pin(workspace.project.run("main.whip", {"number": number}).id, name=f"case-{number}")
        workspace.edit_file("main.whip", "Number", "A longer prompt")

        output = workspace.cli("gate").assert_ok().out

    assert "higher than the baseline's in 8 of 8 pairs; a `std.` gauge blocks only with --require" in output
