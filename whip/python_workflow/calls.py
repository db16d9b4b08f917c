"""The scope of a workflow's body: turns its calls of tools, child workflows and waits into effects."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import copy_context
from functools import partial
from inspect import BoundArguments
from typing import Any, Protocol

from msgspec.structs import replace

from whip.decorators import Context
from whip.effects.call import Call, LocalEffect
from whip.effects.dispatcher import remote_executor
from whip.effects.tool import ToolAttempt
from whip.errors import BlockedError, Outage, WhipError
from whip.history.effects import EffectRequest, Failure, Outcome, describe_request
from whip.loader.dependencies.read_tracking import CallReads
from whip.python_workflow.annotations import convert_json
from whip.python_workflow.body import Body, Invocation, MarkAction, format_delay
from whip.python_workflow.dispatched_calls import DispatchedCall
from whip.python_workflow.exceptions import decode_exception
from whip.python_workflow.functions import VALUE_SHAPE, PythonTool, WorkflowFunction
from whip.python_workflow.hidden_inputs import HiddenInputs
from whip.python_workflow.values import ValueCodec
from whip.schema.validation import InvalidValueError
from whip.scope import Arguments, DispatchedTool, ToolDeclaration, is_in_coroutine


class FunctionRegistry(Protocol):
    """The imported functions of a program."""

    codec: ValueCodec

    def get_tool(self, workflow: str, declaration: ToolDeclaration) -> PythonTool: ...

    def get_dispatched_tool(self, workflow: str, dispatched: DispatchedTool) -> PythonTool | None: ...

    def find_workflow(self, function: Callable[..., Any]) -> WorkflowFunction | None: ...


class WorkflowScope(Body):
    def __init__(
        self,
        registry: FunctionRegistry,
        workflow: str,
        hidden_inputs: HiddenInputs,
        reads: CallReads,
        seed: str,
        started_at: int,
        wake_driver: Callable[[], None],
    ) -> None:
        """Create the scope of one execution of `workflow`. `reads` collects the dependencies of its own code."""
        super().__init__(seed, started_at, wake_driver)
        self.last_failure: tuple[BaseException, Failure] | None = None
        """The exception that the body was given last, with the failure that it stands for."""
        self._registry = registry
        self._workflow = workflow
        self._hidden_inputs = hidden_inputs
        self._reads = reads
        self._outcome_reads: dict[str, str] = {}
        self._initial_context = copy_context()

    def call_tool(self, tool: ToolDeclaration, arguments: Arguments) -> Any:
        return self._call_bound_tool(self._registry.get_tool(self._workflow, tool), arguments)

    def intercept_tool(self, tool: DispatchedTool) -> Callable[..., Any] | None:
        try:
            bound_tool = self._registry.get_dispatched_tool(self._workflow, tool)
        except WhipError as error:  # The framework would pass it to the model as the tool's error.
            raise self.block_run(error) from None
        if bound_tool is None:
            return None
        return lambda *args, **kwargs: self._call_bound_tool(bound_tool, (args, kwargs), tool)

    def stop_experiment(self, error: BlockedError) -> None:
        if self.is_reexecuting:
            raise self.block_run(error)

    def refuse_tool(self, tool: ToolDeclaration) -> WhipError:
        message = f"the outward tool `{tool.name}` is called on a thread that the workflow did not start"
        return self.block_run(BlockedError(message, f"call `{tool.name}` from the workflow"))

    def _call_bound_tool(
        self, bound_tool: PythonTool, arguments: Arguments, dispatched: DispatchedTool | None = None
    ) -> Any:
        tool, bound = bound_tool.declaration, bound_tool.bind_arguments(arguments)
        dispatched_call = dispatched and DispatchedCall(dispatched, self._registry.codec)
        context_values, objects = self._get_own_context_values(), list[object]()
        request, reads, needs_body = bound_tool.build_request(bound, objects), {}, False
        if dispatched and dispatched.context is not None:  # Its changes of the context are a result too.
            request = replace(request, shape=VALUE_SHAPE)
            objects.append(dispatched.context)
        if tool.repeatable:
            hidden = self._hidden_inputs
            references = hidden.find_references(bound_tool.reference, objects, [pair[0] for pair in context_values])
            request = replace(request, shape=f"{VALUE_SHAPE} {hidden.hash_code(references)}") if references else request
            needs_body = hidden.reference in (bound_tool.reference, *references)
            reads = hidden.collect_reads(references)
            reads |= self._outcome_reads | self._reads.collect_hashes() if needs_body else {}
        call = _LocalToolCall(bound_tool, bound, request, reads, context_values, dispatched_call)
        is_remote = remote_executor.get() is not None and not needs_body
        is_portable = is_remote and bound_tool.is_declared and bound_tool.is_portable(bound)
        stand_in = partial(call.start_attempt, stand_in=True) if tool.stand_in else None
        local = LocalEffect(call.start_attempt, stand_in, tool.idempotent, is_portable)

        invocation = Invocation(request, local, not tool.repeatable, bound_tool.get_compared_names(request.args))

        def get_result(outcome: Outcome) -> Any:
            if tool.repeatable and outcome.reads:
                self._outcome_reads = self._outcome_reads | outcome.reads
            # `call` and its attempt form a cycle, which would keep the arguments until a garbage collection.
            attempt, call.attempt = call.attempt, None
            if attempt and attempt.outcome and invocation.is_executed:
                result = self._raise_failure(attempt.error, outcome) if attempt.error else attempt.result
            else:
                result = self.decode_outcome(invocation, outcome, bound_tool.result_annotation, dispatched_call)
            return iter(result) if bound_tool.yields and isinstance(result, list) else result

        if dispatched:
            return self.perform_effect(invocation, get_result, is_async=dispatched.is_awaited)
        if bound_tool.yields_async:
            return _iterate_result(self._await_result(invocation, get_result))
        is_async = bound_tool.is_async or (bound_tool.returns_awaitable and is_in_coroutine())
        return self.perform_effect(invocation, get_result, is_async=is_async)

    def call_workflow(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        child = self._registry.find_workflow(function)
        if child is None:  # It was imported too late to be a run of its own, so it becomes part of this one.
            return super().call_workflow(function, arguments)
        invocation = Invocation(
            EffectRequest("workflow.invoke", child.name, child.encode_input(arguments), shape=VALUE_SHAPE)
        )
        return self.perform_effect(invocation, partial(self.decode_outcome, invocation), is_async=child.is_async)

    def record_mark(self, name: str) -> None:
        self.emit_action(MarkAction(name))

    def sleep(self, seconds: float) -> Any:
        invocation = Invocation(
            EffectRequest("timer.wait", args={"after": format_delay(seconds)}), delay_seconds=seconds
        )
        return self.perform_effect(invocation, lambda _: None, is_async=is_in_coroutine())

    def wait_for_signal(self, name: str, annotation: Any, timeout_seconds: float | None) -> Any:
        args = {} if timeout_seconds is None else {"timeout": format_delay(timeout_seconds)}
        invocation = Invocation(EffectRequest("signal.wait", name, args), timeout_seconds=timeout_seconds)

        def get_data(outcome: Outcome) -> Any:
            if outcome.failure:
                raise TimeoutError(f"the signal `{name}` did not arrive within {args.get('timeout')}")
            try:
                return convert_json(outcome.value, annotation)
            except InvalidValueError as error:
                raise ValueError(f"the data of the signal `{name}` is invalid: {error.message}") from None

        return self.perform_effect(invocation, get_data, is_async=is_in_coroutine())

    def perform_effect(self, invocation: Invocation, get_result: Callable[[Outcome], Any], *, is_async: bool) -> Any:
        """Return `get_result` of the outcome of `invocation`, or with `is_async` an awaitable of that."""
        return self._await_result(invocation, get_result) if is_async else get_result(self.wait_for_outcome(invocation))

    async def _await_result(self, invocation: Invocation, get_result: Callable[[Outcome], Any]) -> Any:
        return get_result(await self.await_outcome(invocation))

    def decode_outcome(
        self, invocation: Invocation, outcome: Outcome, annotation: Any = Any, call: DispatchedCall | None = None
    ) -> Any:
        """Return the value that `outcome` records, or raise its exception."""
        codec, failure = self._registry.codec, outcome.failure
        try:
            outcome = call.restore_outcome(outcome) if call else outcome
            if failure is None:
                if invocation.effect and invocation.effect.source == "resolved":  # A person gave it as JSON.
                    return convert_json(outcome.value, annotation)
                return codec.decode_value(outcome.value, outcome.types)
            if "classes" in failure.fields:
                exception = decode_exception(failure.fields, codec)
            else:
                exception = (Outage if failure.kind == "outage" else WhipError)(failure.reason)
        except InvalidValueError as error:
            message = f"the recorded outcome of {describe_request(invocation.request)} cannot be replayed"
            raise self.block_run(BlockedError(f"{message}: {error.message}")) from None
        return self._raise_failure(exception, outcome)

    def _raise_failure(self, exception: BaseException, outcome: Outcome) -> Any:
        self.last_failure = (exception, outcome.failure) if outcome.failure else None
        raise exception

    def _get_own_context_values(self) -> list[tuple[Any, Any]]:
        """Return (variable, value) for each context variable set by the workflow function, which its tools see."""
        initial = self._initial_context
        return [
            (variable, value)
            for variable, value in copy_context().items()
            if not variable.name.startswith("whip_") and (variable not in initial or initial[variable] is not value)
        ]


class _LocalToolCall:
    """An in-process tool call. The tool and the workflow function exchange the original objects, not JSON copies."""

    def __init__(
        self,
        tool: PythonTool,
        bound: BoundArguments,
        request: EffectRequest,
        reads: dict[str, str],
        context_values: list[tuple[Any, Any]],
        dispatched: DispatchedCall | None,
    ) -> None:
        """Prepare to call `tool` with `bound`. `reads` hashes the dependencies that `request` does not show."""
        self._dispatched = dispatched
        self.attempt: ToolAttempt | None = None
        self._tool = tool
        self._bound = bound
        self._request = request
        self._reads = reads
        self._context_values = context_values

    def start_attempt(self, call: Call, *, stand_in: bool = False) -> Awaitable[Outcome]:
        def call_function(context: Context) -> Any:
            for variable, value in self._context_values:
                variable.set(value)
            return self._tool.call_with(self._bound, context, stand_in=stand_in)

        self.attempt = ToolAttempt(self._tool, call, stand_in, call_function)
        pending = self.attempt.start()
        if self._reads or any(isinstance(data, dict | list) for data in self._request.args.values()):
            pending = self._extend_outcome(pending)
        return self._dispatched.extend_outcome(pending) if self._dispatched else pending

    async def _extend_outcome(self, pending: Awaitable[Outcome]) -> Outcome:
        outcome = await pending
        name = None if self._dispatched else self._tool.find_changed_argument(self._bound, self._request)
        if name and not outcome.failure:  # A replay would leave the body's object unchanged.
            reason = f"its argument `{name}` changed during the call; pass a copy, and return the new value"
            outcome = replace(outcome, types=["unrecordable", reason])
        return replace(outcome, reads=self._reads | outcome.reads) if self._reads else outcome


async def _iterate_result(pending: Awaitable[list[Any]]) -> AsyncIterator[Any]:
    for item in await pending:
        yield item
