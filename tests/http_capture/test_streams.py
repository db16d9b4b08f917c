"""Streams reach the body as they arrive, and replay as the same events."""

import threading

import pytest

from tests.http_capture.sample_agents import select_mode
from tests.support.model_server import Completion
from tests.support.project_fixture import wait_until

RELAY = """
import openai
client = openai.PREFIXOpenAI(base_url=URL + "/v1", api_key="none", max_retries=0)

@whip.tool
def relay(word: str) -> None:
    called("relay", word)

@whip.workflow
ASYNC def speak(limit: int = 99) -> list[str]:
    words = []
    messages = [{"role": "user", "content": "hi"}]
    stream = AWAIT client.chat.completions.create(model="large", messages=messages, stream=True)
    ASYNC for chunk in stream:
        if word := chunk.choices[0].delta.content:
            relay(word)
            words.append(word)
        if len(words) == limit:
            AWAIT stream.close()
            break
    whip.mark("spoken")
    return words
"""
both_modes = pytest.mark.parametrize("is_async", [False, True])


def replay_last_run(workspace):
    workspace.cli("pin", "last", "at", "spoken", "--as", "case").assert_ok()
    return workspace.project.suppose("case").cases[0]


@both_modes
def test_each_token_arrives_before_next_is_sent_and_replays(workspace, server, write_app, is_async):
    write_app(select_mode(RELAY, is_async=is_async))
    server.queue_replies(
        Completion("one two three", on_event=lambda i: wait_until(lambda: len(workspace.calls) >= min(i - 1, 3), 10))
    )

    run = workspace.project.run("app.py", {})
    case = replay_last_run(workspace)

    assert run.result == case.result == ["one", " two", " three"]
    assert (case.mode, len(server.requests), workspace.pop_call_counts()) == ("prefix-replay", 1, {"relay": 3})
    usage = workspace.project.effects(run.id)[0].usage
    assert (usage.input_tokens, usage.output_tokens, usage.spend) == (100, 20, pytest.approx(0.012))


@both_modes
def test_stream_closed_early_is_recorded_as_far_as_it_arrived(workspace, server, write_app, is_async):
    write_app(select_mode(RELAY, is_async=is_async))
    has_ended = threading.Event()
    server.queue_replies(Completion("one two three", on_event=lambda index: index < 3 or has_ended.wait(10)))

    run = workspace.project.run("app.py", {"limit": 2})
    has_ended.set()

    assert run.result == replay_last_run(workspace).result == ["one", " two"]
    assert len(server.requests) == 1


def test_stream_left_open_is_recorded(workspace, server, write_app):
    write_app(select_mode(RELAY.replace("AWAIT stream.close()", "whip.mark('early')"), is_async=True))
    has_ended = threading.Event()
    server.queue_replies(Completion("one two three", on_event=lambda index: index < 2 or has_ended.wait(10)))

    run = workspace.project.run("app.py", {"limit": 1})
    has_ended.set()

    assert [effect.status for effect in workspace.project.effects(run.id)] == ["completed", "completed"]


@pytest.mark.slow
@both_modes
def test_broken_stream_fails_live_run_and_stalls_experiment(workspace, server, write_app, is_async):
    write_app(select_mode(RELAY, is_async=is_async))
    workspace.write("inputs.jsonl", '{"limit": 9}\n')
    workspace.cli("pin", "--from", "inputs.jsonl", "--as", "case").assert_ok()
    server.answer = lambda _: Completion("one two three", on_event=lambda index: index < 2)

    run = workspace.project.run("app.py", {})

    assert (run.status, workspace.pop_call_counts()) == ("failed", {"relay": 1})
    workspace.cli("suppose", "--all").assert_exit_code(4)


def test_redaction_finds_value_that_spans_events(workspace, server, write_app):
    write_app(select_mode(RELAY.replace("relay(word)", "pass").replace("return words", "return []"), is_async=False))
    server.queue_replies("write to ada.lovelace@gmail.com today")
    workspace.project.run("app.py", {})

    workspace.cli("pin", "last", "at", "spoken", "--as", "case", "--redact").assert_ok()

    assert all("lovelace" not in path.read_text() for path in (workspace.root / "pins").rglob("*") if path.is_file())
    assert workspace.project.suppose("case").cases[0].mode == "prefix-replay"
