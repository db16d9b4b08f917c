"""Reads the messages of a span, and splits them into turns."""

from whip.history.messages import StepMessage, decode_embedded_json, list_items, parse_item
from whip.schema.types import Json

type Message = StepMessage

OMITTED_MEDIA = "[media omitted]"


def parse_messages(value: Json) -> list[Message]:
    """Return the messages in `value`: a message, a list of them, a request or a response. Otherwise return []."""
    messages = []
    for item in list_items(decode_embedded_json(value)):
        for message in parse_item(item):
            media = message.pop("media", ())
            if media and message["role"] == "user":  # An imported pin holds no media, so the omission must be visible.
                message["content"] = "\n".join(filter(None, [message["content"], *[OMITTED_MEDIA] * len(media)]))
            if not media or message["content"] or "calls" in message:
                messages.append(message)
    return messages


def is_answer(message: Message) -> bool:
    """Return whether `message` ends a turn: it is the assistant's, and calls no tool."""
    return message["role"] == "assistant" and "calls" not in message


def split_last_turn(messages: list[Message]) -> tuple[list[Message], str | None]:
    """Return the earlier turns of `messages`, and the first user message of its last turn."""
    turn_start, has_answer = None, True
    for index, message in enumerate(messages):
        if message["role"] == "user" and has_answer:
            turn_start, has_answer = index, False
        has_answer |= is_answer(message)
    if turn_start is None:
        return [], None
    history = [message for message in messages[:turn_start] if message["role"] != "system"]
    return history, messages[turn_start]["content"]
