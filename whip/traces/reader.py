"""Reads traces from OTLP/JSON and from Langfuse's exports."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from msgspec import Struct

from whip.datasets.table_reader import RowDiagnostic, normalize_name, read_table
from whip.errors import WhipError
from whip.history.messages import decode_embedded_json, get_first
from whip.schema.types import Json
from whip.traces.conventions import apply_conventions
from whip.traces.spans import Span, Trace

_COLUMNS = ("resourceSpans", "id", "trace_id", "trace", "observations", "start_time", "timestamp", "input", "output")
_ERROR_CODES = (2, "STATUS_CODE_ERROR")
_EPOCH = datetime.fromtimestamp(0, UTC)
_TRACE_ROW_ID = "trace row"


class _OtlpMessage(Struct, rename="camel"):
    pass


class _AnyValue(_OtlpMessage):
    string_value: str | None = None
    bool_value: bool | None = None
    int_value: int | None = None
    double_value: float | None = None
    array_value: _ArrayValue | None = None
    kvlist_value: _KeyValueList | None = None


class _ArrayValue(_OtlpMessage):
    values: list[_AnyValue] = []


class _KeyValue(_OtlpMessage):
    key: str
    value: _AnyValue | None = None


class _KeyValueList(_OtlpMessage):
    values: list[_KeyValue] = []


class _Status(_OtlpMessage):
    code: int | str = 0
    message: str = ""


class _OtlpSpan(_OtlpMessage):
    trace_id: str
    span_id: str
    start_time_unix_nano: int
    end_time_unix_nano: int
    parent_span_id: str | None = None
    name: str = ""
    status: _Status | None = None
    attributes: list[_KeyValue] = []


class _ScopeSpans(_OtlpMessage):
    spans: list[_OtlpSpan] = []


class _ResourceSpans(_OtlpMessage):
    scope_spans: list[_ScopeSpans] = []


class _ExportRequest(_OtlpMessage):
    resource_spans: list[_ResourceSpans]


def read_traces(paths: Sequence[Path]) -> list[Trace]:
    """Return the traces in `paths`, in order of appearance. The spans of one trace may be in several files."""
    traces: dict[str, Trace] = {}
    for path in paths:
        table, errors = read_table(path, _COLUMNS, defer_errors=True), []
        if {"resourceSpans", "trace_id", "trace", "timestamp"}.isdisjoint(table.columns):
            hint = "OTLP/JSON has `resourceSpans`, and a Langfuse observation has `trace_id`"
            raise WhipError(f"{table.name} is neither OTLP/JSON nor a Langfuse export", hint)
        for row in table.rows:
            try:
                is_otlp = "resourceSpans" in table.columns
                for trace_id, span in _iter_otlp_spans(row.values) if is_otlp else _iter_langfuse_spans(row.values):
                    apply_conventions(span)
                    location = f"{table.name}: {table.position_unit} {row.line}"
                    traces.setdefault(trace_id, Trace(trace_id, location)).spans[span.id] = span
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                errors.append(RowDiagnostic(row.line, f"invalid span: {error}"))
        table.raise_for_errors(errors)
    for trace in traces.values():
        _attach_to_trace_row(trace)
    return list(traces.values())


def _iter_otlp_spans(row: Json) -> Iterator[tuple[str, Span]]:
    request = msgspec.convert(row, _ExportRequest, strict=False) if row != {} else _ExportRequest([])
    for scope in (scope for resource in request.resource_spans for scope in resource.scope_spans):
        for span in scope.spans:
            status = span.status or _Status()
            yield (
                span.trace_id.lower(),
                Span(
                    id=span.span_id.lower(),
                    parent_id=(span.parent_span_id or "").lower(),
                    name=span.name,
                    started_at=span.start_time_unix_nano // 1000,
                    ended_at=span.end_time_unix_nano // 1000,
                    error=status.message or "error" if status.code in _ERROR_CODES else None,
                    attributes=_convert_pairs(span.attributes),
                ),
            )


def _convert_pairs(pairs: list[_KeyValue]) -> dict[str, Json]:
    return {pair.key: _convert_value(pair.value) for pair in pairs if pair.value}


def _convert_value(value: _AnyValue) -> Json:
    if value.array_value:
        return [_convert_value(item) for item in value.array_value.values]
    if value.kvlist_value:
        return _convert_pairs(value.kvlist_value.values)
    return next((scalar for scalar in msgspec.structs.astuple(value) if scalar is not None), None)


def _iter_langfuse_spans(row: Json) -> Iterator[tuple[str, Span]]:
    """Yield (trace id, span) for `row`: an observation, a trace, or a trace with its observations."""
    if not isinstance(row, dict):
        raise ValueError(f"expected an object, got a {type(row).__name__}")
    # Exports use snake case, and the API uses camel case.
    fields = {normalize_name(name): value for name, value in row.items() if value != ""}
    observations = fields.get("observations")
    nested = [fields.get("trace"), *(observations if isinstance(observations, list) else ())]
    for child in nested:
        yield from _iter_langfuse_spans(child) if isinstance(child, dict) else ()
    if "id" not in fields:
        if "trace" in fields or observations:
            return
        raise ValueError("it has no `id`")
    is_trace = fields.get("traceid") is None
    started_at = _parse_time(get_first(fields, "starttime", "timestamp"))
    attributes = {
        "langfuse.observation.type": fields.get("type"),
        "langfuse.observation.input": fields.get("input"),
        "langfuse.observation.output": fields.get("output"),
        "langfuse.observation.model.name": get_first(fields, "providedmodelname", "model"),
        "langfuse.observation.usage_details": get_first(fields, "usagedetails", "usage"),
        "langfuse.observation.cost_details": fields.get("costdetails"),
        "session.id": fields.get("sessionid"),
        "user.id": fields.get("userid"),
        "metadata": decode_embedded_json(fields.get("metadata")),
    }
    yield (
        str(fields["id" if is_trace else "traceid"]),
        Span(
            id=_TRACE_ROW_ID if is_trace else str(fields["id"]),
            parent_id=str(fields.get("parentobservationid") or ""),
            name=str(fields.get("name") or ""),
            started_at=started_at,
            ended_at=_parse_time(fields["endtime"]) if fields.get("endtime") else started_at,
            error=str(fields.get("statusmessage") or "error") if fields.get("level") == "ERROR" else None,
            attributes={key: value for key, value in attributes.items() if value is not None},
        ),
    )


def _parse_time(value: Json) -> int:
    """Convert the ISO 8601 `value` to microseconds since the epoch. Without an offset, it is in UTC."""
    try:
        moment = datetime.fromisoformat(str(value).strip().removesuffix(" UTC"))
    except ValueError:
        raise ValueError(f"expected a time such as 2027-01-31T12:00:00Z, got {value!r:.60}") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def _attach_to_trace_row(trace: Trace) -> None:
    """Make the trace row of a Langfuse export, which has no end time, the root span of its observations."""
    if root := trace.spans.get(_TRACE_ROW_ID):
        for span in trace.spans.values():
            root.ended_at = max(root.ended_at, span.ended_at)
            if span is not root and not span.parent_id:
                span.parent_id = root.id
