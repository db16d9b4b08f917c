"""The ready-made judges that need no model. Each takes a run's record and validated arguments."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import wraps

import msgspec

from whip.errors import WhipError, suggest_name
from whip.judges.arguments import MissingValueError, get_field, get_schema_validator
from whip.schema.types import Json
from whip.schema.validation import render_value

type Record = Mapping[str, Json]
_MAX_QUOTED_LENGTH = 200


class Answer(dict[str, Json]):
    """A judge's result as a dict. It is truthy only if it is a pass, so several can be combined with `all(...)`."""

    def __bool__(self) -> bool:
        return self.get("ok") is True


def build_skip(reason: str) -> Answer:
    return Answer(applies=False, reason=reason)


def _build_verdict(failure: str | None) -> Answer:
    return Answer(ok=False, reason=failure) if failure else Answer(ok=True)


def _quote_value(value: Json) -> str:
    text = render_value([value])[1:-1]
    return text if len(text) <= _MAX_QUOTED_LENGTH else f"{text[:_MAX_QUOTED_LENGTH]}…"


def _is_equal(actual: Json, expected: Json, *, allows_extra_keys: bool = False) -> bool:
    """Compare JSON values. Unlike with `==`, true is not 1."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return (allows_extra_keys or len(actual) == len(expected)) and all(
            key in actual and _is_equal(actual[key], item, allows_extra_keys=allows_extra_keys)
            for key, item in expected.items()
        )
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(_is_equal, actual, expected, strict=True))
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)


def _has_name(name: str, tool: str) -> bool:
    """Return whether the tool `name` is `tool`, which may omit its class or module."""
    return name == tool or name.endswith(f".{tool}")


def _list_accepted_calls(record: Record) -> list[Json]:
    return [call for call in record["tool_calls"] if call["status"] != "rejected"]


def _filter_calls(calls: list[Json], tool: str, args: Json) -> list[Json]:
    named = (call for call in calls if _has_name(call["name"], tool))
    return [call for call in named if not args or _is_equal(call["args"], args, allows_extra_keys=True)]


def _format_calls(calls: list[Json]) -> str:
    return ", ".join(f"{call['name']}({_quote_value(call['args'])})" for call in calls[:10]) or "none"


def check_called(record: Record, tool: str, args: Json, times: int | None) -> Answer:
    calls = _list_accepted_calls(record)
    count = len(_filter_calls(calls, tool, args))
    if count == times if times else count:
        return _build_verdict(None)
    wording = f"{times or 'at least 1'} call{'s' * ((times or 1) > 1)} of `{tool}`"
    condition = f" with {_quote_value(args)}" if args else ""
    shown = _filter_calls(calls, tool, None) or calls
    return _build_verdict(f"expected {wording}{condition}, got {count}; the calls were: {_format_calls(shown)}")


def check_not_called(record: Record, tool: str, args: Json) -> Answer:
    if matches := _filter_calls(record["tool_calls"], tool, args):
        return _build_verdict(f"expected no such call, got {_format_calls(matches)}")
    calls = _filter_calls(record["tool_calls"], tool, None)
    if not calls and not any(_has_name(name, tool) for name in record["tools"]):
        hint = suggest_name(tool, record["tools"])
        return build_skip(f"no tool `{tool}` is declared or was offered to a model" + f"; {hint}" * bool(hint))
    for name in args or () if calls else ():
        if not any(isinstance(call["args"], dict) and name in call["args"] for call in calls):
            return build_skip(f"no call of `{tool}` has an argument `{name}`: {_format_calls(calls)}")
    if record["status"] != "completed" and not record["messages"]:
        return build_skip("the run is waiting and has made no call yet")
    return _build_verdict(None)


def check_called_in_order(record: Record, tools: list[str], only: bool) -> Answer:
    names = [call["name"] for call in _list_accepted_calls(record)]
    remaining = iter(names)
    is_subsequence = all(any(_has_name(name, tool) for name in remaining) for tool in tools)
    if is_subsequence and not (only and len(names) > len(tools)):
        return _build_verdict(None)
    return _build_verdict(f"expected {'only ' * only}{' -> '.join(tools)}, got {' -> '.join(names) or 'no call'}")


def check_max_steps(record: Record, limit: int) -> Answer:
    count = sum(message["role"] == "assistant" and bool(message["effect"]) for message in record["messages"])
    if not count:
        return build_skip("the run has no recorded model call")
    return _build_verdict(f"expected at most {limit} model calls, got {count}" if count > limit else None)


def select_output(record: Record, of: str) -> Json:
    """Return the part of `record` that `of` names. Raise `MissingValueError` if the run has none."""
    if of != "reply":
        return get_field({"result": record["result"]} if record["status"] == "completed" else {}, of)
    for message in reversed(record["messages"]):
        if message["role"] == "assistant" and message["effect"] and not message["error"] and message["content"]:
            return message["content"]
        if message["role"] == "user":  # An earlier reply does not answer this turn.
            break
    raise MissingValueError(of)


def _match_output(find_failure: Callable[..., str | None]) -> Callable[..., Answer]:
    """Turn `find_failure(output, ...)`, which returns a failure message or None, into a check of a run's record.

    The check fails if the run lacks the output.
    """

    @wraps(find_failure)
    def check_output(record: Record, of: str, **arguments: Json) -> Answer:
        try:
            output = select_output(record, of)
        except MissingValueError:
            return _build_verdict(f"the run has no `{of}`")
        return _build_verdict(find_failure(output, **arguments))

    return check_output


def _iter_texts(value: Json) -> Iterator[str]:
    """Yield the scalars of `value` as text. Keys are omitted, because they would match every run."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_texts(item)
    elif value is not None:
        yield render_value(value)


@_match_output
def check_exact(output: Json, value: Json) -> str | None:
    if isinstance(value, str) and isinstance(output, int | float) and value.strip().lower() == render_value(output):
        raise WhipError(f"the expected value {value!r} is text, but the output {render_value(output)} is not")
    return None if _is_equal(output, value) else f"expected {_quote_value(value)}, got {_quote_value(output)}"


@_match_output
def check_contains(output: Json, text: str | list[str], ignore_case: bool) -> str | None:
    normalize = str.casefold if ignore_case else str
    values = [*map(normalize, _iter_texts(output))]
    parts = [text] if isinstance(text, str) else text
    missing = [part for part in parts if not any(normalize(part) in value for value in values)]
    return f"{_quote_value(output)} does not contain {', '.join(map(_quote_value, missing))}" if missing else None


@_match_output
def check_regex(output: Json, pattern: str) -> str | None:
    texts = list(_iter_texts(output))
    return (
        None if texts and re.search(pattern, "\n".join(texts)) else f"{_quote_value(output)} does not match {pattern}"
    )


@_match_output
def check_schema(output: Json, definition: Json) -> str | None:
    validator = get_schema_validator(definition)
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    try:
        if isinstance(output, str) and not validator.is_valid(output):
            with suppress(msgspec.DecodeError, RecursionError):  # A model's structured answer is JSON text.
                output = msgspec.json.decode(output)
        error = best_match(validator.iter_errors(output))
    except Unresolvable as unresolvable:
        raise WhipError(f"`definition` of `schema` has the unresolvable reference {unresolvable.ref!r}") from None
    return error and f"{error.json_path}: {error.message}"


CHECKS: dict[str, Callable[..., Answer]] = {
    "called": check_called,
    "not_called": check_not_called,
    "called_in_order": check_called_in_order,
    "max_steps": check_max_steps,
    "exact": check_exact,
    "contains": check_contains,
    "regex": check_regex,
    "schema": check_schema,
}
