"""Scores regenerations and recordings with one program's gauges, caching the readings in the store."""

import asyncio
from collections.abc import Iterable

from whip.effects.budget import Budget
from whip.history.ids import compute_short_hash, encode_canonical
from whip.history.run_tree import RunTree
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import Pin, PinHeader
from whip.replay.regenerator import read_regeneration
from whip.runtime.clock import get_time_micros
from whip.runtime.run_manager import RunManager
from whip.scoring.builtin_gauges import BUILTIN_GAUGES, RunMetrics, measure_run
from whip.scoring.gauge_set import GaugeSet, find_paid_gauges
from whip.scoring.judge_input import JudgeInput, has_same_output, is_unfinished
from whip.scoring.readings import NOT_JUDGED, Reading, decode_reading, encode_text
from whip.scoring.shared_readings import SharedReadings
from whip.store.backends.base import Statement
from whip.store.tables import evidence as tables
from whip.store.tables.evidence import StoredReading

_NOT_ENDED = Reading("skipped", reason="the run had not ended when it was pinned")
_STILL_WAITING = Reading(
    "missing", reason="the run is waiting, as the pinned run was: pin that run again once it has ended"
)


class Scorer:
    """Scores runs and caches the readings by subject: a regeneration's run id, or a recorded pin's checksum."""

    def __init__(
        self,
        run_manager: RunManager,
        loaded: LoadedProgram,
        gauges: Iterable[str] | None = None,
        budget: Budget | None = None,
    ) -> None:
        self.gauge_set = GaugeSet(loaded, run_manager.context.dispatcher, gauges)
        self._run_manager = run_manager
        self._budget = budget
        self.sample_id = ""
        """If set, regenerations share the readings of model judges within this sample of answers."""
        self._created_at = get_time_micros()
        self._stored: dict[str, list[StoredReading]] = {}
        self._unsaved: dict[str, list[Statement]] = {}

    async def preload_readings(self, subjects: Iterable[str]) -> None:
        """Load the stored readings of all `subjects` in one batch."""
        pending: dict[str, list[StoredReading]] = {subject: [] for subject in subjects if subject not in self._stored}
        if pending and self.gauge_set.gauges:
            for row in await self._run_manager.writer.call_store(
                lambda: list(tables.iter_readings(self._run_manager.store.db, pending))
            ):
                pending[row.subject].append(row)
        for subject, rows in pending.items():
            self._stored.setdefault(subject, rows)

    def mark_new(self, subject: str) -> None:
        """Record that `subject` has no stored readings, which saves the query for them."""
        self._stored.setdefault(subject, [])

    def get_stored_readings(self, subject: str, header: PinHeader) -> dict[str, Reading]:
        """Return the readings of the preloaded `subject` that match the current judges, label and files."""
        readings: dict[str, Reading] = {}
        if rows := self._stored[subject]:
            labels = self.gauge_set.build_label_keys(header.name, header.expected)
            for row in rows:
                if row.label == labels.get(row.gauge) and self.is_current(row):
                    readings.setdefault(row.gauge, decode_reading(row.reading))
        return readings

    def has_readings(self, subject: str) -> bool:
        """Return whether the preloaded `subject` has a stored reading, or there is no gauge to score."""
        return bool(self._stored[subject]) or not self.gauge_set.gauges

    def get_history(self, subject: str, gauge: str) -> list[StoredReading]:
        """Return all stored readings of `gauge` for the preloaded `subject`, oldest first, under any judge or label."""
        return [row for row in self._stored[subject] if row.gauge == gauge]

    def is_current(self, row: StoredReading) -> bool:
        if row.judge != self.gauge_set.ids.get(row.gauge):
            return False
        return not (row.files and self.gauge_set.loaded.files.find_changed_paths(decode_reading(row.reading).reads))

    async def score_recording(self, pin: Pin, *, skip_model_judges: bool = False) -> dict[str, Reading]:
        """Return the readings of `pin`'s recording by gauge, with the `std.` gauges. Raise `Paused` at a cap."""
        readings = await self.score_run(pin, pin.header.checksum, pin.trace, skip_model_judges=skip_model_judges)
        if is_unfinished(pin.trace.state, self.gauge_set.loaded.workflow):
            readings |= dict.fromkeys(BUILTIN_GAUGES, _NOT_ENDED)
        return readings

    async def score_regeneration(self, pin: Pin, run: str) -> dict[str, Reading]:
        """Return the readings of the stored regeneration `run` of `pin`, which must be finished or suspended."""
        return await self.score_run(
            pin,
            run,
            await self._run_manager.writer.call_store(read_regeneration, self._run_manager.store.log, run, pin),
        )

    async def score_run(
        self,
        pin: Pin,
        subject: str,
        run_tree: RunTree,
        metrics: RunMetrics | None = None,
        *,
        skip_model_judges: bool = False,
    ) -> dict[str, Reading]:
        if subject not in self._stored:
            await self.preload_readings([subject])
        gauge_set, header, metrics = self.gauge_set, pin.header, metrics or measure_run(run_tree)
        readings = self.get_stored_readings(subject, header)
        for name in find_paid_gauges(gauge_set.loaded.workflow) & gauge_set.gauges.keys() if skip_model_judges else ():
            rule = gauge_set.gauges[name].on
            if not gauge_set.get_skip_reason(name, pin.name, header.expected) and (
                not rule or run_tree.has_fired(rule)
            ):
                readings[name] = NOT_JUDGED
        if len(readings) < len(gauge_set.gauges):
            labels = gauge_set.build_label_keys(header.name, header.expected)
            judge_input, shared = self._build_judge_input(pin, run_tree), None
            if self.sample_id and subject != header.checksum and gauge_set.model_judges.keys() - readings.keys():
                shared = SharedReadings(gauge_set, judge_input, header.checksum, self.sample_id)

            def store_reading(gauge: str, reading: Reading) -> None:
                if reading.status != "error":
                    files = compute_short_hash(encode_canonical(reading.reads)) if reading.reads else ""
                    row = StoredReading(
                        subject,
                        gauge,
                        gauge_set.ids[gauge],
                        labels[gauge],
                        files,
                        encode_text(reading),
                        get_time_micros(),
                    )
                    self._stored[subject].append(row)
                    self.queue_statement(tables.save_reading(row, header.checksum, self._created_at))
                    if statement := shared and shared.build_statement(gauge, reading):
                        self.queue_statement(statement)

            for name, reading in (await shared.load_readings(self._run_manager) if shared else {}).items():
                if name not in readings:
                    store_reading(name, readings.setdefault(name, reading))
            await gauge_set.score_run(judge_input, metrics, readings, self._budget, store_reading)
        return readings | metrics.get_readings()

    async def score_without_storing(self, pin: Pin, run_tree: RunTree) -> dict[str, Reading]:
        judge_input = self._build_judge_input(pin, run_tree)
        return await self.gauge_set.score_run(judge_input, measure_run(run_tree), {}, self._budget)

    def _build_judge_input(self, pin: Pin, run_tree: RunTree) -> JudgeInput:
        header, workflow = pin.header, self.gauge_set.loaded.workflow
        judge_input = JudgeInput(
            run_tree,
            header.expected,
            header.name,
            not self.gauge_set.compares_outputs or has_same_output(run_tree, pin.trace),
        )
        if run_tree.state.end or workflow.service:
            return judge_input
        if not is_unfinished(run_tree.state, workflow):
            judge_input.is_stuck = bool(pin.trace.state.end)
        elif is_unfinished(pin.trace.state, workflow):
            judge_input.no_result = _NOT_ENDED if run_tree is pin.trace else _STILL_WAITING
        return judge_input

    def queue_statement(self, statement: Statement) -> None:
        """Queue `statement` for the next group commit, batched with statements that have the same SQL."""
        if not self._unsaved:
            asyncio.get_running_loop().call_soon(self._submit_statements)
        self._unsaved.setdefault(statement[0], []).append(statement)

    async def flush_statements(self) -> None:
        """Wait until every queued statement is durable."""
        self._submit_statements()
        await self._run_manager.writer.flush()

    def _submit_statements(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        if unsaved:
            self._run_manager.writer.enqueue_statements(
                *(statement for batch in unsaved.values() for statement in batch)
            )
