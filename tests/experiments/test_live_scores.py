import random
from statistics import mean

import pytest

from tests.experiments.sample_project import CORRECTNESS_GAUGE, PROGRAM, TOOLS, WORK_CALL, SampleProject
from whip.errors import WhipError

POSITIVE = "gauge right { judge via expr result.value >= 0  expect P(ok) at least 0.9 }"


def run_tickets(fixture, numbers, program="main.whip"):
    return fixture.project.run_many(program, [{"n": n} for n in numbers])


def test_live_and_regenerated_readings_are_separate_per_version(workspace):
    fixture = SampleProject(workspace, POSITIVE)
    fixture.pin([1, 2])
    run_tickets(fixture, [-1, -2])
    fixture.settle()
    fixture.suppose(program=fixture.write_variant(WORK_CALL, "call work(-1)"))
    rows = {row["program"]: row for row in fixture.cli("gauges", "right", "--json").assert_ok().rows}
    old, new = rows["main.whip"], rows["new.whip"]
    assert (old["mean"], old["live"], old["regen"], old["regen_mean"], old["verdict"]) == (0.5, 4, 2, 1, "undetermined")
    assert (new["mean"], new["mean_of"], new["live"], new["regen"], new["verdict"]) == (0, "regen", 0, 2, None)
    assert "0.5000 (N=4)" in fixture.cli("gauges").assert_ok().out


def test_old_version_keeps_readings_after_program_edit_or_deletion(workspace):
    fixture = SampleProject(workspace, POSITIVE)
    run_tickets(fixture, [1, -1])
    fixture.edit_file("main.whip", WORK_CALL, "call work(1)")
    run_tickets(fixture, [-1])
    assert [(row.current, row.live, row.mean) for row in fixture.project.gauges("right")] == [
        (True, 1, 1),
        (False, 2, 0.5),
    ]
    (fixture.root / "main.whip").unlink()
    (fixture.root / "tools.py").unlink()
    assert [row.live for row in fixture.project.gauges("right")] == [1, 2]


@pytest.mark.both_front_ends
def test_rehearsal_produces_no_live_reading(workspace):
    fixture = SampleProject(workspace, POSITIVE, toml='program = "main.whip"')
    fixture.project.run("main.whip", {"n": 1}, rehearse=True)
    assert (fixture.get_gauge_row().live, fixture.get_gauge_row().mean) == (0, None)


@pytest.mark.both_front_ends
def test_finished_run_is_judged_once(workspace):
    judge = "\n@whip.judge\ndef judge(record):\n    return called('judge') == 0\n"
    fixture = SampleProject(workspace, 'gauge right { judge via python "tools:judge" }', tools=TOOLS + judge)
    fixture.cli("run", "main.whip", "--input", {"n": 1}).assert_ok()
    assert fixture.calls.count(("judge",)) == 1
    assert (fixture.get_gauge_row().live, fixture.get_gauge_row().mean, fixture.calls.count(("judge",))) == (1, 1, 1)


@pytest.mark.both_front_ends
def test_scores_lost_in_crash_are_recomputed(workspace):
    fixture = SampleProject(workspace, POSITIVE)
    run_tickets(fixture, [1, -1])
    fixture.close()
    with fixture.connect_database() as db:
        assert db.execute("DELETE FROM live_readings") == db.execute("DELETE FROM live_runs") == 2
    assert (fixture.get_gauge_row().live, fixture.get_gauge_row().mean, fixture.get_gauge_row("std.latency").live) == (
        2,
        0.5,
        2,
    )


@pytest.mark.both_front_ends
def test_late_or_corrected_label_rescores_run(workspace):
    fixture = SampleProject(workspace, CORRECTNESS_GAUGE)
    runs = run_tickets(fixture, [1, 2, 3])
    assert fixture.get_gauge_row().live == 0
    assert fixture.project.label_runs("n", {"1": {"value": 1}, "2": {"value": 0}, "9": {"value": 9}}) == ({"1", "2"}, 2)
    assert (fixture.get_gauge_row().live, fixture.get_gauge_row().mean, fixture.project.failing("right")) == (
        2,
        0.5,
        [runs[1].id],
    )
    fixture.project.label_runs("n", {"2": {"value": 2}})
    assert (fixture.get_gauge_row().live, fixture.project.failing("right")) == (2, [])


@pytest.mark.both_front_ends
def test_added_gauge_scores_existing_runs_of_version(workspace):
    fixture = SampleProject(workspace, "")
    run_tickets(fixture, [1, -1])
    fixture.write_program(PROGRAM + POSITIVE)
    assert (fixture.get_gauge_row().live, fixture.get_gauge_row().mean) == (2, 0.5)


@pytest.mark.both_front_ends
def test_score_on_wrong_side_of_mean_bar_fails(workspace):
    fixture = SampleProject(
        workspace, "gauge right { judge via expr result.value  range 0 to 10  expect mean at most 5 }"
    )
    runs = run_tickets(fixture, [2, 5, 8])
    assert fixture.project.failing("right") == [runs[2].id]
    with pytest.raises(WhipError, match="did you mean `right`"):
        fixture.project.failing("rigth")


def test_run_waiting_for_signal_is_judged_only_after_it_ends(workspace):
    waiting = PROGRAM.replace("then sent <-", "then go <- wait desk.go\n then sent <-") + "signal desk.go { by string }"
    fixture = SampleProject(workspace, POSITIVE, program=waiting)
    (run,) = run_tickets(fixture, [1])
    assert (run.status, fixture.get_gauge_row().live) == ("waiting", 0)
    fixture.cli("signal", run.id, "desk.go", "--data", {"by": "a"}).assert_ok()
    fixture.cli("worker", "--until-idle").assert_ok()
    assert (fixture.get_gauge_row().live, fixture.get_gauge_row().mean) == (1, 1)


def test_service_keeps_only_latest_reading(workspace):
    workspace.write_program("""
        @service
        workflow Count
        signal tick.tock { n int }
        class Seen { n int }
        rule note when tick.tock as t => { record Seen { n t.n } }
        gauge busy { judge via expr count(Seen) > 0 }
    """)
    run = workspace.project.run("main.whip", {})
    assert [(row.live, row.mean) for row in workspace.project.gauges("busy")] == [(1, 0)]
    workspace.cli("signal", run.id, "tick.tock", "--data", {"n": 1}).assert_ok()
    workspace.cli("worker", "--until-idle").assert_ok()
    assert [(row.live, row.mean) for row in workspace.project.gauges("busy")] == [(1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "stale"),
    [
        (lambda fixture: fixture.edit_file("main.whip", "0.5", "0.95"), "the bar has changed"),
        (lambda fixture: fixture.edit_file("main.whip", "==", "!="), "the judge has changed"),
        (lambda fixture: fixture.pin([9], wrong=[9]), "the pins have changed"),
        (lambda fixture: fixture.relabel_pin("t1", {"value": 0}), "the pins have changed"),
        (lambda fixture: fixture.suppose(again=True), "a new attempt has begun"),
    ],
)
@pytest.mark.both_front_ends
def test_stale_verdict_is_hidden(workspace, change, stale):
    fixture = SampleProject(workspace, CORRECTNESS_GAUGE.replace("0.9", "0.5"))
    fixture.pin(range(6))
    fixture.settle()
    assert (fixture.get_gauge_row().verdict, fixture.get_gauge_row().settled_n) == ("certified", 6)
    change(fixture)
    assert (fixture.get_gauge_row().verdict, fixture.get_gauge_row().stale) == (None, stale)


@pytest.mark.slow
def test_drift_to_70_percent_is_flagged_after_about_50_runs_and_stable_rate_is_not(workspace):
    fixture, rng = SampleProject(workspace, POSITIVE), random.Random(6)

    def simulate_traffic(rate, runs):
        run_tickets(fixture, [1 if rng.random() < rate else -1 for _ in range(runs)])

    fixture.pin(range(36))
    assert fixture.settle().verdict == "certified"
    simulate_traffic(0.93, 500)
    assert fixture.get_gauge_row().drift is None
    waits = []
    for _ in range(7):
        simulate_traffic(0.7, 150)
        waits.append(fixture.get_gauge_row().drift.after)
        assert "DRIFT" in fixture.cli("gauges").assert_ok().out
        assert "DRIFT" not in fixture.cli("gauges", "right", "--acknowledge").assert_ok().out
    assert 30 < mean(waits[1:]) < 75


@pytest.mark.both_front_ends
def test_uncertified_bar_has_no_drift_detection(workspace):
    fixture = SampleProject(workspace, POSITIVE)
    run_tickets(fixture, [-1] * 20)
    assert fixture.get_gauge_row().drift is None


@pytest.mark.both_front_ends
def test_run_with_input_label_is_judged_once_using_label(workspace):
    judge = "\n@whip.judge\ndef judge(record):\n    return called('judge', record['expected']) == 0\n"
    fixture = SampleProject(workspace, 'gauge right { judge via python "tools:judge" }', tools=TOOLS + judge)
    fixture.cli(
        "run", "main.whip", "--inputs", fixture.write("in.jsonl", '{"n": 1, "expected": {"value": 1}}')
    ).assert_ok()
    assert fixture.get_gauge_row().live == 1
    assert [call for call in fixture.calls if call[0] == "judge"] == [("judge", {"value": 1})]
