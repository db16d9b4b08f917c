"""Reads and writes `releases/history/`: one file per release or rollback, each naming the receipt that allowed it."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from whip.config.settings import Settings
from whip.errors import WhipError
from whip.files import write_files
from whip.receipts.repository import FORMAT, RECEIPT_DIRECTORY, VERSION_DIGITS, Receipt, ReceiptRepository

HISTORY_DIRECTORY = f"{RECEIPT_DIRECTORY}/history"


class Release(Struct, frozen=True):
    """A release or rollback that made `version` current."""

    kind: Literal["release", "rollback"]
    workflow: str
    version: str
    made_at: int
    """Microseconds since 1970."""
    approver: str
    file: str
    receipt: Receipt
    edition: str
    """The id of the stored program source. A store that never ran the version lacks it."""
    previous: str | None = None
    claims: tuple[str, ...] = ()
    """The ids of the claims that were pending in the claims file."""
    published: bool | None = None
    """Whether `[release] publish` succeeded. None if it has not finished, or ran with another store."""


class _HistoryEntry(Struct, frozen=True):
    """The content of a release history file: the fields of a `Release` that cannot be read from its receipt."""

    format: int
    workflow: str
    receipt: str
    made_at: int
    edition: str
    previous: str | None
    claims: tuple[str, ...]


def read_release_files(settings: Settings) -> list[Release]:
    """Return the releases in the history directory, except those whose receipt has been deleted."""
    entries = [_read_entry(path) for path in sorted((settings.root / HISTORY_DIRECTORY).glob("[!.]*.json"))]
    repository = ReceiptRepository(settings)
    receipts = {
        file: receipt
        for workflow in {entry.workflow for entry in entries}
        for file, receipt in repository.iter_unverified(workflow)
    }
    return [
        Release(
            "rollback" if receipt.kind == "rollback" else "release",
            receipt.workflow,
            receipt.version,
            entry.made_at,
            receipt.approver,
            entry.receipt,
            receipt,
            entry.edition,
            entry.previous,
            entry.claims,
        )
        for entry in entries
        if (receipt := receipts.get(entry.receipt))
    ]


def write_release_file(settings: Settings, release: Release) -> None:
    """Write the history file of `release`, unless it exists."""
    name = f"{HISTORY_DIRECTORY}/{release.workflow}-{release.made_at}-{release.version[:VERSION_DIGITS]}.json"
    path = settings.root / name
    if path.exists():
        return
    entry = _HistoryEntry(
        FORMAT, release.workflow, release.file, release.made_at, release.edition, release.previous, release.claims
    )
    try:
        write_files({path: msgspec.json.format(msgspec.json.encode(entry), indent=2) + b"\n"})
    except OSError as error:
        raise WhipError(f"cannot write {name}: {error.strerror}") from None


def _read_entry(path: Path) -> _HistoryEntry:
    name = f"{HISTORY_DIRECTORY}/{path.name}"
    try:
        entry = msgspec.json.decode(path.read_bytes(), type=_HistoryEntry)
    except OSError as error:
        raise WhipError(f"cannot read {name}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise WhipError(f"{name} is damaged: {error}", "restore it from git") from None
    if entry.format > FORMAT:
        raise WhipError(f"{name} has format {entry.format}, and this whip reads up to {FORMAT}", "upgrade whip")
    return entry
