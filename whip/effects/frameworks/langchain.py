"""Intercepts every LangChain tool, whether an agent, a LangGraph `ToolNode` or the application invokes it.

The public hook, middleware, must be passed to each agent and misses tools that a graph's own node invokes.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from whip.effects.frameworks.inspection import list_parameters
from whip.scope import DispatchedTool, Scope, current_scope

_PASS_THROUGH_MODULES = ("langchain.mcp.", "langchain_mcp_adapters.")
"""Their tools call an MCP session, where they are intercepted."""


def install_hooks(module: ModuleType) -> None:
    filter_injected = module.BaseTool._filter_injected_args
    default_arun = module.BaseTool._arun

    def run_tool(original: Any, tool: Any, args: Any, kwargs: Any) -> Any:
        if (scope := current_scope.get()) is None:
            return original(*args, **kwargs)
        routed = tool.model_copy()
        for attribute in ("func", "coroutine") if _wraps_functions(tool) else ("_run", "_arun"):
            function = getattr(tool, attribute)
            if function is None or getattr(function, "__func__", None) is default_arun:  # That calls `_run`.
                continue
            if not str(getattr(function, "__module__", "")).startswith(_PASS_THROUGH_MODULES):
                parameters = dict.fromkeys(list_parameters(function))
                injected = frozenset(parameters.keys() - filter_injected(tool, parameters).keys())
                call_id, is_awaited = kwargs.get("tool_call_id") or "", attribute in ("coroutine", "_arun")
                dispatched = DispatchedTool(tool.name, function, injected, is_awaited, call_id=call_id)
                vars(routed)[attribute] = _route_function(scope, dispatched)
        return original.__func__(routed, *args, **kwargs)

    for method in ("run", "arun"):
        wrap_function_wrapper(module.BaseTool, method, run_tool)


def _wraps_functions(tool: Any) -> bool:
    """Return whether `tool` calls its `func` or `coroutine`, and is not a subclass with a `_run` of its own."""
    return all(method.__module__.startswith("langchain_core.") for method in (tool._run, tool._arun))


def _route_function(scope: Scope, tool: DispatchedTool) -> Callable[..., Any]:
    """Wrap `tool.function` so that `scope` intercepts its calls.

    The wrapper keeps the signature, from which LangChain determines the arguments to inject.
    """
    function = tool.function

    @wraps(function)
    def route_call(*args: Any, **kwargs: Any) -> Any:
        injected = [kwargs[name] for name in tool.injected if name in kwargs]
        runtime = next((value for value in injected if hasattr(value, "stream_writer")), None)
        dispatched = tool._replace(
            context=getattr(runtime, "context", None),
            state=next((value for value in injected if isinstance(value, dict)), getattr(runtime, "state", None)),
        )
        return (scope.intercept_tool(dispatched) or function)(*args, **kwargs)

    return route_call
