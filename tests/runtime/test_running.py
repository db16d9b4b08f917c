"""Live runs through the Python API, in one process."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.support.front_ends import TwinProgram
from tests.support.project_fixture import wait_until
from whip import WhipError

APPROVAL = TwinProgram(
    """
workflow Approval
input order Order
output result string
class Order { id string  approval_timeout duration }
signal refund.decision { by string }
tool pay(id string, by string) via python "tools:pay"
rule ask when Order as o => {
  wait refund.decision as decision timeout o.approval_timeout
  after decision succeeds as d { then paid <- call pay(o.id, d.by)  complete result "{{ o.id }} by {{ d.by }}" }
  after decision times out { complete result "expired" }
}
""",
    """
from tools import pay

@dataclass
class Order:
    id: str
    approval_timeout: str

@dataclass
class Decision:
    by: str

@whip.workflow
async def Approval(order: Order) -> str:
    try:
        d = await whip.wait_for_signal("refund.decision", Decision, timeout=order.approval_timeout)
    except TimeoutError:
        return "expired"
    pay(order.id, d.by)
    return f"{order.id} by {d.by}"
""",
)
ONE_CALL = TwinProgram(
    """
workflow OneCall
input job Job
output result string
class Job { name string }
tool work(name string) -> string via python "tools:work"
rule go when Job as j => { then out <- call work(j.name)  complete result out }
""",
    """
from tools import work

@dataclass
class Job:
    name: str

@whip.workflow
def OneCall(job: Job) -> str:
    return work(job.name)
""",
)
TOOLS = """
@whip.tool
def pay(id, by):
    called("pay", id)

@whip.tool
def work(name) -> str:
    called("work", name)
    if name.startswith("slow"):
        gate(name)
    return name.upper()
"""


@pytest.fixture
def project(workspace):
    workspace.write_tools(TOOLS)
    workspace.write_program(APPROVAL, "approval.whip")
    workspace.write_program(ONE_CALL)
    return workspace.project


def build_order(id="o-1", approval_timeout="24h"):
    return {"id": id, "approval_timeout": approval_timeout}


@pytest.mark.both_front_ends
def test_input_may_be_keyed_bare_or_dataclass(project):
    @dataclass
    class Job:
        name: str

    runs = project.run_many("main.whip", [{"job": {"name": "a"}}, {"name": "b"}, Job("c")])

    assert [run.result for run in runs] == ["A", "B", "C"]


@pytest.mark.both_front_ends
def test_one_invalid_input_starts_no_run(workspace, project):
    with pytest.raises(WhipError, match=r"inputs\[1\].*name"):
        project.run_many("main.whip", [{"name": "a"}, {"name": 3}])

    assert (project.runs(), workspace.pop_call_counts()) == ([], {})


@pytest.mark.both_front_ends
def test_idempotency_key_starts_one_run_and_rejects_different_input(workspace, project):
    first, again = (project.run("main.whip", {"name": "a"}, key="k") for _ in range(2))

    assert (again.id, again.result, workspace.pop_call_counts()) == (first.id, "A", {"work": 1})
    with pytest.raises(WhipError, match="another input"):
        project.run("main.whip", {"name": "b"}, key="k")


@pytest.mark.both_front_ends
def test_concurrent_starts_with_same_key_create_one_run(workspace, project):
    async def start_twenty_runs(key):
        starts = [project.astart("main.whip", {"name": "a"}, key=key) for _ in range(10)]
        runs = [project.arun("main.whip", {"name": "a"}, key=key) for _ in range(10)]
        return await asyncio.gather(*starts, *runs)

    async def race_with_worker():
        async with project.worker():
            return [await start_twenty_runs(f"key {number}") for number in range(15)]

    races = asyncio.run(race_with_worker())

    assert [(len({run.id for run in runs}), runs[-1].result) for runs in races] == [(1, "A")] * 15
    assert (len(project.runs()), workspace.pop_call_counts()) == (15, {"work": 15})


@pytest.mark.both_front_ends
def test_threads_can_share_project(workspace, project):
    with ThreadPoolExecutor(8) as pool:
        runs = list(pool.map(lambda n: project.run("main.whip", {"name": f"n{n % 16}"}, key=f"{n % 16}"), range(48)))

    assert [run.result for run in runs] == [f"N{n % 16}" for n in range(48)]
    assert workspace.pop_call_counts() == {"work": 16}


@pytest.mark.both_front_ends
def test_sync_api_works_inside_running_event_loop(project):
    async def call_sync_api():
        return project.run("main.whip", {"name": "a"})

    assert asyncio.run(call_sync_api()).result == "A"


@pytest.mark.both_front_ends
def test_slow_sync_tool_does_not_block_other_runs(workspace, project):
    def unblock_slow_tool_last(run):
        finished.append(run.result)
        if len(finished) == 3:
            workspace.open_gate("slow")

    finished = []
    project.run_many("main.whip", [{"name": name} for name in ("slow", "a", "b", "c")], on_run=unblock_slow_tool_last)

    assert finished[-1] == "SLOW"


@pytest.mark.both_front_ends
def test_signals_sent_in_reverse_order_reach_their_runs(project):
    async def serve_requests():
        async with project.worker():
            first, second = [await project.astart("approval.whip", build_order(id)) for id in ("o-1", "o-2")]
            await project.asignal(second.id, "refund.decision", {"by": "desk-2"})
            await project.asignal(first.id, "refund.decision", {"by": "desk-1"})
            while await project.aruns(status=["running", "waiting"]):
                await asyncio.sleep(0.01)
            return [(await project.astatus(run.id)).result for run in (first, second)]

    assert asyncio.run(serve_requests()) == ["o-1 by desk-1", "o-2 by desk-2"]


@pytest.mark.slow
@pytest.mark.both_front_ends(quick=True)
def test_log_order_decides_whether_signal_precedes_deadline(workspace, project):
    runs = project.run_many("approval.whip", [build_order(f"o-{n}", "700ms") for n in range(8)])
    for run in runs:  # The last signals miss the deadline. No worker runs until every deadline has passed.
        project.signal(run.id, "refund.decision", {"by": "desk"})
        time.sleep(0.11)

    project.work(until_idle=True)

    for run in runs:
        (signalled,) = [entry.at for entry in project.log(run.id) if entry.type == "signal.received"]
        in_time = signalled < project.effects(run.id)[0].due_at
        assert (project.status(run.id).result != "expired") == in_time
        assert workspace.calls.count(("pay", run.input["order"]["id"])) == in_time
    assert project.status(runs[-1].id).result == "expired"


@pytest.mark.both_front_ends(quick=True)
def test_signal_is_validated_and_deduplicated_by_key(project):
    run = project.run("approval.whip", build_order())

    with pytest.raises(WhipError, match=r"did you mean `refund\.decision`"):
        project.signal(run.id, "refund.decison", {"by": "a"})
    with pytest.raises(WhipError, match="by"):
        project.signal(run.id, "refund.decision", {"by": 1})
    assert [project.signal(run.id, "refund.decision", {"by": "a"}, key="k") for _ in range(2)] == [True, False]
    assert project.resume(run.id).status == "completed"
    assert project.signal(run.id, "refund.decision", {"by": "a"}, key="k") is False
    with pytest.raises(WhipError, match="already completed"):
        project.signal(run.id, "refund.decision", {"by": "b"})


def test_run_resumes_under_its_original_program(workspace, project):
    run = project.run("approval.whip", build_order())
    workspace.edit_file("approval.whip", " by {{", " through {{")
    project.signal(run.id, "refund.decision", {"by": "desk"})

    ended = project.resume(run.id)

    assert (ended.result, ended.version) == ("o-1 by desk", run.version)


@pytest.mark.both_front_ends
def test_run_has_no_version_after_tools_change(workspace, project):
    run = project.run("approval.whip", build_order())
    workspace.edit_file("tools.py", 'called("pay", id)', 'called("pay anew", id)')
    project.signal(run.id, "refund.decision", {"by": "desk"})

    assert (project.resume(run.id).version, workspace.pop_call_counts()) == (None, {"pay anew": 1})


@pytest.mark.both_front_ends
def test_run_with_broken_tools_waits_and_can_be_cancelled(workspace, project):
    kept, dropped = project.run_many("approval.whip", [build_order("o-1"), build_order("o-2")])
    workspace.edit_file("tools.py", "def pay", "def pay_up")
    project.signal(kept.id, "refund.decision", {"by": "desk"})

    project.work(until_idle=True)
    assert (project.status(kept.id).status, project.cancel(dropped.id).status) == ("waiting", "cancelled")
    assert "pay" in project.status(kept.id).reason

    workspace.edit_file("tools.py", "def pay_up", "def pay")
    project.work(until_idle=True)
    assert project.status(kept.id).result == "o-1 by desk"


@pytest.mark.both_front_ends
def test_cancelled_run_records_outward_effect_outcome(workspace, project):
    with ThreadPoolExecutor(2) as pool:
        running = pool.submit(project.run, "main.whip", {"name": "slow"})
        wait_until(lambda: workspace.calls)
        assert pool.submit(project.cancel, "last").result(30).status == "cancelled"  # It does not wait for the tool.
        workspace.open_gate("slow")

    assert running.result().status == "cancelled"
    assert [(effect.status, effect.value) for effect in project.effects("last")] == [("cancelled", "SLOW")]


def test_outward_timeout_parks_run_until_tool_returns(workspace, project):
    workspace.edit_file("main.whip", "work(j.name)", "work(j.name) timeout 20ms")

    async def serve_requests():
        async with project.worker():
            run = await project.arun("main.whip", {"name": "slow"})
            assert (run.status, [effect.status for effect in run.pending]) == ("parked", ["unknown"])
            workspace.open_gate("slow")
            while (run := await project.astatus(run.id)).status != "completed":
                await asyncio.sleep(0.01)
            return run

    assert (asyncio.run(serve_requests()).result, workspace.pop_call_counts()) == ("SLOW", {"work": 1})


def test_repeatable_timeout_is_reported_to_program(workspace, project):
    workspace.edit_file("tools.py", "@whip.tool\ndef work", "@whip.tool(repeatable=True)\ndef work")
    workspace.edit_file("main.whip", "work(j.name)", "work(j.name) timeout 20ms")

    run = project.run("main.whip", {"name": "slow"})
    workspace.open_gate("slow")

    assert (run.status, run.failure_kind) == ("failed", "timeout")


def test_worker_fires_timer_no_earlier_than_due(workspace, project):
    workspace.write_program(
        'workflow Nap output result string rule go when started => { then t <- timer 600ms  complete result "up" }'
    )
    run = project.run("main.whip")
    assert run.status == "waiting"

    wait_until(lambda: project.work(until_idle=True) or project.status(run.id).result == "up")

    (timer,) = project.effects(run.id)
    assert timer.settled_at >= timer.due_at


def test_infinite_loop_fails_and_names_its_rules(workspace):
    workspace.write("whip.toml", "[limits]\ncommits = 100")
    workspace.write_program("""
        workflow Spin output result int class N { n int }
        rule begin when started => { record N { n 0 } }
        rule spin when N as x where x.n >= 0 => { done x -> record N { n x.n + 1 } }
        rule stop when N as x where x.n < 0 => { complete result 0 }
    """)

    run = workspace.project.run("main.whip")

    assert (run.status, run.failure_kind) == ("failed", "loop")
    assert "the rules that loop: `spin` " in run.reason


@pytest.mark.sqlite
def test_shared_large_payload_is_stored_once(workspace, project):
    import random

    text = random.Random(1).randbytes(50_000).hex()
    workspace.write_program("""
        workflow Echo input job Job output result int class Job { n int  text string }
        rule go when Job as j => { complete result j.n }
    """)

    runs = project.run_many("main.whip", [{"n": n, "text": text} for n in range(200)])
    assert project.status(runs[-1].id).input["job"]["text"] == text
    workspace.close()

    assert (workspace.root / ".whip/store.db").stat().st_size < 10 * len(text)


@pytest.mark.both_front_ends
def test_tool_outage_fails_live_run_and_stalls_rehearsal(workspace, project):
    workspace.write_tools("""
        @whip.tool(repeatable=True)
        def work(name):
            if called("work") < 2:
                raise whip.Outage("the provider is down")
            return name
    """)

    live = project.run("main.whip", {"name": "a"})
    rehearsed = project.run("main.whip", {"name": "a"}, rehearse=True)

    assert (live.status, live.failure_kind, rehearsed.status) == ("failed", "outage", "error")
    assert project.resume(rehearsed.id).result == "a"
