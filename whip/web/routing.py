"""Converts handlers, which take typed parameters and may block, to routes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from whip.config.redaction import redact_secrets
from whip.errors import WhipError
from whip.report.html.renderer import COMPONENT_SCRIPTS
from whip.report.html.templates import create_environment, encode_json, render_template
from whip.schema.types import Json
from whip.web.context import AppContext

PAGE_SIZE = 50
_ASSET_DIRECTORY = Path(__file__).parent / "assets"
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class NoParameters(Struct, frozen=True):
    pass


class Page(Struct, frozen=True):
    template: str
    variables: dict[str, Any]
    scripts: Sequence[str] = COMPONENT_SCRIPTS


def create_page_route[P](path: str, query_type: type[P], handler: Callable[[AppContext, P], Page]) -> Route:
    """Return a GET route that renders the page that `handler` returns for the query parameters."""

    def render_page(request: Request) -> Response:
        context, status = request.app.state.context, 200
        try:
            page = handler(context, _convert_fields(dict(request.query_params), query_type))
        except WhipError as error:
            page, status = Page("error", {"error": error}), 400
        environment = create_environment(_ASSET_DIRECTORY, "app.css")
        variables = page.variables | {"app": context, "url": context.build_url, "encode_json": encode_json}
        content = render_template(environment, f"{page.template}.html.jinja", [*page.scripts, "app.js"], variables)
        return HTMLResponse(content, status, _HEADERS)

    return Route(path, render_page)


def create_action_route[P](path: str, form_type: type[P], handler: Callable[[AppContext, P], str]) -> Route:
    """Return a POST route that passes a form, sent as JSON, to `handler`, which returns the URL to show next.

    A `WhipError` is a normal response, which the form displays: a browser logs any error status to its console.
    """

    async def submit_form(request: Request) -> Response:
        try:
            form = _convert_fields(parse_json("the request body", await request.body()), form_type)
            content = {"location": await run_in_threadpool(handler, request.app.state.context, form)}
        except WhipError as error:
            content = {"error": redact_secrets(error.message), "hint": redact_secrets(error.hint or "")}
        return JSONResponse(content, headers=_HEADERS)

    return Route(path, submit_form, methods=["POST"])


def parse_json(name: str, text: str | bytes) -> Json:
    """Parse `text`, the value of the field `name`. Blank text is None."""
    try:
        return msgspec.json.decode(text) if text.strip() else None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise WhipError(f"{name} is not valid JSON: {cause}", 'write it as in {"team": "billing"}') from None


def parse_tags(text: str) -> list[str]:
    """Return the tags in `text`, which has one on each line."""
    return [line.strip() for line in text.splitlines() if line.strip()]


def _convert_fields[P](fields: Json, struct_type: type[P]) -> P:
    """Convert the text `fields` of a form to `struct_type`. An empty field takes its default."""
    if isinstance(fields, dict):
        fields = {name: value for name, value in fields.items() if value != ""}
    try:
        return msgspec.convert(fields, struct_type, strict=False)
    except msgspec.ValidationError as error:
        raise WhipError(f"invalid parameters: {error}") from None
