"""Checks release claims against live runs, and opens, lists and closes flags."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    DEFAULT_CONCURRENCY,
    ProgramPath,
    Progress,
    require_positive,
)
from whip.api.gauges import LiveScoring
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace
from whip.config.settings import Settings
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.history.run_tree import RunTree
    from whip.live_scores.program_resolver import ProgramResolver
    from whip.monitoring.claim_evaluation import ClaimResult, ClaimsReport
    from whip.monitoring.claims_file import ClaimsFile
    from whip.monitoring.flag_policy import Reconciled
    from whip.monitoring.flag_service import FlagService
    from whip.scoring.gauge_set import GaugeSet
    from whip.scoring.readings import Reading
    from whip.store.backends.base import Statement
    from whip.store.tables.flags import Flag, FlagClass


class FlagRecorder:
    """Records the configured flag exclusions, and opens flags for failed live readings."""

    def __init__(self, store: LazyStore, settings: Settings) -> None:
        self._store = store
        self._exclusions = settings.flags.exclude
        self._has_recorded_exclusions = False

    def record_exclusions(self) -> None:
        from whip.runtime.clock import get_time_micros
        from whip.store.tables.flags import save_exclusions

        save_exclusions(self._store.db, self._exclusions, get_time_micros())
        self._has_recorded_exclusions = True

    def record_exclusions_once(self) -> None:
        if not self._has_recorded_exclusions:
            self.record_exclusions()

    def build_flag_statements(
        self, gauges: GaugeSet, gauge: str, trace: RunTree, reading: Reading
    ) -> Sequence[Statement]:
        """Return the statements that open a flag for the failed `reading`, unless an exclusion matches it."""
        from whip.monitoring.flag_policy import build_raise_statements, build_reading_flag

        return build_raise_statements([build_reading_flag(gauges, gauge, trace, reading)], self._exclusions)


class MonitoringService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    scoring: LiveScoring
    recorder: FlagRecorder

    async def check_claims(
        self, ledger: str | Path | None = None, *, metrics: str | Path | None = None, program: ProgramPath = None
    ) -> ClaimsReport:
        """Check the pending claims in the file `ledger` against live runs, or against the JSON file `metrics`.

        `ledger` is not modified. A regressed claim opens a flag.
        """
        import asyncio

        from whip.monitoring.claim_evaluation import ClaimsReport
        from whip.monitoring.claims_file import ClaimsFile
        from whip.monitoring.live_claims import evaluate_against_file

        claims_file = ClaimsFile(self.workspace.find_claims_file(ledger))
        if metrics is None:
            resolver = await self.scoring.refresh_scores(program=program) if self.store.exists else None
            report = ClaimsReport(await asyncio.to_thread(self._check_live_claims, claims_file, resolver, program))
        else:
            report = evaluate_against_file(claims_file, self.workspace.find_relative_file(metrics))
        if report.regressed and self.store.exists:
            await asyncio.to_thread(self._flag_service.raise_claim_flags, report.regressed)
        return report

    async def list_flags(
        self, only: str | None = None, *, closed: bool = False, limit: int | None = 5
    ) -> list[FlagClass]:
        """Return the flag classes that have open flags, largest first, each with its newest `limit` flags.

        `only` filters by class or gauge. With `closed`, closed flags and their reasons are included.
        """
        import asyncio

        flag_limit = None if limit is None else require_positive("limit", limit)
        if not self.store.exists:
            return []
        await self._open_pending_flags()
        return await asyncio.to_thread(self._flag_service.list_classes, only, closed, flag_limit)

    async def close_flag(self, flag: str, *, reason: str) -> list[Flag]:
        """Close the flag or flag class `flag` with `reason`. Return the flags that were open."""
        import asyncio

        await self._open_pending_flags()
        return await asyncio.to_thread(self._flag_service.close_flags, flag, reason)

    async def reconcile_flags(
        self,
        *,
        apply: bool = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        progress: Progress | None = None,
    ) -> Reconciled:
        """Return which flag classes can be retired, and why the others cannot. With `apply`, retire them."""
        from whip.effects.budget import Budget
        from whip.monitoring.flag_policy import Reconciled
        from whip.monitoring.reconciler import Reconciler

        budget, concurrency = Budget(max_calls, max_spend), require_positive("concurrency", concurrency)
        if not self.store.exists:
            return Reconciled(apply, [], 0, 0)
        if apply:
            await self._open_pending_flags()
        else:
            await self.scoring.flush_scores()
        return await Reconciler(self.runtime.manager, budget, concurrency, apply=apply).reconcile_flags(progress)

    async def _open_pending_flags(self) -> None:
        """Open the flags for unscored live runs, drift and regressed claims."""
        import asyncio

        from whip.live_scores.gauge_summary import GaugeSummarizer
        from whip.monitoring.claims_file import ClaimsFile

        resolver = await self.scoring.refresh_scores()

        def open_flags() -> None:
            self.recorder.record_exclusions()
            self._flag_service.sync_drift_flags(
                GaugeSummarizer(self.runtime.context, self.workspace.pins, resolver, None).find_drifting_rows()
            )
            with suppress(WhipError):  # `whip claims` reports a missing or invalid claims file.
                checked = self._check_live_claims(ClaimsFile(self.workspace.find_claims_file(None)), resolver, None)
                self._flag_service.raise_claim_flags([claim for claim in checked if claim.verdict == "regressed"])

        await asyncio.to_thread(open_flags)

    def _check_live_claims(
        self, ledger: ClaimsFile, resolver: ProgramResolver | None, program: ProgramPath
    ) -> list[ClaimResult]:
        from whip.monitoring.live_claims import LiveClaimEvaluator, load_active_programs

        settings, load = self.workspace.settings, partial(self.workspace.load_release_candidate, program, None, None)
        programs = [self.workspace.import_guard.load_program(load)] if program or settings.program else []
        if resolver is None:
            return list(LiveClaimEvaluator(None, settings, programs).evaluate_claims(ledger))
        programs += load_active_programs(self.store.open(), settings, resolver)
        return list(LiveClaimEvaluator(self.store.db, settings, programs).evaluate_claims(ledger))

    @property
    def _flag_service(self) -> FlagService:
        from whip.monitoring.flag_service import FlagService

        return FlagService(self.store.db, self.workspace.settings.flags.exclude)
