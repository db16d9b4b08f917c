"""Model calls inside a tool or a judge."""

import pytest

from tests.http_capture.sample_agents import select_mode
from tests.support.model_server import ErrorResponse

TOOL = """
import openai
client = openai.PREFIXOpenAI(base_url=URL + "/v1", api_key="none", max_retries=0)

ASYNC def ask(text):
    reply = AWAIT client.chat.completions.create(
        model="large", messages=[{"role": "user", "content": text}], stream=STREAM, max_tokens=300
    )
    if STREAM:
        return "".join([chunk.choices[0].delta.content or "" ASYNC for chunk in reply])
    return reply.choices[0].message.content

@whip.tool(repeatable=True)
ASYNC def research(topic: str, ctx: whip.Context) -> str:
    try:
        answers = [AWAIT ask(f"{topic} {step}") for step in range(2)]
    except Exception:
        return "unknown"
    for _ in answers:
        ctx.report_usage(model="large", input_tokens=100, output_tokens=20)
    return answers[-1]
"""
WORKFLOW = """
@whip.workflow
ASYNC def answer(topic: str) -> str:
    return AWAIT research(topic)
"""
RULES = """
workflow Answer(question: Question) -> Reply
class Question { topic string }
class Reply { text string }
tool research(topic string) -> string via python "app:research"
rule reply when Question as q => {
  then text <- call research(q.topic)
  complete result { text text }
}
"""


@pytest.fixture
def pin_topics(workspace, server, write_app):
    def pin_topics(code=TOOL + WORKFLOW, *, is_async=False, is_stream=False, program="app.py"):
        write_app(select_mode(code, is_async=is_async, is_stream=is_stream))
        workspace.write("main.whip", RULES)
        workspace.write("topics.csv", "\n".join(["topic", *"abcdef"]))
        workspace.cli("pin", "--from", "topics.csv", "--as", "case", "--program", program).assert_ok()
        server.requests.clear()

    return pin_topics


@pytest.mark.parametrize(
    ("program", "is_async", "is_stream"), [("app.py", False, True), ("app.py", True, True), ("main.whip", False, False)]
)
def test_calls_in_tool_are_capped_swapped_and_counted_once(workspace, server, pin_topics, program, is_async, is_stream):
    pin_topics(TOOL + WORKFLOW * (program == "app.py"), is_async=is_async, is_stream=is_stream, program=program)
    suppose = ("suppose", "--all", "--program", program)

    workspace.cli(*suppose, "--max-calls", 3).assert_exit_code(3)
    assert len(server.requests) == 3
    workspace.cli(*suppose).assert_ok()
    server.requests.clear()
    result = workspace.cli(*suppose, "--model", "small", "--max-calls", 12, "--json").assert_ok().json

    assert [request.model for request in server.requests] == ["small"] * 12
    assert (result["model_calls"], result["spend"]) == (12, pytest.approx(12 * 0.00012))


def test_calls_in_tool_are_logged_with_its_outcome(workspace, server, pin_topics):
    pin_topics(is_stream=True)

    run = workspace.project.run("app.py", {"topic": "tides"})

    usage = workspace.project.effects(run.id)[0].usage
    assert (run.result, usage.calls, usage.input_tokens, usage.spend) == ("mock answer", 2, 200, pytest.approx(0.024))
    (completed,) = (entry for entry in workspace.project.log(run.id) if entry.type == "effect.completed")
    prompts = [call["request"]["args"]["body"]["messages"][0]["content"] for call in completed.data["calls"]]
    assert prompts == ["tides 0", "tides 1"]


@pytest.mark.parametrize("blocks_loop", [False, True])
def test_max_spend_holds_for_concurrent_tools(workspace, server, pin_topics, blocks_loop):
    sync_client = TOOL.replace("ASYNC def research", "async def research" if blocks_loop else "def research")
    pin_topics(sync_client + select_mode(WORKFLOW, is_async=blocks_loop))

    workspace.cli("suppose", "--all", "--max-spend", 0.1).assert_exit_code(3)

    assert 4 <= len(server.requests) <= 8


def test_outage_that_tool_catches_stalls_experiment(workspace, server, pin_topics):
    pin_topics()
    server.answer = lambda _: ErrorResponse(503)

    assert workspace.project.run("app.py", {"topic": "a"}).result == "unknown"
    workspace.cli("suppose", "--all").assert_exit_code(4)


def test_calls_in_judge_are_capped_and_not_swapped(workspace, server, pin_topics):
    pin_topics(
        TOOL
        + """
@whip.workflow
def answer(topic: str) -> str:
    return ask(topic)

@whip.gauge(answer, at_least=0.5)
def is_good(record):
    try:
        return bool(ask("judge " + record["input"]["topic"]))
    except Exception:
        return False
"""
    )

    workspace.cli("suppose", "--all", "--model", "small", "--max-calls", 7).assert_exit_code(3)
    assert len(server.requests) == 7
    output = workspace.cli("suppose", "--all", "--model", "small").assert_ok().out

    calls = sorted((request.prompt.startswith("judge"), request.model) for request in server.requests)
    assert calls == [(False, "small")] * 6 + [(True, "large")] * 12  # The judge scores each recording too.
    assert "1.0000" in output
