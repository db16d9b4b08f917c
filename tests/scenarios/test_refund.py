import asyncio
import runpy
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.scenarios.examples import SCENARIOS, copy_example
from tests.support.model_server import ModelServer, RawResponse
from tests.support.project_fixture import wait_until
from whip import WhipError

YES, NO = ({"approved": approved, "by": "support"} for approved in (True, False))
KETTLE = {"order": "A-1", "reason": "It came broken."}
PAID, EXPIRED = {"status": "paid", "cents": 4900}, {"status": "expired", "cents": 0}


@pytest.fixture
def server():
    complete = runpy.run_path(str(SCENARIOS / "refund/stand_in.py"))["create_completion"]
    with ModelServer(lambda request: RawResponse(complete(request.body))) as server:
        yield server


@pytest.fixture
def whip(workspace, server):
    return copy_example("refund", workspace, server.port)


def read_payments(workspace):
    query = runpy.run_path(str(workspace.root / "shop.py"))["query"]
    return sorted((row["order_id"], row["cents"]) for row in query("SELECT * FROM payments"))


def get_deadline(run):
    (waiting,) = run.pending
    return waiting.due_at.timestamp()


@contextmanager
def serve_app(workspace, app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", app, "--fd", str(listener.fileno()), "--log-level", "warning"]
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(command, cwd=workspace.root, pass_fds=[listener.fileno()])
    try:
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as client:
            yield client
    finally:
        process.kill()
        process.wait()


def test_test_blocks_pass(whip):
    assert "2 passed" in whip("test", "refund.whip").assert_ok().out


@pytest.mark.slow
def test_approvals_survive_restart_and_apply_in_any_order(workspace, whip):
    def request_refund(order):
        return web.post("/refunds", json={"order": order, "reason": "It came broken."}).json()["run"]

    def wait_for_result(run):
        return wait_until(lambda: web.get(f"/refunds/{run}").json()["result"])

    def post_decision(run, decision):
        return web.post(f"/refunds/{run}/decision", json=decision)

    with serve_app(workspace, "app:app") as web:
        kettle, headphones, too_old = map(request_refund, ("A-1", "A-2", "A-3"))
        assert request_refund("A-1") == kettle
        assert {web.get(f"/refunds/{reference}").status_code for reference in ("last", kettle[:8])} == {422}
        assert wait_for_result(too_old) == {"status": "declined", "cents": 0}
        wait_until(lambda: len(web.get("/approvals").json()) == 2)
        assert {row["run"]: row["cents"] for row in web.get("/approvals").json()} == {kettle: 4900, headphones: 10200}

    with serve_app(workspace, "app:app") as web:  # The first was killed.
        assert post_decision(too_old, YES).status_code == 404
        assert [post_decision(headphones, YES).json()["counted"] for _ in range(2)] == [True, False]
        assert post_decision(kettle, NO).json()["counted"]
        assert post_decision(kettle, YES).status_code == 400
        assert wait_for_result(headphones) == {"status": "paid", "cents": 10200}
        assert wait_for_result(kettle) == {"status": "rejected", "cents": 0}
        assert web.get("/approvals").json() == []
    assert read_payments(workspace) == [("A-2", 10200)]


@pytest.mark.parametrize(("late_by", "result", "paid"), [(-0.001, PAID, [("A-1", 4900)]), (0.001, EXPIRED, [])])
def test_approval_deadline_is_independent_of_worker_delay(workspace, whip, late_by, result, paid):
    run = workspace.project.run(input=KETTLE)
    deadline = get_deadline(run)
    assert deadline - run.started_at.timestamp() == pytest.approx(24 * 3600, abs=600)
    with pytest.MonkeyPatch.context() as clock:
        clock.setattr(time, "time_ns", lambda: int((deadline + late_by) * 1e9))
        whip("signal", run.id, "refund.decision", "--data", YES).assert_ok()
        clock.setattr(time, "time_ns", lambda: int((deadline + 3600) * 1e9))
        whip("worker", "--until-idle").assert_ok()
    assert (workspace.project.status(run.id).result, read_payments(workspace)) == (result, paid)


@pytest.mark.slow
def test_approvals_racing_deadline_pay_once_or_expire(workspace, whip):
    workspace.edit_file("refund.whip", "timeout 24h", "timeout 2s")
    project = workspace.project

    async def race_deadline(lead):
        run = await project.arun(input=KETTLE)
        await asyncio.sleep(get_deadline(run) - lead - time.time())
        with suppress(WhipError):  # It has expired already.
            await project.asignal(run.id, "refund.decision", YES)
        return await project.aresume(run.id), get_deadline(run)

    async def race_all():
        async with project.worker():
            return await asyncio.gather(*map(race_deadline, [1.9, -0.5, *(ms / 1000 for ms in range(-20, 20))]))

    raced = asyncio.run(race_all())
    for run, deadline in raced:
        arrivals = [event.at.timestamp() for event in project.log(run.id) if event.type == "signal.received"]
        assert run.result == (PAID if arrivals and arrivals[0] < deadline else EXPIRED)
    assert 0 < len(read_payments(workspace)) == sum(run.result == PAID for run, _ in raced) < len(raced)


def test_suppose_uses_virtual_time_and_holds_refund(workspace, whip):
    whip("run", "--input", KETTLE).assert_ok()
    whip("pin", "last", "at", "received", "--as", "unanswered").assert_ok()
    (workspace.root / "shop.db").unlink()
    cases = {case["scenario"]: case for case in whip("suppose", "--all", "--json").assert_ok().json["cases"]}
    assert cases.pop("unanswered")["status"] == "waiting"  # The approval may still come, so it does not expire.
    assert {name: case["result"]["status"] for name, case in cases.items()} == {
        "approved": "paid",
        "rejected": "rejected",
        "too-old": "declined",
    }
    assert [held["target"] for held in cases["approved"]["held"]] == ["ask_approval", "pay"]
    assert not (workspace.root / "shop.db").exists()


def test_recorded_approval_is_not_reused_for_different_amount(workspace, whip):
    workspace.edit_file("shop.py", "Refund 85%", "Refund 100%")
    (case,) = whip("suppose", "approved", "--json").assert_exit_code(3).json["cases"]
    assert case["status"] == "blocked"
    assert "cents 12000" in case["reason"]
    assert [held["target"] for held in case["held"]] == ["ask_approval"]


def test_recorded_approval_is_reused_if_only_note_differs(workspace, whip):
    workspace.edit_file("shop.py", "Refund 85%", "Pay back 85%")
    (case,) = whip("suppose", "approved", "--json").assert_ok().json["cases"]
    assert case["result"] == {"status": "paid", "cents": 10200}
