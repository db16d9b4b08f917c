"""A compiled `.whip` program as a `WorkflowProgram`."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from whip.history.effects import EffectRequest
from whip.history.ids import parse_rule_name, parse_slot
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.language import ir
from whip.language.compiler import Program
from whip.language.walk import walk_nodes
from whip.program.components import format_component_key
from whip.program.protocols import PrefixCheck, RecordedPrefix
from whip.program.recorder import EventRecorder
from whip.program.spec import WorkflowSpec
from whip.rule_engine.compiler import CompiledWorkflow
from whip.rule_engine.executor import RuleExecutor
from whip.schema.digest import compute_digest
from whip.schema.types import Json, Type

_LONG_LITERAL_LENGTH = 1000


class RuleProgram:
    is_reexecuted = False

    def __init__(self, checked: Program) -> None:
        self.checked = checked
        self.digest = checked.digest
        self.warnings = checked.warnings
        self._nodes = {
            name: list(walk_nodes(tuple(rule.body for rule in workflow.rules)))
            for name, workflow in checked.workflows.items()
        }
        self.workflows = {name: _build_spec(checked.workflows[name], nodes) for name, nodes in self._nodes.items()}
        self._compiled: dict[str, CompiledWorkflow] = {}

    @cached_property
    def long_literals(self) -> list[str]:
        constants = (node.value for nodes in self._nodes.values() for node in nodes if isinstance(node, ir.Const))
        return [text for text in constants if isinstance(text, str) and len(text) > _LONG_LITERAL_LENGTH]

    def get_root(self, name: str | None = None) -> WorkflowSpec:
        return self.workflows[self.checked.get_root(name).name]

    def _get_compiled(self, workflow: str) -> CompiledWorkflow:
        if workflow not in self._compiled:
            self._compiled[workflow] = CompiledWorkflow(self.checked.workflows[workflow], self.checked.workflows)
        return self._compiled[workflow]

    def check_input(self, workflow: str, inputs: dict[str, Json]) -> None:
        """Do nothing: the rule language has no input constraints beyond the declared types."""

    def check_recording(self, tree: RunTree) -> None:
        """Return None (no difference): rules are deterministic, so re-executing them always reproduces `tree`."""

    def count_model_call_sites(self, workflow: str) -> int:
        return sum(isinstance(node, ir.ModelCall | ir.Tell) for node in self._nodes[workflow])

    def hash_components(self, workflow: str) -> Iterator[tuple[str, str]]:
        declared = self.checked.workflows[workflow]
        yield format_component_key("inputs", workflow), compute_digest(declared.inputs)
        yield format_component_key("tables", workflow), compute_digest(declared.tables)
        capacities = {agent.name: agent.capacity for agent in declared.agents.values()}
        clauses = [(rule.name, rule.triggers, rule.guard, rule.available) for rule in declared.rules]
        yield format_component_key("matching", workflow), compute_digest((clauses, capacities, declared.service))
        for rule in declared.rules:
            code = rule.triggers, rule.guard, rule.available, rule.body
            yield format_component_key("rule", workflow, rule.name), compute_digest(code)
        for agent in declared.agents.values():
            yield format_component_key("agent", workflow, agent.name), compute_digest(agent)

    def list_used_components(self, state: RunState, effects: Sequence[Effect]) -> Iterator[str]:
        workflow = state.start.workflow
        yield from (format_component_key(kind, workflow) for kind in ("inputs", "tables", "matching"))
        yield from (format_component_key("rule", workflow, rule) for rule in state.firings_by_rule)
        turns = (effect.request for effect in effects if effect.request.kind == "agent.tell")
        yield from (format_component_key("agent", workflow, turn.target) for turn in turns)

    def check_prefix(self, workflow: str, prefix: RecordedPrefix) -> PrefixCheck:
        if not prefix.changed_components:
            return PrefixCheck()
        from whip.rule_engine.prefix_check import check_prefix

        return check_prefix(prefix, self._get_compiled(workflow), self.workflows.keys())

    def get_result_type(self, workflow: str, request: EffectRequest) -> Type | None:
        return self._get_compiled(workflow).get_result_type(request)

    def uses_result(self, workflow: str, effect: Effect) -> bool:
        if effect.request.shape or effect.request.kind != "exec.command":
            return bool(effect.request.shape)
        # An untyped command has an output, which matters only if its rule reads it.
        rule = self._get_compiled(workflow).rules.get(parse_rule_name(effect.id))
        return rule is not None and ir.ValueOf(parse_slot(effect.id)) in walk_nodes(rule.body)

    def find_failed_assertions(self, workflow: str, state: RunState) -> list[str]:
        return self._get_compiled(workflow).find_failed_assertions(state)

    def create_executor(self, recorder: EventRecorder) -> RuleExecutor:
        return RuleExecutor(self._get_compiled(recorder.policy.spec.name), recorder)


def _build_spec(workflow: ir.Workflow, nodes: list[ir.Node]) -> WorkflowSpec:
    providers = {node.provider or "default" for node in nodes if isinstance(node, ir.ModelCall)}
    for turn in (node for node in nodes if isinstance(node, ir.Tell)):
        agent_names = [turn.agent.value] if isinstance(turn.agent, ir.Const) else workflow.agents
        providers.update(workflow.agents[name].provider for name in agent_names)
    return WorkflowSpec(
        workflow.name,
        workflow.location,
        workflow.inputs,
        workflow.outputs,
        dict(workflow.signals),
        workflow.tools,
        workflow.agents,
        tuple(workflow.marks),
        workflow.gauges,
        workflow.campaigns,
        tuple(sorted(providers)),
        {node.command: list(map(_build_argument_pattern, node.argv)) for node in nodes if isinstance(node, ir.Exec)},
        tuple(dict.fromkeys(node.workflow for node in nodes if isinstance(node, ir.Invoke))),
        workflow.service,
        tuple(assertion.text for assertion in workflow.assertions),
    )


def _build_argument_pattern(expr: ir.Expr) -> str:
    if isinstance(expr, ir.Template):
        return re.sub(r"\*+", "*", "".join(map(_build_argument_pattern, expr.parts)))
    return expr.value if isinstance(expr, ir.Const) and isinstance(expr.value, str) else "*"
