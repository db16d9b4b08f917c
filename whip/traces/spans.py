"""The spans of a trace, independent of its file format and its attribute conventions."""

from typing import Literal

from msgspec import Struct

from whip.history.effects import Usage
from whip.history.messages import decode_embedded_json
from whip.schema.types import Json


class UnusableTraceError(Exception):
    """A trace cannot become a pin. The message is the reason."""


class Span(Struct, kw_only=True):
    """One span of an imported trace. Times are microseconds since the epoch.

    `input` and `output` are as exported, so they may be JSON in a string.
    """

    id: str
    parent_id: str
    name: str
    started_at: int
    ended_at: int
    error: str | None = None
    kind: Literal["model", "tool", "other"] = "other"
    input: Json = None
    output: Json = None
    call_id: str | None = None
    """The id that the model gave the call, if this is a tool span."""
    usage: Usage | None = None
    attributes: dict[str, Json] = {}


class Trace(Struct):
    id: str
    location: str
    """The file and line of the trace's first span."""
    spans: dict[str, Span] = {}

    def list_levels(self) -> list[list[Span]]:
        """Return the spans by depth, outermost first, each level by start time. A span with no parent has depth 0."""
        children: dict[str | None, list[Span]] = {}
        for span in self.spans.values():
            children.setdefault(span.parent_id if span.parent_id in self.spans else None, []).append(span)
        levels, level = [], children.get(None, [])
        while level:
            levels.append(sorted(level, key=lambda span: (span.started_at, span.id)))
            level = [child for span in level for child in children.get(span.id, ())]
        return levels

    def list_spans(self, kind: str) -> list[Span]:
        """Return the spans of `kind` by start time, without those that only wrap another span of the same call."""
        spans = [span for span in self.spans.values() if span.kind == kind]
        wrappers = {(span.parent_id, kind == "tool" and span.name) for span in spans}
        innermost = (span for span in spans if (span.id, kind == "tool" and span.name) not in wrappers)
        return sorted(innermost, key=lambda span: (span.started_at, span.id))


def is_truncated_json(value: Json) -> bool:
    """Return whether `value` starts as a JSON object and is not valid JSON, as after an attribute length limit."""
    return isinstance(value, str) and value.startswith(('{"', '[{"')) and decode_embedded_json(value) is value
