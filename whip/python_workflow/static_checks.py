"""Warns of calls in a workflow's body that give another value each time it is re-executed."""

import ast
import re
from collections.abc import Iterable, Iterator

from whip.program.diagnostics import Diagnostic
from whip.python_workflow.source_scan import FunctionNode

_REPLACEMENTS = {
    r"(datetime\.)?(datetime\.(utc)?now|date\.today)|time\.time(_ns)?": "whip.now()",
    r"(uuid\.)?uuid[147]": "whip.uuid4()",
    r"random\.(random|randint|randrange|choices?|sample|shuffle|uniform)": "whip.random()",
}


def find_unrecorded_calls(path: str, text: str, workflows: Iterable[FunctionNode]) -> Iterator[Diagnostic]:
    """Yield a warning for each nondeterministic call, such as `time.time()`, in the `workflows` of module `text`."""
    lines = text.splitlines()
    calls = (node for workflow in workflows for node in ast.walk(workflow) if isinstance(node, ast.Call))
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        name, line = ast.unparse(call.func), lines[call.lineno - 1]
        for pattern, replacement in _REPLACEMENTS.items():
            if re.fullmatch(pattern, name):
                column = len(line.encode()[: call.col_offset].decode()) + 1
                message = f"`{name}` gives another value when the workflow is re-executed"
                hint = f"use {replacement}, or call it in a tool"
                yield Diagnostic(
                    "warning", "nondeterministic", message, path, call.lineno, column, len(name), line, hint
                )
