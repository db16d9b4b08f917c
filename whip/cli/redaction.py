"""`whip redact`, and the options that choose what happens to personal data."""

from collections.abc import Callable
from typing import Any

import click

from whip.cli.options import create_completer, json_option, open_project
from whip.cli.output import print_result, print_warning, show_progress
from whip.report.terminal.formatting import format_count


def add_personal_data_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--redact` and `--keep-personal-data`, for `resolve_personal_data_options`."""
    keep_help, redact_help = "Write personal data to the pins as it is.", "Replace personal data with surrogates."
    command = click.option("--keep-personal-data", is_flag=True, help=keep_help)(command)
    return click.option("--redact", is_flag=True, help=redact_help)(command)


def resolve_personal_data_options(options: dict[str, Any]) -> None:
    """Replace the flags of `add_personal_data_options` in `options` with `personal_data`."""
    is_redacted, is_kept = options.pop("redact"), options.pop("keep_personal_data")
    if is_redacted and is_kept:
        raise click.UsageError("--redact does not go with --keep-personal-data")
    options["personal_data"] = "redact" if is_redacted else "keep" if is_kept else None


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=create_completer("pins"))
@json_option
def redact(names: tuple[str, ...], as_json: bool) -> int:
    """Replace the personal data in existing pins with surrogates. Without NAME, in all pins.

    Exits 3 if a pin would not replay with surrogates, and leaves that pin as it is.

    \b
    Example:
      whip redact
    """
    with show_progress("redacting") as progress:
        result = open_project().redact(names, progress=progress)
    lines = [f"redacted {format_count(len(result.pins), 'pin')}"]
    lines += [f"  · {result.unchanged:,} had nothing to redact"] * bool(result.unchanged)
    lines += ["  · a pin that was committed stays in git's history"] * bool(result.pins)
    print_result(as_json, result, lines)
    for warning in (*result.warnings, *result.failed.values()):
        print_warning(warning)
    return 3 if result.failed else 0
