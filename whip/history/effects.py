"""Request and outcome types of effects."""

from typing import Literal

from msgspec import Struct

from whip.schema.types import Json
from whip.schema.validation import render_value

type EffectKind = Literal[
    "tool.call",
    "exec.command",
    "schema.coerce",
    "agent.step",
    "signal.emit",
    "timer.wait",
    "signal.wait",
    "workflow.invoke",
    "agent.tell",
    "each",
    "model.call",
    "http.request",
]
MODEL_KINDS = frozenset({"schema.coerce", "agent.step", "model.call"})
PERFORMED_KINDS = MODEL_KINDS | {"tool.call", "exec.command", "signal.emit", "http.request"}
"""Effect kinds that are executed outside the run. The executor and the driver complete the other kinds themselves."""


CONTEXT_TAG = "context"
"""Marks what a framework's tool changed in its context: `types` is [tag, the value's types, data, the data's types],
and a failure has [data, the data's types] under this key of its `fields`."""


class EffectRequest(Struct, frozen=True, omit_defaults=True, gc=False):
    """The request of an effect. Equal requests are interchangeable.

    kind             target              args
    tool.call        the tool            its arguments
    exec.command     the command         argv, and stdin and each if given
    schema.coerce    function, or        its arguments; the text sent is `prompt`
                     decide or prompt
    agent.step       the agent           instructions, tools (names) and messages; see `rule_engine.composite_effects`
    signal.emit      the signal          to, data
    timer.wait                           after or until
    signal.wait      the signal
    workflow.invoke  the workflow        its input
    agent.tell       the agent           the text sent is `prompt`
    each                                 limit; the requests are `items`
    model.call       the API             url and body; see `http_calls`
    http.request     the method and URL  query, headers and content; see `http_calls`
    """

    kind: EffectKind
    target: str = ""
    args: dict[str, Json] = {}
    prompt: str = ""
    provider: str = ""
    shape: str = ""
    """The digest of the result type; empty if the result is untyped."""
    items: tuple[EffectRequest, ...] = ()


class Usage(Struct, frozen=True, omit_defaults=True, gc=False):
    """Token counts and cost of a call. None means unknown, not zero."""

    model: str = ""
    input_tokens: int | None = None  # Includes cached tokens.
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    spend: float | None = None  # US dollars.
    priced_by: str = ""
    fixture: bool = False
    calls: int = 1  # A tool can report several model calls.


class Failure(Struct, frozen=True, omit_defaults=True, gc=False):
    """The error of a failed effect.

    `kind` is one of: tool_error, nonzero_exit, not_allowed, invalid_output, refusal, truncated, bad_request,
    outage, max_turns, child_failed, undeliverable, timeout, cancelled.
    """

    kind: str
    reason: str
    error_class: str | None = None
    exit_code: int | None = None
    http_status: int | None = None
    raw: str | None = None  # The invalid output of a model or command.
    fields: dict[str, Json] = {}  # The failure fields of a child run.


class Outcome(Struct, frozen=True, omit_defaults=True, gc=False):
    """The result of an effect: a `failure` if set, otherwise a `value`, which may be null."""

    value: Json = None
    failure: Failure | None = None
    usage: Usage | None = None
    reads: dict[str, str] = {}
    """Hashes of the project files that the effect read, by relative path."""
    types: Json = None
    """Describes the Python types in `value`, so that a Python workflow gets them back."""
    calls: tuple[NestedCall, ...] = ()
    """The model calls that a tool made. `usage` includes theirs."""


class NestedCall(Struct, frozen=True, gc=False):
    """A `model.call` inside a tool."""

    request: EffectRequest
    outcome: Outcome
    started_at: int = 0  # Microseconds since the epoch.
    ended_at: int = 0


def describe_model_call(model_id: str, args: dict[str, Json]) -> str:
    """Return a phrase such as "model call of gpt-5 (3 messages)" for a `model.call` with `args`."""
    body = args.get("body") or {}
    messages = body.get("messages") or body.get("contents") or body.get("input")
    count = len(messages) if isinstance(messages, list) else 1
    return f"model call of {model_id} ({count} message{'s' * (count != 1)})"


def describe_request(request: EffectRequest, max_length: int = 40) -> str:
    """Format `request` as a call, such as `send(id "T-1")`, truncating each value to `max_length` characters."""

    def format_value(value: object) -> str:
        text = render_value([value])[1:-1]
        return text if len(text) <= max_length else f"{text[: max_length - 2]}…{text[-1]}"

    if request.kind == "model.call":
        return describe_model_call(request.provider, request.args)
    if request.kind == "exec.command":
        return f"exec {format_value(' '.join(request.args['argv']))}"
    args = ", ".join(f"{name} {format_value(value)}" for name, value in request.args.items())
    return f"{'emit signal ' * (request.kind == 'signal.emit')}{request.target or request.kind}({args})"
