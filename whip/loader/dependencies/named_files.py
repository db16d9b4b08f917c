"""Finds the data files that code names in its text, for code that has not run and so has no observed reads."""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from whip.loader.dependencies.environment import is_dotenv_name
from whip.loader.dependencies.file_hashes import FileHashes, FileSnapshot
from whip.loader.dependencies.project_tree import MAX_SCANNED_BYTES
from whip.loader.dependencies.reachability import ReachableCode
from whip.loader.dependencies.script_hashes import hash_scripts

_MAX_DIRECTORY_ENTRIES = 64
_MAX_FILE_BYTES = 32 * 1024 * 1024
_MAX_NAME_LENGTH = 200


def list_function_files(code: ReachableCode, files: FileHashes) -> set[str]:
    """Return the dependency paths of the files that the string literals in `code` name."""
    literals = {
        node.value
        for statement in code.statements
        for node in ast.walk(statement.node)
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    return _resolve_names(literals, (module.source.path for module in code.modules if module.source.path), files)


def list_command_files(argv: Sequence[str], files: FileHashes) -> set[str]:
    """Return the dependency paths of the files that `argv` or one of its scripts names, without those scripts."""
    scripts = {path: Path(files.root, path) for path in hash_scripts(argv, FileSnapshot(files))}
    texts = (path.read_text(errors="replace") for path in scripts.values() if path.stat().st_size <= MAX_SCANNED_BYTES)
    names = {name for text in (*argv, *texts) for name in re.findall(r"[\w./+@-]+", text)}
    return _resolve_names(names, scripts.values(), files) - scripts.keys()


def _resolve_names(names: Iterable[str], sources: Iterable[str | Path], files: FileHashes) -> set[str]:
    """Return the dependency paths of the existing data files that `names` may refer to.

    Search the project root, the directory of each of `sources` and its parent, and the directories that `names` name.
    """
    root = Path(files.root)
    # Only the directory of a template such as "rubrics/{}.txt" is known.
    prefixes = (re.sub(r"[^/]*[{%*].*", "", name).strip("/") for name in names if len(name) <= _MAX_NAME_LENGTH)
    relative_names = {name for name in prefixes if name.strip("./") and name.isprintable()}
    bases = {root, *(parent for source in sources for parent in Path(source).parents[:2])}
    paths = set(_iter_existing(bases, relative_names))
    for directory in [path for path in paths if path.is_dir() and not root.is_relative_to(path)]:
        members = set(_iter_existing([directory], relative_names))
        entries = files.list_directory(str(directory))
        if not members and len(entries) <= _MAX_DIRECTORY_ENTRIES:
            members = {directory / name for name in entries}
        paths |= members
    keys = (files.locator.get_dependency_path(str(path)) for path in paths if _is_data_file(path))
    written, whip_paths = files.written.load_entries(), files.list_whip_paths()
    return {key for key in keys if key and key not in written and key.partition("/")[0] not in whip_paths}


def _iter_existing(directories: Iterable[Path], names: set[str]) -> Iterator[Path]:
    candidates = (Path(os.path.normpath(directory / name)) for directory in directories for name in names)
    return filter(Path.exists, candidates)


def _is_data_file(path: Path) -> bool:
    is_data = path.suffix != ".py" and not is_dotenv_name(path.name)
    return is_data and path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES
