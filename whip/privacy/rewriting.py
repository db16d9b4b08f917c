"""Visits and rewrites the data of a recording. It works on the events' JSON, so it covers every front end."""

import re
from collections.abc import Callable, Iterator

import msgspec
from msgspec.structs import replace

from whip.history import events as ev
from whip.history.ids import (
    compute_input_hash,
    compute_short_hash,
    derive_child_run_id,
    encode_canonical,
    hash_request_content,
)
from whip.history.shared_values import ValueInterner
from whip.pins.model import RecordedLog, Recording
from whip.privacy.fragments import rewrite_fragmented_texts
from whip.schema.types import Json

type FieldPath = tuple[str, ...]

# The fields of an event or a request that the runtime or the program's source supplies. Any other field is data.
_STRUCTURAL_FIELDS = frozenset({
    "type", "run", "parent", "workflow", "edition", "mode", "seed", "changed_to", "cause", "kind", "name", "rule",
    "firing", "after", "waits", "handles", "fact", "mark", "code", "about", "effect", "milestone", "due", "deadline",
    "attempt", "usage", "source", "answer", "place", "target", "provider", "shape", "started_at", "ended_at",
})  # fmt: skip
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z0-9_]*")
_SHORT_HASH = re.compile(r"(?<![0-9a-f])[0-9a-f]{16}(?![0-9a-f])")


def map_data(value: Json, path: FieldPath, convert: Callable[[FieldPath, str], str]) -> Json:
    """Return `value` with `convert` applied to each string, number and key. A path has no list indexes."""
    if isinstance(value, str):
        return convert(path, value)
    if isinstance(value, dict):
        return {
            name if _FIELD_NAME.fullmatch(name) else convert(path, name): map_data(item, (*path, name), convert)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_data(item, path, convert) for item in value]
    if type(value) in (int, float) and "e" not in (text := repr(value)):
        return type(value)(convert(path, text))
    return value


def map_event_data(fields: dict[str, Json], convert: Callable[[FieldPath, str], str]) -> dict[str, Json]:
    """Return `fields`, the JSON of an event or a request, with `convert` applied to its user data by `map_data`.

    The paths of arguments and values start with the event's `target` or `name`.
    """
    subject = fields.get("target") or fields.get("name")
    path = (subject,) if isinstance(subject, str) and subject else ()
    mapped: dict[str, Json] = {}
    for name, value in fields.items():
        if name == "target" and fields.get("kind") == "http.request":  # The path of a URL can hold data.
            mapped[name] = convert(("url",), value)
        elif name in _STRUCTURAL_FIELDS:
            mapped[name] = value
        elif name in ("request", "outcome"):
            mapped[name] = map_event_data(value, convert)
        elif name in ("items", "calls"):
            mapped[name] = [map_event_data(item, convert) for item in value]
        else:
            mapped[name] = map_data(value, path if path and name in ("value", "args", "data") else (name,), convert)
    return mapped


def iter_events(log: RecordedLog) -> Iterator[ev.Event]:
    """Yield the events of `log` and of its descendants."""
    for commit in log.iter_commits():
        yield from commit.events


def rewrite_recording(recording: Recording, replace_text: Callable[[str], str], run: str) -> Recording:
    """Return a copy of `recording` with `replace_text` applied to its data and with `run` as its run id.

    Ids and the input hash are derived again: the hash of a real value could be reversed by trying every value.
    """
    new_hashes = {recording.run.removeprefix("ins_"): run.removeprefix("ins_")}
    interner = ValueInterner()

    def replace_ids(text: str) -> str:
        return _SHORT_HASH.sub(lambda match: new_hashes.get(match[0], match[0]), text)

    def rewrite_event(event: ev.Event) -> ev.Event:
        event = rewrite_fragmented_texts(event, replace_text)
        fields = map_event_data(msgspec.to_builtins(event), lambda _, text: replace_text(text))
        return msgspec.json.decode(replace_ids(msgspec.json.encode(fields).decode()), type=type(event))

    def rewrite_log(log: RecordedLog, old_run: str) -> RecordedLog:
        commits = []
        for commit in log.commits:
            events = []
            for event in commit.events:
                new_event = rewrite_event(event)
                if type(event) is ev.FactRecorded and type(new_event) is ev.FactRecorded:
                    content = encode_canonical((new_event.name, new_event.value))
                    new_hashes[event.fact.partition(".")[0]] = compute_short_hash(content)
                    new_event = replace(new_event, fact=replace_ids(event.fact))
                elif type(event) is ev.EffectRequested and type(new_event) is ev.EffectRequested:
                    new_hashes[hash_request_content(event.request)] = hash_request_content(new_event.request)
                    new_event = replace(new_event, effect=replace_ids(event.effect))
                    old_child = derive_child_run_id(old_run, event.effect)
                    new_child = derive_child_run_id(replace_ids(old_run), new_event.effect)
                    new_hashes[old_child.removeprefix("ins_")] = new_child.removeprefix("ins_")
                events.append(interner.intern_event(new_event))
            commits.append(ev.Commit(commit.at, events))
        children = {
            replace_ids(effect): rewrite_log(child, derive_child_run_id(old_run, effect))
            for effect, child in log.children.items()
        }
        return RecordedLog(commits, children)

    rewritten = replace(recording, run=run, log=rewrite_log(recording.log, recording.run))
    return replace(rewritten, input_hash=compute_input_hash(rewritten.input))
