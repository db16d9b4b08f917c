"""Finds the differences between two JSON values."""

from collections.abc import Iterator

from msgspec import UNSET, Struct

from whip.schema.types import Json


class Change(Struct, frozen=True):
    """The values `a` and `b` at `path`. An absent value is `msgspec.UNSET`, and is omitted from JSON."""

    path: str
    a: Json = UNSET
    b: Json = UNSET


def find_changes(path: str, old: Json, new: Json) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from find_changes(f"{path}.{key}", old.get(key, UNSET), new.get(key, UNSET))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from find_changes(f"{path}[{index}]", old_item, new_item)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield Change(path, old, new)


def count_common_prefix(old: str, new: str) -> int:
    mismatches = (
        index for index, (old_char, new_char) in enumerate(zip(old, new, strict=False)) if old_char != new_char
    )
    return next(mismatches, min(len(old), len(new)))
