"""Computes input keys. Pins with the same key are one distinct input, and count once toward any verdict.

A key hashes the data that entered a run: its input, its signals and the results of its lookups, with text normalized
and identifiers omitted. Model responses and decisions are excluded, so that resampling cannot split an input.
Where a value is ambiguous it is omitted: merging two inputs loses evidence, but splitting one certifies falsely.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

from msgspec import Struct

from whip.history import events as ev
from whip.history.effects import EffectRequest
from whip.history.ids import compute_input_hash
from whip.pins.model import RecordedLog, Recording
from whip.schema.types import Json

_IDENTIFIER_NAME = re.compile(
    r"(.*_)?(ids?|uuid|guid|uid|ref|timestamp)|.*_(at|no|number)|(idempotency|request)_key|ts|pk"
)
_IDENTIFIER_VALUE = re.compile(
    r"[a-z]+[-_#][\w-]*\d[\w-]*|#\d+|[\da-f]{8}[\da-f-]{8,}|\d{4}-\d\d-\d\dt\d\d:\d\d[\d:.+z-]*"
)
"""Matches `t-17`, `#17`, a UUID or hash, and an ISO 8601 time."""
_TOKEN = re.compile(r"\w+(?:[-#]\w+)*")


class InputKeys(Struct, frozen=True, gc=False):
    """Three hashes that identify a recording's input. Recordings that share any of them count as the same input."""

    content: str
    """Omits identifiers. Equal to the input's hash if normalization changes nothing and no other data entered."""
    exact: str
    """Covers the input and signals with their identifiers, so a lookup whose result varies cannot split an input."""
    run: str
    """Covers the run id, so a conversation that is pinned after each turn is one input."""


def compute_input_keys(recording: Recording) -> InputKeys:
    signals = [
        [event.name, event.data]
        for commit in recording.log.commits
        for event in commit.events
        if type(event) is ev.SignalReceived
    ]
    received = _normalize_value([recording.input, *signals])
    texts = {value for value in _iter_scalars(received) if " " in value}
    identifiers = set[str]()
    content = _remove_identifiers(received, identifiers, by_format=bool(texts))
    lookups = set[str]()
    for request, value in _iter_results(recording.log, recording.cut_seq) if identifiers else ():
        arguments = set(_iter_scalars(_normalize_value(request.args)))
        # A call that receives the text may be a classifier or a model client, whose result is a decision.
        if _contains_identifier(arguments, identifiers) and not any(
            text in argument for text in texts for argument in arguments
        ):
            result = _remove_identifiers(_normalize_value(value), identifiers, by_format=bool(texts))
            lookups.add(compute_input_hash(_mask_identifiers(result, identifiers)))
    # A number in the input that equals an identifier is a coincidence, whereas in a lookup's result it is an echo.
    content = _mask_identifiers(content, {identifier for identifier in identifiers if not identifier.isdigit()})
    if not lookups and not any(_iter_scalars(content)):
        content = received  # The identifiers are all that the program received.
    content += sorted(lookups)
    return InputKeys(
        compute_input_hash(content if len(content) > 1 else content[0]),
        compute_input_hash(received),
        compute_input_hash([recording.run, recording.input_hash]),
    )


def merge_input_keys(recordings: Sequence[InputKeys]) -> list[str]:
    """Return one key for each of `recordings`, which is equal for all that share a hash, directly or transitively.

    The key is the smallest `content` hash in the group.
    """
    parents: dict[str, str] = {}

    def find_root(key: str) -> str:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)
            key = parent
        return key

    first_contents: dict[str, str] = {}
    for keys in recordings:
        for shared in (keys.exact, keys.run):
            smaller, larger = sorted(map(find_root, (first_contents.setdefault(shared, keys.content), keys.content)))
            if smaller != larger:
                parents[larger] = smaller
    return [find_root(keys.content) for keys in recordings]


def _iter_results(log: RecordedLog, cut_seq: float) -> Iterator[tuple[EffectRequest, Json]]:
    """Yield the request and result of each tool call or command that used no model, except outward ones after the cut.

    The result of an outward call is usually a receipt, which differs on every call.
    """
    requests: dict[str, EffectRequest] = {}
    seq = 0
    for commit in log.commits:
        seq += len(commit.events)
        for event in commit.events:
            if type(event) is ev.EffectRequested:
                if event.request.kind in ("tool.call", "exec.command") and (not event.outward or seq <= cut_seq):
                    requests[event.effect] = event.request
                elif child := log.children.get(event.effect):
                    yield from _iter_results(child, float("inf") if seq <= cut_seq else 0)
            elif type(event) is ev.EffectCompleted and event.effect in requests and event.usage is None:
                yield requests[event.effect], event.value


def _normalize_value(value: Json) -> Json:
    """Return `value` with the case, whitespace and Unicode form of its strings normalized."""
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFKC", value).casefold().split())
    if isinstance(value, dict):
        return {name: _normalize_value(item) for name, item in value.items()}
    return [_normalize_value(item) for item in value] if isinstance(value, list) else value


def _iter_scalars(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_scalars(item)
    elif value is not None:
        yield str(value)


@lru_cache(maxsize=4096)
def _is_identifier_name(name: str) -> bool:
    return bool(_IDENTIFIER_NAME.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", name).lower()))


def _remove_identifiers(value: Json, identifiers: set[str], *, by_format: bool, name: str = "") -> Json:
    """Return `value` with null for each identifier, and add them to `identifiers`. `name` is the field of `value`.

    An identifier is recognised by the name of its field or, if `by_format`, by the format of its value.
    """
    if isinstance(value, dict):
        return {
            key: _remove_identifiers(item, identifiers, by_format=by_format, name=key) for key, item in value.items()
        }
    if isinstance(value, list):
        return [_remove_identifiers(item, identifiers, by_format=by_format, name=name) for item in value]
    if value is not None and (
        _is_identifier_name(name) or (by_format and isinstance(value, str) and _IDENTIFIER_VALUE.fullmatch(value))
    ):
        identifiers.add(str(value))
        return None
    return value


def _contains_identifier(arguments: set[str], identifiers: set[str]) -> bool:
    return any(not identifiers.isdisjoint((argument, *_TOKEN.findall(argument))) for argument in arguments)


def _mask_identifiers(value: Json, identifiers: set[str]) -> Json:
    """Return `value` without the occurrences of `identifiers`, whether as whole values or as words of a string."""
    if not identifiers:
        return value
    if isinstance(value, dict):
        return {name: _mask_identifiers(item, identifiers) for name, item in value.items()}
    if isinstance(value, list):
        return [_mask_identifiers(item, identifiers) for item in value]
    if str(value) in identifiers:
        return None
    if isinstance(value, str):
        return _TOKEN.sub(lambda token: "" if token[0] in identifiers else token[0], value)
    return value
