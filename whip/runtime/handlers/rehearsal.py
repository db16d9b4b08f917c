"""The effect handler of rehearsals: it executes repeatable effects and holds outward ones."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.dispatcher import Dispatcher
from whip.effects.model.errors import ProviderOutage
from whip.effects.tool import call_tool
from whip.errors import BlockedError, Outage, Paused, WhipError
from whip.history import events as ev
from whip.history.effects import MODEL_KINDS, EffectRequest, Failure, Outcome, describe_request
from whip.history.run_state import Effect
from whip.loader.program_loader import LoadedProgram
from whip.runtime.active_run import ActiveRun
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectScheduler
from whip.runtime.handlers.executing import ExecutingHandler
from whip.schema.validation import InvalidValueError, render_value

MAX_LOST_ANSWERS = 3
"""How often a case may end in an error that can hide a bad answer. Resampling without limit would pass every case."""

StandIn = Callable[[str, Call], Awaitable[Outcome] | None]
"""Maps a workflow name and a held call to the stand-in's outcome, or to None if the tool has no stand-in."""


def call_declared_stand_in(loaded: LoadedProgram, workflow: str, call: Call) -> Awaitable[Outcome] | None:
    if call.local:
        return call.local.stand_in(call) if call.local.stand_in else None
    tool = loaded.tools.get((workflow, call.request.target))
    return call_tool(tool, call, stand_in=True) if tool and tool.stand_in else None


class RehearsalHandler(ExecutingHandler):
    """Executes repeatable effects and holds outward ones. Regenerations subclass it to reuse recorded outcomes."""

    holds_outward = True

    def __init__(
        self,
        program: ExecutableProgram,
        dispatcher: Dispatcher,
        budget: Budget | None = None,
        stand_in: StandIn | None = None,
    ) -> None:
        super().__init__(program, dispatcher, budget)
        self._stand_in = stand_in or partial(call_declared_stand_in, program.loaded)
        self._agent_semaphores: dict[tuple[str, str], asyncio.Semaphore] = {}

    async def _execute_agent_step(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> Outcome:
        """Execute `effect` within its agent's capacity, which the child runs share as they do live."""
        agent = run.policy.spec.agents[effect.request.target]
        async with self._agent_semaphores.setdefault((run.workflow, agent.name), asyncio.Semaphore(agent.capacity)):
            return await self.execute_effect(driver, run, effect)

    def start_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, resumed: bool) -> None:
        request, root = effect.request, driver.root.state
        if request.kind in MODEL_KINDS and root.start.mode == "regen" and root.lost_answer_count >= MAX_LOST_ANSWERS:
            message = f"the model's server failed on this case {MAX_LOST_ANSWERS} times, so it is not sampled again"
            driver.mark_stalled(Outage(message, "pass --again to start a new sample"))
            return
        refused = request.kind == "exec.command" and not self.loaded.allows_command(request.target)
        is_held = effect.outward or run.policy.is_outward(request)
        if refused or not is_held:  # A refused command fails without starting.
            work = self._execute_agent_step if request.kind == "agent.step" else self.execute_effect
            driver.execute_effect(run, effect, partial(work, driver, run, effect))
        elif not self.program.program.uses_result(run.workflow, effect):
            empty_value = {"exit_code": 0, "stdout": ""} if request.kind == "exec.command" else None
            driver.schedule_outcome(run, effect, Outcome(empty_value), "held")
        else:
            driver.execute_effect(run, effect, partial(self._call_stand_in, driver, run, effect), "stand_in")

    def expire_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        pending = (part for _, part in run.walk_effect(effect) if part.status == "pending")
        if any(part.retries and part.request.kind in MODEL_KINDS for part in pending):
            reason = f"the provider was still failing when `{effect.request.target}` ran out of time"
            driver.mark_stalled(ProviderOutage(reason, lost_answer=True))
        else:
            driver.record_timeout(run, effect)

    def recover_abandoned_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        """Do nothing, because a held effect never executed."""

    def get_stall_error(self, failure: Failure) -> WhipError | None:
        """Stall on an outage, which says nothing about the program and must not be scored."""
        return Outage(failure.reason) if failure.kind == "outage" else None

    def on_loaded(self, driver: EffectScheduler, *, is_resumed: bool) -> None:
        if is_resumed:
            driver.release_held_effects()

    def on_drain(self, driver: EffectScheduler) -> None:
        """Stall the run with `Paused` on shutdown, or else it would look as if it had no work left."""
        driver.mark_stalled(Paused("it was interrupted", "run the same command again to go on from here"))

    def get_timer_source(self, now: int) -> ev.OutcomeSource:
        return "virtual"  # No real time passed, so the timer does not reset loop detection.

    def find_type_mismatch(self, run: ActiveRun, effect: Effect) -> str | None:
        """Return why the recorded outcome of `effect` does not match its current result type, or None.

        A rehearsal has no recorded outcomes, so only subclasses report a mismatch.
        """
        return None

    async def _call_stand_in(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> Outcome:
        request = effect.request
        pending_outcome = self._stand_in(run.workflow, self.build_call(driver, run, effect))
        if request.kind != "tool.call" or pending_outcome is None:
            message = f"{describe_request(request)} is held, and the program needs its answer"
            if mismatch := self.find_type_mismatch(run, effect):
                message += f"; the recorded answer does not match the declared type: {mismatch}"
            raise BlockedError(message, _build_hint(request))
        outcome = await pending_outcome
        try:
            if outcome.failure:
                raise InvalidValueError(outcome.failure.reason)
            run.policy.validate_result(request, outcome.value)
        except InvalidValueError as error:  # A stand-in's error stalls the run; the program does not see a failure.
            raise WhipError(f"the stand_in of `{request.target}` gave no usable answer: {error.message}") from None
        return outcome


def _build_hint(request: EffectRequest) -> str:
    if request.kind == "http.request":
        setting = f"[http] repeatable = {render_value([request.target])}"
        return f"if it only reads, add to whip.toml: {setting}; otherwise send it from a tool that has a stand_in"
    if request.kind == "exec.command":
        return f"if it only reads or computes, add to whip.toml: [exec] repeatable = {render_value([request.target])}"
    return (
        f"declare `{request.target}` with @whip.tool(stand_in=lambda **args: ...), "
        "or with @whip.tool(repeatable=True) if it only reads or computes"
    )
