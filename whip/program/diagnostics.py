"""Compiler errors and warnings, and their text format."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from whip.errors import WhipError


class Diagnostic(Struct, frozen=True):
    """One error or warning. `line` and `column` start at 1, and `column` counts characters."""

    severity: Literal["error", "warning"]
    code: str
    message: str
    file: str
    line: int
    column: int
    length: int
    source: str  # The source line, or an excerpt around `column` if the line is very long.
    hint: str | None = None
    label: str = ""  # Short text printed after the `^` markers.
    source_column: int = 1  # The column at which `source` begins.

    def render(self) -> str:
        start = self.column - self.source_column
        before, marked = (_escape_text(self.source[:start]), _escape_text(self.source[start : start + self.length]))
        gutter = " " * len(str(self.line))
        markers = " " * _measure_width(before) + "^" * max(_measure_width(marked), 1)
        lines = [
            f"{self.severity}[{self.code}]: {_escape_text(self.message)}",
            f"{gutter}--> {_escape_text(self.file)}:{self.line}:{self.column}",
            f"{gutter} |",
            f"{self.line} | {_escape_text(self.source)}".rstrip(),
            f"{gutter} | {markers} {_escape_text(self.label)}".rstrip(),
        ]
        return "\n".join([*lines, f"hint: {_escape_text(self.hint)}"] if self.hint else lines)


class CheckFailedError(WhipError):
    """Raised for a program with errors. `diagnostics` also includes its warnings."""

    exit_code = 1

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = tuple(diagnostics)
        super().__init__(
            render_diagnostics(diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error")
        )

    def __reduce__(self) -> tuple[type[CheckFailedError], tuple[tuple[Diagnostic, ...]]]:
        return CheckFailedError, (self.diagnostics,)


def render_diagnostics(diagnostics: Iterable[Diagnostic]) -> str:
    return "\n\n".join(diagnostic.render() for diagnostic in diagnostics)


def _escape_text(text: str) -> str:
    """Return `text` with tabs expanded and control characters escaped, so it is safe to print to a terminal."""
    text = text.replace("\t", "    ")
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _measure_width(text: str) -> int:
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)
