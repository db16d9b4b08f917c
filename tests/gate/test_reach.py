"""Tests that the gate pays only for the pins that a change reaches, and decides on shared fresh answers."""

import json
import subprocess

import pytest

from tests.gate.sample_project import AGAINST_MAIN, NoisyProject
from tests.support.model_server import Completion, ModelServer

JUDGE = "judge via expr result.verdict == expected.verdict"


@pytest.fixture
def noisy(workspace):
    with ModelServer() as server:
        yield NoisyProject(workspace, server)


def list_rules(gate, severity="error"):
    return [finding.rule for finding in gate.findings if finding.severity == severity]


def test_broken_branch_is_proven_worse_with_calls_only_on_its_pins(noisy):
    noisy.pin_items("rare", 20)
    noisy.pin_items("common", 30)
    noisy.workspace.write_variant("rare good", "rare bad")
    options = ("gate", "--program", "new.whip", "--baseline", "main.whip")

    dry_run = noisy.workspace.cli(*options, "--dry-run").assert_ok().out
    assert dry_run.splitlines() == [
        "dry run: the change reaches 20 of 50 pins",
        "dry run: about 40 model calls for 100 regenerations",
    ]
    assert not noisy.project.gate(**AGAINST_MAIN, dry_run=True).passed
    assert noisy.pop_prompts() == []

    output = noisy.workspace.cli(*options).assert_exit_code(1).out

    assert "error[worse:quality]" in output and "the change reached 20 of 50 pins" in output
    assert "pins/common" not in output
    assert [prompt.startswith("rare") for prompt in noisy.pop_prompts()] == [True] * 40
    assert noisy.project.gate(**AGAINST_MAIN, dry_run=True).estimate.calls == 0


@pytest.mark.slow
@pytest.mark.parametrize("baseline", [None, "main.whip"])
@pytest.mark.both_front_ends(quick=True)
def test_unchanged_noisy_program_passes_with_no_call_and_no_warning(noisy, baseline):
    noisy.set_pass_rates(1.0)
    noisy.pin_items("rare", 4, critical=True)
    noisy.set_pass_rates(0.5)
    noisy.pin_items("common", 6)

    gate = noisy.project.gate(baseline=baseline)

    assert (gate.passed, gate.findings, noisy.pop_prompts()) == (True, [], [])
    assert not any(case.reached for case in gate.cases)
    assert [row.regen for row in noisy.project.gauges("quality")] == [0]
    noisy.project.gate(baseline=baseline, again=True)
    assert len(noisy.pop_prompts()) >= 10


def test_both_versions_leave_recording_at_first_difference_and_share_equal_requests(noisy):
    steps = '  then before <- prompt "common good: before"\n  then verdict <- prompt "rare good: {{ i.text }}"\n'
    noisy.workspace.edit_file(
        "main.whip",
        '  then verdict <- prompt "rare good: {{ i.text }}"\n',
        f'{steps}  then last <- prompt "common good: last"\n',
    )
    noisy.pin_items("rare", 1)
    noisy.workspace.write_variant("rare good", "rare reworded")

    noisy.project.gate(**AGAINST_MAIN)

    assert noisy.pop_prompts() == ["rare reworded: rare False 0", "common good: last", "rare good: rare False 0"]


def test_revision_baseline_shares_answers_and_follows_recording_in_fresh_clone(noisy):
    noisy.pin_items("rare", 2)
    noisy.pin_items("common", 3)
    noisy.workspace.edit_file("main.whip", "rare good", "rare reworded")
    identity = ("-c", "user.name=whip", "-c", "user.email=whip@example.com", "-c", "commit.gpgsign=false")
    for command in (("init", "-q"), ("add", "-A"), (*identity, "commit", "-qm", "Reword")):
        subprocess.run(["git", *command], cwd=noisy.workspace.root, check=True)
    noisy.workspace.delete_store()
    noisy.workspace.edit_file("main.whip", 'i.kind != "rare"', 'i.kind == "common"')

    gate = noisy.project.gate(baseline="HEAD")

    assert gate.baseline.version != gate.candidate.version
    assert (gate.findings, [case.reached for case in gate.cases]) == ([], [False] * 5)
    assert sorted(noisy.pop_prompts()) == ["rare reworded: rare False 0", "rare reworded: rare False 1"]


@pytest.mark.parametrize(("rate", "verdict", "call_count"), [(1.0, "certified", 6), (0.0, "refuted", 6)])
def test_bar_is_decided_on_fresh_answers_and_stops_early(noisy, rate, verdict, call_count):
    noisy.workspace.edit_file("main.whip", JUDGE, f"{JUDGE}  expect P(ok) at least 0.5")
    noisy.set_pass_rates(1 - rate)
    noisy.pin_items("common", 20)
    noisy.set_pass_rates(rate)
    estimate = noisy.project.gate(dry_run=True).estimate

    standing = noisy.project.gate().gauges["quality"].standing

    assert (standing.verdict, standing.n, len(noisy.pop_prompts())) == (verdict, 6, call_count)
    assert (estimate.reached, estimate.calls, estimate.most_calls) == (0, 6, 20)
    assert noisy.project.settle("quality").n == 6


@pytest.mark.both_front_ends
def test_net_loss_passes_if_bar_is_certified(noisy):
    noisy.workspace.edit_file("main.whip", JUDGE, f"{JUDGE}  expect P(ok) at least 0.5")
    noisy.set_pass_rates(1.0)
    noisy.pin_items("rare", 1)
    noisy.pin_items("common", 15)
    noisy.pass_rates["rare bad"] = 0.0
    noisy.workspace.write_variant("rare good", "rare bad")

    gate = noisy.project.gate(**AGAINST_MAIN)

    assert (gate.passed, gate.gauges["quality"].pairs.losses) == (True, 1)


def test_model_judge_is_not_called_on_unreached_pins(noisy):
    noisy.workspace.edit_file("main.whip", JUDGE, 'judge via prompt "Is {{ result.verdict }} right?"')
    noisy.pin_items("rare", 1)
    noisy.pin_items("common", 4)
    noisy.workspace.write_variant("rare good", "rare reworded")
    noisy.server.answer = lambda request: {"ok": True, "reason": "so"} if request.schema else Completion("right")

    gate = noisy.project.gate(**AGAINST_MAIN)

    assert (gate.passed, gate.gauges["quality"].pairs.ties) == (True, 5)
    assert sum(prompt.startswith("Is") for prompt in noisy.pop_prompts()) == 2


def test_equal_regenerations_of_two_versions_share_model_judge_reading(noisy):
    noisy.workspace.edit_file("main.whip", JUDGE, 'judge via prompt "Is {{ result.verdict }} right?"')
    noisy.pin_items("common", 2)
    noisy.server.answer = lambda request: {"ok": True, "reason": "so"} if request.schema else Completion("right")
    noisy.workspace.write_variant("rare good", "rare reworded")

    results = [noisy.project.suppose(all=True, program=program) for program in ("main.whip", "new.whip")]

    assert [result.model_calls for result in results] == [6, 0]
    assert [case.readings["quality"].ok for case in results[1].cases] == [True, True]


def test_gauges_names_models_that_each_version_used(noisy):
    noisy.pin_items("common", 1)
    for model in ("small-1", "large-2"):
        noisy.workspace.write("whip.toml", f'program = "main.whip"\n{noisy.server.format_toml(model=model)}')
        noisy.project.suppose(all=True)

    headings = [line for line in noisy.workspace.cli("gauges").assert_ok().out.splitlines() if line.startswith("Sort")]

    assert [heading.split(" · ")[2] for heading in headings[:2]] == ["large-2", "small-1"]


@pytest.mark.parametrize(
    ("recorded", "fresh", "errors", "warnings"),
    [
        ("right", ["wrong", "wrong", "right"], [], ["flaky-critical:quality"]),
        ("right", ["wrong"] * 4, ["critical-failure:quality"], []),
        ("wrong", ["wrong"], ["critical-failure:quality"], []),
    ],
)
@pytest.mark.both_front_ends
def test_critical_failure_of_both_versions_is_repeated_if_recording_passed(noisy, recorded, fresh, errors, warnings):
    noisy.server.queue_replies(*map(Completion, [recorded, *fresh]))
    noisy.pin_items("rare", 1, critical=True)
    noisy.workspace.edit_file("main.whip", "rare good", "rare reworded")
    noisy.workspace.write_variant("common good", "common reworded")

    for expected_call_count in (len(fresh), 0):
        gate = noisy.project.gate(**AGAINST_MAIN)
        assert (list_rules(gate), list_rules(gate, "warning"), gate.needs_review) == (errors, warnings, bool(warnings))
        assert len(noisy.pop_prompts()) == expected_call_count


@pytest.mark.both_front_ends
def test_critical_case_that_change_broke_blocks_without_repeat(noisy):
    noisy.server.queue_replies(*map(Completion, ["right", "wrong", "right"]))
    noisy.pin_items("rare", 1, critical=True)
    noisy.workspace.write_variant("rare good", "rare reworded")

    gate = noisy.project.gate(**AGAINST_MAIN, accept_regressions=True)

    assert (list_rules(gate), len(noisy.pop_prompts())) == (["critical-regression:quality"], 2)


def test_compare_models_pairs_each_model_with_first(noisy):
    noisy.pin_items("common", 8)
    price = "price = { input = 1, output = 1 }\n"
    tables = "".join(noisy.server.format_toml(name, model=name) + price for name in ("default", "weak", "equal"))
    noisy.workspace.write("whip.toml", f'program = "main.whip"\n{tables}')
    noisy.server.answer = lambda request: Completion("wrong" if request.model == "weak" else "right")
    command = ("suppose", "--compare-models", "default,weak,equal")

    assert noisy.workspace.cli(*command, "--dry-run", "--json").assert_ok().json["calls"] == 24
    lines = [" ".join(line.split()) for line in noisy.workspace.cli(*command).assert_ok().out.splitlines()]

    assert lines[1] == "MODEL QUALITY STD.SPEND STD.LATENCY"
    assert lines[2].startswith("default 1.0000 $")
    assert lines[3].startswith("weak 0.0000 worse (+0 -8)")
    assert lines[4].startswith("equal 1.0000 undetermined (+0 -0)")
    assert len(noisy.pop_prompts()) == 24
    assert json.loads(noisy.workspace.cli(*command, "--again", "--json").assert_ok().out)["model_calls"] == 24
    for models, message in (("default", "at least two"), ("default,wek", "`weak`"), ("weak,weak", "twice")):
        assert message in noisy.workspace.cli("suppose", "--compare-models", models).assert_exit_code(2).err
