"""Lowers the patterns of a `case` statement, and checks that they are exhaustive."""

from msgspec.structs import replace

from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import format_names
from whip.language.lower.assignability import is_assignable
from whip.language.lower.expressions import ExpressionChecker
from whip.language.lower.scope import ERROR_VALUE, NULL, Scope, TypedExpr, is_path
from whip.schema import types as t
from whip.schema.validation import format_type, render_json

_OUTCOMES = {"Completed": "completed", "Failed": "failed", "TimedOut": "timed_out", "Cancelled": "cancelled"}
_WILDCARD, _SOME, _NONE = "_", "Some", "None"
_TRUE = ir.Const(True)

type _Match = tuple[list[str], ir.Expr, TypedExpr, Scope]
"""The values that a pattern covers, its condition, the value that its `as` binds, and the scope of its arm."""


class CaseChecker:
    """Lowers the arms of one `case` statement in order, tracking the values that are not yet covered."""

    def __init__(self, case: s.CaseStmt, subject: TypedExpr, expressions: ExpressionChecker) -> None:
        self._case, self._subject = case, subject
        self._exprs, self._report = expressions, expressions.report
        self._type = type = t.strip_optional(subject.type)
        self._has_errors = subject is ERROR_VALUE
        self._values: dict[str, t.Json] = {}  # Non-null values by pattern text. Empty if they are not enumerable.
        self._tested = subject.expr
        if subject.outcome:
            self._values = dict(_OUTCOMES)
        elif isinstance(type, t.SumType):
            self._values, self._tested = {name: name for name in type.variants}, ir.Field(subject.expr, "variant")
        elif isinstance(type, t.Choice):
            self._values = {render_json(v) if type.kind == "literal" else str(v): v for v in type.values}
        elif type == t.BOOL:
            self._values = {"true": True, "false": False}
        elif type is subject.type and type not in (t.STRING, t.INT, t.ANY) and not self._has_null_pattern():
            requirement = "`case` needs an enum, a union of literals, a bool or an optional"
            message = f"{requirement}, but this is {format_type(type)}"
            self._report.add_error("wrong-type", message, case.subject)
            self._has_errors = True
        self._null = "null" if _NONE in self._values else _NONE  # An enum may have a variant `None`.
        self._uncovered = dict.fromkeys(self._values or [_SOME if type is not subject.type else _WILDCARD])
        if type is not subject.type:
            self._uncovered[self._null] = None

    def _has_null_pattern(self) -> bool:
        return any(isinstance(arm.pattern, s.Word) and arm.pattern.text in (_SOME, _NONE) for arm in self._case.arms)

    def lower_arm(self, arm: s.CaseArm, scope: Scope) -> tuple[ir.Expr, Scope]:
        """Return the condition of `arm` and the scope of its body."""
        match = None if self._has_errors else self._match_pattern(arm.pattern, scope)
        if match is None:
            self._has_errors = True
        covered, test, bound, scope = match or ([], _TRUE, ERROR_VALUE, scope)
        if arm.binding:
            scope = scope.bind_values({arm.binding.text: bound})
        if covered and covered != [self._null] and not any(candidate in self._uncovered for candidate in covered):
            self._report.add_warning("unreachable", "earlier arms cover all the values of this arm", arm.pattern)
        if arm.where:
            condition = self._exprs.check_condition(arm.where, scope)
            return condition if test is _TRUE else ir.Binary("and", test, condition), scope.assume_condition(condition)
        for candidate in covered:
            self._uncovered.pop(candidate, None)
        return test, scope

    def _match_pattern(self, pattern: s.Word | s.Value | s.Text, scope: Scope) -> _Match | None:
        subject = self._subject
        non_null = replace(subject, type=self._type)
        exists = ir.Builtin("exists", (subject.expr,))
        spelling = self._normalize_pattern(pattern, scope)
        if spelling in self._values:
            value = self._values[spelling]
            return self._match_value(spelling, value, scope.assume_condition(exists))
        if spelling in (_WILDCARD, "default"):
            if self._null in self._uncovered:
                return list(self._uncovered), _TRUE, subject, scope
            if len(self._uncovered) == 1 and (last := next(iter(self._uncovered))) in self._values:
                scope = self._match_value(last, self._values[last], scope)[3]
            return list(self._uncovered), _TRUE, non_null, scope.assume_condition(exists)
        if spelling == _SOME and not subject.outcome:
            covered = [candidate for candidate in self._uncovered if candidate != self._null]
            return covered, exists, non_null, scope.assume_condition(exists)
        if spelling in (_NONE, "null") and not subject.outcome:
            return [self._null], ir.Builtin("not", (exists,)), TypedExpr(NULL, t.NULL), scope
        if not self._values and not isinstance(pattern, s.Word):
            literal = self._exprs.infer_expr(pattern, scope)
            if is_assignable(literal.type, self._type):
                return [], ir.Binary("==", subject.expr, literal.expr), non_null, scope.assume_condition(exists)
        description = "an outcome" if subject.outcome else format_type(subject.type)
        valid_patterns = [*self._values, *([_SOME, _NONE] if non_null != subject else [])]
        hint = f"the patterns are {format_names(valid_patterns[:20])}" if valid_patterns else None
        message = f"`{spelling}` is not a pattern for {description}"
        self._report.add_unknown("unknown-value", message, pattern, spelling, valid_patterns, hint)
        return None

    def _normalize_pattern(self, pattern: s.Word | s.Value | s.Text, scope: Scope) -> str:
        """Return the key in `_values`, the possible values of the `case` subject, that the arm's `pattern` matches.

        If there is none, return the pattern's text.
        """
        if not isinstance(pattern, s.Word):
            is_name = isinstance(pattern.value, str) and isinstance(self._values.get(pattern.value), str)
            return str(pattern.value) if is_name else render_json(pattern.value)
        enum, _, variant = pattern.text.rpartition(".")
        agent = scope.names.find_entry("agent", pattern.text)
        spellings = [pattern.text, render_json(pattern.text), agent.name if agent else ""]
        if (entry := scope.names.find_entry("type", enum)) and entry.definition == self._type:
            spellings.append(variant)
        return next((candidate for candidate in spellings if candidate in self._values), pattern.text)

    def _match_value(self, spelling: str, value: t.Json, scope: Scope) -> _Match:
        subject, type = self._subject, self._type
        bound = replace(subject, type=type)
        if subject.outcome:
            bound = subject.outcome.success if value == "completed" else subject.outcome.failure
            if value == "completed" and isinstance(self._case.subject, s.Word):
                scope = scope.bind_values({self._case.subject.text: bound})
        elif isinstance(type, t.SumType):
            payload = type.variants[spelling]
            fields: dict[str, ir.Expr] = {name: ir.Field(subject.expr, name) for name in payload.fields}
            bound = TypedExpr(ir.RecordOf(fields), payload, subject.by_shape)
        if is_path(self._tested):
            scope = replace(scope, arms=scope.arms | {(self._tested, value)})
        return [spelling], ir.Binary("==", self._tested, ir.Const(value)), bound, scope

    def check_exhaustive(self) -> None:
        if self._uncovered and not self._has_errors:
            uncovered = list(self._uncovered)
            missing = "every other value" if uncovered == [_WILDCARD] else format_names(uncovered[:20])
            hint = "add the missing arms, or `_ => { … }`"
            if any(arm.where for arm in self._case.arms):
                hint += "; an arm with `where` may not match"
            self._report.add_error("not-exhaustive", f"this `case` does not cover {missing}", self._case.subject, hint)
