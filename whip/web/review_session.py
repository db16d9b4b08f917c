"""An audit in progress. The verdicts are in the review files; only the cap and the undo stack are in memory."""

import threading

from msgspec import Struct, structs

from whip.api.project import Project
from whip.errors import WhipError
from whip.experiments.settle import Settlement
from whip.web.jobs import ExperimentForm, JobRunner

_JOB_WAIT_SECONDS = 3.0
"""An audit that needs no new case ends within this time, so the next page has a case and no progress bar."""


class GivenVerdict(Struct, frozen=True):
    scenario: str
    run: str
    passed: bool


class ReviewSession:
    def __init__(self, project: Project) -> None:
        self.jobs = JobRunner(project.root)
        self.verdicts: list[GivenVerdict] = []
        """The undo stack, oldest first."""
        self._project = project
        self._lock = threading.Lock()

    def start_audit(self, form: ExperimentForm) -> None:
        with self._lock:
            self.jobs.start_job(structs.replace(form, command="settle", audit=True))
            self.verdicts.clear()
            self.jobs.wait_for_job(_JOB_WAIT_SECONDS)

    def record_verdict(self, gauge: str, run: str, *, passed: bool, reason: str) -> None:
        """Record the verdict on `run`, which must be pending for `gauge`, and continue the audit."""
        with self._lock:
            form, result = self._get_finished_audit()
            pending = next((review for review in result.pending_reviews if review.run == run), None)
            if pending is None or gauge != result.gauge:
                raise WhipError("nothing was saved: this case is not waiting for a verdict", "reload the page")
            try:
                self._project.review(gauge, run, passed=passed, reason=reason, replace=False)
                self.verdicts.append(GivenVerdict(pending.scenario, run, passed))
            finally:  # If `whip review` has recorded a verdict meanwhile, the queue is out of date too.
                self._continue_audit(form, result)

    def undo_verdict(self, run: str) -> None:
        """Withdraw the last verdict, which must be the one on `run`, and continue the audit."""
        with self._lock:
            form, result = self._get_finished_audit()
            if not self.verdicts or self.verdicts[-1].run != run:
                raise WhipError("nothing was undone: this is not the last verdict", "reload the page")
            self._project.undo_review(result.gauge, self.verdicts.pop().run)
            self._continue_audit(form, result)

    def _get_finished_audit(self) -> tuple[ExperimentForm, Settlement]:
        job = self.jobs.job
        if job is None or job.is_running or not isinstance(job.result, Settlement):
            raise WhipError("nothing was saved: the audit is drawing cases, or has stopped", "reload the page")
        return job.form, job.result

    def _continue_audit(self, form: ExperimentForm, result: Settlement) -> None:
        """Restart the `settle` job of `form`, with its spend and call limits reduced by what `result` has used."""
        max_spend = None if form.max_spend is None else max(0.0, form.max_spend - result.spend)
        max_calls = None if form.max_calls is None else max(0, form.max_calls - result.model_calls)
        self.jobs.start_job(structs.replace(form, max_spend=max_spend, max_calls=max_calls))
        self.jobs.wait_for_job(_JOB_WAIT_SECONDS)
