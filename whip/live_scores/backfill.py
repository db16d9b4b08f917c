"""Updates outdated readings of stored live runs, and scores a sample of runs with model judges."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

import msgspec
from msgspec import Struct, structs

from whip.effects.budget import Budget
from whip.errors import Outage, Paused
from whip.history.ids import compute_short_hash
from whip.live_scores.program_resolver import ProgramResolver
from whip.live_scores.scorer import WAITING_SUFFIX, LiveScorer
from whip.runtime.concurrency import map_concurrently
from whip.runtime.persistence.run_writer import read_run_tree
from whip.runtime.run_manager import RunManager
from whip.scoring.gauge_set import GaugeSet, find_paid_gauges
from whip.scoring.readings import Reading, decode_reading
from whip.store.backends.base import Database
from whip.store.tables import evidence as tables

MIN_SAMPLE_POOL = 1000
"""The number of newest runs to sample from, or ten times the sample size if that is greater."""
_BATCH_SIZE = 500
_JUDGE_CONCURRENCY = 8

_StoredReadings = dict[str, tuple[str, Reading]]
"""The judge id and reading of each gauge."""


class Sampled(Struct):
    """How many live runs model judges scored, with their calls and cost in dollars.

    In a dry run, the planned counts.
    """

    runs: int = 0
    calls: int = 0
    spend: float = 0.0
    paused: str | None = None
    outage: str | None = None

    @property
    def exit_code(self) -> int:
        return Outage.exit_code if self.outage else Paused.exit_code if self.paused else 0


class _RescoreTask(Struct):
    run: str
    gauge_set: GaugeSet
    outdated: Collection[str]
    """The gauges whose stored readings are invalid regardless of their judge."""


class Rescorer:
    def __init__(self, manager: RunManager, scorer: LiveScorer, resolver: ProgramResolver) -> None:
        self._manager = manager
        self._db = manager.store.db
        self._scorer = scorer
        self._resolver = resolver

    async def refresh_readings(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Score the runs that are unscored, have a new label, or whose version is current but has edited judges."""
        writer = self._manager.writer
        self._scorer.enqueue_buffered(self._manager)
        await writer.flush()
        tasks = await writer.call_store(self._find_tasks)
        for start in range(0, len(tasks), _BATCH_SIZE):
            await self._rescore_batch(tasks[start : start + _BATCH_SIZE])
            if progress:
                progress(min(start + _BATCH_SIZE, len(tasks)), len(tasks))
        await writer.flush()

    def _find_tasks(self) -> list[_RescoreTask]:
        db, tasks = self._db, list[_RescoreTask]()
        files = self._manager.context.loader.files
        texts = [
            text for text in tables.list_readings_with_reads(db) if files.find_changed_paths(decode_reading(text).reads)
        ]
        stale = set(tables.iter_runs_with_readings(db, texts))
        for edition, version, stamp, ended in tables.list_used_gauge_sets(db):
            if (loaded := self._resolver.resolve_program(edition, version)) is None:
                continue
            gauge_set = self._scorer.get_gauge_set(loaded)
            outdated: Collection[str] = ()
            only_if_stale = False
            if not stamp:
                paid = find_paid_gauges(loaded.workflow)
                outdated = (
                    GaugeSet(loaded, self._manager.context.dispatcher).label_readers
                    if paid
                    else gauge_set.label_readers
                )
            elif ended == stamp.endswith(WAITING_SUFFIX):
                outdated = loaded.workflow.gauges
            else:
                only_if_stale = stamp.removesuffix(WAITING_SUFFIX) == gauge_set.id
                # A judge may be broken only in this environment, so its earlier readings are kept.
                if loaded.version != version or gauge_set.is_broken or (only_if_stale and not stale):
                    continue
            for run in tables.list_runs_scored_by(db, edition, version, stamp, ended):
                if not only_if_stale or any((run, gauge) in stale for gauge in gauge_set.gauges):
                    tasks.append(_RescoreTask(run, gauge_set, outdated))
        return tasks

    async def _rescore_batch(self, batch: list[_RescoreTask]) -> None:
        writer, runs = self._manager.writer, [task.run for task in batch]
        labels, stored = await writer.call_store(_load_labels_and_readings, self._db, runs)

        async def rescore_run(task: _RescoreTask) -> None:
            if tree := await writer.call_store(read_run_tree, self._manager.store.log, task.run):
                previous = stored.get(task.run, {})
                current = {gauge: previous[gauge] for gauge in previous if gauge not in task.outdated}
                gauge_set, known = task.gauge_set, _filter_valid_readings(task.gauge_set, current)
                obsolete = [g for g in previous if g not in known and (g in gauge_set.gauges or g in task.outdated)]
                writer.enqueue_statements(
                    *await self._scorer.score_run(gauge_set, tree, labels.get(task.run, ""), known, obsolete)
                )

        await map_concurrently(self._manager, rescore_run, batch, _JUDGE_CONCURRENCY)

    async def judge_sample(
        self, size: int, budget: Budget, *, dry_run: bool = False, progress: Callable[[int, int], None] | None = None
    ) -> Sampled:
        """Score up to `size` recent runs with model judges. Runs are selected by id hash, independent of outcome."""
        writer = self._manager.writer
        recent = await writer.call_store(tables.list_recent_runs, self._db, max(MIN_SAMPLE_POOL, 10 * size))
        programs = {(edition, version) for _, edition, version in recent}
        gauge_sets = {key: self._build_paid_gauge_set(*key) for key in programs}
        runs = {run: gauge_set for run, edition, version in recent if (gauge_set := gauge_sets[edition, version])}
        labels, stored = await writer.call_store(_load_labels_and_readings, self._db, list(runs))

        def iter_unjudged_runs() -> Iterator[tuple[str, int]]:
            for run in sorted(runs, key=lambda run: compute_short_hash(run.encode())):
                gauge_set, expected = runs[run], msgspec.json.decode(labels.get(run, "null"))
                known = _filter_valid_readings(gauge_set, stored.get(run, {}))
                if calls := sum(
                    g not in known and not gauge_set.get_skip_reason(g, None, expected) for g in gauge_set.model_judges
                ):
                    yield run, calls

        async def judge_run(run: str) -> None:
            if tree := await writer.call_store(read_run_tree, self._manager.store.log, run):
                known = _filter_valid_readings(runs[run], stored.get(run, {}))
                await self._scorer.score_gauges(
                    runs[run], tree, labels.get(run, ""), known, writer.enqueue_statements, budget
                )
                if outage_reading := next((reading for reading in known.values() if reading.outage), None):
                    sampled.outage = outage_reading.reason
                    raise Outage(outage_reading.reason)
                sampled.runs += 1

        chosen, sampled = dict(islice(iter_unjudged_runs(), size)), Sampled()
        if dry_run:
            return Sampled(len(chosen), sum(chosen.values()))
        for gauge_set in {runs[run] for run in chosen}:
            gauge_set.check_ready(budget)
        try:
            await map_concurrently(self._manager, judge_run, list(chosen), _JUDGE_CONCURRENCY, progress)
        except Paused as paused:
            sampled.paused = str(paused)
        except Outage:
            if not sampled.outage:  # The store is unavailable, not a model provider.
                raise
        await writer.flush()
        sampled.calls, sampled.spend = budget.calls, budget.spend
        return sampled

    def _build_paid_gauge_set(self, edition: str, version: str | None) -> GaugeSet | None:
        loaded = self._resolver.resolve_program(edition, version)
        paid = find_paid_gauges(loaded.workflow) if loaded else ()
        return GaugeSet(loaded, self._manager.context.dispatcher, paid) if loaded and paid else None


def _load_labels_and_readings(db: Database, runs: Sequence[str]) -> tuple[dict[str, str], dict[str, _StoredReadings]]:
    stored: dict[str, _StoredReadings] = {}
    for run, gauge, judge, reading, reason in tables.iter_live_readings(db, runs):
        stored.setdefault(run, {})[gauge] = judge, structs.replace(decode_reading(reading), reason=reason)
    return tables.get_live_labels(db, runs), stored


def _filter_valid_readings(gauge_set: GaugeSet, stored: _StoredReadings) -> dict[str, Reading]:
    return {
        gauge: reading
        for gauge, (judge, reading) in stored.items()
        if judge == gauge_set.ids.get(gauge)
        and reading.status != "error"
        and not gauge_set.loaded.files.find_changed_paths(reading.reads)
    }
