"""Stored records of gates and releases."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct, structs

from whip.config.settings import Settings
from whip.gate.result import GateBasis, GateResult, VariantIdentity
from whip.gate.suite_changes import PinSnapshot
from whip.receipts.certificates import save_certificates
from whip.receipts.release_files import Release, read_release_files, write_release_file
from whip.receipts.repository import Certificate, Receipt
from whip.store.backends.base import Database
from whip.store.tables import releases

TOOL_CHANGED = "tool-changed:"
"""The rule prefix of the finding for a changed outward tool. It has the severity "info" if it was accepted."""

Acceptance = tuple[str, str, str]
"""An accepted change: "gauge" or "tool", its name, and its hash after the change."""


class GateRecord(Struct, frozen=True):
    """A gate result without its cases, which contain user data."""

    workflow: str
    version: str
    hash: str
    made_at: int
    error_count: int
    warning_count: int
    needs_review: bool
    baseline: VariantIdentity
    filters: tuple[str, ...]
    accepted_gauge_changes: tuple[str, ...]
    accepted_pin_changes: tuple[str, ...]
    basis: GateBasis
    baseline_means: dict[str, float]
    failed: tuple[PinSnapshot, ...] = ()
    """The pins that this version has failed, in this gate or an earlier one."""
    accepted_regressions: bool = False
    certificates: dict[str, Certificate] = {}
    accepted_tool_changes: tuple[str, ...] = ()

    @staticmethod
    def from_result(result: GateResult, failed: Iterable[PinSnapshot] = ()) -> GateRecord:
        baselines = {name: summary.baseline for name, summary in result.gauges.items()}
        means = {name: totals.mean for name, totals in baselines.items() if totals.mean is not None}
        derived: dict[str, Any] = {"version": result.candidate.version or "", "hash": result.compute_hash()}
        derived |= {"baseline_means": means, "failed": tuple(failed), "certificates": _collect_certificates(result)}
        accepted_rules = (finding.rule for finding in result.findings if finding.severity == "info")
        derived["accepted_tool_changes"] = tuple(
            rule.removeprefix(TOOL_CHANGED) for rule in accepted_rules if rule.startswith(TOOL_CHANGED)
        )
        return GateRecord(
            *(derived[name] if name in derived else getattr(result, name) for name in GateRecord.__match_args__)
        )


def _collect_certificates(result: GateResult) -> dict[str, Certificate]:
    """Return the candidate's own bars that `result` certifies, by gauge name. A filtered gate certifies none."""
    return {
        summary.exam.gauge: Certificate(status.bar, summary.exam.scale.normalized_threshold, status.n, status.audited)
        for summary in result.gauges.values()
        if (status := summary.standing) and status.verdict == "certified"
        if summary.exam.owner != "baseline" and not result.filters
    }


class GaugeSnapshot(Struct, frozen=True):
    """A program's gauge digests at a gate. Later gates against the recordings detect gauge edits with it."""

    workflow: str
    version: str
    program: str
    edition: str
    gauges: dict[str, str]
    passed: bool


class _Publication(Struct, frozen=True):
    release_made_at: int
    ok: bool


class ReleaseHistory:
    """Gates are recorded in the store. Releases are recorded there and in files, which a fresh store can read."""

    def __init__(self, db: Database, settings: Settings) -> None:
        self.db = db
        self._settings = settings

    def add_gate(self, gate: GateRecord) -> None:
        self._add_step(gate, "gate", gate.made_at, gate)
        save_certificates(self.db, gate.workflow, gate.version, gate.certificates, gate.made_at)

    def get_latest_gate(self, workflow: str, version: str) -> GateRecord | None:
        detail = releases.get_latest_step(self.db, "gate", workflow, version)
        return None if detail is None else msgspec.json.decode(detail, type=GateRecord)

    def add_snapshot(self, snapshot: GaugeSnapshot, timestamp: int) -> None:
        if self.list_snapshots(snapshot.workflow, snapshot.program)[:1] != [snapshot]:
            self._add_step(snapshot, "standard", timestamp, snapshot)

    def list_snapshots(self, workflow: str, program: str) -> list[GaugeSnapshot]:
        """Return the gauge snapshots of `workflow` in `program`, newest first."""
        snapshots = (
            msgspec.json.decode(row, type=GaugeSnapshot) for row in releases.list_steps(self.db, "standard", workflow)
        )
        return [snapshot for snapshot in snapshots if snapshot.program == program][::-1]

    def add_acceptances(self, workflow: str, version: str, acceptances: set[Acceptance], timestamp: int) -> None:
        for acceptance in sorted(acceptances - self.list_acceptances(workflow)):
            detail = msgspec.json.encode(acceptance).decode()
            releases.add_step(self.db, workflow, version, "acceptance", timestamp, detail)

    def list_acceptances(self, workflow: str) -> set[Acceptance]:
        rows = releases.list_steps(self.db, "acceptance", workflow)
        return {msgspec.json.decode(row, type=Acceptance) for row in rows}

    def add_receipt(self, receipt: Receipt, timestamp: int) -> None:
        self._add_step(receipt, "receipt", timestamp, receipt)

    def add_release(self, release: Release) -> None:
        self._add_step(release, "release", release.made_at, release)
        for recorded in self._list_stored_releases(None):  # Includes the releases of a format 1 store.
            write_release_file(self._settings, recorded)

    def add_publication(self, release: Release, ok: bool, timestamp: int) -> None:
        self._add_step(release, "publish", timestamp, _Publication(release.made_at, ok))

    def list_releases(self, workflow: str | None = None) -> list[Release]:
        """Return the releases of `workflow` (default: all workflows), oldest first."""
        attempts = (
            msgspec.json.decode(row, type=_Publication) for row in releases.list_steps(self.db, "publish", workflow)
        )
        published = {attempt.release_made_at: attempt.ok for attempt in attempts}
        in_files = [release for release in read_release_files(self._settings) if workflow in (None, release.workflow)]
        unique = {
            (release.made_at, release.workflow): release
            for release in (*in_files, *self._list_stored_releases(workflow))
        }
        return [structs.replace(unique[key], published=published.get(key[0])) for key in sorted(unique)]

    def _list_stored_releases(self, workflow: str | None) -> list[Release]:
        return [msgspec.json.decode(row, type=Release) for row in releases.list_steps(self.db, "release", workflow)]

    def is_stored(self, release: Release) -> bool:
        """Return whether `release` was made with this store, and so is not known only from a file."""
        return any(stored.made_at == release.made_at for stored in self._list_stored_releases(release.workflow))

    def get_current_release(self, workflow: str) -> Release | None:
        return next(reversed(self.list_releases(workflow)), None)

    def _add_step(
        self, record: GateRecord | GaugeSnapshot | Receipt | Release, step: str, timestamp: int, detail: Struct
    ) -> None:
        releases.add_step(
            self.db, record.workflow, record.version, step, timestamp, msgspec.json.encode(detail).decode()
        )
