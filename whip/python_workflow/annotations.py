"""Converts between Python annotations, whip's value types and JSON data, for inputs and signals."""

import dataclasses
import sys
from annotationlib import Format
from collections import abc
from datetime import date, datetime, time
from enum import Enum
from inspect import Parameter, signature
from pathlib import PurePath
from types import NoneType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)
from uuid import UUID

import msgspec

from whip.loader.argument_conversion import resolve_annotation
from whip.loader.result_conversion import encode_object
from whip.schema import types as t
from whip.schema.validation import InvalidValueError, get_validator

_SCALARS: dict[object, t.Type] = {
    str: t.STRING,
    int: t.INT,
    float: t.FLOAT,
    bool: t.BOOL,
    None: t.NULL,
    NoneType: t.NULL,
    **dict.fromkeys((datetime, date, time, UUID), t.STRING),
}


class FunctionSignature:
    """A function's parameters with their evaluated annotations. One that is missing or unresolvable is `Any`."""

    def __init__(self, function: abc.Callable[..., Any], original: abc.Callable[..., Any]) -> None:
        """Annotations are evaluated in the globals of `original`, which is `function` without its decorators."""

        def evaluate_annotation(annotation: object) -> Any:
            return Any if annotation is Parameter.empty else resolve_annotation(original, annotation)

        self.signature = signature(function, annotation_format=Format.FORWARDREF)
        self.parameters = self.signature.parameters
        self.annotations = {name: evaluate_annotation(p.annotation) for name, p in self.parameters.items()}
        self.returns = evaluate_annotation(self.signature.return_annotation)


def describe_annotation(annotation: Any, enclosing: tuple[object, ...] = ()) -> t.Type:
    """Return the value type that comes closest to `annotation` without rejecting its values, which may be `ANY`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return t.ANY if annotation in enclosing else describe_annotation(annotation.__value__, (*enclosing, annotation))
    if origin is Annotated:
        return describe_annotation(arguments[0], enclosing)
    if origin is Literal:
        return t.Choice(arguments) if all(type(value) in (str, int, bool) for value in arguments) else t.ANY
    if origin is Union:
        members = [argument for argument in arguments if argument is not NoneType]
        inner = describe_annotation(members[0], enclosing) if len(members) == 1 else t.ANY
        return t.OptionalType(inner) if NoneType in arguments else inner
    if origin in (list, set, frozenset, abc.Sequence) or (origin is tuple and arguments[1:] == (...,)):
        return t.ListType(describe_annotation(arguments[0], enclosing) if arguments else t.ANY)
    if origin in (dict, abc.Mapping):
        return t.MapType(describe_annotation(arguments[1], enclosing) if arguments else t.ANY)
    if annotation is None or (isinstance(annotation, type) and annotation not in enclosing):
        return _SCALARS.get(annotation) or _describe_class(annotation, enclosing)
    return t.ANY


def _describe_class(cls: Any, enclosing: tuple[object, ...]) -> t.Type:
    if issubclass(cls, Enum):
        return describe_annotation(Literal[tuple(member.value for member in cls)])
    try:
        fields = _list_fields(cls)
    except NameError:  # An annotation names a type that only a type checker imports.
        return t.ANY
    if fields is None:
        return t.ANY
    described = {name: (describe_annotation(hint, (*enclosing, cls)), required) for name, hint, required in fields}
    return t.ClassType(
        cls.__name__,
        {
            name: t.FieldType(kind if required else t.OmittableType(kind))
            for name, (kind, required) in described.items()
        },
    )


def _list_fields(cls: Any) -> list[tuple[str, Any, bool]] | None:
    """Return the name, annotation and requiredness of each field, or None if `cls` is not a closed record."""
    if hasattr(cls, "model_fields"):
        fields = cls.model_fields.items()
        if cls.model_config.get("extra") == "allow" or cls.__pydantic_root_model__ or any(f.alias for _, f in fields):
            return None
        return [(name, field.annotation, field.is_required()) for name, field in fields]
    if issubclass(cls, msgspec.Struct):
        config = cls.__struct_config__
        struct_fields = [(field.encode_name, field.type, field.required) for field in msgspec.structs.fields(cls)]
        return None if config.tag or config.array_like else struct_fields
    if is_typeddict(cls):
        return [(name, hint, name in cls.__required_keys__) for name, hint in get_type_hints(cls).items()]
    if dataclasses.is_dataclass(cls):
        hints, missing = get_type_hints(cls), dataclasses.MISSING
        return [
            (field.name, hints[field.name], field.default is missing and field.default_factory is missing)
            for field in dataclasses.fields(cls)
        ]
    return None


def convert_json(data: t.Json, annotation: Any) -> Any:
    """Return `data` as a new value of the type `annotation`. Raise `InvalidValueError` if it is not one."""
    data = msgspec.json.decode(msgspec.json.encode(data))
    try:
        try:
            return msgspec.convert(data, annotation, dec_hook=_decode_object)
        except TypeError, NotImplementedError, NameError:  # msgspec has no rule for it, as for a union of classes.
            if pydantic := sys.modules.get("pydantic"):
                return pydantic.TypeAdapter(annotation).validate_python(data, by_name=True)
            raise
    except (ValueError, TypeError, NotImplementedError, NameError) as error:
        raise InvalidValueError(" ".join(str(error).split())) from None


def _decode_object(cls: Any, data: t.Json) -> Any:
    if hasattr(cls, "model_validate"):
        return cls.model_validate(data, by_name=True)
    if isinstance(cls, type) and issubclass(cls, PurePath):
        return cls(data)
    raise NotImplementedError(f"JSON cannot be converted to {getattr(cls, '__name__', cls)}")


def to_json(value: object) -> t.Json:
    """Return `value` in the form that `convert_json` reads. Raise `InvalidValueError` if it has none."""
    try:
        return get_validator(t.ANY)(msgspec.to_builtins(value, str_keys=True, enc_hook=encode_object))
    except (TypeError, RecursionError) as error:
        raise InvalidValueError(str(error)) from None
