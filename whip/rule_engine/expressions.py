"""Compiles expressions to closures, once. User text is never handed to Python's `eval`."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, assert_never

from whip.errors import WhipError
from whip.history.fact_index import Fact, IndexSpec, Watcher
from whip.history.ids import encode_canonical
from whip.history.run_state import Effect, RunState, get_failure
from whip.language import ir
from whip.rule_engine.query_planner import Lookup, plan_lookup
from whip.schema import validation
from whip.schema.types import Json


class EvaluationError(WhipError):
    """An expression cannot be evaluated."""


class MissingKeyError(EvaluationError):
    """A map key or list index does not exist."""


class EvaluationScope:
    """The state, variables and trigger facts that an expression can read."""

    __slots__ = ("facts", "firing", "locals", "rows", "state", "watcher")

    def __init__(
        self, state: RunState, locals: dict[str, Json] | None = None, facts: Sequence[Fact] = (), firing: str = ""
    ) -> None:
        self.state = state
        self.locals = {} if locals is None else locals
        self.facts = facts
        self.firing = firing
        self.rows: dict[int, Json] = {}
        self.watcher: Watcher | None = None
        """Called when the result of a query evaluated in this scope may have changed."""

    def get_effect(self, slot: str) -> Effect:
        try:
            return self.state.effects[f"{self.firing}/{slot}"]
        except KeyError:
            raise EvaluationError(f"the effect `{slot}` was never requested") from None


type CompiledExpr = Callable[[Any], Json]


def compile_expr(expr: ir.Expr, subject: ir.Expr | None = None) -> CompiledExpr:
    """Compile `expr` to a function of an `EvaluationScope`.

    If `subject` is given, it is the only input that `expr` reads, and the function takes its value instead.
    """
    if subject is not None and expr == subject:
        return lambda value: value
    match expr:
        case ir.Const(value):
            return lambda _: value
        case ir.Field(ir.Trigger(index), name) if subject is None:
            return lambda scope: scope.facts[index].value.get(name)
        case ir.Field(base, name):
            record = compile_expr(base, subject)
            return lambda scope: base_value.get(name) if type(base_value := record(scope)) is dict else None
        case ir.Trigger(index):
            return lambda scope: scope.facts[index].value
        case ir.Row(depth):
            return lambda scope: scope.rows[depth]
        case ir.Local(name):
            return lambda scope: scope.locals.get(name)
        case ir.ValueOf(slot):
            return lambda scope: outcome.value if (outcome := scope.get_effect(slot).outcome) else None
        case ir.FailureOf(slot):
            return lambda scope: build_failure_fields(scope.get_effect(slot), scope.state.start.run)
        case ir.StatusOf(slot):
            return lambda scope: scope.get_effect(slot).status
        case ir.MilestoneOf(slot, name):
            return lambda scope: (scope.get_effect(slot).milestones or {}).get(name)
        case ir.Template(parts):
            return _compile_template([compile_expr(part, subject) for part in parts])
        case ir.ListOf(items):
            members = [compile_expr(item, subject) for item in items]
            return lambda scope: [member(scope) for member in members]
        case ir.RecordOf(fields):
            named = [(name, compile_expr(field, subject)) for name, field in fields.items()]
            return lambda scope: {name: field(scope) for name, field in named}
        case ir.Index(base, key):
            return _compile_call("[]", _get_item, compile_expr(base, subject), compile_expr(key, subject))
        case ir.Binary(op, left, right):
            return _compile_binary(op, compile_expr(left, subject), compile_expr(right, subject))
        case ir.Builtin("exists", (tested,)):
            return _compile_exists(compile_expr(tested, subject))
        case ir.Builtin(name, args):
            return _compile_call(name, _BUILTINS[name], *(compile_expr(arg, subject) for arg in args))
        case ir.Convert(value, type_):
            return _compile_call("as", validation.get_validator(type_), compile_expr(value, subject))
        case ir.Query():
            return _compile_query(expr)
    assert_never(expr)


def build_failure_fields(effect: Effect, run: str) -> dict[str, Json]:
    failure = get_failure(effect)
    return {
        "reason": failure.reason,
        "summary": failure.reason,
        "kind": failure.kind,
        "effect_id": effect.id,
        "run_id": run,
        "exit_code": failure.exit_code,
        "error_class": failure.error_class,
        "http_status": failure.http_status,
        "raw": failure.raw,
    } | failure.fields


def compile_lookup(
    name: str, subject: ir.Expr, lookup: Lookup
) -> tuple[IndexSpec, Callable[[EvaluationScope], Hashable]]:
    """Return the index specification for `lookup` and a function that computes the key to look up."""
    key = _compile_key([compile_expr(key, subject) for key in lookup.keys], _UNREACHABLE) if lookup.keys else None
    spec = IndexSpec(name, compile_filter(lookup.filters, subject), key)
    return spec, _compile_key([compile_expr(probe) for probe in lookup.probes], on_error=_ABSENT)


def compile_filter(filters: Sequence[ir.Expr], subject: ir.Expr) -> Callable[[Json], bool] | None:
    if not filters:
        return None
    predicate = _compile_conjunction([compile_expr(condition, subject) for condition in filters])

    def test_value(value: Json) -> bool:
        try:
            return bool(predicate(value))
        except EvaluationError:  # Only for a null that an earlier conjunct of the full condition excludes.
            return False

    return test_value


_UNREACHABLE, _ABSENT = object(), object()


def _compile_key(parts: list[CompiledExpr], on_error: Hashable) -> Callable[[Any], Hashable]:
    if not parts:
        return lambda _: None

    def compute_key(source: Any) -> Hashable:
        try:
            values = [part(source) for part in parts]
        except EvaluationError:
            return on_error
        return _make_hashable(values[0] if len(values) == 1 else values)

    return compute_key


def _make_hashable(value: Json) -> Hashable:
    if type(value) is list:
        return tuple([_make_hashable(item) for item in value])
    if type(value) is dict:
        return frozenset([(name, _make_hashable(item)) for name, item in value.items()])
    return value  # type: ignore[no-any-return]


def _compile_query(query: ir.Query) -> CompiledExpr:
    op, depth, row = query.op, query.depth, ir.Row(query.depth)
    lookup = plan_lookup(query.where, row)
    spec, probe = compile_lookup(query.name if query.over == "facts" else f"effect {query.name}", row, lookup)
    residual = _compile_conjunction(list(map(compile_expr, lookup.residual))) if lookup.residual else None
    emptiness = op in ("empty", "exists")

    def run_query(scope: EvaluationScope) -> Json:
        index, key = scope.state.get_index(spec), probe(scope)
        if scope.watcher:
            index.watch_key(key, scope.watcher, emptiness_only=emptiness and residual is None)
        bucket = index.get_bucket(key)
        if residual is None and op != "collect":
            return bucket.size if op == "count" else (bucket.size == 0) == (op == "empty")
        matches = []
        for fact in bucket:
            scope.rows[depth] = fact.value
            if residual is None or residual(scope):
                if emptiness:
                    return op == "exists"
                matches.append(fact)
        if op == "collect":
            return [fact.value for fact in sorted(matches, key=operator.attrgetter("order"))]
        return len(matches) if op == "count" else op == "empty"

    return run_query


def _compile_conjunction(conditions: list[CompiledExpr]) -> CompiledExpr:
    if len(conditions) == 1:
        return conditions[0]
    return lambda scope: all(condition(scope) for condition in conditions)


def _compile_binary(op: str, left: CompiledExpr, right: CompiledExpr) -> CompiledExpr:
    match op:
        case "and":
            return lambda scope: bool(left(scope) and right(scope))
        case "or":
            return lambda scope: bool(left(scope) or right(scope))
        case "==":
            return lambda scope: left(scope) == right(scope)
        case "!=":
            return lambda scope: left(scope) != right(scope)
    return _compile_call(op, _OPERATORS[op], left, right)


def _compile_call(name: str, function: Callable[..., Json], *operands: CompiledExpr) -> CompiledExpr:
    def call_function(scope: Any) -> Json:
        arguments = [operand(scope) for operand in operands]
        try:
            return function(*arguments)
        except EvaluationError:
            raise
        except WhipError as error:
            raise EvaluationError(error.message) from None
        except TypeError, ValueError, OverflowError:
            operand_text = " and ".join(map(_abbreviate_value, arguments))
            raise EvaluationError(f"`{name}` does not apply to {operand_text}") from None

    return call_function


def _compile_exists(operand: CompiledExpr) -> CompiledExpr:
    def test_exists(scope: Any) -> bool:
        try:
            return operand(scope) is not None
        except MissingKeyError:
            return False

    return test_exists


def _compile_template(pieces: list[CompiledExpr]) -> CompiledExpr:
    render_value = validation.render_value

    def render_template(scope: Any) -> str:
        texts, size = [], 0
        for piece in pieces:
            texts.append(text := render_value(piece(scope)))
            if (size := size + len(text)) > validation.MAX_PAYLOAD_BYTES:
                raise _build_size_error()
        return "".join(texts)

    return render_template


def _add_values(left: Json, right: Json) -> Json:
    total = left + right
    if type(total) is str and len(total) > validation.MAX_PAYLOAD_BYTES:
        raise _build_size_error()
    return _check_range(total)


def _check_size(value: Json) -> Json:
    """Return `value`, or raise if it is too large or deep. Shared parts are measured once, to stay linear in time."""
    sizes: dict[int, int] = {}

    def measure_size(part: Json, depth: int) -> int:
        if type(part) is not list and type(part) is not dict:
            return len(part) + 2 if type(part) is str else 1
        if id(part) not in sizes:
            if depth >= validation.MAX_DEPTH:
                raise EvaluationError(f"a value nests more than {validation.MAX_DEPTH} levels deep")
            members = [*part, *part.values()] if isinstance(part, dict) else part
            sizes[id(part)] = 1 + sum([1 + measure_size(member, depth + 1) for member in members])
        return sizes[id(part)]

    if measure_size(value, 0) > validation.MAX_PAYLOAD_BYTES:
        raise _build_size_error()
    return value


def _build_size_error() -> EvaluationError:
    return EvaluationError(f"a value has grown past the limit of {validation.MAX_PAYLOAD_BYTES:,} bytes")


def _get_item(container: Json, key: Json) -> Json:
    if type(container) is dict and key in container:
        return container[key]
    if type(container) is list and type(key) is int and 0 <= key < len(container):
        return container[key]
    key_kind = "item" if isinstance(container, list) else "key"
    raise MissingKeyError(f"there is no {key_kind} {_abbreviate_value(key)} in {_abbreviate_value(container)}")


def _check_range(number: Json) -> Json:
    if (type(number) is int and abs(number) >= 2**63) or (type(number) is float and not math.isfinite(number)):
        raise EvaluationError("the result is out of the numeric range")
    return number


def _multiply_numbers(left: Json, right: Json) -> Json:
    if not isinstance(left, int | float) or not isinstance(right, int | float):
        raise TypeError  # Python would repeat a string or a list.
    return _check_range(left * right)


def _divide_numbers(left: Json, right: Json) -> Json:
    if right == 0:
        raise EvaluationError("division by zero")
    if type(left) is int and type(right) is int:
        quotient = abs(left) // abs(right)
        return quotient if (left < 0) == (right < 0) else -quotient
    return _check_range(left / right)


def _abbreviate_value(value: Json) -> str:
    text = encode_canonical(value).decode()
    return text if len(text) <= 60 else f"{text[:59]}…"


_OPERATORS: dict[str, Callable[[Json, Json], Json]] = {
    "+": _add_values,
    "-": lambda left, right: _check_range(left - right),
    "*": _multiply_numbers,
    "/": _divide_numbers,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, container: item in container,
}
_BUILTINS: dict[str, Callable[..., Json]] = {
    "not": operator.not_,
    "negate": operator.neg,
    "count": len,
    "empty": lambda value: value is None or len(value) == 0,
    "bounded": _check_size,
    "millis": validation.parse_duration,
    "epoch_millis": validation.parse_time,
    "duration": lambda millis: validation.format_duration(round(millis)),
    "shift": validation.shift_time,
}
