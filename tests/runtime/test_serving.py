"""The runtime embedded in an application: event loops, threads, forks and disk failures."""

import asyncio
import gc
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import whip
from tests.runtime.test_running import APPROVAL, ONE_CALL, TOOLS, build_order
from tests.support.project_fixture import wait_until
from whip import WhipError
from whip.errors import StoreError
from whip.runtime.driver import Driver
from whip.store.backends.sqlite import Sqlite
from whip.store.log import Log


@pytest.fixture
def project(workspace):
    workspace.write_tools(TOOLS)
    workspace.write_program(APPROVAL, "approval.whip")
    workspace.write_program(ONE_CALL)
    return workspace.project


def run_script(workspace, text):
    done = subprocess.run([sys.executable, "-c", text], cwd=workspace.root, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


async def wait_for_status(project, run, status):
    async with asyncio.timeout(60):
        while (await project.astatus(run)).status != status:
            await asyncio.sleep(0.01)


@pytest.mark.both_front_ends
def test_request_cancelled_at_any_point_can_be_retried_with_same_key(workspace, project):
    async def serve_requests():
        for yield_count in range(25):
            request = asyncio.create_task(project.arun("main.whip", {"name": "a"}, key=f"k{yield_count}"))
            for _ in range(yield_count):
                await asyncio.sleep(0.0001 * (yield_count % 2))
            request.cancel()
            async with asyncio.timeout(30):
                assert (await project.arun("main.whip", {"name": "a"}, key=f"k{yield_count}")).result == "A"

    asyncio.run(serve_requests())

    assert workspace.pop_call_counts() == {"work": 25}


def test_sigint_during_write_does_not_park_run(workspace, project, monkeypatch):
    workspace.write_program("""
        workflow Spin output result int class N { n int } tool work(name string) -> string via python "tools:work"
        rule begin when started => { record N { n 0 } }
        rule spin when N as x where x.n < 40 => { then out <- call work("a")  done x -> record N { n x.n + 1 } }
        rule stop when N as x where x.n == 40 => { complete result x.n }
    """)
    original, writes = Log.write_batch, []

    def write_and_interrupt(log, group):
        writes.append(original(log, group))
        if len(writes) == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Log, "write_batch", write_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        project.run("main.whip")

    assert (project.resume("last").result, workspace.pop_call_counts()) == (40, {"work": 40})


@pytest.mark.both_front_ends
def test_interrupted_run_stays_claimed_until_outward_effect_returns(workspace, project):
    with workspace.cli.start("run", "main.whip", "--input", {"name": "slow"}) as process:
        wait_until(lambda: workspace.calls)
        process.terminate()
        time.sleep(0.2)
        project.work(until_idle=True)
        assert project.status("last").status == "running"
        workspace.open_gate("slow")
        assert process.wait(60) == 143

    assert (project.resume("last").result, workspace.pop_call_counts()) == ("SLOW", {"work": 1})


def test_late_outcome_is_recorded_without_further_api_call(workspace, project):
    workspace.edit_file("main.whip", "work(j.name)", "work(j.name) timeout 20ms")
    assert project.run("main.whip", {"name": "slow"}).status == "parked"

    workspace.open_gate("slow")

    with whip.Project(workspace.root) as other:
        wait_until(lambda: other.work(until_idle=True) or other.status("last").result == "SLOW", 20)


@pytest.mark.both_front_ends
def test_close_stops_worker_on_another_thread(project):
    with ThreadPoolExecutor(1) as pool:
        run = project.start("main.whip", {"name": "a"})
        working = pool.submit(project.work)
        wait_until(lambda: project.status(run.id).result)
        project.close()
        with pytest.raises(WhipError, match="closed during this call"):
            working.result(60)

    assert project.run("main.whip", {"name": "b"}).result == "B"


@pytest.mark.slow
def test_unclosed_projects_leak_no_file_descriptors(workspace, project):
    def count_descriptors_after(requests):
        for _ in range(requests):
            whip.Project(workspace.root).run("main.whip", {"name": "a"})
        for _ in range(2):
            gc.collect()
        return len(list(Path("/dev/fd").iterdir()))

    before = count_descriptors_after(2)

    count_descriptors_after(20)

    # An idle tool thread references its last job, and a PostgreSQL lease closes at its next renewal.
    wait_until(lambda: count_descriptors_after(0) <= before + 6, 30)


FORKING = """
import os, sys, time, warnings, whip
warnings.simplefilter("ignore", DeprecationWarning)  # Warns of fork() with threads.
project = whip.Project(".")
project.run("main.whip", {"name": "before"})
if not (killed := os.fork()):
    project.run("main.whip", {"name": "slow"})
while not any(effect.request.args["name"] == "slow" for effect in project.effects("last")):
    time.sleep(0.01)
os.kill(killed, 9)
os.waitpid(killed, 0)
project.work(until_idle=True)
print(project.status("last").status, flush=True)
for _ in range(3):
    if not os.fork():
        project.run_many("main.whip", [{"name": "child"}] * 20)
        project.close()
        sys.exit()
ends, db = [os.wait()[1] for _ in range(3)], project._services.store.db
print(*ends, len(os.listdir(".whip/store.db-owners") if db.is_local else db.query("SELECT 1 FROM leases")))
print(len(project.run_many("main.whip", [{"name": "after"}] * 20)), len(project.runs(status="completed")))
"""


@pytest.mark.slow
def test_each_forked_process_owns_its_runs(workspace, project):
    assert run_script(workspace, FORKING) == ["parked", "0", "0", "0", "1", "20", "81"]
    workspace.cli("verify").assert_ok()


@pytest.mark.sqlite
def test_worker_recovers_from_full_disk_and_finishes_runs(workspace, project, monkeypatch):
    original, full, errors = Sqlite.execute, [], []

    def execute_or_fail(db, *statement):
        if full:
            raise StoreError("the disk is full")
        return original(db, *statement)

    async def serve_requests():
        async with project.worker(on_error=errors.append):
            run = await project.astart("main.whip", {"name": "slow"})
            await asyncio.to_thread(wait_until, lambda: workspace.calls)
            full.append(True)
            workspace.open_gate("slow")
            await asyncio.to_thread(wait_until, lambda: errors)
            full.clear()
            await wait_for_status(project, run.id, "completed")

    monkeypatch.setattr(Sqlite, "execute", execute_or_fail)
    asyncio.run(serve_requests())

    assert workspace.pop_call_counts() == {"work": 1}


@pytest.mark.both_front_ends
def test_worker_survives_crashing_run_and_crashing_callback(project, monkeypatch):
    original, errors = Driver.restore_tree, []

    def restore_or_crash(driver, trace, first=None):
        if trace.state.start.input["job"]["name"] == "poison":
            raise RecursionError
        original(driver, trace, first)

    async def serve_requests():
        async with project.worker(on_run=lambda run: 1 / 0, on_error=errors.append):
            for count, name in enumerate(("poison", "a", "b"), 1):
                await project.astart("main.whip", {"name": name})
                await asyncio.to_thread(wait_until, lambda count=count: len(errors) == count, 20)

    monkeypatch.setattr(Driver, "restore_tree", restore_or_crash)
    asyncio.run(serve_requests())

    assert [run.status for run in project.runs()] == ["completed", "completed", "running"]
    assert ["RecursionError" in str(errors[0]), "ZeroDivisionError" in str(errors[1])] == [True, True]


def test_wrong_argument_type_is_named_in_error(project):
    with pytest.raises(WhipError, match="not by a dict"):
        project.run(build_order())
    with pytest.raises(WhipError, match="not by a Run"):
        project.status(project.run("approval.whip", build_order()))
