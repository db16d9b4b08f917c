"""The decorators `tool`, `workflow`, `judge` and `gauge`. Users' modules import this one, so it imports little."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper, wraps
from importlib import import_module
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, cast, overload

from whip.errors import WhipError
from whip.scope import TOOL_ATTRIBUTE, Arguments, ToolDeclaration, current_scope, refuse_during_experiment

JUDGE_ATTRIBUTE = "__whip_judge__"
_WORKFLOW_ATTRIBUTE = "__whip_workflow__"
DECLARATIONS_GLOBAL = "__whip_declarations__"
"""The global in which a module lists what its top-level code has declared, each with its line."""

EXECUTED_MODULE_CODE: dict[str, CodeType] = {}
"""By file name, the code object of each module that was being imported when a tool or judge was declared.

If an application imports its tools before whip does, this shows which source text they were loaded from.
"""
HOST_WORKFLOW_MODULES: dict[str, str] = {}
"""By real path, the name of each module with a workflow that the application itself imported."""
HOST_IMPORT_TIMES: dict[str, float] = {}
"""By name, when each of those modules, and each that it was first to import, had just been read."""


class WorkflowDeclaration(NamedTuple):
    function: Callable[..., Any]


type _Bar = tuple[Literal["rate", "mean", "quantile"], Literal["at least", "at most"], float, str, float]


class GaugeDeclaration(NamedTuple):
    function: Callable[..., Any]
    workflow: Callable[..., Any]
    bar: _Bar | None
    range: tuple[float, float] | None
    name: str | None


type Declaration = ToolDeclaration | WorkflowDeclaration | GaugeDeclaration


class Context:
    """Information about the current call, passed to a tool that has a parameter `ctx: whip.Context`.

    `idempotency_key` is unique to one effect and is the same for every attempt, including after a crash.
    """

    __slots__ = ("idempotency_key", "run_id", "usage")

    def __init__(self, run_id: str = "", idempotency_key: str = "") -> None:
        self.run_id = run_id
        self.idempotency_key = idempotency_key
        self.usage: list[dict[str, Any]] = []

    def report_usage(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cache_read_tokens: int = 0,
        cache_write_tokens: int = 0,
        spend: float | None = None,
        model: str = "",
    ) -> None:
        """Record the usage of a model call that the tool made itself. Multiple reports are summed.

        `input_tokens` includes cached tokens, and `spend` is in US dollars. None means unknown, not zero.
        """
        tokens = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
        }
        for name, amount in {**tokens, "spend": spend}.items():
            if amount is not None and not 0 <= amount < 1e15:
                raise ValueError(f"report_usage: {name} must be at least 0 and below 1e15, got {amount!r}")
        counts = {name: int(amount) for name, amount in tokens.items() if amount is not None}
        self.usage.append({**counts, "spend": None if spend is None else float(spend), "model": str(model)})


@overload
def tool[F: Callable[..., Any]](function: F, /) -> F: ...


@overload
def tool[F: Callable[..., Any]](
    *,
    repeatable: bool = False,
    idempotent: bool = False,
    same_if: Iterable[str] | None = None,
    stand_in: Callable[..., Any] | None = None,
) -> Callable[[F], F]: ...


def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    repeatable: bool = False,
    idempotent: bool = False,
    same_if: Iterable[str] | None = None,
    stand_in: Callable[..., Any] | None = None,
) -> Any:
    """Declare `function` as a tool. By default it is outward: it has external side effects, and experiments hold it.

    repeatable  It only reads or computes, so it is safe to re-execute, including in experiments.
    idempotent  It is outward, but may be retried after a crash with the same `ctx.idempotency_key`.
    same_if     The arguments compared to match a held request with a recorded one. By default, all of them.
    stand_in    A function with the tool's arguments that returns the result of a held request with no recorded outcome.
    """
    # A non-empty string is truthy, so `repeatable="no"` would let experiments execute an outward tool.
    if not isinstance(repeatable, bool) or not isinstance(idempotent, bool):
        raise WhipError("`repeatable` and `idempotent` take True or False")
    if stand_in is not None and not callable(stand_in):
        raise WhipError("`stand_in` takes a function", 'for example stand_in=lambda **args: {"id": "none"}')
    names = None if same_if is None else (same_if,) if isinstance(same_if, str) else tuple(same_if)

    def declare_tool(target: Callable[..., Any]) -> Callable[..., Any]:
        _require_callable(target)
        if (earlier := getattr(target, TOOL_ATTRIBUTE, None)) and earlier.function is target.__wrapped__:  # type: ignore[attr-defined]
            target = earlier.function  # Declared a second time, with other options.
        declaration = ToolDeclaration(target, repeatable, idempotent, names, stand_in)
        wrapper = _wrap_function(target, partial(_call_tool, declaration, _register_declaration(declaration)))
        setattr(wrapper, TOOL_ATTRIBUTE, declaration)
        return wrapper

    return declare_tool if function is None else declare_tool(function)


def _call_tool(tool: ToolDeclaration, is_imported_by_whip: bool, arguments: Arguments) -> Any:
    if (scope := current_scope.get()) is not None:
        return scope.call_tool(tool, arguments)
    if is_imported_by_whip and not tool.repeatable:  # No application code can reach this copy of the function.
        refuse_during_experiment(tool)
    return tool.function(*arguments[0], **arguments[1])


@overload
def workflow[F: Callable[..., Any]](function: F, /) -> F: ...


@overload
def workflow[F: Callable[..., Any]]() -> Callable[[F], F]: ...


def workflow(function: Callable[..., Any] | None = None, /) -> Any:
    """Declare the module-level `function` as a workflow. Its parameters are its inputs.

    A call from an application is a durable live run in the nearest project, and a call from another workflow is a
    child run. The function is re-executed in recovery and experiments, so it must do its I/O through tools.
    """
    if function is None:
        return workflow
    _require_callable(function)

    def call_workflow(arguments: Arguments) -> Any:
        if (scope := current_scope.get()) is not None:
            return scope.call_workflow(function, arguments)
        # The API is the top layer and is costly to import, so it is loaded by name on the first call.
        calls = import_module("whip.api.direct_calls")
        return (calls.await_workflow if _is_async(function) else calls.call_workflow)(function, arguments)

    _register_declaration(WorkflowDeclaration(function))
    wrapper = _wrap_function(function, call_workflow)
    setattr(wrapper, _WORKFLOW_ATTRIBUTE, function)
    return wrapper


@overload
def judge[F: Callable[..., Any]](function: F, /) -> F: ...


@overload
def judge[F: Callable[..., Any]]() -> Callable[[F], F]: ...


def judge(function: Callable[..., Any] | None = None, /) -> Any:
    """Declare `function` as a judge. It takes a run's record and returns a bool, a number or `{ok, score, reason}`."""
    if function is None:
        return judge
    _require_callable(function)
    _register_declaration(None)
    if not hasattr(function, "__globals__") and not is_judge(function):
        function = update_wrapper(partial(function), function)
    setattr(function, JUDGE_ATTRIBUTE, True)
    return function


def gauge[F: Callable[..., Any]](
    workflow: Callable[..., Any],
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    statistic: str | None = None,
    range: tuple[float, float] | None = None,
    name: str | None = None,
) -> Callable[[F], F]:
    """Declare the decorated judge as a gauge of `workflow`, named after the judge unless `name` is given.

    at_least, at_most  The bar. By default it is on the share of runs that pass.
    statistic          "mean", or a percentile such as "p90", puts the bar on the judge's scores.
    range              The lowest and highest score. The default is 0 to 1.
    """
    workflow_function = getattr(workflow, _WORKFLOW_ATTRIBUTE, None)
    if workflow_function is None:
        raise WhipError("`whip.gauge` takes a function with @whip.workflow", "write @whip.gauge(triage, at_least=0.9)")
    if name is not None and not (isinstance(name, str) and name.isidentifier()):
        raise WhipError(f'the `name` of a gauge must be an identifier, such as "refunded"; got {name!r}')
    bounds = _parse_range(range)
    bar = _parse_bar(at_least, at_most, statistic, bounds)

    def declare_gauge(function: F) -> F:
        _register_declaration(GaugeDeclaration(function, workflow_function, bar, bounds, name))
        return judge(function)

    return declare_gauge


def _parse_range(bounds: Any) -> tuple[float, float] | None:
    match bounds:
        case None:
            return None
        case (int() | float() as low, int() | float() as high) if -1e300 < low < high < 1e300:
            return float(low), float(high)
    raise WhipError(f"`range` takes the lowest and the highest score, as in (1, 5); got {bounds!r}")


def _parse_bar(
    at_least: float | None, at_most: float | None, statistic: str | None, bounds: tuple[float, float] | None
) -> _Bar | None:
    threshold = at_most if at_least is None else at_least
    if threshold is None and statistic is None:
        return None
    if (at_least is None) == (at_most is None) or not isinstance(threshold, int | float) or threshold != threshold:
        raise WhipError(f"expected a number for exactly one of at_least and at_most; got {at_least=}, {at_most=}")
    direction: Literal["at least", "at most"] = "at most" if at_least is None else "at least"
    if percentile := re.fullmatch(r"p([1-9]\d?(?:\.\d+)?)", str(statistic)):
        return "quantile", direction, float(threshold), "ok", float(percentile[1])
    if statistic not in (None, "mean"):
        raise WhipError(f'`statistic` takes "mean" or a percentile such as "p90"; got {statistic!r}')
    low, high = bounds if bounds and statistic else (0, 1)
    if not low <= threshold <= high or threshold == (high if at_least is None else low):
        hint = "a mean outside 0 to 1 needs `range=`" if statistic else "a share of 90% is written 0.9"
        raise WhipError(f"a bar of {direction} {threshold} says nothing about values from {low} to {high}", hint)
    return "mean" if statistic else "rate", direction, float(threshold), "ok", 0.0


def is_judge(function: object) -> bool:
    return getattr(function, JUDGE_ATTRIBUTE, None) is True


def _require_callable(function: object) -> None:
    if not callable(function):
        raise WhipError(
            f"only a function can be a tool, a judge or a workflow, not {function!r}", "give options by name"
        )


def _is_async(function: Callable[..., Any]) -> bool:
    from inspect import iscoroutinefunction

    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def _wrap_function(function: Callable[..., Any], call: Callable[[Arguments], Any]) -> Callable[..., Any]:
    """Return a function with the signature of `function` that hands its arguments to `call`."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call((args, kwargs))

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        return call((args, kwargs))

    return cast(Callable[..., Any], wraps(function)(call_async if _is_async(function) else call_sync))


def _register_declaration(declaration: Declaration | None) -> bool:
    """Note `declaration` in the module that is being imported, and return whether whip itself imports that."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>":
            EXECUTED_MODULE_CODE[frame.f_code.co_filename] = frame.f_code
            frames.append(frame)
        frame = frame.f_back
    if not frames or "<locals>" in getattr(declaration and declaration.function, "__qualname__", ""):
        return False
    namespace = frames[0].f_globals
    is_imported_by_whip = isinstance(namespace["__builtins__"], dict) and "__whip_name__" in namespace
    if declaration is not None:
        namespace.setdefault(DECLARATIONS_GLOBAL, []).append((declaration, frames[0].f_lineno))
    if isinstance(declaration, WorkflowDeclaration) and not is_imported_by_whip and (file := namespace.get("__file__")):
        _note_host_module(os.path.realpath(file), namespace["__name__"])
    return is_imported_by_whip


def _note_host_module(path: str, name: str) -> None:
    names, now = list(sys.modules), time.time()
    if name not in HOST_IMPORT_TIMES and name in sys.modules:  # It is still executing, so it precedes its imports.
        HOST_IMPORT_TIMES.update(dict.fromkeys(names[names.index(name) :], now) | HOST_IMPORT_TIMES)
    HOST_WORKFLOW_MODULES[path], HOST_IMPORT_TIMES[name] = name, now
