"""Reads a workflow's inputs from one JSON value or from a data file, which is fully validated before any run."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.config.redaction import redact_secrets
from whip.errors import WhipError, suggest_name
from whip.program.spec import WorkflowSpec
from whip.schema.types import ClassType, Json, OmittableType, OptionalType, Type
from whip.schema.validation import InvalidValueError, check_size, format_type, get_validator

if TYPE_CHECKING:
    from whip.datasets.table_reader import DataTable, RowDiagnostic, TableRow

type _FieldPath = tuple[str, ...]  # An input name followed by field names.
_MAX_COLUMN_DEPTH = 4  # `a.b.c.d`. The limit is needed because a class may be recursive.


class DatasetRow(Struct, gc=False):
    line: int
    input: dict[str, Json]
    expected: Json = None
    critical: bool = False


class Dataset(Struct):
    rows: list[DatasetRow]
    notes: list[str]


def normalize_input(workflow: WorkflowSpec, value: Json) -> dict[str, Json]:
    """Validate `value` as the input of `workflow`, and return it as a dict by input name.

    If the workflow has a single input, `value` may also be that input's value, without the enclosing dict.
    """
    try:
        return _validate_inputs(workflow, _key_by_input_name(workflow, value))
    except InvalidValueError as error:
        hint = error.hint or (_format_input_hint(workflow) if value in (None, {}) else None)
        raise WhipError(f"the input does not fit `{workflow.name}`: {error.message}", hint) from None


def _format_input_hint(workflow: WorkflowSpec) -> str:
    keys = ", ".join(f'"{name}": …' for name in _get_top_level_keys(workflow))
    return f"give it as in --input '{{{keys}}}', or give a file of inputs with --inputs"


def _get_top_level_keys(workflow: WorkflowSpec) -> Iterable[str]:
    record = _get_record_type(next(iter(workflow.inputs.values())).type) if len(workflow.inputs) == 1 else None
    return record.fields if record else workflow.inputs


def _key_by_input_name(workflow: WorkflowSpec, value: Json) -> dict[str, Json]:
    if len(workflow.inputs) != 1:
        if value is not None and not isinstance(value, dict):
            raise InvalidValueError(f"expected an object keyed by input name ({_describe_inputs(workflow)})")
        return value or {}
    ((name, declared),) = workflow.inputs.items()
    if value is None or value == {}:
        return {name: value} if _matches_type(value, declared.type) else {}
    if not isinstance(value, dict):
        return {name: value}
    record = _get_record_type(declared.type)
    if name not in value:
        is_unrelated = (record is None and not _matches_type(value, declared.type)) or (
            record is not None and record.fields.keys().isdisjoint(value)
        )
        return value if is_unrelated else {name: value}
    is_field = record is not None and name in record.fields
    return {name: value} if is_field and (len(value) > 1 or not _matches_type(value[name], declared.type)) else value


def _matches_type(value: Json, type: Type) -> bool:
    try:
        get_validator(type)(value)
    except InvalidValueError:
        return False
    return True


def _validate_inputs(workflow: WorkflowSpec, keyed: dict[str, Json]) -> dict[str, Json]:
    for key in keyed:
        if key not in workflow.inputs:
            names = [path[-1] for path, _ in _iter_field_paths(workflow) if len(path) <= 2]
            hint = suggest_name(str(key)[:100], names) or f"it takes {_describe_inputs(workflow)}"
            raise InvalidValueError("there is no such input", (str(key),), hint)
    validated = {}
    for name, declared in workflow.inputs.items():
        if name not in keyed and not isinstance(declared.type, OptionalType):
            raise InvalidValueError(f"missing; expected {format_type(declared.type)}", (name,))
        if isinstance(declared.type, OmittableType) and declared.type.is_omitted(keyed, name):
            continue
        try:
            validated[name] = get_validator(declared.type)(keyed.get(name))
        except InvalidValueError as error:
            raise error.prepend_path(name) from None
    check_size(validated)
    return redact_secrets(validated)  # Before the run starts, so that it sees the same input after a restart.


def _describe_inputs(workflow: WorkflowSpec) -> str:
    return (
        ", ".join(f"`{name}`: {format_type(declaration.type)}" for name, declaration in workflow.inputs.items())
        or "no input"
    )


def _get_record_type(type: Type) -> ClassType | None:
    inner = type.inner if isinstance(type, OptionalType) else type
    return inner if isinstance(inner, ClassType) else None


def _iter_field_paths(workflow: WorkflowSpec) -> Iterator[tuple[_FieldPath, Type]]:
    pending: list[tuple[_FieldPath, Type]] = [
        ((name,), declaration.type) for name, declaration in workflow.inputs.items()
    ]
    for path, type in pending:  # Breadth-first: the loop appends to the list.
        yield path, type
        record = _get_record_type(type)
        if record is not None and len(path) < _MAX_COLUMN_DEPTH:
            for name, field in record.fields.items():
                may_be_empty = field.when is not None and not isinstance(field.type, OptionalType)
                pending.append(((*path, name), OptionalType(field.type) if may_be_empty else field.type))


def read_inputs(path: Path | str, workflow: WorkflowSpec, *, expect_columns: Sequence[str] = ()) -> Dataset:
    """Read the inputs in `path`. Labels come from `expect_columns`, else from `expected` or `expected.*` columns."""
    from whip.datasets.labels import CRITICAL, EXPECTED, LabelReader, list_label_columns
    from whip.datasets.table_reader import read_table

    column_targets = _build_column_targets(workflow)
    table = read_table(
        path, [*column_targets, *expect_columns, *list_label_columns(workflow), "input"], defer_errors=True
    )
    table.require_columns(*expect_columns)
    if _has_wrapped_inputs(table, column_targets):
        column_targets = {}  # A column beside `input`, such as `id`, describes the row.
    extra_columns = [column for column in table.columns if column not in column_targets]
    label_columns = list(expect_columns) or [column for column in extra_columns if column.partition(".")[0] == EXPECTED]
    inputs, labels = _InputReader(table, workflow, column_targets), LabelReader(table, label_columns, workflow)
    errors: list[RowDiagnostic] = []
    rows = [
        DatasetRow(
            row.line,
            inputs.read_input(row, errors),
            labels.read_expected(row, errors),
            CRITICAL not in column_targets and bool(labels.read_critical(row, errors)),
        )
        for row in table.rows
    ]
    table.raise_for_errors(errors)
    unused = [column for column in extra_columns if column not in (*label_columns, CRITICAL, inputs.wrapper_key)]
    return Dataset(
        rows, [_format_ignored_columns(table.name, unused)] if unused and not inputs.takes_whole_rows else []
    )


def _has_wrapped_inputs(table: DataTable, column_targets: dict[str, tuple[_FieldPath, Type]]) -> bool:
    """Return whether the rows of `table` hold the whole input under `input`, as `{"id": …, "input": {…}}` does."""
    paths = [path for path, _ in column_targets.values()]
    if "input" in column_targets and (column_targets["input"][0][1:] or any(path[0] != "input" for path in paths)):
        return False  # `input` is a field, or one of several inputs.
    wrapped = (row.values.get("input") for row in table.rows if isinstance(row.values, dict))
    return any(isinstance(value, dict) and not column_targets.keys().isdisjoint(value) for value in wrapped)


def _format_ignored_columns(file: str, columns: list[str]) -> str:
    names = ", ".join(f"`{column[:60]}`" for column in columns[:12]) + ", …" * (len(columns) > 12)
    return f"{file}: left out {'columns that are' if columns[1:] else 'a column that is'} not in the input: {names}"


def _build_column_targets(workflow: WorkflowSpec) -> dict[str, tuple[_FieldPath, Type]]:
    """Map each accepted column name to the path and type of the input field that it sets."""
    paths = list(_iter_field_paths(workflow))
    unprefixed = {".".join(path[1:]): (path, type) for path, type in paths if path[1:] and len(workflow.inputs) == 1}
    return {".".join(path): (path, type) for path, type in paths} | unprefixed


class _InputReader:
    def __init__(
        self, table: DataTable, workflow: WorkflowSpec, column_targets: dict[str, tuple[_FieldPath, Type]]
    ) -> None:
        from whip.datasets.cell_parser import CellParser, is_numeric

        self._workflow = workflow
        self._column_targets = {column: column_targets[column] for column in table.columns if column in column_targets}
        self._columns = {path: column for column, (path, _) in self._column_targets.items()}
        numeric = [column for column, (_, type) in self._column_targets.items() if is_numeric(type)]
        self._cell_parser = CellParser(table, numeric) if table.separator else None
        # As in {"input": {…}, "expected": {…}}.
        self.wrapper_key = (
            "input" if not self._column_targets and "input" in table.columns and not table.separator else None
        )
        is_bare = len(workflow.inputs) == 1 and not any(
            _get_record_type(input.type) for input in workflow.inputs.values()
        )
        self.takes_whole_rows = is_bare and not self._column_targets and not table.separator and not self.wrapper_key
        if table.columns and not self.wrapper_key and not self.takes_whole_rows:
            table.require_columns(*self._iter_missing_columns(table))

    def _iter_missing_columns(self, table: DataTable) -> Iterator[str]:
        """Yield the required columns that `table` lacks, so that each is reported once and not for every row."""
        filled = {path[:length] for path in self._columns for length in range(1, len(path) + 1)}
        for path, type in _iter_field_paths(self._workflow):
            is_required = len(path) == 1 or (path[:-1] not in self._columns and (len(path) == 2 or path[:-1] in filled))
            is_leaf = _get_record_type(type) is None or len(path) > 1
            in_optional = isinstance(self._workflow.inputs[path[0]].type, OptionalType) and path[:1] not in filled
            if (
                is_required
                and is_leaf
                and path not in filled
                and not isinstance(type, OptionalType)
                and not in_optional
            ):
                column = ".".join(path[1:] if path[1:] and len(self._workflow.inputs) == 1 else path)
                if table.separator or not self._column_targets:
                    yield column

    def read_input(self, row: TableRow, errors: list[RowDiagnostic]) -> dict[str, Json]:
        from whip.datasets.table_reader import RowDiagnostic

        try:
            return _validate_inputs(self._workflow, self._assemble_input(row.values))
        except InvalidValueError as error:
            prefix_length = next((n for n in range(len(error.path), 0, -1) if error.path[:n] in self._columns), 0)
            column = self._columns.get(tuple(map(str, error.path[:prefix_length])), "")
            message = InvalidValueError(error.problem, error.path[prefix_length:]).message
            errors.append(RowDiagnostic(row.line, f"{message} ({error.hint})" if error.hint else message, column))
            return {}

    def _assemble_input(self, values: Json) -> dict[str, Json]:
        if not isinstance(values, dict) or self.takes_whole_rows or self.wrapper_key:
            return _key_by_input_name(
                self._workflow,
                values.get(self.wrapper_key) if self.wrapper_key and isinstance(values, dict) else values,
            )
        keyed: dict[str, Json] = {}
        for column, (path, type) in self._column_targets.items():
            if column not in values:
                continue
            try:
                value = self._cell_parser.parse_cell(values[column], type) if self._cell_parser else values[column]
            except InvalidValueError as error:
                if not values[column].strip() and self._is_in_empty_optional(path, values):
                    continue
                raise error.prepend_path(*path) from None
            if path == (column, column) and isinstance(value, dict) and _get_record_type(type) is None:
                path = (column,)  # The input and one of its fields share a name; this value is the whole input.
            if value not in ("", None) or len(path) < 3 or not self._is_in_empty_optional(path, values):
                _set_field(keyed, path, value)
        return keyed

    def _is_in_empty_optional(self, path: _FieldPath, values: dict[str, Json]) -> bool:
        """Return whether `path` is inside an optional record whose columns are all empty in `values`."""
        optional = [
            field_path
            for field_path, type in _iter_field_paths(self._workflow)
            if isinstance(type, OptionalType) and field_path == path[: len(field_path)]
        ]
        return any(
            all(
                values.get(column) in ("", None)
                for field_path, column in self._columns.items()
                if field_path[: len(prefix)] == prefix
            )
            for prefix in optional
        )


def _set_field(keyed: dict[str, Json], path: _FieldPath, value: Json) -> None:
    parent = keyed
    for step in path[:-1]:
        parent = parent.setdefault(step, {})
        if not isinstance(parent, dict):
            raise InvalidValueError("it is given both whole and field by field", path)
    if path[-1] in parent and parent[path[-1]] != value:
        raise InvalidValueError("it is given twice, with different values", path)
    parent[path[-1]] = value
