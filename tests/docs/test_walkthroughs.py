"""Executes the step-by-step pages from top to bottom."""

from types import SimpleNamespace

import pytest

from tests.support.docs_runner import ROOT, Page, PageRunner, assert_output_matches
from tests.support.model_server import ModelServer


@pytest.mark.slow
def test_tutorial_commands_match_documented_output(tmp_path):
    reader = PageRunner(tmp_path).run_page(Page("tutorial.md"))

    assert [step for step in reader.exit_codes if step[1]] == [("settle", 3), ("settle", 1), ("gate", 1)]
    outboxes = [(tmp_path / name / "outbox.jsonl").read_text().splitlines() for name in ("shop", "rules")]
    assert list(map(len, outboxes)) == [2, 1]
    assert "refund-case" in (tmp_path / "shop/report.html").read_text()


def classify_urgency(request):
    return "high" if "down" in request.prompt else "medium" if "time out" in request.prompt else "low"


@pytest.mark.slow
def test_migrated_pipeline_executes_outward_effect_only_in_live_run(tmp_path, monkeypatch):
    with ModelServer(classify_urgency) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url())
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        reader = PageRunner(tmp_path).run_page(Page("migrating.md"))

    assert {code for _, code in reader.exit_codes} == {0}
    assert (tmp_path / "pager.log").read_text() == "T-1\n"
    assert len(server.requests) == 4, "one live run and three rows, and none for the edit after the mark"


@pytest.mark.slow
def test_workflows_page_examples_match_documented_output(tmp_path):
    reader = PageRunner(tmp_path).run_page(Page("workflows.md"))

    assert [step for step in reader.exit_codes if step[1]] == [("run", 3)]
    assert (tmp_path / "payments.log").read_text() == "A-1 20\nA-2 500\n"


@pytest.mark.slow
def test_python_examples_run_in_new_project(tmp_path):
    PageRunner(tmp_path).run_page(Page("python.md"))


@pytest.mark.parametrize("printed", ["gate: BLOCK\n2/5\n", "gate: PASS\n2/6\n", "gate: PASS\n2/5\nmore\n"])
def test_output_comparison_detects_mismatch(printed):
    assert_output_matches("gate: P…\n…\n2/5\n", "gate: PASS\na\nb\n2/5\n")
    with pytest.raises(AssertionError):
        assert_output_matches("gate: P…\n…\n2/5\n", printed)


@pytest.mark.slow
def test_readme_commands_match_documented_output(tmp_path):
    (console_block,) = [block for block in Page(ROOT / "README.md").fences if block.language == "console"]

    reader = PageRunner(tmp_path).run_page(SimpleNamespace(fences=[console_block]))

    assert {code for _, code in reader.exit_codes} == {0}
