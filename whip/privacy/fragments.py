"""Finds and rewrites texts that a recorded HTTP response holds in fragments: stream events and logprobs tokens."""

from collections.abc import Callable, Iterator
from copy import deepcopy

from whip.history import events as ev
from whip.history.http_calls import get_response
from whip.schema.types import Json

type _Location = tuple[dict[str, Json], str]

_TEXT_FIELDS = frozenset({
    "answer", "arguments", "chunk", "completion", "content", "data", "delta", "message", "output", "partial_json",
    "reasoning", "response", "summary", "text", "thinking", "token", "transcript",
})  # fmt: skip
_SEQUENCE_FIELDS = frozenset({"events", "logprobs", "logprobsResult"})
# These fields of a token spell it a second time.
_TOKEN_COPY_FIELDS = frozenset({"bytes", "top_logprobs", "topCandidates"})


def list_fragmented_texts(event: ev.Event) -> list[str]:
    """Return the concatenation of each sequence of fragments in the HTTP responses of `event`."""
    return [_join_fragments(group) for response in _list_responses(event) for group in _group_fragments(response)[0]]


def rewrite_fragmented_texts(event: ev.Event, replace_text: Callable[[str], str]) -> ev.Event:
    """Return `event` with `replace_text` applied to each text that an HTTP response streamed in fragments.

    The result is split at the original offsets, so only the last fragment grows if the text does.
    """
    if all(replace_text(text) == text for text in list_fragmented_texts(event)):
        return event
    event = deepcopy(event)
    for response in _list_responses(event):
        groups, token_copies = _group_fragments(response)
        for group in groups:
            text, start = replace_text(_join_fragments(group)), 0
            for index, (container, field) in enumerate(group, 1):
                end = start + len(container[field]) if index < len(group) else len(text)
                container[field], start = text[start:end], end
        for container, field in token_copies:
            container[field] = []
    return event


def _list_responses(event: ev.Event) -> list[dict[str, Json]]:
    """Return the `RecordedResponse` of the effect that `event` ends, and those of its nested calls."""
    if isinstance(event, ev.EffectCompleted):
        values = [event.value]
    elif isinstance(event, ev.EffectFailed):
        values = [event.failure.fields.get("response")]
    else:
        return []
    values += (get_response(call.outcome) for call in event.calls)
    return [value for value in values if isinstance(value, dict) and "status" in value and "headers" in value]


def _group_fragments(response: dict[str, Json]) -> tuple[list[list[_Location]], list[_Location]]:
    """Return the locations of the streamed text fragments in `response`, grouped by the text that they form.

    The second list locates the `_TOKEN_COPY_FIELDS`, which repeat that text as tokens.
    """
    groups: dict[tuple[str, ...], list[_Location]] = {}
    token_copies = []
    for path, container in _iter_objects(response, ()):
        if not _SEQUENCE_FIELDS.isdisjoint(path):
            for field, value in container.items():
                if field in _TOKEN_COPY_FIELDS and isinstance(value, list):
                    token_copies.append((container, field))
                elif field in _TEXT_FIELDS and isinstance(value, str):
                    groups.setdefault((*path, field), []).append((container, field))
    return [group for group in groups.values() if len(group) > 1], token_copies


def _iter_objects(value: Json, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Json]]]:
    """Yield (path, object) for each JSON object nested in `value`.

    A path includes the value of each `index` field, which distinguishes texts that are streamed in parallel.
    """
    if isinstance(value, list):
        for item in value:
            yield from _iter_objects(item, path)
    elif isinstance(value, dict):
        # At the top level of an event, `index` may count the events instead.
        path += (str(value["index"]),) if "index" in value and path[-1:] != ("data",) else ()
        yield path, value
        for field, item in value.items():
            if field not in _TOKEN_COPY_FIELDS:
                yield from _iter_objects(item, (*path, field))


def _join_fragments(group: list[_Location]) -> str:
    return "".join(container[field] for container, field in group)
