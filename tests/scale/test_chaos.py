"""Fault injection: workers that share one PostgreSQL server are killed or suspended, and the server is restarted.

`WHIP_CHAOS_RUNS=10000 pytest -m postgres -s tests/scale/test_chaos.py` runs it at full size.
"""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from contextlib import closing

import pytest

from tests.support.project_fixture import wait_until
from whip.store.store import Store

pytestmark = pytest.mark.postgres

RUNS = int(os.environ.get("WHIP_CHAOS_RUNS", "1200"))
SEED = int(os.environ.get("WHIP_CHAOS_SEED", "8"))
FAULTS = ["kill"] * 7 + ["fast", "immediate"]

PROGRAM = """
class Order { id int }
tool quote(id int) -> int via python "tools:quote"
tool charge(id int) via python "tools:charge"
tool ship(id int) via python "tools:ship"

workflow Sale {
  input order Order
  output result int
  rule sell when Order as o => {
    then price <- call quote(o.id)
    then charged <- call charge(o.id)
    then pause <- timer 20ms
    then shipped <- invoke Delivery { order o }
    complete result price
  }
}

workflow Delivery {
  input order Order
  output result int
  rule deliver when Order as o => {
    then shipped <- call ship(o.id)
    complete result o.id
  }
}
"""
TOOLS = """
@whip.tool(repeatable=True)
async def quote(id: int) -> int:
    await asyncio.sleep(0.1)
    return id * 3

@whip.tool
async def charge(id: int) -> None:
    called("charge", id)
    await asyncio.sleep(0.01)

@whip.tool
def ship(id: int) -> None:
    called("ship", id)
"""


class WorkerPool:
    def __init__(self, workspace, size):
        self._workspace = workspace
        self.stderr_log = workspace.root.with_name("stderr_log")
        self.workers = [self._start_worker() for _ in range(size)]

    def _start_worker(self):
        with self.stderr_log.open("a") as stderr_log:
            return self._workspace.cli.start(
                "worker", "--concurrency", 16, stdout=subprocess.DEVNULL, stderr=stderr_log
            )

    def restart_worker(self, index):
        assert self.workers[index].poll() is None, self.stderr_log.read_text()
        self.workers[index].kill()
        self.workers[index].wait()
        self.workers[index] = self._start_worker()

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()


def suspend_until_leases_expire(store, workers):
    """Suspend all `workers` so that none finishes the work, and resume the first only after its runs are taken over."""
    wait_until(lambda: store.db.query("SELECT COUNT(DISTINCT owner) FROM runs WHERE wake_at < 0") == [(len(workers),)])
    for worker in workers:
        worker.send_signal(signal.SIGSTOP)
    wait_until(lambda: not store.db.query("SELECT 1 FROM leases WHERE ends_at > now()"))
    owned_runs = store.runs.select_where("wake_at < 0")
    for worker in workers[1:]:
        worker.send_signal(signal.SIGCONT)
    wait_until(lambda: all(store.runs.get_run(row.id).owner != row.owner for row in owned_runs))
    workers[0].send_signal(signal.SIGCONT)


@pytest.mark.timeout(300 + RUNS // 10)
def test_no_run_is_lost_and_no_outward_effect_is_repeated(workspace, server, monkeypatch):
    monkeypatch.setenv("WHIP_LEASE_SECONDS", "2")
    url, rng = server.create_database(), random.Random(SEED)
    workspace.write("whip.toml", f'store = "{url}"')
    workspace.write_program(PROGRAM)
    workspace.write_tools(TOOLS)
    numbers_by_run = {workspace.project.start("main.whip", {"id": number}).id: number for number in range(RUNS)}
    workspace.close()
    faults = FAULTS + ["kill"] * (RUNS // 500)
    rng.shuffle(faults)
    faults.insert(0, "freeze")  # First, because it needs all four workers busy and a restarted one is slow.
    started_at = time.monotonic()

    with closing(Store(url)) as store, closing(WorkerPool(workspace, 4)) as pool:

        def count_unfinished_runs():
            return store.db.query("SELECT COUNT(*) FROM runs WHERE wake_at IS NOT NULL")[0][0]

        for number, fault in enumerate(faults, 1):
            remaining = RUNS * (1 - 0.7 * number / len(faults))
            wait_until(lambda remaining=remaining: count_unfinished_runs() <= remaining, 120)
            assert count_unfinished_runs(), "all runs finished before all faults were injected"
            if fault == "kill":
                pool.restart_worker(rng.randrange(4))
            elif fault == "freeze":
                suspend_until_leases_expire(store, pool.workers)
            else:
                server.restart(fault)
        wait_until(lambda: not count_unfinished_runs(), 120 + RUNS // 20)
        for worker in pool.workers:
            worker.terminate()
        assert [worker.wait(60) for worker in pool.workers] == [0] * 4, pool.stderr_log.read_text()
    seconds = time.monotonic() - started_at

    workspace.cli("worker", "--until-idle").assert_ok()
    runs, call_counts = [workspace.project.status(run) for run in numbers_by_run], Counter(workspace.calls)
    statuses = Counter(run.status for run in runs)
    print(
        f"\n{RUNS} runs in {seconds:.0f} s under {dict(Counter(faults))}: {dict(statuses)}; "
        f"{len(call_counts)} outward calls"
    )
    assert set(statuses) <= {"completed", "parked"}
    assert statuses["parked"] <= 16 * faults.count("kill"), "only a killed worker leaves an outcome permanently unknown"
    assert max(call_counts.values()) == 1
    for run in runs:
        if run.status == "completed":
            number = numbers_by_run[run.id]
            assert (run.result, call_counts["charge", number], call_counts["ship", number]) == (number * 3, 1, 1)
    assert "Traceback" not in pool.stderr_log.read_text()
    workspace.cli("verify").assert_ok()
