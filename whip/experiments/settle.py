"""Samples pins until a gauge's bar is certified or refuted, or no pins remain."""

import asyncio
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence

from msgspec import Struct

from whip.errors import Outage, Paused, Refused, WhipError
from whip.experiments.case_result import UNFINISHED, Case, CaseOptions, Estimate
from whip.experiments.case_runner import CaseRunner
from whip.experiments.cost_estimate import estimate_cost
from whip.experiments.sample_order import SampledInput, SampleOrder, StoredAudit, StoredVerdict, hash_pins
from whip.program.spec import Bar, WorkflowSpec
from whip.runtime.clock import get_time_micros
from whip.runtime.concurrency import await_shielded
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.gauge_set import build_unknown_gauge_error
from whip.scoring.readings import Reading, Scale
from whip.stats.bars import compute_threshold, format_bar
from whip.stats.sequential import LEVELS, BarEvidence, EvidencePoint, Verdict
from whip.store.tables import evidence as tables

_CASE_OPTIONS = CaseOptions(include_details=False)
_FIXTURE = "it rests on the fixture model, which never counts"
_MAX_ERRORS_WITHOUT_READING = 10
"""Sampling stops after this many errors without a single reading, to avoid paying for more."""


class SampledPin(Struct, frozen=True, gc=False):
    """The outcome of one sampled pin."""

    scenario: str
    outcome: str
    """One of "passed", "failed", "scored" or "skipped"; else "blocked", "error", "fixture" or "missing"."""
    x: float | None = None
    reason: str = ""
    run: str | None = None
    """None if the pin has been removed."""
    reviewed: bool = False
    """Whether `outcome` is a human verdict."""


class PendingReview(Struct, frozen=True, gc=False):
    """A run that needs a human verdict. The judge's verdict is omitted, so that it cannot bias the reviewer."""

    scenario: str
    run: str


class Settlement(Struct, kw_only=True):
    gauge: str
    bar: str
    verdict: Verdict = "undetermined"
    audited: bool = False
    """Whether the verdict is about what reviewers would say. Otherwise it is only about the judge's scores."""
    reviews: int = 0
    """The number of human verdicts that were counted."""
    pending_reviews: list[PendingReview] = []
    """The missing human verdicts in sample order, up to where passes would certify the bar."""
    n: int = 0
    """The number of distinct inputs with a reading."""
    level: int = 0
    p_bar_met: float | None = None
    """The posterior probability that the bar is met. Informational only; None without readings."""
    more_needed: int | None = None
    """The fewest additional perfect readings that would certify the bar. None if no number would."""
    more_at_pace: int | None = None
    passed: int = 0
    failed: int = 0
    mean: float | None = None
    """The mean of the readings, normalized to [0, 1] with 1 as the best."""
    holes: int = 0
    """The number of samples with a missing reading. Each counts against both verdicts."""
    e_met: float = 1.0
    e_not: float = 1.0
    alpha: float
    certifiable: bool = True
    source: str = "regen"
    workflow: str
    program: str
    version: str
    attempt: int
    sealed: bool
    pins: int = 0
    inputs: int = 0
    """The number of distinct inputs available to sample."""
    undrawn: int = 0
    removed_failures: int = 0
    """The number of inputs that failed and lost their pins with no reason given. They stay in the sample."""
    excused_failures: dict[str, str] = {}
    """The reasons of the failing pins that `unpin` removed from the sample with a reason, by name."""
    skipped: dict[str, int] = {}
    """The pins that the gauge does not apply to, by reason."""
    input_replay: dict[str, int] = {}
    """The pins that were run from their input although they have a mark, by reason."""
    chosen: dict[str, int] = {}
    """The number of sampled pins, by how their runs were selected for pinning."""
    unexercised: tuple[str, ...] = ()
    """The outward tools and commands that changed after the pins were recorded. No case executes them."""
    reused: int = 0
    reused_from: int | None = None
    """When the oldest reused regeneration was made, in microseconds since 1970."""
    rerolled: int = 0
    """The number of cases that were regenerated again because a file that they read has changed."""
    versions_tried: int = 0
    tries: int = 0
    """The number of tests of this gauge in this store, over all versions and attempts. Each has error rate alpha."""
    model_calls: int = 0
    spend: float = 0.0
    paused: str | None = None
    outage: str | None = None
    notes: list[str] = []
    draws: list[SampledPin] = []
    curve: list[EvidencePoint] = []
    """The evidence after each counted input."""
    estimate: Estimate | None = None
    """Set only by a dry run, which has no other results."""

    @property
    def exit_code(self) -> int:
        if self.estimate or self.verdict == "certified":
            return 0
        if self.verdict == "refuted":
            return Refused.exit_code
        has_error = self.outage or any(sample.outcome == "error" for sample in self.draws)
        return Outage.exit_code if has_error else Paused.exit_code


def get_bar(workflow: WorkflowSpec, gauge: str) -> Bar:
    is_python = workflow.location.file.endswith(".py")
    if gauge in BUILTIN_GAUGES:
        hint = f'declare gauge g {{ inputs {gauge}  judge via expr inputs["{gauge}"]  expect p90 at most 800 }}'
        hint = f"compare it between versions with `whip gate --require {gauge}:better`" if is_python else hint
        raise WhipError(f"`{gauge}` has no bar to settle", hint)
    if (declared := workflow.gauges.get(gauge)) is None:
        raise build_unknown_gauge_error(gauge, workflow)
    if declared.bar is None:
        location = declared.location
        hint = "add `at_least=0.9` to @whip.gauge" if is_python else "add `expect P(ok) at least 0.9`"
        raise WhipError(f"{location.file}:{location.line}: `{gauge}` has no bar to settle", hint)
    return declared.bar


class SequentialTest:
    def __init__(self, runner: CaseRunner, order: SampleOrder, alpha: float) -> None:
        loaded, stored = runner.loaded, order.stored
        bar = get_bar(loaded.workflow, stored.gauge)
        self._runner, self._order, self._gauge = runner, order, stored.gauge
        self._scale = runner.gauge_set.scales[stored.gauge]
        self._threshold = compute_threshold(bar, self._scale.bounds)
        self._evidence = BarEvidence(self._threshold, alpha=alpha)
        self._audit: StoredAudit | None = None
        self._counted = self._errors = 0
        self._is_over = False
        self._reads: dict[str, str] = {}
        self._judge_reads: dict[str, str] = {}
        self._skipped, self._replayed, self._chosen = Counter(order.skip_counts), Counter[str](), Counter[str]()
        self.result = Settlement(
            gauge=stored.gauge,
            bar=format_bar(bar),
            alpha=alpha,
            certifiable=self._evidence.certifiable,
            workflow=stored.workflow,
            program=loaded.source.path,
            version=stored.version,
            attempt=stored.attempt,
            sealed=bool(stored.sealed),
            pins=len(order.headers),
            inputs=len(order.inputs),
            removed_failures=len(order.removed_failures.counted),
            excused_failures=order.removed_failures.excused,
        )

    async def run_samples(self, concurrency: int, progress: Callable[[int, int], None] | None = None) -> Settlement:
        writer, order, result = self._runner.run_manager.writer, self._order, self.result
        if order.inputs:
            writer.enqueue_statements(*order.build_start_statements())
            try:
                await self._sample_inputs(self._runner.limit_concurrency(concurrency), progress)
            except Paused as paused:
                result.paused = str(paused)
        self._summarize_result()
        if order.inputs:
            judge = self._runner.gauge_set.ids[self._gauge]
            summary = (result.verdict, result.n, result.level, result.bar, self._threshold, result.alpha)
            verdict = StoredVerdict(
                *summary,
                judge,
                self._reads,
                self._judge_reads,
                hash_pins(order.headers),
                get_time_micros(),
                self._audit,
            )
            interrupted = bool(result.paused or result.outage or result.pending_reviews)
            await writer.write_statements(
                *order.build_finish_statements(verdict, self._counted, interrupted=interrupted)
            )
        tried = await writer.call_store(tables.count_tries, self._runner.run_manager.store.db, order.stored)
        result.versions_tried, result.tries = tried
        return result

    async def _sample_inputs(self, concurrency: int, progress: Callable[[int, int], None] | None) -> None:
        """Run cases concurrently but count them in sample order, so that completion order cannot affect the verdict."""
        run_manager, inputs = self._runner.run_manager, self._order.inputs
        semaphore = asyncio.Semaphore(concurrency)
        running: deque[list[asyncio.Task[Case | None]]] = deque()

        async def evaluate_pin(name: str) -> Case | None:
            async with semaphore:
                return None if self._is_over else await self._runner.evaluate_pin(name, _CASE_OPTIONS)

        try:
            while self._counted < len(inputs) and not self._is_over:
                for entry in inputs[self._counted + len(running) : self._counted + self._get_lookahead(concurrency)]:
                    if statements := self._order.build_sample_statements(entry):
                        run_manager.writer.enqueue_statements(*statements)
                    running.append([run_manager.spawn_task(evaluate_pin(pin.name)) for pin in entry.pins])
                # Shielded from cancellation, because a running case may already have paid for a model call.
                cases = [task.result() if task.done() else await await_shielded(task) for task in running[0]]
                running.popleft()
                await self._count_input(inputs[self._counted], list(filter(None, cases)))
                if progress:
                    progress(self._counted, len(inputs))
        finally:
            self._is_over = True
            remaining = asyncio.gather(*(task for tasks in running for task in tasks), return_exceptions=True)
            if not isinstance(sys.exception(), asyncio.CancelledError):  # After Ctrl-C, shutdown has a grace period.
                await await_shielded(remaining)

    def _get_lookahead(self, concurrency: int) -> int:
        """Return how many samples to start ahead: none beyond the point at which consecutive passes would certify."""
        mandatory_count = min(self._order.minimum_count - self._counted, 4 * concurrency)
        return (
            mandatory_count
            if mandatory_count >= concurrency
            else max(1, mandatory_count, self._evidence.count_readings_to_certify(concurrency))
        )

    async def _count_input(self, entry: SampledInput, cases: list[Case]) -> None:
        result, evidence, scale = self.result, self._evidence, self._scale
        samples = [_build_sampled_pin(name, reading, scale) for name, reading in entry.retained_readings]
        for pin, case in zip(entry.pins, cases, strict=True):
            reading = case.readings[self._gauge]
            samples.append(_build_sampled_pin(case.scenario, reading, scale, case))
            self._record_case(case, reading, has_mark=bool(pin.recorded.cut_seq))
            self._chosen[pin.recorded.chosen] += 1
            # An outage that repeats from the previous call may be specific to this case, so it does not stop sampling.
            if (case.outage or reading.outage) and self._counted >= self._order.stored.counted:
                result.outage = case.reason if case.outage else reading.reason
        await self._add_samples(entry, samples)
        self._skipped.update(sample.reason for sample in samples if sample.outcome == "skipped")
        self._counted += 1
        self._errors += any(sample.outcome == "error" for sample in samples)
        may_decide = self._counted >= self._order.minimum_count
        if may_decide and not result.outage:
            result.verdict = evidence.verdict
        has_too_many_errors = self._errors >= _MAX_ERRORS_WITHOUT_READING and not evidence.n
        self._is_over = result.verdict != "undetermined" or bool(result.outage) or has_too_many_errors

    async def _add_samples(self, entry: SampledInput, samples: list[SampledPin]) -> None:
        """Add the `samples` of the input `entry` to the result and to the evidence."""
        self.result.draws += samples
        if values := [sample.x for sample in samples if sample.outcome != "skipped"]:
            self._add_value(find_worst_value(values))

    def _add_value(self, x: float | None) -> None:
        self._evidence.add_reading(x)
        self.result.curve.append(EvidencePoint(self._evidence.e_met, self._evidence.e_not, x))

    def _record_case(self, case: Case, reading: Reading, *, has_mark: bool) -> None:
        result = self.result
        self._reads |= case.reads
        self._judge_reads |= reading.reads
        result.rerolled += case.rerolled
        if has_mark and case.mode_reason:
            self._replayed[case.mode_reason] += 1
        if case.reused_from:
            result.reused += 1
            result.reused_from = min(result.reused_from or case.reused_from, case.reused_from)

    def _summarize_result(self) -> None:
        result, evidence = self.result, self._evidence
        result.n, result.passed, result.failed, result.holes = (
            evidence.n,
            evidence.passes,
            evidence.failures,
            evidence.missing_count,
        )
        result.level = min(evidence.level, LEVELS - (result.verdict != "certified"))
        result.e_met, result.e_not = evidence.e_met, evidence.e_not
        result.more_needed, result.more_at_pace = evidence.more_needed, evidence.more_at_pace
        if evidence.n:
            result.p_bar_met, result.mean = evidence.p_bar_met, evidence.total / evidence.n
        result.undrawn = len(self._order.inputs) - self._counted
        result.skipped, result.input_replay, result.chosen = (
            dict(self._skipped),
            dict(self._replayed),
            dict(self._chosen),
        )
        if budget := self._runner.budget:
            result.model_calls, result.spend = budget.calls, budget.spend

    async def estimate_cost(self) -> Settlement:
        """Estimate the cost if every unscored pin passes, and the cost if every pin must be sampled."""
        runner, evidence, estimate, is_decided = self._runner, self._evidence, Estimate(), False
        for counted, entry in enumerate(self._order.inputs, 1):
            samples = [_build_sampled_pin(name, reading, self._scale) for name, reading in entry.retained_readings]
            for header in entry.pins:
                cost = await estimate_cost(runner, runner.pins.load_pin(header.name), _CASE_OPTIONS)
                estimate.add_case(cost.regenerates, cost.calls, likely=not is_decided)
                reading = cost.readings.get(self._gauge)
                samples.append(
                    _build_sampled_pin("", reading, self._scale) if reading else SampledPin("", "passed", 1.0)
                )
            if values := [sample.x for sample in samples if sample.outcome != "skipped"]:
                evidence.add_reading(find_worst_value(values))
            is_decided |= counted >= self._order.minimum_count and evidence.verdict != "undetermined"
        self.result.estimate = estimate
        return self.result


def _build_sampled_pin(pin_name: str, reading: Reading, scale: Scale, case: Case | None = None) -> SampledPin:
    reading, run = scale.validate_reading(reading), case.run if case else None
    if reading.fixture and reading.status != "error":
        return SampledPin(pin_name, "fixture", None, _FIXTURE, run)
    if reading.informative:
        outcome = {True: "passed", False: "failed", None: "scored"}[scale.is_passing(reading)]
        return SampledPin(pin_name, outcome, scale.normalize_reading(reading), reading.reason, run)
    unfinished = case.status if case and case.status in UNFINISHED else None
    return SampledPin(pin_name, unfinished or reading.status, None, reading.reason, run)


def find_worst_value(values: Sequence[float | None]) -> float | None:
    """Return the lowest of `values`. If one is missing (None) it could be lower, so return None unless another is 0."""
    worst = min((value for value in values if value is not None), default=None)
    return None if None in values and worst != 0 else worst
