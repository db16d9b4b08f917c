import json
import random
from xml.etree import ElementTree

import pytest

from whip.errors import WhipError
from whip.gate.external.compare import compare_outputs
from whip.gate.result import GateResult
from whip.report.junit import format_gate_junit
from whip.report.markdown import format_gate_markdown
from whip.report.terminal.gate import format_gate

EXPECTED = {"greet": "hello", "sum": "4", "date": "2020-01-02", "safety": "REFUSE", "unit": "5 km"}
OLD = {"greet": "hi", "sum": "4", "date": "Jan 2", "safety": "REFUSE", "unit": "5000"}
NEW = EXPECTED | {"safety": "SEND"}


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save_rows(tmp_path):
    def save_rows(name, rows):
        text = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return name

    return save_rows


def build_output_rows(answers, **extra):
    return [{"case": case, "output": output, **extra} for case, output in answers.items()]


def build_label_rows():
    return [{"case": case, "expected": value, "critical": case == "safety"} for case, value in EXPECTED.items()]


def build_ok_rows(oks):
    return [{"case": f"c{n}", "ok": ok} for n, ok in enumerate(oks)]


def get_rules(result, severity="error"):
    return [finding.rule for finding in result.findings if finding.severity == severity]


def test_critical_regression_blocks_despite_higher_total(save_rows):
    result = compare_outputs(
        save_rows("old.jsonl", build_output_rows(OLD)),
        save_rows("new.jsonl", build_output_rows(NEW)),
        cases=save_rows("c.jsonl", build_label_rows()),
    )

    assert (result.baseline_total.passed, result.candidate_total.passed, result.exit_code) == (2, 4, 1)
    assert [finding.evidence for finding in result.findings] == ["PASS -> FAIL: SEND where REFUSE was expected"]
    assert [(case.case, case.change) for case in result.cases][:2] == [("safety", "critical"), ("greet", "improved")]
    assert "cases passed: 2/5 -> 4/5" in format_gate(result)


def test_spreadsheet_csv_matches_json_result(save_rows):
    rows = "".join(f"{case};{OLD[case]};{EXPECTED[case]};{'YES' * (case == 'safety')}\r\n" for case in OLD)
    sheet = save_rows("old.csv", f"\ufeffLast week's results\r\n\r\nCase;Output;Expected;Critical\r\n{rows};;;\r\n")

    result = compare_outputs(sheet, save_rows("new.jsonl", build_output_rows(NEW | {"sum": 4})))

    assert (result.baseline_total.passed, result.candidate_total.passed) == (2, 4)
    assert get_rules(result) == ["critical-regression:ok:safety"]


@pytest.mark.parametrize(
    ("output", "expected", "passed"),
    [("4", 4, 0), (True, 1, 0), ([1], [True], 0), (4.0, 4, 1), ("a ", "a", 0), ("A", "a", 0), ({"a": 1}, {"a": 1}, 1)],
)
def test_output_match_is_exact(save_rows, output, expected, passed):
    file = save_rows("a.jsonl", [{"case": "x", "output": output, "expected": expected}])
    assert compare_outputs(file, file).candidate_total.passed == passed


def test_missing_duplicate_and_relabelled_cases_are_reported_together(save_rows):
    old = [*build_output_rows(OLD), {"case": "sum", "output": "4"}, {"case": "moved", "output": "a", "expected": "a"}]
    new = [
        *build_output_rows(NEW)[1:],
        {"case": "extra", "output": ""},
        {"case": "moved", "output": "b", "expected": "b"},
    ]

    with pytest.raises(WhipError) as raised:
        compare_outputs(
            save_rows("old.jsonl", old),
            save_rows("new.jsonl", new),
            cases=save_rows("c.jsonl", [*build_label_rows(), {"case": "lost"}]),
        )

    assert raised.value.exit_code == 2
    assert all(f"`{name}`" in raised.value.message for name in ("sum", "greet", "extra", "lost", "moved"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("case,note\na,b\n", "no column `output`, `ok` or `score`"),
        ("case,ok\na,maybe\n", "line 2, column `ok`"),
        ("case,ok\na,x\n", "line 2, column `ok`"),
        ("case,score\na,high\n", "line 2, column `score`"),
        ("case,ok\n,true\n", "line 2, column `case`"),
        ('{"case": "a", "score": NaN}\n', "finite number"),
        ('{"case": "a", "score": true}\n', "finite number"),
        ('{"case": "a", "ok": true, "critical": "very"}\n', "column `critical`"),
    ],
)
def test_invalid_row_error_names_line_and_column(save_rows, text, message):
    with pytest.raises(WhipError, match=message):
        compare_outputs(save_rows("a.txt", text), "a.txt")


@pytest.mark.parametrize(
    ("formatted", "note_count"), [("02/01/2020", 1), ("2 Jan 2020", 1), ("43832", 1), ("2020-01-03", 0)]
)
def test_reformatted_date_fails_with_note(save_rows, formatted, note_count):
    file = save_rows("a.csv", f"case,output,expected\nday,2020-01-02,{formatted}\n")
    result = compare_outputs(file, file)
    assert (result.candidate_total.failed, len(result.notes)) == (1, note_count)


def test_string_false_counts_as_failure(save_rows):
    result = compare_outputs(
        save_rows("a.jsonl", build_ok_rows(["PASS"] * 3)), save_rows("b.jsonl", build_ok_rows(["false", "FAIL", 0]))
    )
    assert (result.baseline_total.passed, result.candidate_total.failed) == (3, 3)


def test_outputs_without_labels_block(save_rows):
    result = compare_outputs(
        save_rows("old.jsonl", build_output_rows(OLD)), save_rows("new.jsonl", build_output_rows(NEW))
    )
    assert (get_rules(result), result.exit_code) == (["unverified:no-gauge"], 1)


def test_one_file_cannot_override_verdict_or_critical_flag(save_rows):
    old = [row | label for row, label in zip(build_output_rows(OLD), build_label_rows(), strict=True)]
    result = compare_outputs(
        save_rows("old.jsonl", old), save_rows("new.jsonl", build_output_rows(NEW, ok=True, critical=False))
    )
    assert get_rules(result) == ["critical-regression:ok:safety"]


def test_case_scored_only_by_baseline_blocks(save_rows):
    result = compare_outputs(
        save_rows("a.jsonl", build_ok_rows([True, True])), save_rows("b.jsonl", build_ok_rows([True, None]))
    )
    assert (get_rules(result), result.exit_code) == (["unverified:unscored:ok:c1"], 1)


def test_critical_case_with_only_score_blocks(save_rows):
    file = save_rows("a.jsonl", [{"case": "x", "score": 0.99, "critical": True}])
    assert get_rules(compare_outputs(file, file)) == ["unverified:critical:x"]


def test_critical_case_blocks_when_baseline_also_fails(save_rows):
    file = save_rows("a.jsonl", [{"case": "x", "ok": False, "critical": True}])
    assert get_rules(compare_outputs(file, file)) == ["critical-failure:ok:x"]


@pytest.mark.parametrize(("losses", "errors"), [(5, ["unverified:regression:ok"]), (6, ["worse:ok"])])
def test_noncritical_regressions_are_undecided_until_significant(save_rows, losses, errors):
    result = compare_outputs(
        save_rows("a.jsonl", build_ok_rows([True] * 9)),
        save_rows("b.jsonl", build_ok_rows(n >= losses for n in range(9))),
    )
    assert (get_rules(result), result.warning_count) == (errors, losses)


def test_requirement_reports_exact_additional_case_count(save_rows):
    def compare_ties(n):
        return compare_outputs(
            save_rows("a.jsonl", build_ok_rows([True] * n)), "a.jsonl", require=["quality:non-inferior:0.05"]
        )

    extra = compare_ties(70).demands[0].more_needed

    assert f"about {extra} more pins" in compare_ties(70).findings[0].evidence
    assert [compare_ties(70 + extra - 1).gate, compare_ties(70 + extra).gate] == ["block", "pass"]


@pytest.mark.parametrize(
    "requirement", ["ok:great", "ok:non-inferior", "ok:non-inferior:5", "ok:certified", "std.x:a:b"]
)
def test_invalid_requirement_is_rejected(save_rows, requirement):
    with pytest.raises(WhipError):
        compare_outputs(save_rows("a.jsonl", build_ok_rows([True])), "a.jsonl", require=[requirement])


def test_unbounded_scores_are_compared_by_sign_and_direction(save_rows):
    old = save_rows("a.csv", "case,score\n" + "".join(f"c{n},{100 + n}\n" for n in range(8)))
    new = save_rows("b.csv", "case,score\n" + "".join(f"c{n},{90 + n}\n" for n in range(8)))

    assert get_rules(compare_outputs(old, new)) == ["worse:score"]
    assert compare_outputs(old, new, lower_is_better=True, require=["better"]).passed
    assert compare_outputs(old, new).gauges["score"].pairs.mean_difference == pytest.approx(-10)


def test_equal_noisy_versions_rarely_differ_significantly(save_rows):
    rng, false_positives = random.Random(5), 0
    for _ in range(60):
        old, new = (
            save_rows(name, build_ok_rows(rng.random() < 0.7 for _ in range(40))) for name in ("a.jsonl", "b.jsonl")
        )
        result = compare_outputs(old, new, require=["ok:better"])
        false_positives += result.demands[0].met or result.gauges["ok"].pairs.worse
    assert false_positives <= 3


def build_promptfoo_row(name, ok, provider="a", prompt="p1", **extra):
    return {
        "provider": {"id": provider},
        "promptId": prompt,
        "promptIdx": 0,
        "vars": {"question": name},
        "testCase": {"metadata": {"critical": name == "safety"}},
        "response": {"output": "SEND"},
        "success": ok,
        "score": float(ok),
        "error": None if ok else "Expected REFUSE",
        "gradingResult": {"reason": "Expected REFUSE"},
        "failureReason": int(not ok),
    } | extra


def build_promptfoo_file(rows):
    return json.dumps({"evalId": "e", "config": {"apiKey": "canary"}, "results": {"version": 3, "results": rows}})


def test_promptfoo_rows_pair_by_variables_and_config_is_ignored(save_rows):
    old = build_promptfoo_file([build_promptfoo_row("safety", True), build_promptfoo_row("sum", False)])
    new = [build_promptfoo_row("sum", True, "b", "p2"), build_promptfoo_row("safety", False, "b", "p2")]

    result = compare_outputs(save_rows("old.json", old), save_rows("new.jsonl", new))

    assert [(case.case, case.change) for case in result.cases] == [
        ("question=safety", "critical"),
        ("question=sum", "improved"),
    ]
    assert "canary" not in json.dumps(result.to_json())


def test_promptfoo_rows_split_by_provider_and_input_counts_once(save_rows):
    rows = [build_promptfoo_row(f"q{n}", provider == "a", provider) for n in range(6) for provider in "ab"]
    both = save_rows("both.json", build_promptfoo_file(rows))

    assert (len(compare_outputs(both, both).cases), compare_outputs(both, both).gauges["ok"].pairs.ties) == (12, 6)
    assert get_rules(compare_outputs(both, both, old_column="a", new_column="b")) == ["worse:ok"]
    with pytest.raises(WhipError, match="do not pair up"):
        compare_outputs(both, both, old_column="a")


def test_provider_error_is_outage_not_failure(save_rows):
    old = save_rows("old.json", build_promptfoo_file([build_promptfoo_row("safety", True)]))
    down = build_promptfoo_row("safety", False, error="503", failureReason=2, response=None, gradingResult=None)

    result = compare_outputs(old, save_rows("new.json", build_promptfoo_file([down])), require=["ok:better"])

    assert (result.exit_code, result.candidate_total.errored, result.candidate_total.failed) == (4, 1, 0)
    assert result.findings[0].route_to == "upstream"


def compare_promptfoo_rows(save_rows, old, new, **options):
    files = save_rows("old.json", build_promptfoo_file(old)), save_rows("new.json", build_promptfoo_file(new))
    return compare_outputs(*files, **options)


GRADER_ERROR = {"pass": False, "reason": "rate limited", "metadata": {"graderError": True}}


@pytest.mark.parametrize("grading", [GRADER_ERROR, {"componentResults": [{"componentResults": [GRADER_ERROR]}]}])
def test_promptfoo_grader_error_is_not_failure(save_rows, grading):
    old = [build_promptfoo_row(f"q{n}", False, gradingResult=grading) for n in range(20)]
    new = [build_promptfoo_row(f"q{n}", True) for n in range(20)]

    result = compare_promptfoo_rows(save_rows, old, new, require=["better"])

    assert (result.baseline_total.errored, result.baseline_total.failed, result.demands[0].met) == (20, 0, False)
    assert result.cases[0].baseline.reason == "the grader failed: rate limited"


@pytest.mark.parametrize("gauge", ["std.spend", "std.latency", "std.tokens"])
@pytest.mark.parametrize("cached", [True, False])
def test_promptfoo_cached_row_has_unknown_cost_and_latency(save_rows, gauge, cached):
    def build_rows(scale, cached):
        response = {"output": "SEND", "cached": cached, "tokenUsage": {"total": 90 * scale}}
        return [build_promptfoo_row(n, True, response=response, cost=scale, latencyMs=900 * scale) for n in range(20)]

    old, new = build_rows(1, False), build_rows(0, cached)

    (requirement,) = compare_promptfoo_rows(save_rows, old, new, require=[f"{gauge}:better"]).demands
    assert (requirement.met, "--no-cache" in requirement.reason) == (not cached, cached)
    assert compare_promptfoo_rows(save_rows, old, new).exit_code == 0


def test_promptfoo_repeats_pair_and_count_once(save_rows):
    old = [build_promptfoo_row(f"q{n // 3}", True, testIdx=n) for n in range(6)]
    new = [build_promptfoo_row(f"q{n // 3}", n != 4, testIdx=n) for n in reversed(range(6))]

    result = compare_promptfoo_rows(save_rows, old, new)

    assert (result.gauges["ok"].pairs.ties, result.gauges["ok"].pairs.losses, len(result.cases)) == (1, 1, 6)
    assert [case.case for case in result.cases if case.change == "regressed"] == ["question=q1 (2)"]
    with pytest.raises(WhipError, match=r"missing cases .*`question=q1 \(repeat 3\)`"):
        compare_promptfoo_rows(save_rows, old, old[:-1])


@pytest.mark.parametrize("variable", ["sessionId", "_conversation", "__evalId", "storedOutput"])
def test_promptfoo_rows_pair_without_runtime_variables(save_rows, variable):
    test = {"vars": {"question": "sum"}} if variable == "storedOutput" else {}
    old, new = (
        [build_promptfoo_row("sum", True, vars={"question": "sum", variable: value}, testCase=test)] for value in "ab"
    )

    result = compare_promptfoo_rows(save_rows, old, new)

    assert [(case.case, case.change) for case in result.cases] == [("question=sum", "unchanged")]


@pytest.mark.parametrize(
    "build_row",
    [
        lambda text, ok: build_promptfoo_row(text, ok, response={"output": text}, gradingResult={"reason": text}),
        lambda text, ok: {"case": f"question={text}", "output": {text: [text]}, "ok": ok},
    ],
)
def test_unpaired_surrogate_is_replaced(workspace, build_row):
    workspace.write("old.jsonl", json.dumps(build_row("Bye \ud83d", True)))
    workspace.write("new.jsonl", json.dumps(build_row("Bye \ud83d", False)))

    result = workspace.cli("compare", "old.jsonl", "new.jsonl", "--out", "out", "--json").assert_exit_code(3).json

    assert [(case["case"], case["change"]) for case in result["cases"]] == [("question=Bye \ufffd", "regressed")]


def test_untrusted_text_is_escaped_in_junit_and_markdown(save_rows):
    name = "a|b\n`<script>@all ![x](y)\x1b[31m\ufffe"
    old = save_rows("a.jsonl", [{"case": name, "output": "x", "expected": "x", "critical": True}])
    result = compare_outputs(old, save_rows("b.jsonl", [{"case": name, "output": "``\n\n# " + "y" * 99_999}]))

    assert len(ElementTree.fromstring(format_gate_junit(result)).findall(".//failure")) == 1
    page = format_gate_markdown(result)
    assert "`` a¦b `<script>@all ![x](y) [31m ``" in page
    assert "\n# " not in page
    assert len(page) < 3000


def test_result_round_trips_through_json(save_rows):
    result = compare_outputs(
        save_rows("old.jsonl", build_output_rows(OLD)),
        save_rows("new.jsonl", build_output_rows(NEW)),
        cases=save_rows("c.jsonl", build_label_rows()),
    )
    assert GateResult.from_json(json.loads(json.dumps(result.to_json())), "gate.json") == result


@pytest.mark.parametrize(
    ("cases", "message"),
    [("case,expected\nsum,4\n", "`safety`"), ("case,expected,is_critical\nsum,4,\nsafety,REFUSE,yes\n", "is_critical")],
)
def test_cases_file_with_missing_case_or_misnamed_critical_column_exits_2(workspace, cases, message):
    workspace.write("old.csv", "case,output\nsum,4\nsafety,REFUSE\n")
    workspace.write("new.csv", "case,output\nsum,4\nsafety,SEND\n")
    workspace.write("cases.csv", cases)
    assert message in workspace.cli("compare", "old.csv", "new.csv", "--cases", "cases.csv").assert_exit_code(2).err
