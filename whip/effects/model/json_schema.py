"""Converts declared types to JSON Schema, and parses a model's text as a value of a declared type.

Constrained decoding requires an object at the root and fixed keys in every object. Answers therefore use a wire form:
any other root is wrapped as `{"value": …}`, and a map is a list of `{"key", "value"}`. The parser also accepts the
declared (plain) form, since many servers do not enforce the schema.
"""

import re
from contextlib import suppress
from functools import lru_cache

import msgspec
from msgspec import Struct

from whip.effects.model.reasoning import strip_code_fence
from whip.schema.types import Choice, ClassType, Json, ListType, MapType, OptionalType, Scalar, SumType, Type
from whip.schema.validation import MAX_DEPTH, InvalidValueError, get_validator, render_value

_MAX_INLINED_FIELDS = 5000
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}
_SCALARS: dict[str, Json] = {
    "string": {"type": "string"},
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "null": {"type": "null"},
    "any": {},
    "time": {"type": "string", "format": "date-time"},
    "duration": {"type": "string", "pattern": "^[0-9]{1,9}(ms|s|m|h|d)$"},
}


class AnswerSchema(Struct, frozen=True):
    """The JSON Schema of an answer, with the counts that decide whether an API can enforce it."""

    name: str
    schema: Json
    prompt_notation: (
        str  # A compact notation for prompts. A small model that is shown JSON Schema answers with a copy of it.
    )
    terms: frozenset[str]  # The field names and string choices.
    is_plain: bool  # The wire form equals the declared form.
    is_open: bool  # Some part may be any JSON.
    has_references: bool
    field_count: int
    union_count: int
    choice_count: int
    depth: int
    character_count: int  # Of all field names, definition names and string choices.
    enum_sizes: list[tuple[int, int]]  # The value count and the total length of each string enum.


@lru_cache(maxsize=1024)
def build_answer_schema(type: Type) -> AnswerSchema:
    builder = _SchemaBuilder(wire=True)
    wrapped = not isinstance(type, ClassType)
    schema = builder.build_root(
        builder.build_object({"value": builder.build_schema(type, (), 1)})
        if wrapped
        else builder.build_schema(type, (), 0)
    )
    name = re.sub(r"[^A-Za-z0-9_-]", "_", getattr(type, "name", ""))[:64] or "answer"
    definitions = [f"where {defined} is {_format_notation(part)}" for defined, part in builder.definitions.items()]
    notation = "\n".join([_format_notation(schema), *definitions])
    is_plain = not wrapped and not builder.map_count
    counts = (builder.field_count, builder.union_count, builder.choice_count, builder.depth)
    sizes = (builder.character_count + sum(map(len, builder.definitions)), builder.enum_sizes)
    return AnswerSchema(
        name, schema, notation, frozenset(builder.terms), is_plain, builder.is_open, bool(definitions), *counts, *sizes
    )


def build_parameters_schema(params: dict[str, Type]) -> Json:
    """Return the JSON Schema of a tool's `params`.

    It describes whip's own JSON form of each type, since tool arguments, unlike answers, are validated unconverted.
    """
    builder = _SchemaBuilder(wire=False)
    optional = {name for name, type in params.items() if isinstance(type, OptionalType)}
    return builder.build_root(
        builder.build_object({name: builder.build_schema(type, (), 1) for name, type in params.items()}, optional)
    )


class _SchemaBuilder:
    """Builds JSON Schema in field order. Types are inlined where possible, because local servers mishandle `$ref`."""

    def __init__(self, *, wire: bool) -> None:
        self.wire = wire
        self.is_open = False
        self.field_count = self.union_count = self.choice_count = self.map_count = self.depth = 0
        self.character_count = 0
        self.enum_sizes: list[tuple[int, int]] = []
        self.terms: set[str] = set()
        self.definitions: dict[str, Json] = {}
        self._names: dict[Type, str] = {}

    def build_root(self, schema: Json) -> Json:
        return {**schema, "$defs": self.definitions} if self.definitions else schema

    def build_object(self, properties: dict[str, Json], optional: set[str] | None = None) -> Json:
        self.field_count += len(properties)
        self.character_count += sum(map(len, properties))
        self.terms.update(properties)
        required = [name for name in properties if self.wire or name not in (optional or ())]
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    def build_schema(self, type: Type, ancestors: tuple[Type, ...], depth: int) -> Json:
        self.depth = max(self.depth, depth)
        match type:
            case Scalar(name):
                self.is_open |= name == "any"
                return _SCALARS[name]
            case Choice(values):
                return self._build_choice(values)
            case OptionalType(inner):
                return self._build_union([self.build_schema(inner, ancestors, depth), _SCALARS["null"]])
            case ListType(item):
                return {"type": "array", "items": self.build_schema(item, ancestors, depth + 1)}
            case MapType(item) if self.wire:
                self.map_count += 1
                entry = {"key": _SCALARS["string"], "value": self.build_schema(item, ancestors, depth + 2)}
                return {"type": "array", "items": self.build_object(entry)}
            case MapType(item):
                return {"type": "object", "additionalProperties": self.build_schema(item, ancestors, depth + 1)}
        if type in ancestors or type in self._names or self.field_count > _MAX_INLINED_FIELDS:
            return self._build_reference(type)
        return self._build_declared(type, (*ancestors, type), depth)

    def _build_declared(self, type: ClassType | SumType, ancestors: tuple[Type, ...], depth: int) -> Json:
        if isinstance(type, ClassType):
            return self._build_record(type, {}, ancestors, depth)
        tags = {name: {"variant": self._build_choice((name,))} for name in type.variants}
        return self._build_union(
            [self._build_record(type.variants[name], tag, ancestors, depth) for name, tag in tags.items()]
        )

    def _build_record(self, type: ClassType, tag: dict[str, Json], ancestors: tuple[Type, ...], depth: int) -> Json:
        properties, optional = dict(tag), set()
        for name, field in type.fields.items():
            conditional = field.when and not isinstance(field.type, OptionalType)
            field_type = OptionalType(field.type) if conditional else field.type
            properties[name] = self.build_schema(field_type, ancestors, depth + 1)
            if field.when:
                note = f'required when {field.when[0]} is "{field.when[1]}", otherwise null'
                properties[name] = {**properties[name], "description": note}
            if isinstance(field_type, OptionalType):
                optional.add(name)
        return self.build_object(properties, optional)

    def _build_reference(self, type: ClassType | SumType) -> Json:
        if type not in self._names:
            name = self._names[type] = f"{re.sub(r'[^A-Za-z0-9]', '', type.name)}{len(self._names) + 1}"
            self.definitions[name] = self._build_declared(type, (type,), 0)
        return {"$ref": f"#/$defs/{self._names[type]}"}

    def _build_choice(self, values: tuple[str | int | bool, ...]) -> Json:
        self.choice_count += len(values)
        strings = [value for value in values if isinstance(value, str)]
        length = sum(map(len, strings))
        self.terms.update(strings)
        self.character_count += length
        self.enum_sizes.append((len(strings), length))
        kinds = dict.fromkeys(map(type, values))
        return self._build_union([{"type": _JSON_TYPES[k], "enum": [v for v in values if type(v) is k]} for k in kinds])

    def _build_union(self, options: list[Json]) -> Json:
        if len(options) == 1:
            return options[0]
        self.union_count += 1
        return {"anyOf": [member for option in options for member in option.get("anyOf", [option])]}


def _format_notation(schema: Json) -> str:
    match schema:
        case {"description": note, **rest}:
            return f"{_format_notation(rest)} ({note})"
        case {"$ref": reference}:
            return str(reference.rpartition("/")[2])
        case {"anyOf": options}:
            return " | ".join(map(_format_notation, options))
        case {"enum": values}:
            return " | ".join(render_value([value])[1:-1] for value in values)
        case {"properties": fields}:
            return "{" + ", ".join(f'"{name}": {_format_notation(field)}' for name, field in fields.items()) + "}"
        case {"items": item}:
            return f"[{_format_notation(item)}, ...]"
        case {"format": "date-time"}:
            return 'a time such as "2027-01-31T09:00:00Z"'
        case {"pattern": _}:
            return 'a duration such as "30s", "10m", "24h" or "7d"'
    return str(schema.get("type", "any JSON"))


def parse_answer(text: str, type: Type) -> Json:
    """Parse `text` as a normalized value of `type`, or raise `InvalidValue`."""
    data = _decode_answer(text, type)
    validate = get_validator(type)
    if isinstance(type, ClassType) or not (isinstance(data, dict) and data.keys() == {"value"}):
        return validate(_convert_from_wire(data, type, 0))
    try:
        return validate(_convert_from_wire(data["value"], type, 0))
    except InvalidValueError:
        with suppress(InvalidValueError):
            return validate(
                _convert_from_wire(data, type, 0)
            )  # `data` is not wrapped: "value" is a key of the map itself.
        raise


def _decode_answer(text: str, type: Type) -> Json:
    text = strip_code_fence(text)
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        if isinstance(type, Choice):
            return text  # An unquoted choice, which the validator checks.
        raise InvalidValueError(f"it is not JSON ({str(error).removeprefix('JSON is malformed: ')})") from None


def _convert_from_wire(data: Json, type: Type, depth: int) -> Json:
    """Convert `data` from the wire form of `type` to the plain form. Mismatches are left for the validator."""
    if depth > MAX_DEPTH:
        return data
    match type, data:
        case OptionalType(inner), _:
            return _convert_from_wire(data, inner, depth)
        case Choice(values), str():
            return _restore_case(data, values)
        case ListType(item), list():
            return [_convert_from_wire(element, item, depth + 1) for element in data]
        case MapType(), list() if all(map(_is_entry, data)):
            return _convert_from_wire(_convert_entries_to_map(data), type, depth)
        case MapType(item), dict():
            return {key: _convert_from_wire(element, item, depth + 1) for key, element in data.items()}
        case ClassType(fields=fields), dict():
            return {k: _convert_from_wire(v, fields[k].type, depth + 1) if k in fields else v for k, v in data.items()}
        case SumType(variants=variants), {"variant": str(variant)}:
            variant = _restore_case(variant, tuple(variants))
            return (
                _convert_from_wire({**data, "variant": variant}, variants[variant], depth)
                if variant in variants
                else data
            )
    return data


def _is_entry(data: Json) -> bool:
    return isinstance(data, dict) and data.keys() == {"key", "value"} and isinstance(data["key"], str)


def _convert_entries_to_map(entries: list[Json]) -> Json:
    mapping: dict[str, Json] = {}
    for entry in entries:
        if mapping.setdefault(entry["key"], entry["value"]) != entry["value"]:
            raise InvalidValueError("a map gives this key two values", (entry["key"],))
    return mapping


def _restore_case(word: str, choices: tuple[str | int | bool, ...]) -> str:
    """Return the one choice that equals `word` ignoring case, else `word`. Anthropic can change an enum's case."""
    if word in choices:
        return word
    matches = [choice for choice in choices if isinstance(choice, str) and choice.casefold() == word.casefold()]
    return matches[0] if len(matches) == 1 else word
