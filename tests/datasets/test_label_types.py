"""A label is converted to the type that its judge compares it with, or else the comparison is refused."""

import pytest

PROGRAM = """
workflow Screen(n: int) -> Verdict
class Verdict { risk int  detail Detail }
class Detail { flagged bool }
rule screen when n as value => { complete result { risk 0  detail { flagged false } } }
gauge missed { judge via expr JUDGE  expect P(ok) at most 0.5 }
"""


@pytest.mark.parametrize(
    "judge",
    [
        "expected.fraud != (result.risk > 5)",
        "expected.fraud != result.detail.flagged",
        "expected.fraud == true and result.risk < 5",
        "expected.fraud and result.risk < 5",
    ],
)
def test_csv_label_compared_with_boolean_is_converted(workspace, judge):
    workspace.write_program(PROGRAM.replace("JUDGE", judge))
    rows = workspace.write("rows.csv", "n,fraud\n" + "".join(f"{n},yes\n" for n in range(8)))
    corpus = workspace.project.pin_from(rows, name="row", program="main.whip", expect_columns=["fraud"])
    assert [pin.expected for pin in corpus.pins] == [{"fraud": True}] * 8
    assert workspace.project.settle("missed").verdict == "refuted"


@pytest.mark.parametrize(("label", "value"), [("yes", "(result.risk < 5)"), ("0", "result.risk")])
def test_text_label_compared_with_boolean_or_number_is_error(workspace, label, value):
    workspace.write_program(PROGRAM.replace("JUDGE", f"expected.fraud == {value}"))
    workspace.project.run_many("main.whip", [{"n": n} for n in range(8)])
    workspace.project.pin_runs(name="run", expected={"fraud": label})
    output = workspace.cli("settle", "missed").assert_exit_code(4).out
    assert f'`expected.fraud` is "{label}" and is compared with' in output
