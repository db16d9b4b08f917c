"""Reads Excel workbooks and Parquet files through optional libraries."""

from datetime import date, time, timedelta
from pathlib import Path

import msgspec

from whip.errors import WhipError, format_install_hint
from whip.schema.types import Json

type NumberedRows = list[tuple[int, list[str]]]


def read_worksheets(path: Path) -> dict[str, NumberedRows]:
    """Return (row number, cells as text) for the non-empty rows of each visible worksheet in `path`, by sheet name."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum
    except ImportError:
        raise WhipError(f"reading {path} needs python-calamine", format_install_hint("xlsx")) from None
    sheets = {}
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            for sheet in workbook.sheets_metadata:
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                    worksheet = workbook.get_sheet_by_name(sheet.name, load_merged_cells=True)
                    values = worksheet.to_python(skip_empty_area=False)
                    for (top, column), (bottom, _) in worksheet.merged_cell_ranges:
                        for row in values[top + 1 : bottom + 1]:  # A cell merged across rows applies to each.
                            row[column : column + 1] = values[top][column : column + 1]
                    rows = enumerate(([_format_cell(value) for value in row] for row in values), 1)
                    sheets[sheet.name] = [(number, cells) for number, cells in rows if any(map(str.strip, cells))]
    except CalamineError as error:
        raise WhipError(f"{path} is not a readable Excel workbook: {error}") from None
    return sheets


def _format_cell(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case float():
            return str(int(value)) if value.is_integer() else f"{value:.15g}"  # Excel has 15 significant digits.
        case date() | time() | timedelta():
            return str(msgspec.to_builtins(value))
    return str(value)


def read_parquet_rows(path: Path) -> list[dict[str, Json]]:
    """Return the rows of the Parquet file `path` as JSON objects. NaN becomes null, and a timestamp RFC 3339 text."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise WhipError(f"reading {path} needs pyarrow", format_install_hint("parquet")) from None
    encode = msgspec.json.Encoder(decimal_format="number").encode
    with path.open("rb") as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches()
            return [
                row
                for batch in batches
                for row in msgspec.json.decode(encode(batch.to_pylist(maps_as_pydicts="strict")))
            ]
        except (ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise WhipError(f"{path} is not a readable Parquet file: {error}") from None
