"""The view of a run that judges and reports use, for live runs, recordings and regenerations alike."""

from collections.abc import Iterator

from msgspec import Struct

from whip.history.run_state import Effect, RunState
from whip.schema.types import Json

_BYTES_PER_EVENT = 200


class RunTree(Struct):
    """A run's state and its child runs, keyed by the id of the invoking effect."""

    run: str
    state: RunState
    children: dict[str, RunTree] = {}

    def estimate_bytes(self) -> int:
        """Return roughly how much memory the states of this run and its descendants take."""
        states = [run.state for run in self.list_runs()]
        content_bytes = sum(state.deduplicator.stored_bytes for state in states if state.deduplicator)
        return 2 * content_bytes + _BYTES_PER_EVENT * sum(state.seq for state in states)

    def list_runs(self) -> list[RunTree]:
        runs = [self]
        for child in self.children.values():
            runs += child.list_runs()
        return runs

    def iter_effects(self) -> Iterator[Effect]:
        """Yield the effects of this run and of its descendants."""
        for run in self.list_runs():
            yield from run.state.effects.values()

    def list_metered_effects(self) -> list[Effect]:
        """Return the model calls, and other effects that reported usage, of this run and its descendants."""
        return [run.state.effects[key] for run in self.list_runs() for key in run.state.metered]

    def list_facts(self) -> list[dict[str, Json]]:
        """Return all facts that this run recorded, oldest first."""
        return [{"name": fact.name, "key": fact.id, "value": fact.value} for fact in self.state.facts.values()]

    def has_fired(self, rule: str) -> bool:
        return rule in self.state.firings_by_rule

    @property
    def latency_ms(self) -> float:
        return ((self.state.ended_at or self.state.now) - self.state.started_at) / 1000

    @property
    def reads(self) -> dict[str, str]:
        """Hashes of the project files that effects in the tree read, by relative path."""
        return {path: digest for run in self.list_runs() for path, digest in run.state.reads.items()}
