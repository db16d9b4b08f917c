"""Inspects the functions that agent frameworks are given as tools, without importing a framework."""

import ast
import inspect
import textwrap
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from types import CodeType, FunctionType
from typing import Annotated, Any, Union, get_args, get_origin

from whip.scope import TOOL_ATTRIBUTE

_AGENT_CLASSES = frozenset({("pydantic_ai", "AbstractAgent"), ("agents", "Agent"), ("langgraph", "Pregel")})
_INJECTED_CLASSES = frozenset(
    {
        ("pydantic_ai", "RunContext"),
        ("agents", "RunContextWrapper"),
        *(("langgraph", name) for name in ("ToolRuntime", "Runtime")),
        *(("langchain_core", name) for name in ("RunnableConfig", "InjectedToolArg", "BaseRunManager")),
    }
)
_CONTROL_FLOW_MODULES = ("langchain.agents.middleware.todo", "langchain.agents.middleware.tool_search")
"""Their tools only update the agent's state."""
_RUN_METHODS = frozenset(
    {"run", "run_sync", "run_stream", "run_streamed", "iter", "invoke", "ainvoke", "stream", "astream"}
)
_READING_METHODS = frozenset(
    {"dumps", "format", "get", "get_output", "items", "join", "keys", "loads", "lower", "model_dump", "model_dump_json"}
    | {"final_output_as", "replace", "split", "startswith", "strip", "text", "upper", "values"}
)
_PURE_BUILTINS = frozenset(
    {"bool", "dict", "enumerate", "float", "int", "isinstance", "len", "list", "max", "min", "next", "range"}
    | {"reversed", "sorted", "str", "sum", "tuple", "zip"}
)


def list_base_classes(cls: type) -> set[tuple[str, str]]:
    """Return the top-level package and the name of `cls` and of each of its bases."""
    return {(str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__}


def is_injected_type(annotation: Any) -> bool:
    """Return whether a framework, and not the model, supplies a parameter with `annotation`."""
    origin = get_origin(annotation)
    if origin in (Annotated, Union):
        return any(map(is_injected_type, get_args(annotation)))
    cls = origin or annotation
    return not _INJECTED_CLASSES.isdisjoint(list_base_classes(cls if isinstance(cls, type) else type(cls)))


def list_parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters)


def get_first_parameter(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(list_parameters(function)[:1])


def is_control_flow(function: Callable[..., Any]) -> bool:
    """Return whether the tool `function` does nothing but run another agent or hand off to one, judging by its code."""
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return False
    return function.__module__ in _CONTROL_FLOW_MODULES or (
        (_hands_off(function.__code__) or _runs_agent(function)) and _has_only_pure_calls(function)
    )


def _has_only_pure_calls(function: FunctionType) -> bool:
    """Return whether `function` calls only agents, built-ins, constructors of data and methods that read a value."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except OSError, SyntaxError:
        return False
    statements = getattr(definition, "body", [definition])
    callees = (node.func for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    return all(
        callee.attr in _RUN_METHODS | _READING_METHODS
        if isinstance(callee, ast.Attribute)
        else isinstance(callee, ast.Name) and _is_pure_function(callee.id, function.__globals__.get(callee.id))
        for callee in callees
    )


def _is_pure_function(name: str, value: object) -> bool:
    if value is None:
        return name in _PURE_BUILTINS
    is_data_class = isinstance(value, type) and (is_dataclass(value) or hasattr(value, "model_fields"))
    return is_data_class or hasattr(value, TOOL_ATTRIBUTE)  # A declared tool is an effect of its own.


def _hands_off(code: CodeType) -> bool:
    return "Command" in code.co_names and any(isinstance(names, tuple) and "goto" in names for names in code.co_consts)


def _runs_agent(function: FunctionType) -> bool:
    names = function.__code__.co_names
    values = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            values.append(cell.cell_contents)
    has_agent = any(_AGENT_CLASSES & list_base_classes(type(value)) for value in values)
    return has_agent and not _RUN_METHODS.isdisjoint(names)
