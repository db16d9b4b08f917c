"""Installs whip into a fresh virtual environment outside the checkout, and runs it there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.reports.sample_project import parse_page_data

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def run_command(*argv, cwd, **options):
    process = subprocess.run(argv, cwd=cwd, capture_output=True, encoding="utf-8", **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def build_wheel(output_directory):
    run_command(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", output_directory, cwd=ROOT)
    return next(output_directory.glob("*.whl"))


def create_git_requirement(git_directory):
    """Commit the working tree to `git_directory`, so that a file which is ignored by mistake fails the test."""
    run_command("git", "init", "--quiet", "--bare", git_directory, cwd=git_directory.parent)
    git = [
        "git",
        f"--git-dir={git_directory}",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    run_command(*git, "add", "--all", cwd=ROOT)
    run_command(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "whip", cwd=ROOT)
    return f"whip-runtime @ git+{git_directory.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, create_git_requirement])
def test_commands_printed_by_init_produce_verdict_and_report(tmp_path, source):
    assert UV, "uv is not installed"
    run_command(UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run_command(UV, "pip", "install", "--python", "venv/bin/python", source(tmp_path / "source"), cwd=tmp_path)
    (empty := tmp_path / "empty").mkdir()
    env = {"PATH": f"{tmp_path}/venv/bin{os.pathsep}{os.defpath}", "HOME": str(tmp_path)}

    printed = run_command("whip", "init", cwd=empty, env=env).partition("Next:")[2]
    output = run_command("sh", "-e", "-c", printed, cwd=empty, env=env)

    assert str(tmp_path) in run_command("python", "-c", "import whip; print(whip.__file__)", cwd=empty, env=env)
    assert "settle team_correct: certified" in output
    page = (empty / "report.html").read_text(encoding="utf-8")
    assert "<h1>Certified</h1>" in page and "improved" in {case["change"] for case in parse_page_data(page)["cases"]}
    assert "0 errors" in run_command("whip", "doctor", cwd=empty, env=env)
