"""Type-checks and lowers unary, binary and logical operators."""

from typing import Any

from whip.language import ir
from whip.language import syntax as s
from whip.language.lower.assignability import can_be_equal, is_assignable, widen_type
from whip.language.lower.literals import OPTIONAL_HINT, LiteralChecker
from whip.language.lower.scope import ERROR_VALUE, NULL, Scope, TypedExpr, is_path, join_conditions
from whip.schema import types as t
from whip.schema.validation import format_type

_NUMBERS = (t.INT, t.FLOAT)
_TEMPORAL = (t.TIME, t.DURATION)


class OperatorChecker(LiteralChecker):
    def check_condition(self, expr: s.Expr, scope: Scope, description: str = "a condition") -> ir.Expr:
        return self.check_expr(expr, scope, t.BOOL, description)

    def infer_logical(self, expr: s.Logical, scope: Scope) -> TypedExpr:
        operands = []
        for operand in expr.operands:
            operands.append(self.check_condition(operand, scope, f"each side of `{expr.op}`"))
            scope = scope.assume_condition(operands[-1], expr.op == "and")
        return TypedExpr(join_conditions(expr.op, operands), t.BOOL)

    def infer_unary(self, expr: s.Unary, scope: Scope) -> TypedExpr:
        value = self.infer_expr(expr.operand, scope)
        if expr.op == "not":
            if is_assignable(value.type, t.BOOL):
                return TypedExpr(_build_not(self.convert_value(value, t.BOOL, expr.operand, scope, "this")), t.BOOL)
            return self._report_operands(expr, "not", value)
        type = widen_type(value.type)
        if type == t.DURATION:
            negated = ir.Builtin("negate", (_convert_to_millis(value.expr, type),))
            return TypedExpr(ir.Builtin("duration", (negated,)), type)
        if type in _NUMBERS and isinstance(value.expr, ir.Const):
            return TypedExpr(ir.Const(0 - value.expr.value), type)
        if type in (*_NUMBERS, t.ANY):
            return TypedExpr(ir.Builtin("negate", (value.expr,)), type, int_division=value.int_division)
        return self._report_operands(expr, "-", value)

    def infer_binary(self, expr: s.BinaryExpr, scope: Scope) -> TypedExpr:
        if expr.op in ("in", "not in"):
            test = self._lower_membership(expr, scope)
            return TypedExpr(test if expr.op == "in" else _build_not(test), t.BOOL)
        if expr.op in ("+", "-", "*", "/"):
            return self._infer_arithmetic(expr, self.infer_expr(expr.left, scope), self.infer_expr(expr.right, scope))
        left, right = self._infer_operands(expr, scope)
        if expr.op in ("==", "!="):
            self._check_comparable(left, expr.left, right, expr.right, scope)
            return TypedExpr(_build_equality(expr.op, left, right), t.BOOL)
        return self._infer_ordering(expr, left, right, scope)

    def _infer_operands(self, expr: s.BinaryExpr, scope: Scope) -> tuple[TypedExpr, TypedExpr]:
        """Infer both operands of `expr`. A literal or unbound name on the left is inferred from the right's type."""
        first = expr.left
        is_unbound_name = isinstance(first, s.Word) and not scope.find_value(first.text)
        if is_unbound_name or isinstance(first, s.RecordExpr | s.ListExpr):
            right = self.infer_expr(expr.right, scope)
            return self.infer_expr(first, scope, right.type), right
        left = self.infer_expr(first, scope)
        return left, self.infer_expr(expr.right, scope, left.type)

    def _check_comparable(
        self, left: TypedExpr, left_span: s.Span, right: TypedExpr, right_span: s.Span, scope: Scope
    ) -> None:
        self._check_mixed_numbers(left, right)
        for operand, other, span in ((left, right, right_span), (right, left, left_span)):
            type = t.strip_optional(operand.type)
            if isinstance(other.expr, ir.Const) and isinstance(literal := other.expr.value, str | int):
                if isinstance(type, t.Choice) and not isinstance(operand.expr, ir.Const):
                    if not type.has_value(literal):
                        self.report_unknown_value(literal, type, span)
                    return
                if type in _TEMPORAL and other.type == t.STRING:
                    self.convert_value(other, type, span, scope, "this")
                    return
        if not can_be_equal(left.type, right.type, left.by_shape or right.by_shape):
            message = f"{format_type(left.type)} and {format_type(right.type)} are never equal"
            self.report.add_error("wrong-type", message, right_span)

    def _check_mixed_numbers(self, left: TypedExpr, right: TypedExpr) -> None:
        for operand, other in ((left, right), (right, left)):
            if t.strip_optional(other.type) == t.FLOAT:
                self.reject_int_division(operand, "the result is combined or compared with a float")

    def infer_container(self, expr: s.Expr, scope: Scope) -> TypedExpr:
        """Infer `expr` where a list or a map is expected, so that `{ … }` is a map and not a record."""
        return self.infer_expr(expr, scope, t.MapType(t.ANY) if isinstance(expr, s.RecordExpr) else t.ANY)

    def _lower_membership(self, expr: s.BinaryExpr, scope: Scope) -> ir.Expr:
        if isinstance(expr.right, s.ListExpr):
            item, options = self.infer_expr(expr.left, scope), []
            for node in expr.right.items:
                options.append(self.infer_expr(node, scope, item.type))
                self._check_comparable(item, expr.left, options[-1], node, scope)
            return _build_membership(item, options)
        container = self.infer_container(expr.right, scope)
        if isinstance(container.type, t.ListType):
            item = self.infer_expr(expr.left, scope, container.type.item)
            element = TypedExpr(container.expr, container.type.item, container.by_shape)
            self._check_comparable(element, expr.right, item, expr.left, scope)
        else:
            item = self.infer_expr(expr.left, scope)
            if isinstance(container.type, t.MapType):
                if not is_key(t.strip_optional(item.type)):
                    self._report_operands(expr, expr.op, item, container)
            elif container.type != t.ANY and not (
                is_assignable(container.type, t.STRING) and is_assignable(item.type, t.STRING)
            ):
                self._report_operands(expr, expr.op, item, container)
        return ir.Binary("in", item.expr, container.expr)

    def _infer_ordering(self, expr: s.BinaryExpr, left: TypedExpr, right: TypedExpr, scope: Scope) -> TypedExpr:
        op: Any = expr.op
        self._check_mixed_numbers(left, right)
        for type in _TEMPORAL:
            if type in (left.type, right.type):
                sides = ((left, expr.left), (right, expr.right))
                left_millis, right_millis = (
                    _convert_to_millis(self.convert_value(side, type, span, scope, f"each side of `{op}`"), type)
                    for side, span in sides
                )
                return TypedExpr(ir.Binary(op, left_millis, right_millis), t.BOOL)
        if any(is_assignable(left.type, type) and is_assignable(right.type, type) for type in (t.FLOAT, t.STRING)):
            return TypedExpr(ir.Binary(op, left.expr, right.expr), t.BOOL)
        return self._report_operands(expr, op, left, right)

    def _infer_arithmetic(self, expr: s.BinaryExpr, left: TypedExpr, right: TypedExpr) -> TypedExpr:
        op: Any = expr.op
        left_type, right_type = widen_type(left.type), widen_type(right.type)
        if left is ERROR_VALUE or right is ERROR_VALUE:
            return ERROR_VALUE
        plain = ir.Binary(op, left.expr, right.expr)
        self._check_mixed_numbers(left, right)
        int_division = left.int_division or right.int_division
        if left_type == right_type == t.INT:
            return TypedExpr(plain, t.INT, int_division=int_division or (expr if op == "/" else None))
        if left_type in _NUMBERS and right_type in _NUMBERS:
            return TypedExpr(plain, t.FLOAT)
        if op == "+" and left_type == right_type == t.STRING:
            return TypedExpr(plain, t.STRING)
        if t.ANY in (left_type, right_type) and left_type not in _TEMPORAL and right_type not in _TEMPORAL:
            if op == "/" and t.FLOAT not in (left_type, right_type):
                # A label has no declared type, so 9 and 9.0 must give the same quotient.
                plain = ir.Binary("/", ir.Binary("*", ir.Const(1.0), left.expr), right.expr)
            is_float = t.FLOAT in (left_type, right_type)
            return TypedExpr(plain, t.ANY, int_division=None if is_float else int_division)
        numeric = ir.Binary(op, _convert_to_millis(left.expr, left_type), _convert_to_millis(right.expr, right_type))
        if op == "+" and (left_type, right_type) == (t.DURATION, t.TIME):
            left, right, left_type, right_type = right, left, right_type, left_type
        if op in "+-" and (left_type, right_type) == (t.TIME, t.DURATION):
            offset = _convert_to_millis(right.expr, right_type)
            offset = offset if op == "+" else ir.Builtin("negate", (offset,))
            return TypedExpr(ir.Builtin("shift", (left.expr, offset)), t.TIME)
        if (
            (op in "+-" and left_type == right_type == t.DURATION)
            or (op == "-" and left_type == right_type == t.TIME)
            or (op in "*/" and left_type == t.DURATION and right_type in _NUMBERS)
            or (op == "*" and left_type in _NUMBERS and right_type == t.DURATION)
        ):
            return TypedExpr(ir.Builtin("duration", (numeric,)), t.DURATION)
        return self._report_operands(expr, op, left, right)

    def _report_operands(self, span: s.Span, op: str, *operands: TypedExpr) -> TypedExpr:
        types = [operand.type for operand in operands]
        hint = OPTIONAL_HINT if any(isinstance(type, t.OptionalType) for type in types) else None
        if op == "not" and not hint:
            hint = "`not` binds tighter than a comparison, so write `not (a == b)`"
        if not any(operand is ERROR_VALUE for operand in operands):
            message = f"`{op}` does not apply to {' and '.join(map(format_type, types))}"
            self.report.add_error("wrong-type", message, span, hint)
        return ERROR_VALUE


def is_key(type: t.Type) -> bool:
    return is_assignable(type, t.STRING) or (isinstance(type, t.Choice) and type.kind == "enum")


def _build_not(condition: ir.Expr) -> ir.Expr:
    return ir.Builtin("not", (condition,))


def _convert_to_millis(expr: ir.Expr, type: t.Type) -> ir.Expr:
    return ir.Builtin("millis" if type == t.DURATION else "epoch_millis", (expr,)) if type in _TEMPORAL else expr


def _build_equality(op: Any, left: TypedExpr, right: TypedExpr) -> ir.Expr:
    """Build the comparison `left op right`. Times and durations have many spellings, so compare their milliseconds."""
    plain = ir.Binary(op, left.expr, right.expr)
    type = next((type for side in (left, right) if (type := t.strip_optional(side.type)) in _TEMPORAL), None)
    if type is None or NULL in (left.expr, right.expr):
        return plain
    numeric = ir.Binary(op, _convert_to_millis(left.expr, type), _convert_to_millis(right.expr, type))
    nullable = [side.expr for side in (left, right) if isinstance(side.type, t.OptionalType)]
    if not nullable:
        return numeric
    if not all(map(is_path, nullable)):
        return plain
    null_checks: list[ir.Expr] = [ir.Builtin("exists", (side,)) for side in nullable]
    equal = ir.Binary("==", numeric.left, numeric.right)
    same = ir.Binary("or", ir.Binary("==", left.expr, right.expr), join_conditions("and", [*null_checks, equal]))
    return same if op == "==" else _build_not(same)


def _build_membership(item: TypedExpr, options: list[TypedExpr]) -> ir.Expr:
    if options and t.strip_optional(item.type) in _TEMPORAL and is_path(item.expr):
        return join_conditions("or", [_build_equality("==", item, option) for option in options])
    return ir.Binary("in", item.expr, ir.ListOf(tuple(option.expr for option in options)))
