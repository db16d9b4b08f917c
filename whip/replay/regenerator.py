"""Regenerates a pin under a candidate program, from the cut or from the input."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct, structs

from whip.effects.budget import Budget
from whip.errors import Paused, WhipError
from whip.history import events as ev
from whip.history.effects import PERFORMED_KINDS, EffectRequest
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import Pin, get_top_level_effect
from whip.replay.effect_matcher import RecordedEffectMatcher, is_settled_in_prefix, may_match_recording
from whip.replay.handler import ReplayHandler
from whip.replay.planner import ReplayPlan, plan_replay
from whip.replay.probe import Probe, ProbeHandler, count_current_effects
from whip.replay.request_keys import hash_behavior
from whip.replay.shared_answers import SharedAnswers
from whip.runtime.clock import VirtualClock
from whip.runtime.driver import Driver
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.rehearsal import StandIn
from whip.runtime.persistence.run_writer import OwnershipLostError, RunWriter, read_run_tree
from whip.runtime.run_manager import DriveResult, RunManager
from whip.schema.types import Json, Type, make_record_type
from whip.schema.validation import InvalidValueError, get_validator
from whip.store.log import Log
from whip.store.tables.runs import RunRow


class HeldEffect(Struct, frozen=True):
    """An outward request that was logged and not executed."""

    request: EffectRequest
    answered_by: ev.OutcomeSource
    """The source of its outcome: "recorded", "stand_in", "held" (an empty success), or "" if it has none."""


class Regeneration:
    def __init__(
        self,
        run: str,
        pin: Pin,
        plan: ReplayPlan,
        program: ExecutableProgram,
        status: str,
        reason: str | None,
        trace: RunTree | None,
    ) -> None:
        self.run = run
        self.pin = pin
        self.plan = plan
        self.status = status
        """A run status, or "blocked" or "error", after which regenerating under the same id resumes the run."""
        self.reason = reason
        self.trace = trace
        """The run tree, including the prefix. None if the pin's input is invalid for the program."""
        self._program = program
        self._cut = pin.cut_seq if plan.mode == "prefix-replay" else 0

    @property
    def result(self) -> Json:
        return self.trace.state.result if self.trace else None

    @cached_property
    def own_effects(self) -> list[tuple[RunTree, Effect]]:
        """The performed effects that settled during this regeneration or are still pending."""
        effects = []
        for run in self.trace.list_runs() if self.trace else ():
            if run.state.start.mode == "regen":
                cut = self._cut if run is self.trace else 0
                effects += [
                    (run, e) for e in run.state.get_effects_unsettled_at(cut) if e.request.kind in PERFORMED_KINDS
                ]
        return effects

    @property
    def reused(self) -> frozenset[int]:
        """Indexes of the recorded effects whose outcomes were replayed."""
        return frozenset(effect.recorded_index for _, effect in self.own_effects if effect.recorded_index is not None)

    @property
    def reexecuted(self) -> frozenset[int]:
        """Indexes of the prefix's repeatable effects whose outcomes input-replay did not reuse."""
        return frozenset() if self._cut else self.pin.list_repeatable_prefix_indexes() - self.reused

    @property
    def events_replayed(self) -> int:
        """The number of prefix events; under input-replay, the number of prefix outcomes that were reused."""
        return self._cut or sum(self.pin.is_in_prefix(self.pin.recorded_effects[number]) for number in self.reused)

    @property
    def held(self) -> list[HeldEffect]:
        pin = self.pin
        return [
            HeldEffect(effect.request, effect.source)
            for run, effect in self.own_effects
            if run.state.is_held(effect)
            and (effect.recorded_index is None or not pin.is_in_prefix(pin.recorded_effects[effect.recorded_index]))
        ]

    @property
    def refires(self) -> int:
        """The number of logged effects that were executed although they were outward or had a recorded outcome."""
        matched = set()
        if may_match_recording(self.pin, self.plan, self._program):
            matcher = RecordedEffectMatcher(self.pin, self.plan, self._program)
            for run, effect in sorted(self.own_effects, key=lambda pair: pair[1].requested_at):
                recorded = matcher.match_effect(run.run, run.state.start.workflow, effect)
                if recorded and recorded.effect.outcome:
                    matched.add(id(effect))
        executed = [effect for _, effect in self.own_effects if effect.outcome and not effect.source]
        return sum([effect.outward or id(effect) in matched for effect in executed])


class Regenerator:
    def __init__(
        self,
        manager: RunManager,
        loaded: LoadedProgram,
        *,
        budget: Budget | None = None,
        also_outward: frozenset[tuple[str, str]] = frozenset(),
        stand_in: StandIn | None = None,
    ) -> None:
        """`also_outward` lists (kind, target) of additional effects to hold. `stand_in` overrides tools' stand-ins."""
        self._manager = manager
        self._budget = budget
        self._stand_in = stand_in
        self.program = manager.context.get_executable(loaded)
        if also_outward:
            self.program = ExecutableProgram(loaded, also_outward)

    def plan_replay(
        self,
        pin: Pin,
        *,
        from_start: bool = False,
        require_full_coverage: bool = False,
        reexecute: frozenset[int] = frozenset(),
    ) -> ReplayPlan:
        """Choose the replay mode for `pin`.

        With `require_full_coverage`, an edit before the cut forces input-replay. `reexecute` lists the indexes of
        recorded effects that must not be replayed.
        """
        return plan_replay(
            pin, self.program, from_start=from_start, require_full_coverage=require_full_coverage, reexecute=reexecute
        )

    async def probe_pin(self, pin: Pin, plan: ReplayPlan, recorded_hashes: Mapping[str, str]) -> Probe:
        """Replay `pin` without executing effects, and return how many of its recorded requests the program repeats.

        `recorded_hashes` are the component hashes of the version that made the recording.
        """
        plan = structs.replace(plan, follow=count_current_effects(pin, self.program, recorded_hashes))
        tree, replayed = await self.replay_in_memory(pin, plan, SharedAnswers(self.program))
        cut = pin.cut_seq if plan.mode == "prefix-replay" else 0
        for recorded in pin.recorded_effects:
            if recorded.index not in replayed and not is_settled_in_prefix(recorded, pin, cut):
                return Probe(recorded.index)
        behavior = hash_behavior(self.program, tree) if tree else ""
        return Probe(len(pin.recorded_effects), behavior, behavior == hash_behavior(self.program, pin.trace))

    async def replay_in_memory(
        self, pin: Pin, plan: ReplayPlan, answers: SharedAnswers
    ) -> tuple[RunTree | None, set[int]]:
        """Replay `pin` from stored outcomes alone. Return (run tree, indexes of the reused recorded effects).

        The run tree is None if a request has no stored outcome.
        """
        try:
            started = self._build_start_event(pin, plan)
        except InvalidValueError:
            return None, set()
        handler = ProbeHandler(pin, plan, self.program, self._manager.context.dispatcher, None, None, answers)
        driver = self._start_driver(pin, plan, started.run, started, handler, None)
        await driver.drive_tree()
        return None if driver.stalled else attach_recorded_children(driver.root.build_tree(), pin), handler.replayed

    async def regenerate_pin(
        self, pin: Pin, plan: ReplayPlan, run: str, *, is_new: bool = False, answers: SharedAnswers | None = None
    ) -> Regeneration:
        """Regenerate `pin` as run `run`. If that run exists, resume it, or return it if it is suspended or finished.

        Raises `Paused` at a budget cap. `is_new` skips the existence check; the store still rejects a duplicate id.
        """
        manager, program = self._manager, self.program
        try:
            started = self._build_start_event(pin, plan)
        except InvalidValueError as error:
            reason = f"the pin's input is invalid for `{program.loaded.workflow.name}`: {error.message}"
            return Regeneration(run, pin, plan, program, "error", reason, None)
        prefix = pin.prefix.fork if plan.mode == "prefix-replay" else None

        def create_handler() -> ReplayHandler:
            shared = answers or SharedAnswers(program)
            return ReplayHandler(pin, plan, program, manager.context.dispatcher, self._budget, self._stand_in, shared)

        async def resume_run(row: RunRow) -> DriveResult:
            writer = manager.create_run_writer(run, row.version, prefix)
            with manager.release_on_error(run):
                trace = await writer.load_tree()
                driver = self._create_driver(pin, create_handler(), writer, trace.state.now)
                driver.restore_tree(trace, ev.RunResumed())
            return await manager.drive_tree(driver, writer)

        try:
            if not is_new and await manager.writer.call_store(manager.store.runs.get_run, run) is not None:
                raise OwnershipLostError
            writer = manager.create_run_writer(run, program.loaded.version, prefix)
            driver = self._start_driver(pin, plan, run, started, create_handler(), writer)
            result = await manager.drive_tree(driver, writer)
        except OwnershipLostError:
            result = await manager.drive_or_wait(run, resume_run, prefix)
        if isinstance(result.stalled, Paused):
            raise result.stalled
        trace = attach_recorded_children(result.tree, pin)
        return Regeneration(run, pin, plan, program, result.row.status, result.row.reason, trace)

    def _start_driver(
        self,
        pin: Pin,
        plan: ReplayPlan,
        run: str,
        started: ev.RunStarted,
        handler: ReplayHandler,
        writer: RunWriter | None,
    ) -> Driver:
        if plan.mode == "prefix-replay":
            state = pin.prefix.fork()
            state.start = started
            driver = self._create_driver(pin, handler, writer, state.now)
            driver.restore_tree(RunTree(run, state), started)
        else:
            driver = self._create_driver(pin, handler, writer, pin.trace.state.started_at)
            driver.start_run(run, started)
        return driver

    def _build_start_event(self, pin: Pin, plan: ReplayPlan) -> ev.RunStarted:
        workflow, source = self.program.loaded.workflow, pin.trace.state.start
        inputs, cut = source.input, pin.cut_seq
        if plan.mode == "input-replay":
            input_types = {name: declared.type for name, declared in workflow.inputs.items()}
            inputs, cut = _convert_inputs(inputs, input_types), 0
        origin = ev.Origin(pin.name, pin.header.checksum, cut)
        return ev.RunStarted(
            source.run, workflow.name, self.program.id, inputs, "regen", origin=origin, seed=source.seed
        )

    def _create_driver(self, pin: Pin, handler: ReplayHandler, writer: RunWriter | None, now: int) -> Driver:
        program, recorded = self.program, pin.trace.state
        # A service's timers would advance virtual time forever, so the clock stops where the recording ends.
        # So does that of a run that could still receive a signal, because a timeout would assume that none came.
        workflow = program.loaded.workflow
        horizon = recorded.now if (workflow.service or workflow.signals) and not recorded.end else None
        return Driver(program, handler, VirtualClock(now, horizon), writer)


def _convert_inputs(inputs: dict[str, Json], input_types: dict[str, Type]) -> dict[str, Json]:
    if len(inputs) == len(input_types) == 1:  # A single input may have been renamed.
        inputs = dict(zip(input_types, inputs.values(), strict=True))
    checked: dict[str, Json] = get_validator(make_record_type(input_types))(inputs)
    return checked


def attach_recorded_children(tree: RunTree, pin: Pin) -> RunTree:
    """Add the child runs of the prefix from `pin` to a run tree. A regeneration does not store them."""
    state, origin = tree.state, tree.state.start.origin
    for key, child in pin.trace.children.items() if origin else ():
        if (
            origin
            and key in state.effects
            and get_top_level_effect(state.effects[key], state).requested_seq <= origin.cut_seq
        ):
            tree.children.setdefault(key, child)
    return tree


def read_regeneration(log: Log, run: str, pin: Pin) -> RunTree:
    """Load the stored regeneration `run` on top of the prefix of `pin`. No program is needed."""
    origin = log.read_start_event(run).origin
    if origin is None or origin.checksum != pin.header.checksum:
        raise WhipError(f"{run} is not a regeneration of the current recording of the pin `{pin.name}`")
    tree = read_run_tree(log, run, pin.prefix.fork() if origin.cut_seq else RunState())
    if tree is None:
        raise WhipError(f"run {run} has been deleted")
    return attach_recorded_children(tree, pin)
