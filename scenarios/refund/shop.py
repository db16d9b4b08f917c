"""The shop's systems: two that the workflow reads, and two that it changes."""

import sqlite3
from contextlib import closing
from pathlib import Path

import whip

ORDERS = {
    "A-1": {"item": "Kettle", "category": "kitchen", "paid_cents": 4900, "days_ago": 3},
    "A-2": {"item": "Headphones", "category": "electronics", "paid_cents": 12000, "days_ago": 10},
    "A-3": {"item": "Monitor", "category": "electronics", "paid_cents": 31000, "days_ago": 40},
    "A-4": {"item": "Blender", "category": "kitchen", "paid_cents": 8900, "days_ago": 21},
}
POLICIES = {
    "kitchen": "Refund 100% within 30 days.",
    "electronics": "Refund 85% within 14 days.",
}


@whip.tool(repeatable=True)
def find_order(id: str) -> dict:
    return {"id": id, **ORDERS[id]}


@whip.tool(repeatable=True)
def policy(category: str) -> str:
    """The refund policy for a category of goods."""
    return POLICIES.get(category, "No refunds.")


# An approval answers an order and an amount. In an experiment it still holds if the note is worded otherwise.
@whip.tool(idempotent=True, same_if=["order", "cents"])
def ask_approval(order: str, cents: int, note: str, ctx: whip.Context) -> None:
    query("INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?, ?)", ctx.idempotency_key, ctx.run_id, order, cents, note)


# After a crash whip calls this again with the same key, and the primary key makes the second call do nothing.
@whip.tool(idempotent=True)
def pay(order: str, cents: int, ctx: whip.Context) -> None:
    query("INSERT OR IGNORE INTO payments VALUES (?, ?, ?)", ctx.idempotency_key, order, cents)


def query(sql: str, *values: object) -> list[dict]:
    with closing(sqlite3.connect(Path(__file__).with_name("shop.db"), timeout=30)) as db, db:
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE IF NOT EXISTS approvals (key PRIMARY KEY, run, order_id, cents, note)")
        db.execute("CREATE TABLE IF NOT EXISTS payments (key PRIMARY KEY, order_id, cents)")
        return [dict(row) for row in db.execute(sql, values)]
