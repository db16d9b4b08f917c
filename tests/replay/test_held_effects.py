"""Outward effects, timers and signals after the cut."""

import time

import pytest

from tests.replay.test_prefix import run_and_pin, suppose_pin
from tests.support.front_ends import TwinProgram

REFUND = TwinProgram(
    """
workflow Refund
input order Order
output result string
class Order { id string  amount int }
class Checked { id string  amount int }
signal refund.decision { approved bool }
tool ask(id string, amount int) via python "tools:ask"
tool pay(id string, amount int, note string) -> string via python "tools:pay"

rule check when Order as o => { done o -> record Checked from o { } }
mark "checked" after check
rule decide when Checked as c => {
  then asked <- call ask(c.id, c.amount)
  wait refund.decision as decision timeout 24h
  after decision succeeds as d {
    then receipt <- call pay(c.id, c.amount, "thanks")
    complete result receipt
  }
  after decision times out { complete result "expired" }
}
""",
    """
from tools import ask, pay

@dataclass
class Order:
    id: str
    amount: int

@whip.workflow
def Refund(order: Order) -> str:
    c = order
    whip.mark("checked")
    ask(c.id, c.amount)
    try:
        whip.wait_for_signal("refund.decision", timeout="24h")
    except TimeoutError:
        return "expired"
    return pay(c.id, c.amount, "thanks")
""",
)
TOOLS = """
@whip.tool
def ask(id, amount):
    called("ask")

@whip.tool{options}
def pay(id, amount, note):
    called("pay")
    return "paid"
"""
ORDER = {"id": "o-1", "amount": 40}


def pin_approved_refund(workspace, options=""):
    workspace.write_tools(TOOLS.format(options=options))
    run = workspace.project.run(workspace.write_program(REFUND), ORDER)
    workspace.project.signal(run.id, "refund.decision", {"approved": True})
    assert workspace.project.resume(run.id).result == "paid"
    workspace.project.pin(run.id, at="checked", name="case")
    assert workspace.pop_call_counts() == {"ask": 1, "pay": 1}


@pytest.mark.both_front_ends
def test_matching_outward_request_replays_recorded_outcome_and_signal(workspace):
    pin_approved_refund(workspace)

    case = suppose_pin(workspace)

    assert (case.status, case.result, len(case.held)) == ("completed", "paid", 2)
    assert workspace.pop_call_counts() == {}


@pytest.mark.both_front_ends
def test_unmatched_request_with_result_blocks_with_stand_in_hint(workspace):
    pin_approved_refund(workspace)

    output = workspace.cli("suppose", "case", "--program", workspace.write_variant("thanks", "sorry"))

    assert "blocked" in output.out
    assert "stand_in=" in output.out + output.err
    assert workspace.pop_call_counts() == {}


@pytest.mark.parametrize(
    ("options", "result"), [('(same_if=["id", "amount"])', "paid"), ("(stand_in=lambda **args: args['note'])", "sorry")]
)
@pytest.mark.both_front_ends
def test_same_if_or_stand_in_unblocks_changed_request(workspace, options, result):
    pin_approved_refund(workspace, options)

    assert suppose_pin(workspace, workspace.write_variant("thanks", "sorry")).result == result
    assert workspace.pop_call_counts() == {}


@pytest.mark.both_front_ends(quick=True)
def test_approval_signal_is_not_replayed_for_different_amount(workspace):
    pin_approved_refund(workspace, "(stand_in=lambda **args: 'pretend')")

    case = suppose_pin(workspace, workspace.write_variant("ask(c.id, c.amount)", "ask(c.id, c.amount * 100)"))

    assert (case.status, case.result) == ("blocked", None)
    assert workspace.pop_call_counts() == {}


@pytest.mark.both_front_ends
def test_long_timeout_uses_virtual_time(workspace):
    run, _ = run_and_pin(workspace, REFUND.replace("24h", "10ms"), TOOLS.format(options=""), ORDER, "checked")
    assert run.result == "expired"

    assert suppose_pin(workspace, workspace.write_variant("10ms", "24h")).result == "expired"
    assert workspace.pop_call_counts() == {}


@pytest.mark.both_front_ends
def test_signal_is_delivered_at_recorded_time(workspace):
    workspace.write_tools(TOOLS.format(options=""))
    run = workspace.project.run(workspace.write_program(REFUND), ORDER)
    time.sleep(0.05)
    workspace.project.signal(run.id, "refund.decision", {"approved": True})
    workspace.project.pin(workspace.project.resume(run.id).id, at="checked", name="case")

    assert suppose_pin(workspace, workspace.write_variant("24h", "10ms")).result == "expired"
    assert suppose_pin(workspace, workspace.write_variant("24h", "1h")).result == "paid"


@pytest.mark.both_front_ends
def test_rehearsal_holds_outward_effects_and_is_ignored_by_workers(workspace):
    workspace.write_tools(TOOLS.format(options=""))

    run = workspace.project.run(workspace.write_program(REFUND), ORDER, rehearse=True)
    workspace.project.work(until_idle=True)

    assert (run.result, [effect.target for effect in run.held]) == ("expired", ["ask"])
    assert workspace.pop_call_counts() == {}


@pytest.mark.both_front_ends
def test_worker_ignores_blocked_regeneration(workspace):
    pin_approved_refund(workspace)
    assert suppose_pin(workspace, workspace.write_variant("thanks", "sorry")).status == "blocked"

    workspace.project.work(until_idle=True)

    assert [run.status for run in workspace.project.runs(regen=True)] == ["blocked"]
    assert workspace.pop_call_counts() == {}


COMMANDS = """
workflow Commands
output result string
class Ready { n int }
rule begin when started => { record Ready { n 1 } }
mark "ready" after begin
rule go when Ready as r => {
  then out <- exec "python3 mark.py old"
  complete result out.stdout
}
"""


@pytest.mark.parametrize(
    ("repeatable", "status", "executed"), [("[]", "blocked", False), ('["python3 *"]', "completed", True)]
)
def test_experiment_executes_command_only_if_configured_repeatable(workspace, repeatable, status, executed):
    workspace.write("whip.toml", f'[exec]\nallow = ["python3 mark.py *"]\nrepeatable = {repeatable}')
    workspace.write("mark.py", "import sys; open(sys.argv[1] + '.ran', 'w'); print(sys.argv[1])")
    run_and_pin(workspace, COMMANDS, "", None, "ready")

    assert suppose_pin(workspace, workspace.write_variant("old", "new")).status == status
    assert (workspace.root / "new.ran").exists() == executed


PARENT_AND_CHILD = TwinProgram(
    """
tool work(step string) -> string via python "tools:work"
tool post(text string) via python "tools:post"
class Job { step string }
class Half { text string }

workflow Parent {
  output result string
  rule first when started => { then a <- invoke Child { job { step "one" } }  record Half { text a } }
  mark "half" after first
  rule second when Half as h => {
    then b <- invoke Child { job { step "old" } }
    complete result "{{ h.text }} {{ b }}"
  }
}
workflow Child {
  input job Job
  output result string
  rule go when Job as j => { then text <- call work(j.step)  then posted <- call post(text)  complete result text }
}
""",
    """
from tools import post, work

@whip.workflow
def Parent() -> str:
    first = Child("one")
    whip.mark("half")
    return f"{first} {Child('old')}"

@whip.workflow
def Child(step: str) -> str:
    text = work(step)
    post(text)
    return text
""",
)
CHILD_TOOLS = """
@whip.tool(repeatable=True)
def work(step):
    called("work", step)
    return step.upper()

@whip.tool
def post(text):
    called("post")
"""


@pytest.mark.parametrize("from_start", [False, True])
@pytest.mark.both_front_ends(quick=True)
def test_child_before_cut_is_replayed_and_child_after_cut_holds_effects(workspace, from_start):
    run_and_pin(workspace, PARENT_AND_CHILD, CHILD_TOOLS, None, "half")

    case = suppose_pin(workspace, workspace.write_variant("old", "new"), from_start=from_start)

    assert (case.result, case.refires, len(case.held)) == ("ONE NEW", 0, 1)
    assert workspace.calls == [("work", "new")]
