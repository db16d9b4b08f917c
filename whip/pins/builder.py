"""Creates pins from stored runs and from the rows of a data set."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from whip.datasets.inputs import DatasetRow
from whip.errors import WhipError
from whip.history.ids import compute_input_hash, compute_short_hash
from whip.loader.program_loader import PreImportCheck
from whip.pins.capture import CapturedRun, MarkNotReachedError, capture_run
from whip.pins.input_keys import compute_input_keys
from whip.pins.model import Definitions, PinHeader, SelectionMethod, compute_checksum
from whip.pins.repository import PinRepository
from whip.runtime.context import RuntimeContext
from whip.schema.types import Json
from whip.store.tables.runs import RunRow


class Pinned(Struct, frozen=True, kw_only=True):
    scenario: str
    run: str
    mark: str | None
    cut_seq: int
    workflow: str
    program: str
    chosen: str
    expected: Json
    critical: bool
    sealed: bool
    tags: tuple[str, ...]
    warnings: tuple[str, ...] = ()


class Unpinned(Struct, frozen=True):
    """A data set row whose rehearsal did not finish. Repeating the call resumes it."""

    line: int
    run: str
    status: str
    """blocked or error."""
    reason: str


class Corpus(Struct):
    pins: list[Pinned] = []
    """All requested pins, including those that already existed."""
    already: int = 0
    warnings: list[str] = []
    notes: list[str] = []
    unpinned: list[Unpinned] = []
    rehearsals: int = 0
    """How many rows were rehearsed; in a dry run, how many would be."""
    model_calls: int = 0
    """In a dry run, an estimate."""
    spend: float = 0.0


class PinLabels(Struct, frozen=True):
    """The editable fields of a pin."""

    expected: Json = None
    critical: bool = False
    tags: tuple[str, ...] = ()
    seal: float = 0.0
    """The fraction of inputs to seal."""


def build_pinned(header: PinHeader, warnings: Iterable[str] = ()) -> Pinned:
    recorded = header.recorded
    return Pinned(
        scenario=header.name,
        run=recorded.run,
        mark=recorded.mark,
        cut_seq=recorded.cut_seq,
        workflow=recorded.workflow,
        program=recorded.program,
        chosen=recorded.chosen,
        expected=header.expected,
        critical=header.critical,
        sealed=header.sealed,
        tags=header.tags,
        warnings=tuple(warnings),
    )


type PinCheck = Callable[[str, CapturedRun, Json], tuple[CapturedRun, Json]]
"""Maps a pin's name, recording and label to the recording and label that may be written. See `PinScreen`."""


def save_pin(
    repository: PinRepository,
    name: str,
    captured: CapturedRun,
    labels: PinLabels,
    check: PinCheck,
    definitions: Definitions | None = None,
) -> Pinned:
    """Save `captured` as the new pin `name`, after `check` has screened it for keys and personal data."""
    captured, expected = check(name, captured, labels.expected)
    name, recording = captured.new_name or name, captured.recording
    sealed = bool(labels.seal) and is_sealed(compute_input_keys(recording).content, labels.seal)
    fields = expected, labels.critical, sealed, labels.tags
    header = PinHeader(name, compute_checksum(recording), recording, *fields, definitions=definitions)
    repository.save_pin(header, recording)
    return build_pinned(header, captured.warnings)


def is_sealed(input_key: str, fraction: float) -> bool:
    """Return whether the input falls in the `fraction` of pins that are sealed (held out for evaluation).

    The result depends only on the hash of `input_key`, so equal inputs are either all sealed or all unsealed.
    """
    return int(compute_short_hash(f"seal {input_key}".encode()), 16) < fraction * 2**64


def select_sample[T](items: Sequence[T], size: int | None, identity: Callable[[T], str]) -> list[T]:
    """Select `size` of `items` by a hash of their `identity`, so that repeating the call cannot bias the sample."""
    if size is None:
        return list(items)
    indexes = sorted(
        range(len(items)), key=lambda index: compute_short_hash(f"sample {identity(items[index])}".encode())
    )
    return [items[index] for index in sorted(indexes[:size])]


def compute_row_hash(inputs: Json) -> str:
    """Return the part of a data set pin's name that identifies its `inputs`."""
    return compute_input_hash(inputs)[:12]


def name_rows(prefix: str, rows: Sequence[DatasetRow]) -> list[tuple[str, DatasetRow]]:
    """Name each row by the hash of its input, so that pin names are stable when the file is reordered or extended."""
    seen, named = Counter[str](), []
    for row in rows:
        name = f"{prefix}-{compute_row_hash(row.input)}"
        seen[name] += 1
        named.append((name if seen[name] == 1 else f"{name}-{seen[name]}", row))
    return named


class CorpusBuilder:
    """Pins many runs at one mark and aggregates their warnings."""

    def __init__(
        self,
        context: RuntimeContext,
        repository: PinRepository,
        mark: str | None,
        occurrence: int | None,
        check: PinCheck,
        pre_import_check: PreImportCheck = None,
    ) -> None:
        self._pre_import_check = pre_import_check
        self.corpus = Corpus()
        self._check = check
        self._context = context
        self._repository = repository
        self._mark = mark
        self._occurrence = occurrence
        self._warnings = Counter[str]()
        self._input_only_count = 0

    def keep_existing(self, names: Iterable[str]) -> dict[str, PinHeader]:
        """Add the existing pins among `names` to the corpus, and return their headers by name.

        Their files are not rewritten, so edited labels survive.
        """
        existing = set(self._repository.list_names())
        headers = {
            header.name: header
            for header in self._repository.load_headers([name for name in names if name in existing])
        }
        for header in headers.values():
            if header.recorded.mark not in (self._mark, None):
                raise WhipError(
                    f"`{header.name}` is pinned already, at the mark `{header.recorded.mark}`",
                    "use another prefix, or `whip unpin` those pins",
                )
        self.corpus.pins += map(build_pinned, headers.values())
        self.corpus.already = len(headers)
        return headers

    def add_run(
        self, name: str, row: RunRow, chosen: SelectionMethod, labels: PinLabels, definitions: Definitions | None = None
    ) -> None:
        try:
            captured = capture_run(self._context, row, self._mark, self._occurrence, chosen, self._pre_import_check)
        except MarkNotReachedError:
            # Skipping the run would exclude the runs that fail early, and bias every verdict upward.
            captured = capture_run(self._context, row, None, None, chosen, self._pre_import_check)
            self._input_only_count += 1
        self.corpus.pins.append(pinned := save_pin(self._repository, name, captured, labels, self._check, definitions))
        self._warnings.update(pinned.warnings)

    def build_corpus(self, order: Iterable[str]) -> Corpus:
        corpus, indexes = self.corpus, {name: index for index, name in enumerate(order)}
        corpus.pins.sort(key=lambda pin: indexes[pin.scenario])
        corpus.unpinned.sort(key=lambda row: row.line)
        corpus.warnings += [text if count == 1 else f"{count} pins: {text}" for text, count in self._warnings.items()]
        if self._input_only_count:
            corpus.notes.append(f"{self._input_only_count} never reached `{self._mark}`, so only their input is frozen")
        return corpus
