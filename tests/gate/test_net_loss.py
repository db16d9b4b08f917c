"""Tests that a gauge with more losses than wins passes only with a proof or an explicit acceptance."""

import json

import pytest

from tests.support.release_project import EXPECTED, ReleaseProject, get_finding_rules


def compare_counts(workspace, *options, wins=0, losses=0, ties=0):
    pairs = [(False, True)] * wins + [(True, False)] * losses + [(True, True)] * ties
    for side, name in enumerate(("old.jsonl", "new.jsonl")):
        rows = (json.dumps({"case": f"c{index}", "ok": pair[side]}) for index, pair in enumerate(pairs))
        workspace.write(name, "\n".join(rows))
    return workspace.cli("compare", "old.jsonl", "new.jsonl", "--json", *options)


@pytest.mark.parametrize(
    ("wins", "losses", "ties", "exit_code", "errors"),
    [
        (0, 5, 0, 3, ["unverified:regression:ok"]),
        (1, 7, 32, 3, ["unverified:regression:ok"]),
        (0, 6, 0, 1, ["worse:ok"]),
        (3, 3, 0, 0, []),
        (0, 1, 199, 0, []),
    ],
)
def test_compare_decides_net_loss(workspace, wins, losses, ties, exit_code, errors):
    gate = compare_counts(workspace, wins=wins, losses=losses, ties=ties).assert_exit_code(exit_code).json
    assert get_finding_rules(gate) == errors


def test_net_loss_names_cases_and_pin_count_that_decides(workspace):
    evidence = compare_counts(workspace, losses=5).json["findings"][0]["evidence"]
    assert "it lost 5 (c0, c1, c2, c3, c4), won 0 and tied 0" in evidence
    assert evidence.endswith("about 1 more pin would decide")


def test_accept_regressions_does_not_accept_proven_loss(workspace):
    compare_counts(workspace, "--accept-regressions", losses=5).assert_ok()
    compare_counts(workspace, "--accept-regressions", losses=6).assert_exit_code(1)


@pytest.mark.both_front_ends
def test_five_losses_of_five_need_acceptance_which_goes_into_receipt(workspace):
    app = ReleaseProject(workspace)
    workspace.edit_file("main.whip", "expect P(ok) at least 0.5", "")
    app.set_answers(EXPECTED)
    app.pin().require_approval().relabel_pin("safety", critical=False)
    app.set_answers(dict.fromkeys(EXPECTED, "garbage"))

    output = app.whip("gate").assert_exit_code(3).out

    assert "cases passed: 5/5 -> 0/5" in output and "error[unverified:regression:correct]" in output
    app.whip("approve", "--key", app.get_key_path()).assert_exit_code(1)
    receipt_file = app.approve("--accept-regressions")["file"]
    assert json.loads((app.root / receipt_file).read_text())["accepted_regressions"] is True
