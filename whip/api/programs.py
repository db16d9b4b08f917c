"""Checks, tests and graphs programs, without a store, a model or a tool."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    ProgramPath,
)
from whip.api.workspace import Workspace
from whip.errors import WhipError, suggest_name
from whip.program.diagnostics import CheckFailedError, Diagnostic

if TYPE_CHECKING:
    from whip.language.compiler import CompileResult
    from whip.testing.results import SuiteResult

type Paths = str | Path | Sequence[str | Path] | None
"""Files or directories, relative to the project."""


class CheckResult(Struct, frozen=True):
    files: list[str]
    diagnostics: list[Diagnostic]

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "error"]

    @property
    def warnings(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.severity == "warning"]

    @property
    def ok(self) -> bool:
        return not self.errors


class ProgramService(Struct, frozen=True):
    workspace: Workspace

    def check_programs(self, paths: Paths = None, *, root: str | None = None) -> CheckResult:
        """Return the diagnostics of the programs in `paths`: by default the project's program, or else all programs.

        With `root`, each program must have a workflow of that name.
        """
        from whip.loader.discovery import split_python_programs

        paths = paths or self.workspace.settings.program
        python_programs, other_paths = split_python_programs(self.workspace.root, self._list_paths(paths))
        results = self._compile_programs(other_paths, may_be_empty=bool(python_programs)) if other_paths else {}
        python_diagnostics = [found for path in python_programs for found in self._check_python_program(path, root)]
        for checked in results.values():
            if root is not None and checked.program:
                checked.program.get_root(root)
        # Deduplicated, because each program that includes a library reports that library's diagnostics.
        diagnostics = dict.fromkeys(diagnostic for checked in results.values() for diagnostic in checked.diagnostics)
        names = [*results, *(self.workspace.loader.get_relative_path(path) for path in python_programs)]
        return CheckResult(names, [*diagnostics, *python_diagnostics])

    def _check_python_program(self, program: str | Path, root: str | None) -> list[Diagnostic]:
        """Return the diagnostics of `program`. It is imported too, unless it needs an approval that it lacks."""
        from whip.python_workflow.loading import check_program

        return check_program(self.workspace.loader, program, root, self.workspace.import_guard.load_program)

    def _list_paths(self, paths: Paths) -> Sequence[str | Path]:
        return [paths] if isinstance(paths, str | Path) else paths or [self.workspace.root]

    async def run_tests(self, paths: Paths = None, *, select: str | None = None) -> SuiteResult:
        """Run the `test` blocks of the programs in `paths`, by default of the whole project.

        `select` filters tests by a case-insensitive substring of the name. Raises `WhipError` if no test is selected.
        """
        from whip.rule_engine.program import RuleProgram
        from whip.runtime.compiled_program import CompiledProgram
        from whip.testing.results import SuiteResult
        from whip.testing.runner import run_test

        suite, names = SuiteResult([], []), []
        for checked in self._compile_programs(paths, for_tests=True).values():
            if (program := checked.program) is None:
                suite.errors.extend(error for error in checked.errors if error not in suite.errors)
                continue
            compiled = CompiledProgram(RuleProgram(program), self.workspace.settings.limits)
            for test in program.tests:
                names.append(test.name)
                if select is None or select.casefold() in test.name.casefold():
                    suite.tests.append(await run_test(test, compiled))
        if suite.tests or suite.errors:
            # A test in an included file runs once per including program. Identical results are listed once.
            return SuiteResult(list(dict.fromkeys(suite.tests)), suite.errors)
        if select is not None and names:
            raise WhipError(f"no test was selected: none has `{select}` in its name", suggest_name(select, names))
        hint = 'add one to a .whip file: test "its name" { … }. `pytest --whip-pins` tests a Python workflow'
        raise WhipError("no test was selected: there are no `test` blocks", hint)

    def render_graph(self, program: ProgramPath = None, *, root: str | None = None) -> str:
        """Return a Mermaid flowchart of the rules, facts and marks of `program`, or only of `root` and its callees."""
        from whip.report.graph import render_mermaid

        name, *others = results = self._compile_programs(program or self.workspace.settings.program)
        if others:
            raise WhipError(f"there are {len(results)} programs here", f"name one, such as {name}")
        if (checked := results[name].program) is None:
            raise CheckFailedError(results[name].diagnostics)
        return render_mermaid(checked, root)

    def _compile_programs(
        self, paths: Paths, *, for_tests: bool = False, may_be_empty: bool = False
    ) -> dict[str, CompileResult]:
        from whip.loader.discovery import check_programs

        search_paths = self._list_paths(paths)
        results = check_programs(self.workspace.root, search_paths, for_tests=for_tests)
        if not (results or for_tests or may_be_empty):
            raise WhipError(f"there is no program in {', '.join(map(str, search_paths))}", "`whip init` makes one")
        return results
