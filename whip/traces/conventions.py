"""Interprets span attributes in the OpenTelemetry GenAI, OpenInference and Langfuse conventions."""

from whip.history.effects import Usage
from whip.history.messages import decode_embedded_json, get_first
from whip.schema.types import Json
from whip.traces.spans import Span

_KIND_KEYS = ("gen_ai.operation.name", "openinference.span.kind", "langfuse.observation.type")
_MODEL_KINDS = {"chat", "text_completion", "generate_content", "llm", "generation"}
_TOOL_KINDS = {"execute_tool", "tool"}
_INPUT_KEYS = (
    *("gen_ai.tool.call.arguments", "tool_arguments", "gen_ai.input.messages"),
    *("langfuse.observation.input", "input.value", "langfuse.trace.input"),
)
_OUTPUT_KEYS = (
    *("gen_ai.tool.call.result", "tool_response", "final_result", "gen_ai.output.messages"),
    *("langfuse.observation.output", "output.value", "langfuse.trace.output"),
)
_MODEL_KEYS = ("gen_ai.response.model", "gen_ai.request.model", "llm.model_name", "langfuse.observation.model.name")


def apply_conventions(span: Span) -> None:
    """Set the kind, input, output, tool name and usage of `span` from its attributes."""
    attributes = span.attributes
    kinds = {str(attributes.get(key)).lower() for key in _KIND_KEYS}
    span.input, span.output = get_first(attributes, *_INPUT_KEYS), get_first(attributes, *_OUTPUT_KEYS)
    if kinds & _MODEL_KINDS:
        span.kind, span.usage = "model", _build_usage(attributes)
        span.input = _unflatten_list(attributes, "llm.input_messages.") or span.input
        span.output = _unflatten_list(attributes, "llm.output_messages.") or span.output
    elif kinds & _TOOL_KINDS or "gen_ai.tool.name" in attributes:
        span.kind = "tool"
        span.name = str(get_first(attributes, "gen_ai.tool.name", "tool.name") or span.name)
        span.call_id = get_first(attributes, "gen_ai.tool.call.id", "tool.id")
    elif isinstance(messages := decode_embedded_json(attributes.get("pydantic_ai.all_messages")), list):
        span.input = messages


def _build_usage(attributes: dict[str, Json]) -> Usage:
    details = decode_embedded_json(attributes.get("langfuse.observation.usage_details"))
    counts = attributes | (details if isinstance(details, dict) else {})
    cost = get_first(decode_embedded_json(attributes.get("langfuse.observation.cost_details")), "total")
    cost = get_first(attributes, "operation.cost", "llm.cost.total") if cost is None else cost

    def get_count(*keys: str) -> int | None:
        count = get_first(counts, *keys)
        return int(count) if str(count).isdecimal() else None

    return Usage(
        str(get_first(attributes, *_MODEL_KEYS) or ""),
        get_count("gen_ai.usage.input_tokens", "llm.token_count.prompt", "prompt_tokens", "input_tokens", "input"),
        get_count(
            "gen_ai.usage.output_tokens", "llm.token_count.completion", "completion_tokens", "output_tokens", "output"
        ),
        get_count("gen_ai.usage.cache_read.input_tokens", "llm.token_count.prompt_details.cache_read") or 0,
        spend=float(cost) if type(cost) in (int, float) and 0 <= cost < float("inf") else None,
    )


def _unflatten_list(attributes: dict[str, Json], prefix: str) -> list[Json]:
    """Rebuild the list that OpenInference flattens to keys such as `PREFIX0.message.tool_calls.1.tool_call.id`."""
    tree: dict[str, Json] = {}
    for key, value in attributes.items():
        if key.startswith(prefix):
            *parents, name = key.removeprefix(prefix).split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[name] = value
    items = _restore_lists(tree)
    return items if isinstance(items, list) else []


def _restore_lists(node: Json) -> Json:
    if not isinstance(node, dict):
        return node
    if all(map(str.isdecimal, node)):
        items = (_restore_lists(node[index]) for index in sorted(node, key=int))
        # Each item has a single key that names its type, such as `message`.
        return [next(iter(item.values())) if isinstance(item, dict) and len(item) == 1 else item for item in items]
    return {name: _restore_lists(child) for name, child in node.items()}
