"""Decides whether whip may reuse a project module that the host application has already imported.

Reuse lets the application and its tools share module state, such as a connection pool or a cache. whip did not observe
the import, so it first verifies that the files on disk are the ones from which the module was loaded.
"""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH113, PTH116, PTH118, PTH120, PTH123

import ast
import os
import sys
import time
from collections.abc import Iterator
from functools import cache
from types import ModuleType

from whip.decorators import EXECUTED_MODULE_CODE, HOST_IMPORT_TIMES, HOST_WORKFLOW_MODULES
from whip.loader.dependencies.ast_analysis import TopLevelStatement, get_callee_name
from whip.loader.dependencies.reachability import CodeAnalyzer
from whip.loader.imports.module_finder import SourceFile

_READ_FUNCTION_PREFIXES = ("open", "read", "load", "get_template")


def get_host_module(source: SourceFile) -> ModuleType | None:
    # A module with a workflow may be the application's script, or be imported under another name.
    declared = HOST_WORKFLOW_MODULES.get(os.path.realpath(source.path or "")) if HOST_WORKFLOW_MODULES else None
    module = sys.modules.get(declared or source.name)
    path = getattr(module, "__file__", None)
    is_same_file = (
        path is not None and source.path is not None and os.path.realpath(path) == os.path.realpath(source.path)
    )
    return module if is_same_file else None


def matches_source(module: ModuleType, source: SourceFile) -> bool:
    """Return whether `module` is known to have been executed from `source.content`."""
    if source.is_extension:
        return True  # An extension module cannot be loaded twice.
    try:
        if not source.is_override and os.stat(source.path or "").st_ctime < HOST_IMPORT_TIMES.get(module.__name__, 0):
            return True  # Its code may differ from a plain compilation, as under pytest.
        executed_code = EXECUTED_MODULE_CODE.get(module.__file__ or "")
        if executed_code is None and is_older_than_process(source.path or ""):
            # Ask the module's loader, which may have used a stale `.pyc` file.
            executed_code = module.__loader__.get_code(source.name)  # type: ignore[union-attr]
        return executed_code == compile(source.content, source.path or "", "exec", dont_inherit=True)
    except AttributeError, ImportError, OSError, SyntaxError, ValueError:
        return False


def is_older_than_process(path: str) -> bool:
    return os.stat(path).st_ctime < _get_process_start_time()


def infer_file_reads(source: SourceFile, analyzer: CodeAnalyzer, root: str) -> Iterator[tuple[int, str]]:
    """Yield (statement line, path) for each file that `source` may have cached before read tracking started.

    This is a heuristic based on the string literals in the module.
    """
    outline = analyzer.get_outline(source.name)
    for statement in outline.statements if outline else ():
        reached = (
            analyzer.analyze_statement(statement).statements
            if statement.holds_state and not statement.has_whip_decorator
            else ()
        )
        if any(map(_reads_files, reached)):
            names = {name for dependency in reached for name in _iter_path_candidates(dependency)}
            directories = {root, os.path.dirname(source.path or "")}
            paths = {os.path.join(directory, name) for directory in directories for name in names}
            yield from ((statement.node.lineno, path) for path in paths if os.path.isfile(path))


def _reads_files(statement: TopLevelStatement) -> bool:
    calls = (node for node in ast.walk(statement.node) if isinstance(node, ast.Call))
    return any(get_callee_name(call).startswith(_READ_FUNCTION_PREFIXES) for call in calls)


def _iter_path_candidates(statement: TopLevelStatement) -> Iterator[str]:
    """Yield the string literals of `statement`, alone and joined by `/`, as in `HERE / "prompts" / "reply.txt"`."""
    constants = (node for node in ast.walk(statement.node) if isinstance(node, ast.Constant))
    ordered = sorted(constants, key=lambda node: (node.lineno, node.col_offset))
    literals = [node.value for node in ordered if isinstance(node.value, str) and 0 < len(node.value) < 200]
    for start in range(len(literals)):
        yield from ("/".join(literals[start : start + length]) for length in (1, 2, 3))


@cache
def _get_process_start_time() -> float:
    """Return a lower bound on this process's start time in epoch seconds, or 0 if it is unavailable."""
    try:
        if sys.platform == "linux":
            with open("/proc/self/stat", "rb") as file:
                ticks = int(file.read().rpartition(b")")[2].split()[19])
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 0.02
        with os.popen(f"LC_ALL=C ps -o lstart= -p {os.getpid()}") as output:
            return time.mktime(time.strptime(output.read().strip()))
    except OSError, ValueError:
        return 0.0
