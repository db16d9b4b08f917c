"""Splits a response body of each model API into the server-sent events of its stream."""

import json
import re


def encode_events(request, body):
    splitters = {"messages": _split_message, "responses": _split_response, "gemini": _split_gemini_response}
    events = []
    for index, data in enumerate(splitters.get(request.endpoint, _split_completion)(request, body)):
        if request.is_responses_api:
            data["sequence_number"] = index
        name = f"event: {data['type']}\n" if isinstance(data, dict) and "type" in data else ""
        events.append(f"{name}data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode())
    return events


def _split_text(text):
    return re.findall(r"\s*[^\s@]+|\s*@|\s+", text or "")


def _split_completion(request, body):
    def build_chunk(delta, finish_reason=None):
        return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    head = {name: body[name] for name in ("id", "model", "created")} | {"object": "chat.completion.chunk"}
    choice = body["choices"][0]
    yield build_chunk({"role": "assistant"})
    for field in ("content", "refusal"):
        yield from (build_chunk({field: word}) for word in _split_text(choice["message"].get(field)))
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        yield build_chunk({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        for word in _split_text(call["function"]["arguments"]):
            yield build_chunk({"tool_calls": [{"index": index, "function": {"arguments": word}}]})
    yield build_chunk({}, choice["finish_reason"])
    if (request.body.get("stream_options") or {}).get("include_usage"):
        yield head | {"choices": [], "usage": body["usage"]}
    yield "[DONE]"


def _split_response(request, body):
    yield {"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(body["output"]):
        location = {"item_id": item["id"], "output_index": index}
        is_call = item["type"] == "function_call"
        empty_item = item | ({"arguments": ""} if is_call else {"content": []})
        yield {"type": "response.output_item.added", "output_index": index, "item": empty_item}
        if is_call:
            for word in _split_text(item["arguments"]):
                yield {"type": "response.function_call_arguments.delta", **location, "delta": word}
            yield {"type": "response.function_call_arguments.done", **location, "arguments": item["arguments"]}
        else:
            location["content_index"], part = 0, item["content"][0]
            yield {"type": "response.content_part.added", **location, "part": part | {"text": ""}}
            for word in _split_text(part.get("text")):
                yield {"type": "response.output_text.delta", **location, "delta": word, "logprobs": []}
            yield {"type": "response.output_text.done", **location, "text": part.get("text"), "logprobs": []}
            yield {"type": "response.content_part.done", **location, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": f"response.{body['status']}", "response": body}


def _split_message(request, body):
    usage = body["usage"] or {}
    start = body | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    for index, block in enumerate(body["content"]):
        is_text = block["type"] == "text"
        empty_block = block | ({"text": ""} if is_text else {"input": {}})
        yield {"type": "content_block_start", "index": index, "content_block": empty_block}
        for word in _split_text(block["text"] if is_text else json.dumps(block["input"])):
            delta = (
                {"type": "text_delta", "text": word} if is_text else {"type": "input_json_delta", "partial_json": word}
            )
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    delta = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": usage.get("output_tokens")}}
    yield {"type": "message_stop"}


def _split_gemini_response(request, body):
    candidate = body["candidates"][0]
    parts = []
    for part in candidate["content"]["parts"]:
        parts += [{"text": word} for word in _split_text(part["text"])] if "text" in part else [part]
    for part in parts[:-1]:
        yield {"candidates": [{"content": {"role": "model", "parts": [part]}, "index": 0}]}
    yield body | {"candidates": [candidate | {"content": {"role": "model", "parts": parts[-1:]}}]}
