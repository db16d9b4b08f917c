"""Reads output files and label files that another tool saved."""

import json
import re
from math import isfinite
from pathlib import Path

from msgspec import Struct

from whip.datasets.cell_parser import CellParser
from whip.datasets.labels import CRITICAL, EXPECTED, LabelReader, format_label_key
from whip.datasets.table_reader import DataTable, RowDiagnostic, TableRow, read_table
from whip.errors import WhipError
from whip.schema.types import BOOL, FLOAT, Json, OptionalType
from whip.schema.validation import InvalidValueError, render_value
from whip.scoring.readings import Reading

_RESULT_COLUMNS = ("output", "ok", "score")
COLUMNS = ("case", *_RESULT_COLUMNS, EXPECTED, CRITICAL, "error")
_VERDICTS = {"pass": True, "passed": True, "fail": False, "failed": False}
_LIKE_CRITICAL = r"(?i)(is[ _-]?)?critical(ity|[ _-]?(case|flag))?\W*"
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_NUMBER = 1e150  # Differences and sums of such scores still fit a float.


class OutputRow(Struct, gc=False):
    """One case's row in an output file. Values that the file omits are None."""

    case: str
    line: int
    output: Json = None
    ok: bool | None = None
    score: float | None = None
    expected: Json = None
    critical: bool = False
    error: str = ""
    reason: str = ""
    from_text: bool = False
    """Whether the row came from CSV, which does not distinguish the number 4 from the string "4"."""
    title: str = ""
    """A display name to use instead of `case`."""
    column: str = ""
    """The provider and prompt label, if the file contains several."""
    input: str = ""
    """A key that is equal for cases with the same input."""
    repeat: int = 1
    """The 1-based index of the row among the repeats of its test."""
    measures: dict[str, Reading] = {}


def open_table(path: Path | str) -> DataTable:
    """Read the file at `path`. Unpaired surrogates, which JavaScript leaves when it truncates text, become U+FFFD."""
    table = read_table(path, COLUMNS, defer_errors=True)
    for row in () if table.separator else table.rows:
        text, surrogate_count = _SURROGATE.subn("\ufffd", json.dumps(row.values, ensure_ascii=False))
        if surrogate_count:
            row.values = json.loads(text)
    return table


def parse_output_rows(table: DataTable, *, require_outputs: bool = True) -> list[OutputRow]:
    """Parse the rows of `table`. Pass `require_outputs=False` for a cases file, which has only labels."""
    table.require_columns("case")
    if require_outputs and not set(_RESULT_COLUMNS) & set(table.columns):
        columns = ", ".join(f"`{column[:40]}`" for column in table.columns[:12])
        raise WhipError(f"{table.name} has no column `output`, `ok` or `score`", f"its columns are {columns}")
    similar = [column for column in table.columns if re.fullmatch(_LIKE_CRITICAL, column)]
    if similar and CRITICAL not in similar:  # Ignoring the column would let a critical regression pass.
        message = f"{table.name} has a column `{similar[0][:40]}`, and none called `{CRITICAL}`"
        raise WhipError(message, f"rename it to `{CRITICAL}` if it marks critical cases, or else to an unrelated name")
    reader = _OutputRowParser(table)
    rows = [parsed for row in table.rows if (parsed := reader.parse_row(row))]
    table.raise_for_errors(reader.errors)
    return rows


class _OutputRowParser:
    def __init__(self, table: DataTable) -> None:
        self.errors: list[RowDiagnostic] = []
        self._is_text = bool(table.separator)
        self._cells = CellParser(table, ["score"] if self._is_text else [])
        self._labels = LabelReader(table, [], None)
        self._has_output = "output" in table.columns

    def parse_row(self, row: TableRow) -> OutputRow | None:
        values = row.values if isinstance(row.values, dict) else {}
        if values.get("case") is None or not (name := format_label_key(values["case"])):
            self.errors.append(RowDiagnostic(row.line, "the row does not name its case", "case"))
            return None
        expected, error = values.get(EXPECTED), values.get("error")
        return OutputRow(
            name,
            row.line,
            values.get("output", "" if self._is_text and self._has_output else None),
            self._parse_ok(row),
            self._parse_score(row),
            None if self._is_text and not (expected or "").strip() else expected,
            bool(self._labels.read_critical(row, self.errors)),
            render_value(error).strip()
            if error and self._cells.parse_cell(render_value(error), OptionalType(BOOL))
            else "",
            from_text=self._is_text,
        )

    def _parse_ok(self, row: TableRow) -> bool | None:
        value = row.values.get("ok")
        if value is None or isinstance(value, bool):
            return value
        word = render_value(value).strip().lower()
        flag = _VERDICTS[word] if word in _VERDICTS else self._cells.parse_cell(word, OptionalType(BOOL))
        # Reject "x": it means true in a checkbox column, but false in a results column.
        if word == "x" or not (flag is None or isinstance(flag, bool)):
            self.errors.append(
                RowDiagnostic(row.line, f"expected true or false, got {render_value(value)[:60]!r}", "ok")
            )
            return None
        return flag

    def _parse_score(self, row: TableRow) -> float | None:
        value = row.values.get("score")
        try:
            score = self._cells.parse_cell(value, OptionalType(FLOAT)) if isinstance(value, str) else value
        except InvalidValueError as error:
            self.errors.append(RowDiagnostic(row.line, error.message, "score"))
            return None
        if score is not None and to_finite_float(score) is None:
            self.errors.append(RowDiagnostic(row.line, f"expected a finite number, got {str(value)[:60]!r}", "score"))
        return to_finite_float(score)


def to_finite_float(value: Json) -> float | None:
    is_number = type(value) in (int, float) and abs(value) < _MAX_NUMBER and isfinite(value)
    return float(value) if is_number else None
