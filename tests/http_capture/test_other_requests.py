"""Requests that are not model calls, and clients that cannot be intercepted."""

import pytest

from tests.support.model_server import RawResponse

TOKEN = "issued-0123456789abcdef"
SHOP = """
import LIBRARY as http

@whip.workflow
def buy(item: str) -> list:
    with getattr(http, "Session", getattr(http, "Client", None))() as session:
        login = session.post(URL + "/login", data={"user": "ada", "password": "hunter" + "22"})
        whip.mark("start")
        headers = {"Authorization": "Bearer " + login.json()["access_token"]}
        price = session.get(URL + "/price", params={"item": item}, headers=headers).json()["price"]
        order = session.post(URL + "/orders", files={"note": b"\\xff"}, data={"price": price})
    return [order.status_code, order.text]
"""


def answer_as_shop(request):
    return {
        "login": RawResponse({"access_token": TOKEN}, headers={"set-cookie": f"session={TOKEN}"}),
        "price": RawResponse({"price": 5}),
        "orders": RawResponse(b"ordered", 201, {"content-type": "text/plain"}),
    }[request.endpoint]


@pytest.mark.parametrize("library", ["httpx", "httpx2", "requests"])
def test_requests_are_recorded_and_outward_unless_repeatable(workspace, server, write_app, library):
    server.answer = answer_as_shop
    write_app(SHOP.replace("LIBRARY", library))
    run = workspace.project.run("app.py", {"item": "tea"})
    workspace.project.pin(run.id, at="start", name="case")
    assert (server.requests[1].headers["cookie"], run.result) == (f"session={TOKEN}", [201, "ordered"])
    log = workspace.cli("log", run.id, "--json").assert_ok().out
    assert TOKEN not in log and "hunter22" not in log
    server.requests.clear()

    assert workspace.project.suppose("case").cases[0].result == [201, "ordered"]
    workspace.write_variant('{"item": item}', '{"item": item, "page": 1}', of="app.py", name="new.py")
    blocked = workspace.cli("suppose", "case", "--program", "new.py").assert_exit_code(3)
    assert "[http] repeatable" in " ".join((blocked.out + blocked.err).split())
    assert server.requests == []

    write_app(SHOP.replace("LIBRARY", library), settings='[http]\nrepeatable = ["GET http://127.0.0.1:*/price"]')
    assert workspace.project.suppose("case", program="new.py").cases[0].result == [201, "ordered"]
    assert [request.path for request in server.requests] == ["/price?item=tea&page=1"]


_CLIENTS = {
    "WebSocket": "import websockets; await websockets.connect(URL.replace('http', 'ws') + '/v1/realtime')",
    "Rust": (
        "import litellm; await litellm.anthropic.messages.acreate(model='anthropic/claude-sonnet-4-5', max_tokens=9, "
        "messages=[{'role': 'user', 'content': 'hi'}], api_base=URL, api_key='none')"
    ),
    "gRPC": (
        "import grpc; await grpc.aio.insecure_channel(URL.removeprefix('http://'))"
        ".unary_unary('/google.ai.generativelanguage.v1.GenerativeService/GenerateContent')(b'', timeout=1)"
    ),
}
_CALLERS = {
    "body": "@whip.workflow\nasync def main(n: int):\n    await call_model()",
    "tool": "@whip.tool(repeatable=True)\nasync def ask():\n    await call_model()\n"
    "@whip.workflow\nasync def main(n: int):\n    await ask()",
    "judge": "@whip.workflow\nasync def main(n: int):\n    return n\n"
    "@whip.gauge(main)\nasync def good(record):\n    await call_model()\n    return True",
}


@pytest.mark.parametrize("caller", _CALLERS)
@pytest.mark.parametrize("client", ["WebSocket", "gRPC", pytest.param("Rust", marks=pytest.mark.slow)])
def test_client_that_cannot_be_intercepted_stops_experiment(workspace, server, write_app, client, caller):
    function = f"async def call_model():\n    try:\n        {_CLIENTS[client]}\n    except Exception:\n        pass\n"
    write_app("async def call_model():\n    pass\n" + _CALLERS[caller])
    workspace.write("inputs.jsonl", '{"n": 1}\n')
    workspace.cli("pin", "--from", "inputs.jsonl", "--as", "case").assert_ok()
    write_app(function + _CALLERS[caller])

    result = workspace.cli("suppose", "--all")

    message = " ".join((result.out + result.err).split())
    assert result.code != 0
    assert client in message and "whip cannot intercept" in message
    assert server.requests == []
