"""Analyses of actions that need no inlining: name scope, recursion and emitted milestones."""

from whip.language import syntax as s
from whip.language.lower.assignability import merge_types
from whip.language.lower.pattern_expansion import DeclarationUnit
from whip.language.lower.symbols import Namespace, SymbolEntry
from whip.language.lower.topological_sort import sort_topologically
from whip.language.lower.type_resolution import resolve_type
from whip.schema import types as t


def get_action_namespace(action: SymbolEntry, caller: Namespace) -> Namespace:
    """Return the namespace in which the names in the body of `action` resolve.

    It is that of the pattern that declares `action`, if any, else that of the workflow that contains `caller`.
    """
    if action.namespace.is_pattern:
        return action.namespace
    while caller.is_pattern and caller.outer:
        caller = caller.outer
    return caller


def check_action_recursion(unit: DeclarationUnit) -> None:
    graph = {}
    for entry in unit.get_entries("action"):
        calls = [node.name for node in s.iter_statements(entry.declaration.body) if isinstance(node, s.CallNode)]
        callees = ((entry.namespace.find_entry("action", word.text), word) for word in calls)
        graph[entry.name] = [(callee.name, word) for callee, word in callees if callee]
    sort_topologically(graph, unit.names.report, "recursive-action", "an action calls itself")


def collect_milestones(unit: DeclarationUnit) -> dict[str, t.Type]:
    """Return the payload type of each milestone that the workflow `unit` can emit, by name."""
    if unit.milestones is None:
        types_by_name: dict[str, list[t.Type]] = {}
        pending, seen = [(rule.declaration.body, rule.namespace) for rule in unit.get_entries("rule")], set()
        while pending:
            body, names = pending.pop()
            for statement in s.iter_statements(body):
                if isinstance(statement, s.MilestoneStmt):
                    payload_type = resolve_type(statement.type, names) if statement.type else t.ANY
                    types_by_name.setdefault(statement.name, []).append(payload_type)
                elif (
                    isinstance(statement, s.CallNode)
                    and (action := names.find_entry("action", statement.name.text))
                    and action not in seen
                ):
                    seen.add(action)
                    pending.append((action.declaration.body, get_action_namespace(action, names)))
        unit.milestones = {name: merge_types(types) for name, types in types_by_name.items()}
    return unit.milestones
