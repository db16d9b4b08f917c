"""Parses documentation pages and executes their code blocks."""

import re
import shlex
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support.cli import Cli

ROOT = Path(__file__).parents[2]

# Run ids, hashes, durations and timestamps, which differ between executions.
_VOLATILE = r"ins_[0-9a-f]+|\b[0-9a-f]{12}\b|\+?\b\d[\d.,]*m?s\b|\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?"


@dataclass
class Block:
    language: str
    text: str
    preceding_paragraph: str


class Page:
    """A Markdown page. `name` is absolute or relative to docs/."""

    def __init__(self, name):
        self.path = ROOT / "docs" / name
        self.text = self.path.read_text(encoding="utf-8")

    @cached_property
    def tokens(self):
        return MarkdownIt().enable("table").parse(self.text)

    @property
    def fences(self):
        return [
            Block(token.info, token.content, self.tokens[index - 2].content)
            for index, token in enumerate(self.tokens)
            if token.type == "fence"
        ]

    def get_blocks(self, language):
        return [block.text for block in self.fences if block.language == language]

    def get_inline_tokens(self, *kinds):
        return [child for token in self.tokens for child in token.children or () if child.type in kinds]

    def get_table_rows(self, first_heading):
        """Return the cells of each row of the tables whose first column heading is `first_heading`."""
        tables = re.findall(rf"(?m)^\| {first_heading} \|.*\n.*\n((?:\|.*\n)+)", self.text)
        return [re.split(r" ?(?<!\\)\| ?", line)[1:-1] for table in tables for line in table.splitlines()]


class PageRunner:
    """Executes a page's code blocks in order, and asserts that each command prints the documented output.

    A block refers to a file if the preceding paragraph ends in "`NAME`:". A `diff` block then edits that file, a block
    after "Save" replaces it, and any other block must occur in it. Other Python blocks are executed.
    """

    def __init__(self, directory):
        self.directory = directory
        self.exit_codes = []
        self.python_output = ""

    def run_page(self, page):
        for block in page.fences:
            if file_match := re.search(r"`(\w+\.\w+)`:$", block.preceding_paragraph):
                self._apply_file_block(self.directory / file_match[1], block)
            elif block.language == "console":
                for command, expected in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text):
                    assert_output_matches(expected, self._run_command(command))
            elif block.language == "python":
                self.python_output = self._run_subprocess([sys.executable, "-c", block.text])
            elif block.language == "text" and block.preceding_paragraph.endswith("prints:"):
                assert_output_matches(block.text, self.python_output)
            else:
                raise AssertionError(f"unsupported {block.language!r} block:\n{block.text}")
        return self

    def _apply_file_block(self, file, block):
        if block.language == "diff":
            lines = block.text.splitlines(keepends=True)
            old, new = ("".join(line[1:] or line for line in lines if line[0] != other) for other in "+-")
            assert file.read_text().count(old) == 1, f"{file.name} must contain exactly once:\n{old}"
            file.write_text(file.read_text().replace(old, new))
        elif re.search(r"\b[Ss]ave\b", block.preceding_paragraph):
            file.write_text(block.text)
        else:
            assert block.text in file.read_text(), f"{file.name} does not contain:\n{block.text}"

    def _run_command(self, command):
        program, *args = shlex.split(command)
        if program == "cd":
            self.directory = self.directory.joinpath(*args)
            return ""
        if program != "whip":
            return self._run_subprocess([program, *args])
        outcome = Cli(self.directory)(*args)
        assert outcome.code in (0, 1, 3), f"{command}\n{outcome.err}"
        self.exit_codes.append((args[0], outcome.code))
        return outcome.out

    def _run_subprocess(self, argv):
        return subprocess.run(argv, cwd=self.directory, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def assert_output_matches(expected, actual):
    """Assert that `actual` matches `expected`, where `…` matches any text in a line or, alone on a line, any lines."""
    template, normalized = (re.sub(" +", " ", re.sub(_VOLATILE, "#", text)) for text in (expected, actual))
    pattern = "".join(
        r"(?:.*\n)*" if line.strip() == "…" else re.escape(line).replace("…", ".*") + r"\n"
        for line in template.splitlines()
    )
    assert re.fullmatch(pattern, normalized), f"expected output:\n{expected}\nactual output:\n{actual}"
