"""Imports the Python function of a tool declaration and validates its signature against the declaration."""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH113

import inspect
import os
from annotationlib import Format
from collections.abc import Callable
from types import ModuleType
from typing import Any

from whip.config.redaction import redact_text
from whip.config.settings import Settings
from whip.decorators import Context
from whip.errors import WhipError, describe_exception, suggest_name
from whip.loader.argument_conversion import build_converter, resolve_annotation
from whip.loader.dependencies.file_hashes import hash_text
from whip.loader.dependencies.read_tracking import TRACKER_GLOBAL
from whip.loader.imports.importer import ModuleImporter
from whip.loader.result_conversion import convert_result
from whip.program.spec import Tool
from whip.schema.types import Json, Type
from whip.scope import TOOL_ATTRIBUTE, ToolDeclaration

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)


class BoundFunction:
    """A Python function wrapped to accept the JSON arguments of a tool declaration."""

    def __init__(self, function: Callable[..., Any], declaration: Tool, label: str, injected: frozenset[str]) -> None:
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        try:
            parameters = list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())
        except TypeError, ValueError:  # Some C functions have no signature.
            parameters = [_Parameter(name, _Parameter.POSITIONAL_ONLY) for name in declaration.params]
        original = inspect.unwrap(function)
        named_parameters = {parameter.name: parameter for parameter in parameters if parameter.kind not in _VARIADIC}
        annotations = {
            name: Any if parameter.annotation is parameter.empty else resolve_annotation(original, parameter.annotation)
            for name, parameter in named_parameters.items()
        }
        undeclared = [name for name in named_parameters if name not in declaration.params and name not in injected]
        self._context_parameter: str | None = next(
            (n for n in undeclared if n == "ctx" or annotations[n] in (Context, Context | None)), None
        )
        missing = [
            name
            for name in undeclared
            if name != self._context_parameter and named_parameters[name].default is _Parameter.empty
        ]
        accepts_kwargs = any(parameter.kind is _Parameter.VAR_KEYWORD for parameter in parameters)
        _check_parameter_names(
            label,
            [name for name in declaration.params if name not in named_parameters and not accepts_kwargs],
            missing,
            undeclared,
        )
        self._positional_defaults = {
            name: parameter.default
            for name, parameter in named_parameters.items()
            if parameter.kind is parameter.POSITIONAL_ONLY
        }
        converters = {
            name: build_converter(annotations.get(name, Any), type) for name, type in declaration.params.items()
        }
        self._converters = {name: convert for name, convert in converters.items() if convert is not None}

    def __call__(self, arguments: dict[str, Json], context: Context) -> Any:
        kwargs = dict(arguments)
        for name, convert in self._converters.items():
            try:
                kwargs[name] = convert(kwargs.get(name))
            except ValueError as error:
                raise TypeError(f"argument `{name}` does not match its annotation: {error}") from None
        if self._context_parameter:
            kwargs[self._context_parameter] = context
        if not self._positional_defaults:
            return self.function(**kwargs)
        positional = [kwargs.pop(name, default) for name, default in self._positional_defaults.items()]
        return self.function(*positional, **kwargs)


def _check_parameter_names(label: str, unknown: list[str], missing: list[str], undeclared: list[str]) -> None:
    if unknown:
        hint = suggest_name(unknown[0], undeclared) or (f"it takes `{'`, `'.join(undeclared)}`" if undeclared else None)
        raise WhipError(f"{label} has no parameter `{unknown[0]}`", hint or "arguments are passed by name")
    if missing:
        hint = "add it to the declaration, or give it a default"
        raise WhipError(f"{label} needs `{missing[0]}`, which is missing from the declaration", hint)


class BoundTool:
    """A tool declaration together with its Python function and its `@whip.tool` options."""

    injected: frozenset[str] = frozenset()
    """The parameters that an agent framework supplies."""

    def __init__(
        self, declaration: Tool, importer: ModuleImporter, settings: Settings, options: ToolDeclaration | None = None
    ) -> None:
        """Bind `declaration` to `options.function`, or without `options` to the function that the declaration names."""
        self.name = declaration.name
        self.reference = declaration.python
        self.importer = importer
        self.settings = settings
        self.function: Callable[..., Any] = (
            options.function if options else import_object(declaration.python, importer, settings)
        )
        options = options or getattr(self.function, TOOL_ATTRIBUTE, None)
        if not isinstance(options, ToolDeclaration):
            hint = "put @whip.tool above it, or @whip.tool(repeatable=True) if it only reads or computes"
            raise WhipError(f"`{declaration.python}` is not decorated with @whip.tool", hint)
        _, self.repeatable, self.idempotent, self.same_if, self.stand_in = options
        for name in self.same_if or ():
            if name not in declaration.params:
                suggestion = suggest_name(str(name), list(declaration.params))
                raise WhipError(f"`same_if` names `{name}`, which is not a parameter of this tool", suggestion)
        self.bound_function = BoundFunction(self.function, declaration, f"`{declaration.python}`", self.injected)
        self.bound_stand_in = (
            BoundFunction(self.stand_in, declaration, "its `stand_in`", self.injected) if self.stand_in else None
        )
        self.is_async = self.bound_function.is_async
        self.description_hash = hash_text(self.description)
        importer.snapshot.files.descriptions[self.reference] = self.description_hash

    @property
    def description(self) -> str:
        """The function's docstring, which agents receive as the tool's description."""
        return inspect.getdoc(self.function) or ""

    def get_compared_names(self, arguments: dict[str, Json]) -> tuple[str, ...] | None:
        """Return the names of the arguments that must be equal for a held call to match a recorded one.

        None means all.
        """
        return None if self.repeatable else self.same_if

    def encode_result(self, result: object, returns: Type | None) -> tuple[Json, Json]:
        """Return the tool's `result` as JSON (None if `returns` declares no type), and its Python type information.

        These are the `value` and `types` of the outcome. This class records no type information.
        """
        # Without a type the result is unused, so an invalid one must not fail a completed effect.
        return None if returns is None else convert_result(result), None

    def encode_error(self, error: BaseException) -> dict[str, Json]:
        """Return extra data about `error` to log as the failure's `fields`. This class records none."""
        return {}


def import_object(reference: str, importer: ModuleImporter, settings: Settings) -> Any:
    """Import and return the object that `reference` ("module:name") names."""
    name, _, attributes = reference.partition(":")
    if name.endswith(".py") or not all(part.isidentifier() for part in (*name.split("."), *attributes.split("."))):
        suggestion = f"{name.removesuffix('.py').replace('/', '.')}:{attributes or 'function'}"
        raise WhipError(
            f'"{reference}" does not name a Python function', f'write "module:function", as in "{suggestion}"'
        )
    target: Any = import_module(name, importer, settings)
    for attribute in attributes.split("."):
        if not hasattr(target, attribute):
            hint = suggest_name(attribute, [member for member in dir(target) if not member.startswith("_")])
            raise WhipError(f"`{name}` has no `{attributes}`", hint)
        target = getattr(target, attribute)
    return target


def import_module(name: str, importer: ModuleImporter, settings: Settings) -> ModuleType:
    """Import the module `name`. Raise `WhipError` with the line at fault if that fails."""
    try:
        return importer.import_module(name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise _build_missing_module_error(name, importer) from None
        reason = redact_text(describe_error(error, importer), settings)
        starts_loop = isinstance(error, RuntimeError) and "running" in reason and "event loop" in reason
        hint = 'move the call under `if __name__ == "__main__":`' if starts_loop else None
        raise WhipError(f"importing `{name}` failed: {reason}", hint) from error


def _build_missing_module_error(name: str, importer: ModuleImporter) -> WhipError:
    search_paths = importer.finder.search_paths
    candidates = [
        entry[:-3]
        for directory in search_paths
        for entry in importer.snapshot.files.list_directory(directory)
        if entry.endswith(".py")
    ]
    hint = f"whip looks for {name.replace('.', '/')}.py in {' and '.join(search_paths)}, then among installed packages"
    return WhipError(f"there is no Python module `{name}`", suggest_name(name, candidates) or hint)


def describe_error(error: BaseException, importer: ModuleImporter) -> str:
    """Format `error`, prefixed with the file and line of the innermost project frame in its traceback."""
    if isinstance(error, SyntaxError) and error.filename and os.path.isfile(error.filename):
        return (
            f"{os.path.relpath(error.filename, importer.snapshot.files.root)}:{error.lineno}: SyntaxError: {error.msg}"
        )
    location, traceback = "", error.__traceback__
    while traceback is not None:
        if TRACKER_GLOBAL in traceback.tb_frame.f_globals:
            file = os.path.relpath(traceback.tb_frame.f_code.co_filename, importer.snapshot.files.root)
            location = f"{file}:{traceback.tb_lineno}: "
        traceback = traceback.tb_next
    return f"{location}{type(error).__name__}: {describe_exception(error)}".removesuffix(": ")
