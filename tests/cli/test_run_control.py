import signal

import pytest

from tests.support.project_fixture import wait_until


@pytest.fixture
def waiting(whip):
    return whip("run", "approval.whip", "--input", "5", "--json").assert_ok().json["run"]


@pytest.fixture
def parked(whip):
    """A run whose process died inside an outward tool."""
    assert whip.run_subprocess("run", "--input", {"id": "T-1", "text": "die"}).code == 9
    (run,) = whip("worker", "--until-idle", "--json").assert_ok().rows
    assert run["status"] == "parked"
    return run["run"]


def test_signal_is_stored_and_delivered_by_worker(whip, workspace, waiting):
    assert whip("signal", waiting, "refund.decision", "--data", {"approved": True}, "--json").assert_ok().json["sent"]
    assert workspace.calls == []
    assert whip("worker", "--until-idle").assert_ok().out == f'{waiting}  completed  "paid"\n'
    assert workspace.pop_call_counts() == {"pay": 1}


def test_signal_with_wait_returns_outcome(whip, waiting):
    result = (
        whip("signal", "last", "refund.decision", "--data", {"approved": False}, "--wait", "--json").assert_ok().json
    )
    assert (result["run"], result["status"], result["result"]) == (waiting, "completed", "refused")


def test_signal_key_is_idempotent(whip, waiting):
    line = ("signal", waiting, "refund.decision", "--key", "k", "--json", "--data")
    assert [whip(*line, {"approved": True}).assert_ok().json["sent"] for _ in range(2)] == [True, False]
    assert "another signal" in whip(*line, {"approved": False}).assert_exit_code(2).err


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (["refund.decison"], "did you mean `refund.decision`?"),
        (["refund.decision"], "approved"),
        (["refund.decision", "--data", {"approved": "yes"}], "approved"),
        (["refund.decision", "--data", "{"], "--data is not valid JSON"),
    ],
)
def test_invalid_signal_is_rejected_and_not_logged(whip, waiting, line, expected):
    before = whip("log", waiting).out
    assert expected in whip("signal", waiting, *line).assert_exit_code(2).err
    assert whip("log", waiting).out == before


def test_idle_worker_ignores_future_timer(whip, waiting):
    assert whip("worker", "--until-idle").assert_ok().out == ""
    assert whip("status", waiting, "--json").json["status"] == "waiting"


def test_cancelled_run_rejects_cancel_and_signal(whip, waiting):
    ended = whip("cancel", waiting, "--reason", "withdrawn", "--json").assert_ok().json
    assert (ended["status"], ended["reason"]) == ("cancelled", "withdrawn")
    assert "already" in whip("cancel", waiting).assert_exit_code(2).err
    assert "already" in whip("signal", waiting, "refund.decision", "--data", {"approved": True}).assert_exit_code(2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "sends"),
    [(["--completed"], "completed", 1), (["--failed", "bounced"], "failed", 1), (["--retry"], "completed", 2)],
)
def test_resolve_resumes_parked_run_with_recorded_outcome(whip, workspace, parked, options, status, sends):
    assert f"whip resolve {parked}" in whip("status", parked).assert_ok().out
    for invalid_options in ([], ["--completed", "--retry"], ["--completed", "--effect", "other"]):
        whip("resolve", parked, *invalid_options).assert_exit_code(2)
    whip("verify").assert_ok()
    assert whip("resolve", parked, *options, "--json").assert_ok().json["status"] == status
    assert workspace.pop_call_counts()["send"] == sends
    assert "no effect whose outcome is unknown" in whip("resolve", parked, *options).assert_exit_code(2).err
    whip("verify").assert_ok()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "stop", "code"),
    [
        ("worker", signal.SIGTERM, 0),
        ("worker", signal.SIGINT, 0),
        ("run", signal.SIGTERM, 143),
        ("run", signal.SIGINT, 130),
    ],
)
def test_shutdown_waits_for_outward_effect_and_parks_no_run(whip, workspace, command, stop, code):
    run_input = {"id": "T-1", "text": "slow"}
    if command == "worker":
        workspace.project.start(None, run_input)
    line = ["worker"] if command == "worker" else ["run", "--input", run_input]
    with whip.start(*line) as child:
        try:
            wait_until(lambda: ("send", "T-1") in workspace.calls)
            child.send_signal(stop)
            workspace.open_gate("send")
            _, err = child.communicate(timeout=60)
        finally:
            child.kill()
    assert child.returncode == code, err
    assert "Traceback" not in err
    whip("worker", "--until-idle").assert_ok()
    assert whip("status", "last", "--json").json["status"] == "completed"
    assert workspace.pop_call_counts()["send"] == 1
