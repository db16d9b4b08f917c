"""Lowers rules, and reports rules that trigger themselves or can never be triggered."""

from msgspec import Struct

from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.limits import MAX_CLAUSES
from whip.language.lower.expressions import ExpressionChecker
from whip.language.lower.scope import ERROR_VALUE, Scope, TypedExpr, join_conditions
from whip.language.lower.statements import BodyChecker
from whip.language.lower.symbols import Namespace, SymbolEntry
from whip.language.lower.type_resolution import AGENT_TURN, FactKind, require_fact

_CASCADING_CODES = ("unknown-name", "unknown-effect", "value-outside-after", "feeds-itself", "effect-in-ending")
_ANY_AGENT = "worker"  # In `when worker completed turn`, unless an agent has that name.


class CheckedRule(Struct, frozen=True):
    rule: ir.Rule
    body: BodyChecker
    subjects: list[s.Span]  # One for each trigger.
    is_external: bool


def check_rule(entry: SymbolEntry, expressions: ExpressionChecker) -> CheckedRule:
    if not entry.declaration.is_partial:
        return _lower_rule(entry, expressions)
    with expressions.report.capture_diagnostics() as diagnostics:
        checked = _lower_rule(entry, expressions)
    for diagnostic in diagnostics:
        if diagnostic.severity == "error" and diagnostic.code not in _CASCADING_CODES:
            expressions.report.add_pending(diagnostic)
    checked.body.can_end = True
    return checked


def _lower_rule(entry: SymbolEntry, expressions: ExpressionChecker) -> CheckedRule:
    node: s.RuleDecl = entry.declaration
    report, body = expressions.report, BodyChecker(expressions)
    if len(node.clauses) > MAX_CLAUSES:
        report.abort_check("too-large", f"rule `{entry.name}` has more than {MAX_CLAUSES} clauses", node.name)
    triggers: list[str] = []
    matched: dict[s.Clause, tuple[int, FactKind | None]] = {}
    values: dict[str, TypedExpr] = {}
    for clause in node.clauses:
        if clause.kind in ("fact", "turn"):
            fact = _resolve_clause_fact(clause, entry.namespace)
            matched[clause] = len(triggers), fact
            if clause.binding:
                if clause.binding.text in values:
                    report.add_error("duplicate", f"two facts are called `{clause.binding.text}`", clause.binding)
                values[clause.binding.text] = _build_binding(len(triggers), fact)
            triggers.append(fact.name if fact else "")

    scope = Scope(entry.namespace, values)
    guards: list[ir.Expr] = []
    for clause in node.clauses:
        index, fact = matched.get(clause, (0, None))
        if clause.kind == "turn" and not _is_any_agent(clause.subject, scope):
            agent = body.lower_agent(clause.subject, scope)
            guards.append(ir.Binary("==", ir.Field(ir.Trigger(index), "agent"), agent))
        if clause.where and (fact or clause.binding or clause not in matched):
            inner = scope.bind_row(ir.Trigger(index), fact.type) if fact and not clause.binding else scope
            guards.append(expressions.check_condition(clause.where, inner))
            scope = scope.assume_condition(guards[-1])
    available = [body.lower_agent(clause.subject, scope) for clause in node.clauses if clause.kind == "available"]

    statements = body.lower_block(node.body, scope)
    guard = join_conditions("and", guards) if guards else None
    rule = ir.Rule(entry.name, tuple(triggers), guard, tuple(available), statements, report.get_location(node.name))
    _check_self_trigger(rule, body, report)
    return CheckedRule(rule, body, [clause.subject for clause in matched], "external" in node.tags)


def _resolve_clause_fact(clause: s.Clause, names: Namespace) -> FactKind | None:
    if clause.kind == "turn":
        return FactKind(ir.AGENT_TURN_FACT, AGENT_TURN)
    if name := s.get_dotted_name(clause.subject):
        return require_fact(name, names)
    names.report.add_error("syntax", "expected the name of a class or a signal", clause.subject)
    return None


def _build_binding(index: int, fact: FactKind | None) -> TypedExpr:
    if fact is None:
        return ERROR_VALUE
    if fact.is_boxed:
        return TypedExpr(ir.Field(ir.Trigger(index), "value"), fact.type.fields["value"].type, trigger=index)
    return TypedExpr(ir.Trigger(index), fact.type, trigger=index)


def _is_any_agent(subject: s.Expr, scope: Scope) -> bool:
    is_generic = isinstance(subject, s.Word) and subject.text == _ANY_AGENT
    return is_generic and not scope.names.find_entry("agent", _ANY_AGENT)


def _check_self_trigger(rule: ir.Rule, body: BodyChecker, report: DiagnosticCollector) -> None:
    consumed = {rule.triggers[index] for index in body.consumed}
    for name in dict.fromkeys(rule.triggers) if body.has_effects else ():
        if name in body.recorded and name not in consumed and name != ir.AGENT_TURN_FACT:
            message = f"rule `{rule.name}` has effects and records `{name}`, its own trigger, without consuming it"
            hint = f"each new `{name}` would run the effects again: write `done x -> record …`, or record another class"
            report.add_error("feeds-itself", message, body.recorded[name], hint)


def warn_unreachable_rules(rules: list[CheckedRule], initial_facts: set[str], report: DiagnosticCollector) -> None:
    """Warn about each of `rules` that cannot be triggered from `initial_facts` (inputs, table rows and signals)."""
    external_facts = {name for checked in rules if checked.is_external for name in checked.rule.triggers}
    possible = initial_facts | external_facts | {""}
    missing_facts = [set(checked.rule.triggers) - possible for checked in rules]
    waiting: dict[str, list[int]] = {}
    for index, names in enumerate(missing_facts):
        for name in names:
            waiting.setdefault(name, []).append(index)
    ready = [index for index, names in enumerate(missing_facts) if not names]
    while ready:
        for name in rules[ready.pop()].body.recorded:
            for index in waiting.pop(name, ()):
                missing_facts[index].remove(name)
                if not missing_facts[index]:
                    ready.append(index)
    for checked, names in zip(rules, missing_facts, strict=True):
        for name, span in zip(checked.rule.triggers, checked.subjects, strict=True):
            if name in names:
                message = f"nothing can trigger rule `{checked.rule.name}`: no `{name}` is ever recorded"
                hint = "record one, make it an input or a table, or tag the rule `@external`"
                report.add_warning("never-triggered", message, span, hint)
                break
