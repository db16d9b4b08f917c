"""The template environment and the inline assets, which the report and `whip ui` share."""

import re
from base64 import b64encode
from collections.abc import Sequence
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup
from msgspec import Struct

from whip.config.redaction import redact_secrets
from whip.report.html import charts, verdict_text
from whip.report.terminal import formatting, gate, suppose

_ASSET_DIRECTORY = Path(__file__).parent
# JSON allows these characters unescaped, but they could reorder text or control a terminal that prints the page.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class InlineScript(Struct, frozen=True):
    text: Markup
    hash: str
    """The source expression that allows the script in a content security policy."""


def render_template(environment: Environment, name: str, scripts: Sequence[str], context: dict[str, Any]) -> bytes:
    """Render the page `name`, with the files `scripts` as one inline module and with secrets redacted."""
    text = environment.get_template(name).render(context, script=_load_script(environment, *scripts))
    return redact_secrets(text).encode(errors="replace")


@cache
def create_environment(directory: Path = _ASSET_DIRECTORY, *stylesheets: str) -> Environment:
    """Create an environment with the report's templates and styles, plus those in `directory`."""
    environment = Environment(
        loader=FileSystemLoader([directory, _ASSET_DIRECTORY]),
        autoescape=True,
        finalize=_escape_value,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        render_prose=_render_prose,
        format_time=formatting.format_time,
        format_duration=formatting.format_duration,
        format_count=formatting.format_count,
        format_number="{:,}".format,
    )
    environment.globals.update(
        charts=charts,
        verdict_text=verdict_text,
        gate=gate,
        suppose=suppose,
        style=_read_assets(environment, ["report.css", *stylesheets]),
        theme_script=_load_script(environment, "theme.js"),
    )
    return environment


def encode_json(value: Any, indent: int = -1) -> str:
    """Encode `value` as JSON without control characters, on one line unless `indent` is positive."""
    text = msgspec.json.encode(value).decode()
    text = msgspec.json.format(text, indent=indent) if indent > 0 else text
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


@cache
def _load_script(environment: Environment, *names: str) -> InlineScript:
    text = _read_assets(environment, names)
    return InlineScript(text, f"sha256-{b64encode(sha256(text.encode()).digest()).decode()}")


def _read_assets(environment: Environment, names: Sequence[str]) -> Markup:
    assert environment.loader
    return Markup("\n".join(environment.loader.get_source(environment, name)[0] for name in names))


def _render_prose(text: str) -> Markup:
    """Convert `text`, a message written by whip, to HTML with backticked names as `<code>`."""
    parts = re.split("`([^`]+)`", formatting.escape_text(text))
    return Markup().join(Markup("<code>{}</code>").format(part) if n % 2 else part for n, part in enumerate(parts))


def _escape_value(value: object) -> object:
    return formatting.escape_text(value) if type(value) is str else value
