"""The bindings visible to an expression, and the null checks and `case` matches known to hold there."""

from collections.abc import Iterator
from itertools import chain
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from whip.language import ir
from whip.language import syntax as s
from whip.language.lower.symbols import Namespace
from whip.schema import types as t

NULL = ir.Const(None)
_ROOTS = (ir.Trigger, ir.Row, ir.Local, ir.ValueOf, ir.FailureOf, ir.MilestoneOf)
_MAX_PATH_LENGTH = 16
_MAX_NON_NULL_PATHS = 1000  # Adding a path copies the set, so its size is bounded.


class TypedExpr(Struct, frozen=True):
    expr: ir.Expr
    type: t.Type
    by_shape: bool = False  # The value comes from another workflow, so it is typed structurally.
    is_lookup: bool = False  # The value is a map item, so it may be converted to a union of literals.
    trigger: int | None = None  # The index of the matched fact that the value is, for `done`.
    outcome: OutcomeValues | None = None  # Set if the value is an effect's outcome, for `case`.
    int_division: s.Span | None = None  # A division of two ints that this number is computed from.


class OutcomeValues(Struct, frozen=True):
    """The values that `case` binds for an effect's outcome: `success` for `Completed`, and otherwise `failure`."""

    success: TypedExpr
    failure: TypedExpr


ERROR_VALUE = TypedExpr(NULL, t.ANY)
"""Replaces an expression whose error has been reported. It is assignable to every type, so errors do not cascade."""


class Scope(Struct, frozen=True):
    names: Namespace
    values: dict[str, TypedExpr] = {}
    non_null: frozenset[ir.Expr] = frozenset()  # Optional values that are known not to be null.
    arms: frozenset[tuple[ir.Expr, t.Json]] = frozenset()  # `(subject, value)` for each enclosing `case` arm.
    effects: frozenset[str] = frozenset()  # The names of the effects in the rule or action.
    in_body: bool = False
    is_data: bool = False  # True in a table or test, where a string may denote a variant or an agent, as in JSON.
    by_shape: bool = False  # True in the input of another workflow, which is typed structurally.
    answer_type: t.Type | None = None  # In a prompt, the return type of the model call.
    rows: tuple[tuple[ir.Expr, t.ClassType], ...] = ()  # Records whose fields are in scope, innermost first.

    def find_value(self, name: str) -> TypedExpr | None:
        for row, type in self.rows:
            if name in type.fields:
                return TypedExpr(ir.Field(row, name), type.fields[name].type)
        return self.values.get(name)

    def iter_names(self) -> Iterator[str]:
        return chain(self.values, *(type.fields for _, type in self.rows))

    def bind_row(self, row: ir.Expr, type: t.ClassType) -> Scope:
        return replace(self, rows=((row, type), *self.rows))

    def bind_values(self, values: dict[str, TypedExpr]) -> Scope:
        return replace(self, values=self.values | values) if values else self

    def assume_condition(self, condition: ir.Expr, is_true: bool = True) -> Scope:
        paths = set(_iter_non_null_paths(condition, is_true))
        if paths <= self.non_null or len(self.non_null) > _MAX_NON_NULL_PATHS:
            return self
        return replace(self, non_null=self.non_null | paths)

    def narrow_type(self, value: TypedExpr) -> TypedExpr:
        if isinstance(value.type, t.OptionalType) and is_path(value.expr) and value.expr in self.non_null:
            return replace(value, type=value.type.inner)
        return value

    def has_matched(self, subject: ir.Expr, value: t.Json) -> bool:
        return is_path(subject) and (subject, value) in self.arms


def is_path(expr: ir.Expr) -> bool:
    """Return whether `expr` is a chain of field accesses and constant lookups on an immutable value."""
    for _ in range(_MAX_PATH_LENGTH):
        if isinstance(expr, ir.Field) or (isinstance(expr, ir.Index) and _is_key(expr.key)):
            expr = expr.base
        else:
            return isinstance(expr, _ROOTS)
    return False


def _is_key(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Const) and isinstance(expr.value, str | int)


def _iter_non_null_paths(condition: ir.Expr, is_true: bool) -> Iterator[ir.Expr]:
    match condition:
        case ir.Builtin("not", (inner,)):
            yield from _iter_non_null_paths(inner, not is_true)
        case ir.Builtin("exists" | "empty" as name, (tested,)) if is_true == (name == "exists"):
            yield from _iter_path_prefixes(tested)
        case ir.Binary("and" | "or" as op, left, right) if is_true == (op == "and"):
            yield from _iter_non_null_paths(left, is_true)
            yield from _iter_non_null_paths(right, is_true)
        case ir.Binary("==" | "!=" as op, left, right):
            for tested, other in ((left, right), (right, left)):
                if isinstance(other, ir.Const) and (other.value is None) != (is_true == (op == "==")):
                    yield from _iter_path_prefixes(tested)


def _iter_path_prefixes(path: ir.Expr) -> Iterator[ir.Expr]:
    while is_path(path):
        yield path
        path = path.base if isinstance(path, ir.Field | ir.Index) else NULL


def join_conditions(op: Literal["and", "or"], conditions: list[ir.Expr]) -> ir.Expr:
    """Join `conditions` with `op` as a balanced tree, so that its depth is logarithmic."""
    if len(conditions) == 1:
        return conditions[0]
    half = len(conditions) // 2
    return ir.Binary(op, join_conditions(op, conditions[:half]), join_conditions(op, conditions[half:]))
