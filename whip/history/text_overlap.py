"""Finds the text that two long strings have in common, with comparisons that run at the speed of `memcmp`."""

from typing import NamedTuple

_ANCHOR_LENGTH = 64


class Overlap(NamedTuple):
    length: int
    start: int
    source_start: int


def count_common_prefix(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    if first.startswith(second) or second.startswith(first):
        return high
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def find_overlap(text: str, source: str) -> Overlap:
    """Return the longer of the common prefix and the common substring that contains the middle of `source`."""
    prefix, middle = Overlap(count_common_prefix(text, source), 0, 0), len(source) // 2
    if prefix.length > middle or (index := text.find(source[middle : middle + _ANCHOR_LENGTH])) < 0:
        return prefix
    before = count_common_prefix(text[:index][::-1], source[:middle][::-1])
    length = before + count_common_prefix(text[index:], source[middle:])
    overlap = Overlap(length, index - before, middle - before)
    if (start := text.find(source)) >= 0:  # In repetitive text, the anchor's first occurrence is not the right one.
        overlap = Overlap(len(source), start, 0)
    return max(prefix, overlap)
