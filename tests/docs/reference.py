"""Writes docs/cli.md from `--help`: `python -m tests.docs.reference`."""

import re

import click

from tests.support.cli import Cli
from tests.support.docs_runner import ROOT
from whip.cli.main import COMMAND_GROUPS, cli

FILE = ROOT / "docs/cli.md"
REGENERATE = "python -m tests.docs.reference"

_HEADER = f"""\
# Command reference

This is what `whip COMMAND --help` prints, less the two options that every command takes: `--json`, for one object or
one per line, and `--help`. Exit codes are in [running](running.md). `{REGENERATE}` writes this page.
"""


def get_subcommand(group, name):
    return group.get_command(click.Context(group), name)


def iterate_help_texts(*names, parents=(), group=cli):
    """Yield the command path and help text of each command in `names` and of its subcommands."""
    for name in names:
        path = (*parents, name)
        yield path, Cli(ROOT)(*path, "--help", env={"COLUMNS": "120"}).assert_ok().out
        if isinstance(command := get_subcommand(group, name), click.Group):
            yield from iterate_help_texts(*command.commands, parents=path, group=command)


def build_reference():
    contents = ["| To | Commands |", "| --- | --- |"]
    sections = []
    for heading, names in COMMAND_GROUPS.items():
        contents.append(f"| {heading} | {', '.join(f'[{name}](#whip-{name})' for name in names)} |")
        for path, text in iterate_help_texts(*names):
            trimmed = re.sub(r"(?m)^  (--json|-h, --help) .*\n", "", text)
            trimmed = re.sub(r"\nOptions:\n(?! )", "", trimmed)
            sections.append(f"## whip {' '.join(path)}\n\n```text\n{trimmed}```\n")
    return "\n".join([_HEADER, *contents, "", *sections])


if __name__ == "__main__":
    FILE.write_text(build_reference(), encoding="utf-8")
