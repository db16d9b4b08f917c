"""Decodes the escapes of JSON that is embedded in a string, such as a tool call's arguments or a tool's message."""

import json
import re
from bisect import bisect_left

_ESCAPE = re.compile(r"\\(?:[nrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4})")
_ESCAPED_CHARACTER = re.compile(r"[^ -~]")


def decode_escapes(text: str) -> str:
    """Return `text` with each escape of whitespace or of a code point replaced by its character."""
    return _ESCAPE.sub(lambda match: json.loads(f'"{match[0]}"'), text) if "\\" in text else text


def substitute_spans(text: str, spans: list[tuple[int, int, str]]) -> str:
    """Apply `spans`, which are disjoint (start, end, replacement) with indexes into `decode_escapes(text)`, to `text`.

    Escapes outside the spans are kept, and a replacement is escaped if its original was, so that JSON stays valid.
    """
    escape_indexes: list[int] = []
    offsets = [0]
    for match in _ESCAPE.finditer(text) if spans else ():
        escape_indexes.append(match.start() - offsets[-1])
        offsets.append(offsets[-1] + len(match[0]) - 1)
    parts, previous_end = list[str](), 0
    for start, end, replacement in sorted(spans):
        start_offset, end_offset = (offsets[bisect_left(escape_indexes, index)] for index in (start, end))
        if start_offset != end_offset:
            replacement = _ESCAPED_CHARACTER.sub(lambda match: json.dumps(match[0])[1:-1], replacement)
        parts += text[previous_end : start + start_offset], replacement
        previous_end = end + end_offset
    return "".join(parts) + text[previous_end:]
