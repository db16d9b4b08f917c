"""Assembles a model's stream into the body of an ordinary response, and separates its text from its events."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from whip.history.http_calls import CapturedApi, StreamEvent
from whip.schema.types import Json

_CHAT_TEXT_FIELDS = ("content", "refusal", "reasoning", "reasoning_content")
_MESSAGES_TEXT_FIELDS = ("text", "thinking", "partial_json")
_FINAL_EVENT_TYPES = ("response.completed", "response.incomplete", "response.failed", "message_stop", "error")


def is_final_event(event: StreamEvent) -> bool:
    """Return whether `event` tells that generation has ended. Only usage and end markers can follow it."""
    match event["data"]:
        case "[DONE]" | {"type": "message_delta"} | {"promptFeedback": {"blockReason": _}}:
            return True
        case {"type": str(name)} if name in _FINAL_EVENT_TYPES:
            return True
        case {"error": error} if error:
            return True
        case {"choices": [{"finish_reason": reason}, *_]} | {"candidates": [{"finishReason": reason}, *_]}:
            return bool(reason)
    return False


def is_usage_event(event: StreamEvent) -> bool:
    """Return whether `event` is the chunk that `stream_options.include_usage` adds to a chat completion."""
    return isinstance(data := event["data"], dict) and data.get("choices") == [] and bool(data.get("usage"))


def assemble_stream(api: CapturedApi, events: Sequence[StreamEvent]) -> Json:
    """Return the response body that `events` add up to. If one of them is an error, return that."""
    chunks = [data for event in _copy_json(events) if isinstance(data := event["data"], dict)]
    for chunk in chunks:
        if chunk.get("error") or chunk.get("type") == "error":
            return {"error": chunk.get("error") or chunk}
    return _ASSEMBLERS.get(api, _assemble_chat)(chunks)


def split_deltas(events: Sequence[StreamEvent]) -> tuple[list[StreamEvent], dict[str, str]]:
    """Separate the streamed text from `events`, for storage.

    Return a copy of `events` with each text delta replaced by its length, and the concatenated deltas by text id.
    """
    copies: list[StreamEvent] = _copy_json(events)
    parts: dict[str, list[str]] = {}
    for text_id, container, field in _iter_deltas(copies):
        if isinstance(delta := container[field], str):
            parts.setdefault(text_id, []).append(delta)
            container[field] = len(delta)
    return copies, {text_id: "".join(deltas) for text_id, deltas in parts.items()}


def join_deltas(events: Sequence[StreamEvent], texts: Mapping[str, str]) -> list[StreamEvent]:
    """Invert `split_deltas`. If redaction has changed the length of a text, its last delta takes the remainder."""
    copies: list[StreamEvent] = _copy_json(events)
    deltas = [delta for delta in _iter_deltas(copies) if delta[0] in texts and type(delta[1][delta[2]]) is int]
    remaining, offsets = Counter(text_id for text_id, _, _ in deltas), Counter[str]()
    for text_id, container, field in deltas:
        start = offsets[text_id]
        offsets[text_id] += container[field]
        remaining[text_id] -= 1
        container[field] = texts[text_id][start : offsets[text_id] if remaining[text_id] else None]
    return copies


def _copy_json(data: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(data))


def _list_objects(container: Json, field: str) -> list[dict[str, Json]]:
    items = container.get(field) if isinstance(container, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _iter_deltas(events: Sequence[StreamEvent]) -> Iterator[tuple[str, dict[str, Json], str]]:
    """Yield (text id, containing dict, field name) for each text delta in the stream `events` of any model API."""
    for event in events:
        match data := event["data"]:
            case {"choices": _}:
                for choice in _list_objects(data, "choices"):
                    index, delta = choice.get("index"), choice.get("delta")
                    if isinstance(delta, dict):
                        yield from ((f"{name} {index}", delta, name) for name in _CHAT_TEXT_FIELDS if name in delta)
                    for call in _list_objects(delta, "tool_calls"):
                        if isinstance(function := call.get("function"), dict) and "arguments" in function:
                            yield f"arguments {index} {call.get('index')}", function, "arguments"
            case {"type": "content_block_delta", "delta": dict(delta)}:
                yield from ((f"{n} {data.get('index')}", delta, n) for n in _MESSAGES_TEXT_FIELDS if n in delta)
            case {"type": str(name), "delta": _}:
                yield f"{name} {data.get('output_index')}", data, "delta"
            case {"candidates": _}:
                for candidate in _list_objects(data, "candidates"):
                    parts = _list_objects(candidate.get("content"), "parts")
                    yield from ((f"text {candidate.get('index', 0)}", p, "text") for p in parts if "text" in p)


def _merge_delta(target: dict[str, Json], delta: Json, text_fields: Sequence[str] = ()) -> None:
    """Merge the non-empty fields of the stream chunk `delta` into `target`. Those in `text_fields` are appended."""
    for name, value in delta.items() if isinstance(delta, dict) else ():
        if name in text_fields and isinstance(value, str):
            if not isinstance(parts := target.get(name), _TextParts):
                parts = target[name] = _TextParts([parts] if isinstance(parts, str) else [])
            parts.append(value)
        elif value not in (None, "") or name not in target:
            target[name] = value


class _TextParts(list[str]):
    pass


def _join_parts(target: dict[str, Json]) -> dict[str, Json]:
    return {name: "".join(value) if isinstance(value, _TextParts) else value for name, value in target.items()}


def _assemble_chat(chunks: list[dict[str, Json]]) -> Json:
    body: dict[str, Json] = {}
    choices: dict[str, tuple[dict[str, Json], dict[str, Json], dict[str, dict[str, Json]]]] = {}
    for chunk in chunks:
        _merge_delta(body, chunk)
        for part in _list_objects(chunk, "choices"):
            choice, message, calls = choices.setdefault(str(part.get("index")), ({}, {"role": "assistant"}, {}))
            delta = part.pop("delta", None)
            _merge_delta(choice, part)
            _merge_delta(message, delta, _CHAT_TEXT_FIELDS)
            for call_part in _list_objects(delta, "tool_calls"):
                call = calls.setdefault(str(call_part.pop("index", call_part.get("id"))), {"function": {}})
                _merge_delta(call["function"], call_part.pop("function", None), ("arguments",))
                _merge_delta(call, call_part)
    for choice, message, calls in choices.values():
        choice["message"] = _join_parts(message)
        if calls:
            choice["message"]["tool_calls"] = [c | {"function": _join_parts(c["function"])} for c in calls.values()]
    return body | {"object": "chat.completion", "choices": [choice for choice, _, _ in choices.values()]}


def _assemble_responses(chunks: list[dict[str, Json]]) -> Json:
    body: Json = next((chunk["response"] for chunk in chunks[::-1] if isinstance(chunk.get("response"), dict)), {})
    items = [chunk.get("item") for chunk in chunks if chunk.get("type") == "response.output_item.done"]
    return body | {"output": body.get("output") or items}


def _assemble_messages(chunks: list[dict[str, Json]]) -> Json:
    body: dict[str, Json] = {}
    usage: dict[str, Json] = {}
    blocks: dict[int, dict[str, Json]] = {}
    for chunk in chunks:
        match chunk:
            case {"type": "message_start", "message": dict(message)} | {
                "type": "message_delta",
                "delta": dict(message),
            }:
                _merge_delta(body, message)
                _merge_delta(usage, message.get("usage") or chunk.get("usage"))
            case {"type": "content_block_start", "index": int(index), "content_block": dict(block)}:
                blocks[index] = block
            case {"type": "content_block_delta", "index": int(index), "delta": dict(delta)} if index in blocks:
                delta.pop("type", None)
                _merge_delta(blocks[index], delta, _MESSAGES_TEXT_FIELDS)
    content = list(map(_join_parts, blocks.values()))
    for block in content:
        if arguments := block.pop("partial_json", None):
            try:
                block["input"] = msgspec.json.decode(arguments)
            except msgspec.DecodeError:  # The stream ended inside it.
                block["input"] = arguments
    return body | {"content": content, "usage": usage}


def _assemble_gemini(chunks: list[dict[str, Json]]) -> Json:
    body: dict[str, Json] = {}
    candidates: dict[str, tuple[dict[str, Json], list[dict[str, Json]]]] = {}
    for chunk in chunks:
        _merge_delta(body, chunk)
        for delta in _list_objects(chunk, "candidates"):
            candidate, parts = candidates.setdefault(str(delta.get("index", 0)), ({}, []))
            _merge_delta(candidate, delta)
            for part in _list_objects(delta.get("content"), "parts"):
                if parts and "text" in part and "text" in parts[-1] and part.get("thought") == parts[-1].get("thought"):
                    _merge_delta(parts[-1], part, ("text",))
                else:
                    parts.append(part)
    for candidate, parts in candidates.values():
        candidate["content"] = {"role": "model", "parts": list(map(_join_parts, parts))}
    return body | {"candidates": [candidate for candidate, _ in candidates.values()]}


_ASSEMBLERS: dict[CapturedApi, Callable[[list[dict[str, Json]]], Json]] = {
    "responses": _assemble_responses,
    "messages": _assemble_messages,
    "gemini": _assemble_gemini,
}
