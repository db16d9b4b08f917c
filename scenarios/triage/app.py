"""Decides whether a ticket is urgent, and replies."""

from dataclasses import dataclass

from support import classify, lookup, send

import whip

REPLIES = {
    "urgent": "An engineer will write to you within the hour.",
    "routine": "We will answer within two working days.",
}


@dataclass
class Ticket:
    id: str
    customer: str
    text: str


def is_urgent(topic: str, is_loud: bool, plan: str) -> bool:
    return is_loud or topic == "outage"


@whip.workflow
def triage(ticket: Ticket) -> dict:
    customer = lookup(ticket.customer)
    verdict = classify(ticket.text)
    whip.mark("assessed")
    priority = "urgent" if is_urgent(verdict["topic"], verdict["loud"], customer["plan"]) else "routine"
    send(ticket.id, REPLIES[priority])
    return {"id": ticket.id, "priority": priority, "body": REPLIES[priority]}


@whip.gauge(triage, at_least=0.9)
def priority_correct(record: dict) -> bool:
    return record["result"]["priority"] == record["expected"]["priority"]
