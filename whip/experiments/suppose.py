"""Evaluates a version on pins and compares its readings with the recordings. It gives no verdict."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import fsum

from msgspec import Struct

from whip.errors import BlockedError, Outage, Paused, WhipError
from whip.experiments.case_result import Case, CaseOptions, Estimate
from whip.experiments.case_runner import CaseRunner
from whip.experiments.cost_estimate import estimate_cost
from whip.experiments.regeneration_records import decode_metrics, select_representative
from whip.pins.model import PinHeader
from whip.runtime.concurrency import map_concurrently
from whip.scoring.builtin_gauges import compare_readings
from whip.scoring.readings import Reading, Scale
from whip.stats.pairs import compute_p_better

type _Pair = tuple[PinHeader, dict[str, Reading], dict[str, Reading]]
"""A pin, the readings of its recording and those of its regeneration."""


class Comparison(Struct, frozen=True):
    """One gauge's paired comparison with the recordings, over every pin evaluated under this version."""

    wins: int
    losses: int
    ties: int
    p_better: float | None
    """The probability that the version wins more often than it loses, on the pins not `selected_for_failing`.

    None if there are no others."""
    pairs: int
    before: float | None
    """The mean of the recordings."""
    after: float | None
    mean_difference: float | None
    fixture: int
    """The number of pairs that depend on the fixture model."""
    scale: Scale
    selected_for_failing: int = 0
    """The number of pairs from `pin --failing`. An unchanged program wins those by regression to the mean."""


class Supposition(Struct, kw_only=True):
    workflow: str
    program: str
    version: str
    cases: list[Case] = []
    gauges: dict[str, Comparison] = {}
    model_calls: int = 0
    spend: float = 0.0
    paused: str | None = None
    unfinished: int = 0
    """The number of cases not finished because a cap was reached."""
    notes: list[str] = []
    estimate: Estimate | None = None
    """Set only by a dry run, which has no other results."""

    @property
    def exit_code(self) -> int:
        for case in self.cases:
            if case.status == "error" or any(reading.status == "error" for reading in case.readings.values()):
                return Outage.exit_code
        is_incomplete = self.paused or any(case.status == "blocked" or case.unexercised for case in self.cases)
        return BlockedError.exit_code if is_incomplete else 0


async def run_supposition(
    runner: CaseRunner,
    headers: Sequence[PinHeader],
    *,
    from_start: bool,
    concurrency: int,
    progress: Callable[[int, int], None] | None = None,
) -> Supposition:
    loaded, options = (
        runner.loaded,
        CaseOptions(require_full_coverage=False, from_start=from_start, score_recording=True),
    )
    result = Supposition(workflow=loaded.workflow.name, program=loaded.source.path, version=loaded.version)
    await runner.scorer.preload_readings([*runner.records, *(header.checksum for header in headers)])
    if runner.dry_run:
        result.estimate = Estimate()
        for header in headers:
            cost = await estimate_cost(runner, runner.pins.load_pin(header.name), options)
            result.estimate.add_case(cost.regenerates, cost.calls)
        return result
    done: dict[str, Case] = {}
    declared_scales = {
        name: scale for name, scale in runner.gauge_set.scales.items() if name in runner.gauge_set.gauges
    }

    async def evaluate_pin(header: PinHeader) -> None:
        case = done[header.name] = await runner.evaluate_pin(header.name, options)
        for name, scale in declared_scales.items():
            case.readings[name] = scale.validate_reading(case.readings[name])
            case.recorded_readings[name] = scale.validate_reading(case.recorded_readings[name])

    try:
        await map_concurrently(
            runner.run_manager, evaluate_pin, headers, runner.limit_concurrency(concurrency), progress
        )
    except Paused as paused:
        result.paused, result.unfinished = str(paused), len(headers) - len(done)
    result.cases = [done[header.name] for header in headers if header.name in done]
    pairs = [(h, case.recorded_readings, case.readings) for h in headers if (case := done.get(h.name))]
    pairs += _iter_earlier_pairs(runner, {header.checksum for header in headers})
    result.gauges = {
        name: _compare_gauge(name, scale, pairs, loaded.version) for name, scale in runner.gauge_set.scales.items()
    }
    if runner.budget:
        result.model_calls, result.spend = runner.budget.calls, runner.budget.spend
    return result


def _iter_earlier_pairs(runner: CaseRunner, excluded: set[str]) -> Iterator[_Pair]:
    for checksum in runner.records.keys() - excluded:
        record = select_representative(runner.records[checksum], runner.loaded.files)
        if record is None or record.sealed or not runner.scorer.has_readings(checksum):
            continue
        with suppress(WhipError):  # The pin has been removed.
            (header,) = runner.pins.load_headers([record.scenario])
            if header.checksum == checksum and (readings := runner.get_stored_readings(record, header)):
                measured = decode_metrics(record.recorded).get_readings() if record.recorded else {}
                yield header, runner.scorer.get_stored_readings(checksum, header) | measured, readings


def _compare_gauge(gauge: str, scale: Scale, pairs: Sequence[_Pair], version: str) -> Comparison:
    # Most readings are shared objects, so each pair of object identities is compared once.
    sides, selected_counts = [], Counter[tuple[int, int]]()
    for header, recorded, regenerated in pairs:
        if gauge in recorded:
            before, after = recorded[gauge], regenerated[gauge]
            # A live run also waits for the disk and for other runs, so under one version a difference is only load.
            if gauge == "std.latency" and header.recorded.version == version and before.informative:
                before = after
            sides.append((before, after))
            selected_counts[id(before), id(after)] += header.recorded.chosen == "failing"
    keys = [(id(before), id(after)) for before, after in sides]
    pair_counts, selected = Counter(keys), Counter[float]()
    winners, fixture, old_values, new_values = Counter[float](), 0, list[float](), list[float]()
    for key, (before, after) in dict(zip(keys, sides, strict=True)).items():
        if (winner := compare_readings(gauge, scale, before, after)) is not None:
            winners[winner] += pair_counts[key]
            selected[winner] += selected_counts[key]
            fixture += pair_counts[key] * (before.fixture or after.fixture)
            if (old := scale.get_value(before)) is not None and (new := scale.get_value(after)) is not None:
                old_values += [old] * pair_counts[key]
                new_values += [new] * pair_counts[key]
    old, new = (fsum(old_values) / len(old_values), fsum(new_values) / len(new_values)) if old_values else (None, None)
    mean_difference = None if old is None or new is None else new - old
    wins, losses = winners[1], winners[-1]
    return Comparison(
        wins,
        losses,
        winners[0],
        None
        if 0 < selected.total() == winners.total()
        else compute_p_better(wins - selected[1], losses - selected[-1]),
        winners.total(),
        old,
        new,
        mean_difference,
        fixture,
        scale,
        selected.total(),
    )
