"""One side of a gate: a program with its tools and judges, behind an interface of serializable values."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec import Struct, structs

from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.errors import Outage, Paused, WhipError
from whip.experiments.audit import AuditedTest
from whip.experiments.case_result import Case, CaseOptions
from whip.experiments.case_runner import CaseRunner, RunOrigins
from whip.experiments.cost_estimate import CaseCost, estimate_cost
from whip.experiments.definitions import hash_outward_data_files, hash_outward_tools
from whip.experiments.sample_order import SampleOrder
from whip.experiments.settle import Settlement
from whip.experiments.spot_check import SpotCheck
from whip.gate.suite_changes import GaugeInfo
from whip.history.effects import EffectRequest, Outcome
from whip.loader.program_loader import LoadedProgram, ProgramLoader
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.replay.probe import Probe
from whip.replay.regenerator import Regenerator
from whip.runtime.concurrency import map_concurrently
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.rehearsal import StandIn, call_declared_stand_in
from whip.runtime.run_manager import RunManager
from whip.schema.types import ANY
from whip.scope import TOOL_ATTRIBUTE, ToolDeclaration
from whip.scoring.cached_scorer import Scorer
from whip.scoring.gauge_set import GaugeSet, find_dependent_gauges
from whip.scoring.readings import Reading

type Progress = Callable[[int, int], None]
ReadingsByPin = dict[str, dict[str, Reading]]
_MAX_CONSECUTIVE_OUTAGES = 25
"""After this many consecutive outages the remaining cases are not run, since they would exhaust the same retries."""


class DeclaredEffect(Struct, frozen=True):
    """A tool or a command as one variant declares it."""

    kind: str
    target: str
    workflow: str
    outward: bool
    python: str = ""
    params: tuple[str, ...] = ()
    stand_in: str = ""
    """A hash of its stand-in's code, if it has one."""

    @property
    def is_declared_by_name(self) -> bool:
        """Whether it is a tool that only `whip.toml` names, such as an MCP server's."""
        return self.kind == "tool.call" and not self.python


class VariantProfile(Struct, frozen=True):
    workflow: str
    version: str
    program: str
    gauges: dict[str, GaugeInfo]
    effects: list[DeclaredEffect]
    outward: dict[str, str]
    """The hash of each outward tool and command, with the sibling packages of this variant's tree."""
    outward_files: dict[str, dict[str, str]]
    """The hashes of the data files that each of them names."""

    @property
    def digests(self) -> dict[str, str]:
        return {name: gauge.digest for name, gauge in self.gauges.items()}


class EvaluationSettings(Struct, frozen=True):
    """Settings for one variant's evaluation, including the overrides that make it comparable with the other."""

    concurrency: int
    held: frozenset[tuple[str, str]] = frozenset()
    """The kind and target of effects that only the other side declares outward."""
    borrowed: dict[str, tuple[str, str]] = {}
    """Maps each tool that uses the other variant's stand-in to its workflow and name in that variant."""
    variant: str = ""
    again: bool = False
    epoch: int = 0
    """The epoch of the shared answers, if it is that of the other variant."""
    repeat: int = 0
    gauges: tuple[str, ...] | None = None
    """The gauges to score. None means all."""


class StandInCall(Struct, frozen=True):
    workflow: str
    run: str
    key: str
    request: EffectRequest


StandInCaller = Callable[[StandInCall], Awaitable[Outcome]]


class Variant(Protocol):
    profile: VariantProfile
    other_stand_in: StandInCaller | None
    """Calls a stand-in of the other variant."""

    async def filter_outward(self, effects: list[DeclaredEffect]) -> list[DeclaredEffect]:
        """Return those of the other variant's `effects` that this variant declares outward."""

    async def evaluate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings, progress: Progress
    ) -> dict[str, Case]:
        """Regenerate the pins named in `options_by_pin`, score them with this variant's judges, and return them."""

    async def probe_pins(self, names: list[str], settings: EvaluationSettings) -> dict[str, Probe]:
        """Return how many recorded requests of each pin in `names` this variant repeats. No effect is executed."""

    async def estimate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings
    ) -> dict[str, CaseCost]:
        """Return what `evaluate_pins` would cost for each pin. No effect is executed."""

    async def score_runs(self, runs: dict[str, str | None], gauges: list[str], concurrency: int) -> ReadingsByPin:
        """Score `gauges` on `runs`, which maps each pin to a regeneration's run id, or to None for its recording."""

    async def call_stand_in(self, call: StandInCall) -> Outcome: ...


class LocalVariant:
    def __init__(
        self, run_manager: RunManager, loaded: LoadedProgram, pins: PinRepository, budget: Budget | None, tree: str = ""
    ) -> None:
        """`tree` identifies the revision or directory, if the program's files are not in the working tree."""
        self._run_manager, self._loaded, self._pins, self._budget, self._tree = run_manager, loaded, pins, budget, tree
        self.other_stand_in: StandInCaller | None = None
        self.epoch = 0
        """The epoch of the shared answers that the last evaluation or estimate used."""
        self.gauge_set = GaugeSet(loaded, run_manager.context.dispatcher)
        gauges = describe_gauges(self.gauge_set)
        effects = _list_effects(loaded) if loaded.imports else []
        outward = hash_outward_tools(ExecutableProgram(loaded).manifest, loaded) if loaded.imports else {}
        identity = loaded.workflow.name, loaded.version, loaded.source.path
        self.profile = VariantProfile(*identity, gauges, effects, outward, hash_outward_data_files(loaded))
        self._run_origins = RunOrigins()

    async def filter_outward(self, effects: list[DeclaredEffect]) -> list[DeclaredEffect]:
        outward = {(effect.kind, effect.target) for effect in self.profile.effects if effect.outward}
        return [
            effect
            for effect in effects
            if (effect.kind, effect.target) in outward
            or self._is_outward_tool(effect.python)
            or (effect.is_declared_by_name and effect.target not in self._loaded.settings.executable_tools)
        ]

    def _is_outward_tool(self, reference: str) -> bool:
        """Return whether the tool at the Python `reference` is outward, even if this program does not use it."""
        with suppress(WhipError):
            options = getattr(self._loaded.import_object(reference), TOOL_ATTRIBUTE, None) if reference else None
            return isinstance(options, ToolDeclaration) and not options.repeatable
        return False

    async def evaluate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings, progress: Progress
    ) -> dict[str, Case]:
        resolve_stand_in = partial(self._resolve_stand_in, settings)
        runner = self._create_runner(settings, resolve_stand_in)
        regenerator = Regenerator(
            self._run_manager, self._loaded, budget=self._budget, also_outward=settings.held, stand_in=resolve_stand_in
        )
        self._create_spot_check = partial(SpotCheck, runner, regenerator)
        outages: list[Case] = []

        async def evaluate_pin(name: str) -> Case:
            if len(outages) >= _MAX_CONSECUTIVE_OUTAGES:
                reason = f"not tried, after {len(outages)} outages in a row: {outages[-1].reason}"
                return Case(scenario=name, run="", status="error", mode="", reason=reason, outage=True)
            case = await runner.evaluate_pin(name, options_by_pin[name])
            outages[:] = [*outages, case] if case.outage else []
            return case

        async with runner:
            cases = await map_concurrently(
                self._run_manager,
                evaluate_pin,
                list(options_by_pin),
                runner.limit_concurrency(settings.concurrency),
                progress,
            )
        self.epoch = runner.epoch
        self._run_origins.add_origins(runner.run_origins)
        return dict(zip(options_by_pin, cases, strict=True))

    async def probe_pins(self, names: list[str], settings: EvaluationSettings) -> dict[str, Probe]:
        async with self._create_runner(structs.replace(settings, gauges=()), dry_run=True) as runner:

            async def probe_pin(name: str) -> Probe:
                await asyncio.sleep(0)  # A probe never waits, so yield for Ctrl-C.
                return await runner.probe_pin(self._pins.load_pin(name))

            return {name: await probe_pin(name) for name in names}

    async def estimate_pins(
        self, options_by_pin: dict[str, CaseOptions], settings: EvaluationSettings
    ) -> dict[str, CaseCost]:
        costs = {}
        async with self._create_runner(settings, dry_run=True) as runner:
            for name, options in options_by_pin.items():
                pin = self._pins.load_pin(name)
                await runner.scorer.preload_readings([pin.header.checksum])
                costs[name] = await estimate_cost(runner, pin, options)
        self.epoch = runner.epoch
        return costs

    async def audit_gauge(
        self, gauge: str, headers: Sequence[PinHeader], alpha: float, settings: EvaluationSettings, *, dry_run: bool
    ) -> Settlement:
        """Continue the audit that `settle --audit` makes of `gauge` on `headers`, or estimate its cost."""
        stand_in = partial(self._resolve_stand_in, settings)
        async with self._create_runner(structs.replace(settings, gauges=(gauge,)), stand_in, dry_run=dry_run) as runner:
            order = await self._run_manager.writer.call_store(
                SampleOrder, runner, gauge, headers, sealed=False, audited=True
            )
            test = AuditedTest(runner, order, alpha)
            audit = await (test.estimate_cost() if dry_run else test.run_samples(settings.concurrency))
        if audit.paused:
            raise Paused(audit.paused)
        if audit.outage:
            raise Outage(f"the audit of `{gauge}` could not run: {audit.outage}")
        return audit

    def _resolve_stand_in(self, settings: EvaluationSettings, workflow: str, call: Call) -> Awaitable[Outcome] | None:
        if (
            self.other_stand_in
            and call.request.kind == "tool.call"
            and (source := settings.borrowed.get(call.request.target))
        ):
            request = structs.replace(call.request, target=source[1])
            return self.other_stand_in(StandInCall(source[0], call.run_id, call.key, request))
        return call_declared_stand_in(self._loaded, workflow, call)

    def _create_runner(
        self, settings: EvaluationSettings, stand_in: StandIn | None = None, *, dry_run: bool = False
    ) -> CaseRunner:
        runner = CaseRunner(
            self._run_manager,
            self._loaded,
            self._pins,
            gauges=settings.gauges,
            budget=self._budget,
            again=settings.again,
            dry_run=dry_run,
            also_outward=settings.held,
            stand_in=stand_in,
            variant=settings.variant,
            epoch=settings.epoch,
            repeat=settings.repeat,
        )
        self._scope_command_judges(runner.gauge_set)
        return runner

    async def find_staleness(self, cases: dict[str, Case], started_at: int, *, may_reexecute: bool) -> str | None:
        """Spot-check `cases` under the settings of the last `evaluate_pins`. Return why they are stale, or None."""
        runs = {name: case.run for name, case in cases.items()}
        spot_check = self._create_spot_check(runs, started_at, self._run_origins)
        return await spot_check.find_staleness(may_reexecute=may_reexecute)

    async def score_runs(self, runs: dict[str, str | None], gauges: list[str], concurrency: int) -> ReadingsByPin:
        scorer = Scorer(self._run_manager, self._loaded, gauges, self._budget)
        self._scope_command_judges(scorer.gauge_set)
        await scorer.preload_readings(filter(None, runs.values()))

        async def score_pin(name: str) -> dict[str, Reading]:
            pin, run = self._pins.load_pin(name), runs[name]
            return await (scorer.score_regeneration(pin, run) if run else scorer.score_recording(pin))

        try:
            return dict(
                zip(runs, await map_concurrently(self._run_manager, score_pin, list(runs), concurrency), strict=True)
            )
        finally:
            await scorer.flush_statements()

    def _scope_command_judges(self, gauge_set: GaugeSet) -> None:
        """Append this variant's revision or directory to the ids of the judges that run a command.

        Their file reads are untracked, so their cached readings must not be shared between checkouts.
        """
        for name in find_dependent_gauges(gauge_set.gauges, "exec") if self._tree else ():
            gauge_set.ids[name] += f"@{self._tree}"

    async def call_stand_in(self, call: StandInCall) -> Outcome:
        pending = call_declared_stand_in(
            self._loaded, call.workflow, Call(call.run, call.key, call.request, ANY, holds_outward=True)
        )
        if pending is None:
            raise WhipError(f"`{call.request.target}` has no stand_in")
        return structs.replace(await pending, reads={})  # The reads are in this tree, but the run is in the other.


def load_with_root(
    loader: ProgramLoader, program: str, workflow: str | None, models: Sequence[str] = ()
) -> LoadedProgram:
    """Load `program` with `workflow` as its root if it declares one of that name, else with its default root."""
    with suppress(WhipError):  # Any other error is raised again below.
        return loader.load_program(program, root=workflow, models=models, is_stored=True)
    return loader.load_program(program, models=models, is_stored=True)


def describe_gauges(gauge_set: GaugeSet) -> dict[str, GaugeInfo]:
    by_model = find_dependent_gauges(gauge_set.gauges, "model")
    by_code = find_dependent_gauges(gauge_set.gauges, "python", "exec")
    return {
        name: GaugeInfo(
            gauge_set.ids[name],
            gauge_set.scales[name],
            name in by_model,
            gauge.location.file,
            gauge.location.line,
            name in by_code,
        )
        for name, gauge in gauge_set.gauges.items()
    }


def _list_effects(loaded: LoadedProgram) -> list[DeclaredEffect]:
    effects = []
    for workflow in loaded.reachable_workflows:
        name = workflow.name
        for tool in workflow.tools.values():
            bound = loaded.tools[name, tool.name]
            stand_in = loaded.get_fingerprint(name, "tool.call", tool.name) if bound.stand_in else ""
            outward, params = not bound.repeatable, tuple(sorted(tool.params))
            effects.append(DeclaredEffect("tool.call", tool.name, name, outward, tool.python, params, stand_in))
        for target in sorted(loaded.settings.executable_tools - workflow.tools.keys()):
            effects.append(DeclaredEffect("tool.call", target, name, outward=False))
        for command in workflow.commands:
            effects.append(
                DeclaredEffect("exec.command", command, name, loaded.is_outward(name, "exec.command", command))
            )
    return effects
