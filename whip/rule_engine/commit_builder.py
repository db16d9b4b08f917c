"""Accumulates the events of one commit without changing the run state, so that an error can discard them all."""

from collections.abc import Callable, Sequence

from whip.history import events as ev
from whip.history.effects import EffectRequest
from whip.history.fact_index import Fact
from whip.history.ids import build_fact_id, compute_short_hash, encode_canonical
from whip.history.run_state import RunState
from whip.rule_engine.expressions import EvaluationError, EvaluationScope
from whip.schema.types import Json
from whip.schema.validation import MAX_PAYLOAD_BYTES


class CommitBuilder(EvaluationScope):
    """A commit under construction.

    Queries see the state before the commit; `record`, `done` and `cancel` also see the preceding statements.
    """

    __slots__ = ("cancels", "consumed", "events", "is_outward", "now", "recorded", "terminal", "waits")
    is_outward: Callable[[EffectRequest], bool]
    """Set by the executor before it runs statements that may request effects."""

    def __init__(
        self,
        state: RunState,
        now: int,
        locals: dict[str, Json] | None = None,
        facts: Sequence[Fact] = (),
        firing: str = "",
    ) -> None:
        EvaluationScope.__init__(self, state, locals, facts, firing)
        self.now = now
        self.events: list[ev.Event] = []
        self.recorded: dict[str, int] = {}
        self.consumed: set[str] = set()
        self.waits: list[str] = []
        self.cancels: list[str] = []
        self.terminal: ev.Terminal | None = None

    def record_fact(self, name: str, value: Json, *, allow_duplicate: bool = False) -> None:
        content = encode_canonical((name, value))
        if len(content) > MAX_PAYLOAD_BYTES:
            raise EvaluationError(f"this `{name}` is over the limit of {MAX_PAYLOAD_BYTES:,} bytes")
        key, state = compute_short_hash(content), self.state
        generation = self.recorded.get(key) or state.get_generation(key)
        if generation and not allow_duplicate:
            latest = build_fact_id(key, generation)
            if key in self.recorded or (latest in state.live_facts and latest not in self.consumed):
                return
        self.recorded[key] = generation + 1
        self.events.append(ev.FactRecorded(build_fact_id(key, generation + 1), name, value))

    def consume_fact(self, fact: Fact) -> None:
        if fact.live and fact.id not in self.consumed:
            self.consumed.add(fact.id)
            self.events.append(ev.FactConsumed(fact.id))
