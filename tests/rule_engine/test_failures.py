"""An error in a guard fails the run, and equal lines of `-> each` are separate facts."""

import pytest

PAYMENT = """
workflow Pay(order: Order) -> string
class Order { amount int  count int  limits map<int> }
rule hold when Order as o where GUARD => { complete result "held" }
rule pay when Order as o => { complete result "paid" }
"""


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        ("o.amount / o.count > 100", "division by zero"),
        ('o.amount > o.limits["daily"]', 'there is no key "daily"'),
        ("o.amount + o.amount > 100", "out of the numeric range"),
    ],
)
def test_guard_error_fails_run(workspace, guard, cause):
    workspace.write_program(PAYMENT.replace("GUARD", guard))
    order = f'{{"amount": {2**62}, "count": 0, "limits": {{}}}}'
    output = workspace.cli("run", "main.whip", "--input", order).assert_exit_code(1)
    assert "the guard of rule `hold` could not be evaluated" in output.out + output.err
    assert cause in output.out + output.err


def test_each_records_equal_lines_as_separate_facts(workspace):
    workspace.write("whip.toml", '[exec]\nallow = ["cat lines.jsonl"]')
    workspace.write("lines.jsonl", '{"item": "tea"}\n{"item": "tea"}\n{"item": "cake"}\n')
    workspace.write_program("""
        workflow Basket(n: int) -> int
        class Line { item string }
        rule read when n as number => { then lines <- exec "cat lines.jsonl" -> each Line  complete result count(Line) }
    """)
    assert workspace.project.run("main.whip", {"n": 1}).result == 3
