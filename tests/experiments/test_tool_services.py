"""Experiments whose tools or judges call a service or a model themselves."""

import pytest

from tests.experiments.sample_project import CORRECTNESS_GAUGE, TOOLS, SampleProject

GAUGE = CORRECTNESS_GAUGE.replace("0.9", "0.5")
WORK = 'async def work(n: int) -> int:\n    called("work", n)\n'
FAIL_IF_DOWN = """    if os.environ.get("SERVICE_IS_DOWN"):
        raise RuntimeError("no data") from ConnectionRefusedError()
"""


def create_reporting_project(workspace, *reports):
    body = "".join(f"    ctx.report_usage({report})\n" for report in reports) + "    await asyncio.sleep(0)\n"
    tools = TOOLS.replace(WORK, WORK.replace("n: int", "n: int, ctx: whip.Context") + body)
    fixture = SampleProject(workspace, GAUGE, tools="import asyncio\n" + tools)
    fixture.pin(range(8))
    return fixture


@pytest.mark.both_front_ends
def test_tool_connection_error_is_an_outage_and_leaves_no_reading(workspace, monkeypatch):
    fixture = SampleProject(workspace, GAUGE, tools=TOOLS.replace(WORK, WORK + FAIL_IF_DOWN))
    fixture.pin(range(8))
    monkeypatch.setenv("SERVICE_IS_DOWN", "1")
    outcome = fixture.cli("settle", "right", "--json").assert_exit_code(4)
    assert (outcome.json["verdict"], outcome.json["failed"]) == ("undetermined", 0)
    monkeypatch.delenv("SERVICE_IS_DOWN")
    assert fixture.settle().verdict == "certified"


@pytest.mark.both_front_ends
def test_judge_connection_error_is_an_outage(workspace):
    judge = "\n@whip.judge\ndef check(record):\n    raise TimeoutError\n"
    gauge = GAUGE.replace("expr result.value == expected.value", 'python "tools:check"')
    fixture = SampleProject(workspace, gauge, tools=TOOLS + judge)
    fixture.pin(range(3))
    result = fixture.settle()
    assert (result.exit_code, len(result.draws)) == (4, 1)
    assert "TimeoutError" in result.outage


@pytest.mark.parametrize(("cap", "tool_calls"), [(("--max-spend", 0.7), 3), (("--max-calls", 4), 2)])
@pytest.mark.both_front_ends
def test_reported_usage_counts_toward_caps(workspace, cap, tool_calls):
    fixture = create_reporting_project(workspace, "spend=0.1", "spend=0.1")
    assert cap[0] in fixture.cli("suppose", "--all", *cap).assert_exit_code(3).err
    assert fixture.pop_call_counts() == {"work": tool_calls}
    fixture.cli("suppose", "--all", "--max-spend", 2).assert_ok()
    assert fixture.pop_call_counts() == {"work": 8 - tool_calls}


@pytest.mark.both_front_ends
def test_max_spend_stops_a_tool_that_reports_unpriced_usage(workspace):
    fixture = create_reporting_project(workspace, "input_tokens=5, output_tokens=5")
    outcome = fixture.cli("suppose", "--all", "--max-spend", 1)
    assert "tool `work` reported usage with no known price" in outcome.out + outcome.err
    assert fixture.pop_call_counts() == {"work": 1}
