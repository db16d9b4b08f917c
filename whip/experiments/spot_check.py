"""Tests stored readings against what no dependency hash can show, such as another model behind an alias."""

import random
from collections.abc import Iterable, Mapping
from itertools import cycle, islice
from uuid import uuid4

from msgspec.structs import replace

from whip.errors import Outage, Paused
from whip.experiments.case_runner import CaseRunner, RunOrigins
from whip.experiments.regeneration_records import decode_metrics, decode_plan, decode_reads
from whip.experiments.settle import Settlement
from whip.loader.dependencies.keys import SERVED_MODEL, parse_served_model
from whip.replay.regenerator import Regenerator
from whip.runtime.run_manager import generate_run_id
from whip.scoring.readings import Reading
from whip.stats.sequential import LEVELS
from whip.store.tables.evidence import RegenerationRecord

_FAILURE_LIMIT = 3


class SpotCheck:
    """Detects that stored regenerations are stale, for example after a model change, by re-executing a few of them.

    `runs` has their run ids by pin name. Those made before `started_at`, and those in `origins.shared`, count as
    stored. The re-executions get no regeneration record and no stored reading, so they never count as evidence.
    """

    def __init__(
        self,
        runner: CaseRunner,
        regenerator: Regenerator,
        runs: Mapping[str, str],
        started_at: int,
        origins: RunOrigins,
    ) -> None:
        self._runner, self._regenerator = runner, regenerator
        by_run = {record.run: record for records in runner.records.values() for record in records}
        self._records = {name: by_run[run] for name, run in runs.items() if run in by_run}
        stored_runs = origins.shared | {record.run for record in self._records.values() if record.made_at < started_at}
        self._stored_names = [name for name, record in self._records.items() if record.run in stored_runs]
        untested_runs = stored_runs | origins.without_effects
        self._new_names = [name for name, record in self._records.items() if record.run not in untested_runs]
        self._stored_models, self._new_models, self._replayed_models = set[str](), set[str](), set[str]()
        for name, record in self._records.items():
            if served := _select_served_models(decode_reads(record.reads)):
                (self._stored_models if record.run in stored_runs else self._new_models).update(served)
                self._replayed_models |= self._list_replayed_models(name, record)

    async def find_staleness(self, *, may_reexecute: bool) -> str | None:
        """Return why the evidence is stale, or None. Raise `Paused` at a cap and `Outage` if a service is down.

        With `may_reexecute`, if no passing case has new answers, re-execute a stored one, and two more if it fails.
        """
        if (reason := self._find_model_change()) or not may_reexecute or any(map(self._has_passed, self._new_names)):
            return reason
        names = random.sample(self._stored_names, len(self._stored_names))
        # A case that calls no model cannot show that the model has changed.
        names = [name for name in names if self._has_model_calls(name) and self._has_passed(name)] or names
        failed = []
        for name in islice(cycle(filter(self._has_passed, names)), _FAILURE_LIMIT):
            is_passing = await self._reexecute_case(name)
            if (reason := self._find_model_change()) or is_passing:
                return reason
            failed.append(f"`{name}`")
        return f"passing cases failed when they were re-executed: {', '.join(failed)}" if failed else None

    def _has_model_calls(self, name: str) -> bool:
        return decode_metrics(self._records[name].measures).tokens != 0

    def _has_passed(self, name: str) -> bool:
        (header,) = self._runner.pins.load_headers([name])
        return self._meets_bars(self._runner.get_stored_readings(self._records[name], header) or {})

    def _meets_bars(self, readings: Mapping[str, Reading]) -> bool:
        """Return whether `readings` has a value for at least one gauge with a bar, and every such value meets it."""
        results = [
            value >= (scale.normalized_threshold or 0)
            for gauge, scale in self._runner.gauge_set.scales.items()
            if gauge in readings and (value := scale.normalize_reading(readings[gauge])) is not None
        ]
        return bool(results) and all(results)

    async def _reexecute_case(self, name: str) -> bool:
        pin, plan = self._runner.pins.load_pin(name), replace(decode_plan(self._records[name].plan), follow=0)
        run = generate_run_id("regen", uuid4().hex)
        regeneration = await self._regenerator.regenerate_pin(pin, plan, run, is_new=True)
        if regeneration.trace is None or regeneration.status == "blocked":
            return False
        if regeneration.status == "error":
            raise Outage(f"the spot check of `{name}` could not run: {regeneration.reason}")
        self._new_models |= _select_served_models(regeneration.trace.reads)
        readings = await self._runner.scorer.score_without_storing(pin, regeneration.trace)
        if outage := next((reading for reading in readings.values() if reading.outage), None):
            raise Outage(f"the spot check of `{name}` could not be judged: {outage.reason}")
        return self._meets_bars(readings)

    def _list_replayed_models(self, name: str, record: RegenerationRecord) -> set[str]:
        pin, plan = self._runner.pins.load_pin(name), decode_plan(record.plan)
        return _select_served_models(
            key
            for recorded in pin.recorded_effects
            if recorded.effect.outcome and plan.may_replay(pin, recorded)
            for key in recorded.effect.outcome.reads
        )

    def _find_model_change(self) -> str | None:
        stored, new, replayed = self._stored_models, self._new_models, self._replayed_models
        for old_keys, new_keys in ((replayed, stored | new), (stored, new - replayed)):
            old_ids = dict(map(parse_served_model, sorted(old_keys)))
            for alias, served_id in map(parse_served_model, sorted(new_keys - old_keys)):
                if alias in old_ids:
                    return f"the server answers for `{alias}` with `{served_id}` instead of `{old_ids[alias]}`"
        return None


async def check_settlement(runner: CaseRunner, result: Settlement, started_at: int) -> str | None:
    """Return why the evidence of `result` is stale, or None. Withdraw its certificate if the check is interrupted."""
    runs = {sample.scenario: sample.run for sample in result.draws if sample.run}
    regenerator = Regenerator(runner.run_manager, runner.loaded, budget=runner.budget)
    check = SpotCheck(runner, regenerator, runs, started_at, runner.run_origins)
    try:
        return await check.find_staleness(may_reexecute=result.verdict == "certified")
    except (Paused, Outage) as error:
        result.verdict, result.level = "undetermined", LEVELS - 1
        result.paused, result.outage = (str(error), None) if isinstance(error, Paused) else (None, error.message)
        return None
    finally:
        if budget := runner.budget:
            result.model_calls, result.spend = budget.calls, budget.spend


def format_stale_note(reason: str) -> str:
    return f"the stored evidence was stale, so a new attempt replaced it: {reason}"


def _select_served_models(keys: Iterable[str]) -> set[str]:
    return {key for key in keys if key.startswith(SERVED_MODEL)}
