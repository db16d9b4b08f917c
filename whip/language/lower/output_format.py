"""Builds the description of a return type that `{{ ctx.output_format }}` inserts in a prompt."""

from whip.schema import types as t
from whip.schema.validation import render_json

_SCALARS = {"time": "string (an ISO-8601 time with an offset)", "duration": 'string (a duration such as "30s")'}


def build_output_format(answer_type: t.Type) -> str:
    if answer_type == t.STRING:
        return "Answer in plain text."
    named_types: dict[t.ClassType | t.SumType, None] = {}
    lines = [f"Answer in JSON of this shape: {_format_definition(answer_type, named_types)}"]
    while len(lines) <= len(named_types):  # Formatting a definition may add more named types.
        undefined_types = list(named_types)[len(lines) - 1 :]
        lines += [f"{type.name} is {_format_definition(type, named_types)}" for type in undefined_types]
    return "\n".join(lines)


def _format_definition(type: t.Type, named_types: dict[t.ClassType | t.SumType, None]) -> str:
    if isinstance(type, t.SumType):
        return " or ".join(
            _format_object([f'"variant": "{name}"'], payload, named_types) for name, payload in type.variants.items()
        )
    return (
        _format_object([], type, named_types) if isinstance(type, t.ClassType) else _format_reference(type, named_types)
    )


def _format_object(entries: list[str], type: t.ClassType, named_types: dict[t.ClassType | t.SumType, None]) -> str:
    for name, field in type.fields.items():
        condition = f' if "{field.when[0]}" is {render_json(field.when[1])}, else null' if field.when else ""
        entries.append(f'"{name}": {_format_reference(field.type, named_types)}{condition}')
    return "{" + ", ".join(entries) + "}"


def _format_reference(type: t.Type, named_types: dict[t.ClassType | t.SumType, None]) -> str:
    match type:
        case t.Scalar(name):
            return _SCALARS.get(name, name)
        case t.Choice(values):
            return " or ".join(map(render_json, values))
        case t.ListType(item):
            return f"[{_format_reference(item, named_types)}, ...]"
        case t.MapType(item):
            return f"{{any key: {_format_reference(item, named_types)}, ...}}"
        case t.OptionalType(inner):
            return f"{_format_reference(inner, named_types)} or null"
    if not type.name:
        return _format_definition(type, named_types)
    named_types[type] = None
    return type.name
