"""pytest collectors and items for `test` blocks and pins."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from whip.api.project import Project
from whip.errors import WhipError
from whip.language.tests import Test
from whip.loader.discovery import check_discovered_file
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.program.diagnostics import CheckFailedError
from whip.report.terminal.formatting import escape_text
from whip.rule_engine.program import RuleProgram
from whip.runtime.compiled_program import CompiledProgram
from whip.testing.runner import run_test

if TYPE_CHECKING:
    from whip.experiments.case_result import Case
    from whip.experiments.suppose import Supposition

_PIN_BATCH_SIZE = 256


class CollectionPlugin:
    def __init__(self, config: pytest.Config, *, tests: bool, pins: bool) -> None:
        self._config = config
        self._collect_tests, self._collect_pins = tests, pins
        self._projects: dict[Path, Project] = {}
        self._results: dict[PinItem, tuple[Supposition, Case]] = {}

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> pytest.File | None:
        if file_path.suffix == ".whip" and (self._collect_tests or parent.session.isinitpath(file_path)):
            return ProgramFile.from_parent(parent, path=file_path, collection=self)
        if file_path.suffix == ".json" and self._collect_pins and not file_path.name.startswith("."):
            with _convert_errors():
                # Open the parent of the pin directory: without `whip.toml`, the opened directory is the project root.
                project = self.open_project(file_path.parent.parent)
            if file_path.parent.resolve() == project.settings.pins.resolve():
                return PinFile.from_parent(parent, path=file_path, collection=self)
        return None

    def pytest_unconfigure(self) -> None:
        for project in set(self._projects.values()):
            project.close()

    def open_project(self, directory: Path) -> Project:
        if directory not in self._projects:
            project = Project(directory)
            self._projects[directory] = self._projects.setdefault(project.root, project)
        return self._projects[directory]

    def get_result(self, item: PinItem) -> tuple[Supposition, Case]:
        """Return the `suppose` result of `item`. The following pins run in the same batch, so model calls overlap."""
        if item not in self._results:
            config, items = self._config, item.session.items
            # A worker of pytest-xdist lists every item, but runs only some.
            upcoming = [item] if hasattr(config, "workerinput") else items[items.index(item) :]
            same_source = (other for other in upcoming if isinstance(other, PinItem) and other.source == item.source)
            batch = {other.name: other for other in islice(same_source, _PIN_BATCH_SIZE)}
            program = config.getoption("whip_program")
            options = {
                "program": program and config.invocation_params.dir / program,
                "model": config.getoption("whip_model"),
            }
            try:
                self._suppose_batch(item.project, batch, options)
            except WhipError:  # One damaged pin must not fail the others.
                self._suppose_batch(item.project, {item.name: item}, options)
        return self._results.pop(item)

    def _suppose_batch(self, project: Project, batch: dict[str, PinItem], options: dict[str, Any]) -> None:
        results = [project.suppose(list(batch), **options)]
        # A passing test must cover the whole program, so edits before the cut are exercised too.
        if unexercised_pins := [case.scenario for case in results[0].cases if case.unexercised]:
            results.append(project.suppose(unexercised_pins, from_start=True, **options))
        for result in results:
            if result.paused:
                raise WhipError(result.paused)
            self._results |= {batch[case.scenario]: (result, case) for case in result.cases}


class _WhipFile(pytest.File):
    def __init__(self, *, collection: CollectionPlugin, **options: Any) -> None:
        super().__init__(**options)
        self.collection = collection


class ProgramFile(_WhipFile):
    def collect(self) -> Iterator[pytest.Item]:
        with _convert_errors():
            project = self.collection.open_project(self.path.parent)
            if (checked := check_discovered_file(project.root, self.path)) is None:
                return
            if checked.program is None:
                raise CheckFailedError(checked.diagnostics)
        program, seen = CompiledProgram(RuleProgram(checked.program), project.settings.limits), Counter[str]()
        for test in checked.program.tests:
            seen[test.name] += 1
            name = escape_text(test.name) + (f"[{seen[test.name]}]" if seen[test.name] > 1 else "")
            yield BlockItem.from_parent(self, name=name, project=project, test=test, program=program)


class BlockItem(pytest.Item):
    def __init__(self, *, project: Project, test: Test, program: CompiledProgram, **options: Any) -> None:
        super().__init__(**options)
        self._project, self._test, self._program = project, test, program
        self.add_marker("whip_test")

    def runtest(self) -> None:
        result = self._project._services.runtime.run_sync(lambda: run_test(self._test, self._program))
        if result.status != "passed":
            _fail_test(result.message if result.status == "failed" else f"the test is invalid\n{result.message}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, self._test.location.line - 1, f"test: {self.name}"


class PinFile(_WhipFile):
    def collect(self) -> Iterator[pytest.Item]:
        with _convert_errors():
            (header,) = PinRepository(self.path.parent).load_headers([self.path.stem])
        if not header.sealed:  # Showing the result of a sealed pin would invalidate it as a holdout.
            yield PinItem.from_parent(self, name=header.name, collection=self.collection, header=header)


class PinItem(pytest.Item):
    def __init__(self, *, collection: CollectionPlugin, header: PinHeader, **options: Any) -> None:
        super().__init__(**options)
        self._collection = collection
        self.project = collection.open_project(self.path.parent.parent)
        self.source = self.project, header.recorded.program, header.recorded.workflow
        self.add_marker("whip_pin")
        self.extra_keyword_matches.update(header.tags, ["critical"] * header.critical)

    def runtest(self) -> None:
        from msgspec.structs import replace

        from whip.report.terminal.suppose import format_supposition
        from whip.scoring.builtin_gauges import BUILTIN_GAUGES

        with _convert_errors():
            result, case = self._collection.get_result(self)
        readings = {name: reading for name, reading in case.readings.items() if name not in BUILTIN_GAUGES}
        verdicts = {name: result.gauges[name].scale.is_passing(reading) for name, reading in readings.items()}
        unscored = [name for name, reading in readings.items() if reading.status in ("missing", "error")]
        if case.status in ("blocked", "error"):
            problem = f"the regeneration ended as {case.status}"
        elif failed := [name for name, passed in verdicts.items() if passed is False]:
            problem = f"it fails {', '.join(failed)}"
        elif unscored:
            problem = f"there is no reading of {', '.join(unscored)}"
        elif not any(verdicts.values()) and (case.status, case.result) != (case.recorded_status, case.recorded_result):
            problem = "no gauge says pass or fail, and the outcome is not the recorded one"
        elif any(reading.fixture for reading in case.readings.values()):
            pytest.skip("the pin used the fixture model, so its result is no evidence")
        else:
            return
        _fail_test("\n".join([problem, *format_supposition(replace(result, cases=[case]), one_by_one=True)]))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"pin: {self.name}"


def _fail_test(message: str) -> NoReturn:
    raise pytest.fail.Exception("\n".join(map(escape_text, message.split("\n"))), pytrace=False) from None


@contextmanager
def _convert_errors() -> Iterator[None]:
    """Report a `WhipError` as a pytest failure without a traceback."""
    try:
        yield
    except WhipError as error:
        _fail_test(str(error))
