"""The append-only table of gate, approval and release steps."""

from whip.store.backends.base import Database

TABLES = (
    """CREATE TABLE release_steps (
        n {serial}, workflow TEXT NOT NULL, version TEXT NOT NULL, step TEXT NOT NULL, made_at BIGINT NOT NULL,
        detail TEXT NOT NULL
    )""",
    "CREATE INDEX release_steps_by_kind ON release_steps (step, workflow, version)",
)


def add_step(db: Database, workflow: str, version: str, step: str, made_at: int, detail: str) -> None:
    sql = "INSERT INTO release_steps (workflow, version, step, made_at, detail) VALUES (?, ?, ?, ?, ?)"
    db.execute(sql, (workflow, version, step, made_at, detail))


def list_steps(db: Database, step: str, workflow: str | None = None) -> list[str]:
    """Return the `detail` of each step of kind `step`, oldest first."""
    only, params = ("AND workflow = ?", (step, workflow)) if workflow else ("", (step,))
    return [row[0] for row in db.query(f"SELECT detail FROM release_steps WHERE step = ? {only} ORDER BY n", params)]


def get_latest_step(db: Database, step: str, workflow: str, version: str) -> str | None:
    sql = "SELECT detail FROM release_steps WHERE step = ? AND workflow = ? AND version = ? ORDER BY n DESC LIMIT 1"
    return next((row[0] for row in db.query(sql, (step, workflow, version))), None)
