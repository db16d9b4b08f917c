"""Type-checks all declarations of a program, and assembles them into `ir.Workflow` objects."""

from collections.abc import Callable
from typing import Any

from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector, PendingDiagnostic
from whip.language.lower.actions import check_action_recursion, get_action_namespace
from whip.language.lower.effects import CoerceFunction
from whip.language.lower.expressions import ExpressionChecker
from whip.language.lower.gauges import STANDARD_GAUGES, GaugeChecker
from whip.language.lower.pattern_expansion import DeclarationUnit, build_pattern_unit
from whip.language.lower.rules import CheckedRule, check_rule, warn_unreachable_rules
from whip.language.lower.scope import Scope, TypedExpr
from whip.language.lower.statements import BodyChecker
from whip.language.lower.symbols import SymbolEntry
from whip.language.lower.tests import check_test
from whip.language.lower.topological_sort import sort_topologically
from whip.language.lower.type_resolution import (
    TURN_FACT,
    declare_type,
    find_fact,
    get_input_fact,
    require_class,
    resolve_params,
    resolve_type,
    resolve_type_fields,
)
from whip.language.parse.token_stream import TOOL_HINT
from whip.language.tests import Test
from whip.program import spec
from whip.schema import types as t
from whip.schema.digest import compute_full_digest


class ProgramChecker:
    def __init__(self, shared: DeclarationUnit, units: list[DeclarationUnit], report: DiagnosticCollector) -> None:
        self._shared, self._report, self._exprs = shared, report, ExpressionChecker(report)
        self._units = units
        self._invoked: dict[str, list[tuple[str, s.Span]]] = {}
        self._inlined: set[s.ActionDecl] = set()
        self._shared_errors: dict[s.Declaration, list[PendingDiagnostic]] = {}
        self.judge_prompts: set[s.Span] = set()
        for unit in (shared, *units):
            self._resolve_declarations(unit)
        self._shared_definitions = {kind: shared.get_definitions(kind) for kind in ("signal", "tool", "agent")}
        self._shared_definitions["fact"] = _collect_fact_types(shared)
        self.checked = {unit.name.text: self._lower_workflow(unit) for unit in units}
        sort_topologically(self._invoked, report, "recursive-invoke", "a workflow invokes itself")
        invoked = {name for references in self._invoked.values() for name, _ in references}
        self.roots = [unit for unit in units if unit.name.text not in invoked]
        # Prefer the main file's workflows as roots: those of included files are libraries.
        self.roots = [unit for unit in self.roots if report.get_source(unit.name.start).base == 0] or self.roots
        for unit in units:
            self._check_unused_actions(unit)
            self._check_unused_arguments(unit)
        for diagnostics in self._shared_errors.values():
            for diagnostic in diagnostics:
                report.add_pending(diagnostic)
        test_entries = [
            (entry, self.roots if unit is shared else [unit])
            for unit in (shared, *units)
            for entry in unit.get_entries("test")
        ]
        test_entries.sort(key=lambda pair: pair[0].declaration.start)
        self.tests: tuple[Test, ...] = tuple(
            check_test(entry, candidates, self._exprs) for entry, candidates in test_entries
        )
        if not report.is_stored:
            self._check_unapplied_patterns()

    def compute_digest(self) -> str:
        """Return a hash of everything that affects a run's behaviour, excluding source positions."""
        units = sorted(self._units, key=lambda unit: unit.name.text)
        parts = [(_get_hashed_decls(unit), _get_hashed_behaviour(self.checked[unit.name.text])) for unit in units]
        return compute_full_digest([_get_hashed_decls(self._shared), *parts])

    def _resolve_declarations(self, unit: DeclarationUnit) -> None:
        """Set `definition` on each type, contract, tool, agent, action and function entry of `unit`."""
        for step in (declare_type, resolve_type_fields):
            for entry in (*unit.get_entries("type"), *unit.get_entries("signal")):
                step(entry)
        for entry in (*unit.get_entries("input"), *unit.get_entries("output"), *unit.get_entries("failure")):
            entry.definition = resolve_type(node := entry.declaration.type, entry.namespace)
            if entry.kind == "input" and isinstance(node, s.Word):
                unit.names.add_name("input type", node.text, entry)
        for entry in unit.get_entries("input"):
            conflict = unit.names.find_entry("type", entry.name) or unit.names.find_entry("signal", entry.name)
            if conflict and get_input_fact(entry).name == entry.name and conflict.definition is not entry.definition:
                message = f"the input `{entry.name}` becomes a fact of that name, and a {conflict.kind} has it too"
                self._report.add_error("duplicate", message, entry.declaration.name)
        for entry in unit.get_entries("tool"):
            tool: s.ToolDecl = entry.declaration
            returns = resolve_type(tool.returns, entry.namespace) if tool.returns else None
            params = resolve_params(tool.params, entry.namespace)
            entry.definition = spec.Tool(entry.name, params, returns, tool.python, self._report.get_location(tool.name))
        for entry in unit.get_entries("agent"):
            entry.definition = self._lower_agent(entry)
        for entry in unit.get_entries("action"):
            entry.definition = resolve_params(entry.declaration.params, entry.namespace)
        for entry in unit.get_entries("function"):
            entry.definition = self._lower_function(entry)
        check_action_recursion(unit)

    def _lower_agent(self, entry: SymbolEntry) -> spec.Agent:
        agent: s.AgentDecl = entry.declaration
        tools = []
        for word in agent.tools:
            if not entry.namespace.find_entry("tool", word.text) and entry.namespace.find_entry("workflow", word.text):
                message = "workflows as agent tools are not part of this language"
                self._report.add_error("unsupported", message, word, TOOL_HINT)
            elif tool := entry.namespace.require_entry("tool", word):
                tools.append(tool.name)
        tool_names = tuple(dict.fromkeys(tools))
        return spec.Agent(entry.name, agent.provider, agent.capacity, tool_names, agent.max_turns, agent.instructions)

    def _lower_function(self, entry: SymbolEntry) -> CoerceFunction:
        function: s.CoerceDecl = entry.declaration
        params = resolve_params(function.params, entry.namespace)
        returns = resolve_type(function.returns, entry.namespace)
        scope = Scope(entry.namespace, {name: TypedExpr(ir.Local(name), type) for name, type in params.items()})
        prompt = self._exprs.lower_prompt(function.prompt, scope, returns)
        return CoerceFunction(params, returns, prompt, function.provider)

    def _merge_shared(self, unit: DeclarationUnit, kind: str, own: dict[str, Any]) -> dict[str, Any]:
        """Return the shared definitions of `kind` merged with `own`. Reuse the shared dict if `own` adds nothing."""
        shared = self._shared_definitions[kind]
        if own.items() <= shared.items():
            return shared
        self._report.count_expansion(len(shared) // 4, unit.name)
        return shared | own

    def _lower_workflow(self, unit: DeclarationUnit) -> ir.Workflow:
        name = unit.name.text
        for entry in unit.get_entries("rule"):
            if entry.is_shared:
                self._report.count_use(entry.declaration, unit.name)
        rules = {entry.name: check_rule(entry, self._exprs) for entry in unit.get_entries("rule")}
        self._invoked[name] = [reference for rule in rules.values() for reference in rule.body.invoked]
        self._inlined.update(*(rule.body.inlined for rule in rules.values()))
        inputs = {entry.name: get_input_fact(entry) for entry in unit.get_entries("input")}
        signals = self._merge_shared(unit, "signal", unit.get_definitions("signal"))
        facts = self._merge_shared(unit, "fact", _collect_fact_types(unit))
        tables = tuple(table for table in self._lower_applicable(unit, "table", self._lower_table) if table)
        if not unit.is_incomplete:
            initial_facts = {fact.name for fact in inputs.values()} | {table.type.name for table in tables}
            initial_facts |= {name for checked in rules.values() for name in checked.rule.triggers if name in signals}
            self._check_liveness(unit, list(rules.values()), initial_facts)
        gauge_checker = GaugeChecker(unit, facts, self._exprs)
        gauges = self._sort_gauges(unit, self._lower_applicable(unit, "gauge", gauge_checker.lower_gauge))
        self.judge_prompts |= gauge_checker.judge_prompts
        return ir.Workflow(
            name=name,
            service="service" in unit.tags,
            inputs={
                entry.name: spec.Input(entry.definition, inputs[entry.name].name) for entry in unit.get_entries("input")
            },
            outputs=unit.get_definitions("output"),
            failures=unit.get_definitions("failure"),
            facts=facts,
            signals=signals,
            tables=tables,
            tools=self._merge_shared(unit, "tool", unit.get_definitions("tool")),
            agents=self._merge_shared(unit, "agent", unit.get_definitions("agent")),
            rules=tuple(checked.rule for checked in rules.values()),
            marks=dict(self._lower_applicable(unit, "mark", lambda entry: self._lower_mark(entry, rules))),
            assertions=tuple(self._lower_applicable(unit, "assertion", self._lower_assertion)),
            gauges=gauges,
            campaigns={
                campaign.name: campaign
                for campaign in self._lower_applicable(unit, "campaign", gauge_checker.lower_campaign)
            },
            location=self._report.get_location(unit.name),
        )

    def _lower_applicable[T](self, unit: DeclarationUnit, kind: str, check: Callable[[SymbolEntry], T]) -> list[T]:
        """Lower `unit`'s entries of `kind` with `check`, skipping shared entries that have errors in this workflow.

        A shared entry's errors are reported only if it is valid in no workflow.
        """
        entries = unit.get_entries(kind)
        while True:
            attempts = {entry: self._try_lower(entry, check) for entry in entries}
            rejected = {
                entry: errors for entry, (_, diagnostics) in attempts.items() if (errors := _filter_errors(diagnostics))
            }
            rejected = {entry: errors for entry, errors in rejected.items() if entry.is_shared}
            if not rejected:
                break
            for entry, errors in rejected.items():
                unit.names.entries.get(kind, {}).pop(entry.name, None)
                earlier_errors = self._shared_errors.get(entry.declaration, errors)
                self._shared_errors[entry.declaration] = min(earlier_errors, errors, key=len)
            entries = [entry for entry in entries if entry not in rejected]  # Retry: these may use a rejected entry.
        for entry, (_, diagnostics) in attempts.items():
            self._shared_errors[entry.declaration] = []
            for diagnostic in diagnostics:
                self._report.add_pending(diagnostic)
        return [checked for checked, _ in attempts.values()]

    def _try_lower[T](self, entry: SymbolEntry, check: Callable[[SymbolEntry], T]) -> tuple[T, list[PendingDiagnostic]]:
        if entry.is_shared:
            self._report.count_use(entry.declaration, entry.declaration.name)
        with self._report.capture_diagnostics() as diagnostics:
            return check(entry), diagnostics

    def _check_liveness(self, unit: DeclarationUnit, rules: list[CheckedRule], initial_facts: set[str]) -> None:
        if "service" not in unit.tags and not any(rule.body.can_end for rule in rules):
            message = f"workflow `{unit.name.text}` cannot end: no rule says `complete` or `fail`"
            hint = "if it is meant to run for ever, put `@service` before it"
            self._report.add_error("cannot-end", message, unit.name, hint)
        if not self._report.error_count:  # An invalid rule may omit facts, which would cause false warnings.
            warn_unreachable_rules(rules, initial_facts, self._report)

    def _lower_table(self, entry: SymbolEntry) -> ir.Table | None:
        table: s.TableDecl = entry.declaration
        type, scope = require_class(table.class_name, entry.namespace), Scope(entry.namespace, is_data=True)
        if type is None:
            return None
        rows = tuple(self._exprs.evaluate_data(row, scope, type, "a row") for row in table.rows)
        return ir.Table(entry.name, type, rows)

    def _lower_mark(self, entry: SymbolEntry, rules: dict[str, CheckedRule]) -> tuple[str, str]:
        marked = entry.namespace.require_entry("rule", entry.declaration.rule)
        rule = rules.get(marked.name) if marked else None
        if rule and rule.rule.triggers and not rule.body.consumed and not self._report.error_count:
            message = f"rule `{rule.rule.name}` is marked but does not consume its trigger"
            hint = "add `done x`; without it, a changed program replays a pin at this mark from its input"
            self._report.add_warning("live-trigger", message, entry.declaration.rule, hint)
        return entry.name, marked.name if marked else ""

    def _lower_assertion(self, entry: SymbolEntry) -> ir.Assertion:
        node: s.AssertDecl = entry.declaration
        condition = self._exprs.check_condition(node.condition, Scope(entry.namespace), "an assertion")
        text = " ".join(self._report.get_text(s.Span(node.name.end, node.end)).split())
        return ir.Assertion(condition, text, self._report.get_location(node))

    def _sort_gauges(self, unit: DeclarationUnit, gauges: list[spec.Gauge]) -> dict[str, spec.Gauge]:
        by_name, graph = {gauge.name: gauge for gauge in gauges}, {}
        for entry in unit.get_entries("gauge"):
            if entry.name in by_name:
                words = [word for word in entry.declaration.inputs if word.text not in STANDARD_GAUGES]
                dependencies = ((entry.namespace.require_entry("gauge", word), word) for word in words)
                graph[entry.name] = [(dependency.name, word) for dependency, word in dependencies if dependency]
        order = sort_topologically(graph, self._report, "gauge-cycle", "a gauge depends on itself")
        return {name: by_name[name] for name in order}

    def _check_unused_actions(self, unit: DeclarationUnit) -> None:
        """Type-check `unit`'s uncalled actions, except included ones, which may use names that this program lacks."""
        for entry in unit.get_entries("action"):
            action: s.ActionDecl = entry.declaration
            if action not in self._inlined and self._report.get_source(action.start).base == 0:
                params = {name: TypedExpr(ir.Local(name), type, trigger=0) for name, type in entry.definition.items()}
                body = BodyChecker(self._exprs)
                body.lower_block(action.body, Scope(get_action_namespace(entry, unit.names), params))
                self._inlined |= body.inlined

    def _check_unapplied_patterns(self) -> None:
        """Type-check each pattern that is never applied. A shared one must be valid in at least one workflow."""
        applied = self._shared.names.top.applied_patterns
        patterns = [
            (entry.declaration, self._units if unit is self._shared else [unit])
            for unit in (self._shared, *self._units)
            for entry in unit.get_entries("pattern")
            if entry.declaration not in applied
        ]
        for pattern, workflows in patterns:
            attempts = []
            for workflow in workflows:
                with self._report.capture_diagnostics() as diagnostics:
                    self._resolve_declarations(unit := build_pattern_unit(pattern, workflow))
                    self._lower_workflow(unit)
                attempts.append(_filter_errors(diagnostics))
                if not attempts[-1]:
                    break
            for error in min(attempts, key=len) if attempts else ():
                self._report.add_pending(error)

    def _check_unused_arguments(self, unit: DeclarationUnit) -> None:
        """Report unknown names in `apply` arguments that the pattern never uses. Used ones are already checked."""
        for argument, names in () if self._report.error_count else unit.arguments:
            if (
                isinstance(argument, s.Word)
                and not names.is_declared(argument.text)
                and not find_fact(argument.text, names)
            ):
                resolve_type(argument, names)


def _filter_errors(diagnostics: list[PendingDiagnostic]) -> list[PendingDiagnostic]:
    return [diagnostic for diagnostic in diagnostics if diagnostic.severity == "error"]


def _collect_fact_types(unit: DeclarationUnit) -> dict[str, t.ClassType]:
    classes = {name: type for name, type in unit.get_definitions("type").items() if isinstance(type, t.ClassType)}
    inputs = {fact.name: fact.type for fact in map(get_input_fact, unit.get_entries("input"))}
    return classes | unit.get_definitions("signal") | inputs | {ir.AGENT_TURN_FACT: TURN_FACT}


def _get_hashed_decls(unit: DeclarationUnit) -> object:
    definitions = sorted(unit.get_definitions("tool").items())
    tools = [(name, tool.params, tool.returns, tool.python) for name, tool in definitions]
    return tools, sorted(unit.get_definitions("signal").items()), sorted(unit.get_definitions("agent").items())


def _get_hashed_behaviour(workflow: ir.Workflow) -> object:
    return (
        (workflow.name, workflow.service, workflow.inputs, workflow.outputs, workflow.failures, workflow.tables),
        [(rule.name, rule.triggers, rule.guard, rule.available, rule.body) for rule in workflow.rules],
        [assertion.condition for assertion in workflow.assertions],
    )
