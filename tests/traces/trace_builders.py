"""Builds one support conversation in each trace format: the agent looks an order up, refunds it and answers."""

import json

START_NANOS = 1_800_000_000_000_000_000
LOOKUP_RESULT = {"status": "delivered", "cents": 4900}


def build_question(order):
    return f"Refund order {order}, please."


def build_turn(order):
    """Return the messages of one turn, in the Chat Completions format."""

    def build_exchange(tool, result):
        function = {"name": tool, "arguments": json.dumps({"order": order})}
        call = {"id": f"{tool}-{order}", "type": "function", "function": function}
        return [
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]

    return [
        {"role": "user", "content": build_question(order)},
        *build_exchange("lookup", json.dumps(LOOKUP_RESULT)),
        *build_exchange("refund", f"receipt R-{order}"),
        {"role": "assistant", "content": f"Refunded {order}"},
    ]


def convert_to_parts(message):
    if message["role"] == "tool":
        part = {"type": "tool_call_response", "id": message["tool_call_id"], "response": message["content"]}
    elif calls := message.get("tool_calls"):
        part = {"type": "tool_call", "id": calls[0]["id"], **calls[0]["function"]}
    else:
        part = {"type": "text", "content": message["content"]}
    return {"role": message["role"], "parts": [part]}


def flatten_messages(prefix, messages):
    attributes = {}
    for index, message in enumerate(messages):
        key = f"{prefix}.{index}.message"
        attributes |= {f"{key}.{name}": value for name, value in message.items() if isinstance(value, str)}
        for call in message.get("tool_calls", ()):
            attributes[f"{key}.tool_calls.0.tool_call.id"] = call["id"]
            attributes |= {f"{key}.tool_calls.0.tool_call.function.{k}": v for k, v in call["function"].items()}
    return attributes


def build_attributes(convention, kind, request, response):
    """Return the attributes of a span of `kind` (root, model or tool). A tool's `request` is the model's call."""
    if convention == "genai":
        if kind == "tool":
            return {
                "gen_ai.operation.name": "execute_tool",
                "gen_ai.tool.name": request["function"]["name"],
                "gen_ai.tool.call.id": request["id"],
                "gen_ai.tool.call.arguments": request["function"]["arguments"],
                "gen_ai.tool.call.result": response,
            }
        return {
            "gen_ai.operation.name": "chat" if kind == "model" else "invoke_agent",
            "gen_ai.input.messages": json.dumps([*map(convert_to_parts, request)]),
            "gen_ai.output.messages": json.dumps([convert_to_parts(response)]),
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 10,
            "gen_ai.conversation.id": "chat-1",
        }
    if convention == "openinference":
        if kind == "model":
            usage = {"openinference.span.kind": "LLM", "llm.token_count.prompt": 100, "llm.token_count.completion": 10}
            return (
                usage
                | flatten_messages("llm.input_messages", request)
                | flatten_messages("llm.output_messages", [response])
            )
        if kind == "tool":
            call = request["function"]
            return {
                "openinference.span.kind": "TOOL",
                "tool.name": call["name"],
                "input.value": call["arguments"],
                "output.value": response,
            }
        return {
            "openinference.span.kind": "AGENT",
            "input.value": request[-1]["content"],
            "output.value": response["content"],
        }
    if kind == "model":
        fields = {"type": "generation", "input": json.dumps({"messages": request}), "output": json.dumps(response)}
        fields["usage_details"] = json.dumps({"input": 100, "output": 10})
    elif kind == "tool":
        arguments = {"args": [*json.loads(request["function"]["arguments"]).values()], "kwargs": {}}
        fields = {"type": "tool", "input": json.dumps(arguments), "output": response}
    else:
        arguments = {"args": [request[-1]["content"]], "kwargs": {}}
        fields = {"type": "span", "input": json.dumps(arguments), "output": response["content"]}
    return {f"langfuse.observation.{name}": value for name, value in fields.items()}


def build_spans(convention, order, history=()):
    """Return (name, attributes) for each span of the turn about `order`, with the root last."""
    messages, spans = [*history, *build_turn(order)], []
    for index, message in list(enumerate(messages))[len(history) + 1 :]:
        if message["role"] == "tool":
            call = messages[index - 1]["tool_calls"][0]
            spans.append((call["function"]["name"], build_attributes(convention, "tool", call, message["content"])))
        else:
            spans.append(("chat", build_attributes(convention, "model", messages[:index], message)))
    return [*spans, ("support", build_attributes(convention, "root", messages[: len(history) + 1], messages[-1]))]


def format_otlp(trace_id, spans, *, has_root=True, error=None):
    """Return `spans` as one line of OTLP/JSON. Each lasts 1 ms, except the root, which contains the others."""

    def format_span(index, name, attributes):
        is_root = has_root and index == len(spans)
        return {
            "traceId": trace_id,
            "spanId": "ff" if is_root else f"{index:02x}",
            **({} if is_root else {"parentSpanId": "ff"}),
            "name": name,
            "startTimeUnixNano": str(START_NANOS + (0 if is_root else index) * 10**6),
            "endTimeUnixNano": str(START_NANOS + (index + 1) * 10**6),
            "status": {"code": 2, "message": error} if error and is_root else {},
            "attributes": [
                {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
                for key, value in attributes.items()
            ],
        }

    formatted = [format_span(index, *span) for index, span in enumerate(spans, 1)]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": formatted}]}]}) + "\n"


def build_observations(trace_id, order):
    """Return the turn about `order` as rows of Langfuse's observation export, with the root last."""
    rows = []
    for index, (name, attributes) in enumerate(build_spans("langfuse", order), 1):
        fields = {key.rpartition(".")[2]: value for key, value in attributes.items()}
        is_root = name == "support"
        rows.append(
            fields
            | {
                "id": name if is_root else f"span-{index}",
                "trace_id": trace_id,
                "parent_observation_id": "" if is_root else "support",
                "name": name,
                "type": fields["type"].upper(),
                "start_time": f"2027-01-15 08:00:00.00{0 if is_root else index}000",
                "end_time": f"2027-01-15 08:00:00.00{index + 1}000",
            }
        )
    return rows
