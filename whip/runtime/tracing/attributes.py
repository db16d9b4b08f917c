"""Span attributes that follow OpenTelemetry's GenAI semantic conventions. Other attributes have the prefix `whip.`."""

from urllib.parse import urlsplit

from whip.config.models import ModelSettings
from whip.history import events as ev
from whip.history.effects import MODEL_KINDS, EffectRequest, Outcome, Usage
from whip.history.http_calls import get_output_limit
from whip.history.ids import derive_child_run_id, parse_rule_name
from whip.history.model_exchanges import read_prompt, read_reply
from whip.history.run_state import Effect
from whip.schema.types import Json

type Attributes = dict[str, str | bool | int | float]

_OPERATIONS = {
    "tool.call": ("execute_tool", "gen_ai.tool.name"),
    "exec.command": ("execute_tool", "gen_ai.tool.name"),
    "agent.tell": ("invoke_agent", "gen_ai.agent.name"),
    "workflow.invoke": ("invoke_workflow", "gen_ai.workflow.name"),
}
_CAPTURED_OPERATIONS = {"embeddings": "embeddings", "gemini": "generate_content"}
_FINISH_REASONS = {"refusal": "content_filter", "truncated": "length", "invalid_output": "stop"}


def build_run_attributes(run_id: str, start: ev.RunStarted, version: str | None) -> Attributes:
    return _drop_none({
        "gen_ai.operation.name": "invoke_workflow",
        "gen_ai.workflow.name": start.workflow,
        "whip.run.id": run_id,
        "whip.run.mode": start.mode,
        "whip.version": version,
        "whip.scenario": start.origin.scenario if start.origin else None,
    })  # fmt: skip


def build_effect_attributes(run_id: str, effect: Effect, model: ModelSettings | None) -> tuple[str, Attributes]:
    """Return the span name of `effect` and the attributes that are known before it executes."""
    request = effect.request
    attributes = _drop_none({
        "whip.run.id": run_id,
        "whip.rule": parse_rule_name(effect.id),
        "whip.effect.id": effect.id,
        "whip.effect.kind": request.kind,
        "whip.child.id": derive_child_run_id(run_id, effect.id) if request.kind == "workflow.invoke" else None,
    })  # fmt: skip
    if model:
        name, model_attributes = build_model_attributes(request, model)
        return name, attributes | model_attributes
    if request.kind not in _OPERATIONS:
        return f"{request.kind} {request.target}".strip(), attributes
    operation, name = _OPERATIONS[request.kind]
    return f"{operation} {request.target}", attributes | {"gen_ai.operation.name": operation, name: request.target}


def build_model_attributes(request: EffectRequest, model: ModelSettings) -> tuple[str, Attributes]:
    """Return the span name and the attributes of the model call `request`, which `model` receives."""
    temperature, url = model.params.get("temperature"), urlsplit(model.url)
    attributes = _drop_none({
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": model.api,
        "gen_ai.request.model": model.model,
        "gen_ai.request.max_tokens": model.max_tokens,
        "gen_ai.request.temperature": float(temperature) if isinstance(temperature, int | float) else None,
        "gen_ai.output.type": "json" if request.shape and request.target != "prompt" else "text",
        "server.address": url.hostname,
        "server.port": url.port or {"http": 80, "https": 443}.get(url.scheme),
        "whip.function": request.target,
    })  # fmt: skip
    if request.kind == "model.call":  # Its parameters are in its body, and not in the model's settings.
        body = request.args["body"]
        parameters = {
            "gen_ai.operation.name": _CAPTURED_OPERATIONS.get(request.target, "chat"),
            "gen_ai.provider.name": "gcp.gemini" if request.target == "gemini" else model.api,
            "gen_ai.request.max_tokens": get_output_limit(body),
            "gen_ai.request.temperature": body.get("temperature"),
        }
        attributes = _drop_none({**attributes, "gen_ai.output.type": None, "whip.function": None, **parameters})
    return f"{attributes['gen_ai.operation.name']} {model.model}", attributes


def build_progress_attributes(effect: Effect, *, held: bool) -> Attributes:
    return _drop_none({
        "whip.effect.retries": effect.retries or None,
        "whip.effect.source": effect.source or None,
        "whip.effect.held": held or None,
    })  # fmt: skip


def build_usage_attributes(usage: Usage) -> Attributes:
    return _drop_none({
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
        "whip.spend": usage.spend,
    })  # fmt: skip


def build_request_content(request: EffectRequest) -> dict[str, Json]:
    if request.kind in ("agent.step", "model.call"):
        prompt = read_prompt(request)
        return {
            "gen_ai.system_instructions": _build_text_parts(prompt.system) or None,
            "gen_ai.input.messages": [_convert_message(message) for message in prompt.parse_items(0)],
        }
    if request.kind in ("schema.coerce", "agent.tell"):
        return {"gen_ai.input.messages": [{"role": "user", "parts": _build_text_parts(request.prompt)}]}
    return {"gen_ai.tool.call.arguments" if _is_tool(request) else "whip.effect.args": request.args or None}


def build_outcome_content(request: EffectRequest, outcome: Outcome) -> dict[str, Json]:
    if request.kind not in MODEL_KINDS:
        return {"gen_ai.tool.call.result" if _is_tool(request) else "whip.effect.value": outcome.value}
    response = {"content": outcome.failure.raw} if outcome.failure else read_reply(request, outcome)
    message = _convert_message({**response, "role": "assistant"})
    return {"gen_ai.output.messages": [{**message, "finish_reason": get_finish_reason(request, outcome)}]}


def get_finish_reason(request: EffectRequest, outcome: Outcome) -> str:
    if outcome.failure:
        return _FINISH_REASONS.get(outcome.failure.kind, "error")
    return "tool_call" if read_reply(request, outcome).get("calls") else "stop"


def _is_tool(request: EffectRequest) -> bool:
    return request.kind in ("tool.call", "exec.command")


def _convert_message(message: Json) -> dict[str, Json]:
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["id"], "response": message["content"]}]
    else:
        parts = _build_text_parts(message["content"]) + [
            {"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": call["args"]}
            for call in message.get("calls", ())
        ]
    return {"role": message["role"], "parts": parts}


def _build_text_parts(text: str | None) -> list[Json]:
    return [{"type": "text", "content": text}] if text else []


def _drop_none(attributes: dict[str, str | bool | int | float | None]) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}
