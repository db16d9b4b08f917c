"""Writes HTML reports and compares runs."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    ModelSwaps,
    ProgramPath,
)
from whip.api.gauges import LiveScoring
from whip.api.resources import LazyStore, Runtime
from whip.api.run_queries import RunQueryService
from whip.api.workspace import Workspace
from whip.errors import WhipError, suggest_name

if TYPE_CHECKING:
    from collections.abc import Iterator

    from whip.experiments.case_runner import CaseRunner
    from whip.gate.result import GateResult
    from whip.loader.program_loader import LoadedProgram
    from whip.pins.model import PinHeader
    from whip.report.diff import ComparedRun, Difference
    from whip.report.html.cases import StoredBaseline
    from whip.report.html.view_model import Report


class ReportService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    scoring: LiveScoring
    queries: RunQueryService

    async def write_report(
        self,
        program: ProgramPath = None,
        *,
        root: str | None = None,
        model: ModelSwaps = None,
        baseline: ProgramPath = None,
        gate: str | Path | None = None,
        sealed: bool = False,
        out: str | Path | None = None,
    ) -> Report:
        """Write a version's stored results, or the saved `gate` result, as one HTML page. No model is called.

        The default is the project's program, or the last evaluated one if that has no results or was only a baseline.
        `out` is relative to the project and defaults to `report.html`. `sealed` includes the content of sealed pins.
        Each case is compared with its recording, or with its stored regeneration under the program `baseline`.
        """
        from whip.maintenance.output_files import is_report, register_output
        from whip.release.service import read_gate
        from whip.report.html.renderer import write_page

        file = self.workspace.root / (out or "report.html")
        is_named_page = out is not None and file.suffix.lower() in (".html", ".htm")
        if not is_named_page and file.is_file() and file.stat().st_size and not is_report(file):
            raise WhipError(f"{file} is not a report of whip's, so it was left alone", "name an .html file with --out")
        if gate is None:
            report = await self.build_stored_report(program, root, model, baseline=baseline, sealed=sealed)
        elif program or root or model or baseline:
            raise WhipError("a saved gate names its own program", "leave out --program, --root, --model and --baseline")
        else:
            report = await self.build_gate_report(read_gate(self.workspace.find_file(gate)), sealed=sealed)
        register_output(self.workspace.root, file)
        report.file = str(write_page(report, file))
        return report

    async def build_stored_report(
        self,
        program: ProgramPath,
        root: str | None,
        model: ModelSwaps,
        *,
        baseline: ProgramPath,
        sealed: bool = False,
        live: bool = True,
    ) -> Report:
        """Build the report that `write_report` writes. Without `live`, omit the live runs and the other versions."""
        from whip.experiments.case_runner import CaseRunner
        from whip.experiments.selection import filter_workflow_pins
        from whip.report.html.cases import build_stored_report

        if not self.store.exists:
            hint = "a report shows what `whip suppose` or `whip settle` found, so run one of those first"
            raise WhipError(f"nothing has run yet in {self.workspace.root}", hint)
        headers = self.workspace.pins.load_headers()
        loaded, notes = self._select_default_program() if program is None and root is None and not model else (None, [])
        if not (loaded or program or headers or self.workspace.settings.program):
            program = next(
                (self.runtime.context.get_source(row.edition).path for row in self.store.runs.search_runs(limit=1)),
                None,
            )
        loaded = loaded or self.workspace.inspect_program_for_pins(headers, program, root, model)
        headers = filter_workflow_pins(loaded, headers)
        async with CaseRunner(self.runtime.manager, loaded, self.workspace.pins, dry_run=True) as runner:
            old = await self._load_baseline(headers, baseline, root) if baseline else None
            report = await build_stored_report(runner, _format_program(loaded), headers, old, sealed=sealed)
            await self._add_history(report, runner, headers, live=live)
        if not live:
            report.versions = []
        report.notes[:0] = notes
        return report

    async def _load_baseline(self, headers: list[PinHeader], program: ProgramPath, root: str | None) -> StoredBaseline:
        from whip.experiments.case_runner import CaseRunner
        from whip.report.html.cases import StoredBaseline, select_records

        loaded = self.workspace.inspect_program_for_pins(headers, program, root, None)
        async with CaseRunner(self.runtime.manager, loaded, self.workspace.pins, dry_run=True) as runner:
            return StoredBaseline(_format_program(loaded), loaded.version, select_records(runner, headers))

    def _select_default_program(self) -> tuple[LoadedProgram | None, list[str]]:
        """Return the program to report on when none is named, with a note if it is not the project's program."""
        from whip.experiments.sample_order import decode_verdict
        from whip.gate.records import ReleaseHistory
        from whip.store.tables.evidence import list_version_sample_orders

        programs, db = list(self._iterate_evaluated_programs()), self.store.db
        name = (
            self.workspace.loader.get_relative_path(self.workspace.settings.program)
            if self.workspace.settings.program
            else None
        )
        default = next((loaded for loaded in programs if _format_program(loaded) == name), None)
        if default is None:
            if not programs:
                return None, []
            note = f"{name} has no regeneration, so this is {_format_program(programs[0])}, which was tried last"
            return programs[0], [note] if name else []
        # A gate also regenerates its baseline, but the candidate is the version of interest.
        verdicts = filter(None, map(decode_verdict, list_version_sample_orders(db, default.version)))
        latest, selected = max((verdict.made_at for verdict in verdicts), default=0), default
        for loaded in programs:
            gate = ReleaseHistory(db, loaded.settings).get_latest_gate(loaded.workflow.name, loaded.version)
            if gate and gate.made_at > latest and default.version in (gate.version, gate.baseline.version):
                latest, selected = gate.made_at, loaded
        note = f"this is {_format_program(selected)}, which was last gated against {name}"
        return selected, [] if selected is default else [note]

    async def build_gate_report(self, result: GateResult, *, sealed: bool = False) -> Report:
        from whip.experiments.case_runner import CaseRunner
        from whip.experiments.selection import filter_workflow_pins
        from whip.report.html.cases import build_gate_report

        if result.candidate.kind == "outputs":
            return build_gate_report(result)
        report = build_gate_report(
            result, self.workspace.pins, self.store.log if self.store.exists else None, sealed=sealed
        )
        if loaded := next(self._iterate_evaluated_programs(result.candidate.version or ""), None):
            async with CaseRunner(self.runtime.manager, loaded, self.workspace.pins, dry_run=True) as runner:
                await self._add_history(
                    report, runner, filter_workflow_pins(loaded, self.workspace.pins.load_headers())
                )
        return report

    async def _add_history(
        self, report: Report, runner: CaseRunner, headers: list[PinHeader], *, live: bool = True
    ) -> None:
        from whip.live_scores.gauge_summary import GaugeSummarizer
        from whip.report.html.time_series import add_time_series

        resolver = await self.scoring.refresh_scores(program=runner.loaded.source.path) if live else None
        await self.runtime.writer.call_store(
            lambda: add_time_series(
                report, runner, headers, GaugeSummarizer(self.runtime.context, runner.pins, resolver, runner.loaded)
            )
        )

    def _iterate_evaluated_programs(self, version: str | None = None) -> Iterator[LoadedProgram]:
        """Yield the programs on disk that have regenerations, most recent first, optionally only of `version`."""
        for row in self.store.runs.list_latest_regenerations() if self.store.exists else ():
            source = self.runtime.context.get_source(row.edition)
            # The candidate may since have been copied over the project's program.
            paths: list[ProgramPath] = [self.workspace.settings.program, source.path]
            for path in paths if version in (None, row.version) else ():
                with suppress(WhipError):
                    loaded = self.workspace.inspect_program(path, source.root, source.swaps)
                    if loaded.version == row.version:
                        yield loaded
                        break

    def diff_runs(
        self, a: str, b: str | None = None, *, program: ProgramPath = None, model: ModelSwaps = None
    ) -> Difference:
        """Return the differences between `a` and `b`, each a run or a pin. Nothing is executed.

        Without `b`, the pin `a` is compared with its latest regeneration, under `program` and `model` if given.
        """
        from whip.report.diff import compare_runs

        if b is not None and b.partition(":")[0].endswith((".whip", ".py")) and program is None:
            b, program = None, b
        if b is not None and (program or model):
            raise WhipError("--program and --model choose a pin's regeneration", "name one pin, and no second run")
        return compare_runs(
            self._read_diff_side(a), self._read_diff_side(b or self._find_regeneration(a, program, model))
        )

    def _read_diff_side(self, name: str) -> ComparedRun:
        from whip.report.diff import ComparedRun
        from whip.report.timeline import build_timeline, read_stored_log

        pins = self.workspace.pins
        if name in (names := pins.list_names()):
            pin = pins.load_pin(name)
            timeline, recorded = build_timeline(pin.recording.log, pin.cut_seq), pin.recording
            return ComparedRun(
                recorded.run, "recording", name, recorded.program, recorded.version, timeline.status, timeline
            )
        try:
            row = self.queries.find_run(name)
        except WhipError as error:
            raise WhipError(error.message, suggest_name(name, names) or error.hint) from None
        origin = pins.load_pin(row.scenario) if row.scenario in names and row.scenario else None
        timeline = build_timeline(read_stored_log(self.store.log, row.id, origin))
        return ComparedRun(
            row.id,
            row.mode,
            row.scenario,
            self.runtime.context.get_source(row.edition).path,
            row.version,
            row.status,
            timeline,
        )

    def _find_regeneration(self, name: str, program: ProgramPath, model: ModelSwaps) -> str:
        if name not in self.workspace.pins.list_names():
            self._read_diff_side(name)
            raise WhipError(f"`{name}` is a run, so name a second run or a pin to compare it with")
        (header,) = self.workspace.pins.load_headers([name])
        loaded = self.workspace.inspect_program_for_pins([header], program, None, model) if program or model else None
        for row in self.store.runs.list_regenerations(name) if self.store.exists else ():
            origin = self.store.log.read_start_event(row.id).origin
            if origin and origin.checksum == header.checksum and (loaded is None or loaded.version == row.version):
                return row.id
        qualifier = f" under {_format_program(loaded)} as it is now" if loaded else ""
        flags = f" --program {_format_program(loaded)}" if loaded else ""
        raise WhipError(f"the pin `{name}` has no regeneration{qualifier}", f"`whip suppose {name}{flags}` makes one")


def _format_program(loaded: LoadedProgram) -> str:
    return loaded.source.path + "".join(f" --model {swap}" for swap in loaded.source.swaps)
