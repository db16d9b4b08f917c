"""`whip suppose`, `settle` and `gauges`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from whip.cli.options import (
    COUNT,
    add_cap_and_dry_run_options,
    cluster_option,
    create_completer,
    create_concurrency_option,
    json_option,
    model_option,
    open_project,
    program_option,
    root_option,
)
from whip.cli.output import (
    print_json,
    print_json_lines,
    print_lines,
    print_stderr,
    print_warning,
    show_progress,
)
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.experiments.settle import Settlement
    from whip.experiments.suppose import Supposition


def _add_experiment_options[F: Callable[..., Any]](command: F) -> F:
    again = click.option(
        "--again", is_flag=True, help="Start a new attempt, such as after a change outside the version. It is counted."
    )
    for option in (
        json_option,
        cluster_option,
        add_cap_and_dry_run_options,
        again,
        model_option,
        root_option,
        program_option,
    ):
        command = option(command)
    return command


@click.command()
@click.argument("names", nargs=-1, metavar="[PIN]...", shell_complete=create_completer("pins"))
@click.option("--all", "all", is_flag=True, help="Every pin that is not sealed.")
@click.option(
    "--tag", multiple=True, metavar="T", shell_complete=create_completer("tags"), help="The pins with this tag."
)
@click.option("--from-start", is_flag=True, help="Start from the input, so that edits before the cut are exercised.")
@click.option(
    "--compare-models",
    metavar="A,B,…",
    help="Run the pins (default: --all) under each of these models, and compare each with the first.",
)
@create_concurrency_option(64)
@_add_experiment_options
def suppose(as_json: bool, compare_models: str | None, **options: Any) -> int:
    """See what a change would have done to pinned runs.

    Each pin resumes from its mark. Nothing before the mark runs again, and nothing outward runs at all.
    Exits 3 if an edit before the mark was therefore not exercised.

    \b
    Example:
      whip suppose login-case --program new.py
    """
    from whip.report.terminal.suppose import format_suppose_warnings, format_supposition

    if compare_models is not None:
        return _compare_models([name.strip() for name in compare_models.split(",")], as_json, **options)
    with show_progress("suppose") as progress:
        result = open_project().suppose(progress=progress, **options)
    if not _print_json_or_estimate(result, as_json, options["again"]):
        print_lines(format_supposition(result, one_by_one=bool(options["names"])))
    for warning in format_suppose_warnings(result):
        print_warning(warning)
    return result.exit_code


def _compare_models(
    models: list[str], as_json: bool, *, model: tuple[str, ...], from_start: bool, **options: Any
) -> int:
    from msgspec.structs import asdict

    from whip.report.terminal.model_comparison import format_model_comparison
    from whip.report.terminal.suppose import format_estimate

    if model or from_start:
        hint = (
            "write PROVIDER=NAME in the list to swap one provider; a prefix that uses the model is re-executed anyway"
        )
        raise WhipError("--compare-models cannot be combined with --model or --from-start", hint)
    with show_progress("suppose") as progress:
        result = open_project().compare_models(models, progress=progress, **options)
    for note in result.notes:
        print_stderr(f"note: {note}")
    if as_json:
        print_json({"dry_run": True, **asdict(result.estimate)} if result.estimate else result)
    else:
        print_lines(format_estimate(result.estimate) if result.estimate else format_model_comparison(result))
    return result.exit_code


@click.command()
@click.argument("gauge", shell_complete=create_completer("gauges"))
@click.option("--alpha", type=float, default=0.05, show_default=True, help="The risk of a wrong verdict.")
@click.option("--sealed", is_flag=True, help="Sample the sealed pins, which nothing was tuned on.")
@click.option("--audit", is_flag=True, help="Certify what people would say, from their verdicts on part of the cases.")
@create_concurrency_option(8)
@_add_experiment_options
def settle(as_json: bool, **options: Any) -> int:
    """Decide whether a gauge meets its bar, sampling only as many pins as needed.

    Exits 0 if the bar is certified, 1 if it is refuted, 3 if it is undetermined and 4 after an outage.
    An audit exits 3 while it waits for verdicts from `whip review`, and the same command continues it.

    \b
    Example:
      whip settle priority_correct --program new.py
    """
    from whip.report.terminal.settle import format_settlement
    from whip.report.terminal.suppose import flatten_reason

    with show_progress("settle") as progress:
        result = open_project().settle(progress=progress, **options)
    if not _print_json_or_estimate(result, as_json, options["again"]):
        print_lines(format_settlement(result))
    if result.outage:
        print_stderr(
            f"error: {flatten_reason(result.outage)}\nhint: the next `whip settle` pays only for what is missing"
        )
    return result.exit_code


def _print_json_or_estimate(result: Supposition | Settlement, as_json: bool, again: bool) -> bool:
    """Print the notes of `result`, and `result` itself if it is JSON or an estimate. Return whether it was printed."""
    from msgspec.structs import asdict

    from whip.report.terminal.suppose import format_estimate

    for note in result.notes:
        print_stderr(f"note: {note}")
    if result.paused:
        print_stderr(result.paused + ", but leave out --again, which would start over" * again)
    if as_json:
        print_json(
            {"dry_run": True, "version": result.version, **asdict(result.estimate)} if result.estimate else result
        )
    elif result.estimate:
        print_lines(format_estimate(result.estimate))
    return as_json or result.estimate is not None


@click.command()
@click.argument("gauge", required=False, shell_complete=create_completer("gauges"))
@program_option
@click.option("--judge-sample", type=COUNT, metavar="N", help="First have model judges score N recent live runs.")
@add_cap_and_dry_run_options
@click.option("--acknowledge", is_flag=True, help="Clear GAUGE's drift warning, and restart drift detection.")
@json_option
def gauges(
    gauge: str | None, program: Path | None, judge_sample: int | None, acknowledge: bool, as_json: bool, **caps: Any
) -> int:
    """Show each gauge under each version: live and regenerated readings, the current verdict, and drift.

    \b
    Example:
      whip gauges --judge-sample 50 --max-spend 2
    """
    from whip.report.terminal.gauges import format_gauges, format_sampled

    if judge_sample is None and any(value is not None and value is not False for value in caps.values()):
        raise WhipError("--max-calls, --max-spend and --dry-run go with --judge-sample")
    if acknowledge and gauge is None:
        raise WhipError("--acknowledge needs a gauge", "whip gauges GAUGE --acknowledge")
    project, exit_code = open_project(), 0
    if acknowledge and gauge:
        cleared = project.acknowledge_drift(gauge, program=program)
        print_stderr(f"acknowledged the drift of `{gauge}`" if cleared else f"`{gauge}` has no drift warning")
    if judge_sample:
        with show_progress("judging") as progress:
            sampled = project.judge_sample(judge_sample, program=program, progress=progress, **caps)
        print_stderr(format_sampled(sampled, dry_run=caps["dry_run"]))
        exit_code = sampled.exit_code
    with show_progress("scoring live runs") as progress:
        rows = project.gauges(gauge, program=program, progress=progress)
    if as_json:
        print_json_lines(rows)
    else:
        print_lines(format_gauges(rows))
    return exit_code
