"""A priority queue of a run tree's external events (outcomes, timers and signals), ordered by due time."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from msgspec import Struct

from whip.runtime.active_run import ActiveRun

type Action = Callable[[ActiveRun, int], None]

LAST_ORDER = 1 << 62


class ScheduledEvent(Struct, order=True):
    due: int
    order: int
    sequence: int
    run: str
    action: Action
    effect: str | None
    """The id of the effect that the event belongs to. The event is obsolete once that effect has settled."""
    is_outcome: bool
    """Whether the event records an outcome. Outcomes are logged even while the run tree is frozen."""

    def is_obsolete(self, runs: dict[str, ActiveRun]) -> bool:
        if (run := runs.get(self.run)) is None:
            return True
        state = run.state
        if self.effect is None:
            return state.end is not None
        return self.effect not in state.pending and self.effect not in state.awaiting_outcome


class EventQueue:
    __slots__ = ("_counter", "deferred", "dequeued", "heap")

    def __init__(self) -> None:
        self.heap: list[ScheduledEvent] = []
        self.dequeued: list[ScheduledEvent] = []
        """Events dequeued since the last save. They are requeued if the unsaved commits are discarded."""
        self.deferred: list[ScheduledEvent] = []
        """Events that became due while the run tree was stalled, draining or parked."""
        self._counter = count()

    def push_event(
        self, due: int, order: int, run_id: str, action: Action, effect: str | None, is_outcome: bool
    ) -> None:
        heappush(self.heap, ScheduledEvent(due, order, next(self._counter), run_id, action, effect, is_outcome))

    def requeue_events(self, events: list[ScheduledEvent]) -> None:
        while events:
            heappush(self.heap, events.pop())

    def get_next_due(self, runs: dict[str, ActiveRun]) -> int | None:
        heap = self.heap
        while heap and heap[0].is_obsolete(runs):
            self.dequeued.append(heappop(heap))
        return heap[0].due if heap else None
