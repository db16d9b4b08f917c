import pytest

from tests.support.model_server import Completion, Hang, Refusal
from tests.support.project_fixture import wait_until

REFUND_PROGRAM = """
workflow Shop(request: Request) -> Plan ! Problem

class Request { text string }
class Claim   { text string }
class Plan    { cents int }
class Problem { kind string }

tool price(order string) -> int via python "tools:price"
tool refund(order string, cents int) via python "tools:refund"

agent clerk { tools [price, refund]  max_turns 3  instructions "Be fair." }

rule receive when Request as r => { done r -> record Claim from r { } }
mark "received" after receive

rule assess when Claim as c => {
  tell clerk "Settle: {{ c.text }}" -> Plan as plan
  after plan succeeds { complete result { cents plan.cents } }
  after plan fails as f { fail error { kind f.kind } }
}
"""
TOOLS = """
@whip.tool(repeatable=True)
def price(order: str) -> int:
    \"""What was paid for an order, in cents.\"""
    called("price", order)
    return {"A-1": 4900}[order]

@whip.tool
def refund(order: str, cents: int) -> None:
    called("refund", order, cents)

@whip.tool
def delete_everything() -> None:
    called("delete_everything")
"""
REQUEST = {"text": "A-1 came broken"}
PRICE = Completion(calls=[("price", {"order": "A-1"})])

TEAM_PROGRAM = """
workflow Team
output result int

class Job  { n int  owner AgentRef<writer | editor> }
class Done { n int  summary string }

agent writer { capacity 2 }
agent editor { provider second }

table jobs as Job [
  { n 1  owner writer } { n 2  owner writer } { n 3  owner writer } { n 4  owner writer } { n 5  owner editor }
]

rule assign when Job as j READY => {
  done j
  then turn <- tell j.owner "Job {{ j.n }}"
  record Done { n j.n  summary turn.summary }
}

rule finish when Done as d where count(Done) == 5 => { complete result count(Done) }
"""


def build_refund_responder(share):
    def respond_to_request(request):
        match request.tool_results:
            case []:
                return PRICE
            case [price]:
                return Completion(calls=[("refund", {"order": "A-1", "cents": int(int(price) * share)})])
        return {"cents": int(int(request.tool_results[0]) * share)}

    return respond_to_request


def create_refund_project(workspace, server, api="openai"):
    workspace.write("whip.toml", 'program = "main.whip"\n' + server.format_toml(api=api))
    workspace.write_program(REFUND_PROGRAM)
    workspace.write_tools(TOOLS)
    server.answer = build_refund_responder(1)
    return workspace.cli


def create_team_project(workspace, server, ready=""):
    workspace.write("whip.toml", server.format_toml(model="writer") + server.format_toml("second", model="editor"))
    return workspace.write_program(TEAM_PROGRAM.replace("READY", ready))


def test_turn_records_each_tool_call_as_effect_until_typed_answer(workspace, server, api):
    whip = create_refund_project(workspace, server, api)
    assert whip("run", "--input", REQUEST, "--json").assert_ok().json["result"] == {"cents": 4900}
    assert workspace.calls == [("price", "A-1"), ("refund", "A-1", 4900)]
    kinds = [effect["kind"] for effect in whip("effects", "last", "--json").rows]
    assert kinds == ["agent.tell", "agent.step", "tool.call", "agent.step", "tool.call", "agent.step"]
    first = server.requests[0]
    assert first.tools == ["price", "refund"]
    assert "What was paid for an order" in str(first.body["tools"])
    assert "Be fair." in str(first.body)
    assert "agent.turn.completed" in [fact["name"] for fact in whip("facts", "last", "--json").rows]


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (("delete_everything", {}), "there is no tool"),
        (("refund", {"order": "A-1", "cents": "all"}), "invalid arguments"),
        (("refund", '{"order": "A-1", "ce'), "invalid arguments"),
        (("price", {"order": "Z-9"}), "Z-9"),
    ],
)
def test_invalid_tool_call_is_reported_to_model_without_side_effects(workspace, server, call, expected_message):
    create_refund_project(workspace, server)
    server.queue_replies(Completion(calls=[call]), {"cents": 0})
    assert workspace.project.run(input=REQUEST).result == {"cents": 0}
    assert expected_message in server.requests[1].tool_results[0]
    assert set(workspace.pop_call_counts()) <= {"price"}


@pytest.mark.parametrize(
    ("replies", "kind"),
    [([PRICE] * 3, "max_turns"), ([PRICE, "All of it."], "invalid_output"), ([Refusal()], "refusal")],
)
def test_unfinished_turn_fails_with_matching_kind(workspace, server, replies, kind):
    create_refund_project(workspace, server)
    server.queue_replies(*replies)
    assert workspace.project.run(input=REQUEST).error == {"kind": kind}
    assert len(server.requests) == len(replies)


@pytest.mark.parametrize("share", [1, 0.5])
def test_suppose_holds_outward_agent_tool(workspace, server, api, share):
    whip = create_refund_project(workspace, server, api)
    whip("run", "--input", REQUEST).assert_ok()
    whip("pin", "last", "at", "received", "--as", "broken").assert_ok()
    workspace.pop_call_counts()
    server.answer = build_refund_responder(share)
    (case,) = (
        whip("suppose", "broken", "--program", workspace.write_variant("Be fair.", "Be frugal."), "--json")
        .assert_ok()
        .json["cases"]
    )
    assert (case["status"], case["result"], case["refires"]) == ("completed", {"cents": 4900 * share}, 0)
    assert [(held["target"], held["args"]["cents"]) for held in case["held"]] == [("refund", 4900 * share)]
    assert workspace.pop_call_counts() == {"price": 1}


@pytest.mark.parametrize("ready", ["", "when j.owner is available"])
def test_capacity_limits_concurrent_turns(workspace, server, ready):
    program = create_team_project(workspace, server, ready)
    run = workspace.project.run(program)
    assert run.result == 5
    assert sorted(request.model for request in server.requests) == ["editor", *["writer"] * 4]
    writers = {effect.id for effect in workspace.project.effects(run.id) if effect.target == "writer"}
    peak = {"agent.tell": 0, "agent.step": 0}
    pending = {}
    for event in workspace.project.log(run.id):
        if event.type == "effect.requested" and event.data["effect"] in writers:
            pending[event.data["effect"]] = kind = event.data["request"]["kind"]
            peak[kind] = max(peak[kind], list(pending.values()).count(kind))
        elif event.type == "effect.completed":
            pending.pop(event.data["effect"], None)
    # With `is available`, the rule waits to fire. Without it, the turns queue.
    assert peak == {"agent.tell": 2 if ready else 4, "agent.step": 2}


@pytest.mark.parametrize("capacity", [1, 3])
def test_capacity_is_shared_across_runs(workspace, server, capacity):
    create_refund_project(workspace, server)
    workspace.edit_file("main.whip", "max_turns 3", f"capacity {capacity}")

    def respond_to_request(request):
        """Respond slowly until `capacity` requests have been in flight at once."""
        return Completion({"cents": 0}, delay=0.02 if server.max_in_flight >= capacity else 1)

    server.answer = respond_to_request
    assert [run.status for run in workspace.project.run_many(None, [REQUEST] * 7)] == ["completed"] * 7
    assert server.max_in_flight == capacity


@pytest.mark.slow
def test_capacity_is_shared_across_processes(workspace, server):
    whip = create_refund_project(workspace, server)
    server.answer = lambda _: Completion({"cents": 0}, delay=0.3)
    workspace.write("requests.csv", "text\n" + "A-1 came broken\n" * 4)
    processes = [whip.start("run", "--inputs", "requests.csv") for _ in range(3)]
    for process in processes:
        process.communicate(timeout=120)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert (len(server.requests), server.max_in_flight) == (12, 1)


@pytest.mark.slow
def test_killed_turn_resumes_from_last_step_and_releases_permit(workspace, server):
    whip = create_refund_project(workspace, server)
    server.answer = lambda request: Hang() if len(request.tool_results) == 2 else build_refund_responder(1)(request)
    with whip.start("run", "--input", REQUEST) as process:
        try:
            wait_until(lambda: len(server.requests) == 3)
        finally:
            process.kill()
    server.answer = build_refund_responder(1)
    assert whip("worker", "--until-idle", "--json").assert_ok().json["result"] == {"cents": 4900}
    assert (workspace.pop_call_counts(), len(server.requests)) == ({"price": 1, "refund": 1}, 4)


@pytest.mark.parametrize("trigger", ["writer completed turn", "fact agent.turn.completed"])
def test_completed_turn_triggers_rule(workspace, server, trigger):
    workspace.write("whip.toml", server.format_toml())
    program = f"""
        workflow Relay
        output result string
        agent writer
        rule begin when started when writer is available => {{ tell writer "Write." }}
        rule end when {trigger} as turn => {{ complete result "{{{{ turn.agent }}}}: {{{{ turn.summary }}}}" }}
    """
    server.queue_replies("A draft.")
    assert workspace.project.run(workspace.write_program(program)).result == "writer: A draft."
