"""The list of pins and the page of one pin, where its labels are edited."""

from typing import Annotated

from msgspec import Meta, Struct

from whip.pins.repository import check_name
from whip.report.html.view_model import MAX_TEXT_LENGTH
from whip.report.timeline import build_timeline
from whip.web.context import AppContext
from whip.web.routing import PAGE_SIZE, Page, create_action_route, create_page_route, parse_json, parse_tags
from whip.web.run_view import build_run_data


class PinListQuery(Struct, frozen=True):
    search: str = ""
    tag: str = ""
    offset: Annotated[int, Meta(ge=0)] = 0


class PinQuery(Struct, frozen=True):
    name: str
    message: str = ""


class EditForm(Struct, frozen=True):
    name: str
    previous: str
    expected: str = ""
    tags: str = ""
    critical: bool = False


def show_pins(context: AppContext, query: PinListQuery) -> Page:
    repository = context.services.workspace.pins
    names = [pin.scenario for pin in context.project.pins(tag=query.tag)] if query.tag else repository.list_names()
    names = [name for name in names if query.search.strip().casefold() in name.casefold()]
    pins = [repository.load_pin(name) for name in names[query.offset : query.offset + PAGE_SIZE]]
    return Page("pins", {"query": query, "pins": pins, "pin_count": len(names), "page_size": PAGE_SIZE})


def show_pin(context: AppContext, query: PinQuery) -> Page:
    pin = context.services.workspace.pins.load_pin(check_name(query.name))
    timeline = build_timeline(pin.recording.log, pin.cut_seq, MAX_TEXT_LENGTH)
    return Page("pin", {"pin": pin.header, "run_data": build_run_data(pin.trace, timeline), "message": query.message})


def edit_pin(context: AppContext, form: EditForm) -> str:
    context.project.edit_pin(
        form.name,
        expected=parse_json("`expected`", form.expected),
        tags=parse_tags(form.tags),
        critical=form.critical,
        previous=parse_json("`previous`", form.previous),
    )
    return context.build_url("/pin", name=form.name, message="Saved.")


ROUTES = [
    create_page_route("/pins", PinListQuery, show_pins),
    create_page_route("/pin", PinQuery, show_pin),
    create_action_route("/pin/edit", EditForm, edit_pin),
]
