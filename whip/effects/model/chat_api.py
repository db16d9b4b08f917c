"""Chat Completions, as OpenAI, llama.cpp, Ollama, vLLM and gateways serve them."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from whip.config.models import ModelSettings
from whip.effects.model.json_schema import AnswerSchema
from whip.effects.model.messages import ModelRequest, get_wire_name
from whip.effects.model.response import Count, ModelResponse, ResponseStatus, TokenCounts
from whip.schema.types import Json
from whip.schema.validation import render_value

PATH = "/chat/completions"
OPTIONS: dict[str, Any] = {"security": {"bearer_auth": True}}
AMBIENT_HEADERS = ["OpenAI-Organization", "OpenAI-Project"]

_FINISH_REASONS: dict[ResponseStatus, str] = {
    "done": "stop tool_calls function_call eos eos_token end_turn stop_sequence tool_use",
    "refusal": """content_filter refusal safety recitation blocklist prohibited_content spii image_safety sensitive
        guardrail_intervened""",
    "truncated": "length model_length max_tokens model_context_window_exceeded",
    "invalid_output": "malformed_function_call unexpected_tool_call schema_enforcement_failed",
    "aborted": "error abort aborted cancelled timeout network_error insufficient_system_resource",
}
_STATUS_BY_REASON = {reason: status for status, reasons in _FINISH_REASONS.items() for reason in reasons.split()}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")


def create_client(model: ModelSettings, **options: Any) -> Any:
    import openai

    base_url = model.url.removesuffix(PATH).removesuffix("/responses")
    return openai.AsyncOpenAI(base_url=base_url, admin_api_key="", **options)


def build_request_body(model: ModelSettings, request: ModelRequest) -> dict[str, Json]:
    system = [{"role": "system", "content": request.system}] if request.system else []
    body = {
        **model.params,
        "model": model.model,
        "messages": system + [_convert_message(message) for message in request.messages],
    }
    if request.tools:
        body["tools"] = [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in request.tools]
    if response_format := build_response_format(model, request):
        body["response_format"] = response_format
    return body


def build_response_format(model: ModelSettings, request: ModelRequest) -> Json:
    answer_schema = request.answer_schema
    if not answer_schema or not model.requests_json_output(with_tools=bool(request.tools)):
        return None
    if model.structured_output == "json":
        return {"type": "json_object"}
    json_schema = {
        "name": answer_schema.name,
        "strict": _fits_strict_mode(answer_schema),
        "schema": answer_schema.schema,
    }
    return {"type": "json_schema", "json_schema": json_schema}


def _fits_strict_mode(answer_schema: AnswerSchema) -> bool:
    return (
        not answer_schema.is_open
        and answer_schema.field_count <= 5000
        and answer_schema.depth <= 10
        and answer_schema.choice_count <= 1000
        and answer_schema.character_count <= 120_000
        and all(count <= 250 or length <= 15_000 for count, length in answer_schema.enum_sizes)
    )


def _convert_message(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "tool", "tool_call_id": message["id"], "content": format_result(message)}
    if not message.get("calls"):
        return {"role": message["role"], "content": message["content"]}
    echo = (message.get("echo") or {}).get("openai", {})
    extras = echo.get("calls") or [{}] * len(message["calls"])
    calls = [
        {"id": call["id"], "type": "function", "function": build_function_call(call), **extra}
        for call, extra in zip(message["calls"], extras, strict=True)
    ]
    return {"role": "assistant", "content": message["content"] or None, **echo.get("message", {}), "tool_calls": calls}


def format_result(message: Json) -> str:
    return f"{'Error: ' if message.get('error') else ''}{message['content']}"


def build_function_call(call: Json) -> dict[str, Json]:
    # Servers reject the whole request if any arguments in the history are not valid JSON.
    arguments = render_value(call["args"]) if isinstance(call["args"], dict) else "{}"
    return {"name": get_wire_name(call["name"]), "arguments": arguments}


class InputDetails(Struct):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None


class OutputDetails(Struct):
    reasoning_tokens: Count | None = None


class ChatUsage(Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: InputDetails | None = None
    completion_tokens_details: OutputDetails | None = None


class _Billing(Struct):
    usage: ChatUsage | None = None
    service_tier: str | None = None


def count_tokens(data: Json) -> TokenCounts:
    billing = msgspec.convert(data, _Billing, strict=False)
    return convert_usage(billing.usage or ChatUsage(), billing.service_tier)


def convert_usage(usage: ChatUsage, service_tier: str | None) -> TokenCounts:
    """Convert `usage`. Gemini and xAI bill reasoning tokens as output, but omit them from `completion_tokens`."""
    output = usage.completion_tokens
    reasoning = (usage.completion_tokens_details or OutputDetails()).reasoning_tokens or 0
    if usage.total_tokens and usage.prompt_tokens is not None:
        output = max(output or 0, usage.total_tokens - usage.prompt_tokens)
    if output is not None and reasoning > output:
        output += reasoning
    details = usage.prompt_tokens_details or InputDetails()
    cached = (details.cached_tokens or 0, details.cache_write_tokens or 0)
    return TokenCounts(usage.prompt_tokens, output, *cached, service_tier=service_tier)


class _Function(Struct):
    name: str
    arguments: Any = None


class _ToolCall(Struct):
    function: _Function
    id: str | None = None
    extra_content: Any = None  # Gemini's thought signature.


class _ContentPart(Struct):
    type: str = "text"
    text: str = ""


class _Message(Struct):
    content: str | list[_ContentPart] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message | None = None  # Gemini omits it from a filtered response.
    finish_reason: str | None = None
    native_finish_reason: str | None = None  # The provider's own reason, from OpenRouter.


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


def classify_finish_reason(reason: str | None) -> ResponseStatus:
    """Return the status for a `finish_reason` or `stop_reason`. An unknown reason never completes a call."""
    if not reason:
        return "aborted"
    return _STATUS_BY_REASON.get(reason.lower().partition(":")[0], "invalid_output")


def parse_response(data: Json, tokens: TokenCounts) -> ModelResponse:
    """Parse the response body `data`. Raise `msgspec.ValidationError` if it is not a chat completion."""
    choice = msgspec.convert(data, _Completion).choices[0]
    message, reason = choice.message or _Message(), choice.finish_reason
    if _STATUS_BY_REASON.get((choice.native_finish_reason or "").lower(), "done") != "done":
        reason = choice.native_finish_reason
    if isinstance(text := message.content, list):
        texts = [part.text for part in text if part.type == "text"]
        text = "".join(texts) if texts else None
    if message.refusal:
        return ModelResponse("refusal", message.refusal, tokens, message.refusal)
    if (status := classify_finish_reason(reason)) != "done":
        return ModelResponse(status, text, tokens, f"it stopped with finish_reason {render_value([reason])[1:-1]}")
    if not (tool_calls := message.tool_calls):
        if reason == "tool_calls":
            return ModelResponse("invalid_output", text, tokens, "it stopped to call a tool, but named none")
        return ModelResponse("done", text, tokens)
    calls = [{"id": call.id, "name": call.function.name, "args": call.function.arguments} for call in tool_calls]
    return ModelResponse("done", text, tokens, calls=calls, echo=_build_echo(data["choices"][0]["message"], tool_calls))


def _build_echo(message: Json, calls: list[_ToolCall]) -> Json:
    fields = {name: message[name] for name in _REASONING_FIELDS if message.get(name) is not None}
    if isinstance(content := message.get("content"), str) and "</think>" in content:
        fields["content"] = content
    extras = [{"extra_content": call.extra_content} if call.extra_content else {} for call in calls]
    return {"openai": {"message": fields, "calls": extras}} if fields or any(extras) else None
