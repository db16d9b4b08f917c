"""`whip review` and `agreement`."""

from typing import Any

import click

from whip.cli.options import (
    add_cap_options,
    create_completer,
    create_concurrency_option,
    json_option,
    open_project,
    program_option,
    root_option,
    run_argument,
)
from whip.cli.output import print_result, print_stderr, show_progress
from whip.errors import WhipError


@click.command()
@click.argument("gauge", shell_complete=create_completer("gauges"))
@run_argument
@click.option("--pass", "passed", is_flag=True, help="The output is acceptable.")
@click.option("--fail", "failed", is_flag=True, help="The output is not acceptable.")
@click.option("--show", is_flag=True, help="Print the input and the output, without the judge's verdict.")
@click.option("--undo", is_flag=True, help="Withdraw the reviewer's verdict.")
@click.option("--reason", default="", metavar="TEXT", help="Why it passes or fails.")
@click.option("--reviewer", metavar="NAME", help="Whose verdict it is (default: git's user.name, or the login name).")
@json_option
def review(gauge: str, run: str, reason: str, reviewer: str | None, as_json: bool, **actions: bool) -> None:
    """Record a person's verdict on a run's output.

    It applies wherever that output recurs, and is written under pins/reviews/, to be committed.

    \b
    Example:
      whip review helpful ins_4f2a --fail --reason "ignores the question"
    """
    from whip.report.terminal.reviews import format_review, format_review_case

    if sum(actions.values()) != 1:
        raise WhipError("expected exactly one of --pass, --fail, --show and --undo")
    if reason and (actions["show"] or actions["undo"]):
        raise WhipError("--reason goes with --pass or --fail")
    project = open_project()
    if actions["show"]:
        case = project.review_case(run)
        print_result(as_json, case, format_review_case(case))
        return
    if actions["undo"]:
        verdict = project.undo_review(gauge, run, reviewer=reviewer)
    else:
        verdict = project.review(gauge, run, passed=actions["passed"], reason=reason, reviewer=reviewer)
    print_result(as_json, verdict, format_review(verdict, withdrawn=actions["undo"]))


@click.command()
@click.argument("gauge", shell_complete=create_completer("gauges"))
@program_option
@root_option
@create_concurrency_option(8)
@add_cap_options
@json_option
def agreement(as_json: bool, **options: Any) -> int:
    """Compare a gauge's judge with the human verdicts.

    An edited judge scores the reviewed outputs again. The program is not run.

    \b
    Example:
      whip agreement helpful --max-spend 1
    """
    from whip.report.terminal.reviews import format_agreement
    from whip.report.terminal.suppose import flatten_reason

    with show_progress("agreement") as progress:
        result = open_project().agreement(progress=progress, **options)
    print_result(as_json, result, format_agreement(result))
    if result.paused:
        print_stderr(result.paused)
    if result.outage:
        print_stderr(f"error: {flatten_reason(result.outage)}")
    return result.exit_code
