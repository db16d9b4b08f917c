"""A campaign guards the `std.` gauges that it does not name."""

import pytest

from tests.improve.sample_project import PROGRAM, get_fates, run_campaign, set_up_project


@pytest.mark.parametrize(("clause", "fate"), [("", "breach"), ("sacrifice std.tokens", "held")])
def test_candidate_that_multiplies_tokens_is_rejected_unless_sacrificed(workspace, clause, fate):
    set_up_project(workspace, PROGRAM.replace("ascend right", f"ascend right  {clause}"), open=16)
    usage = '    ctx.report_usage(input_tokens=2866 if "better" in strategy else 16, output_tokens=0)\n'
    workspace.edit_file("tools.py", "    words = strategy", usage + "    words = strategy")
    workspace.edit_file("tools.py", "strategy: str)", "strategy: str, ctx: whip.Context)")
    campaign = run_campaign(workspace, "better")
    assert get_fates(campaign) == {"better": fate}
    assert ("more than doubles `std.tokens`: 16 -> 2866" in str(campaign.candidates[0])) == (fate == "breach")
