"""Multiple worker processes on one PostgreSQL store."""

import asyncio
import signal
import subprocess
import time
from contextlib import closing

import pytest

from tests.support.cli import Cli
from tests.support.logs import build_start_write
from tests.support.model_server import ModelServer
from tests.support.postgres import PASSWORD, find_free_port
from tests.support.project_fixture import wait_until
from whip.store.store import Store

pytestmark = pytest.mark.postgres

PAYMENT = """
workflow Payment
input id int
output result string
signal payment.approved { by string }
tool pay(id int) via python "tools:pay"
rule settle when started => {
  then approval <- wait payment.approved
  then paid <- call pay(1)
  complete result approval.by
}
"""
PAY = """
@whip.tool
def pay(id: int) -> None:
    called("pay", id)
    gate("bank")
"""


@pytest.fixture
def url(workspace, server):
    url = server.create_database()
    workspace.write("whip.toml", f'store = "{url}"')
    workspace.write_program(PAYMENT)
    workspace.write_tools(PAY)
    return url


@pytest.fixture
def start_worker(workspace):
    workers = []

    def start_process(**env):
        workers.append(workspace.cli.start("worker", env=env, stdout=subprocess.DEVNULL))
        assert PASSWORD not in workers[-1].stderr.readline()
        return workers[-1]

    yield start_process
    for worker in workers:
        worker.kill()
        worker.communicate()


def wait_for_status(workspace, run, status):
    return wait_until(lambda: workspace.project.status(run.id).status == status)


def start_payment(workspace):
    run = workspace.project.run("main.whip", {"id": 1})
    workspace.project.signal(run.id, "payment.approved", {"by": "finance"})
    wait_until(lambda: workspace.calls)
    return run


def test_outcome_during_outage_is_logged_after_recovery(workspace, url, server, start_worker):
    start_worker(), start_worker()
    run = start_payment(workspace)
    server.stop("immediate")
    workspace.open_gate("bank")
    server.start()
    wait_for_status(workspace, run, "completed")
    assert workspace.calls == [("pay", 1)]
    assert "effect.unknown" not in workspace.cli("log", run.id, "--json").assert_ok().out


def test_suspended_worker_run_is_parked_until_worker_resumes(workspace, url, start_worker):
    suspended_worker = start_worker(WHIP_LEASE_SECONDS="2")
    run = start_payment(workspace)
    suspended_worker.send_signal(signal.SIGSTOP)
    start_worker()
    wait_for_status(workspace, run, "parked")
    workspace.open_gate("bank")
    suspended_worker.send_signal(signal.SIGCONT)
    wait_for_status(workspace, run, "completed")
    assert workspace.calls == [("pay", 1)]
    workspace.cli("verify").assert_ok()


def test_killed_worker_run_is_taken_over_before_lease_expires(workspace, url, start_worker):
    killed = start_worker(WHIP_LEASE_SECONDS="3600")
    run = start_payment(workspace)
    killed.kill()
    killed.wait()
    workspace.cli("worker", "--until-idle").assert_ok()
    assert workspace.project.status(run.id).status == "parked"


def test_worker_recovers_after_outage_longer_than_reconnect_timeout(workspace, url, server, monkeypatch):
    monkeypatch.setattr("whip.store.backends.postgres.RECONNECT_TIMEOUT_SECONDS", 0.2)
    errors = []

    async def run_worker():
        async with workspace.project.worker(on_error=errors.append):
            run = await asyncio.to_thread(start_payment, workspace)
            server.stop()
            workspace.open_gate("bank")
            await asyncio.to_thread(wait_until, lambda: len(errors) >= 3)
            server.start()
            await asyncio.to_thread(wait_for_status, workspace, run, "completed")
        await workspace.project.aclose()

    asyncio.run(run_worker())
    assert workspace.calls == [("pay", 1)]


def test_agent_capacity_applies_across_workers(workspace, url, start_worker):
    with ModelServer(delay=0.1) as models, closing(Store(url)) as store:
        workspace.write("whip.toml", f'store = "{url}"\n{models.format_toml()}')
        workspace.write_program("""
            workflow Writing
            input id int
            output result string
            agent writer { capacity 2 }
            rule write when started => { then turn <- tell writer "Write."  complete result turn.summary }
        """)
        for _ in range(3):
            start_worker()
        wait_until(lambda: len(store.db.query("SELECT * FROM leases")) == 3)
        owners, runs = set(), []
        while len(owners) < 2 or len(runs) < 20:
            runs.append(workspace.project.start("main.whip", {"id": len(runs)}))
            owners |= {row.owner for row in store.runs.select_where("owner IS NOT NULL")}
        for run in runs:
            wait_for_status(workspace, run, "completed")
        assert (models.max_in_flight, len(models.requests)) == (2, len(runs))


def test_waiting_run_resumes_after_copy_between_backends(workspace, server):
    workspace.write_program(PAYMENT)
    workspace.write_tools(PAY)
    workspace.open_gate("bank")
    url, whip = server.create_database(), workspace.cli
    first, second = (whip("run", "main.whip", "--input", {"id": n}, "--json").assert_ok().json["run"] for n in (1, 2))
    for run, source, target in ((first, ".whip/store.db", url), (second, url, "back.db")):
        whip("store", "copy", source, target).assert_ok()
        target_cli = Cli(workspace.root, {"WHIP_STORE": target})
        target_cli("signal", run, "payment.approved", "--data", {"by": "finance"}).assert_ok()
        target_cli("worker", "--until-idle").assert_ok()
        assert target_cli("status", run, "--json").assert_ok().json["result"] == "finance"
        target_cli("verify").assert_ok()
    assert [row["status"] for row in target_cli("runs", "--json").assert_ok().rows] == ["completed"] * 2


@pytest.mark.parametrize("analysed_while_small", [False, True])
def test_rows_read_per_run_do_not_grow_with_store_size(workspace, url, server, analysed_while_small):
    def complete_runs(count):
        for _ in range(count):
            run = workspace.project.start("main.whip", {"id": 1})
            workspace.project.work(until_idle=True)
            workspace.project.signal(run.id, "payment.approved", {"by": "finance"})
            workspace.project.work(until_idle=True)

    workspace.open_gate("bank")
    complete_runs(1)
    if analysed_while_small:
        server.execute_as_admin("ANALYZE", url)
    complete_runs(10)
    with closing(Store(url)) as store:
        store.log.write_batch([build_start_write(f"ins_old{number}", status="completed") for number in range(5000)])
    time.sleep(1)  # Query plans are cached for one second.
    complete_runs(10)
    workspace.close()
    wait_until(lambda: not server.execute_as_admin("SELECT 1 FROM pg_stat_activity WHERE usename = 'whip'"))
    rows_read = dict(
        server.execute_as_admin("SELECT relname, seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables", url)
    )
    assert 0 < rows_read["runs"] < 10_000 and 0 < rows_read["log"] < 5000  # Each of the 5,000 inserts reads one row.


def test_waiting_run_resumes_after_dump_and_restore(workspace, url, server, tmp_path):
    workspace.open_gate("bank")
    run, dump, restored = (
        workspace.project.run("main.whip", {"id": 1}),
        tmp_path / "backup.dump",
        server.create_database(),
    )
    subprocess.run([server.bin / "pg_dump", "--format=custom", "--schema=whip", f"--file={dump}", url], check=True)
    subprocess.run([server.bin / "pg_restore", "--no-owner", f"--dbname={restored}", dump], check=True)
    target_cli = Cli(workspace.root, {"WHIP_STORE": restored})
    target_cli("verify").assert_ok()
    target_cli("signal", run.id, "payment.approved", "--data", {"by": "finance"}).assert_ok()
    target_cli("worker", "--until-idle").assert_ok()
    assert target_cli("status", run.id, "--json").assert_ok().json["result"] == "finance"
    assert target_cli("run", "main.whip", "--input", {"id": 2}, "--json").assert_ok().json["status"] == "waiting"


def test_commands_give_same_results_on_both_backends(tmp_path, server):
    def run_commands(name, env):
        (tmp_path / name).mkdir()
        whip = Cli(tmp_path / name, env)
        whip("init", "--language", "whip").assert_ok()
        whip("run", "--inputs", "tickets.csv").assert_ok()
        whip("pin", "at", "assessed", "--from", "tickets.csv", "--expect-column", "team", "--as", "ticket").assert_ok()
        suppose_result = (
            whip("suppose", "--all", "--program", "new.whip", "--json").assert_ok().json["gauges"]["team_correct"]
        )
        settle_result = whip("settle", "team_correct", "--program", "new.whip", "--json").assert_ok().json
        gate_result = whip("gate", "--program", "new.whip", "--baseline", "triage.whip", "--json")
        gauges = {row["gauge"]: (row["live"], row["regen"]) for row in whip("gauges", "--json").assert_ok().rows}
        whip("forget", "ticket.id=T-2", "--apply").assert_ok()
        whip("prune", "--older-than", "0s", "--apply").assert_ok()
        whip("verify").assert_ok()
        return (
            suppose_result,
            settle_result["verdict"],
            gate_result.code,
            gauges,
            whip("runs", "--json").assert_ok().rows,
        )

    assert run_commands("shared", {"WHIP_STORE": server.create_database()}) == run_commands("alone", {})


@pytest.mark.parametrize("command", [("runs",), ("run", "main.whip", "--input", {"id": 1}), ("worker", "--until-idle")])
def test_unreachable_server_is_outage_and_hides_password(workspace, url, monkeypatch, command):
    monkeypatch.setattr("whip.store.backends.postgres._INITIAL_TIMEOUT_SECONDS", 0)
    result = workspace.cli(
        *command, env={"WHIP_STORE": f"postgres://whip:{PASSWORD}@127.0.0.1:{find_free_port()}/db"}
    ).assert_exit_code(4)
    assert "cannot reach the store postgresql://127.0.0.1" in result.err
    assert PASSWORD not in result.out + result.err
