"""The imported functions of a Python program, bound to the requests and outcomes that stand for their calls."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from types import NoneType
from typing import Any

from whip.config.settings import Settings
from whip.decorators import Context
from whip.effects.frameworks.inspection import is_injected_type
from whip.errors import WhipError
from whip.history.effects import EffectRequest
from whip.loader.imports.importer import ModuleImporter
from whip.loader.tool_binding import BoundTool
from whip.program import spec
from whip.python_workflow.annotations import FunctionSignature, convert_json, describe_annotation, to_json
from whip.python_workflow.exceptions import encode_exception
from whip.python_workflow.values import ValueCodec
from whip.schema.types import ANY, Json, OmittableType, OptionalType, Type
from whip.schema.validation import InvalidValueError, check_size
from whip.scope import Arguments, ToolDeclaration

VALUE_SHAPE = "python"
"""The `shape` of a request whose function returns a value."""

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class WorkflowFunction(FunctionSignature):
    """The undecorated `function` of a workflow."""

    def __init__(self, function: Callable[..., Any]) -> None:
        original = inspect.unwrap(function)
        super().__init__(function, original)
        self.function = function
        self.name: str = function.__name__
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(original)
        if inspect.isgeneratorfunction(original) or inspect.isasyncgenfunction(original):
            raise WhipError(f"the workflow `{self.name}` yields", "return its result, and stream from a callback")
        if variadic := [name for name, parameter in self.parameters.items() if parameter.kind in _VARIADIC]:
            raise WhipError(f"the workflow `{self.name}` has the variadic parameter `{variadic[0]}`", "name each input")

    @cached_property
    def inputs(self) -> dict[str, spec.Input]:
        types = {name: describe_annotation(annotation) for name, annotation in self.annotations.items()}
        return {
            name: spec.Input(types[name] if parameter.default is parameter.empty else OmittableType(types[name]), name)
            for name, parameter in self.parameters.items()
        }

    def encode_input(self, arguments: Arguments) -> dict[str, Json]:
        """Return the input of a run for a call with `arguments`. Raise `WhipError` if it could not be rebuilt."""
        values, encoded = self.signature.bind(*arguments[0], **arguments[1]).arguments, {}
        for name, value in values.items():
            try:
                encoded[name] = to_json(value)
                if self.annotations[name] in (Any, list, dict) and encoded[name] != value:
                    raise InvalidValueError("it is not JSON data, so the parameter needs an annotation of its type")
                check_size(encoded)
            except InvalidValueError as error:
                raise WhipError(f"the input `{name}` of `{self.name}` cannot be recorded: {error.message}") from None
        return encoded

    def decode_input(self, encoded: dict[str, Json]) -> Arguments:
        """Return the arguments for the input `encoded`. Raise `InvalidValueError` if an annotation rejects it."""
        bound = self.signature.bind_partial()
        for name, declared in self.inputs.items():
            if isinstance(declared.type, OmittableType) and declared.type.is_omitted(encoded, name):
                continue
            if name not in encoded and not isinstance(declared.type, OptionalType):
                raise InvalidValueError("missing", (name,))
            try:
                bound.arguments[name] = convert_json(encoded.get(name), self.annotations[name])
            except InvalidValueError as error:
                raise error.prepend_path(name) from None
        bound.apply_defaults()
        return bound.args, bound.kwargs


class PythonTool(BoundTool):
    """A tool that a workflow's body calls with Python objects, and whose outcomes keep their Python types."""

    def __init__(
        self,
        declaration: ToolDeclaration,
        name: str,
        reference: str,
        location: spec.SourceLocation,
        codec: ValueCodec,
        importer: ModuleImporter,
        settings: Settings,
    ) -> None:
        self.declaration = declaration
        self.is_declared = True
        """False for a tool that was declared while the program ran, which another process cannot look up."""
        function, self._codec = declaration.function, codec
        original = inspect.unwrap(function)
        self._signature = signature = FunctionSignature(function, original)
        self.returns_awaitable = inspect.iscoroutinefunction(original)
        self.yields = inspect.isgeneratorfunction(original)
        self.yields_async = inspect.isasyncgenfunction(original)
        self.result_annotation = signature.returns
        self._context_names = {
            name
            for name, annotation in signature.annotations.items()
            if annotation in (Context, Context | None) or (name == "ctx" and annotation is Any)
        }
        self.injected |= {name for name, annotation in signature.annotations.items() if is_injected_type(annotation)}
        params: dict[str, Type] = dict.fromkeys(self._list_argument_names(), ANY)
        has_result = _may_return_value(original) if signature.returns is Any else signature.returns is not NoneType
        self.spec = spec.Tool(name, params, ANY if has_result else None, reference, location)
        super().__init__(self.spec, importer, settings, declaration)

    def _list_argument_names(self) -> list[str]:
        return [
            name
            for name, parameter in self._signature.parameters.items()
            if name not in self._context_names | self.injected and parameter.kind not in _VARIADIC
        ]

    def add_default_arguments(self, arguments: dict[str, Json]) -> dict[str, Json]:
        """Return `arguments` plus the JSON-encoded default of each tool parameter that it omits."""
        parameters = [self._signature.parameters[name] for name in self.spec.params if name not in arguments]
        defaults = {p.name: self._codec.encode_argument(p.default) for p in parameters if p.default is not p.empty}
        return arguments | defaults

    def bind_arguments(self, arguments: Arguments) -> inspect.BoundArguments:
        """Bind `arguments` as a call would, except that the caller may leave out the `whip.Context` parameter."""
        signature = self._signature.signature
        bound = signature.bind_partial(*arguments[0], **arguments[1])
        bound.apply_defaults()
        if missing := [name for name in signature.parameters if name not in (*bound.arguments, *self._context_names)]:
            raise TypeError(f"{self.name}() missing a required argument: {missing[0]!r}")
        return bound

    def build_request(self, bound: inspect.BoundArguments, objects: list[object]) -> EffectRequest:
        """Return the `tool.call` request for the arguments `bound`. Append to `objects` what JSON cannot represent."""
        args = {
            name: self._codec.encode_argument(_describe_receiver(value, objects) if name == "self" else value, objects)
            for name, value in self._get_named_arguments(bound).items()
            if not (self._is_context(name, value) or name in self.injected or is_injected_type(type(value)))
        }
        check_size(args)
        return EffectRequest("tool.call", self.name, args, shape=VALUE_SHAPE if self.spec.returns else "")

    def find_changed_argument(self, bound: inspect.BoundArguments, request: EffectRequest) -> str | None:
        """Return the name of an argument in `bound` whose data differs from that in its earlier `request`."""
        values = self._get_named_arguments(bound)
        for name, data in request.args.items():
            with suppress(InvalidValueError):
                if name == "self" or self._codec.encode_argument(values[name]) == data:
                    continue
            return name
        return None

    def _get_named_arguments(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        return bound.arguments

    def _is_context(self, name: str, value: object) -> bool:
        return name in self._context_names and (value is None or isinstance(value, Context))

    def is_portable(self, bound: inspect.BoundArguments) -> bool:
        """Return whether another process could rebuild the arguments `bound` from their request."""
        with suppress(InvalidValueError):
            return bound.arguments.keys() - self._context_names == self.spec.params.keys() and all(
                convert_json(self._codec.encode_argument(value), self._signature.annotations[name]) == value
                for name, value in bound.arguments.items()
                if not self._is_context(name, value)
            )
        return False

    def call_with(self, bound: inspect.BoundArguments, context: Context, *, stand_in: bool) -> Any:
        """Call the function, or its stand-in, with the caller's own objects."""
        values = bound.arguments | {n: context for n in self._context_names if bound.arguments.get(n) is None}
        call = inspect.BoundArguments(bound.signature, values)
        if not stand_in or self.stand_in is None:
            return self.function(*call.args, **call.kwargs)
        omitted = (self._context_names | self.injected) - inspect.signature(self.stand_in).parameters.keys()
        return self.stand_in(**{n: v for n, v in self._get_named_arguments(call).items() if n not in omitted})

    def encode_result(self, result: object, returns: Type | None) -> tuple[Json, Json]:
        try:
            data, types = self._codec.encode_value(result)
            check_size(data)
        except InvalidValueError as error:
            # The effect has happened, so it must not look failed. Only a replay of it is impossible.
            return None, ["unrecordable", error.message] if self.spec.returns else None
        return data, types

    def encode_error(self, error: BaseException) -> dict[str, Json]:
        return encode_exception(error, self._codec)


class FrameworkTool(PythonTool):
    """A tool that an agent framework calls with a model's arguments. A `**` parameter, as in MCP, takes any name."""

    def __init__(self, injected: frozenset[str], *args: Any) -> None:
        self.injected = injected
        super().__init__(*args)
        self.is_declared = False

    def _find_variadic_keyword(self) -> str | None:
        return next((name for name, p in self._signature.parameters.items() if p.kind is p.VAR_KEYWORD), None)

    def _list_argument_names(self) -> list[str]:
        names = super()._list_argument_names()
        if self._find_variadic_keyword():
            stand_in = self.declaration.stand_in
            parameters = inspect.signature(stand_in).parameters.values() if stand_in else ()
            names += [*(self.declaration.same_if or ()), *(p.name for p in parameters if p.kind not in _VARIADIC)]
        return names

    def _get_named_arguments(self, bound: inspect.BoundArguments) -> dict[str, Any]:
        arguments = dict(bound.arguments)
        extra: dict[str, Any] = arguments.pop(self._find_variadic_keyword() or "", {})
        return arguments | extra

    def get_compared_names(self, arguments: dict[str, Json]) -> tuple[str, ...] | None:
        """Return the argument names by which a request is matched with the recording, or None for all of them.

        All are compared if `arguments` lacks a name in `same_if`, because a misspelled name would match any request.
        """
        names = super().get_compared_names(arguments)
        return names if arguments.keys() >= set(names or ()) else None


def _describe_receiver(receiver: object, objects: list[object]) -> object:
    """Return the settings of a method's `receiver`. Its clients and caches differ from one process to the next."""
    attributes = getattr(receiver, "__dict__", {})
    settings = {k: value for k, value in attributes.items() if k[0] != "_" and isinstance(value, str | int | float)}
    objects.append(type(receiver) if hasattr(receiver, "__dict__") and len(settings) == len(attributes) else receiver)
    return settings


def _may_return_value(function: Callable[..., Any]) -> bool:
    """Return False if the source of the unannotated `function` has no `return` with a value and no `yield`."""
    try:
        body = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except OSError, TypeError, SyntaxError:
        return True
    return not isinstance(body, ast.FunctionDef | ast.AsyncFunctionDef) or any(
        isinstance(node, ast.Yield | ast.YieldFrom) or (isinstance(node, ast.Return) and node.value is not None)
        for node in ast.walk(body)
    )
