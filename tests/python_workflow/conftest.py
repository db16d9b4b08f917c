from textwrap import dedent

import pytest

_IMPORTS = """\
import asyncio, os, random, threading, time
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import whip
from tools import called, gate
"""

TRIAGE = """
@dataclass
class Ticket:
    id: str
    text: str

@dataclass
class Reply:
    team: str

@whip.tool(repeatable=True)
async def classify(text: str) -> Literal["refund", "other"]:
    called("classify", text)
    return "refund" if "refund" in text else "other"

@whip.tool
async def assign(id: str, team: str) -> None:
    called("assign", id, team)

@whip.workflow
async def triage(ticket: Ticket) -> Reply:
    topic = await classify(ticket.text)
    whip.mark("assessed")
    team = "billing" if topic == "never" else "general"
    await assign(ticket.id, team)
    return Reply(team=team)

@whip.gauge(triage, at_least=0.9)
def team_correct(record):
    return record["result"]["team"] == record["expected"]["team"]
"""


@pytest.fixture
def write_app(workspace):
    """A function that writes its argument, after the common imports, as `app.py`."""
    workspace.write_tools("")
    return lambda code, name="app.py": workspace.write(name, _IMPORTS + dedent(code))


@pytest.fixture
def triage(workspace, write_app):
    """A workspace with `app.py`, which routes refunds wrongly, and `new.py`, which routes them rightly."""
    write_app(TRIAGE)
    workspace.write_variant('"never"', '"refund"', of="app.py", name="new.py")
    rows = [f"T-{n},{'refund' if n % 2 else 'help'} {'x' * n},{'billing' if n % 2 else 'general'}" for n in range(40)]
    workspace.write("tickets.csv", "\n".join(["id,text,team", *rows]))
    return workspace


@pytest.fixture
def pinned_triage(triage):
    """The `triage` workspace with a pin of each of its 40 tickets, and an empty call log."""
    options = ("--expect-column", "team", "--as", "t", "--program", "app.py")
    triage.cli("pin", "at", "assessed", "--from", "tickets.csv", *options).assert_ok()
    triage.pop_call_counts()
    return triage
