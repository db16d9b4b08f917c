"""A sample project for experiments, in which the correct result for ticket n is n."""

import json

from tests.support.front_ends import TwinProgram

PROGRAM = TwinProgram(
    """
workflow Desk
input ticket Ticket
output result Reply
class Ticket { n int }
class Found { n int  value int }
class Reply { value int }

tool look(n int) -> int via python "tools:look"
tool work(n int) -> int via python "tools:work"
tool send(value int) via python "tools:send"

rule find
  when Ticket as t
=> {
  then found <- call look(t.n)
  done t -> record Found { n t.n  value found }
}

mark "found" after find

rule answer
  when Found as f
=> {
  then worked <- call work(f.value)
  then sent <- call send(worked)
  complete result { value worked }
}
""",
    """
from tools import look, send, work

@dataclass
class Ticket:
    n: int

@dataclass
class Found:
    n: int
    value: int

@dataclass
class Reply:
    value: int

@whip.workflow
async def Desk(ticket: Ticket) -> Reply:
    t = ticket
    found = await look(t.n)
    f = Found(t.n, value=found)
    whip.mark("found")
    worked = await work(f.value)
    await send(worked)
    return Reply(worked)
""",
)

CORRECTNESS_GAUGE = """
gauge right {
  judge via expr result.value == expected.value
  expect P(ok) at least 0.9
}
"""

TOOLS = """
@whip.tool(repeatable=True)
async def look(n: int) -> int:
    called("look", n)
    return n

@whip.tool(repeatable=True)
async def work(n: int) -> int:
    called("work", n)
    return n

@whip.tool
async def send(value: int) -> None:
    called("send", value)
"""

WORK_CALL = "call work(f.value)"


class SampleProject:
    def __init__(self, workspace, gauges=CORRECTNESS_GAUGE, *, program=PROGRAM, tools=TOOLS, toml=""):
        self.workspace = workspace
        workspace.write("whip.toml", toml)
        workspace.write_tools(tools)
        workspace.write_program(program + gauges)

    def __getattr__(self, name):
        return getattr(self.workspace, name)

    def pin(self, numbers, *, wrong=(), labelled=True, prefix="t", **options):
        """Run and pin the tickets `numbers`. Those in `wrong` get a label that the program's result fails."""
        numbers = list(numbers)
        runs = self.project.run_many("main.whip", [{"n": n} for n in numbers], model=options.pop("model", None))
        for index, (n, run) in enumerate(zip(numbers, runs, strict=True)):
            expected = {"value": -1 if n in wrong else n} if labelled else None
            name = f"{prefix}{n}" if numbers.count(n) == 1 else f"{prefix}{n}-{index}"
            self.project.pin(run.id, at="found", name=name, expected=expected, **options)
        self.pop_call_counts()
        return runs

    def relabel_pin(self, name, expected):
        path = self.root / "pins" / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"expected": expected}))

    def settle(self, gauge="right", **options):
        return self.project.settle(gauge, **options)

    def suppose(self, names=None, **options):
        return self.project.suppose(names, all=names is None, **options)

    def get_gauge_row(self, gauge="right"):
        return next(row for row in self.project.gauges() if row.gauge == gauge)
