"""The outcomes of repeatable effects that regenerations share, and the epochs that separate their samples."""

from collections.abc import Collection

from msgspec import Struct, structs

from whip.store.backends.base import Database, Statement

TABLES = (
    """CREATE TABLE answers (
        pin TEXT NOT NULL, sample_id TEXT NOT NULL, request TEXT NOT NULL, files TEXT NOT NULL, run TEXT NOT NULL,
        duration BIGINT NOT NULL, outcome TEXT NOT NULL, PRIMARY KEY (pin, sample_id, request, files)
    )""",
    "CREATE INDEX answers_by_run ON answers (run)",
    """CREATE TABLE answer_epochs (
        version TEXT NOT NULL, attempt BIGINT NOT NULL, epoch BIGINT NOT NULL, PRIMARY KEY (version, attempt)
    )""",
)


class StoredAnswer(Struct, frozen=True, gc=False):
    pin: str
    """The checksum of the pin's recording."""
    sample_id: str
    """The epoch and the repeat number. Answers with different ids are independent samples."""
    request: str
    """A hash of the request, its occurrence number and the code or model that executes it."""
    files: str
    """A hash of the outcome's `reads`."""
    run: str
    """The regeneration that executed the request, or the run that `reconcile` rechecked. It is deleted with that."""
    duration: int
    """The microseconds until the outcome or, if there is none, until the run stopped waiting for it."""
    outcome: str
    """As JSON: the `Outcome`, null if there is none, or the `Reading` of a model judge."""


def format_sample_id(epoch: int, repeat: int = 0) -> str:
    return f"{epoch}.{repeat}"


def list_answers(db: Database, pin: str, sample_id: str) -> list[StoredAnswer]:
    rows = db.query("SELECT * FROM answers WHERE pin = ? AND sample_id = ? ORDER BY request, files", (pin, sample_id))
    return [StoredAnswer(*row) for row in rows]


def get_answer(db: Database, pin: str, sample_id: str, request: str) -> StoredAnswer | None:
    rows = db.query("SELECT * FROM answers WHERE pin = ? AND sample_id = ? AND request = ?", (pin, sample_id, request))
    return StoredAnswer(*rows[0]) if rows else None


def save_answer(answer: StoredAnswer) -> Statement:
    """Return the statement that stores `answer`, unless `forget` has erased its run."""
    sql = """INSERT INTO answers SELECT ?, ?, ?, ?, ?, ?, ?
        WHERE NOT EXISTS (SELECT 1 FROM erasures WHERE subject = ?) ON CONFLICT DO NOTHING"""
    return sql, (*structs.astuple(answer), answer.run)


def delete_answers(db: Database, run_ids: Collection[str]) -> None:
    db.execute_many("DELETE FROM answers WHERE run = ?", [(run,) for run in run_ids])


def get_epoch(db: Database, version: str, attempt: int) -> int | None:
    """Return the epoch (the numbered set of shared effect outcomes) assigned to `attempt` of `version`, or None."""
    rows = db.query("SELECT epoch FROM answer_epochs WHERE version = ? AND attempt = ?", (version, attempt))
    return int(rows[0][0]) if rows else None


def get_latest_epoch(db: Database) -> int:
    return int(db.query("SELECT MAX(epoch) FROM answer_epochs")[0][0] or 1)


def save_epoch(db: Database, version: str, attempt: int, epoch: int) -> None:
    db.execute("INSERT INTO answer_epochs VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (version, attempt, epoch))
