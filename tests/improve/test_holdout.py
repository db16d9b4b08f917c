"""Tests that repeated campaigns cannot overfit the holdout."""

import json

import pytest

from tests.improve.sample_project import PROGRAM, get_fates, pin_tickets, run_campaign, set_up_project, write_candidates
from tests.support.project_fixture import TempWorkspace


def get_sealed_strategies(workspace):
    return {strategy for _, strategy, group in workspace.calls if group == "sealed"} - {"plain"}


@pytest.mark.slow
def test_openings_accumulate_across_campaigns_until_holdout_is_retired(workspace):
    set_up_project(workspace)
    assert set(get_fates(run_campaign(workspace, "overfit 1", "overfit 2")).values()) == {"not-held"}
    second = run_campaign(workspace, "overfit 3", "partly")
    assert (second.openings, get_fates(second)) == (3, {"overfit 3": "not-held", "partly": "unconfirmed"})

    pin_tickets(workspace, "sealed", [5001], sealed=True)
    third = run_campaign(workspace, "better")
    assert (third.tags, third.proposed, third.pins.holdout, third.pins.retired) == (["unheld-out"], [], 1, 24)
    assert get_sealed_strategies(workspace) == {"overfit 1", "overfit 2", "overfit 3"}

    pin_tickets(workspace, "sealed", range(6000, 6020), sealed=True)
    (fresh,) = run_campaign(workspace, "better").proposed
    assert fresh.sealed.cases == 21


def test_first_acceptance_retires_holdout(workspace):
    assert get_fates(run_campaign(set_up_project(workspace), "better", "partly")) == {
        "better": "held",
        "partly": "outranked",
    }
    later = run_campaign(workspace, "better still")
    assert (later.tags, get_fates(later), get_sealed_strategies(workspace)) == (
        ["unheld-out"],
        {"better still": "unconfirmed"},
        {"better"},
    )


@pytest.mark.slow
def test_repeated_evaluation_reuses_result_without_calls(workspace):
    first = run_campaign(set_up_project(workspace), "overfit", "partly")
    workspace.pop_call_counts()
    again = run_campaign(workspace, "overfit", "partly")
    assert (again.tags, again.openings, get_fates(again), workspace.calls) == ([], 2, get_fates(first), [])
    assert get_fates(first) == {"overfit": "not-held", "partly": "held"}


def test_rejected_finalist_reveals_no_holdout_results(workspace):
    (finalist,) = run_campaign(set_up_project(workspace), "overfit").candidates
    assert (finalist.opened, finalist.sealed) == (True, None)
    assert "sealed1000" not in workspace.cli("campaigns", "last", "--json").out
    assert workspace.calls.count(("sort", "overfit", "sealed")) == 24


@pytest.mark.slow
def test_sealed_critical_case_rejects_finalist(workspace):
    set_up_project(workspace, critical=0)
    file = workspace.write("grave.jsonl", json.dumps({"n": 7, "text": "t", "group": "critical"}))
    workspace.project.pin_from(file, name="grave", program="main.whip", seal=1.0, critical=True)
    assert get_fates(run_campaign(workspace, "better reckless")) == {"better reckless": "not-held"}


@pytest.mark.slow
def test_third_of_pins_is_split_off_when_none_is_sealed(workspace):
    campaign = run_campaign(set_up_project(workspace, open=120, sealed=0), "better")
    assert (campaign.pins.split, campaign.pins.open + campaign.pins.holdout) == (True, 121)
    assert 28 <= campaign.pins.holdout == campaign.proposed[0].sealed.cases <= 52


def test_searched_input_cannot_join_holdout(workspace):
    run_campaign(set_up_project(workspace, sealed=2), "same")
    for path in sorted(workspace.root.glob("pins/open*"))[:25]:
        path.write_text(path.read_text().replace('"sealed": false', '"sealed": true'))
    pins = run_campaign(workspace, "better").pins
    assert (pins.holdout, pins.retired) == (2, 25)


def test_too_small_holdout_proposes_no_candidate(workspace):
    set_up_project(workspace, sealed=7)
    output = workspace.cli("improve", "accuracy", "--candidates", write_candidates(workspace, "better")).assert_ok().out
    assert "[unheld-out]: finished, 0 of 1 candidate proposed" in output
    assert "a holdout needs at least 8" in output
    assert not get_sealed_strategies(workspace)


@pytest.mark.slow
def test_focus_gauges_share_significance_level(workspace):
    """Eight wins are significant for one focus gauge, but not for one of two."""
    set_up_project(workspace, PROGRAM + "campaign both { ascend right, polite }\n", sealed=16)
    assert get_fates(run_campaign(workspace, "better", campaign="both")) == {"better": "not-held"}
    assert get_fates(run_campaign(workspace, "better")) == {"better": "held"}


NOISE = """
import random

@whip.tool(repeatable=True)
def sort(n: int, group: str, strategy: str) -> dict:
    return {{"right": random.Random(f"{seed} {{n}} {{strategy}}").random() < 0.5, "polite": True, "cost": 0}}
"""


def run_noisy_campaign(directory, seed):
    with TempWorkspace(directory) as workspace:
        workspace.write_tools(NOISE.format(seed=seed))
        workspace.write_program(PROGRAM)
        pin_tickets(workspace, "open", range(30))
        pin_tickets(workspace, "sealed", range(1000, 1030), sealed=True)
        return run_campaign(workspace, *(f"roll{number}" for number in range(20)))


@pytest.mark.slow
def test_noise_is_proposed_in_at_most_five_percent_of_campaigns(tmp_path):
    campaigns = [run_noisy_campaign(tmp_path / str(seed), seed) for seed in range(100)]
    finalist_count = sum(any(candidate.opened for candidate in campaign.candidates) for campaign in campaigns)
    proposal_count = sum(bool(campaign.proposed) for campaign in campaigns)
    print(f"of {len(campaigns)} campaigns, {finalist_count} had a finalist and {proposal_count} proposed one")
    assert finalist_count >= 20  # Enough finalists that the holdout is what rejects them.
    assert proposal_count <= 5


@pytest.mark.slow
def test_acceptance_is_invalidated_when_file_read_by_tool_changes(workspace):
    workspace.write("rules.txt", "one")
    rules_file = str(workspace.root / "rules.txt")
    set_up_project(workspace).edit_file(
        "tools.py", "strategy.split()", f"strategy.split() + [open({rules_file!r}).read()]"
    )
    assert get_fates(run_campaign(workspace, "better")) == {"better": "held"}
    workspace.write("rules.txt", "another")
    assert get_fates(run_campaign(workspace, "better")) == {"better": "unconfirmed"}


def test_incompatible_sealed_pin_is_reported_and_finalist_stays_pending(workspace):
    set_up_project(workspace, critical=0).edit_file("main.whip", "group string }", 'group "open" }')
    output = (
        workspace.cli("improve", "accuracy", "--candidates", write_candidates(workspace, "better"))
        .assert_exit_code(2)
        .err
    )
    assert "lacks the case `sealed1000" in output
    assert workspace.project.campaign("last").candidates[0].verdict == "pending"
