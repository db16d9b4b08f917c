"""The workload of every runtime: five trivial steps on a ticket, with the cut after the third."""

import random

CALLS = []
"""One item per executed step, to detect a runtime that skips or repeats work."""


COMPLAINT = (
    "my card was charged twice for an order that never arrived and nobody has answered since last week so please "
    "refund the second payment or tell me when the parcel left your warehouse because I need it before the holidays"
)


def build_ticket(number):
    """Return a ticket with a random 300-byte body. A repetitive body would favour stores that compress."""
    rng = random.Random(number)
    return {"id": f"T-{number}", "body": " ".join(rng.choices(COMPLAINT.split(), k=100))[:300]}


def words(body):
    CALLS.append(1)
    return len(body.split())


def topic(body):
    CALLS.append(1)
    return "billing" if "charged" in body else "other"


def priority(topic, words):
    CALLS.append(1)
    return "urgent" if topic == "billing" and words % 2 else "routine"


def draft(id, priority):
    CALLS.append(1)
    return f"{id} is {priority}"


def sign(text):
    CALLS.append(1)
    return f"{text}. Thank you."


def tick(n):
    CALLS.append(1)
    return n + 1
