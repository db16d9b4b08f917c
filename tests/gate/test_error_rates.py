"""Tests the gate's detection and false-positive rates over seeded trials of real gates."""

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
workflow Sort(item: Item) -> bool
class Item {{ n int }}
tool answer(n int, rate float, prompt string) -> bool via python "tools:answer"
rule rare when Item as i where i.n < 20 => {{
  then right <- call answer(i.n, {rate}, "{prompt}")
  complete result right
}}
rule common when Item as i where i.n >= 20 => {{
  then right <- call answer(i.n, 0.85, "common")
  complete result right
}}
gauge quality {{ judge via expr result }}
"""
TOOLS = """
import random

@whip.tool(repeatable=True)
async def answer(n, rate, prompt):
    called("answer")
    return random.Random(f"{n} {prompt}").random() < rate
"""


def iter_gates(workspace, pin_count, old_rate, new_rate):
    """Yield the result and the call count of 100 gates. The prompts of each trial seed its answers.

    Every 20th gate has all pins. The others omit the unreached pins, whose ties do not change the evidence for a loss.
    """
    workspace.write_tools(TOOLS)
    workspace.write_program(PROGRAM.format(rate=old_rate, prompt="recorded"))
    for index, run in enumerate(
        workspace.project.run_many("main.whip", [{"item": {"n": n}} for n in range(pin_count)])
    ):
        workspace.project.pin(run.id, name=f"{'rare' if index < 20 else 'common'}-{index}")
    for trial in range(100):
        workspace.pop_call_counts()
        workspace.write_program(PROGRAM.format(rate=old_rate, prompt=f"old {trial}"))
        workspace.write_program(PROGRAM.format(rate=new_rate, prompt=f"new {trial}"), "new.whip")
        yield (
            workspace.project.gate("new.whip", baseline="main.whip", names="rare-*" if trial % 20 else ()),
            workspace.pop_call_counts()["answer"],
        )


def test_broken_branch_of_200_pins_is_proven_worse_with_40_calls(workspace):
    proven_count = 0
    for gate, call_count in iter_gates(workspace, 200, 0.9, 0.1):
        assert call_count <= 40 and not any("common" in finding.file for finding in gate.findings)
        proven_count += gate.exit_code == 1 and gate.gauges["quality"].pairs.worse
    assert proven_count >= 95


def test_equally_good_prompts_are_rarely_proven_different(workspace):
    pairs = [gate.gauges["quality"].pairs for gate, _ in iter_gates(workspace, 20, 0.6, 0.6)]
    assert sum(max(paired.e_better, paired.e_worse) >= 20 for paired in pairs) <= 5
