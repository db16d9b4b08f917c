"""The plain-data views of runs, effects, facts and log entries that the Python API returns."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from whip.history import events as ev
from whip.history.effects import EffectRequest, Failure, Usage
from whip.history.ids import parse_rule_name
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.history.shared_values import get_fields
from whip.schema.types import Json
from whip.store.tables.runs import RunRow


class RunSummary(Struct, frozen=True, kw_only=True):
    id: str = msgspec.field(name="run")
    status: str
    """completed, failed, waiting, parked, cancelled or running; for an experiment also blocked, error or paused."""
    reason: str | None
    workflow: str
    mode: str
    """live, rehearsal or regen."""
    version: str | None
    """None if its tools or models changed while it ran."""
    started_at: datetime
    ended_at: datetime | None
    scenario: str | None = None
    """The name of the pin, if the run is a regeneration."""
    input: Json = None
    result: Json = None


class EffectView(Struct, frozen=True, kw_only=True):
    run: str
    """The id of the run that requested the effect, which may be a child run."""
    id: str = msgspec.field(name="effect")
    rule: str
    kind: str
    target: str
    status: str
    """pending, completed, failed, timed_out, cancelled, or unknown: it may or may not have happened."""
    outward: bool
    held: bool
    """Whether the effect is outward and was logged without being executed."""
    request: EffectRequest
    value: Json
    failure: Failure | None
    usage: Usage | None
    source: str
    """The origin of an outcome that was not executed: recorded, shared, stand_in, held, resolved or virtual."""
    retries: int
    requested_at: datetime
    settled_at: datetime | None
    due_at: datetime | None
    """When the timer fires or the effect times out."""


class Run(RunSummary, frozen=True, kw_only=True):
    error: Json = None
    """The value of the run's `fail` statement."""
    failure_kind: str | None = None
    """Why the run failed, such as fail, tool_error, timeout, invalid_value, loop or outage."""
    parent: str | None = None
    children: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    pending: tuple[EffectView, ...] = ()
    """The pending effects, and the effects whose outcome is unknown."""
    held: tuple[EffectView, ...] = ()
    diagnostics: tuple[str, ...] = ()
    false_assertions: tuple[str, ...] = ()


class LogEntry(Struct, frozen=True):
    seq: int
    commit: int
    at: datetime
    type: str
    data: dict[str, Json]
    """The event's other fields."""


class FactView(Struct, frozen=True):
    name: str
    value: Json
    key: str
    live: bool


def to_datetime(micros: int) -> datetime:
    return datetime.fromtimestamp(min(max(micros, 0) / 1e6, _MAX_TIMESTAMP), UTC)


_MAX_TIMESTAMP = 253_402_300_799.0  # The last second that `datetime` can represent.


def _get_summary_fields(row: RunRow) -> dict[str, Any]:
    return {
        "id": row.id,
        "status": row.status,
        "reason": row.reason,
        "workflow": row.workflow,
        "mode": row.mode,
        "version": row.version,
        "started_at": to_datetime(row.started_at),
        "ended_at": to_datetime(row.ended_at) if row.ended_at else None,
        "scenario": row.scenario,
    }


def build_run_summary(row: RunRow, inputs: Json, result: Json) -> RunSummary:
    return RunSummary(**_get_summary_fields(row), input=inputs, result=result)


def build_run_view(row: RunRow, tree: RunTree, false_assertions: Sequence[str] = ()) -> Run:
    state = tree.state
    failed = state.end if isinstance(state.end, ev.RunFailed) else None
    effects = [
        _build_effect_view(run, effect)
        for run in tree.list_runs()
        for effect in run.state.effects.values()
        if effect.unknown_reason or effect.status == "pending" or (effect.outward and row.mode != "live")
    ]
    return Run(
        **_get_summary_fields(row),
        input=state.start.input,
        result=state.result,
        error=failed.error if failed else None,
        failure_kind=failed.kind if failed else None,
        parent=state.start.parent,
        children=tuple([child.run for child in tree.children.values()]),
        marks=tuple([mark.name for mark in state.marks]),
        pending=tuple([effect for effect in effects if effect.status in ("pending", "unknown")]),
        held=tuple([effect for effect in effects if effect.held]),
        diagnostics=tuple([diagnostic.message for diagnostic in state.diagnostics]),
        false_assertions=tuple(false_assertions),
    )


def iter_effect_views(tree: RunTree) -> Iterator[EffectView]:
    for run in tree.list_runs():
        for effect in run.state.effects.values():
            yield _build_effect_view(run, effect)


def _build_effect_view(run: RunTree, effect: Effect) -> EffectView:
    outcome, start = effect.outcome, run.state.start
    due = effect.due or effect.deadline
    after_cut = start.origin is None or effect.requested_seq > start.origin.cut_seq
    return EffectView(
        run=run.run,
        id=effect.id,
        rule=parse_rule_name(effect.id),
        kind=effect.request.kind,
        target=effect.request.target,
        status="unknown" if effect.unknown_reason else effect.status,
        outward=effect.outward,
        held=effect.outward and start.mode != "live" and after_cut,
        request=effect.request,
        value=outcome.value if outcome else None,
        failure=outcome.failure if outcome else None,
        usage=outcome.usage if outcome else None,
        source=effect.source,
        retries=effect.retries,
        requested_at=to_datetime(effect.requested_at),
        settled_at=to_datetime(effect.settled_at) if effect.settled_at else None,
        due_at=to_datetime(due) if due else None,
    )


def build_fact_views(state: RunState, *, consumed: bool) -> list[FactView]:
    facts = state.facts if consumed else state.live_facts
    return [FactView(fact.name, fact.value, fact.id, fact.live) for fact in facts.values()]


def build_log_entries(commits: Sequence[ev.Commit]) -> list[LogEntry]:
    entries: list[LogEntry] = []
    for number, commit in enumerate(commits, 1):
        for event in commit.events:
            data = get_fields(event)
            entries.append(LogEntry(len(entries) + 1, number, to_datetime(commit.at), data.pop("type"), data))
    return entries


def get_input_field(inputs: dict[str, Json], field: str) -> Json:
    """Return the value at the dotted path `field` in `inputs`, or else in the first input that has it, or None."""
    for value in (inputs, *inputs.values()):
        for step in field.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        if value is not None and not isinstance(value, dict):
            return value
    return None
