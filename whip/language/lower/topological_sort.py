"""Sorts declarations by dependency, and reports cycles."""

from collections.abc import Iterable, Mapping

from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.syntax import Span


def sort_topologically(
    graph: Mapping[str, Iterable[tuple[str, Span]]], report: DiagnosticCollector, code: str, problem: str
) -> list[str]:
    """Return the keys of `graph`, dependencies first. An edge is `(target, span)`. Report each cycle as `code`."""
    ordered: dict[str, None] = {}
    for first in graph:
        path = {} if first in ordered else {first: iter(graph[first])}
        while path:
            name = next(reversed(path))
            for target, span in path[name]:
                if target in path:
                    report.add_error(code, f"{problem}: {format_cycle(list(path), target)}", span)
                elif target in graph and target not in ordered:
                    path[target] = iter(graph[target])
                    break
            else:
                ordered[path.popitem()[0]] = None
    return list(ordered)


def format_cycle(path: list[str], repeated: str) -> str:
    return " → ".join([*path[path.index(repeated) :], repeated])
