"""Experiments with `--cluster`."""

import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.support.cli import Cli
from tests.support.model_server import ModelServer
from tests.support.postgres import find_free_port
from tests.support.project_fixture import wait_until

pytestmark = pytest.mark.cluster

PROGRAM = """
workflow Doubling
input given Given
output result int
class Given { n int }
class Seen { n int }
tool double(n int) -> int via python "tools:double"
tool publish(n int) via python "tools:publish"

rule see when Given as g => { done g -> record Seen from g { } }
mark "seen" after see
rule answer when Seen as s => {
  then doubled <- call double(s.n)
  then published <- call publish(doubled)
  complete result doubled
}

gauge right {
  judge via python "judges:right"
  expect P(ok) at least 0.6
}
"""
TOOLS = """
@whip.tool(repeatable=True)
def double(n: int) -> int:
    called("double", os.getpid())
    with open(os.path.join(os.path.dirname(__file__), "factor.txt")) as factor:
        return n * int(factor.read()) + (n % 7 == 0)

@whip.tool
def publish(n: int) -> None:
    called("publish", os.getpid())
"""
JUDGES = """
import os, signal, whip
from tools import called, gate

@whip.judge
def right(record):
    called("right", os.getpid())
    if os.environ.get("KILL_WORKER_TOKEN") and called("kill") == 5:  # A credential may differ between hosts.
        os.kill(os.getpid(), signal.SIGKILL)
    if os.environ.get("BLOCK_JUDGE"):
        gate("never")
    return record["result"] == 2 * record["input"]["given"]["n"]
"""


@pytest.fixture
def pinned(workspace):
    workspace.write_program(PROGRAM)
    workspace.write_tools(TOOLS)
    workspace.write("judges.py", JUDGES)
    workspace.write("factor.txt", "2")
    workspace.write("rows.csv", "n\n" + "".join(f"{n}\n" for n in range(60)))
    workspace.write("whip.toml", 'program = "main.whip"')
    workspace.cli("pin", "at", "seen", "--from", "rows.csv", "--as", "case").assert_ok()
    shutil.rmtree(workspace.root / ".whip")
    workspace.pop_call_counts()
    return workspace


@pytest.fixture
def scheduler():
    from distributed import LocalCluster

    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=options) as cluster:
        yield cluster


@contextmanager
def start_workers(scheduler, *directories, **env):
    """Start one `dask worker` in each of `directories`."""
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address, "--nthreads", "1"]
    command += ["--no-nanny", "--no-dashboard", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    processes = [
        subprocess.Popen(command, cwd=path, env=os.environ | env, stderr=subprocess.DEVNULL) for path in directories
    ]
    try:
        wait_until(lambda: len(scheduler.scheduler.workers) == len(directories))
        yield processes
    finally:
        for worker in processes:
            worker.kill()
            worker.wait()


@contextmanager
def start_command(workspace, *command, **env):
    """Start `command` and yield its process once a judge has been called."""
    with workspace.cli.start(*command, env=env) as process:
        try:
            wait_until(lambda: get_caller_pids(workspace, "right"))
            yield process
        finally:
            process.kill()


def copy_project(workspace, name, file=None, old="", new=""):
    directory = shutil.copytree(
        workspace.root, workspace.root.with_name(name), ignore=shutil.ignore_patterns("pins", ".whip")
    )
    if file:
        (directory / file).write_text((directory / file).read_text().replace(old, new))
    return directory


def run_settle(workspace, *options, store="store.db", code=0):
    result = (
        Cli(workspace.root, {"WHIP_STORE": store})("settle", "right", "--json", *options).assert_exit_code(code).json
    )
    return result["verdict"], result["n"], result["p_bar_met"]


def get_caller_pids(workspace, name):
    return {call[1] for call in workspace.calls if call[0] == name}


def test_local_cluster_settle_matches_single_process_after_worker_death(pinned, monkeypatch):
    expected = run_settle(pinned, store="single_process.db")
    pinned.pop_call_counts()
    monkeypatch.setenv("KILL_WORKER_TOKEN", "yes")
    assert run_settle(pinned, "--cluster", "local") == expected
    assert expected[0] == "certified" and 5 < expected[1] < 60
    assert os.getpid() not in get_caller_pids(pinned, "double") | get_caller_pids(pinned, "right")
    assert not get_caller_pids(pinned, "publish")
    for pid in get_caller_pids(pinned, "right"):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_remote_cluster_settle_matches_single_process_after_worker_death(pinned, scheduler):
    expected = run_settle(pinned, store="single_process.db")
    with start_workers(
        scheduler, copy_project(pinned, "a"), copy_project(pinned, "b"), KILL_WORKER_TOKEN="yes"
    ) as processes:
        assert run_settle(pinned, "--cluster", scheduler.scheduler_address) == expected
        assert sorted(worker.poll() or 0 for worker in processes) == [-9, 0]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("tools.py", "n % 7", "n % 8", "has version"),
        ("main.whip", "double(s.n)", "double(s.n + 1)", "has version"),
        ("judges.py", "== 2 *", "!= 2 *", "another version of the judge"),
        ("factor.txt", "2", "3", "another version of factor.txt"),
    ],
)
def test_worker_with_different_version_rejects_cases_and_stores_nothing(pinned, scheduler, file, old, new, cause):
    expected = run_settle(pinned, store="single_process.db")
    with start_workers(scheduler, copy_project(pinned, "stale", file, old, new)):
        result = pinned.cli("settle", "right", "--cluster", scheduler.scheduler_address, env={"WHIP_STORE": "store.db"})
    assert cause in result.assert_exit_code(4).out + result.err
    assert run_settle(pinned) == expected


def test_cases_rejected_by_stale_worker_are_rescheduled(pinned, scheduler):
    expected = run_settle(pinned, store="single_process.db")
    pinned.pop_call_counts()
    with start_workers(scheduler, copy_project(pinned, "stale", "tools.py", "n % 7", "n % 8"), pinned.root) as (
        _,
        current_worker,
    ):
        assert run_settle(pinned, "--cluster", scheduler.scheduler_address) == expected
    assert get_caller_pids(pinned, "double") == {current_worker.pid}


def test_suppose_and_gate_send_candidate_program_to_workers(pinned, scheduler):
    with start_workers(scheduler, copy_project(pinned, "a")) as (worker,):
        pinned.write_variant("complete result doubled", "complete result doubled / 2 * 2")
        options = ("--program", "new.whip", "--cluster", scheduler.scheduler_address, "--json")
        gauge = pinned.cli("suppose", "--all", *options).assert_ok().json["gauges"]["right"]
        pinned.cli("gate", "--baseline", "main.whip", *options).assert_ok()
    assert (gauge["wins"], gauge["losses"], gauge["ties"]) == (9, 0, 51)
    assert get_caller_pids(pinned, "double") == get_caller_pids(pinned, "right") == {worker.pid}


def test_queue_time_does_not_count_toward_timeout(pinned, scheduler):
    pinned.edit_file("main.whip", "call double(s.n)", "call double(s.n) timeout 3s")
    pinned.edit_file("tools.py", 'called("double", os.getpid())', "time.sleep(20 if n == 7 else 0.1)")
    with start_workers(scheduler, pinned.root):
        cases = pinned.cli("suppose", "--all", "--cluster", scheduler.scheduler_address, "--json").json["cases"]
    assert Counter(case["status"] for case in cases) == {"completed": 59, "failed": 1}


def test_model_call_limit_applies_across_cluster(pinned, scheduler):
    with ModelServer() as models:
        pinned.write("whip.toml", f'program = "main.whip"\n{models.format_toml()}')
        pinned.edit_file(
            "main.whip", "then published", 'then note <- prompt "Describe {{ doubled }}."\n  then published'
        )
        with start_workers(scheduler, pinned.root, pinned.root):
            pinned.cli("settle", "right", "--max-calls", 5, "--cluster", scheduler.scheduler_address).assert_exit_code(
                3
            )
        assert len(models.requests) == 5


def test_losing_last_worker_is_outage_and_rerun_recovers(pinned, scheduler, monkeypatch):
    monkeypatch.setattr("whip.distributed.client.WORKERLESS_SECONDS", 0.5)
    expected = run_settle(pinned, store="single_process.db")
    with start_workers(scheduler, pinned.root, KILL_WORKER_TOKEN="yes"):
        result = pinned.cli("settle", "right", "--cluster", scheduler.scheduler_address, env={"WHIP_STORE": "store.db"})
    assert "has no workers" in result.assert_exit_code(4).out + result.err
    assert run_settle(pinned) == expected


def test_scheduler_shutdown_is_outage(pinned, scheduler):
    settle_process = start_command(pinned, "settle", "right", "--cluster", scheduler.scheduler_address)
    with start_workers(scheduler, pinned.root, BLOCK_JUDGE="yes"), settle_process as command:
        scheduler.close()
        out, err = command.communicate(timeout=60)
    assert command.returncode == 4, out + err
    assert "the Dask cluster at" in out + err
    assert "Traceback" not in err, err


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_local_workers_exit_with_parent_command(pinned, stop, code):
    with start_command(pinned, "settle", "right", "--cluster", "local", BLOCK_JUDGE="yes") as command:
        command.send_signal(stop)
        _, err = command.communicate(timeout=30)  # Returns only once the workers close the inherited stderr.
    assert command.returncode == code
    assert "Traceback" not in err


def test_invalid_cluster_address_error_names_cause(pinned, monkeypatch):
    monkeypatch.setattr("whip.distributed.client.CONNECT_SECONDS", 0.2)
    for address, code, cause in (
        (f"tcp://127.0.0.1:{find_free_port()}", 4, "cannot reach the Dask scheduler"),
        ("locl", 2, "is not an address"),
        (f"http://127.0.0.1:{find_free_port()}", 2, "cannot use the Dask scheduler"),
    ):
        assert cause in pinned.cli("settle", "right", "--cluster", address).assert_exit_code(code).err
