"""Scores each live run when it suspends or finishes, and builds the statements that store its readings."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import lru_cache

import msgspec
from msgspec import structs

from whip.effects.budget import Budget
from whip.history.run_tree import RunTree
from whip.loader.program_loader import LoadedProgram
from whip.runtime.context import RuntimeContext
from whip.runtime.run_manager import RunManager
from whip.scoring.builtin_gauges import measure_run
from whip.scoring.gauge_set import GaugeSet, find_free_gauges
from whip.scoring.judge_input import JudgeInput, is_unfinished
from whip.scoring.readings import Reading, encode_text
from whip.store.backends.base import Statement
from whip.store.log import Write
from whip.store.tables import evidence as tables

type OnFail = Callable[[GaugeSet, str, RunTree, Reading], Sequence[Statement]]
"""Returns additional statements to store in the same transaction as a gauge's failed reading."""

known_label: ContextVar[str] = ContextVar("whip_known_label", default="")
"""The JSON label that was supplied with the input of the current task's run."""

WAITING_SUFFIX = " waiting"
"""The suffix of the gauge set stamp of a run that was scored before it ended."""
_UNMEASURED = (None, None, None, None, 0)
_MAX_BUFFERED_RUNS = 200
_FLUSH_DELAY_SECONDS = 1.0


class LiveScorer:
    def __init__(self, context: RuntimeContext, on_fail: OnFail) -> None:
        self.context = context
        self.get_gauge_set = lru_cache(maxsize=32)(self._build_free_gauge_set)
        """Returns the gauges of a program that score its live runs automatically."""
        self._on_fail = on_fail
        self._buffer: deque[list[Statement]] = deque()

    def _build_free_gauge_set(self, loaded: LoadedProgram) -> GaugeSet:
        return GaugeSet(loaded, self.context.dispatcher, find_free_gauges(loaded.workflow))

    async def score_stopped_run(self, manager: RunManager, loaded: LoadedProgram, tree: RunTree) -> None:
        if tree.state.status == "cancelled":  # A cancellation is no evidence about the program.
            return
        gauge_set, label = self.get_gauge_set(loaded), known_label.get()
        if tree.state.signals and gauge_set.label_readers and not label:  # It may have been labelled while it waited.
            label = (await manager.writer.call_store(tables.get_live_labels, manager.store.db, [tree.run])).get(
                tree.run, ""
            )
        replaces = gauge_set.gauges if loaded.workflow.service else ()
        statements = await self.score_run(gauge_set, tree, label, replaces=replaces)
        if not gauge_set.is_pure or loaded.workflow.service or not tree.state.end:
            manager.writer.enqueue_statements(*statements)
            return
        # Buffered, because a disk sync per run is slow and a score lost in a crash can be recomputed.
        self._buffer.append(statements)
        if len(self._buffer) >= _MAX_BUFFERED_RUNS:
            self.enqueue_buffered(manager)
        elif len(self._buffer) == 1:
            asyncio.get_running_loop().call_later(_FLUSH_DELAY_SECONDS, self.enqueue_buffered, manager)

    def enqueue_buffered(self, manager: RunManager) -> None:
        if statements := self._drain_buffer():
            manager.writer.enqueue_statements(*statements)

    def write_buffered(self) -> None:
        if statements := self._drain_buffer():
            self.context.store.log.write_batch([Write(statements=statements)])

    def _drain_buffer(self) -> list[Statement]:
        statements: list[Statement] = []
        try:
            while True:  # Another thread may be draining concurrently.
                statements += self._buffer.popleft()
        except IndexError:
            return sorted(statements, key=lambda statement: statement[0])  # Equal SQL texts are sent as one batch.

    async def score_run(
        self,
        gauge_set: GaugeSet,
        tree: RunTree,
        label: str = "",
        known: dict[str, Reading] | None = None,
        replaces: Iterable[str] = (),
    ) -> list[Statement]:
        """Score a run and return the statements that store the result.

        `label` is JSON, `known` holds readings to reuse, and the readings of the gauges in `replaces` are deleted.
        """
        stamp = gauge_set.id if tree.state.end else gauge_set.id + WAITING_SUFFIX
        statements = [tables.drop_live_reading(tree.run, gauge) for gauge in replaces]
        if is_unfinished(tree.state, gauge_set.loaded.workflow):
            return [*statements, tables.save_live_run(tree.run, stamp, _UNMEASURED, label)]
        await self.score_gauges(gauge_set, tree, label, known or {}, lambda *added: statements.extend(added))
        metrics = measure_run(tree)
        measures = (metrics.latency, metrics.tokens, metrics.spend, metrics.cache_hit, int(metrics.fixture))
        return [*statements, tables.save_live_run(tree.run, stamp, measures, label)]

    async def score_gauges(
        self,
        gauge_set: GaugeSet,
        tree: RunTree,
        label: str,
        known: dict[str, Reading],
        save: Callable[..., None],
        budget: Budget | None = None,
    ) -> None:
        """Score the gauges not in `known` and pass each reading's statements to `save`. Raises `Paused` at a cap."""

        def save_reading(gauge: str, reading: Reading) -> None:
            if reading.status != "skipped":
                encoded = encode_text(structs.replace(reading, reason="") if reading.reason else reading)
                fails = reading.counts and gauge_set.scales[gauge].is_passing(reading) is False
                extra_statements = self._on_fail(gauge_set, gauge, tree, reading) if fails else ()
                statement = tables.save_live_reading(tree.run, gauge, gauge_set.ids[gauge], encoded, reading.reason)
                save(statement, *extra_statements)

        if len(known) < len(gauge_set.gauges):
            judge_input = JudgeInput(tree, msgspec.json.decode(label) if label else None)
            await gauge_set.score_run(judge_input, measure_run(tree), known, budget, save_reading)
