"""Evaluates candidates against the baseline with the paired evaluation that a gate uses."""

from collections.abc import Callable, Sequence

from whip.effects.budget import Budget
from whip.errors import Outage, WhipError
from whip.experiments.case_result import CaseOptions
from whip.gate.baseline import Baseline
from whip.gate.paired_evaluation import PairedEvaluation, build_gate_case, build_side
from whip.gate.result import CaseSide, GateCase, VariantIdentity
from whip.gate.suite_changes import build_definitions
from whip.gate.variant import EvaluationSettings, LocalVariant
from whip.improve.edits import find_forbidden_changes, find_forbidden_code_changes
from whip.language.compiler import compile_program
from whip.loader.discovery import read_program_text
from whip.loader.program_loader import LoadedProgram, ProgramSource
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.rule_engine.program import RuleProgram
from whip.runtime.run_manager import RunManager
from whip.testing.runner import run_tests


class InvalidCandidateError(Exception):
    """A candidate cannot be evaluated. `detail` is the underlying error text, which may quote the candidate."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason, self.detail = reason, detail


def _refuse_changes(changes: list[str]) -> None:
    if changes:
        detail = "\n".join(f"it changes {change}" for change in changes)
        raise InvalidCandidateError("it touches what a candidate may not", detail)


class CandidateEvaluator:
    def __init__(
        self,
        run_manager: RunManager,
        baseline: LoadedProgram,
        pins: PinRepository,
        budget: Budget,
        concurrency: int,
        progress: Callable[[int, int], None] | None,
    ) -> None:
        self.run_manager, self.baseline, self.pins, self.budget = run_manager, baseline, pins, budget
        self._concurrency, self._progress = concurrency, progress or (lambda done, total: None)
        self._baseline_variant = LocalVariant(run_manager, baseline, pins, budget)
        self.judges = self._baseline_variant.profile.gauges
        self.definitions = build_definitions(self.judges, self.judges, (), ())
        self.reads: dict[str, str] = {}
        """The project files that the baseline's tools and judges have read, with their hashes."""

    def load_candidate(self, files: dict[str, str]) -> LoadedProgram:
        """Load the baseline with `files` replaced. Raise `InvalidCandidateError` if that makes a forbidden change."""
        source, texts = self.baseline.source, dict[str, str]()

        def read_source(name: str) -> str:
            known = files.get(name, source.files.get(name))
            texts[name] = read_program_text(name, self.baseline.settings.root / name) if known is None else known
            return texts[name]

        try:
            if not source.is_python:  # Rules are compared before any tool that they name is imported.
                program = RuleProgram(compile_program(source.path, read_source(source.path), read_source))
                _refuse_changes(find_forbidden_changes(self.baseline.program, program))
            read_source(source.path)
            loaded = self.run_manager.context.loader.restore_program(
                ProgramSource(source.path, texts, source.root, source.swaps)
            )
            if source.is_python:
                _refuse_changes(find_forbidden_code_changes(self.baseline, loaded))
            self.run_manager.context.dispatcher.check_ready(loaded, self.budget)
        except WhipError as error:
            raise InvalidCandidateError("it does not pass `check`, or cannot be loaded", str(error)) from None
        return loaded

    async def require_tests(self, loaded: LoadedProgram) -> None:
        """Raise `InvalidCandidateError` if `loaded` fails a `test` block that the baseline passes."""
        limits = loaded.settings.limits
        if failing := [test for test in await run_tests(loaded.program, limits) if test.status != "passed"]:
            passed = {test.name for test in await run_tests(self.baseline.program, limits) if test.status == "passed"}
            if regression := next((test for test in failing if test.name in passed), None):
                raise InvalidCandidateError(f"it does not pass the test `{regression.name}`", regression.message)

    async def evaluate_alone(self, loaded: LoadedProgram, headers: Sequence[PinHeader]) -> list[GateCase]:
        """Evaluate `loaded` on the pins in `headers`, and return cases with it as both baseline and candidate."""
        variant = LocalVariant(self.run_manager, loaded, self.pins, self.budget)
        options = {header.name: CaseOptions() for header in headers}
        cases = list(
            (await variant.evaluate_pins(options, EvaluationSettings(self._concurrency), self._progress)).values()
        )
        for case in cases if loaded is self.baseline else ():
            self.reads |= case.reads
            for reading in case.readings.values():
                self.reads |= reading.reads
        names = [definition.name for definition in self.definitions]
        sides = [
            build_side(case, {name: case.readings[name] for name in names if name in case.readings}) for case in cases
        ]
        _require_no_outage([case.reason for case in cases if case.outage], sides)
        if invalid := next((case for case in cases if case.status == "error"), None):
            raise WhipError(f"the case `{invalid.scenario}` cannot run: {invalid.reason}", "pin it again, or unpin it")
        return [build_gate_case(header, side, side) for header, side in zip(headers, sides, strict=True)]

    async def compare_with_baseline(self, loaded: LoadedProgram, headers: Sequence[PinHeader]) -> list[GateCase]:
        baseline = Baseline(
            VariantIdentity("program", self.baseline.source.path, self.baseline.version), self._baseline_variant
        )
        candidate = LocalVariant(self.run_manager, loaded, self.pins, self.budget)
        evaluation = PairedEvaluation(candidate, baseline, self._concurrency, self._progress)
        await evaluation.evaluate_pins([header.name for header in headers], again=False)
        cases = evaluation.build_gate_cases(headers, self.definitions)
        results = (*evaluation.candidate_cases.values(), *evaluation.baseline_cases.values())
        sides = [side for case in cases for side in (case.candidate, case.baseline)]
        _require_no_outage([result.reason for result in results if result.outage], sides)
        return cases


def _require_no_outage(outage_reasons: list[str | None], sides: Sequence[CaseSide]) -> None:
    """Raise `Outage` if there are `outage_reasons` or `sides` has one, so that no outage decides a candidate."""
    outage_reasons += [reading.reason for side in sides for reading in side.readings.values() if reading.outage]
    if outage_reasons:
        raise Outage(outage_reasons[0] or "a provider is down")
