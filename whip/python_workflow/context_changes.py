"""Records what a framework's tool changes in the application's context object, and repeats that in a replay.

A change has the `path` of a field, its data `before` the call and its value `after` it. Either is absent if the field
was. A change is repeated only on the data that it was made on, because it may have been computed from that.
"""

from collections.abc import Iterator
from enum import Enum
from typing import Any

from whip.python_workflow.values import ValueCodec, get_record_fields
from whip.schema.types import Json
from whip.schema.validation import InvalidValueError, render_json

type Change = dict[str, Any]

_ABSENT: Any = object()
_ROOT = "context"
_COLLECTIONS = (list, set)


class ContextTracker:
    """Detects changes to the fields of the object `context`, so that they can be recorded and replayed.

    Objects whose ids are in `shared_ids` are ignored, because they outlive the run.
    """

    def __init__(self, context: object, codec: ValueCodec, shared_ids: set[int]) -> None:
        self._root = {_ROOT: context}
        self._codec = codec
        self._shared_ids = shared_ids
        self._records: dict[tuple[str, ...], object] = {}
        """By path, the records that were there at first. One that is replaced counts as a single change."""
        self._initial = self._describe_value(self._root)

    def list_changes(self) -> list[Change]:
        return list(self._iter_changes([], self._initial, self._describe_value(self._root)))

    def apply_changes(self, changes: list[Change]) -> None:
        """Repeat `changes`. Raise `InvalidValueError` if a field has other data than it had in the recording."""
        current = self._describe_value(self._root)
        for change in changes:
            path, before = change["path"], change.get("before", _ABSENT)
            # A concurrent call may have changed the field between this call's request and its outcome.
            candidates = [_find_data(data, path) for data in (self._initial, current)]
            if before not in candidates or not isinstance(_find_data(current, path[:-1]), dict):
                recorded, actual = (
                    "absent" if data is _ABSENT else render_json(data)[:80] for data in (before, candidates[0])
                )
                raise InvalidValueError(f"it changed `{'.'.join(path)}`, which was {recorded} and is {actual} here")
            _assign_field(self._find_value(path[:-1]), path[-1], change.get("after", _ABSENT))

    def _describe_value(self, value: Any, path: tuple[str, ...] = (), ancestor_ids: tuple[int, ...] = ()) -> Json:
        """Return a JSON snapshot of `value`, or `_ABSENT` if it is shared, cyclic or not data (such as a lock)."""
        fields = _get_fields(value)
        if (fields is not None or isinstance(value, (*_COLLECTIONS, dict))) and (
            id(value) in self._shared_ids or id(value) in ancestor_ids
        ):
            return _ABSENT
        if fields is not None:
            self._records.setdefault(path, value)
            ancestor_ids += (id(value),)
            described = {
                name: self._describe_value(item, (*path, name), ancestor_ids) for name, item in list(fields.items())
            }
            return {name: data for name, data in described.items() if data is not _ABSENT}
        try:
            if isinstance(value, (*_COLLECTIONS, dict)):
                return self._codec.encode_argument(value)
            return self._codec.encode_value(value)[0]
        except InvalidValueError:
            return _ABSENT

    def _iter_changes(self, path: list[str], before: Json, after: Json) -> Iterator[Change]:
        if before == after:
            return
        value = _ABSENT if after is _ABSENT else self._find_value(path)
        if isinstance(before, dict) and self._records.get(tuple(path)) is value:
            for name in after | before:
                yield from self._iter_changes([*path, name], before.get(name, _ABSENT), after.get(name, _ABSENT))
        elif after is not _ABSENT or path[-1] not in (_get_fields(self._find_value(path[:-1])) or ()):
            change = {"path": path, "before": before, "after": value}
            yield {name: item for name, item in change.items() if item is not _ABSENT}

    def _find_value(self, path: list[str]) -> Any:
        value: Any = self._root
        for name in path:
            value = value[name] if isinstance(value, dict) else getattr(value, name)
        return value


def _get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of `value` if each can be assigned by name, or else None."""
    if isinstance(value, dict):
        return value if all(type(key) is str for key in value) else None
    return None if isinstance(value, Enum) else get_record_fields(value)


def _find_data(data: Json, path: list[str]) -> Json:
    for name in path:
        data = data.get(name, _ABSENT) if isinstance(data, dict) else _ABSENT
    return data


def _assign_field(owner: Any, name: str, value: Any) -> None:
    """Set or delete the field `name`. A collection is updated in place, because the application may have an alias."""
    existing: Any = owner.get(name) if isinstance(owner, dict) else getattr(owner, name, None)
    if type(existing) in (*_COLLECTIONS, dict) and isinstance(value, type(existing)):
        existing.clear()
        getattr(existing, "extend" if isinstance(existing, list) else "update")(value)
    elif value is _ABSENT:
        owner.pop(name, None) if isinstance(owner, dict) else delattr(owner, name)
    elif isinstance(owner, dict):
        owner[name] = value
    else:
        setattr(owner, name, value)
