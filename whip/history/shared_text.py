"""Keeps the past versions of a growing string in memory as ranges of its latest version."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from whip.history.text_overlap import count_common_prefix

_MIN_SHARED_LENGTH = 2048
_KEY_LENGTH = 128
_MAX_GROUPS_PER_KEY = 4
_MAX_SEARCHED_ITEMS = 32
_MAX_SEARCHED_DEPTH = 7


class _TextGroup(Struct):
    """Strings that start with a prefix of `latest`."""

    latest: SharedText
    prefix_length: int = 0
    """The length of the longest prefix that one of them uses."""


class SharedText:
    __slots__ = ("group", "parts")

    def __init__(self, text: str, group: _TextGroup | None = None, prefix_length: int = 0) -> None:
        self.group = group or _TextGroup(self)
        self.parts = prefix_length, text[prefix_length:]
        """The length of the group's prefix and the text after it. It is one tuple, so that threads see both change."""

    def expand(self) -> str:
        length, suffix = self.parts
        if not length:
            return suffix
        while (latest := self.group.latest.parts)[0]:  # Another thread has just replaced it.
            pass
        return latest[1][:length] + suffix


class TextPool:
    def __init__(self) -> None:
        self._groups: dict[str, list[_TextGroup]] = {}

    def share_texts(self, value: Any) -> Any:
        """Return the JSON `value` with a `SharedText` for each long string, or `value` itself if it has none."""
        return _map_texts(value, str, self._share_text)

    def _share_text(self, text: str) -> str | SharedText:
        if len(text) < _MIN_SHARED_LENGTH:
            return text
        groups = self._groups.setdefault(text[:_KEY_LENGTH], [])
        for group in groups:
            previous, previous_text = group.latest, group.latest.expand()
            if (length := count_common_prefix(text, previous_text)) == len(text):
                group.prefix_length = max(group.prefix_length, length)
                return SharedText(text, group, length)
            if length >= max(group.prefix_length, len(previous_text) // 2):
                group.latest, group.prefix_length = SharedText(text, group), length
                previous.parts = length, previous_text[length:]
                return group.latest
        shared = SharedText(text)
        groups[:] = [shared.group, *groups][:_MAX_GROUPS_PER_KEY]
        return shared


def expand_texts(value: Any) -> Any:
    """Return `value` with each `SharedText` expanded to a string. This is the inverse of `TextPool.share_texts`."""
    return _map_texts(value, SharedText, SharedText.expand)


def _map_texts(value: Any, text_type: type, convert: Callable[[Any], Any], depth: int = 0) -> Any:
    kind = type(value)
    if kind is text_type:
        return convert(value)
    if (kind is not dict and kind is not list) or len(value) > _MAX_SEARCHED_ITEMS or depth > _MAX_SEARCHED_DEPTH:
        return value
    result = value
    for key, item in value.items() if kind is dict else enumerate(value):
        if (converted := _map_texts(item, text_type, convert, depth + 1)) is not item:
            result = value.copy() if result is value else result
            result[key] = converted
    return result
