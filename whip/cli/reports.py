"""`whip report` and `whip diff`."""

from pathlib import Path

import click

from whip.cli.options import (
    FILE,
    create_completer,
    json_option,
    model_option,
    open_project,
    program_option,
    root_option,
)
from whip.cli.output import (
    print_json,
    print_lines,
    print_note,
    print_result,
)


@click.command()
@program_option
@root_option
@model_option
@click.option("--baseline", type=FILE, metavar="FILE", help="Compare with this program, and not the recordings.")
@click.option("--gate", type=FILE, metavar="FILE", help="Show this gate.json, and not the stored evidence.")
@click.option("--sealed", is_flag=True, help="Show the content of sealed pins, which invalidates the holdout.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE", help="Write here.  [default: report.html]")
@json_option
def report(
    program: Path | None,
    root: str | None,
    model: tuple[str, ...],
    baseline: Path | None,
    gate: Path | None,
    sealed: bool,
    out: Path | None,
    as_json: bool,
) -> None:
    """Write the verdict and the cases as one web page, which needs no network.

    It shows what `suppose` and `settle` have stored for the program as it is now, and asks no model. If the project's
    own program was not tried, or only as a gate's baseline, it shows the one that was.

    \b
    Example:
      whip report --program new.py --out report.html
    """
    from whip.report.html.verdict_text import format_report

    project = open_project()
    result = project.report(
        program, root=root, model=model, baseline=baseline, gate=gate, sealed=sealed, out=out and out.absolute()
    )
    for note in result.notes:
        print_note(note)
    if as_json:
        print_json(result.to_json())
    else:
        print_lines(format_report(result))


@click.command()
@click.argument("a", shell_complete=create_completer("pins"))
@click.argument("b", required=False, shell_complete=create_completer("runs"))
@click.option("--program", type=FILE, metavar="FILE", help="Take the pin's regeneration under this program.")
@model_option
@click.option("--full", is_flag=True, help="Show every step, and every value whole.")
@json_option
def diff(a: str, b: str | None, program: Path | None, model: tuple[str, ...], full: bool, as_json: bool) -> None:
    """Show what differs between A and B, each a run or a pin: in the input, the result and the steps.

    A pin alone is compared with its latest regeneration. Nothing is run.

    \b
    Examples:
      whip diff ins_8b3f28 last
      whip diff login-case --program new.py
    """
    from whip.report.diff import format_diff

    difference = open_project().diff(a, b, program=program, model=model)
    print_result(as_json, difference, format_diff(difference, full=full))
