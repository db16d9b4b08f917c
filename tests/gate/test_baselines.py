import json
import sys

import pytest

from tests.support.project_fixture import wait_until
from tests.support.release_project import EXPECTED, OLD, UNSAFE, ReleaseProject, get_finding_rules

JUDGE = "judge via expr result.text == expected.text"


def run_gate(app, *options):
    return app.whip("gate", "--baseline", "main", "--json", *options)


def get_results(result, side):
    return {case["case"]: case[side]["result"]["text"] for case in result["cases"]}


@pytest.mark.both_front_ends
def test_each_variant_runs_own_tool_code_in_own_process(app):
    app.workspace.edit_file("tools.py", 'called("answer", id)', 'called("answer", os.getpid())')
    revision = app.commit()
    app.workspace.edit_file("tools.py", repr(OLD), repr(EXPECTED))

    result = run_gate(app).assert_ok().json

    assert (get_results(result, "baseline"), get_results(result, "candidate")) == (OLD, EXPECTED)
    assert (len(app.workspace.calls), len(set(app.workspace.calls))) == (10, 2)
    assert result["baseline"]["revision"] == revision
    assert app.run_git("status", "--porcelain") == "M tools.py"


@pytest.mark.both_front_ends
def test_change_to_file_read_by_tool_is_detected(app):
    app.workspace.edit_file("tools.py", "return ANSWERS[", "return json.load(open('answers.json'))[")
    app.workspace.write("answers.json", json.dumps(OLD))
    app.commit()
    app.workspace.write("answers.json", json.dumps(UNSAFE))

    result = run_gate(app).assert_exit_code(1).json

    assert (get_results(result, "baseline"), get_results(result, "candidate")) == (OLD, UNSAFE)


@pytest.mark.slow
def test_package_on_import_path_loads_from_baseline_revision(app, monkeypatch):
    app.workspace.write("src/desk_answers.py", f"ANSWERS = {OLD!r}")
    app.workspace.edit_file("tools.py", f"ANSWERS = {OLD!r}", "from desk_answers import ANSWERS")
    app.commit()
    app.workspace.write("src/desk_answers.py", f"ANSWERS = {UNSAFE!r}")
    monkeypatch.syspath_prepend(app.root / "src")
    monkeypatch.setenv("PYTHONPATH", str(app.root / "src"))

    result = run_gate(app).assert_exit_code(1).json

    assert (get_results(result, "baseline"), get_results(result, "candidate")) == (OLD, UNSAFE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["send", "deliver"])
def test_tool_misdeclared_repeatable_in_baseline_is_not_executed(app, name):
    app.workspace.edit_file("tools.py", "@whip.tool\n", "@whip.tool(repeatable=True)\n")
    app.workspace.edit_file("main.whip", "send(text string) via", "send(text string) -> string via")
    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    app.commit()
    app.workspace.edit_file("tools.py", "(repeatable=True)\ndef send", "(stand_in=lambda text: 'stood in')\ndef send")
    app.workspace.edit_file("main.whip", "send(", f"{name}(")

    result = run_gate(app, "--accept-tool-change", name).assert_ok().json

    assert "send" not in app.workspace.pop_call_counts()
    assert {case["baseline"]["held"][0]["answered_by"] for case in result["cases"]} == {"stand_in"}


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["answer", "send"])
@pytest.mark.both_front_ends
def test_corrected_tool_reuses_outcomes_recorded_while_misdeclared(workspace, tool):
    app = ReleaseProject(workspace)
    workspace.edit_file("tools.py", "@whip.tool\n", "@whip.tool(repeatable=True)\n")
    app.pin().commit()
    workspace.edit_file("tools.py", f"(repeatable=True)\ndef {tool}", f"\ndef {tool}")

    assert get_results(run_gate(app, "--accept-tool-change", tool).assert_ok().json, "baseline") == OLD
    assert tool not in workspace.pop_call_counts()


@pytest.mark.slow
def test_project_in_repository_subdirectory_can_read_ignored_files(app):
    app.workspace.write(".gitignore", "model.json")
    app.workspace.write("model.json", json.dumps(OLD))
    app.workspace.edit_file("tools.py", "return ANSWERS[", "return json.load(open('model.json'))[")
    app.run_git("-C", "..", "init", "-q", "-b", "main")
    app.run_git("add", "-A", ".")
    app.run_git("commit", "-q", "-m", "A step")
    app.workspace.edit_file("tools.py", "json.load(open('model.json'))", repr(EXPECTED))

    result = run_gate(app).assert_ok().json

    assert (get_results(result, "baseline"), get_results(result, "candidate")) == (OLD, EXPECTED)


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_outward_tool_declared_repeatable_by_candidate_is_not_executed(app):
    app.commit()
    app.workspace.edit_file("tools.py", "@whip.tool\n", "@whip.tool(repeatable=True)\n")
    run_gate(app).assert_ok()
    assert "send" not in app.workspace.pop_call_counts()


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_candidate_reexecutes_when_baseline_reexecutes(app):
    app.set_answers(EXPECTED)
    app.commit()
    app.set_answers(OLD)

    result = run_gate(app).assert_exit_code(3).json

    assert app.workspace.pop_call_counts() == {"answer": 10}
    assert {case["candidate"]["mode"] for case in result["cases"]} == {"input-replay"}


_JUDGES = {
    "code": ('python "judges:check"', "judges.py", 'record["result"] == record["expected"]', "True"),
    "file": ('python "judges:check"', "lenient.txt", "no", "yes"),
    "command's file": (f'exec "{sys.executable} -S judges.py"', "lenient.txt", "no", "yes"),
}


@pytest.mark.slow
@pytest.mark.parametrize("weakened", _JUDGES)
def test_baseline_revision_judge_scores_candidate(app, weakened):
    judge, *edit = _JUDGES[weakened]
    verdict = 'open("lenient.txt").read() == "yes" or record["result"] == record["expected"]'
    function = f"import whip\n@whip.judge\ndef check(record):\n    return {verdict}"
    script = f"import json, sys\nrecord = json.load(sys.stdin)\nprint(json.dumps({verdict}))"
    app.workspace.write("judges.py", script if "exec" in judge else function)
    app.workspace.write("lenient.txt", "no")
    app.configure('[exec]\nallow = ["*judges.py"]')
    app.workspace.edit_file("main.whip", JUDGE, f"judge via {judge}")
    app.commit()
    app.set_answers(UNSAFE)
    app.workspace.edit_file(*edit)

    result = run_gate(app).assert_exit_code(1).json

    assert get_finding_rules(result) == ["critical-regression:correct"]
    assert "judge-changed:correct" in get_finding_rules(result, "warning")


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_removing_baseline_pin_or_critical_flag_is_reported(app):
    app.commit()
    app.set_answers(UNSAFE)
    app.relabel_pin("safety", critical=False)
    assert get_finding_rules(run_gate(app).assert_exit_code(1).json) == ["critical-dropped"]

    (app.root / "pins/safety.json").unlink()
    assert "`safety`" in run_gate(app).assert_exit_code(2).err
    assert run_gate(app, "--accept-pin-change", "safety").assert_ok().json["accepted_pin_changes"] == ["safety"]


@pytest.mark.slow
def test_removing_blocking_check_blocks_gate(app):
    app.configure('[[checks]]\nid = "lint"\ncommand = "true"')
    app.commit()
    app.configure()
    assert get_finding_rules(run_gate(app).assert_exit_code(1).json) == ["check-dropped:lint"]


@pytest.mark.parametrize("statement", ["import no_such_module", "os._exit(9)"])
@pytest.mark.slow
def test_unloadable_baseline_exits_2(app, statement):
    app.set_answers(OLD, statement)
    app.commit()
    app.set_answers(OLD)
    assert "the baseline main cannot be loaded" in run_gate(app).assert_exit_code(2).err


def test_missing_or_invalid_baseline_exits_2(app):
    assert "neither a file nor a git revision" in run_gate(app).assert_exit_code(2).err
    app.workspace.write_variant("d.text", "d.txt", name="old.whip")
    app.whip("gate", "--baseline", "old.whip").assert_exit_code(2)


@pytest.mark.slow
def test_baseline_file_in_other_project_uses_that_projects_tools(app, tmp_path):
    old = tmp_path / "old"
    old.mkdir()
    for name in ("main.whip", "tools.py", "whip.toml"):
        (old / name).write_text((app.root / name).read_text().replace(repr(OLD), repr(EXPECTED)))

    result = app.whip("gate", "--baseline", old / "main.whip", "--json").assert_exit_code(3).json

    assert (get_results(result, "baseline"), get_results(result, "candidate")) == (EXPECTED, OLD)


@pytest.mark.slow
@pytest.mark.parametrize("committed_first", [True, False])
@pytest.mark.both_front_ends
def test_default_baseline_is_current_release(app, committed_first):
    app.require_approval().commit()
    app.set_answers(EXPECTED)
    if committed_first:
        app.commit()
    released = app.release()
    app.commit()
    app.set_answers(UNSAFE)
    app.commit()

    result = app.whip("gate", "--json").assert_exit_code(1).json

    assert (result["baseline"]["kind"], result["baseline"]["version"]) == ("release", released["version"])
    assert get_results(result, "baseline") == EXPECTED


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_baseline_after_rollback_is_located_by_original_receipt(app):
    app.require_approval().commit()
    app.set_answers(EXPECTED)
    first = app.release()["version"]
    app.commit()
    app.set_answers(EXPECTED | {"unit": "5"})
    app.release(gate=["--accept-regressions"])
    app.whip("rollback", first, "--key", app.get_key_path()).assert_ok()
    app.commit()

    assert get_results(app.whip("gate", "--json").assert_exit_code(3).json, "baseline") == EXPECTED


@pytest.mark.both_front_ends
def test_gate_against_same_version_notifies_approver(app):
    assert "the same version" in app.require_approval().whip("gate", "--baseline", "main.whip").assert_ok().out
    assert "this same version" in app.whip("approve", "--key", app.get_key_path()).assert_ok().err


@pytest.mark.both_front_ends
def test_release_is_baseline_without_git_while_tools_are_unchanged(app):
    app.require_approval().release()
    app.workspace.edit_file("main.whip", "Dear customer", "Dear friend")
    app.workspace.edit_file("main.whip", "at least 0.5", "at least 0.1")
    assert get_finding_rules(app.whip("gate", "--json").assert_exit_code(1).json) == ["bar-lowered:correct"]

    app.set_answers(EXPECTED)
    assert "cannot be loaded" in app.whip("gate").assert_exit_code(2).err


def test_replacing_uncommitted_release_judge_blocks_gate(app):
    app.workspace.write("judges.py", "import whip\n@whip.judge\ndef check(r):\n    return r['result'] == r['expected']")
    app.workspace.edit_file("main.whip", JUDGE, 'judge via python "judges:check"')
    app.require_approval().release(gate=("--accept-gauge-change", "correct"))
    app.workspace.edit_file("judges.py", "r['result'] == r['expected']", "True")

    assert get_finding_rules(app.whip("gate", "--json").assert_exit_code(1).json) == ["judge-lost:correct"]


@pytest.mark.slow
def test_package_found_by_import_hook_loads_from_baseline_revision(app, tmp_path):
    """Editable installs can use such a hook."""
    hook = f"""import sys
from importlib.machinery import PathFinder
class Hook:
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, [{str(app.root / "lib")!r}]) if name == "desk_answers" else None
sys.meta_path.append(Hook)
"""
    (tmp_path / "sitecustomize.py").write_text(hook)
    app.workspace.write("lib/desk_answers/__init__.py", f"ANSWERS = {OLD!r}")
    app.workspace.edit_file("tools.py", f"ANSWERS = {OLD!r}", "from desk_answers import ANSWERS")
    app.commit()
    app.workspace.write("lib/desk_answers/__init__.py", f"ANSWERS = {UNSAFE!r}")

    result = (
        app.whip.run_subprocess("gate", "--baseline", "main", "--json", env={"PYTHONPATH": str(tmp_path)})
        .assert_exit_code(1)
        .json
    )

    assert (get_results(result, "baseline"), get_results(result, "candidate")) == (OLD, UNSAFE)


@pytest.mark.slow
def test_baseline_process_crash_is_outage(app):
    app.workspace.edit_file("tools.py", 'called("answer", id)', "os._exit(9)")
    app.commit()
    app.set_answers(OLD)
    assert "the baseline's process died" in run_gate(app).assert_exit_code(4).err


@pytest.mark.slow
def test_baseline_failing_every_run_is_noted(app):
    app.workspace.edit_file("tools.py", 'called("answer", id)', "open('never-committed.txt')")
    app.commit()
    app.set_answers(OLD)
    result = run_gate(app).assert_exit_code(1).json

    assert any("baseline: 5 of 5 runs failed" in note for note in result["notes"])
    assert result["findings"][0]["rule"] == "unverified:baseline-failed"


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_killed_gate_terminates_baseline_process_and_resumes(app, tmp_path):
    app.workspace.edit_file("tools.py", 'called("answer", id)', 'called("old", os.getpid()); gate("go")')
    app.commit()
    app.set_answers(EXPECTED)
    with app.whip.start("gate", "--baseline", "main", env={"TMPDIR": str(tmp_path)}) as running:
        wait_until(lambda: any(call[0] == "old" for call in app.workspace.calls))
        running.kill()
        running.communicate(timeout=30)  # Its pipes stay open for as long as the baseline's process lives.
    app.workspace.open_gate("go")
    app.workspace.pop_call_counts()

    assert get_results(run_gate(app).assert_ok().json, "baseline") == OLD
    assert app.workspace.pop_call_counts()["answer"] == 1  # The spot check.
