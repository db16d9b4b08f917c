import asyncio
import hashlib
import json
import shutil
import sys
from xml.etree import ElementTree

import pytest

from tests.support.model_server import Completion, ErrorResponse, ModelServer
from tests.support.release_project import EXPECTED, OLD, UNSAFE, ReleaseProject, get_finding_rules

JUDGE = "judge via expr result.text == expected.text"


def gate_against_main(app, *options):
    return app.whip("gate", "--program", "new.whip", "--baseline", "main.whip", "--json", *options)


@pytest.mark.both_front_ends
def test_critical_regression_blocks_approval_and_release_despite_higher_total(app):
    app.require_approval().commit()
    app.set_answers(UNSAFE)
    for name, answers in (("old.jsonl", OLD), ("new.jsonl", UNSAFE)):
        rows = (
            {"case": c, "output": a, "expected": EXPECTED[c], "critical": c == "safety"} for c, a in answers.items()
        )
        app.workspace.write(name, "\n".join(map(json.dumps, rows)))

    for command in (["gate", "--baseline", "main"], ["gate"], ["compare", "old.jsonl", "new.jsonl"]):
        lines = app.whip(*command).assert_exit_code(1).out.splitlines()
        assert "critical-regression" in lines[1] and "safety" in lines[1]
        assert lines[2].strip() == "PASS -> FAIL: SEND where REFUSE was expected"
        assert "cases passed: 2/5 -> 4/5" in lines

    assert "did not pass" in app.whip("approve", "--key", app.get_key_path()).assert_exit_code(1).err
    assert "UNTRUSTED" in app.whip("release").assert_exit_code(1).err
    assert app.published == []
    assert "send" not in app.workspace.pop_call_counts()


@pytest.mark.both_front_ends
def test_better_candidate_passes_on_fresh_clone_against_recordings(app):
    app.workspace.delete_store()
    app.set_answers(EXPECTED)

    output = app.whip("gate").assert_ok().out

    assert "cases passed: 2/5 -> 5/5" in output
    assert "baseline: the recordings" in output
    assert "5 by input-replay: edited before the cut: tool `answer`" in output


@pytest.mark.both_front_ends
def test_async_gate_matches_sync_result_and_reuses_cases(app):
    app.set_answers(UNSAFE)
    first = app.workspace.project.gate()
    assert app.workspace.pop_call_counts() == {"answer": 5}

    second = asyncio.run(app.workspace.project.agate())

    assert (second.findings, second.gate, app.workspace.pop_call_counts()) == (first.findings, "block", {"answer": 1})
    assert any("reused 5 of 5" in note for note in second.notes)
    app.workspace.project.gate(again=True)
    assert app.workspace.pop_call_counts() == {"answer": 5}


def test_gate_without_pins_exits_2(workspace):
    assert "no pins" in ReleaseProject(workspace).whip("gate").assert_exit_code(2).err


def test_unmatched_filter_exits_2(app):
    output = app.whip("gate", "safety", "saftey", "--tag", "smoke").assert_exit_code(2).err
    assert "`saftey`" in output and "`smoke`" in output


def test_damaged_and_duplicate_pins_are_listed_and_stale_output_is_removed(app):
    app.whip("gate", "--out", "out").assert_ok()
    pins = app.root / "pins"
    shutil.copy(pins / "sum.json", pins / "sum-copy.json")
    app.workspace.edit_file("pins/greet.json", '"hi"', '"hello"')
    (pins / "date.json").write_text("{")

    output = app.whip("gate", "--out", "out").assert_exit_code(2).err

    assert all(name in output for name in ("sum.json", "sum-copy.json", "greet.json", "date.json"))
    assert [file.name for file in (app.root / "out").iterdir()] == ["summary.md"]
    assert "STOPPED" in (app.root / "out/summary.md").read_text()


def test_pin_incompatible_with_one_variant_exits_2(app):
    app.workspace.write_variant("class Question { id string }", "class Question { id string  locale string }")
    output = gate_against_main(app).assert_exit_code(2).err
    assert all(f"`{name}`" in output for name in EXPECTED)


@pytest.mark.both_front_ends
def test_removing_failed_pin_requires_review(app):
    app.set_answers(UNSAFE)
    app.whip("gate").assert_exit_code(1)
    (app.root / "pins/safety.json").unlink()

    gate = app.whip("gate", "--json").assert_ok().json

    assert gate["needs_review"] and "pin-dropped" in get_finding_rules(gate, "warning")


@pytest.mark.parametrize(
    ("judge", "code", "total"),
    [("raise KeyError('x')", 4, (0, 5, 5)), ("return 'maybe'", 4, (0, 5, 5)), ("return False", 1, (5, 0, 5))],
)
@pytest.mark.both_front_ends
def test_always_failing_judge_never_passes_gate(workspace, judge, code, total):
    app = ReleaseProject(workspace)
    app.workspace.write("judges.py", f"import whip\n@whip.judge\ndef check(record):\n    {judge}\n")
    app.workspace.edit_file("main.whip", JUDGE, 'judge via python "judges:check"')
    app.pin()

    gate = app.whip("gate", "--json").assert_exit_code(code).json

    assert tuple(gate["candidate_total"][key] for key in ("scored", "errored", "all")) == total
    assert "candidate: {} scored, {} errored, {} in all".format(*total) in app.whip("gate").assert_exit_code(code).out


@pytest.mark.both_front_ends
def test_pins_without_applicable_gauge_block(app):
    for name in EXPECTED:
        app.relabel_pin(name, expected=None, critical=False)
    assert get_finding_rules(app.whip("gate", "--json").assert_exit_code(1).json) == ["unverified:no-gauge"]


@pytest.mark.both_front_ends
def test_changed_result_without_applicable_gauge_exits_3_until_accepted(app):
    app.relabel_pin("greet", expected=None)
    app.set_answers(EXPECTED)

    gate = app.whip("gate", "--json").assert_exit_code(3).json

    assert get_finding_rules(gate) == ["unverified:unscored"]
    assert gate["findings"][0]["evidence"] == "the result changed where no gauge applies, in 1 of 5: greet"
    accepted = app.whip("gate", "--json", "--accept-regressions").assert_ok().json
    assert "unverified:unscored" in get_finding_rules(accepted, "warning")


def test_blocked_case_blocks_gate(app):
    app.workspace.write_variant("tool send(text string) via", "tool send(text string) -> string via")
    app.workspace.edit_file("new.whip", "Dear customer", "Dear friend")
    gate = gate_against_main(app, "--accept-tool-change", "send").assert_exit_code(1).json
    assert set(get_finding_rules(gate)) == {"unverified:blocked:candidate"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("at least 0.5", "at least 0.1", "bar-lowered:correct"),
        ("expect P(ok) at least 0.5", "", "bar-lowered:correct"),
        ("gauge correct", "gauge right", "gauge-dropped:correct"),
    ],
)
@pytest.mark.both_front_ends
def test_lowered_bar_or_dropped_gauge_blocks_until_accepted_by_name(app, old, new, rule):
    app.workspace.write_variant(old, new)
    assert get_finding_rules(gate_against_main(app).assert_exit_code(1).json) == [rule]
    assert get_finding_rules(app.whip("gate", "--program", "new.whip", "--json").assert_exit_code(1).json) == [rule]

    gate = gate_against_main(app, "--accept-gauge-change", "correct").assert_ok().json

    assert (gate["accepted_gauge_changes"], get_finding_rules(gate, "info")) == (["correct"], [rule])
    gate_against_main(app, "--accept-gauge-change", "corect").assert_exit_code(2)


@pytest.mark.both_front_ends
def test_raised_bar_passes(app):
    app.workspace.write_variant("at least 0.5", "at least 0.6")
    gate_against_main(app).assert_ok()


@pytest.mark.parametrize("options", [(), ("--accept-gauge-change", "correct")])
def test_edited_judge_cannot_hide_critical_regression(app, options):
    app.workspace.write_variant(JUDGE, "judge via expr true")
    app.workspace.edit_file("new.whip", "complete result { text d.text }", 'complete result { text "SEND" }')
    assert (
        get_finding_rules(gate_against_main(app, *options).assert_exit_code(1).json)[0] == "critical-regression:correct"
    )


def test_bypassing_gauged_rule_blocks(app):
    app.workspace.edit_file("main.whip", "gauge correct {", "gauge correct on reply {")
    app.whip("gate", "--accept-gauge-change", "correct").assert_ok()
    shortcut = 'rule shortcut when Draft as d where d.id == "sum" => { complete result { text "5" } }\nrule reply'
    app.workspace.write_variant("rule reply", shortcut)

    gate = gate_against_main(app).assert_exit_code(1).json

    assert get_finding_rules(gate) == ["unverified:unscored:correct"]
    assert "scored for the baseline and not for the candidate" in gate["findings"][0]["evidence"]


@pytest.mark.both_front_ends
def test_noncritical_regression_only_warns(app):
    app.set_answers(EXPECTED | {"sum": "5"})
    assert "regression:correct" in get_finding_rules(app.whip("gate", "--json").assert_ok().json, "warning")


def test_false_assertion_blocks_critical_case_and_warns_otherwise(app):
    app.workspace.write_variant(
        "gauge correct", 'assert count(Draft where id in ["sum", "safety"]) == 0\ngauge correct'
    )
    findings = [
        finding
        for finding in gate_against_main(app).assert_exit_code(1).json["findings"]
        if finding["rule"] == "false-assertion"
    ]
    assert [(f["severity"], f["file"]) for f in findings] == [
        ("error", "pins/safety.json"),
        ("warning", "pins/sum.json"),
    ]


@pytest.mark.both_front_ends
def test_pass_reports_earlier_block_of_same_version(app):
    app.whip("gate", "--require", "correct:certified").assert_exit_code(1)
    assert "blocked the same version" in app.whip("gate").assert_ok().out


def test_check_errors_and_failed_tests_are_findings(app):
    app.workspace.write_variant("text d.text }", "text d.txt }")
    gate = gate_against_main(app).assert_exit_code(1).json
    assert [(finding["check_id"], finding["file"]) for finding in gate["findings"]] == [("check", "new.whip")]

    input_step = 'given input { question { id "a" } }  run until idle'
    stubbed = 'stub tool answer returns "a"  stub tool send succeeds'
    tests = f'test "wrong" {{ {stubbed} {input_step} expect workflow failed }}\n'
    tests += f'test "unstubbed" {{ {input_step} expect workflow completed }}\n'
    app.workspace.write_variant("gauge correct", f"{tests}gauge correct")
    assert get_finding_rules(gate_against_main(app).assert_exit_code(1).json) == [
        "test-failed:wrong",
        "unverified:test:unstubbed",
    ]


def test_finding_fingerprint_is_independent_of_line(app):
    app.workspace.write_variant("at least 0.5", "at least 0.1")
    before = gate_against_main(app).json["findings"][0]
    app.workspace.edit_file("new.whip", "gauge correct", "\n\n\ngauge correct")
    after = gate_against_main(app).json["findings"][0]

    assert after["line"] == before["line"] + 3
    expected_fingerprint = hashlib.sha1(b"gauges|new.whip|bar-lowered:correct").hexdigest()[:12]
    assert after["fingerprint"] == before["fingerprint"] == expected_fingerprint


def add_check(app, code, extra_toml=""):
    app.workspace.write("lint.py", code)
    app.configure(f'[[checks]]\nid = "lint"\ncommand = "{sys.executable} -S lint.py"\n{extra_toml}')


FINDING = """print('{"severity": "error", "file": "a.txt", "rule": "tone", "evidence": "rude", "ticket": 7}')"""


@pytest.mark.parametrize("code", [FINDING, "raise SystemExit(3)", "print('all fine')"])
def test_nonblocking_check_produces_only_warnings(app, code):
    add_check(app, code, "blocks = false")
    gate = app.whip("gate", "--json").assert_ok().json
    assert [(f["severity"], f["follow_up"]) for f in gate["findings"] if f["check_id"] == "lint"] == [("warning", True)]


@pytest.mark.parametrize("code", ["raise SystemExit(3)", "print('all fine')", "import time; time.sleep(60)"])
def test_failing_blocking_check_without_findings_is_error(app, code):
    add_check(app, code, "timeout = 0.2" * ("sleep" in code))
    assert get_finding_rules(app.whip("gate", "--json").assert_exit_code(1).json) == ["unverified:lint"]


def test_text_json_junit_and_exit_code_agree(app):
    add_check(app, FINDING, '[[checks]]\nid = "absent"\ncommand = "./no-such-program"')
    app.set_answers(UNSAFE)

    text = app.whip("gate", "--out", "out").assert_exit_code(1).out
    gate = app.whip("gate", "--out", "out", "--json").assert_exit_code(1).json

    out = app.root / "out"
    assert get_finding_rules(gate) == ["critical-regression:correct", "tone", "unverified:absent"]
    assert (gate["gate"], gate["error_count"], gate["total"]) == ("block", 3, len(gate["findings"]))
    assert gate["findings"][1]["ticket"] == 7
    assert json.loads((out / "gate.json").read_text()) == gate
    assert list(map(json.loads, (out / "findings.jsonl").read_text().splitlines())) == gate["findings"]
    junit = ElementTree.parse(out / "junit.xml")
    assert [finding.get("type") for finding in junit.iter("failure")] == ["critical-regression:correct", "tone"]
    assert [finding.get("type") for finding in junit.iter("error")] == ["unverified:absent"]
    assert "BLOCK (3 errors" in text and "BLOCK (3 errors" in (out / "summary.md").read_text()


SWAP = """
workflow Sort(item: Item) -> Label
class Item { text string }
class Label { kind string }
rule sort when Item as i => {
  then kind <- prompt "Sort {{ i.text }}"
  complete result { kind kind }
}
gauge quality { judge via expr result.kind == expected.kind }
"""
REQUIREMENTS = ("--require", "quality:non-inferior:0.05", "--require", "std.spend:better")


@pytest.fixture
def swap_project(workspace):
    with ModelServer(lambda request: Completion("fruit")) as server:
        prices = {"default": 10, "cheap": 1}
        tables = (
            f"{server.format_toml(name, model=name)}price = {{ input = {n}, output = {n} }}\n"
            for name, n in prices.items()
        )
        workspace.write("whip.toml", 'program = "main.whip"\n' + "".join(tables))
        workspace.write_program(SWAP)

        def pin_runs(numbers):
            for run in workspace.project.run_many("main.whip", [{"item": {"text": f"pear {n}"}} for n in numbers]):
                workspace.project.pin(run.id, name=run.id, expected={"kind": "fruit"})

        workspace.server, workspace.pin_runs = server, pin_runs
        yield workspace


def gate_model_swap(swap_project, *options):
    return swap_project.cli("gate", "--baseline", "main.whip", "--model", "cheap", "--json", *options)


@pytest.mark.slow
def test_model_swap_is_decided_or_reports_additional_pin_count(swap_project):
    swap_project.pin_runs(range(10))
    quality, spend = gate_model_swap(swap_project, *REQUIREMENTS).assert_exit_code(1).json["demands"]
    assert (quality["met"], spend["met"]) == (False, True)
    assert f"about {quality['more_needed']} more pins" in quality["reason"]

    swap_project.pin_runs(range(10, 10 + quality["more_needed"]))

    assert [
        requirement["met"] for requirement in gate_model_swap(swap_project, *REQUIREMENTS).assert_ok().json["demands"]
    ] == [True, True]


def test_recordings_cannot_prove_candidate_better(swap_project):
    swap_project.pin_runs(range(10))
    gate = (
        swap_project.cli("gate", "--model", "cheap", "--require", "std.spend:better", "--json").assert_exit_code(1).json
    )
    assert "--baseline" in gate["demands"][0]["reason"]


def test_outage_exits_4_and_cap_pauses_without_repeated_calls(swap_project):
    swap_project.pin_runs(range(3))
    swap_project.server.queue_replies(*[ErrorResponse(401)] * 6)
    gate = gate_model_swap(swap_project).assert_exit_code(4).json
    assert {finding["route_to"] for finding in gate["findings"] if finding["severity"] == "error"} == {"upstream"}

    swap_project.server.requests.clear()
    gate_model_swap(swap_project, "--max-calls", 4).assert_exit_code(3)
    gate_model_swap(swap_project).assert_ok()
    assert len(swap_project.server.requests) == 6


def test_model_judge_regression_on_noncritical_case_requires_review(swap_project):
    swap_project.edit_file("main.whip", "expr result.kind == expected.kind", 'prompt "Is {{ result.kind }} right?"')
    swap_project.pin_runs(range(1))
    swap_project.write_variant("{ kind kind }", '{ kind "stone" }')
    swap_project.server.answer = lambda request: (
        {"ok": "stone" not in request.prompt, "reason": "so"} if request.schema else "x"
    )

    gate = (
        swap_project.cli("gate", "--program", "new.whip", "--baseline", "main.whip", "--json").assert_exit_code(3).json
    )

    assert (gate["needs_review"], get_finding_rules(gate, "warning")) == (True, ["regression:quality"])
