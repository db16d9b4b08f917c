"""Pins that were selected for failing give no evidence that a program has improved."""

import pytest

from tests.experiments.sample_project import TOOLS, SampleProject

GAUGE = "gauge right { judge via expr result.value >= 0 }"


@pytest.mark.both_front_ends
def test_unchanged_program_is_not_better_on_pins_selected_for_failing(workspace):
    failing_once = TOOLS.replace('called("work", n)\n    return n', 'return n if called("work", n) else -1')
    sample = SampleProject(workspace, GAUGE, tools=failing_once)
    sample.project.run_many("main.whip", [{"n": n} for n in range(12)])
    sample.project.pin_runs(name="failed", at="found", failing="right")
    comparison = sample.suppose().gauges["right"]
    assert (comparison.wins, comparison.selected_for_failing, comparison.p_better) == (12, 12, None)
    output = sample.cli("suppose", "--all").assert_ok().out
    assert "right: 0.0000 -> 1.0000 · N=12 pairs" in output
    assert sample.project.gate().gauges["right"].pairs.p_better == 0.5
