"""`whip claims`, `flags` and `reconcile`."""

from pathlib import Path
from typing import Any

import click

from whip.cli.options import (
    COUNT,
    FILE,
    add_cap_options,
    create_concurrency_option,
    json_option,
    open_project,
    program_option,
)
from whip.cli.output import (
    print_json,
    print_json_lines,
    print_lines,
    print_warning,
    show_progress,
)
from whip.errors import Refused
from whip.report.terminal.formatting import format_count

_DEFAULT_FLAG_LIMIT = 5


@click.command()
@click.option("--ledger", type=FILE, metavar="FILE", help="The ledger of claims.  [default: improvements.yml]")
@click.option("--metrics", type=FILE, metavar="FILE", help="Check against this JSON file, not against live runs.")
@program_option
@json_option
def claims(ledger: Path | None, metrics: Path | None, program: Path | None, as_json: bool) -> int:
    """Check the ledger's pending claims. It never edits the ledger. Exit 1 if any has regressed.

    \b
    Example:
      whip claims --metrics nightly.json
    """
    from whip.report.terminal.monitoring import format_claims

    report = open_project().claims(ledger, metrics=metrics, program=program)
    for warning in report.warnings:
        print_warning(warning)
    if as_json:
        print_json_lines(claim for claim in report.claims if claim.verdict != "skipped")
    else:
        print_lines(format_claims(report))
    return Refused.exit_code if report.regressed else 0


@click.group(invoke_without_command=True)
@click.option("--class", "only", metavar="ID", help="Only this class or gauge, with all its flags.")
@click.option("--all", "closed", is_flag=True, help="Closed flags too, with their reasons.")
@click.option(
    "--limit", type=COUNT, metavar="N", help=f"How many flags of each class.  [default: {_DEFAULT_FLAG_LIMIT}]"
)
@json_option
@click.pass_context
def flags(ctx: click.Context, only: str | None, closed: bool, limit: int | None, as_json: bool) -> None:
    """List by class the flags that failed live readings, drift and regressed claims have opened.

    \b
    Example:
      whip flags --class safe_reply
    """
    if ctx.invoked_subcommand is None:
        from whip.report.terminal.monitoring import format_flags

        classes = open_project().flags(only, closed=closed, limit=limit or (None if only else _DEFAULT_FLAG_LIMIT))
        if as_json:
            print_json_lines(classes)
        else:
            print_lines(format_flags(classes))


@flags.command()
@click.argument("flag", metavar="ID")
@click.option("--reason", required=True, metavar="TEXT", help="Why; it is kept with each flag.")
@json_option
def close(flag: str, reason: str, as_json: bool) -> None:
    """Close a flag by hand, or all the flags of a class.

    \b
    Example:
      whip flags close flg_8b3f28 --reason "the label was wrong"
    """
    closed_flags = open_project().close_flag(flag, reason=reason)
    if as_json:
        print_json_lines(closed_flags)
    else:
        print_lines(
            f"closed {format_count(len(closed_flags), 'flag')}" if closed_flags else f"{flag} is closed already"
        )


@click.command()
@click.option("--apply", is_flag=True, help="Retire the flags. Without it nothing is written.")
@create_concurrency_option(16)
@add_cap_options
@json_option
def reconcile(as_json: bool, **options: Any) -> None:
    """Retire the classes of flags that are excluded or shown fixed, and have been silent since.

    It exits 0 while classes stay open, so cron can run it.

    \b
    Example:
      whip reconcile --apply
    """
    from whip.report.terminal.monitoring import format_reconciled

    with show_progress("regenerating") as progress:
        result = open_project().reconcile(**options, progress=progress)
    if as_json:
        print_json(result)
    else:
        print_lines(format_reconciled(result))
