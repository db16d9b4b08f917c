"""Value types. Values are plain JSON data, with times and durations as strings. Tags and fields here are hashed."""

from functools import cached_property
from typing import Any, Literal

from msgspec import Struct

type Json = Any


class Scalar(Struct, frozen=True, tag="scalar"):
    name: Literal["string", "int", "float", "bool", "time", "duration", "null", "any"]


STRING = Scalar("string")
INT = Scalar("int")
FLOAT = Scalar("float")
BOOL = Scalar("bool")
TIME = Scalar("time")
DURATION = Scalar("duration")
NULL = Scalar("null")
ANY = Scalar("any")  # A value whose type is known only at run time, such as a label.


class ListType(Struct, frozen=True, tag="list"):
    item: Type


class MapType(Struct, frozen=True, tag="map"):
    item: Type


class OptionalType(Struct, frozen=True, tag="optional"):
    inner: Type


class OmittableType(OptionalType, frozen=True, tag="omittable"):
    """A parameter or field with a default in Python. If it is absent it stays absent, so that the default applies."""

    def is_omitted(self, record: dict[str, Json], name: str) -> bool:
        return name not in record or (record[name] is None and not isinstance(self.inner, OptionalType))


class Choice(Struct, frozen=True, dict=True, tag="choice"):
    """One of a fixed set of values: a union of literals, an enum without payloads or an `AgentRef`."""

    values: tuple[str | int | bool, ...]
    kind: Literal["literal", "enum", "agent"] = "literal"
    name: str = ""

    @cached_property
    def members(self) -> frozenset[tuple[type, Json]]:
        """The `(type, value)` pair of each value. The type distinguishes 1 from True, which compare equal."""
        return frozenset((type(value), value) for value in self.values)

    def has_value(self, value: Json) -> bool:
        return isinstance(value, str | int) and (type(value), value) in self.members


class FieldType(Struct, frozen=True):
    type: Type
    when: tuple[str, str] | None = None  # `(discriminant, value)`: the field is required only when these are equal.


class ClassType:
    """A closed record type. Compared by identity; `fields` may be set after creation to allow recursive types."""

    __slots__ = ("__weakref__", "fields", "name")

    def __init__(self, name: str, fields: dict[str, FieldType] | None = None) -> None:
        self.name = name  # Empty for an inline `{ field type }`.
        self.fields = {} if fields is None else fields


class SumType:
    """An enum with payloads. Each value is an object whose `variant` key is a key of `variants`."""

    __slots__ = ("__weakref__", "name", "variants")

    def __init__(self, name: str, variants: dict[str, ClassType] | None = None) -> None:
        self.name = name
        self.variants = {} if variants is None else variants


type Type = Scalar | ListType | MapType | OptionalType | Choice | ClassType | SumType


def make_optional(type: Type) -> Type:
    return type if isinstance(type, OptionalType) or type in (NULL, ANY) else OptionalType(type)


def strip_optional(type: Type) -> Type:
    """Return the inner type if `type` is optional, else `type`."""
    return type.inner if isinstance(type, OptionalType) else type


def make_record_type(fields: dict[str, Type]) -> ClassType:
    return ClassType("", {name: FieldType(type) for name, type in fields.items()})


def get_variant_names(type: SumType) -> Choice:
    return Choice(tuple(type.variants), "enum", type.name)
