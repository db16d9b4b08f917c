"""Creates pins from the traces of other tools."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import ProgramPath, Progress
from whip.api.pins import build_labels, validate_prefix
from whip.api.redaction import create_pin_screen
from whip.api.resources import Runtime
from whip.api.workspace import Workspace

if TYPE_CHECKING:
    from whip.config.file_schema import RedactionMode
    from whip.traces.importer import Imported


class ImportService(Struct, frozen=True):
    workspace: Workspace
    runtime: Runtime

    def import_traces(
        self,
        files: str | Path | Sequence[str | Path],
        *,
        name: str,
        program: ProgramPath = None,
        root: str | None = None,
        inputs: Mapping[str, str] | None = None,
        seal: float = 0.0,
        tags: Sequence[str] = (),
        personal_data: RedactionMode | None = None,
        progress: Progress | None = None,
    ) -> Imported:
        """Pin each trace in `files`, which are OTLP/JSON or Langfuse exports, without running anything.

        `inputs` maps a parameter of the workflow to a path in the trace. Traces that are already pinned are skipped.
        """
        from whip.effects.dispatcher import Dispatcher
        from whip.experiments.definitions import build_definitions
        from whip.runtime.executable_program import ExecutableProgram
        from whip.scoring.gauge_set import GaugeSet
        from whip.traces.importer import import_traces
        from whip.traces.input_mapping import InputMapper
        from whip.traces.reader import read_traces

        prefix, labels = validate_prefix(name), build_labels(tags=tags, seal=seal)
        loaded = self.workspace.load_program(program, root)
        mapper = InputMapper({name: declared.type for name, declared in loaded.workflow.inputs.items()}, inputs or {})
        paths = [files] if isinstance(files, str | Path) else files
        traces = read_traces([self.workspace.find_file(path) for path in paths])
        gauge_set = GaugeSet(loaded, Dispatcher(self.workspace.settings))
        definitions = build_definitions(ExecutableProgram(loaded).manifest, gauge_set)
        screen = create_pin_screen(self.workspace, self.runtime, personal_data)
        with screen.undo_on_refusal(pins := self.workspace.pins):
            return import_traces(traces, loaded, mapper, pins, prefix, labels, screen.screen_pin, definitions, progress)
