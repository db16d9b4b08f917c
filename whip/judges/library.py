"""A ready-made judge as data: the name of a function of `whip.judges` and its arguments."""

import re
from collections.abc import Mapping
from typing import Any

from whip.errors import WhipError
from whip.history.ids import encode_canonical
from whip.judges.arguments import MissingValueError, encode_argument, resolve_labels, validate_arguments
from whip.judges.checks import CHECKS, Answer, build_skip
from whip.program import spec
from whip.schema.types import Json

RUBRIC = "rubric"


class LibraryJudge:
    """A judge from `whip.judges` with its arguments.

    Calling it with a run's record returns its answer, so a user's own judge can combine several.
    """

    __whip_judge__ = True

    def __init__(self, check: str, arguments: dict[str, Json]) -> None:
        self.check = check
        self.arguments = arguments
        self.__name__ = _build_gauge_name(check, arguments)

    def __repr__(self) -> str:
        return f"{self.check}({', '.join(f'{name}={value!r}' for name, value in self.arguments.items())})"

    def build_spec(self) -> spec.CheckJudge:
        create = spec.RubricJudge if self.check == RUBRIC else spec.CheckJudge
        return create(self.check, encode_canonical(self.arguments).decode())

    def resolve_arguments(self, expected: Json) -> dict[str, Json]:
        """Return the arguments for a case with the label `expected`. Raise `MissingValueError` if it lacks a field."""
        resolved: dict[str, Json] = resolve_labels(self.arguments, expected)
        validate_arguments(self.check, {name: v for name, v in resolved.items() if v != self.arguments[name]})
        return resolved

    def __call__(self, record: Mapping[str, Json]) -> Answer:
        if self.check == RUBRIC:
            raise WhipError('a rubric calls a model: pass it to `whip.gauge`, or write `judge via rubric("…")`')
        try:
            arguments = self.resolve_arguments(record["expected"])
        except MissingValueError as error:
            return build_skip(f"it has no `{error}`")
        return CHECKS[self.check](record, **arguments)


def create_library_judge(check: str, **arguments: Any) -> LibraryJudge:
    if callable(tool := arguments.get("tool")):
        arguments["tool"] = getattr(tool, "__name__", None)
    try:
        encoded = encode_argument(arguments)
    except TypeError as error:
        raise WhipError(f"the arguments of `{check}` must be plain data: {error}") from None
    validate_arguments(check, encoded)
    return LibraryJudge(check, encoded)


def _build_gauge_name(check: str, arguments: dict[str, Json]) -> str:
    """Return a default gauge name such as `called_refund` or `body_contains`.

    The name omits the expected value, so that editing that value does not rename the gauge.
    """
    if isinstance(tool := arguments.get("tool"), str):
        return re.sub(r"\W", "_", f"{check}_{tool}")
    return re.sub(r"\W", "_", f"{arguments['of'].removeprefix('result.')}_{check}") if "of" in arguments else check
