"""Converts Python values to JSON data and back without pickle, keeping their types and key order.

A value is recorded in two parts. The *data* is plain JSON, which judges and reports read. The *descriptor* names the
Python types in it, and is None if there are only JSON types:

    [sequence type, [descriptor, ...]]               one descriptor stands for all items if they are equal
    ["dict", {key: descriptor}, {key: [data, descriptor]}]      the last holds the keys that are not strings
    ["object", class reference, {field: descriptor}]
    ["subclass", class reference, descriptor]        an enum member, or an instance of a subclass of a built-in type
    [scalar type]
"""

import dataclasses
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from math import isfinite
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

import msgspec

from whip.history.ids import encode_canonical
from whip.schema.types import Json
from whip.schema.validation import MAX_DEPTH, MAX_INT, MIN_INT, InvalidValueError

type Encoded = tuple[Json, Json]
"""The data and the descriptor of a value."""

type _Objects = list[object] | None
"""Collects what the data of an argument leaves out. None means that a value must be recorded completely."""

_SEQUENCES: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_SCALARS: dict[str, type] = {
    kind.__name__: kind for kind in (bytes, bytearray, datetime, date, time, timedelta, Decimal, UUID)
}
_PARSERS: dict[str, Callable[[str], object]] = {"int": int, "float": float, "Path": Path}
_BASES = (str, int, float, OrderedDict, dict, list, tuple, set)


class ValueCodec:
    """Encodes and decodes the values of one program.

    Classes of `main_module` are recorded without a module name, so a recording also fits a copy of that file.
    `load_module` imports any other module by name.
    """

    def __init__(self, main_module: ModuleType, load_module: Callable[[str], ModuleType]) -> None:
        self.main_module = main_module
        self._load_module = load_module

    def encode_value(self, value: object) -> Encoded:
        """Return the data and descriptor of `value`. Raise `InvalidValueError` if it could not be rebuilt from them."""
        return self._encode(value, 0, objects=None)

    def encode_argument(self, value: object, objects: list[object] | None = None) -> Json:
        """Return JSON data that identifies the argument `value`. An object that is not data is described by name.

        `objects` receives what the data leaves out: those objects, and the classes of all other instances.
        """
        return self._encode(value, 0, objects=[] if objects is None else objects)[0]

    def format_class_reference(self, cls: type) -> str:
        namespace = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        is_main = cls.__module__ == self.main_module.__name__
        return f"{'' if is_main else namespace.get('__whip_name__', cls.__module__)}:{cls.__qualname__}"

    def resolve_class(self, reference: str) -> type[Any]:
        """Return the class that `reference` names. Raise `InvalidValueError` if there is none."""
        module_name, _, qualified_name = reference.partition(":")
        try:
            module = self._load_module(module_name) if module_name else self.main_module
            cls = reduce(getattr, qualified_name.partition("[")[0].split("."), module)
        except ImportError, AttributeError:
            cls = None
        if not isinstance(cls, type):
            raise InvalidValueError(f"the class `{reference.lstrip(':')}` cannot be imported")
        return cls

    def _encode(self, value: Any, depth: int, *, objects: _Objects) -> Encoded:
        cls = type(value)
        if value is None or cls is bool:
            return value, None
        if cls is str:
            return value if value.isascii() else value.encode(errors="replace").decode(), None
        if cls is int or cls is float:
            is_json = MIN_INT <= value <= MAX_INT if cls is int else isfinite(value)
            return (value, None) if is_json else (repr(value), [cls.__name__])
        if depth >= MAX_DEPTH:
            raise InvalidValueError(f"the value contains itself, or nests more than {MAX_DEPTH} levels deep")
        if cls is dict:
            return self._encode_mapping(value, depth, objects=objects)
        if _SEQUENCES.get(cls.__name__) is cls:
            return self._encode_sequence(value, depth, objects=objects)
        for name, scalar in _SCALARS.items():
            if isinstance(value, scalar):
                return msgspec.to_builtins(value) if cls is scalar else str(value), [name]
        if isinstance(value, PurePath):
            return str(value), ["Path"]
        return self._encode_instance(value, depth, objects=objects)

    def _encode_sequence(self, sequence: Any, depth: int, *, objects: _Objects) -> Encoded:
        items = [self._encode(item, depth + 1, objects=objects) for item in sequence]
        if isinstance(sequence, set | frozenset):  # Their iteration order depends on the process's hash seed.
            items.sort(key=encode_canonical)
        data, descriptors = [item[0] for item in items], [item[1] for item in items]
        if all(descriptor == descriptors[0] for descriptor in descriptors):
            descriptors = descriptors[:1]
        is_json = type(sequence) is list and not any(descriptors)
        return data, None if is_json else [type(sequence).__name__, descriptors]

    def _encode_mapping(
        self, mapping: Mapping[Any, Any], depth: int, *, objects: _Objects
    ) -> tuple[Json, list[Json] | None]:
        data, descriptors, keys = {}, {}, {}
        for key, item in mapping.items():
            name = key
            if type(key) is not str:
                encoded_key = self._encode(key, depth + 1, objects=objects)
                name = encoded_key[0] if isinstance(encoded_key[0], str) else encode_canonical(encoded_key[0]).decode()
                while name in data or (name != key and name in mapping):
                    name += "'"
                keys[name] = list(encoded_key)
            try:
                data[name], descriptor = self._encode(item, depth + 1, objects=objects)
            except InvalidValueError as error:
                raise error.prepend_path(name) if len(error.path) < 8 else error from None
            if descriptor:
                descriptors[name] = descriptor
        return data, ["dict", descriptors, keys] if descriptors or keys else None

    def _encode_instance(self, value: Any, depth: int, *, objects: _Objects) -> Encoded:
        cls = type(value)
        reference = self.format_class_reference(cls)
        fields = None if isinstance(value, Enum) else get_record_fields(value)
        if objects is not None:
            objects.append(cls)
        elif "<locals>" in reference and not isinstance(value, Iterator):
            raise InvalidValueError(f"the class `{cls.__name__}` is defined in a function; define it at module level")
        if fields is not None:
            data, descriptor = self._encode_mapping(fields, depth, objects=objects)
            return data, ["object", reference, descriptor[1] if descriptor else {}]
        if isinstance(value, Enum):
            content = value.value
        elif hasattr(value, "tolist") and cls.__module__ == "numpy":
            return self._encode(value.tolist(), depth + 1, objects=objects)[0], ["numpy", str(value.dtype)]
        elif base := next((base for base in _BASES if isinstance(value, base)), None):
            content = str.__str__(value) if base is str else dict(value) if base is OrderedDict else base(value)
        elif objects is None:
            raise InvalidValueError(f"a {cls.__name__} is not plain data, a dataclass, a Struct or a pydantic model")
        else:
            objects.append(value)
            return _describe_opaque(value), None
        data, descriptor = self._encode(content, depth + 1, objects=objects)
        return data, ["subclass", reference, descriptor]

    def decode_value(self, data: Json, descriptor: Json) -> Any:
        """Rebuild a value as a new object. Raise `InvalidValueError` if `data` does not fit the current classes."""
        match descriptor:
            case None:
                return msgspec.json.decode(msgspec.json.encode(data)) if isinstance(data, dict | list) else data
            case ["dict", descriptors, keys]:
                items = self._decode_fields(data, descriptors).items()
                return {self.decode_value(*keys[name]) if name in keys else name: item for name, item in items}
            case ["object", reference, descriptors]:
                return _build_instance(self.resolve_class(reference), self._decode_fields(data, descriptors))
            case ["subclass", reference, inner]:
                return _build_subclass(self.resolve_class(reference), self.decode_value(data, inner))
            case ["unrecordable", reason]:
                raise InvalidValueError(reason)
            case ["numpy", dtype]:
                return self._load_module("numpy").array(data, dtype)[()]
            case [name, descriptors]:
                descriptors = descriptors * len(data) if len(descriptors) == 1 else descriptors
                return _SEQUENCES[name](map(self.decode_value, data, descriptors, strict=True))
            case [name] if name in _PARSERS:
                return _PARSERS[name](data)
        return msgspec.convert(data, _SCALARS[descriptor[0]])

    def _decode_fields(self, data: dict[str, Json], descriptors: dict[str, Json]) -> dict[str, Any]:
        fields = {}
        for name, item in data.items():
            try:
                fields[name] = self.decode_value(item, descriptors.get(name))
            except InvalidValueError as error:
                raise error.prepend_path(name) from None
        return fields


def get_record_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of `value` if it is a record, or else None."""
    if hasattr(type(value), "model_fields"):
        return dict(value)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if isinstance(value, tuple):
        return value._asdict() if hasattr(value, "_asdict") else None
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in value.__attrs_attrs__}
    is_project_class = "__whip_name__" in getattr(sys.modules.get(type(value).__module__), "__dict__", ())
    if (is_project_class or type(value) is SimpleNamespace) and not isinstance(value, (*_BASES, type)):
        return getattr(value, "__dict__", None)
    return None


def _describe_opaque(value: object) -> str:
    """Return a description of `value` that is the same in every process."""
    if isinstance(value, type) or hasattr(value, "__code__"):
        return f"<{getattr(value, '__qualname__', '')}>"
    text = repr(value)
    return f"<{type(value).__qualname__}>" if "0x" in text else text


def _build_instance(cls: type[Any], fields: dict[str, Any]) -> Any:
    """Return an instance of `cls` with `fields`. Validators and `__post_init__` do not run again."""
    if hasattr(cls, "model_fields"):
        _require_fields(cls, fields, [name for name, field in cls.model_fields.items() if field.is_required()])
        return cls.model_construct(**fields)
    if issubclass(cls, msgspec.Struct):
        _require_fields(cls, fields, [field.name for field in msgspec.structs.fields(cls) if field.required])
        return cls(**{name: fields[name] for name in cls.__struct_fields__ if name in fields})
    if issubclass(cls, tuple):
        names, defaults = vars(cls).get("_fields", fields), vars(cls).get("_field_defaults", {})
        _require_fields(cls, fields, [name for name in names if name not in defaults])
        return tuple.__new__(cls, [(defaults | fields)[name] for name in names])
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name not in fields and field.default_factory is not dataclasses.MISSING:
            fields[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            fields.setdefault(field.name, field.default)
        _require_fields(cls, fields, [field.name])
    instance = SimpleNamespace() if cls is SimpleNamespace else object.__new__(cls)
    for name, value in fields.items():
        if hasattr(instance, "__dict__") or hasattr(cls, name):
            object.__setattr__(instance, name, value)
    return instance


def _require_fields(cls: type, fields: Mapping[str, Any], required: list[str]) -> None:
    for name in required:
        if name not in fields:
            raise InvalidValueError(f"`{cls.__name__}` requires this field, and the recording lacks it", (name,))


def _build_subclass(cls: type[Any], content: Any) -> Any:
    if issubclass(cls, Enum):
        try:
            return cls(content)
        except ValueError:
            raise InvalidValueError(f"{content!r} is not a member of `{cls.__name__}`") from None
    base: Any = next((base for base in _BASES if issubclass(cls, base)), None)
    if base is None:
        raise InvalidValueError(f"`{cls.__name__}` is not a subclass of {type(content).__name__}")
    instance = base.__new__(cls, content)
    if base in (OrderedDict, dict, list, set):
        base.__init__(instance, content)
    return instance
