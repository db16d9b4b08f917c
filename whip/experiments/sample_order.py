"""The order in which `settle` samples a version's pins for a gauge. Its statistical guarantee depends on these rules.

Each distinct input is sampled once, with all its pins. The order comes from a hash, so names cannot influence it. Each
sample is stored before it runs, and a later `settle` continues the same sequence, so all calls share one alpha.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256

import msgspec
from msgspec import Struct

from whip.experiments.case_result import UNFINISHED
from whip.experiments.case_runner import CaseRunner
from whip.experiments.regeneration_records import is_countable, is_fresh
from whip.experiments.removed_pins import RemovalLog, RemovedFailures, find_removed_failures
from whip.experiments.reviews import ReviewRepository
from whip.history.ids import compute_short_hash, encode_canonical
from whip.pins.model import PinHeader
from whip.scoring.readings import Reading, decode_reading, encode_text
from whip.stats.sequential import Verdict
from whip.store.backends.base import Statement
from whip.store.tables import evidence as tables
from whip.store.tables.evidence import RegenerationRecord, StoredReading, StoredSample, StoredSampleOrder

_UNRESOLVED = Reading("missing", reason="it was sampled and then unpinned, with no reading")
_UNJUDGED = Reading("missing", reason="it failed an earlier judge and was unpinned, so this judge cannot see it")
_UNREPEATED = Reading("missing", reason="it failed earlier, and was then unpinned, unlabelled or sealed")


class StoredAudit(Struct):
    values: list[float | None] = []
    """The audited value of each counted input."""
    verdicts: dict[str, bool] = {}
    """The counted human verdicts, by output hash."""
    judge_passes: list[str] = []
    """The hashes of the sampled outputs that the judge passed, of which only a random part is reviewed."""
    judge_failures: list[str] = []
    """The hashes of the other sampled outputs."""


class StoredVerdict(Struct, frozen=True, omit_defaults=True):
    """The last verdict of `settle`, with the hashes of the judge, files and pins that it depends on."""

    verdict: Verdict
    n: int
    level: int
    bar: str
    b: float
    alpha: float
    judge: str
    reads: dict[str, str]
    judge_reads: dict[str, str]
    pins: str
    made_at: int
    audit: StoredAudit | None = None


class SampledInput(Struct):
    """One distinct input and its pins."""

    input_key: str
    pins: list[PinHeader] = []
    retained_readings: list[tuple[str, Reading]] = []
    """The name and last reading of each pin that lost its file or its label but stays in the sample."""
    retained_records: dict[str, RegenerationRecord] = {}
    """The regenerations of those readings, by pin name."""


def decode_verdict(stored: StoredSampleOrder) -> StoredVerdict | None:
    return msgspec.json.decode(stored.standing, type=StoredVerdict) if stored.standing else None


def hash_pins(headers: Iterable[PinHeader]) -> str:
    return compute_short_hash(
        encode_canonical(sorted((header.checksum, encode_text(header.expected)) for header in headers))
    )


def get_sample_sort_key(version: str, input_key: str) -> bytes:
    return sha256(f"{version}{input_key}".encode()).digest()


class SampleOrder:
    def __init__(
        self, runner: CaseRunner, gauge: str, headers: Sequence[PinHeader], *, sealed: bool, audited: bool = False
    ) -> None:
        """Load the order in which `settle` samples the inputs for `gauge`, without writing to the store.

        An `audited` test has a separate order.
        """
        db, version = runner.run_manager.store.db, runner.loaded.version
        key = f"{version} {runner.attempt} {int(sealed)} {gauge}" + " audited" * audited
        rows = tables.list_sample_orders(db, "id = ?", (key,))
        self.stored = (
            rows[0]
            if rows
            else StoredSampleOrder(
                key, runner.loaded.workflow.name, gauge, version, runner.attempt, int(sealed), audited=int(audited)
            )
        )
        self.skip_counts: Counter[str] = Counter()
        """The number of pins that the gauge cannot apply to, by reason."""
        self.headers = headers
        self._runner, self._gauge = runner, gauge
        self._samples = {sample.input_key: sample for sample in tables.list_samples(db, key)}
        self._next_index = max((sample.place + 1 for sample in self._samples.values()), default=0)
        self._inputs: dict[str, SampledInput] = {}
        self.removed_failures = self._collect_inputs(headers, sealed)
        self._known = {_shorten_checksum(pin) for entry in self._inputs.values() for pin in entry.pins}
        self._mandatory = self._add_new_pins()
        unsampled = sorted(self._inputs.keys() - self._samples.keys(), key=self._get_sort_key)
        self.inputs = [
            self._inputs[input_key] for input_key in (*self._samples, *unsampled) if input_key in self._inputs
        ]
        self._invalidate_stale_verdict()
        mandatory_counts = (
            number
            for number, entry in enumerate(self.inputs, 1)
            if (stored_sample := self._samples.get(entry.input_key)) and stored_sample.owed
        )
        self.minimum_count = min(len(self.inputs), max(self.stored.counted, max(mandatory_counts, default=0)))
        """The number of samples that must be counted before a verdict is valid."""

    def _get_sort_key(self, input_key: str) -> bytes:
        return get_sample_sort_key(self.stored.version, input_key)

    def _get_input(self, input_key: str) -> SampledInput:
        return self._inputs.get(input_key) or self._inputs.setdefault(input_key, SampledInput(input_key))

    def _collect_inputs(self, headers: Sequence[PinHeader], sealed: bool) -> RemovedFailures:
        """Add the inputs of `headers` and of removed pins that stay in the sample. Return the removed failures."""
        runner, eligible = self._runner, list[PinHeader]()
        for header in headers:
            if skip_reason := runner.gauge_set.get_skip_reason(self._gauge, header.name, header.expected):
                self.skip_counts[skip_reason] += 1
            else:
                eligible.append(header)
                self._get_input(header.input_key).pins.append(header)
        pinned, sampled = {header.checksum for header in headers}, {header.checksum for header in eligible}
        removed = RemovalLog(runner.run_manager.store.db, runner.pins.directory).load_pins(sampled)
        for checksum in runner.records.keys() - sampled - {pin.checksum for pin in removed if pin.reason}:
            for record in runner.records[checksum]:
                counts = record.sealed == sealed and is_countable(record) and is_fresh(record, runner.loaded.files)
                history = runner.scorer.get_history(record.run, self._gauge)
                if counts and (reading := self._get_retained_reading(record, history, checksum in pinned)):
                    entry = self._get_input(_get_input_key(record))
                    entry.retained_readings.append((record.scenario, reading))
                    entry.retained_records[record.scenario] = record
                    break
        if self.stored.audited and removed:
            rejected = ReviewRepository(runner.pins.directory).list_failed_inputs(self._gauge)
            for pin in removed:
                if pin.input_hash in rejected:
                    pin.add_reading(self._gauge, Reading("failed"))
        failures = find_removed_failures(
            (pin for pin in removed if pin.sealed == sealed),
            self.stored.workflow,
            self._gauge,
            runner.gauge_set.scales[self._gauge],
            eligible,
        )
        for input_key, name in failures.counted.items():
            self._inputs.setdefault(input_key, SampledInput(input_key, [], [(name, _UNREPEATED)]))
        return failures

    def _get_retained_reading(
        self, record: RegenerationRecord, history: list[StoredReading], is_pinned: bool
    ) -> Reading | None:
        """Return the reading from `history` that still counts for a pin that was removed or lost its label, or None.

        Otherwise a user could obtain a certificate by removing the pins that failed.
        """
        scorer, scale = self._runner.scorer, self._runner.gauge_set.scales[self._gauge]
        counting = [(row, reading) for row in history if (reading := decode_reading(row.reading)).counts]
        if current := [reading for row, reading in counting if scorer.is_current(row)]:
            return current[-1]
        if is_pinned:
            return None
        if counting:
            return None if scale.normalize_reading(counting[-1][1]) == 1 else _UNJUDGED
        return (
            _UNRESOLVED
            if _get_input_key(record) in self._samples and (record.status in UNFINISHED or not history)
            else None
        )

    def _add_new_pins(self) -> list[StoredSample]:
        """Mark the inputs pinned since the last verdict as mandatory samples, so that new failures can reverse it."""
        if self.stored.known is None:
            return []
        known = set(self.stored.known.split())
        new_inputs = [
            input_key
            for input_key, entry in self._inputs.items()
            if any(_shorten_checksum(pin) not in known for pin in entry.pins)
        ]
        mandatory = [
            self._samples.get(input_key) or self._append_sample(input_key)
            for input_key in sorted(new_inputs, key=self._get_sort_key)
        ]
        for sample in mandatory:
            sample.owed = 1
        return mandatory

    def _invalidate_stale_verdict(self) -> None:
        """Discard the stored verdict if its judge or a file that it read has changed."""
        if last := decode_verdict(self.stored):
            files = self._runner.loaded.files
            reads_changed = bool(files.find_changed_paths(last.reads))
            judge_changed = last.judge != self._runner.gauge_set.ids[self._gauge]
            # Under another judge, an audit selects other inputs for review.
            self.stored.tries += reads_changed or (judge_changed and last.audit is not None)
            if reads_changed or judge_changed or files.find_changed_paths(last.judge_reads):
                self.stored.counted, self.stored.standing = 0, None

    def _append_sample(self, input_key: str) -> StoredSample:
        sample = self._samples[input_key] = StoredSample(input_key, self._next_index)
        self._next_index += 1
        return sample

    def build_start_statements(self) -> list[Statement]:
        if self.stored.known is not None:
            self.stored.known = " ".join(self._known)
        return [
            tables.save_sample_order(self.stored),
            *(tables.save_sample(self.stored.id, sample) for sample in self._mandatory),
        ]

    def build_sample_statements(self, entry: SampledInput) -> list[Statement]:
        is_new = entry.input_key not in self._samples
        return [tables.save_sample(self.stored.id, self._append_sample(entry.input_key))] if is_new else []

    def build_finish_statements(self, verdict: StoredVerdict, counted: int, *, interrupted: bool) -> list[Statement]:
        stored = self.stored
        stored.standing = encode_text(verdict)
        stored.counted = max(counted, stored.counted) if interrupted else counted
        if verdict.verdict == "undetermined":
            stored.known = stored.known if interrupted else None
            return [tables.save_sample_order(stored)]
        stored.known = " ".join(self._known)
        last = self._samples[self.inputs[counted - 1].input_key]
        return [tables.save_sample_order(stored), tables.delete_samples(stored.id, last.place + 1)]


def _shorten_checksum(pin: PinHeader) -> str:
    return pin.checksum[:12]


def _get_input_key(record: RegenerationRecord) -> str:
    return record.input_key or record.input_hash
