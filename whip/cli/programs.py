"""`whip check`, `whip test` and `whip graph`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from whip.cli.options import (
    FILE,
    json_option,
    open_project,
    root_option,
)
from whip.cli.output import (
    print_json,
    print_lines,
    print_stderr,
)
from whip.report.terminal.formatting import format_count

if TYPE_CHECKING:
    from whip.testing.results import SuiteResult


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=FILE)
@root_option
@json_option
def check(files: tuple[Path, ...], root: str | None, as_json: bool) -> int:
    """Find every error in programs without running them. It needs no model, key or tool.

    A directory means all the programs in it. With no FILE, the project's program is checked. Exits with 1 on an error.

    \b
    Example:
      whip check app.py triage.whip
    """
    from whip.program.diagnostics import render_diagnostics

    result = open_project().check(files, root=root)
    counts = {"error": len(result.errors), "warning": len(result.warnings)}
    if as_json:
        totals = {f"{name}s": count for name, count in counts.items()}
        print_json({"ok": result.ok, "files": result.files, **totals, "diagnostics": result.diagnostics})
    else:
        if result.diagnostics:
            print_stderr(render_diagnostics(result.diagnostics) + "\n")
        subject = result.files[0] if len(result.files) == 1 else format_count(len(result.files), "file")
        summary_parts = [format_count(count, name) for name, count in counts.items() if count]
        print_lines(f"{subject}: {', '.join(['ok'] * result.ok + summary_parts)}")
    return 0 if result.ok else 1


@click.command("test")
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=FILE)
@click.option("-k", "select", metavar="TEXT", help="Run only the tests whose name contains this text.")
@json_option
def run_tests(paths: tuple[Path, ...], select: str | None, as_json: bool) -> int:
    """Run the `test` blocks in files and directories, or in the whole project. No tool or model is called.

    Exits with 1 if a test fails or a program has errors, and with 2 if a test is invalid or none was selected.

    \b
    Example:
      whip test triage.whip -k urgent
    """
    from whip.program.diagnostics import render_diagnostics

    suite = open_project().test(paths, select=select)
    counts = {status: suite.count(status) for status in ("passed", "failed", "invalid")}
    if as_json:
        print_json({"ok": suite.ok, **counts, "tests": suite.tests, "errors": suite.errors})
    else:
        if suite.errors:
            print_stderr(render_diagnostics(suite.errors) + "\n")
        print_lines(_format_tests(suite))
        summary_parts = [f"{count:,} {status}" for status, count in counts.items() if count or status == "passed"]
        print_lines(
            ", ".join(summary_parts)
            + (f"; {format_count(len(suite.errors), 'error')} kept tests from running" * bool(suite.errors))
        )
    return 0 if suite.ok else 2 if counts["invalid"] else 1


def _format_tests(suite: SuiteResult) -> Iterator[str]:
    file = None
    for test in suite.tests:
        if test.file != file:
            yield (file := test.file)
        yield f"  {test.status if test.status == 'passed' else test.status.upper():<8}{test.name}"
        yield from (f"      {line}" for line in test.message.split("\n") if line)


@click.command()
@click.argument("program", required=False, type=FILE)
@click.option("--root", metavar="WORKFLOW", help="Draw only this workflow and those that it invokes.")
@json_option
def graph(program: Path | None, root: str | None, as_json: bool) -> None:
    """Print a program's rules, facts and marks as a Mermaid flowchart.

    \b
    Example:
      whip graph triage.whip
    """
    chart = open_project().graph(program, root=root)
    if as_json:
        print_json({"mermaid": chart})
    else:
        print_lines(chart.split("\n"))
