"""Evaluates the claims file against a metrics file, or against the store's live runs and releases."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from whip.config.settings import Settings
from whip.errors import WhipError
from whip.gate.records import ReleaseHistory
from whip.live_scores.program_resolver import ProgramResolver
from whip.loader.program_loader import LoadedProgram
from whip.monitoring.claim_evaluation import (
    LIVE_METRICS,
    ClaimResult,
    ClaimsReport,
    GaugeSeries,
    MetricsDocument,
    get_live_metric_error,
    get_reading_value,
    parse_live_metric,
    skip_claim,
)
from whip.monitoring.claims_file import Claim, ClaimsFile
from whip.receipts.release_files import Release
from whip.receipts.repository import VERSION_DIGITS
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.readings import Scale, decode_reading
from whip.store.backends.base import Database
from whip.store.store import Store
from whip.store.tables import flags as tables

_MAX_METRICS_BYTES = 64 * 1024 * 1024


def read_metrics(file: Path) -> MetricsDocument | None:
    """Parse the JSON metrics in `file`, or return None if it does not exist."""
    import json  # Unlike msgspec, it accepts the NaN that Python writes for a metric with no value.

    try:
        if file.stat().st_size > _MAX_METRICS_BYTES:
            raise WhipError(f"{file} is over the limit of {_MAX_METRICS_BYTES:,} bytes")
        data = json.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise WhipError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise WhipError(f"{file} is not UTF-8 text", "save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise WhipError(f"{file} is not JSON: {error}") from None
    if not isinstance(data, dict):
        raise WhipError(f"{file} must hold one JSON object of metrics")
    return MetricsDocument(data, file.name)


def evaluate_against_file(claims_file: ClaimsFile, file: Path) -> ClaimsReport:
    document = read_metrics(file)
    metrics = document or MetricsDocument({}, f"{file.name}, which is missing")
    results = [
        metrics.evaluate_claim(c) if c.status == "pending" else skip_claim(c)
        for c in claims_file.parse_claims(metrics.get_metric_error)
    ]
    return ClaimsReport(
        results, [] if document else [f"the metrics file {file} is missing, so every claim stays pending"]
    )


def load_active_programs(store: Store, settings: Settings, resolver: ProgramResolver) -> list[LoadedProgram]:
    """Load the programs of the newest live run and of the current releases, from their files on disk."""
    newest = store.runs.select_where("mode = 'live' AND root IS NULL ORDER BY n DESC LIMIT 1")
    current = {release.workflow: release for release in ReleaseHistory(store.db, settings).list_releases()}
    editions = [(row.edition, row.version) for row in newest] + [(r.edition, r.version) for r in current.values()]
    stored = [(edition, version) for edition, version in editions if store.has_edition(edition)]
    return [loaded for edition in stored if (loaded := resolver.resolve_program(*edition))]


def get_gauge_scales(loaded: LoadedProgram) -> dict[str, Scale]:
    return {name: Scale.from_gauge(gauge) for name, gauge in loaded.workflow.gauges.items()} | BUILTIN_GAUGES


def load_series(db: Database, workflow: str, gauge: str, statistic: str, scale: Scale) -> GaugeSeries:
    """Load the live values of `gauge`. Only its latest judge counts, so editing a judge cannot verify a claim."""
    if gauge in BUILTIN_GAUGES:
        points = [] if statistic == "pass_rate" else tables.list_live_metrics(db, workflow, gauge.removeprefix("std."))
        return GaugeSeries(scale, statistic, points)
    rows = tables.list_live_readings(db, workflow, gauge)
    values = {text: get_reading_value(statistic, scale, decode_reading(text)) for text in {row[2] for row in rows}}
    latest = next((judge for _, judge, text in reversed(rows) if values[text] is not None), None)
    return GaugeSeries(
        scale, statistic, [(at, v) for at, by, text in rows if by == latest and (v := values[text]) is not None]
    )


class LiveClaimEvaluator:
    """Evaluates claims (predicted changes of a metric) against the readings of live runs.

    A claim uses the workflow of its release, or else the first of `programs` that defines its gauge.
    """

    def __init__(self, db: Database | None, settings: Settings, programs: Sequence[LoadedProgram]) -> None:
        self._db = db
        self._programs: dict[str, LoadedProgram] = {}
        for loaded in programs:
            self._programs.setdefault(loaded.workflow.name, loaded)
        self._scales = {workflow: get_gauge_scales(loaded) for workflow, loaded in self._programs.items()}
        self._releases = ReleaseHistory(db, settings).list_releases() if db else []
        self._series: dict[tuple[str, str, str], GaugeSeries] = {}

    def evaluate_claims(self, claims_file: ClaimsFile) -> Iterator[ClaimResult]:
        gauge_names = list(
            dict.fromkeys([*(name for scales in self._scales.values() for name in scales), *BUILTIN_GAUGES])
        )
        for claim in claims_file.parse_claims(
            lambda metric: get_live_metric_error(metric, gauge_names) if self._programs else None
        ):
            yield self._evaluate_claim(claim) if claim.status == "pending" else skip_claim(claim)

    def _evaluate_claim(self, claim: Claim) -> ClaimResult:
        if (parts := parse_live_metric(claim.metric)) is None:
            reason = f"the metric is absent from live runs, which give {LIVE_METRICS}; give --metrics FILE"
            return ClaimResult.from_claim(claim, "pending", reason)
        if self._db is None:
            return ClaimResult.from_claim(claim, "pending", "there are no live runs")
        workflows = [workflow for workflow, scales in self._scales.items() if parts[0] in scales]
        if release := self._find_release(claim, workflows):
            workflow, at, event = release.workflow, release.made_at, f"release {release.version[:VERSION_DIGITS]}"
        elif claim.release:
            return ClaimResult.from_claim(claim, "pending", f"this store knows of no release {claim.release}")
        else:  # With no release, compare around the first live run of the version on disk.
            workflow = next(iter(workflows), "")
            version = self._programs[workflow].version if workflow else ""
            at, event = (
                tables.get_switch_time(self._db, workflow, version),
                f"the switch to version {version[:VERSION_DIGITS]}",
            )
            if not at:
                return ClaimResult.from_claim(
                    claim, "pending", "there is no release, and no live run of the version on disk"
                )
        if (key := (workflow, *parts)) not in self._series:
            self._series[key] = load_series(self._db, *key, self._scales[workflow][parts[0]])
        return msgspec.structs.replace(self._series[key].evaluate_claim(claim, at, event), workflow=workflow)

    def _find_release(self, claim: Claim, workflows: list[str]) -> Release | None:
        """Return the release that `claim` names, else the first one that lists `claim`, else the current release."""
        releases = [release for release in self._releases if release.workflow in workflows]
        if claim.release:
            named = [release for release in releases if release.version.startswith(claim.release)]
            return next((release for release in named if claim.id in release.claims), next(iter(named), None))
        own = [release for release in releases if release.workflow == workflows[0]]
        return next((release for release in own if claim.id in release.claims), next(reversed(own), None))
