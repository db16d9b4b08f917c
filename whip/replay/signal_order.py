"""Keeps recorded signals and re-executed effects in their recorded order, however long the effects take this time."""

from collections import deque
from collections.abc import Callable, Iterable
from math import inf

from whip.history.effects import PERFORMED_KINDS
from whip.history.ids import encode_canonical
from whip.history.run_state import Effect, RunState


class SignalOrder:
    """The order of the signals and effects of one recorded run, applied to its regeneration."""

    def __init__(self, recorded: RunState, undelivered_seqs: Iterable[int]) -> None:
        """`undelivered_seqs` are the sequence numbers at which the signals that remain to deliver were received."""
        self._effects = recorded.effects
        self._effects_by_request: dict[bytes, list[Effect]] = {}
        for effect in recorded.effects.values():
            self._effects_by_request.setdefault(encode_canonical(effect.request), []).append(effect)
        # The program observes a signal when it becomes a fact, which can be after outcomes that were logged later.
        names = {getattr(received.message, "name", "") for received in recorded.signals}
        fact_seqs = (fact.order for fact in recorded.facts.values() if fact.name in names)
        observed_seqs = dict(zip((received.seq for received in recorded.signals), fact_seqs, strict=False))
        self._signal_seqs = deque(observed_seqs.get(seq, inf) for seq in undelivered_seqs)
        self._deferred: list[Callable[[], None]] = []
        self._is_abandoned = False

    def awaits_outcome(self, state: RunState) -> bool:
        """Return whether an effect is pending in `state` whose recorded outcome preceded the next signal."""
        return any(
            (recorded := self._find_counterpart(effect))
            and recorded.outcome
            and recorded.settled_seq < self._signal_seqs[0]
            for effect in state.pending.values()
        )

    def defer_outcome(self, effect: Effect, reschedule: Callable[[], None]) -> bool:
        """Return whether the outcome of `effect` must wait for the next signal, which preceded it in the recording.

        If so, `reschedule` is called once that signal is delivered.
        """
        if self._is_abandoned or not self._signal_seqs or not (recorded := self._find_counterpart(effect)):
            return False
        if is_deferred := recorded.requested_seq < self._signal_seqs[0] < (recorded.settled_seq or inf):
            self._deferred.append(reschedule)
        return is_deferred

    def mark_delivered(self) -> None:
        self._signal_seqs.popleft()
        self._reschedule_outcomes()

    def abandon_order(self) -> bool:
        """Stop enforcing the recorded order, and reschedule the deferred outcomes. Return whether there were any.

        This is for when the next signal cannot be delivered before them.
        """
        has_deferred = bool(self._deferred)
        self._is_abandoned |= has_deferred
        self._reschedule_outcomes()
        return has_deferred

    def _reschedule_outcomes(self) -> None:
        deferred, self._deferred = self._deferred, []
        for reschedule in deferred:
            reschedule()

    def _find_counterpart(self, effect: Effect) -> Effect | None:
        """Return the recorded effect with the id of `effect`, or else the only one with an equal request."""
        if effect.request.kind not in PERFORMED_KINDS:
            return None
        if recorded := self._effects.get(effect.id):
            return recorded
        equal = self._effects_by_request.get(encode_canonical(effect.request), ())
        return equal[0] if len(equal) == 1 else None
