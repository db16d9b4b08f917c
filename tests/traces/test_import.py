import json

import pytest

from tests.support.model_server import Completion, ModelServer
from tests.traces.trace_builders import (
    LOOKUP_RESULT,
    build_observations,
    build_question,
    build_spans,
    build_turn,
    format_otlp,
)

PROGRAM = """
workflow Support(question: string) -> string
class Order { status string  cents int }
class Asked { text string }

tool lookup(order string, note string?) -> Order via python "tools:lookup"
tool refund(order string) -> string via python "tools:refund"
agent clerk { tools [lookup, refund]  instructions "Be brief." }

rule answer when question as q => {
  then turn <- tell clerk "{{ q.value }}"
  complete result turn.summary
}

gauge is_polite { judge via expr result == "Gladly refunded: receipt R-A-1"  expect P(ok) at least 0.9 }
"""
TOOLS = """
@whip.tool
def lookup(order, note):
    called("lookup", order)

@whip.tool
def refund(order):
    called("refund", order)
"""
TICKET_PROGRAM = """
workflow Tickets(ticket: Ticket) -> Reply
class Ticket { id string  text string  earlier Turn[]? }
class Turn { role string  content string }
class Reply { text string }
rule answer when Ticket as t => { complete result { text t.text } }
"""


@pytest.fixture(autouse=True)
def program(workspace):
    workspace.write("whip.toml", 'program = "main.whip"')
    workspace.write_program(PROGRAM)
    workspace.write_tools(TOOLS)


def format_rows(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def format_legacy_export():
    *observations, root = build_observations("a1", "A-1")
    trace = {"id": "a1", "timestamp": root["start_time"], "input": root["input"], "output": json.dumps(root["output"])}
    return format_rows([*(row | {"parent_observation_id": None} for row in observations), trace])


def import_text(workspace, text, *options):
    return workspace.cli("import", workspace.write("traces.jsonl", text), "--as", "prod", *options)


def read_events(workspace, name):
    recorded = json.loads((workspace.root / f"pins/{name}.json").read_text())["recorded"]
    return [event for commit in recorded["log"]["commits"] for event in commit["events"]]


@pytest.mark.parametrize(
    "text",
    [
        *(format_otlp("a1", build_spans(name, "A-1")) for name in ("genai", "openinference", "langfuse")),
        format_otlp("a1", [*(span for span in build_spans("openinference", "A-1") if span[0] == "chat"), ("POST", {})]),
        format_rows(build_observations("a1", "A-1")),
        json.dumps({"data": build_observations("a1", "A-1")[::-1]}, indent=2).replace("trace_id", "traceId"),
        format_legacy_export(),
    ],
    ids=["genai", "openinference", "langfuse", "model spans only", "export", "api", "legacy export"],
)
def test_pin_has_input_output_tool_results_and_usage(workspace, text):
    (pin,) = import_text(workspace, text, "--json").assert_ok().json["pins"]
    started, *events, completed = read_events(workspace, pin["scenario"])
    assert (started["input"], started["key"]) == ({"question": build_question("A-1")}, "a1")
    assert completed["result"] == "Refunded A-1"
    requests = {event["effect"]: event["request"] for event in events if "request" in event}
    outcomes = [(requests[event["effect"]], event) for event in events if event["type"] == "effect.completed"]
    assert [(r["target"], r["args"], event["value"]) for r, event in outcomes if r["kind"] == "tool.call"] == [
        ("lookup", {"order": "A-1", "note": None}, LOOKUP_RESULT),
        ("refund", {"order": "A-1"}, "receipt R-A-1"),
    ]
    assert [event["usage"]["input_tokens"] for _, event in outcomes if "usage" in event] == [100] * 3


def test_suppose_compares_with_production_and_runs_no_outward_tool(workspace):
    def respond_to_request(request):
        match request.tool_results:
            case []:
                return Completion(calls=[("lookup", {"order": "A-1"})])
            case [_]:
                return Completion(calls=[("refund", {"order": "A-1" if "A-1" in request.prompt else "Z-9"})])
            case [_, receipt]:
                return Completion(f"Gladly refunded: {receipt}")

    with ModelServer(respond_to_request) as server:
        workspace.write("whip.toml", f'program = "main.whip"\n{server.format_toml()}')
        text = format_otlp("a1", build_spans("genai", "A-1")) + format_otlp("a2", build_spans("langfuse", "A-2"))
        first, second = (pin["scenario"] for pin in import_text(workspace, text, "--json").assert_ok().json["pins"])
        assert server.requests == []
        changed = workspace.write_variant("Be brief.", "Be polite.")
        cases = {case.scenario: case for case in workspace.project.suppose(all=True, program=changed).cases}
    case = cases[first]
    assert (case.recorded_result, case.result) == ("Refunded A-1", "Gladly refunded: receipt R-A-1")
    assert (case.recorded_readings["is_polite"].ok, case.readings["is_polite"].ok) == (False, True)
    assert case.recorded_readings["std.tokens"].score == 330
    assert [(held.target, held.answered_by) for held in case.held] == [("lookup", "recorded"), ("refund", "recorded")]
    assert cases[second].status == "blocked"  # Production never made this request, so it has no result.
    assert workspace.calls == []
    workspace.cli("verify").assert_ok()


def test_personal_data_is_refused_redacted_or_kept(workspace):
    email = "dana.reyes@gmail.com"
    text = format_otlp("a1", build_spans("genai", email))
    assert "--keep-personal-data" in import_text(workspace, text).assert_exit_code(2).err
    assert workspace.project.pins() == []

    (pin,) = import_text(workspace, text, "--redact", "--json").assert_ok().json["pins"]
    events = read_events(workspace, pin["scenario"])
    surrogate = events[-1]["result"].removeprefix("Refunded ")
    assert email not in json.dumps(events)
    assert events[0]["input"] == {"question": build_question(surrogate)}
    assert {"kind": "tool.call", "target": "refund", "args": {"order": surrogate}} in [e.get("request") for e in events]
    assert import_text(workspace, text, "--redact", "--json").json["already"] == 1

    workspace.project.unpin(pin["scenario"])
    import_text(workspace, text, "--keep-personal-data").assert_ok()
    assert read_events(workspace, pin["scenario"])[-1]["result"] == f"Refunded {email}"


def test_second_import_adds_only_new_traces(workspace):
    text = format_otlp("a1", build_spans("genai", "A-1"))
    assert "imported 1 trace as `prod-…`" in import_text(workspace, text).assert_ok().out
    assert "nothing new" in workspace.cli("import", "traces.jsonl", "--as", "other").assert_ok().out
    imported = import_text(workspace, text * 2 + format_otlp("a2", build_spans("genai", "A-2")), "--json").json
    assert (len(imported["pins"]), imported["already"], len(workspace.project.pins())) == (2, 1, 2)


def test_unusable_traces_are_named_and_failed_ones_are_kept(workspace):
    spans = build_spans("openinference", "A-1")
    unusable = format_otlp("b1", [("GET /health", {})]) + format_otlp("b2", spans[:2], has_root=False)
    unusable += format_otlp("b3", [spans[0], ("POST", {})])
    error = import_text(workspace, unusable).assert_exit_code(2).err
    assert "b1 (traces.jsonl: line 1): no span has an input or an output" in error
    assert "b2 (traces.jsonl: line 2): its root span is missing" in error
    assert "b3 (traces.jsonl: line 3): it has no final output" in error

    failed = format_otlp("a1", [spans[0], ("POST", {})], error="KeyError: 'A-1'")
    assert "warning: 3 traces cannot be used" in import_text(workspace, unusable + failed).assert_ok().err
    (pin,) = workspace.project.pins()
    assert read_events(workspace, pin.scenario)[-1] == {
        "type": "run.failed",
        "kind": "tool_error",
        "reason": "KeyError: 'A-1'",
    }


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ('[{"role": "user", "parts": [{"type": "text", "content": "Refund or', "`support` is truncated JSON"),
        ('[{"role": "user", "parts": [{"type": "blob", "modality": "image"}]}]', "has an image, audio or a file"),
        ("half a character: \ud83d", "its input is invalid"),
    ],
)
def test_trace_with_incomplete_input_is_not_pinned(workspace, messages, reason):
    name, attributes = build_spans("genai", "A-1")[-1]
    text = format_otlp("a1", [(name, attributes | {"gen_ai.input.messages": messages})])
    assert reason in import_text(workspace, text).assert_exit_code(2).err


def test_later_turn_gets_its_own_message_and_mapped_parameters(workspace):
    earlier = [build_turn("A-1")[0], build_turn("A-1")[-1]]
    text = format_otlp("a2", build_spans("genai", "A-2", earlier))
    assert "lacks the earlier turns" in import_text(workspace, text).assert_ok().err
    workspace.project.unpin(pin.scenario for pin in workspace.project.pins())

    options = ["--program", workspace.write_program(TICKET_PROGRAM, "tickets.whip")]
    assert "pass --input PARAMETER=PATH" in import_text(workspace, text, *options).assert_exit_code(2).err
    options += ["--input", "id=attributes.gen_ai.conversation.id", "--input", "ticket.earlier=history", "--json"]
    imported = import_text(workspace, text, *options).assert_ok().json
    started, *_, completed = read_events(workspace, imported["pins"][0]["scenario"])
    assert started["input"] == {"ticket": {"id": "chat-1", "text": build_question("A-2"), "earlier": earlier}}
    assert (completed["result"], imported["warnings"]) == ({"text": "Refunded A-2"}, [])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('{"question": "x"}', [], "neither OTLP/JSON nor a Langfuse export"),
        (format_otlp("a1", [("GET", {})]) + '{"resourceSpans": [', [], "line 2: not valid JSON"),
        (format_otlp("a1", [("GET", {})]).replace("spanId", "id"), [], "line 1: invalid span: Object missing"),
        ('{"id": "1", "trace_id": "a", "start_time": "noon"}', [], "got 'noon'"),
        ("", ["--input", "questoin=message"], "no parameter `questoin`"),
        ("", ["--input", "question=mesage"], "`mesage` is not a path in a trace"),
        ("", ["--input", "question"], "is not PARAMETER=PATH"),
    ],
)
def test_invalid_file_or_mapping_exits_2(workspace, text, options, message):
    assert message in import_text(workspace, text, *options).assert_exit_code(2).err
