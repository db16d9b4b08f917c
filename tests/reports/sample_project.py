"""A ticket workflow to report on. `new.whip` fixes the routing of refunds and breaks that of parcels."""

import json
import re

HOSTILE = (
    "</script><script>window.pwned = 1</script><img src=x onerror='window.pwned = 2'> <!-- {{ 7 * 7 }} "
    "**bold** [link](http://127.0.0.1:9/) \x1b[31mred\x1b]0;title\x07 \x9b2J \u202eevil"
)

PROGRAM = """
workflow Shop
input ticket Ticket
output result Reply
class Ticket { text string }
class Read   { text string  topic string }
class Reply  { team string  body string }

tool classify(text string) -> string via python "tools:classify"
tool route(topic string, table string) -> string via python "tools:route"
tool send(body string) via python "tools:send"

rule read
  when Ticket as t
=> {
  then topic <- call classify(t.text)
  done t -> record Read { text t.text  topic topic }
}

mark "read" after read

rule answer
  when Read as r
=> {
  done r
  then team <- call route(r.topic, "old")
  then sent <- call send("{{ team }} will answer: {{ r.text }}")
  complete result { team team  body "{{ team }} will answer: {{ r.text }}" }
}

gauge right {
  judge via python "judges:right"
  expect P(ok) at least 0.5
}
"""

TOOLS = """
@whip.tool(repeatable=True)
async def classify(text: str) -> str:
    called("classify")
    return text.split()[0]

@whip.tool(repeatable=True)
async def route(topic: str, table: str) -> str:
    called("route")
    return {"old": {"parcel": "shipping"}, "new": {"refund": "billing"}}[table].get(topic, "general")

@whip.tool
async def send(body: str) -> None:
    called("send")
"""

JUDGES = """
import whip

@whip.judge
def right(run):
    team = (run["expected"] or {}).get("team") or ("shipping" if "parcel" in run["result"]["body"] else None)
    return {"ok": team in (None, run["result"]["team"]), "reason": "judged " + run["result"]["body"]}
"""

TEAMS = {"parcel": "shipping", "refund": "billing", "hello": "general"}


def create_project(workspace):
    workspace.write_tools(TOOLS)
    workspace.write("judges.py", JUDGES)
    workspace.write_program(PROGRAM)
    workspace.write_variant('"old"', '"new"')
    workspace.write("whip.toml", 'program = "main.whip"\n')
    return workspace


def run_and_pin(workspace, name, text, **labels):
    run = workspace.project.run("main.whip", {"text": text})
    workspace.project.pin(run.id, at="read", name=name, expected={"team": TEAMS[text.split()[0]]}, **labels)
    return run


def create_pinned_project(workspace):
    """Under `new.whip` one pin regresses, twelve improve and two are unchanged."""
    create_project(workspace)
    run_and_pin(workspace, "parcel", f"parcel {HOSTILE}", tags=["post"])
    for n in range(12):
        run_and_pin(workspace, f"refund-{n:02}", f"refund order {n}", tags=["money"])
    for n in range(2):
        run_and_pin(workspace, f"hello-{n}", f"hello there {n}")
    workspace.pop_call_counts()
    return workspace


def edit_pin(workspace, name, **labels):
    file = workspace.root / "pins" / f"{name}.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | labels))


def parse_page_data(page):
    return json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', page, re.DOTALL)[1])
