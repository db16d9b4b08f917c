"""The effect handler of live runs: it executes every effect, and each outward effect at most once."""

from collections.abc import Awaitable, Callable
from functools import partial

from whip.effects.dispatcher import Dispatcher
from whip.effects.model.errors import ProviderOutage, QuotaSpent
from whip.errors import StoreError, WhipError
from whip.history import events as ev
from whip.history.effects import MODEL_KINDS, Failure, Outcome
from whip.history.run_state import Effect
from whip.runtime.active_run import ActiveRun
from whip.runtime.agent_semaphore import AgentPermit, AgentSemaphore
from whip.runtime.executable_program import ExecutableProgram
from whip.runtime.handlers.base import EffectScheduler
from whip.runtime.handlers.executing import ExecutingHandler

SendSignal = Callable[[str, ev.SignalReceived], Awaitable[object]]


class LiveHandler(ExecutingHandler):
    def __init__(
        self, program: ExecutableProgram, dispatcher: Dispatcher, semaphore: AgentSemaphore, send_signal: SendSignal
    ) -> None:
        super().__init__(program, dispatcher)
        self._semaphore = semaphore
        self._send_signal = send_signal
        self._permits: dict[tuple[str, str | None], AgentPermit] = {}

    def start_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, resumed: bool) -> None:
        kind = effect.request.kind
        if resumed and not self._is_retryable(run, effect):
            self.recover_abandoned_effect(driver, run, effect)
        elif kind in MODEL_KINDS:
            driver.execute_effect(run, effect, partial(self._call_model, driver, run, effect))
        else:
            work = self._emit_signal if kind == "signal.emit" else self.execute_effect
            driver.execute_effect(run, effect, partial(work, driver, run, effect))

    def expire_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        """Time out `effect`, or mark its non-retryable effects unknown: a timeout could make the program repeat one."""
        nested = run.walk_effect(effect)
        uncertain = [
            (owner, part) for owner, part in nested if part.status == "pending" and not self._is_retryable(owner, part)
        ]
        for owner, part in uncertain:
            if not part.unknown_reason:
                driver.mark_unknown(owner, part, "it timed out, and may still take effect")
        if not uncertain:
            driver.record_timeout(run, effect)

    def on_turn_settled(self, run: ActiveRun, effect: Effect) -> None:
        if permit := self._permits.pop((run.id, effect.id), None):
            permit.release()

    def close(self) -> None:
        while self._permits:
            self._permits.popitem()[1].release()

    def _is_retryable(self, run: ActiveRun, effect: Effect) -> bool:
        request = effect.request
        if not effect.outward and not run.policy.is_outward(request):
            return True
        # A signal is sent with its effect's idempotency key, so the recipient deduplicates it.
        return request.kind == "signal.emit" or self.loaded.is_idempotent(run.workflow, request.kind, request.target)

    async def _call_model(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> Outcome:
        if effect.request.kind == "agent.step" and (turn := (run.id, effect.parent_id)) not in self._permits:
            agent = run.policy.spec.agents[effect.request.target]
            self._permits[turn] = await self._semaphore.acquire_permit(f"{run.workflow}.{agent.name}", agent.capacity)
        try:
            return await self.execute_effect(driver, run, effect)
        except QuotaSpent:
            raise  # Stalls the run, which can resume when the quota is restored.
        except ProviderOutage as outage:
            failure = Failure("outage", outage.message, outage.error_class, http_status=outage.http_status)
            return Outcome(failure=failure)

    async def _emit_signal(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> Outcome:
        request, key = effect.request, self.build_call(driver, run, effect).key
        try:
            await self._send_signal(request.args["to"], ev.SignalReceived(request.target, request.args["data"], key))
        except StoreError:
            raise
        except WhipError as error:
            return Outcome(failure=Failure("undeliverable", error.message))
        return Outcome()
