"""The `search_documents` table: the searchable content of each run. Searches fill it; running a program does not."""

import re
from collections.abc import Sequence

from whip.store.backends.base import Database, Statement
from whip.store.tables.runs import COLUMNS, FINISHED, RunRow

TABLES = (
    # The foreign key deletes a document with its run, and rejects the document of a run that was deleted concurrently.
    # `revision` is the number of log rows that were indexed, or NULL if the run had ended.
    """CREATE TABLE search_documents (
        run BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE, revision BIGINT, fields TEXT NOT NULL,
        content TEXT NOT NULL, PRIMARY KEY (run)
    )""",
)

_HAS_ENDED = f"status IN ({', '.join(map(repr, FINISHED))}) AND owner IS NULL"
_REVISION = """(SELECT COUNT(*) FROM log WHERE log.run = runs.n)
    + (SELECT COUNT(*) FROM runs AS child JOIN log ON log.run = child.n WHERE child.root = runs.id)"""
_SAVE = """INSERT INTO search_documents SELECT n, CAST(? AS BIGINT), ?, ? FROM runs WHERE id = ? ON CONFLICT (run)
    DO UPDATE SET revision = excluded.revision, fields = excluded.fields, content = excluded.content"""


def find_newest_number(db: Database, below: int) -> int | None:
    """Return the greatest run number that is less than `below`, or None if there is none."""
    number: int | None = db.query("SELECT MAX(n) FROM runs WHERE n < ?", (below,))[0][0]
    return number


def list_stale_runs(db: Database, condition: Statement, first: int, last: int) -> list[tuple[str, int | None]]:
    """Return (id, revision) of the runs numbered `first` to `last` that meet `condition` and need indexing."""
    # The range is repeated for the documents, because PostgreSQL does not propagate an inequality through a join.
    sql = f"""SELECT id, CASE WHEN {_HAS_ENDED} THEN NULL ELSE {_REVISION} END
        FROM runs LEFT JOIN search_documents ON run = n AND run BETWEEN ? AND ? WHERE n BETWEEN ? AND ?
        AND {condition[0]} AND CASE WHEN run IS NULL THEN 1 = 1 WHEN revision IS NULL THEN 1 = 0
        ELSE revision <> {_REVISION} END"""
    return db.query(sql, (first, last, first, last, *condition[1]))


def list_descendants(db: Database, roots: Sequence[str]) -> list[tuple[str, str]]:
    """Return (root id, run id) for each descendant of `roots`."""
    return db.query(f"SELECT root, id FROM runs WHERE root IN ({', '.join('?' * len(roots))})", roots)


def save_documents(db: Database, documents: Sequence[tuple[int | None, str, str, str]]) -> None:
    """Store `documents`, each as (revision, field tokens, text, run id)."""
    db.execute_many(_SAVE, documents)


def list_matching_runs(
    db: Database, condition: Statement, first: int, last: int, texts: Sequence[str], tokens: Sequence[Sequence[str]]
) -> list[RunRow]:
    """Return the runs numbered `first` to `last` that meet `condition` and whose documents match, newest first.

    A document matches if it contains all of `texts`, and one token of each item of `tokens`.
    """
    clauses = ["run BETWEEN ? AND ?", *["content LIKE ? ESCAPE '!'"] * len(texts)]
    clauses += [f"({' OR '.join(['fields LIKE ?'] * len(alternatives))})" for alternatives in tokens]
    substrings = [*texts, *(token for alternatives in tokens for token in alternatives)]
    patterns = [f"%{re.sub('[!%_]', r'!\g<0>', substring)}%" for substring in substrings]
    # Two queries, because without current statistics PostgreSQL would join every run before it tests the patterns.
    sql = f"SELECT run FROM search_documents WHERE {' AND '.join(clauses)}"
    numbers = [number for (number,) in db.query(sql, (first, last, *patterns))]
    if not numbers:
        return []
    sql = f"SELECT {COLUMNS} FROM runs WHERE n IN ({', '.join('?' * len(numbers))}) AND {condition[0]} ORDER BY n DESC"
    return [RunRow(*row) for row in db.query(sql, (*numbers, *condition[1]))]
