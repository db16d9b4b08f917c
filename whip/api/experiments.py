"""Evaluates a program on pins: `suppose` and `settle`."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    ModelSwaps,
    ProgramPath,
    Progress,
    require_positive,
    to_tuple,
)
from whip.api.resources import Runtime
from whip.api.workspace import Workspace
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.experiments.settle import Settlement
    from whip.experiments.suppose import Supposition
    from whip.gate.model_comparison import ModelComparison
    from whip.loader.program_loader import LoadedProgram
    from whip.pins.model import PinHeader

SUPPOSE_CONCURRENCY = 64
SETTLE_CONCURRENCY = 8
"""Lower than for `suppose`, because cases in progress when a bar is refuted are wasted cost."""


class ExperimentService(Struct, frozen=True):
    workspace: Workspace
    runtime: Runtime

    async def suppose_pins(
        self,
        names: str | Iterable[str] | None = None,
        *,
        all: bool = False,
        tag: str | Sequence[str] | None = None,
        program: ProgramPath = None,
        root: str | None = None,
        model: ModelSwaps = None,
        from_start: bool = False,
        again: bool = False,
        concurrency: int = SUPPOSE_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        dry_run: bool = False,
        cluster: str | None = None,
        progress: Progress | None = None,
    ) -> Supposition:
        """Regenerate the pins in `names`, those with `tag`, or `all` unsealed ones, and compare with the recordings."""
        from whip.distributed.context import use_cluster
        from whip.effects.budget import Budget
        from whip.experiments.case_runner import CaseRunner
        from whip.experiments.suppose import run_supposition

        require_positive("concurrency", concurrency)
        budget = Budget(max_calls, max_spend)
        loaded, headers, notes = self._select_pins(to_tuple(names), to_tuple(tag), all, program, root, model)
        runner = CaseRunner(
            self.runtime.manager, loaded, self.workspace.pins, budget=budget, again=again, dry_run=dry_run
        )
        async with runner, use_cluster(None if dry_run else cluster):
            result = await run_supposition(
                runner, headers, from_start=from_start, concurrency=concurrency, progress=progress
            )
        result.notes = notes
        return result

    async def compare_models(
        self,
        models: Sequence[str],
        names: str | Iterable[str] | None = None,
        *,
        all: bool = False,
        tag: str | Sequence[str] | None = None,
        program: ProgramPath = None,
        root: str | None = None,
        again: bool = False,
        concurrency: int = SUPPOSE_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        dry_run: bool = False,
        cluster: str | None = None,
        progress: Progress | None = None,
    ) -> ModelComparison:
        """Regenerate the pins (default: all unsealed ones) under each of `models`, and pair each with the first."""
        from whip.distributed.context import use_cluster
        from whip.effects.budget import Budget
        from whip.gate.model_comparison import compare_models

        require_positive("concurrency", concurrency)
        budget, model_names, pin_names, tags = (
            Budget(max_calls, max_spend),
            to_tuple(models),
            to_tuple(names),
            to_tuple(tag),
        )
        if len(model_names) < 2:
            raise WhipError(f"expected at least two models; got {[*model_names]}", "pass --compare-models A,B")
        if repeated := [name for name in model_names if model_names.count(name) > 1]:
            raise WhipError(f"the model `{repeated[0]}` is listed twice")
        first, headers, notes = self._select_pins(
            pin_names, tags, all or not (pin_names or tags), program, root, model_names[0]
        )
        if not (first.require_models() or first.imported_libraries):
            raise WhipError(f"`{first.workflow.name}` makes no model call, so there are no models to compare")
        programs = {
            name: self.workspace.load_program(first.source.path, first.source.root, name) for name in model_names
        }
        for loaded in () if dry_run else programs.values():
            self.runtime.context.dispatcher.check_ready(loaded, budget)
        async with use_cluster(None if dry_run else cluster):
            result = await compare_models(
                self.runtime.manager,
                programs,
                self.workspace.pins,
                headers,
                budget,
                again=again,
                dry_run=dry_run,
                concurrency=concurrency,
                progress=progress,
            )
        result.notes = notes
        return result

    def _select_pins(
        self,
        names: Sequence[str],
        tags: Sequence[str],
        all: bool,
        program: ProgramPath,
        root: str | None,
        model: ModelSwaps,
    ) -> tuple[LoadedProgram, list[PinHeader], list[str]]:
        """Return the program, its pins that `names`, `tags` or `all` select, and notes on the excluded ones."""
        from whip.experiments.selection import select_suppose_pins

        if bool(names) + bool(tags) + all != 1:
            message = f"expected exactly one of pin names, --all and --tag; got names={[*names]}, {all=}, tag={[*tags]}"
            raise WhipError(message, "pass pin names, --all or --tag TAG")
        headers, notes = select_suppose_pins(self.workspace.pins.load_headers(names or None), tags, by_name=bool(names))
        loaded, headers = self.workspace.load_program_for_pins(
            headers, program, root, model, notes, keep_all=bool(names)
        )
        if not headers:
            raise WhipError(f"no pin is of the workflow `{loaded.workflow.name}`", "`whip pins` lists them")
        return loaded, headers, notes

    async def settle_gauge(
        self,
        gauge: str,
        *,
        program: ProgramPath = None,
        root: str | None = None,
        model: ModelSwaps = None,
        alpha: float = 0.05,
        sealed: bool = False,
        audit: bool = False,
        again: bool = False,
        concurrency: int = SETTLE_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        dry_run: bool = False,
        cluster: str | None = None,
        progress: Progress | None = None,
    ) -> Settlement:
        """Sample the unsealed pins, or the `sealed` ones, until the bar of `gauge` is certified or refuted.

        After a cap or an outage the verdict is undetermined, with `paused` or `outage` set; call again to resume.
        With `audit`, human verdicts decide. Pass each of `pending_reviews` to `review`, then call again.
        """
        from whip.distributed.context import use_cluster
        from whip.effects.budget import Budget
        from whip.experiments.audit import AuditedTest
        from whip.experiments.case_runner import CaseRunner
        from whip.experiments.definitions import find_tool_changes
        from whip.experiments.sample_order import SampleOrder
        from whip.experiments.selection import select_settle_pins
        from whip.experiments.settle import SequentialTest, get_bar
        from whip.experiments.spot_check import check_settlement, format_stale_note
        from whip.runtime.clock import get_time_micros
        from whip.stats.betting import check_alpha

        check_alpha(alpha)
        require_positive("concurrency", concurrency)
        budget, notes = Budget(max_calls, max_spend), list[str]()
        loaded, workflow_headers = self.workspace.load_program_for_pins(
            self.workspace.pins.load_headers(), program, root, model, notes
        )
        get_bar(loaded.workflow, gauge)
        headers = select_settle_pins(workflow_headers, sealed)
        if excluded_count := len(workflow_headers) - len(headers):
            notes.append(f"left out {excluded_count:,} " + ("not in the holdout" if sealed else "sealed, for --sealed"))

        async def run_attempt(*, is_new: bool) -> tuple[Settlement, str | None]:
            """Return the result of the current or a new attempt, and the reason if its evidence is stale."""
            manager, pins, started_at = self.runtime.manager, self.workspace.pins, get_time_micros()
            runner = CaseRunner(manager, loaded, pins, gauges=[gauge], budget=budget, again=is_new, dry_run=dry_run)
            async with runner:
                order = await self.runtime.writer.call_store(
                    SampleOrder, runner, gauge, headers, sealed=sealed, audited=audit
                )
                sequential_test = (AuditedTest if audit else SequentialTest)(runner, order, alpha)
                if dry_run:
                    return await sequential_test.estimate_cost(), None
                result = await sequential_test.run_samples(concurrency, progress)
                return result, None if is_new else await check_settlement(runner, result, started_at)

        async with use_cluster(None if dry_run else cluster):
            result, stale_reason = await run_attempt(is_new=again)
            if stale_reason:
                notes.append(format_stale_note(stale_reason))
                result, _ = await run_attempt(is_new=True)
        changes = await self.runtime.writer.call_store(find_tool_changes, self.runtime.context.store, loaded, headers)
        result.notes, result.unexercised = notes, tuple(changes.changed)
        return result
