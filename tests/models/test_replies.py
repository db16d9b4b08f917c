"""Responses and errors as providers and gateways send them."""

import asyncio
import json
import socket

import pytest

from tests.models.model_client import URGENT, VERDICT, ModelClient, build_class_type
from tests.models.test_calls import LOOKUP, MESSAGES
from tests.support.model_server import Completion, ErrorResponse, RawResponse, Refusal, Truncated
from whip.effects.budget import Budget
from whip.effects.model.connection import Connector
from whip.effects.model.errors import ProviderOutage
from whip.effects.model.response_parser import decode_body, parse_http_response
from whip.errors import Paused
from whip.schema.types import Choice

PRICE = {"input": 1, "output": 10}
TOOL_CALL = {"id": "a", "type": "function", "function": {"name": "shop-lookup", "arguments": '{"id": "7"}'}}
THINKING = {"type": "thinking", "thinking": "Two lookups.", "signature": "c2ln"}


def build_completion(content="Half an", finish_reason="stop", message=None, choice=None, **fields):
    first_choice = {"message": {"content": content, **(message or {})}, "finish_reason": finish_reason}
    return {"choices": [first_choice | (choice or {})], **fields}


def build_tool_use(id):
    return {"type": "tool_use", "id": id, "name": "shop-lookup", "input": {"id": "7"}}


def append_step(messages, step):
    results = [{"role": "tool", "id": call["id"], "content": "sent", "error": False} for call in step["calls"]]
    return [*messages, {"role": "assistant", **step}, *results]


def parse_error(status, /, **error):
    return parse_http_response("chat", status, {}, {"error": error})


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, {"code": "tool_use_failed", "message": "context length"}),
        (400, {"code": "json_validate_failed"}),
        (500, {"message": "Failed to parse tool call arguments as JSON"}),
    ],
)
def test_rejected_generation_is_invalid_output_and_not_retried(server, status, error):
    server.queue_replies(RawResponse({"error": {**error, "failed_generation": "{oops"}}, status))
    failure = ModelClient(server).call_model(VERDICT).failure
    assert (failure.kind, failure.raw, len(server.requests)) == ("invalid_output", "{oops", 1)


def test_rejected_generation_under_lowered_token_limit_pauses(server):
    server.queue_replies(RawResponse({"error": {"code": "json_validate_failed"}}, 400))
    with pytest.raises(Paused):
        ModelClient(server, price=PRICE).call_model(VERDICT, budget=Budget(max_spend=0.01))


@pytest.mark.parametrize(
    ("usage", "output_tokens"),
    [
        ({"total_tokens": 945}, 905),
        ({"total_tokens": 945, "completion_tokens_details": {"reasoning_tokens": 900}}, 905),
        ({"completion_tokens_details": {"reasoning_tokens": 900}}, 905),
        ({"total_tokens": 45, "completion_tokens_details": {"reasoning_tokens": 3}}, 5),
        ({"total_tokens": 0}, 5),
    ],
)
def test_output_tokens_include_reasoning_once(server, usage, output_tokens):
    server.queue_replies(RawResponse(build_completion(usage={"prompt_tokens": 40, "completion_tokens": 5, **usage})))
    usage = ModelClient(server, price=PRICE).call_model().usage
    assert (usage.output_tokens, usage.spend) == (output_tokens, pytest.approx((40 + 10 * output_tokens) / 1e6))


@pytest.mark.parametrize(
    ("requested", "served", "spend"),
    [(None, "priority", 0.0024), ("priority", None, 0.0024), ("priority", "default", 0.0012), (None, "flex", 0.0006)],
)
def test_spend_uses_served_tier_else_requested_tier(server, requested, served, spend):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    server.queue_replies(RawResponse(build_completion(usage=usage, service_tier=served)))
    client = ModelClient(server, model="gpt-5.4-mini", params={"service_tier": requested} if requested else {})
    assert client.call_model().usage.spend == pytest.approx(spend)


def test_spend_uses_anthropic_fast_mode_price(server):
    usage = {"input_tokens": 1000, "output_tokens": 100, "speed": "fast"}
    server.queue_replies(RawResponse({"content": [], "stop_reason": "end_turn", "usage": usage}))
    assert ModelClient(server, "anthropic", model="claude-opus-5-5").call_model().usage.spend == pytest.approx(0.012)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        *((build_completion(finish_reason=reason), "done") for reason in ("stop", "STOP", "eos")),
        *((build_completion(finish_reason=reason), "refusal") for reason in ("SAFETY", "RECITATION")),
        ({"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}, "refusal"),
        (build_completion(choice={"native_finish_reason": "MAX_TOKENS"}), "truncated"),
        (build_completion(finish_reason="unheard_of"), "invalid_output"),
        (build_completion(finish_reason="tool_calls"), "invalid_output"),
        *((build_completion(finish_reason=reason), "transient") for reason in ("aborted", "network_error", None)),
        (build_completion(finish_reason="insufficient_system_resource"), "transient"),
        (build_completion(choice={"error": {"code": 502, "message": "upstream closed"}}), "transient"),
    ],
)
def test_only_known_finish_reason_completes(body, result):
    response = parse_http_response("chat", 200, {}, body)
    assert (getattr(response, "status", None) or response.category) == result


def test_aborted_response_is_retried_and_its_usage_is_charged(server):
    aborted = build_completion(finish_reason="aborted", usage={"prompt_tokens": 100, "completion_tokens": 20})
    server.queue_replies(RawResponse(aborted), "Whole.")
    budget = Budget()
    assert ModelClient(server, price=PRICE).call_model(budget=budget).value == "Whole."
    assert budget.spend == pytest.approx(0.0006)


def test_agent_step_with_no_content_and_no_calls_is_invalid_output(server, api):
    server.queue_replies(Completion(None))
    assert ModelClient(server, api).run_agent_step(MESSAGES).failure.kind == "invalid_output"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<think>Hm.</think>\n\nSent.", "Sent."),
        ("Hm.\n</think>\n\nSent.", "Sent."),
        ("<think>Hm, and never done", None),
        ("<think>Hm.</think>\n", None),
        ("End with `</think>`.", "End with `</think>`."),
        ("Write <think>x</think> first.", "Write <think>x</think> first."),
        ('{"tag": "a </think> b"}', '{"tag": "a </think> b"}'),
    ],
)
def test_reasoning_is_stripped_from_text_answers(server, text, answer):
    server.queue_replies(text, text)
    client = ModelClient(server)
    assert client.call_model().value == answer
    assert (client.run_agent_step(MESSAGES).value or {}).get("content") == answer


@pytest.mark.parametrize("reasoning", ["<think>Hm.</think>\n", "Hm.</think>"])
def test_reasoning_is_stripped_from_typed_answers(server, reasoning):
    server.queue_replies(reasoning + json.dumps(URGENT))
    assert ModelClient(server).call_model(VERDICT).value == URGENT


@pytest.mark.parametrize(
    "fields",
    [{"reasoning_content": ""}, {"reasoning": "Hm."}, {"thinking_blocks": [THINKING]}, {"content": "Hm.</think>"}],
)
def test_reasoning_fields_are_resent_even_if_empty(server, fields):
    server.queue_replies(RawResponse(build_completion(None, "tool_calls", {"tool_calls": [TOOL_CALL], **fields})))
    client = ModelClient(server)
    client.run_agent_step(append_step(MESSAGES, client.run_agent_step(MESSAGES, [LOOKUP]).value), [LOOKUP])
    assert fields.items() <= server.requests[1].body["messages"][2].items()


def test_repaired_tool_use_ids_match_their_results_with_thinking(server):
    blocks = [THINKING, build_tool_use("same"), build_tool_use("same")]
    server.queue_replies(RawResponse({"content": blocks, "stop_reason": "tool_use"}))
    client = ModelClient(server, "anthropic")
    client.run_agent_step(append_step(MESSAGES, client.run_agent_step(MESSAGES, [LOOKUP]).value), [LOOKUP])
    _, (thinking, *uses), results = (message["content"] for message in server.requests[1].body["messages"])
    assert thinking == THINKING
    assert [use["id"] for use in uses] == [result["tool_use_id"] for result in results] == ["same", "call_1_1"]


@pytest.mark.parametrize(
    ("edit", "kept"),
    [("none", [True, True]), ("docstring", [False, False]), ("prompt", [False, False]), ("result", [True, False])],
)
def test_thinking_is_dropped_from_the_first_edit_onward(server, edit, kept):
    server.answer = lambda request: RawResponse({"content": [THINKING, build_tool_use("a")], "stop_reason": "tool_use"})
    client, messages = ModelClient(server, "anthropic"), MESSAGES
    for _ in range(2):
        messages = append_step(messages, client.run_agent_step(messages, [LOOKUP]).value)
    if edit in ("prompt", "result"):
        index = 0 if edit == "prompt" else 2
        messages[index] = {**messages[index], "content": "edited"}
    docs = {"shop.lookup": "Edited."} if edit == "docstring" else {}
    for _ in range(2):
        messages = append_step(messages, client.run_agent_step(messages, [LOOKUP], docs=docs).value)
    assert [THINKING in message["content"] for message in server.requests[-1].body["messages"][1::2]] == [*kept, True]


def test_edit_drops_relayed_thinking_but_keeps_unsigned_reasoning(server):
    details = [{"format": "anthropic-claude-v1"}, {"format": "google-gemini-v1"}]
    fields = {"thinking_blocks": [THINKING], "reasoning_content": "Hm.", "reasoning_details": details}
    server.queue_replies(RawResponse(build_completion(None, "tool_calls", {"tool_calls": [TOOL_CALL], **fields})))
    client = ModelClient(server)
    messages = append_step(MESSAGES, client.run_agent_step(MESSAGES, [LOOKUP]).value)
    client.run_agent_step(messages, [LOOKUP], docs={"shop.lookup": "Edited."})
    sent = server.requests[1].body["messages"][2]
    assert [sent.get(name) for name in fields] == [None, "Hm.", details[1:]]


@pytest.mark.parametrize("unused", ["\ud83d", float("-inf"), float("nan")], ids=ascii)
def test_invalid_json_value_in_unused_field_is_ignored(server, unused):
    server.queue_replies(RawResponse(build_completion("Sent.", choice={"logprobs": [unused]}, usage={"cost": unused})))
    assert (ModelClient(server).call_model().value, len(server.requests)) == ("Sent.", 1)


def test_lone_surrogate_in_answer_becomes_replacement_character():
    assert decode_body(json.dumps(["a\ud83d", "😀"]).encode()) == ["a\ufffd", "😀"]


def test_invalid_usage_is_unknown_and_served_model_is_reported():
    response = parse_http_response("chat", 200, {}, build_completion(usage={"prompt_tokens": -1}, model="m-2027"))
    assert (response.status, response.tokens.input, response.served_model) == ("done", None, "m-2027")


@pytest.mark.parametrize(
    ("status", "error", "category"),
    [
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, "quota"),
        (429, {"message": "spend limit", "details": {"error_code": "ramp_limit_exceeded"}}, "transient"),
        (400, {"details": {"error_code": "document_text_limit_exceeded"}}, "request"),
        (400, {"code": "unsupported_value", "message": "`top_logprobs` is too large"}, "setup"),
        (403, {"code": 403, "metadata": {"reasons": ["harassment"], "flagged_input": "…"}}, "request"),
        (403, {"code": 403, "metadata": {"error_type": "content_policy_violation"}}, "request"),
        (403, {"code": 403, "message": "Key limit"}, "setup"),
        (400, {"code": 400, "metadata": {"raw": '{"error": {"code": "context_length_exceeded"}}'}}, "request"),
        (400, {"code": 400, "metadata": {"raw": "prompt is too long"}}, "request"),
        (429, {"details": [{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]}, "quota"),
    ],
)
def test_error_is_classified_by_code(status, error, category):
    assert parse_error(status, **{"message": "An error.", **error}).category == category


def test_retry_delay_in_error_details_is_used():
    failure = parse_error(429, status="RESOURCE_EXHAUSTED", details=[{"retryDelay": "37.5s"}])
    assert (failure.category, failure.retry_after, failure.error_class) == ("transient", 37.5, "RESOURCE_EXHAUSTED")


@pytest.mark.parametrize(
    ("count", "length", "is_strict"), [(250, 100, True), (300, 50, True), (300, 51, False), (200, 700, False)]
)
def test_schema_over_openai_size_limits_is_not_strict(server, count, length, is_strict):
    choices = Choice(tuple(str(number).zfill(length) for number in range(count)))
    ModelClient(server).call_model(build_class_type(label=choices))
    assert server.requests[0].body["response_format"]["json_schema"]["strict"] is is_strict


def test_anthropic_connection_has_tcp_keepalive(server):
    async def read_keepalive():
        async with Connector(ModelClient(server, "anthropic").model).create_client(None) as client:
            body = {"model": "mock", "max_tokens": 1, "messages": MESSAGES}
            response = (await client.messages.with_raw_response.create(**body)).http_response
            connection = response.extensions["network_stream"].get_extra_info("socket")
            return connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)

    assert asyncio.run(read_keepalive())


def test_responses_request_has_schema_and_converted_settings(server):
    server.queue_replies(Completion(URGENT, usage=(1000, 100), cached=800))
    client = ModelClient(server, wire_api="responses", reasoning_effort="low", verbosity="low", price=PRICE)
    outcome = client.call_model(VERDICT)
    assert (outcome.value, outcome.usage.cache_read_tokens, outcome.usage.spend) == (URGENT, 800, 0.002)
    [request] = server.requests
    text_format = {"type": "json_schema", "name": "Verdict", "strict": True, "schema": request.schema}
    assert (request.path, list(request.schema["properties"])) == ("/v1/responses", ["priority", "reason"])
    assert request.body == {
        "model": "mock",
        "input": [{"role": "user", "content": request.prompt}],
        "max_output_tokens": 4096,
        "store": False,
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low", "format": text_format},
    }


def test_responses_agent_resends_reasoning_and_omits_commentary_from_answer(server):
    def build_message(text, phase):
        return {
            "type": "message",
            "role": "assistant",
            "phase": phase,
            "content": [{"type": "output_text", "text": text}],
        }

    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln"}
    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "shop-lookup", "arguments": "{}"}
    commentary = build_message("Looking.", "commentary")
    outputs = [reasoning, commentary, call, call], [commentary, build_message("Sent.", "final_answer")]
    server.queue_replies(*(RawResponse({"status": "completed", "output": output}) for output in outputs))
    client = ModelClient(server, wire_api="responses")
    messages = append_step(MESSAGES, client.run_agent_step(MESSAGES, [LOOKUP]).value)
    assert client.run_agent_step(messages, [LOOKUP]).value["content"] == "Sent."
    body = server.requests[1].body
    assert body["input"][2:] == [
        reasoning,
        commentary,
        *({**call, "call_id": id} for id in ("a", "call_1_1")),
        *({"type": "function_call_output", "call_id": id, "output": "sent"} for id in ("a", "call_1_1")),
    ]
    assert (body["tools"][0]["name"], body["tools"][0]["strict"]) == ("shop-lookup", False)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Refusal(), "refusal"),
        (Truncated(), "truncated"),
        (Completion(None), "invalid_output"),
        (
            RawResponse({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}, "output": []}),
            "refusal",
        ),
        (RawResponse({"status": "failed", "error": {"code": "invalid_prompt"}, "output": []}), "bad_request"),
    ],
)
def test_unusable_response_object_fails_the_call(server, reply, kind):
    server.queue_replies(RawResponse({"status": "cancelled", "output": []}), reply)
    assert ModelClient(server, wire_api="responses").call_model().failure.kind == kind


def test_tools_rejected_on_chat_completions_names_wire_api(server):
    server.queue_replies(ErrorResponse(400, "To use function tools, use /v1/responses.", "invalid_request_error"))
    with pytest.raises(ProviderOutage, match='wire_api = "responses"'):
        ModelClient(server).run_agent_step(MESSAGES, [LOOKUP])
