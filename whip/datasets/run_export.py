"""Formats runs as CSV for labelling in a spreadsheet, and recognizes that CSV when it is read back."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from whip.datasets.table_reader import normalize_name
from whip.schema.types import Json
from whip.schema.validation import render_value

RUN_COLUMN = "run"
_METADATA_COLUMNS = ("status", "workflow", "started_at")
_MAX_FIELD_COLUMNS = 100
# A spreadsheet evaluates a cell that starts with one of these characters, or with its full-width form.
_FORMULA = r"'*\s*[=+\-@＝＋－＠]"
_CONTROL_CHARACTERS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def format_runs_csv(runs: Sequence[dict[str, Json]]) -> str:
    """Return `runs` as CSV.

    Each run is a dict with the metadata keys, `run`, `input`, `result` and `expected`. Objects get a column per field.
    Each field of the result gets an `expected` column, which is empty if unlabelled.
    """
    inputs = _split_columns("input", [run["input"] for run in runs], depth=2)
    results = _split_columns("result", [run["result"] for run in runs], depth=1)
    labels = {"expected" + name.removeprefix("result"): [None] * len(runs) for name in results}
    labels |= _split_columns("expected", [run["expected"] for run in runs], depth=1)
    metadata = {name: [run[name] for run in runs] for name in (RUN_COLUMN, *_METADATA_COLUMNS)}
    columns = metadata | inputs | results | (labels or {"expected": [None] * len(runs)})
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    writer.writerow(map(_escape_cell, columns))
    writer.writerows(map(_escape_cell, row) for row in zip(*columns.values(), strict=True))
    return text.getvalue()


def _split_columns(name: str, values: list[Json], depth: int) -> dict[str, list[Json]]:
    """Return the non-empty columns of `values` by dotted name, splitting objects down to `depth` levels."""
    fields = dict.fromkeys(field for value in values if isinstance(value, dict) for field in value)
    is_split = depth > 0 and len(fields) <= _MAX_FIELD_COLUMNS
    whole = [None if is_split and isinstance(value, dict) else value for value in values]
    columns = {name: whole} if any(value is not None for value in whole) else {}
    for field in fields if is_split else ():
        cells = [value.get(field) if isinstance(value, dict) else None for value in values]
        columns |= _split_columns(f"{name}.{field}", cells, depth - 1)
    return columns


def _escape_cell(value: Json) -> Json:
    if value is None or type(value) in (int, float):
        return value
    text = render_value(value).replace("\r\n", "\n")
    text = re.sub(_CONTROL_CHARACTERS, lambda match: f"\\u{ord(match[0]):04x}", text)
    return f"'{text}" if re.match(_FORMULA, text) else text


def unescape_cell(value: Json) -> Json:
    """Remove the apostrophe that keeps a spreadsheet from evaluating `value` as a formula."""
    return value[1:] if isinstance(value, str) and re.match(f"'{_FORMULA}", value) else value


def find_exported_columns(columns: Iterable[str]) -> set[str]:
    """Return the `columns` that hold a run's input, result or metadata, if they are those of `format_runs_csv`.

    The caller must not read these as labels. For any other file, return an empty set.
    """
    names = set(columns)
    content = {name for name in names if normalize_name(name.partition(".")[0]) in ("input", "result")}
    metadata = {name for name in names if normalize_name(name) in map(normalize_name, (RUN_COLUMN, *_METADATA_COLUMNS))}
    is_export = RUN_COLUMN in names and any(
        "." in name or normalize_name(name) == "startedat" for name in content | metadata
    )
    return content | metadata if is_export else set()
