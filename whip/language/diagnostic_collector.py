"""Holds a program's source files and collects their errors and warnings."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, NoReturn

from whip.errors import suggest_name
from whip.language.limits import MAX_ERRORS, MAX_EXPANSION
from whip.language.syntax import Span
from whip.program.diagnostics import Diagnostic
from whip.program.spec import SourceLocation

_EXCERPT_RADIUS = 100  # Characters shown on each side of an error in a long line.
_MAX_CANDIDATES = 100


class CheckAbortedError(Exception):
    """Raised to stop checking after a fatal error has been added to the collector."""


class SourceFile:
    """One file of a program. Positions are global: this file's offset 0 is position `base`."""

    def __init__(self, path: str, text: str, base: int) -> None:
        self.path, self.text, self.base = path, text, base
        self._line_starts: list[int] = []

    def get_line(self, position: int) -> tuple[int, int, int]:
        """Return the line number of `position`, and the start and end offsets of that line."""
        if not self._line_starts:
            breaks = (match.end() for match in re.finditer(r"\r\n?|\n", self.text))
            self._line_starts = [int(self.text.startswith("\ufeff")), *breaks]
        line_number = max(bisect_right(self._line_starts, position - self.base), 1)
        end = self._line_starts[line_number] if line_number < len(self._line_starts) else len(self.text)
        return line_number, self._line_starts[line_number - 1], end


class _LazyNames:
    """An iterable that builds a list from `names` on first iteration, so unused hints cost nothing."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = names

    def __iter__(self) -> Iterator[str]:
        self._names = list(self._names)
        return iter(self._names)


class PendingDiagnostic(NamedTuple):
    """A diagnostic whose location and hint are not yet computed, because most captured diagnostics are discarded."""

    severity: Literal["error", "warning"]
    code: str
    message: str
    span: Span
    hint: str | None
    label: str = ""
    spelling: tuple[str, Iterable[str]] | None = None


class DiagnosticCollector:
    def __init__(self, *, is_stored: bool = False) -> None:
        self.is_stored = is_stored  # Whether the source was accepted and stored earlier, so runs may depend on it.
        self.sources: list[SourceFile] = []
        self.size = 0
        self.error_count = 0  # Excludes errors in `test` blocks, which do not prevent running the program.
        self._pending: dict[tuple[int, str, str], PendingDiagnostic] = {}
        self._distinct_error_count = 0
        self._captured: list[PendingDiagnostic] | None = None
        self._expanded_spans: set[tuple[int, int]] = set()
        self._expansion_size = 0

    def add_source(self, path: str, text: str) -> SourceFile:
        self.sources.append(SourceFile(path, text, self.size))
        self.size += len(text) + 1
        return self.sources[-1]

    def get_source(self, position: int) -> SourceFile:
        return self.sources[bisect_right(self.sources, position, key=lambda source: source.base) - 1]

    def get_text(self, span: Span) -> str:
        source = self.get_source(span.start)
        return source.text[span.start - source.base : span.end - source.base]

    def get_location(self, span: Span) -> SourceLocation:
        source = self.get_source(span.start)
        line, start, _ = source.get_line(span.start)
        return SourceLocation(source.path, line, max(span.start - source.base - start, 0) + 1)

    def add_error(self, code: str, message: str, span: Span, hint: str | None = None, label: str = "") -> None:
        self.add_pending(PendingDiagnostic("error", code, message, span, hint, label))

    def add_advisory_error(self, code: str, message: str, span: Span, hint: str | None = None) -> None:
        """Add an error for code that can still execute. In a stored program it is a warning, so its runs can finish."""
        self.add_pending(PendingDiagnostic("warning" if self.is_stored else "error", code, message, span, hint))

    def add_warning(self, code: str, message: str, span: Span, hint: str | None = None) -> None:
        self.add_pending(PendingDiagnostic("warning", code, message, span, hint))

    def add_unknown(
        self,
        code: str,
        message: str,
        span: Span,
        word: str,
        candidates: Iterable[str],
        hint: str | None = None,
        label: str = "",
    ) -> None:
        """Add an error for the unknown `word`. Suggest the closest of `candidates`, or use `hint` if none is close."""
        self.add_pending(PendingDiagnostic("error", code, message, span, hint, label, (word, _LazyNames(candidates))))

    def abort_check(self, code: str, message: str, span: Span, hint: str | None = None) -> NoReturn:
        self._pending[span.start, code, message] = PendingDiagnostic("error", code, message, span, hint)
        self.error_count += 1
        raise CheckAbortedError

    def add_pending(self, pending: PendingDiagnostic, in_test: bool = False) -> None:
        if self._captured is not None:
            self._captured.append(pending)
            return
        is_error = pending.severity == "error"
        self.error_count += is_error and not in_test
        key = (pending.span.start, pending.code, pending.message)
        if key not in self._pending:  # Source that is expanded twice is reported once.
            if is_error and self._distinct_error_count >= MAX_ERRORS:
                if in_test:
                    return
                self.abort_check("too-many-errors", f"checking stopped here, after {MAX_ERRORS} errors", pending.span)
            self._distinct_error_count += is_error
            self._pending[key] = pending

    @contextmanager
    def capture_diagnostics(self) -> Iterator[list[PendingDiagnostic]]:
        """Collect the block's diagnostics in the yielded list. The caller discards them or calls `add_pending`."""
        outer, self._captured = self._captured, []
        try:
            yield self._captured
        finally:
            self._captured = outer

    def count_use(self, fragment: Span, span: Span) -> None:
        """Count one use of `fragment`, at `span`. Every use after the first counts toward `MAX_EXPANSION`."""
        if (fragment.start, fragment.end) in self._expanded_spans:
            self.count_expansion(fragment.end - fragment.start, span)
        self._expanded_spans.add((fragment.start, fragment.end))

    def count_expansion(self, character_count: int, span: Span) -> None:
        self._expansion_size += character_count
        if self._expansion_size > MAX_EXPANSION:
            message = f"patterns, actions and shared blocks expand to more than {MAX_EXPANSION:,} characters"
            self.abort_check("too-large", message, span, "use facts or `each` for repeated work")

    def build_diagnostics(self) -> tuple[Diagnostic, ...]:
        """Return all diagnostics in source order."""
        return tuple(map(self.build_diagnostic, sorted(self._pending.values(), key=lambda pending: pending.span.start)))

    def build_diagnostic(self, pending: PendingDiagnostic) -> Diagnostic:
        source, location = self.get_source(pending.span.start), self.get_location(pending.span)
        _, line_start, line_end = source.get_line(pending.span.start)
        offset = line_start + location.column - 1
        first = max(line_start, offset - _EXCERPT_RADIUS)
        excerpt = source.text[first : min(line_end, offset + _EXCERPT_RADIUS)].rstrip("\r\n")
        length = max(min(pending.span.end - pending.span.start, first + len(excerpt) - offset), 1)
        hint = pending.hint
        if pending.spelling and len(pending.spelling[0]) < _EXCERPT_RADIUS:
            hint = suggest_name(pending.spelling[0], _select_candidates(*pending.spelling)) or hint
        message = pending.message if len(pending.message) < 500 else f"{pending.message[:500]}…"
        return Diagnostic(
            pending.severity, pending.code, message, location.file, location.line, location.column, length,
            excerpt, hint, pending.label, first - line_start + 1,
        )  # fmt: skip


def _select_candidates(word: str, candidates: Iterable[str]) -> list[str]:
    """Return the `_MAX_CANDIDATES` names most similar to `word` by a cheap metric, to bound the cost of a hint."""
    letters = set(word)
    names = sorted({name for name in candidates if name != word and len(name) < 2 * _EXCERPT_RADIUS})
    names.sort(key=lambda name: len(letters.symmetric_difference(name)) + abs(len(name) - len(word)))
    return names[:_MAX_CANDIDATES]


def format_names(names: Iterable[object], conjunction: str = "and") -> str:
    """Format `names` as "`a`, `b` and `c`", with `conjunction` before the last."""
    *others, last = [f"`{name}`" for name in names]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
