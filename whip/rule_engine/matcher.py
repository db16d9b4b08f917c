"""Incremental rule matching: finds the next firing without rescanning all facts.

Each rule has a heap of candidate fact combinations, oldest first. A new fact adds the combinations in which it is
the newest. They are found through indexes and generated lazily, so a fact that is consumed at once costs little.
Indexes only narrow the search: the full guard is evaluated when a combination reaches the top of the heap. A
combination whose guard contains a query and is false is deferred until the queried facts change.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from heapq import heappop, heappush

from msgspec import Struct

from whip.history.fact_index import Fact, IndexSpec
from whip.history.ids import build_firing_id
from whip.history.run_state import RunState
from whip.language import ir
from whip.language.walk import walk_nodes
from whip.program import spec
from whip.rule_engine.expressions import (
    CompiledExpr,
    EvaluationError,
    EvaluationScope,
    compile_expr,
    compile_filter,
    compile_lookup,
)
from whip.rule_engine.query_planner import plan_lookup, split_conjuncts
from whip.schema.types import Json

type Combination = tuple[Fact, ...]
type _Entry = tuple[list[int], Combination, Iterator[Combination] | None]


class _JoinStep(Struct, frozen=True):
    position: int
    spec: IndexSpec
    probe: Callable[[EvaluationScope], Hashable]


class _Join(Struct, frozen=True):
    """A join plan that, given a new fact for one `when` clause of a rule, finds facts for the other clauses."""

    predicate: Callable[[Json], bool] | None
    steps: list[_JoinStep]
    in_order: bool  # Whether combinations are generated oldest first.


class RulePattern:
    """The `when` clauses of one rule, compiled on first use."""

    def __init__(self, rule: ir.Rule, agents: dict[str, spec.Agent]) -> None:
        self.rule = rule
        self.condition = rule.guard
        for agent in rule.available:
            has_capacity = _build_capacity_condition(agent, agents)
            self.condition = has_capacity if self.condition is None else ir.Binary("and", self.condition, has_capacity)

    @cached_property
    def guard(self) -> CompiledExpr | None:
        return None if self.condition is None else compile_expr(self.condition)

    @cached_property
    def has_query(self) -> bool:
        return any(isinstance(node, ir.Query) for node in walk_nodes(self.condition))

    @cached_property
    def preconditions(self) -> list[CompiledExpr]:
        """The `and` operands of the rule's guard that read no matched fact, and so are equal for all matches."""
        parts = split_conjuncts(self.condition)
        return [compile_expr(part) for part in parts if not any(isinstance(n, ir.Trigger) for n in walk_nodes(part))]

    @cached_property
    def joins(self) -> list[_Join]:
        return [self._plan_join(position) for position in range(len(self.rule.triggers))]

    def _plan_join(self, seed: int) -> _Join:
        unbound = [ir.Trigger(position) for position in range(len(self.rule.triggers)) if position != seed]
        predicate = compile_filter(plan_lookup(self.condition, ir.Trigger(seed), unbound).filters, ir.Trigger(seed))
        steps = []
        while unbound:
            lookups = {t: plan_lookup(self.condition, t, [other for other in unbound if other != t]) for t in unbound}
            chosen = next((trigger for trigger in unbound if lookups[trigger].keys), unbound[0])
            unbound.remove(chosen)
            name = self.rule.triggers[chosen.index]
            steps.append(_JoinStep(chosen.index, *compile_lookup(name, chosen, lookups[chosen])))
        positions = [step.position for step in steps]
        return _Join(predicate, steps, positions == sorted(positions))


def _build_capacity_condition(agent: ir.Expr, agents: dict[str, spec.Agent]) -> ir.Expr:
    row = ir.Row(-1)
    pending = ir.Binary("==", ir.Field(row, "status"), ir.Const("pending"))
    turns = ir.Binary("and", pending, ir.Binary("==", ir.Field(row, "target"), agent))
    capacity = ir.Index(ir.Const({name: declared.capacity for name, declared in agents.items()}), agent)
    return ir.Binary("<", ir.Query("count", "effects", "agent.tell", turns, row.depth), capacity)


class WorkflowPatterns:
    """A workflow's patterns in declaration order, with the (rule index, trigger position) pairs of each fact class."""

    def __init__(self, workflow: ir.Workflow) -> None:
        self.all = [RulePattern(rule, workflow.agents) for rule in workflow.rules]
        self.untriggered = [rule_index for rule_index, rule in enumerate(workflow.rules) if not rule.triggers]
        self.trigger_positions: dict[str, list[tuple[int, int]]] = {}
        for rule_index, rule in enumerate(workflow.rules):
            for position, name in enumerate(rule.triggers):
                self.trigger_positions.setdefault(name, []).append((rule_index, position))


class RuleMatch(Struct, frozen=True):
    rule: str
    firing: str
    facts: Combination
    error: str | None = None  # The guard's evaluation error. A match with an error fails the run.


class Matcher:
    def __init__(self, patterns: WorkflowPatterns, state: RunState) -> None:
        self._patterns = patterns
        self._state = state
        self._candidates: dict[int, list[_Entry]] = {}
        self._ready_heap: list[int] = []
        self._ready_set: set[int] = set()
        self._deferred: dict[str, tuple[int, Combination]] = {}
        for rule_index in patterns.untriggered:
            self._push_candidate(rule_index, ())
        for fact in state.live_facts.values():
            self.add_fact(fact)

    def add_fact(self, fact: Fact) -> None:
        """Add the combinations that contain `fact`. Call it after applying the commit that recorded `fact`."""
        for rule_index, position in self._patterns.trigger_positions.get(fact.name, ()):
            join = self._patterns.all[rule_index].joins[position]
            if join.predicate and not join.predicate(fact.value):
                continue
            if not join.steps:
                self._push_candidate(rule_index, (fact,))
                continue
            scope = EvaluationScope(self._state, facts=(bound := [fact] * (len(join.steps) + 1)))
            combinations = self._join_facts(scope, bound, position, join.steps)
            self._push_next(
                rule_index, combinations if join.in_order else iter(sorted(combinations, key=_get_sort_key))
            )

    def pop_match(self) -> RuleMatch | None:
        """Remove and return the next match, or None if no rule can fire."""
        while self._ready_heap:
            rule_index = self._ready_heap[0]
            pattern, candidates = self._patterns.all[rule_index], self._candidates[rule_index]
            if candidates and (not pattern.has_query or self._check_preconditions(rule_index, pattern)):
                while candidates:
                    _, facts, remaining = heappop(candidates)
                    if remaining:
                        self._push_next(rule_index, remaining)
                    if match := self._try_match(rule_index, pattern, facts):
                        return match
            self._ready_set.remove(heappop(self._ready_heap))
        return None

    def _try_match(self, rule_index: int, pattern: RulePattern, facts: Combination) -> RuleMatch | None:
        for fact in facts:
            if not fact.live:
                return None
        rule = pattern.rule.name
        firing = build_firing_id(rule, [fact.id for fact in facts])
        if firing in self._state.fired:
            return None
        if pattern.guard is None:
            return RuleMatch(rule, firing, facts)
        scope = EvaluationScope(self._state, facts=facts)
        if pattern.has_query:
            scope.watcher = _RequeueWatcher(self, firing)
        try:
            if pattern.guard(scope):
                return RuleMatch(rule, firing, facts)
        except EvaluationError as error:
            return RuleMatch(rule, firing, facts, error.message)
        if pattern.has_query:
            self._deferred[firing] = rule_index, facts
        return None

    def _check_preconditions(self, rule_index: int, pattern: RulePattern) -> bool:
        if not pattern.preconditions:
            return True
        scope = EvaluationScope(self._state)
        scope.watcher = _RequeueWatcher(self, rule_index)
        try:
            return all(precondition(scope) for precondition in pattern.preconditions)
        except EvaluationError:
            return True  # Evaluating the full guard raises the same error and reports it.

    def requeue_deferred(self, target: str | int) -> None:
        """Make a deferred match eligible again. `target` is a rule index, or the firing id of one fact combination."""
        if isinstance(target, int):
            self._mark_ready(target)
        elif target in self._deferred:
            self._push_candidate(*self._deferred.pop(target))

    def _join_facts(
        self, scope: EvaluationScope, bound: list[Fact], seed: int, steps: list[_JoinStep]
    ) -> Iterator[Combination]:
        step, newest = steps[0], bound[seed]
        # The new fact may fill several positions. Only the first is the seed, to avoid duplicate combinations.
        oldest_excluded = newest.order + (step.position > seed)
        outer = [bound[position] for position in set(range(len(bound))) - {later.position for later in steps}]
        for fact in self._state.get_index(step.spec).get_bucket(step.probe(scope)):
            if fact.order >= oldest_excluded or not all(earlier.live for earlier in outer):
                return
            bound[step.position] = fact
            if len(steps) == 1:
                yield tuple(bound)
            else:
                yield from self._join_facts(scope, bound, seed, steps[1:])

    def _push_next(self, rule_index: int, remaining: Iterator[Combination]) -> None:
        if facts := next(remaining, None):
            self._push_candidate(rule_index, facts, remaining)

    def _push_candidate(
        self, rule_index: int, facts: Combination, remaining: Iterator[Combination] | None = None
    ) -> None:
        heappush(self._candidates.setdefault(rule_index, []), (_get_sort_key(facts), facts, remaining))
        self._mark_ready(rule_index)

    def _mark_ready(self, rule_index: int) -> None:
        if rule_index not in self._ready_set:
            self._ready_set.add(rule_index)
            heappush(self._ready_heap, rule_index)


class _RequeueWatcher(Struct, frozen=True):
    """A watcher that requeues `target`. It compares by value, so repeated queries register it only once."""

    matcher: Matcher
    target: str | int

    def __call__(self) -> None:
        self.matcher.requeue_deferred(self.target)


def _get_sort_key(facts: Combination) -> list[int]:
    return [fact.order for fact in facts]
