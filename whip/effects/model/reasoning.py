"""Removes a model's reasoning from its answers, and from requests in which its signature is no longer valid."""

import re
from hashlib import sha256

import msgspec

from whip.schema.types import Json

_CLOSING_TAG = re.compile(r"""(?<![`'"])</think>|</think>(?![`'"])""")  # A quoted tag is ordinary text.


def strip_reasoning(text: str) -> str | None:
    """Return `text` without its leading `<think>` block, or None if the block is never closed.

    The opening tag is optional, because many chat templates put it in the prompt.
    """
    is_opened = text.lstrip().startswith("<think>")
    if not (closing_tag := _CLOSING_TAG.search(text)):
        return None if is_opened else text
    if not is_opened and ("<think>" in text[: closing_tag.start()] or _is_json(text)):
        return text
    return text[closing_tag.end() :].lstrip()


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(strip_code_fence(text))
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def strip_code_fence(text: str) -> str:
    text = text.strip()
    return text[3:-3].removeprefix("json") if text.startswith("```") and text.endswith("```") else text


def drop_outdated_reasoning(preamble: object, messages: list[Json]) -> tuple[list[Json], str]:
    """Remove signed reasoning that an edit to the conversation has invalidated.

    Return the messages and their digest. A provider's signature covers `preamble` (the model, system prompt and tools)
    and all earlier messages. A message's `echo`, the provider data to resend with it, has the digest of the request
    that produced it under "prefix".
    """
    digest = sha256(msgspec.json.encode(preamble))
    valid_messages = []
    for message in messages:
        if (echo := message.get("echo")) and echo.get("prefix") != digest.hexdigest()[:16]:
            message = {**message, "echo": _remove_signed_reasoning(echo)}
        digest.update(msgspec.json.encode(message, order="sorted"))
        valid_messages.append(message)
    return valid_messages, digest.hexdigest()[:16]


def _remove_signed_reasoning(echo: Json) -> Json:
    """Return `echo`, the provider data to resend with a message, without its signed reasoning.

    Chat Completions fields are kept, since DeepSeek and Gemini require them, except those that relay Anthropic's.
    """
    if "openai" not in echo:
        return {}
    fields = {name: value for name, value in echo["openai"]["message"].items() if name != "thinking_blocks"}
    if isinstance(details := fields.get("reasoning_details"), list):
        fields["reasoning_details"] = [detail for detail in details if not _is_anthropic_detail(detail)]
    return {"openai": {**echo["openai"], "message": fields}}


def _is_anthropic_detail(detail: Json) -> bool:
    return isinstance(detail, dict) and str(detail.get("format")).startswith("anthropic")
