"""Builds a pin's recording from a stored run."""

from contextlib import suppress
from functools import lru_cache

import msgspec
from msgspec import Struct

from whip.errors import WhipError, suggest_name
from whip.history import events as ev
from whip.history.ids import derive_child_run_id, parse_rule_name
from whip.history.run_state import ReachedMark, RunState
from whip.history.run_tree import RunTree
from whip.loader.program_loader import PreImportCheck
from whip.pins.model import RecordedLog, Recording, SelectionMethod, fold_log, get_top_level_effect
from whip.program.components import PROGRAM_COMPONENT, get_request_component, list_request_components
from whip.program.protocols import WorkflowProgram
from whip.runtime.context import RuntimeContext
from whip.runtime.executable_program import get_component_hash
from whip.store.log import Log
from whip.store.tables.runs import RunRow

_UNKNOWN = "unknown"


class MarkNotReachedError(WhipError):
    pass


class CapturedRun(Struct, frozen=True):
    recording: Recording
    warnings: list[str]
    new_name: str | None = None
    """The name under which to save the pin, if the requested name would reveal redacted data."""


def capture_run(
    context: RuntimeContext,
    row: RunRow,
    mark: str | None,
    occurrence: int | None,
    chosen: SelectionMethod,
    pre_import_check: PreImportCheck,
) -> CapturedRun:
    """Build the recording of the run `row` for a pin, with the cut at `mark`.

    A Python run is re-executed once to check that it is deterministic, unless `pre_import_check` refuses its code.
    """
    if row.mode == "regen":
        raise WhipError(f"{row.id} is a regeneration, which cannot be pinned", "pin a live run or a rehearsal")
    log, warnings = read_recorded_log(context.store.log, row.id), list[str]()
    cut, used = 0, {}
    if mark is not None:
        reached = _find_mark(row, log, mark, occurrence, warnings)
        prefix, tree = fold_log(row.id, log, cut := reached.cut_seq)
        stored_program = context.get_compiled_program(row.edition).program
        used = _collect_used_hashes(stored_program, _load_manifest(context, row.edition), prefix, tree)
        if prefix.has_live_trigger(mark):
            warnings.append(
                f"rule `{parse_rule_name(reached.firing)}` neither consumed "
                "nor replaced its trigger, so under a changed "
                "program this pin DEGRADES TO INPUT REPLAY. To hold the cut, end the rule with `done x` "
                "or `done x -> record …`"
            )
    if difference := _check_determinism(context, row, log, pre_import_check):
        warnings.append(f"replaying it under the same code gives a difference: {difference}")
    program = context.get_source(row.edition).path
    summary = (row.id, row.workflow, program, row.version, row.input_hash, chosen, mark, cut)
    executors = _collect_executor_hashes(_load_manifest(context, row.edition), log) if row.version else {}
    recording = Recording(*summary, used, log, executors=dict(sorted(executors.items())))
    return CapturedRun(recording, warnings)


def _check_determinism(context: RuntimeContext, row: RunRow, log: RecordedLog, check: PreImportCheck) -> str | None:
    """Re-execute the run `row` against its `log` if its code is unchanged, and return any difference."""
    source = context.get_source(row.edition)
    with suppress(WhipError):  # A run can be pinned when its program no longer loads.
        if source.is_python and (loaded := context.loader.load_for_resume(source, check)).version == row.version:
            return loaded.program.check_recording(fold_log(row.id, log)[1])
    return None


def read_recorded_log(log: Log, run: str) -> RecordedLog:
    """Read the commits of `run` and of its descendants."""
    commits = log.read_commits(run)
    requests = (e for commit in commits for e in commit.events if type(e) is ev.EffectRequested)
    invoked = [event.effect for event in requests if event.request.kind == "workflow.invoke"]
    children = {key: read_recorded_log(log, derive_child_run_id(run, key)) for key in invoked}
    return RecordedLog(commits, {key: child for key, child in children.items() if child.commits})


def _list_marks(log: RecordedLog) -> list[ReachedMark]:
    marks, seq = [], 0
    for commit in log.commits:
        seq += len(commit.events)
        marks += [ReachedMark(e.mark, e.firing, seq) for e in commit.events if type(e) is ev.MarkReached]
    return marks


def _find_mark(row: RunRow, log: RecordedLog, mark: str, occurrence: int | None, warnings: list[str]) -> ReachedMark:
    marks = _list_marks(log)
    occurrences = [candidate for candidate in marks if candidate.name == mark]
    if not occurrences:
        names = list(dict.fromkeys(candidate.name for candidate in marks))
        reached = f"it reached: {', '.join(names)}" if names else "it reached no mark"
        hint = suggest_name(mark, names)
        for key, child in log.children.items():
            if any(candidate.name == mark for candidate in _list_marks(child)):
                hint = f"its child {derive_child_run_id(row.id, key)} did, and can be pinned there"
        raise MarkNotReachedError(f"run {row.id} never reached the mark `{mark}`; {reached}", hint)
    if occurrence is None and len(occurrences) > 1:
        warnings.append(
            f"`{mark}` was reached {len(occurrences)} times; this pins the first (--occurrence picks another)"
        )
    if occurrence is not None and not 1 <= occurrence <= len(occurrences):
        raise MarkNotReachedError(
            f"run {row.id} reached `{mark}` {len(occurrences)} time(s), so it has no occurrence {occurrence}"
        )
    return occurrences[(occurrence or 1) - 1]


@lru_cache(maxsize=16)
def _load_manifest(context: RuntimeContext, edition: str) -> dict[str, str]:
    return msgspec.json.decode(context.store.get_edition(edition).manifest, type=dict[str, str])


def list_prefix_children(tree: RunTree, cut_seq: int) -> list[RunTree]:
    """Return the child runs of `tree` that were invoked by event `cut_seq`."""
    state = tree.state
    children = tree.children.items()
    return [
        child for key, child in children if get_top_level_effect(state.effects[key], state).requested_seq <= cut_seq
    ]


def _collect_executor_hashes(manifest: dict[str, str], log: RecordedLog) -> dict[str, str]:
    """Return the entries of `manifest` for the tools, commands and models that the requests in `log` name."""
    started, *events = (event for commit in log.commits for event in commit.events)
    assert isinstance(started, ev.RunStarted)
    requests = (event.request for event in events if type(event) is ev.EffectRequested)
    keys = {key for request in requests for key in list_request_components(started.workflow, request)}
    hashes = {key: get_component_hash(manifest, key) for key in keys}
    for child in log.children.values():
        hashes |= _collect_executor_hashes(manifest, child)
    return hashes


def _collect_used_hashes(
    program: WorkflowProgram, manifest: dict[str, str], prefix: RunState, tree: RunTree
) -> dict[str, str]:
    """Return the hashes in `manifest` of the program components that the run `tree` used before the cut.

    `prefix` is the run's state at the cut.
    """
    state, cut = tree.state, prefix.seq
    runs = [(prefix, [e for e in state.effects.values() if get_top_level_effect(e, state).requested_seq <= cut])]
    descendants = (run.state for child in list_prefix_children(tree, cut) for run in child.list_runs())
    runs += [(descendant, list(descendant.effects.values())) for descendant in descendants]
    used = {PROGRAM_COMPONENT: manifest[PROGRAM_COMPONENT]}
    for run_state, effects in runs:
        used |= {key: manifest[key] for key in program.list_used_components(run_state, effects)}
        for key in filter(None, (get_request_component(run_state.start.workflow, e.request) for e in effects)):
            # If the tools changed during the run, it is unknown which version produced an outcome.
            used[key] = _UNKNOWN if state.changed_to else get_component_hash(manifest, key)
    return dict(sorted(used.items()))
