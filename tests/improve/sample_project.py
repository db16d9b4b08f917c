"""A sample project for campaigns. Its tool depends on a `strategy` string, so a candidate edits only that string."""

import json

PROGRAM = """\
workflow Sort(ticket: Ticket) -> Sorted

class Ticket { n int  text string  group string }
class Sorted { right bool  polite bool  cost int }

tool sort(n int, group string, strategy string) -> Sorted via python "tools:sort"

rule sort when Ticket as t => {
  then sorted <- call sort(t.n, t.group, "plain")
  complete result { right sorted.right  polite sorted.polite  cost sorted.cost }
}

gauge right  { judge via expr result.right }
gauge polite { judge via expr result.polite }

campaign accuracy { ascend right }
"""

TOOLS = """
@whip.tool(repeatable=True)
def sort(n: int, group: str, strategy: str) -> dict:
    called("sort", strategy, group)
    words = strategy.split()
    right, polite, cost = n % 2 == 0 or group == "critical", True, 100
    if "better" in words or ("overfit" in words and group == "open") or ("partly" in words and n % 8 != 1):
        right = True
    if "worse" in words or ("reckless" in words and group == "critical"):
        right = False
    for word in words:
        name, _, number = word.partition("=")
        polite = polite and not (name == "rude" and n % int(number) == 0)
        cost = int(number) if name == "cost" else cost
    return {"right": right, "polite": polite, "cost": cost}
"""

PROMPTED = '''\
workflow Sort(ticket: Ticket) -> Sorted

class Ticket { n int  text string  group string }
class Sorted { kind string }

coerce kind_of(text string) -> string """markdown
  Name the kind of this ticket.
  Ticket: {{ text }}
  """

rule sort when Ticket as t => {
  then kind <- coerce kind_of(t.text)
  complete result { kind kind }
}

gauge right { judge via python "tools:is_right" }

campaign accuracy { ascend right }
campaign discreet { ascend right  proposer redacted }
'''

JUDGE = """
@whip.judge
def is_right(record):
    ok = record["result"]["kind"] == "good"
    return {"ok": ok, "reason": "" if ok else "misread " + record["input"]["ticket"]["text"]}
"""


def get_ticket_text(n):
    return f"ticket-{n:04}-words"


def pin_tickets(workspace, group, numbers, *, sealed=False):
    rows = [json.dumps({"n": n, "text": get_ticket_text(n), "group": group}) for n in numbers]
    file = workspace.write(f"{group}{numbers[0]}.jsonl", "\n".join(rows))
    workspace.project.pin_from(
        file, name=file[:-6], program="main.whip", seal=float(sealed), critical=group == "critical"
    )


def set_up_project(workspace, program=PROGRAM, *, open=40, sealed=24, critical=1):
    workspace.write_tools(TOOLS + JUDGE)
    workspace.write_program(program)
    for group, first, count in (("open", 0, open), ("sealed", 1000, sealed), ("critical", 2000, critical)):
        if count:
            pin_tickets(workspace, group, range(first, first + count), sealed=group == "sealed")
    workspace.pop_call_counts()
    return workspace


def write_candidates(workspace, *strategies, directory="ideas"):
    """Write one candidate per strategy into `directory`, each named after its strategy."""
    for strategy in strategies:
        workspace.write(
            f"{directory}/{strategy}.whip",
            (workspace.root / "main.whip").read_text().replace('"plain"', f'"{strategy}"'),
        )
    return directory


def run_campaign(workspace, *strategies, campaign="accuracy"):
    directory = f"ideas{len(workspace.project.campaigns())}"
    return workspace.project.improve(campaign, candidates=write_candidates(workspace, *strategies, directory=directory))


def get_fates(campaign):
    return {
        candidate.source.rpartition("/")[2].removesuffix(".whip"): candidate.fate for candidate in campaign.candidates
    }


def snapshot_files(workspace):
    files = (path for path in workspace.root.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if {".whip", "__pycache__"}.isdisjoint(path.parts)}
