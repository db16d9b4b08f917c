"""Users' code with the decorators and primitives passes mypy `--strict` and pyright's strict mode."""

import re
import subprocess
import sys

import pytest

from tests.support.cli import Cli
from tests.support.docs_runner import ROOT, Page

pytestmark = pytest.mark.slow

USAGE = """\
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, assert_type
from uuid import UUID

import whip

@dataclass
class Decision:
    approved: bool

@whip.tool(repeatable=True)
async def classify(text: str) -> str:
    return text

@whip.tool
def pay(amount: int, *, ctx: whip.Context | None = None) -> int:
    return amount

@whip.workflow
async def decide(text: str) -> Decision:
    assert_type(await classify(text), str)
    whip.mark("classified")
    await whip.sleep(timedelta(hours=1))
    await whip.wait_for_signal("untyped")
    assert_type((whip.now(), whip.uuid4(), whip.random()), tuple[datetime, UUID, float])
    assert_type(await whip.wait_for_signal("items", list[int]), list[int])
    assert_type(await whip.wait_for_signal("optional", Decision | None), Decision | None)
    assert_type(await whip.wait_for_signal("choice", Literal["a", "b"]), Literal["a", "b"])
    return await whip.wait_for_signal("decision", Decision, timeout="2h")

@whip.workflow()
def refund(amount: int) -> int:
    whip.sleep("1s")
    decision: Decision = whip.wait_for_signal("decision", Decision)
    count: int = whip.wait_for_signal("count", int)
    return pay(amount * count) if decision.approved else 0

@whip.gauge(refund, at_least=3, statistic="mean", range=(1, 5))
def score(record: dict[str, Any]) -> float:
    return float(record["result"])

async def misuse() -> None:
    assert_type(refund(1) + score({}), float)
    refund("1")  # error
    pay(1, 2)  # error
    await decide(txt="")  # error
    print((await whip.wait_for_signal("decision", Decision)).aproved)  # error
"""


@pytest.mark.parametrize(
    "command",
    [["mypy", "--strict", f"--cache-dir={ROOT}/.mypy_cache/users", "."], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda command: command[0],
)
def test_type_checker_reports_only_misuse(tmp_path, command):
    whip = Cli(tmp_path)
    whip("init").assert_ok()
    whip.write("usage.py", USAGE)
    whip.write("manual.py", Page("workflows.md").get_blocks("python")[0])
    whip.write("pyrightconfig.json", '{"typeCheckingMode": "strict"}')
    env = {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1", "HOME": str(tmp_path)}  # Otherwise it looks up its latest version.

    process = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, env=env, capture_output=True, text=True)

    reported = set(re.findall(r"(\w+\.py):(\d+):.* error: ", process.stdout))
    expected = {("usage.py", str(n)) for n, line in enumerate(USAGE.splitlines(), 1) if line.endswith("# error")}
    assert reported == expected, process.stdout + process.stderr
