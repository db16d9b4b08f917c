"""Finds the functions that a program's source gives to an agent framework as tools, with or without `@whip.tool`."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from whip.effects.frameworks.inspection import list_base_classes
from whip.loader.dependencies.ast_analysis import TopLevelStatement, get_callee_name
from whip.python_workflow.source_scan import get_literal_text

FRAMEWORK_PACKAGES = frozenset({"pydantic_ai", "agents", "langchain", "langchain_core", "langgraph"})
_TOOL_CONSUMERS = frozenset({"ToolNode", "FunctionToolset", "bind_tools", "create_agent", "create_react_agent"})
_TOOL_FACTORIES = frozenset({"Tool", "tool", "tool_plain", "function_tool", "from_function", "add_function"})


def list_passed_names(statement: TopLevelStatement) -> Iterator[str]:
    """Yield the names that `statement` passes as tools, as in `Agent(tools=[a, b])` or `function_tool(a)`."""
    for node in ast.walk(statement.node):
        match node:
            case ast.keyword("tools", value):
                values = [value]
            case ast.Assign([ast.Name(name)], value) if name.lower().endswith("tools"):
                values = [value]
            case ast.Call() if get_callee_name(node) in _TOOL_CONSUMERS:
                values = node.args
            case ast.Call() if get_callee_name(node) in _TOOL_FACTORIES:
                values = [
                    ast.List([*node.args, *(keyword.value for keyword in node.keywords if keyword.arg == "func")])
                ]
            case _:
                continue
        elements = (element for value in values if isinstance(value, ast.List | ast.Tuple) for element in value.elts)
        yield from (get_callee_name(element) for element in elements if isinstance(element, ast.Name | ast.Attribute))


def find_defined_tool(
    statement: TopLevelStatement, namespace: Mapping[str, Any], passed_names: set[str]
) -> tuple[str, Callable[..., Any]] | None:
    """Return the name and the function of the tool that `statement` defines in `namespace`, if it defines one."""
    node = statement.node
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return None
    value: Any = namespace.get(node.name)
    bases = list_base_classes(value if isinstance(value, type) else type(value))
    if ("agents", "FunctionTool") in bases and hasattr(value, "__wrapped__"):
        return value.name, value.__wrapped__
    if ("pydantic_ai", "Tool") in bases and not isinstance(value, type):
        return value.name, value.function
    if ("langchain_core", "BaseTool") in bases:
        if not isinstance(value, type):
            return value.name, value.func or value.coroutine
        name = value.model_fields["name"].default  # type: ignore[attr-defined]
        return (name, value._run) if isinstance(name, str) else None  # type: ignore[attr-defined]
    if not inspect.isfunction(value):
        return None
    for decorator in statement.registrations:
        keywords = decorator.keywords if isinstance(decorator, ast.Call) else ()
        names = (get_literal_text(keyword.value) for keyword in keywords if keyword.arg == "name")
        return next(names, None) or node.name, value
    return (node.name, value) if node.name in passed_names else None
