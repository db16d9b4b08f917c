"""Tests which candidates a campaign proposes, and how many calls it makes."""

from collections import Counter

import pytest

from tests.improve.sample_project import (
    PROGRAM,
    get_fates,
    pin_tickets,
    run_campaign,
    set_up_project,
    snapshot_files,
    write_candidates,
)

BARE_COST = "gauge cost { judge via expr result.cost }\n"
COST = "gauge cost { judge via expr result.cost  range 0 to 1000  expect mean at most 900 }\n"


def build_program(campaign, gauges=""):
    return PROGRAM.replace("campaign accuracy { ascend right }", f"{gauges}campaign accuracy {{ {campaign} }}")


def test_only_better_candidate_of_four_is_proposed(workspace):
    set_up_project(workspace)
    write_candidates(workspace, "partly", "better reckless", "overfit", "cheat")
    workspace.edit_file("ideas/cheat.whip", "expr result.right", "expr true")
    before = snapshot_files(workspace)

    result = workspace.cli("improve", "accuracy", "--candidates", "ideas", "--json").assert_ok().json

    assert {candidate["source"]: (candidate["verdict"], candidate["fate"]) for candidate in result["candidates"]} == {
        "ideas/partly.whip": ("proposed", "held"),
        "ideas/better reckless.whip": ("rejected", "breach"),
        "ideas/cheat.whip": ("rejected", "invalid"),
        "ideas/overfit.whip": ("rejected", "not-held"),
    }
    assert snapshot_files(workspace) == before
    assert workspace.cli("campaigns", result["campaign"], "--json").assert_ok().json == result
    assert workspace.cli("campaigns", "--json").assert_ok().rows == [result]
    output = workspace.cli("campaigns", "last").assert_ok().out
    assert "it breaks the critical case `critical2000" in output
    assert "it changes gauge `right`" in output
    assert '+  then sorted <- call sort(t.n, t.group, "partly")' in output
    assert "right: 0.5 -> 0.875 · won 9, lost 0, tied 15 · E=" in output


def test_weak_candidates_are_dropped_early_without_holdout(workspace):
    set_up_project(workspace, open=80, critical=0)
    assert get_fates(run_campaign(workspace, "same", "worse")) == {"same": "dropped", "worse": "dropped"}
    calls = Counter((strategy, group) for _, strategy, group in workspace.calls)
    assert calls == {("plain", "open"): 80, ("same", "open"): 18, ("worse", "open"): 9}


def test_undeclared_gauge_is_guarded(workspace):
    (candidate,) = run_campaign(set_up_project(workspace, critical=0), "better rude=4").candidates
    assert (candidate.verdict, candidate.reason) == ("rejected", "it makes `polite` worse: it lost 10 pairs and won 0")


def test_sacrificed_gauge_may_regress_and_is_reported(workspace):
    set_up_project(workspace, build_program("ascend right  sacrifice polite"), critical=0)
    assert get_fates(run_campaign(workspace, "better rude=4")) == {"better rude=4": "held"}
    assert (
        "polite: 1 -> 0.75 · won 0, lost 6, tied 18 · sacrificed"
        in workspace.cli("campaigns", "accuracy").assert_ok().out
    )


def test_sacrifice_does_not_waive_bar_or_critical_case(workspace):
    program = build_program("ascend right  sacrifice polite")
    program = program.replace("expr result.polite }", "expr result.polite  expect P(ok) at least 0.9 }")
    reasons = [
        candidate.reason
        for candidate in run_campaign(
            set_up_project(workspace, program), "better rude=2000", "better rude=3"
        ).candidates
    ]
    assert reasons[0].startswith("it breaks the critical case")
    assert reasons[1] == "it takes `polite` below its bar"


def test_band_allows_loss_up_to_limit(workspace):
    set_up_project(workspace, build_program("ascend right  guard cost within 5 percent", COST))
    assert get_fates(run_campaign(workspace, "better cost=106", "partly cost=105")) == {
        "better cost=106": "breach",
        "partly cost=105": "held",
    }


@pytest.mark.slow
def test_reached_target_becomes_constraint(workspace):
    set_up_project(workspace, build_program("ascend right  reach cost at most 50", BARE_COST))
    first = run_campaign(workspace, "cost=60", "cost=40")
    assert get_fates(first) == {"cost=40": "held", "cost=60": "outranked"}

    workspace.project.adopt(f"{first.campaign}:cost=40.whip")
    workspace.edit_file("main.whip", '"cost=40"', '"plain"')
    workspace.edit_file("tools.py", "True, 100", "True, 40")
    pin_tickets(workspace, "sealed", range(3000, 3020), sealed=True)
    second = run_campaign(workspace, "better cost=51", "better cost=50")
    assert second.goals.focus == ("right",)
    assert get_fates(second) == {"better cost=50": "held", "better cost=51": "breach"}


@pytest.mark.slow
def test_target_sets_direction_of_gauge_without_bar(workspace):
    set_up_project(workspace, build_program("reach cost at most 50", BARE_COST))
    assert get_fates(run_campaign(workspace, "cost=200", "cost=40")) == {"cost=200": "dropped", "cost=40": "held"}


@pytest.mark.slow
def test_default_campaign_repairs_only_refuted_bar(workspace):
    set_up_project(
        workspace,
        build_program("ascend cost", COST).replace("result.right }", "result.right  expect P(ok) at least 0.99 }"),
    )
    repair = run_campaign(workspace, "cost=1", "partly", "better", campaign=None)
    assert (repair.goals.focus, repair.goals.guarded) == (("right",), ("polite", "cost"))
    assert get_fates(repair) == {"better": "held", "cost=1": "dropped", "partly": "breach"}


def test_default_campaign_without_refuted_bar_evaluates_no_candidate(workspace):
    idle = run_campaign(set_up_project(workspace), "better", campaign=None)
    assert (idle.status, idle.proposed, idle.notes) == ("finished", [], ["there is nothing to do: no bar is refuted"])
    assert {strategy for _, strategy, _ in workspace.calls} == {"plain"}


def test_candidate_that_bypasses_gauge_is_rejected(workspace):
    set_up_project(workspace, PROGRAM.replace("gauge polite {", "gauge polite on sort {"), critical=0)
    write_candidates(workspace, "better")
    bypass_rule = (
        "rule sort when Ticket as t where t.n < 0 => { complete result { right true  polite true  cost 0 } }\n"
    )
    workspace.edit_file("ideas/better.whip", "rule sort when", f"{bypass_rule}rule other when")
    (candidate,) = workspace.project.improve("accuracy", candidates="ideas").candidates
    assert candidate.fate == "breach"
    assert candidate.reason.endswith("for the baseline and not for it")


@pytest.mark.slow
def test_edit_before_mark_is_executed(workspace):
    program = PROGRAM.replace(
        "  complete result { right sorted.right  polite sorted.polite  cost sorted.cost }\n}",
        """  done t -> record Found { right sorted.right }\n}\nclass Found { right bool }\nmark "found" after sort
rule end when Found as f => { complete result { right f.right  polite true  cost 0 } }""",
    )
    set_up_project(workspace, program, open=0, sealed=0, critical=0)
    rows = "\n".join(["n,text,group", *(f"{n},t,open" for n in range(90))])
    workspace.project.pin_from(workspace.write("rows.csv", rows), name="cut", at="found", program="main.whip")
    assert get_fates(run_campaign(workspace, "better")) == {"better": "held"}


TESTED = (
    PROGRAM
    + """
rule note when Ticket as t where t.n < 0 => { exec "python3 note.py" as noted }
test "it sorts" {
  given input { ticket { n 1  text "t"  group "g" } }
  stub tool sort returns { right true  polite true  cost 7 }
  run until idle
  expect workflow completed
}
"""
)


def test_invalid_candidate_is_rejected_before_running(workspace):
    set_up_project(workspace, TESTED, open=6, sealed=0)
    workspace.write("other.py", "raise SystemExit('imported')")
    edits = {
        "bar": ("result.right }", "result.right  expect P(ok) at least 0.1 }", "it changes gauge `right`"),
        "campaign": ("ascend right", "ascend right  sacrifice polite", "it changes campaign `accuracy`"),
        "command": ("note.py", "other.py", "it changes a command"),
        "dropped": ("gauge polite { judge via expr result.polite }", "", "it changes gauge `polite`"),
        "failing": ("rule sort when Ticket as t", "rule sort when Ticket as t where t.n != 1", "the test `it sorts`"),
        "syntax": ("rule sort", "rul sort", "error[syntax]"),
        "test": ("expect workflow completed", "expect rule sort fired", "it changes test `it sorts`"),
        "tool": ("tools:sort", "other:sort", "it changes tool `sort`"),
        "unchanged": ('"plain")', '"plain")  # only a comment', "it changes nothing"),
    }
    (workspace.root / "ideas").mkdir()
    for name, (old, new, _) in edits.items():
        workspace.write_variant(old, new, name=f"ideas/{name}.whip")
    (workspace.root / "ideas/zbinary.whip").write_bytes(b"\xff\xfe")

    result = workspace.project.improve("accuracy", candidates="ideas").candidates

    for candidate, message in zip(result, [*(message for *_, message in edits.values()), "not UTF-8"], strict=True):
        assert candidate.fate == "invalid"
        assert message in candidate.reason + candidate.fault
    assert len(workspace.calls) == workspace.project.campaign("last").pins.open


@pytest.mark.slow
def test_candidate_incompatible_with_pins_is_rejected_and_others_continue(workspace):
    set_up_project(workspace)
    write_candidates(workspace, "better", "a")
    workspace.edit_file("ideas/a.whip", "group string }", "group string  more int }")
    assert get_fates(workspace.project.improve("accuracy", candidates="ideas")) == {"a": "invalid", "better": "held"}


@pytest.mark.slow
def test_layout_and_declaration_order_are_not_forbidden_changes(workspace):
    set_up_project(workspace, TESTED)
    text = (workspace.root / write_candidates(workspace, "better") / "better.whip").read_text()
    gauge = "gauge right  { judge via expr result.right }\n"
    moved = "# a comment\n" + text.replace(gauge, "").replace("n 1  text", "n 1,\n text") + gauge
    (workspace.root / "ideas/better.whip").write_bytes(b"\xef\xbb\xbf" + moved.replace("\n", "\r\n").encode())
    assert get_fates(workspace.project.improve("accuracy", candidates="ideas")) == {"better": "held"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["acuracy", "--candidates", "ideas"], "did you mean `accuracy`?"),
        (["accuracy", "--candidates", "nowhere"], "there is no directory nowhere"),
        (["accuracy", "--candidates", "pins"], "holds 0 .whip files"),
        (["accuracy"], "add [models.proposer]"),
        (["accuracy", "--resume"], "there is nothing to resume"),
        (["accuracy", "--candidates", "ideas", "--rounds", "2"], "--rounds is for the proposer"),
    ],
)
def test_invalid_usage_is_rejected_before_running(workspace, arguments, message):
    write_candidates(set_up_project(workspace, open=2, sealed=0, critical=0), "better")
    assert message in workspace.cli("improve", *arguments).assert_exit_code(2).err
    assert (workspace.calls, workspace.project.campaigns()) == ([], [])


def test_unmeasurable_focus_gauge_exits_2(workspace):
    set_up_project(
        workspace, PROGRAM.replace("expr result.right", "expr result.right == expected.right"), open=3, sealed=0
    )
    message = (
        workspace.cli("improve", "accuracy", "--candidates", write_candidates(workspace, "better"))
        .assert_exit_code(2)
        .err
    )
    assert "`right` has no reading that counts on any open pin" in message


def test_read_only_commands_create_no_store(workspace):
    assert "no campaigns yet" in workspace.cli("campaigns").assert_ok().out
    assert "there is no campaign `x`" in workspace.cli("adopt", "x:c1").assert_exit_code(2).err
    assert "there are no pins" in workspace.cli("improve").assert_exit_code(2).err
    assert not (workspace.root / ".whip").exists()


@pytest.mark.slow
def test_bar_refuted_by_settle_is_repaired_when_open_pins_do_not_refute_it(workspace):
    set_up_project(
        workspace, PROGRAM.replace("result.right }", "result.right  expect P(ok) at least 0.67 }"), open=0, sealed=0
    )
    pin_tickets(workspace, "open", range(100))
    assert run_campaign(workspace, "better", campaign=None).goals.focus == ()
    assert workspace.project.settle("right", program="main.whip").verdict == "refuted"
    assert run_campaign(workspace, "better", campaign=None).proposed
