"""The effect handler of a test: stubs and the fixture model respond immediately, and no effect is executed."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from whip.effects.call import Call
from whip.effects.model.fixture import build_fixture_outcome
from whip.errors import WhipError
from whip.history import events as ev
from whip.history.effects import MODEL_KINDS, EffectRequest, Failure, Outcome
from whip.history.ids import parse_rule_name
from whip.history.run_state import Effect
from whip.language.tests import Line, Stub
from whip.runtime.active_run import ActiveRun
from whip.runtime.handlers.base import EffectHandler, EffectScheduler
from whip.schema.types import INT, STRING, Json, OptionalType, make_record_type
from whip.schema.validation import InvalidValueError, get_validator, render_value

MAX_TIMERS = 50_000
"""The most timers per test. A timer resets the run's loop limits and takes no real time, so it needs its own limit."""

_FAILURE_KINDS = {
    "schema.coerce": "outage",
    "tool.call": "tool_error",
    "agent.tell": "nonzero_exit",
    "exec.command": "nonzero_exit",
}
_COMMAND_OUTPUT_TYPE = make_record_type({"exit_code": OptionalType(INT), "stdout": OptionalType(STRING)})
_TURN_TYPE = make_record_type({"agent": OptionalType(STRING), "summary": STRING})


class InvalidTestError(WhipError):
    """The test itself is invalid. `line` is the line that caused the error, if it is not the current line."""

    def __init__(self, message: str, hint: str | None = None, line: Line | None = None) -> None:
        super().__init__(message, hint)
        self.line = line


class StubHandler(EffectHandler):
    def __init__(self, stall: Callable[[WhipError], None]) -> None:
        self._stall = stall
        self._stubs: dict[tuple[str, str], list[Stub]] = {}
        self._replaced_targets: set[tuple[str, str]] = set()
        self._timer_count = 0

    def add_stub(self, stub: Stub) -> None:
        """Queue `stub` for its target. Stubs apply in order, the last repeating, until replaced after a run."""
        key = stub.kind, stub.target
        if key not in self._replaced_targets:
            self._replaced_targets.add(key)
            self._stubs[key] = []
        self._stubs[key].append(stub)

    def close(self) -> None:
        self._replaced_targets.clear()

    def get_timer_source(self, now: int) -> ev.OutcomeSource:
        self._timer_count += 1
        if self._timer_count > MAX_TIMERS:
            hint = "if the workflow never ends, use `advance` with a shorter time and `run until idle`"
            self._stall(InvalidTestError(f"over {MAX_TIMERS:,} timers have fired in this test", hint))
        return ""

    def start_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, resumed: bool) -> None:
        request, stub = effect.request, self._pop_stub(effect.request)
        try:
            if stub is None:
                driver.schedule_outcome(run, effect, _build_default_outcome(run, effect))
            elif stub.outcome == "times_out":
                timed = _find_timed_effect(run, effect, stub)
                driver.schedule_action(run.state.now, run, lambda *_: driver.record_timeout(run, timed), timed)
            elif stub.outcome == "fails":
                failure = _build_failure(stub)
                if stub.kind == "agent.tell":
                    driver.record_diagnostic(run, failure.kind, failure.reason)
                driver.schedule_outcome(run, effect, Outcome(failure=failure))
            else:
                driver.schedule_outcome(run, effect, _build_success(run, request, stub))
        except InvalidValueError as error:
            message = f"the stub does not match the result type in rule `{parse_rule_name(effect.id)}`: {error.message}"
            driver.mark_stalled(InvalidTestError(message, error.hint, stub))
        except InvalidTestError as error:
            driver.mark_stalled(error)

    def _pop_stub(self, request: EffectRequest) -> Stub | None:
        kind = "agent.tell" if request.kind == "agent.step" else request.kind
        stubs = self._stubs.get((kind, request.target))
        if stubs is None and kind == "exec.command":
            commands = request.target, " ".join(request.args["argv"])
            globs = [glob for key, glob in self._stubs if key == kind and any(fnmatchcase(s, glob) for s in commands)]
            stubs = self._stubs[kind, max(globs, key=len)] if globs else None
        if stubs is None:
            return None
        return stubs.pop(0) if len(stubs) > 1 else stubs[0]


def _call_fixture(run: ActiveRun, request: EffectRequest) -> Outcome:
    return build_fixture_outcome(Call(run.id, "", request, run.policy.get_result_type(request)))


def _build_default_outcome(run: ActiveRun, effect: Effect) -> Outcome:
    request = effect.request
    if request.kind in MODEL_KINDS:
        return _call_fixture(run, request)
    if request.kind == "signal.emit":
        return Outcome()
    target = f"tool {request.target}" if request.kind == "tool.call" else f"exec {render_value([request.target])[1:-1]}"
    message = f"rule `{parse_rule_name(effect.id)}` needs {target}, which has no stub; tests execute no external effect"
    raise InvalidTestError(message, f"add `stub {target} {'returns …' if request.shape else 'succeeds'}` before `run`")


def _find_timed_effect(run: ActiveRun, effect: Effect, stub: Stub) -> Effect:
    """Return `effect` or its nearest enclosing agent turn or `each` that has a timeout."""
    while effect.deadline is None:
        if effect.parent_id is None:
            message = f"rule `{parse_rule_name(effect.id)}` gives this effect no `timeout`, so it cannot time out"
            raise InvalidTestError(message, None, stub)
        effect = run.state.effects[effect.parent_id]
    return effect


def _build_failure(stub: Stub) -> Failure:
    kind = _FAILURE_KINDS[stub.kind]
    reason = f"the stub of `{stub.target}` fails" if stub.value is None else render_value(stub.value)
    return Failure(kind, reason, exit_code=1 if kind == "nonzero_exit" else None)


def _build_success(run: ActiveRun, request: EffectRequest, stub: Stub) -> Outcome:
    stub_value, is_turn = stub.value, request.kind == "agent.step"
    if request.kind == "exec.command" and not request.shape:
        return _build_command_outcome(request, stub_value)
    if is_turn and not request.shape and isinstance(stub_value, dict):
        stub_value = get_validator(_TURN_TYPE)(stub_value)["summary"]
    is_summary = is_turn and isinstance(stub_value, str) and (stub.outcome == "succeeds" or not request.shape)
    summary = stub_value if is_summary else None
    if summary is None and (stub.outcome == "returns" or stub_value is not None):
        if is_turn and not request.shape:
            raise InvalidValueError("a turn with no `-> Type` gives only a summary, which is a string")
        value = run.policy.validate_result(request, stub_value)
        return Outcome({"content": render_value(value), "calls": [], "value": value} if is_turn else value)
    if not request.shape and not is_turn:
        return Outcome()
    outcome = _call_fixture(run, request)
    return outcome if summary is None or outcome.failure else Outcome(outcome.value | {"content": summary})


def _build_command_outcome(request: EffectRequest, stub_value: Json) -> Outcome:
    """Build the outcome of an untyped command from `stub_value`: its stdout, or a record with `exit_code`."""
    output = get_validator(_COMMAND_OUTPUT_TYPE)(stub_value if isinstance(stub_value, dict) else {"stdout": stub_value})
    if code := output["exit_code"]:
        reason = f"`{request.target}` exited with {code}"
        return Outcome(failure=Failure("nonzero_exit", reason, exit_code=code, raw=output["stdout"]))
    return Outcome({"exit_code": 0, "stdout": output["stdout"] or ""})
