"""Shell completion candidates. Completion imports no tool and creates no store."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from whip.config.settings import Settings, find_settings
from whip.errors import WhipError

_MAX_RUNS = 50
_MAX_PROGRAMS = 20


def list_candidates(kind: str, params: dict[str, Any]) -> list[str]:
    """Return the names of `kind` to offer. `params` holds the command's parameters parsed so far."""
    try:
        return list(dict.fromkeys(_list_names(kind, find_settings(Path()), params)))
    except WhipError, OSError:  # A message would corrupt the prompt. The command reports the error when it runs.
        return []


def _list_names(kind: str, settings: Settings, params: dict[str, Any]) -> Iterable[str]:
    if kind == "models":
        return [*settings.models, "fixture"]
    if kind == "runs":
        return ["last", *_list_newest_runs(settings.store)]
    if kind in ("pins", "tags"):
        from whip.pins.repository import PinRepository

        repository = PinRepository(settings.pins)
        return (
            repository.list_names()
            if kind == "pins"
            else sorted(tag for pin in repository.load_headers() for tag in pin.tags)
        )
    from whip.loader.discovery import list_program_names
    from whip.loader.program_loader import split_program_name

    path, _ = split_program_name(params.get("program") or settings.program)
    programs = [settings.root / name for name in ([path] if path else list_program_names(settings.root))]
    declared = [name for program in programs[:_MAX_PROGRAMS] for name in _list_declared_names(kind, program)]
    if kind == "gauges":
        from whip.scoring.builtin_gauges import BUILTIN_GAUGES

        declared += BUILTIN_GAUGES
    return declared


def _list_newest_runs(address: str) -> list[str]:
    """Return the newest run ids of a SQLite store. PostgreSQL is skipped because connecting may be slow."""
    from contextlib import closing

    from whip.store.store import Store

    if not Path(address).is_file():
        return []
    with closing(Store(address)) as store:
        return [row.id for row in store.runs.search_runs(limit=_MAX_RUNS)]


def _list_declared_names(kind: str, path: Path) -> list[str]:
    from whip.language.compiler import compile_program

    def read_source(name: str) -> str:
        return Path(name).read_text("utf-8-sig", errors="replace")

    if path.suffix == ".py":
        from whip.python_workflow.source_scan import list_declared_names

        return list_declared_names(read_source(str(path)), kind)
    try:
        workflows = compile_program(str(path), read_source(str(path)), read_source).workflows
    except WhipError:
        return []
    return [name for workflow in workflows.values() for name in getattr(workflow, kind)]
