"""The tables of campaigns, their candidates, and the exposures of holdout inputs."""

from collections.abc import Collection, Iterable

import msgspec

from whip.store.backends.base import Database, Statement

TABLES = (
    "CREATE TABLE campaigns (n {serial}, id TEXT NOT NULL UNIQUE, name TEXT NOT NULL, record TEXT NOT NULL)",
    # `shown` lists the checksums of the pins shown to the proposer. Only `content` may quote them.
    """CREATE TABLE candidates (
        campaign TEXT NOT NULL, number BIGINT NOT NULL, version TEXT NOT NULL, shown TEXT NOT NULL, content TEXT,
        record TEXT NOT NULL, PRIMARY KEY (campaign, number)
    )""",
    # An opening is one evaluation on the holdout. `accepted` is NULL while it is in progress.
    "CREATE TABLE openings (id TEXT PRIMARY KEY, accepted BIGINT, evidence TEXT)",
    """CREATE TABLE exposures (
        workflow TEXT NOT NULL, input_hash TEXT NOT NULL, opening TEXT NOT NULL,
        PRIMARY KEY (input_hash, workflow, opening)
    ) {compact}""",
)

SEARCHED = ""
"""The `opening` value of an input that a search used for training."""

InputKey = tuple[str, str]
"""A workflow name and an input hash."""


def save_campaign(id: str, name: str, record: str) -> Statement:
    sql = "INSERT INTO campaigns (id, name, record) VALUES (?, ?, ?)"
    return f"{sql} ON CONFLICT (id) DO UPDATE SET record = excluded.record", (id, name, record)


def save_candidate(campaign: str, number: int, version: str, shown: str, content: str, record: str) -> Statement:
    """Return the statement that upserts a candidate. Erased `content` stays NULL."""
    sql = """INSERT INTO candidates VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (campaign, number) DO UPDATE SET
        version = excluded.version, record = excluded.record,
        content = CASE WHEN candidates.content IS NULL THEN NULL ELSE excluded.content END"""
    return sql, (campaign, number, version, shown, content, record)


def list_campaigns(db: Database) -> list[tuple[str, str]]:
    """Return the (id, name) of each campaign, oldest first."""
    return db.query("SELECT id, name FROM campaigns ORDER BY n")


def read_campaign(db: Database, id: str) -> tuple[str, list[tuple[str, str | None]]]:
    """Return the record of the campaign `id`, and the (record, content) of each of its candidates."""
    rows = db.query("SELECT record, content FROM candidates WHERE campaign = ? ORDER BY number", (id,))
    return db.query("SELECT record FROM campaigns WHERE id = ?", (id,))[0][0], rows


def get_shown_pins(db: Database, campaign: str) -> set[str]:
    """Return the checksums of the pins shown to the proposer of `campaign` so far."""
    rows = db.query("SELECT shown FROM candidates WHERE campaign = ? ORDER BY number DESC LIMIT 1", (campaign,))
    return set(msgspec.json.decode(rows[0][0])) if rows else set()


# The holdout


def record_exposures(db: Database, inputs: Iterable[InputKey], opening: str) -> None:
    with db.transaction():
        if opening != SEARCHED:
            db.execute("INSERT INTO openings (id) VALUES (?)", (opening,))
        sql = "INSERT INTO exposures VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        db.execute_many(sql, [(*key, opening) for key in sorted(inputs)])


def list_exposures(db: Database) -> list[tuple[str, str, str, int | None]]:
    """Return (workflow, input hash, opening id, accepted) for each holdout input that `whip improve` has used.

    An opening is one evaluation of a campaign's finalist on the holdout. `accepted` is None while it is in progress.
    """
    return db.query("SELECT workflow, input_hash, opening, accepted FROM exposures LEFT JOIN openings ON id = opening")


def get_opening(db: Database, id: str) -> tuple[int | None, str | None] | None:
    return next(iter(db.query("SELECT accepted, evidence FROM openings WHERE id = ?", (id,))), None)


def close_opening(db: Database, id: str, accepted: bool, evidence: str) -> None:
    db.execute("UPDATE openings SET accepted = ?, evidence = ? WHERE id = ?", (int(accepted), evidence, id))


# Erasure


def erase_exposures(db: Database, inputs: Collection[str]) -> None:
    db.execute_many("DELETE FROM exposures WHERE input_hash = ?", [(input_hash,) for input_hash in inputs])


def erase_quoting_candidates(db: Database, pins: Collection[str]) -> set[str]:
    """Erase each `whip improve` candidate whose proposer was shown a pin whose checksum is not in `pins`.

    Its content may quote that pin. Return the versions of the erased candidates.
    """
    rows = db.query("SELECT campaign, number, version, shown FROM candidates WHERE content IS NOT NULL")
    erased = [row for row in rows if any(pin not in pins for pin in msgspec.json.decode(row[3]))]
    sql = "UPDATE candidates SET content = NULL WHERE campaign = ? AND number = ?"
    db.execute_many(sql, [row[:2] for row in erased])
    return {row[2] for row in erased if row[2]}
