"""`whip ui`."""

from importlib.util import find_spec

import click

from whip.cli.options import json_option, open_project
from whip.cli.output import print_result, print_stderr
from whip.errors import WhipError, format_install_hint


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: a free port]")
@click.option("--open", "open_browser", is_flag=True, help="Open the URL in the default browser.")
@json_option
def ui(port: int, open_browser: bool, as_json: bool) -> None:
    """Search, label and pin runs, review cases and start experiments in a browser.

    It listens on 127.0.0.1 only, and prints a URL with a token that every request needs.

    \b
    Example:
      whip ui --open
    """
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise WhipError("`whip ui` needs the `ui` extra", format_install_hint("ui"))
    from whip.web.server import serve_app

    def announce_url(url: str) -> None:
        print_result(as_json, {"url": url}, url)
        print_stderr("open this URL in a browser; Ctrl-C stops the app")
        if open_browser:
            click.launch(url)

    serve_app(open_project(), port, announce_url)
