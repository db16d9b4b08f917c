"""`whip gate`, `compare`, `approve`, `trust`, `release`, `releases` and `rollback`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from whip.cli.options import (
    FILE,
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
from whip.errors import Outage, Refused

if TYPE_CHECKING:
    from whip.gate.result import GateResult
    from whip.release.service import Released

_key_option = click.option(
    "--key", type=FILE, required=True, metavar="SSH_KEY", help="A private key, or a public one that ssh-agent holds."
)


def _add_version_options[F: Callable[..., Any]](command: F) -> F:
    return program_option(root_option(model_option(command)))


def _add_verdict_options[F: Callable[..., Any]](command: F) -> F:
    for option in (
        json_option,
        click.option(
            "--out",
            type=click.Path(path_type=Path, resolve_path=True),
            metavar="DIR",
            help="Write gate.json, findings.jsonl, junit.xml, summary.md and report.html here.",
        ),
        click.option("--alpha", type=float, default=0.05, show_default=True, help="The risk of a false proof."),
        click.option(
            "--accept-regressions",
            is_flag=True,
            help="You have read the lost and unscored cases that the pins cannot decide. It goes into the record.",
        ),
        click.option(
            "--require",
            multiple=True,
            metavar="REQUIREMENT",
            help="Block unless this is proven: GAUGE:certified, GAUGE:audited, GAUGE:better or "
            "GAUGE:non-inferior:0.05. Repeatable.",
        ),
    ):
        command = option(command)
    return command


@click.command()
@click.argument("names", nargs=-1, metavar="[PIN]...", shell_complete=create_completer("pins"))
@_add_version_options
@click.option(
    "--baseline", metavar="OLD", help="A file, a git revision or REVISION:FILE.  [default: the current release]"
)
@click.option(
    "--tag",
    "tags",
    multiple=True,
    metavar="T",
    shell_complete=create_completer("tags"),
    help="Only the pins with this tag.",
)
@click.option(
    "--accept-gauge-change",
    multiple=True,
    metavar="NAME",
    shell_complete=create_completer("gauges"),
    help="This gauge or check was dropped or weakened on purpose. It goes into the record. Repeatable.",
)
@click.option(
    "--accept-pin-change",
    multiple=True,
    metavar="GLOB",
    help="These pins were removed or relabelled on purpose. It goes into the record. Repeatable.",
)
@click.option(
    "--accept-tool-change",
    multiple=True,
    metavar="NAME",
    help="This outward tool or command was added or edited, and tested elsewhere. It goes into the record. Repeatable.",
)
@click.option("--again", is_flag=True, help="Re-execute every pin, such as after a change outside the version.")
@create_concurrency_option(16)
@cluster_option
@add_cap_and_dry_run_options
@_add_verdict_options
def gate(as_json: bool, **options: Any) -> int:
    """Run a candidate and a baseline on every pin, and block on any error.

    Both replay the recording until a request differs, so a pin that the change does not reach costs no call.
    Exits 3 if the only errors are regressions that the pins cannot decide.
    A gate that is narrowed to some pins cannot be approved.

    \b
    Example:
      whip gate --baseline main --require quality:non-inferior:0.05 --out gate
    """
    with show_progress("gate") as progress:
        result = open_project().gate(**options, progress=progress)
    if result.estimate is None:
        return _print_verdict(result, as_json)
    from msgspec.structs import asdict

    from whip.report.terminal.gate import format_gate_estimate

    if as_json:
        print_json({"dry_run": True, "version": result.candidate.version, **asdict(result.estimate)})
    else:
        print_lines(format_gate_estimate(result.estimate))
    return 0


@click.command()
@click.argument("old", type=FILE)
@click.argument("new", type=FILE)
@click.option("--cases", type=FILE, metavar="FILE", help="Each case's `expected` and `critical`.")
@click.option("--range", "score_range", type=(float, float), metavar="LOW HIGH", help="The bounds of `score`.")
@click.option("--lower-is-better", is_flag=True, help="A lower `score` is the better one.")
@click.option("--old-column", metavar="PROVIDER[#N]", help="Which of promptfoo's providers and prompts OLD means.")
@click.option("--new-column", metavar="PROVIDER[#N]", help="The same for NEW.")
@_add_verdict_options
def compare(as_json: bool, **options: Any) -> int:
    """Apply the gate's verdict to outputs that another tool saved.

    OLD and NEW are JSON Lines or CSV with `case` and `output`, `ok` or `score`, or promptfoo's results.

    \b
    Example:
      whip compare old.jsonl new.jsonl --cases cases.csv
    """
    result = open_project().compare(**options)
    for note in result.notes:
        print_warning(note)
    if not as_json:
        result.notes.clear()
    return _print_verdict(result, as_json)


def _print_verdict(result: GateResult, as_json: bool) -> int:
    from whip.report.terminal.gate import format_gate

    if as_json:
        print_json(result.to_json())
    else:
        print_lines(format_gate(result))
    return result.exit_code


@click.command()
@_add_version_options
@click.option("--gate", type=FILE, metavar="FILE", help="The gate.json that CI made, if the gate did not run here.")
@_key_option
@json_option
def approve(as_json: bool, **options: Any) -> None:
    """Sign a receipt for the version on disk, whose latest gate must have passed.

    \b
    Example:
      whip approve --key ~/.ssh/id_ed25519
    """
    approval = open_project().approve(**options)
    for note in approval.notes:
        print_stderr(f"note: {note}")
    if as_json:
        print_json(approval)
    else:
        print_lines(f"approved {approval.workflow} {approval.version} as {approval.approver}: {approval.file}")


@click.command()
@_add_version_options
@json_option
def trust(as_json: bool, **options: Any) -> int:
    """Check whether the version on disk has a listed approver's receipt. Exit 1 if not.

    \b
    Example:
      whip trust
    """
    from msgspec.structs import asdict

    result = open_project().trust(**options)
    if as_json:
        print_json({"status": result.status, **asdict(result)})
    else:
        print_lines(f"{result.status} {result.workflow} {result.version}".rstrip() + f": {result.reason}")
    return 0 if result.trusted else Refused.exit_code


@click.command()
@_add_version_options
@click.option(
    "--claim",
    "claims",
    type=(str, click.Choice(["up", "down"], case_sensitive=False)),
    multiple=True,
    metavar="METRIC up|down",
    help="Claim that a metric will change, in the ledger that `whip claims` checks. Repeatable.",
)
@click.option("--note", metavar="TEXT", help="The rationale for the claims.")
@click.option("--ledger", type=FILE, metavar="FILE", help="The ledger of claims.  [default: improvements.yml]")
@click.option("--metrics", type=FILE, metavar="FILE", help="Take the claims' baselines from here, not from live runs.")
@click.option("--republish", is_flag=True, help="Run the publish command again for the current release.")
@json_option
def release(as_json: bool, **options: Any) -> int:
    """Make the trusted version on disk current, and only then run [release] publish.

    \b
    Example:
      whip release --claim gauges.std.tokens.mean down --note "cut the examples"
    """
    return _print_release(open_project().release(**options), as_json)


@click.command()
@json_option
def releases(as_json: bool) -> None:
    """List the releases and rollbacks, newest first.

    \b
    Example:
      whip releases
    """
    from whip.report.terminal.releases import format_releases

    history = open_project().releases()
    if as_json:
        print_json_lines(history)
    else:
        print_lines(format_releases(history))


@click.command()
@click.argument("version")
@_key_option
@json_option
def rollback(as_json: bool, **options: Any) -> int:
    """Make an earlier release current again, under a signature of its own.

    VERSION is the first digits of one that `whip releases` lists.

    \b
    Example:
      whip rollback 3fa9c2d41b07 --key ~/.ssh/id_ed25519
    """
    return _print_release(open_project().rollback(**options), as_json)


def _print_release(result: Released, as_json: bool) -> int:
    from whip.report.terminal.releases import format_released

    if as_json:
        print_json(result)
    else:
        print_lines(format_released(result))
    for note in result.notes:
        print_stderr(f"note: {note}")
    if result.problem:
        print_stderr(f"error: the version is current, but publishing failed: {result.problem}")
        print_stderr("hint: `whip release` tries the publish command again")
    return Outage.exit_code if result.problem else 0
