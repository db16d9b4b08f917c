"""`whip run`, and the commands that read runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from whip.cli.options import (
    COUNT,
    FILE,
    JSON,
    add_search_options,
    create_concurrency_option,
    json_option,
    model_option,
    open_project,
    root_option,
    run_argument,
)
from whip.cli.output import (
    print_csv,
    print_json_lines,
    print_lines,
    print_note,
    print_result,
    print_stderr,
    show_progress,
)
from whip.errors import WhipError
from whip.report.terminal import runs as formatter

if TYPE_CHECKING:
    from whip.runtime.views import Run

_DEFAULT_RUN_LIMIT = 50
_EXIT_CODES = {"failed": 1, "cancelled": 1, "parked": 3, "blocked": 3, "paused": 3, "error": 4}
_EXIT_CODES_BY_SEVERITY = (4, 1, 3, 0)

_full_option = click.option("--full", is_flag=True, help="Show long values whole.")


@click.command()
@click.argument("program", required=False, type=FILE)
@click.option("--input", "run_input", type=JSON, help="One input: JSON, @FILE, or - for standard input.")
@click.option("--inputs", type=FILE, metavar="FILE", help="One run per row: JSON Lines, a JSON array, CSV or TSV.")
@root_option
@model_option
@click.option("--key", metavar="K", help="One key starts one run, or one batch, however often it is given.")
@click.option("--rehearse", is_flag=True, help="Log outward effects without executing them.")
@create_concurrency_option(16)
@json_option
def run(
    program: Path | None, run_input: Any, inputs: Path | None, concurrency: int, as_json: bool, **options: Any
) -> int:
    """Run PROGRAM, by default that of whip.toml, until it finishes or is waiting.

    Exits 0 if it completed or waits, 1 if it failed or an assertion is false, 3 if it is parked or blocked, and 4
    after an outage.

    \b
    Example:
      whip run app.py --input '{"id": "T-1", "text": "I cannot log in"}'
      whip run app.py:triage --inputs tickets.csv --rehearse
    """
    if inputs is None:
        result = open_project().run(program, run_input, **options)
        print_result(as_json, result, formatter.format_outcome(result))
        return _get_exit_code(result)
    if run_input is not None:
        raise click.UsageError("give --input or --inputs, not both")
    with show_progress("running") as progress:
        results = open_project().run_many(
            program, inputs, concurrency=concurrency, progress=progress, on_note=print_note, **options
        )
    if not results:
        raise WhipError(f"{inputs.name} has no rows")
    print_result(as_json, results, formatter.format_batch(results))
    return min(set(map(_get_exit_code, results)), key=_EXIT_CODES_BY_SEVERITY.index)


def _get_exit_code(run: Run) -> int:
    if run.failure_kind == "outage" or (run.status == "waiting" and run.reason):
        return 4
    return 1 if run.false_assertions else _EXIT_CODES.get(run.status, 0)


@click.command()
@click.option("--status", multiple=True, metavar="STATUS", help="Only failed, waiting, parked, … Repeatable.")
@click.option("--workflow", metavar="NAME", help="Only this workflow's.")
@click.option("--since", metavar="AGE", help="Only those started since: 7d, or 2027-01-31.")
@add_search_options
@click.option("--children", is_flag=True, help="Also those that other runs invoked.")
@click.option("--regen", is_flag=True, help="Regenerations instead.")
@click.option(
    "--limit",
    "-n",
    type=COUNT,
    metavar="N",
    help=f"The newest N.  [default: {_DEFAULT_RUN_LIMIT}; with --json or --csv, all]",
)
@click.option("--all", "select_all", is_flag=True, help="No limit.")
@click.option("--before", metavar="RUN", help="Only those older than RUN: the next page of a list that ends with it.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV for a spreadsheet, which `whip label --key run` reads.")
@json_option
def runs(limit: int | None, select_all: bool, as_csv: bool, as_json: bool, **filters: Any) -> None:
    """List the runs that pass every filter, newest first.

    \b
    Example:
      whip runs --status failed --since 7d
      whip runs --contains refund --where result.team=general --csv > review.csv
    """
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    project, uses_default_limit = open_project(), limit is None and not (select_all or as_json or as_csv)
    rows = project.runs(limit=_DEFAULT_RUN_LIMIT + 1 if uses_default_limit else limit, **filters)
    if as_json:
        print_json_lines(rows)
    elif as_csv:
        print_csv(project.runs_csv(rows))
    elif not rows:
        print_stderr("no runs match" if any(filters.values()) else "there are no runs yet: start one with `whip run`")
    else:
        print_lines(formatter.format_runs(rows[:_DEFAULT_RUN_LIMIT] if uses_default_limit else rows))
        if uses_default_limit and len(rows) > _DEFAULT_RUN_LIMIT:
            print_stderr(f"these are the newest {_DEFAULT_RUN_LIMIT}: --all lists the rest")


@click.command()
@run_argument
@json_option
def status(run: str, as_json: bool) -> None:
    """Show the status of RUN: its result, or what it waits for.

    RUN is an id, a unique prefix of one, or `last`.

    \b
    Example:
      whip status last
    """
    result = open_project().status(run)
    print_result(as_json, result, formatter.format_status(result))


@click.command()
@run_argument
@click.option("--conversation/--events", default=None, help="Show its messages, or its events.")
@_full_option
@json_option
def log(run: str, conversation: bool | None, full: bool, as_json: bool) -> None:
    """Show the events of RUN, commit by commit, or its conversation.

    The default is the conversation if the workflow called a model through an SDK or a framework, except with --json.

    \b
    Examples:
      whip log last
      whip log last --conversation --json
    """
    from whip.report.terminal.conversation import format_conversation, has_captured_call

    project = open_project()
    entries = [] if conversation else project.log(run)
    if conversation or (conversation is None and not as_json and has_captured_call(entries)):
        messages = project.conversation(run).messages
        print_result(as_json, messages, format_conversation(messages, full=full) if messages else "no messages")
    elif as_json:
        print_json_lines({"seq": e.seq, "commit": e.commit, "at": e.at, "type": e.type, **e.data} for e in entries)
    else:
        print_lines(formatter.format_log(entries, full=full))


@click.command()
@run_argument
@click.option("--all", "consumed", is_flag=True, help="Also those that were consumed.")
@_full_option
@json_option
def facts(run: str, consumed: bool, full: bool, as_json: bool) -> None:
    """Show the live facts of RUN, oldest first.

    \b
    Example:
      whip facts last --all
    """
    rows = open_project().facts(run, consumed=consumed)
    if as_json:
        print_json_lines(rows)
    elif rows:
        print_lines(formatter.format_facts(rows, full=full))
    else:
        print_stderr(
            "it recorded no facts" if consumed else "it has no live facts: --all shows those that were consumed"
        )


@click.command()
@run_argument
@_full_option
@json_option
def effects(run: str, full: bool, as_json: bool) -> None:
    """Show the tool, command, model and timer requests of RUN and its children, with their outcomes.

    \b
    Example:
      whip effects last
    """
    rows = open_project().effects(run)
    if as_json:
        print_json_lines(rows)
    elif rows:
        print_lines(formatter.format_effects(rows, rows[0].run, full=full))
    else:
        print_stderr("it asked for no effects")
