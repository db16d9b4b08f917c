"""Compares a gauge's current judge with the human verdicts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import fsum

from msgspec import Struct, json, structs

from whip.errors import Outage, Paused
from whip.experiments.case_runner import CaseRunner
from whip.experiments.reviews import Review, ReviewRepository, hash_output, select_decisive_review
from whip.experiments.sample_order import StoredAudit, decode_verdict
from whip.pins.model import PinHeader
from whip.replay.regenerator import read_regeneration
from whip.runtime.concurrency import map_concurrently
from whip.runtime.persistence.run_writer import read_run_tree
from whip.scoring.builtin_gauges import measure_run
from whip.scoring.judge_input import JudgeInput
from whip.scoring.readings import Reading, decode_reading, encode_text
from whip.stats.agreement import Rate, compute_kappa, estimate_rate
from whip.store.tables import evidence as tables

_UNAVAILABLE = Reading("missing", reason="no stored run or pin has the reviewed output")


class Disagreement(Struct, frozen=True):
    review: Review
    judge_passed: bool
    judge_reason: str


class Agreement(Struct, kw_only=True):
    gauge: str
    n: int = 0
    """The number of reviewed outputs that the judge passed or failed."""
    both_passed: int = 0
    both_failed: int = 0
    misses: int = 0
    """The number of outputs that the judge passed and a reviewer failed."""
    false_alarms: int = 0
    """The number of outputs that the judge failed and the reviewers passed."""
    miss_rate: Rate | None = None
    """The share of the reviewers' failures that the judge passed."""
    false_alarm_rate: Rate | None = None
    """The share of the reviewers' passes that the judge failed."""
    kappa: float | None = None
    pass_weight: float = 1.0
    """The weight in the rates and in kappa of a review that an audit sampled from the judge's passes."""
    disagreements: list[Disagreement] = []
    reviewers: list[str] = []
    disputed: int = 0
    """The number of outputs on which the reviewers differ. Each counts as a failure."""
    unscored: dict[str, int] = {}
    """The number of reviewed outputs that the judge neither passed nor failed, by reason."""
    model_calls: int = 0
    spend: float = 0.0
    paused: str | None = None
    outage: str | None = None

    @property
    def exit_code(self) -> int:
        return Outage.exit_code if self.outage else Paused.exit_code if self.paused else 0


class AgreementCheck:
    def __init__(self, runner: CaseRunner, gauge: str, headers: Sequence[PinHeader]) -> None:
        self._runner, self._gauge = runner, gauge
        self._store, self._writer = runner.run_manager.store, runner.run_manager.writer
        self._headers_by_input = defaultdict[str, list[PinHeader]](list)
        for header in headers:
            self._headers_by_input[header.recorded.input_hash].append(header)
        self._readings: dict[str, Reading] = {}
        """By output hash."""

    async def compare_verdicts(self, concurrency: int, progress: Callable[[int, int], None] | None) -> Agreement:
        """Score each reviewed output with the current judge, reusing stored readings, and compare."""
        groups = ReviewRepository(self._runner.pins.directory).load_reviews(self._gauge).values()
        reviews = [select_decisive_review(group) for group in groups]
        result = Agreement(
            gauge=self._gauge,
            reviewers=sorted({review.reviewer for group in groups for review in group}),
            disputed=sum(len({review.passed for review in group}) > 1 for group in groups),
        )

        async def score_review(review: Review) -> None:
            if not result.outage:
                reading = self._readings[review.output] = await self._score_output(review)
                result.outage = reading.reason if reading.outage else result.outage

        try:
            limit = self._runner.limit_concurrency(concurrency)
            await map_concurrently(self._runner.run_manager, score_review, reviews, limit, progress)
        except Paused as paused:
            result.paused = str(paused)
        self._summarize_result(result, reviews, await self._writer.call_store(self._load_audits))
        return result

    def _summarize_result(self, result: Agreement, reviews: list[Review], audits: list[StoredAudit]) -> None:
        judge_passes = {output for audit in audits for output in audit.judge_passes}
        judge_failures = {output for audit in audits for output in audit.judge_failures} - judge_passes
        if pass_share := _compute_reviewed_share(judge_passes, reviews):
            result.pass_weight = (_compute_reviewed_share(judge_failures, reviews) or 1.0) / pass_share
        scale, weights = self._runner.gauge_set.scales[self._gauge], defaultdict[tuple[bool, bool], list[float]](list)
        for review in sorted(reviews, key=lambda review: (review.passed, review.scenario or review.run)):
            reading = scale.validate_reading(self._readings.get(review.output, Reading("missing", reason="stopped")))
            if (judge_passed := scale.is_passing(reading)) is None or reading.fixture:
                reason = "the fixture model" if reading.fixture else reading.reason or "a score is not a pass or a fail"
                result.unscored[reason] = result.unscored.get(reason, 0) + 1
                continue
            weights[judge_passed, review.passed].append(result.pass_weight if review.output in judge_passes else 1.0)
            if judge_passed != review.passed:
                result.disagreements.append(Disagreement(review, judge_passed, reading.reason))
        cells = [weights[judge, reviewer] for judge in (True, False) for reviewer in (True, False)]
        both_passed, misses, false_alarms, both_failed = cells
        result.both_passed, result.misses, result.false_alarms, result.both_failed = map(len, cells)
        result.n = sum(map(len, cells))
        result.miss_rate = estimate_rate(misses, both_failed)
        result.false_alarm_rate = estimate_rate(false_alarms, both_passed)
        result.kappa = compute_kappa(*map(fsum, cells))
        if budget := self._runner.budget:
            result.model_calls, result.spend = budget.calls, budget.spend

    def _load_audits(self) -> list[StoredAudit]:
        key = (self._runner.loaded.workflow.name, self._gauge)
        verdicts = map(decode_verdict, tables.list_sample_orders(self._store.db, "workflow = ? AND gauge = ?", key))
        return [verdict.audit for verdict in verdicts if verdict and verdict.audit]

    async def _score_output(self, review: Review) -> Reading:
        for header in sorted(self._headers_by_input[review.input_hash], key=lambda pin: pin.name != review.scenario):
            if reading := await self._score_pinned_output(review, header):
                return reading
        return await self._score_live_output(review) or _UNAVAILABLE

    async def _score_pinned_output(self, review: Review, header: PinHeader) -> Reading | None:
        """Return the judge's reading of the output that `review` is about, or None if that output is not found.

        The output is looked up in the regenerations of the pin `header`, then in its recording.
        """
        scorer, pin = self._runner.scorer, self._runner.pins.load_pin(header.name)
        records = await self._writer.call_store(tables.list_pin_regeneration_records, self._store.db, header.checksum)
        for record in sorted(records, key=lambda record: record.run != review.run):
            if record.pruned and record.output == review.output:
                await scorer.preload_readings([record.run])
                if reading := scorer.get_stored_readings(record.run, header).get(self._gauge):
                    return reading
            elif not record.pruned and record.output in (None, review.output):
                run_tree = await self._writer.call_store(read_regeneration, self._store.log, record.run, pin)
                if hash_output(run_tree) == review.output:
                    return (await scorer.score_run(pin, record.run, run_tree))[self._gauge]
        return (await scorer.score_recording(pin))[self._gauge] if hash_output(pin.trace) == review.output else None

    async def _score_live_output(self, review: Review) -> Reading | None:
        db, gauge_set, run = self._store.db, self._runner.gauge_set, review.run
        run_tree = None if review.scenario else await self._writer.call_store(read_run_tree, self._store.log, run)
        if run_tree is None or hash_output(run_tree) != review.output:
            return None
        rows, labels = await self._writer.call_store(
            lambda: (list(tables.iter_live_readings(db, [run])), tables.get_live_labels(db, [run]))
        )
        readings = {
            gauge: structs.replace(reading, reason=reason)
            for _, gauge, judge, text, reason in rows
            if judge == gauge_set.ids.get(gauge) and (reading := decode_reading(text)).informative
            if not gauge_set.loaded.files.find_changed_paths(reading.reads)
        }

        def store_reading(gauge: str, reading: Reading) -> None:
            if gauge in gauge_set.model_judges and reading.informative:
                text = encode_text(structs.replace(reading, reason=""))
                self._runner.scorer.queue_statement(
                    tables.save_live_reading(run, gauge, gauge_set.ids[gauge], text, reading.reason)
                )

        judge_input = JudgeInput(run_tree, json.decode(labels.get(run, "null")))
        await gauge_set.score_run(judge_input, measure_run(run_tree), readings, self._runner.budget, store_reading)
        return readings[self._gauge]


def _compute_reviewed_share(outputs: set[str], reviews: list[Review]) -> float:
    return sum(review.output in outputs for review in reviews) / len(outputs) if outputs else 0.0
