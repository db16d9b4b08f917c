"""Reads the request and the response of any kind of model call in one form."""

from collections.abc import Iterator

from msgspec import Struct

from whip.history.effects import EffectRequest, Outcome
from whip.history.http_calls import get_response
from whip.history.messages import StepMessage, get_first, list_items, list_parts, list_texts, parse_item
from whip.schema.types import Json
from whip.schema.validation import render_value


class ModelPrompt(Struct, frozen=True):
    system: str
    items: list[Json]
    """The messages after the system prompt, unconverted, because most of them repeat those of an earlier call."""
    needs_conversion: bool
    tools: list[str]

    def parse_items(self, start: int, end: int | None = None) -> list[StepMessage]:
        items = self.items[start:end]
        return _parse_items(items) if self.needs_conversion else items


def is_chat_request(request: EffectRequest) -> bool:
    """Return whether `request` sends a list of messages to a model."""
    return request.kind == "agent.step" or (request.kind == "model.call" and request.target != "embeddings")


def read_prompt(request: EffectRequest) -> ModelPrompt:
    if request.kind == "schema.coerce":
        return ModelPrompt("", [{"role": "user", "content": request.prompt}], False, [])
    is_captured = request.kind == "model.call"
    body = request.args.get("body") if is_captured else request.args
    items = list_items(body)
    if items and isinstance(items[0], str):
        items = [{"role": "user", "content": item} for item in items]
    system = get_first(body, "instructions", "system", "systemInstruction", "system_instruction")
    texts = [system] if isinstance(system, str) else list_texts(list_parts(get_first(system, "parts") or system))
    start = 0
    while start < len(items) and get_first(items[start], "role") in ("system", "developer"):
        texts += (message["content"] for message in parse_item(items[start]))
        start += 1
    tools = list(_iter_tool_names(get_first(body, "tools")))
    return ModelPrompt("\n\n".join(filter(None, texts)), items[start:], is_captured, tools)


def read_reply(request: EffectRequest, outcome: Outcome) -> StepMessage:
    """Return the assistant's message in the successful `outcome` of the model call `request`."""
    if request.kind == "schema.coerce":
        return {"role": "assistant", "content": render_value(outcome.value)}
    if request.kind == "agent.step":
        return {"role": "assistant", "content": outcome.value.get("content"), "calls": outcome.value.get("calls", [])}
    body = get_first(get_response(outcome), "body")
    items = [item | {"role": "model"} if get_first(item, "parts") else item for item in list_items(body)]
    messages = [message for message in _parse_items(items) if message["role"] == "assistant"]
    return {
        "role": "assistant",
        "content": "\n".join(filter(None, (message["content"] for message in messages))),
        "calls": [call for message in messages for call in message.get("calls", ())],
        "media": [part for message in messages for part in message.get("media", ())],
    }


def _parse_items(items: list[Json]) -> list[StepMessage]:
    """Convert a provider's message `items` to whip's messages.

    The Responses API has a separate item for each tool call, which is merged into the preceding assistant message.
    """
    messages: list[StepMessage] = []
    for item in items:
        for message in parse_item(item):
            if messages and messages[-1]["role"] == "assistant" and message.get("calls") and not message["content"]:
                messages[-1].setdefault("calls", []).extend(message["calls"])
            else:
                messages.append(message)
    return messages


def _iter_tool_names(tools: Json) -> Iterator[str]:
    for tool in tools if isinstance(tools, list) else ():
        yield from _iter_tool_names(get_first(tool, "functionDeclarations", "function_declarations", "tools"))
        if isinstance(name := get_first(get_first(tool, "function", "custom") or tool, "name") or tool, str):
            yield name
