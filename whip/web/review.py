"""The audit queue, which shows one case at a time."""

from msgspec import Struct

from whip.errors import WhipError
from whip.experiments.case_runner import CaseRunner
from whip.experiments.settle import Settlement
from whip.web.context import AppContext
from whip.web.experiments import format_result, list_choices
from whip.web.jobs import ExperimentForm, Job
from whip.web.review_session import GivenVerdict
from whip.web.routing import NoParameters, Page, create_action_route, create_page_route


class ReviewQuery(Struct, frozen=True):
    setup: bool = False
    """Whether to show the form that starts an audit, although there is a queue."""


class VerdictForm(Struct, frozen=True):
    gauge: str
    run: str
    passed: bool
    reason: str = ""


class UndoForm(Struct, frozen=True):
    run: str


class JudgeVerdict(Struct, frozen=True):
    passed: bool
    reason: str


def show_review(context: AppContext, query: ReviewQuery) -> Page:
    job = context.review.jobs.job
    error = job.error if job else None
    if job and not (job.is_running or query.setup) and isinstance(job.result, Settlement):
        try:
            return _build_queue_page(context, job, job.result)
        except WhipError as stale_error:  # A pin or the program has changed since the queue was drawn.
            error = stale_error
    return Page("review_setup", {"job": job, "error": error, "choices": list_choices(context)})


def _build_queue_page(context: AppContext, job: Job, result: Settlement) -> Page:
    pending, verdicts = next(iter(result.pending_reviews), None), context.review.verdicts[-1:]
    variables = {
        "form": job.form,
        "settled": result,
        "lines": format_result(job),
        "pending": pending,
        "case": pending and context.project.review_case(pending.run),
        "expected": pending and context.services.workspace.pins.load_headers([pending.scenario])[0].expected,
        "last": verdicts[0] if verdicts else None,
        "judge": _read_judge_verdict(context, job.form, verdicts[0]) if verdicts else None,
    }
    return Page("review", variables)


def _read_judge_verdict(context: AppContext, form: ExperimentForm, given: GivenVerdict) -> JudgeVerdict | None:
    """Return the judge's stored verdict on the run of the human verdict `given`, or None if the judge has changed."""
    workspace, runtime = context.services.workspace, context.services.runtime
    headers = workspace.pins.load_headers([given.scenario])
    loaded = workspace.inspect_program_for_pins(headers, form.program or None, None, form.model.split())

    async def read_reading() -> JudgeVerdict | None:
        async with CaseRunner(runtime.manager, loaded, workspace.pins, gauges=[form.gauge], dry_run=True) as runner:
            await runner.scorer.preload_readings([given.run])
            reading = runner.scorer.get_stored_readings(given.run, headers[0]).get(form.gauge)
            scale = runner.gauge_set.scales[form.gauge]
            return JudgeVerdict(bool(scale.is_passing(reading)), reading.reason) if reading else None

    return runtime.run_sync(read_reading)


def show_progress(context: AppContext, _: NoParameters) -> Page:
    return Page("progress", {"job": context.review.jobs.job})


def start_audit(context: AppContext, form: ExperimentForm) -> str:
    context.review.start_audit(form)
    return context.build_url("/review")


def stop_audit(context: AppContext, _: NoParameters) -> str:
    context.review.jobs.stop_job()
    return context.build_url("/review")


def record_verdict(context: AppContext, form: VerdictForm) -> str:
    context.review.record_verdict(form.gauge, form.run, passed=form.passed, reason=form.reason)
    return context.build_url("/review")


def undo_verdict(context: AppContext, form: UndoForm) -> str:
    context.review.undo_verdict(form.run)
    return context.build_url("/review")


ROUTES = [
    create_page_route("/review", ReviewQuery, show_review),
    create_page_route("/review/progress", NoParameters, show_progress),
    create_action_route("/review/start", ExperimentForm, start_audit),
    create_action_route("/review/stop", NoParameters, stop_audit),
    create_action_route("/review/verdict", VerdictForm, record_verdict),
    create_action_route("/review/undo", UndoForm, undo_verdict),
]
