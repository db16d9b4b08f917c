"""Routes a shop's tickets to a team. Unlike app.py, it routes refunds to billing."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import whip

TOPIC_PATTERNS = {
    "refund": r"refund|money back|return (it|them|this)",
    "payment": r"charge|invoice|receipt|\bcard\b|\bpa(y|id)|coupon",
    "delivery": r"deliver|parcel|package|tracking|courier|\bship|arrive",
}
TEAMS = {"refund": "billing", "payment": "billing", "delivery": "shipping"}


@dataclass
class Ticket:
    id: str
    text: str


@dataclass
class Routing:
    id: str
    team: str


@whip.tool(repeatable=True)  # It has no side effect, so experiments may execute it.
def classify(text: str) -> str:
    return next((topic for topic, pattern in TOPIC_PATTERNS.items() if re.search(pattern, text, re.I)), "other")


@whip.tool  # Outward: it has a side effect, so no experiment executes it.
def assign(id: str, team: str) -> None:
    with Path(__file__).with_name("outbox.jsonl").open("a", encoding="utf-8") as outbox:
        print(json.dumps({"id": id, "team": team}), file=outbox)


@whip.workflow
def triage(ticket: Ticket) -> Routing:
    topic = classify(ticket.text)
    whip.mark("assessed")  # A pin cuts a run here. Earlier tool calls are replayed from the recording.
    team = TEAMS.get(topic, "general")
    assign(ticket.id, team)
    return Routing(ticket.id, team)


# `expected` is a pin's label: here, the `team` column of the model-labelled tickets.csv.
@whip.gauge(triage, at_least=0.9)
def team_correct(record: dict[str, Any]) -> bool:
    return bool(record["result"]["team"] == record["expected"]["team"])
