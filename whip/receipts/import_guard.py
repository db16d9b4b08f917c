"""Loads programs for commands that are not experiments, without running code that no receipt covers."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache
from pathlib import Path

from whip.loader.program_loader import LoadedProgram, PreImportCheck, ProgramLoader, ProgramSource
from whip.receipts.repository import ReceiptRepository, UntrustedError

_REFUSAL = "no receipt covers its code, so it runs only in experiments: `whip gate`, then `whip approve`"
_CACHE_SIZE = 32


class _ImportRefusedError(Exception):
    """Aborts the loading of a program whose tool code is not approved.

    It is not a `WhipError`, because callers catch those and try another program.
    """

    def __init__(self, loaded: LoadedProgram) -> None:
        self.loaded = loaded


class ImportGuard:
    """Prevents tool and judge code that no signed receipt covers from running, if approvers are configured."""

    def __init__(self, receipts: ReceiptRepository) -> None:
        self._receipts = receipts
        self._get_restricted = lru_cache(maxsize=_CACHE_SIZE)(_copy_restricted)

    def load_program(self, load: Callable[[PreImportCheck], LoadedProgram]) -> LoadedProgram:
        """Call `load` with an approval check that runs before the tools are imported, and return the program.

        If the tools are not approved, the program is returned without them and its `imports` is False.
        """
        try:
            return self.restrict_judges(load(self._check_tools))
        except _ImportRefusedError as refusal:
            return _copy_restricted(refusal.loaded)

    def load_file(self, loader: ProgramLoader, path: str | Path, root: str, models: Sequence[str]) -> LoadedProgram:
        return self.load_program(
            lambda check: loader.load_program(path, root=root, models=models, pre_import_check=check)
        )

    def restore_program(self, loader: ProgramLoader, source: ProgramSource) -> LoadedProgram:
        return self.load_program(lambda check: loader.restore_program(source, pre_import_check=check))

    def restrict_judges(self, loaded: LoadedProgram) -> LoadedProgram:
        """Return `loaded`, or a copy whose Python and command judges do not run if no receipt covers them."""
        if loaded.settings.release.approvers is None or loaded.judge_refusal or self._receipts.covers_judges(loaded):
            return loaded
        return self._get_restricted(loaded)

    def _check_tools(self, loaded: LoadedProgram) -> None:
        try:
            self._receipts.require_trust(loaded)
        except UntrustedError:
            raise _ImportRefusedError(loaded) from None


def _copy_restricted(loaded: LoadedProgram) -> LoadedProgram:
    restricted = copy(loaded)
    restricted.judge_refusal = _REFUSAL
    return restricted
