"""Starts a workflow's function on a run's input, and turns its result or exception into the run's last event."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from msgspec import structs

from whip.config.redaction import redact_secrets
from whip.effects.frameworks.hooks import intercept_frameworks
from whip.errors import BlockedError, describe_exception
from whip.history import events as ev
from whip.history.effects import EffectRequest, describe_request
from whip.history.run_state import RunState
from whip.loader.dependencies.read_tracking import CallReads
from whip.loader.imports.importer import ModuleImporter
from whip.loader.tool_binding import describe_error
from whip.python_workflow.body import STEP_SECONDS, Completion, Invocation
from whip.python_workflow.calls import FunctionRegistry, WorkflowScope
from whip.python_workflow.exceptions import encode_exception
from whip.python_workflow.functions import WorkflowFunction
from whip.python_workflow.hidden_inputs import HiddenInputs
from whip.python_workflow.nondeterminism import suggest_recorded_call
from whip.python_workflow.replayer import DivergenceError, Replayer
from whip.schema.validation import InvalidValueError, check_size, render_json
from whip.scope import holding_scopes

_MAX_REASON_LENGTH = 4000
_hidden_inputs = WeakKeyDictionary[WorkflowFunction, HiddenInputs]()


class FunctionExecution:
    """One execution of the function `workflow`, which first replays the effects already logged in `state`.

    `reference` names the function as "module:function".
    """

    def __init__(
        self,
        registry: FunctionRegistry,
        importer: ModuleImporter,
        workflow: WorkflowFunction,
        reference: str,
        state: RunState,
        wake_driver: Callable[[], None],
    ) -> None:
        self._codec = registry.codec
        self._importer = importer
        self._workflow = workflow
        self._input = state.start.input
        self._is_experiment = state.start.mode != "live"
        self._reads = CallReads(importer.read_tracker, reference)
        seed = state.start.seed or state.start.run
        hidden = _hidden_inputs.setdefault(workflow, HiddenInputs(importer, reference))
        self._scope = WorkflowScope(registry, workflow.name, hidden, self._reads, seed, state.started_at, wake_driver)
        self.replayer = Replayer(self._scope, state, _describe_completion)
        importer.activate()
        function = self._await_function if workflow.is_async else self._call_function
        self._scope.start_function(function, is_async=workflow.is_async)

    @contextmanager
    def _enter_body(self) -> Iterator[None]:
        if self._is_experiment:
            holding_scopes.add(self._scope)
        try:
            intercept_frameworks(self._scope)
            with self._reads:
                yield
        finally:
            holding_scopes.discard(self._scope)

    def _call_function(self) -> Any:
        with self._enter_body():
            args, kwargs = self._workflow.decode_input(self._input)
            return self._workflow.function(*args, **kwargs)

    async def _await_function(self) -> Any:
        with self._enter_body():
            args, kwargs = self._workflow.decode_input(self._input)
            result = self._workflow.function(*args, **kwargs)
            return await result if isawaitable(result) else result

    def collect_reads(self) -> dict[str, str]:
        return self._reads.collect_hashes()

    def build_terminal(self, completion: Completion) -> ev.Terminal:
        if (error := completion.error) is not None:
            raised, failure = self._scope.last_failure or (None, None)
            is_from_effect = failure is not None and raised is error
            reason = failure.reason if failure and is_from_effect else describe_error(error, self._importer)
            return ev.RunFailed(
                failure.kind if failure and is_from_effect else "exception",
                reason[:_MAX_REASON_LENGTH].encode(errors="replace").decode(),
                type(error).__name__,
                encode_exception(error, self._codec),
            )
        try:
            data, types = self._codec.encode_value(completion.result)
            check_size(data)
        except InvalidValueError as invalid:
            completion.error = invalid
            return ev.RunFailed("invalid_value", f"the result cannot be recorded: {invalid.message}")
        return ev.RunCompleted("result", data, types)


def _describe_completion(completion: Completion) -> str:
    error = completion.error
    return "returns first" if error is None else f"raises {type(error).__name__}: {describe_exception(error)}"


def _require_same_inputs(recorded: EffectRequest, invocation: Invocation) -> None:
    """Raise `DivergenceError` if a repeatable tool call differs from `recorded` although their arguments are equal.

    The order of keys, or the code that defines an argument object or a variable, may have changed.
    """
    current = invocation.request
    if current.kind != "tool.call" or invocation.is_outward:
        return
    if recorded.shape.partition(" ")[2] != current.shape.partition(" ")[2]:
        raise DivergenceError(f"the code behind an object or a variable of {describe_request(current)} has changed")
    if len({msgspec.json.encode(redact_secrets(request.args)) for request in (recorded, current)}) > 1:
        raise DivergenceError(f"the order of keys in {describe_request(current)} has changed")


def find_divergence(
    start_execution: Callable[[RunState, Callable[[], None]], FunctionExecution], state: RunState
) -> BlockedError | None:
    """Re-execute a function against the recorded `state`, executing no effect, and return the first difference.

    If the recorded run completed, its result is compared too. `state` is not changed.
    """
    is_woken = threading.Event()
    recorded = structs.replace(state, start=structs.replace(state.start, mode="regen"))
    execution = start_execution(recorded, is_woken.set)
    replayer, compared = execution.replayer, set[str]()
    try:
        while True:
            is_woken.clear()
            is_settled = replayer.collect_actions()
            for effect_id in replayer.waiting.keys() - compared:
                compared.add(effect_id)
                _require_same_inputs(state.effects[effect_id].request, replayer.waiting[effect_id])
            if is_settled and not replayer.is_replaying and (replayer.activity == "idle" or not state.end):
                break
            if not (is_settled and replayer.is_replaying and replayer.advance_replay()):
                is_woken.wait(STEP_SECONDS / 20)
    except BlockedError as error:
        return error
    finally:
        replayer.body.discard()
    completion = next((action for action in replayer.new_actions if isinstance(action, Completion)), None)
    if completion and isinstance(state.end, ev.RunCompleted):
        terminal = redact_secrets(execution.build_terminal(completion))
        if isinstance(terminal, ev.RunCompleted) and terminal.result != state.result:
            difference = (
                f"recorded result {render_json(state.result)[:200]}; current {render_json(terminal.result)[:200]}"
            )
            return DivergenceError(difference, suggest_recorded_call(state.result, terminal.result))
    return None
