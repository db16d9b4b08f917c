"""OpenAI's Responses API, used statelessly: each request holds the whole conversation."""

import msgspec
from msgspec import Struct

from whip.config.models import ModelSettings
from whip.effects.model import chat_api
from whip.effects.model.messages import ModelRequest
from whip.effects.model.response import Count, ModelResponse, TokenCounts
from whip.schema.types import Json

PATH = "/responses"
OPTIONS = chat_api.OPTIONS
AMBIENT_HEADERS = chat_api.AMBIENT_HEADERS
create_client = chat_api.create_client

_NESTED_PARAMS = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}


def build_request_body(model: ModelSettings, request: ModelRequest) -> dict[str, Json]:
    items = [{"role": "system", "content": request.system}] if request.system else []
    items += [item for message in request.messages for item in _convert_message(message)]
    body: dict[str, Json] = {"store": False, **model.params, "model": model.model, "input": items}
    for name, (parent, key) in _NESTED_PARAMS.items():
        if name in body:
            body[parent] = {**body.get(parent, {}), key: body.pop(name)}
    if request.tools:  # Strict mode would make optional parameters required.
        body["tools"] = [
            {"type": "function", **msgspec.structs.asdict(tool), "strict": False} for tool in request.tools
        ]
    if response_format := chat_api.build_response_format(model, request):
        text_format = {"type": response_format["type"], **response_format.get("json_schema", {})}
        body["text"] = {**body.get("text", {}), "format": text_format}
    return body


def _convert_message(message: Json) -> list[Json]:
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["id"], "output": chat_api.format_result(message)}]
    calls = [
        {"type": "function_call", "call_id": call["id"], **chat_api.build_function_call(call)}
        for call in message.get("calls", ())
    ]
    if items := (message.get("echo") or {}).get("responses"):
        repaired_calls = iter(calls)
        return [item | next(repaired_calls) if item["type"] == "function_call" else item for item in items]
    text = [{"role": message["role"], "content": message["content"]}] if message["content"] or not calls else []
    return text + calls


class _Usage(Struct):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    total_tokens: Count | None = None
    input_tokens_details: chat_api.InputDetails | None = None
    output_tokens_details: chat_api.OutputDetails | None = None


class _Billing(Struct):
    usage: _Usage | None = None
    service_tier: str | None = None


def count_tokens(data: Json) -> TokenCounts:
    billing = msgspec.convert(data, _Billing, strict=False)
    usage = chat_api.ChatUsage(*msgspec.structs.astuple(billing.usage or _Usage()))
    return chat_api.convert_usage(usage, billing.service_tier)


class _ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _OutputItem(Struct):
    type: str
    content: list[_ContentPart] | None = None
    phase: str | None = None
    call_id: str | None = None
    name: str = ""
    arguments: Json = None
    encrypted_content: str | None = None


class _IncompleteDetails(Struct):
    reason: str | None = None


class _Response(Struct):
    output: list[_OutputItem]
    status: str | None = None
    incomplete_details: _IncompleteDetails | None = None


def parse_response(data: Json, tokens: TokenCounts) -> ModelResponse:
    """Parse the response body `data`. Raise `msgspec.ValidationError` if it is not a response object."""
    response = msgspec.convert(data, _Response)
    items = response.output
    calls = [
        {"id": item.call_id, "name": item.name, "args": item.arguments}
        for item in items
        if item.type == "function_call"
    ]
    # Commentary accompanies tool calls, and is not part of a final answer.
    messages = [item for item in items if item.type == "message" and (calls or item.phase != "commentary")]
    parts = [part for message in messages for part in message.content or ()]
    texts = [part.text for part in parts if part.type == "output_text" and part.text is not None]
    text = "".join(texts) if texts else None
    if refusal := "".join(part.refusal or "" for part in parts):
        return ModelResponse("refusal", refusal, tokens, refusal)
    if response.status == "completed":
        echo = {"responses": data["output"]} if _needs_echo(items) else None
        return ModelResponse("done", text, tokens, calls=calls, echo=echo)
    if response.status != "incomplete":
        return ModelResponse("aborted", text, tokens, f"the response has status {response.status!r}")
    reason = (response.incomplete_details or _IncompleteDetails()).reason
    if reason == "content_filter":
        return ModelResponse("refusal", text, tokens, "a content filter stopped it")
    if reason in ("max_output_tokens", None):
        return ModelResponse("truncated", text, tokens)
    return ModelResponse("invalid_output", text, tokens, f"it stopped with {reason}")


def _needs_echo(items: list[_OutputItem]) -> bool:
    """Return whether later requests must resend the output `items`, because they have reasoning or a `phase`.

    Return False if a reasoning item has only an id, since the API rejects such an item.
    """
    reasoning = [item for item in items if item.type == "reasoning"]
    is_complete = all(item.encrypted_content or item.content for item in reasoning)
    return is_complete and (bool(reasoning) or any(item.phase for item in items))
