import json
import sys

import pytest

from tests.experiments.sample_project import PROGRAM, TOOLS, WORK_CALL, SampleProject
from whip.scoring.readings import parse_answer


def get_reading(fixture, gauge="g", **options):
    return fixture.suppose("t3", **options).cases[0].readings[gauge]


def create_project_with_judge(workspace, body, extra=""):
    tools = f"{TOOLS}\n@whip.judge\ndef judge(record):\n    {body}\n"
    fixture = SampleProject(workspace, f'gauge g {{ judge via python "tools:judge" {extra} }}', tools=tools)
    fixture.pin([3])
    return fixture


@pytest.mark.parametrize(
    ("answer", "status", "ok", "score"),
    [
        (True, "scored", True, None),
        (0.5, "scored", None, 0.5),
        ({"passed": False, "score": 2}, "scored", False, 2),
        ("false", "error", None, None),
        ({"ok": "false"}, "error", None, None),
        ({"ok": 1}, "error", None, None),
        ({"ok": True, "passed": False}, "error", None, None),
        ({"score": float("nan")}, "error", None, None),
        ({}, "error", None, None),
        (None, "error", None, None),
    ],
)
def test_ambiguous_judge_output_is_not_scored(answer, status, ok, score):
    result = parse_answer(answer)
    assert (result.status, result.ok, result.score) == (status, ok, score)


def test_judge_receives_record_with_prefix_and_held_effects(workspace):
    fixture = create_project_with_judge(
        workspace, "return {'ok': True, 'reason': json.dumps(record)}", "inputs std.tokens"
    )
    record = json.loads(get_reading(fixture).reason)
    facts, effects = record.pop("facts"), record.pop("effects")
    assert record == {
        "scenario": "t3",
        "status": "completed",
        "input": {"ticket": {"n": 3}},
        "result": {"value": 3},
        "expected": {"value": 3},
        "inputs": {"std.tokens": 0},
    }
    assert [fact["name"] for fact in facts] == ["Ticket", "Found"]
    assert [(item["target"], item["held"]) for item in effects] == [("look", False), ("work", False), ("send", True)]


@pytest.mark.parametrize("body", ["raise SystemExit(0)", "return object()", "return 'yes'", "1 / 0"])
@pytest.mark.both_front_ends
def test_broken_judge_fails_no_run_and_produces_no_score(workspace, body):
    fixture = create_project_with_judge(workspace, body)
    assert fixture.project.run("main.whip", {"n": 1}).status == "completed"
    assert "g: error: " in fixture.cli("suppose", "t3").assert_exit_code(4).out
    assert (fixture.get_gauge_row("g").live, fixture.get_gauge_row("g").live_errors) == (0, 2)


def test_bar_on_named_boolean_requires_that_field(workspace):
    fixture = create_project_with_judge(workspace, "return {'ok': True, 'rude': True}", "expect P(rude) at most 0.1")
    assert fixture.settle("g").failed == 1
    fixture.edit_file("main.whip", "P(rude)", "P(polite)")
    assert fixture.settle("g").draws[0].outcome == "error"


@pytest.mark.both_front_ends
def test_judge_reruns_only_when_file_dependency_changes(workspace):
    workspace.write("rubric.txt", "3")
    fixture = create_project_with_judge(
        workspace,
        "called('judge'); "
        f"return record['result']['value'] == int(open({str(workspace.root / 'rubric.txt')!r}).read())",
    )
    assert (get_reading(fixture).ok, get_reading(fixture).ok, fixture.pop_call_counts()) == (
        True,
        True,
        {"work": 1, "judge": 2},
    )
    fixture.write("rubric.txt", "4")
    assert (get_reading(fixture).ok, fixture.pop_call_counts()) == (False, {"judge": 2})
    assert fixture.get_gauge_row("g").live_mean == 0


def test_exec_judge_receives_record_requires_allowlist_and_hashes_script(workspace):
    workspace.write(
        "judge.py", "import json, sys\nprint(json.dumps({'score': json.load(sys.stdin)['result']['value'] / 4}))"
    )
    fixture = SampleProject(workspace, f'gauge g {{ judge via exec "{sys.executable} -S judge.py" }}')
    fixture.pin([3])
    assert "not allowed" in get_reading(fixture).reason
    fixture.write("whip.toml", '[exec]\nallow = ["* judge.py"]')
    assert get_reading(fixture).score == 0.75
    fixture.edit_file("judge.py", "/ 4", "/ 6")
    assert (get_reading(fixture).score, fixture.get_gauge_row("g").live_mean, fixture.pop_call_counts()) == (
        0.5,
        0.5,
        {"work": 1},
    )
    fixture.write("whip.toml", "")
    assert fixture.get_gauge_row("g").live_mean == 0.5


def test_file_label_applies_only_to_identical_output(workspace):
    fixture = SampleProject(workspace, 'gauge g { judge via labels "labels.json"  expect P(ok) at least 0.5 }')
    fixture.write("labels.json", '\ufeff{"t3": true, "t4": {"ok": false}}')
    fixture.pin([3, 4, 5])
    assert {sample.scenario: sample.outcome for sample in fixture.settle("g").draws} == {"t3": "passed", "t4": "failed"}
    result = fixture.settle("g", program=fixture.write_variant(WORK_CALL, "call work(3)"))
    assert {sample.scenario: sample.outcome for sample in result.draws} == {"t3": "passed", "t4": "missing"}


def test_expression_judge_can_query_facts(workspace):
    fixture = SampleProject(workspace, "gauge g { judge via expr count(Found where value == input.ticket.n) == 1 }")
    fixture.pin([3])
    assert get_reading(fixture).ok is True


def test_rule_gauge_applies_only_where_rule_fired(workspace):
    big = "rule big when Found as f where f.n > 3 => { done f  complete result { value 0 } }\nrule answer"
    fixture = SampleProject(
        workspace, "gauge g on big { judge via expr true }", program=PROGRAM.replace("rule answer", big)
    )
    fixture.pin([3, 4])
    assert [case.readings["g"].status for case in fixture.suppose().cases] == ["skipped", "scored"]
    assert fixture.get_gauge_row("g").live == 1


def test_derived_gauge_receives_input_scores_and_tracks_their_judges(workspace):
    gauges = """
    gauge g { inputs size, std.latency  judge via expr inputs.size > 2 and inputs["std.latency"] >= 0 }
    gauge size { judge via expr result.value  range 0 to 10 }
    """
    fixture = SampleProject(workspace, gauges)
    fixture.pin([3])
    assert get_reading(fixture).ok is True
    fixture.edit_file("main.whip", "expr result.value", "expr result.value - 2")
    assert get_reading(fixture).ok is False


def test_latency_covers_whole_run_and_accepts_bar(workspace):
    bar = 'gauge g { inputs std.latency  judge via expr inputs["std.latency"]  expect p90 at most 20 }'
    fixture = SampleProject(workspace, bar, tools=TOOLS.replace('called("look", n)', "await asyncio.sleep(0.03)"))
    fixture.pin([3, 4])
    assert get_reading(fixture, "std.latency").score >= 30
    assert fixture.settle("g").verdict == "refuted"
