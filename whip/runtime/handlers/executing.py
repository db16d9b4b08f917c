"""The base class of effect handlers that call real tools and models."""

from collections.abc import Awaitable, Callable
from functools import partial

from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.dispatcher import Dispatcher
from whip.history.effects import MODEL_KINDS, Outcome
from whip.history.ids import compute_input_hash
from whip.history.run_state import Effect
from whip.runtime.active_run import ActiveRun
from whip.runtime.effect_tasks import Work
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectHandler, EffectScheduler


class ExecutingHandler(EffectHandler):
    wrapper: Callable[[ActiveRun, Effect, Work], Awaitable[Outcome]] | None = None
    """A wrapper around each effect's execution, set while the run is traced."""
    holds_outward = False
    """Whether outward functions must not execute, whoever calls them."""

    def __init__(self, program: ExecutableProgram, dispatcher: Dispatcher, budget: Budget | None = None) -> None:
        self.program = program
        self.loaded = program.loaded
        self._dispatcher = dispatcher
        self._budget = budget

    def build_call(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> Call:
        request = effect.request
        on_retry = partial(driver.record_retry, run, effect) if request.kind in MODEL_KINDS else None
        key = compute_input_hash((run.id, run.state.started_at, effect.id))
        returns, local = run.policy.get_result_type(request), run.executor.get_local_effect(effect.id)
        on_queue, may_block = driver.clock.set_paused, not self.wrapper and driver.may_block
        return Call(
            run.id,
            key,
            request,
            returns,
            on_retry,
            on_queue,
            local,
            self.holds_outward,
            may_block,
            self.loaded.model_resolver,
            self._budget,
        )

    def execute_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> Awaitable[Outcome]:
        call = self.build_call(driver, run, effect)
        if self.wrapper:
            work = partial(self._dispatcher.execute_effect, self.loaded, run.workflow, call, self._budget)
            return self.wrapper(run, effect, work)
        return self._dispatcher.execute_effect(self.loaded, run.workflow, call, self._budget)
