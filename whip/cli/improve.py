"""`whip improve`, `campaigns` and `adopt`."""

from typing import Any

import click

from whip.cli.options import (
    COUNT,
    FILE,
    add_cap_options,
    create_completer,
    create_concurrency_option,
    json_option,
    model_option,
    open_project,
    program_option,
    root_option,
)
from whip.cli.output import (
    print_result,
    print_stderr,
    show_progress,
)


@click.command()
@click.argument("campaign", required=False, shell_complete=create_completer("campaigns"))
@click.option("--candidates", type=FILE, metavar="DIR", help="Try the programs in DIR, and ask no proposer.")
@click.option("--rounds", type=COUNT, metavar="N", help="How many rewrites to ask the proposer for.  [default: 8]")
@click.option("--resume", is_flag=True, help="Resume the latest unfinished campaign of this name or id.")
@program_option
@root_option
@model_option
@create_concurrency_option(16)
@add_cap_options
@json_option
def improve(as_json: bool, **options: Any) -> int:
    """Search for a better program, and propose it only if it holds up on pins that the search never saw.

    With no CAMPAIGN, it repairs a refuted bar and nothing else. It changes none of your files.
    Exits 0 once it has finished, whatever it found; 3 if a cap paused it; and 4 after an outage.

    \b
    Example:
      whip improve accuracy --max-spend 5
    """
    from whip.report.terminal.improve import format_campaign, format_stop_reason

    with show_progress("improve") as progress:
        result = open_project().improve(progress=progress, **options)
    print_result(as_json, result, format_campaign(result, in_full=False))
    if result.stopped:
        print_stderr(format_stop_reason(result))
    return result.exit_code


@click.command()
@click.argument("id", required=False)
@json_option
def campaigns(id: str | None, as_json: bool) -> None:
    """List the campaigns, or show each candidate of one with its diff, evidence and outcome.

    ID may be the start of an id, a campaign's name, or `last`.

    \b
    Example:
      whip campaigns last
    """
    from whip.report.terminal.improve import format_campaign, format_campaign_list

    if id is None:
        all_campaigns = open_project().campaigns()
        print_result(as_json, all_campaigns, format_campaign_list(all_campaigns))
    else:
        campaign = open_project().campaign(id)
        print_result(as_json, campaign, format_campaign(campaign, in_full=True))


@click.command()
@click.argument("candidate", metavar="ID:CANDIDATE")
@click.option("--unconfirmed", is_flag=True, help="Allow a candidate that scored better but had no holdout test.")
@json_option
def adopt(candidate: str, unconfirmed: bool, as_json: bool) -> None:
    """Write a proposed candidate to the program. It still has to pass the gate.

    It refuses if the program has changed since the campaign began, and records who adopted it.

    \b
    Example:
      whip adopt last:c3
    """
    from whip.report.terminal.improve import format_adoption

    adopted = open_project().adopt(candidate, unconfirmed=unconfirmed)
    print_result(as_json, adopted, format_adoption(adopted))
