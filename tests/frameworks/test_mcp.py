"""The tools of a real MCP server, over stdio and HTTP."""

import asyncio
import socket
import subprocess
import sys

import pytest

from tests.support.project_fixture import wait_until

pytestmark = pytest.mark.frameworks

SERVER = """
import sys
from mcp.server.mcpserver import MCPServer
from tools import called

server = MCPServer("shop", log_level="ERROR")

@server.tool()
def lookup(order: str) -> str:
    called("lookup", order)
    return f"found {order}"

@server.tool()
def refund(order: str, note: str) -> str:
    called("refund", order)
    return f"refunded {order}"

if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
"""
CLIENTS = {
    "pydantic_ai": """
from pydantic_ai.mcp import MCPToolset
agent = build_agent(PLAN, toolsets=[MCPToolset(URL)])

@whip.workflow
async def answer(text: str) -> str:
    whip.mark("start")
    return await ask(agent, text)
""",
    "openai_agents": """
from agents.mcp import MCPServerStreamableHttp

@whip.workflow
async def answer(text: str) -> str:
    async with MCPServerStreamableHttp({"url": URL}, client_session_timeout_seconds=60) as server:
        whip.mark("start")
        return await ask(build_agent(PLAN, mcp_servers=[server]), text)
""",
    "langchain": """
from langchain.mcp import MCPAdapter

@whip.workflow
async def answer(text: str) -> str:
    async with MCPAdapter(URL) as adapter:
        whip.mark("start")
        return await ask(build_agent(PLAN, tools=await adapter.list_tools()), text)
""",
}
PLAN = 'PLAN = plan(("lookup", {"order": "$"}), ("refund", {"order": "$", "note": "first"}))\n'


@pytest.fixture
def mcp_url(workspace):
    workspace.write_tools("")
    workspace.write("server.py", SERVER)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(address) == 0 or process.poll() is not None

    with subprocess.Popen([sys.executable, "server.py", str(address[1])], cwd=workspace.root) as process:
        try:
            wait_until(is_listening)
            yield f"http://127.0.0.1:{address[1]}/mcp"
        finally:
            process.kill()


def test_tools_are_held_unless_declared(workspace, framework, write_app, mcp_url):
    async def run_orders():
        return await asyncio.gather(*(workspace.project.arun("app.py", {"text": order}) for order in orders))

    def suppose_all(code=0):
        return workspace.cli("suppose", "--all", "--json").assert_exit_code(code).json["cases"]

    orders = ["A-1", "A-2", "A-3"]
    write_app(f"URL = {mcp_url!r}\n{PLAN}{CLIENTS[framework]}")
    results = [run.result for run in asyncio.run(run_orders())]
    assert results == [f"plain: found {order}, refunded {order}" for order in orders]
    assert workspace.pop_call_counts() == {"lookup": 3, "refund": 3}
    workspace.cli("pin", "at", "start", "--all", "--as", "order").assert_ok()
    assert (sorted(case["result"] for case in suppose_all()), workspace.calls) == (results, [])

    workspace.edit_file("app.py", '"first"', '"second"')
    workspace.write("fakes.py", "def refund(order, note):\n    return note")
    workspace.write("whip.toml", '[tools]\nlookup.repeatable = true\nrefund.stand_in = "fakes:refund"')
    assert sorted(case["result"] for case in suppose_all()) == [f"plain: found {order}, second" for order in orders]
    assert workspace.pop_call_counts() == {"lookup": 3}

    workspace.write("whip.toml", '[tools]\nrefund.same_if = ["ordr"]')
    assert ({case["status"] for case in suppose_all(3)}, workspace.calls) == ({"blocked"}, [])


@pytest.mark.parametrize("framework", ["openai_agents"])
def test_plain_client_over_stdio_is_replayed_and_held(workspace, write_app, record_case, suppose_case):
    workspace.write("server.py", SERVER)
    write_app("""
        from mcp import Client, StdioServerParameters

        @whip.workflow
        async def answer(text: str) -> str:
            script = os.path.join(os.path.dirname(__file__), "server.py")
            async with Client(StdioServerParameters(command=sys.executable, args=[script])) as client:
                found = await client.call_tool("lookup", {"order": text})
                whip.mark("found")
                refunded = await client.call_tool("refund", {"order": text, "note": ""})
            return f"{found.content[0].text}, {refunded.content[0].text}"
    """)
    assert record_case("found")[1] == {"lookup": 1, "refund": 1}

    case = suppose_case()

    assert (case["result"], case["mode"], workspace.calls) == ("found A-1, refunded A-1", "prefix-replay", [])
