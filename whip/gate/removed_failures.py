"""Adds the failures of removed pins to a gate's result, so that its bars count them as `settle` does."""

from collections.abc import Sequence

from whip.experiments.removed_pins import RemovalLog, find_removed_failures, format_removed_failures
from whip.gate.result import GateResult, GaugeDefinition
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.store.backends.base import Database


def add_removed_failures(
    result: GateResult,
    definitions: Sequence[GaugeDefinition],
    db: Database,
    pins: PinRepository,
    headers: Sequence[PinHeader],
) -> None:
    """Set `result.removed_failures` and add notes. `headers` are all current pins of the workflow."""
    removed = RemovalLog(db, pins.directory).load_pins({header.checksum for header in headers})
    for definition in definitions if removed else ():
        if definition.scale.bar:
            failures = find_removed_failures(removed, result.workflow, definition.gauge, definition.scale, headers)
            if failures.counted:
                result.removed_failures[definition.name] = len(failures.counted)
            lines = format_removed_failures(len(failures.counted), failures.excused)
            result.notes += (f"{definition.name}: {line}" for line in lines)
