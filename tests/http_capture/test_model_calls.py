"""Retries, failures, credentials and the APIs of model calls in a workflow's body."""

import json

import openai
import pytest

from tests.http_capture.sample_agents import select_mode
from tests.support.model_server import Disconnect, ErrorResponse, ModelServer, RawResponse

KEY = "sk-literal-0123456789abcdef"
ASK = f"""
import openai
client = openai.PREFIXOpenAI(base_url=URL + "/v1", api_key="sk-literal-" + "{KEY[11:]}", max_retries=2)

@whip.workflow
ASYNC def ask() -> str:
    whip.mark("start")
    try:
        reply = AWAIT client.chat.completions.create(model="large", messages=[{{"role": "user", "content": "hi"}}])
    except openai.APIError as error:
        whip.mark("failed")
        return type(error).__name__
    return reply.choices[0].message.content
"""


@pytest.mark.parametrize("is_async", [False, True])
def test_retries_are_one_effect(workspace, server, write_app, is_async):
    write_app(select_mode(ASK, is_async=is_async))
    server.queue_replies(ErrorResponse(429), ErrorResponse(503), "hello")

    run = workspace.project.run("app.py", {})

    types = [entry.type for entry in workspace.project.log(run.id) if entry.type.startswith("effect.")]
    assert types == ["effect.requested", "effect.retried", "effect.retried", "effect.completed"]
    assert (run.result, len(server.requests)) == ("hello", 3)


@pytest.mark.parametrize(
    ("reply", "error_class", "request_count"),
    [
        (ErrorResponse(503), "InternalServerError", 3),
        (ErrorResponse(401, f"Incorrect API key: {KEY}", "invalid_api_key"), "AuthenticationError", 1),
        (Disconnect(), "APIConnectionError", 3),
    ],
)
def test_outage_is_replayed_as_its_exception_and_never_scored(
    workspace, server, write_app, monkeypatch, reply, error_class, request_count
):
    monkeypatch.setattr("whip.effects.model.endpoint.FIRST_BACKOFF_SECONDS", 0.001)
    write_app(select_mode(ASK, is_async=False))
    server.answer = lambda _: reply

    run = workspace.project.run("app.py", {})
    for mark in ("start", "failed"):
        workspace.project.pin(run.id, at=mark, name=mark)

    assert run.result == workspace.project.suppose("failed").cases[0].result == error_class
    assert len(server.requests) == request_count
    workspace.cli("suppose", "start").assert_exit_code(4)
    assert KEY not in workspace.cli("log", run.id, "--json").assert_ok().out


@pytest.mark.parametrize(("finish_reason", "exit_code"), [("network_error", 4), ("aborted", 4), ("length", 0)])
def test_answer_that_provider_aborted_is_never_scored(
    workspace, server, write_app, monkeypatch, finish_reason, exit_code
):
    monkeypatch.setattr("whip.effects.model.endpoint.FIRST_BACKOFF_SECONDS", 0.001)
    write_app(select_mode(ASK, is_async=False))
    choice = {"index": 0, "message": {"role": "assistant", "content": "First open"}, "finish_reason": finish_reason}
    server.answer = lambda _: RawResponse({"choices": [choice]})

    run = workspace.project.run("app.py", {})
    workspace.project.pin(run.id, at="start", name="case")

    assert run.result == "First open"
    workspace.cli("suppose", "case").assert_exit_code(exit_code)


def test_sdk_may_query_platform_in_new_process(workspace, server, write_app):
    write_app(select_mode(ASK, is_async=False))

    result = workspace.cli.run_subprocess("run", "--input", "{}").assert_ok()

    assert "mock answer" in result.out
    assert "outside a tool" not in result.out + result.err


def test_rejected_request_is_result_of_experiment(workspace, server, write_app):
    write_app(select_mode(ASK, is_async=False))
    workspace.project.pin(workspace.project.run("app.py", {}).id, at="start", name="case")
    server.answer = lambda _: ErrorResponse(400, "messages[0] is malformed", "invalid_request_error")

    assert workspace.project.suppose("case").cases[0].result == "BadRequestError"


def test_override_on_another_server_gets_only_its_own_key(workspace, server, write_app, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "other-0123456789")
    with ModelServer(lambda _: "from the other server") as other:
        write_app(select_mode(ASK, is_async=True), settings=other.format_toml("other", api_key_env="OTHER_KEY", seed=7))

        result = workspace.cli("run", "app.py", "--model", "other", "--json").assert_ok().json

    (request,) = other.requests
    assert (result["result"], server.requests) == ("from the other server", [])
    assert (request.model, request.body["seed"]) == ("mock", 7)
    assert request.headers["authorization"] == "Bearer other-0123456789"
    assert KEY not in json.dumps(request.headers)


def test_client_is_unchanged_outside_run(workspace, server, write_app):
    write_app(select_mode(ASK, is_async=False))
    workspace.project.run("app.py", {})
    server.queue_replies(ErrorResponse(429), "outside")

    with openai.OpenAI(base_url=server.base_url(), api_key="none") as client:
        reply = client.chat.completions.create(model="large", messages=[])

    assert reply.choices[0].message.content == "outside"
    assert server.requests[-1].headers["x-stainless-retry-count"] == "1"


def test_embeddings_are_priced_and_swapped_only_by_name(workspace, server, write_app):
    write_app("""
        import openai

        @whip.workflow
        def embed() -> list[float]:
            client = openai.OpenAI(base_url=URL + "/v1", api_key="none")
            return client.embeddings.create(model="large", input="hi", encoding_format="float").data[0].embedding
    """)

    for model in ("small", "large=small"):
        assert workspace.cli("run", "app.py", "--model", model, "--json").assert_ok().json["result"] == [0.25, 0.5]

    assert [request.model for request in server.requests] == ["large", "small"]
    assert workspace.project.effects("last")[0].usage.spend == pytest.approx(0.0001)


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_gemini_is_recorded_priced_and_swapped(workspace, server, write_app, is_async):
    code = """
        from google import genai
        client = genai.Client(api_key="none", http_options={"base_url": URL})
        models = client.aio.models if "ASYNC" else client.models

        @whip.workflow
        ASYNC def ask() -> list[str]:
            texts = [(AWAIT models.generate_content(model="large", contents="hi")).text]
            ASYNC for chunk in AWAIT models.generate_content_stream(model="large", contents="again"):
                texts.append(chunk.text)
            whip.mark("answered")
            return texts
    """
    write_app(select_mode(code, is_async=is_async))

    run = workspace.project.run("app.py", {})
    workspace.project.pin(run.id, at="answered", name="case")

    assert run.result == workspace.project.suppose("case").cases[0].result == ["mock answer", "mock", " answer"]
    assert [effect.usage.spend for effect in workspace.project.effects(run.id)] == pytest.approx([0.012, 0.012])
    workspace.cli("suppose", "case", "--model", "small", "--from-start").assert_ok()
    assert [request.model for request in server.requests] == ["large", "large", "small", "small"]
