"""Scores live runs, and summarizes the readings of each gauge."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    ProgramPath,
    Progress,
    require_positive,
)
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace
from whip.errors import WhipError, suggest_name

if TYPE_CHECKING:
    from whip.history.run_tree import RunTree
    from whip.live_scores.backfill import Rescorer, Sampled
    from whip.live_scores.gauge_summary import GaugeRow, GaugeSummarizer
    from whip.live_scores.program_resolver import ProgramResolver
    from whip.live_scores.scorer import LiveScorer, OnFail
    from whip.loader.program_loader import LoadedProgram


class LiveScoring:
    """Scores each live run when it finishes or suspends, and backfills missing or outdated scores on request."""

    def __init__(self, runtime: Runtime, on_failed_reading: OnFail) -> None:
        self._runtime = runtime
        self._on_failed_reading = on_failed_reading
        self._scorer: LiveScorer | None = None

    def _get_scorer(self) -> LiveScorer:
        if self._scorer is None or not self._runtime.is_current(self._scorer.context):
            from whip.live_scores.scorer import LiveScorer

            self._scorer = LiveScorer(self._runtime.context, self._on_failed_reading)
        return self._scorer

    async def score_run(self, loaded: LoadedProgram, trace: RunTree) -> None:
        restricted = self._runtime.import_guard.restrict_judges(loaded)
        await self._get_scorer().score_stopped_run(self._runtime.manager, restricted, trace)

    def create_backfill(self, resolver: ProgramResolver) -> Rescorer:
        from whip.live_scores.backfill import Rescorer

        return Rescorer(self._runtime.manager, self._get_scorer(), resolver)

    async def refresh_scores(self, progress: Progress | None = None, program: ProgramPath = None) -> ProgramResolver:
        """Score the live runs whose scores are missing or outdated. Call this before reading live scores."""
        from whip.live_scores.program_resolver import ProgramResolver

        resolver = ProgramResolver(self._runtime.context, program)
        await self.create_backfill(resolver).refresh_readings(progress)
        return resolver

    async def flush_scores(self) -> None:
        """Store the buffered scores through the running event loop's writer."""
        self._get_scorer().enqueue_buffered(self._runtime.manager)
        await self._runtime.writer.flush()

    def write_buffered_scores(self) -> None:
        """Store the buffered scores without an event loop."""
        if self._scorer and self._runtime.is_current(self._scorer.context):
            self._scorer.write_buffered()


class GaugeService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    scoring: LiveScoring

    async def list_gauges(
        self, gauge: str | None = None, *, program: ProgramPath = None, progress: Progress | None = None
    ) -> list[GaugeRow]:
        """Return one row per gauge and version, optionally only for `gauge` or for the workflow of `program`."""
        summary = await self._build_summary(gauge, program, progress)
        workflow = None if program is None else self.workspace.inspect_program(program).workflow.name
        rows = await self.runtime.writer.call_store(summary.build_rows)
        return [row for row in rows if gauge in (None, row.gauge) and workflow in (None, row.workflow)]

    async def list_failing_runs(self, gauge: str) -> list[str]:
        """Return the ids of the live runs that fail `gauge`."""
        summary = await self._build_summary(gauge)
        return await self.runtime.writer.call_store(summary.find_failing_runs, gauge)

    async def acknowledge_drift(self, gauge: str, *, program: ProgramPath = None) -> list[GaugeRow]:
        """Clear the drift warnings of `gauge` and restart drift detection. Return the rows that had a warning."""
        from whip.runtime.clock import get_time_micros
        from whip.store.tables.evidence import acknowledge_drift

        drifting = [row for row in await self.list_gauges(gauge, program=program) if row.drift]
        await self.runtime.writer.write_statements(
            *(acknowledge_drift(row.version or "", gauge, get_time_micros()) for row in drifting)
        )
        return drifting

    async def judge_sample(
        self,
        size: int,
        *,
        program: ProgramPath = None,
        max_calls: int | None = None,
        max_spend: float | None = None,
        dry_run: bool = False,
        progress: Progress | None = None,
    ) -> Sampled:
        """Score `size` recent live runs with the model judges that have not scored them yet."""
        from whip.effects.budget import Budget

        budget, size = Budget(max_calls, max_spend), require_positive("size", size)
        backfill = self.scoring.create_backfill(await self.scoring.refresh_scores(program=program))
        return await backfill.judge_sample(size, budget, dry_run=dry_run, progress=progress)

    async def _build_summary(
        self, gauge: str | None, program: ProgramPath = None, progress: Progress | None = None
    ) -> GaugeSummarizer:
        from whip.live_scores.gauge_summary import GaugeSummarizer
        from whip.scoring.builtin_gauges import BUILTIN_GAUGES

        loaded = None if program is None else self.workspace.inspect_program(program)
        with suppress(WhipError):  # Stored readings can be shown even if the project's program does not load.
            loaded = loaded or self.workspace.inspect_program(None)
        resolver = await self.scoring.refresh_scores(progress, program)
        summary = await self.runtime.writer.call_store(
            GaugeSummarizer, self.runtime.context, self.workspace.pins, resolver, loaded
        )
        if gauge is not None and gauge not in (names := [*summary.gauges, *BUILTIN_GAUGES]):
            raise WhipError(f"there is no gauge `{gauge}`", suggest_name(gauge, names) or "`whip gauges` lists them")
        return summary
