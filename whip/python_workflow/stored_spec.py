"""Stores the declarations of Python workflows as JSON, so that a run can be read and signalled without an import."""

import msgspec
from msgspec import Struct

from whip.program import spec
from whip.schema import types as t

_WRAPPERS: dict[str, type[t.ListType | t.MapType | t.OptionalType]] = {
    "list": t.ListType,
    "map": t.MapType,
    "omittable": t.OmittableType,
    "optional": t.OptionalType,
}


class _StoredGauge(Struct, frozen=True):
    judge: spec.PythonJudge | spec.CheckJudge | spec.RubricJudge
    location: spec.SourceLocation
    range: tuple[float, float] | None
    bar: spec.Bar | None


class _StoredWorkflow(Struct, frozen=True):
    location: spec.SourceLocation
    inputs: dict[str, t.Json]
    outputs: dict[str, t.Json]
    signals: dict[str, t.Json]
    marks: tuple[str, ...]
    children: tuple[str, ...]
    gauges: dict[str, _StoredGauge]
    resolution_types: dict[str, t.Json] = {}


def encode_specs(workflows: dict[str, spec.WorkflowSpec]) -> t.Json:
    stored = {
        name: _StoredWorkflow(
            workflow.location,
            {key: _encode_type(declared.type) for key, declared in workflow.inputs.items()},
            {key: _encode_type(kind) for key, kind in workflow.outputs.items()},
            {key: _encode_type(kind) for key, kind in workflow.signals.items()},
            workflow.marks,
            workflow.children,
            {
                key: _StoredGauge(gauge.judge, gauge.location, gauge.range, gauge.bar)
                for key, gauge in workflow.gauges.items()
                if isinstance(gauge.judge, spec.PythonJudge | spec.CheckJudge)
            },
            {key: _encode_type(kind) for key, kind in workflow.resolution_types.items()},
        )
        for name, workflow in workflows.items()
    }
    return msgspec.to_builtins(stored)


def decode_specs(data: t.Json) -> dict[str, spec.WorkflowSpec]:
    return {
        name: spec.WorkflowSpec(
            name,
            stored.location,
            {key: spec.Input(_decode_type(kind), key) for key, kind in stored.inputs.items()},
            {key: _decode_type(kind) for key, kind in stored.outputs.items()},
            {key: _decode_type(kind) for key, kind in stored.signals.items()},
            marks=stored.marks,
            children=stored.children,
            resolution_types={key: _decode_type(kind) for key, kind in stored.resolution_types.items()},
            gauges={
                key: spec.Gauge(key, g.judge, g.location, range=g.range, bar=g.bar) for key, g in stored.gauges.items()
            },
        )
        for name, stored in msgspec.convert(data, dict[str, _StoredWorkflow]).items()
    }


def _encode_type(kind: t.Type) -> t.Json:
    """Return `kind` as JSON. The types that annotations give never refer to themselves."""
    match kind:
        case t.Scalar(name):
            return name
        case t.Choice(values):
            return ["choice", values]
        case t.ClassType():
            return ["class", kind.name, [[name, _encode_type(field.type)] for name, field in kind.fields.items()]]
        case t.ListType(inner) | t.MapType(inner) | t.OptionalType(inner):
            return [next(name for name, wrapper in _WRAPPERS.items() if type(kind) is wrapper), _encode_type(inner)]
    return "any"


def _decode_type(data: t.Json) -> t.Type:
    match data:
        case ["choice", values]:
            return t.Choice(tuple(values))
        case ["class", name, fields]:
            return t.ClassType(name, {key: t.FieldType(_decode_type(kind)) for key, kind in fields})
        case [wrapper, inner]:
            return _WRAPPERS[wrapper](_decode_type(inner))
    return t.Scalar(data)
