"""The conversation fields of a judge's record, which are built only for a judge that reads them."""

import ast
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import msgspec

from whip.loader.dependencies.ast_analysis import get_callee_name
from whip.loader.program_loader import LoadedProgram
from whip.schema.types import Json
from whip.scoring.judge_input import JudgeInput

CONVERSATION_FIELDS = ("messages", "tool_calls", "tools")
_TOOL_DECORATORS = frozenset({"tool", "tool_plain", "function_tool"})


def build_conversation_fields(judge_input: JudgeInput, loaded: LoadedProgram) -> dict[str, Json]:
    fields: dict[str, Json] = msgspec.to_builtins(judge_input.conversation)
    return fields | {"tools": list(dict.fromkeys([*_list_declared_tools(loaded), *fields["tools"]]))}


@lru_cache(maxsize=4)
def _list_declared_tools(loaded: LoadedProgram) -> list[str]:
    """Return the names of the tools of `loaded`, with those that its code declares through a framework's decorator."""
    decorated = (
        node.name
        for file in loaded.source_files
        for node in ast.walk(file.tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        and not _TOOL_DECORATORS.isdisjoint(map(get_callee_name, node.decorator_list))
    )
    return [*(name for workflow in loaded.reachable_workflows for name in workflow.tools), *decorated]


class LazyRecord(dict[str, Json]):
    """The dict passed to a judge. Its `CONVERSATION_FIELDS` are loaded only when they are looked up by name.

    Iteration omits them, so a judge that sends its whole record to a model does not send the conversation twice.
    """

    def __init__(self, fields: dict[str, Json], load_conversation: Callable[[], dict[str, Json]]) -> None:
        super().__init__(fields)
        self._load_conversation = cache(load_conversation)

    def __missing__(self, key: str) -> Json:
        if key not in CONVERSATION_FIELDS:
            raise KeyError(key)
        return self._load_conversation()[key]

    def __contains__(self, key: object) -> bool:
        return key in CONVERSATION_FIELDS or super().__contains__(key)

    def get(self, key: str, default: Any = None, /) -> Any:
        return self[key] if key in self else default
