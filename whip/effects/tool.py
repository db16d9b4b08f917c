"""Calls a Python tool and converts its result or exception to an `Outcome` of plain data."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from inspect import isawaitable
from typing import Any

from whip.config.redaction import redact_text
from whip.decorators import Context
from whip.effects.call import Call
from whip.effects.http.call_scope import CapturingScope
from whip.effects.outages import is_outage
from whip.effects.thread_pool import run_in_thread, run_in_thread_eagerly
from whip.errors import describe_exception
from whip.history.effects import Failure, Outcome
from whip.loader.dependencies.read_tracking import CallReads
from whip.loader.model_resolution import ModelResolver
from whip.loader.tool_binding import BoundFunction, BoundTool, describe_error
from whip.schema.types import Json

_MAX_REASON_LENGTH = 4000
_PLAIN_TYPES = frozenset({int, float, bool, type(None), dict, list, str})


def call_tool(tool: BoundTool, call: Call, *, stand_in: bool = False) -> Awaitable[Outcome]:
    """Call `tool`, or its stand-in if `stand_in` is true, with the arguments in the request of `call`."""
    return ToolAttempt(tool, call, stand_in).start()


class ToolAttempt:
    """Executes one call of a tool, and then holds the `outcome` to log and the Python `result` or `error` object."""

    __slots__ = ("_call", "_context", "_function", "_invoke", "_reads", "_scope", "_tool", "error", "outcome", "result")

    def __init__(
        self, tool: BoundTool, call: Call, stand_in: bool, invoke: Callable[[Context], Any] | None = None
    ) -> None:
        """Prepare to call `tool`, or its stand-in if `stand_in` is true.

        If `invoke` is given, it is called instead of passing the request's arguments to the function.
        """
        function = tool.bound_stand_in if stand_in else tool.bound_function
        if function is None:
            raise ValueError(f"tool `{tool.name}` has no stand-in")
        self.outcome: Outcome | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self._tool = tool
        self._call = call
        self._function: BoundFunction = function
        self._invoke = invoke
        self._context = Context(call.run_id, call.key)
        self._reads = CallReads(tool.importer.read_tracker, tool.reference)
        self._scope = CapturingScope(
            call.models or ModelResolver(tool.settings, (), ()),
            call.budget,
            f"the tool `{tool.name}`",
            call.holds_outward,
        )

    def start(self) -> Awaitable[Outcome]:
        """Start the call and return an awaitable of its outcome. A synchronous tool runs on a worker thread."""
        if self._function.is_async:
            return self._run_async()
        loop = asyncio.get_running_loop()
        return (run_in_thread_eagerly if self._call.may_block else run_in_thread)(self._run_sync, loop)

    def _call_function(self) -> Any:
        self._tool.importer.activate()
        return self._invoke(self._context) if self._invoke else self._function(self._call.request.args, self._context)

    def _run_sync(self, loop: asyncio.AbstractEventLoop) -> Outcome:
        with self._scope:
            try:
                with self._reads:
                    result = self._call_function()
                    if type(result) in _PLAIN_TYPES:
                        pass
                    elif isawaitable(result) or isinstance(result, AsyncIterator):
                        # It belongs on the run's loop, with the locks and connections of the other async tools.
                        result = asyncio.run_coroutine_threadsafe(_await_result(result), loop).result()
                    elif isinstance(result, Iterator):
                        result = list(result)
            except BaseException as error:
                return self._build_failure(error)
            return self._build_success(result)

    async def _run_async(self) -> Outcome:
        with self._scope:
            try:
                with self._reads:
                    result = await _await_result(self._call_function())
            except KeyboardInterrupt, GeneratorExit:
                raise
            except BaseException as error:
                task = asyncio.current_task()
                if isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling():
                    raise
                return self._build_failure(error)
            return self._build_success(result)

    def _build_success(self, result: Any) -> Outcome:
        self.result = result
        try:
            value, types = self._tool.encode_result(result, self._call.returns)
        except Exception as error:
            is_cyclic = isinstance(error, RecursionError)
            cause = "it contains itself" if is_cyclic else getattr(error, "message", describe_exception(error))
            reason = f"tool `{self._tool.name}` returned a value that cannot be recorded: {cause}"
            return self._build_outcome(failure=Failure("invalid_output", self._sanitize_reason(reason)))
        return self._build_outcome(value, types)

    def _build_failure(self, error: BaseException) -> Outcome:
        self.error = error
        reason = self._sanitize_reason(describe_error(error, self._tool.importer))
        kind = "outage" if is_outage(error) else "tool_error"
        failure = Failure(kind, reason, type(error).__name__, fields=self._tool.encode_error(error))
        return self._build_outcome(failure=failure)

    def _sanitize_reason(self, text: str) -> str:
        return redact_text(text, self._tool.settings)[:_MAX_REASON_LENGTH].encode(errors="replace").decode()

    def _build_outcome(self, value: Json = None, types: Json = None, failure: Failure | None = None) -> Outcome:
        usage, reads, calls = None, self._reads.collect_hashes(), self._scope.collect_calls()
        if self._context.usage or calls:
            from whip.effects.reported_usage import sum_usage

            usage = sum_usage(self._context.usage, calls, self._tool.settings.models)
            reads = reads | self._scope.collect_reads()
        self.outcome = Outcome(value, failure, usage, reads, types, calls)
        return self.outcome


async def _await_result(pending: Any) -> Any:
    """Return the result of the awaitable `pending`, or all items of the async generator `pending`."""
    result = await pending if isawaitable(pending) else pending
    return [item async for item in result] if isinstance(result, AsyncIterator) else result
