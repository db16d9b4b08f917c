"""The results of `whip prune` and `whip forget`, and formatters for them and for `whip verify`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.report.terminal.formatting import format_count, format_list

if TYPE_CHECKING:
    from whip.maintenance.verification import Verification

_MAX_PROBLEMS = 50
_DRY_RUN = "this was a dry run: add --apply to delete"


class Pruned(Struct, kw_only=True):
    applied: bool
    runs: int
    """The number of live runs and rehearsals. Their child runs are deleted too, but not counted."""
    regenerations: int
    kept_unfinished: int
    freed_bytes: int | None = None
    """None in a dry run and for a PostgreSQL store."""


class Forgotten(Struct, kw_only=True):
    applied: bool
    runs: list[str]
    unfinished: list[str]
    """The ids in `runs` that had not finished. They are deleted too."""
    regenerations: list[str]
    pins: list[str]
    unreadable: list[str]
    """The runs that could not be searched because their logs are damaged."""
    files: list[str] = []
    """The reports, gate outputs and temporary files that are deleted, relative to the project."""
    remaining: list[str] = []
    """Each location that may still contain the value, with the reason. A dry run does not search the tables."""


def format_verification(result: Verification) -> Iterator[str]:
    unrepaired = [problem for problem in result.problems if not problem.repaired]
    checked = ", ".join(
        [format_count(result.runs, "run"), format_count(result.events, "event"), format_count(result.pins, "pin")]
    )
    yield f"verify: {format_count(len(unrepaired), 'problem') if unrepaired else 'ok'} ({checked})"
    for problem in result.problems[:_MAX_PROBLEMS]:
        location = f"{problem.run}: " if problem.run else ""
        yield f"  · {'repaired ' * problem.repaired}{location}{problem.problem}"
    if more := len(result.problems[_MAX_PROBLEMS:]):
        yield f"  … and {more:,} more: see --json"
    if result.unfolded:
        yield (
            "  · read but not replayed, because their pins are missing: "
            f"{format_count(result.unfolded, 'regeneration')}"
        )
    if any(problem.repairable for problem in unrepaired):
        yield "`whip verify --repair` rebuilds the stored data that differs from the log"


def format_pruned(pruned: Pruned) -> Iterator[str]:
    has_matches = pruned.runs or pruned.regenerations
    summary = format_count(pruned.runs, "run") + f" and {format_count(pruned.regenerations, 'regeneration')}" * bool(
        pruned.regenerations
    )
    freed = f", which freed {_format_size(pruned.freed_bytes)}" if pruned.freed_bytes else ""
    yield f"{'deleted' if pruned.applied else 'would delete'} {summary}{freed}" if has_matches else "nothing to prune"
    if pruned.kept_unfinished:
        yield f"  · kept: {format_count(pruned.kept_unfinished, 'unfinished run')}"
    if has_matches and not pruned.applied:
        yield _DRY_RUN


def format_forgotten(forgotten: Forgotten) -> Iterator[str]:
    groups = {"run": forgotten.runs, "regeneration": forgotten.regenerations, "pin": forgotten.pins}
    groups["file"] = forgotten.files
    has_matches = any(groups.values())
    if has_matches:
        yield f"{'deleted' if forgotten.applied else 'would delete'}, with their readings:"
        yield from (
            f"  {format_count(len(names), noun)}: {format_list(names, 5)}" for noun, names in groups.items() if names
        )
    else:
        yield "nothing to delete" if forgotten.remaining else "no run and no pin has that value"
    if forgotten.unfinished:
        yield f"  · not yet ended: {format_list(forgotten.unfinished, 5)}"
    if forgotten.pins:
        yield "  · a pin that was committed stays in git's history"
    if forgotten.unreadable:
        yield f"  · NOT SEARCHED, because their logs are damaged: {format_list(forgotten.unreadable, 5)}"
    if forgotten.remaining:
        yield "NOT ERASED:" if forgotten.applied else "would not erase:"
        yield from (f"  {location}" for location in forgotten.remaining[:_MAX_PROBLEMS])
        if more := len(forgotten.remaining[_MAX_PROBLEMS:]):
            yield f"  … and {more:,} more: see --json"
    if has_matches and not forgotten.applied:
        yield _DRY_RUN


def _format_size(byte_count: int) -> str:
    return f"{byte_count / 1e6:,.1f} MB" if byte_count >= 1_000_000 else f"{byte_count / 1e3:,.0f} kB"
