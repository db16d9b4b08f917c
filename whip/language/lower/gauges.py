"""Checks gauges, their judges and bars, and campaigns."""

from functools import cached_property
from itertools import chain

from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.lower.assignability import is_assignable, merge_types
from whip.language.lower.commands import split_command
from whip.language.lower.effects import CoerceFunction
from whip.language.lower.expressions import ExpressionChecker
from whip.language.lower.library_judges import lower_library_judge
from whip.language.lower.pattern_expansion import DeclarationUnit
from whip.language.lower.scope import NULL, Scope, TypedExpr
from whip.language.lower.symbols import Namespace, SymbolEntry
from whip.language.lower.type_resolution import resolve_type
from whip.program import spec
from whip.schema import types as t
from whip.schema.validation import format_type

STANDARD_GAUGES = ("std.spend", "std.latency", "std.tokens", "std.cache_hit")
_VERDICT_TYPE = t.make_record_type({"ok": t.BOOL, "score": t.OptionalType(t.FLOAT), "reason": t.STRING})


class GaugeChecker:
    """Lowers the gauges and campaigns of one workflow."""

    def __init__(self, unit: DeclarationUnit, facts: dict[str, t.ClassType], expressions: ExpressionChecker) -> None:
        self._unit, self._facts = unit, facts
        self._exprs, self._report = expressions, expressions.report
        self.judge_prompts: set[s.Span] = set()  # The prompts of the `coerce` functions that are used as judges.

    def lower_gauge(self, entry: SymbolEntry) -> spec.Gauge:
        node: s.GaugeDecl = entry.declaration
        if entry.name in STANDARD_GAUGES:
            self._report.add_error("duplicate", f"`{entry.name}` is built in", node.name)
        on = entry.namespace.require_entry("rule", node.on) if node.on else None
        inputs = tuple(dict.fromkeys(self._resolve_name(word, entry.namespace) for word in node.inputs))
        judge, bar = self._lower_judge(node.judge, entry.namespace, inputs), node.bar
        location = self._report.get_location(node.name)
        lowered_bar = _lower_bar(bar, node.range, self._report) if bar else None
        return spec.Gauge(entry.name, judge, location, on.name if on else None, inputs, node.range, lowered_bar)

    def _resolve_name(self, word: s.Word, names: Namespace) -> str:
        entry = names.find_entry("gauge", word.text)
        if entry is None and word.text not in STANDARD_GAUGES:
            names.report_missing("gauge", word, chain(names.iter_names("gauge"), STANDARD_GAUGES))
        return entry.name if entry else word.text

    def _lower_judge(self, judge: s.JudgeClause, names: Namespace, inputs: tuple[str, ...]) -> spec.JudgeSpec:
        definition = judge.definition
        if isinstance(definition, s.LibraryCall):
            return lower_library_judge(judge.kind, definition, self._report)
        if isinstance(definition, s.CallNode):
            return self._lower_coerce_judge(definition, self._build_scope(names, inputs))
        if isinstance(definition, s.PromptEffect):
            returns = resolve_type(definition.returns, names) if definition.returns else _VERDICT_TYPE
            prompt = self._exprs.lower_prompt(definition.prompt, self._build_scope(names, inputs), returns)
            return ir.ModelJudge(ir.ModelCall("prompt", definition.provider or "default", {}, prompt, returns))
        if judge.kind == "exec" and isinstance(definition, s.Text):
            if len(definition.parts) > 1:
                hint = "it gets the whole record on stdin"
                self._report.add_error("bad-command", "a judge's command cannot contain `{{ }}`", definition, hint)
            command = s.Text(definition.start, definition.end, definition.value, (definition.value,))
            words = split_command(command, self._report)
            return spec.ExecJudge(definition.value, tuple("".join(map(str, word)) for word in words))
        if judge.kind != "expr" and isinstance(definition, s.Word):
            return spec.PythonJudge(definition.text) if judge.kind == "python" else spec.LabelsJudge(definition.text)
        answer = self._exprs.infer_expr(definition, self._build_scope(names, inputs))
        self._check_answer(answer.type, definition)
        self._exprs.reject_int_division(answer, "the result is a score")
        return ir.ExprJudge(answer.expr)

    def _check_answer(self, type: t.Type, span: s.Span) -> None:
        type = t.strip_optional(type)
        is_scalar = is_assignable(type, t.BOOL) or is_assignable(type, t.FLOAT)
        if not is_scalar and not isinstance(type, t.ClassType | t.MapType):
            message = f"a judge must return a bool, a number or `{{ ok  score  reason }}`, not {format_type(type)}"
            self._report.add_error("wrong-type", message, span)

    def _lower_coerce_judge(self, call: s.CallNode, scope: Scope) -> spec.JudgeSpec:
        entry = scope.names.require_entry("function", call.name)
        if entry is None:
            return ir.ExprJudge(NULL)
        function: CoerceFunction = entry.definition
        self.judge_prompts.add(entry.declaration.prompt)
        args = {}
        for name, type, arg in self._exprs.pair_arguments(call, function.params):
            value = self._exprs.infer_expr(arg, scope, type) if arg else TypedExpr(NULL, type)
            # A prompt can render any value, so a string parameter accepts a label or a record.
            if value.type == t.ANY or (type == t.STRING and not isinstance(value.type, t.Scalar)):
                args[name] = value.expr
            else:
                args[name] = self._exprs.convert_value(value, type, arg or call, scope, f"`{name}` of `{entry.name}`")
        provider = call.provider or function.provider
        return ir.ModelJudge(ir.ModelCall(entry.name, provider, args, function.prompt, function.returns))

    def _build_scope(self, names: Namespace, inputs: tuple[str, ...]) -> Scope:
        inputs_type = t.make_record_type(dict.fromkeys(inputs, t.ANY))
        return Scope(names, self._record_locals | _build_locals({"inputs": inputs_type}))

    @cached_property
    def _record_locals(self) -> dict[str, TypedExpr]:
        unit = self._unit
        input_type = t.make_record_type(unit.get_definitions("input"))
        outputs = [output.definition for output in unit.get_entries("output")]
        return _build_locals(
            {
                "input": t.ANY if unit.is_incomplete else input_type,
                "result": merge_types(outputs) if outputs else t.ANY,
                "expected": t.ANY,
                "status": t.STRING,
                "scenario": t.OptionalType(t.STRING),
                "record": t.ANY,
                "facts": t.ANY if unit.is_incomplete else t.make_record_type(dict(self._facts)),
            }
        )

    def lower_campaign(self, entry: SymbolEntry) -> spec.Campaign:
        node: s.CampaignDecl = entry.declaration
        names = entry.namespace
        campaign = spec.Campaign(
            entry.name,
            tuple(self._resolve_name(word, names) for word in node.ascend),
            tuple(
                spec.Reach(self._resolve_name(word, names), direction, limit) for word, direction, limit in node.reach
            ),
            tuple((self._resolve_name(word, names), band) for word, band in node.guard),
            tuple(self._resolve_name(word, names) for word in node.sacrifice),
            node.redacted,
        )
        objectives = {*campaign.ascend, *(target.gauge for target in campaign.reach), *dict(campaign.guard)}
        for word, name in zip(node.sacrifice, campaign.sacrifice, strict=True):
            if name in objectives:
                message = f"`{word.text}` cannot be both sacrificed and pursued or guarded"
                self._report.add_error("duplicate", message, word)
        return campaign


def _build_locals(types: dict[str, t.Type]) -> dict[str, TypedExpr]:
    """Return an expression, by name, for each local variable in `types`.

    A field whose own name has a dot also gets an entry, such as `inputs.std.latency`.
    """
    values = {name: TypedExpr(ir.Local(name), type) for name, type in types.items()}
    for local_name, type in types.items():
        for name, field in type.fields.items() if isinstance(type, t.ClassType) else ():
            if "." in name:
                values[f"{local_name}.{name}"] = TypedExpr(ir.Field(ir.Local(local_name), name), field.type)
    return values


def _lower_bar(bar: s.BarClause, bounds: tuple[float, float] | None, report: DiagnosticCollector) -> spec.Bar:
    low, high = (0.0, 1.0) if bar.statistic == "rate" else bounds or (0.0, 1.0)
    at_least = bar.direction == "at least"
    always_met = bar.threshold <= low if at_least else bar.threshold >= high
    is_outside, hint = not low <= bar.threshold <= high, None
    if bar.statistic == "quantile":  # With no `range`, its scores have no bounds.
        always_met = bar.quantile == (100 if at_least else 0) or (always_met and bounds is not None)
        is_outside = False
    elif bar.statistic == "mean" and is_outside:
        hint = "declare the scores' bounds (`range 0 to 10`), or use a quantile bar (`p90 at most 800`)"
    if bar.quantile > 100:
        report.add_error("bad-bar", "a quantile lies between `p0` and `p100`", bar)
    elif always_met:
        report.add_error("vacuous-bar", "this bar is vacuous: every program meets it", bar, hint)
    elif is_outside:
        hint = hint or "a probability is written as a fraction, such as 0.9"
        report.add_error("bad-bar", f"{bar.threshold:g} is outside the range {low:g} to {high:g}", bar, hint)
    return spec.Bar(bar.statistic, bar.direction, bar.threshold, bar.field, bar.quantile)
