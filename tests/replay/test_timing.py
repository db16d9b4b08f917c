"""A regeneration of an unchanged program has the recorded order of events, and ties with it on latency."""

import threading

import pytest

from tests.support.front_ends import TwinProgram
from tests.support.model_server import ModelServer
from tests.support.project_fixture import wait_until

ORDER = TwinProgram(
    """
workflow Order(n: int) -> string
signal order.cancelled { }
class Packed { }
tool pack(n int) via python "tools:pack"
tool notify(n int) via python "tools:notify"
rule start when n as number => {
  call notify(number) as notified
  then packed <- call pack(number)
  record Packed { }
}
rule cancel when order.cancelled as c => { complete result "cancelled" }
rule ship when Packed as p => { complete result "shipped" }
""",
    """
from tools import notify, pack

@whip.workflow
async def Order(n: int) -> str:
    cancelled = asyncio.ensure_future(whip.wait_for_signal("order.cancelled"))
    packed, notified = (asyncio.create_task(asyncio.to_thread(tool, n)) for tool in (pack, notify))
    await asyncio.wait([cancelled, packed], return_when="FIRST_COMPLETED")
    return "cancelled" if cancelled.done() else "shipped"
""",
)
TOOLS = """
@whip.tool(repeatable=True)
def pack(n: int) -> None:
    if called("pack"):
        time.sleep(REGENERATION_SECONDS)
    else:
        gate("pack")

@whip.tool(repeatable=True)
def notify(n: int) -> None:
    if not called("notify"):
        gate("notify")
"""


def start_order(workspace, program, regeneration_seconds):
    workspace.write_program(program)
    workspace.write_tools(TOOLS.replace("REGENERATION_SECONDS", str(regeneration_seconds)))
    thread = threading.Thread(target=workspace.project.run, args=("main.whip", {"n": 1}))
    thread.start()
    wait_until(lambda: len(workspace.calls) == 2)
    return thread, workspace.project.runs()[0].id


@pytest.mark.both_front_ends(quick=True)
def test_signal_precedes_outcome_that_is_faster_in_regeneration(workspace):
    thread, run = start_order(workspace, ORDER, 0)
    workspace.cli("signal", run, "order.cancelled").assert_ok()
    thread.join()
    workspace.open_gate("pack")
    workspace.open_gate("notify")
    workspace.project.pin(run, name="order")
    (case,) = workspace.project.suppose("order").cases
    assert (case.recorded_result, case.result) == ("cancelled", "cancelled")


@pytest.mark.both_front_ends(quick=True)
def test_signal_follows_outcome_that_is_slower_in_regeneration(workspace):
    program = ORDER.replace_each(
        'result "cancelled" }\nrule ship when Packed as p => { complete result "shipped" }',
        'result "{{ count(Packed) }}" }',
        'return "cancelled" if cancelled.done() else "shipped"',
        "await cancelled\n    return str(int(packed.done()))",
    )
    thread, run = start_order(workspace, program, 0.5)
    workspace.open_gate("pack")
    wait_until(lambda: "effect.completed" in workspace.cli("log", run, "--json").out)
    workspace.cli("signal", run, "order.cancelled").assert_ok()
    thread.join()
    workspace.open_gate("notify")
    workspace.project.pin(run, name="order")
    (case,) = workspace.project.suppose("order").cases
    assert (case.recorded_result, case.result) == ("1", "1")


@pytest.mark.parametrize("wait", ["wait user.said timeout 30m", "timer 30m"])
def test_waiting_chat_stays_waiting(workspace, wait):
    workspace.write_program(f"""
        workflow Chat(text: string) -> string
        signal user.said {{ text string }}
        rule listen when text as first => {{
          {wait} as reply
          after reply completes {{ complete result "closed" }}
        }}
    """)
    workspace.project.pin(workspace.project.run("main.whip", {"text": "hi"}).id, name="chat")
    (case,) = workspace.project.suppose("chat").cases
    assert (case.status, case.recorded_status) == ("waiting", "waiting")
    assert case.readings["std.latency"].score < 60_000
    assert "changed" not in workspace.cli("suppose", "chat").assert_ok().out


def test_fan_out_respects_agent_capacity_and_ties_on_latency(workspace):
    with ModelServer() as server:
        server.answer = lambda request: threading.Event().wait(0.05) or "done"
        workspace.write("whip.toml", server.format_toml("default", "openai"))
        workspace.write_program("""
            workflow Batch(items: int[]) -> string[] {
              rule spread when items as list => { then all <- each x in list invoke Item { n x }  complete result all }
            }
            workflow Item(n: int) -> string {
              agent clerk { capacity 1 }
              rule work when n as k => { then turn <- tell clerk "Item {{ k }}"  complete result turn.summary }
            }
        """)
        workspace.project.pin(workspace.project.run("main.whip", {"items": list(range(8))}).id, name="batch")
        supposition = workspace.project.suppose("batch")
    assert supposition.cases[0].readings["std.latency"].score >= 8 * 50
    latency = supposition.gauges["std.latency"]
    assert (latency.ties, latency.mean_difference) == (1, 0)
