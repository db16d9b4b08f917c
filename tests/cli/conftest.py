import pytest

TOOLS = """
@whip.tool(repeatable=True)
def classify(text: str) -> str:
    called("classify", text)
    print("a tool's own print")
    if text.startswith("boom"):
        raise ValueError(text)
    return "urgent" if "down" in text else "routine"

@whip.tool
def send(id: str, text: str) -> None:
    earlier = called("send", id)
    if text == "die" and not earlier:
        os._exit(9)
    if text == "slow":
        gate("send")

@whip.tool
def pay(amount: int) -> str:
    called("pay", amount)
    return "paid"

@whip.judge
def quoting(record):
    return {"ok": record["result"]["priority"] == "urgent", "reason": "about " + record["input"]["ticket"]["text"]}
"""

TRIAGE = """
workflow Desk
input ticket Ticket
output result Reply

class Ticket     { id string  text string  customer string? }
class Assessment { id string  text string  priority "urgent" | "routine" }
class Reply      { text string  priority "urgent" | "routine" }

tool classify(text string) -> "urgent" | "routine" via python "tools:classify"
tool send(id string, text string) via python "tools:send"

rule assess when Ticket as t => {
  then priority <- call classify(t.text)
  done t -> record Assessment { id t.id  text t.text  priority priority }
}
mark "assessed" after assess

rule respond when Assessment as a => {
  then sent <- call send(a.id, a.text)
  complete result { text a.text  priority a.priority }
}

assert count(Assessment where text == "forbidden") == 0

gauge correct {
  judge via expr result.priority == expected.priority
  expect P(ok) at least 0.9
}
gauge urgent {
  judge via python "tools:quoting"
  expect P(ok) at least 0.9
}
"""

APPROVAL = """
workflow Approval
input amount int
output result string
signal refund.decision { approved bool }

tool pay(amount int) -> string via python "tools:pay"

rule ask when started => {
  then decision <- wait refund.decision timeout 24h
  case decision.approved {
    true  => { then receipt <- call pay(5)  complete result receipt }
    false => { complete result "refused" }
  }
}
"""

PAYMENT = """
workflow Payment
input amount int
output result string
tool pay(amount int) -> string via python "tools:pay"
rule go when started => { then receipt <- call pay(5)  complete result receipt }
"""

PARENT_AND_CHILD = """
class Order  { id string  buyer string }
class Person { name string }

workflow Parent(order: Order) -> string {
  rule go when Order as o => {
    then greeting <- invoke Child { person { name o.buyer } }
    done o
    complete result greeting
  }
}
workflow Child(person: Person) -> string {
  rule greet when Person as p => { complete result "hello {{ p.name }}" }
}
"""


@pytest.fixture
def whip(workspace):
    """A CLI runner for a project whose default program is `TRIAGE`."""
    workspace.write_tools(TOOLS)
    workspace.write("whip.toml", 'program = "main.whip"\n')
    for name, text in {"main": TRIAGE, "approval": APPROVAL, "payment": PAYMENT, "family": PARENT_AND_CHILD}.items():
        workspace.write_program(text, f"{name}.whip")
    return workspace.cli


@pytest.fixture
def ticket(whip):
    """A function that runs one ticket and returns the run id."""

    def run_ticket(text="hello", id="T-1", *options, **fields):
        return whip("run", "--input", {"id": id, "text": text, **fields}, "--json", *options).json["run"]

    return run_ticket


@pytest.fixture
def tickets(whip):
    """The name of a CSV file with ten tickets, of which the first three are urgent."""
    rows = [f"T-{n},{'site down' if n < 3 else 'question'} {n},{'urgent' if n < 3 else 'routine'}\n" for n in range(10)]
    return whip.write("tickets.csv", "id,text,priority\n" + "".join(rows)).name
