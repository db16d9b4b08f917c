"""Reads `expected` and `critical` from the rows of a data file."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from unicodedata import normalize

from msgspec import Struct

from whip.datasets.cell_parser import CellParser, infer_column_type, is_numeric
from whip.datasets.run_export import find_exported_columns, unescape_cell
from whip.datasets.table_reader import DataTable, RowDiagnostic, TableRow, read_table
from whip.errors import WhipError
from whip.language import ir
from whip.language.walk import walk_nodes
from whip.program import spec
from whip.schema.types import ANY, BOOL, STRING, Choice, ClassType, Json, OptionalType, Type
from whip.schema.validation import InvalidValueError, get_validator, render_value

EXPECTED, CRITICAL = "expected", "critical"


class Label(Struct):
    """The labels in one row of a labels file: the `expected` result and the `critical` flag (None if unset).

    They apply to the inputs whose key field, formatted by `format_label_key`, equals `key`.
    """

    line: int
    key: str
    expected: Json
    critical: bool | None


def format_label_key(value: Json) -> str:
    text = render_value(int(value) if isinstance(value, float) and value.is_integer() else value)
    return normalize("NFC", text.strip())


def read_labels(path: Path | str, key: str, workflow: spec.WorkflowSpec | None = None) -> list[Label]:
    """Read labels by the `key` column. Other columns, except `critical`, become fields of `expected`."""
    table = read_table(path, [key, *list_label_columns(workflow)], defer_errors=True)
    table.require_columns(key)
    if exported := find_exported_columns(table.columns):
        for row in table.rows:
            if isinstance(row.values, dict):
                row.values = {column: unescape_cell(cell) for column, cell in row.values.items()}
    columns = [column for column in table.columns if column not in (key, CRITICAL, *exported)]
    if not columns and CRITICAL not in table.columns:
        raise WhipError(f"{table.name} has no column of labels beside `{key}`")
    reader = LabelReader(table, columns, workflow)
    labels: dict[str, Label] = {}
    errors: list[RowDiagnostic] = []
    for row in table.rows:
        value = row.values.get(key) if isinstance(row.values, dict) else None
        if value is None or not format_label_key(value):
            errors.append(RowDiagnostic(row.line, "the row has no key", key))
            continue
        label = Label(
            row.line, format_label_key(value), reader.read_expected(row, errors), reader.read_critical(row, errors)
        )
        first = labels.setdefault(label.key, label)
        if (first.expected, bool(first.critical)) != (label.expected, bool(label.critical)):
            message = f"its labels for {label.key[:60]!r} conflict with those on line {first.line}"
            errors.append(RowDiagnostic(row.line, message, key))
    table.raise_for_errors(errors)
    return list(labels.values())


def list_label_columns(workflow: spec.WorkflowSpec | None) -> list[str]:
    """Return the likely names of label columns, spelled as the judges of `workflow` reference them."""
    fields = list(_infer_label_types(workflow))
    return [EXPECTED, CRITICAL, *filter(None, fields), *(f"{EXPECTED}.{name}" for name in fields if name)]


class LabelReader:
    """Converts each label to the type of the result field it is compared with, so that the cell `3` equals 3."""

    def __init__(self, table: DataTable, columns: Sequence[str], workflow: spec.WorkflowSpec | None) -> None:
        self._is_text = bool(table.separator)
        self._fields = {column: "" if column == EXPECTED else column.removeprefix(f"{EXPECTED}.") for column in columns}
        self._declared = _infer_label_types(workflow)
        self._types = {
            column: (self._declared.get(field) or infer_column_type(table, column)) if self._is_text else ANY
            for column, field in self._fields.items()
        }
        self._cell_parser = CellParser(table, (column for column, type in self._types.items() if is_numeric(type)))

    def read_expected(self, row: TableRow, errors: list[RowDiagnostic]) -> Json:
        """Return the `expected` value of `row`, or None if it has no label. Append invalid cells to `errors`."""
        fields: dict[str, Json] = {}
        for column, field in self._fields.items():
            cell = row.values.get(column) if isinstance(row.values, dict) else None
            if cell is None or (self._is_text and not cell.strip()):
                continue
            try:
                if self._is_text:
                    value = self._convert_text(cell, self._types[column], is_whole_label=not field)
                else:
                    value = self._convert_json(get_validator(ANY)(cell), field)
            except InvalidValueError as error:
                errors.append(RowDiagnostic(row.line, error.message, column))
                continue
            if not field and not isinstance(value, dict) and len(self._fields) == 1:
                return value
            fields.update(value if not field and isinstance(value, dict) else {field or EXPECTED: value})
        return fields or None

    def read_critical(self, row: TableRow, errors: list[RowDiagnostic]) -> bool | None:
        cell = row.values.get(CRITICAL) if isinstance(row.values, dict) else None
        if cell is None or not render_value(cell).strip():
            return None
        flag = self._cell_parser.parse_cell(render_value(cell), BOOL)
        if not isinstance(flag, bool):
            errors.append(RowDiagnostic(row.line, f"expected true or false, got {flag[:60]!r}", CRITICAL))
        return flag is True

    def _convert_json(self, value: Json, field: str) -> Json:
        """Parse JSON strings such as "3" or "URGENT" like CSV cells, or they would never equal a typed result."""
        if isinstance(value, dict) and not field:
            return {name: self._convert_json(item, name) if name else item for name, item in value.items()}
        type = self._declared.get(field) or ANY
        inner = type.inner if isinstance(type, OptionalType) else type
        needs_parsing = isinstance(value, str) and (is_numeric(type) or inner == BOOL or isinstance(inner, Choice))
        return self._convert_text(value, type, is_whole_label=False) if needs_parsing and value.strip() else value

    def _convert_text(self, text: str, type: Type, is_whole_label: bool) -> Json:
        type = ANY if is_whole_label and text.lstrip().startswith("{") else type
        value = self._cell_parser.parse_cell(text.strip(), type)
        inner = type.inner if isinstance(type, OptionalType) else type
        # The correct label may be outside the choices or fields that this program can return.
        return get_validator(ANY if isinstance(inner, Choice | ClassType) else type)(value)


def _infer_label_types(workflow: spec.WorkflowSpec | None) -> dict[str, Type | None]:
    """Map each field of `expected` ("" for the whole value) to its type, or to None if the type is unknown."""
    types: dict[str, Type | None] = {}
    for output in workflow.outputs.values() if workflow else ():
        types |= (
            {name: declaration.type for name, declaration in output.fields.items()}
            if isinstance(output, ClassType)
            else {"": output}
        )
    results = dict(types)
    nodes = list(walk_nodes(tuple(gauge.judge for gauge in workflow.gauges.values()))) if workflow else []
    for field in filter(None, (_get_accessed_field(node, EXPECTED) for node in nodes)):
        types.setdefault(field, None)
    for label, type in _iter_required_types(nodes, results):
        types[label] = type or types.get(label)
    return {name: STRING if type == ANY else type for name, type in types.items()}


def _iter_required_types(nodes: list[ir.Node], results: dict[str, Type | None]) -> Iterator[tuple[str, Type | None]]:
    """Yield (field name, required type) for each field of `expected` that the judge code `nodes` tests or compares."""
    for node in nodes:
        if isinstance(node, ir.Convert) and node.type == BOOL:
            if (label := _get_accessed_field(node.value, EXPECTED)) is not None:
                yield label, BOOL
        elif isinstance(node, ir.Binary) and node.op in ("==", "!="):
            for left, right in ((node.left, node.right), (node.right, node.left)):
                if (label := _get_accessed_field(left, EXPECTED)) is not None:
                    yield label, BOOL if _is_condition(right) else _get_result_type(right, results)


def _is_condition(node: ir.Node) -> bool:
    match node:
        case ir.Binary(op):
            return op not in ("+", "-", "*", "/")
        case ir.Builtin(name) | ir.Query(name):
            return name in ("not", "exists", "empty")
    return isinstance(node, ir.Const) and isinstance(node.value, bool)


def _get_result_type(node: ir.Node, results: dict[str, Type | None]) -> Type | None:
    """Return the type of `node` if it is `result` or one of its fields, at any depth."""
    if (field := _get_accessed_field(node, "result")) is not None:
        return results.get(field)
    if isinstance(node, ir.Field) and isinstance(base := _get_result_type(node.base, results), ClassType):
        return base.fields[node.name].type if node.name in base.fields else None
    return None


def _get_accessed_field(node: ir.Node, local: str) -> str | None:
    match node:
        case ir.Local(name) if name == local:
            return ""
        case ir.Field(ir.Local(name), field) | ir.Index(ir.Local(name), ir.Const(str(field))) if name == local:
            return field
    return None
