"""Pins count as distinct inputs by the data that entered their runs."""

import pytest

from tests.support.front_ends import TwinProgram

PROGRAM = TwinProgram(
    """
workflow Desk(ticket: Ticket) -> Reply
class Ticket { FIELDS }
class Reply { ok bool }
class Order { id string  status string }
tool fetch_order(id string) -> Order via python "tools:fetch_order"
tool draft_reply(id string, text string) -> string via python "tools:draft_reply"
tool send_reply(id string) -> int via python "tools:send_reply"
rule answer when Ticket as t => { BODY complete result { ok true } }
gauge right { judge via expr result.ok  expect P(ok) at least 0.5 }
""",
    """
from tools import draft_reply, fetch_order, send_reply

@dataclass
class Ticket:
    FIELDS

@whip.workflow
def Desk(ticket: Ticket) -> dict:
    t = ticket
    BODY
    return {"ok": True}
""",
)
TOOLS = """
@whip.tool(repeatable=True)
def fetch_order(id: str) -> dict:
    number = int(id[2:])
    return {"id": id, "status": f"{number} items" if number < 100 else f"order {id} was not found"}

@whip.tool(repeatable=True)
def draft_reply(id: str, text: str) -> str:
    return f"draft {time.time_ns()}"

@whip.tool
def send_reply(id: str) -> int:
    return time.time_ns()
"""
CHAT = TwinProgram(
    """
workflow Chat(text: string) -> string
signal user.said { id string  text string }
rule answer when user.said as message => { complete result message.text }
gauge right { judge via expr result != ""  expect P(ok) at least 0.5 }
""",
    """
@whip.workflow
def Chat(text: str) -> str:
    return whip.wait_for_signal("user.said")["text"]
""",
)
ID_AND_TEXT = "id string  text string"
LOOKUP = "then order <- call fetch_order(t.id)"
TEXT = "Where is my order?"


def pin_tickets(workspace, fields, body, tickets, **options):
    workspace.write_tools(TOOLS)
    annotations = fields.replace("  ", "; ").replace(" string", ": str").replace(" int", ": int")
    program = PROGRAM.replace_each("FIELDS", fields, "FIELDS", annotations)
    workspace.write_program(program.replace_each("BODY", body, "BODY", body.partition("call ")[2]))
    workspace.project.run_many("main.whip", tickets)
    return workspace.project.pin_runs(name="t", **options).pins


CASES = {
    "one text under many ids": (ID_AND_TEXT, "", lambda n: {"id": f"T-{n}", "text": TEXT}, 1),
    "numeric ids": ("ticketId int  text string", "", lambda n: {"ticketId": n, "text": "hi"}, 1),
    "ids in another field": ("ticket string  text string", "", lambda n: {"ticket": f"T-{n}", "text": TEXT}, 1),
    "id quoted in the text": (ID_AND_TEXT, "", lambda n: {"id": f"T-{n}", "text": f"Re T-{n}: help"}, 1),
    "whitespace and case": ("text string", "", lambda n: {"text": ("Help" if n % 2 else "help") + " " * n}, 1),
    "different texts": (ID_AND_TEXT, "", lambda n: {"id": str(n), "text": f"I ordered {n} items"}, 8),
    "only ids": ("id string", "", lambda n: {"id": f"T-{n}"}, 8),
    "lookup of different data": (ID_AND_TEXT, LOOKUP, lambda n: {"id": f"O-{n}", "text": TEXT}, 8),
    "lookup of equal data": ("id string", LOOKUP, lambda n: {"id": f"O-{n + 100}"}, 1),
    "varying decision": (
        ID_AND_TEXT, "then draft <- call draft_reply(t.id, t.text)", lambda n: {"id": f"T-{n}", "text": TEXT}, 1
    ),
    "varying receipt": (
        ID_AND_TEXT, "then sent <- call send_reply(t.id)", lambda n: {"id": f"T-{n}", "text": TEXT}, 1
    ),
}  # fmt: skip


@pytest.mark.parametrize(("fields", "body", "build_ticket", "input_count"), CASES.values(), ids=CASES)
@pytest.mark.both_front_ends
def test_settle_counts_distinct_inputs(workspace, fields, body, build_ticket, input_count):
    pin_tickets(workspace, fields, body, [build_ticket(n) for n in range(8)])
    settlement = workspace.project.settle("right")
    assert (settlement.pins, settlement.inputs) == (8, input_count)
    assert settlement.verdict == ("certified" if input_count == 8 else "undetermined")


@pytest.mark.both_front_ends
def test_gate_and_seal_count_one_text_once(workspace):
    tickets = [{"id": f"T-{n}", "text": TEXT} for n in range(12)]
    assert len({pin.sealed for pin in pin_tickets(workspace, ID_AND_TEXT, "", tickets, seal=0.5)}) == 1
    (standing,) = [gauge.standing for gauge in workspace.project.gate().gauges.values() if gauge.standing]
    assert (standing.n, standing.verdict) == (1, "undetermined")


def test_holdout_excludes_sealed_copies_of_open_input(workspace):
    pin_tickets(workspace, ID_AND_TEXT, "", [{"id": "T-0", "text": TEXT}])
    for n, text in enumerate([TEXT, f"{TEXT} ", "Another text", "another  text"], 1):
        run = workspace.project.run("main.whip", {"id": f"T-{n}", "text": text})
        workspace.project.pin(run.id, name=f"sealed{n}", sealed=True)
    workspace.edit_file("main.whip", "gauge right", "campaign accuracy { ascend right }\ngauge right")
    (workspace.root / "ideas").mkdir()
    workspace.write_variant("ok true", "ok false", name="ideas/idea.whip")
    counts = workspace.project.improve("accuracy", candidates="ideas").pins
    assert (counts.open, counts.holdout) == (1, 1)


@pytest.mark.both_front_ends
def test_conversations_differ_by_their_signals(workspace):
    workspace.write_program(CHAT)
    for n, text in enumerate([*(f"question {n}" for n in range(7)), "question 0"]):
        run = workspace.project.run("main.whip", {"text": "hi"})
        workspace.project.signal(run.id, "user.said", {"id": f"m{n}", "text": text})
    workspace.project.pin_runs(name="chat")
    settlement = workspace.project.settle("right")
    assert (settlement.pins, settlement.inputs, settlement.verdict) == (8, 7, "certified")


@pytest.mark.both_front_ends
def test_conversation_pinned_after_each_turn_is_one_input(workspace):
    workspace.write_program(CHAT)
    run = workspace.project.run("main.whip", {"text": "hi"})
    workspace.project.pin(run.id, name="first")
    workspace.project.signal(run.id, "user.said", {"id": "m", "text": "help"})
    workspace.project.pin(run.id, name="second")
    assert workspace.project.settle("right").inputs == 1
