import os
import shlex
import subprocess
import sys

import click
import pytest
from click.shell_completion import ShellComplete

from tests.support.cli import Cli
from whip.cli import main


def get_command(name):
    return main.cli.get_command(click.Context(main.cli), name)


def list_imported_modules(*args, cwd):
    code = "import sys; from whip.cli.main import main; main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", code, *args], cwd=cwd, capture_output=True, text=True, check=True)
    return set(process.stderr.split())


def test_help_lists_commands_in_workflow_order(tmp_path):
    out = Cli(tmp_path)("--help").assert_ok().out
    offsets = [out.index(f"\n  {name}  ") for name in ("init", "run", "pin", "suppose", "settle", "gate", "release")]
    assert offsets == sorted(offsets)
    assert Cli(tmp_path)().assert_ok().out == out


def test_help_imports_no_command_or_heavy_module(tmp_path):
    modules = list_imported_modules("--help", cwd=tmp_path)
    assert {name for name in modules if name.startswith("whip")} == {"whip", "whip.cli", "whip.cli.main", "whip.errors"}
    assert not modules & {"asyncio", "msgspec", "rich", "sqlite3"}


def test_runs_command_imports_no_heavy_module(whip, ticket):
    ticket()
    assert not list_imported_modules("runs", cwd=whip.directory) & {"numpy", "scipy", "rich", "jinja2", "tools"}


@pytest.mark.parametrize("name", main.COMMANDS)
def test_every_command_has_json_option_and_example(name, tmp_path):
    out = Cli(tmp_path)(name, "--help").assert_ok().out
    examples = [shlex.split(line, comments=True) for line in out.splitlines() if line.strip().startswith("whip ")]
    assert any(example[1] == name for example in examples)
    command = get_command(name)
    for subcommand in command.commands.values() if isinstance(command, click.Group) else [command]:
        assert any("--json" in param.opts for param in subcommand.params)


def test_version_option_prints_version(tmp_path):
    assert Cli(tmp_path).run_subprocess("--version").assert_ok().out.startswith("whip 0.")


def test_unknown_command_suggests_closest_match(tmp_path):
    assert "did you mean `suppose`?" in Cli(tmp_path)("supose").assert_exit_code(2).err


def test_unknown_option_refers_to_help(tmp_path):
    err = Cli(tmp_path)("runs", "--statu").assert_exit_code(2).err
    assert "--status" in err
    assert "whip runs --help" in err


def test_internal_error_exits_4(whip, monkeypatch):
    monkeypatch.setattr("whip.api.project.Project.runs", lambda *_, **__: 1 / 0)
    crashed = whip("runs")
    assert crashed.code == 4
    assert "ZeroDivisionError" in crashed.err


def test_closed_pipe_exits_141_without_message(whip, ticket):
    ticket()
    read, write = os.pipe()
    os.close(read)
    with whip.start("log", "last", stdout=write) as child:
        os.close(write)
        assert (child.stderr.read(), child.wait()) == ("", 141)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")  # noqa: PTH110
def test_full_disk_on_stdout_exits_4(whip, ticket):
    ticket()
    with open("/dev/full", "w") as full, whip.start("runs", stdout=full) as child:  # noqa: PTH123
        assert (child.stderr.read(), child.wait()) == ("error: No space left on device\n", 4)


@pytest.mark.slow
def test_json_output_is_lossless_with_ascii_encoding(whip):
    run_input = {"id": "T-1", "text": "café 😀"}
    ascii_only = {"PYTHONIOENCODING": "ascii"}
    assert (
        whip.run_subprocess("run", "--input", run_input, "--json", env=ascii_only).assert_ok().json["result"]["text"]
        == "café 😀"
    )
    assert "caf\\xe9" in whip.run_subprocess("status", "last", env=ascii_only).assert_ok().out


@pytest.fixture
def complete(whip, monkeypatch):
    monkeypatch.chdir(whip.directory)

    def get_completions(line):
        *before, prefix = line.split(" ")
        return [item.value for item in ShellComplete(main.cli, {}, "whip", "").get_completions(before, prefix)]

    return get_completions


def test_completion_offers_commands_pins_marks_gauges_and_runs(whip, ticket, complete):
    run = ticket()
    whip("pin", "last", "--as", "login", "--tag", "auth").assert_ok()
    assert complete("ru") == ["run", "runs"]
    assert complete("unpin l") == complete("suppose l") == ["login"]
    assert complete("pins --tag ") == ["auth"]
    assert complete("pin last at ") == complete("pin at a") == ["assessed"]
    assert complete("pin --failing c") == complete("settle c") == ["correct"]
    assert complete("status ") == ["last", run]
    whip.write("main.whip", (whip.directory / "main.whip").read_text() + "\ncampaign accuracy { ascend correct }\n")
    assert complete("improve a") == ["accuracy"]


def test_completion_in_invalid_project_is_silent_and_creates_no_store(whip, complete):
    assert complete("status ") == ["last"]
    whip.write("main.whip", "not a program")
    assert complete("pin last at ") == []
    whip.write("whip.toml", "not toml")
    assert complete("unpin ") == []
    assert not (whip.directory / ".whip").exists()


def test_bash_completion_protocol_returns_candidates(whip):
    env = {"_WHIP_COMPLETE": "bash_complete", "COMP_WORDS": "whip pin last at ", "COMP_CWORD": "4"}
    assert whip.run_subprocess(env=env).assert_ok().out == "plain,assessed\n"
