"""Regenerates and scores pins under one version, reusing stored regenerations and readings.

A regeneration's run id is derived from its version, attempt, pin and plan. A repeated request (after a crash, a cap or
an outage, or from another process) therefore resumes the same run instead of resampling it.
"""

import asyncio
from collections.abc import Iterable
from typing import Self

from msgspec import Struct, json, structs

from whip.effects.budget import Budget
from whip.experiments.case_result import UNFINISHED, Case, CaseOptions, HeldRequest
from whip.experiments.regeneration_records import (
    collect_reads,
    decode_metrics,
    decode_plan,
    decode_reads,
    get_plan_key,
    is_countable,
    is_fresh,
)
from whip.history.ids import compute_short_hash, encode_canonical
from whip.history.run_state import count_model_calls
from whip.history.run_tree import RunTree
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import Pin, PinHeader
from whip.pins.repository import PinRepository
from whip.replay.planner import ReplayPlan
from whip.replay.probe import Probe
from whip.replay.regenerator import Regeneration, Regenerator
from whip.replay.request_keys import hash_behavior
from whip.replay.shared_answers import SharedAnswers
from whip.runtime.clock import get_time_micros
from whip.runtime.handlers.rehearsal import StandIn
from whip.runtime.run_manager import RunManager, generate_run_id
from whip.scoring.builtin_gauges import measure_run
from whip.scoring.cached_scorer import Scorer
from whip.scoring.judge_input import get_case_status, is_unfinished
from whip.scoring.readings import Reading, encode_text
from whip.store.tables import answers as answer_tables
from whip.store.tables import evidence as tables
from whip.store.tables.evidence import RegenerationRecord

_DEFAULT_OPTIONS = CaseOptions()


class RunOrigins(Struct):
    """The run ids of new regenerations that called no tool or model, or reused another regeneration's outcome.

    They cannot show whether the behaviour of a tool or a model has changed.
    """

    shared: set[str] = set()
    """Those that reused an outcome of another regeneration."""
    without_effects: set[str] = set()
    """Those that neither executed an effect nor reused one of another regeneration."""

    def add_regeneration(self, regeneration: Regeneration) -> None:
        sources = {effect.source for _, effect in regeneration.own_effects if not effect.outward}
        if "shared" in sources:
            self.shared.add(regeneration.run)
        elif "" not in sources:
            self.without_effects.add(regeneration.run)

    def add_origins(self, other: RunOrigins) -> None:
        self.shared |= other.shared
        self.without_effects |= other.without_effects


class CaseRunner:
    """An async context manager that evaluates pins. Its results are durable once the block exits, even on error."""

    def __init__(
        self,
        run_manager: RunManager,
        loaded: LoadedProgram,
        pins: PinRepository,
        *,
        gauges: Iterable[str] | None = None,
        budget: Budget | None = None,
        again: bool = False,
        dry_run: bool = False,
        also_outward: frozenset[tuple[str, str]] = frozenset(),
        stand_in: StandIn | None = None,
        variant: str = "",
        epoch: int = 0,
        repeat: int = 0,
    ) -> None:
        """Prepare to evaluate `pins` under the program `loaded`, and to score `gauges` (default: all).

        `again` starts a new attempt, which re-executes from the input. With `dry_run`, the new attempt is not stored.
        `also_outward` lists further effects to hold, `stand_in` supplies results for held effects, and `variant`
        identifies another program's `stand_in`. Cases with `also_outward` or `variant` are stored separately. `epoch`
        selects the cached outcomes (shared answers) of another version's attempt. Each `repeat` number is an
        independent sample.
        """
        self.run_manager = run_manager
        self.loaded = loaded
        self.pins = pins
        self.budget = budget
        self.scorer = Scorer(run_manager, loaded, gauges, budget)
        self.gauge_set = self.scorer.gauge_set
        self.attempt = 1
        self.epoch = epoch
        """The epoch of the shared answers. Each new attempt starts one, and other versions join the latest."""
        self._repeat = repeat
        self._manifests: dict[str, dict[str, str]] = {}
        self._own_sample_id = self._sample_id = ""
        self.records: dict[str, list[RegenerationRecord]] = {}
        """The stored regenerations by pin checksum, oldest first."""
        self.run_origins = RunOrigins()
        self.dry_run = dry_run
        self._again = again
        self._regenerator = Regenerator(
            run_manager, loaded, budget=budget, also_outward=also_outward, stand_in=stand_in
        )
        key_suffix = (
            f"+{compute_short_hash(encode_canonical((sorted(also_outward), variant)))}"
            if also_outward or variant
            else ""
        )
        self._version = loaded.version + key_suffix
        self._opened_at = get_time_micros()
        self._in_progress: dict[str, asyncio.Event] = {}

    async def __aenter__(self) -> Self:
        if self.budget and self.budget.max_spend is not None:
            self.run_manager.context.dispatcher.check_ready(self.loaded, self.budget)
            self.gauge_set.check_ready(self.budget)
        for record in await self.run_manager.writer.call_store(self._fetch_records):
            self.records.setdefault(record.pin, []).append(record)
        await self.scorer.preload_readings(record.run for records in self.records.values() for record in records)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.scorer.flush_statements()

    def _fetch_records(self) -> list[RegenerationRecord]:
        db = self.run_manager.store.db
        self.attempt = tables.get_attempt(db, self._version)
        if self._again:
            self.attempt += 1
            if not self.dry_run:
                tables.start_attempt(db, self._version, self.attempt)
        own_epoch = answer_tables.get_epoch(db, self._version, self.attempt)
        if own_epoch is None:
            own_epoch = self.epoch or answer_tables.get_latest_epoch(db) + self._again
            if not self.dry_run:
                answer_tables.save_epoch(db, self._version, self.attempt, own_epoch)
        self.epoch = self.epoch or own_epoch
        self._own_sample_id = answer_tables.format_sample_id(own_epoch)
        self._sample_id = self.scorer.sample_id = answer_tables.format_sample_id(self.epoch, self._repeat)
        return tables.list_regeneration_records(db, self._version, self.attempt)

    async def probe_pin(self, pin: Pin) -> Probe:
        """Find how many of the recorded requests of `pin` this version repeats. No effect is executed or stored."""
        if self.attempt > 1:  # A later attempt doubts every recorded outcome.
            return Probe()
        plan = self._regenerator.plan_replay(pin, require_full_coverage=True)
        hashes, version = pin.recording.executors, pin.recording.version
        if version and not hashes:
            if version not in self._manifests:
                manifest = await self.run_manager.writer.call_store(self.run_manager.store.find_manifest, version)
                self._manifests[version] = json.decode(manifest or "{}", type=dict[str, str])
            hashes = self._manifests[version]
        return await self._regenerator.probe_pin(pin, plan, hashes)

    async def has_all_outcomes(self, pin: Pin, plan: ReplayPlan) -> bool:
        """Return whether `pin` can be regenerated under `plan` from recorded and cached outcomes alone."""
        answers = await self._load_answers(pin)
        if answers.is_empty and not plan.follow:
            return False
        return (await self._regenerator.replay_in_memory(pin, plan, answers))[0] is not None

    async def _load_answers(self, pin: Pin) -> SharedAnswers:
        key = (pin.header.checksum, self._sample_id)
        rows = await self.run_manager.writer.call_store(answer_tables.list_answers, self.run_manager.store.db, *key)
        return SharedAnswers(self._regenerator.program, rows)

    async def evaluate_pin(self, pin: Pin | str, options: CaseOptions = _DEFAULT_OPTIONS) -> Case:
        """Return the case for `pin`, regenerating and scoring as needed. Concurrency-safe. Raise `Paused` at a cap."""
        pin = self.pins.load_pin(pin) if isinstance(pin, str) else pin
        checksum = pin.header.checksum
        while completion := self._in_progress.get(checksum):  # Pins with the same recording share one regeneration.
            await completion.wait()
        self._in_progress[checksum] = asyncio.Event()
        try:
            case = await self._run_case(pin, options)
            if options.score_recording:
                case.recorded_readings = await self.scorer.score_recording(
                    pin, skip_model_judges=options.skip_model_judges
                )
            return case
        finally:
            self._in_progress.pop(checksum).set()

    def limit_concurrency(self, concurrency: int) -> int:
        """Return `concurrency`, reduced under a low call cap so that the cases that start can finish."""
        if self.budget is None or self.budget.max_calls is None:
            return concurrency
        calls_per_case = self._regenerator.program.model_call_sites + 2 * len(self.gauge_set.model_judges)
        return (
            max(1, min(concurrency, self.budget.max_calls // (2 * calls_per_case))) if calls_per_case else concurrency
        )

    def plan_case(self, pin: Pin, options: CaseOptions) -> tuple[ReplayPlan, RegenerationRecord | None]:
        """Return the plan for `pin` under `options`, and the stored regeneration to reuse, if any."""
        records = [
            record
            for record in self.records.get(pin.header.checksum, ())
            if self._is_reusable(record, pin.header, options)
        ]
        follow = _limit_follow(pin, options.follow)
        sample_id = "" if self._sample_id == self._own_sample_id else self._sample_id
        if (
            options.require_full_coverage
            and not (follow or sample_id)
            and not options.reexecute
            and not options.from_start
            and (first := next(filter(is_countable, records), None))
        ):
            return decode_plan(first.plan), first
        # A later attempt doubts the stored outcomes, and those in the prefix are as old.
        doubted = pin.list_repeatable_prefix_indexes() if self.attempt > 1 else frozenset[int]()
        plan = self._regenerator.plan_replay(
            pin,
            from_start=options.from_start or bool(doubted),
            require_full_coverage=options.require_full_coverage,
            reexecute=options.reexecute | doubted,
        )
        plan = structs.replace(plan, follow=follow, sample_id=sample_id) if follow or sample_id else plan
        return plan, next(
            (record for record in records if get_plan_key(decode_plan(record.plan)) == get_plan_key(plan)), None
        )

    def get_stored_readings(self, record: RegenerationRecord, header: PinHeader) -> dict[str, Reading] | None:
        """Return the stored readings of `record`, or None if it is unfinished or lacks a reading for any gauge."""
        readings = self.scorer.get_stored_readings(record.run, header)
        if record.status in UNFINISHED or len(readings) < len(self.gauge_set.gauges):
            return None
        return readings | decode_metrics(record.measures).get_readings()

    def _is_reusable(self, record: RegenerationRecord, header: PinHeader, options: CaseOptions) -> bool:
        if record.pruned and (options.include_details or self.get_stored_readings(record, header) is None):
            return False
        return is_fresh(record, self.loaded.files)

    async def _run_case(self, pin: Pin, options: CaseOptions) -> Case:
        plan, record = self.plan_case(pin, options)
        if record and not options.include_details and (readings := self.get_stored_readings(record, pin.header)):
            return self._build_case(pin, plan, record, readings)
        is_new = record is None
        regeneration, record = await self._regenerate_pin(pin, plan, record)
        if self.loaded.files.find_changed_paths(
            decode_reads(record.reads)
        ):  # A resumed run had read a file that has since changed.
            regeneration, record = await self._regenerate_pin(pin, plan, None)
        case = self._build_case(pin, plan, record, await self._score_regeneration(pin, regeneration, record, options))
        case.reason = regeneration.reason
        records = self.records[pin.header.checksum] if is_new else []
        case.rerolled = not all(is_fresh(earlier, self.loaded.files) for earlier in records)
        if regeneration.status == "error" and regeneration.trace:
            self.loaded.require_models()  # An unconfigured model is a user error, not an outage.
            case.outage = True
        if options.include_details:
            _add_details(case, regeneration)
        if options.hash_behavior and regeneration.trace:
            case.behavior = hash_behavior(self._regenerator.program, regeneration.trace)
        return case

    async def _regenerate_pin(
        self, pin: Pin, plan: ReplayPlan, record: RegenerationRecord | None
    ) -> tuple[Regeneration, RegenerationRecord]:
        header, key = pin.header, get_plan_key(plan)
        records = self.records.setdefault(header.checksum, [])
        same_plan_count = sum(get_plan_key(decode_plan(previous.plan)) == key for previous in records)
        run = (
            record.run
            if record
            else generate_run_id("regen", self._version, str(self.attempt), header.checksum, key, str(same_plan_count))
        )
        if record and record.status not in UNFINISHED:
            return await self._regenerator.regenerate_pin(pin, plan, run), record
        answers = await self._load_answers(pin)
        regeneration = await self._regenerator.regenerate_pin(pin, plan, run, is_new=record is None, answers=answers)
        self.run_origins.add_regeneration(regeneration)
        for answer in answers.list_new_answers(header.checksum, self._sample_id, run, regeneration.own_effects):
            self.scorer.queue_statement(answer_tables.save_answer(answer))
        new_record = RegenerationRecord(
            self._version,
            self.attempt,
            header.checksum,
            record.roll if record else len(records),
            run,
            header.name,
            header.recorded.input_hash,
            int(header.sealed),
            encode_text(plan),
            regeneration.status,
            encode_text(collect_reads(regeneration, self.loaded)),
            encode_text(measure_run(regeneration.trace or pin.trace)),
            "" if is_unfinished(pin.trace.state, self.loaded.workflow) else encode_text(measure_run(pin.trace)),
            get_time_micros(),
            workflow=header.recorded.workflow,
            input_key=header.input_key,
        )
        if regeneration.trace is None:  # The pinned input failed validation, so nothing ran.
            return regeneration, new_record
        if record:
            records[records.index(record)] = new_record
        else:
            records.append(new_record)
            self.scorer.mark_new(run)
        self.scorer.queue_statement(tables.save_regeneration_record(new_record))
        return regeneration, new_record

    async def _score_regeneration(
        self, pin: Pin, regeneration: Regeneration, record: RegenerationRecord, options: CaseOptions
    ) -> dict[str, Reading]:
        if regeneration.trace is None or record.status in UNFINISHED:
            reason = regeneration.reason or record.status
        elif changed := self.loaded.files.find_changed_paths(decode_reads(record.reads)):
            reason = f"{changed[0]} changed while the case ran"
        else:
            return await self.scorer.score_run(
                pin,
                record.run,
                regeneration.trace,
                decode_metrics(record.measures),
                skip_model_judges=options.skip_model_judges,
            )
        return dict.fromkeys(self.gauge_set.scales, Reading("missing", reason=reason))

    def _build_case(self, pin: Pin, plan: ReplayPlan, record: RegenerationRecord, readings: dict[str, Reading]) -> Case:
        return Case(
            scenario=pin.name,
            run=record.run,
            status=record.status,
            mode=plan.mode,
            mode_reason=plan.reason,
            degraded=plan.degraded,
            unexercised=plan.unexercised,
            reused_from=record.made_at if record.made_at < self._opened_at else None,
            reads=decode_reads(record.reads),
            readings=readings,
        )


def _limit_follow(pin: Pin, follow: int) -> int:
    """Reduce `follow`, the number of recorded effects of `pin` to replay, to the lowest equivalent number.

    Plans that replay the same effects are then equal, and share a stored regeneration.
    """
    followed = pin.recorded_effects[:follow] if follow else ()
    counts = (
        recorded.index + 1 for recorded in followed if not (pin.is_in_prefix(recorded) or recorded.effect.outward)
    )
    return max(counts, default=0)


def _hash_outward_requests(run_tree: RunTree) -> dict[str, str]:
    """Return, by tool or command, a hash of the arguments of its outward requests, in any order."""
    arguments: dict[str, list[bytes]] = {}
    for effect in run_tree.iter_effects():
        if effect.outward:
            name = effect.request.target or effect.request.kind
            arguments.setdefault(name, []).append(encode_canonical(effect.request.args))
    return {name: compute_short_hash(b"\n".join(sorted(encoded))) for name, encoded in arguments.items()}


def _add_details(case: Case, regeneration: Regeneration) -> None:
    recorded = regeneration.pin.trace.state
    case.result = regeneration.result
    case.failure_kind = regeneration.trace.state.failure_kind if regeneration.trace else None
    case.recorded_failure_kind = recorded.failure_kind
    case.recorded_status, case.recorded_result = get_case_status(recorded), recorded.result
    case.events_replayed, case.refires = regeneration.events_replayed, regeneration.refires
    sources = [effect.source for _, effect in regeneration.own_effects for _ in range(count_model_calls(effect))]
    case.model_calls, case.shared_calls = sources.count(""), sources.count("shared")
    case.held = [
        HeldRequest(held.request.kind, held.request.target, held.request.args, held.answered_by)
        for held in regeneration.held
    ]
    case.outward = _hash_outward_requests(regeneration.trace) if regeneration.trace else {}
    case.recorded_outward = _hash_outward_requests(regeneration.pin.trace)
    case.asked_afresh = tuple(sorted(regeneration.reexecuted))
