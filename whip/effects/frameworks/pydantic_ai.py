"""Intercepts the function tools and the application's own toolsets in Pydantic AI.

Its public hook, a capability, must be passed to each agent and does not receive the tool's function.
"""

from collections.abc import Callable, Iterator
from copy import copy
from types import ModuleType
from typing import Any

from wrapt import FunctionWrapper, wrap_function_wrapper

from whip.effects.frameworks.inspection import get_first_parameter
from whip.scope import DispatchedTool, current_scope


def install_hooks(module: ModuleType) -> None:
    build_arguments = module._function_schema.FunctionSchema._call_args

    def call_function_tool(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        if (scope := current_scope.get()) is None:
            return original(*args, **kwargs)
        name, arguments, context, tool = _bind_call(*args, **kwargs)
        schema = tool.call_func.__self__
        injected, deps = (
            (get_first_parameter(schema.function), context.deps) if schema.takes_ctx else (frozenset(), None)
        )
        if call := scope.intercept_tool(DispatchedTool(name, schema.function, injected, is_awaited=True, context=deps)):

            def call_function(values: dict[str, Any], run_context: Any) -> Any:
                positional, named = build_arguments(schema, values, run_context)
                return call(*positional, **named)

            tool = copy(tool)
            tool.call_func = call_function
        return original(name, arguments, context, tool)

    def hook_custom_toolsets(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
        """Runs before each tool call, because the application may define a toolset class at any time."""
        for cls in _iter_subclasses(module.AbstractToolset) if current_scope.get() else ():
            method = vars(cls).get("call_tool")
            is_custom = not cls.__module__.startswith("pydantic_ai.") and not any(
                base.__module__.startswith("pydantic_ai.") and issubclass(base, module.AbstractToolset)
                for base in cls.__mro__
                if base is not module.AbstractToolset
            )  # A subclass of another built-in toolset delegates to one that is intercepted.
            if method and is_custom and not isinstance(method, FunctionWrapper):
                wrap_function_wrapper(cls, "call_tool", _call_custom_toolset)
        return original(*args, **kwargs)

    wrap_function_wrapper(module.FunctionToolset, "call_tool", call_function_tool)
    wrap_function_wrapper("pydantic_ai.tool_manager", "ToolManager.execute_tool_call", hook_custom_toolsets)


def _bind_call(name: str, tool_args: dict[str, Any], ctx: Any, tool: Any) -> tuple[str, dict[str, Any], Any, Any]:
    return name, tool_args, ctx, tool


def _iter_subclasses(cls: type[object]) -> Iterator[type[object]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _iter_subclasses(subclass)


def _call_custom_toolset(original: Callable[..., Any], _: object, args: Any, kwargs: Any) -> Any:
    name, arguments, context, _ = _bind_call(*args, **kwargs)

    async def call_tool(**_: Any) -> Any:
        return await original(*args, **kwargs)

    scope, tool = current_scope.get(), DispatchedTool(name, call_tool, is_awaited=True, context=context.deps)
    call = scope.intercept_tool(tool) if scope else None
    return (call or call_tool)(**arguments)
