"""Checks `test` blocks against their workflows."""

from typing import Any

from whip.language import ir, tests
from whip.language import syntax as s
from whip.language.diagnostic_collector import format_names
from whip.language.lower.expressions import EFFECT_KINDS, ExpressionChecker
from whip.language.lower.pattern_expansion import DeclarationUnit
from whip.language.lower.scope import Scope
from whip.language.lower.symbols import SymbolEntry
from whip.language.lower.type_resolution import find_fact, require_fact
from whip.program import spec
from whip.schema import types as t
from whip.schema.validation import parse_duration

_KINDS = (*EFFECT_KINDS, "signal.wait")
_STUB_EFFECT_KINDS: dict[str, Any] = {"tool": "tool.call", "agent": "agent.tell", "exec": "exec.command"}


def check_test(entry: SymbolEntry, roots: list[DeclarationUnit], expressions: ExpressionChecker) -> tests.Test:
    """Type-check the `test` block `entry`. `roots` are the candidate workflows if the block names none."""
    node: s.TestDecl = entry.declaration
    report, unit, steps = expressions.report, None, []
    with report.capture_diagnostics() as diagnostics:
        if node.workflow:
            workflow = entry.namespace.require_entry("workflow", node.workflow)
            unit = workflow.definition if workflow else None
        elif len(roots) == 1:
            unit = roots[0]
        elif roots:
            hint = f"begin it with {format_names((f'workflow {root.name.text}' for root in roots[:8]), 'or')}"
            report.add_error("unknown-workflow", "this test does not say which workflow it runs", node.name, hint)
        if unit:
            names = entry.namespace if entry.namespace.is_pattern else unit.names
            checker = _StepChecker(unit, Scope(names, is_data=True), expressions)
            steps = [step for step_node in node.steps if (step := checker.check_step(step_node))]
    for diagnostic in diagnostics:
        report.add_pending(diagnostic, in_test=True)
    problems = tuple(report.build_diagnostic(pending) for pending in diagnostics[:10] if pending.severity == "error")
    return tests.Test(entry.name, unit.name.text if unit else "", tuple(steps), report.get_location(node), problems)


class _StepChecker:
    def __init__(self, unit: DeclarationUnit, scope: Scope, expressions: ExpressionChecker) -> None:
        self._unit, self._scope, self._names = unit, scope, scope.names
        self._exprs, self._report = expressions, expressions.report

    def check_step(self, step: s.StepNode) -> tests.Step | None:
        line = self._report.get_location(step), " ".join(self._report.get_text(step).split())
        outcome: Any = step.outcome
        match step.form:
            case "given input":
                return tests.GivenInput(*line, self._check_input(step))
            case "given fact":
                fact = require_fact(step.name, self._names)
                return tests.GivenFact(*line, fact.name, self._evaluate_data(step, fact.type)) if fact else None
            case "given clock":
                return tests.GivenClock(*line, self._evaluate_data(step, t.TIME))
            case "send":
                signal = self._names.require_entry("signal", step.name)
                return tests.Send(*line, signal.name, self._evaluate_data(step, signal.definition)) if signal else None
            case "advance":
                return tests.Advance(*line, parse_duration(self._evaluate_data(step, t.DURATION) or "0s"))
            case "run":
                return tests.RunStep(*line, outcome, step.count)
            case "expect workflow":
                return tests.ExpectWorkflow(*line, outcome)
            case "expect rule":
                rule = self._names.require_entry("rule", step.name)
                return tests.ExpectRule(*line, rule.name, step.count) if rule else None
            case "expect diagnostic":
                return tests.ExpectDiagnostic(*line, step.name.text)
            case "expect effect":
                if step.name.text not in _KINDS:
                    self._names.report_missing("kind", step.name, iter(_KINDS), f"the kinds are {format_names(_KINDS)}")
                return tests.ExpectEffect(*line, step.name.text, outcome)
            case "expect fact" | "expect no":
                return self._check_count(step, line)
        return self._check_stub(step, line)

    def _evaluate_data(self, step: s.StepNode, type: t.Type) -> t.Json:
        return self._exprs.evaluate_data(step.value, self._scope, type, f"`{step.form}`") if step.value else None

    def _check_input(self, step: s.StepNode) -> dict[str, t.Json]:
        declared = self._unit.get_definitions("input")
        inputs = {}
        for key, value in step.value.fields if isinstance(step.value, s.RecordExpr) else ():
            if key.text in declared:
                inputs[key.text] = self._exprs.evaluate_data(value, self._scope, declared[key.text], f"`{key.text}`")
            elif len(declared) == 1 and key.text in getattr(input_type := next(iter(declared.values())), "fields", ()):
                return dict.fromkeys(declared, self._evaluate_data(step, input_type))
            else:
                self._names.report_missing("input", key, iter(declared))
        return inputs

    def _check_count(self, step: s.StepNode, line: tuple[spec.SourceLocation, str]) -> tests.Step:
        name, count = step.name, 0 if step.form == "expect no" else step.count
        if step.form == "expect no" and "." in name.text and not find_fact(name.text, self._names):
            if step.value is None and name.text in _KINDS:
                return tests.ExpectEffect(*line, name.text, "none")
            self._check_kind_spelling(name)
            matches = self._exprs.lower_effect_query("count", name, step.value, self._scope)
        else:
            matches = self._exprs.lower_fact_query("count", require_fact(name, self._names), step.value, self._scope)
        return tests.ExpectFacts(*line, name.text, matches.expr, count)

    def _check_kind_spelling(self, kind: s.Word) -> None:
        """Report `kind` if it is close to a known kind: a misspelled kind counts zero, so `expect no` always passes."""
        from difflib import get_close_matches

        known = [*_KINDS, ir.AGENT_TURN_FACT, *self._names.iter_names("signal")]
        if kind.text not in known and (close_matches := get_close_matches(kind.text.lower(), known, n=1, cutoff=0.8)):
            self._names.report_missing("kind", kind, iter(close_matches))

    def _check_stub(self, step: s.StepNode, line: tuple[spec.SourceLocation, str]) -> tests.Stub:
        stub_kind, target = step.form.removeprefix("stub "), step.name.text
        type: t.Type = t.ANY
        if stub_kind in ("coerce", "tool", "agent") and (entry := self._resolve_stub_target(stub_kind, step.name)):
            target = entry.name
            if stub_kind != "agent" and step.outcome != "fails":
                type = entry.definition.returns or t.ANY
        outcome: Any = "times_out" if step.outcome == "times" else step.outcome
        effect_kind = _STUB_EFFECT_KINDS.get(stub_kind, "schema.coerce")
        return tests.Stub(*line, effect_kind, target, outcome, self._evaluate_data(step, type))

    def _resolve_stub_target(self, stub_kind: str, word: s.Word) -> SymbolEntry | None:
        """Resolve the stub target `word`, also among other workflows' private declarations: stubs apply to children."""
        kind, names = "function" if stub_kind == "coerce" else stub_kind, self._names
        owner = names.find_entry("workflow", names.top.private.get((kind, word.text), ""))
        if owner and not names.find_entry(kind, word.text):
            names = owner.definition.names
        return names.require_entry(kind, word)
