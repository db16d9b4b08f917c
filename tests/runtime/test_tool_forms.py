"""Tools that are generators, have wrappers, block, or raise unusual exceptions."""

import signal

import pytest

from tests.runtime.test_running import ONE_CALL
from tests.support.project_fixture import wait_until

pytestmark = pytest.mark.both_front_ends(quick=True)

WRAPPED_TOOL = """
import functools
SEMAPHORE = asyncio.Semaphore(1)

def trace_calls(function):
    @functools.wraps(function)
    def call_function(*args, **kwargs):
        return function(*args, **kwargs)
    return call_function

@whip.tool(repeatable=True)
@trace_calls
async def work(name):
    async with asyncio.timeout(20), SEMAPHORE:
        await asyncio.sleep(0.01)
        called("work", id(asyncio.get_running_loop()))
        return name.upper()
"""


def test_outward_async_generator_runs_to_its_end(workspace):
    workspace.write_tools("""
        @whip.tool
        async def work(name):
            for letter in name:
                yield called("work")
    """)
    program = ONE_CALL.replace_each("-> string via", "via", "def OneCall", "async def OneCall").replace_each(
        "result out", 'result "done"', "work(job.name)", '[item async for item in work(job.name)] and "done"'
    )

    run = workspace.project.run(workspace.write_program(program), {"name": "abc"})

    assert (run.result, workspace.pop_call_counts()) == ("done", {"work": 3})


def test_async_tool_under_sync_wrapper_shares_event_loop(workspace):
    workspace.write_tools(WRAPPED_TOOL)

    runs = workspace.project.run_many(workspace.write_program(ONE_CALL), [{"name": name} for name in "abcd"])

    assert ([run.result for run in runs], len(set(workspace.calls))) == (list("ABCD"), 1)


@pytest.mark.slow
def test_first_sigint_interrupts_blocking_repeatable_tool(workspace):
    workspace.write_tools("""
        @whip.tool(repeatable=True)
        def work(name):
            if not called("work"):
                gate("never")
            return name
    """)
    with workspace.cli.start("run", workspace.write_program(ONE_CALL), "--input", {"name": "a"}) as process:
        try:
            wait_until(lambda: workspace.calls)
            process.send_signal(signal.SIGINT)
            stderr = process.communicate(timeout=20)[1]
        finally:
            process.kill()

    assert (process.returncode, "Traceback" in stderr) == (130, False)
    assert workspace.project.resume("last").result == "a"


def test_exception_with_failing_str_fails_run_without_traceback(workspace):
    workspace.write_tools("""
        class UnprintableError(Exception):
            def __str__(self):
                return self.missing

        @whip.tool
        def work(name):
            raise UnprintableError
    """)

    output = workspace.cli("run", workspace.write_program(ONE_CALL), "--input", {"name": "a"}).assert_exit_code(1)

    assert "UnprintableError" in output.out + output.err
    workspace.cli("verify").assert_ok()
