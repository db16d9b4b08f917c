"""Signals, cancels, timeouts, children, several workers and kills, all at once."""

import random
import signal
import subprocess
import sys
import time
from collections import Counter

import pytest

from tests.support.front_ends import TwinProgram
from tests.support.project_fixture import wait_until
from whip import WhipError

LEDGER = TwinProgram(
    """
class Account { id string }
class Payment { id string  n int }
tool think(n int) -> int via python "tools:think"
tool pay(id string, n int) via python "tools:pay"

workflow Ledger(account: Account) -> int {
  class Paid { n int }
  signal bill.came { n int }
  signal books.closed { bills int }
  rule bill when bill.came as b when Account as a => {
    done b
    then thoughts <- each x in [b.n, b.n + 1] call think(x)
    invoke Pay { payment { id a.id  n b.n } } as paying
    after paying succeeds as n { record Paid { n n } }
  }
  rule close when books.closed as c where count(Paid) == c.bills => { complete result count(Paid) }
}

workflow Pay(payment: Payment) -> int {
  rule go when Payment as p => {
    call think(p.n) as thought timeout 5ms
    after thought completes {
      then nap <- timer 3ms
      then paid <- call pay(p.id, p.n) timeout 40ms
      complete result p.n
    }
  }
}
""",
    """
from tools import pay, think

@dataclass
class Account:
    id: str

@whip.workflow
async def Ledger(account: Account) -> int:
    async def pay_bill(n):
        await asyncio.gather(think(n), think(n + 1))
        await Pay(account.id, n)

    closing = asyncio.ensure_future(whip.wait_for_signal("books.closed"))
    payments = []
    async with asyncio.TaskGroup() as group:
        while not closing.done() or len(payments) < closing.result()["bills"]:
            bill = asyncio.ensure_future(whip.wait_for_signal("bill.came"))
            await asyncio.wait([bill] if closing.done() else [bill, closing], return_when="FIRST_COMPLETED")
            if bill.done():
                payments.append(group.create_task(pay_bill(bill.result()["n"])))
            bill.cancel()
    return len(payments)

@whip.workflow
async def Pay(id: str, n: int) -> int:
    try:
        await asyncio.wait_for(think(n), 0.005)
    except TimeoutError:
        pass
    await whip.sleep(0.003)
    pay(id, n)
    return n
""",
)
TOOLS = """
@whip.tool(repeatable=True)
async def think(n):
    await asyncio.sleep(n % 4 * 0.003)
    return n

@whip.tool
def pay(id, n):
    time.sleep(0.001)
    called("pay", id, n)
    time.sleep(0.06 if n % 7 == 6 else 0.002)
"""


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.both_front_ends
def test_every_acknowledged_bill_is_paid_exactly_once(workspace, seed):
    workspace.write_tools(TOOLS)
    workspace.write_program(LEDGER)
    project, rng = workspace.project, random.Random(seed)

    def start_worker():
        command = [sys.executable, "-m", "whip", "worker"]
        return subprocess.Popen(
            command, cwd=workspace.root, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    runs = [project.start("main.whip", {"id": f"a{number}"}).id for number in range(12)]
    bills, cancelled, stderr_lines, workers = Counter(), set(), [], [start_worker() for _ in range(3)]
    try:
        for _ in range(700):
            number, sample = int(len(runs) * rng.random() ** 2), rng.random()
            if sample < 0.04:
                workers[0].send_signal(rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
                stderr_lines += workers.pop(0).communicate(timeout=30)[1].splitlines()
                workers.append(start_worker())
            elif number in cancelled:
                with pytest.raises(WhipError, match="already been cancelled"):
                    project.signal(runs[number], "bill.came", {"n": -1})
            elif sample < 0.055 and number > 3:
                assert project.cancel(runs[number]).status == "cancelled"
                cancelled.add(number)
            else:
                n = bills[number] - (bills[number] > 0 and sample > 0.9)  # Some are sent again.
                assert project.signal(runs[number], "bill.came", {"n": n}, key=str(n)) == (n == bills[number])
                bills[number] = n + 1
            time.sleep(rng.uniform(0, 0.02))
    finally:
        for process in workers:
            process.kill()
            stderr_lines += process.communicate()[1].splitlines()

    for number in set(range(len(runs))) - cancelled:
        project.signal(runs[number], "books.closed", {"bills": bills[number]})

    def resolve_until_finished():
        project.work(until_idle=True)
        for run in project.runs(status="parked"):
            project.close()  # Wait for this process's timed-out payments to record their outcomes.
            for effect in [effect for effect in project.effects(run.id) if effect.status == "unknown"][:1]:
                if project.log(effect.run)[-1].type != "effect.resolved":
                    happened = ("pay", *effect.request.args.values()) in workspace.calls
                    project.resolve(effect.run, effect=effect.id, completed=happened, retry=not happened)
        return not project.runs(status=["running", "waiting", "parked"], children=True)

    wait_until(resolve_until_finished)
    assert "\n".join(line for line in stderr_lines if not line.startswith(("worker serving", "interrupted"))) == ""
    assert set(Counter(workspace.calls).values()) == {1}
    for number, run in enumerate(runs):
        paid = sorted(n for _, account, n in workspace.calls if account == f"a{number}")
        if number not in cancelled:
            assert (project.status(run).result, paid) == (bills[number], list(range(bills[number])))
        requested = [effect for effect in project.effects(run) if effect.target == "pay"]
        assert set(paid) <= {effect.request.args["n"] for effect in requested}
    workspace.cli("verify").assert_ok()
