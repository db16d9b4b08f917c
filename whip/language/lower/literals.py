"""Checks values against their expected types, and infers the types of record and list literals."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from msgspec.structs import replace

from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector, format_count, format_names
from whip.language.lower.assignability import find_common_type, is_assignable, is_required, needs_conversion
from whip.language.lower.scope import ERROR_VALUE, NULL, Scope, TypedExpr
from whip.schema import types as t
from whip.schema.validation import InvalidValueError, format_type, get_validator

OPTIONAL_HINT = "it may be null: test it with `exists` first, or use `case … { Some as x => …  None => … }`"


class LiteralChecker(ABC):
    def __init__(self, report: DiagnosticCollector) -> None:
        self.report = report

    @abstractmethod
    def infer_expr(self, expr: s.Expr, scope: Scope, expected: t.Type = t.ANY) -> TypedExpr:
        """Lower `expr` and infer its type. `expected` disambiguates bare names and literals, but is not enforced."""

    def check_expr(self, expr: s.Expr, scope: Scope, expected: t.Type, description: str) -> ir.Expr:
        return self.convert_value(self.infer_expr(expr, scope, expected), expected, expr, scope, description)

    def convert_value(
        self, value: TypedExpr, expected: t.Type, span: s.Span, scope: Scope, description: str
    ) -> ir.Expr:
        expr, actual, inner = value.expr, value.type, t.strip_optional(expected)
        if inner == t.FLOAT:
            self.reject_int_division(value, f"{description} is a float")
        if actual == expected or expected == t.ANY or value is ERROR_VALUE:
            return expr
        if is_assignable(actual, expected, scope.by_shape or value.by_shape):
            if isinstance(expr, ir.Const) and type(expr.value) is int and inner == t.FLOAT:
                return ir.Const(float(expr.value))
            return ir.Convert(expr, expected) if actual == t.ANY or needs_conversion(actual, expected) else expr
        is_literal = actual in (t.STRING, t.INT, t.BOOL)
        if is_literal and isinstance(expr, ir.Const) and self._check_literal(expr, inner, span, scope):
            return expr
        if isinstance(inner, t.SumType) and isinstance(expr, ir.RecordOf):
            for name, payload in inner.variants.items():
                if payload is actual:  # The value was bound by a `Variant as x` pattern.
                    return ir.RecordOf({"variant": ir.Const(name), **expr.fields})
        if isinstance(inner, t.Choice):
            if value.is_lookup and inner.kind == "literal" and is_assignable(inner, t.strip_optional(actual)):
                return ir.Convert(expr, expected)
            if any(scope.has_matched(expr, choice) for choice in inner.values):
                return expr
        hint = None
        if isinstance(actual, t.OptionalType) and is_assignable(actual.inner, expected):
            hint = OPTIONAL_HINT
        elif inner == t.STRING and actual != t.NULL:
            hint = 'to turn a value into text, write "{{ … }}"'
        message = f"{description} must be {format_type(expected)}, but this is {format_type(actual)}"
        self.report.add_error("wrong-type", message, span, hint)
        return expr

    def reject_int_division(self, value: TypedExpr, use: str) -> None:
        """Report an error if `value` has an integer division.

        `use` says, for the message, why the fraction is needed.
        """
        if value.int_division:
            message = f"this divides two ints, so 9 / 10 is 0, but {use}"
            hint = "make the dividend a float, as in `1.0 * a / b`"
            self.report.add_advisory_error("int-division", message, value.int_division, hint)

    def _check_literal(self, literal: ir.Const, expected: t.Type, span: s.Span, scope: Scope) -> bool:
        """Validate `literal` as a choice, time or duration. Return False if `expected` needs an ordinary type check."""
        value = literal.value
        if isinstance(expected, t.Choice):
            if not expected.has_value(value):
                self.report_unknown_value(value, expected, span)
            elif expected.kind != "literal" and not scope.is_data:
                message = f"expected {format_type(expected)}, but this is a string"
                self.report.add_error("wrong-type", message, span, f"write it with no quotes: `{value}`")
            return True
        if expected not in (t.TIME, t.DURATION) or not isinstance(value, str):
            return False
        try:
            get_validator(expected)(value)
        except InvalidValueError as error:
            self.report.add_error("wrong-type", error.message, span)
        return True

    def report_unknown_value(self, value: t.Json, choice: t.Choice, span: s.Span) -> None:
        message = f"`{self.report.get_text(span)}` is not a value of {format_type(choice)}"
        hint = f"the values are {format_names(choice.values[:20])}" if choice.name else None
        self.report.add_unknown("unknown-value", message, span, str(value), map(str, choice.values), hint)

    def report_conditional_field(self, name: str, when: tuple[str, str], record: s.Span, span: s.Span) -> None:
        hint = f'read it inside `case {self.report.get_text(record)}.{when[0]} {{ "{when[1]}" => {{ … }} }}`'
        message = f'`{name}` is present only when `{when[0]}` is "{when[1]}"'
        self.report.add_error("conditional-field", message, span, hint)

    def check_arguments(self, call: s.CallNode, params: dict[str, t.Type], scope: Scope) -> dict[str, ir.Expr]:
        return {
            name: self.check_expr(arg, scope, expected, f"`{name}` of `{call.name.text}`") if arg else NULL
            for name, expected, arg in self.pair_arguments(call, params)
        }

    def pair_arguments(self, call: s.CallNode, params: dict[str, t.Type]) -> list[tuple[str, t.Type, s.Expr | None]]:
        """Return `(name, type, argument)` for each of `params`. Trailing optional arguments may be omitted."""
        omitted = list(params.values())[len(call.args) :]
        if len(call.args) > len(params) or not all(isinstance(type, t.OptionalType) for type in omitted):
            signature = ", ".join(f"{name} {format_type(type)}" for name, type in params.items())
            message = f"`{call.name.text}` takes {format_count(len(params), 'argument')}, not {len(call.args)}"
            self.report.add_error("wrong-arguments", message, call.name, f"it is `{call.name.text}({signature})`")
            return [(name, t.ANY, None) for name in params]
        args = (*call.args, *[None] * len(omitted))
        return [(name, type, arg) for (name, type), arg in zip(params.items(), args, strict=True)]

    def evaluate_data(self, expr: s.Expr, scope: Scope, expected: t.Type, description: str) -> t.Json:
        """Return the value of the constant expression `expr`, or report an error and return None."""
        with self.report.capture_diagnostics() as diagnostics:
            lowered = self.check_expr(expr, scope, expected, description)
        for diagnostic in diagnostics:
            self.report.add_pending(diagnostic)
        if any(diagnostic.severity == "error" for diagnostic in diagnostics):
            return None
        try:
            return get_validator(expected)(_evaluate_constant(lowered))
        except InvalidValueError as error:
            self.report.add_error("wrong-type", f"{description} is invalid: {error.message}", expr, error.hint)
            return None

    # Lists and records

    def infer_list(self, items: Sequence[s.Expr], scope: Scope, expected: t.Type) -> TypedExpr:
        if isinstance(expected, t.ListType) and expected.item != t.ANY:
            lowered = tuple(self.check_expr(item, scope, expected.item, "an item") for item in items)
            return TypedExpr(ir.ListOf(lowered), expected)
        values = [self.infer_expr(item, scope) for item in items]
        type = values[0].type if values and not scope.is_data else t.ANY
        for item, value in zip(items, values, strict=True):
            merged = find_common_type(type, value.type)
            if merged is None:
                message = f"this item is {format_type(value.type)}, and those before it are {format_type(type)}"
                self.report.add_error("wrong-type", message, item)
            type = merged or t.ANY
        converted = (
            self.convert_value(value, type, item, scope, "an item") for item, value in zip(items, values, strict=True)
        )
        return TypedExpr(ir.ListOf(tuple(converted)), t.ListType(type))

    def infer_record(self, record: s.RecordExpr, scope: Scope, expected: t.Type) -> TypedExpr:
        if record.name:
            return self._infer_named_record(record, record.name, scope, expected)
        if isinstance(expected, t.ClassType):
            return TypedExpr(self.check_fields(record, expected, scope), expected)
        if record.source:
            self.report.add_error("wrong-type", "`from` can fill only the fields of a class", record.source)
            return ERROR_VALUE
        entries = self._index_entries(record)
        if isinstance(expected, t.MapType):
            items = {key: self.check_expr(node, scope, expected.item, f"`{key}`") for key, (_, node) in entries.items()}
            return TypedExpr(ir.RecordOf(items), expected)
        if isinstance(expected, t.SumType) and "variant" in entries:
            tag = entries.pop("variant")[1]
            payload = s.RecordExpr(record.start, record.end, tuple(entries.values()))
            name = tag.value if isinstance(tag, s.Text) else self.report.get_text(tag)
            return self.infer_variant(s.Word(tag.start, tag.end, name), expected, scope, payload)
        values = {key: self.infer_expr(value, scope) for key, (_, value) in entries.items()}
        type = t.make_record_type({key: value.type for key, value in values.items()})
        if "score" in values:
            self.reject_int_division(values["score"], "the result is a score")
        return TypedExpr(ir.RecordOf({key: value.expr for key, value in values.items()}), type)

    def _infer_named_record(self, record: s.RecordExpr, name: s.Word, scope: Scope, expected: t.Type) -> TypedExpr:
        enum, _, variant = name.text.rpartition(".")
        if isinstance(expected, t.SumType) and name.text in expected.variants:
            return self.infer_variant(name, expected, scope, record)
        find_entry = scope.names.find_entry
        entry = find_entry("type", name.text) or find_entry("variant", name.text) or find_entry("type", enum)
        if entry and isinstance(entry.definition, t.ClassType):
            return TypedExpr(self.check_fields(record, entry.definition, scope), entry.definition)
        sum_type = entry.definition if entry else expected
        if isinstance(sum_type, t.SumType):
            return self.infer_variant(s.Word(name.start, name.end, variant), sum_type, scope, record)
        if entry:
            self.report.add_error("wrong-type", f"`{name.text}` has no fields", name)
        else:
            scope.names.report_missing("class", name, scope.names.iter_names("type", "variant"))
        return ERROR_VALUE

    def infer_variant(
        self, name: s.Word, type: t.SumType, scope: Scope, payload: s.RecordExpr | None = None
    ) -> TypedExpr:
        if name.text not in type.variants:
            self.report_unknown_value(name.text, t.get_variant_names(type), name)
            return ERROR_VALUE
        payload = payload or s.RecordExpr(name.start, name.end, ())
        fields = self.check_fields(payload, type.variants[name.text], scope).fields
        return TypedExpr(ir.RecordOf({"variant": ir.Const(name.text), **fields}), type)

    def _index_entries(self, record: s.RecordExpr) -> dict[str, s.Entry]:
        entries: dict[str, s.Entry] = {}
        for key, value in record.fields:
            if key.text in entries:
                self.report.add_error("duplicate", f"`{key.text}` is given twice", key)
            entries[key.text] = key, value
        return entries

    def check_fields(self, record: s.RecordExpr, type: t.ClassType, scope: Scope, owner: str = "") -> ir.RecordOf:
        """Lower `record` to every field of `type` in declaration order, with null for omitted fields."""
        if record.by_lines:  # Use the line-based parse only if it has fewer errors.
            candidates = (replace(record, fields=fields, by_lines=()) for fields in (record.fields, record.by_lines))
            record = min(candidates, key=lambda candidate: self._count_errors(candidate, type, scope))
        entries, owner = self._index_entries(record), owner or f"`{format_type(type)}`"
        lowered = self._copy_fields(record.source, type, entries, scope) if record.source else {}
        unknown_keys = [key for name, (key, _) in entries.items() if name not in type.fields]
        for key in unknown_keys:
            unused = [name for name in type.fields if name not in entries]
            self.report.add_unknown("unknown-field", f"{owner} has no field `{key.text}`", key, key.text, unused)
        for name, (_, value) in entries.items():
            if name not in type.fields:
                continue
            if name not in lowered:
                field = type.fields[name]
                expected = t.make_optional(field.type) if field.when else field.type
                lowered[name] = self.check_expr(value, scope, expected, f"`{name}` of {owner}")
        missing = [name for name, field in type.fields.items() if _is_missing(name, field, lowered, scope)]
        if len(missing) > len(unknown_keys):  # Do not also report a misspelled field as missing.
            message = f"{owner} needs the field{'s' * (len(missing) > 1)} {format_names(missing)}"
            when = type.fields[missing[0]].when
            hint = when and f'`{missing[0]}` is required when `{when[0]}` is "{when[1]}"'
            self.report.add_error("missing-field", message, record, hint)
        return ir.RecordOf({name: lowered.get(name, NULL) for name in type.fields})

    def _count_errors(self, record: s.RecordExpr, type: t.ClassType, scope: Scope) -> int:
        with self.report.capture_diagnostics() as diagnostics:
            self.check_fields(record, type, scope)
        return sum(diagnostic.severity == "error" for diagnostic in diagnostics)

    def _copy_fields(
        self, source_node: s.Expr, type: t.ClassType, entries: dict[str, s.Entry], scope: Scope
    ) -> dict[str, ir.Expr]:
        source = self.infer_expr(source_node, scope)
        if source.type == t.ANY:
            return {name: ir.Field(source.expr, name) for name in type.fields if name not in entries}
        if not isinstance(source.type, t.ClassType):
            hint = OPTIONAL_HINT if isinstance(source.type, t.OptionalType) else None
            message = f"`from` needs a record, but this is {format_type(source.type)}"
            self.report.add_error("wrong-type", message, source_node, hint)
            return {name: ERROR_VALUE.expr for name in type.fields if is_required(type.fields[name])}
        copied = {}
        for name, field in type.fields.items():
            key, value = entries.get(name, (None, None))
            if name in source.type.fields and key is value:  # The field is omitted, or is a bare name.
                source_field = source.type.fields[name]
                when = source_field.when
                if when and is_required(field) and not scope.has_matched(ir.Field(source.expr, when[0]), when[1]):
                    self.report_conditional_field(name, when, source_node, source_node)
                part = TypedExpr(ir.Field(source.expr, name), source_field.type, source.by_shape)
                expected = t.make_optional(field.type) if field.when else field.type
                description = f"the copied field `{name}`"
                copied[name] = self.convert_value(scope.narrow_type(part), expected, source_node, scope, description)
        return copied


def _is_missing(name: str, field: t.FieldType, lowered: dict[str, ir.Expr], scope: Scope) -> bool:
    if not field.when or isinstance(field.type, t.OptionalType):
        return name not in lowered and is_required(field)
    discriminant, value = lowered.get(field.when[0], NULL), field.when[1]
    return name not in lowered and (discriminant == ir.Const(value) or scope.has_matched(discriminant, value))


def _evaluate_constant(expr: ir.Expr) -> t.Json:
    match expr:
        case ir.Const(value):
            return value
        case ir.ListOf(items):
            return [_evaluate_constant(item) for item in items]
        case ir.RecordOf(fields):
            return {name: _evaluate_constant(field) for name, field in fields.items()}
        case ir.Convert(inner):
            return _evaluate_constant(inner)
    raise InvalidValueError("it must be a literal, not a computed expression")
