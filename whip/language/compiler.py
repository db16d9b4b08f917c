"""Compiles source text to a `Program` and its diagnostics."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from whip.errors import WhipError, suggest_name
from whip.language import ir
from whip.language.diagnostic_collector import CheckAbortedError, DiagnosticCollector, format_names
from whip.language.lower.includes import SourceBundle
from whip.language.lower.pattern_expansion import build_units
from whip.language.lower.workflows import ProgramChecker
from whip.language.parse.effects import PromptKind
from whip.language.syntax import Span
from whip.language.tests import Test
from whip.program.diagnostics import CheckFailedError, Diagnostic

type FileReader = Callable[[str], str]
"""Returns the text of an included file from its resolved path. Raises `OSError` or `WhipError`."""


class Prompt(Struct, frozen=True):
    """A prompt in the source. `sources[file][start:end]` is its string literal, including the quotes."""

    kind: PromptKind
    owner: str  # The name of the function, rule, action, agent or gauge that contains it.
    file: str
    start: int
    end: int
    text: str  # The literal's value, with `{{ }}` placeholders unevaluated.
    judge: bool  # Whether a judge uses it.


class Program(Struct, frozen=True, eq=False):
    path: str
    sources: dict[str, str]  # Text by path, for the main file and every included file.
    workflows: dict[str, ir.Workflow]
    roots: tuple[str, ...]  # The workflows that no other workflow invokes.
    digest: str  # Unaffected by layout, comments, marks, gauges, campaigns and tests.
    tests: tuple[Test, ...]
    prompts: tuple[Prompt, ...]
    warnings: tuple[Diagnostic, ...]

    def get_root(self, name: str | None = None) -> ir.Workflow:
        """Return the workflow `name`, or the only root workflow if `name` is None."""
        if name is None and len(self.roots) > 1:
            raise WhipError(f"{self.path} could start with {format_names(self.roots, 'or')}", "pick one with --root")
        if name is not None and name not in self.workflows:
            hint = suggest_name(name, list(self.workflows)) or f"it has {format_names(self.workflows)}"
            raise WhipError(f"{self.path} has no workflow `{name}`", hint)
        return self.workflows[self.roots[0] if name is None else name]


class CompileResult(Struct, frozen=True):
    diagnostics: tuple[Diagnostic, ...]  # Errors and warnings, in source order.
    program: Program | None  # None if there is an error outside the `test` blocks.

    @property
    def errors(self) -> tuple[Diagnostic, ...]:
        return tuple(diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error")


def check_source(path: str, text: str, read: FileReader, *, is_stored: bool = False) -> CompileResult:
    report = DiagnosticCollector(is_stored=is_stored)
    try:
        return _check_sources(path, text, read, report)
    except CheckAbortedError:
        return CompileResult(report.build_diagnostics(), None)


def _check_sources(path: str, text: str, read: FileReader, report: DiagnosticCollector) -> CompileResult:
    bundle = SourceBundle(path, text, read, report)
    if not bundle.workflows:
        if not report.error_count:
            hint = "begin it with `workflow Name`; a library is checked through a program that includes it"
            report.add_error("no-workflow", "this file has no workflow", Span(0, 0), hint)
        return CompileResult(report.build_diagnostics(), None)
    workflows = ProgramChecker(*build_units(bundle, report), report)
    diagnostics = report.build_diagnostics()
    if report.error_count:
        return CompileResult(diagnostics, None)
    program = Program(
        path=path,
        sources={name: file.source.text for name, file in bundle.files.items()},
        workflows=workflows.checked,
        roots=tuple(unit.name.text for unit in workflows.roots),
        digest=workflows.compute_digest(),
        tests=workflows.tests,
        prompts=tuple(_iter_prompts(bundle, workflows.judge_prompts)),
        warnings=tuple(diagnostic for diagnostic in diagnostics if diagnostic.severity == "warning"),
    )
    return CompileResult(diagnostics, program)


def _iter_prompts(bundle: SourceBundle, judge_prompts: set[Span]) -> Iterator[Prompt]:
    for path, file in bundle.files.items():
        for kind, owner, span, text, judge in file.prompts:
            start, end = span.start - file.source.base, span.end - file.source.base
            yield Prompt(kind, owner, path, start, end, text, judge or span in judge_prompts)


def compile_program(path: str, text: str, read: FileReader, *, is_stored: bool = False) -> Program:
    """Compile `text`, the content of `path`, loading includes with `read`. Raise `CheckFailedError` on errors.

    With `is_stored`, only errors that prevent execution are raised.
    """
    result = check_source(path, text, read, is_stored=is_stored)
    if result.program is None:
        raise CheckFailedError(result.diagnostics)
    return result.program
