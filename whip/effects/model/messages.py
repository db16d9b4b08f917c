"""Builds an API-independent model request from an effect, and the effect's outcome from the response."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct

from whip.config.models import ModelSettings
from whip.effects.call import Call
from whip.effects.model.json_schema import AnswerSchema, build_answer_schema, build_parameters_schema, parse_answer
from whip.effects.model.reasoning import drop_outdated_reasoning, strip_reasoning
from whip.effects.model.response import ModelResponse
from whip.history.effects import Failure, Outcome, Usage
from whip.loader.dependencies.keys import build_served_model_reads
from whip.program.spec import Tool
from whip.schema.types import STRING, Json
from whip.schema.validation import InvalidValueError, format_type, render_value


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    parameters: Json


class ModelRequest(Struct, frozen=True):
    system: str
    messages: list[Json]  # As in an `agent.step` request.
    tools: list[ToolSpec]
    answer_schema: AnswerSchema | None  # None requests free text.
    digest: str = ""  # Identifies the prefix to which the response's signed reasoning is bound.


def build_model_request(
    model: ModelSettings, call: Call, tools: Sequence[Tool], docs: Mapping[str, str | None]
) -> ModelRequest:
    request = call.request
    answer_schema = None if call.returns in (None, STRING) else build_answer_schema(call.returns)
    if request.kind == "agent.step":
        system = _join_paragraphs(
            request.args.get("instructions", ""), _format_schema_instruction(answer_schema, "Give your final answer as")
        )
        specs = [_build_tool_spec(tool, docs.get(tool.name) or "") for tool in tools]
        messages, digest = drop_outdated_reasoning((model.model, system, specs), request.args["messages"])
        return ModelRequest(system, messages, specs, answer_schema, digest)
    instruction = (
        ""
        if answer_schema and _describes_schema(request.prompt, answer_schema)
        else _format_schema_instruction(answer_schema, "Answer with")
    )
    return ModelRequest(
        "", [{"role": "user", "content": _join_paragraphs(request.prompt, instruction)}], [], answer_schema
    )


def get_wire_name(tool: str) -> str:
    """Return the name `tool` with dots replaced. A pattern's tools have dotted names, which neither API allows."""
    return tool.replace(".", "-")


def _describes_schema(prompt: str, answer_schema: AnswerSchema) -> bool:
    """Return whether `prompt` already describes `answer_schema`, for example through `{{ ctx.output_format }}`."""
    return answer_schema.is_plain and "JSON" in prompt and all(term in prompt for term in answer_schema.terms)


def _format_schema_instruction(answer_schema: AnswerSchema | None, prefix: str) -> str:
    """Describe `answer_schema` for a prompt. A local server enforces a schema but does not show it to the model."""
    return f"{prefix} JSON alone, in this form:\n{answer_schema.prompt_notation}" if answer_schema else ""


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _build_tool_spec(tool: Tool, doc: str) -> ToolSpec:
    params = ", ".join(f"{name} {format_type(type)}" for name, type in tool.params.items())
    returns = f" -> {format_type(tool.returns)}" if tool.returns else ""
    description = _join_paragraphs(doc, f"{tool.name}({params}){returns}")
    return ToolSpec(get_wire_name(tool.name), description, build_parameters_schema(tool.params))


def build_outcome(
    request: ModelRequest, response: ModelResponse, usage: Usage, call: Call, model: ModelSettings
) -> Outcome:
    reads = build_served_model_reads(model.model, response.served_model)
    if response.status != "done":
        failure = Failure(response.status, _format_failure(response, model), raw=response.text)
        return Outcome(failure=failure, usage=usage, reads=reads)
    try:
        is_agent_step = call.request.kind == "agent.step"
        value = _build_agent_step(response, call, request.digest) if is_agent_step else _parse_value(response, call)
    except InvalidValueError as error:
        reason = f"the model's answer is not a valid {format_type(call.returns or STRING)}: {error.message}"
        return Outcome(failure=Failure("invalid_output", reason, raw=response.text), usage=usage, reads=reads)
    return Outcome(value, usage=usage, reads=reads)


def _format_failure(response: ModelResponse, model: ModelSettings) -> str:
    if response.status == "truncated":
        limit = f"`max_tokens` ({model.max_tokens} in {model.label}) or the end of its context"
        return f"the model's answer was cut off at {limit}"
    return f"the model {'refused' if response.status == 'refusal' else 'gave no usable answer'}: {response.explanation}"


def _parse_value(response: ModelResponse, call: Call) -> Json:
    text = response.text and strip_reasoning(response.text)
    if text is None or (response.text and not text):
        raise InvalidValueError(f"the response contains {'only reasoning' if response.text else 'no text'}")
    return text if call.returns in (None, STRING) else parse_answer(text, call.returns)


def _build_agent_step(response: ModelResponse, call: Call, request_digest: str) -> Json:
    value = None if response.calls else _parse_value(response, call)
    step = {
        "content": strip_reasoning(response.text or "") or "",
        "calls": _normalize_tool_calls(response.calls, call.request.args),
        "value": None if call.returns is None else value,
    }
    return {**step, "echo": {**response.echo, "prefix": request_digest}} if response.echo and response.calls else step


def _normalize_tool_calls(calls: list[Json], request_args: dict[str, Json]) -> list[Json]:
    """Give each of `calls` a unique id, its declared name and decoded arguments. Some servers omit or repeat ids."""
    names = {get_wire_name(name): name for name in request_args.get("tools", ())}
    used_ids = {call["id"] for message in request_args["messages"] for call in message.get("calls", ())}
    unique = []
    for index, call in enumerate(calls):
        id = call["id"]
        while not id or id in used_ids:
            id = f"call_{len(request_args['messages'])}_{index}"
            index += len(calls)
        used_ids.add(id)
        unique.append(
            {"id": id, "name": names.get(call["name"], call["name"]), "args": _decode_arguments(call["args"])}
        )
    return unique


def _decode_arguments(arguments: Json) -> Json:
    """Decode `arguments` as an object. If that fails, return the text, which is reported to the model as an error."""
    if isinstance(arguments, dict):
        return arguments
    text = "" if arguments is None else render_value(arguments)
    try:
        return msgspec.json.decode(text.strip() or "{}", type=dict)
    except msgspec.DecodeError, RecursionError:
        return text
