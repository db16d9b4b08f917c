"""Type-checks and lowers names, field accesses, strings and queries."""

from itertools import chain

from msgspec.structs import replace

from whip.language import ir
from whip.language import syntax as s
from whip.language.lower.assignability import is_assignable
from whip.language.lower.literals import OPTIONAL_HINT
from whip.language.lower.operators import OperatorChecker, is_key
from whip.language.lower.output_format import build_output_format
from whip.language.lower.scope import ERROR_VALUE, Scope, TypedExpr
from whip.language.lower.type_resolution import FactKind, find_fact, require_fact
from whip.language.parse.expressions import UNREADABLE
from whip.schema import types as t
from whip.schema.validation import format_type

EFFECT_KINDS = (
    "schema.coerce", "agent.tell", "exec.command", "tool.call", "timer.wait", "workflow.invoke", "signal.emit",
)  # fmt: skip
_STATUS = t.Choice(("pending", "completed", "failed", "timed_out", "cancelled"))
_EFFECT_ROW = t.make_record_type({"id": t.STRING, "kind": t.STRING, "target": t.STRING, "status": _STATUS})
_TYPES: dict[type, t.Type] = {bool: t.BOOL, int: t.INT, float: t.FLOAT, type(None): t.NULL}
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null", "nil": "null"}
_EMPTY_RESULTS = {"count": 0, "empty": True, "exists": False}


class ExpressionChecker(OperatorChecker):
    def infer_expr(self, expr: s.Expr, scope: Scope, expected: t.Type = t.ANY) -> TypedExpr:
        match expr:
            case s.MemberAccess():
                return self._infer_member(expr, scope)
            case s.Word():
                return self._infer_name(expr, scope, t.strip_optional(expected))
            case s.Text():
                return TypedExpr(self.lower_text(expr, scope), t.STRING)
            case s.Value():
                return TypedExpr(ir.Const(expr.value), _TYPES[type(expr.value)])
            case s.BinaryExpr():
                return self.infer_binary(expr, scope)
            case s.RecordExpr():
                return self.infer_record(expr, scope, t.strip_optional(expected))
            case s.Logical():
                return self.infer_logical(expr, scope)
            case s.BuiltinCall():
                return self._infer_builtin(expr, scope)
            case s.ListExpr():
                return self.infer_list(expr.items, scope, t.strip_optional(expected))
            case s.Unary():
                return self.infer_unary(expr, scope)
            case s.Subscript():
                return self._infer_subscript(expr, scope)
        return TypedExpr(ir.Const(expr.text), t.DURATION)

    def lower_text(self, text: s.Text, scope: Scope) -> ir.Expr:
        if len(text.parts) == 1:
            return ir.Const(text.value)
        parts = (ir.Const(p) if isinstance(p, str) else self.infer_expr(p, scope).expr for p in text.parts if p != "")
        return ir.Template(tuple(parts))

    def lower_prompt(self, text: s.Text, scope: Scope, answer_type: t.Type) -> ir.Expr:
        return self.lower_text(text, replace(scope, answer_type=answer_type))

    # Names

    def _infer_name(self, word: s.Word, scope: Scope, expected: t.Type) -> TypedExpr:
        name, value = word.text, scope.find_value(word.text)
        if isinstance(expected, t.Choice) and expected.has_value(name):
            if value is None or not (is_key(t.strip_optional(value.type)) and value.outcome is None):
                return TypedExpr(ir.Const(name), expected)
        elif isinstance(expected, t.SumType) and name in expected.variants and value is None:
            return self.infer_variant(word, expected, scope)
        if value is None:
            return self._resolve_constant(word, scope) or self._report_unknown_name(word, scope, expected)
        if value.outcome:
            hint = f"match on it: `case {name} {{ Completed as value => …  _ => … }}`"
            message = f"`{name}` is an outcome here, and may have no value"
            self.report.add_error("value-outside-after", message, word, hint)
            return ERROR_VALUE
        return scope.narrow_type(value)

    def _resolve_constant(self, word: s.Word, scope: Scope) -> TypedExpr | None:
        """Resolve `word` as an agent or an enum variant, qualified or not. Return None if it is neither."""
        names = scope.names
        if agent := names.find_entry("agent", word.text):
            return TypedExpr(ir.Const(agent.name), t.Choice((agent.name,), "agent"))
        enum, _, name = word.text.rpartition(".")
        entry = names.find_entry("type", enum) if enum else names.find_entry("variant", name)
        if entry and isinstance(entry.definition, t.SumType):
            return self.infer_variant(s.Word(word.start, word.end, name), entry.definition, scope)
        if entry and isinstance(entry.definition, t.Choice):
            if name in entry.definition.values:
                return TypedExpr(ir.Const(name), entry.definition)
            self.report_unknown_value(name, entry.definition, word)
            return ERROR_VALUE
        return None

    def _report_unknown_name(self, word: s.Word, scope: Scope, expected: t.Type) -> TypedExpr:
        name, names = word.text, scope.names
        if name in scope.effects:
            message = f"the value of `{name}` is used outside `after {name} succeeds`"
            hint = f"move this into `after {name} succeeds {{ … }}`, or write `then {name} <- …`"
            self.report.add_error("value-outside-after", message, word, hint)
        elif isinstance(expected, t.Choice) and expected.kind == "agent":
            names.report_missing("agent", word, chain(map(str, expected.values), scope.iter_names()))
        elif name != UNREADABLE:
            options = t.get_variant_names(expected) if isinstance(expected, t.SumType) else expected
            candidates = (
                map(str, options.values) if isinstance(options, t.Choice) else names.iter_names("agent", "variant")
            )
            hint = None
            if name.lower() in _CONSTANTS:
                hint = f"did you mean `{_CONSTANTS[name.lower()]}`?"
            elif fact := find_fact(name, names):
                hint = f"match the fact first: `when {fact.name} as {name.lower()}`"
            elif isinstance(options, t.Choice):
                hint = f"expected {format_type(options)}"
            names.report_missing("name", word, chain(scope.iter_names(), candidates), hint)
        return ERROR_VALUE

    def _infer_member(self, expr: s.MemberAccess, scope: Scope) -> TypedExpr:
        root, name = expr.base, expr.name.text
        if not isinstance(root, s.Word):
            path = None if scope.in_body else s.get_dotted_name(expr)
            if path and path.text in scope.values:  # Such as a judge's `inputs.std.latency`.
                return scope.values[path.text]
            return self.infer_field(self.infer_expr(root, scope), expr.name, scope, root)
        value = scope.find_value(root.text)
        if value is None:
            if root.text == "ctx" and scope.answer_type is not None:
                return self._infer_context_field(expr.name, scope.answer_type)
            if constant := self._resolve_constant(s.Word(expr.start, expr.end, f"{root.text}.{name}"), scope):
                return constant
        elif scope.rows and root.text in scope.values and not _has_field(value.type, name):
            # In `Review where ticket == ticket.id`, the second `ticket` is the outer binding, not the row's field.
            return self.infer_field(scope.narrow_type(scope.values[root.text]), expr.name, scope, root)
        return self.infer_field(self._infer_name(root, scope, t.ANY), expr.name, scope, root)

    def _infer_context_field(self, name: s.Word, answer_type: t.Type) -> TypedExpr:
        if name.text != "output_format":
            message, hint = f"`ctx` has no field `{name.text}`", "it has only `output_format`"
            self.report.add_unknown("unknown-field", message, name, name.text, ["output_format"], hint)
        instructions = build_output_format(answer_type)
        self.report.count_expansion(len(instructions), name)
        return TypedExpr(ir.Const(instructions), t.STRING)

    def infer_field(self, base: TypedExpr, word: s.Word, scope: Scope, base_span: s.Span) -> TypedExpr:
        name, type = word.text, t.strip_optional(base.type)
        expr = base.expr.fields.get(name) if isinstance(base.expr, ir.RecordOf) else None
        expr = expr or ir.Field(base.expr, name)
        field_type: t.Type
        if isinstance(type, t.ClassType) and name in type.fields:
            field_type, when = type.fields[name].type, type.fields[name].when
            if when and scope.in_body and not scope.has_matched(ir.Field(base.expr, when[0]), when[1]):
                self.report_conditional_field(name, when, base_span, word)
        elif type == t.ANY:
            return ERROR_VALUE if base is ERROR_VALUE else TypedExpr(expr, t.ANY)
        elif isinstance(type, t.SumType) and name == "variant":
            field_type = t.Choice(tuple(type.variants))
        elif name == "value" and base.trigger is not None and isinstance(base.expr, ir.Field):
            return base  # A non-record input's fact is `{ value }`, and its binding is already that value.
        elif isinstance(base.type, t.MapType):
            return TypedExpr(ir.Index(base.expr, ir.Const(name)), base.type.item, base.by_shape, is_lookup=True)
        else:
            return self._report_unknown_field(type, word, base_span)
        field_type = field_type if type is base.type else t.make_optional(field_type)
        return scope.narrow_type(TypedExpr(expr, field_type, base.by_shape))

    def _report_unknown_field(self, type: t.Type, word: s.Word, base_span: s.Span) -> TypedExpr:
        field_names, hint, owner = [], None, format_type(type)
        if isinstance(type, t.ClassType):
            field_names, owner = list(type.fields), type.name or self.report.get_text(base_span)
            hint = f"its fields are {', '.join(field_names[:20])}" if field_names else None
        elif isinstance(type, t.SumType):
            hint = f"match on it first: `case … {{ {next(iter(type.variants))} as x => … }}`"
        elif type == t.NULL:
            hint = "this has no value; a tool has one only if it is declared with `-> T`"
        message = f"`{owner}` has no field `{word.text}`"
        self.report.add_unknown("unknown-field", message, word, word.text, field_names, hint)
        return ERROR_VALUE

    def _infer_subscript(self, expr: s.Subscript, scope: Scope) -> TypedExpr:
        base = self.infer_expr(expr.base, scope)
        type = base.type
        if isinstance(type, t.ClassType) and isinstance(expr.key, s.Text) and len(expr.key.parts) == 1:
            return self.infer_field(base, s.Word(expr.key.start, expr.key.end, expr.key.value), scope, expr.base)
        key = self.infer_expr(expr.key, scope)
        item = ir.Index(base.expr, key.expr)
        if isinstance(type, t.ListType):
            self.convert_value(key, t.INT, expr.key, scope, "a list's index")
            return scope.narrow_type(TypedExpr(item, type.item, base.by_shape))
        if isinstance(type, t.MapType):
            if not is_key(key.type):
                self.convert_value(key, t.STRING, expr.key, scope, "a map's key")
            return scope.narrow_type(TypedExpr(item, type.item, base.by_shape, is_lookup=True))
        if type == t.ANY:
            return ERROR_VALUE if base is ERROR_VALUE else TypedExpr(item, t.ANY)
        return self._report_wrong_type("`[ ]` needs a list or a map", type, expr.base)

    def _report_wrong_type(self, requirement: str, type: t.Type, span: s.Span) -> TypedExpr:
        hint = OPTIONAL_HINT if isinstance(type, t.OptionalType) else None
        self.report.add_error("wrong-type", f"{requirement}, but this is {format_type(type)}", span, hint)
        return ERROR_VALUE

    # Queries

    def _infer_builtin(self, call: s.BuiltinCall, scope: Scope) -> TypedExpr:
        name = s.get_dotted_name(call.subject)
        if name and call.effects:
            return self.lower_effect_query(call.name, name, call.where, scope)
        if name:
            root = name.text.partition(".")[0]
            is_value = scope.find_value(root) is not None or root in scope.effects
            fact = find_fact(name.text, scope.names)
            if call.where or call.name == "collect" or not is_value:
                if fact is None and not call.where and not root[0].isupper() and (root == name.text or is_value):
                    return self._infer_value_builtin(call, scope)
                return self.lower_fact_query(call.name, fact or require_fact(name, scope.names), call.where, scope)
        return self._infer_value_builtin(call, scope)

    def _infer_value_builtin(self, call: s.BuiltinCall, scope: Scope) -> TypedExpr:
        value = self.infer_container(call.subject, scope)
        if value is ERROR_VALUE:
            return ERROR_VALUE
        if call.where or call.name == "collect":
            word = "where" if call.where else "collect"
            return self._report_wrong_type(f"`{word}` needs the name of a class", value.type, call.subject)
        type = value.type if call.name == "count" else t.strip_optional(value.type)
        is_sized = isinstance(type, t.ListType | t.MapType) or type == t.ANY
        if call.name == "count" and not is_sized:
            return self._report_wrong_type("`count` needs a list, a map or a class", type, call.subject)
        if call.name == "empty" and not is_sized and not is_assignable(type, t.STRING):
            if type is value.type and type != t.NULL:
                return self._report_wrong_type("`empty` needs a list, a map, a string or a class", type, call.subject)
            return TypedExpr(ir.Builtin("not", (ir.Builtin("exists", (value.expr,)),)), t.BOOL)
        return TypedExpr(ir.Builtin(call.name, (value.expr,)), t.INT if call.name == "count" else t.BOOL)

    def lower_fact_query(self, op: ir.QueryOp, fact: FactKind | None, where: s.Expr | None, scope: Scope) -> TypedExpr:
        if fact is None:
            return ERROR_VALUE
        query = ir.Query(op, "facts", fact.name, self._lower_filter(where, fact.type, scope), len(scope.rows))
        return TypedExpr(query, _get_query_type(op, fact.type))

    def lower_effect_query(self, op: ir.QueryOp, kind: s.Word, where: s.Expr | None, scope: Scope) -> TypedExpr:
        query = ir.Query(op, "effects", kind.text, self._lower_filter(where, _EFFECT_ROW, scope), len(scope.rows))
        if kind.text in EFFECT_KINDS:
            return TypedExpr(query, _get_query_type(op, _EFFECT_ROW))
        message = f"no effect is of the kind `{kind.text}`, so this counts zero"
        self.report.add_warning("unknown-kind", message, kind, f"the kinds are {', '.join(EFFECT_KINDS)}")
        return TypedExpr(ir.Const(_EMPTY_RESULTS.get(op, [])), _get_query_type(op, _EFFECT_ROW))

    def _lower_filter(self, where: s.Expr | None, row: t.ClassType, scope: Scope) -> ir.Expr | None:
        return self.check_condition(where, scope.bind_row(ir.Row(len(scope.rows)), row)) if where else None


def _get_query_type(op: str, row: t.ClassType) -> t.Type:
    return t.INT if op == "count" else t.ListType(row) if op == "collect" else t.BOOL


def _has_field(type: t.Type, name: str) -> bool:
    return isinstance(type := t.strip_optional(type), t.ClassType) and name in type.fields
