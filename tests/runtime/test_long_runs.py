"""A run with a long log is not reread for each signal, and behaves like a short one."""

import asyncio

import pytest

from tests.runtime.test_running import APPROVAL, TOOLS, build_order
from whip import WhipError
from whip.history.events import SignalReceived
from whip.runtime.messaging import sender
from whip.runtime.persistence import state_cache
from whip.runtime.persistence.run_writer import RunWriter
from whip.store import log

COUNTER = """
workflow Counter
output result int
class Sum { n int }
signal number.came { n int }
signal count.ended { }
tool work(name string) -> string via python "tools:work"
rule begin when started => { record Sum { n 0 } }
rule add when number.came as x when Sum as s => {
  done x  done s
  then out <- call work("a")
  record Sum { n s.n + x.n }
}
rule end when count.ended as e when Sum as s => { complete result s.n }
"""


@pytest.fixture
def project(workspace):
    workspace.write_tools(TOOLS)
    workspace.write_program(COUNTER)
    return workspace.project


def test_rows_read_grow_linearly_with_signal_count(workspace, project, monkeypatch):
    original, rows_read = log.decode_rows, []
    monkeypatch.setattr(log, "decode_rows", lambda rows, *args: rows_read.append(len(rows)) or original(rows, *args))
    run = project.run("main.whip")

    def count_rows_read(numbers):
        rows_read.clear()
        for n in numbers:
            project.signal(run.id, "number.came", {"n": n}, key=str(n))
            project.work(until_idle=True)
        return sum(rows_read)

    count_rows_read(range(40))
    assert count_rows_read(range(40, 80)) == count_rows_read(range(80, 120))

    assert project.signal(run.id, "number.came", {"n": 3}, key="3") is False
    project.signal(run.id, "count.ended")
    assert project.resume(run.id).result == sum(range(120))
    with pytest.raises(WhipError, match="already completed"):
        project.signal(run.id, "count.ended")
    workspace.cli("verify").assert_ok()


def patch_before_save(monkeypatch, callback):
    original = RunWriter.save_tree

    async def save_tree(run_writer, driver, is_stopping):
        await asyncio.to_thread(callback, driver)
        await original(run_writer, driver, is_stopping)

    monkeypatch.setattr(RunWriter, "save_tree", save_tree)


def test_run_progresses_when_signal_precedes_every_save(workspace, project, monkeypatch):
    run, sent = project.run("main.whip"), []

    def send_signal(_):
        if len(workspace.calls) < 50:
            assert len(sent) < 1000, "the run never commits"
            sent.append(
                sender.send_message(project._services.runtime.context, run.id, SignalReceived("number.came", {"n": 1}))
            )

    patch_before_save(monkeypatch, send_signal)
    project.signal(run.id, "number.came", {"n": 1})
    project.resume(run.id)
    project.signal(run.id, "count.ended")

    assert (project.resume(run.id).result, workspace.pop_call_counts()) == (len(sent) + 1, {"work": len(sent) + 1})
    workspace.cli("verify").assert_ok()


def test_signal_before_deadline_discards_unsaved_timeout_with_cached_state(workspace, project, monkeypatch):
    monkeypatch.setattr(state_cache, "MIN_CACHED_EVENTS", 0)
    workspace.write_program(APPROVAL)

    def approve_just_in_time(driver):
        state = driver.root.state
        if state.result == "expired":
            monkeypatch.setattr(sender, "get_time_micros", lambda: next(iter(state.effects.values())).deadline - 1)
            sender.send_message(
                project._services.runtime.context, driver.root.id, SignalReceived("refund.decision", {"by": "desk"})
            )

    patch_before_save(monkeypatch, approve_just_in_time)

    assert (project.run("main.whip", build_order(approval_timeout="30ms")).result, workspace.pop_call_counts()) == (
        "o-1 by desk",
        {"pay": 1},
    )


def test_waits_receive_signals_in_request_order(workspace, project):
    workspace.write_program("""
        workflow Line output result int[] signal number.came { n int }
        rule go when started => {
          wait number.came as dropped
          wait number.came as first
          wait number.came as second
          cancel dropped
          after second succeeds as b { after first succeeds as a { complete result [a.n, b.n] } }
        }
    """)
    run = project.run("main.whip")

    for n in (1, 2):
        project.signal(run.id, "number.came", {"n": n})

    assert project.resume(run.id).result == [1, 2]
