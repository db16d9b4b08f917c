import shlex

import pytest

from tests.support.cli import Cli


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(("options", "new_program"), [((), "new.py"), (("--language", "whip"), "new.whip")])
def test_commands_printed_by_init_produce_verdict_and_report(tmp_path, options, new_program):
    printed = Cli(tmp_path)("init", "my example", *options).assert_ok().out.partition("Next:")[2]
    cd_command, *commands = filter(None, (shlex.split(line, comments=True) for line in printed.splitlines()))
    whip = Cli(tmp_path / cd_command[1])

    outputs = {arguments[1]: whip(*arguments[1:]).assert_ok().out for arguments in commands}

    assert "certified" in outputs["settle"]
    assert outputs["report"].startswith(f"report: certified · {new_program}")
    assert (whip.directory / "outbox.jsonl").read_text() == '{"id": "T-1", "team": "general"}\n'
    assert whip("settle", "team_correct", "--json").assert_exit_code(1).json["verdict"] == "refuted"


def test_python_starter_has_no_warnings(tmp_path):
    whip = Cli(tmp_path)
    whip("init").assert_ok()

    checked = whip("check", ".").assert_ok()

    assert (checked.out, checked.err) == ("2 files: ok\n", "")


def test_rule_starter_has_no_warnings_and_passes_tests(tmp_path):
    whip = Cli(tmp_path)
    whip("init", "--language", "whip").assert_ok()

    checked = whip("check", "triage.whip", "new.whip").assert_ok()

    assert "warning" not in checked.out + checked.err
    whip("test", "triage.whip", "new.whip").assert_ok()


@pytest.mark.parametrize("name", ["whip.toml", "app.py", "tickets.csv"])
def test_init_writes_nothing_on_file_conflict(tmp_path, name):
    (tmp_path / name).write_text("mine")

    assert name in Cli(tmp_path)("init").assert_exit_code(2).err
    assert read_files(tmp_path) == {name: b"mine"}


def test_init_does_not_follow_symlinks(tmp_path):
    (tmp_path / "app.py").symlink_to(tmp_path / "elsewhere")

    Cli(tmp_path)("init").assert_exit_code(2)

    assert read_files(tmp_path) == {}


def test_repeated_init_adds_only_missing_files(tmp_path):
    whip = Cli(tmp_path)
    whip.write("README.md", "mine")
    whip("init").assert_ok()
    before = read_files(tmp_path)
    (tmp_path / "new.py").unlink()

    assert whip("init", "--json").assert_ok().json["created"] == ["new.py"]
    assert read_files(tmp_path) == before and before["README.md"] == b"mine"
