"""`whip import`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from whip.cli.options import FILE, json_option, open_project, program_option, root_option
from whip.cli.output import print_result, print_warning, show_progress
from whip.cli.redaction import add_personal_data_options, resolve_personal_data_options
from whip.errors import WhipError
from whip.report.terminal.formatting import escape_text, format_count, truncate_text

if TYPE_CHECKING:
    from whip.traces.importer import Imported, SkippedTrace

_MAX_LISTED_TRACES = 10


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=FILE, metavar="FILE...")
@click.option("--as", "name", required=True, metavar="PREFIX", help="The prefix of the pins' names.")
@click.option(
    "--input", "inputs", multiple=True, metavar="PARAMETER=PATH", help="Where a parameter's value is. Repeatable."
)
@click.option("--tag", "tags", multiple=True, metavar="T", help="Tag the pins. Repeatable.")
@click.option("--seal", type=float, default=0.0, metavar="SHARE", help="Seal this fraction of them, such as 0.5.")
@add_personal_data_options
@program_option
@root_option
@json_option
def import_traces(files: tuple[Path, ...], inputs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Make pins from traces in OTLP/JSON or a Langfuse export, without calling a model or a tool.

    A workflow with one text parameter gets the user's message. For others, PATH is message, history, session_id,
    trace_id, input.FIELD (the root span's input) or attributes.NAME. The same command again adds only new traces.

    \b
    Example:
      whip import traces.jsonl --program app.py --as prod
      whip import traces.jsonl --input text=message --input id=trace_id --as prod
    """
    resolve_personal_data_options(options)
    for text in inputs:
        if "=" not in text:
            raise WhipError(f"--input {text!r} is not PARAMETER=PATH", "write it as in --input text=message")
    paths = {parameter.strip(): path.strip() for parameter, _, path in (text.partition("=") for text in inputs)}
    with show_progress("importing") as progress:
        imported = open_project().import_traces(files, inputs=paths, progress=progress, **options)
    if imported.pins or as_json:
        print_result(as_json, imported, _format_summary(imported, options["name"]))
    for warning in imported.warnings:
        print_warning(warning)
    if not imported.pins:
        raise WhipError("\n".join(_format_skipped(imported.skipped)) if imported.skipped else "the files have no spans")
    if imported.skipped:
        print_warning("\n".join(_format_skipped(imported.skipped)))


def _format_summary(imported: Imported, prefix: str) -> Iterator[str]:
    new_count = len(imported.pins) - imported.already
    yield f"imported {format_count(new_count, 'trace')} as `{prefix}-…`" if new_count else "imported nothing new"
    if imported.already:
        yield f"  · {imported.already:,} already pinned"


def _format_skipped(skipped: list[SkippedTrace]) -> Iterator[str]:
    yield f"{format_count(len(skipped), 'trace')} cannot be used:"
    for trace in skipped[:_MAX_LISTED_TRACES]:
        yield escape_text(f"  {trace.trace} ({trace.location}): {truncate_text(trace.reason, 300)}")
    if hidden_count := len(skipped[_MAX_LISTED_TRACES:]):
        yield f"  … and {hidden_count:,} more: see --json"
