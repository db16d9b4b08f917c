"""The boundary between a driver and the handler that supplies its effects' outcomes."""

from collections.abc import Callable, Mapping
from typing import Protocol

from whip.errors import WhipError
from whip.history.effects import Failure, Outcome
from whip.history.events import OutcomeSource, SignalReceived
from whip.history.run_state import Effect
from whip.runtime.active_run import ActiveRun
from whip.runtime.clock import Clock
from whip.runtime.effect_tasks import Work
from whip.runtime.event_queue import Action
from whip.schema.types import Json


class EffectScheduler(Protocol):
    """The part of `Driver`, documented there, that an effect handler may use. Handlers never commit events."""

    @property
    def root(self) -> ActiveRun: ...
    @property
    def runs(self) -> Mapping[str, ActiveRun]: ...
    @property
    def clock(self) -> Clock: ...
    @property
    def is_busy(self) -> bool: ...
    @property
    def may_block(self) -> bool: ...
    @property
    def has_scheduled_outcomes(self) -> bool: ...
    def get_next_due(self) -> int | None: ...
    def schedule_action(
        self, due: int, run: ActiveRun, action: Action, effect: Effect | None = ..., order: int = ...
    ) -> None: ...
    def schedule_outcome(
        self,
        run: ActiveRun,
        effect: Effect,
        outcome: Outcome,
        source: OutcomeSource = ...,
        *,
        at: int | None = ...,
        order: int = ...,
        number: int | None = ...,
    ) -> None: ...
    def execute_effect(self, run: ActiveRun, effect: Effect, work: Work, source: OutcomeSource = ...) -> None: ...
    def mark_stalled(self, error: WhipError) -> None: ...
    def mark_unknown(self, run: ActiveRun, effect: Effect, reason: str) -> None: ...
    def record_timeout(self, run: ActiveRun, effect: Effect) -> None: ...
    def record_retry(self, run: ActiveRun, effect: Effect, attempt: int, reason: str) -> None: ...
    def record_diagnostic(self, run: ActiveRun, code: str, message: str) -> None: ...
    def release_held_effects(self) -> None: ...
    def deliver_signal(self, run: ActiveRun, signal: SignalReceived, now: int) -> None: ...
    def start_child(self, parent: ActiveRun, effect: Effect, now: int) -> ActiveRun: ...
    def report_milestone(self, parent: str, effect: str, name: str, value: Json, at: int, order: int = ...) -> None: ...


class EffectHandler:
    """Supplies the outcomes of a run tree's effects. The base class leaves every effect pending."""

    def start_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, resumed: bool) -> None:
        """Start `effect` by calling `driver.execute_effect` or `driver.schedule_outcome`.

        `resumed` is True if `effect` was requested before this driver loaded the run, so it may have executed already.
        """

    def recover_abandoned_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        """Handle an outward `effect` that the program stopped waiting for, and whose process has ended."""
        driver.mark_unknown(run, effect, "its process ended before it reported")

    def invoke_workflow(self, driver: EffectScheduler, run: ActiveRun, effect: Effect, now: int) -> None:
        driver.start_child(run, effect, now)

    def expire_effect(self, driver: EffectScheduler, run: ActiveRun, effect: Effect) -> None:
        """Handle the deadline of the pending `effect`."""
        driver.record_timeout(run, effect)

    def defer_outcome(
        self, driver: EffectScheduler, run: ActiveRun, effect: Effect, reschedule: Callable[[], None]
    ) -> bool:
        """Return True to postpone logging the outcome of `effect`. The handler must call `reschedule` later."""
        return False

    def get_stall_error(self, failure: Failure) -> WhipError | None:
        """Return an error that stalls the run in place of `failure`, or None to show `failure` to the program."""
        return None

    def get_timer_source(self, now: int) -> OutcomeSource:
        """Return the `source` to record for a timer that fires at `now`."""
        return ""

    def on_loaded(self, driver: EffectScheduler, *, is_resumed: bool) -> None:
        """Hook called when `driver` has started or loaded the tree. `is_resumed` means it continues earlier work."""

    def on_turn_settled(self, run: ActiveRun, effect: Effect) -> None:
        """Hook called when the agent turn `effect` settles."""

    def on_idle(self, driver: EffectScheduler) -> bool:
        """Hook called before the clock jumps, with no effect running. Return True if it scheduled an event."""
        return False

    def on_drain(self, driver: EffectScheduler) -> None:
        """Hook called when `driver` is asked to stop before the tree has finished."""

    def close(self) -> None:
        """Release resources after the driver stops."""
