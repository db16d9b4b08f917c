"""Killing real processes loses no acknowledged commit and repeats no outward effect."""

import json
import random
import resource
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.runtime.test_running import ONE_CALL, TOOLS
from tests.support.front_ends import TwinProgram
from tests.support.project_fixture import wait_until
from whip import WhipError


def kill_during_tool_call(workspace, declared="@whip.tool"):
    workspace.write_tools(TOOLS.replace("@whip.tool\ndef work", f"{declared}\ndef work"))
    with workspace.cli.start("run", workspace.write_program(ONE_CALL), "--input", {"name": "slow"}) as process:
        wait_until(lambda: workspace.calls)
        process.kill()
    workspace.open_gate("slow")
    workspace.project.work(until_idle=True)
    return workspace.project.status("last")


@pytest.mark.slow
@pytest.mark.parametrize("declared", ["@whip.tool(repeatable=True)", "@whip.tool(idempotent=True)"])
@pytest.mark.both_front_ends
def test_repeatable_and_idempotent_effects_are_retried_after_crash(workspace, declared):
    assert kill_during_tool_call(workspace, declared).result == "SLOW"
    assert workspace.pop_call_counts() == {"work": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("resolution", "status", "result", "calls"),
    [
        ({"value": "BY HAND"}, "completed", "BY HAND", 1),
        ({"failed": "the bank stdout no"}, "failed", None, 1),
        ({"retry": True}, "completed", "SLOW", 2),
    ],
)
@pytest.mark.both_front_ends
def test_unknown_outcome_parks_run_until_resolved(workspace, resolution, status, result, calls):
    run = kill_during_tool_call(workspace)
    assert run.status == "parked"
    with pytest.raises(WhipError, match="not a valid result of `work`"):
        workspace.project.resolve(run.id, value=3)

    run = workspace.project.resolve(run.id, **resolution)

    assert (run.status, run.result, workspace.pop_call_counts()) == (status, result, {"work": calls})
    with pytest.raises(WhipError, match="no effect whose outcome is unknown"):
        workspace.project.resolve(run.id, **resolution)


@pytest.mark.both_front_ends
def test_slow_tool_runs_once_while_second_worker_polls(workspace):
    workspace.write_tools(TOOLS.replace("@whip.tool\ndef work", "@whip.tool(repeatable=True)\ndef work"))
    run = workspace.project.start(workspace.write_program(ONE_CALL), {"name": "slow"})
    with workspace.cli.start("worker") as worker:
        wait_until(lambda: workspace.calls)
        worker.send_signal(signal.SIGSTOP)  # A stopped worker is still alive, and keeps its claim.
        for _ in range(5):
            workspace.project.work(until_idle=True)
        worker.send_signal(signal.SIGCONT)
        worker.terminate()
        workspace.open_gate("slow")
        assert worker.wait(60) == 0

    assert (workspace.project.resume(run.id).result, workspace.pop_call_counts()) == ("SLOW", {"work": 1})


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_sigint_waits_for_outward_effect(workspace):
    workspace.write_tools(TOOLS)
    with workspace.cli.start("run", workspace.write_program(ONE_CALL), "--input", {"name": "slow"}) as process:
        wait_until(lambda: workspace.calls)
        process.send_signal(signal.SIGINT)
        time.sleep(0.1)
        workspace.open_gate("slow")
        _, stderr = process.communicate(timeout=60)

    assert (process.returncode, "interrupted" in stderr, "Traceback" in stderr) == (130, True, False)
    assert (workspace.project.resume("last").result, workspace.pop_call_counts()) == ("SLOW", {"work": 1})
    workspace.cli("verify").assert_ok()


BUSY = TwinProgram(
    """
workflow Busy
input job Job
output result int
class Job { id string }
class Step { id string  n int }
tool think(n int) -> int via python "tools:think"
tool book(id string, n int) via python "tools:book"
tool pay(id string, n int) via python "tools:pay"
rule begin when Job as j => { done j -> record Step { id j.id  n 0 } }
rule step when Step as s where s.n < 3 => {
  then next <- call think(s.n)
  then booked <- call book(s.id, s.n)
  then paid <- call pay(s.id, s.n)
  done s -> record Step { id s.id  n next }
}
mark "stepped" after step
rule finish when Step as s where s.n == 3 => { complete result s.n }
""",
    """
from tools import book, pay, think

@dataclass
class Job:
    id: str

@whip.workflow
async def Busy(job: Job) -> int:
    n = 0
    while n < 3:
        following = await think(n)
        book(job.id, n)
        pay(job.id, n)
        whip.mark("stepped")
        n = following
    return n
""",
)
BUSY_TOOLS = """
@whip.tool(repeatable=True)
async def think(n):
    return n + 1

@whip.tool(idempotent=True)
def book(id, n, ctx: whip.Context):
    called("book", id, n, ctx.idempotency_key)

@whip.tool
def pay(id, n):
    called("pay", id, n)
"""
LOAD = """
import sys, whip
with whip.Project(".") as project:
    print("ready", flush=True)
    jobs = [{"id": f"{sys.argv[1]}-{n}"} for n in range(int(sys.argv[2]))]
    project.run_many(sys.argv[3], jobs, concurrency=4, on_run=lambda run: print(run.id, run.status, flush=True))
"""


def start_load(workspace, name, count, **options):
    command = [sys.executable, "-c", LOAD, str(name), str(count), "main.py" if workspace.is_python else "main.whip"]
    return subprocess.Popen(command, cwd=workspace.root, stdout=subprocess.PIPE, text=True, **options)


def assert_consistent(workspace, acknowledged):
    project, calls = workspace.project, workspace.calls
    project.work(until_idle=True)
    paid = Counter(call[1:] for call in workspace.calls if call[0] == "pay")
    assert set(paid.values()) <= {1}
    assert len({call[1:] for call in calls if call[0] == "book"}) == len({c[1:3] for c in calls if c[0] == "book"})
    runs = {run.id: run.status for run in project.runs()}
    assert {runs.get(run) for run in acknowledged} <= {"completed"}
    assert set(runs.values()) <= {"completed", "parked"}
    requested = set()
    for run, status in runs.items():
        log, payments = project.log(run), [effect for effect in project.effects(run) if effect.target == "pay"]
        payment_statuses = {(effect.request.args["id"], effect.request.args["n"]): effect.status for effect in payments}
        requested |= payment_statuses.keys()
        assert all(paid[payment] == 1 for payment, outcome in payment_statuses.items() if outcome == "completed")
        assert ("unknown" in payment_statuses.values()) == (status == "parked")
        stepped = [e.commit for e in log if e.type == "fact.recorded" and e.data["value"].get("n")]
        if workspace.is_python:
            paid_ids = {effect.id for effect in payments}
            stepped = [e.commit for e in log if e.type == "effect.completed" and e.data["effect"] in paid_ids]
        assert [entry.commit for entry in log if entry.type == "mark.reached"] == stepped
    assert paid.keys() <= requested  # A request is durable before it starts.
    workspace.cli("verify").assert_ok()
    return Counter(runs.values())


@pytest.mark.slow
@pytest.mark.parametrize("kills", [4, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
@pytest.mark.both_front_ends
def test_sigkill_at_random_points_loses_and_repeats_nothing(workspace, kills):
    workspace.write_tools(BUSY_TOOLS)
    workspace.write_program(BUSY)
    rng, acknowledged = random.Random(9), []
    for number in range(kills):
        with start_load(workspace, number, 500) as process:
            lines = [process.stdout.readline() for _ in range(rng.randint(2, 4))]
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
            lines += process.stdout.readlines()
        acknowledged += [line.split()[0] for line in lines if line.endswith("completed\n")]
        if number % 3 == 2:  # Recovery itself is killed too.
            with workspace.cli.start("worker") as worker:
                time.sleep(rng.uniform(0.1, 0.3))
                worker.kill()

    statuses = assert_consistent(workspace, acknowledged)

    assert len(acknowledged) >= kills
    assert kills < 200 or statuses["parked"] > 0


@pytest.mark.slow
@pytest.mark.both_front_ends
def test_eight_writers_and_one_reader_share_new_store(workspace):
    workspace.write_tools(BUSY_TOOLS)
    workspace.write_program(BUSY)

    writers = [start_load(workspace, number, 15, stderr=subprocess.PIPE) for number in range(8)]
    while any(writer.poll() is None for writer in writers):
        for run in workspace.project.runs(limit=1):
            assert workspace.project.log(run.id)[0].type == "run.started"
        time.sleep(0.01)
    outputs = [writer.communicate() for writer in writers]

    assert [stderr for _, stderr in outputs] == [""] * 8
    acknowledged = [line.split()[0] for stdout, _ in outputs for line in stdout.splitlines()[1:]]
    assert (len(acknowledged), assert_consistent(workspace, acknowledged)) == (120, {"completed": 120})


@pytest.mark.sqlite
def test_full_disk_reports_error_and_leaves_store_consistent(workspace):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    workspace.write_tools(BUSY_TOOLS)
    jobs = workspace.write("jobs.jsonl", "".join(json.dumps({"id": f"j{n}"}) + "\n" for n in range(2000)))
    arguments = ("run", workspace.write_program(BUSY), "--inputs", jobs, "--json", "--concurrency", 2)
    with workspace.cli.start(*arguments, preexec_fn=limit_file_size) as process:
        stdout, stderr = process.communicate(timeout=120)

    assert (process.returncode, "is the disk full?" in stderr, "Traceback" in stderr) == (4, True, False)
    assert assert_consistent(workspace, [json.loads(line)["run"] for line in stdout.splitlines()])["completed"] > 0
