"""Splits a condition into indexable conjuncts and residual conjuncts, which are evaluated per fact."""

from collections.abc import Collection

from msgspec import Struct

from whip.language import ir
from whip.language.walk import walk_nodes


class Lookup(Struct):
    """An index lookup: selects the facts that pass `filters` and whose `keys` equal `probes`."""

    filters: list[ir.Expr] = []
    keys: list[ir.Expr] = []
    probes: list[ir.Expr] = []
    residual: list[ir.Expr] = []


def split_conjuncts(condition: ir.Expr | None) -> list[ir.Expr]:
    parts, pending = [], [] if condition is None else [condition]
    while pending:
        part = pending.pop()
        if isinstance(part, ir.Binary) and part.op == "and":
            pending += (part.right, part.left)
        else:
            parts.append(part)
    return parts


def plan_lookup(condition: ir.Expr | None, subject: ir.Expr, unbound: Collection[ir.Expr] = ()) -> Lookup:
    """Plan the lookup of `subject` under `condition`.

    Only conjuncts that cannot raise are indexed, because the index evaluates them out of source order.
    """
    lookup = Lookup()
    for part in split_conjuncts(condition):
        reads = _find_inputs(part)
        if not _cannot_fail(part) or subject not in reads or any(other in reads for other in unbound):
            lookup.residual.append(part)
        elif reads == [subject]:
            (lookup.residual if _can_overflow(part) else lookup.filters).append(part)
        elif sides := _split_equality(part, subject):
            lookup.keys.append(sides[0])
            lookup.probes.append(sides[1])
        else:
            lookup.residual.append(part)
    return lookup


def _split_equality(part: ir.Expr, subject: ir.Expr) -> tuple[ir.Expr, ir.Expr] | None:
    if isinstance(part, ir.Binary) and part.op == "==":
        for key, probe in ((part.left, part.right), (part.right, part.left)):
            if _find_inputs(key) == [subject] and subject not in _find_inputs(probe):
                return key, probe
    return None


_INPUT_NODES = (ir.Trigger, ir.Row, ir.Local, ir.ValueOf, ir.FailureOf, ir.StatusOf, ir.MilestoneOf)


def _find_inputs(expr: ir.Expr) -> list[ir.Node]:
    return list(dict.fromkeys(node for node in walk_nodes(expr) if isinstance(node, _INPUT_NODES)))


def _can_overflow(expr: ir.Expr) -> bool:
    return any(isinstance(node, ir.Binary) and node.op in ("+", "-") for node in walk_nodes(expr))


def _cannot_fail(expr: ir.Expr) -> bool:
    return not any(
        isinstance(node, ir.Index | ir.Convert | ir.Query) or (isinstance(node, ir.Binary) and node.op in "*/")
        for node in walk_nodes(expr)
    )
