"""Single model calls through the real SDKs, against a loopback server."""

import asyncio
import traceback
from email.utils import formatdate

import pytest

from tests.models.model_client import URGENT, VERDICT, ModelClient, build_class_type
from tests.support.model_server import (
    QUOTA,
    Completion,
    Disconnect,
    ErrorResponse,
    Hang,
    ModelServer,
    RawResponse,
    Refusal,
    Truncated,
)
from whip.effects.model.errors import ProviderOutage, QuotaSpent
from whip.program.spec import SourceLocation, Tool
from whip.schema.types import INT, STRING, MapType, OptionalType

KEY = "sk-canary/0123456789abcdef"
LOOKUP = Tool(
    "shop.lookup", {"id": STRING, "extra": OptionalType(MapType(INT))}, STRING, "a:b", SourceLocation("", 1, 1)
)
MESSAGES = [{"role": "user", "content": "Where is order 7?"}]


def test_prompt_is_sent_verbatim_and_returns_free_text(server, api):
    server.queue_replies(" Hi \n")
    assert ModelClient(server, api).call_model(prompt="Héllo").value == " Hi \n"
    messages = [{"role": "user", "content": "Héllo"}]
    assert server.requests[0].body == {"model": "mock", "messages": messages, "max_tokens": 4096}


def test_schema_is_enforced_and_appended_unless_prompt_describes_it(server, api):
    server.queue_replies(URGENT, URGENT)
    stated = 'Answer in JSON: { priority: "urgent" or "routine", reason: string }'
    assert (
        ModelClient(server, api).call_model(VERDICT).value
        == ModelClient(server, api).call_model(VERDICT, stated).value
        == URGENT
    )
    assert list(server.requests[0].schema["properties"]) == ["priority", "reason"]
    assert server.requests[0].prompt.endswith('{"priority": "urgent" | "routine", "reason": string}')
    assert server.requests[1].prompt == stated


def test_extra_settings_are_merged_into_request(server, api):
    ModelClient(
        server, api, seed=7, max_tokens=50, output_config={"effort": "low"}, headers={"X-Team": "a"}
    ).call_model(VERDICT)
    request = server.requests[0]
    assert (request.body["seed"], request.body["max_tokens"], request.body["output_config"]["effort"]) == (7, 50, "low")
    assert request.headers["x-team"] == "a"
    assert request.schema


@pytest.mark.parametrize(("mode", "format"), [("json", {"type": "json_object"}), ("prompt", None)])
def test_json_and_prompt_modes_send_no_schema(server, mode, format):
    server.queue_replies(URGENT)
    assert ModelClient(server, structured_output=mode).call_model(VERDICT).value == URGENT
    assert server.requests[0].body.get("response_format") == format


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/messages"])
def test_anthropic_base_url_accepts_optional_path_suffix(server, suffix):
    ModelClient(server, "anthropic", base_url=server.base_url("anthropic") + suffix).call_model()
    assert server.requests[0].path == "/v1/messages"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Refusal(), "refusal"),
        (Truncated(), "truncated"),
        (Truncated('{"priority": "urgent", "reason": "whole by luck"}'), "truncated"),
        (Completion("It is urgent."), "invalid_output"),
        (Completion('{"priority": "soon", "reason": ""}'), "invalid_output"),
        (Completion(None), "invalid_output"),
    ],
)
def test_unusable_answer_fails_with_raw_text_and_usage(server, api, reply, kind):
    server.queue_replies(reply)
    outcome = ModelClient(server, api, price={"input": 1, "output": 5}).call_model(VERDICT)
    assert (outcome.failure.kind, outcome.failure.raw, outcome.value) == (kind, reply.text, None)
    assert (outcome.usage.input_tokens, outcome.usage.output_tokens, outcome.usage.spend) == (100, 20, 0.0002)
    assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error_reply", "logged"),
    [
        (ErrorResponse(429, "slow down", "rate_limit_error"), "HTTP 429 rate_limit_error: slow down"),
        (ErrorResponse(500, retry_after=None), "HTTP 500"),
        (ErrorResponse(529, retry_after="soon"), "HTTP 529"),
        (ErrorResponse(503, retry_after=formatdate(0, usegmt=True)), "HTTP 503"),
        (ErrorResponse(200, "upstream died"), "upstream died"),
        (RawResponse(b"<html>Bad \xff gateway</html>", 502), "gateway"),
        (RawResponse(b"<html>Log in</html>"), "malformed_reply"),
        (RawResponse({"choices": []}), "malformed_reply"),
        (RawResponse(b"[" * 100_000), "malformed_reply"),
        (Disconnect(), "connection_error"),
    ],
)
def test_transient_error_is_logged_and_retried(server, api, error_reply, logged):
    server.queue_replies(error_reply, "fine")
    client = ModelClient(server, api)
    assert client.call_model().value == "fine"
    [(attempt, reason)] = client.retries
    assert attempt == 1
    assert logged in reason


def test_unresponsive_server_times_out(server, api):
    server.queue_replies(Hang())
    with pytest.raises(ProviderOutage, match="no answer within") as caught:
        ModelClient(server, api, timeout="50ms", retries=0).call_model()
    assert caught.value.error_class == "timeout"


def test_exhausted_retries_raise_outage_without_sdk_retries(server, api):
    server.answer = lambda request: ErrorResponse(503, "down", "overloaded")
    with pytest.raises(ProviderOutage, match="3 attempts") as caught:
        ModelClient(server, api, retries=2).call_model()
    assert (caught.value.http_status, caught.value.error_class, caught.value.exit_code) == (503, "overloaded", 4)
    assert len(server.requests) == 3


def test_unreachable_server_raises_outage_with_address(api):
    with ModelServer() as server:
        client = ModelClient(server, api, retries=1)
    with pytest.raises(ProviderOutage, match=f"127.0.0.1:{server.port}"):
        client.call_model()


@pytest.mark.parametrize(
    ("error_reply", "error", "expected_message"),
    [
        (QUOTA, QuotaSpent, "no quota left"),
        (ErrorResponse(400, "Your credit balance is too low", "invalid_request_error"), QuotaSpent, "no quota left"),
        (ErrorResponse(402), QuotaSpent, "no quota left"),
        (ErrorResponse(401), ProviderOutage, "api_key_env"),
        (ErrorResponse(404), ProviderOutage, "check `model`"),
        (ErrorResponse(400, "Unsupported parameter: 'temperature'"), ProviderOutage, "check the settings"),
        (ErrorResponse(400, "max_tokens is too large: 4096"), ProviderOutage, "check the settings"),
        (
            ErrorResponse(400, "'max_tokens' or 'max_completion_tokens' is too large"),
            ProviderOutage,
            "check the settings",
        ),
        (ErrorResponse(400, "response_format is not supported"), ProviderOutage, "structured_output"),
        (ErrorResponse(429, retry_after="86400"), ProviderOutage, "wait of 86400 s"),
        (RawResponse({"error": {"code": 401, "message": "no"}}), ProviderOutage, "HTTP 200"),
        (RawResponse(b"", 307, {"location": "/elsewhere"}), ProviderOutage, "HTTP 307"),
    ],
)
def test_permanent_error_is_not_retried(server, api, error_reply, error, expected_message):
    server.queue_replies(error_reply)
    with pytest.raises(ProviderOutage, match=expected_message) as caught:
        ModelClient(server, api).call_model()
    assert type(caught.value) is error
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "error_reply",
    [
        ErrorResponse(400, "Please reduce the length of the messages.", "context_length_exceeded"),
        ErrorResponse(400, "prompt is too long: 210000 tokens > 200000 maximum", "invalid_request_error"),
        ErrorResponse(400, "request exceeds the available context size", "exceed_context_size_error"),
        ErrorResponse(413),
    ],
)
def test_oversized_prompt_fails_as_bad_request(server, api, error_reply):
    server.queue_replies(error_reply)
    failure = ModelClient(server, api).call_model().failure
    assert (failure.kind, failure.http_status, failure.error_class) == (
        "bad_request",
        error_reply.status,
        error_reply.code,
    )


@pytest.fixture
def sleep_durations(monkeypatch):
    """Put the endpoint on a virtual clock, and return the list of its sleep durations."""
    slept, sleep = [], asyncio.sleep

    async def record_sleep(seconds):
        if seconds >= 1:
            slept.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record_sleep)
    monkeypatch.setattr("whip.effects.model.endpoint.monotonic", lambda: sum(slept))
    return slept


def test_retry_after_is_honoured(server, api, sleep_durations):
    server.queue_replies(
        ErrorResponse(429, retry_after="7"), RawResponse({}, 429, {"retry-after": "9", "retry-after-ms": "1500"})
    )
    ModelClient(server, api).call_model()
    assert sleep_durations == [7, 1.5]


def test_rpm_spaces_calls_across_event_loops(server, sleep_durations):
    client = ModelClient(server, rpm=20)
    client.call_concurrently(3)
    client.call_model()
    assert sleep_durations == [3, 3, 3]


def test_concurrency_limits_calls_in_flight(server, api):
    server.delay = 0.03
    assert [outcome.value for outcome in ModelClient(server, api, concurrency=3).call_concurrently(9)] == [
        "mock answer"
    ] * 9
    assert 2 <= server.max_in_flight <= 3


def test_cancellation_releases_permit_and_aclose_closes_connections(server, api):
    async def wait_until(condition):
        while not condition():
            await asyncio.sleep(0.005)

    async def cancel_and_close():
        hung = asyncio.create_task(client.acall_model())
        await wait_until(lambda: server.requests)
        hung.cancel()
        assert (await client.acall_model()).value == "next"
        await client.models.aclose()
        await wait_until(lambda: server.connections == 0)
        assert (await client.acall_model()).value == "again"

    client = ModelClient(server, api, concurrency=1)
    server.queue_replies(Hang(), "next", "again")
    asyncio.run(cancel_and_close())
    asyncio.run(asyncio.wait_for(wait_until(lambda: server.connections == 0), 30))


@pytest.mark.parametrize(
    ("api", "settings", "spend"),
    [
        ("openai", {"model": "gpt-4o-mini"}, 0.00015),
        ("anthropic", {"model": "claude-sonnet-4-5"}, 0.00234),
        ("openai", {"model": "gpt-4o-mini", "price": {"input": 10, "output": 20, "cache_read": 1}}, 0.0048),
        ("anthropic", {"price": {"input": 10, "output": 20}}, 0.012),
        ("openai", {"price": 0}, 0),
        ("openai", {}, None),
    ],
)
def test_spend_uses_configured_price_or_table_or_is_none(server, api, settings, spend):
    server.queue_replies(Completion("a", usage=(1000, 100), cached=800))
    usage = ModelClient(server, api, **settings).call_model().usage
    assert (usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (1000, 800, 100)
    assert usage.spend == pytest.approx(spend)
    assert bool(usage.priced_by) == (spend is not None)


def test_response_without_usage_has_unknown_tokens_and_spend(server, api):
    server.queue_replies(Completion("a", usage=None))
    usage = ModelClient(server, api, price={"input": 1, "output": 1}).call_model().usage
    assert (usage.input_tokens, usage.output_tokens, usage.spend) == (None, None, None)


def test_custom_base_url_receives_only_configured_credentials(server, api, monkeypatch):
    for variable in (
        "OPENAI_API_KEY",
        "OPENAI_ADMIN_KEY",
        "OPENAI_ORG_ID",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
    ):
        monkeypatch.setenv(variable, KEY)
    monkeypatch.setenv(f"{api.upper()}_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\nX-Gateway-Token: {KEY}")
    ModelClient(server, api).call_model()
    ModelClient(server, api, api_key_env="UNSET_ON_LOOPBACK").call_model()
    ModelClient(server, api, api_key_env="OPENAI_API_KEY").call_model()
    assert KEY not in repr(server.requests[:2])
    assert server.requests[2].headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    "echo",
    [
        ErrorResponse(401, f"Incorrect API key: {KEY}", KEY),
        ErrorResponse(400, f"prompt is too long for {KEY}"),
        ErrorResponse(500, "x" * 490 + KEY),
        ErrorResponse(200, KEY),
        RawResponse(f"<pre>Bearer {KEY}</pre>".encode(), 502),
        RawResponse(b'{"error": "%s"}' % KEY.replace("/", "\\/").encode(), 500),
        Refusal(KEY),
        Truncated(KEY),
        Completion(KEY),
        Completion({"priority": KEY, "reason": ""}),
        Completion({"priority": "urgent", "reason": KEY}),
        Completion('{"priority": "urgent", "reason": "%s"}' % KEY.replace("/", "\\/")),  # noqa: UP031
    ],
)
def test_echoed_key_is_redacted_from_outcomes_and_errors(server, api, echo, monkeypatch):
    monkeypatch.setenv("TEAM_KEY", KEY)
    server.answer = lambda request: echo
    client = ModelClient(server, api, api_key_env="TEAM_KEY", retries=1)
    try:
        output = repr(client.call_model(VERDICT))
    except ProviderOutage as outage:
        output = "".join(traceback.format_exception(outage)) + repr(vars(outage))
    assert "[redacted]" in output
    assert "sk-canary" not in output + repr(client.retries)


def test_agent_step_sends_tools_and_parses_tool_calls(server, api):
    server.queue_replies(
        Completion("Looking.", [("shop-lookup", {"id": "7"}), ("shop-lookup", '{"id": ')]), "On its way."
    )
    client = ModelClient(server, api)
    step = client.run_agent_step(MESSAGES, [LOOKUP], docs={"shop.lookup": "Finds an order."}).value
    assert [(call["name"], call["args"]) for call in step["calls"]] == [
        ("shop.lookup", {"id": "7"}),
        ("shop.lookup", '{"id": '),
    ]
    [offered] = (tool.get("function", tool) for tool in server.requests[0].body["tools"])
    assert offered["description"].startswith("Finds an order.")
    assert offered.get("parameters", offered.get("input_schema"))["required"] == ["id"]

    results = [{"role": "tool", "id": call["id"], "content": "sent", "error": False} for call in step["calls"]]
    last = client.run_agent_step([*MESSAGES, {"role": "assistant", **step}, *results], [LOOKUP]).value
    assert last == {"content": "On its way.", "calls": [], "value": None}
    assert server.requests[1].tool_results == ["sent", "sent"]
    roles = [message["role"] for message in server.requests[1].body["messages"]]
    assert roles == {"openai": ["system", "user", "assistant", "tool", "tool"]}.get(api, ["user", "assistant", "user"])


def test_typed_turn_validates_only_final_step(server, api):
    server.queue_replies(Completion(None, [("shop-lookup", {"id": "7"})]), {"days": 2}, "Two days.")
    steps = [ModelClient(server, api).run_agent_step(MESSAGES, [LOOKUP], build_class_type(days=INT)) for _ in range(3)]
    assert (steps[0].value["value"], steps[1].value["value"]) == (None, {"days": 2})
    assert (steps[2].failure.kind, steps[2].failure.raw) == ("invalid_output", "Two days.")
    assert server.requests[0].schema is None  # It would keep a local server from calling the tool.


def test_signed_thinking_is_resent_unchanged(server):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "c2ln"}
    blocks = [thinking, {"type": "tool_use", "id": "toolu_1", "name": "shop-lookup", "input": {"id": "7"}}]
    server.queue_replies(RawResponse({"content": blocks, "stop_reason": "tool_use"}))
    client = ModelClient(server, "anthropic")
    step = client.run_agent_step(MESSAGES, [LOOKUP]).value
    result = {"role": "tool", "id": "toolu_1", "content": "no such order", "error": True}
    client.run_agent_step([*MESSAGES, {"role": "assistant", **step}, result], [LOOKUP])
    _, assistant_message, result_message = server.requests[1].body["messages"]
    assert assistant_message["content"] == blocks
    assert result_message["content"][0]["is_error"] is True


def test_duplicate_or_missing_tool_call_ids_are_made_unique(server):
    calls = [{"id": id, "function": {"name": "shop-lookup", "arguments": ""}} for id in ("a", "a", None)]
    server.queue_replies(RawResponse({"choices": [{"message": {"tool_calls": calls}, "finish_reason": "stop"}]}))
    step = ModelClient(server).run_agent_step(MESSAGES, [LOOKUP]).value
    assert len({call["id"] for call in step["calls"]} - {None}) == 3
    assert [call["args"] for call in step["calls"]] == [{}] * 3
