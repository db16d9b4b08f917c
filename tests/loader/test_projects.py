"""End-to-end tests of tools, commands and versions."""

import re
import shlex
import sys
from pathlib import Path

import pytest

import whip
from tests.support.cli import Cli

MANUAL = (Path(__file__).parents[2] / "docs/projects.md").read_text()
PYTHON = shlex.quote(sys.executable)


def get_code_block(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


@pytest.fixture
def open_project(files):
    """A factory that opens a `whip.Project` on the current files and closes it at teardown."""
    opened = []
    yield lambda: opened.append(whip.Project(files.root)) or opened[-1]
    for project in opened:
        project.close()


def test_documented_tools_run_live_and_are_held_in_rehearsal(files, open_project):
    files.write_files(
        {
            "whip.toml": get_code_block("toml"),
            "triage.whip": get_code_block("whip"),
            "shop.py": get_code_block("python"),
        }
    )
    project = open_project()

    assert project.run(None, {"id": "A1", "note": ""}).result == {"id": "R-A1"}
    assert project.run(None, {"id": "B1", "note": ""}).result == {"id": "unpaid"}
    assert project.run(None, {"id": "A2", "note": ""}, rehearse=True).result == {"id": "none"}


def test_open_project_runs_edited_tool_under_new_version(files, open_project):
    files.write_files({"tools.py": "import whip\n@whip.tool\ndef f(): return 1"})
    files.write_program('tool f() -> int via python "tools:f"', body="then n <- call f() complete result n")
    project = open_project()

    first, again = project.run("main.whip"), project.run("main.whip")
    files.edit_file("tools.py", "1", "2")
    edited = project.run("main.whip")

    assert [run.result for run in (first, again, edited)] == [1, 1, 2]
    assert first.version == again.version != edited.version


def test_program_can_handle_tool_exception(files, open_project):
    files.write_files({"tools.py": "import whip\n@whip.tool\ndef f(): return {}['k']"})
    body = """
        call f() as e
        after e succeeds { complete result 0 }
        after e fails as why {
          case why.error_class == "KeyError" { true => { complete result 1 } false => { complete result 2 } }
        }
    """
    files.write_program('tool f() -> int via python "tools:f"', body=body)

    assert open_project().run("main.whip").result == 1


def test_wrong_result_type_fails_run_and_names_expected_type(files, open_project):
    files.write_files({"tools.py": "import whip\n@whip.tool\ndef f(): return 'seven'"})
    files.write_program('tool f() -> int via python "tools:f"', body="then n <- call f() complete result n")

    run = open_project().run("main.whip")

    assert run.status == "failed" and 'expected an int, got "seven"' in run.reason


def test_undecorated_tool_starts_no_run(files):
    files.write_files({"tools.py": "def f(): return 1"})
    files.write_program('tool f() -> int via python "tools:f"', body="then n <- call f() complete result n")
    cli = Cli(files.root)

    assert "@whip.tool" in cli("run", "main.whip").assert_exit_code(2).err
    assert cli("runs", "--json").assert_ok().rows == []


def test_tool_output_does_not_corrupt_json_output(files):
    code = "import os, whip\nprint('importing')\n@whip.tool\ndef f():\n    print('a'); os.system('echo b'); return 1"
    files.write_files({"tools.py": code})
    files.write_program('tool f() -> int via python "tools:f"', body="then n <- call f() complete result n")

    process = Cli(files.root).run_subprocess("run", "main.whip", "--json").assert_ok()

    assert (process.json["result"], process.err.split()) == (1, ["importing", "a", "b"])


ECHO = f"""
    workflow Echo(text: string) -> string[]
    rule go when text as t => {{
      then words <- exec "{PYTHON} scripts/echo.py --text={{{{ t }}}} 'two words'" -> string[]
      complete result words
    }}
"""
SCRIPT = "import json, sys\nopen('ran', 'a').close()\nprint(json.dumps(sys.argv[1:]))"


def test_interpolated_value_stays_one_command_argument(files, open_project):
    files.write_files({"main.whip": ECHO, "scripts/echo.py": SCRIPT, "whip.toml": '[exec]\nallow = ["* scripts/*"]'})
    text = """a b"; touch x; '$(id)' {{ t }}"""

    assert open_project().run("main.whip", text).result == [f"--text={text}", "two words"]


@pytest.mark.parametrize(
    ("toml", "rehearse", "status", "ran"),
    [
        ("", False, "failed", False),
        ('allow = ["*"]', False, "completed", True),
        ('allow = ["*"]', True, "blocked", False),
        ('allow = ["*"]\nrepeatable = ["* scripts/echo.py*"]', True, "completed", True),
        ('repeatable = ["*"]', True, "failed", False),
    ],
)
def test_command_runs_only_if_allowed_by_settings(files, open_project, monkeypatch, toml, rehearse, status, ran):
    monkeypatch.delenv("WHIP_EXEC_ALLOW", raising=False)
    files.write_files({"main.whip": ECHO, "scripts/echo.py": SCRIPT, "whip.toml": f"[exec]\n{toml}"})

    run = open_project().run("main.whip", "a", rehearse=rehearse)

    assert (run.status, (files.root / "ran").exists()) == (status, ran)


@pytest.mark.parametrize(
    "command", [("run", "main.whip", "--inputs"), ("pin", "--as", "row", "--program", "main.whip", "--from")]
)
def test_invalid_row_names_line_and_column_and_starts_no_run(files, command):
    files.write_program("input t { n int }").write_files({"rows.csv": "n\n1\n2\nthree\n"})
    cli = Cli(files.root)

    assert "rows.csv: line 4, column `n`: expected an int" in cli(*command, "rows.csv").assert_exit_code(2).err
    assert cli("runs", "--json").assert_ok().rows == cli("pins", "--json").assert_ok().rows == []
