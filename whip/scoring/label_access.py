"""Finds the labels that a judge requires, so that a case which lacks one is skipped."""

import ast
from collections.abc import Iterable

from whip.schema.types import Json


def find_missing_label(required_paths: Iterable[Iterable[str]], expected: Json) -> str | None:
    """Return a message that names the first of `required_paths` that `expected` lacks, or None."""
    for path in required_paths:
        if expected is None:
            return "it has no `expected`"
        value = expected
        for name in path:
            if not isinstance(value, dict) or name not in value:
                return f"it has no `expected.{'.'.join(path)}`"
            value = value[name]
    return None


def list_required_labels(module: ast.Module, function_name: str) -> list[str]:
    """Return each `key` that the function reads as `record["expected"][key]`.

    Return none if it may handle a missing label itself: it has a `try`, or mentions "expected" in any other way.
    """
    functions = (node for node in module.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    keys, mention_count = list[str](), 0
    for node in (node for function in functions if function.name == function_name for node in ast.walk(function)):
        match node:
            case ast.Try():
                return []
            case ast.Constant("expected"):
                mention_count += 1
            case ast.Subscript(ast.Subscript(ast.Name(), ast.Constant("expected")), ast.Constant(str(key))):
                keys.append(key)
    return keys if len(keys) == mention_count else []
