"""Access to a project's files: its settings, programs, pins and data files."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

import os
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from whip.api.arguments import ModelSwaps, ProgramPath, to_tuple
from whip.config.settings import Settings
from whip.errors import WhipError

if TYPE_CHECKING:
    from whip.loader.program_loader import LoadedProgram, PreImportCheck, ProgramLoader
    from whip.pins.model import PinHeader
    from whip.pins.repository import PinRepository
    from whip.receipts.import_guard import ImportGuard
    from whip.receipts.repository import ReceiptRepository


class Workspace:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.root = settings.root

    @cached_property
    def loader(self) -> ProgramLoader:
        from whip.loader.program_loader import ProgramLoader

        return ProgramLoader(self.settings)

    @cached_property
    def pins(self) -> PinRepository:
        from whip.pins.repository import PinRepository

        return PinRepository(self.settings.pins)

    @cached_property
    def receipts(self) -> ReceiptRepository:
        from whip.receipts.repository import ReceiptRepository

        return ReceiptRepository(self.settings)

    @cached_property
    def import_guard(self) -> ImportGuard:
        from whip.receipts.import_guard import ImportGuard

        return ImportGuard(self.receipts)

    def inspect_program(self, program: ProgramPath, root: str | None = None, model: ModelSwaps = None) -> LoadedProgram:
        """Load `program` for a command that is not an experiment. Code that no receipt covers is not imported."""
        return self.import_guard.load_program(partial(self.load_program, program, root, model))

    def inspect_program_for_pins(
        self, headers: list[PinHeader], program: ProgramPath, root: str | None, model: ModelSwaps
    ) -> LoadedProgram:
        """Load the program that an experiment on `headers` would select, as `inspect_program` does."""
        from whip.experiments.selection import load_program_for_pins

        load = partial(load_program_for_pins, self.loader, headers, program, root, to_tuple(model))
        return self.import_guard.load_program(load)

    def load_program(
        self, program: ProgramPath, root: str | None = None, model: ModelSwaps = None, check: PreImportCheck = None
    ) -> LoadedProgram:
        """Load `program`. `check` is called before its tools are imported, and may raise to prevent that."""
        if not (program is None or isinstance(program, str | os.PathLike)):
            raise WhipError(f"a program is named by its path, not by a {type(program).__name__}", "pass `input=…`")
        return self.loader.load_program(program, root=root, models=to_tuple(model), pre_import_check=check)

    def load_release_candidate(
        self, program: ProgramPath, root: str | None = None, model: ModelSwaps = None, check: PreImportCheck = None
    ) -> LoadedProgram:
        """Load the program that `gate` would select. Pins are read only if the arguments do not identify it."""
        from whip.experiments.selection import load_program_for_pins

        with suppress(WhipError):
            return self.loader.load_program(program, root=root, models=to_tuple(model), pre_import_check=check)
        return load_program_for_pins(self.loader, self.pins.load_headers(), program, root, to_tuple(model), check)

    def load_program_for_pins(
        self,
        headers: list[PinHeader],
        program: ProgramPath,
        root: str | None,
        model: ModelSwaps,
        notes: list[str],
        *,
        keep_all: bool = False,
    ) -> tuple[LoadedProgram, list[PinHeader]]:
        """Return the program to evaluate on `headers`, and the headers that belong to its workflow.

        The number of excluded pins is reported in `notes`. With `keep_all`, no pin is excluded.
        """
        from whip.experiments.selection import filter_workflow_pins, load_program_for_pins

        loaded = load_program_for_pins(self.loader, headers, program, root, to_tuple(model))
        selected = headers if keep_all else filter_workflow_pins(loaded, headers)
        if excluded_count := len(headers) - len(selected):
            notes.append(f"left out {excluded_count:,} of another workflow than `{loaded.workflow.name}`")
        return loaded, selected

    def find_file(self, path: str | Path) -> Path:
        """Resolve a relative `path` against the working directory, or against the project if it exists only there."""
        return self.root / path if not Path(path).exists() and (self.root / path).exists() else Path(path)

    def find_relative_file(self, path: str | Path) -> Path:
        """Return `find_file(path)`, relative to the working directory if it is inside it.

        Finding fingerprints include the path, and must not depend on the project's location.
        """
        file = self.find_file(path)
        return Path(os.path.relpath(file)) if file.is_relative_to(Path.cwd()) else file

    def find_claims_file(self, path: str | Path | None) -> Path:
        return self.find_relative_file(self.root / "improvements.yml" if path is None else path)
