import re

import pytest

from tests.scenarios.examples import copy_example
from tests.support.model_server import ModelServer

LABELS = ("--expect-column", "answer", "--expect-column", "source")


def answer_request(request):
    """Mock model: reject only the storage passage, answer with the passages, and grade by matching numbers."""
    prompt = request.prompt
    if prompt.startswith("Passage"):
        return {"relevant": "storage" not in prompt.splitlines()[0]}
    if prompt.startswith("Reference"):
        reference, answer = prompt.split("Answer:", 1)
        return {"ok": all(number in answer for number in re.findall(r"\d+", reference))}
    return "No idea." if "one word" in prompt else prompt.partition("\n\n")[0]


@pytest.fixture
def server():
    with ModelServer(answer_request) as server:
        yield server


@pytest.fixture
def whip(workspace, server):
    return copy_example("retrieval", workspace, server.port)


def test_answer_uses_only_relevant_passages(whip, server):
    result = whip("run", "--input", {"text": "How long is the free trial?"}, "--json").assert_ok().json["result"]
    assert result == {"answer": "The free trial lasts 14 days and needs no card.", "sources": ["trial"]}
    assert [request.prompt.startswith("Passage") for request in server.requests] == [True, True, False]


def test_empty_search_makes_no_model_call(whip, server):
    assert whip("run", "--input", {"text": "Zebras?"}, "--json").assert_ok().json["result"]["sources"] == []
    assert not server.requests


def test_pins_replay_prefix_without_store(whip, server):
    cases = whip("suppose", "--all", "--json").assert_exit_code(3).json["cases"]
    assert all(case["unexercised"] == ["model `default`"] for case in cases)  # The pins used another server.
    assert [(case["mode"], case["status"], case["refires"]) for case in cases] == [
        ("prefix-replay", "completed", 0)
    ] * 4
    assert not any(request.prompt.startswith("Passage") for request in server.requests)


def test_judge_detects_worse_prompt(workspace, whip):
    workspace.project.unpin([pin.scenario for pin in workspace.project.pins()])
    whip("pin", "at", "gathered", "--from", "questions.csv", *LABELS, "--as", "question").assert_ok()
    worse = workspace.write_variant("one sentence", "one word", of="answer.whip")
    gauges = whip("suppose", "--all", "--program", worse, "--json").assert_ok().json["gauges"]
    assert (gauges["correct"]["wins"], gauges["correct"]["losses"], gauges["cites_the_source"]["ties"]) == (0, 10, 12)
    assert whip("settle", "correct", "--program", worse, "--json").assert_exit_code(1).json["verdict"] == "refuted"
