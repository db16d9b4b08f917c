"""The list of runs and the page of one run, where it is labelled and pinned."""

import re
from math import fsum

from msgspec import Struct

from whip.api.run_queries import STATUSES
from whip.errors import WhipError
from whip.report.html.view_model import MAX_TEXT_LENGTH
from whip.report.timeline import build_timeline, read_stored_log
from whip.runtime.views import RunSummary
from whip.web.context import AppContext
from whip.web.routing import PAGE_SIZE, Page, create_action_route, create_page_route, parse_json, parse_tags
from whip.web.run_view import build_run_data


class RunListQuery(Struct, frozen=True):
    search: str = ""
    where: str = ""
    status: str = ""
    since: str = ""
    failing: str = ""
    before: str = ""


class RunQuery(Struct, frozen=True):
    id: str
    saved: bool = False


class LabelForm(Struct, frozen=True):
    run: str
    previous: str
    expected: str = ""


class PinForm(Struct, frozen=True):
    run: str
    name: str
    mark_number: int = 0
    """The 1-based index into the marks that the run reached, or 0 to pin only the input."""
    tags: str = ""
    critical: bool = False


def show_runs(context: AppContext, query: RunListQuery) -> Page:
    runs, error = list[RunSummary](), None
    try:
        runs = context.project.runs(
            contains=_split_search(query.search),
            where=query.where or None,
            status=query.status or (),
            since=query.since or None,
            failing=query.failing or None,
            before=query.before or None,
            limit=PAGE_SIZE + 1,
        )
    except WhipError as filter_error:
        error = filter_error
    variables = {
        "query": query,
        "error": error,
        "statuses": STATUSES,
        "runs": runs[:PAGE_SIZE],
        "has_more": len(runs) > PAGE_SIZE,
        "labels": context.queries.read_labels([run.id for run in runs]) if runs else {},
    }
    return Page("runs", variables)


def _split_search(text: str) -> list[str]:
    """Return the words and the double-quoted phrases of `text`."""
    return [term for phrase, word in re.findall(r'"([^"]*)"|([^\s"]+)', text) if (term := phrase.strip() or word)]


def show_run(context: AppContext, query: RunQuery) -> Page:
    run = context.project.status(query.id)
    pin = context.services.workspace.pins.load_pin(run.scenario) if run.scenario else None
    timeline = build_timeline(read_stored_log(context.services.store.log, run.id, pin), max_length=MAX_TEXT_LENGTH)
    model_calls = [effect for effect in context.project.effects(run.id) if effect.usage]
    costs = [effect.usage.spend for effect in model_calls if effect.usage and effect.usage.spend is not None]
    variables = {
        "run": run,
        "saved": query.saved,
        "run_data": build_run_data(context.queries.read_run_tree(context.queries.find_run(run.id)), timeline),
        "label": context.queries.read_labels([run.id]).get(run.id),
        "model_calls": model_calls,
        "spend": fsum(costs) if costs else None,
        "unpriced_count": len(model_calls) - len(costs),
    }
    return Page("run", variables)


def label_run(context: AppContext, form: LabelForm) -> str:
    expected, previous = parse_json("`expected`", form.expected), parse_json("`previous`", form.previous)
    context.project.label_run(form.run, expected, previous=previous)
    return context.build_url("/run", id=form.run, saved=True)


def pin_run(context: AppContext, form: PinForm) -> str:
    marks = context.project.status(form.run).marks
    if not 0 <= form.mark_number <= len(marks):
        raise WhipError(f"`mark_number` must be from 0 to {len(marks)}, not {form.mark_number}")
    reached = marks[: form.mark_number]
    mark, occurrence = (reached[-1], reached.count(reached[-1])) if reached else (None, None)
    pinned = context.project.pin(
        form.run, name=form.name, at=mark, occurrence=occurrence, tags=parse_tags(form.tags), critical=form.critical
    )
    return context.build_url("/pin", name=pinned.scenario, message=" ".join(["Pinned.", *pinned.warnings]))


ROUTES = [
    create_page_route("/", RunListQuery, show_runs),
    create_page_route("/run", RunQuery, show_run),
    create_action_route("/run/label", LabelForm, label_run),
    create_action_route("/run/pin", PinForm, pin_run),
]
