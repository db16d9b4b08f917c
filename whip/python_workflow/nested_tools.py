"""Finds the outward tools that are declared inside functions, so that the gate notices their edits too."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from whip.loader.dependencies.ast_analysis import TopLevelStatement, get_callee_name
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.dependencies.reachability import CodeAnalyzer
from whip.python_workflow.source_scan import FunctionNode


def hash_nested_tools(analyzer: CodeAnalyzer, reference: str) -> dict[str, str]:
    """Return by name the code hash of each outward tool nested in a function that the workflow `reference` uses."""
    digests = defaultdict[str, list[str]](list)
    for statement in analyzer.analyze_function(reference).statements:
        for node in _iter_nested_functions(statement.node):
            if any(statement.outline.is_whip_decorator(d) and _declares_outward(d) for d in node.decorator_list):
                tool = TopLevelStatement(node, statement.outline)
                digests[node.name] += tool.digest, analyzer.analyze_statement(tool).digest
    return {name: compute_hash(sorted(parts))[:16] for name, parts in digests.items()}


def _iter_nested_functions(node: ast.AST, is_in_function: bool = False) -> Iterator[FunctionNode]:
    is_function = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    if is_in_function and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _iter_nested_functions(child, is_in_function or is_function)


def _declares_outward(decorator: ast.expr) -> bool:
    keywords = decorator.keywords if isinstance(decorator, ast.Call) else ()
    return get_callee_name(decorator) == "tool" and all(
        keyword.arg != "repeatable" or ast.unparse(keyword.value) == "False" for keyword in keywords
    )
