"""Text helpers for the terminal formatters. The CLI escapes each line as it prints it."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# Control characters, line separators, lone surrogates and bidirectional formatting characters.
_UNSAFE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_MAX_PADDED_WIDTH = 48


def escape_text(text: str) -> str:
    """Escape the characters of `text` that could control a terminal or start a new line. This is idempotent."""
    if text.isprintable():
        return text
    return re.sub(_UNSAFE, lambda match: match[0].encode("unicode_escape").decode(), text)


def format_count(count: int, noun: str, plural_noun: str | None = None) -> str:
    """Format `count` with the singular or plural of `noun`: `1 pin`, `3,080 pins`."""
    return f"{count:,} {noun if count == 1 else plural_noun or noun + 's'}"


def truncate_text(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def format_list(names: Iterable[str], limit: int = 8) -> str:
    """Join the first `limit` of `names` and count the rest: `a, b, c and 4 more`."""
    items = list(names)
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def format_json(value: Any, limit: int | None = 80) -> str:
    """Format `value` as one line of JSON, truncated to `limit` characters."""
    from msgspec import json

    text = json.format(json.encode(value), indent=0).decode()
    return escape_text(text if limit is None else truncate_text(text, limit))


def format_call(target: str, arguments: dict[str, Any], limit: int | None = 40) -> str:
    """Format a call as `send(id "T-1", body "Thanks for…")`, with each of `arguments` truncated to `limit`."""
    truncated = {
        name: truncate_text(value, limit) if limit and isinstance(value, str) else value
        for name, value in arguments.items()
    }
    listed = (
        f"{name} {format_json(value, None if isinstance(value, str) else limit)}" for name, value in truncated.items()
    )
    return f"{target}({', '.join(listed)})"


def format_time(micros: int) -> str:
    """Format `micros`, in microseconds since the epoch, in the local time zone."""
    import time

    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(micros // 1_000_000))


def format_duration(millis: float) -> str:
    """Format `millis` as `40ms`, `1.2s`, `3.5m`, `24.0h` or `7.0d`."""
    for unit, size, min_count in (("d", 86_400_000, 2), ("h", 3_600_000, 1), ("m", 60_000, 1), ("s", 1000, 1)):
        if millis >= size * min_count:
            return f"{millis / size:.1f}{unit}"
    return f"{millis:.0f}ms"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, right: Sequence[str] = ()) -> Iterator[str]:
    """Return `rows` as aligned lines, without empty columns. The columns named in `right` are right-aligned.

    Cells are never wrapped or truncated, so that ids can be copied and lines can be searched.
    """
    columns = []
    for name, *cells in zip(header, *rows, strict=True):
        if not any(cells):
            continue
        texts = [name.upper(), *map(escape_text, cells)]
        widths = list(map(len if all(map(str.isascii, texts)) else _get_display_width, texts))
        column_width = min(max(widths), _MAX_PADDED_WIDTH)
        pad = str.rjust if name in right else str.ljust
        columns.append([pad(text, column_width + len(text) - width) for text, width in zip(texts, widths, strict=True)])
    return ("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _get_display_width(text: str) -> int:
    from unicodedata import combining, east_asian_width

    if text.isascii():
        return len(text)
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)
