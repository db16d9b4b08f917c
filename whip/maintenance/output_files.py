"""Finds the files, other than pins and the store, that whip has written for a project."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from whip.config.settings import Settings

REPORT_SIGNATURE = b'<meta name="generator" content="whip">'
GATE_FILE_NAMES = ("gate.json", "findings.jsonl", "junit.xml", "summary.md", "report.html")

_REGISTRY = ".whip/outputs"
_TEMPORARY_NAME = re.compile(r"\.(.+)\.\d+")


def register_output(root: Path, path: Path) -> None:
    """Record that the report or gate directory `path` belongs to the project in `root`, so that `forget` finds it."""
    registry = root / _REGISTRY
    with suppress(OSError):  # The project may be read-only.
        if path not in _read_registry(root):
            registry.parent.mkdir(0o700, exist_ok=True)
            registry.with_name(".gitignore").write_text("*\n")
            with registry.open("ab") as stream:
                stream.write(os.fsencode(path) + b"\0")


def _read_registry(root: Path) -> list[Path]:
    try:
        return [Path(os.fsdecode(name)) for name in (root / _REGISTRY).read_bytes().split(b"\0") if name]
    except FileNotFoundError:
        return []


def is_report(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return REPORT_SIGNATURE in stream.read(400)
    except OSError:
        return False


def list_output_files(settings: Settings) -> list[Path]:
    """Return the project's reports and gate outputs, and the temporary files that a killed write left behind."""
    registered = set(_read_registry(settings.root))
    files = {path for path in registered if path.is_file() and is_report(path)}
    directories = dict(_walk_project(settings.root))
    for directory in {settings.pins, *registered, *(path.parent for path in registered)} - directories.keys():
        with suppress(OSError):
            directories[directory] = [path.name for path in directory.iterdir()]
    for directory, names in directories.items():
        is_in_project = directory.is_relative_to(settings.root)
        is_gate = directory in registered or (is_in_project and "gate.json" in names and "findings.jsonl" in names)
        for name in names:
            if temporary := _TEMPORARY_NAME.fullmatch(name):
                is_output = is_gate or directory == settings.pins or directory / temporary[1] in registered
            else:
                is_report_file = is_in_project and name.endswith((".html", ".htm")) and is_report(directory / name)
                is_output = is_report_file or (is_gate and name in GATE_FILE_NAMES)
            if is_output:
                files.add(directory / name)
    return sorted(path for path in files if path.is_file())


def _walk_project(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield (directory, file names) under `root`, except in installed packages, `.git` and nested projects."""
    for directory, subdirectories, names in root.walk():
        if "pyvenv.cfg" in names or (directory != root and "whip.toml" in names):
            subdirectories.clear()
        else:
            subdirectories[:] = [name for name in subdirectories if name not in (".git", "node_modules")]
            yield directory, names
