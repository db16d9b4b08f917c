"""Runs `whip reconcile`: collects the evidence on each open flag class, and retires the classes that are fixed."""

import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import msgspec

from whip.effects.budget import Budget
from whip.errors import Paused, WhipError
from whip.experiments.case_runner import CaseRunner
from whip.gate.records import ReleaseHistory
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.program_loader import LoadedProgram
from whip.monitoring.flag_policy import (
    Fix,
    Recheck,
    Reconciled,
    hash_failure_criteria,
    mark_closed,
    match_exclusions,
    needs_recheck,
    plan_retirement,
)
from whip.pins.capture import capture_run
from whip.pins.model import Pin, PinHeader, compute_checksum
from whip.pins.repository import PinRepository
from whip.receipts.import_guard import ImportGuard
from whip.receipts.release_files import Release
from whip.receipts.repository import VERSION_DIGITS, ReceiptRepository
from whip.runtime.clock import get_time_micros
from whip.runtime.concurrency import map_concurrently
from whip.runtime.context import RuntimeContext
from whip.runtime.run_manager import RunManager
from whip.scoring.gauge_set import GaugeSet
from whip.store.store import Store
from whip.store.tables import answers, evidence
from whip.store.tables import flags as tables
from whip.store.tables.flags import Flag, FlagClass


class _NotFixedError(WhipError):
    """A flag class could not be shown to be fixed. The message says why."""


class Reconciler:
    def __init__(self, manager: RunManager, budget: Budget, concurrency: int, *, apply: bool) -> None:
        self._manager, self._budget, self._concurrency, self._apply = manager, budget, concurrency, apply
        self._db, self._call = manager.store.db, manager.writer.call_store
        self._settings = manager.context.loader.settings
        self._releases: dict[str, Release] = {}

    async def reconcile_flags(self, progress: Callable[[int, int], None] | None) -> Reconciled:
        classes = [group for group in await self._call(tables.list_flag_classes, self._db) if group.open]
        history = ReleaseHistory(self._db, self._settings)
        self._releases = {release.workflow: release for release in await self._call(history.list_releases)}
        fixes = await self._call(self._find_fixes, classes)
        flags = {
            group.id: await self._call(tables.list_class_flags, self._db, group.id)
            for group in classes
            if group.id in fixes and not fixes[group.id].new_flag_count
        }
        rechecks = {
            group.id: await self._recheck_class(group, flags[group.id], progress)
            for group in classes
            if needs_recheck(fixes.get(group.id))
        }

        def apply_plan() -> Reconciled:
            # Query the fixes again: a live run may have raised a flag during regeneration.
            decisions = plan_retirement(classes, self._find_fixes(classes) if rechecks else fixes, rechecks)
            retiring = [decision for decision in decisions if decision.action == "retire"]
            for decision in retiring if self._apply else ():
                tables.close_flags(
                    self._db, mark_closed(flags.get(decision.id, ()), "reconcile", decision.reason, get_time_micros())
                )
            retired = sum(decision.open for decision in retiring)
            return Reconciled(self._apply, decisions, retired, sum(decision.open for decision in decisions) - retired)

        return await self._call(apply_plan)

    def _find_fixes(self, classes: list[FlagClass]) -> dict[str, Fix]:
        db, first_seen, fixes = self._db, tables.get_exclusions(self._db), {}
        for group in classes:
            patterns = match_exclusions(self._settings.flags.exclude, group.id, group.workflow, group.gauge, group.rule)
            if patterns:
                at, name = min((first_seen.get(pattern) or get_time_micros(), pattern) for pattern in patterns)
            elif group.kind == "reading" and (release := self._releases.get(group.workflow)):
                at, name = release.made_at, release.version[:VERSION_DIGITS]
            else:
                continue
            counts = tables.count_since(db, group.id, at), tables.count_live_runs(db, group.workflow, at)
            fixes[group.id] = Fix("exclusion" if patterns else "release", name, at, *counts)
        return fixes

    async def _recheck_class(
        self, group: FlagClass, flags: list[Flag], progress: Callable[[int, int], None] | None
    ) -> Recheck:
        """Regenerate the runs of `flags` under the current release, and stop at the first that does not pass."""
        release, passed = self._releases[group.workflow], set[str]()
        runs = [flag.run for flag in flags if flag.run]
        try:
            loaded = self._load_release(release)
            criteria_hash = self._require_same_criteria(loaded, group, flags)
            labels = await self._call(evidence.get_live_labels, self._db, runs)
            cached = await self._call(tables.get_retrials, self._db)

            async def recheck_run(run: str) -> None:
                cache_key = compute_hash(
                    (release.version, release.receipt.reads, group.id, criteria_hash, labels.get(run))
                )[:16]
                if (passes := cached.get((run, cache_key))) is None:
                    passes = await self._evaluate_pin(
                        runner, group.gauge, await self._call(self._build_pin, run, labels.get(run))
                    )
                    if self._apply:
                        self._manager.writer.enqueue_statements(tables.add_retrial(run, cache_key, passes))
                if not passes:
                    raise _NotFixedError(f"run {run} still fails `{group.gauge}`")
                passed.add(run)

            async with self._open_temporary_runner(loaded, group.gauge) as runner:
                await map_concurrently(
                    runner.run_manager, recheck_run, runs, runner.limit_concurrency(self._concurrency), progress
                )
        except _NotFixedError as error:
            return Recheck(len(flags), len(passed), error.message)
        finally:
            await self._manager.writer.flush()
        return Recheck(len(flags), len(passed))

    def _load_release(self, release: Release) -> LoadedProgram:
        """Load the version of `release` from its program file, or else from its stored source and the tools on disk."""
        context, receipt = self._manager.context, release.receipt
        guard, programs = ImportGuard(ReceiptRepository(self._settings)), []
        with suppress(WhipError):
            programs.append(guard.load_file(context.loader, receipt.program, release.workflow, receipt.models))
        with suppress(WhipError):
            programs.append(guard.restore_program(context.loader, context.get_source(release.edition)))
        for loaded in programs:
            is_release = loaded.imports and loaded.version == release.version
            if is_release and not loaded.files.find_changed_paths(receipt.reads):
                return loaded
        raise _NotFixedError("the tools and settings on disk are not the release's, so it cannot be run here")

    def _require_same_criteria(self, loaded: LoadedProgram, group: FlagClass, flags: list[Flag]) -> str:
        if group.gauge not in loaded.workflow.gauges:
            raise _NotFixedError(f"the gauge `{group.gauge}` is gone, and removing a gauge fixes nothing")
        gauge_set = GaugeSet(loaded, self._manager.context.dispatcher, [group.gauge])
        criteria_hash = hash_failure_criteria(gauge_set.ids[group.gauge], gauge_set.scales[group.gauge])
        if any(flag.examiner != criteria_hash for flag in flags):
            raise _NotFixedError("the judge that raised it has been edited; if it was wrong, close its flags by hand")
        return criteria_hash

    def _build_pin(self, run: str, label: str | None) -> Pin:
        if (row := self._manager.store.runs.get_run(run)) is None:
            raise _NotFixedError(f"run {run} has been pruned, so it cannot be regenerated")
        context = self._manager.context
        require_trust = ReceiptRepository(context.loader.settings).require_trust
        recording = capture_run(context, row, None, None, "failing", require_trust).recording
        return Pin(
            PinHeader(run, compute_checksum(recording), recording, msgspec.json.decode(label or "null")), recording
        )

    async def _evaluate_pin(self, runner: CaseRunner, gauge: str, pin: Pin) -> bool:
        try:
            async with self._share_answers(runner, pin):
                case = await runner.evaluate_pin(pin)
        except Paused:
            raise
        except WhipError as error:
            raise _NotFixedError(f"run {pin.name} could not be regenerated: {error.message}") from None
        scale = runner.gauge_set.scales[gauge]
        reading = scale.validate_reading(case.readings[gauge])
        if not reading.counts or (passes := scale.is_passing(reading)) is None:
            cause = reading.reason or ("it used the fixture model" if reading.fixture else "it has only a score")
            raise _NotFixedError(f"run {pin.name} has no pass or fail: {cause}")
        return passes

    @asynccontextmanager
    async def _share_answers(self, runner: CaseRunner, pin: Pin) -> AsyncIterator[None]:
        """Copy the stored effect outcomes for `pin` to the temporary store of `runner`, so that it can reuse them.

        On exit, copy new outcomes back to the project's store, unless this is a dry run.
        """
        temporary, key = runner.run_manager, (pin.header.checksum, answers.format_sample_id(runner.epoch))
        if stored := await self._call(answers.list_answers, self._db, *key):
            temporary.writer.enqueue_statements(*map(answers.save_answer, stored))
            await temporary.writer.flush()
        try:
            yield
        finally:
            if self._apply:
                await runner.scorer.flush_statements()
                rows = await temporary.writer.call_store(answers.list_answers, temporary.store.db, *key)
                for row in set(rows).difference(stored):
                    # The regeneration is not kept, so `prune` and `forget` delete the answer with the live run.
                    statement = answers.save_answer(msgspec.structs.replace(row, run=pin.recording.run))
                    self._manager.writer.enqueue_statements(statement)

    @asynccontextmanager
    async def _open_temporary_runner(self, loaded: LoadedProgram, gauge: str) -> AsyncIterator[CaseRunner]:
        """Yield a case runner for `gauge` on a temporary store.

        A dry run must not write to the project's store, and runs selected for failing would bias its evidence.
        """
        project_context, epoch = self._manager.context, await self._call(answers.get_latest_epoch, self._db)
        with tempfile.TemporaryDirectory(prefix="whip-reconcile-") as directory:
            context = RuntimeContext(
                Store(f"{directory}/store.db"),
                project_context.loader,
                project_context.may_start,
                project_context.on_stop,
            )
            context.dispatcher = project_context.dispatcher
            manager = RunManager(context, own_loop=False)
            try:
                async with CaseRunner(
                    manager, loaded, PinRepository(Path(directory)), gauges=[gauge], budget=self._budget, epoch=epoch
                ) as runner:
                    yield runner
            finally:
                await manager.shut_down(0)
                context.store.close()
