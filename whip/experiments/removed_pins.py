"""Tracks the readings of removed pins, so that removing failures cannot certify a later version.

The store covers every kind of removal. `whip unpin` also writes `pins/removed/CHECKSUM.json`, which is committed with
the pins, so that another store learns of the readings and of the reason.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from whip.errors import WhipError
from whip.files import write_files
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.scoring.readings import Reading, Scale, decode_reading
from whip.store.backends.base import Database
from whip.store.tables import evidence as tables


class RemovedPin(Struct, omit_defaults=True):
    scenario: str
    checksum: str
    workflow: str | None
    """None if only a pruned run of format 1 recorded it."""
    input_hash: str
    input_key: str | None
    sealed: bool
    readings: dict[str, list[Reading]] = {}
    """The distinct readings of its regenerations under any version, by gauge, without reasons."""
    reason: str = ""
    """Why it was removed. With a reason, its readings do not count."""

    def add_reading(self, gauge: str, reading: Reading) -> None:
        known = self.readings.setdefault(gauge, [])
        if (stripped := structs.replace(reading, reason="", reads={})) not in known:
            known.append(stripped)

    def has_failed(self, gauge: str, scale: Scale) -> bool:
        threshold = scale.normalized_threshold or 0
        return any((scale.normalize_reading(reading) or 0) < threshold for reading in self.readings.get(gauge, ()))


class RemovedFailures(Struct, frozen=True):
    """The removed pins that failed one gauge and whose inputs have no pin left."""

    counted: dict[str, str]
    """The names of those removed without a reason, by input key."""
    excused: dict[str, str]
    """The reasons of the others, by name."""


class RemovalLog:
    """Keeps track of removed pins, in the store `db` (if any) and in files under `pin_directory`."""

    def __init__(self, db: Database | None, pin_directory: Path) -> None:
        self._db = db
        self._directory = pin_directory / "removed"

    def load_pins(self, excluded: Collection[str] = ()) -> list[RemovedPin]:
        """Return every pin that has a regeneration or a removal file, except those with a checksum in `excluded`."""
        saved = {pin.checksum: pin for pin in self._read_files() if pin.checksum not in excluded}
        pins = {(pin.checksum, pin.sealed): pin for pin in saved.values()}
        if self._db:
            checksums = [checksum for checksum in tables.list_regenerated_pins(self._db) if checksum not in excluded]
            rows, pins_by_run = tables.iter_pin_regenerations(self._db, checksums), {}
            for run, checksum, name, workflow, input_hash, input_key, sealed in rows:
                pin = RemovedPin(name, checksum, workflow, input_hash, input_key, bool(sealed))
                pin.reason = saved[checksum].reason if checksum in saved else ""
                pins_by_run[run] = pins.setdefault((checksum, pin.sealed), pin)
            # Only the last reading of a run applies, because a corrected label or judge supersedes the others.
            latest = defaultdict[str, dict[str, Reading]](dict)
            for row in tables.iter_readings(self._db, pins_by_run):
                if (reading := decode_reading(row.reading)).counts:
                    latest[row.subject][row.gauge] = reading
            for run, readings in latest.items():
                for gauge, reading in readings.items():
                    pins_by_run[run].add_reading(gauge, reading)
        return list(pins.values())

    def remove_pins(self, repository: PinRepository, names: Sequence[str], reason: str) -> list[str]:
        """Delete the pins in `names`, record their removal, and return their names.

        With a `reason`, `names` may include pins that were deleted earlier, to record the reason for them.
        """
        known, existing = self.load_pins(), set(repository.list_names())
        deleted = ({pin.scenario for pin in known} & set(names)) - existing if reason else set()
        headers = {}
        for name in existing.intersection(names):
            with suppress(WhipError):  # A damaged pin can be removed too.
                (header,) = repository.load_headers([name])
                headers[header.checksum] = header
        repository.remove_pins(name for name in names if name not in deleted)
        removed = {pin.checksum: pin for pin in known if pin.checksum in headers or pin.scenario in deleted}
        for checksum, header in headers.items() if reason else ():  # Another store may have seen it fail.
            identity = header.recorded.workflow, header.recorded.input_hash, header.input_key
            removed.setdefault(checksum, RemovedPin(header.name, checksum, *identity, header.sealed))
        for pin in removed.values():
            self._save_pin(structs.replace(pin, reason=reason))
        return list(dict.fromkeys(names))

    def _save_pin(self, pin: RemovedPin) -> None:
        path = self._directory / f"{pin.checksum}.json"
        try:
            write_files({path: msgspec.json.format(msgspec.json.encode(pin), indent=2) + b"\n"})
        except OSError as error:
            raise WhipError(f"cannot write {path}: {error.strerror}") from None

    def erase_inputs(self, input_hashes: Collection[str]) -> None:
        """Delete the removal files of the pins whose `input_hash` is in `input_hashes`."""
        for path in self._directory.glob("*.json"):
            if _read_file(path).input_hash in input_hashes:
                path.unlink()

    def _read_files(self) -> list[RemovedPin]:
        return [_read_file(path) for path in sorted(self._directory.glob("*.json"))]


def _read_file(path: Path) -> RemovedPin:
    try:
        return msgspec.json.decode(path.read_bytes(), type=RemovedPin)
    except (OSError, msgspec.DecodeError) as error:
        raise WhipError(f"cannot read {path}: {error}", "restore it from git") from None


def find_removed_failures(
    removed: Iterable[RemovedPin], workflow: str, gauge: str, scale: Scale, sampled: Collection[PinHeader]
) -> RemovedFailures:
    """Return the pins of `workflow` in `removed` that failed `gauge` and share no input with a pin in `sampled`."""
    workflows = {None, workflow, *(header.recorded.workflow for header in sampled)}  # It may have been renamed.
    keys, hashes = {header.input_key for header in sampled}, {header.recorded.input_hash for header in sampled}
    failures = RemovedFailures({}, {})
    for pin in removed:
        is_replaced = pin.input_key in keys if pin.input_key else pin.input_hash in hashes
        if pin.workflow in workflows and not is_replaced and pin.has_failed(gauge, scale):
            if pin.reason:
                failures.excused[pin.scenario] = pin.reason
            else:
                failures.counted[pin.input_key or pin.input_hash] = pin.scenario
    return failures


def format_removed_failures(counted: int, excused: dict[str, str]) -> Iterator[str]:
    """Yield the lines that a verdict prints for `counted` removed failures and for those `excused`."""
    if counted:
        yield (
            f"failing inputs removed without a reason, which count against the bar: {counted:,} "
            "(restore their pins, or run `whip unpin NAME --reason TEXT`)"
        )
    if excused:
        reasons = "; ".join(list(dict.fromkeys(excused.values()))[:3])
        yield f"failing pins removed with a reason, which do not count: {len(excused):,} ({reasons})"
