import random
import signal
from hashlib import sha256

import pytest

from tests.experiments.sample_project import CORRECTNESS_GAUGE, PROGRAM, TOOLS, WORK_CALL, SampleProject
from tests.support.project_fixture import wait_until
from whip.errors import WhipError
from whip.pins.repository import PinRepository
from whip.stats.sequential import BarEvidence

LOW_BAR_GAUGE = CORRECTNESS_GAUGE.replace("0.9", "0.5")  # Six passes certify it.


def list_sampled_pins(result):
    return [sample.scenario for sample in result.draws]


@pytest.mark.both_front_ends
def test_35_passes_are_undetermined_and_36_certify(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([0])
    out = fixture.cli("settle", "right").assert_exit_code(3).out.splitlines()
    assert out[:2] == [
        "settle right: undetermined (1 of 1 passed · P(bar met)=40% · level 0/3)",
        "  · at least 35 more passing pins are needed: pin more (whip pin) or revisit the bar",
    ]
    fixture.pin(range(1, 35))
    settlement = fixture.cli("settle", "right", "--json").assert_exit_code(3).json
    assert (settlement["verdict"], settlement["n"], settlement["level"], settlement["more_needed"]) == (
        "undetermined",
        35,
        2,
        1,
    )
    assert settlement["p_bar_met"] == pytest.approx(0.99358, abs=1e-5)
    fixture.pin([35])
    settlement = fixture.cli("settle", "right", "--json").assert_ok().json
    assert (settlement["verdict"], settlement["n"], settlement["level"], settlement["reused"]) == (
        "certified",
        36,
        3,
        35,
    )
    assert fixture.pop_call_counts() == {"work": 1}


@pytest.mark.both_front_ends(quick=True)
def test_two_failures_of_two_refute(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([1, 2], wrong=[1, 2])
    assert fixture.cli("settle", "right").assert_exit_code(1).out.startswith("settle right: refuted (0 of 2 passed")


@pytest.mark.both_front_ends
def test_passing_program_executes_no_extra_or_duplicate_sample(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(30))
    first = fixture.settle(concurrency=16)
    assert (first.verdict, first.n, first.undrawn, fixture.pop_call_counts()) == ("certified", 6, 24, {"work": 6})
    again = fixture.settle()
    assert (again.verdict, list_sampled_pins(again), again.reused, fixture.pop_call_counts()) == (
        "certified",
        list_sampled_pins(first),
        6,
        {"work": 1},  # The spot check.
    )


@pytest.mark.both_front_ends
def test_sample_order_follows_version_and_input_hash_not_completion_order(workspace):
    slow = TOOLS.replace('called("work", n)', "await asyncio.sleep(n % 4 / 200)")
    fixture = SampleProject(workspace, tools=slow)
    fixture.pin(range(20), wrong=range(0, 20, 2))
    wide, narrow = fixture.settle(concurrency=16), fixture.settle(concurrency=1, again=True)
    sample_hashes = {
        h.name: sha256((wide.version + h.recorded.input_hash).encode()).digest() for h in load_headers(fixture)
    }
    assert (
        list_sampled_pins(wide) == list_sampled_pins(narrow) == sorted(sample_hashes, key=sample_hashes.get)[: wide.n]
    )
    assert wide.verdict == narrow.verdict == "refuted"


def load_headers(fixture):
    return PinRepository(fixture.root / "pins").load_headers()


@pytest.mark.both_front_ends
def test_pins_added_after_certificate_are_sampled_and_can_revoke_it(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6))
    assert fixture.settle().verdict == "certified"
    fixture.pin(range(6, 9), wrong=range(6, 9))
    for _ in range(2):
        settlement = fixture.settle()
        assert (settlement.verdict, settlement.passed, settlement.failed) == ("undetermined", 6, 3)


@pytest.mark.both_front_ends
def test_pin_labelled_after_certificate_is_sampled(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6))
    fixture.pin([6], labelled=False)
    settlement = fixture.settle()
    assert (settlement.verdict, settlement.skipped, fixture.pop_call_counts()) == (
        "certified",
        {"it has no `expected`": 1},
        {"work": 6},
    )
    fixture.relabel_pin("t6", {"value": -1})
    assert fixture.settle().verdict == "undetermined"


@pytest.mark.both_front_ends
def test_readings_are_reused_after_bar_edit(workspace):
    fixture = SampleProject(workspace)
    fixture.pin(range(10))
    assert fixture.settle().verdict == "undetermined"
    fixture.pop_call_counts()
    fixture.edit_file("main.whip", "0.9", "0.5")
    settlement = fixture.settle()
    assert (settlement.verdict, settlement.n, fixture.pop_call_counts()) == ("certified", 10, {"work": 1})


@pytest.mark.both_front_ends
def test_new_judge_or_label_rescores_stored_regenerations(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6))
    assert fixture.settle().verdict == "certified"
    fixture.pop_call_counts()
    fixture.relabel_pin("t3", {"value": 99})
    assert fixture.settle().failed == 1
    fixture.edit_file("main.whip", "== expected.value", "< 0")
    assert (fixture.settle().verdict, fixture.pop_call_counts()) == ("refuted", {})


@pytest.mark.both_front_ends
def test_suppose_and_settle_need_only_pin_files(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6))
    fixture.delete_store()
    assert fixture.cli("suppose", "t1", "--json").assert_ok().json["cases"][0]["mode"] == "prefix-replay"
    fixture.cli("settle", "right").assert_ok()
    assert fixture.pop_call_counts() == {"work": 6}


@pytest.mark.both_front_ends
def test_failed_run_counts_as_failure_regardless_of_judge(workspace):
    fixture = SampleProject(workspace, "gauge right { judge via expr true  expect P(ok) at least 0.9 }")
    fixture.pin([1, 2])
    assert fixture.settle(program=fixture.write_variant(WORK_CALL, "call work(f.value / 0)")).verdict == "refuted"


@pytest.mark.both_front_ends
def test_mean_bar_uses_its_range_and_out_of_range_score_is_error(workspace):
    fixture = SampleProject(
        workspace, "gauge right { judge via expr result.value  range 0 to 100  expect mean at least 50 }"
    )
    fixture.pin(range(90, 100))
    settlement = fixture.settle()
    assert (settlement.verdict, settlement.passed) == ("certified", 0)
    assert 0.9 <= settlement.mean < 1
    fixture.edit_file("main.whip", "range 0 to 100  expect mean at least 50", "expect mean at least 0.5")
    assert "declare the scores' bounds" in fixture.cli("settle", "right").assert_exit_code(4).out


@pytest.mark.both_front_ends
def test_sealed_pins_are_sampled_only_on_request(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6), sealed=True)
    fixture.pin([7], wrong=[7])
    assert list_sampled_pins(fixture.settle()) == ["t7"]
    assert fixture.settle(sealed=True).verdict == "certified"
    assert [case.scenario for case in fixture.suppose().cases] == ["t7"]


@pytest.mark.both_front_ends
def test_again_regenerates_and_counts_as_attempt(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6))
    fixture.settle()
    fixture.pop_call_counts()
    settlement = fixture.settle(again=True)
    assert (settlement.attempt, settlement.tries, settlement.reused, fixture.pop_call_counts()) == (
        2,
        2,
        0,
        {"look": 6, "work": 6},
    )
    out = (
        fixture.cli("settle", "right", "--program", fixture.write_variant(WORK_CALL, "call work(f.n)")).assert_ok().out
    )
    assert "2 versions have tried this bar in 3 tries" in out
    assert "picked by hand" in out


def test_blocked_sample_is_missing_reading_that_next_settle_resumes(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(6))
    new = fixture.write_variant("then sent <- call send(worked)", 'then sent <- exec "echo hi"')
    settlement = fixture.settle(program=new)
    assert (settlement.verdict, settlement.n, settlement.holes, settlement.exit_code) == ("undetermined", 0, 6, 3)
    fixture.pop_call_counts()
    fixture.write("whip.toml", '[exec]\nallow = ["echo *"]')
    assert (fixture.settle(program=new).verdict, fixture.pop_call_counts()) == ("certified", {})


def test_only_sampled_pins_are_fully_loaded(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(8))
    used = list_sampled_pins(fixture.settle())
    unused_pin = next(f"t{n}" for n in range(8) if f"t{n}" not in used)
    fixture.edit_file(f"pins/{unused_pin}.json", '"mark.reached"', '"mark.lost"')
    assert fixture.settle().verdict == "certified"
    fixture.edit_file(f"pins/{used[0]}.json", '"mark.reached"', '"mark.lost"')
    assert "damaged" in fixture.cli("settle", "right").assert_exit_code(2).err


@pytest.mark.parametrize(
    ("gauge", "options", "expected"),
    [
        ("rigth", {}, "did you mean `right`"),
        ("free", {}, "no bar"),
        ("std.latency", {}, "no bar"),
        ("right", {"alpha": 1.0}, "between 0 and 1"),
        ("right", {"alpha": float("nan")}, "between 0 and 1"),
        ("right", {"concurrency": 0}, "from 1 up"),
    ],
)
def test_invalid_settle_arguments_are_rejected(workspace, gauge, options, expected):
    fixture = SampleProject(workspace, CORRECTNESS_GAUGE + "gauge free { judge via expr true }")
    with pytest.raises(WhipError, match=expected):
        fixture.settle(gauge, program="main.whip", **options)


# No certificate without evidence


@pytest.mark.both_front_ends
def test_no_pins_certify_nothing(workspace):
    out = SampleProject(workspace).cli("settle", "right", "--program", "main.whip").assert_exit_code(3).out
    assert "no informative readings at N=0" in out
    assert "P(bar met)" not in out


@pytest.mark.both_front_ends
def test_always_crashing_judge_certifies_nothing_and_stops_early(workspace):
    crashing = TOOLS + "\n@whip.judge\ndef judge(record):\n    raise KeyError('oops')\n"
    fixture = SampleProject(
        workspace, 'gauge right { judge via python "tools:judge"  expect P(ok) at least 0.5 }', tools=crashing
    )
    fixture.pin(range(30))
    out = fixture.cli("settle", "right", "--concurrency", 1).assert_exit_code(4).out
    assert "undetermined" in out
    assert "KeyError" in out
    assert fixture.pop_call_counts() == {"work": 10}


def test_fixture_model_certifies_nothing(workspace):
    fixture = SampleProject(
        workspace, LOW_BAR_GAUGE, program=PROGRAM.replace("then sent <-", 'then said <- prompt "Hi"\n then sent <-')
    )
    fixture.pin(range(8), model="fixture")
    settlement = fixture.settle(model="fixture")
    assert (settlement.verdict, settlement.n, {sample.outcome for sample in settlement.draws}) == (
        "undetermined",
        0,
        {"fixture"},
    )


def test_program_broken_before_cut_passes_suppose_but_is_refuted(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(8))
    new = fixture.write_variant("value found", "value found + 1")
    assert all(case.readings["right"].ok and case.unexercised for case in fixture.suppose(program=new).cases)
    assert (
        "ran as input-replay: edited before the cut: rule `find`"
        in fixture.cli("settle", "right", "--program", new).assert_exit_code(1).out
    )
    assert "look" not in fixture.pop_call_counts()


@pytest.mark.parametrize("tool", ["look", "work"])
@pytest.mark.both_front_ends(quick=True)
def test_breaking_tool_invalidates_certificate(workspace, tool):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(8))
    assert fixture.settle().verdict == "certified"
    fixture.edit_file("tools.py", f'called("{tool}", n)', "n += 1")
    assert fixture.settle().verdict == "refuted"


@pytest.mark.parametrize("tool", ["look", "work"])
@pytest.mark.both_front_ends
def test_breaking_tool_data_file_invalidates_certificate_until_restored(workspace, tool):
    reading = TOOLS.replace(f'called("{tool}", n)', f"n += int(open({str(workspace.root / 'offset.txt')!r}).read())")
    fixture = SampleProject(workspace, LOW_BAR_GAUGE, tools=reading)
    fixture.write("offset.txt", "0")
    fixture.pin(range(8))
    assert fixture.settle().verdict == "certified"
    fixture.write("offset.txt", "1")
    assert (fixture.get_gauge_row().verdict, fixture.get_gauge_row().stale) == (None, "offset.txt has changed")
    settlement = fixture.settle()
    assert (settlement.verdict, settlement.rerolled, settlement.tries) == ("refuted", settlement.n, 2)
    fixture.write("offset.txt", "0")
    settlement = fixture.settle()
    assert (settlement.verdict, settlement.reused) == ("certified", 6)


@pytest.mark.both_front_ends
def test_input_pinned_50_times_counts_once_with_worst_reading(workspace):
    fixture = SampleProject(workspace)
    fixture.pin([7] * 50)
    settlement = fixture.settle()
    assert (settlement.verdict, settlement.n, settlement.passed, fixture.pop_call_counts()) == (
        "undetermined",
        1,
        1,
        {"work": 50},
    )
    fixture.relabel_pin("t7-20", {"value": 0})
    assert fixture.settle().failed == 1


@pytest.mark.both_front_ends
def test_repeated_settle_does_not_resample(workspace):
    flaky_tools = TOOLS.replace(
        'called("work", n)', 'n += called("work", n) == 0 and n % 2'
    )  # Correct from the second call.
    fixture = SampleProject(workspace, LOW_BAR_GAUGE, tools=flaky_tools)
    fixture.pin(range(8))
    settlement = {(item.verdict, item.passed, item.failed) for item in (fixture.settle() for _ in range(5))}
    assert settlement == {("undetermined", 4, 4)}


@pytest.mark.slow
@pytest.mark.parametrize("tampering", ["unpin", "unlabel", "seal", "unpin and edit the judge"])
@pytest.mark.both_front_ends
def test_failures_seen_by_suppose_remain_in_sample(workspace, tampering):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin(range(46), wrong=range(6, 46))
    fixture.suppose()
    for name in [f"t{n}" for n in range(6, 46)]:
        if tampering == "unlabel":
            fixture.relabel_pin(name, None)
        elif tampering == "seal":
            fixture.edit_file(f"pins/{name}.json", '"sealed": false', '"sealed": true')
        else:
            fixture.project.unpin(name)
    if "judge" in tampering:
        fixture.edit_file("main.whip", "result.value == expected.value", "expected.value == result.value")
    settlement = fixture.settle()
    assert (settlement.verdict != "certified", settlement.inputs) == (True, 46)
    again = fixture.settle(again=True)
    assert (again.verdict, again.n, again.holes) == ("undetermined", 6, 40)


def test_certificate_with_held_command_is_invalidated_when_command_may_run(workspace):
    program = PROGRAM.replace("call work(f.value)", 'exec "sh work.sh {{ f.value }}" -> int')
    fixture = SampleProject(workspace, LOW_BAR_GAUGE, program=program, toml='[exec]\nallow = ["sh *"]')
    fixture.write("work.sh", "echo $1")
    fixture.pin(range(6))
    fixture.write("work.sh", "echo -1")
    assert fixture.settle().verdict == "certified"
    fixture.write("whip.toml", '[exec]\nallow = ["sh *"]\nrepeatable = ["other"]')
    assert fixture.settle().reused == 6
    fixture.write("whip.toml", '[exec]\nallow = ["sh *"]\nrepeatable = ["sh *"]')
    assert fixture.settle().verdict == "refuted"


def test_case_blocked_on_command_resumes_once_command_is_repeatable(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE, toml='[exec]\nallow = ["echo *"]')
    fixture.pin(range(6))
    new = fixture.write_variant("then sent <- call send(worked)", 'then sent <- exec "echo 1" -> int')
    assert (fixture.settle(program=new).holes, fixture.pop_call_counts()) == (6, {"work": 6})
    fixture.write("whip.toml", '[exec]\nallow = ["echo *"]\nrepeatable = ["echo *"]')
    cases = fixture.suppose(program=new).cases
    assert [(case.status, case.refires, case.held) for case in cases] == [("completed", 0, [])] * 6
    assert (fixture.settle(program=new).verdict, fixture.pop_call_counts()) == ("certified", {"work": 1})


def test_row_blocked_on_command_is_pinned_once_command_is_repeatable(workspace):
    program = PROGRAM.replace("call work(f.value)", 'exec "echo 1" -> int')
    fixture = SampleProject(workspace, LOW_BAR_GAUGE, program=program, toml='[exec]\nallow = ["echo *"]')
    fixture.write("rows.csv", "n\n1\n")
    assert len(fixture.project.pin_from("rows.csv", program="main.whip", name="r").unpinned) == 1
    fixture.write("whip.toml", '[exec]\nallow = ["echo *"]\nrepeatable = ["echo *"]')
    corpus = fixture.project.pin_from("rows.csv", program="main.whip", name="r")
    assert (len(corpus.pins), fixture.pop_call_counts()) == (1, {"look": 1})


def test_stalled_program_passes_no_judge(workspace):
    fixture = SampleProject(workspace, 'gauge g { judge via expr scenario != ""  expect P(ok) at least 0.5 }')
    fixture.pin(range(6))
    stuck = fixture.write_variant("when Found as f", "when Found as f where f.n < 0")
    assert (fixture.settle("g").verdict, fixture.settle("g", program=stuck).verdict) == ("certified", "refuted")


def test_recorded_result_with_type_mismatch_blocks_case_without_failing(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin([1])
    new = fixture.write_variant("tool send(value int)", "tool send(value int) -> int")
    assert fixture.suppose(program=new).cases[0].status == "blocked"
    fixture.edit_file("tools.py", "@whip.tool\nasync def send", "@whip.tool(stand_in=lambda value: 7)\nasync def send")
    (case,) = fixture.suppose(program=new).cases
    assert (case.status, case.refires, case.held[0].answered_by) == ("completed", 0, "stand_in")


@pytest.mark.both_front_ends
def test_gauges_shows_only_readings_for_current_pin_label(workspace):
    fixture = SampleProject(workspace, LOW_BAR_GAUGE)
    fixture.pin([1])
    fixture.settle()
    fixture.relabel_pin("t1", {"value": 2})
    assert fixture.get_gauge_row().regen == 0
    fixture.settle()
    assert fixture.get_gauge_row().regen_mean == 0
    fixture.relabel_pin("t1", {"value": 1})
    assert fixture.get_gauge_row().regen_mean == 1


def test_bar_on_applies_counts_inapplicable_cases(workspace):
    judge = '@whip.judge\ndef fits(record): return {"applies": record["result"]["value"] < 6}'
    fixture = SampleProject(
        workspace, 'gauge g { judge via python "tools:fits"  expect P(applies) at least 0.5 }', tools=TOOLS + judge
    )
    fixture.pin(range(46))
    assert fixture.settle("g").verdict == "refuted"


def test_bar_of_one_is_never_certified(workspace):
    fixture = SampleProject(workspace, CORRECTNESS_GAUGE.replace("0.9", "1"))
    fixture.pin(range(3))
    assert "no sample can certify" in fixture.cli("settle", "right").assert_exit_code(3).out


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_verdict_equals_direct_count_for_any_split_of_work(workspace, seed):
    rng, fixture = random.Random(seed), SampleProject(workspace, CORRECTNESS_GAUGE.replace("0.9", "0.6"))
    rate = (0.2, 0.6, 0.85, 0.95)[seed]
    wrong = {n for n in range(30) if rng.random() > rate}
    fixture.pin(range(30), wrong=wrong)
    fixture.pin(rng.sample(range(30), 5), prefix="twin")
    fixture.suppose([f"t{n}" for n in rng.sample(range(30), 10)])
    settlement = fixture.settle(concurrency=rng.randint(1, 20))
    sample_hashes = {
        int(h.name.strip("twin")): sha256((settlement.version + h.recorded.input_hash).encode()).digest()
        for h in load_headers(fixture)
    }
    direct = BarEvidence(0.6)
    for n in sorted(sample_hashes, key=sample_hashes.get):
        if direct.verdict == "undetermined":
            direct.add_reading(float(n not in wrong))
    assert (settlement.verdict, settlement.n, settlement.e_met) == (direct.verdict, direct.n, direct.e_met)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.both_front_ends
def test_interrupted_settle_resumes_with_all_stored_results(workspace, stop):
    pausing = TOOLS.replace(
        'called("work", n)',
        'called("work", n)\n    if "settle" in os.sys.argv and called("turn") == 3:\n        await asyncio.sleep(60)',
    )
    fixture = SampleProject(workspace, LOW_BAR_GAUGE, tools=pausing)
    fixture.pin(range(8))
    with fixture.cli.start("settle", "right", "--concurrency", 1) as child:
        try:
            wait_until(lambda: fixture.calls.count(("turn",)) == 4)
            child.send_signal(stop)
            assert "Traceback" not in child.communicate(timeout=50)[1]
        finally:
            child.kill()
    assert fixture.pop_call_counts()["work"] == 4
    assert (fixture.settle().verdict, fixture.pop_call_counts()) == ("certified", {"work": 3})
