"""The help desk's tools. `send` is outward, so no experiment runs it."""

import csv
import json
import re
import tomllib
from functools import cache
from pathlib import Path

import whip

HERE = Path(__file__).parent
SHOUTING = re.compile(r"!!|\b[A-Z]{5,}\b|(?i:\b(urgent|asap|immediately|emergency)\b)")


@cache
def plans() -> dict[str, str]:
    with (HERE / "customers.csv").open(encoding="utf-8", newline="") as file:
        return {row["customer"]: row["plan"] for row in csv.DictReader(file)}


@cache
def cues() -> dict[str, re.Pattern[str]]:
    topics = tomllib.loads((HERE / "topics.toml").read_text(encoding="utf-8"))
    return {topic: re.compile("|".join(patterns), re.IGNORECASE) for topic, patterns in topics.items()}


@whip.tool(repeatable=True)
def lookup(customer: str) -> dict:
    return {"plan": plans().get(customer, "free")}


@whip.tool(repeatable=True)
def classify(text: str) -> dict:
    """Stands where a model would, so that the example needs no key."""
    topic = next((topic for topic, cue in cues().items() if cue.search(text)), "other")
    return {"topic": topic, "loud": bool(SHOUTING.search(text))}


@whip.tool
def send(id: str, body: str) -> None:
    with (HERE / "outbox.jsonl").open("a", encoding="utf-8") as outbox:
        print(json.dumps({"id": id, "body": body}), file=outbox)
