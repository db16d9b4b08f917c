"""Searches every table of the schema, other than the logs, for the value of a deletion request, and erases it."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from whip.maintenance.value_matcher import ERASED, Mention, ValueMatcher
from whip.schema.types import Json
from whip.store.backends.base import Database
from whip.store.schema import TableLayout, get_table_layouts

_PAGE_SIZE = 2000
_LOG_TABLES = frozenset({"runs", "log", "blobs", "blob_uses", "search_documents", "meta"})
"""Searched through the decoded logs, from which they are derived, or free of user data."""
_IMMUTABLE_TABLES = frozenset({"programs", "editions"})
_CACHE_TABLES = frozenset({"answers"})
"""Their rows are reused as answers, so a row is deleted and not altered."""


def find_tables_with_value(db: Database, matcher: ValueMatcher) -> list[str]:
    return [table.name for table in _list_tables() if any(_iter_mentions(db, table, matcher))]


def erase_value_from_tables(db: Database, matcher: ValueMatcher) -> None:
    """Erase the table cells of `db` in which `matcher` finds a certain match.

    The rest of the row stays, so that scores still count. A match in a cache, key or non-text cell deletes the row.
    """
    for table in _list_tables():
        for row, column, mention in () if table.name in _IMMUTABLE_TABLES else _iter_mentions(db, table, matcher):
            if mention is not Mention.CERTAIN:
                continue
            key = table.key or [column]
            condition, values = " AND ".join(f"{name} = ?" for name in key), [row[name] for name in key]
            if table.name in _CACHE_TABLES or column in table.key or not isinstance(row[column], str):
                db.execute(f"DELETE FROM {table.name} WHERE {condition}", values)
            else:
                erased = _erase_cell(row[column], matcher)
                db.execute(f"UPDATE {table.name} SET {column} = ? WHERE {condition}", [erased, *values])


def _list_tables() -> list[TableLayout]:
    return [table for table in get_table_layouts() if table.name not in _LOG_TABLES]


def _iter_mentions(
    db: Database, table: TableLayout, matcher: ValueMatcher
) -> Iterator[tuple[dict[str, Any], str, Mention]]:
    for row in _iter_rows(db, table):
        for column, cell in row.items():
            if isinstance(cell, bytes):
                with suppress(zlib.error):
                    cell = zlib.decompress(cell)
                cell = cell.decode(errors="replace")
            if isinstance(cell, str) and (mention := matcher.find_mention(cell)):
                yield row, column, mention


def _iter_rows(db: Database, table: TableLayout) -> Iterator[dict[str, Any]]:
    select, key = f"SELECT {', '.join(table.columns)} FROM {table.name}", ", ".join(table.key)
    order = f"ORDER BY {key} LIMIT {_PAGE_SIZE}" if key else ""
    page = db.query(f"{select} {order}")
    while page:
        yield from (rows := [dict(zip(table.columns, row, strict=True)) for row in page])
        last = [rows[-1][name] for name in table.key]
        page = db.query(f"{select} WHERE ({key}) > ({', '.join('?' * len(last))}) {order}", last) if key else []


def _erase_cell(cell: str, matcher: ValueMatcher) -> str:
    def erase_strings(value: Json) -> Json:
        if isinstance(value, dict):
            return {erase_strings(name): erase_strings(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(erase_strings, value))
        return ERASED if isinstance(value, str) and matcher.find_mention(value) else value

    try:
        return msgspec.json.encode(erase_strings(msgspec.json.decode(cell))).decode()
    except msgspec.DecodeError:
        return ERASED
