import sys
from datetime import UTC, datetime
from decimal import Decimal

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

PROGRAM = """
workflow Orders(order: Order) -> int
class Order { id string  count int  price float?  is_gift bool  placed time? }
rule total when Order as o => { complete result o.count }
"""
HEADER = ["ID", "Count", "Price", "Is gift", "expected"]


@pytest.fixture(autouse=True)
def program(workspace):
    workspace.write("whip.toml", 'program = "main.whip"')
    workspace.write_program(PROGRAM)


def write_workbook(workspace, **sheets):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(workspace.root / "orders.xlsx")
    return "orders.xlsx"


def pin_rows(workspace, file):
    """Pin the rows of `file`, and return (input values, expected) for each."""
    pins = workspace.project.pin_from(file, name="order").pins
    return [(list(workspace.project.status(pin.run).input["order"].values()), pin.expected) for pin in pins]


def test_workbook_cells_get_the_declared_types(workspace):
    rows = [["Orders in May"], [], HEADER, [1042, 2, 1.234, True, 2], [], ["007", "3", None, False, None, "a note"]]
    file = write_workbook(workspace, Notes=[["Exported on Monday"]], Orders=rows)
    assert pin_rows(workspace, file) == [(["1042", 2, 1.234, True, None], 2), (["007", 3, None, False, None], None)]


def test_label_merged_across_rows_applies_to_each(workspace):
    workbook = openpyxl.Workbook()
    for row in (HEADER, ["A", 1, None, True, 5], ["B", 1, None, True], ["C", 1, None, True]):
        workbook.active.append(row)
    workbook.active.merge_cells("E2:E3")
    workbook.save(workspace.root / "orders.xlsx")
    assert [expected for _, expected in pin_rows(workspace, "orders.xlsx")] == [5, 5, None]


def test_parquet_values_get_the_declared_types(workspace):
    columns = {
        "id": ["A", "B"],
        "count": [2, 3],
        "price": [Decimal("1.25"), None],
        "is_gift": [True, False],
        "placed": [datetime(2027, 1, 31, 12, tzinfo=UTC), None],
        "expected": [2.0, float("nan")],
    }
    parquet.write_table(pyarrow.table(columns), workspace.root / "orders.parquet")
    assert pin_rows(workspace, "orders.parquet") == [
        (["A", 2, 1.25, True, "2027-01-31T12:00:00Z"], 2),
        (["B", 3, None, False, None], None),
    ]


def test_row_with_id_and_input_uses_its_input(workspace):
    line = '{"id": "case-1", "input": {"id": "A", "count": 2, "is_gift": true}, "expected": 2}'
    assert pin_rows(workspace, workspace.write("orders.jsonl", line)) == [(["A", 2, None, True, None], 2)]


def test_errors_name_the_sheet_the_row_and_the_cause(workspace, monkeypatch):
    def get_error(file):
        return workspace.cli("pin", "--from", file, "--as", "order").assert_exit_code(2).err

    rows = [[], HEADER, ["A", "many", 1, True]]
    assert "sheet `May`: row 3, column `count`" in get_error(write_workbook(workspace, May=rows))
    assert "several sheets with the expected columns: `May`, `June`" in get_error(
        write_workbook(workspace, May=rows, June=rows)
    )
    assert "not a readable Excel workbook" in get_error(workspace.write("text.xlsx", "id\n1\n"))
    assert "not a readable Parquet file" in get_error(workspace.write("text.parquet", "id\n1\n"))
    assert "cannot read absent.parquet" in get_error("absent.parquet")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert "pip install '.[xlsx]'" in get_error("orders.xlsx")
