import asyncio
import time

import pytest

import whip
from tests.experiments.sample_project import CORRECTNESS_GAUGE, PROGRAM, TOOLS, WORK_CALL, SampleProject
from whip.store.log import Log


@pytest.mark.both_front_ends
def test_run_pin_suppose_and_settle_work_without_settings(workspace):
    fixture = SampleProject(workspace)
    (fixture.root / "whip.toml").unlink()
    run = fixture.cli("run", "main.whip", "--input", {"n": 3}, "--json").assert_ok().json["run"]
    fixture.cli("pin", run, "at", "found", "--as", "login-case", "--expect", {"value": 3}).assert_ok()
    fixture.pop_call_counts()
    lines = (
        fixture.cli("suppose", "login-case", "--program", fixture.write_variant(WORK_CALL, "call work(f.n)"))
        .assert_ok()
        .out.splitlines()
    )
    assert lines[:2] == [
        "suppose `login-case` (prefix-replay)",
        "  right: 1.0000 -> 1.0000 ✓ · P(better)=50% · N=1 pair",
    ]
    assert lines[2].startswith("  · replay: prefix-replay: ") and lines[2].endswith(" events replayed, 0 refires")
    assert lines[3] == "  · held: send(value 3) was not executed"
    assert fixture.pop_call_counts() == {"work": 1}
    assert "1 of 1 passed" in fixture.cli("settle", "right").assert_exit_code(3).out


@pytest.mark.both_front_ends
def test_suppose_shows_changes_and_their_direction(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([1, 2, 3])
    fixture.relabel_pin("t3", {"value": 4})
    new = fixture.write_variant(WORK_CALL, "call work(f.value + 1)")
    assert "  · changed: result.value: 1 -> 2" in fixture.cli("suppose", "t1", "--program", new).assert_ok().out
    result = fixture.cli("suppose", "--all", "--program", new, "--json").assert_ok().json
    assert [(case["scenario"], case["status"], case["result"]) for case in result["cases"]] == [
        (f"t{n}", "completed", {"value": n + 1}) for n in (1, 2, 3)
    ]
    right = result["gauges"]["right"]
    assert (right["wins"], right["losses"], right["ties"], right["mean_difference"]) == (1, 2, 0, pytest.approx(-1 / 3))
    out = fixture.cli("suppose", "--all", "--program", new).assert_ok().out
    assert "worse: t1: result.value: 1 -> 2" in out
    assert "better: t3" in out


@pytest.mark.both_front_ends
def test_p_better_accumulates_pairs_of_version_without_duplicates(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([1, 2])
    new = fixture.write_variant(WORK_CALL, "call work(0)")
    seen = [fixture.suppose(name, program=new).gauges["right"] for name in ("t1", "t1", "t2")]
    assert [item.losses for item in seen] == [1, 1, 2]
    assert seen[0].p_better == pytest.approx(0.181690, abs=1e-6)
    assert fixture.pop_call_counts() == {"work": 2}
    assert fixture.suppose("t1").gauges["right"].pairs == 1


def test_edit_before_cut_is_reported_and_exercised_by_from_start(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([1])
    new = fixture.write_variant("value found", "value found + 1")
    fixture.settle(program=new)
    out = fixture.cli("suppose", "t1", "--program", new).assert_exit_code(3).out
    assert "(prefix-replay)" in out and "1.0000 -> 1.0000" in out and "✓" not in out
    assert "not exercised in the replayed prefix: rule `find`" in out
    fixture.pop_call_counts()
    (case,) = fixture.suppose("t1", program=new, from_start=True).cases
    assert (case.mode, case.result, fixture.pop_call_counts()) == ("input-replay", {"value": 2}, {})


def test_degraded_pin_is_reported(workspace):
    fixture = SampleProject(workspace, program=PROGRAM.replace("done t -> record", "record"))
    fixture.pin([1])
    outcome = fixture.cli("suppose", "t1", "--program", fixture.write_variant(WORK_CALL, "call work(f.n)")).assert_ok()
    assert "DEGRADED TO INPUT REPLAY" in outcome.err
    assert "left its trigger live" in outcome.out


@pytest.mark.both_front_ends
def test_blocked_case_reports_hint_and_produces_no_pair(workspace):
    fixture = SampleProject(
        workspace, tools=TOOLS.replace("@whip.tool(repeatable=True)\nasync def work", "@whip.tool\nasync def work")
    )
    fixture.pin([1])
    new = fixture.write_variant(WORK_CALL, "call work(5)")
    assert "stand_in=" in fixture.cli("suppose", "t1", "--program", new).assert_exit_code(3).out
    result = fixture.suppose(program=new)
    assert (result.cases[0].status, result.gauges["right"].pairs, fixture.pop_call_counts()) == ("blocked", 0, {})


def test_input_with_type_mismatch_is_error_and_can_be_unpinned(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([1])
    new = fixture.write_variant("class Ticket { n int }", "class Ticket { n int  more int }")
    assert "input is invalid for" in fixture.cli("settle", "right", "--program", new).assert_exit_code(4).out
    fixture.project.unpin("t1")
    assert fixture.settle(program=new).inputs == 0


@pytest.mark.both_front_ends
def test_recording_pinned_twice_is_regenerated_once_and_judged_per_label(workspace):
    fixture = SampleProject(workspace)
    (run,) = fixture.pin([1])
    fixture.project.pin(run.id, at="found", name="t1-duplicate", expected={"value": 2})
    assert [case.readings["right"].ok for case in fixture.suppose().cases] == [True, False]
    assert fixture.pop_call_counts() == {"work": 1}


def test_tag_or_all_selects_unsealed_pins_of_workflow(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([1], tags=["vip"])
    fixture.pin([2])
    fixture.pin([3], tags=["vip"], sealed=True)
    other = fixture.write_program(
        "workflow Other(n: int) -> int\nrule r when started => { complete result 1 }", "other.whip"
    )
    fixture.project.pin(fixture.project.run(other, {"n": 1}).id, name="other")
    assert [case.scenario for case in fixture.project.suppose(tag="vip").cases] == ["t1"]
    assert "--program" in fixture.cli("suppose", "--all").assert_exit_code(2).err
    result = fixture.suppose(program="main.whip")
    assert ([case.scenario for case in result.cases], len(result.notes)) == (["t1", "t2"], 2)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((), "exactly one of"),
        (("t1", "--all"), "exactly one of"),
        (("t11",), "did you mean `t1`"),
        (("--tag", "x"), "no pin has"),
    ],
)
def test_invalid_pin_selection_is_usage_error(workspace, arguments, expected):
    fixture = SampleProject(workspace)
    fixture.pin([1])
    assert expected in fixture.cli("suppose", *arguments).assert_exit_code(2).err


def test_control_characters_from_run_are_escaped(workspace):
    judge = "\n@whip.judge\ndef judge(record):\n    return {'ok': False, 'reason': '\\x1b[2Jboo\\nsettle: certified'}\n"
    fixture = SampleProject(workspace, 'gauge right { judge via python "tools:judge" }', tools=TOOLS + judge)
    fixture.pin([1])
    assert "\\x1b[2Jboo\\nsettle" in fixture.cli("suppose", "t1").assert_ok().out


@pytest.mark.parametrize("seconds_to_write", [0, 0.1])
@pytest.mark.both_front_ends
def test_concurrent_experiments_on_caller_loop_share_regenerations(workspace, monkeypatch, seconds_to_write):
    fixture = SampleProject(workspace, CORRECTNESS_GAUGE.replace("0.9", "0.5"))
    fixture.pin(range(6))
    steps, write = [], Log.write_batch
    # On a slow disk, the second experiment requests the regeneration before the first has stored it.
    monkeypatch.setattr(Log, "write_batch", lambda log, writes: time.sleep(seconds_to_write) or write(log, writes))

    async def run_concurrently():
        async with whip.Project(fixture.root) as project:
            supposing = project.asuppose(all=True, progress=lambda *step: steps.append(step))
            return await asyncio.gather(supposing, project.asettle("right"))

    supposed, settled = asyncio.run(run_concurrently())
    assert (supposed.gauges["right"].ties, settled.verdict, fixture.pop_call_counts()) == (6, "certified", {"work": 6})
    assert steps[-1] == (6, 6)


@pytest.mark.both_front_ends
def test_pruned_regeneration_keeps_reading(workspace):
    fixture = SampleProject(workspace, tools=TOOLS.replace('called("work", n)', 'n += called("work", n) == 0'))
    fixture.pin([1])
    assert fixture.settle().failed == 1
    fixture.cli("prune", "--older-than", "0s", "--apply").assert_ok()
    assert fixture.suppose().cases[0].status == "completed"
    assert fixture.settle().failed == 1


@pytest.mark.parametrize("deadline", ["timeout 24h", ""])
def test_run_pinned_while_waiting_reports_no_failure_or_zero_latency(workspace, deadline):
    waiting = f"wait desk.go as go {deadline}\n after go completes {{ complete result {{ value worked }} }}"
    program = PROGRAM.replace("complete result { value worked }", waiting) + "signal desk.go { by string }"
    fixture = SampleProject(workspace, program=program)
    assert fixture.pin([1])[0].status == "waiting"
    assert {item.pairs for item in fixture.suppose().gauges.values()} == {0}
    assert fixture.settle().draws[0].outcome == "missing"
