"""Waits, restarts, edits under a waiting run, and the guard against I/O in a re-executed body."""

import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.project_fixture import wait_until

REFUND = """
@dataclass
class Decision:
    approved: bool

@whip.tool
def ask(amount: int) -> None:
    called("ask", amount)

@whip.tool
def pay(amount: int) -> str:
    called("pay", amount)
    return "paid"

@whip.workflow
async def refund(amount: int, timeout: float = 3600) -> str:
    ask(amount)
    whip.mark("asked")
    try:
        decision = await whip.wait_for_signal("decision", Decision, timeout=timeout)
    except TimeoutError:
        return "expired"
    return pay(amount) if decision.approved else "declined"
"""


def restart(workspace):
    """Make the next call import the program again, as a new process would, so that no waiting body is reused."""
    workspace.close()
    with (workspace.root / "tools.py").open("a") as file:
        file.write("# Restarted.\n")


def approve(workspace, run):
    workspace.project.signal(run.id, "decision", {"approved": True})
    return workspace.project.resume(run.id)


@pytest.mark.slow
def test_waiting_run_resumes_in_another_process(workspace, write_app):
    write_app(REFUND)
    run = workspace.project.run("app.py", {"amount": 5})
    assert run.status == "waiting"
    error = workspace.cli("signal", run.id, "decision", "--data", {"approved": "yes"}).assert_exit_code(2).err
    assert "approved: expected true or false" in error

    workspace.cli("signal", run.id, "decision", "--data", {"approved": True}).assert_ok()
    workspace.cli.run_subprocess("worker", "--until-idle").assert_ok()

    assert workspace.project.status(run.id).result == "paid"
    assert workspace.calls == [("ask", 5), ("pay", 5)]
    workspace.project.pin(run.id, at="asked", name="case")
    assert workspace.project.suppose("case").cases[0].result == "paid"
    assert workspace.calls == [("ask", 5), ("pay", 5)]


def test_signal_timeout_raises_timeout_error(workspace, write_app):
    write_app(REFUND)

    assert workspace.project.run("app.py", {"amount": 5, "timeout": 0.01}).result == "expired"


def test_waiting_run_resumes_under_edit_after_its_wait(workspace, write_app):
    write_app(REFUND)
    run = workspace.project.run("app.py", {"amount": 5})

    workspace.edit_file("app.py", "return pay(amount)", "return pay(amount + 1)")

    assert approve(workspace, run).result == "paid"
    assert workspace.calls == [("ask", 5), ("pay", 6)]


@pytest.mark.slow
def test_waiting_run_parks_when_requests_differ(workspace, write_app):
    write_app(REFUND)
    run = workspace.project.run("app.py", {"amount": 5})
    workspace.edit_file("app.py", "    ask(amount)", "    ask(amount * 2)")

    parked = approve(workspace, run)

    assert parked.status == "parked"
    assert "recorded ask(amount 5); current ask(amount 10)" in parked.reason
    assert workspace.calls == [("ask", 5)]

    workspace.edit_file("app.py", "amount * 2", "amount")
    workspace.cli("worker", "--until-idle").assert_ok()

    assert workspace.project.status(run.id).result == "paid"
    assert workspace.calls == [("ask", 5), ("pay", 5)]


def test_discarded_body_emits_nothing_from_finally(workspace, write_app):
    write_app("""
        @whip.tool
        async def release() -> None:
            called("release")

        @whip.workflow
        async def hold() -> None:
            try:
                await whip.wait_for_signal("decision")
            finally:
                await release()
    """)
    cancelled, run = workspace.project.run("app.py"), workspace.project.run("app.py")
    workspace.project.cancel(cancelled.id)
    workspace.project.run("app.py", rehearse=True)
    restart(workspace)

    assert approve(workspace, run).status == "completed"
    assert workspace.calls == [("release",)]


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def count_received_bytes(server):
    total = 0
    while True:
        try:
            connection, _ = server.accept()
        except BlockingIOError:
            return total
        with connection:
            connection.setblocking(False)
            try:
                total += len(connection.recv(100))
            except BlockingIOError:
                continue


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "action"),
    [
        ("", "socket.create_connection(ADDRESS).sendall(b'x')"),
        ("pooled = socket.create_connection(ADDRESS)", "pooled.sendall(b'x')"),
        ("", "with open(OUTPUT, 'a') as file: file.write('x')"),
        ("file = open(OUTPUT, 'ab', buffering=0)", "file.write(b'x')"),
        ("", "subprocess.run(['sh', '-c', f'printf x >> {OUTPUT}'])"),
        (
            "db = sqlite3.connect(DATABASE, autocommit=True, check_same_thread=False)",
            "db.execute('INSERT INTO t VALUES (1)')",
        ),
        ("", "await asyncio.to_thread(lambda: open(OUTPUT, 'ab', buffering=0).write(b'x'))"),
    ],
)
def test_undeclared_io_happens_once_across_restart_and_experiments(workspace, write_app, listener, setup, action):
    output, database = workspace.root.with_name("output"), workspace.root.with_name("rows.db")
    output.touch()
    with closing(sqlite3.connect(database)) as db:
        db.execute("CREATE TABLE t (x)")
    write_app(f"""
        import logging, socket, sqlite3, subprocess
        ADDRESS, OUTPUT, DATABASE = {listener.getsockname()!r}, {str(output)!r}, {str(database)!r}
        {setup}

        @whip.workflow
        async def act() -> str:
            logging.getLogger("app").warning("acting")
            try:
                {action}
            except Exception:
                pass
            whip.mark("acted")
            await whip.wait_for_signal("decision")
            return "done"
    """)
    run = workspace.project.run("app.py")
    assert (run.status, run.reason) == ("waiting", None)
    workspace.project.pin(run.id, at="acted", name="case")

    cases = [workspace.project.suppose("case", again=True).cases[0] for _ in range(10)]
    restart(workspace)
    parked = approve(workspace, run)

    assert {case.status for case in cases} == {"blocked"}
    assert parked.status == "parked"
    for reason in (parked.reason, cases[0].reason):
        assert "app.py:17" in reason and "@whip.tool" in reason
    with closing(sqlite3.connect(database)) as db:
        (row_count,) = db.execute("SELECT count(*) FROM t").fetchone()
    assert count_received_bytes(listener) + len(output.read_text()) + row_count == 1


def test_logging_imports_and_reading_stay_allowed_in_experiments(workspace, write_app):
    write_app("""
        import logging
        handler = logging.FileHandler(os.path.join(os.path.dirname(__file__), "app.log"))
        logger = logging.Logger("app")
        logger.addHandler(handler)

        @whip.workflow
        def read() -> int:
            import colorsys, io
            logger.warning("reading")
            print("reading")
            io.StringIO().write("x")
            os.makedirs(os.path.dirname(__file__), exist_ok=True)
            with open(__file__) as file:
                return len(file.read(3))
    """)

    assert workspace.project.run("app.py", rehearse=True).result == 3
    assert (workspace.root / "app.log").read_text() == "reading\n"


def test_recovery_after_kill_repeats_no_finished_call(workspace, write_app):
    write_app("""
        @whip.tool
        def pay(amount: int) -> str:
            called("pay", amount)
            return "paid"

        @whip.tool(repeatable=True)
        def summarize(receipt: str) -> str:
            if not called("summarize"):
                gate("never")
            return receipt.upper()

        @whip.workflow
        def refund(amount: int) -> str:
            return summarize(pay(amount))
    """)
    with workspace.cli.start("run", "app.py", "--input", "5") as process:
        wait_until(lambda: ("summarize",) in workspace.calls)
        process.kill()

    assert workspace.project.resume("last").result == "PAID"
    assert workspace.pop_call_counts() == {"pay": 1, "summarize": 2}


def test_outward_call_cut_off_by_kill_parks_until_resolved(workspace, write_app):
    write_app("""
        @dataclass
        class Receipt:
            id: str

        @whip.tool
        def pay(amount: int) -> Receipt:
            called("pay", amount)
            gate("never")

        @whip.workflow
        def refund(amount: int) -> str:
            return pay(amount).id
    """)
    with workspace.cli.start("run", "app.py", "--input", "5") as process:
        wait_until(lambda: workspace.calls)
        process.kill()

    assert workspace.project.resume("last").status == "parked"
    assert workspace.project.resolve("last", value={"id": "R-1"}).result == "R-1"
    assert workspace.calls == [("pay", 5)]


@pytest.mark.slow
def test_call_from_application_is_durable_run(workspace, write_app):
    write_app("""
        @dataclass
        class Order:
            amount: int

        class TooLarge(Exception):
            pass

        @whip.tool
        async def pay(order: Order) -> Order:
            called("pay", order.amount, asyncio.get_running_loop() is LOOP)
            return order

        @whip.workflow
        async def refund(order: Order) -> Order:
            if order.amount > 100:
                raise TooLarge(order.amount)
            await whip.sleep(0.3)
            return await pay(order)

        @whip.workflow
        def double(number: int) -> int:
            return 2 * number

        async def main():
            global LOOP
            LOOP = asyncio.get_running_loop()
            assert await refund(Order(5)) == Order(5)
            try:
                await refund(Order(500))
            except TooLarge as error:
                print(repr(error), double(4))

        if __name__ == "__main__":
            asyncio.run(main())
    """)

    process = subprocess.run([sys.executable, workspace.root / "app.py"], capture_output=True, text=True, check=False)

    assert (process.stdout, process.stderr) == ("TooLarge(500) 8\n", "")
    assert workspace.calls == [("pay", 5, True)]
    statuses = [(run.workflow, run.status) for run in workspace.project.runs()]
    assert statuses == [("double", "completed"), ("refund", "failed"), ("refund", "completed")]
