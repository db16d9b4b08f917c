"""Anthropic's Messages API, which llama.cpp also serves."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from whip.config.models import ModelSettings
from whip.effects.model.chat_api import classify_finish_reason
from whip.effects.model.json_schema import AnswerSchema
from whip.effects.model.messages import ModelRequest, get_wire_name
from whip.effects.model.response import Count, ModelResponse, TokenCounts
from whip.schema.types import Json

PATH = "/v1/messages"
OPTIONS: dict[str, Any] = {}
AMBIENT_HEADERS: list[str] = []


def create_client(model: ModelSettings, **options: Any) -> Any:
    import anthropic

    return anthropic.AsyncAnthropic(base_url=model.url.removesuffix("/messages").removesuffix("/v1"), **options)


def build_request_body(model: ModelSettings, request: ModelRequest) -> dict[str, Json]:
    body = {**model.params, "model": model.model, "messages": _convert_messages(request.messages)}
    if request.system:
        body["system"] = request.system
    if request.tools:
        body["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in request.tools
        ]
    is_requested = model.structured_output == "schema" and model.requests_json_output(with_tools=bool(request.tools))
    if request.answer_schema and is_requested and _is_enforceable(request.answer_schema):
        format = {"type": "json_schema", "schema": request.answer_schema.schema}
        body["output_config"] = {**model.params.get("output_config", {}), "format": format}
    return body


def _is_enforceable(answer_schema: AnswerSchema) -> bool:
    """Return whether the API accepts `answer_schema`. If not, only the prompt states it. Answers are always checked."""
    return not answer_schema.has_references and not answer_schema.is_open and answer_schema.union_count <= 16


def _convert_messages(messages: list[Json]) -> list[Json]:
    converted: list[Json] = []
    previous_role = ""
    for message in messages:
        if message["role"] == "user":
            converted.append({"role": "user", "content": message["content"]})
        elif message["role"] == "assistant":
            converted.append({"role": "assistant", "content": _build_assistant_blocks(message)})
        elif previous_role == "tool":  # The results of one step must share a message.
            converted[-1]["content"].append(_build_result_block(message))
        else:
            converted.append({"role": "user", "content": [_build_result_block(message)]})
        previous_role = message["role"]
    return converted


def _build_assistant_blocks(message: Json) -> list[Json]:
    uses = [_build_tool_use_block(call) for call in message.get("calls", ())]
    if blocks := (message.get("echo") or {}).get("anthropic"):
        repaired_uses = iter(uses)
        return [block | next(repaired_uses) if block["type"] == "tool_use" else block for block in blocks]
    text = [{"type": "text", "text": message["content"]}] if message["content"].strip() else []
    return text + uses


def _build_tool_use_block(call: Json) -> Json:
    arguments = call["args"] if isinstance(call["args"], dict) else {}
    return {"type": "tool_use", "id": _sanitize_id(call["id"]), "name": get_wire_name(call["name"]), "input": arguments}


def _build_result_block(message: Json) -> Json:
    block = {"type": "tool_result", "tool_use_id": _sanitize_id(message["id"]), "content": message["content"]}
    return {**block, "is_error": True} if message.get("error") else block


def _sanitize_id(id: str) -> str:
    """Replace the characters of `id` that this API rejects. After a model swap, an id can come from another API."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", id)


class _Block(Struct):
    type: str
    text: str = ""
    id: str | None = None
    name: str = ""
    input: Any = None


class _CacheWrites(Struct):
    ephemeral_1h_input_tokens: Count | None = None


class _AnthropicUsage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_creation: _CacheWrites | None = None
    service_tier: str | None = None
    speed: str | None = None


class _Billing(Struct):
    usage: _AnthropicUsage | None = None


class _StopDetails(Struct):
    explanation: str | None = None


class _AnthropicMessage(Struct):
    content: list[_Block]
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


def parse_response(data: Json, tokens: TokenCounts) -> ModelResponse:
    """Parse the response body `data`. Raise `msgspec.ValidationError` if it is not a message."""
    message = msgspec.convert(data, _AnthropicMessage)
    texts = [block.text for block in message.content if block.type == "text"]
    text = "".join(texts) if texts else None
    status = classify_finish_reason(message.stop_reason)
    if status == "refusal":
        explanation = message.stop_details and message.stop_details.explanation
        return ModelResponse(status, text, tokens, explanation or text or "no reason was given")
    if status != "done":
        return ModelResponse(status, text, tokens, f"it stopped with {message.stop_reason or 'no stop_reason'}")
    calls = [{"id": use.id, "name": use.name, "args": use.input} for use in message.content if use.type == "tool_use"]
    # Thinking blocks are signed, and the next request must repeat them unchanged and in order.
    has_thinking = any(block.type not in ("text", "tool_use") for block in message.content)
    echo = {"anthropic": data["content"]} if has_thinking else None
    return ModelResponse("done", text, tokens, calls=calls, echo=echo)


def count_tokens(data: Json) -> TokenCounts:
    usage = msgspec.convert(data, _Billing, strict=False).usage or _AnthropicUsage()
    read, written = usage.cache_read_input_tokens or 0, usage.cache_creation_input_tokens or 0
    written_1h = (usage.cache_creation or _CacheWrites()).ephemeral_1h_input_tokens or 0
    total = None if usage.input_tokens is None else usage.input_tokens + read + written
    return TokenCounts(total, usage.output_tokens, read, written, written_1h, usage.service_tier, usage.speed)
