"""Regeneration never re-executes the prefix and never executes an outward effect."""

import pytest

from tests.support.front_ends import TwinProgram

TOOLS = """
@whip.tool(repeatable=True)
def lookup(id: str) -> str:
    called("lookup", id)
    return "pro"

@whip.tool(repeatable=True)
def draft(text: str) -> str:
    called("draft", text)
    return text.upper()

@whip.tool
def send(id: str, body: str) -> None:
    called("send", id, body)
"""

TRIAGE = TwinProgram(
    """
workflow Triage
input ticket Ticket
output result Reply
class Ticket { id string  text string }
class Assessment { id string  text string  plan string }
class Reply { body string }
tool lookup(id string) -> string via python "tools:lookup"
tool draft(text string) -> string via python "tools:draft"
tool send(id string, body string) via python "tools:send"

rule triage when Ticket as t => {
  then plan <- call lookup(t.id)
  done t -> record Assessment from t { plan plan }
}
mark "assessed" after triage

rule respond when Assessment as a => {
  then body <- call draft("old {{ a.plan }}: {{ a.text }}")
  then sent <- call send(a.id, body)
  complete result { body body }
}
gauge shouts { judge via expr "PRO" in result.body  expect P(ok) at least 0.9 }
""",
    """
from tools import draft, lookup, send

@dataclass
class Ticket:
    id: str
    text: str

@whip.workflow
def Triage(ticket: Ticket) -> dict:
    plan = lookup(ticket.id)
    whip.mark("assessed")
    body = draft(f"old {plan}: {ticket.text}")
    send(ticket.id, body)
    return {"body": body}
""",
)
NEW_RULE = "class Seen { id string }  rule see when Ticket as t => { record Seen from t { } }"
TICKET = {"id": "T-1", "text": "help"}


def run_and_pin(workspace, program=TRIAGE, tools=TOOLS, inputs=TICKET, at="assessed", **options):
    workspace.write_tools(tools)
    run = workspace.project.run(workspace.write_program(program), inputs)
    pin = workspace.project.pin(run.id, at=at, name="case", **options)
    workspace.pop_call_counts()
    return run, pin


def suppose_pin(workspace, program="main.whip", **options):
    (case,) = workspace.project.suppose(["case"], program=program, **options).cases
    return case


@pytest.mark.both_front_ends(quick=True)
def test_prefix_replay_executes_only_suffix_and_holds_outward_call(workspace):
    _, pin = run_and_pin(workspace)

    case = suppose_pin(workspace, workspace.write_variant("old", "new"))

    assert (case.mode, case.status, case.result) == ("prefix-replay", "completed", {"body": "NEW PRO: HELP"})
    assert (case.events_replayed, case.refires, len(case.held)) == (pin.cut_seq, 0, 1)
    assert workspace.pop_call_counts() == {"draft": 1}


@pytest.mark.both_front_ends
def test_settle_executes_no_prefix_or_outward_effect(workspace):
    run_and_pin(workspace)

    assert workspace.project.settle("shouts", program=workspace.write_variant("old", "new")).n == 1
    assert workspace.pop_call_counts() == {"draft": 1}


@pytest.mark.both_front_ends
def test_regeneration_leaves_source_run_and_pin_unchanged(workspace):
    run, _ = run_and_pin(workspace)
    before = (
        workspace.project.log(run.id),
        workspace.project.status(run.id),
        (workspace.root / "pins/case.json").read_bytes(),
    )

    suppose_pin(workspace, workspace.write_variant("old", "new"))

    assert (
        workspace.project.log(run.id),
        workspace.project.status("last"),
        (workspace.root / "pins/case.json").read_bytes(),
    ) == before
    assert [summary.id for summary in workspace.project.runs()] == [run.id]


def test_mark_is_in_final_commit_of_firing(workspace):
    run, pin = run_and_pin(workspace)
    log = workspace.project.log(run.id)

    (mark,) = [entry for entry in log if entry.type == "mark.reached"]
    commit = [entry for entry in log if entry.commit == mark.commit]

    assert [entry.type for entry in commit] == ["rule.committed", "fact.consumed", "fact.recorded", "mark.reached"]
    assert pin.cut_seq == commit[-1].seq


@pytest.mark.both_front_ends
def test_regeneration_needs_only_pin_file(workspace):
    run_and_pin(workspace)
    workspace.delete_store()

    assert suppose_pin(workspace, workspace.write_variant("old", "new")).result == {"body": "NEW PRO: HELP"}
    assert workspace.pop_call_counts() == {"draft": 1}


@pytest.mark.both_front_ends
def test_input_replay_reuses_recorded_prefix_outcomes(workspace):
    run_and_pin(workspace)

    case = suppose_pin(workspace, workspace.write_variant("old", "new"), from_start=True)

    assert (case.mode, case.result, case.refires) == ("input-replay", {"body": "NEW PRO: HELP"}, 0)
    assert workspace.pop_call_counts() == {"draft": 1}


def test_live_trigger_warns_and_falls_back_to_input_replay(workspace):
    _, pin = run_and_pin(workspace, TRIAGE.replace("done t -> record", "record"))
    assert "INPUT REPLAY" in pin.warnings[0]
    assert suppose_pin(workspace).mode == "prefix-replay"
    workspace.pop_call_counts()

    output = workspace.cli("suppose", "case", "--program", workspace.write_variant("old", "new")).assert_ok()

    assert "input-replay" in output.out
    assert "left its trigger live" in output.out + output.err
    assert workspace.pop_call_counts() == {"draft": 1}


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ([("plan string }", "plan string  tier int? }")], None),
        ([("Assessment", "Appraisal")], "no such class"),
        (
            [("plan string }", "plan string  tier int }"), ("{ plan plan }", "{ plan plan  tier 1 }")],
            "does not match its class",
        ),
    ],
)
def test_incompatible_live_fact_forces_input_replay(workspace, edits, reason):
    run_and_pin(workspace)
    for old, new in edits:
        workspace.edit_file("main.whip", old, new)

    case = suppose_pin(workspace)

    assert case.status == "completed"
    assert case.mode == ("input-replay" if reason else "prefix-replay")
    assert reason is None or reason in case.mode_reason
    assert workspace.pop_call_counts() == {"draft": 1}


@pytest.mark.parametrize(
    ("file", "old", "new", "component", "settle_calls"),
    [
        ("main.whip", "lookup(t.id)", 'lookup("other")', "rule `triage`", {"lookup": 1}),
        ("tools.py", 'return "pro"', 'return "free"', "tool `lookup`", {"lookup": 1, "draft": 1}),
        ("main.whip", "rule triage", f"{NEW_RULE} rule triage", "rule `see`", {}),
    ],
)
def test_edit_before_cut_is_reported_by_suppose_and_exercised_by_settle(
    workspace, file, old, new, component, settle_calls
):
    run_and_pin(workspace)
    workspace.edit_file(file, old, new)

    output = workspace.cli("suppose", "case").assert_exit_code(3)
    assert "prefix-replay" in output.out
    assert component in output.out + output.err
    assert "--from-start" in output.out + output.err
    assert workspace.pop_call_counts() == {"draft": 1}

    assert "1 ran as input-replay" in workspace.cli("settle", "shouts").out
    assert workspace.pop_call_counts() == settle_calls  # An unchanged `draft` request shares the answer of `suppose`.


@pytest.mark.both_front_ends
def test_edit_to_other_tool_in_same_module_keeps_prefix_replay(workspace):
    run_and_pin(workspace)
    workspace.edit_file("tools.py", "text.upper()", "text.title()")

    workspace.project.settle("shouts")

    assert workspace.pop_call_counts() == {"draft": 1}
    assert suppose_pin(workspace).mode == "prefix-replay"


BRANCHES = TwinProgram(
    """
workflow Branches
output result string
class Fast { v string }
class Slow { v string }
class Paid { v string }
tool quick() -> string via python "tools:quick"
tool slow() -> string via python "tools:slow"
tool pay() -> string via python "tools:pay"
rule a when started => { then v <- call quick()  record Fast { v v } }
rule b when started => { then v <- call slow()  record Slow { v v } }
rule c when started => { then v <- call pay()  record Paid { v v } }
mark "fast" after a
rule join when Fast as f when Slow as s when Paid as p => { complete result "old {{ f.v }} {{ s.v }} {{ p.v }}" }
""",
    """
from tools import pay, quick, slow

@whip.workflow
async def Branches() -> str:
    async def run_fast_branch():
        value = await quick()
        whip.mark("fast")
        return value

    return " ".join(["old", *await asyncio.gather(run_fast_branch(), slow(), pay())])
""",
)
BRANCH_TOOLS = """
@whip.tool(repeatable=True)
async def quick():
    return f"quick{called('quick')}"

@whip.tool(repeatable=True)
async def slow():
    await asyncio.sleep(0.05)
    return f"slow{called('slow')}"

@whip.tool
async def pay():
    await asyncio.sleep(0.05)
    return f"pay{called('pay')}"
"""


@pytest.mark.parametrize("from_start", [False, True])
@pytest.mark.both_front_ends(quick=True)
def test_effects_in_flight_at_cut_get_recorded_outcomes(workspace, from_start):
    run, pin = run_and_pin(workspace, BRANCHES, BRANCH_TOOLS, None, "fast")
    settled = [entry.seq for entry in workspace.project.log(run.id) if entry.type == "effect.completed"]
    assert [seq > pin.cut_seq for seq in settled] == [False, True, True]

    case = suppose_pin(workspace, workspace.write_variant("old", "new"), from_start=from_start)

    assert (case.result, case.refires) == ("new quick0 slow0 pay0", 0)
    assert workspace.pop_call_counts() == {}


LOOP = TwinProgram(
    """
workflow Loop
output result string
class Round { n int  seen string }
tool roll() -> string via python "tools:roll"
rule begin when started => { record Round { n 0  seen "" } }
rule again when Round as r where r.n < 3 => {
  then face <- call roll()
  done r -> record Round { n r.n + 1  seen "{{ r.seen }}{{ face }}" }
}
mark "rolled" after again
rule finish when Round as r where r.n == 3 => { complete result "old {{ r.seen }}" }
""",
    """
from tools import roll

@whip.workflow
def Loop() -> str:
    seen = ""
    for _ in range(3):
        seen += roll()
        whip.mark("rolled")
    return f"old {seen}"
""",
)
LOOP_TOOLS = """
@whip.tool(repeatable=True)
def roll():
    return "ABCDEF"[called("roll")]
"""


@pytest.mark.parametrize("from_start", [False, True])
@pytest.mark.parametrize(("occurrence", "seen", "rolls"), [(1, "AAB", 2), (2, "ABA", 1), (3, "ABC", 0)])
@pytest.mark.both_front_ends
def test_mark_in_loop_replays_equal_calls_in_order(workspace, occurrence, seen, rolls, from_start):
    run, _ = run_and_pin(workspace, LOOP, LOOP_TOOLS, None, "rolled", occurrence=occurrence)
    assert run.result == "old ABC"

    case = suppose_pin(workspace, workspace.write_variant("old", "new"), from_start=from_start)

    assert (case.result, case.refires) == (f"new {seen}", 0)
    assert workspace.pop_call_counts().get("roll", 0) == rolls


@pytest.mark.both_front_ends
def test_repeated_mark_pins_first_occurrence_with_warning(workspace):
    _, pin = run_and_pin(workspace, LOOP, LOOP_TOOLS, None, "rolled")

    assert "reached 3 times" in pin.warnings[0]
    assert suppose_pin(workspace).result == "old AAB"


ANSWERS = """
workflow Answers
input key Key
class Key { value string }
output result string
class Found { what string }
tool find(key string) -> string? via python "tools:find"
rule ask when Key as k => {
  done k
  call find(k.value) as e
  after e succeeds as v {
    case v { Some as s => { record Found { what s } }  None => { record Found { what "null" } } }
  }
  after e fails as f { record Found { what "failed {{ f.error_class }}" } }
}
mark "asked" after ask
rule tell when Found as f => { complete result f.what }
"""
ANSWER_TOOLS = """
@whip.tool(repeatable=True)
def find(key):
    called("find")
    if key == "broken":
        raise KeyError(key)
    return None if key == "absent" else "value"
"""


@pytest.mark.parametrize(("key", "recorded"), [("absent", "null"), ("broken", "failed KeyError")])
def test_replay_distinguishes_null_failure_and_unmatched_request(workspace, key, recorded):
    run_and_pin(workspace, ANSWERS, ANSWER_TOOLS, {"value": key}, "asked")

    assert suppose_pin(workspace, from_start=True).result == recorded
    assert workspace.pop_call_counts() == {}
    assert (
        suppose_pin(workspace, workspace.write_variant("find(k.value)", 'find("other")'), from_start=True).result
        == "value"
    )
    assert workspace.pop_call_counts() == {"find": 1}
