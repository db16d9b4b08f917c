"""Extracts the input, the output and the tool results of a trace."""

from msgspec import Struct

from whip.history.messages import decode_embedded_json
from whip.schema.types import Json
from whip.traces.messages import Message, is_answer, parse_messages, split_last_turn
from whip.traces.spans import Span, Trace, UnusableTraceError, is_truncated_json


class ModelCall(Struct, frozen=True):
    span: Span
    request: list[Message]
    response: list[Message]


class ToolCall(Struct):
    name: str
    arguments: Json
    """The model's arguments, or else the input of the tool's span."""
    started_at: int
    ended_at: int
    result: Json = None
    error: str | None = None


class TraceContent(Struct, kw_only=True):
    entry: Span
    """The outermost span that has an input or an output."""
    message: str | None
    """The first user message of the trace's own turn."""
    history: list[Message]
    output: Json
    error: str | None
    started_at: int
    ended_at: int
    model_calls: list[ModelCall]
    tool_calls: list[ToolCall]


def extract_content(trace: Trace) -> TraceContent:
    levels = trace.list_levels()
    with_content = ([s for s in level if s.input is not None or s.output is not None] for level in levels)
    entries = next(filter(None, with_content), None)
    if entries is None:
        raise UnusableTraceError("no span has an input or an output; export traces with their content")
    # A missing parent is normal above an agent's span, since it may belong to the calling service.
    if any(span.parent_id and span.parent_id not in trace.spans and span.kind != "other" for span in entries):
        raise UnusableTraceError("its root span is missing, so it may be incomplete; import all of its files together")
    model_calls = [_build_model_call(span) for span in trace.list_spans("model")]
    entry, last = entries[0], max(entries, key=lambda span: span.ended_at)
    tool_spans = trace.list_spans("tool")
    for span in (entry, last, *tool_spans):
        if is_truncated_json(span.input) or is_truncated_json(span.output):
            raise UnusableTraceError(f"the content of the span `{span.name}` is truncated JSON")
    history, message = _find_user_message(entry, model_calls)
    output = _find_output(last, model_calls)
    errors = (span.error for span in (last, *levels[0]) if span.error)
    error = next(errors, None) if output is None else last.error
    if output is None and error is None:
        raise UnusableTraceError(f"it has no final output: its last span is `{last.name}`")
    return TraceContent(
        entry=entry,
        message=message,
        history=history,
        output=output,
        error=error,
        started_at=entry.started_at,
        ended_at=last.ended_at,
        model_calls=model_calls,
        tool_calls=_pair_tool_calls(model_calls, tool_spans),
    )


def _build_model_call(span: Span) -> ModelCall:
    response = parse_messages(span.output)
    if not response and span.output is not None and not is_truncated_json(span.output):
        response = [{"role": "assistant", "content": span.output}]
    request = parse_messages(span.input)
    if not request and isinstance(prompt := decode_embedded_json(span.input), str) and not is_truncated_json(prompt):
        request = [{"role": "user", "content": prompt}]
    return ModelCall(span, request, response)


def split_arguments(value: Json) -> tuple[list[Json], dict[str, Json]]:
    """Return the positional and the named arguments in the span input `value`."""
    value = decode_embedded_json(value)
    match value:
        case {"args": list(positional), "kwargs": dict(named), **rest} if not rest:
            return positional, named
        case dict():
            return [], value
    return [] if value is None else [value], {}


def _find_user_message(entry: Span, model_calls: list[ModelCall]) -> tuple[list[Message], str | None]:
    """Return the earlier turns of the conversation, and the user message that started the trace."""
    requests = (parse_messages(entry.input), *(call.request for call in model_calls))
    history, message = next((turn for turn in map(split_last_turn, requests) if turn[1] is not None), ([], None))
    positional, named = split_arguments(entry.input)
    match [*positional, *named.values()]:
        # The application may have put its argument into a prompt template, which a regeneration applies again.
        case [str(argument)] if entry.kind == "other" and argument and (message is None or argument in message):
            return history, argument
    return history, message


def _find_output(span: Span, model_calls: list[ModelCall]) -> Json:
    if span.kind == "tool":
        return None
    messages = parse_messages(span.output)
    if span.kind == "other" and span.output is not None and not (messages and is_answer(messages[-1])):
        return span.output
    if not messages and model_calls and not span.error:
        messages = model_calls[-1].response
    return messages[-1]["content"] if messages and is_answer(messages[-1]) else None


def _pair_tool_calls(model_calls: list[ModelCall], tool_spans: list[Span]) -> list[ToolCall]:
    """Return each tool call that has a result, from its span or else from the next request to the model."""
    requested = [
        (index, call)
        for index, model_call in enumerate(model_calls)
        for m in model_call.response
        for call in m.get("calls", ())
    ]
    unpaired = {span.id: span for span in tool_spans}
    spans: dict[int, Span] = {}
    for is_same_call in (_has_same_id, _has_same_arguments):
        for position, (_, call) in enumerate(requested):
            candidates = (span for span in unpaired.values() if span.name == call["name"] and is_same_call(span, call))
            if position not in spans and (span := next(candidates, None)):
                spans[position] = unpaired.pop(span.id)

    calls = [ToolCall(s.name, s.input, s.started_at, s.ended_at, s.output, s.error) for s in unpaired.values()]
    for position, (index, call) in enumerate(requested):
        later = (m for other in model_calls[index + 1 :] for m in reversed(other.request) if m["role"] == "tool")
        reply = next((message for message in later if call["id"] and message["id"] == call["id"]), None)
        content = reply["content"] if reply else None
        if tool := spans.get(position):
            result = content if tool.output is None else tool.output
            calls.append(ToolCall(tool.name, call["args"], tool.started_at, tool.ended_at, result, tool.error))
        elif reply:
            times = model_calls[index].span.ended_at, model_calls[index + 1].span.started_at
            calls.append(
                ToolCall(call["name"], call["args"], *times, content, str(content) if reply["error"] else None)
            )
    return sorted(calls, key=lambda call: call.started_at)


def _has_same_id(span: Span, call: Json) -> bool:
    return bool(span.call_id and span.call_id == call["id"])


def _has_same_arguments(span: Span, call: Json) -> bool:
    """Return whether no argument of `span` differs from that of the model's `call`. A tool may have more of them."""
    (positional, named), requested = split_arguments(span.input), split_arguments(call["args"])[1]
    remaining = [value for name, value in requested.items() if name not in named]
    has_same_values = all(named.get(name, value) == value for name, value in requested.items())
    return has_same_values and (not positional or all(value in positional for value in remaining))
