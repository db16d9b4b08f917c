"""Selects the files that a gate's verdict rests on, and that a receipt for it therefore binds."""

from collections.abc import Iterable, Mapping

from whip.experiments.case_result import Case
from whip.gate.result import GateBasis
from whip.loader.dependencies import keys
from whip.loader.dependencies.file_hashes import ABSENT
from whip.loader.program_loader import LoadedProgram
from whip.pins.repository import PinRepository
from whip.receipts import git


def add_basis_reads(basis: GateBasis, loaded: LoadedProgram, cases: Mapping[str, Case], pins: PinRepository) -> None:
    """Record in `basis` the hashes of the files that the gate's verdict depends on.

    These are the files that `cases` and their judges read, and those that outward tools read or import.
    """
    reads = {key: loaded.files.hash_path(key) or ABSENT for key in _list_outward_reads(loaded, cases, pins)}
    for tool in loaded.tools.values():  # An outward tool may have run in no recording.
        reads |= tool.importer.read_tracker.collect_hashes(tool.reference, {})
    judge_reads: dict[str, str] = {}
    for case in cases.values():
        reads |= case.reads
        for reading in case.readings.values():
            judge_reads |= reading.reads
    basis.reads.update(_select_files(loaded, reads))
    basis.judge_reads.update(_select_files(loaded, judge_reads))


def _list_outward_reads(loaded: LoadedProgram, names: Iterable[str], pins: PinRepository) -> set[str]:
    if not loaded.script_hashes_by_command and all(tool.repeatable for tool in loaded.tools.values()):
        return set()
    return {
        key
        for pin in map(pins.load_pin, names)
        if pin.trace.reads
        for recorded in pin.recorded_effects
        if recorded.effect.outward and recorded.effect.outcome
        for key in recorded.effect.outcome.reads
    }


def _select_files(loaded: LoadedProgram, reads: dict[str, str]) -> dict[str, str]:
    """Return the entries of `reads` that must be equal on every machine.

    If a subprocess ran, its reads are unknown, so add each project file that git does not ignore.
    """
    if keys.PROJECT_FILES in reads:
        ignored = git.list_ignored_paths(loaded.settings.root)
        names, directories = set(ignored), tuple(path for path in ignored if path.endswith("/"))
        project_files = {
            path: digest
            for path, digest in loaded.files.tree.get_scan().hashes.items()
            if path not in names and not path.startswith(directories) and keys.WRITTEN + path not in reads
        }
        reads = project_files | reads
    return keys.select_portable_reads(reads)
