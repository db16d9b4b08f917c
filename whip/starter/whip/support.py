"""The tools that triage.whip calls."""

import json
import re
from pathlib import Path

import whip

CUES = {
    "refund": r"refund|money back|return (it|them|this)",
    "payment": r"charge|invoice|receipt|\bcard\b|\bpa(y|id)|coupon",
    "delivery": r"deliver|parcel|package|tracking|courier|\bship|arrive",
}


@whip.tool(repeatable=True)  # It only computes, so experiments may run it.
def classify(text: str) -> str:
    return next((topic for topic, cue in CUES.items() if re.search(cue, text, re.IGNORECASE)), "other")


@whip.tool  # Outward: it changes the world, so no experiment runs it.
def assign(id: str, team: str) -> None:
    with Path(__file__).with_name("outbox.jsonl").open("a", encoding="utf-8") as outbox:
        print(json.dumps({"id": id, "team": team}), file=outbox)
