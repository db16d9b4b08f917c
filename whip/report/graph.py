"""Renders a program's facts, rules, effects and marks as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from whip.language import ir
from whip.language.compiler import Program
from whip.language.walk import walk_nodes
from whip.schema.types import ClassType

_SHAPES = {
    "rule": '["{}"]',
    "fact": '(["{}"])',
    "signal": '>"{}"]',
    "mark": '{{{{"{}"}}}}',
    "start": '(("{}"))',
    "end": '((("{}")))',
}
_MAX_LABEL_LENGTH = 48
_MAX_EFFECTS = 6


def render_mermaid(program: Program, root: str | None = None) -> str:
    """Return a flowchart of every workflow in `program`, or of `root` and the workflows that it invokes."""
    chart = _FlowchartBuilder()
    workflows = [program.get_root(root)] if root is not None else list(program.workflows.values())
    names = {workflow.name for workflow in workflows}
    for workflow in workflows:  # The loop appends the invoked workflows.
        for child in chart.add_workflow(workflow):
            if child not in names:
                names.add(child)
                workflows.append(program.workflows[child])
    lines = ["flowchart TD"]
    for workflow in workflows:
        nodes = chart.nodes[workflow.name]
        if len(workflows) == 1:
            lines += (f"  {node}" for node in nodes)
        else:
            lines.append(f'  subgraph {chart.get_node_id("workflow", workflow.name)}["{_escape_label(workflow.name)}"]')
            lines += (*(f"    {node}" for node in nodes), "  end")
    return "\n".join([*lines, *(f"  {edge}" for edge in chart.edges)])


class _FlowchartBuilder:
    def __init__(self) -> None:
        self.nodes: dict[str, list[str]] = {}
        self.edges: dict[str, None] = {}
        self._names: dict[tuple[str, ...], str] = {}
        self._workflow: ir.Workflow

    def get_node_id(self, kind: str, *key: str) -> str:
        """Return the numbered id of the node `key`. A user's name could collide with a Mermaid keyword."""
        return self._names.setdefault((kind, *key), f"{kind[0]}{len(self._names) + 1}")

    def add_workflow(self, workflow: ir.Workflow) -> list[str]:
        """Add the nodes and edges of `workflow`, and return the names of the workflows that it invokes."""
        self._workflow, self.nodes[workflow.name] = workflow, []
        for name, declaration in workflow.inputs.items():
            self._add_edge(self._add_node("start", "start"), self._add_fact(declaration.fact), f"input {name}")
        for table in workflow.tables:
            self._add_edge(self._add_node("start", "start"), self._add_fact(table.type.name), f"table {table.name}")
        invoked = [child for rule in workflow.rules for child in self._add_rule(rule)]
        for mark, rule in workflow.marks.items():
            self._add_edge(self._add_node("rule", rule), self._add_node("mark", f"mark {mark}"), arrow="-.-")
        return invoked

    def _add_rule(self, rule: ir.Rule) -> Iterator[str]:
        parts = list(walk_nodes(rule.body))
        effects = list(dict.fromkeys(filter(None, map(_describe_effect, parts))))
        if len(effects) > _MAX_EFFECTS:
            effects[_MAX_EFFECTS - 1 :] = [f"and {len(effects) - _MAX_EFFECTS + 1} more"]
        node = self._add_node("rule", rule.name, *effects)
        consumed = {part.trigger for part in parts if isinstance(part, ir.Done)}
        if not rule.triggers:
            self._add_edge(self._add_node("start", "start"), node)
        for index, fact in enumerate(rule.triggers):
            self._add_edge(self._add_fact(fact), node, "done" * (index in consumed))
        for part in (*walk_nodes(rule.guard), *parts):
            match part:
                case ir.Query(over="facts") if part.name not in rule.triggers:
                    self._add_edge(self._add_fact(part.name), node, "reads", "-.->")
                case ir.Wait(signal):
                    self._add_edge(self._add_fact(signal), node, "wait", "-.->")
                case ir.Record(fact_type) | ir.Exec(returns=ClassType() as fact_type, each=True):
                    self._add_edge(node, self._add_fact(fact_type.name))
                case ir.Tell() if any(ir.AGENT_TURN_FACT in other.triggers for other in self._workflow.rules):
                    self._add_edge(node, self._add_fact(ir.AGENT_TURN_FACT))
                case ir.Finish(verb, name):
                    self._add_edge(node, self._add_node("end", f"{verb} {name}"))
                case ir.Invoke(child):
                    self._add_edge(node, self.get_node_id("workflow", child), "invoke", "==>")
                    yield child

    def _add_fact(self, name: str) -> str:
        return self._add_node("signal" if name in self._workflow.signals else "fact", name)

    def _add_node(self, kind: str, label: str, *details: str) -> str:
        workflow = self._workflow.name
        is_new = (kind, workflow, label) not in self._names
        name = self.get_node_id(kind, workflow, label)
        if is_new:
            self.nodes[workflow].append(name + _SHAPES[kind].format("<br>".join(map(_escape_label, (label, *details)))))
        return name

    def _add_edge(self, source: str, target: str, label: str = "", arrow: str = "-->") -> None:
        self.edges[
            f'{source} {arrow}|"{_escape_label(label)}"| {target}' if label else f"{source} {arrow} {target}"
        ] = None


def _describe_effect(node: ir.Node) -> str | None:
    match node:
        case ir.ToolCall(tool):
            return f"call {tool}"
        case ir.ModelCall(name):
            return name if name in ("prompt", "decide") else f"coerce {name}"
        case ir.Tell(agent):
            return f"tell {agent.value}" if isinstance(agent, ir.Const) else "tell"
        case ir.Exec(command):
            return f"exec {command}"
        case ir.Timer():
            return "timer"
        case ir.EmitSignal(signal):
            return f"emit signal {signal}"
    return None


def _escape_label(label: str) -> str:
    """Truncate `label`, and encode each character that Mermaid or a browser could parse as syntax."""
    truncated = label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
    return re.sub(r"[^\w .,/…-]", lambda match: f"#{ord(match[0])};", truncated)
