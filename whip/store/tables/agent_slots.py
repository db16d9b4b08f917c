"""Enforces agent capacity across processes: an agent turn calls its model only while it holds a row in `seats`."""

from whip.store.backends.base import Database, Statement


def acquire_slot(db: Database, agent: str, capacity: int, owner: str) -> int | None:
    holders = dict(db.query("SELECT seat, owner FROM seats WHERE agent = ?", (agent,)))
    if len(holders) >= capacity:
        for dead in [holder for holder in set(holders.values()) - {owner} if not db.is_alive(holder)]:
            db.execute("DELETE FROM seats WHERE owner = ?", (dead,))
            holders = {slot: holder for slot, holder in holders.items() if holder != dead}
    for slot in range(capacity):
        if slot not in holders and db.execute(_INSERT_SLOT, (agent, slot, owner)):
            return slot
    return None


def release_slot(agent: str, slot: int, owner: str) -> Statement:
    return "DELETE FROM seats WHERE agent = ? AND seat = ? AND owner = ?", (agent, slot, owner)


_INSERT_SLOT = "INSERT INTO seats VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
