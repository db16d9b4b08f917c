"""Result types of `test` blocks."""

from typing import Literal

from msgspec import Struct

from whip.program.diagnostics import Diagnostic

type BlockStatus = Literal["passed", "failed", "invalid"]


class BlockProblem(Struct, frozen=True):
    """A test line that failed or that makes the test invalid."""

    file: str
    line: int
    column: int
    source: str
    message: str
    hint: str | None = None


class BlockResult(Struct, frozen=True):
    name: str
    workflow: str
    file: str
    line: int
    status: BlockStatus
    message: str = ""
    """The problems and a summary of the run, as lines of text."""
    problems: tuple[BlockProblem, ...] = ()


class SuiteResult(Struct, frozen=True):
    tests: list[BlockResult]
    errors: list[Diagnostic]
    """Compile errors of the programs whose tests could not run."""

    def count(self, status: BlockStatus) -> int:
        return sum(test.status == status for test in self.tests)

    @property
    def ok(self) -> bool:
        return bool(self.tests) and not self.errors and self.count("passed") == len(self.tests)
