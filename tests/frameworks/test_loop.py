"""An agent with one reading and one writing tool goes through the whole loop, in each framework."""

import asyncio
import signal

import pytest

from tests.frameworks.agents import get_plan
from tests.support.model_server import Hang
from tests.support.project_fixture import wait_until

pytestmark = pytest.mark.frameworks

SUPPORT = '''
@tool
@whip.tool(repeatable=True)
def lookup(order: str) -> str:
    """Find an order."""
    called("lookup", order)
    return f"found {order}"

@tool
def refund(order: str, note: str = "none") -> str:
    """Refund an order."""
    called("refund", order)
    return f"refunded {order}"

triage = build_agent(plan(style="triage"))
support = build_agent(plan(("lookup", {"order": "$"}), ("refund", {"order": "$"}), style="curt"), [lookup, refund])

@whip.workflow
async def answer(text: str) -> str:
    await ask(triage, text)
    whip.mark("triaged")
    return await ask(support, text)

@whip.gauge(answer, at_least=0.3)
def is_polite(record):
    return record["result"] == "polite: found {0}, refunded {0}".format(record["input"]["text"])
'''
MODES = {
    "async": SUPPORT.replace("def lookup", "async def lookup").replace("def refund", "async def refund"),
    "sync": SUPPORT.replace("await ask(", "ask_sync(").replace("async def answer", "def answer"),
    "streaming": SUPPORT.replace("await ask(", "await ask_streaming("),
}
ORDERS = [f"A-{number}" for number in range(20)]


@pytest.mark.parametrize("mode", MODES)
def test_edited_instruction_is_gated_without_prefix_calls_or_refunds(workspace, write_app, server, mode):
    async def run_orders():
        return await asyncio.gather(*(workspace.project.arun("app.py", {"text": order}) for order in ORDERS))

    write_app(MODES[mode])
    runs = asyncio.run(run_orders())
    assert [run.result for run in runs] == [f"curt: found {order}, refunded {order}" for order in ORDERS]
    assert (len(server.requests), workspace.pop_call_counts()) == (80, {"lookup": 20, "refund": 20})
    workspace.cli("pin", "at", "triaged", "--sample", 5, "--as", "order").assert_ok()
    workspace.edit_file("app.py", '"curt"', '"polite"')
    server.requests.clear()

    cases = workspace.cli("suppose", "--all", "--json").assert_ok().json["cases"]
    workspace.cli("settle", "is_polite").assert_ok()
    workspace.cli("gate").assert_ok()

    assert [case["result"].replace("polite", "curt") for case in cases] == [case["recorded_result"] for case in cases]
    assert {case["mode"] for case in cases} == {"prefix-replay"}
    assert {get_plan(request)["style"] for request in server.requests} == {"polite"}
    assert "refund" not in workspace.pop_call_counts()


def test_declared_tool_is_one_effect(workspace, write_app):
    write_app(SUPPORT)

    run = workspace.project.run("app.py", {"text": "A-1"})

    requests = [entry.data["request"] for entry in workspace.project.log(run.id) if entry.type == "effect.requested"]
    assert [(request["target"], request["args"]) for request in requests if request["kind"] == "tool.call"] == [
        ("lookup", {"order": "A-1"}),
        ("refund", {"order": "A-1", "note": "none"}),
    ]


def test_gate_names_edited_undeclared_tool(workspace, write_app, record_case):
    write_app(SUPPORT.replace('"curt"', '"polite"').replace(", at_least=0.3", ""))
    record_case("triaged")
    workspace.edit_file("app.py", 'called("refund", order)', 'called("refund", order, 100)')

    assert "outward `refund` is new or edited" in workspace.cli("gate").assert_exit_code(1).out


def test_recovery_repeats_no_finished_call(workspace, write_app, server):
    write_app(SUPPORT)
    answer = server.answer
    server.answer = lambda request: Hang() if len(request.tool_results) == 2 else answer(request)
    with workspace.cli.start("run", "app.py", "--input", {"text": "A-1"}) as process:
        try:
            wait_until(lambda: len(server.requests) == 4 or process.poll() is not None)
        finally:
            process.send_signal(signal.SIGKILL)
    server.answer = answer

    workspace.cli("worker", "--until-idle").assert_ok()

    assert workspace.project.status("last").result == "curt: found A-1, refunded A-1"
    assert (len(server.requests), workspace.pop_call_counts()) == (5, {"lookup": 1, "refund": 1})
