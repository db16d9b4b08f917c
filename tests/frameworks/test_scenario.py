"""Runs the README of scenarios/agents on each of its agents, and imports the traces of one."""

import json
import runpy
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.scenarios.examples import SCENARIOS
from tests.support.docs_runner import Page, PageRunner
from tests.support.model_server import ModelServer, RawResponse

pytestmark = pytest.mark.frameworks


@pytest.fixture
def server(workspace, monkeypatch):
    shutil.copytree(
        SCENARIOS / "agents", workspace.root, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "*.log")
    )
    complete = runpy.run_path(str(workspace.root / "stand_in.py"))["create_completion"]
    with ModelServer(lambda request: RawResponse(complete(request.body))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url())
        yield server


@pytest.mark.parametrize("program", ["with_pydantic_ai.py", "with_openai_agents.py", "with_langgraph.py"])
def test_readme_changes_one_seat(workspace, server, program):
    def run_section(text):
        page = Page(SCENARIOS / "agents/README.md")
        page.text = text.replace("with_pydantic_ai.py", program)
        PageRunner(workspace.root).run_page(page)

    before, after = (SCENARIOS / "agents/README.md").read_text().partition("A live run")[2].split("Replace `Be brief.`")
    run_section(before)
    workspace.edit_file(program, "Be brief.", "Name the seat.")
    run_section(after)
    gate = workspace.cli("gate", "--program", program, "--json").json

    assert (workspace.root / "seat_changes.log").read_text() == "B-1 14A\n"
    assert [finding["rule"] for finding in gate["findings"] if "tool" in finding["rule"]] == []


def test_imported_pydantic_ai_trace_answers_held_tool(workspace, server, monkeypatch):
    from google.protobuf.json_format import MessageToDict
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import InstrumentationSettings

    workspace.edit_file("with_pydantic_ai.py", "seat: str)", "seat: str, notify: bool = True)")
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with monkeypatch.context() as patch:
        airline = runpy.run_path(str(workspace.root / "airline.py"))
        patch.setitem(sys.modules, "airline", SimpleNamespace(**airline))
        agent = runpy.run_path(str(workspace.root / "with_pydantic_ai.py"))["agent"]
    agent.instrument = InstrumentationSettings(tracer_provider=provider)
    agent.run_sync("An aisle seat for B-2, please.")
    workspace.write("traces.json", json.dumps(MessageToDict(encode_spans(exporter.get_finished_spans()))))
    workspace.cli("import", "traces.json", "--program", "with_pydantic_ai.py", "--as", "prod").assert_ok()
    workspace.edit_file("with_pydantic_ai.py", "Be brief.", "Name the seat.")

    result = workspace.cli("suppose", "--all", "--program", "with_pydantic_ai.py", "--json").assert_ok()

    (case,) = result.json["cases"]
    assert (case["recorded_result"], case["result"]) == ("Done.", "Your seat is 9C.")
    assert server.requests[-1].tool_results[-1] == "moved to 9C"
    assert (workspace.root / "seat_changes.log").read_text() == "B-2 9C\n"
