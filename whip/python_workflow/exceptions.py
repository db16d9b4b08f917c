"""Records exceptions as JSON data, and rebuilds them so that they take the same `except` branch."""

import sys
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from whip.errors import describe_exception
from whip.python_workflow.values import ValueCodec
from whip.schema.types import Json
from whip.schema.validation import InvalidValueError

_SLOT_ATTRIBUTES = ("errno", "strerror", "filename", "filename2", "name", "value", "code")
"""Attributes that built-in exceptions keep outside `__dict__`."""
_SIMPLE_TYPES = (str, int, float, bool, type(None))


def encode_exception(error: BaseException, codec: ValueCodec) -> dict[str, Json]:
    """Return the classes, message, arguments and attributes of `error`."""
    attributes = {name: getattr(error, name, None) for name in _SLOT_ATTRIBUTES if hasattr(type(error), name)}
    attributes = {name: value for name, value in attributes.items() if value is not None} | vars(error)
    encoded: dict[str, Json] = {
        "classes": [codec.format_class_reference(cls) for cls in type(error).__mro__ if issubclass(cls, BaseException)],
        "message": codec.encode_argument(describe_exception(error)),
    }
    if isinstance(error, BaseExceptionGroup):
        return encoded | {"message": error.message, "group": [encode_exception(e, codec) for e in error.exceptions]}
    if hasattr(error, "from_exception_data"):  # pydantic's ValidationError keeps its state outside Python.
        details: Any = error
        return encoded | {"title": details.title, "errors": codec.encode_argument(details.errors(include_url=False))}
    return encoded | {
        "args": [_encode_attribute(argument, codec) for argument in error.args],
        "attributes": {name: _encode_attribute(value, codec) for name, value in attributes.items()},
    }


def _encode_attribute(value: object, codec: ValueCodec) -> list[Json]:
    """Encode `value`. Of an object that is not data, such as an HTTP response, keep the simple public attributes."""
    try:
        return list(codec.encode_value(value))
    except InvalidValueError:
        attributes = getattr(value, "__dict__", {}).items()
        simple = {name: item for name, item in attributes if type(item) in _SIMPLE_TYPES and name[:1] != "_"}
        return list(codec.encode_value(SimpleNamespace(**simple) if simple else codec.encode_argument(value)))


def decode_exception(encoded: dict[str, Json], codec: ValueCodec) -> BaseException:
    """Rebuild an exception without calling its `__init__`. A class that is gone is replaced by its nearest base."""
    if "group" in encoded:
        return BaseExceptionGroup(encoded["message"], [decode_exception(inner, codec) for inner in encoded["group"]])
    if "errors" in encoded:
        return _build_validation_error(codec.resolve_class(encoded["classes"][0]), encoded["title"], encoded["errors"])
    error = _create_exception(encoded["classes"], encoded["message"], codec)
    error.args = tuple(codec.decode_value(*argument) for argument in encoded["args"])
    for name, value in encoded["attributes"].items():
        with suppress(AttributeError):  # It is a read-only property.
            object.__setattr__(error, name, codec.decode_value(*value))
    if describe_exception(error) != encoded["message"]:
        # The message depends on state that was not recorded, and prompts often quote it.
        cls = type(error)
        with suppress(TypeError):
            namespace = {"__str__": lambda _: encoded["message"], "__module__": cls.__module__, "__slots__": ()}
            error.__class__ = type(cls.__name__, (cls,), namespace)
    return error


def _create_exception(references: list[str], message: str, codec: ValueCodec) -> BaseException:
    for reference in references:
        with suppress(InvalidValueError, TypeError):
            cls = codec.resolve_class(reference)
            base: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
            if isinstance(error := base.__new__(cls), BaseException):
                return error
    return Exception(message)


def _build_validation_error(cls: Any, title: str, errors: list[dict[str, Json]]) -> BaseException:
    def build_details(error: dict[str, Json]) -> dict[str, Any]:
        details = error | {"loc": tuple(error["loc"])}
        try:
            cls.from_exception_data(title, [details])
        except KeyError, TypeError:  # The application defined this type of error.
            return details | {"type": sys.modules["pydantic_core"].PydanticCustomError(error["type"], error["msg"])}
        return details

    built: BaseException = cls.from_exception_data(title, list(map(build_details, errors)))
    return built
