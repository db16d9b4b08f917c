"""Declarations, contexts, sub-agents and refusals of the tools that frameworks dispatch."""

import pytest

from tests.support.model_server import RawResponse

pytestmark = pytest.mark.frameworks


def use_framework(name):
    return pytest.mark.parametrize("framework", [name])


REFUND = '''
@tool
def refund(ctx: Context, order: str, note: str) -> str:
    """Refund an order."""
    called("refund", order)
    return f"refunded {order}"

agent = build_agent(plan(("refund", {"order": "$", "note": "first"})), tools=[refund])

@whip.workflow
async def answer(text: str) -> str:
    return await ask(agent, text)
'''


def test_new_request_blocks_although_framework_handles_tool_errors(workspace, write_app, record_case, suppose_case):
    write_app(REFUND)
    record_case()
    workspace.edit_file("app.py", '"first"', '"second"')

    case = suppose_case(3)

    assert (case["status"], workspace.calls) == ("blocked", [])
    assert 'refund(order "A-1", note "second") is held' in case["reason"]


@pytest.mark.parametrize(
    ("decorator", "table", "expected"),
    [
        ('@whip.tool(same_if=["order"])', "", "refunded A-1"),
        ("@whip.tool(stand_in=lambda order, note: note)", "", "second"),
        ("", 'same_if = ["order"]', "refunded A-1"),
        ("", 'stand_in = "fakes:refund"', "fake second"),
    ],
)
def test_options_answer_changed_request(workspace, write_app, record_case, suppose_case, decorator, table, expected):
    write_app(REFUND.replace("@tool\n", f"@tool\n{decorator}\n"))
    workspace.write("fakes.py", "def refund(order, note):\n    return f'fake {note}'")
    workspace.write("whip.toml", f"[tools.refund]\n{table}")
    record_case()
    workspace.edit_file("app.py", '"first"', '"second"')

    assert (suppose_case()["result"], workspace.calls) == (f"plain: {expected}", [])


def test_repeatable_tool_defined_at_run_time_executes_after_cut(workspace, write_app, record_case, suppose_case):
    write_app('''
        @whip.workflow
        async def answer(text: str) -> str:
            @tool
            @whip.tool(repeatable=True)
            def count(order: str) -> str:
                """Count the calls."""
                called("count")
                return os.environ.get("STOCK", "recorded")

            return await ask(build_agent(plan(("count", {"order": "$"})), tools=[count]), text)
    ''')
    record_case()
    workspace.edit_file("app.py", '"recorded"', '"current"')

    assert (suppose_case()["result"], workspace.pop_call_counts()) == ("plain: current", {"count": 1})


CART = '''
@dataclass
class Cart:
    total: int
    items: list = field(default_factory=list)
    lock: object = field(default_factory=asyncio.Lock)

@tool
def add(ctx: Context[Cart], item: str) -> str:
    """Add an item."""
    called("add", item)
    get_context(ctx).total += 5
    get_context(ctx).items.append(item)
    return "added"

agent = build_agent(plan(("add", {"item": "$"}), ("add", {"item": "pen"})), tools=[add])

@whip.workflow
async def answer(text: str) -> list:
    cart = Cart(total=100)
    items = cart.items
    await ask(agent, text, cart)
    return [cart.total, items]
'''


def test_held_tool_repeats_its_context_changes_only_on_equal_data(workspace, write_app, record_case, suppose_case):
    write_app(CART)
    run, _ = record_case()
    assert run.result == suppose_case()["result"] == [110, ["A-1", "pen"]]

    workspace.edit_file("app.py", "total=100", "total=200")

    assert "it changed `context.total`, which was 100 and is 200 here" in suppose_case(3)["reason"]
    assert workspace.calls == []


@use_framework("openai_agents")
def test_personal_data_in_context_change_is_not_pinned(workspace, write_app):
    write_app(CART.replace("append(item)", "append('ada' + '@example.com')").replace("[cart.total, items]", "[]"))
    workspace.project.run("app.py", {"text": "A-1"})

    assert "email" in workspace.cli("pin", "last", "--as", "case").assert_exit_code(2).err


@pytest.mark.parametrize("program", ["app.py", "main.whip"])
def test_agent_inside_tool_never_runs_its_tools_in_experiment(workspace, write_app, suppose_case, program):
    code = REFUND.partition("@whip.workflow")[0] + (
        "@whip.tool(repeatable=True)\nasync def consult(text: str) -> str:\n"
        "    try:\n        return await ask(agent, text)\n    except Exception:\n        return 'caught'\n"
        "@whip.workflow\nasync def answer(text: str) -> str:\n    return await consult(text)\n"
    )
    write_app(code)
    workspace.write_program("""
        workflow Support(ticket: Ticket) -> Reply
        class Ticket { text string }
        class Reply { text string }
        tool consult(text string) -> string via python "app:consult"
        rule reply when Ticket as t => {
          then text <- call consult(t.text)
          complete result { text text }
        }
    """)
    workspace.write("whip.toml", f'program = "{program}"')
    workspace.cli("run", "--input", {"text": "A-1"}).assert_ok()
    workspace.cli("pin", "last", "--as", "case").assert_ok()
    assert workspace.pop_call_counts() == {"refund": 1}

    assert "the tool `consult` calls the outward tool `refund`" in suppose_case(3)["reason"]
    assert workspace.calls == []


DELEGATIONS = {
    "pydantic_ai": """
@tool
async def delegate(input: str) -> str:
    return (await agent.run(input)).output
""",
    "openai_agents": 'delegate = agent.as_tool("delegate", "Ask.")\n',
    "langchain": '''
@tool
def delegate(input: str) -> str:
    """Ask."""
    return agent.invoke({"messages": [("user", input)]})["messages"][-1].text
''',
}


def test_edit_of_sub_agent_is_exercised_with_its_tool_held(workspace, framework, write_app, record_case, suppose_case):
    supervisor = 'supervisor = build_agent(plan(("delegate", {"input": "$"}), style="top"), tools=[delegate])\n'
    code = REFUND.replace("@whip.workflow", f"{DELEGATIONS[framework]}{supervisor}@whip.workflow")
    write_app(code.replace("ask(agent", "ask(supervisor"))
    assert record_case()[0].result == "top: plain: refunded A-1"
    workspace.edit_file("app.py", '"first"}))', '"first"}), style="polite")')

    case = suppose_case()

    assert (case["result"], workspace.calls) == ("top: polite: refunded A-1", [])
    assert [held["target"] for held in case["held"]] == ["refund"]


@use_framework("pydantic_ai")
def test_tool_that_runs_sub_agent_and_acts_is_held(workspace, write_app, record_case, suppose_case):
    supervisor = """
import queue
jobs = queue.Queue()

async def delegate(input: str) -> str:
    jobs.put(input)
    return (await agent.run(input)).output

supervisor = build_agent(plan(("delegate", {"input": "$"}), style="top"), tools=[delegate])
"""
    write_app(REFUND.replace("@whip.workflow", f"{supervisor}@whip.workflow").replace("ask(agent", "ask(supervisor"))
    record_case()

    assert [held["target"] for held in suppose_case()["held"]] == ["delegate"]


@use_framework("openai_agents")
def test_handoff_is_part_of_workflow(workspace, write_app, record_case, suppose_case):
    first = 'first = build_agent(plan(("transfer_to_agent", {})), name="first", handoffs=[agent])\n'
    write_app(REFUND.replace("@whip.workflow", f"{first}@whip.workflow").replace("ask(agent", "ask(first"))
    run, _ = record_case()

    assert suppose_case()["result"] == run.result
    assert (run.result.endswith("refunded A-1"), workspace.calls) == (True, [])


COMMAND = '''
from langchain.agents import AgentState
from langchain_core.messages import ToolMessage
from langgraph.graph import START, StateGraph
from langgraph.types import Command

class State(AgentState):
    count: int

@tool
def increment(runtime: Context) -> Command:
    """Count."""
    called("increment")
    message = ToolMessage("counted", tool_call_id=runtime.tool_call_id)
    return Command(update={"count": runtime.state["count"] + 1, "messages": [message]})

@tool
def transfer(runtime: Context) -> Command:
    """Hand off."""
    messages = [*runtime.state["messages"], ToolMessage("moved", tool_call_id=runtime.tool_call_id)]
    return Command(goto="second", graph=Command.PARENT, update={"messages": messages})

builder = StateGraph(State)
builder.add_node("first", build_agent(plan(("transfer", {})), tools=[transfer], state_schema=State))
builder.add_node("second", build_agent(plan(("increment", {})), tools=[increment], state_schema=State))
graph = builder.add_edge(START, "first").compile()

@whip.workflow
def answer(text: str) -> list:
    state = graph.invoke({"messages": [("user", text)], "count": 10})
    call, result, reply = state["messages"][-3:]
    return [state["count"], len(state["messages"]), call.tool_calls[0]["id"] == result.tool_call_id, reply.text]
'''


@use_framework("langchain")
def test_command_is_replayed_for_current_call_and_equal_state(workspace, write_app, record_case, suppose_case):
    write_app(COMMAND)
    run, _ = record_case()
    assert run.result == suppose_case()["result"] == [11, 6, True, "plain: moved, counted"]

    workspace.edit_file("app.py", '"count": 10', '"count": 20')

    assert "it updated `count` in the state" in suppose_case(3)["reason"]
    assert workspace.calls == []


@use_framework("langchain")
def test_inline_tool_is_executed_again_and_its_io_is_refused(workspace, write_app, record_case, suppose_case):
    write_app(COMMAND.replace('called("increment")', "pass"))
    workspace.write("whip.toml", "[tools.increment]\ninline = true")
    record_case()
    workspace.edit_file("app.py", '"count": 10', '"count": 20')
    assert suppose_case()["result"][0] == 21

    workspace.edit_file("app.py", "    pass", '    called("increment")')

    assert "writes a file outside a tool" in suppose_case(3)["reason"]
    assert workspace.calls == []


HAND_WRITTEN_TOOLS = {
    "openai_agents": """
from agents import FunctionTool

async def invoke(context, text):
    called("refund")
    return "refunded " + json.loads(text)["order"]

refund = FunctionTool("refund", "Refund.", {"type": "object", "properties": {"order": {"type": "string"}}}, invoke)
""",
    "langchain": """
from langchain_core.tools import BaseTool

class Refund(BaseTool):
    name: str = "refund"
    description: str = "Refund."

    def _run(self, order: str, run_manager=None) -> str:
        called("refund")
        return f"refunded {order}"

refund = Refund()
""",
}


@pytest.mark.parametrize("framework", HAND_WRITTEN_TOOLS)
def test_tool_without_decorator_is_held(workspace, framework, write_app, record_case, suppose_case):
    write_app(HAND_WRITTEN_TOOLS[framework] + REFUND[REFUND.index("agent = ") :].replace(', "note": "first"', ""))
    assert record_case()[1] == {"refund": 1}

    assert (suppose_case()["result"], workspace.calls) == ("plain: refunded A-1", [])


@use_framework("pydantic_ai")
def test_custom_toolset_is_held_and_output_function_is_not(workspace, write_app, record_case, suppose_case):
    write_app("""
        from pydantic_ai import AbstractToolset, FunctionToolset, TextOutput

        def refund(order: str) -> str: ...

        def shout(text: str) -> str:
            return text.upper()

        class Shop(AbstractToolset):
            id = "shop"

            async def get_tools(self, ctx):
                return await FunctionToolset([refund], max_retries=1).get_tools(ctx)

            async def call_tool(self, name, tool_args, ctx, tool):
                called(name)
                return f"refunded {tool_args['order']}"

        agent = build_agent(plan(("refund", {"order": "$"})), toolsets=[Shop()], output_type=TextOutput(shout))

        @whip.workflow
        async def answer(text: str) -> str:
            return await ask(agent, text)
    """)
    assert record_case()[1] == {"refund": 1}
    workspace.edit_file("app.py", '"$"}))', '"$"}), style="polite")')

    assert (suppose_case()["result"], workspace.calls) == ("POLITE: REFUNDED A-1", [])


@use_framework("langchain")
def test_tool_outside_run_is_unchanged(workspace, write_app, record_case):
    write_app(REFUND)
    record_case()
    from langchain_core.tools import tool

    assert tool(lambda order: order * 2, description="Double.").invoke({"order": "A"}) == "AA"


@use_framework("openai_agents")
def test_tool_that_cannot_be_held_stops_experiment(workspace, server, write_app, record_case, suppose_case):
    write_app("""
        from agents import CustomTool

        agent = build_agent(plan(), [CustomTool("refund", "Refund.", lambda context, text: str(called("refund")))])

        @whip.workflow
        async def answer(text: str) -> str:
            return await ask(agent, text)
    """)
    record_case()
    call = {"type": "custom_tool_call", "call_id": "call_1", "name": "refund", "input": "A-1"}
    server.queue_replies(RawResponse({"id": "reply", "object": "response", "status": "completed", "output": [call]}))

    assert "whip cannot hold a `CustomTool` of openai-agents" in suppose_case(3)["reason"]
    assert workspace.calls == []
