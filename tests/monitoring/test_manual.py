"""Runs the examples of docs/release.md and docs/watching.md unmodified."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.docs_runner import Page
from tests.support.postgres import PostgresServer
from tests.support.release_project import EXPECTED


def get_example(page, language):
    return Page(page).get_blocks(language)[0]


@pytest.mark.slow
def test_python_examples_run_from_gate_to_retired_flags(app, monkeypatch):
    app.run_question("greet")
    app.require_approval().commit()
    app.set_answers(EXPECTED)
    app.workspace.write("improvements.yml", get_example("watching.md", "yaml"))
    monkeypatch.chdir(app.root)

    exec(get_example("release.md", "python").replace("~/.ssh/id_ed25519", str(app.get_key_path())))
    app.run_question("greet")
    app.workspace.close()
    exec(get_example("watching.md", "python"))

    assert (len(app.published), app.workspace.project.flags()) == (1, [])


def test_ci_workflow_gate_writes_posted_summary(app):
    steps = {
        step.get("name"): step for step in yaml.safe_load(get_example("release.md", "yaml"))["jobs"]["gate"]["steps"]
    }
    app.run_git("update-ref", "refs/remotes/origin/main", app.commit())

    app.whip(*shlex.split(steps["Gate"]["run"].replace("$GITHUB_BASE_REF", "main"))[1:]).assert_ok()

    posted = re.search(r"--body-file (\S+)", steps["Post the summary"]["run"])[1]
    assert "gate: PASS" in (app.root / posted).read_text()


@pytest.mark.slow
def test_nightly_job_pins_failed_runs(app):
    failed = app.run_question("greet")
    app.workspace.write("improvements.yml", get_example("watching.md", "yaml"))
    app.workspace.close()
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    subprocess.run(["sh", "-c", get_example("watching.md", "sh")], cwd=app.root, env=os.environ | path, check=True)

    assert [failed.id in file.read_text() for file in app.root.glob("pins/nightly*")] == [True]


@pytest.mark.postgres
def test_release_claims_flags_and_reconcile_work_on_postgresql(app, monkeypatch):
    with PostgresServer() as server:
        monkeypatch.setenv("WHIP_STORE", server.create_database())
        app.workspace.close()
        for _ in range(7):
            app.run_question("greet")
        app.require_approval().commit()
        app.set_answers(EXPECTED)
        claims = ("--claim", "gauges.correct.mean", "up", "--claim", "gauges.std.tokens.mean", "down")
        app.release(*claims, "--note", "why", gate=("--baseline", "main"))
        for _ in range(7):
            app.run_question("greet")
        app.workspace.close()

        assert [row["verdict"] for row in app.whip("claims", "--json").assert_ok().rows] == ["verified", "pending"]
        app.whip("flags", "close", app.whip("flags", "--json").json["flags"][0]["id"], "--reason", "why").assert_ok()
        assert app.whip("reconcile", "--apply", "--json").assert_ok().json["retired"] == 6
