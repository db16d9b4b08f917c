"""Formats releases and rollbacks."""

from collections.abc import Iterator, Sequence

from whip.receipts.release_files import Release
from whip.receipts.repository import RECEIPT_DIRECTORY, VERSION_DIGITS
from whip.release.service import Released
from whip.report.terminal.formatting import format_table, format_time


def format_released(result: Released) -> Iterator[str]:
    verb = "rolled back to" if result.kind == "rollback" else "released"
    yield f"{verb} {result.workflow} {result.version} (signed by {result.approver}: {result.file})"
    if result.previous:
        revoked = ", whose approval is revoked" * (result.kind == "rollback")
        yield f"  · it replaces {result.previous[:VERSION_DIGITS]}{revoked}"
    for claim in result.claimed:
        yield f"  · claim `{claim.id}`: {claim.metric} goes {claim.direction} from {claim.baseline:g}"
    yield f"  · commit {RECEIPT_DIRECTORY}/, so that other checkouts know of this {result.kind}"
    if result.published:
        yield "  · published"
    yield from (f"    {line}" for line in result.output.splitlines())


def format_releases(releases: Sequence[Release]) -> Iterator[str]:
    """Return a table of `releases`, which must be sorted newest first."""
    if not releases:
        return iter(["nothing has been released: `whip gate`, `whip approve`, then `whip release`"])
    current = {release.workflow: release for release in reversed(releases)}
    rows = [
        (
            format_time(release.made_at),
            release.workflow,
            release.version[:VERSION_DIGITS],
            release.kind,
            release.approver,
            {True: "done", False: "FAILED", None: ""}[release.published],
            "current" * (current[release.workflow] is release),
        )
        for release in releases
    ]
    return format_table(("when", "workflow", "version", "kind", "approver", "publish", "state"), rows)
