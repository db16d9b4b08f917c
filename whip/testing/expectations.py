"""Checks `expect` lines against a run and describes mismatches."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import assert_never

from whip.history import events as ev
from whip.history.ids import parse_rule_name
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.language import tests as t
from whip.rule_engine.expressions import EvaluationError, EvaluationScope, compile_expr
from whip.schema.validation import format_duration, render_value

Expectation = t.ExpectWorkflow | t.ExpectRule | t.ExpectEffect | t.ExpectFacts | t.ExpectDiagnostic

_MAX_ITEMS_SHOWN = 5
_MAX_VALUE_LENGTH = 200


def check_expectation(line: Expectation, tree: RunTree, now: int) -> str | None:
    """Return None if the expectation `line` holds, otherwise a description of the actual state."""
    state = tree.state
    match line:
        case t.ExpectWorkflow():
            return None if line.status == (state.status if state.end else "waiting") else describe_status(tree, now)
        case t.ExpectRule():
            count = state.firings_by_rule.get(line.rule, 0)
            return None if _matches_count(count, line.times) else f"`{line.rule}` {_format_firing_count(count)}"
        case t.ExpectEffect():
            return _check_effects(line, tree)
        case t.ExpectFacts():
            return _check_facts(line, state)
        case t.ExpectDiagnostic():
            codes = _list_diagnostic_codes(tree)
            code_list = _join_truncated(dict.fromkeys(codes)) or "none"
            return None if line.code in codes else f"the diagnostics are: {code_list}"
    assert_never(line)


def describe_status(tree: RunTree, now: int) -> str:
    """Describe how the run ended, or which effects it is waiting for."""
    end = tree.state.end
    if isinstance(end, ev.RunCompleted):
        return f"the workflow completed with {_abbreviate_value(end.result)}"
    if end:
        return f"the workflow failed: {end.reason}"
    pending = [_describe_pending_effect(effect, now) for effect in tree.iter_effects() if effect.status == "pending"]
    return f"the workflow is waiting for {_join_truncated(pending)}" if pending else "the workflow has not ended"


def summarize_run(tree: RunTree, now: int) -> list[str]:
    """Return the lines that accompany a test failure: the run's status, fired rules and diagnostics."""
    fired = [f"{rule} ×{count}" if count > 1 else rule for rule, count in tree.state.firings_by_rule.items()]
    diagnostics = [f"diagnostic {event.code}: {event.message}" for event in tree.state.diagnostics[:_MAX_ITEMS_SHOWN]]
    return [describe_status(tree, now), f"rules fired: {_join_truncated(fired, 20) or 'none'}", *diagnostics]


def _matches_count(count: int, expected: int | None) -> bool:
    return count > 0 if expected is None else count == expected


def _format_firing_count(count: int) -> str:
    return {0: "did not fire", 1: "fired once"}.get(count, f"fired {count:,} times")


def _check_effects(line: t.ExpectEffect, tree: RunTree) -> str | None:
    effects = [effect for effect in tree.iter_effects() if effect.request.kind == line.kind]
    if not effects:
        return None if line.status == "none" else f"no {line.kind} was requested"
    if line.status == "requested" or any(effect.status == line.status for effect in effects):
        return None
    counts = Counter(f"{_describe_effect(e)} {e.status.replace('pending', 'is pending')}" for e in effects)
    return _join_truncated(
        text.replace("timed_out", "timed out") + f" ×{count}" * (count > 1) for text, count in counts.items()
    )


def _check_facts(line: t.ExpectFacts, state: RunState) -> str | None:
    try:
        count = compile_expr(line.matches)(EvaluationScope(state))
    except EvaluationError as error:
        return f"the condition could not be evaluated: {error.message}"
    if _matches_count(count, line.count):
        return None
    matching = {0: "none matches", 1: "1 matches"}.get(count, f"{count:,} match")
    facts = [fact for fact in state.facts.values() if fact.name == line.name]
    if live := [_abbreviate_value(fact.value) for fact in facts if fact.live]:
        return f"{matching}; live: {_join_truncated(live)}"
    if facts:
        return f"no `{line.name}` is live; consumed: {_join_truncated(_abbreviate_value(fact.value) for fact in facts)}"
    return matching if count else f"no `{line.name}` was recorded"


def _list_diagnostic_codes(tree: RunTree) -> list[str]:
    """Return the diagnostic codes of the run tree, including the kinds of unhandled failures that ended a run."""
    states = [run.state for run in tree.list_runs()]
    failure_kinds = [
        state.end.kind for state in states if isinstance(state.end, ev.RunFailed) and state.end.kind != "fail"
    ]
    return [diagnostic.code for state in states for diagnostic in state.diagnostics] + failure_kinds


def _describe_effect(effect: Effect) -> str:
    return f"`{effect.request.target or effect.request.kind}` in rule `{parse_rule_name(effect.id)}`"


def _describe_pending_effect(effect: Effect, now: int) -> str:
    due_at = effect.due or effect.deadline
    remaining = f" ({format_duration(max(due_at - now, 0) // 1000)} left)" if due_at else ""
    return _describe_effect(effect) + remaining


def _abbreviate_value(value: object) -> str:
    text = render_value([value])[1:-1]
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 1]}…"


def _join_truncated(texts: Iterable[str], limit: int = _MAX_ITEMS_SHOWN) -> str:
    iterator = iter(texts)
    shown, omitted_count = ", ".join(islice(iterator, limit)), sum(1 for _ in iterator)
    return f"{shown} and {omitted_count:,} more" if omitted_count else shown
