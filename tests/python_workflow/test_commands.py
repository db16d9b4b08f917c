"""Every command that takes a program accepts `app.py` and `app.py:triage`."""

import json
import os
import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

from tests.python_workflow.conftest import TRIAGE
from tests.support.release_project import ReleaseProject
from whip.cli import main

REFUND = {"id": "T-1", "text": "I want a refund."}
SECOND_ROOT = """
@whip.workflow
def count_words(text: str) -> int:
    return len(text.split())
"""


class App:
    """A project with `app.py`, its fix `new.py`, and two pins. `suffix` follows each file name on a command line."""

    def __init__(self, workspace, suffix):
        self.workspace, self.whip, self.root = workspace, workspace.cli, workspace.root
        self.old, self.new = f"app.py{suffix}", f"new.py{suffix}"
        workspace.write_variant('"never"', '"refund"', of="app.py", name="new.py")
        workspace.write("tickets.csv", "id,text,team\nT-7,refund please,billing\nT-8,hello,general\n")
        options = ("--expect-column", "team", "--as", "t", "--program", self.old)
        self.whip("pin", "at", "assessed", "--from", "tickets.csv", *options).assert_ok()
        workspace.pop_call_counts()

    def run_ticket(self, program, ticket=REFUND):
        return self.whip("run", program, "--input", ticket, "--json")

    def require_approval(self):
        """Set approvers, and return the project that has the git and signing helpers."""
        tools = (self.root / "tools.py").read_text()
        release = ReleaseProject(self.workspace).require_approval()
        (self.root / "main.whip").unlink()
        self.workspace.write("tools.py", tools)
        self.workspace.edit_file("whip.toml", "main.whip", self.old)
        return release


@pytest.fixture(params=[pytest.param("", marks=pytest.mark.slow), ":triage"], ids=["file", "file:workflow"])
def app(request, workspace, write_app):
    """With `:triage` the file has a second root workflow, so a command fails if it drops that suffix."""
    write_app(TRIAGE + SECOND_ROOT * bool(request.param))
    return App(workspace, request.param)


def test_suppose_diff_gauges_and_report(app):
    app.run_ticket(app.old).assert_ok()
    app.whip("pin", "last", "at", "assessed", "--as", "case", "--expect", {"team": "billing"}).assert_ok()
    app.whip("suppose", "--all", "--program", app.new).assert_ok()
    # At the default alpha, the two failures refute the bar in some sample orders.
    app.whip("settle", "team_correct", "--program", app.old, "--alpha", "0.001").assert_exit_code(3)

    changes = app.whip("diff", "case", "--program", app.new, "--json").assert_ok().json["changes"]
    gauges = app.whip("gauges", "--program", app.new).assert_ok().out
    report = app.whip("report", "--program", app.new, "--baseline", app.old).assert_ok().out

    assert changes == [{"path": "result.team", "a": "general", "b": "billing"}]
    assert "1.0000 (N=3)" in gauges
    assert "3 cases: 2 improved, 1 unchanged" in report
    assert "I want a refund." in (app.root / "report.html").read_text()


def test_log_effects_and_status(app):
    run = app.run_ticket(app.old).assert_ok().json["run"]

    assert 'assign(id "T-1", team "general") (outward)' in app.whip("log", run).assert_ok().out
    assert [row["target"] for row in app.whip("effects", run, "--json").assert_ok().rows] == ["classify", "assign"]
    assert app.whip("status", run, "--json").assert_ok().json["result"] == {"team": "general"}
    assert app.whip("facts", run, "--json").assert_ok().rows == []


def test_unlabelled_run_is_skipped_until_labelled(app):
    app.run_ticket(app.old).assert_ok()
    assert "could not score" not in app.whip("gauges", "--program", app.old).assert_ok().out

    app.workspace.write("labels.csv", "id,team\nT-1,billing\n")
    app.whip("label", "labels.csv", "--key", "id", "--program", app.old).assert_ok()

    assert len(app.whip("runs", "--failing", "team_correct", "--json").assert_ok().rows) == 1


def test_worker_finishes_started_run(app):
    run = app.workspace.project.start(app.old, REFUND)
    app.workspace.close()

    app.whip("worker", "--until-idle").assert_ok()

    assert app.workspace.project.status(run.id).result == {"team": "general"}
    assert app.workspace.pop_call_counts() == {"classify": 1, "assign": 1}


def test_redacted_pin_replays_its_prefix(app):
    app.run_ticket(app.old, {"id": "T-1", "text": "A refund for ann@shop.test"}).assert_ok()
    pin = ("pin", "last", "at", "assessed", "--as", "case", "--expect", {"team": "billing"})
    app.whip(*pin).assert_exit_code(2)
    assert app.whip(*pin, "--redact").assert_ok().err == ""
    app.workspace.pop_call_counts()

    (case,) = app.whip("suppose", "case", "--program", app.new, "--json").assert_ok().json["cases"]

    assert (case["mode"], case["result"]) == ("prefix-replay", {"team": "billing"})
    assert "shop.test" not in (app.root / "pins/case.json").read_text()
    assert app.workspace.calls == []


def test_forget_deletes_runs_pins_and_regenerations(app):
    app.whip("suppose", "--all", "--program", app.new).assert_ok()

    app.whip("forget", "ticket.id=T-7", "--apply").assert_ok()

    (pin,) = (app.root / "pins").glob("*.json")
    assert "T-8" in pin.read_text()
    assert app.whip("runs", "--contains", "refund please", "--json").assert_ok().rows == []
    app.whip("verify").assert_ok()


def test_import_pins_trace(app):
    observation = {"id": "1", "traceId": "a", "type": "SPAN", "input": {"ticket": REFUND}, "output": {"team": "x"}}
    app.workspace.write("traces.jsonl", json.dumps(observation | {"startTime": "2026-01-01T00:00:00Z"}))

    options = ("--program", app.old, "--as", "prod", "--tag", "prod", "--input", "ticket=input.ticket")
    app.whip("import", "traces.jsonl", *options).assert_ok()

    (case,) = app.whip("suppose", "--tag", "prod", "--program", app.new, "--json").assert_ok().json["cases"]
    assert case["result"] == {"team": "billing"}


@pytest.mark.slow
def test_project_program_serves_check_doctor_and_git_baseline(app):
    release = app.require_approval()
    app.workspace.write("whip.toml", f'program = "{app.old}"')
    new_file = (app.root / "new.py").move_into(app.root.parent)
    release.commit()  # The revision has no `new.py`, so the baseline is the program in its whip.toml.
    new_file.move_into(app.root)

    assert app.whip("check").assert_ok().out == "app.py: ok\n"
    assert "app.py: `triage` loads, with its tools (classify, assign)" in app.whip("doctor").assert_ok().out
    assert "1/2 -> 2/2" in app.whip("gate", "--program", app.new, "--baseline", "HEAD").assert_ok().out
    assert "1/2 -> 2/2" in app.whip("gate", "--program", app.new, "--baseline", f"HEAD:{app.old}").assert_ok().out
    for command in ("graph", "test"):
        assert "is a Python program" in app.whip(command, app.old).assert_exit_code(2).err

    app.workspace.edit_file("new.py", "-> Reply:", "-> Reply")

    assert "new.py does not check: expected ':'" in app.whip("doctor").assert_exit_code(1).out


def test_root_option_overrides_project_workflow(workspace, write_app):
    write_app(TRIAGE + SECOND_ROOT)
    workspace.write("whip.toml", 'program = "app.py:triage"')

    run = workspace.cli("run", "--root", "count_words", "--input", {"text": "a b"}, "--json").assert_ok().json

    assert run["result"] == 2


@pytest.mark.slow
def test_approve_release_and_rollback(app):
    release = app.require_approval()
    key, named = ("--key", release.get_key_path()), ("--program", app.old)

    def release_program(*gate_options):
        release.commit()
        app.whip("trust", *named).assert_exit_code(1)
        assert "approv" in app.run_ticket(app.old).assert_exit_code(1).err
        app.whip("gate", *named, *gate_options).assert_ok()
        app.whip("approve", *named, *key).assert_ok()
        app.whip("trust", *named).assert_ok()
        app.whip("release", *named).assert_ok()
        return app.run_ticket(app.old).assert_ok().json

    first = release_program("--baseline", app.old)
    app.workspace.edit_file("app.py", '"never"', '"refund"')
    second = release_program()
    app.whip("rollback", first["version"][:12], *key).assert_ok()

    assert (first["result"], second["result"]) == ({"team": "general"}, {"team": "billing"})
    assert release.published == [first["version"], second["version"]]
    app.run_ticket(app.old).assert_exit_code(1)
    app.workspace.edit_file("app.py", 'if topic == "refund"', 'if topic == "never"')
    assert app.run_ticket(app.old).assert_ok().json["version"] == first["version"]
    app.whip("release", *named, "--republish").assert_ok()
    assert release.published[2:] == [first["version"]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "addition",
    [
        'called("imported")',
        '@whip.gauge(triage)\ndef added(record, default=called("imported")): return True',
        '@whip.gauge(triage, range=(0, 1 + called("imported")))\ndef added(record): return True',
        '@whip.gauge(triage)\n@(lambda function: [called("imported"), function][1])\ndef added(record): return True',
    ],
    ids=["statement", "gauge default", "gauge argument", "gauge decorator"],
)
def test_unapproved_module_is_not_imported(workspace, write_app, addition):
    write_app(TRIAGE)
    app = App(workspace, ":triage")
    release = app.require_approval()
    release.release(gate=("--baseline", app.old))
    app.run_ticket(app.old).assert_ok()
    queued = workspace.project.start(app.old, REFUND)
    workspace.close()
    workspace.pop_call_counts()

    write_app(f"{TRIAGE}\n{addition}\n")

    app.run_ticket(app.old).assert_exit_code(1)
    app.whip("trust").assert_exit_code(1)
    commands = ["worker --until-idle", "check", "doctor", "gauges", "flags", "report", "log last", "release", "runs"]
    commands += ["reconcile", "claims", "pin --all --as live", "pin last --as one", "verify", "diff one last"]
    for command in commands:
        assert app.whip(*command.split()).code != 4
        assert workspace.calls == [], command
    assert workspace.project.status(queued.id).status != "completed"


def test_gauge_that_workflow_calls_is_in_version(triage):
    triage.edit_file("app.py", "    return Reply(", "    assert team_correct\n    return Reply(")
    version = triage.project.run("app.py", REFUND).version

    triage.edit_file("app.py", "== record", "!= record")

    assert triage.project.run("app.py", REFUND).version != version


def test_settle_hints_use_python_syntax(triage):
    triage.edit_file("app.py", ", at_least=0.9", "")
    triage.project.pin(triage.project.run("app.py", REFUND).id, name="case")

    assert "add `at_least=0.9` to @whip.gauge" in triage.cli("settle", "team_correct").assert_exit_code(2).err
    assert "gate --require std.latency:better" in triage.cli("settle", "std.latency").assert_exit_code(2).err


def test_completion_lists_marks_and_gauges_without_import(app, monkeypatch):
    monkeypatch.chdir(app.root)
    app.workspace.write("whip.toml", f'program = "{app.old}"')
    app.workspace.edit_file("app.py", "@whip.workflow\nasync", 'called("imported")\n@whip.workflow\nasync')

    def complete(line):
        *before, prefix = line.split(" ")
        return [item.value for item in ShellComplete(main.cli, {}, "whip", "").get_completions(before, prefix)]

    assert complete("pin last at ") == ["assessed"]
    assert complete("settle t") == ["team_correct"]
    assert app.workspace.calls == []


@pytest.mark.slow
def test_pytest_plugin_judges_pins(app):
    def run_pytest(*options):
        command = [sys.executable, "-m", "pytest", "-p", "whip.pytest_plugin", "-q", "--whip", "--whip-pins", *options]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=app.root, env=env, capture_output=True, text=True).stdout

    assert "1 failed, 1 passed" in run_pytest()
    assert "2 passed" in run_pytest("--whip-program", app.new)
    assert app.workspace.calls == []


@pytest.mark.cluster
def test_cluster_executes_tools_in_worker_processes(app):
    app.workspace.edit_file("new.py", 'called("classify", text)', 'called("classify", os.getpid())')
    options = ("--all", "--from-start", "--program", app.new, "--cluster", "local", "--json")

    with app.whip.start("suppose", *options) as process:
        out, err = process.communicate(timeout=120)

    assert process.returncode == 0, err
    assert sorted(case["result"]["team"] for case in json.loads(out)["cases"]) == ["billing", "general"]
    assert [(name, pid == process.pid) for name, pid in app.workspace.calls] == [("classify", False)] * 2
