"""Starts `suppose` and `settle`, shows their progress, and compares two versions."""

from contextlib import suppress

from msgspec import Struct

from whip.api.reports import ReportService
from whip.errors import WhipError
from whip.experiments.settle import Settlement
from whip.loader.program_loader import split_program_name
from whip.report.html.renderer import COMPONENT_SCRIPTS, build_context, list_scripts
from whip.report.terminal.settle import format_settlement
from whip.report.terminal.suppose import format_suppose_warnings, format_supposition
from whip.web.context import AppContext
from whip.web.jobs import ExperimentForm, Job
from whip.web.routing import NoParameters, Page, create_action_route, create_page_route


class ComparisonQuery(Struct, frozen=True):
    program: str = ""
    model: str = ""
    baseline: str = ""


class Choices(Struct, frozen=True):
    """The programs and gauges that the experiment form offers. The first of each is the default."""

    programs: list[str]
    gauges: list[str]
    has_pins: bool


def list_choices(context: AppContext) -> Choices:
    workspace = context.services.workspace
    choices = Choices([], [], bool(workspace.pins.list_names()))
    paths = [workspace.settings.program] if workspace.settings.program else []
    with suppress(WhipError):
        paths += [workspace.find_file(name).absolute() for name in context.project.check(workspace.root).files]
    choices.programs.extend(dict.fromkeys(map(workspace.loader.get_relative_path, paths)))
    if workflow := split_program_name(workspace.settings.program)[1]:
        choices.programs[0] += f":{workflow}"
    with suppress(WhipError):
        choices.gauges.extend(workspace.inspect_program(next(iter(choices.programs), None)).workflow.gauges)
    return choices


def show_experiments(context: AppContext, _: NoParameters) -> Page:
    job = context.jobs.job
    return Page("experiments", {"job": job, "lines": format_result(job), "choices": list_choices(context)})


def show_progress(context: AppContext, _: NoParameters) -> Page:
    return Page("progress", {"job": context.jobs.job})


def format_result(job: Job | None) -> list[str]:
    """Return the lines that the CLI prints for the result of `job`."""
    if job is None or (result := job.result) is None:
        return []
    notes = [*result.notes, *filter(None, [result.paused])]
    if isinstance(result, Settlement):
        return [*format_settlement(result), *notes, *filter(None, [result.outage])]
    return [*format_supposition(result, one_by_one=False), *format_suppose_warnings(result), *notes]


def start_experiment(context: AppContext, form: ExperimentForm) -> str:
    context.jobs.start_job(form)
    return context.build_url("/experiments")


def stop_experiment(context: AppContext, _: NoParameters) -> str:
    context.jobs.stop_job()
    return context.build_url("/experiments")


def show_comparison(context: AppContext, query: ComparisonQuery) -> Page:
    reports: ReportService = context.services.get_owner(ReportService.build_stored_report)
    report = context.services.runtime.run_sync(
        lambda: reports.build_stored_report(
            query.program or None, None, query.model.split(), baseline=query.baseline, live=False
        )
    )
    variables = build_context(report) | {"query": query, "choices": list_choices(context)}
    return Page("comparison", variables, list_scripts(report) or COMPONENT_SCRIPTS)


ROUTES = [
    create_page_route("/experiments", NoParameters, show_experiments),
    create_page_route("/experiments/progress", NoParameters, show_progress),
    create_page_route("/comparison", ComparisonQuery, show_comparison),
    create_action_route("/experiments/start", ExperimentForm, start_experiment),
    create_action_route("/experiments/stop", NoParameters, stop_experiment),
]
