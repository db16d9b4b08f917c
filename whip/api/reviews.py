"""Records human verdicts, and compares a judge with them."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import ProgramPath, Progress, require_positive
from whip.api.experiments import SETTLE_CONCURRENCY
from whip.api.redaction import create_pin_screen
from whip.api.resources import Runtime
from whip.api.run_queries import RunQueryService
from whip.api.workspace import Workspace
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.experiments.agreement import Agreement
    from whip.experiments.reviews import Review, ReviewCase
    from whip.history.run_tree import RunTree
    from whip.loader.program_loader import LoadedProgram
    from whip.store.tables.runs import RunRow


class ReviewService(Struct, frozen=True):
    workspace: Workspace
    runtime: Runtime
    queries: RunQueryService

    def get_review_case(self, run: str) -> ReviewCase:
        """Return the input and output of `run`, which a verdict is bound to, without any judge's reading."""
        from whip.experiments.reviews import ReviewCase

        return ReviewCase.from_run_tree(self._read_run(run)[1])

    def record_review(
        self, gauge: str, run: str, *, passed: bool, reason: str = "", reviewer: str | None = None, replace: bool = True
    ) -> Review:
        """Record a person's verdict on the output of `run`, replacing the same reviewer's earlier one.

        `reviewer` defaults to git's `user.name`, or else the login name. If `replace` is false, an earlier verdict by
        that reviewer is an error.
        """
        from datetime import UTC, datetime

        from whip.experiments.reviews import Review, ReviewRepository, hash_output

        if not isinstance(passed, bool):
            raise WhipError(f"`passed` must be True or False, not {passed!r}")
        row, run_tree = self._read_run(run)
        source = self.runtime.context.get_source(row.edition)
        _require_gauge(self.workspace.inspect_program(source.path, source.root, source.swaps), gauge)
        pins = self.workspace.pins
        pin = pins.load_pin(row.scenario) if row.scenario and pins.has_pin(row.scenario) else None
        if reason:
            screen = create_pin_screen(self.workspace, self.runtime)
            reason = screen.screen_reason(reason, pin.recording if pin else None)
        review = Review(
            gauge=gauge,
            output=hash_output(run_tree),
            passed=passed,
            reason=reason,
            reviewer=self._get_reviewer(reviewer),
            made_at=datetime.now(UTC).replace(microsecond=0),
            run=row.id,
            scenario=row.scenario,
            input_hash=pin.recording.input_hash if pin else row.input_hash,
        )
        repository = ReviewRepository(pins.directory)
        with pins.lock_pins():
            earlier = [] if replace else repository.load_reviews(gauge, review.output).get(review.output, [])
            if any(other.reviewer == review.reviewer for other in earlier):
                raise WhipError(f"nothing was saved: {review.reviewer} has already reviewed the output of {row.id}")
            repository.save_review(review)
        return review

    def withdraw_review(self, gauge: str, run: str, *, reviewer: str | None = None) -> Review:
        """Delete and return the verdict of `reviewer` (default: as for `review`) on the output of `run`."""
        from whip.experiments.reviews import ReviewRepository, hash_output

        row, run_tree = self._read_run(run)
        repository, output = ReviewRepository(self.workspace.pins.directory), hash_output(run_tree)
        reviews = {review.reviewer: review for review in repository.load_reviews(gauge, output).get(output, ())}
        name = self._get_reviewer(reviewer)
        if name not in reviews or reviews[name].gauge != gauge:
            hint = f"it was reviewed by {', '.join(reviews)}: pass --reviewer NAME" if reviews else None
            raise WhipError(f"{name} has no verdict on the output of {row.id} for `{gauge}`", hint)
        repository.remove_review(reviews[name])
        return reviews[name]

    async def measure_agreement(
        self,
        gauge: str,
        *,
        program: ProgramPath = None,
        root: str | None = None,
        concurrency: int = SETTLE_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        progress: Progress | None = None,
    ) -> Agreement:
        """Compare the current judge of `gauge` with the human verdicts. An edited judge scores the same outputs."""
        from whip.effects.budget import Budget
        from whip.experiments.agreement import AgreementCheck
        from whip.experiments.case_runner import CaseRunner

        require_positive("concurrency", concurrency)
        pins, budget = self.workspace.pins, Budget(max_calls, max_spend)
        loaded, headers = self.workspace.load_program_for_pins(pins.load_headers(), program, root, None, [])
        _require_gauge(loaded, gauge)
        async with CaseRunner(self.runtime.manager, loaded, pins, gauges=[gauge], budget=budget) as runner:
            return await AgreementCheck(runner, gauge, headers).compare_verdicts(concurrency, progress)

    def _read_run(self, run: str) -> tuple[RunRow, RunTree]:
        row = self.queries.find_run(run)
        if row.root:
            raise WhipError(f"{row.id} is a child run, and gauges score whole runs", f"review {row.root}")
        if row.status not in ("completed", "failed", "cancelled", "waiting"):
            raise WhipError(f"{row.id} is {row.status}, so it has no output to review")
        return row, self.queries.read_run_tree(row)

    def _get_reviewer(self, reviewer: str | None) -> str:
        from whip.receipts.git import get_configured_user_name
        from whip.runtime.messaging.resolution import get_user_name

        if reviewer is not None and not (reviewer.strip() and reviewer.isprintable()):
            raise WhipError(f"`reviewer` must be a name on one line, not {reviewer!r}")
        return (reviewer or get_configured_user_name(self.workspace.root) or get_user_name()).strip()


def _require_gauge(loaded: LoadedProgram, gauge: str) -> None:
    from whip.scoring.gauge_set import build_unknown_gauge_error

    if gauge not in loaded.workflow.gauges:
        raise build_unknown_gauge_error(gauge, loaded.workflow)
