import pytest

from whip.gate.decision import decide_gate
from whip.gate.requirements import parse_requirement
from whip.gate.result import CaseSide, GateCase, GateResult, VariantIdentity
from whip.gate.suite_changes import build_definitions
from whip.scoring.readings import Reading


def build_side(latency_ms):
    return CaseSide("completed", readings={"std.latency": Reading("scored", score=latency_ms)})


@pytest.mark.parametrize(
    ("candidate_ms", "expected_counts"),
    [(79, (30, 0, 0)), (80, (0, 0, 30)), (99, (0, 0, 30)), (120, (0, 0, 30)), (121, (0, 30, 0))],
)
def test_latencies_within_20_ms_tie_and_prove_no_improvement(candidate_ms, expected_counts):
    cases = [GateCase(f"pin-{index}", "", str(index), build_side(100), build_side(candidate_ms)) for index in range(30)]
    result = GateResult(
        candidate=VariantIdentity("program", "new"), baseline=VariantIdentity("program", "old"), cases=cases
    )
    decide_gate(result, build_definitions({}, {}, (), ()), [parse_requirement("std.latency:better")])
    pairs = result.gauges["std.latency"].pairs
    assert (pairs.wins, pairs.losses, pairs.ties) == expected_counts
    assert result.demands[0].met == (candidate_ms == 79)
