"""An agent written against an SDK goes through run, pin, suppose, settle and gate."""

import asyncio
import subprocess
from collections import Counter
from itertools import product

import pytest

from tests.http_capture.sample_agents import answer_as_agent, build_agent
from tests.support.model_server import Hang
from tests.support.project_fixture import wait_until

_QUICK_CASES = {("responses", True, True)}
_CLIENTS = ("chat", "responses", "messages", "litellm-openai", "litellm-anthropic")
_CASES = [
    pytest.param(*case, marks=() if case in _QUICK_CASES else pytest.mark.slow)
    for case in product(_CLIENTS, (False, True), (False, True))
]


@pytest.fixture
def pin_agent(workspace, server, write_app):
    """A function that records `count` concurrent runs of an agent, pins them, and writes the better `new.py`."""

    def pin_agent(client="chat", count=1, **mode):
        server.answer = answer_as_agent
        write_app(build_agent(client, **mode), "anthropic" if client in ("messages", "litellm-anthropic") else "openai")
        workspace.write_variant("an aisle", "a window", of="app.py", name="new.py")
        names = [f"passenger {number}" for number in range(count)]

        async def run_concurrently():
            return await asyncio.gather(*(workspace.project.arun("app.py", {"name": name}) for name in names))

        runs = asyncio.run(run_concurrently())
        assert [run.result for run in runs] == [f"I moved {name} to aisle" for name in names]
        assert len(server.requests) == 3 * count
        assert workspace.pop_call_counts() == {"find_booking": count, "change_seat": count}
        for number, run in enumerate(runs):
            workspace.project.pin(run.id, at="found", name=f"case-{number}")
        server.requests.clear()

    return pin_agent


@pytest.mark.slow
@pytest.mark.parametrize(("client", "is_async", "is_stream"), _CASES)
def test_experiments_replay_prefix_and_hold_writing_tool(workspace, server, pin_agent, client, is_async, is_stream):
    pin_agent(client, 20, is_async=is_async, is_stream=is_stream)

    output = workspace.cli("suppose", "case-0", "--program", "new.py").assert_ok().out

    assert "has_window: 0.0000 -> 1.0000" in output
    assert "prefix-replay" in output
    assert "2 model calls for $0.024" in output
    assert [len(request.tool_results) for request in server.requests] == [1, 2]
    workspace.cli("settle", "has_window", "--program", "new.py").assert_ok()
    workspace.cli("gate", "--program", "new.py", "--baseline", "app.py").assert_ok()
    assert all(request.tool_results for request in server.requests)
    assert workspace.pop_call_counts() == {}
    workspace.cli("verify").assert_ok()


@pytest.mark.parametrize(
    "client", ["chat", *(pytest.param(name, marks=pytest.mark.slow) for name in ("messages", "litellm-openai"))]
)
def test_max_calls_and_model_override(workspace, server, pin_agent, client):
    pin_agent(client, 4, is_async=True)

    workspace.cli("suppose", "--all", "--program", "new.py", "--max-calls", 3).assert_exit_code(3)
    assert len(server.requests) == 3
    workspace.cli("suppose", "--all", "--program", "new.py").assert_ok()
    assert len(server.requests) == 8

    server.requests.clear()
    workspace.cli("suppose", "--all", "--program", "new.py", "--model", "small", "--from-start").assert_ok()
    assert Counter(request.model for request in server.requests) == {"small": 12}


def test_verdict_under_model_override_executes_prefix_with_that_model(workspace, server, pin_agent):
    pin_agent(count=12)

    workspace.cli("settle", "has_window", "--program", "new.py", "--model", "large=small").assert_ok()

    assert {request.model for request in server.requests} == {"small"}
    assert {len(request.tool_results) for request in server.requests} == {0, 1, 2}
    assert workspace.pop_call_counts() == {}


def test_max_spend_is_never_exceeded(workspace, server, pin_agent):
    pin_agent(count=8)

    workspace.cli("suppose", "--all", "--program", "new.py", "--max-spend", 0.15).assert_exit_code(3)

    assert 0 < len(server.requests) * 0.012 <= 0.15
    assert all(256 <= request.body["max_tokens"] < 1500 for request in server.requests)


@pytest.mark.slow
def test_first_call_of_process_works_in_experiment(workspace, server, pin_agent):
    pin_agent()

    output = workspace.cli.run_subprocess("suppose", "case-0", "--program", "new.py").assert_ok().out

    assert "prefix-replay" in output
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("fixture", "cannot answer a call through an SDK"),
        ("lrge=small", "uses no provider `lrge`"),
        ("other", "one API"),
    ],
)
def test_override_that_cannot_apply_is_an_error(workspace, server, pin_agent, model, message):
    pin_agent()
    workspace.edit_file("whip.toml", "[models.small]", server.format_toml("other", "anthropic") + "[models.small]")

    result = workspace.cli("suppose", "case-0", "--model", model)

    assert result.code != 0
    assert message in " ".join((result.out + result.err).split())
    assert server.requests == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("client", "is_async", "is_stream"),
    [("chat", False, False), ("messages", True, True), ("litellm-anthropic", True, False)],
)
def test_recovery_after_sigkill_repeats_no_finished_call(workspace, server, write_app, client, is_async, is_stream):
    write_app(build_agent(client, is_async=is_async, is_stream=is_stream))
    server.answer = lambda request: Hang() if len(server.requests) == 3 else answer_as_agent(request)
    with workspace.cli.start("run", "app.py", "--input", {"name": "Ada"}, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: len(server.requests) == 3)
        finally:
            process.kill()

    run = workspace.project.resume("last")

    assert (run.reason, run.result) == (None, "I moved Ada to aisle")
    assert [len(request.tool_results) for request in server.requests] == [0, 1, 2, 2]
    assert workspace.pop_call_counts() == {"find_booking": 1, "change_seat": 1}
