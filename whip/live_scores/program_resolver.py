"""Resolves a stored version to the program whose gauges apply to it."""

from contextlib import suppress
from pathlib import Path

from whip.errors import WhipError
from whip.loader.program_loader import LoadedProgram
from whip.receipts.import_guard import ImportGuard
from whip.receipts.repository import ReceiptRepository
from whip.runtime.context import RuntimeContext


class ProgramResolver:
    """Finds the program whose gauges score a stored run.

    Gauges are not part of a version, so those in the program file take precedence over those stored with the run.
    """

    def __init__(self, context: RuntimeContext, program: str | Path | None = None) -> None:
        """`program` is tried before the files that the runs were started from."""
        self._context = context
        self._guard = ImportGuard(ReceiptRepository(context.loader.settings))
        self._program = program
        self._cache: dict[object, LoadedProgram | None] = {}

    def resolve_program(self, edition: str, version: str | None) -> LoadedProgram | None:
        """Return the program whose gauges score the runs of `version`, or None if none loads.

        Prefer a program file that has `version`, then one that was edited, then the stored program with the id
        `edition`.
        """
        source = self._context.get_source(edition)
        paths = filter(None, (self._program, source.path, self._context.loader.settings.program))
        files = [loaded for path in paths if (loaded := self._load_file(path, source.root, source.swaps))]
        if not files and source.swaps and (unswapped := self._load_file(source.path, source.root, ())):
            return unswapped
        if files:
            return next((loaded for loaded in files if loaded.version == version), files[0])
        with suppress(WhipError):
            return self._guard.restore_program(self._context.loader, source)
        return None

    def _load_file(self, path: str | Path, root: str, swaps: tuple[str, ...]) -> LoadedProgram | None:
        key = path, root, swaps
        if key not in self._cache:
            self._cache[key] = None
            with suppress(WhipError):  # Stored readings can be shown even if the file is missing or invalid.
                self._cache[key] = self._guard.load_file(self._context.loader, path, root, swaps)
        return self._cache[key]
