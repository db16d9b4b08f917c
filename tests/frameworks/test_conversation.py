"""Runs the conversations of docs/agents.md."""

import pytest

from tests.support.docs_runner import Page

pytestmark = [pytest.mark.frameworks, pytest.mark.parametrize("framework", ["pydantic_ai"])]

AGENT = "from pydantic_ai import ModelMessage\nagent = build_agent(plan())\n"


def get_example(function):
    return next(block for block in Page("agents.md").get_blocks("python") if f"def {function}(" in block)


def list_user_messages(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "user"]


@pytest.fixture(autouse=True)
def echo_messages(server):
    server.answer = lambda request: "+".join(list_user_messages(request))


@pytest.mark.parametrize("turn", [1, 2, 3])
def test_any_turn_is_the_cut(workspace, write_app, server, suppose_case, turn):
    write_app(AGENT + get_example("chat"))
    run = workspace.project.run("app.py", {"message": "a"})
    for message in ('"b"', '"c"', '""'):
        workspace.cli("signal", run.id, "message", "--data", message).assert_ok()
        workspace.cli("worker", "--until-idle").assert_ok()
    workspace.cli("pin", run.id, "at", "turn", "--occurrence", turn, "--as", "case").assert_ok()
    assert len(server.requests) == 3

    case = suppose_case()

    assert (case["mode"], case["result"]) == ("prefix-replay", ["a", "a+b", "a+b+c"])
    assert [len(list_user_messages(request)) for request in server.requests[3:]] == list(range(turn, 4))


def test_turn_with_history_as_input_is_regenerated_alone(workspace, write_app, server, suppose_case):
    from pydantic_ai import ModelRequest, ModelResponse, TextPart

    write_app(AGENT + get_example("reply"))
    history = [ModelRequest.user_text_prompt("a"), ModelResponse([TextPart("recorded")])]
    run = workspace.project.run("app.py", {"message": "b", "history": history})
    workspace.cli("pin", run.id, "--as", "case").assert_ok()
    workspace.edit_file("app.py", "plan())", 'plan(style="polite"))')

    assert suppose_case()["result"] == run.result == "a+b"
    (_, request) = server.requests
    assert "polite" in request.body["messages"][0]["content"]
    assert request.body["messages"][2]["content"] == "recorded"
