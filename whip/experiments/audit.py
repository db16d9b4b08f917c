"""The audited test of a bar, which certifies the pass rate that reviewers would give."""

from msgspec import structs

from whip.errors import WhipError
from whip.experiments.case_runner import CaseRunner
from whip.experiments.reviews import ReviewRepository, hash_output
from whip.experiments.sample_order import SampledInput, SampleOrder, StoredAudit
from whip.experiments.settle import PendingReview, SampledPin, SequentialTest, find_worst_value, get_bar
from whip.program.spec import WorkflowSpec
from whip.replay.regenerator import read_regeneration
from whip.scoring.readings import decode_reading
from whip.stats.audit import compute_audited_value, estimate_pass_rate, is_selected_for_review, scale_pass_rate
from whip.stats.bars import format_bar
from whip.stats.sequential import BarEvidence
from whip.store.tables import evidence as tables
from whip.store.tables.evidence import RegenerationRecord

_UNREVIEWABLE = "it needs a review, but its pin was removed or its run was pruned; restore the pin, or pass --again"


def require_pass_fail_bar(workflow: WorkflowSpec, gauge: str) -> None:
    if (bar := get_bar(workflow, gauge)).statistic == "mean":
        message = f"`{gauge}` cannot be audited: its bar `{format_bar(bar)}` makes no case a pass or a fail"
        raise WhipError(message, "use a bar such as `expect P(ok) at least 0.9`, or in Python `at_least=0.9`")


class AuditedTest(SequentialTest):
    """A sequential test of a bar that uses human reviews to check the judge's verdicts.

    It counts inputs in sample order up to the first missing review. Sampling then continues as if each missing review
    were a pass, to list all the reviews that a certificate needs.
    """

    _audit: StoredAudit

    def __init__(self, runner: CaseRunner, order: SampleOrder, alpha: float) -> None:
        require_pass_fail_bar(runner.loaded.workflow, order.stored.gauge)
        super().__init__(runner, order, alpha)
        self._evidence = BarEvidence(scale_pass_rate(self._threshold), alpha=alpha)
        self._verdicts = ReviewRepository(runner.pins.directory).load_verdicts(self._gauge)
        self._audit = StoredAudit()
        self._pending: dict[str, PendingReview] = {}
        """By output hash."""
        self._confirmed_count = 0
        """The number of inputs before the first missing review."""
        self._records = [record for records in runner.records.values() for record in records]
        self.result.audited = True

    async def _add_samples(self, entry: SampledInput, samples: list[SampledPin]) -> None:
        applicable = [sample for sample in samples if sample.outcome != "skipped"]
        judge_value = find_worst_value([sample.x for sample in applicable])
        value, verdicts = None, dict[str, bool]()
        if judge_value is not None:
            judge, version = self._runner.gauge_set.ids[self._gauge], self._order.stored.version
            is_selected = is_selected_for_review(version, judge, entry.input_key)
            judge_passed = judge_value == 1 or (is_selected and self._has_passed_earlier(entry, applicable))
            needs_review, reviewed = is_selected or not judge_passed, []
            for sample in applicable:
                record = self._find_record(entry, sample) if sample.x is not None else None
                output = await self._get_output(record, sample) if record else None
                if output:
                    (self._audit.judge_passes if judge_passed else self._audit.judge_failures).append(output)
                if needs_review and sample.x is not None:
                    reviewed.append(self._apply_review(sample, record, output, verdicts))
                else:
                    reviewed.append(sample)
            samples = reviewed + [sample for sample in samples if sample.outcome == "skipped"]
            if (worst := find_worst_value([sample.x for sample in reviewed])) is not None:
                reviewer_passed = worst == 1 if needs_review else None
                value = compute_audited_value(judge_passed=judge_passed, reviewer_passed=reviewer_passed)
        if self._pending:
            if applicable:
                self._evidence.add_reading(value)
            return
        self._confirmed_count += 1
        self._audit.verdicts |= verdicts
        self.result.draws += samples
        if applicable:
            self._audit.values.append(value)
            self._add_value(value)

    def _apply_review(
        self, sample: SampledPin, record: RegenerationRecord | None, output: str | None, verdicts: dict[str, bool]
    ) -> SampledPin:
        """Return `sample` rescored with the human verdict on the output hash `output`, and add that to `verdicts`.

        If there is no verdict yet, request a review and provisionally count the sample as a pass.
        """
        if output in self._verdicts:
            passed = verdicts[output] = self._verdicts[output]
            return SampledPin(sample.scenario, "passed" if passed else "failed", float(passed), "", sample.run, True)
        if output and sample.run and record and not record.pruned:
            self._pending.setdefault(output, PendingReview(sample.scenario, sample.run))
            return structs.replace(sample, x=1.0)
        return SampledPin(sample.scenario, "missing", None, _UNREVIEWABLE, sample.run)

    def _has_passed_earlier(self, entry: SampledInput, samples: list[SampledPin]) -> bool:
        """Return whether this judge passed each failing sample before its label or a file changed.

        The input then keeps the weight of a sampled pass. Otherwise correcting the labels of only the reviewed
        failures would halve the estimated failure rate.
        """
        scorer, judge = self._runner.scorer, self._runner.gauge_set.ids[self._gauge]
        records = (self._find_record(entry, sample) for sample in samples if sample.x != 1)
        return all(
            record is not None
            and any(
                row.judge == judge and self._scale.is_passing(decode_reading(row.reading))
                for row in scorer.get_history(record.run, self._gauge)
            )
            for record in records
        )

    def _find_record(self, entry: SampledInput, sample: SampledPin) -> RegenerationRecord | None:
        if sample.run is None:
            return entry.retained_records.get(sample.scenario)
        records = (record for pin in entry.pins for record in self._runner.records.get(pin.checksum, ()))
        return next((record for record in records if record.run == sample.run), None)

    async def _get_output(self, record: RegenerationRecord, sample: SampledPin) -> str | None:
        """Return the hash of the output of the regeneration `record`.

        It is stored, so that it remains available after the run's log and the pin are deleted.
        """
        if record.output is None and sample.run and not record.pruned:
            runner, manager = self._runner, self._runner.run_manager
            pin = runner.pins.load_pin(sample.scenario)
            record.output = hash_output(
                await manager.writer.call_store(read_regeneration, manager.store.log, record.run, pin)
            )
            runner.scorer.queue_statement(tables.save_regeneration_record(record))
        return record.output

    def _summarize_result(self) -> None:
        result = self.result
        if self._pending:
            self._evidence = BarEvidence(self._evidence.b, self._audit.values, alpha=result.alpha)
            self._counted, result.verdict = self._confirmed_count, "undetermined"
        super()._summarize_result()
        result.pending_reviews, result.reviews = list(self._pending.values()), len(self._audit.verdicts)
        result.failed = result.n - result.passed
        result.mean = None if result.mean is None else estimate_pass_rate(result.mean)
