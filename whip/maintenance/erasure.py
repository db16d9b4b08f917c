"""Finds all stored data about an input: its runs, other runs with its value, their pins, regenerations and reports."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import msgspec

from whip.config.settings import Settings
from whip.datasets.labels import format_label_key
from whip.errors import WhipError
from whip.experiments.reviews import ReviewRepository
from whip.history.events import RunStarted
from whip.history.shared_values import iter_distinct_json
from whip.maintenance.output_files import list_output_files
from whip.maintenance.value_matcher import Mention, ValueMatcher
from whip.pins.model import Pin, RecordedLog
from whip.pins.repository import PinRepository
from whip.privacy.keys import KEY_VARIABLE, list_redaction_keys
from whip.privacy.surrogates import compute_key_id, list_possible_surrogates
from whip.runtime.views import get_input_field
from whip.schema.types import Json
from whip.store import maintenance
from whip.store.log import DamagedLogError
from whip.store.store import Store
from whip.store.tables.runs import FINISHED, RunRow

_MAX_LISTED_FIELDS = 20
_AMBIGUOUS = "it has the value outside that field, where it may mean something else"


class ErasureSearch:
    """Finds the runs and pins whose input has `field` equal to `value`, or that contain `value` anywhere else."""

    def __init__(self, field: str, value: Json, *, is_field_known: bool = False) -> None:
        """Search for `value` in the input field `field`.

        `is_field_known` disables `require_field`. Pass it if every input that had `field` may have been deleted.
        """
        self._field, self._expected = field.strip(), format_label_key(value)
        if not self._field or value is None or not self._expected:
            raise WhipError(
                "both a field and a value are needed", "write FIELD=VALUE, such as ticket.email=a@b.example"
            )
        self.matcher = ValueMatcher(self._field, self._expected)
        self.roots: dict[str, RunRow] = {}
        self.quoting_regenerations: list[str] = []
        """Regenerations that contain the value although their pins do not. Their logs are deleted, not their scores."""
        self.files: list[Path] = []
        self.remaining: list[str] = []
        """Describes each location that may contain the value and is not erased."""
        self.pins: dict[str, str] = {}
        """The checksums of the matching pins, by name."""
        self.other_pins: set[str] = set()
        self.inputs: set[str] = set()
        self.unreadable: list[str] = []
        self._has_field = is_field_known
        self._samples: dict[str, dict[str, Json]] = {}
        self._sources: set[str] = set()
        """The `RunStarted.run` ids of matching runs. A regeneration shares that id with its recorded run."""

    def scan_files(self, settings: Settings, protected: list[Path]) -> None:
        """Add to `files` each report or gate output that contains the searched value or names a matching run or pin.

        A `protected` file that contains the value is only listed in `remaining`, and is never erased.
        """
        names = {*self.pins, *self.roots}
        for path in list_output_files(settings):
            text = _read_text(path)
            if self.matcher.find_mention(text) or not names.isdisjoint(re.findall(r"[\w.+=@-]*\w", text)):
                self.files.append(path)
        self._scan_reviews(settings)
        self.remaining += [
            f"{os.path.relpath(path, settings.root)}: it is signed or has text written by hand"
            for path in protected
            if path.is_file() and self.matcher.find_mention(_read_text(path))
        ]

    def _scan_reviews(self, settings: Settings) -> None:
        """Find the human verdicts on the matching inputs, and those whose reason contains the value."""
        repository = ReviewRepository(settings.pins)
        for path, review in repository.load_all_reviews().items():
            mention = self.matcher.find_mention(f"{review.scenario or ''}\n{review.reason}")
            if review.input_hash in self.inputs or review.run in self.roots or mention is Mention.CERTAIN:
                self.files.append(path)
            elif mention:
                self.remaining.append(f"{os.path.relpath(path, settings.root)}: {_AMBIGUOUS}")
        self.files += [
            path for path in repository.list_temporary_files() if self.matcher.find_mention(_read_text(path))
        ]

    def scan_project(
        self, store: Store, repository: PinRepository, progress: Callable[[int, int], None] | None
    ) -> None:
        names = repository.list_names()
        total, trees = maintenance.count_runs(store.db) + len(names), defaultdict[str, set[str]](set)
        matching, origins, mentions = set[str](), dict[str, str](), dict[str, Mention]()
        done = 0
        for done, row in enumerate(maintenance.iter_runs(store.db), 1):
            root = row.root or row.id
            try:
                start = store.log.read_start_event(row.id)
                if row.root or start.run != row.id:
                    trees[root].add(start.run)
                if start.origin:
                    origins[root] = start.origin.checksum
                if self._matches_input(start):
                    matching.add(root)
                elif mention := self._find_mention(iter_distinct_json(store.log.iter_commits(row.id))):
                    mentions[root] = max(mention, mentions.get(root, mention))
            except DamagedLogError:
                if store.runs.get_run(row.id):  # Otherwise the run was deleted concurrently.
                    self.unreadable.append(row.id)
            if progress:
                progress(done, max(total, done))

        surrogates = {
            compute_key_id(key): list_possible_surrogates(self._expected, self._field, key)
            for key in list_redaction_keys(store.db)
        }
        recordings = []
        for number, name in enumerate(names, done + 1):
            pin = repository.load_pin(name)
            starts = list(_iter_start_events(pin.recording.log))
            runs = {start.run for start in starts}
            if any(map(self._matches_input, starts)):
                self._sources |= runs
            hashes = {pin.recording.input_hash, pin.header.input_key}
            recordings.append((name, pin.header.checksum, hashes, runs, *self._search_pin(pin, surrogates)))
            if progress:
                progress(number, max(total, number))

        if self._samples and not self._is_field_known():  # A misspelled request must delete nothing.
            self.matcher, mentions = ValueMatcher(self._field, ""), {}
        mentioning = {row.id: row for row in map(store.runs.get_run, mentions) if row}
        for root, row in mentioning.items():
            if mentions[root] is Mention.CERTAIN and row.mode != "regen" and _is_deletable(row):
                matching.add(root)
        for root in matching:
            self._sources |= {root, *trees.get(root, ())}

        for name, checksum, input_hashes, runs, mention, reason in recordings:
            if not runs.isdisjoint(self._sources) or (mention is Mention.CERTAIN and self._is_field_known()):
                self.pins[name] = checksum
                self.inputs |= input_hashes
            else:
                self.other_pins.add(checksum)
                self.remaining += [f"pin {name}: {reason}"] * bool(mention)
        checksums = set(self.pins.values())
        related = {root for root, runs in trees.items() if not runs.isdisjoint(self._sources)}
        related |= {root for root, checksum in origins.items() if checksum in checksums}
        rows = filter(None, map(store.runs.get_run, self._sources | related))
        self.roots = {row.id: row for row in sorted(rows, key=lambda row: row.started_at) if row.root is None}
        self.inputs |= {row.input_hash for row in self.roots.values()}

        for root, row in mentioning.items():
            if root in self.roots:
                continue
            if mentions[root] is Mention.POSSIBLE:
                self.remaining.append(f"run {root}: {_AMBIGUOUS}")
            elif row.mode == "regen":
                self.quoting_regenerations.append(root)
            else:
                self.remaining.append(f"run {root}: it has another input and is still {row.status}")

    def _search_pin(self, pin: Pin, surrogates: dict[str, dict[str, bool]]) -> tuple[Mention, str]:
        """Return whether `pin` contains the searched value, and the explanation to show if that is only possible.

        `surrogates` maps each redaction key id to the fake values that may replace the value in a redacted pin.
        """
        labels = msgspec.json.encode([pin.name, pin.header.expected, pin.header.tags]).decode()
        texts = chain([labels], iter_distinct_json(pin.recording.log.iter_commits()))
        mention, redaction = self._find_mention(texts), pin.recording.redaction
        if redaction is None or mention is Mention.CERTAIN:
            return mention, _AMBIGUOUS
        if (candidates := surrogates.get(redaction.key_id)) is None:
            return Mention.POSSIBLE, f"not searched, as it was redacted with another key; set {KEY_VARIABLE} to it"
        for surrogate, is_certain in candidates.items():
            if surrogate in redaction.surrogates:
                mention = max(mention, Mention.CERTAIN if is_certain else Mention.POSSIBLE)
        return mention, _AMBIGUOUS

    def _find_mention(self, texts: Iterable[str]) -> Mention:
        return max(map(self.matcher.find_mention, texts), default=Mention.NONE)

    def _matches_input(self, start: RunStarted) -> bool:
        self._samples.setdefault(start.workflow, start.input)
        for name, input_value in start.input.items():
            if (value := get_input_field({name: input_value}, self._field)) is not None:
                self._has_field = True
                items = value if isinstance(value, list) else [value]
                if self._expected.casefold() in (format_label_key(item).casefold() for item in items):
                    return True
        return False

    def _list_fields(self) -> list[str]:
        return list(dict.fromkeys(path for sample in self._samples.values() for path in _iter_field_paths(sample)))

    def _is_field_known(self) -> bool:
        return self._has_field or any(self._field in (path, path.partition(".")[2]) for path in self._list_fields())

    def require_field(self) -> None:
        """Raise if no input has the field, so that a misspelled field is not reported as a successful erasure."""
        if self._samples and not self._is_field_known():
            fields = self._list_fields()
            hint = f"they have {', '.join(fields[:_MAX_LISTED_FIELDS])}" if fields else None
            raise WhipError(f"no input of a run or a pin has the field `{self._field}`", hint)


def _is_deletable(row: RunRow) -> bool:
    """Return whether the run `row` can be deleted without losing work: it has finished, or is not a live run."""
    return row.mode != "live" or row.status in FINISHED


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise WhipError(f"cannot search {path}: {error.strerror}") from None


def _iter_start_events(log: RecordedLog) -> Iterator[RunStarted]:
    if isinstance(first := log.commits[0].events[0], RunStarted):
        yield first
    for child in log.children.values():
        yield from _iter_start_events(child)


def _iter_field_paths(input_value: dict[str, Json]) -> Iterator[str]:
    for name, value in input_value.items():
        yield from (f"{name}.{path}" for path in _iter_field_paths(value)) if isinstance(value, dict) else [name]
