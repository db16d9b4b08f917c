"""A run's conversation, as judges, `log`, `diff`, the search and the report get it."""

import json
import sys

import pytest

from tests.support.model_server import Completion, ModelServer
from tests.traces.trace_builders import build_spans, build_turn, format_otlp

PROGRAM = """
workflow Support(question: string) -> string

tool lookup(order string) -> string via python "tools:lookup"
tool refund(order string) -> string via python "tools:refund"
agent clerk { tools [lookup, refund]  instructions "Be brief." }

rule answer when question as q => {
  then turn <- tell clerk "{{ q.value }}"
  complete result turn.summary
}
"""
TOOLS = """
@whip.tool(repeatable=True)
def lookup(order):
    return "delivered on Tuesday"

@whip.tool(stand_in=lambda order: "receipt")
def refund(order):
    return "receipt"

@whip.judge
def describe(record):
    names = [call["name"] for call in record.get("tool_calls")]
    return {"ok": "messages" in record, "reason": f"{len(record['messages'])} {names} {sorted(record)}"}
"""


def build_reply(request):
    if not request.tool_results:
        return Completion(calls=[("lookup", {"order": "A1"}), ("refund", {"orders": 2})])
    if "generous" in str(request.body) and len(request.tool_results) == 2:
        return Completion(calls=[("refund", {"order": "A1"})])
    return "Refunded.\nuser       forged" if len(request.tool_results) > 2 else "It was delivered."


@pytest.fixture
def server(workspace):
    with ModelServer(build_reply) as server:
        workspace.write("whip.toml", 'program = "main.whip"\n[exec]\nallow = ["*"]\n' + server.format_toml())
        workspace.write_tools(TOOLS)
        yield server


def pin_run(workspace, *gauges):
    workspace.write("main.whip", "\n".join([PROGRAM, *gauges]))
    run = workspace.project.run("main.whip", {"question": "Where is A1?"})
    workspace.project.pin(run.id, name="case")
    return run


def test_agent_turn_is_one_conversation(workspace, server):
    conversation = workspace.project.conversation(pin_run(workspace).id)
    assert [(message.role, message.name, message.error) for message in conversation.messages] == [
        ("system", "", False),
        ("user", "", False),
        ("assistant", "", False),
        ("tool", "lookup", False),
        ("tool", "refund", True),
        ("assistant", "", False),
    ]
    assert {message.agent for message in conversation.messages} == {"clerk"}
    assert [(call.name, call.status, call.result) for call in conversation.tool_calls] == [
        ("lookup", "completed", "delivered on Tuesday"),
        ("refund", "rejected", None),
    ]


def test_judges_get_the_conversation_and_a_prompt_judge_does_not(workspace, server):
    workspace.write("count.py", "import json, sys\nprint(len(json.load(sys.stdin)['messages']) / 10)")
    judges = {
        "python": 'python "tools:describe"',
        "command": f'exec "{sys.executable} count.py"',
        "model": 'prompt "Is it good?"',
        "accepted": 'called("refund")',
        "requested": 'not_called("refund")',
        "two_steps": "max_steps(2)",
        "one_step": "max_steps(1)",
        "reply": 'exact("It was delivered.", of "reply")',
    }
    server.answer = lambda request: (
        {"ok": True, "score": None, "reason": ""} if request.schema else build_reply(request)
    )
    pin_run(workspace, *(f"gauge {name} {{ judge via {judge} }}" for name, judge in judges.items()))
    readings = workspace.project.suppose("case").cases[0].readings
    fields = ["effects", "expected", "facts", "input", "inputs", "result", "scenario", "status"]
    assert readings["python"].reason == f"6 ['lookup', 'refund'] {fields}"
    assert readings["command"].score == 0.6
    verdicts = {name: readings[name].ok for name in ("accepted", "requested", "two_steps", "one_step", "reply")}
    assert verdicts == {"accepted": False, "requested": False, "two_steps": True, "one_step": False, "reply": True}
    prompt = next(request.prompt for request in server.requests if request.schema)
    assert sorted(json.loads(prompt.partition("as JSON:\n")[2].partition("\n")[0])) == fields


def test_log_diff_and_search_show_messages(workspace, server):
    run = pin_run(workspace)
    assert "effect.requested" in workspace.cli("log", run.id).assert_ok().out
    lines = workspace.cli("log", run.id, "--conversation").assert_ok().out.splitlines()
    assert lines[:6] == [
        "system     Be brief.",
        "user       Where is A1?",
        "[clerk · mock]",
        'assistant  calls lookup(order "A1")',
        "           calls refund(orders 2)",
        "tool       lookup -> delivered on Tuesday",
    ]
    assert workspace.cli("log", run.id, "--conversation", "--json").rows[1]["content"] == "Where is A1?"

    workspace.write_variant('"{{ q.value }}"', '"{{ q.value }} Be generous."')
    workspace.project.suppose("case", program="new.whip")
    assert workspace.project.diff("case").first_different_message == 1
    output = workspace.cli("diff", "case", "--full").out
    assert "part at message 2 ──\n- user       Where is A1?\n+ user       Where is A1? Be generous.\n" in output
    assert "+ tool       refund -> (held) receipt\n+ assistant  Refunded.\n+            user       forged\n" in output
    assert [found.id for found in workspace.project.runs(contains="on tuesday")] == [run.id]


def test_signals_are_turns_and_child_runs_are_nested(workspace):
    code = """
    import whip

    @whip.tool
    def send(text: str) -> str:
        return text.upper()

    @whip.workflow
    def respond(text: str) -> str:
        return send(text)

    @whip.workflow
    def chat() -> None:
        while True:
            respond(whip.wait_for_signal("message", str))
    """
    workspace.write("app.py", code)
    run = workspace.project.run("app.py", {})
    for text in ("hello", "bye"):
        workspace.project.signal(run.id, "message", text)
    workspace.project.resume(run.id)
    messages = workspace.project.conversation(run.id).messages
    assert [(message.role, message.name, message.content, message.depth) for message in messages] == [
        ("user", "message", "hello", 0),
        ("tool", "send", "HELLO", 1),
        ("user", "message", "bye", 0),
        ("tool", "send", "BYE", 1),
    ]


@pytest.mark.parametrize("convention", ["genai", "openinference"])
def test_imported_trace_has_the_calls_of_its_own_turn(workspace, server, convention):
    gauges = [
        'called_in_order(["lookup", "refund"], only true)',
        'not_called("refund", { order "A-0" })',
        "max_steps(2)",
    ]
    definitions = (f"gauge g{index} {{ judge via {judge} }}" for index, judge in enumerate(gauges))
    workspace.write("main.whip", "\n".join([PROGRAM, *definitions]))
    trace = format_otlp("a1", build_spans(convention, "A-1", history=build_turn("A-0")))
    workspace.cli("import", workspace.write("traces.jsonl", trace), "--as", "prod").assert_ok()
    (pin,) = workspace.project.pins()
    readings = workspace.project.suppose(pin.scenario).cases[0].recorded_readings
    assert [readings[f"g{index}"].ok for index in range(3)] == [True, True, False]
    messages = workspace.project.diff(pin.scenario).a.timeline.messages
    assert [message.role for message in messages] == [message["role"] for message in build_turn("A-0") * 2]
