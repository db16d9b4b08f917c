"""Recognises the value of a deletion request in stored text, in any letter case and under JSON, HTML or URL escapes."""

import html
import re
from enum import IntEnum
from unicodedata import normalize
from urllib.parse import unquote

ERASED = "[erased]"

_JSON_ESCAPE = re.compile(r"\\+(u[0-9a-fA-F]{4}|[nrt\"'/])")
_ALPHANUMERIC = r"[0-9a-z\u00c0-\u024f\u0370-\u052f]"
_NUMBER = re.compile(r"[\d\s().+-]+")
_MIN_SEARCHED_LENGTH = 4
_MIN_IDENTIFIER_DIGITS = 7


class Mention(IntEnum):
    NONE = 0
    POSSIBLE = 1
    """The text may mean something else, as with the name `Will`, or `T-1` in `T-1-2`. It is reported, not erased."""
    CERTAIN = 2


def _normalize_text(text: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code[1:], 16)) if code[0] == "u" else " " if code in "nrt" else code

    return normalize("NFC", unquote(html.unescape(_JSON_ESCAPE.sub(decode_escape, text)))).casefold()


class ValueMatcher:
    def __init__(self, field: str, value: str) -> None:
        value, name = _normalize_text(value), field.rpartition(".")[2].casefold()
        is_number, digits = _NUMBER.fullmatch(value), re.findall(r"\d", value)
        if is_number and len(digits) >= _MIN_IDENTIFIER_DIGITS:
            pattern, self._substring, is_identifier = r"[\s().-]{0,2}".join(digits), "", True
        else:
            pattern, self._substring = r"\s+".join(map(re.escape, value.split())), max(value.split() or [""], key=len)
            is_name = len(value) >= 12 or (len(value) >= 8 and " " in value)
            is_identifier = not is_number and len(value) >= 3 and (bool(digits) or "@" in value or is_name)
        word = rf"(?<!{_ALPHANUMERIC}){pattern}(?!{_ALPHANUMERIC})"
        field_value = rf'"{re.escape(name)}":\s*"?{pattern}"?\s*[,}}]'
        never = "(?!)"
        if is_identifier:
            certain, possible = rf"(?<!\w[.+'-]){word}(?![.@-]\w)", word
        elif len(value) < _MIN_SEARCHED_LENGTH:
            certain, possible = never, never
        else:
            # Stored data is full of counts and durations, so a short number is searched only in text and in its field.
            certain = never if name == "id" else field_value
            possible = rf"(?<![:,.\[])(?<!\": ){word}|{field_value}" if is_number else word
        self._core, self._certain, self._possible = re.compile(pattern), re.compile(certain), re.compile(possible)

    def find_mention(self, text: str) -> Mention:
        text = _normalize_text(text)
        if self._substring not in text or not self._core.search(text):
            return Mention.NONE
        if self._certain.search(text):
            return Mention.CERTAIN
        return Mention.POSSIBLE if self._possible.search(text) else Mention.NONE
