import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import Cli

EXAMPLE = Path(__file__).parents[2] / "scenarios/triage"


@pytest.fixture
def whip(tmp_path):
    """Return a CLI on a copy of the triage scenario, with no store."""
    ignored = shutil.ignore_patterns(".whip", "outbox.jsonl")
    return Cli(shutil.copytree(EXAMPLE, tmp_path / "triage", ignore=ignored))


@pytest.mark.slow
def test_demo_runs_all_steps_and_leaves_no_files(whip, tmp_path):
    (tmp_path / "scratch").mkdir()
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TMPDIR": f"{tmp_path}/scratch"}
    before = sorted(tmp_path.rglob("*"))

    demo = subprocess.run([whip.directory / "demo.sh"], env=env, capture_output=True, encoding="utf-8")

    assert demo.returncode == 0, demo.stdout + demo.stderr
    lines = demo.stdout.splitlines()
    commands = [line.split()[2] for line in lines if line.startswith("$ whip ")]
    verdicts = [line.split()[2] for line in lines if line.startswith("settle priority_correct:")]
    assert list(dict.fromkeys(commands)) == ["run", "pin", "suppose", "settle", "gate"]
    assert verdicts == ["undetermined", "refuted", "certified"]
    assert sum(line.startswith('{"id": ') for line in lines) == 1, "only the live run may send a reply"
    assert sorted(tmp_path.rglob("*")) == before


def test_committed_pins_regenerate_without_store(whip):
    supposed = whip("suppose", "--all", "--program", "new.whip", "--json").assert_ok().json

    assert {case["scenario"]: case["result"]["priority"] for case in supposed["cases"]} == {
        "charged-twice": "urgent",
        "foreign-sign-in": "urgent",
        "loud-feature-request": "routine",
        "missing-emoji": "urgent",
        "team-cannot-log-in": "urgent",
    }
    assert {(case["mode"], case["refires"]) for case in supposed["cases"]} == {("prefix-replay", 0)}
    assert [supposed["gauges"]["priority_correct"][key] for key in ("wins", "losses", "ties")] == [3, 1, 1]
    assert not (whip.directory / "outbox.jsonl").exists()
    assert whip("settle", "priority_correct", "--program", "new.whip", "--json").assert_exit_code(3).json["n"] == 5


def test_changed_data_file_revokes_certificate(whip):
    whip("pin", "at", "assessed", "--from", "tickets.csv", "--expect-column", "priority", "--as", "ticket").assert_ok()
    settle = ("settle", "priority_correct", "--program", "new.whip", "--json")
    assert whip(*settle).assert_ok().json["verdict"] == "certified"

    whip.write("topics.toml", "security = ['.']")

    assert whip(*settle).assert_exit_code(1).json["verdict"] == "refuted"


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("app.py", "new.py"), ("triage.whip", "new.whip")])
def test_readme_counts_match_gate(whip, old, new):
    whip("unpin", *(pin.stem for pin in (whip.directory / "pins").glob("*.json"))).assert_ok()
    options = ("--expect-column", "priority", "--as", "ticket", "--program", old)
    whip("pin", "at", "assessed", "--from", "tickets.csv", *options).assert_ok()

    assert "70/120 -> 118/120" in whip("gate", "--program", new, "--baseline", old).assert_ok().out
    assert "gets 70 of the tickets right and the new one 118" in (whip.directory / "README.md").read_text()


def test_both_programs_check_and_pass_their_tests(whip):
    checked = whip("check", ".").assert_ok()

    assert "warning" not in checked.out + checked.err
    whip("test", "triage.whip", "new.whip").assert_ok()
