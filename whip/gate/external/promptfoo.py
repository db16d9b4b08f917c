"""Reads promptfoo result files. Their `config` section is never read, because it can contain API keys."""

from collections import Counter, defaultdict
from operator import itemgetter

import msgspec
from msgspec import Struct, structs

from whip.datasets.table_reader import DataTable
from whip.errors import WhipError
from whip.gate.external.outputs import OutputRow, to_finite_float
from whip.history.ids import encode_canonical
from whip.schema.types import Json
from whip.schema.validation import render_value
from whip.scoring.readings import Reading

_CACHED = Reading("missing", reason="the response came from promptfoo's cache; evaluate with --no-cache")
_FAILURE_REASON_ERROR = 2  # A `failureReason` of 1 is a failed assertion.
_RUNTIME_VARIABLES = frozenset({"_conversation", "sessionId", "__evalId", "__evalStepId", "__repeatIndex"})
"""The variables that promptfoo adds during an evaluation. They differ between evaluations of the same test."""


class _Provider(Struct):
    id: str | None = None
    label: str | None = None


class _TestCase(Struct):
    description: str | None = None
    vars: dict[str, Json] | None = None
    metadata: dict[str, Json] | None = None


class _Response(Struct, rename="camel"):
    output: Json = None
    token_usage: dict[str, Json] | None = None
    cached: bool | None = None


class _Grading(Struct, rename="camel"):
    reason: str | None = None
    metadata: dict[str, Json] | None = None
    component_results: list[_Grading | None] | None = None


class _ResultRow(Struct, rename="camel"):
    success: bool
    provider: _Provider | str = ""
    prompt_id: str | None = None
    prompt_idx: int = 0
    test_idx: int = 0
    vars: dict[str, Json] | None = None
    test_case: _TestCase | None = None
    response: _Response | None = None
    error: str | None = None
    score: Json = None
    grading_result: _Grading | None = None
    failure_reason: int | None = None
    latency_ms: Json = None
    cost: Json = None


class Column(Struct):
    """The results of one provider with one prompt."""

    provider: str
    prompt: str
    number: int
    """The 1-based index of the prompt among those of its provider."""
    rows: list[OutputRow]

    @property
    def label(self) -> str:
        return f"{self.provider}#{self.number}"


type Columns = list[Column]


def parse_columns(table: DataTable) -> Columns | None:
    """Group the results in `table` by provider and prompt. Return None if it is not a promptfoo file."""
    if "case" in table.columns or table.separator:
        return None
    first = table.rows[0].values if isinstance(table.rows[0].values, dict) else {}
    inner = first.get("results")
    results = inner.get("results") if isinstance(inner, dict) else inner
    if isinstance(results, list) and len(table.rows) == 1:
        entries = [(1, f"result {n}", row) for n, row in enumerate(results, 1)]
    elif "success" in first and not {"vars", "testCase"}.isdisjoint(first):
        entries = [(row.line, f"line {row.line}", row.values) for row in table.rows]
    else:
        return None
    table.raise_for_errors()
    if not entries:
        raise WhipError(f"{table.name} has no results")
    groups: dict[tuple[str, int, str], list[tuple[int, OutputRow]]] = defaultdict(list)
    for line, location, data in entries:
        try:
            row = msgspec.convert(data, _ResultRow)
        except msgspec.ValidationError as error:
            raise WhipError(f"{table.name}: {location} is not one of promptfoo's results: {error}") from None
        provider = row.provider if isinstance(row.provider, str) else row.provider.label or row.provider.id or ""
        groups[provider, row.prompt_idx, row.prompt_id or ""].append((row.test_idx, _to_output_row(row, line)))
    numbers: Counter[str] = Counter()
    columns = []
    for (provider, _, prompt), indexed_rows in sorted(groups.items()):
        numbers[provider] += 1
        rows = [output_row for _, output_row in sorted(indexed_rows, key=itemgetter(0))]
        columns.append(Column(provider, prompt, numbers[provider], _disambiguate_cases(rows)))
    return columns


def _to_output_row(row: _ResultRow, line: int) -> OutputRow:
    test, response = row.test_case or _TestCase(), row.response or _Response()
    variables = {
        key: value
        for key, value in (row.vars or test.vars or {}).items()
        if key not in _RUNTIME_VARIABLES and (not test.vars or key in test.vars)
    }
    metadata = variables | (test.metadata or {})
    # A case is identified by its variables, because row order is not stable.
    name = encode_canonical(variables).decode()
    variables_text = ", ".join(f"{key}={render_value(value)}" for key, value in sorted(variables.items()))
    return OutputRow(
        name,
        line,
        response.output,
        row.success,
        to_finite_float(row.score),
        critical=render_value(metadata.get("critical", "")).lower() in ("true", "yes", "1"),
        error=_find_provider_error(row) or _find_grader_error(row.grading_result),
        reason="" if row.success else (row.grading_result and row.grading_result.reason) or row.error or "",
        title=render_value(metadata.get("case") or test.description or variables_text),
        input=name,
        measures=_read_measures(row, response),
    )


def _find_provider_error(row: _ResultRow) -> str:
    is_error = row.failure_reason == _FAILURE_REASON_ERROR or (
        not row.failure_reason and row.error and not row.grading_result
    )
    return (row.error or "the provider failed") if is_error else ""


def _find_grader_error(grading: _Grading | None) -> str:
    """Return the first grader error in `grading` or its components, which promptfoo reports as a failed assertion."""
    if grading is None:
        return ""
    if (grading.metadata or {}).get("graderError"):
        return f"the grader failed: {grading.reason or 'no reason was given'}"
    return next(filter(None, map(_find_grader_error, grading.component_results or ())), "")


def _read_measures(row: _ResultRow, response: _Response) -> dict[str, Reading]:
    """Return the cost, latency and token count of `row` as readings of the built-in `std.` gauges.

    A cached `response` gets no cost or latency score, since those would measure the cache lookup.
    """
    values = {
        "std.spend": row.cost,
        "std.latency": row.latency_ms,
        "std.tokens": (response.token_usage or {}).get("total"),
    }
    return {
        gauge: _CACHED
        if response.cached and not (gauge == "std.tokens" and number)
        else Reading("scored", score=number)
        for gauge, value in values.items()
        if (number := to_finite_float(value)) is not None
    }


def _disambiguate_cases(rows: list[OutputRow]) -> list[OutputRow]:
    """Make the case keys of `rows` unique: by title among tests with equal variables, and then by repeat number."""
    title_counts = Counter(case for case, _ in {(row.case, row.title) for row in rows})
    repeats: Counter[str] = Counter()
    unique_rows = []
    for row in rows:
        case = row.case if title_counts[row.case] == 1 else f"{row.case} {row.title}"
        repeats[case] += 1
        unique_rows.append(structs.replace(row, case=f"{case} {repeats[case]}", repeat=repeats[case]))
    return unique_rows


def select_columns(columns: Columns, label: str | None, name: str) -> Columns:
    selected = [column for column in columns if label in (None, column.label, column.provider)]
    if not selected:
        raise WhipError(f"{name} has no results of `{label}`", f"it has {_format_labels(columns)}")
    return selected


def align_columns(old: Columns, new: Columns) -> tuple[list[OutputRow], list[OutputRow]]:
    """Return the rows of `old` and of `new`, with case keys that are equal for corresponding rows."""
    if len(old) == len(new) == 1:
        return old[0].rows, new[0].rows
    by_prompt = {(column.provider, column.prompt): column.label for column in new}
    if len(by_prompt) == len(new) and sorted((c.provider, c.prompt) for c in old) == sorted(by_prompt):
        old_labels = [by_prompt[column.provider, column.prompt] for column in old]
    elif [column.label for column in old] == [column.label for column in new]:
        old_labels = [column.label for column in old]
    else:
        raise WhipError(
            f"the two files' providers and prompts do not pair up: {_format_labels(old)} against {_format_labels(new)}",
            "pick one of each with --old-column and --new-column",
        )
    return _flatten_columns(old, old_labels), _flatten_columns(new, [column.label for column in new])


def _flatten_columns(columns: Columns, labels: list[str]) -> list[OutputRow]:
    return [
        structs.replace(row, case=f"{row.case} [{label}]", column=label)
        for column, label in zip(columns, labels, strict=True)
        for row in column.rows
    ]


def _format_labels(columns: Columns) -> str:
    return ", ".join(f"`{column.label}`" for column in columns)
