"""`whip init`."""

import shlex
from pathlib import Path

import click

from whip.cli.options import (
    json_option,
)
from whip.cli.output import (
    print_json,
    print_lines,
)


@click.command()
@click.argument("directory", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--language",
    type=click.Choice(["python", "whip"]),
    default="python",
    show_default=True,
    help="The language of the workflow.",
)
@json_option
def init(directory: Path, language: str, as_json: bool) -> None:
    """Make a small working project in DIR, or here. It needs no key, and no file is overwritten.

    \b
    Example:
      whip init example
    """
    from whip.api.scaffold import create_project

    project = create_project(directory, language)
    if as_json:
        print_json(project)
        return
    print_lines(
        f"created {', '.join(project.created)} in {directory}"
        if project.created
        else f"{directory} has the files already"
    )
    print_lines(["", "Next:"])
    if Path(project.directory) != Path.cwd():
        print_lines(f"  cd {shlex.quote(project.directory if str(directory).startswith('-') else str(directory))}")
    for step in project.steps:
        print_lines([f"  # {step.why}", f"  {step.command}"])
