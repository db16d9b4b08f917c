"""`whip verify`, `prune` and `forget`."""

import click

from whip.cli.options import (
    json_option,
    open_project,
)
from whip.cli.output import (
    print_result,
    show_progress,
)
from whip.errors import WhipError
from whip.report.terminal import maintenance as formatter

_apply_option = click.option("--apply", "--yes", "apply", is_flag=True, help="Delete. Without it, this is a dry run.")


@click.command()
@click.option("--repair", is_flag=True, help="Rebuild from the log what differs from it. The log is never changed.")
@json_option
def verify(repair: bool, as_json: bool) -> int:
    """Check every log and pin, and the tables derived from the log. Exits 1 if anything is wrong.

    Workers can keep running during the check.

    \b
    Example:
      whip verify
    """
    with show_progress("verifying") as progress:
        verification = open_project().verify(repair=repair, progress=progress)
    print_result(as_json, verification, formatter.format_verification(verification))
    return 0 if verification.ok else 1


@click.command()
@click.option("--older-than", required=True, metavar="AGE", help="Runs that ended before this: 30d, or 2027-01-31.")
@_apply_option
@json_option
def prune(older_than: str, apply: bool, as_json: bool) -> None:
    """Delete old finished runs and free their space. Unfinished runs, pins and verdicts stay.

    \b
    Example:
      whip prune --older-than 30d
      whip prune --older-than 30d --apply
    """
    pruned = open_project().prune(older_than, apply=apply)
    print_result(as_json, pruned, formatter.format_pruned(pruned))


@click.command()
@click.argument("match", metavar="FIELD=VALUE")
@_apply_option
@json_option
def forget(match: str, apply: bool, as_json: bool) -> int:
    """Delete every run, regeneration, reading and pin whose input has VALUE in FIELD, for a deletion request.

    Unfinished runs are deleted too, as are other runs, pins and reports that contain VALUE. It then searches again,
    and exits 3 if anything is left.

    \b
    Example:
      whip forget ticket.customer=C-1042
      whip forget ticket.customer=C-1042 --apply
    """
    field, equals, value = match.partition("=")
    if not equals:
        raise WhipError(f"{match!r} is not FIELD=VALUE", "write it as in `whip forget ticket.customer=C-1042`")
    with show_progress("searching") as progress:
        forgotten = open_project().forget(field, value, apply=apply, progress=progress)
    print_result(as_json, forgotten, formatter.format_forgotten(forgotten))
    return 3 if forgotten.unreadable or (apply and forgotten.remaining) else 0
