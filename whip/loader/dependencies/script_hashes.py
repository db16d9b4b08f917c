"""Hashes the project scripts that a command names, and the files that those import or run."""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH108, PTH112, PTH113, PTH116, PTH118, PTH120, PTH122, PTH123, PTH202

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from whip.loader.dependencies.file_hashes import FileSnapshot, compute_hash
from whip.loader.dependencies.project_tree import MAX_SCANNED_BYTES, SCRIPT_SUFFIXES, SHELL_SUFFIXES
from whip.loader.imports.module_finder import ModuleFinder, SourceFile

_INTERPRETER = r"(.*/)?(python[\d.]*|(ba|da|z)?sh|node|ruby|perl|php|lua|Rscript|julia|deno|bun|source)"
_SHELL_TOKEN = r"[\w./*+@-]+"
_LOCAL_IMPORT = r"""(?:from|import|require(?:_relative)?)\s*\(?\s*["']([\w./-]+)["']"""


def hash_scripts(argv: Sequence[str], snapshot: FileSnapshot) -> dict[str, str]:
    """Return script hashes by relative path. Other files in `argv` are skipped: the command may write to them."""
    scanner = _ScriptScanner(snapshot)
    scanner.scan_command(argv, "")
    return scanner.hashes


class _ScriptScanner:
    def __init__(self, snapshot: FileSnapshot) -> None:
        self.hashes: dict[str, str] = {}
        self._snapshot = snapshot
        self._root = snapshot.files.root

    def scan_command(self, argv: Sequence[str], directory: str) -> None:
        after_interpreter = False
        for previous, argument in zip(("", *argv), argv, strict=False):
            if previous == "-m" and after_interpreter:
                self._scan_modules(self._root, [argument, f"{argument}.__main__"])
            elif re.fullmatch(r"-\w*c", previous) and after_interpreter:
                self._scan_modules(self._root, SourceFile("", None, argument.encode()).imported_names)
                self._scan_shell(argument, directory)
            elif not argument.startswith("-") or "=" in argument:
                is_program = after_interpreter or (not previous and "/" in argument)
                self._scan_argument(argument.rpartition("=")[2], directory, is_program)
            after_interpreter = bool(re.fullmatch(_INTERPRETER, argument)) or (
                after_interpreter and argument.startswith("-")
            )

    def _scan_shell(self, text: str, directory: str) -> None:
        for line in re.split(r"[\n;|&]", re.sub(r"(?m)(^|\s)#.*", "", text)):
            self.scan_command([token.lstrip("/") for token in re.findall(_SHELL_TOKEN, line)], directory)

    def _scan_argument(self, argument: str, directory: str, is_program: bool) -> None:
        if not argument.strip("*/.") or ("*" in argument and not argument.endswith(SCRIPT_SUFFIXES) and not is_program):
            return
        for base in dict.fromkeys(("", directory)):
            path = os.path.normpath(os.path.join(self._root, base, argument))
            relative = self._snapshot.files.get_project_path(path)
            if relative is None and argument.startswith("../") and argument.endswith(SCRIPT_SUFFIXES):
                relative = os.path.relpath(path, self._root)
            if relative is None:
                continue
            if "*" in relative:
                for match in self._snapshot.hash_matching_files(relative):
                    self._scan_script(match)
            elif is_program or relative.endswith(SCRIPT_SUFFIXES) or _has_shebang(path):
                self._scan_script(relative)

    def _scan_script(self, relative: str) -> None:
        path = os.path.normpath(os.path.join(self._root, relative))
        if os.path.isdir(path):
            self._scan_modules(path, ["__main__"])
        if relative in self.hashes or (digest := self._snapshot.hash_path(relative)) is None:
            return
        self.hashes[relative] = digest
        if os.path.getsize(path) > MAX_SCANNED_BYTES and not path.endswith(".py"):
            return
        content = self._snapshot.read_file(path)
        text, directory = content.decode(errors="replace"), os.path.dirname(relative)
        if path.endswith(".py") or re.match(r"#!.*(python|uv run)", text):
            self._scan_modules(os.path.dirname(path), SourceFile("", path, content).imported_names)
        elif path.endswith(SHELL_SUFFIXES) or re.match(r"#!.*sh\b", text):
            self._scan_shell(text, directory)
        elif suffix := os.path.splitext(path)[1]:
            for name in re.findall(_LOCAL_IMPORT, text):
                for candidate in (name, name + suffix, f"{name}/index{suffix}"):
                    self._scan_argument(candidate, directory, False)

    def _scan_modules(self, directory: str, names: Iterable[str]) -> None:
        search_paths = tuple(dict.fromkeys((directory, self._root, os.path.join(self._root, "src"))))
        for source in ModuleFinder(self._snapshot, search_paths).find_import_closure(names):
            if source.path is not None:
                self.hashes[os.path.relpath(source.path, self._root)] = compute_hash(source.content)
                _delete_stale_bytecode(source.path)


def _has_shebang(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.X_OK | os.R_OK)):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def _delete_stale_bytecode(path: str) -> None:
    """Delete `.pyc` files older than `path`. Python misses an edit that keeps the size and the mtime second."""
    directory, name = os.path.split(path)
    with suppress(OSError), os.scandir(os.path.join(directory, "__pycache__")) as entries:
        changed_at = os.stat(path).st_ctime_ns
        for entry in entries:
            if entry.name.startswith(name.removesuffix("py")) and entry.stat().st_mtime_ns <= changed_at:
                os.unlink(entry.path)
