"""`check` refuses int divisions that lose a fraction, and errors in patterns that are never applied."""

import pytest

from tests.language.checking import check_text
from whip.language.compiler import compile_program

PROGRAM = """
workflow Audit(count: Count) -> Report
class Count { wrong int  total int  limit float }
class Report { wrong int  total int  rate float }
rule report when Count as c GUARD => { complete result { wrong c.wrong / 2  total c.total  rate RATE } }
"""


def build_program(extra="", guard="", rate="c.limit"):
    return PROGRAM.replace("GUARD", guard).replace("RATE", rate) + extra


def list_codes(text, **files):
    return [diagnostic.code for diagnostic in check_text(text, **files).diagnostics]


@pytest.mark.parametrize(
    "parts",
    [
        {"extra": "gauge g { judge via expr result.wrong / result.total  expect mean at most 0.1 }"},
        {"extra": "gauge g { judge via expr 1 - result.wrong / result.total }"},
        {"extra": "gauge g { judge via expr { score result.wrong / result.total } }"},
        {"extra": "gauge g { judge via expr result.wrong / result.total < 0.1 }"},
        {"rate": "c.wrong / c.total"},
        {"rate": "c.wrong / c.total * 100.0"},
        {"guard": "where c.limit > -(c.wrong / c.total)"},
        {"guard": "where c.wrong / c.total == c.limit"},
    ],
)
def test_int_division_that_is_score_or_meets_float_is_refused(parts):
    assert list_codes(build_program(**parts)) == ["int-division"]


def test_other_divisions_are_accepted():
    gauge = "gauge g { judge via expr result.total / 2 == result.wrong }"
    assert list_codes(build_program(gauge, "where c.wrong / 2 > 1", "1.0 * c.wrong / c.total")) == []


def test_stored_program_with_advisory_errors_still_compiles():
    text = build_program("pattern P<T> { rule r when Missing as m => { done m } }", rate="c.wrong / c.total")
    assert [warning.code for warning in compile_program("main.whip", text, str, is_stored=True).warnings] == [
        "int-division"
    ]


def test_untyped_labels_divide_as_floats(workspace):
    workspace.write_program(build_program("gauge g { judge via expr expected.wrong / result.total }"))
    run = workspace.project.run("main.whip", {"wrong": 0, "total": 10, "limit": 0.0})
    workspace.project.pin(run.id, name="a", expected={"wrong": 9})
    assert workspace.project.suppose("a").cases[0].readings["g"].score == 0.9


@pytest.mark.parametrize(
    ("body", "codes"),
    [
        ("rule r when From as f where f.any > 1 => { done f -> record To { text f.text } }", []),
        ('class Box { item From }  rule r when Box as b => { done b }  mark "m" after r', []),
        ("rule r when From as f => { then x <- call missing(f) }", ["unknown-tool"]),
        ("rule r when Count as c where c.totl > 1 => { done c }", ["unknown-field"]),
        ('rule r when From as f => { record Count { wrong "a"  total 1  limit 1.0 } }', ["wrong-type"]),
        ("class Box { item Missing }", ["unknown-type"]),
    ],
)
def test_unapplied_pattern_is_checked(body, codes):
    assert list_codes(build_program(f"pattern P<From, To> {{\n{body}\n}}")) == codes


def test_unapplied_library_pattern_may_use_names_that_program_lacks():
    library = "pattern P<T> { rule r when Other as o where VALUE => { done o } }"
    text = 'include "lib.whip"\n' + build_program()
    assert list_codes(text, lib=library.replace("VALUE", "o.ready")) == []
    assert list_codes(text, lib=library.replace("VALUE", '1 + "a" > 2')) == ["wrong-type"]


def test_gate_accepts_baseline_with_int_division(workspace):
    gauge = "gauge g { judge via expr result.rate > 0.5 }"
    workspace.write_program(build_program(gauge, rate="1.0 * c.wrong / c.total"))
    workspace.project.pin(workspace.project.run("main.whip", {"wrong": 9, "total": 10, "limit": 0.0}).id, name="a")
    result = workspace.project.gate(baseline=workspace.write_variant("1.0 * ", "", name="old.whip"))
    assert (result.passed, result.gauges["g"].pairs.wins) == (True, 1)
