"""Ready-made judges. Each function checks its arguments and returns a judge for `whip.gauge`.

`of` selects what a match reads: "result", a field such as "result.body", or "reply" for the last assistant message.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from whip.judges.arguments import Label
from whip.judges.checks import CHECKS
from whip.judges.library import RUBRIC, LibraryJudge, create_library_judge

JUDGE_NAMES = (*CHECKS, RUBRIC)


def expected(path: str = "") -> Label:
    """Return a placeholder for each case's `expected` value, or for its field at the dotted `path`.

    Pass it as an argument of a judge. A case without that value is skipped.
    """
    return Label(path)


def called(tool: str | Label, args: Mapping[str, Any] | Label | None = None, times: int | None = None) -> LibraryJudge:
    """Pass if `tool` was called with at least the arguments `args`: once or more, or exactly `times` times."""
    return create_library_judge("called", tool=tool, args=args, times=times)


def not_called(tool: str | Label, args: Mapping[str, Any] | Label | None = None) -> LibraryJudge:
    """Pass if no call of `tool` with at least the arguments `args` was made or requested."""
    return create_library_judge("not_called", tool=tool, args=args)


def called_in_order(tools: Sequence[str] | Label, only: bool = False) -> LibraryJudge:
    """Pass if the `tools` were called in this order. With `only`, there must be no other call."""
    return create_library_judge("called_in_order", tools=tools, only=only)


def max_steps(limit: int | Label) -> LibraryJudge:
    """Pass if the run made at most `limit` model calls."""
    return create_library_judge("max_steps", limit=limit)


def exact(value: Any, of: str = "result") -> LibraryJudge:
    """Pass if the output equals `value`."""
    return create_library_judge("exact", value=value, of=of)


def contains(text: str | Sequence[str] | Label, of: str = "result", ignore_case: bool = False) -> LibraryJudge:
    """Pass if the output contains `text`, or every text of a list."""
    return create_library_judge("contains", text=text, of=of, ignore_case=ignore_case)


def regex(pattern: str | Label, of: str = "result") -> LibraryJudge:
    """Pass if `re.search` finds `pattern` in the output."""
    return create_library_judge("regex", pattern=pattern, of=of)


def schema(definition: Mapping[str, Any] | type, of: str = "result") -> LibraryJudge:
    """Pass if the output is valid for `definition`: a JSON Schema, a Pydantic model, a dataclass or a `TypedDict`."""
    return create_library_judge("schema", definition=definition, of=of)


def rubric(criteria: str, of: str = "result", model: str = "default", reference: Any = None) -> LibraryJudge:
    """Pass if the `model` of whip.toml finds that the output meets `criteria`, given a correct `reference` answer.

    `of` may also be "messages", for the whole conversation.
    """
    return create_library_judge("rubric", criteria=criteria, of=of, model=model, reference=reference)
