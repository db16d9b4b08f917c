"""Work is neither lost nor repeated after a clock change, a full disk, concurrent commands or pruning."""

import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.test_running import APPROVAL, ONE_CALL, TOOLS, build_order
from tests.support.stores import _session_server, address, server  # noqa: F401
from whip import Project, WhipError

HOUR_NANOS = 3600 * 10**9


@pytest.fixture
def project(workspace):
    workspace.write_tools(TOOLS)
    workspace.write_program(APPROVAL, "approval.whip")
    workspace.write_program(ONE_CALL)
    return workspace.project


def shift_clock(monkeypatch, nanos):
    get_time = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: get_time() + nanos)


def run_with_file_size_limit(workspace, max_bytes, *arguments):
    """Run `whip` in a process whose writes fail beyond `max_bytes` of a file. Return its exit code and stderr."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    env = {"PYTHONDONTWRITEBYTECODE": "1"}
    with workspace.cli.start(*arguments, env=env, preexec_fn=limit_file_size) as process:
        stderr = process.communicate(timeout=120)[1]
    return process.returncode, stderr


def test_signal_is_delivered_after_clock_is_set_back(project, monkeypatch):
    run = project.run("approval.whip", build_order())
    shift_clock(monkeypatch, -HOUR_NANOS)

    project.signal(run.id, "refund.decision", {"by": "support"})
    project.work(until_idle=True)

    assert project.status(run.id).result == "o-1 by support"


def test_late_signal_stays_late_after_clock_is_set_back(project, monkeypatch):
    run = project.run("approval.whip", build_order(approval_timeout="30m"))
    with monkeypatch.context() as patch:
        shift_clock(patch, HOUR_NANOS)
        project.signal(run.id, "refund.decision", {"by": "support"})

    project.work(until_idle=True)

    assert project.status(run.id).result == "expired"


def test_store_verifies_after_error_that_contains_nul(address, workspace):  # noqa: F811
    workspace.write("whip.toml", f'store = "{address}"')
    workspace.write_tools("@whip.tool\ndef work(name):\n    raise ValueError('a' + chr(0) + 'b')")

    run = workspace.project.run(workspace.write_program(ONE_CALL), {"name": "x"})

    assert (run.status, workspace.project.verify().problems) == ("failed", [])


def test_concurrent_label_commands_keep_every_label(address, workspace):  # noqa: F811
    workspace.write("whip.toml", f'store = "{address}"')
    workspace.write_tools(TOOLS)
    names, columns = [f"n{number}" for number in range(10)], "abcd"
    runs = workspace.project.run_many(workspace.write_program(ONE_CALL), [{"name": name} for name in names])
    workspace.project.pin_runs(name="case")
    for column in columns:
        workspace.write(f"{column}.csv", f"name,{column}\n" + "".join(f"{name},ok {column}\n" for name in names))

    def apply_labels(column):
        with Project(workspace.root) as project:
            project.label(f"{column}.csv", key="name")

    with ThreadPoolExecutor(len(columns)) as pool:
        list(pool.map(apply_labels, columns))

    expected = {column: f"ok {column}" for column in columns}
    assert [pin.expected for pin in workspace.project.pins()] == [expected] * len(names)
    assert [workspace.project.pin(run.id, name=run.id).expected for run in runs] == [expected] * len(names)


def test_pin_is_synced_before_rename_and_its_directory_after(project, workspace, monkeypatch):
    run, pin_file = project.run("main.whip", {"name": "x"}), workspace.root / "pins/case.json"
    syncs, fsync = [], os.fsync

    def record_sync(descriptor):
        syncs.append((os.fstat(descriptor).st_ino, pin_file.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_sync)

    project.pin(run.id, name="case")

    root, file, directory = (path.stat().st_ino for path in (workspace.root, pin_file, pin_file.parent))
    assert syncs == [(root, False), (file, False), (directory, True)]


@pytest.mark.sqlite
def test_sqlite_commits_flush_drive_cache(workspace):
    with workspace.connect_database() as db:
        assert db.query("SELECT * FROM pragma_synchronous, pragma_fullfsync") == [(2, 1)]


@pytest.mark.slow
@pytest.mark.sqlite
def test_report_on_full_disk_keeps_earlier_report(project, workspace):
    project.run_many("main.whip", [{"name": f"{number} {'x' * 500}"} for number in range(20)])
    project.pin_runs(name="case")
    workspace.cli("suppose", "--all").assert_ok()
    workspace.cli("report", "--out", "out/report.html").assert_ok()
    report = workspace.root / "out/report.html"
    content = report.read_bytes()
    workspace.close()

    code, stderr = run_with_file_size_limit(workspace, len(content) - 1000, "report", "--out", report)

    assert (code, stderr) == (2, f"error: cannot write {report}: File too large\n")
    assert (list(report.parent.iterdir()), report.read_bytes()) == ([report], content)


@pytest.mark.sqlite
@pytest.mark.parametrize("arguments", [("forget", "name=x"), ("prune", "--older-than", "0s")])
def test_deletion_on_full_disk_asks_to_repeat_command(project, workspace, arguments):
    project.run("main.whip", {"name": "x"})
    workspace.close()

    code, stderr = run_with_file_size_limit(workspace, 100_000, *arguments, "--apply")

    assert (code, "run the same command again" in stderr, "whip worker" in stderr) == (4, True, False)
    workspace.cli(*arguments, "--apply").assert_ok()
    assert workspace.project.runs() == []


@pytest.mark.parametrize("command", [("prune", "--older-than", "0s"), ("forget", "name=x")])
def test_key_of_deleted_run_starts_no_second_run(address, workspace, command):  # noqa: F811
    workspace.write("whip.toml", f'store = "{address}"')
    workspace.write_tools(TOOLS)
    project, program, job = workspace.project, workspace.write_program(ONE_CALL), {"name": "x"}
    project.run(program, job, key="single")
    project.run_many(program, [job], key="batch")
    project.run(program, job)
    workspace.cli(*command, "--apply").assert_ok()

    for start in (
        lambda: project.run(program, job, key="single"),
        lambda: project.start(program, job, key="single"),
        lambda: project.run_many(program, [job], key="batch"),
    ):
        with pytest.raises(WhipError, match="was deleted with status completed"):
            start()

    assert (project.runs(), workspace.pop_call_counts()) == ([], {"work": 3})
    with workspace.connect_database() as db:
        assert db.query("SELECT COUNT(*) FROM pruned_keys") == [(2,)]
