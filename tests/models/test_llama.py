"""The loop against a real llama-server. `.ci/llama` provides the server and a small model."""

import pytest

pytestmark = pytest.mark.llama

PROGRAM = """
workflow Quiz(question: Question) -> Reply

class Question { country string }
class Capital  { city string }
class Reply    { text string }

rule recall when Question as q => {
  then city <- prompt "What is the capital of {{ q.country }}? Answer in one short sentence."
  done q -> record Capital { city city }
}

mark "recalled" after recall

rule reply when Capital as c => {
  then text <- prompt "{{ c.city }} Which city was that? Answer in one short sentence."
  complete result { text text }
}

gauge answers { judge via expr not empty(result.text)  expect P(ok) at least 0.4 }
"""
TYPED = """
workflow Typed(ticket: Ticket) -> Verdict ! Problem
class Ticket  { text string }
class Verdict { priority "urgent" | "routine"  paying bool }
class Problem { kind string }
coerce classify(text string) -> Verdict "Classify this ticket: {{ text }}"
rule rank when Ticket as t => {
  coerce classify(t.text) as verdict
  after verdict succeeds { complete result { priority verdict.priority  paying verdict.paying } }
  after verdict fails as f { fail error { kind f.kind } }
}
"""
COUNTRIES = ["France", "Italy", "Spain", "Japan", "Germany", "Egypt", "Canada", "Greece"]
CASES = len(COUNTRIES)


def test_replayed_prefix_sends_no_request_to_server(workspace, llama, api):
    workspace.write("whip.toml", llama.format_toml(api, max_tokens=300))
    whip, old = workspace.cli, workspace.write_program(PROGRAM)
    llama.count_new_requests()
    whip("run", old, "--inputs", workspace.write("countries.csv", "\n".join(["country", *COUNTRIES]))).assert_ok()
    whip("pin", "at", "recalled", "--all", "--as", "case").assert_ok()
    assert llama.count_new_requests() == 2 * CASES

    new = workspace.write_variant("Which city was that?", "Name the city.")
    first = workspace.project.pins()[0].scenario
    (case,) = whip("suppose", first, "--program", new, "--json").assert_ok().json["cases"]
    assert (case["mode"], case["status"], case["refires"]) == ("prefix-replay", "completed", 0)
    assert llama.count_new_requests() == 1

    settled = whip("settle", "answers", "--program", new, "--concurrency", 1, "--json").assert_ok().json
    assert settled["verdict"] == "certified"
    sampled_count = llama.count_new_requests()
    assert sampled_count in (settled["n"] - 1, settled["n"])  # The case that was supposed is not paid for again.

    whip("suppose", "--all", "--program", new).assert_ok()
    assert 1 + sampled_count + llama.count_new_requests() == CASES


def test_server_enforces_declared_type(workspace, llama):
    workspace.write("whip.toml", llama.format_toml("openai", max_tokens=60))
    run = workspace.project.run(workspace.write_program(TYPED), {"text": "The site is down."})
    assert run.result["priority"] in ("urgent", "routine")
    assert isinstance(run.result["paying"], bool)


def test_truncated_answer_fails_with_raw_text_and_usage(workspace, llama, api):
    workspace.write("whip.toml", llama.format_toml(api, max_tokens=3))
    run = workspace.project.run(workspace.write_program(TYPED), {"text": "The site is down."})
    (effect,) = workspace.project.effects(run.id)
    assert (run.error, effect.usage.output_tokens) == ({"kind": "truncated"}, 3)
    assert effect.failure.raw
    assert effect.usage.input_tokens > 20


def test_prompt_exceeding_context_fails_as_bad_request(workspace, llama, api):
    workspace.write("whip.toml", llama.format_toml(api, max_tokens=60))
    assert workspace.project.run(workspace.write_program(TYPED), {"text": "down " * 5000}).error == {
        "kind": "bad_request"
    }
