"""Hashes the files that a program's Python and command judges run, without running any of them."""

import os

from whip.loader.dependencies.file_hashes import FileSnapshot
from whip.loader.dependencies.script_hashes import hash_scripts
from whip.loader.program_loader import LoadedProgram
from whip.program.spec import ExecJudge, PythonJudge


def hash_judge_files(loaded: LoadedProgram) -> dict[str, str]:
    """Return the SHA-256 of each module and script of the judges of `loaded`, by path relative to the project."""
    judges = [gauge.judge for gauge in loaded.workflow.gauges.values()]
    modules = [judge.python.partition(":")[0] for judge in judges if isinstance(judge, PythonJudge)]
    hashes = {
        os.path.relpath(file.path, loaded.settings.root): file.digest
        for file in loaded.importer.source_finder.find_import_closure(modules)
        if file.path
    }
    for judge in judges:
        if isinstance(judge, ExecJudge):
            hashes |= hash_scripts(judge.argv, FileSnapshot(loaded.files))
    return hashes
