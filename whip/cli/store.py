"""`whip store`."""

import click

from whip.cli.options import (
    json_option,
    open_project,
)
from whip.cli.output import (
    print_json,
    print_lines,
    print_stderr,
    show_progress,
)
from whip.report.terminal.formatting import format_count


@click.group()
def store() -> None:
    """Manage the store.

    \b
    Example:
      whip store copy .whip/store.db postgresql://whip@db.internal/whip
    """


@store.command()
@click.argument("source", metavar="FROM")
@click.argument("target", metavar="TO")
@json_option
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy the whole store FROM into the empty store TO, and verify it. Each is a file or a postgresql:// URL.

    Stop the workers first. FROM is left as it is.

    \b
    Example:
      whip store copy .whip/store.db postgresql://whip@db.internal/whip
    """
    with show_progress("copying") as progress:
        copied = open_project().copy_store(_resolve_address(source), _resolve_address(target), progress=progress)
    if as_json:
        print_json(copied)
    else:
        print_lines(f"copied {format_count(copied.runs, 'run')} from {copied.source} to {copied.target}")
        print_lines(
            f"verified: {format_count(copied.rows, 'row')} in "
            f"{format_count(len(copied.tables), 'table')} read back equal"
        )
    print_stderr("next: set `store` in whip.toml or WHIP_STORE to the copy. Run workers on only one of the two.")


def _resolve_address(value: str) -> str:
    """Resolve the store address `value` against the working directory."""
    from pathlib import Path

    from whip.config.settings import resolve_store_address

    return resolve_store_address(Path.cwd(), value) or value
