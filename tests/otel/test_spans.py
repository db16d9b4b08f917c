import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.model_server import QUOTA, Completion, ErrorResponse, ModelServer, Refusal

PROGRAM = """
class Ticket  { text string }
class Verdict { priority "urgent" | "routine" }
tool lookup(text string) -> string via python "tools:lookup"
tool send(body string) via python "tools:send"

workflow Desk(ticket: Ticket) -> Verdict {
  class Assessed { text string  priority "urgent" | "routine" }
  signal desk.approval { by string }
  coerce classify(text string) -> Verdict "Classify: {{ text }}"

  rule triage when Ticket as t => {
    then verdict <- coerce classify(t.text)
    done t -> record Assessed from t { priority verdict.priority }
  }
  mark "assessed" after triage
  rule respond when Assessed as a => {
    then body <- invoke Writer { ticket { text a.text } }
    then approval <- wait desk.approval
    then sent <- call send(body)
    complete result { priority a.priority }
  }
}

workflow Writer {
  input ticket Ticket
  output result string
  agent clerk { tools [lookup]  instructions "Be kind." }
  rule write when Ticket as t => { then turn <- tell clerk "Answer: {{ t.text }}"  complete result turn.summary }
}
"""
TOOLS = """
@whip.tool(repeatable=True)
def lookup(text: str) -> str:
    from opentelemetry import trace

    with trace.get_tracer("shop").start_as_current_span("SELECT plans"):
        return "private plan"

@whip.tool
def send(body: str) -> None:
    called("send")
"""
TICKET = {"text": "private words"}
SPANS_BEFORE_WAIT = {
    "invoke_workflow Desk": [
        {"chat mock": []},
        {
            "invoke_workflow Writer": [
                {
                    "invoke_agent clerk": [
                        {"chat mock": []},
                        {"execute_tool lookup": [{"SELECT plans": []}]},
                        {"chat mock": []},
                    ]
                }
            ]
        },
    ]
}


def build_reply(request):
    if not request.tools:
        return Completion({"priority": "urgent"}, cached=40)
    return "private reply" if request.tool_results else Completion(calls=[("lookup", {"text": "private query"})])


@pytest.fixture
def server():
    with ModelServer(build_reply) as server:
        yield server


@pytest.fixture
def sample_workspace(workspace, server):
    model = server.format_toml(temperature=0, price={"input": 1, "output": 5}, api_key_env="DESK_KEY")
    workspace.write("whip.toml", f'program = "main.whip"\n{model}[otel]\n')
    workspace.write_program(PROGRAM)
    workspace.write_tools(TOOLS)
    return workspace


@pytest.fixture
def spans(monkeypatch):
    """Install an application's tracer provider by patching, since `set_tracer_provider` works once per process."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)

    def take_spans():
        finished = sorted(exporter.get_finished_spans(), key=lambda span: span.start_time)
        exporter.clear()
        return finished

    return take_spans


def build_span_tree(spans, parent=None):
    return [
        {span.name: build_span_tree(spans, span.context.span_id)}
        for span in spans
        if (span.parent and span.parent.span_id) == parent
    ]


def filter_by_name(spans, name):
    return [span for span in spans if span.name == name]


def run_with_approval(sample_workspace):
    run = sample_workspace.project.run(input=TICKET)
    sample_workspace.project.signal(run.id, "desk.approval", {"by": "private name"})
    return sample_workspace.project.resume(run.id)


SDK_APP = """
import openai, whip

def ask(text):
    client = openai.OpenAI(base_url="URL", api_key="none")
    return client.responses.create(model="mock", input=text, temperature=0.5).output_text

@whip.tool
def summarize(text: str) -> str:
    return ask(text)

@whip.workflow
def main() -> str:
    return summarize(ask("private words"))
"""


def test_calls_through_sdk_have_model_spans(sample_workspace, server, spans):
    sample_workspace.write("app.py", SDK_APP.replace("URL", server.base_url()))
    sample_workspace.edit_file("whip.toml", "[otel]", "[otel]\ncontent = true")

    sample_workspace.project.run("app.py", {})

    finished = spans()
    children = [{"chat mock": []}, {"execute_tool summarize": [{"chat mock": []}]}]
    assert build_span_tree(finished) == [{"invoke_workflow main": children}]
    assert [span.attributes.get("gen_ai.usage.input_tokens") for span in finished] == [None, 100, None, 100]
    assert finished[1].attributes["gen_ai.request.temperature"] == 0.5
    assert "private words" in finished[1].attributes["gen_ai.input.messages"]
    assert "urgent" in finished[3].attributes["gen_ai.output.messages"]


def test_each_drive_creates_span_with_nested_effect_spans(sample_workspace, spans):
    with trace.get_tracer("app").start_as_current_span("POST /tickets"):
        run = sample_workspace.project.run(input=TICKET)
    first = spans()
    assert build_span_tree(first) == [{"POST /tickets": [SPANS_BEFORE_WAIT]}]
    by_id = {span.context.span_id: span for span in first}
    assert all(span.end_time <= by_id[span.parent.span_id].end_time for span in first if span.parent)

    sample_workspace.project.signal(run.id, "desk.approval", {"by": "support"})
    sample_workspace.project.resume(run.id)
    second = spans()
    assert build_span_tree(second) == [
        {"invoke_workflow Desk": [{"signal.wait desk.approval": []}, {"execute_tool send": []}]}
    ]
    run_attributes = [span.attributes for span in filter_by_name(first + second, "invoke_workflow Desk")]
    assert [(attributes["whip.run.id"], attributes["whip.run.status"]) for attributes in run_attributes] == [
        (run.id, "waiting"),
        (run.id, "completed"),
    ]


def test_model_call_has_genai_attributes(sample_workspace, server, spans):
    server.queue_replies(ErrorResponse(503))
    sample_workspace.project.run(input=TICKET)
    chat, step, _ = filter_by_name(spans(), "chat mock")
    assert chat.kind is trace.SpanKind.CLIENT
    assert (chat.attributes["server.address"], chat.attributes["server.port"]) == ("127.0.0.1", server.port)
    assert {name: value for name, value in chat.attributes.items() if name.startswith("gen_ai.")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "mock",
        "gen_ai.request.max_tokens": 4096,
        "gen_ai.request.temperature": 0,
        "gen_ai.output.type": "json",
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 40,
    }
    assert (chat.attributes["whip.spend"], chat.attributes["whip.effect.retries"]) == (0.0002, 1)
    assert step.attributes["gen_ai.output.type"] == "text"


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (Refusal("private refusal"), "refusal"),
        (ErrorResponse(401, "private key"), "ProviderOutage"),
        (QUOTA, "QuotaSpent"),
    ],
)
def test_content_is_omitted_by_default_including_failures(sample_workspace, server, spans, reply, kind):
    run_with_approval(sample_workspace)
    server.queue_replies(reply)
    sample_workspace.project.run(input=TICKET)
    *_, run, chat = recorded_spans = spans()
    assert (chat.attributes["error.type"], chat.status.is_ok, run.status.is_ok) == (kind, False, False)
    assert not [span.name for span in recorded_spans if "private" in span.to_json()]


def test_enabled_content_is_exported_with_keys_redacted(sample_workspace, spans, monkeypatch):
    monkeypatch.setenv("DESK_KEY", "sk-canary-7f3a9c1e5b2d8046")
    sample_workspace.edit_file("whip.toml", "[otel]", "[otel]\ncontent = true")
    sample_workspace.project.run(input={"text": "my key is sk-canary-7f3a9c1e5b2d8046"})
    recorded_spans = spans()
    last = {
        k: json.loads(v)
        for k, v in filter_by_name(recorded_spans, "chat mock")[-1].attributes.items()
        if str(v).startswith("[{")
    }
    assert last["gen_ai.system_instructions"] == [{"type": "text", "content": "Be kind."}]
    prompt, tool_call, tool_result = (message["parts"][0] for message in last["gen_ai.input.messages"])
    assert (prompt["content"], tool_call["name"]) == ("Answer: my key is [redacted]", "lookup")
    assert (tool_result["id"], tool_result["response"]) == (tool_call["id"], "private plan")
    assert last["gen_ai.output.messages"][0]["parts"] == [{"type": "text", "content": "private reply"}]
    assert (
        filter_by_name(recorded_spans, "execute_tool lookup")[0].attributes["gen_ai.tool.call.result"] == "private plan"
    )
    assert not [span.name for span in recorded_spans if "canary" in span.to_json()]


@pytest.mark.parametrize("from_start", [False, True])
def test_replayed_call_has_no_usage_and_held_call_is_flagged(sample_workspace, server, spans, from_start):
    sample_workspace.project.pin(run_with_approval(sample_workspace).id, at="assessed", name="case")
    spans()
    server.requests.clear()
    sample_workspace.project.suppose(["case"], from_start=from_start)
    recorded_spans = spans()
    (run,) = filter_by_name(recorded_spans, "invoke_workflow Desk")
    assert (run.attributes["whip.run.mode"], run.attributes["whip.scenario"]) == ("regen", "case")
    assert (
        sum(span.attributes.get("gen_ai.usage.input_tokens", 0) for span in recorded_spans)
        == 100 * len(server.requests)
        == 200
    )
    replayed = [
        span
        for span in filter_by_name(recorded_spans, "chat mock")
        if span.attributes.get("whip.effect.source") == "recorded"
    ]
    assert len(replayed) == from_start
    assert filter_by_name(recorded_spans, "execute_tool send")[0].attributes["whip.effect.held"]
    assert all(run.start_time <= span.start_time <= span.end_time <= run.end_time for span in recorded_spans)


def test_enabled_false_overrides_application_provider(sample_workspace, spans):
    sample_workspace.edit_file("whip.toml", "[otel]", "[otel]\nenabled = false")
    run_with_approval(sample_workspace)
    assert [span.name for span in spans()] == ["SELECT plans"]


def test_missing_otel_extra_is_reported_before_run_starts(sample_workspace, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    sample_workspace.edit_file("whip.toml", "[otel]", "[otel]\nenabled = true")
    assert "pip install '.[otel]'" in sample_workspace.cli("run", "--input", TICKET).assert_exit_code(2).err
    assert (sample_workspace.project.runs(), server.requests) == ([], [])


SMALL = "workflow Small  output result int  rule go when started => { complete result 1 }"


@pytest.mark.slow
def test_cli_exports_to_endpoint_from_environment(workspace):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.handle_request, daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OTEL_SERVICE_NAME": "desk"}
        workspace.cli.run_subprocess(
            "run", workspace.write_program(SMALL), env=env | {"no_proxy": "127.0.0.1"}
        ).assert_ok()
    (exported,) = received[0].resource_spans
    assert [span.name for span in exported.scope_spans[0].spans] == ["invoke_workflow Small"]
    assert {item.key: item.value.string_value for item in exported.resource.attributes}["service.name"] == "desk"


def test_disabled_tracing_does_not_import_opentelemetry(workspace):
    program = workspace.write_program(SMALL)
    code = f"import sys, whip; print(whip.Project().run({program!r}).result, 'opentelemetry' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=workspace.root, text=True) == "1 False\n"
