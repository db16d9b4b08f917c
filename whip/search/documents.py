"""Extracts the searchable content of a run from its events.

The output of this module is stored in `search_documents`. A change to it must empty that table.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from unicodedata import normalize

from whip.datasets.labels import format_label_key
from whip.history import events as ev
from whip.history.conversation import count_common_items
from whip.history.effects import MODEL_KINDS, EffectRequest, Outcome
from whip.history.ids import compute_short_hash
from whip.history.messages import list_media, list_parts, list_texts
from whip.history.model_exchanges import read_prompt, read_reply
from whip.schema.types import Json
from whip.schema.validation import render_value

INPUT, RESULT = "input", "result"
# These parts of a model request are the same in every run of a program, so they would match every run or none.
_STATIC_ARGUMENTS = frozenset({"instructions", "system", "tools", "signatures"})
_STATIC_ROLES = ("system", "developer")
_STRAIGHT_QUOTES = str.maketrans("‘’ʼ“”„", "'''\"\"\"")


def get_input_and_result(commits: list[ev.Commit]) -> tuple[dict[str, Json], Json]:
    """Return the input and the result of the run that logged `commits`. An unfinished run's result is None."""
    started = commits[0].events[0] if commits else None
    results = (e.result for commit in reversed(commits) for e in commit.events if type(e) is ev.RunCompleted)
    return started.input if isinstance(started, ev.RunStarted) else {}, next(results, None)


def normalize_text(text: str) -> str:
    """Return `text` without differences of case, Unicode form, quotation marks and whitespace, on one line."""
    text = text if text.isascii() else normalize("NFKC", text).translate(_STRAIGHT_QUOTES)
    return " ".join(text.casefold().replace("\0", " ").encode(errors="replace").decode().split())


def build_text(commits: Iterable[ev.Commit]) -> str:
    """Return each distinct value of the inputs, results, signals and messages in `commits`, one per line."""
    values: list[Json] = []
    requests: dict[str, EffectRequest] = {}
    captured = _CapturedMessages()
    for commit in commits:
        for event in commit.events:
            for call in getattr(event, "calls", ()):
                values += captured.iter_prompt_values(call.request)
                values += () if call.outcome.failure else _iter_message_values(read_reply(call.request, call.outcome))
            match event:
                case ev.EffectRequested(request=request) if request.kind == "model.call":
                    requests[event.effect] = request
                    values += captured.iter_prompt_values(request)
                case ev.EffectRequested(request=request) if request.kind == "tool.call":
                    requests[event.effect] = request
                    values += request.target, request.args
                case ev.EffectRequested(request=request) if request.kind in MODEL_KINDS:
                    requests[event.effect] = request
                    values.append(request.prompt)
                    values += _iter_dynamic_arguments(request.args)
                case ev.EffectRequested(request=request) if request.kind == "signal.emit":
                    values += request.target, request.args
                case ev.EffectCompleted() if (answered := requests.get(event.effect)) and answered.kind == "model.call":
                    values += _iter_message_values(read_reply(answered, Outcome(event.value)))
                case ev.EffectCompleted() if event.effect in requests:
                    values.append(event.value)
                case ev.EffectFailed() if event.effect in requests:
                    values.append(event.failure.reason)
                case ev.RunStarted():
                    values += event.input, event.key
                case ev.RunCompleted():
                    values.append(event.result)
                case ev.RunFailed():
                    values += event.reason, event.error
                case ev.SignalReceived():
                    values += event.name, event.data
    texts, visited = dict[str, None](), set[int]()
    for value in values:  # The loop appends to the list.
        if isinstance(value, dict | list):
            if id(value) not in visited:  # Each request of a conversation shares its messages with the one before.
                visited.add(id(value))
                values += value.values() if isinstance(value, dict) else value
        elif value is not None:
            texts[render_value(value)] = None
    return "\n".join(map(normalize_text, texts))


class _CapturedMessages:
    """Reads the messages of captured requests, without their URLs, settings, tool definitions and media."""

    def __init__(self) -> None:
        self._previous_items: list[Json] = []

    def iter_prompt_values(self, request: EffectRequest) -> Iterator[Json]:
        prompt = read_prompt(request)
        for message in prompt.parse_items(count_common_items(self._previous_items, prompt.items)):
            if message["role"] != "system":
                yield from _iter_message_values(message)
        self._previous_items = prompt.items


def _iter_message_values(message: dict[str, Json]) -> Iterator[Json]:
    parts = list_parts(content := message["content"])
    yield list_texts(parts) if list_media(parts) else content
    for call in message.get("calls", ()):
        yield from (call["name"], call["args"])


def _iter_dynamic_arguments(arguments: dict[str, Json]) -> Iterator[Json]:
    for name, value in arguments.items():
        if name not in _STATIC_ARGUMENTS:
            for item in value if isinstance(value, list) else [value]:
                if not (isinstance(item, dict) and item.get("role") in _STATIC_ROLES):
                    yield item


def iter_fields(value: Json, path: str) -> Iterator[tuple[str, Json]]:
    """Yield (dotted path, scalar) for each scalar in `value`, below `path`. List items have the path of their list."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from iter_fields(item, f"{path}.{name}")
    elif isinstance(value, list):
        for item in value or [None]:
            yield from iter_fields(item, path)
    else:
        yield path, value


def build_field_tokens(inputs: dict[str, Json], result: Json) -> str:
    """Return the concatenated search tokens (path hash + value hash) of the fields of `inputs` and `result`.

    A field `input.NAME.FIELD` is also indexed as `input.FIELD`.
    """
    tokens = [hash_path(path) + hash_value(value) for path, value in iter_fields(result, RESULT)]
    for name, input_value in inputs.items():
        for path, value in iter_fields(input_value, ""):
            value_hash = hash_value(value)
            tokens.append(hash_path(f"{INPUT}.{name}{path}") + value_hash)
            if path or len(inputs) == 1:
                tokens.append(hash_path(INPUT + path) + value_hash)
    return "".join(dict.fromkeys(tokens))


def list_path_tokens(path: str) -> list[str]:
    """Return the path hashes that start the search tokens of the field `path`, whose leading `input.` is optional."""
    is_qualified = path.partition(".")[0] in (INPUT, RESULT)
    return [hash_path(f"{INPUT}.{path}"), *[hash_path(path)] * is_qualified]


@lru_cache(maxsize=4096)
def hash_path(path: str) -> str:
    return " " + compute_short_hash(path.encode(errors="replace"))[:8]


def hash_value(value: Json) -> str:
    return compute_short_hash(format_label_key(value).encode(errors="replace"))
