"""Summarizes each gauge per version: live and regenerated readings, the latest verdict and drift."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, cached_property

from msgspec import Struct

from whip.errors import WhipError
from whip.experiments.case_result import UNFINISHED
from whip.experiments.regeneration_records import decode_metrics, decode_plan, select_representative
from whip.experiments.reviews import ReviewRepository
from whip.experiments.sample_order import StoredVerdict, decode_verdict, hash_pins
from whip.experiments.selection import filter_workflow_pins, select_settle_pins
from whip.live_scores.program_resolver import ProgramResolver
from whip.loader.program_loader import LoadedProgram, compile_source
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.program.spec import Gauge
from whip.receipts.certificates import iter_certificates
from whip.receipts.repository import ReceiptRepository
from whip.runtime.context import RuntimeContext
from whip.runtime.executable_program import list_model_ids
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.gauge_set import GaugeSet, find_paid_gauges
from whip.scoring.readings import Reading, Scale, decode_reading
from whip.stats.bars import format_bar
from whip.stats.drift import detect_drift
from whip.stats.sequential import Verdict
from whip.store.tables import evidence as tables
from whip.store.tables.evidence import RegenerationRecord, StoredReading, StoredSampleOrder


class DriftAlarm(Struct, frozen=True):
    """A drift warning: live runs contradict a certified bar. It remains until it is acknowledged."""

    run: str
    """The run that raised it."""
    at: int
    after: int
    """The number of readings up to and including that run's."""


class GaugeRow(Struct, kw_only=True):
    gauge: str
    mean: float | None = None
    """The live mean, or the regenerations' mean if there is no live reading; `mean_of` names which. Never pooled."""
    mean_of: str | None = None
    live: int = 0
    regen: int = 0
    live_mean: float | None = None
    regen_mean: float | None = None
    live_errors: int = 0
    """Live runs that the judge could not score."""
    live_error: str | None = None
    """The error message of one such run."""
    fixture: int = 0
    """The number of readings that depend on the fixture model."""
    partial: int = 0
    """The number of regenerations that did not exercise an edit before their cut."""
    bar: str | None = None
    verdict: Verdict | None = None
    """The verdict of the last `settle`. None if there was none, or if it is `stale`."""
    audited: bool = False
    """Whether that `settle` was an audit. A current audit that is decided takes precedence over a later `settle`."""
    settled_n: int | None = None
    settled_at: int | None = None
    sealed: bool = False
    stale: str | None = None
    """What has changed since the last `settle`."""
    certified_by: str | None = None
    """The path of the receipt whose gate certified the bar, or "the gate" for a gate in this store."""
    certificate_audited: bool = False
    """Whether that gate required an audit."""
    drift: DriftAlarm | None = None
    workflow: str
    program: str
    version: str | None
    """None for runs whose tools changed while they ran."""
    current: bool
    """Whether the program file currently has this version."""
    models: tuple[str, ...] = ()
    """The ids of the models that the version calls."""
    model_swaps: tuple[str, ...] = ()
    """The `--model` values that this version was loaded with."""


class _ReadingTotals:
    def __init__(self) -> None:
        self.n = self.value_count = self.errors = self.fixture = 0
        self.total = 0.0
        self.error: str | None = None

    def add_reading(self, scale: Scale, reading: Reading, count: int = 1, reason: str = "") -> None:
        reading = scale.validate_reading(reading)
        if reading.status == "error":
            self.errors += count
            self.error = reading.reason or reason
        elif reading.informative:
            self.add_values(count, value=scale.get_value(reading), fixture=reading.fixture)

    def add_values(self, count: int, *, value: float | None, fixture: bool) -> None:
        self.n += count
        self.fixture += count * fixture
        if value is not None:
            self.value_count += count
            self.total += count * value

    @property
    def mean(self) -> float | None:
        return self.total / self.value_count if self.value_count else None


class _VersionSummary:
    """A version with its gauge definitions and the totals of its readings by gauge."""

    def __init__(
        self, context: RuntimeContext, version: str | None, edition: str | None, loaded: LoadedProgram | None
    ) -> None:
        source = context.get_source(edition) if edition else None
        self.id, self.loaded = version, loaded
        self.is_current = loaded is not None and loaded.version == version
        self.gauges: dict[str, Gauge] = {}
        if source and not self.is_current:
            self.workflow, self.program, self.model_swaps = source.root, source.path, source.swaps
            self.gauges = dict(compile_source(source).workflows[source.root].gauges)
        elif loaded:
            self.workflow, self.program, self.model_swaps = (
                loaded.workflow.name,
                loaded.source.path,
                loaded.source.swaps,
            )
        if loaded and self.is_current:
            self.models = list_model_ids(loaded)
        else:
            self.models = json.loads((edition and context.store.get_edition(edition).models) or "[]")
        self.declared = set(loaded.workflow.gauges if loaded and self.is_current else self.gauges)
        self.gauges = (loaded.workflow.gauges if loaded else {}) | self.gauges
        self.scales = {name: Scale.from_gauge(gauge) for name, gauge in self.gauges.items()} | BUILTIN_GAUGES
        self.live: defaultdict[str, _ReadingTotals] = defaultdict(_ReadingTotals)
        self.regen: defaultdict[str, _ReadingTotals] = defaultdict(_ReadingTotals)
        self.partial = Counter[str]()
        self.gauge_set = GaugeSet(loaded, context.dispatcher) if loaded and self.is_current else None

    def get_scale(self, gauge: str) -> Scale:
        return self.scales.get(gauge) or Scale()

    def is_replaced_judge(self, gauge: str, judge: str) -> bool:
        gauge_set = self.gauge_set
        return bool(gauge_set and not gauge_set.unidentified_gauges and gauge_set.ids.get(gauge, judge) != judge)


class GaugeSummarizer:
    """A read-only summary of stored readings. Call `Rescorer.refresh_readings` first to bring them up to date."""

    def __init__(
        self,
        context: RuntimeContext,
        pins: PinRepository,
        resolver: ProgramResolver | None,
        program: LoadedProgram | None,
    ) -> None:
        """Load the versions to summarize, including `program` even if it has no evidence.

        If `resolver` is None, only `program` is summarized and live runs are not read.
        """
        self._reads_live_runs = resolver is not None
        self._context, self._db, self._pins, self._files = context, context.store.db, pins, context.loader.files
        self._receipts = ReceiptRepository(context.loader.settings)
        self._versions: dict[tuple[str, str | None], _VersionSummary] = {}
        for workflow, version, edition in tables.list_used_versions(self._db) if resolver else ():
            if resolver and (workflow, version) not in self._versions:
                loaded = resolver.resolve_program(edition, version)
                self._versions[workflow, version] = _VersionSummary(context, version, edition, loaded)
        if program and (program.workflow.name, program.version) not in self._versions:
            summary = _VersionSummary(context, program.version, None, program)
            self._versions[program.workflow.name, program.version] = summary

    def build_rows(self) -> list[GaugeRow]:
        """Return one row per version and gauge: current versions first, then the most recently used."""
        if self._reads_live_runs:
            self._add_live_readings()
        for version in self._versions.values():
            self._add_regenerations(version)
        versions = sorted(self._versions.values(), key=lambda summary: not summary.is_current)
        return [row for version in versions for row in self._build_version_rows(version)]

    def find_failing_runs(self, gauge: str) -> list[str]:
        """Return the ids of the live runs that fail `gauge`. A numeric score fails if it does not meet the bar."""
        if gauge in BUILTIN_GAUGES:
            raise WhipError(f"`{gauge}` has no bar, so no run fails it")

        @cache
        def is_failing(workflow: str, version: str | None, text: str) -> bool:
            scale, reading = self._versions[workflow, version].get_scale(gauge), decode_reading(text)
            passed, x = scale.is_passing(reading), scale.normalize_reading(reading)
            return passed is False or (passed is None and x is not None and x < (scale.normalized_threshold or 0))

        readings = tables.list_gauge_readings(self._db, gauge)
        return [
            run
            for run, workflow, version, text in readings
            if (workflow, version) in self._versions and is_failing(workflow, version, text)
        ]

    def find_drifting_rows(self) -> list[GaugeRow]:
        """Return the rows that have a drift warning, without computing their totals."""
        return [row for version in self._versions.values() for row in self._build_version_rows(version) if row.drift]

    @property
    def gauges(self) -> list[str]:
        return sorted({name for version in self._versions.values() for name in version.gauges})

    def _add_live_readings(self) -> None:
        for workflow, version_id, gauge, judge, text, times, reason in tables.count_live_readings(self._db):
            if version := self._versions.get((workflow, version_id)):
                # Free judges have rescored every run, but the readings of a replaced model judge are still stored.
                is_replaced = version.is_replaced_judge(gauge, judge)
                if not (is_replaced and version.loaded and gauge in find_paid_gauges(version.loaded.workflow)):
                    version.live[gauge].add_reading(version.get_scale(gauge), decode_reading(text), times, reason)
        for workflow, version_id, fixture, *sums in tables.sum_live_metrics(self._db):
            for gauge, count, total in zip(BUILTIN_GAUGES, sums[::2], sums[1::2], strict=True):
                if count and (version := self._versions.get((workflow, version_id))):
                    version.live[gauge].add_values(count, value=total / count, fixture=bool(fixture))

    def _add_regenerations(self, version: _VersionSummary) -> None:
        if version.id is None:
            return
        by_pin = defaultdict[str, list[RegenerationRecord]](list)
        for record in tables.list_regeneration_records(self._db, version.id, tables.get_attempt(self._db, version.id)):
            if record.status not in UNFINISHED and not decode_plan(record.plan).follow:  # That repeats the recording.
                by_pin[record.pin].append(record)
        records = {
            chosen.run: chosen for group in by_pin.values() if (chosen := select_representative(group, self._files))
        }
        latest = {
            (row.subject, row.gauge): decode_reading(row.reading)
            for row in tables.iter_readings(self._db, records)
            if self._is_reading_current(version, row, records[row.subject])
        }
        for run, record in records.items():
            latest.update(
                {(run, gauge): value for gauge, value in decode_metrics(record.measures).get_readings().items()}
            )
        for (run, gauge), reading in latest.items():
            version.regen[gauge].add_reading(version.get_scale(gauge), reading)
            version.partial[gauge] += reading.informative and bool(decode_plan(records[run].plan).unexercised)

    def _is_reading_current(self, version: _VersionSummary, row: StoredReading, record: RegenerationRecord) -> bool:
        """Return whether the reading in `row` is from the current judge, files and pin label."""
        if version.gauge_set is None or row.gauge not in version.gauge_set.ids:
            return True
        if version.is_replaced_judge(row.gauge, row.judge):
            return False
        pins = self._by_checksum.get(record.pin, ())
        labels = [
            version.gauge_set.build_label_keys(pin.name, pin.expected)[row.gauge]
            for pin in pins
            if pin.expected is not None
        ]
        is_stale = bool(row.files and self._files.find_changed_paths(decode_reading(row.reading).reads))
        return not is_stale and (not labels or row.label in labels or bool(version.gauge_set.unidentified_gauges))

    @cached_property
    def _by_checksum(self) -> dict[str, list[PinHeader]]:
        headers = defaultdict[str, list[PinHeader]](list)
        for header in self._headers:
            headers[header.checksum].append(header)
        return headers

    def _build_version_rows(self, version: _VersionSummary) -> Iterator[GaugeRow]:
        sample_orders = [] if version.id is None else tables.list_sample_orders(self._db, "version = ?", (version.id,))
        verdicts = [(standing, order) for order in sample_orders if (standing := decode_verdict(order))]
        verdicts.sort(key=lambda pair: (self._is_decided_audit(version, *pair), pair[0].made_at))
        settled = {pair[1].gauge: pair for pair in verdicts}
        certified_by = self._find_certificate_sources(version)
        monitored = certified_by.keys() | {
            gauge
            for gauge, (standing, _) in settled.items()
            if standing.verdict == "certified" and _has_same_bar(standing.bar, standing.b, version.get_scale(gauge))
        }
        names = dict.fromkeys([*version.gauges, *version.live, *version.regen, *BUILTIN_GAUGES])
        for gauge in sorted(names, key=lambda name: name in BUILTIN_GAUGES):
            live, regen, bar = version.live[gauge], version.regen[gauge], version.get_scale(gauge).bar
            is_idle = gauge in BUILTIN_GAUGES and gauge != "std.latency" and not _uses_tokens(version)
            if is_idle or not (live.n or live.errors or regen.n or gauge in version.declared):
                continue
            is_monitored = self._reads_live_runs and gauge in monitored
            row = GaugeRow(
                gauge=gauge,
                mean=live.mean if live.n else regen.mean,
                mean_of="live" if live.n else "regen" if regen.n else None,
                live=live.n,
                regen=regen.n,
                live_mean=live.mean,
                regen_mean=regen.mean,
                live_errors=live.errors,
                live_error=live.error,
                fixture=live.fixture + regen.fixture,
                partial=version.partial[gauge],
                bar=format_bar(bar) if bar else None,
                drift=self._find_drift_alarm(version, gauge, len(monitored)) if is_monitored else None,
                workflow=version.workflow,
                program=version.program,
                version=version.id,
                current=version.is_current,
                models=tuple(version.models),
                model_swaps=version.model_swaps,
            )
            row.certified_by, row.certificate_audited = certified_by.get(gauge, (None, False))
            if gauge in settled:
                self._add_verdict(row, version, *settled[gauge])
            yield row

    def _is_decided_audit(self, version: _VersionSummary, standing: StoredVerdict, order: StoredSampleOrder) -> bool:
        if standing.audit is None or standing.verdict == "undetermined":
            return False
        return not (version.is_current and self._find_stale_reason(version, standing, order))

    def _find_certificate_sources(self, version: _VersionSummary) -> dict[str, tuple[str, bool]]:
        """Return (certificate's source, is audited) by gauge, for each bar of `version` that a gate certified.

        A gauge whose bar has changed since then is omitted.
        """
        certificates = iter_certificates(self._db, self._receipts, version.workflow, version.id) if version.id else ()
        sources: dict[str, tuple[str, bool]] = {}
        for gauge, certificate, source in certificates:
            if _has_same_bar(certificate.bar, certificate.threshold, version.get_scale(gauge)):
                sources.setdefault(gauge, (source, certificate.audited))
        return sources

    def _add_verdict(
        self, row: GaugeRow, version: _VersionSummary, standing: StoredVerdict, sample_order: StoredSampleOrder
    ) -> None:
        row.settled_n, row.settled_at, row.sealed = standing.n, standing.made_at, bool(sample_order.sealed)
        row.audited = standing.audit is not None
        if not version.is_current:  # Its bar, judge and files cannot be edited, so the verdict cannot be stale.
            row.bar = standing.bar
        else:
            row.stale = self._find_stale_reason(version, standing, sample_order)
        row.verdict = None if row.stale else standing.verdict

    def _find_stale_reason(
        self, version: _VersionSummary, standing: StoredVerdict, sample_order: StoredSampleOrder
    ) -> str | None:
        if not _has_same_bar(standing.bar, standing.b, version.get_scale(sample_order.gauge)):
            return "the bar has changed"
        if version.is_replaced_judge(sample_order.gauge, standing.judge):
            return "the judge has changed"
        if changed := self._files.find_changed_paths(standing.reads | standing.judge_reads):
            return f"{changed[0]} has changed"
        if sample_order.attempt < tables.get_attempt(self._db, sample_order.version):
            return "a new attempt has begun"
        if standing.audit:
            verdicts = ReviewRepository(self._pins.directory).load_verdicts(sample_order.gauge)
            if not standing.audit.verdicts.items() <= verdicts.items():
                return "a human verdict has changed"
        pins = filter_workflow_pins(version.loaded, self._headers) if version.loaded else []
        selected = select_settle_pins(pins, bool(sample_order.sealed))
        return "the pins have changed" if hash_pins(selected) != standing.pins else None

    @cached_property
    def _headers(self) -> list[PinHeader]:
        try:
            return self._pins.load_headers()
        except WhipError:  # A damaged pin counts as a changed pin.
            return []

    def _find_drift_alarm(self, version: _VersionSummary, gauge: str, gauge_count: int) -> DriftAlarm | None:
        since, scale = tables.get_acknowledgement_time(self._db, version.id or "", gauge), version.get_scale(gauge)

        @cache
        def normalize_stored_reading(judge: str, text: str) -> float | None:
            reading = decode_reading(text)
            return (
                scale.normalize_reading(reading)
                if reading.counts and not version.is_replaced_judge(gauge, judge)
                else None
            )

        series = tables.get_live_series(self._db, gauge, version.id or "", since)
        xs = [normalize_stored_reading(judge, text) for _, _, judge, text in series]
        threshold = scale.normalized_threshold or 0.0
        if after := detect_drift([x for x in xs if x is not None], threshold, gauge_count=gauge_count).flagged_at:
            at, number, _, _ = [row for row, x in zip(series, xs, strict=True) if x is not None][after - 1]
            return DriftAlarm(tables.get_run_id(self._db, number), at, after)
        return None


def _has_same_bar(bar: str, threshold: float | None, scale: Scale) -> bool:
    return scale.bar is not None and (bar, threshold) == (format_bar(scale.bar), scale.normalized_threshold)


def _uses_tokens(version: _VersionSummary) -> bool:
    sums = [side[gauge] for side in (version.live, version.regen) for gauge in ("std.tokens", "std.spend")]
    return any(totals.total or totals.fixture for totals in sums)
