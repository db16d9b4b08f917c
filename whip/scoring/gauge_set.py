"""The gauges of one program with their judges, able to score a run of any version."""

from collections.abc import Awaitable, Callable, Iterable
from contextvars import ContextVar

from msgspec import structs

from whip.effects.budget import Budget
from whip.effects.dispatcher import Dispatcher
from whip.errors import Outage, Paused, WhipError, suggest_name
from whip.history.ids import compute_short_hash, encode_canonical
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.schema.types import Json
from whip.scoring.builtin_gauges import BUILTIN_GAUGES, RunMetrics
from whip.scoring.judge_input import JudgeInput
from whip.scoring.judges.base import BrokenJudge, Judge, ModelJudge, RefusedJudge, format_error
from whip.scoring.judges.code import RecordJudge
from whip.scoring.judges.factory import create_judge
from whip.scoring.judges.labels import LabelsJudge
from whip.scoring.readings import Reading, Scale, build_error_reading

remote_judge: ContextVar[Callable[[LoadedProgram, str, object, str, Json], Awaitable[Reading]] | None] = ContextVar(
    "remote_judge", default=None
)
"""If set, runs a judge on a cluster, given its program, gauge name and identity, and a run's id and record."""


class GaugeSet:
    """The gauges in `names` (default: all) and their transitive inputs, in dependency order.

    `ids` maps each gauge to a hash of its judge's definition, code, scripts, model and inputs, without the bar.
    `id` is a hash of `ids`, and of which judges are refused.
    """

    def __init__(self, loaded: LoadedProgram, dispatcher: Dispatcher, names: Iterable[str] | None = None) -> None:
        declared = loaded.workflow.gauges
        self.loaded = loaded
        self.gauges = _select_with_inputs(declared, names) if names is not None else declared
        self.scales = {name: Scale.from_gauge(gauge) for name, gauge in self.gauges.items()} | BUILTIN_GAUGES
        self.judges: dict[str, Judge] = {}
        self.ids: dict[str, str] = {}
        self._dispatcher = dispatcher
        self.label_readers: set[str] = set()
        self._name_readers: set[str] = set()
        for name, gauge in self.gauges.items():
            judge = self.judges[name] = create_judge(gauge, loaded, dispatcher)
            inputs = {source: (self.ids.get(source), self.scales[source].bounds) for source in gauge.inputs}
            self.ids[name] = compute_short_hash(encode_canonical((judge.identity, gauge.on, inputs)))
            for is_reader, readers in ((judge.reads_label, self.label_readers), (judge.reads_name, self._name_readers)):
                if is_reader or not readers.isdisjoint(gauge.inputs):
                    readers.add(name)
        refused = [name for name, judge in self.judges.items() if isinstance(judge, RefusedJudge)]
        self.id = compute_short_hash(encode_canonical((self.ids, refused) if refused else self.ids))
        self.unidentified_gauges: set[str] = set()
        """The gauges whose id is meaningless, because their judge or that of an input failed to load."""
        for name, gauge in self.gauges.items():
            if type(self.judges[name]) is BrokenJudge or not self.unidentified_gauges.isdisjoint(gauge.inputs):
                self.unidentified_gauges.add(name)
        self.model_judges = {name: judge for name, judge in self.judges.items() if isinstance(judge, ModelJudge)}
        self.compares_outputs = any(isinstance(judge, LabelsJudge) for judge in self.judges.values())
        self.is_pure = all(judge.is_pure for judge in self.judges.values())
        self.is_broken = any(isinstance(judge, BrokenJudge) for judge in self.judges.values())

    def check_ready(self, budget: Budget | None) -> None:
        for judge in self.model_judges.values():
            self._dispatcher.models.check_ready(judge.model, budget)

    def build_label_keys(self, pin_name: str, expected: Json) -> dict[str, str]:
        """Return each gauge's cache key, which covers `expected` and `pin_name` only if its judge can read them."""
        label = hash_label(expected) if self.label_readers else ""
        return {
            name: label * (name in self.label_readers) + f"/{pin_name}" * (name in self._name_readers)
            for name in self.gauges
        }

    async def score_run(
        self,
        judge_input: JudgeInput,
        metrics: RunMetrics,
        readings: dict[str, Reading],
        budget: Budget | None = None,
        on_reading: Callable[[str, Reading], None] | None = None,
    ) -> dict[str, Reading]:
        """Add the gauges missing from `readings`, calling `on_reading` after each. Raise only `Paused`."""
        for name, gauge in self.gauges.items():
            if name not in readings:
                readings[name] = await self._evaluate_gauge(gauge, judge_input, metrics, readings, budget)
                if on_reading:
                    on_reading(name, readings[name])
        return readings

    async def _evaluate_gauge(
        self,
        gauge: spec.Gauge,
        judge_input: JudgeInput,
        metrics: RunMetrics,
        readings: dict[str, Reading],
        budget: Budget | None,
    ) -> Reading:
        judge = self.judges[gauge.name]
        if skip_reason := self.get_skip_reason(gauge.name, judge_input.pin_name, judge_input.expected):
            return Reading("skipped", reason=skip_reason)
        # A rule that crashes commits nothing, so it appears not to have fired. That must not skip the gauge.
        if gauge.on and not judge_input.run_tree.has_fired(gauge.on) and not judge_input.crashed:
            return Reading("skipped", reason=f"the rule `{gauge.on}` did not fire", fixture=metrics.fixture)
        if failure := judge_input.failure:
            return Reading("failed", reason=failure, fixture=metrics.fixture)
        inputs: dict[str, Json] = {}
        fixture, reads = metrics.fixture, dict[str, str]()
        for name in gauge.inputs:
            input_reading = self.scales[name].validate_reading(
                readings[name] if name in readings else metrics.get_reading(name)
            )
            fixture, reads = fixture or input_reading.fixture, reads | input_reading.reads
            if not input_reading.informative:
                return Reading(
                    input_reading.status,
                    reason=f"`{name}`: {input_reading.reason}",
                    outage=input_reading.outage,
                    reads=reads,
                )
            inputs[name] = self.scales[name].get_value(input_reading)
        try:
            if isinstance(judge, RecordJudge) and (run_judge := remote_judge.get()):
                record = judge.build_record(judge_input, inputs)
                reading = await run_judge(self.loaded, gauge.name, judge.identity, judge_input.run_tree.run, record)
            else:
                reading = await judge.evaluate_run(judge_input, inputs, budget)
        except Paused:
            raise
        except WhipError as error:
            return structs.replace(build_error_reading(format_error(error)), outage=isinstance(error, Outage))
        if fixture or reads:
            return structs.replace(reading, fixture=fixture or reading.fixture, reads=reads | reading.reads)
        return reading

    def get_skip_reason(self, gauge: str, pin_name: str | None, expected: Json) -> str | None:
        """Return why `gauge` does not apply to the pin `pin_name` labelled `expected`, or None. No run is needed."""
        for name in self.gauges[gauge].inputs:
            if name in self.gauges and (skip_reason := self.get_skip_reason(name, pin_name, expected)):
                return skip_reason
        return self.judges[gauge].get_skip_reason(pin_name, expected)


def hash_label(expected: Json) -> str:
    return "" if expected is None else compute_short_hash(encode_canonical(expected))


def build_unknown_gauge_error(name: str, workflow: spec.WorkflowSpec) -> WhipError:
    known = f"it has `{'`, `'.join(workflow.gauges)}`" if workflow.gauges else "it declares none"
    return WhipError(f"`{workflow.name}` has no gauge `{name}`", suggest_name(name, [*workflow.gauges]) or known)


def find_paid_gauges(workflow: spec.WorkflowSpec) -> set[str]:
    """Return the gauges that call a model, directly or through their inputs."""
    return find_dependent_gauges(workflow.gauges, "model")


def find_free_gauges(workflow: spec.WorkflowSpec) -> set[str]:
    """Return the gauges that can score a live run at no cost. A labels file applies only to pins."""
    return workflow.gauges.keys() - find_dependent_gauges(workflow.gauges, "model", "labels")


def find_dependent_gauges(gauges: dict[str, spec.Gauge], *judge_kinds: str) -> set[str]:
    """Return the names of the `gauges` that use one of `judge_kinds`, directly or through their inputs."""
    dependents: set[str] = set()
    for name, gauge in gauges.items():
        if gauge.judge.kind in judge_kinds or not dependents.isdisjoint(gauge.inputs):
            dependents.add(name)
    return dependents


def _select_with_inputs(declared: dict[str, spec.Gauge], names: Iterable[str]) -> dict[str, spec.Gauge]:
    selected = set(names)
    for name, gauge in reversed(declared.items()):
        if name in selected:
            selected.update(gauge.inputs)
    return {name: gauge for name, gauge in declared.items() if name in selected}
