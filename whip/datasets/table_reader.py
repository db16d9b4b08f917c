"""Reads rows from JSON Lines, a JSON array, CSV, TSV, Excel or Parquet, tolerating common export variations."""

import csv
import io
import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from msgspec import Struct

from whip.datasets.binary_formats import read_parquet_rows, read_worksheets
from whip.errors import WhipError, suggest_name
from whip.schema.types import Json
from whip.schema.validation import MAX_PAYLOAD_BYTES

MAX_FILE_BYTES = 2 * 1024**3
MAX_ROW_ERRORS = 20
_SAMPLE_ROW_COUNT = 100  # Rows examined to detect the header and the separator.
_SPACE = re.compile(r"\s*")


class TableRow(Struct, gc=False):
    """`values` is a dict by column, or any JSON value in a JSON file. A short CSV row lacks the trailing keys."""

    line: int
    values: Json


class RowDiagnostic(Struct, frozen=True):
    line: int
    message: str
    column: str = ""


class DataTable(Struct):
    """A parsed data file. Columns are renamed to the expected name that they match (`Ticket ID` to `ticket_id`)."""

    name: str
    columns: list[str]
    rows: list[TableRow]
    separator: str = ""  # Empty for JSON. Otherwise every cell is text.
    errors: list[RowDiagnostic] = []
    position_unit: str = "line"  # What `TableRow.line` counts, for messages.

    def require_columns(self, *columns: str) -> None:
        for column in columns:
            if column not in self.columns:
                available = ", ".join(f"`{name[:40]}`" for name in self.columns[:12]) or "none"
                hint = suggest_name(column, self.columns) or f"its columns are {available}"
                raise WhipError(f"{self.name} has no column `{column}`", hint)

    def raise_for_errors(self, errors: Iterable[RowDiagnostic] = ()) -> None:
        """Raise one WhipError that lists the table's own row errors and `errors`, if there are any."""
        all_errors = sorted((*self.errors, *errors), key=lambda error: error.line)
        lines = [
            f"{self.name}: {self.position_unit} {error.line}"
            f"{f', column `{error.column}`' if error.column else ''}: {error.message}"
            for error in all_errors[:MAX_ROW_ERRORS]
        ]
        if len(all_errors) > MAX_ROW_ERRORS:
            lines.append(f"and {len(all_errors) - MAX_ROW_ERRORS:,} more")
        if lines:
            raise WhipError("\n".join(lines))


def read_table(path: Path | str, expected_columns: Sequence[str] = (), *, defer_errors: bool = False) -> DataTable:
    """Read the file at `path` (`-` is standard input). `expected_columns` help to find a header below title rows.

    With `defer_errors`, invalid rows do not raise: the caller reports them with its own through `raise_for_errors`.
    """
    name = "standard input" if str(path) == "-" else str(path)
    try:
        table = _parse_file(Path(path), name, _ColumnMatcher(expected_columns))
    except OSError as error:
        raise WhipError(f"cannot read {name}: {error.strerror}") from None
    if not defer_errors or not table.rows:
        table.raise_for_errors()
    if not table.rows:
        raise WhipError(f"{name} has no rows")
    return table


def _parse_file(path: Path, name: str, matcher: _ColumnMatcher) -> DataTable:
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        return _parse_workbook(path, matcher)
    if suffix == ".parquet":
        rows = [TableRow(number, values) for number, values in enumerate(read_parquet_rows(path), 1)]
        return _rename_keys(DataTable(name, [], rows, position_unit="row"), matcher)
    text = _read_text(path, name)
    looks_like_json = re.match(r'\s*(\{|\[\s*[\[\]{"\d-])', text) is not None
    if suffix in (".json", ".jsonl", ".ndjson") or (looks_like_json and _is_json(text, suffix)):
        return _parse_json_table(name, text, matcher)
    return _parse_delimited_table(name, text, matcher, "\t" if suffix in (".tsv", ".tab") else ",")


def _read_text(path: Path | str, name: str) -> str:
    hint = "save it as UTF-8; in a spreadsheet, choose CSV UTF-8"
    try:
        with io.TextIOWrapper(sys.stdin.buffer if str(path) == "-" else Path(path).open("rb"), "utf-8-sig") as file:
            text = "" if (too_large := _is_too_large(path)) else "".join(_iter_blocks(file))
    except UnicodeDecodeError:
        raise WhipError(f"{name} is not UTF-8 text", hint) from None
    if too_large or len(text) > MAX_FILE_BYTES:
        raise WhipError(f"{name} is larger than {MAX_FILE_BYTES:,} bytes", "split it")
    if "\0" in text:
        raise WhipError(f"{name}: line {text.count(chr(10), 0, text.index(chr(0))) + 1} holds a NUL character", hint)
    return text


def _is_too_large(path: Path | str) -> bool:
    return str(path) != "-" and Path(path).stat().st_size > MAX_FILE_BYTES


def _iter_blocks(file: io.TextIOBase) -> Iterator[str]:
    """Yield blocks of `file`, stopping at a NUL or after `MAX_FILE_BYTES`, since a stream may be infinite."""
    size = 0
    while size <= MAX_FILE_BYTES and (block := file.read(1 << 20)):
        size += MAX_FILE_BYTES if "\0" in block else len(block)
        yield block


def normalize_name(name: str) -> str:
    """Normalize `name` for comparison, ignoring case, whitespace, hyphens, underscores and Unicode form."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", normalize("NFKC", name)).casefold()


class _ColumnMatcher:
    def __init__(self, expected_columns: Sequence[str]) -> None:
        self.expected_columns = set(expected_columns)
        self._by_normalized_name = {normalize_name(name): name for name in reversed(expected_columns)}

    def match_column(self, column: str) -> str | None:
        return column if column in self.expected_columns else self._by_normalized_name.get(normalize_name(column))

    def rename_columns(self, columns: Sequence[str]) -> list[str]:
        """Rename each of `columns` to the expected name that it matches, unless another column has that exact name."""
        matches = [self.match_column(name) for name in columns]
        return [new if new and new not in columns else old.strip() for old, new in zip(columns, matches, strict=True)]


# JSON


def _is_json(text: str, suffix: str) -> bool:
    try:
        return suffix not in (".csv", ".tsv") or bool(json.JSONDecoder().raw_decode(text.lstrip())[1])
    except ValueError, RecursionError:
        return False


def _parse_json_table(name: str, text: str, matcher: _ColumnMatcher) -> DataTable:
    table = DataTable(name, [], [])
    start = _skip_whitespace(text, 0)
    is_array = text.startswith("[", start) and not re.match(r"\[.*\][ \t]*\n\s*\[", text[start : start + 100_000])
    _read_values(text, start + is_array, is_array, table)
    if len(table.rows) == 1 and not is_array and (key := _find_wrapper_key(table.rows[0].values, matcher)):
        opening = re.search(rf"{re.escape(json.dumps(key))}\s*:\s*\[", text)
        if opening is not None:
            table.rows.clear()
            _read_values(text, opening.end(), True, table, is_top_level=False)
    return _rename_keys(table, matcher)


def _rename_keys(table: DataTable, matcher: _ColumnMatcher) -> DataTable:
    """Rename the keys of the rows of `table` to the expected names that they match, and set its columns."""
    renamed: dict[tuple[str, ...], list[str]] = {}
    for row in table.rows:
        if isinstance(row.values, dict):
            keys = tuple(row.values)
            if keys not in renamed:
                renamed[keys] = matcher.rename_columns(keys)
            if len(set(renamed[keys])) < len(keys):
                table.errors.append(RowDiagnostic(row.line, "two of its keys differ only in case or spacing"))
            row.values = dict(zip(renamed[keys], row.values.values(), strict=True))
    table.columns = list(dict.fromkeys(column for columns in renamed.values() for column in columns))
    return table


def _find_wrapper_key(value: Json, matcher: _ColumnMatcher) -> str | None:
    """Return the key that holds the rows in an export such as `{"count": 2, "data": [{…}, {…}]}`, or None."""
    if not isinstance(value, dict) or any(map(matcher.match_column, value)):
        return None
    lists = [key for key, rows in value.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)]
    return lists[0] if len(lists) == 1 and any(map(matcher.match_column, value[lists[0]][0])) else None


def _skip_whitespace(text: str, offset: int) -> int:
    return _SPACE.match(text, offset).end()  # type: ignore[union-attr]


def _reject_duplicate_keys(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    result = dict(pairs)
    if len(result) < len(pairs):
        duplicate = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {duplicate[:60]!r} is given twice")
    return result


def _read_values(text: str, offset: int, in_array: bool, table: DataTable, *, is_top_level: bool = True) -> None:
    decode = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys).raw_decode
    line, counted_offset = 1, 0
    while len(table.errors) <= MAX_ROW_ERRORS:
        offset = _skip_whitespace(text, offset)
        line, counted_offset = line + text.count("\n", counted_offset, offset), offset
        if offset == len(text) or (in_array and text[offset] == "]"):
            if in_array and (offset == len(text) or (is_top_level and text[offset + 1 :].strip())):
                message = (
                    "the list is not closed: is the file cut off?" if offset == len(text) else "text follows the list"
                )
                table.errors.append(RowDiagnostic(line, message))
            return
        try:
            value, end = decode(text, offset)
        except (ValueError, RecursionError) as error:
            table.errors.append(_describe_json_error(error, line, in_array or text.startswith("{\n", offset)))
            offset = text.find("\n", offset)
            if in_array or offset < 0 or text[offset - 1] == "{":  # The start of the next row cannot be determined.
                return
            continue
        table.rows.append(TableRow(line, value))
        offset = _skip_whitespace(text, end)
        offset += text.startswith(",", offset)


def _describe_json_error(error: Exception, line: int, spans_lines: bool) -> RowDiagnostic:
    if not isinstance(error, json.JSONDecodeError):
        return RowDiagnostic(
            line, "it nests too deeply" if isinstance(error, RecursionError) else str(error).partition(";")[0]
        )
    if error.lineno != line and not spans_lines:
        return RowDiagnostic(line, "not valid JSON: the line ends before the row does")
    return RowDiagnostic(
        error.lineno, f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at').lower()}"
    )


# CSV, TSV and Excel

type _Records = Iterable[tuple[int, list[str] | csv.Error]]


class _CsvLayout(Struct, frozen=True):
    separator: str
    quoted: bool = True
    padded: bool = False


def _iter_records(text: str, layout: _CsvLayout) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yield (starting line, cells or parse error) for each non-empty row of `text`."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_PAYLOAD_BYTES))
    if layout.padded:  # The reader can skip spaces before a quoted cell, but not after one.
        text = re.sub(rf'(?m)" +(?={re.escape(layout.separator)}|$)', '"', text)
    reader = csv.reader(
        io.StringIO(text),
        delimiter=layout.separator,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.padded,
        strict=True,
    )
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, error
        else:
            if any(map(str.strip, cells)):
                yield line, [cell.strip() for cell in cells] if layout.padded else cells


def _count_cells(cells: list[str]) -> int:
    return next(len(cells) - n for n, cell in enumerate(reversed(cells)) if cell.strip())


def _find_header(all_records: _Records, matcher: _ColumnMatcher) -> tuple[tuple[int, ...], int, list[str]]:
    """Find the header among the first rows of `all_records`, and return (score, line number, cells).

    The score is higher the better the header matches the expected columns and the rows below it.
    """
    records = list(islice(all_records, _SAMPLE_ROW_COUNT))
    rows = [(line, cells) for line, cells in records if isinstance(cells, list)]
    if not rows:
        return (-1,), 0, []
    common_width = Counter(_count_cells(cells) for _, cells in reversed(rows)).most_common(1)[0][0]

    def score_header(row: tuple[int, list[str]]) -> tuple[int, bool]:
        return len({matcher.match_column(cell) for cell in row[1]} - {None}), _count_cells(row[1]) >= common_width

    line, header = max(rows, key=score_header)
    below = [cells for row_line, cells in records if row_line > line]
    invalid_row_count = sum(not isinstance(cells, list) or _count_cells(cells) > len(header) for cells in below)
    return (
        (score_header((line, header))[0], _count_cells(header) > 1, -invalid_row_count, _count_cells(header)),
        line,
        header,
    )


def _parse_delimited_table(name: str, text: str, matcher: _ColumnMatcher, default_separator: str) -> DataTable:
    separators = dict.fromkeys((default_separator, ",", ";", "\t", "|"))
    if directive := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text, re.IGNORECASE):  # Excel's separator directive.
        separators, text = {directive[1]: None}, text[directive.end() :]
    sample = text[: text.find("\n", 1 << 20) + 1 or None]
    layouts = [_CsvLayout(separator, padded=padded) for padded in (False, True) for separator in separators]
    headers = {layout: _find_header(_iter_records(sample, layout), matcher) for layout in layouts}
    layout = max(headers, key=lambda candidate: headers[candidate][0])
    _, header_line, header = headers[layout]
    if any(cell != cell.strip() and cell.strip() for cell in header):
        layout = _CsvLayout(layout.separator, padded=True)
        _, header_line, header = headers[layout]

    def read_rows(layout: _CsvLayout) -> DataTable:
        records = _iter_records(text.replace("\n\ufeff", "\n"), layout)  # Concatenated files repeat the BOM.
        return _read_rows(DataTable(name, [], [], layout.separator), records, header_line, header, matcher)

    table = read_rows(layout)
    if layout.separator != "\t":
        return table
    if table.errors and len(header) > 1:  # Many TSV files do not use quoting.
        unquoted = read_rows(_CsvLayout("\t", False, layout.padded))
        if not unquoted.errors and f'"{header[0]}"' not in sample:
            return unquoted
    if header and not sample.split("\n", header_line)[header_line - 1].startswith('"'):
        table.errors += _find_ambiguous_quotes(text, layout, len(header))
    return table


def _find_ambiguous_quotes(text: str, layout: _CsvLayout, column_count: int) -> Iterator[RowDiagnostic]:
    """Yield an error for each multi-line TSV cell that could also be several rows between two literal quotes.

    A cell that contains an escaped quote was quoted by its writer, so it is not ambiguous.
    """
    for line, cells in _iter_records(text, layout):
        for cell in cells if isinstance(cells, list) else ():
            if "\n" in cell and '"' not in cell and ("\t" in cell or column_count == 1):
                last_line = line + cell.count("\n")
                message = (
                    f'a quote (") joins lines {line} to {last_line} into one cell, but they could be separate rows; '
                    'if they are, quote each cell that has a quote and write the quote as ""; if not, quote the header'
                )
                yield RowDiagnostic(line, message)


def _parse_workbook(path: Path, matcher: _ColumnMatcher) -> DataTable:
    """Read the worksheet of `path` whose header has the most expected columns. Raise if several have as many."""
    sheets = {name: rows for name, rows in read_worksheets(path).items() if rows}
    if not sheets:
        return DataTable(str(path), [], [])
    headers = {name: _find_header(rows, matcher) for name, rows in sheets.items()}
    match_count = max(score[0] for score, _, _ in headers.values())
    sheet, *others = [name for name, (score, _, _) in headers.items() if score[0] == match_count]
    if others and match_count:
        names = ", ".join(f"`{name}`" for name in (sheet, *others))
        raise WhipError(f"{path} has several sheets with the expected columns: {names}", "hide all but one")
    _, header_line, header = headers[sheet]
    # Cells outside the header's columns are notes: unlike in CSV, they cannot result from a missing quote.
    records = [(number, cells[: _count_cells(header)]) for number, cells in sheets[sheet]]
    table = DataTable(f"{path}, sheet `{sheet}`", [], [], ",", position_unit="row")
    return _read_rows(table, (record for record in records if any(record[1])), header_line, header, matcher)


def _read_rows(
    table: DataTable, records: _Records, header_line: int, header: list[str], matcher: _ColumnMatcher
) -> DataTable:
    """Fill the empty `table` with the `records` below `header_line`."""
    columns = matcher.rename_columns(header)
    table.columns = list(filter(None, dict.fromkeys(columns)))
    for column, count in Counter(columns).items():
        if column and count > 1 and (column in matcher.expected_columns or not matcher.expected_columns):
            position = f"{table.position_unit} {header_line}"
            raise WhipError(f"{table.name}: {position}: there are {count} columns called `{column}`")
    width = _count_cells(header) if header else 0
    for line, cells in records:
        if line <= header_line or (cells == header and width > 1):  # Concatenated files repeat the header.
            continue
        if isinstance(cells, csv.Error):
            cause = "a cell is too long" if "limit" in str(cells) else 'a quote (") is not closed, or text follows it'
            table.errors.append(RowDiagnostic(line, cause))
        elif len(cells) > width and _count_cells(cells) > width:
            hint = f"quote a cell that holds {table.separator!r}"
            cause = f"it has {_count_cells(cells)} cells and the header {width}; {hint}"
            table.errors.append(RowDiagnostic(line, cause))
        else:
            values = dict(zip(columns, cells, strict=False))
            values.pop("", None)
            table.rows.append(TableRow(line, values))
    return table
