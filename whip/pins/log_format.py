"""Writes and reads the `log` of a pin file: one event per line, each without what earlier events contain.

A run's events are numbered before its children's, and children by sorted key, which reformatting does not change.
So a child can copy from its parent, and the numbers of the pinned run are those of `whip log`.
"""

import msgspec
from msgspec import Struct

from whip.errors import WhipError
from whip.history.copies import COPIES_KEY, CommitCopies, InvalidCopyError, expand_commit, sum_copy_sizes
from whip.history.deduplication import EventDeduplicator
from whip.history.events import Event
from whip.pins.model import RecordedLog, Recording

MAX_COPIED_BYTES = 2 << 30


class _LogCopies(Struct):
    commits: list[CommitCopies]
    children: dict[str, _LogCopies] = {}

    def sum_sizes(self) -> int:
        return sum_copy_sizes(self.commits) + sum(child.sum_sizes() for child in self.children.values())


class _RecordingCopies(Struct):
    log: _LogCopies


class _PinCopies(Struct):
    recorded: _RecordingCopies


_decode_pin_copies = msgspec.json.Decoder(_PinCopies).decode


def format_log(recording: Recording) -> bytes:
    deduplicator, seq = EventDeduplicator(), 0

    def format_run(log: RecordedLog, indent: bytes) -> bytes:
        nonlocal seq
        inner, commits = indent + b"    ", []
        for commit in log.commits:
            events = deduplicator.encode_events(commit, seq)
            commits.append(b'{"at": %d, "events": [%s%s]}' % (commit.at, inner, (b"," + inner).join(events)))
            seq += len(events)
        text = b'{"commits": [%s  %s%s]' % (indent, (b"," + indent + b"  ").join(commits), indent)
        texts = {key: format_run(log.children[key], indent + b"  ") for key in sorted(log.children)}
        children = [b"%s  %s: %s" % (indent, msgspec.json.encode(key), texts[key]) for key in log.children]
        return text + (b', "children": {%s}}' % b",".join(children) if children else b"}")

    text = format_run(recording.log, b"\n    ")
    if COPIES_KEY in text and (excess := _describe_excess(msgspec.json.decode(text, type=_LogCopies))):
        raise WhipError(f"run {recording.run} is too large to pin: {excess}")
    return text


def expand_log(log: RecordedLog, pin_text: bytes) -> RecordedLog | None:
    """Return `log` with its deduplicated values restored from the earlier events that they refer to.

    `pin_text` is the pin file that `log` was decoded from. Return None if it has no such references.
    """
    if COPIES_KEY not in pin_text:
        return None
    copies, sources = _decode_pin_copies(pin_text).recorded.log, dict[int, Event]()
    if excess := _describe_excess(copies):
        raise InvalidCopyError(excess)

    def expand_run(log: RecordedLog, copies: _LogCopies) -> RecordedLog:
        commits = [
            expand_commit(commit, commit_copies, len(sources), sources, check_sizes=True)
            for commit, commit_copies in zip(log.commits, copies.commits, strict=True)
        ]
        children = {key: expand_run(log.children[key], copies.children[key]) for key in sorted(log.children)}
        return RecordedLog(commits, {key: children[key] for key in log.children})

    return expand_run(log, copies)


def _describe_excess(copies: _LogCopies) -> str | None:
    if (size := copies.sum_sizes()) > MAX_COPIED_BYTES:
        return f"its copies expand to {size:,} bytes, and the limit is {MAX_COPIED_BYTES:,}"
    return None
