"""In an experiment or a judge, an outward function does not run, whoever calls it and on whichever thread."""

import pytest

from tests.experiments.sample_project import TOOLS, SampleProject

pytestmark = pytest.mark.both_front_ends(quick=True)

GAUGE = 'gauge right { judge via python "tools:judge"  expect P(ok) at least 0.5 }'
HELPERS = """
import queue, threading
from concurrent.futures import ThreadPoolExecutor

@whip.tool
def notify():
    called("notify")

def try_notify():
    try:
        notify()
    except Exception:
        pass

def notify_on_thread():
    thread = threading.Thread(target=try_notify)
    thread.start()
    thread.join()

def serve_jobs():
    while True:
        JOBS.get()()
        JOBS.task_done()

POOL, JOBS = ThreadPoolExecutor(1), queue.Queue()
POOL.submit(int).result()
threading.Thread(target=serve_jobs, daemon=True).start()

@whip.judge
async def judge(record):
    return True
"""
STATEMENTS = {
    "direct": "notify()",
    "exception caught": "try_notify()",
    "new thread": "notify_on_thread()",
    "to_thread": "await asyncio.to_thread(try_notify)",
    "existing pool": "POOL.submit(try_notify).result()",
    "existing thread": "JOBS.put(try_notify); JOBS.join()",
}
each_statement = pytest.mark.parametrize("statement", STATEMENTS.values(), ids=STATEMENTS)


@pytest.mark.slow
@each_statement
def test_outward_call_from_repeatable_tool_runs_live_and_blocks_experiment(workspace, statement):
    sample = SampleProject(workspace, GAUGE, tools=TOOLS.replace('called("work", n)', statement) + HELPERS)
    run = sample.project.run("main.whip", {"n": 1})
    sample.project.pin(run.id, at="found", name="case")
    assert (run.status, sample.pop_call_counts()["notify"]) == ("completed", 1)

    (case,) = sample.suppose().cases
    settlement = sample.settle()

    assert case.status == "blocked" and "the outward tool `notify`" in case.reason
    assert (settlement.n, settlement.holes, sample.calls) == (0, 1, [])


@pytest.mark.slow
@each_statement
def test_outward_call_from_judge_is_error_live_and_in_experiment(workspace, statement):
    sample = SampleProject(workspace, GAUGE, tools=TOOLS + HELPERS.replace("return True", f"{statement}; return True"))
    run = sample.project.run("main.whip", {"n": 1})
    sample.project.pin(run.id, at="found", name="case")

    reading = sample.suppose().cases[0].readings["right"]

    assert reading.status == "error" and "the judge calls the outward tool `notify`" in reading.reason
    assert (sample.get_gauge_row().live_errors, sample.settle().n) == (1, 0)
    assert "notify" not in sample.pop_call_counts()
