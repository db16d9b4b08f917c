"""Converts the message formats of providers and tracing conventions to the format of an `agent.step`.

The result has `{role, content}`, `{role: "assistant", content, calls: [{id, name, args}]}` and
`{role: "tool", id, content, error}`. A message with images, audio or files also has `media`: their unconverted parts.
"""

from collections.abc import Iterator
from contextlib import suppress

import msgspec

from whip.schema.types import Json

type StepMessage = dict[str, Json]

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system"}
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_CALL_TYPES = ("tool_call", "tool_use", "function_call", "custom_tool_call")
_RESULT_TYPES = ("tool_call_response", "tool_result", "function_call_output", "custom_tool_call_output")
_MEDIA_TYPES = ("image", "image_url", "input_image", "input_audio", "input_file", "file", "document", "blob", "uri")


def decode_embedded_json(value: Json) -> Json:
    """Decode `value` if it is the JSON text of an object, an array or a string. Otherwise return it unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def get_first(values: Json, *keys: str) -> Json:
    """Return the first non-null `values[key]` among `keys`. Return None if there is none or `values` is not a dict."""
    return (
        next((values[key] for key in keys if values.get(key) is not None), None) if isinstance(values, dict) else None
    )


def list_items(value: Json) -> list[Json]:
    """Return the unconverted messages in `value`: a message, a list of them, a request or a response."""
    if isinstance(value, dict) and "role" not in value:
        if isinstance(choices := get_first(value, "choices", "candidates"), list):
            return [get_first(choice, "message", "content") for choice in choices[:1]]
        value = get_first(value, "messages", "input", "output", "contents")
    return value if isinstance(value, list) else [value]


def parse_item(item: Json) -> Iterator[StepMessage]:
    """Yield the messages in `item`. One message of a provider can hold several tool results and a text."""
    if not isinstance(item, dict):
        return
    role = str(get_first(item, "role", "type") or "user" * ("parts" in item)).lower()
    role = _ROLES.get(role, role)
    content = get_first(item, "parts", "content", "contents", "refusal")
    if role in _CALL_TYPES + _RESULT_TYPES:  # The Responses API has these as items, and not as parts of a message.
        role, content = "assistant", [item]
    if role == "tool" and "tool_call_id" in item:
        yield _build_result(item)
    elif role in ("system", "user", "assistant", "tool"):
        parts = list_parts(content)
        yield from (_build_result(part) for part in parts if part.get("type") in _RESULT_TYPES)
        texts = [*list_texts(parts), *[content] * isinstance(content, str)]
        message: StepMessage = {"role": role, "content": "\n".join(texts)}
        others = [part for part in parts if part.get("type") not in _TEXT_TYPES + _RESULT_TYPES]
        if media := others if role == "user" else list_media(others):
            message["media"] = media
        tool_calls = item["tool_calls"] if isinstance(item.get("tool_calls"), list) else []
        if calls := [*tool_calls, *(part for part in parts if part.get("type") in _CALL_TYPES)]:
            yield message | {"role": "assistant", "calls": [*map(_build_call, calls)]}
        elif (texts or media) and role != "tool":
            yield message


def list_parts(content: Json) -> list[dict[str, Json]]:
    """Return the parts of a message's `content`, or [] if it is not a list."""
    parts = content if isinstance(content, list) else ()
    return [part if "type" in part else _add_part_type(part) for part in parts if isinstance(part, dict)]


def list_texts(parts: list[dict[str, Json]]) -> list[str]:
    texts = (get_first(part, "text", "content", "refusal") for part in parts if part.get("type") in _TEXT_TYPES)
    return [text for text in texts if isinstance(text, str)]


def list_media(parts: list[dict[str, Json]]) -> list[dict[str, Json]]:
    return [part for part in parts if part.get("type") in _MEDIA_TYPES]


def _add_part_type(part: dict[str, Json]) -> dict[str, Json]:
    """Return the Gemini message `part` with a `type` field, as other providers have, derived from its keys."""
    if isinstance(call := get_first(part, "functionCall", "function_call"), dict):
        return call | {"type": "function_call"}
    if isinstance(result := get_first(part, "functionResponse", "function_response"), dict):
        return result | {"type": "tool_result"}
    if isinstance(media := get_first(part, "inlineData", "inline_data", "fileData", "file_data"), dict):
        return media | {"type": "blob"}
    return part | {"type": "text"} if "text" in part and not part.get("thought") else part


def _build_call(call: Json) -> dict[str, Json]:
    function = get_first(call, "function", "custom") or call
    arguments = decode_embedded_json(get_first(function, "arguments", "input", "args"))
    return {"id": _get_call_id(call), "name": str(get_first(function, "name")), "args": arguments or {}}


def _build_result(part: dict[str, Json]) -> StepMessage:
    content = get_first(part, "result", "response", "output", "content")
    result = {"role": "tool", "id": _get_call_id(part), "content": content, "error": part.get("is_error") is True}
    return result | {"name": str(part["name"])} if part.get("name") and not result["id"] else result


def _get_call_id(part: Json) -> str:
    return str(get_first(part, "tool_call_id", "tool_use_id", "call_id", "id") or "")
