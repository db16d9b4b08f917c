import asyncio
import os
import random
import subprocess
import sys
import threading

import pytest

from whip.effects.call import Call
from whip.effects.command import run_command
from whip.effects.subprocess_runner import run_process
from whip.effects.thread_pool import run_in_thread, run_in_thread_eagerly
from whip.effects.tool import call_tool
from whip.history.effects import EffectRequest
from whip.schema.types import ANY, STRING, ListType

ANNOTATED_TOOL = """
from __future__ import annotations
import dataclasses, datetime, whip, msgspec, pydantic

@dataclasses.dataclass
class Data:
    n: int
    wait: datetime.timedelta

class Struct(msgspec.Struct):
    n: int
    wait: str

class Model(pydantic.BaseModel):
    n: int
    wait: str

@whip.tool
def f(a: Data, b: Struct, c: list[Model], at: datetime.datetime, context: whip.Context):
    return {"seen": [a.wait.total_seconds(), b.n, c[0].n, at.year, context.run_id], "back": (b, c[0], {1: a.n})}
"""


def test_arguments_convert_to_annotations_and_results_to_json(files):
    files.write_files({"tools.py": ANNOTATED_TOOL})
    files.write_program(
        "class R { n int  wait duration }", 'tool f(a R, b R, c R[], at time) -> map<string> via python "tools:f"'
    )
    record = {"n": 1, "wait": "90s"}

    outcome = files.call_tool("f", {"a": record, "b": record, "c": [record], "at": "2027-01-01T00:00:00Z"})

    assert outcome.value == {"seen": [90, 1, 1, 2027, "run-1"], "back": [record, record, {"1": 1}]}


@pytest.mark.parametrize("annotation", ["", ": list", ": list[object]", ": 'Unknown'", ": Unknown", ": list[Unknown]"])
def test_tool_arguments_and_results_are_copied(files, annotation):
    code = (
        f"KEPT = []\n@whip.tool\ndef f(rows{annotation}):\n    rows[0].append(9)\n    KEPT.append(1)\n    return KEPT"
    )
    files.write_tools(code, "f(rows int[][]) -> int[]")
    args = {"rows": [[1]]}

    first, second = files.call_tool("f", args), files.call_tool("f", args)

    assert (args, first.value, second.value) == ({"rows": [[1]]}, [1], [1, 1])


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("error", ["ValueError", "SystemExit", "CancelledError"])
def test_tool_exception_becomes_failure_with_api_key_redacted(files, monkeypatch, kind, error):
    monkeypatch.setenv("OPENAI_API_KEY", "canary-0123456789")
    code = f"from asyncio import CancelledError\n@whip.tool\n{kind} f():\n    raise {error}('bad canary-0123456789')"

    failure = files.write_tools(code, "f()").call_tool("f").failure

    assert (failure.kind, failure.error_class) == ("tool_error", error)
    assert failure.reason == f"tools.py:5: {error}: bad [redacted]"


@pytest.mark.parametrize("result", ["object()", "float('nan')", "b'x'", "'x' * 2**24", "'\\ud800'", "LOOP"])
def test_unserializable_result_is_invalid_output_only_if_return_type_is_declared(files, result):
    code = f"LOOP = []\nLOOP.append(LOOP)\nf = whip.tool(lambda: {result})\ng = f"
    files.write_tools(code, "f() -> string", "g()")

    assert files.call_tool("f").failure.kind == "invalid_output"
    assert files.call_tool("g").failure is None


def test_reported_usage_is_summed_and_unknown_spend_is_none(files):
    code = """
        @whip.tool
        def f(model, ctx):
            ctx.report_usage(input_tokens=10, output_tokens=1, spend=0.5)
            ctx.report_usage(input_tokens=1_000_000, output_tokens=0, model=model)
    """
    toml = '[models.own]\napi = "openai"\nmodel = "m"\nprice = { input = 2, output = 2 }'
    files.write_tools(code, "f(model string)").write_files({"whip.toml": toml})

    priced, unknown = (files.call_tool("f", {"model": model}).usage for model in ("m", ""))

    assert (priced.input_tokens, priced.output_tokens, priced.spend, unknown.spend) == (1_000_010, 1, 2.5, None)


def test_stand_in_replaces_tool_call(files):
    files.write_tools("@whip.tool(stand_in=lambda **args: args['n'] + 1)\ndef f(n): raise OSError", "f(n int) -> int")

    assert files.call_tool("f", {"n": 1}, stand_in=True).value == 2


def test_inline_tool_can_run_own_event_loop(files):
    code = "import asyncio\nf = whip.tool(lambda: asyncio.run(asyncio.sleep(0, 7)))"
    loaded = files.write_tools(code, "f() -> int").load_program()

    async def call_inline():
        outcome = await call_tool(loaded.tools["Main", "f"], Call("", "", EffectRequest("tool.call"), ANY))
        return outcome.value, await asyncio.sleep(0.001, "still running")

    assert asyncio.run(call_inline()) == (7, "still running")


def test_eager_call_that_blocks_releases_event_loop_and_delivers_result():
    release = threading.Event()

    async def call_eagerly():
        blocked = run_in_thread_eagerly(release.wait)
        results = [await run_in_thread_eagerly(lambda n=n: n) for n in range(500)]
        assert not blocked.done()
        release.set()
        return results, await blocked

    assert asyncio.run(call_eagerly()) == (list(range(500)), True)


@pytest.mark.parametrize(("result", "value"), [("KEY", "[redacted]"), ("{'a': [KEY]}", {"a": ["[redacted]"]})])
def test_api_key_in_result_is_redacted(files, monkeypatch, result, value):
    monkeypatch.setenv("OPENAI_API_KEY", "canary-0123456789")
    files.write_tools(f"KEY = 'canary-0123456789'\nf = whip.tool(lambda: {result})", "f() -> string")

    assert files.call_tool("f").value == value


def test_blocked_calls_do_not_exhaust_thread_pool():
    barrier = threading.Barrier(201, timeout=60)

    async def run_calls():
        blocked = [run_in_thread(barrier.wait) for _ in range(200)]
        fast_results = await asyncio.gather(*(run_in_thread(abs, -n) for n in range(3000)))
        await asyncio.gather(run_in_thread(barrier.wait), *blocked)
        return fast_results

    assert asyncio.run(run_calls()) == list(range(3000))


@pytest.mark.parametrize("seed", range(20))
def test_fast_calls_do_not_wait_for_blocked_calls(seed):
    blocks, release = [*random.Random(seed).choices([True, False], k=seed), False, True], threading.Event()

    async def run_calls():
        calls = [run_in_thread(release.wait) if is_slow else run_in_thread(abs, -n) for n, is_slow in enumerate(blocks)]
        fast_calls = [call for call, is_slow in zip(calls, blocks, strict=True) if not is_slow]
        try:
            return await asyncio.wait_for(asyncio.gather(*fast_calls), 60)
        finally:
            release.set()

    assert asyncio.run(run_calls()) == [n for n, is_slow in enumerate(blocks) if not is_slow]


def test_python_and_subprocess_output_is_redirected_to_stderr():
    code = (
        "import os\nfrom whip.effects.stdout_redirect import redirect_stdout_to_stderr\n"
        "with redirect_stdout_to_stderr() as out:\n    print('a'); "
        "os.system('echo b'); print('mine', file=out)\nprint('after')"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert (process.stdout, process.stderr) == ("mine\nafter\n", "a\nb\n")


def run_argv(root, argv, returns=None, allowed=True, **args):
    return run_command(
        Call("", "", EffectRequest("exec.command", "cmd", {"argv": argv, **args}), returns), root, allowed
    )


@pytest.mark.parametrize(
    ("argv", "returns", "args", "value"),
    [
        (["echo", "$HOME; x"], None, {}, {"exit_code": 0, "stdout": "$HOME; x\n"}),
        (["cat"], ANY, {"stdin": {"big": "x" * 300_000}}, {"big": "x" * 300_000}),
        (["true"], None, {"stdin": "x" * 300_000}, {"exit_code": 0, "stdout": ""}),
        (["printf", '{"a":1}\\r\\n\\n{"a":2}\\n'], ListType(ANY), {"each": True}, [{"a": 1}, {"a": 2}]),
        (["echo", '[{"a":1}]'], ListType(ANY), {"each": True}, [{"a": 1}]),
        (["echo", '{"a":1}'], ListType(ANY), {"each": True}, [{"a": 1}]),
        (["true"], ListType(ANY), {"each": True}, []),
        (["echo", "plain"], STRING, {}, "plain"),
    ],
    ids=range(8),
)
def test_command_output_is_decoded_as_declared_type(tmp_path, argv, returns, args, value):
    assert asyncio.run(run_argv(tmp_path, argv, returns, **args)).value == value


@pytest.mark.parametrize(
    ("argv", "allowed", "kind", "exit_code", "expected_reason"),
    [
        (["touch", "ran"], False, "not_allowed", None, "[exec] allow"),
        (["sh", "-c", "echo why >&2; exit 3"], True, "nonzero_exit", 3, "exited with 3: why"),
        (["./absent"], True, "nonzero_exit", 127, "cannot run ./absent"),
        (["echo", "{"], True, "invalid_output", None, "did not write JSON"),
        (["yes"], True, "invalid_output", None, "wrote more than"),
    ],
)
def test_command_failure_has_kind_exit_code_and_reason(tmp_path, argv, allowed, kind, exit_code, expected_reason):
    failure = asyncio.run(run_argv(tmp_path, argv, ANY, allowed)).failure

    assert (failure.kind, failure.exit_code) == (kind, exit_code)
    assert expected_reason in failure.reason
    assert not (tmp_path / "ran").exists()


def test_command_file_arguments_are_tracked_unless_written(tmp_path):
    (tmp_path / "in.txt").write_text("in")
    (tmp_path / "out.txt").write_text("out")

    reads = asyncio.run(run_argv(tmp_path, ["cp", "in.txt", "out.txt"])).reads
    assert set(reads) == {"in.txt", "written: out.txt", "subprocess: project files", "environment: *"}


def test_cancelling_command_kills_descendant_processes(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    async def cancel_command():
        task = asyncio.create_task(run_argv(tmp_path, ["sh", "-c", "sleep 600 > pipe & wait"]))
        with await run_in_thread((tmp_path / "pipe").open) as pipe:
            task.cancel()
            return await asyncio.wait_for(run_in_thread(pipe.read), 60)  # EOF means that the grandchild exited.

    assert asyncio.run(cancel_command()) == ""


def test_process_is_killed_on_timeout(tmp_path):
    assert run_process(["sleep", "600"], None, tmp_path, 0.05).error_message == "timed out"
