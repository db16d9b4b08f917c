"""Formats a run's conversation."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from whip.report.terminal.formatting import format_call, format_count, truncate_text

if TYPE_CHECKING:
    from whip.history.conversation import Message
    from whip.history.media import Media
    from whip.runtime.views import LogEntry

_MAX_CONTENT_LENGTH = 1000
_MAX_CONTENT_LINES = 20
_MAX_ARGUMENT_LENGTH = 200
_ROLE_WIDTH = len("assistant  ")


def format_conversation(messages: Sequence[Message], *, full: bool) -> Iterator[str]:
    """Yield the lines of `messages`, with a heading wherever the agent or the model changes."""
    headings: dict[int, str] = {}
    for message in messages:
        heading = " · ".join(filter(None, (message.agent, message.model)))
        if message.role == "assistant" and message.model and headings.get(message.depth) != heading:
            headings[message.depth] = heading
            yield f"{'    ' * message.depth}[{heading}]"
        yield from format_message(message, message.content if full else _truncate_content(message.content), full=full)


def format_message(message: Message, content: str, *, full: bool) -> Iterator[str]:
    """Yield the lines of `message` with the text `content`. Only the first has the role; the rest are indented."""
    limit = None if full else _MAX_ARGUMENT_LENGTH
    calls = [format_call(call.name, wrap_arguments(call.args), limit) for call in message.tool_calls]
    lines = content.splitlines()
    remarks = "(held) " * message.held + "✗ " * message.error
    if message.role == "tool":
        lines[:1] = [f"{''.join(calls) or message.name} -> {remarks}{''.join(lines[:1])}".removesuffix(" -> ")]
    else:
        prefix = f"(signal {message.name}) " * bool(message.name) + remarks
        lines[:1] = [prefix + "".join(lines[:1])] if prefix else lines[:1]
        lines += (f"calls {call}" for call in calls)
    lines += map(_format_media, message.media)
    for index, line in enumerate(lines or [""]):
        yield f"{'    ' * message.depth}{'' if index else message.role:<{_ROLE_WIDTH}}{line}".rstrip()


def wrap_arguments(arguments: Any) -> dict[str, Any]:
    """Return a tool call's `arguments` as a mapping. A model may have written text that is not a JSON object."""
    return arguments if isinstance(arguments, dict) else {"input": arguments}


def _truncate_content(content: str) -> str:
    shown = "".join(content[:_MAX_CONTENT_LENGTH].splitlines(keepends=True)[:_MAX_CONTENT_LINES])
    hidden_count = len(content) - len(shown)
    return f"{shown.rstrip()}… ({format_count(hidden_count, 'more character')})" if hidden_count else content


def _format_media(media: Media) -> str:
    from zlib import crc32

    if not media.url.startswith("data:"):
        return f"[{media.type} {truncate_text(media.url, _MAX_ARGUMENT_LENGTH)}]"
    header, _, data = media.url.partition(",")
    size = len(data.rstrip("=")) * 3 // 4 if header.endswith(";base64") else len(data)
    checksum = crc32(data.encode(errors="replace"))
    return f"[{media.media_type or media.type}, {format_count(size, 'byte')}, checksum {checksum:08x}]"


def has_captured_call(entries: Sequence[LogEntry]) -> bool:
    """Return whether `entries` have a model call that the user's own code sent, in the workflow or in a tool."""
    return any("calls" in e.data or e.data.get("request", {}).get("kind") == "model.call" for e in entries)
