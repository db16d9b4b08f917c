"""Intercepts the tools of the OpenAI Agents SDK. Handoffs and `Agent.as_tool` stay part of the caller."""

import json
from collections.abc import Callable
from copy import copy
from functools import partial
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from whip.effects.frameworks.inspection import get_first_parameter
from whip.errors import BlockedError
from whip.scope import DispatchedTool, Scope, current_scope

_UNRECORDED_TOOLS = {
    "ComputerAction": "ComputerTool",
    "LocalShellAction": "LocalShellTool",
    "ShellAction": "ShellTool",
    "CustomToolAction": "CustomTool",
    "ApplyPatchAction": "ApplyPatchTool",
}
_CLOSURE_VARIABLES = {"the_func", "is_sync_function_tool", "schema"}


def install_hooks(_: ModuleType) -> None:
    for module in ("agents.tool", "agents.run_internal.tool_execution"):
        wrap_function_wrapper(module, "_invoke_function_tool_with_metadata", _invoke_tool)
    actions = import_module("agents.run_internal.tool_actions")
    for action, tool_class in _UNRECORDED_TOOLS.items():
        wrap_function_wrapper(getattr(actions, action), "execute", partial(_run_unrecorded_tool, tool_class))


def _run_unrecorded_tool(tool_class: str, original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    if scope := current_scope.get():
        _refuse_tool(scope, f"a `{tool_class}`")
    return original(*args, **kwargs)


def _refuse_tool(scope: Scope, description: str) -> None:
    """Handle the tool in `description`, whose calls whip cannot intercept.

    An experiment is stopped as blocked. A live run continues, and its log notes that it cannot be re-executed.
    """
    message = f"whip cannot hold {description} of openai-agents"
    scope.stop_experiment(BlockedError(message, "give the agent a function with @function_tool in its place"))
    if scope.on_io:
        scope.on_io(f"runs {description}", None)


def _invoke_tool(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    tool, scope = kwargs["function_tool"], current_scope.get()
    # An MCP tool is intercepted in its session. A tool without an origin only parses a structured output.
    if scope is None or tool._is_agent_tool or tool._mcp_tool_binding or not tool._emit_tool_origin:
        return original(*args, **kwargs)
    tool, context = copy(tool), kwargs["context"].context
    invoker = tool.on_invoke_tool
    if hasattr(tool, "__wrapped__"):
        invoker._invoke_tool_impl = _route_function(scope, tool, invoker._invoke_tool_impl, context)
    else:
        tool.on_invoke_tool = _route_invoker(scope, tool.name, invoker, context)
    return original(*args, **kwargs | {"function_tool": tool})


def _route_function(scope: Scope, tool: Any, invoke: FunctionType, context: object) -> Callable[..., Any]:
    """Return a copy of the SDK's closure `invoke` that calls the tool's function through `scope`.

    The SDK's argument validation and error handling then stay outside the effect, and run again in a replay.
    """
    cells = dict(zip(invoke.__code__.co_freevars, invoke.__closure__ or (), strict=True))
    if not cells.keys() >= _CLOSURE_VARIABLES:
        _refuse_tool(scope, f"the tool `{tool.name}` in this version")
        return invoke
    function, takes_context = cells["the_func"].cell_contents, cells["schema"].cell_contents.takes_context
    dispatched = DispatchedTool(
        tool.name,
        function,
        get_first_parameter(function) if takes_context else frozenset(),
        is_awaited=True,
        context=context if takes_context else None,
    )
    if (call := scope.intercept_tool(dispatched)) is None:
        return invoke
    cells |= {"the_func": CellType(call), "is_sync_function_tool": CellType(False)}
    return FunctionType(invoke.__code__, invoke.__globals__, closure=tuple(cells.values()))


def _route_invoker(scope: Scope, name: str, invoke: Callable[..., Any], context: object) -> Callable[..., Any]:
    """Wrap `invoke`, a hand-written `on_invoke_tool` that takes JSON text, so that `scope` intercepts its calls."""

    async def route_call(tool_context: Any, text: str) -> Any:
        async def call_tool(**_: Any) -> Any:
            return await invoke(tool_context, text)

        call_tool.__dict__ |= getattr(invoke, "__dict__", {})  # It has the options of `@whip.tool`.
        vars(call_tool).pop("__wrapped__", None)
        call = scope.intercept_tool(DispatchedTool(name, call_tool, is_awaited=True, context=context))
        return await (call or call_tool)(**_parse_arguments(text))

    return route_call


def _parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        arguments = text
    return arguments if isinstance(arguments, dict) else {"input": arguments}
