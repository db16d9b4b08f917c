"""Encodes the conversations of a report's cases. A message or an image that recurs is stored once."""

from typing import Any

from msgspec import structs

from whip.history.conversation import Message, find_first_difference
from whip.history.ids import encode_canonical
from whip.history.media import Media
from whip.report.html.view_model import MAX_TEXT_LENGTH, ReportCase
from whip.report.terminal.formatting import truncate_text

_MAX_COMMON_MESSAGES = 100
_MAX_MESSAGES_PER_SIDE = 200


class ConversationEncoder:
    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self.media_indexes: dict[Media, int] = {}
        self._message_indexes: dict[bytes, int] = {}

    def encode_case(self, case: ReportCase) -> dict[str, Any] | None:
        """Encode the old and new conversations of `case` as indexes into `messages`, or return None if both are empty.

        `common` is their shared prefix, and `sides` has the remainder of each.
        """
        sides = [side.timeline.messages for side in (case.old, case.new) if side.timeline]
        if not any(sides):
            return None
        index = find_first_difference(sides[0], sides[-1])
        common = sides[-1][:index]
        rests = [] if index is None else [messages[index:] for messages in sides]
        return {
            "omitted": max(len(common) - _MAX_COMMON_MESSAGES, 0),
            "common": [self._add_message(message, MAX_TEXT_LENGTH) for message in common[-_MAX_COMMON_MESSAGES:]],
            "sides": [self._encode_rest(rest) for rest in rests],
        }

    def _encode_rest(self, messages: list[Message]) -> dict[str, Any]:
        """Add up to `_MAX_MESSAGES_PER_SIDE` of `messages`, and return their indexes and the number omitted.

        The first message is not truncated, because that could hide where the two conversations differ.
        """
        shown = messages[:_MAX_MESSAGES_PER_SIDE]
        indexes = [
            self._add_message(message, MAX_TEXT_LENGTH if index else None) for index, message in enumerate(shown)
        ]
        return {"messages": indexes, "omitted": len(messages) - len(shown)}

    def _add_message(self, message: Message, max_length: int | None) -> int:
        data = structs.asdict(message) | {
            "content": truncate_text(message.content, max_length) if max_length else message.content,
            "media": [self.media_indexes.setdefault(media, len(self.media_indexes)) for media in message.media],
            "tool_calls": [{"name": call.name, "args": call.args} for call in message.tool_calls],
        }
        del data["effect"], data["tool_call_id"]
        index = self._message_indexes.setdefault(encode_canonical(data), len(self.messages))
        if index == len(self.messages):
            self.messages.append(data)
        return index
