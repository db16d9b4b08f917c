"""Reads runs. A `run` argument is a run id, a unique prefix of one, or `last`."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from whip.api.arguments import (
    Since,
    parse_since,
    require_positive,
    to_json_value,
    to_tuple,
)
from whip.api.gauges import GaugeService
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace
from whip.errors import WhipError, suggest_name

if TYPE_CHECKING:
    from whip.history.conversation import Conversation
    from whip.history.run_tree import RunTree
    from whip.runtime.executable_program import ExecutableProgram
    from whip.runtime.run_manager import DriveResult
    from whip.runtime.views import EffectView, FactView, LogEntry, Run, RunSummary
    from whip.store.tables.runs import RunFilter, RunRow

type Contains = str | Sequence[str] | None
"""Texts that a run's inputs, results, signals or model messages must all contain."""
type Where = Mapping[str, Any] | str | Sequence[str] | None
"""Required values of input and result fields, by dotted path or as "PATH=VALUE"."""

STATUSES = ("running", "waiting", "parked", "completed", "failed", "cancelled", "blocked", "error", "paused")


class RunQueryService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    gauges: GaugeService

    def list_runs(
        self,
        *,
        status: str | Sequence[str] = (),
        workflow: str | None = None,
        since: Since = None,
        contains: Contains = None,
        where: Where = None,
        failing: str | None = None,
        regen: bool = False,
        children: bool = False,
        before: str | None = None,
        limit: int | None = None,
    ) -> list[RunSummary]:
        """Return the live runs and rehearsals that pass every filter, newest first; with `regen`, regenerations.

        To get the next page, pass the id of the last run of a page as `before`.
        """
        from whip.runtime.views import build_run_summary
        from whip.search.finder import iter_inputs_and_results
        from whip.store.tables.runs import RunFilter

        statuses = [status] if isinstance(status, str) else status
        for unknown in set(statuses) - set(STATUSES):
            raise WhipError(f"there is no status {unknown!r}", suggest_name(unknown, STATUSES) or ", ".join(STATUSES))
        start_time, limit = parse_since(since), None if limit is None else require_positive("limit", limit)
        if not self.store.exists:
            return []
        run_filter = RunFilter(
            modes=("regen",) if regen else ("live", "rehearsal"),
            statuses=statuses,
            workflow=workflow,
            since=start_time,
            children=children,
            before=None if before is None else self.store.runs.get_run_number(self.find_run(before).id),
        )
        rows = self.select_runs(run_filter, contains, where, failing, limit)
        values = iter_inputs_and_results(self.store.open(), [row.id for row in rows])
        return [build_run_summary(row, inputs, result) for row, (_, inputs, result) in zip(rows, values, strict=True)]

    def select_runs(
        self, run_filter: RunFilter, contains: Contains, where: Where, failing: str | None, limit: int | None = None
    ) -> list[RunRow]:
        """Return the newest `limit` runs that pass `run_filter`, match `contains` and `where`, and fail `failing`."""
        from whip.search.finder import search_runs

        texts, fields = to_tuple(contains), _parse_where(where)
        failed = None if failing is None else self.find_failing_runs(failing)
        if texts or fields:
            rows = search_runs(self.store.open(), run_filter, texts, fields)
            return list(islice((row for row in rows if failed is None or row.id in failed), limit))
        if failed is not None:
            return list(islice(self.store.runs.iter_runs_among(reversed(failed), run_filter), limit))
        return self.store.runs.select_runs(run_filter, limit)

    def find_failing_runs(self, gauge: str) -> dict[str, None]:
        """Return the ids of the live runs that fail `gauge`, oldest first, as keys."""
        return dict.fromkeys(self.runtime.run_sync(lambda: self.gauges.list_failing_runs(gauge)))

    def format_runs_csv(self, runs: Sequence[RunSummary]) -> str:
        """Return `runs` and their labels as CSV that is safe in a spreadsheet, and that `label(key="run")` reads."""
        from msgspec.structs import asdict

        from whip.datasets.run_export import format_runs_csv

        labels = self.read_labels([run.id for run in runs]) if runs else {}
        return format_runs_csv(
            [
                asdict(run)
                | {
                    "run": run.id,
                    "started_at": run.started_at.isoformat(timespec="seconds"),
                    "expected": labels.get(run.id),
                }
                for run in runs
            ]
        )

    def read_labels(self, runs: Sequence[str]) -> dict[str, Any]:
        """Return the `expected` value of each of `runs` that has one, by run id."""
        import msgspec

        from whip.store.tables.evidence import get_live_labels

        return {run: msgspec.json.decode(label) for run, label in get_live_labels(self.store.db, runs).items()}

    def get_status(self, run: str) -> Run:
        """Return the status of `run`, with its result or what it is waiting for."""
        from whip.runtime.run_manager import DriveResult

        row = self.find_run(run)
        # The log is read after the row, so the result is present whenever the row's status is finished.
        return self.build_view(DriveResult(row, self.read_run_tree(row)))

    def read_log(self, run: str) -> list[LogEntry]:
        """Return the events of `run`, excluding its children's. A regeneration's events start at the cut."""
        from whip.runtime.views import build_log_entries

        return build_log_entries(self.store.log.read_commits(self.find_run(run).id))

    def read_conversation(self, run: str) -> Conversation:
        """Return the messages and tool calls of `run` and its children. A regeneration's include its prefix."""
        from whip.history.conversation import build_conversation

        return build_conversation(self.read_run_tree(self.find_run(run)))

    def list_facts(self, run: str, *, consumed: bool = False) -> list[FactView]:
        """Return the live facts of `run`, oldest first. With `consumed`, include consumed facts."""
        from whip.runtime.views import build_fact_views

        return build_fact_views(self.read_run_tree(self.find_run(run)).state, consumed=consumed)

    def list_effects(self, run: str) -> list[EffectView]:
        """Return the effects of `run`, followed by those of its children."""
        from whip.runtime.views import iter_effect_views

        return list(iter_effect_views(self.read_run_tree(self.find_run(run))))

    def find_run(self, run: str) -> RunRow:
        if not isinstance(run, str):
            raise WhipError(f"a run is named by its id, not by a {type(run).__name__}", "pass `run.id`")
        if not self.store.exists:
            raise WhipError(f"there are no runs yet in {self.workspace.root}", "start one with `whip run`")
        return self.store.runs.find_run(run)

    def read_run_tree(self, row: RunRow) -> RunTree:
        """Read the run `row` and its children. A regeneration's prefix is read from its pin."""
        from whip.runtime.persistence.run_writer import read_run_tree

        log = self.store.log
        if row.scenario is not None and (origin := log.read_start_event(row.id).origin) and origin.cut_seq:
            from whip.replay.regenerator import read_regeneration

            if not self.workspace.pins.has_pin(origin.scenario):
                hint = "`whip log` still shows its own events"
                raise WhipError(f"{row.id} resumes from the pin `{origin.scenario}`, which does not exist", hint)
            return read_regeneration(log, row.id, self.workspace.pins.load_pin(origin.scenario))
        if trace := read_run_tree(log, row.id):
            return trace
        raise WhipError(f"run {row.id} has been deleted")

    def build_view(self, outcome: DriveResult, edition: ExecutableProgram | None = None) -> Run:
        """Convert `outcome` to a `Run`, evaluating its assertions. Passing its `edition` saves a store lookup."""
        from whip.runtime.views import build_run_view

        row, false_assertions = outcome.row, []
        if row.status in ("completed", "failed", "waiting") and not (outcome.stalled or outcome.tree.state.stall):
            program = (
                edition
                if edition and edition.id == row.edition
                else self.runtime.context.get_compiled_program(row.edition)
            )
            false_assertions = program.get_workflow(row.workflow).find_failed_assertions(outcome.tree.state)
        return build_run_view(row, outcome.tree, false_assertions)


def _parse_where(where: Where) -> list[tuple[str, Any]]:
    """Return `where` as (path, value) pairs."""
    if isinstance(where, Mapping):
        fields = [(str(path), to_json_value(value)) for path, value in where.items()]
        for path, value in fields:
            if isinstance(value, dict | list):
                raise WhipError(f"`where[{path!r}]` must be a scalar, not a {type(value).__name__}")
        return fields
    conditions = [text.partition("=") for text in to_tuple(where)]
    for path, equals, value in conditions:
        if not (path.strip() and equals):
            raise WhipError(f"{path + equals + value!r} is not PATH=VALUE", "write it as in result.team=billing")
    return [(path.strip(), value) for path, _, value in conditions]
