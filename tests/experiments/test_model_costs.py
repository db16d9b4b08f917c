"""Experiments that call models, through the real SDK against a server on loopback."""

import pytest

from tests.experiments.sample_project import CORRECTNESS_GAUGE, PROGRAM, SampleProject
from tests.support.model_server import ErrorResponse, ModelServer

PROMPT_PROGRAM = PROGRAM.replace("then found <-", 'then seen <- prompt "Read {{ t.n }}"\n then found <-').replace(
    "then sent <-", 'then said <- prompt "Answer {{ f.n }}"\n then sent <-'
)
LOW_BAR_GAUGE = CORRECTNESS_GAUGE.replace("0.9", "0.5")
MODEL_JUDGED_GAUGE = """
class Opinion { ok bool }
coerce Rate(value int) -> Opinion "Rate {{ value }}"
gauge right { judge via coerce Rate(result.value)  expect P(ok) at least 0.5 }
"""


@pytest.fixture
def provider():
    with ModelServer(lambda request: {"ok": True} if request.prompt.startswith("Rate") else "Done.") as server:
        yield server


def create_project(workspace, provider, gauges=LOW_BAR_GAUGE, program=PROMPT_PROGRAM, pins=8):
    fixture = SampleProject(workspace, gauges, program=program, toml=provider.format_toml(retries=0))
    fixture.pin(range(pins))
    provider.requests.clear()
    return fixture


def list_prompts(provider):
    return [request.prompt for request in provider.requests]


def test_outage_gives_no_verdict_and_next_settle_makes_only_missing_calls(workspace, provider):
    fixture = create_project(workspace, provider, pins=30)
    provider.queue_replies("Done.", "Done.", ErrorResponse(500))
    outcome = fixture.cli("settle", "right", "--concurrency", 1, "--json").assert_exit_code(4)
    assert (outcome.json["verdict"], outcome.json["n"]) == ("undetermined", 2)
    assert "500" in outcome.err
    before = list_prompts(provider)
    assert fixture.cli("settle", "right", "--json").assert_ok().json["n"] == 6
    after = list_prompts(provider)[3:]
    assert (len(after), set(after) & set(before)) == (4, {before[2]})
    assert fixture.pop_call_counts() == {"work": 6}


def test_persistent_outage_gives_missing_reading_without_blocking_other_cases(workspace):
    down = set()
    with ModelServer(lambda request: ErrorResponse(500) if request.prompt in down else "Done.") as provider:
        fixture = create_project(workspace, provider, pins=12)
        down.add(f"Answer {fixture.settle().draws[0].scenario[1:]}")
        assert fixture.settle(again=True).exit_code == 4
        result = fixture.settle()
    assert (result.verdict, result.n, result.holes) == ("certified", 10, 1)


@pytest.mark.parametrize(("status", "request_count", "exit_code"), [(400, 3, 4), (500, 3, 4), (429, 5, 0)])
def test_error_that_can_hide_an_answer_gives_a_case_three_samples(
    workspace, provider, status, request_count, exit_code
):
    fixture = create_project(workspace, provider, pins=1)
    provider.queue_replies(*[ErrorResponse(status)] * 4)
    for _ in range(4):
        fixture.cli("suppose", "--all").assert_exit_code(4)
    outcome = fixture.cli("suppose", "--all").assert_exit_code(exit_code)
    assert (len(provider.requests), "--again" in outcome.out + outcome.err) == (request_count, exit_code == 4)


def test_agreement_pays_once_for_an_edited_model_judge_and_resumes_after_a_cap(workspace, provider):
    fixture = create_project(workspace, provider, MODEL_JUDGED_GAUGE, pins=3)
    runs = [case.run for case in fixture.suppose().cases] + [fixture.project.run("main.whip", input={"n": 9}).id]
    for run in runs:
        fixture.project.review("right", run, passed=False, reviewer="simulated")
    fixture.edit_file("main.whip", '"Rate {{', '"Rate strictly {{')
    provider.requests.clear()
    assert fixture.cli("agreement", "right", "--max-calls", 2, "--json").assert_exit_code(3).json["n"] == 2
    for _ in range(2):
        assert fixture.project.agreement("right").misses == 4
    first_lines = sorted(prompt.partition("\n")[0] for prompt in list_prompts(provider))
    assert first_lines == [f"Rate strictly {n}" for n in (0, 1, 2, 9)]


def test_rejected_generations_refute_the_bar(workspace, provider):
    fixture = create_project(workspace, provider)
    provider.answer = lambda request: ErrorResponse(400, "not JSON", "json_validate_failed")
    result = fixture.settle()
    assert (result.verdict, result.failed) == ("refuted", 6)


def test_judge_outage_keeps_regeneration(workspace, provider):
    fixture = create_project(workspace, provider, MODEL_JUDGED_GAUGE, PROGRAM)
    provider.queue_replies(ErrorResponse(401))
    assert fixture.settle(concurrency=1).exit_code == 4
    assert (fixture.settle().verdict, len(provider.requests), fixture.pop_call_counts()) == (
        "certified",
        7,
        {"work": 6},
    )


def test_cap_counts_judge_calls_and_same_command_resumes(workspace, provider):
    fixture = create_project(workspace, provider, MODEL_JUDGED_GAUGE)
    for calls in (5, 10):
        assert "--max-calls 5" in fixture.cli("settle", "right", "--max-calls", 5).assert_exit_code(3).err
        assert len(provider.requests) == calls
    assert fixture.cli("settle", "right", "--max-calls", 5, "--json").assert_ok().json["n"] == 6
    assert len(provider.requests) == len(set(list_prompts(provider))) == 12


def test_capped_suppose_reports_partial_results(workspace, provider):
    fixture = create_project(workspace, provider)
    result = fixture.suppose(max_calls=3)
    assert (len(result.cases), result.unfinished, result.exit_code) == (3, 5, 3)
    assert "chance alone" in fixture.cli("suppose", "--all").assert_ok().out
    assert sorted(list_prompts(provider)) == [f"Answer {n}" for n in range(8)]
    assert fixture.suppose().gauges["std.tokens"].after == 240


def test_spend_cap_rejects_model_without_price(workspace, provider):
    fixture = create_project(workspace, provider, pins=1)
    assert "price" in fixture.cli("settle", "right", "--max-spend", 1).assert_exit_code(2).err
    assert not provider.requests


@pytest.mark.parametrize(("edit", "calls"), [(("Answer", "Reply to"), 12), (("Read", "Study"), 18)])
def test_dry_run_estimates_calls_and_makes_none(workspace, provider, edit, calls):
    fixture = create_project(workspace, provider, MODEL_JUDGED_GAUGE)
    new = fixture.write_variant(*edit)
    output = fixture.cli("settle", "right", "--program", new, "--dry-run", "--json").assert_ok().json
    assert (output["cases"], output["calls"], output["most_cases"], provider.requests, fixture.pop_call_counts()) == (
        6,
        calls,
        8,
        [],
        {},
    )
    assert fixture.settle(program=new).model_calls == len(provider.requests) == calls
    assert fixture.settle(program=new, dry_run=True).estimate.calls == 0
    assert fixture.settle(program=new, dry_run=True, again=True).estimate.calls == 18  # It re-executes the prefix too.
    assert fixture.suppose(program=new, dry_run=True).estimate.calls == fixture.suppose(program=new).model_calls


def test_model_swap_applies_to_workflow_but_not_judge(workspace, provider):
    fixture = create_project(workspace, provider, MODEL_JUDGED_GAUGE, pins=1)
    fixture.write("whip.toml", provider.format_toml() + provider.format_toml("cheap", model="small"))
    fixture.settle(model="cheap")
    assert [(item.prompt.split()[0], item.model == "small") for item in provider.requests] == [
        ("Read", True),
        ("Answer", True),
        ("Rate", False),
    ]


def test_unconfigured_model_is_usage_error(workspace, provider):
    fixture = create_project(workspace, provider, pins=1)
    fixture.write("whip.toml", "")
    assert "models.default" in fixture.cli("settle", "right").assert_exit_code(2).err


def test_model_judge_scores_live_runs_only_as_capped_sample(workspace, provider):
    fixture = SampleProject(workspace, MODEL_JUDGED_GAUGE, toml=provider.format_toml())
    fixture.project.run_many("main.whip", [{"n": n} for n in range(10)])
    assert fixture.get_gauge_row().live == 0
    assert "4 live runs" in fixture.cli("gauges", "--judge-sample", 4, "--dry-run").assert_ok().err
    assert not provider.requests
    assert fixture.cli("gauges", "right", "--judge-sample", 4, "--json").assert_ok().json["live"] == 4
    assert (
        fixture.cli("gauges", "right", "--judge-sample", 9, "--max-calls", 2, "--json").assert_exit_code(3).json["live"]
        == 6
    )
    assert (fixture.project.judge_sample(9).runs, len(set(list_prompts(provider))), len(provider.requests)) == (
        4,
        10,
        10,
    )
    fixture.edit_file("main.whip", '"Rate {{', '"Rate well {{')
    assert fixture.get_gauge_row().live == 0


@pytest.mark.parametrize(
    ("answer", "ok"),
    [
        ({"ok": True, "score": None, "reason": "fine"}, True),
        ({"passed": False}, False),
        ("true", True),
        ("Sure!", None),
    ],
)
def test_prompt_judge_receives_run_and_supports_all_output_formats(workspace, answer, ok):
    with ModelServer(lambda request: answer) as provider:
        fixture = create_project(workspace, provider, 'gauge g { judge via prompt "Is it good?" }', PROGRAM, pins=1)
        assert fixture.suppose().cases[0].readings["g"].ok is ok
    assert '"result":{"value":0}' in provider.requests[0].prompt


def test_low_cap_is_spent_on_completing_cases(workspace, provider):
    assert len(create_project(workspace, provider, MODEL_JUDGED_GAUGE).suppose(max_calls=6).cases) == 2
