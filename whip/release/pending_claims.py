"""Collects the claims of a release: those pending in the claims file, and those that `--claim` adds."""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from whip.errors import WhipError
from whip.gate.records import ReleaseHistory
from whip.loader.program_loader import LoadedProgram
from whip.monitoring.claim_evaluation import MetricsDocument, get_live_metric_error, parse_live_metric
from whip.monitoring.claims_file import DIRECTIONS, Claim, ClaimsFile
from whip.monitoring.live_claims import get_gauge_scales, load_series, read_metrics
from whip.receipts.repository import VERSION_DIGITS
from whip.store.backends.base import Database


class ClaimOptions(NamedTuple):
    claims: Sequence[tuple[str, str]]
    """(metric, direction) pairs."""
    note: str
    metrics: Path | None


class PendingClaims:
    """The claims of one release. `prepare_claims` validates them before the release, and `save_claims` writes them."""

    def __init__(self, file: Path, loaded: LoadedProgram, db: Database, options: ClaimOptions) -> None:
        self._file, self._loaded, self._db, self._options = file, loaded, db, options
        self._update: tuple[ClaimsFile, str] | None = None
        self.added: list[Claim] = []
        self.pending: tuple[str, ...] = ()
        self.notes: list[str] = []

    def prepare_claims(self) -> None:
        requested, note, metrics_file = self._options
        if note and not requested:
            raise WhipError("--note describes a claim", "add --claim METRIC up|down")
        if requested and not note:
            raise WhipError("a claim needs a note that says what was changed", 'add --note "…"')
        if not (requested or os.path.lexists(self._file)):
            return
        try:
            claims_file = ClaimsFile(self._file, may_be_new=True)
            claims = claims_file.parse_claims()
        except WhipError:
            if requested:
                raise
            self.notes.append(f"{self._file.name} has errors, so this release carries no claims: see `whip claims`")
            return
        metrics = read_metrics(metrics_file) if requested and metrics_file else None
        for metric, direction in requested:
            if direction not in DIRECTIONS:
                raise WhipError(f"--claim {metric} {direction}: the direction must be up or down")
            version = self._loaded.version[:VERSION_DIGITS]
            if any((c.metric, c.note, c.release) == (metric, note, version) for c in (*claims, *self.added)):
                continue  # The command is being repeated after its publish step failed.
            value = self._read_baseline(metric, metrics) if metrics_file else self._measure_baseline(metric)
            name = _generate_claim_id(note, {claim.id for claim in (*claims, *self.added)})
            self.added.append(Claim(name, metric, value, direction, "pending", note, version))
        self.pending = tuple(claim.id for claim in (*claims, *self.added) if claim.status == "pending")
        self._update = (claims_file, claims_file.render_with_claims(self.added)) if self.added else None

    def save_claims(self) -> None:
        if self._update:
            self._update[0].save_text(self._update[1])

    def _read_baseline(self, metric: str, metrics: MetricsDocument | None) -> float:
        if metrics is None or (value := metrics.get_value(metric)) is None:
            cause = "is missing" if metrics is None else "has no number at that path"
            raise WhipError(f"--claim {metric} takes its baseline from the --metrics file, which {cause}")
        return value

    def _measure_baseline(self, metric: str) -> float:
        """Return `metric` over the current release's live runs, else over all live runs, else from the gate."""
        workflow, history = self._loaded.workflow.name, ReleaseHistory(self._db, self._loaded.settings)
        scales = get_gauge_scales(self._loaded)
        if (error := get_live_metric_error(metric, scales)) or (parts := parse_live_metric(metric)) is None:
            raise WhipError(f"--claim {metric} {error or 'is not a metric of live runs; pass --metrics FILE'}")
        current, series = (
            history.get_current_release(workflow),
            load_series(self._db, workflow, *parts, scales[parts[0]]),
        )
        for since in (current.made_at if current else 0, 0):
            value, reading_count = series.summarize_since(since)
            if value is not None:
                self.notes.append(f"the baseline of {metric} is from live runs (N={reading_count:,})")
                return float(f"{value:.6g}")
        gate = history.get_latest_gate(workflow, self._loaded.version)
        if gate is None or parts[1] != "mean" or parts[0] not in gate.baseline_means:
            raise WhipError(f"--claim {metric} has no baseline: no live run has a reading of it", "give --metrics FILE")
        self.notes.append(f"no live run has a reading of {metric}, so its baseline is the gate's (regen)")
        return float(f"{gate.baseline_means[parts[0]]:.6g}")


def _generate_claim_id(note: str, taken: set[str]) -> str:
    stem = "-".join(re.findall(r"\w+", note.lower())[:5])[:60] or "claim"
    return next(name for n in count(1) if (name := stem if n == 1 else f"{stem}-{n}") not in taken)
