"""Tests `settle --audit`, `review` and `agreement`. Every human verdict here is simulated."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.experiments.sample_project import TOOLS, WORK_CALL, SampleProject
from whip.errors import WhipError
from whip.stats.sequential import BarEvidence

JUDGE = "result.value < 100"
GAUGE = f"gauge right {{\n  judge via expr {JUDGE}\n  expect P(ok) at least 0.3\n}}\n"
CERTIFYING_COUNT = BarEvidence(0.65).more_needed


def create_project(workspace, numbers, gauge=GAUGE, **options):
    fixture = SampleProject(workspace, gauge, **options)
    fixture.pin(numbers)
    return fixture


def simulate_audit(fixture, is_good=lambda n: True, **options):
    """Review each pending run by its ticket number until none is left. Return the result and the reviewed runs."""
    reviewed = {}
    while (result := fixture.settle(audit=True, **options)).pending_reviews:
        for pending in result.pending_reviews:
            reviewed[pending.scenario] = pending.run
            fixture.project.review(
                "right", pending.run, passed=is_good(int(pending.scenario[1:])), reviewer="simulated"
            )
    return result, reviewed


def regenerate_pins(fixture):
    return {case.scenario: case.run for case in fixture.suppose().cases}


def list_review_files(fixture):
    return sorted((fixture.root / "pins/reviews").rglob("*.json"))


def test_audit_waits_for_reviews_and_then_certifies(workspace):
    fixture = create_project(workspace, range(100, 115))  # The judge fails them all, so each needs a review.
    first = fixture.cli("settle", "right", "--audit", "--json").assert_exit_code(3).json
    assert (first["verdict"], first["audited"], first["draws"], first["curve"]) == ("undetermined", True, [], [])
    assert [list(pending) for pending in first["pending_reviews"]] == [["scenario", "run"]] * CERTIFYING_COUNT
    runs = [pending["run"] for pending in first["pending_reviews"]]
    assert runs[0] in fixture.cli("settle", "right", "--audit").assert_exit_code(3).out
    for run in runs[1:]:
        fixture.project.review("right", run, passed=True)
    skipped = fixture.settle(audit=True)
    assert (skipped.n, [pending.run for pending in skipped.pending_reviews]) == (0, runs[:1])

    fixture.cli("review", "right", runs[0], "--pass").assert_ok()
    out = fixture.cli("settle", "right", "--audit").assert_ok().out
    assert out.startswith(f"settle right: certified (audited · {CERTIFYING_COUNT} inputs counted")
    assert "the risk of a false certificate is at most 0.05" in out
    curve = fixture.settle(audit=True).curve
    assert [point.e_met for point in curve] == [BarEvidence(0.65, [1] * n).e_met for n in range(1, len(runs) + 1)]

    fixture.cli("review", "right", runs[2], "--undo").assert_ok()
    assert fixture.get_gauge_row().stale == "a human verdict has changed"
    undone = fixture.settle(audit=True)
    assert (undone.verdict, undone.n, len(undone.pending_reviews)) == ("undetermined", 2, 1)


def test_audit_refutes_what_a_lenient_judge_certifies(workspace):
    fixture = create_project(workspace, range(40), GAUGE.replace("0.3", "0.8"))
    result, _ = simulate_audit(fixture, lambda n: False)
    assert (result.verdict, result.exit_code) == ("refuted", 1)
    assert {point.x for point in result.curve} <= {0, 1}
    out = fixture.cli("settle", "right").assert_ok().out
    assert "unaudited: the verdict is only about what the judge scores" in out
    assert "false certificate" not in out
    row = fixture.get_gauge_row()
    assert (row.verdict, row.audited) == ("refuted", True)


@pytest.mark.slow
def test_gate_requires_an_audit_and_every_output_names_it(workspace):
    fixture = create_project(workspace, range(100, 115))  # The judge alone refutes the bar.
    unaudited = fixture.cli("gate").assert_exit_code(1).out
    assert "(unaudited)" in unaudited
    requirement = ("gate", "--require", "right:audited")
    (demand,) = fixture.cli(*requirement, "--json").assert_exit_code(1).json["demands"]
    assert (demand["met"], len(demand["pending_reviews"])) == (False, CERTIFYING_COUNT)
    for pending in demand["pending_reviews"]:
        fixture.project.review("right", pending["run"], passed=True)
    out = fixture.cli(*requirement, "--out", "out").assert_ok().out
    assert f"require right:audited: met, certified at N={CERTIFYING_COUNT} (audited)" in out
    assert json.loads((fixture.root / "out/gate.json").read_text())["gauges"]["right"]["standing"]["audited"]
    assert "), audited" in (fixture.root / "out/summary.md").read_text().replace("\\", "")
    assert f"certified (N={CERTIFYING_COUNT}, audited)" in fixture.cli("gauges").out
    assert f"right: certified (audited · {CERTIFYING_COUNT} inputs" in fixture.cli("report").out
    assert fixture.project.report().settled[0].curve == fixture.settle(audit=True).curve
    fixture.delete_store()
    fixture.cli(*requirement).assert_ok()


def test_gate_estimates_an_audit_without_running_it(workspace):
    fixture = create_project(workspace, range(15))
    plain = fixture.project.gate("main.whip", dry_run=True).estimate
    audited = fixture.project.gate("main.whip", require=["right:audited"], dry_run=True).estimate
    assert (audited.cases - plain.cases, fixture.pop_call_counts()) == (CERTIFYING_COUNT, {})


def test_edited_judge_gets_a_new_selection_and_counts_as_a_try(workspace):
    fixture = create_project(workspace, range(30), GAUGE.replace("0.3", "0.9"))
    assert simulate_audit(fixture)[0].tries == 1
    fixture.edit_file("main.whip", JUDGE, "result.value < 99")
    result = fixture.settle(audit=True)
    assert (result.tries, bool(result.pending_reviews), fixture.settle().tries) == (2, True, 1)


def test_audit_reviews_every_failure_and_ignores_unselected_verdicts(workspace):
    fixture = create_project(workspace, [*range(30), 100, 101], GAUGE.replace("0.3", "0.9"))
    result, reviewed = simulate_audit(fixture, lambda n: n != 100)
    assert {"t100", "t101"} < reviewed.keys()
    assert 5 < len(reviewed) - 2 < 25
    assert sorted(point.x for point in result.curve) == [0.5] + [1] * 31
    assert (result.reviews, result.failed, result.mean) == (len(reviewed), 1, pytest.approx(31 / 32))
    unselected = next(sample for sample in result.draws if not sample.reviewed)
    fixture.project.review("right", unselected.run, passed=False)
    assert fixture.settle(audit=True).curve == result.curve


def test_verdict_follows_the_output_across_versions_stores_and_pruning(workspace):
    fixture = create_project(workspace, range(100, 104))
    simulate_audit(fixture)
    fixture.project.prune("0s", apply=True)
    assert fixture.settle(audit=True).reviews == 4
    fixture.delete_store()
    fixture.write_tools(TOOLS.replace('called("work", n)\n    return n', "return n + (n == 101)"))
    assert [pending.scenario for pending in fixture.settle(audit=True).pending_reviews] == ["t101"]
    program = fixture.write_variant("call send(worked)", "call send(worked + 1)")
    assert len(fixture.settle(audit=True, program=program).pending_reviews) == 4


def test_removing_a_pin_that_a_reviewer_failed_does_not_help(workspace):
    fixture = create_project(workspace, range(20), GAUGE.replace("0.3", "0.9"))
    name, run = next(iter(simulate_audit(fixture)[1].items()))
    fixture.project.review("right", run, passed=False, reviewer="simulated")
    fixture.project.unpin([name])
    assert fixture.settle(audit=True).failed == 1
    program = fixture.write_variant(WORK_CALL, "call work(f.value + 0)")
    result, _ = simulate_audit(fixture, program=program)
    assert (result.removed_failures, result.holes) == (1, 1)


def test_relabelling_a_reviewed_miss_keeps_its_weight(workspace):
    fixture = create_project(
        workspace, range(20), "gauge right { judge via expr result.value == expected.value  expect P(ok) at least 0.9 }"
    )
    name, run = next(iter(simulate_audit(fixture)[1].items()))
    fixture.project.review("right", run, passed=False, reviewer="simulated")
    fixture.relabel_pin(name, {"value": -1})
    assert min(point.x for point in fixture.settle(audit=True).curve) == 0


def test_concurrent_reviewers_keep_their_verdicts_and_a_failure_counts(workspace):
    fixture = create_project(workspace, [100])
    run = fixture.settle(audit=True).pending_reviews[0].run
    with ThreadPoolExecutor(6) as pool:
        list(
            pool.map(lambda n: fixture.project.review("right", run, passed=n > 0, reviewer=f"simulated {n}"), range(6))
        )
    agreement = fixture.project.agreement("right")
    assert (len(agreement.reviewers), agreement.disputed, fixture.settle(audit=True).failed) == (6, 1, 1)
    fixture.project.undo_review("right", run, reviewer="simulated 0")
    assert fixture.settle(audit=True).passed == 1


def test_reviews_of_two_branches_merge_and_name_the_git_user(workspace):
    def run_git(*arguments):
        subprocess.run(["git", *arguments], cwd=workspace.root, check=True, capture_output=True)

    fixture = create_project(workspace, [100])
    run = fixture.settle(audit=True).pending_reviews[0].run
    run_git("init", "-b", "base")
    run_git("config", "user.email", "reviewer@example.com")
    run_git("-c", "user.name=base", "commit", "--allow-empty", "-m", "base")
    for name in ("first", "second"):
        run_git("switch", "-c", name, "base")
        run_git("config", "user.name", name)
        fixture.project.review("right", run, passed=True)
        run_git("add", "pins/reviews")
        run_git("commit", "-m", name)
    run_git("merge", "first", "-m", "merge")
    assert fixture.project.agreement("right").reviewers == ["first", "second"]


def test_forget_erases_verdicts_on_the_input_and_reasons_that_quote_it(workspace):
    fixture = create_project(workspace, [55512345, 101, 102])
    runs = regenerate_pins(fixture)
    for name, reason in (("t55512345", ""), ("t101", "confused with 55512345"), ("t102", "fine")):
        fixture.project.review("right", runs[name], passed=True, reason=reason)
    assert fixture.project.forget("ticket.n", 55512345, apply=True).remaining == []
    assert [json.loads(path.read_text())["scenario"] for path in list_review_files(fixture)] == ["t102"]


def test_agreement_rescores_an_edited_judge_without_running_the_program(workspace):
    fixture = create_project(workspace, [1, 2, 3, 60, 100, 101])
    runs = regenerate_pins(fixture)
    for name, run in runs.items():
        fixture.project.review("right", run, passed=name not in ("t60", "t100"), reason=f"about {name}")
    fixture.pop_call_counts()
    result = fixture.project.agreement("right")
    assert (result.both_passed, result.misses, result.false_alarms, result.both_failed) == (3, 1, 1, 1)
    assert (result.miss_rate.value, result.false_alarm_rate.value, result.kappa) == (0.5, 0.25, 0.25)
    out = fixture.cli("agreement", "right").assert_ok().out
    assert f"miss: t60 ({runs['t60']})" in out
    assert "fail (about t60)" in out
    fixture.edit_file("main.whip", JUDGE, "result.value < 50")
    edited = fixture.project.agreement("right")
    assert (edited.misses, edited.both_failed, fixture.pop_call_counts()) == (0, 2, {})
    fixture.delete_store()  # The recordings have the same outputs.
    assert fixture.project.agreement("right").n == 6


def test_agreement_corrects_for_the_sampling_of_an_audit(workspace):
    fixture = create_project(workspace, [*range(20), *range(100, 105)], GAUGE.replace("0.3", "0.9"))
    unreviewed_names = {"t100", "t101"}
    for pending in fixture.settle(audit=True).pending_reviews:
        if pending.scenario not in unreviewed_names:
            fixture.project.review("right", pending.run, passed=False)
    result = fixture.project.agreement("right")
    assert result.misses < 20
    assert (result.both_failed, result.miss_rate.value) == (3, pytest.approx(20 / 25))


def test_live_run_can_be_reviewed(workspace):
    fixture = SampleProject(workspace, GAUGE)
    run = fixture.project.run("main.whip", input={"n": 7}).id
    assert '"value": 7' in fixture.cli("review", "right", run, "--show").assert_ok().out.replace('":7', '": 7')
    fixture.project.review("right", run, passed=False)
    assert fixture.project.agreement("right", program="main.whip").misses == 1


def test_invalid_requests_record_nothing(workspace):
    fixture = create_project(workspace, [1], GAUGE + "gauge size { judge via expr 0.5  expect mean at least 0.4 }")
    run = regenerate_pins(fixture)["t1"]
    for arguments, message in (
        (("review", "right", run), "exactly one of"),
        (("review", "rigth", run, "--pass"), "no gauge `rigth`"),
        (("review", "right", "ins_0", "--pass"), "there is no run"),
        (("review", "right", run, "--undo"), "has no verdict"),
        (("review", "right", run, "--fail", "--reason", "wrote to someone@gmail.com"), "sensitive data"),
        (("settle", "size", "--audit"), "cannot be audited"),
        (("gate", "--require", "size:audited"), "cannot be audited"),
    ):
        assert message in fixture.cli(*arguments).assert_exit_code(2).err
    with pytest.raises(WhipError, match="must be True or False"):
        fixture.project.review("right", run, passed="false")
    assert list_review_files(fixture) == []
