"""Finds `.whip` files and type-checks them without loading their tools or models."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from whip.errors import WhipError, suggest_name

if TYPE_CHECKING:
    from whip.language.compiler import CompileResult

MAX_PROGRAM_BYTES = 64 * 1024 * 1024
_SUFFIX = ".whip"
_TEST_OR_INCLUDE_PATTERN = r"""(?:test|include)\s*(?:["#]|//)"""
_EXCLUDED_DIRECTORIES = ("node_modules", "site-packages", "__pycache__")


def read_program_text(
    name: str, path: Path, read: Callable[[str], bytes] = lambda path: Path(path).read_bytes()
) -> str:
    if path.stat().st_size > MAX_PROGRAM_BYTES or not path.is_file():
        raise WhipError(f"{name} is not a program: expected a regular file of at most {MAX_PROGRAM_BYTES:,} bytes")
    try:
        return read(str(path)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise WhipError(f"{name} is not UTF-8 text", "save it as UTF-8") from None


def check_programs(root: Path, paths: Sequence[str | Path], *, for_tests: bool = False) -> dict[str, CompileResult]:
    """Check the files and directories in `paths` (relative to `root`, else to the cwd); return results by file name."""
    for path in filter(is_python_program, paths):
        hint = "`whip log RUN` shows a run's steps, and `pytest --whip-pins` tests the pins"
        raise WhipError(f"{Path(path).name} is a Python program, which has no rules or `test` blocks", hint)
    resolved_paths = [_resolve_path(root, path) for path in paths]
    explicit_files = {resolved: True for resolved in resolved_paths if not resolved.is_dir()}
    files = {
        file: file in explicit_files
        for resolved in resolved_paths
        for file in (_iter_program_files(resolved) if resolved.is_dir() else [resolved])
    }
    results = (
        _check_file(root, file, is_explicit=is_explicit, for_tests=for_tests) for file, is_explicit in files.items()
    )
    return dict(filter(None, results))


def split_python_programs(root: Path, paths: Sequence[str | Path]) -> tuple[list[str | Path], list[str | Path]]:
    """Return (Python programs, other paths) for `paths`.

    A directory is searched for Python programs, and is also returned among the other paths.
    """
    programs = [path for path in paths if is_python_program(path)]
    others = [path for path in paths if path not in programs]
    for directory in filter(Path.is_dir, (_resolve_path(root, path) for path in others)):
        files = _iter_program_files(directory, ".py")
        programs += [file for file in files if re.search(rb"(?m)^@(whip\.)?workflow\b", file.read_bytes())]
    return programs, others


def is_python_program(path: str | Path) -> bool:
    return re.search(r"\.py(:\w+)?$", str(path)) is not None


def check_discovered_file(root: Path, file: Path) -> CompileResult | None:
    """Check a `file` found by test discovery. Return None if it is a library or has no tests."""
    result = _check_file(root, file, is_explicit=False, for_tests=True)
    return result[1] if result else None


def _check_file(root: Path, file: Path, *, is_explicit: bool, for_tests: bool) -> tuple[str, CompileResult] | None:
    # Prefer a name relative to the cwd, so that terminals can link a diagnostic to the file.
    base = next((directory for directory in (Path.cwd(), root) if file.is_relative_to(directory)), None)
    name = str(file.relative_to(base) if base else file)
    try:
        text = read_program_text(name, file)
    except OSError as error:
        raise WhipError(f"cannot read {name}: {error.strerror}") from None
    if for_tests and not is_explicit and not re.search(_TEST_OR_INCLUDE_PATTERN, text):
        return None
    from whip.language.compiler import check_source

    checked = check_source(name, text, lambda included: read_program_text(included, (base or root) / included))
    is_library = any(error.code == "no-workflow" for error in checked.errors)
    if is_library and not is_explicit and not any(error.code == "syntax" for error in checked.errors):
        return None  # A library is checked as part of each program that includes it.
    return name, checked


def _resolve_path(root: Path, path: str | Path) -> Path:
    for candidate in (root / path, Path(path).absolute()):
        if os.path.exists(candidate):  # noqa: PTH110 (Path's raises on a name that is too long)
            return Path(os.path.normpath(candidate))
    candidates = list_program_names((root / path).parent)
    raise WhipError(f"there is no file or directory {path}", suggest_name(Path(path).name, candidates))


def list_program_names(directory: Path) -> list[str]:
    """Return the names of the `.whip` and `.py` files in `directory`, for a suggestion."""
    return [file.name for suffix in (_SUFFIX, ".py") for file in directory.glob(f"?*{suffix}")]


def _iter_program_files(directory: Path, suffix: str = _SUFFIX) -> Iterator[Path]:
    for parent, subdirectories, files in os.walk(directory):
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith(".") and name not in _EXCLUDED_DIRECTORIES
        )
        yield from (Path(parent, name) for name in sorted(files) if name.endswith(suffix) and not name.startswith("."))
