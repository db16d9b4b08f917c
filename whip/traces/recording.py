"""Builds a recording from a trace, with the events that whip would have logged for its model and tool calls."""

from contextlib import suppress

import msgspec

from whip.history import events as ev
from whip.history.effects import EffectRequest, Failure
from whip.history.ids import compute_input_hash
from whip.loader.program_loader import LoadedProgram
from whip.pins.capture import CapturedRun
from whip.pins.model import RecordedLog, Recording
from whip.python_workflow.functions import PythonTool
from whip.runtime.run_manager import generate_run_id
from whip.schema.types import ANY, Json, make_record_type
from whip.schema.validation import InvalidValueError, check_size, get_validator
from whip.traces.content import ModelCall, ToolCall, extract_content, split_arguments
from whip.traces.input_mapping import InputMapper, convert_value
from whip.traces.messages import OMITTED_MEDIA
from whip.traces.spans import Trace, UnusableTraceError

_FIRING = "trace@"
_validate_json = get_validator(ANY)


def get_trace_run_id(trace: Trace) -> str:
    return generate_run_id("trace", trace.id)


def build_recording(trace: Trace, loaded: LoadedProgram, mapper: InputMapper) -> CapturedRun:
    """Return `trace` as a recording of the workflow of `loaded`, without a mark. Raise `UnusableTraceError`."""
    content, workflow, run = extract_content(trace), loaded.workflow, get_trace_run_id(trace)
    inputs, warnings = mapper.build_input(trace, content), []
    if content.message and OMITTED_MEDIA in content.message:
        raise UnusableTraceError("its user message has an image, audio or a file, which a text input cannot hold")
    if content.history and not mapper.uses_history:
        warnings.append("the input lacks the earlier turns of its conversation; unpin, and pass --input NAME=history")

    calls: list[ModelCall | ToolCall] = [*content.model_calls, *content.tool_calls]
    timeline: list[tuple[int, ev.Event]] = []
    for number, call in enumerate(calls, 1):
        if isinstance(call, ModelCall):
            timeline += _build_model_events(f"{_FIRING}/model_{number}", call, workflow.name)
        else:
            timeline += _build_tool_events(f"{_FIRING}/tool_{number}", call, loaded)
    timeline.sort(key=lambda entry: entry[0])

    end: ev.Terminal
    if content.error is not None:
        end = ev.RunFailed("tool_error", content.error)
    else:
        name, output_type = next(iter(workflow.outputs.items())) if len(workflow.outputs) == 1 else ("result", ANY)
        end = ev.RunCompleted(name, convert_value(content.output, output_type))
        try:
            get_validator(output_type)(end.result)
        except InvalidValueError:
            warnings.append(f"the recorded output does not have the type of the result of `{workflow.name}`")
    times = [content.started_at, content.ended_at, *(time for time, _ in timeline)]
    started = ev.RunStarted(run, workflow.name, "", inputs, key=trace.id)
    commits = [ev.Commit(time, [event]) for time, event in ((min(times), started), *timeline, (max(times), end))]
    try:
        for commit in commits:
            check_size(_validate_json(msgspec.to_builtins(commit.events)))
    except InvalidValueError as error:
        raise UnusableTraceError(f"it has a value that cannot be recorded: {error.message}") from None
    summary = (run, workflow.name, loaded.source.path, None, compute_input_hash(inputs))
    return CapturedRun(Recording(*summary, "trace", None, 0, {}, RecordedLog(commits)), warnings)


def _build_model_events(effect: str, call: ModelCall, agent: str) -> list[tuple[int, ev.Event]]:
    span, response = call.span, call.response
    request = ev.EffectRequested(effect, EffectRequest("agent.step", agent, {"messages": call.request}))
    value = {
        "content": next((message["content"] for message in response if message["content"]), ""),
        "calls": [tool_call for message in response for tool_call in message.get("calls", ())],
    }
    outcome = (
        ev.EffectFailed(effect, Failure("bad_request", span.error), span.usage)
        if span.error
        else ev.EffectCompleted(effect, value, span.usage)
    )
    return [(span.started_at, request), (max(span.started_at, span.ended_at), outcome)]


def _build_tool_events(effect: str, call: ToolCall, loaded: LoadedProgram) -> list[tuple[int, ev.Event]]:
    tool = loaded.workflow.tools.get(call.name)
    positional, named = split_arguments(call.arguments)
    arguments: dict[str, Json] = dict(zip(tool.params if tool else (), positional, strict=False)) | named
    if tool:  # A regeneration's request has normalized arguments, and only an equal request gets the result.
        if isinstance(bound := loaded.tools.get((loaded.workflow.name, call.name)), PythonTool):
            arguments = bound.add_default_arguments(arguments)
        with suppress(InvalidValueError):
            arguments = get_validator(make_record_type(tool.params))(arguments)
    is_outward = loaded.is_outward(loaded.workflow.name, "tool.call", call.name)
    request = ev.EffectRequested(effect, EffectRequest("tool.call", call.name, arguments), is_outward)
    outcome = (
        ev.EffectFailed(effect, Failure("tool_error", call.error))
        if call.error
        else ev.EffectCompleted(effect, convert_value(call.result, (tool and tool.returns) or ANY))
    )
    return [(call.started_at, request), (max(call.started_at, call.ended_at), outcome)]
