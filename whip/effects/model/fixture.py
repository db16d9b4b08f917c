"""The built-in model that needs no server. It answers with the first choice or variant, "fixture", 0 or true."""

from whip.effects.call import Call
from whip.history.effects import Failure, Outcome, Usage
from whip.schema.types import STRING, Choice, ClassType, Json, ListType, MapType, OptionalType, Scalar, SumType, Type
from whip.schema.validation import InvalidValueError, format_type, render_value

USAGE = Usage(model="fixture", input_tokens=0, output_tokens=0, spend=0.0, fixture=True)

_SCALARS: dict[str, Json] = {
    "string": "fixture", "int": 0, "float": 0.0, "bool": True,
    "time": "1970-01-01T00:00:00Z", "duration": "0s", "null": None, "any": "fixture",
}  # fmt: skip


def build_fixture_outcome(call: Call) -> Outcome:
    try:
        value = build_fixture_value(call.returns or STRING)
    except InvalidValueError as error:
        return Outcome(failure=Failure("invalid_output", error.message), usage=USAGE)
    if call.request.kind == "agent.step":
        value = {"content": render_value(value), "calls": [], "value": None if call.returns is None else value}
    return Outcome(value, usage=USAGE)


def build_fixture_value(type: Type, ancestors: tuple[Type, ...] = ()) -> Json:
    match type:
        case Scalar(name):
            return _SCALARS[name]
        case Choice(values):
            return values[0]
        case ListType():
            return []
        case MapType():
            return {}
        case OptionalType():
            return None
        case ClassType() if type not in ancestors:
            return _build_record(type, (*ancestors, type))
        case SumType() if type not in ancestors:
            for variant, payload in type.variants.items():
                try:
                    return {"variant": variant, **_build_record(payload, (*ancestors, type))}
                except InvalidValueError:
                    continue  # This variant contains the enum itself; a later one may not.
    raise InvalidValueError(f"{format_type(type)} always contains itself, so it has no finite value")


def _build_record(type: ClassType, ancestors: tuple[Type, ...]) -> Json:
    record = {
        name: None if field.when else build_fixture_value(field.type, ancestors) for name, field in type.fields.items()
    }
    for name, field in type.fields.items():
        if field.when and record.get(field.when[0]) == field.when[1]:
            record[name] = build_fixture_value(field.type, ancestors)
    return record
