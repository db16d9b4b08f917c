"""Intercepts the tool calls of MCP sessions, and keeps their connections out of workflow bodies.

Each run has its own event loop, but runs share the clients that a module defines. So a client that a body uses lives
on one background loop, outside any scope: its sockets, subprocess and timers are not effects. Only `tools/call` is.
"""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import msgspec
from wrapt import wrap_function_wrapper

from whip.effects.background_loop import get_background_loop
from whip.scope import DispatchedTool, Scope, call_in_scope, current_scope

_CLOSING_METHODS = frozenset({"__aexit__", "cleanup", "close"})
_IS_SHARED = "__whip_is_shared__"
_CLOSE_CLIENT = "__whip_close_client__"

_calling_scope: ContextVar[Scope | None] = ContextVar("whip_mcp_caller", default=None)
"""The scope on whose behalf a client's method runs on the background loop."""


def install_session_hooks(module: ModuleType) -> None:
    wrap_function_wrapper(module.ClientSession, "_request_raw", _send_request)


def install_client_hooks(module: ModuleType) -> None:
    wrap_function_wrapper(module.Client, "__aenter__", _enter_in_own_task)
    wrap_function_wrapper(module.Client, "__aexit__", _exit_in_own_task)
    _share_clients(module.Client)


def install_fastmcp_hooks(module: ModuleType) -> None:
    _share_clients(module.Client)


def install_pydantic_ai_hooks(module: ModuleType) -> None:
    _share_clients(module.MCPToolset)


def install_openai_agents_hooks(module: ModuleType) -> None:
    for cls in (module.MCPServerStdio, module.MCPServerSse, module.MCPServerStreamableHttp):
        _share_clients(cls)


# Tool calls


async def _send_request(original: Callable[..., Any], session: Any, args: Any, kwargs: Any) -> Any:
    scope, request = current_scope.get() or _calling_scope.get(), args[0]
    if scope is None:
        return await original(*args, **kwargs)
    session_loop = session._task_group.cancel_scope._host_task.get_loop()

    async def send_request(**_: Any) -> Any:
        return await asyncio.wrap_future(_submit_coroutine(session_loop, None, original(*args, **kwargs)))

    if request["method"] != "tools/call":
        return await (original(*args, **kwargs) if session_loop is asyncio.get_running_loop() else send_request())
    name, arguments = request["params"]["name"], request["params"].get("arguments") or {}
    call = scope.intercept_tool(DispatchedTool(name, send_request, is_awaited=True))
    result = await (call or send_request)(**arguments)
    return _build_tool_result(result, session._tool_output_schemas.get(name))


def _build_tool_result(result: Any, output_schema: dict[str, Any] | None) -> Any:
    """Return `result` as the JSON of an MCP `CallToolResult`.

    A plain value, as a tool's stand-in or an imported trace supplies, is wrapped in one.
    """
    if isinstance(result, dict) and (isinstance(result.get("content"), list) or "resultType" in result):
        return result
    text = result if isinstance(result, str) else msgspec.json.encode(result).decode()
    wire = {"resultType": "complete", "content": [{"type": "text", "text": text}]}
    if output_schema is None:
        return wire
    is_wrapped = list(output_schema.get("properties", ())) == ["result"]  # Servers wrap a value that is no object.
    return wire | {"structuredContent": {"result": result} if is_wrapped else msgspec.to_builtins(result)}


# Connections


def _share_clients(cls: type) -> None:
    """Patch the MCP client class `cls` so that a client used by a workflow body runs on the background event loop."""
    for name, _ in inspect.getmembers_static(cls, inspect.iscoroutinefunction):
        if not name.startswith("_") or name in ("__aenter__", "__aexit__"):
            wrap_function_wrapper(cls, name, partial(_call_method, name))


async def _call_method(name: str, original: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    scope, loop = current_scope.get(), asyncio.get_running_loop()
    if scope is not None and scope.on_io is not None:
        vars(client)[_IS_SHARED] = True
    if _IS_SHARED not in vars(client) or loop is get_background_loop():
        return await original(*args, **kwargs)
    future = _submit_coroutine(get_background_loop(), scope, original(*args, **kwargs))
    try:
        # A body's loop counts an executor job as work in progress, so the body is not taken for idle.
        await loop.run_in_executor(None, _wait_for_future, future)
    except asyncio.CancelledError:
        if name not in _CLOSING_METHODS:
            future.cancel()
        raise
    if future.cancelled():
        raise asyncio.CancelledError
    return future.result()


def _wait_for_future(future: Future[Any]) -> None:
    wait([future])


def _submit_coroutine[T](
    loop: asyncio.AbstractEventLoop, caller: Scope | None, coroutine: Coroutine[Any, Any, T]
) -> Future[T]:
    """Schedule `coroutine` on `loop` with no current scope, and let the scope `caller` intercept its tool calls."""
    token = _calling_scope.set(caller)
    try:
        return call_in_scope(None, asyncio.run_coroutine_threadsafe, coroutine, loop)
    finally:
        _calling_scope.reset(token)


async def _enter_in_own_task(original: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    """Enter a shared `mcp.Client` in a task that also exits it, as its task groups require."""
    if _IS_SHARED not in vars(client):
        return await original(*args, **kwargs)
    is_entered, is_closing = asyncio.Event(), asyncio.Event()

    async def hold_client() -> None:
        try:
            await original(*args, **kwargs)
        finally:
            is_entered.set()
        try:
            await is_closing.wait()
        finally:
            del vars(client)[_CLOSE_CLIENT]
            await client.__aexit__(None, None, None)

    async def close_client() -> None:
        is_closing.set()
        await task

    vars(client)[_CLOSE_CLIENT], task = close_client, asyncio.create_task(hold_client())
    try:
        await is_entered.wait()
    except asyncio.CancelledError:
        task.cancel()
        raise
    return task.result() if task.done() else client


async def _exit_in_own_task(original: Callable[..., Any], client: Any, args: Any, kwargs: Any) -> Any:
    close_client = vars(client).get(_CLOSE_CLIENT)
    return await (close_client() if close_client else original(*args, **kwargs))
