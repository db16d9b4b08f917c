"""Parses an HTTP response of any supported API. These functions are pure, and need no SDK and no settings."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from whip.config.models import ModelSettings, WireApi
from whip.effects.model import anthropic_api, chat_api, responses_api
from whip.effects.model.error_classification import classify_error
from whip.effects.model.messages import ModelRequest
from whip.effects.model.response import Count, ModelResponse, RequestFailure, TokenCounts
from whip.history.http_calls import CapturedApi
from whip.schema.types import Json


class ModelApi(Protocol):
    PATH: str
    OPTIONS: dict[str, Any]
    AMBIENT_HEADERS: list[str]  # The headers that the SDK sets from environment variables.

    def create_client(self, model: ModelSettings, **options: Any) -> Any: ...
    def build_request_body(self, model: ModelSettings, request: ModelRequest) -> dict[str, Json]: ...
    def count_tokens(self, data: Json) -> TokenCounts: ...
    def parse_response(self, data: Json, tokens: TokenCounts) -> ModelResponse: ...


APIS: dict[WireApi, ModelApi] = {"chat": chat_api, "responses": responses_api, "messages": anthropic_api}


def decode_body(content: bytes) -> Json:
    """Decode `content` as JSON, else as text. A lone surrogate becomes U+FFFD, and a non-finite number null."""
    text = content.decode("utf-8-sig", errors="replace")
    try:
        data = json.loads(text, parse_float=_parse_finite_float, parse_constant=_parse_finite_float)
        if re.search(r"\\u[dD][89a-fA-F]", text):
            data = json.loads(re.sub(r"[\ud800-\udfff]", "\ufffd", json.dumps(data, ensure_ascii=False)))
    except ValueError, RecursionError:
        return text
    return data


def _parse_finite_float(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def parse_http_response(
    api: WireApi, status: int, headers: Mapping[str, str], data: Json
) -> ModelResponse | RequestFailure:
    """Parse a response of `api`. `data` is the result of `decode_body`, and the keys of `headers` are lowercase.

    A `ModelResponse` is a result of the request, usable or not; its status is never "aborted".
    """
    tokens = count_tokens(api, data)
    if failure := find_failure(status, headers, data):
        if failure.category == "generation":
            text = failure.generated_text
            return ModelResponse("invalid_output", text, tokens, failure.message, served_model=get_served_model(data))
        return replace(failure, tokens=tokens)
    try:
        response = APIS[api].parse_response(data, tokens)
    except msgspec.ValidationError as invalid:
        message = f"the response is not valid for the {api} API: {invalid}"
        return RequestFailure("transient", message, "malformed_reply", status, maybe_billed=True, tokens=tokens)
    if response.status == "aborted":
        return RequestFailure("transient", response.explanation, "aborted", status, maybe_billed=True, tokens=tokens)
    return replace(response, served_model=get_served_model(data))


def find_failure(status: int, headers: Mapping[str, str], data: Json) -> RequestFailure | None:
    """Return the error that the response body `data` or its `status` reports, or None."""
    error, is_success = _find_error(data), 200 <= status < 300
    if is_success and not error:
        return None
    return replace(classify_error(status, error or data, headers), maybe_billed=is_success)


def find_aborted_generation(status: int, data: Json) -> RequestFailure | None:
    """Return an outage if a finish reason in the chat completion `data` says that the provider cut the answer off."""
    match data:
        case {"choices": [dict(choice), *_]}:
            for reason in map(choice.get, ("native_finish_reason", "finish_reason")):
                if reason and chat_api.classify_finish_reason(str(reason)) == "aborted":
                    message = f"it stopped with finish_reason {reason}"
                    return RequestFailure("transient", message, "aborted", status, maybe_billed=True)
    return None


def count_tokens(api: CapturedApi, data: Json) -> TokenCounts:
    """Return the usage in the response body `data`. Counts that are absent or invalid are unknown."""
    try:
        if api == "gemini":
            return _count_gemini_tokens(data)
        if api == "embeddings":
            return TokenCounts(chat_api.count_tokens(data).input or _count_gemini_tokens(data).input, 0)
        return APIS[api].count_tokens(data)
    except msgspec.ValidationError:
        return TokenCounts()


class _GeminiUsage(msgspec.Struct, rename="camel"):
    prompt_token_count: Count | None = None
    tool_use_prompt_token_count: Count = 0
    candidates_token_count: Count = 0
    thoughts_token_count: Count = 0
    cached_content_token_count: Count = 0


class _GeminiBilling(msgspec.Struct, rename="camel"):
    usage_metadata: _GeminiUsage | None = None


def _count_gemini_tokens(data: Json) -> TokenCounts:
    usage = msgspec.convert(data, _GeminiBilling, strict=False).usage_metadata
    if usage is None or usage.prompt_token_count is None:
        return TokenCounts()
    output = usage.candidates_token_count + usage.thoughts_token_count
    return TokenCounts(
        usage.prompt_token_count + usage.tool_use_prompt_token_count, output, usage.cached_content_token_count
    )


def get_served_model(data: Json) -> str:
    """Return the model id in the response body `data`, or "" if it has none."""
    match data:
        case {"model": str(model)} | {"modelVersion": str(model)}:
            return model
    return ""


def _find_error(data: Json) -> Json:
    """Return the object in `data` that has an `error`: the body itself or, from a gateway, its first choice."""
    match data:
        case {"error": error} if error:
            return data
        case {"choices": [{"error": error} as choice, *_]} if error:
            return choice
    return None
