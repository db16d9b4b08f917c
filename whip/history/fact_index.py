"""Incrementally maintained indexes of live facts, with change notification per key."""

from collections.abc import Callable, Hashable, Iterator

from msgspec import Struct

from whip.schema.types import Json

type Watcher = Callable[[], None]


class Fact(Struct, gc=False):
    id: str
    name: str
    value: Json
    order: int  # Older facts have lower numbers.
    live: bool = True


class IndexSpec(Struct, frozen=True, eq=False):
    """An index over the facts of class `name` that satisfy `predicate`, grouped by `key`."""

    name: str
    predicate: Callable[[Json], bool] | None = None
    key: Callable[[Json], Hashable] | None = None


class Bucket:
    """Facts with one key, oldest first.

    Consumed facts are removed lazily, and compaction replaces the list instead of mutating it, so a partly
    consumed iterator stays valid while facts are added and removed.
    """

    __slots__ = ("facts", "first_live_index", "size")

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self.first_live_index = 0
        self.size = 0

    def __iter__(self) -> Iterator[Fact]:
        facts = self.facts
        while self.first_live_index < len(facts) and not facts[self.first_live_index].live:
            self.first_live_index += 1
        for position in range(self.first_live_index, len(facts)):
            if facts[position].live:
                yield facts[position]

    def record_removal(self) -> None:
        self.size -= 1
        if len(self.facts) > 2 * self.size + 8:
            self.facts = [fact for fact in self.facts if fact.live]
            self.first_live_index = 0


_NO_FACTS = Bucket()


class FactIndex:
    __slots__ = ("_buckets", "_on_change", "_on_emptiness", "_spec")

    def __init__(self, spec: IndexSpec) -> None:
        self._spec = spec
        self._buckets: dict[Hashable, Bucket] = {}
        self._on_change: dict[Hashable, dict[Watcher, None]] = {}
        self._on_emptiness: dict[Hashable, dict[Watcher, None]] = {}

    def get_bucket(self, key: Hashable) -> Bucket:
        return self._buckets.get(key, _NO_FACTS)

    def watch_key(self, key: Hashable, watcher: Watcher, *, emptiness_only: bool) -> None:
        """Call `watcher` once, when the facts under `key` next change."""
        (self._on_emptiness if emptiness_only else self._on_change).setdefault(key, {})[watcher] = None

    def update_fact(self, fact: Fact) -> None:
        """Add `fact` if it is live, otherwise remove it, and notify the watchers of its key."""
        spec = self._spec
        if spec.predicate and not spec.predicate(fact.value):
            return
        key = spec.key(fact.value) if spec.key else None
        if fact.live:
            bucket = self._buckets.get(key) or self._buckets.setdefault(key, Bucket())
            bucket.facts.append(fact)
            bucket.size += 1
            emptiness_changed = bucket.size == 1
        else:
            bucket = self._buckets[key]
            bucket.record_removal()
            if emptiness_changed := bucket.size == 0:
                del self._buckets[key]
        for watcher in self._on_change.pop(key, ()):
            watcher()
        if emptiness_changed:
            for watcher in self._on_emptiness.pop(key, ()):
                watcher()
