"""Sets the expected values of pins and runs. A label's fields are merged into the existing label."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import UNSET, Struct

from whip.api.arguments import ProgramPath, to_json_value
from whip.api.gauges import LiveScoring
from whip.api.pins import build_labels
from whip.api.redaction import create_pin_screen
from whip.api.resources import LazyStore, Runtime
from whip.api.run_queries import RunQueryService
from whip.api.workspace import Workspace
from whip.errors import WhipError, suggest_name

if TYPE_CHECKING:
    from whip.datasets.labels import Label
    from whip.pins.builder import Pinned
    from whip.privacy.screening import PinScreen
    from whip.program.spec import WorkflowSpec

_RUN_KEY = "run"
_MAX_LISTED_FIELDS = 20
_EDITABLE_FIELDS = ("expected", "tags", "critical")


class Labelled(Struct, frozen=True):
    rows: int
    pins: int
    runs: int
    unmatched: list[tuple[int, str]]
    """The line number and key of each row that matches no pin and no run."""


class _KeyMatcher:
    """Finds the label key of a run or a pin: its input field `key` or, if `key` is `run`, its run id."""

    def __init__(self, key: str, labels: Mapping[str, object]) -> None:
        self._key, self._labels = key, labels
        self.matched = set[str]()
        self._has_field = key == _RUN_KEY
        self._paths: dict[str, None] = {}
        self._by_surrogate: dict[str, str] = {}

    def match_key(self, run: str, inputs: dict[str, Any], screen: PinScreen | None = None) -> str | None:
        """Pass `screen` if `inputs` are redacted, so that a surrogate matches the key that it replaces."""
        from whip.datasets.labels import format_label_key
        from whip.pins.model import compact_text
        from whip.runtime.views import get_input_field
        from whip.search.documents import iter_fields

        value = run if self._key == _RUN_KEY and run in self._labels else get_input_field(inputs, self._key)
        if value is None:
            for name, input_value in () if self._has_field else inputs.items():
                self._paths.update((path, None) for path, _ in iter_fields(input_value, name))
            return None
        self._has_field = True
        text = format_label_key(value)
        if screen and text not in self._labels:
            self._by_surrogate = self._by_surrogate or screen.index_by_surrogate(self._labels, self._key)
            text = self._by_surrogate.get(compact_text(text), text)
        if text not in self._labels:
            return None
        self.matched.add(text)
        return text

    def require_field(self) -> None:
        """Raise if no input had the field, so that a misspelled key is not reported as rows that match nothing."""
        names = [*self._paths, *(path.partition(".")[2] for path in self._paths)]
        if not self._has_field and self._key not in names:
            listed = ", ".join([*list(self._paths)[:_MAX_LISTED_FIELDS], _RUN_KEY])
            hint = suggest_name(self._key, names) or f"the possible keys are {listed}"
            raise WhipError(f"no input of a run or a pin has the field `{self._key}`", hint)


class LabelService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    scoring: LiveScoring
    queries: RunQueryService

    def apply_labels(self, file: str | Path, *, key: str, program: ProgramPath = None) -> Labelled:
        """Set `expected` on each pin and run whose input field `key` matches a row of `file`, from that row.

        If `key` is "run", rows are matched by run id.
        """
        from whip.datasets.labels import read_labels

        repository = self.workspace.pins
        headers = repository.load_headers(verify=True)  # A damaged pin must raise before any pin is changed.
        workflow = self._find_label_workflow(program or next((header.recorded.program for header in headers), None))
        labels = {label.key: label for label in read_labels(self.workspace.find_file(file), key, workflow)}
        matcher, screen, pin_count = _KeyMatcher(key, labels), create_pin_screen(self.workspace, self.runtime), 0
        for pin in map(repository.load_pin, [header.name for header in headers]):
            recording = pin.recording
            text = matcher.match_key(recording.run, recording.input, screen if recording.redaction else None)
            if text is not None:
                pin_count += self._label_pin(pin.header.name, labels[text], screen)
        run_count = self._label_matching_runs(matcher, {text: label.expected for text, label in labels.items()})
        matcher.require_field()
        unmatched = [(label.line, text) for text, label in labels.items() if text not in matcher.matched]
        return Labelled(len(labels), pin_count, run_count, unmatched)

    def label_run(self, run: str, expected: Any, *, previous: Any = UNSET) -> Labelled:
        """Merge `expected` into the label of `run` and of its pins, and score the run again.

        `previous` is the label that the caller read, or None. If it is given, `expected` replaces that label, and the
        call raises if the label has changed since.
        """
        from whip.datasets.labels import Label

        row, label = self.queries.find_run(run), Label(0, run, build_labels(expected).expected, None)
        if label.expected is None:
            raise WhipError("`expected` is None", 'pass the label, such as {"team": "billing"}')
        if row.mode == "regen" or row.root:
            source = f"the pin `{row.scenario}`" if row.mode == "regen" else f"its root run {row.root}"
            raise WhipError(
                f"{row.id} is a {'regeneration' if row.mode == 'regen' else 'child run'}", f"label {source}"
            )
        headers = self.workspace.pins.load_headers()
        screen = create_pin_screen(self.workspace, self.runtime)
        self._save_run_labels({row.id: label.expected}, previous)
        names = [pin.name for pin in headers if pin.recorded.run == row.id]
        return Labelled(1, sum(self._label_pin(name, label, screen, previous) for name in names), 1, [])

    def edit_pin(
        self,
        name: str,
        *,
        expected: Any = UNSET,
        tags: Sequence[str] | None = None,
        critical: bool | None = None,
        previous: Mapping[str, Any] | None = None,
    ) -> Pinned:
        """Replace the given labels of the pin `name`. `expected=None` removes its expected value.

        `previous` has the `expected`, `tags` or `critical` that the caller read. The call raises if one has changed.
        """
        from msgspec.structs import replace

        from whip.pins.builder import build_pinned
        from whip.pins.repository import check_name

        repository, screen = self.workspace.pins, create_pin_screen(self.workspace, self.runtime)
        labels = build_labels(None if expected is UNSET else expected, bool(critical), tags or ())
        with repository.lock_pins():
            pin = repository.load_pin(check_name(name))
            header = pin.header
            for field, value in (previous or {}).items():
                if field not in _EDITABLE_FIELDS:
                    raise WhipError(f"`previous` has the key {field!r}", f"its keys are {', '.join(_EDITABLE_FIELDS)}")
                _require_unchanged(f"`{field}` of the pin `{name}`", getattr(header, field), value)
            if expected is not UNSET:
                header = replace(header, expected=screen.screen_label(name, pin.recording, labels.expected))
            if tags is not None:
                header = replace(header, tags=labels.tags)
            if critical is not None:
                header = replace(header, critical=labels.critical)
            repository.save_pin(header, pin.recording)
        return build_pinned(header)

    def label_runs(self, key: str, labels: Mapping[str, Any]) -> tuple[set[str], int]:
        """Label and score each run whose input field `key`, as text, is a key of `labels`.

        Return the keys that matched a run, and the number of labelled runs.
        """
        matcher = _KeyMatcher(key, labels)
        return matcher.matched, self._label_matching_runs(matcher, labels)

    def _label_pin(self, name: str, label: Label, screen: PinScreen, previous: Any = UNSET) -> bool:
        """Merge `label` into the pin `name`, or replace a label equal to `previous`. Return False if it is empty."""
        from msgspec.structs import replace

        repository = self.workspace.pins
        with repository.lock_pins():
            pin = repository.load_pin(name)
            critical = pin.header.critical if label.critical is None else label.critical
            kept = None if pin.header.expected == previous else pin.header.expected
            expected = _merge_labels(kept, screen.screen_label(name, pin.recording, label.expected))
            header = replace(pin.header, expected=expected, critical=critical)
            if header != pin.header:
                repository.save_pin(header, pin.recording)
        return label.expected is not None or label.critical is not None

    def _label_matching_runs(self, matcher: _KeyMatcher, labels: Mapping[str, Any]) -> int:
        from whip.search.finder import iter_inputs_and_results

        runs = iter_inputs_and_results(self.store.open(), [row.id for row in self.store.runs.search_runs()])
        keys = ((run, matcher.match_key(run, inputs)) for run, inputs, _ in runs)
        run_labels = {run: labels[text] for run, text in keys if text is not None and labels[text] is not None}
        self._save_run_labels(run_labels)
        return len(run_labels)

    def _save_run_labels(self, labels: dict[str, Any], previous: Any = UNSET) -> None:
        """Merge `labels`, by run id, into the stored labels or replace `previous`, and score those runs again."""
        from whip.scoring.readings import encode_text
        from whip.store.tables.evidence import save_live_label

        db = self.store.db
        with db.transaction(exclusive=True):
            stored = self.queries.read_labels(list(labels))
            for run, expected in labels.items():
                if previous is not UNSET:
                    _require_unchanged(f"the label of {run}", stored.pop(run, None), previous)
                db.execute(*save_live_label(run, encode_text(_merge_labels(stored.get(run), expected))))
        self.runtime.run_sync(self.scoring.refresh_scores)

    def _find_label_workflow(self, program: ProgramPath) -> WorkflowSpec | None:
        """Return the workflow whose types decide how label cells are parsed, such as `3` as a number or a string."""
        program = self.workspace.settings.program or program
        if program is not None and (self.workspace.root / self.workspace.loader.get_relative_path(program)).is_file():
            return self.workspace.inspect_program(program).workflow
        for row in self.store.runs.search_runs(limit=1):
            return self.runtime.context.get_compiled_program(row.edition).workflows[row.workflow]
        return None


def _require_unchanged(subject: str, current: Any, previous: Any) -> None:
    from whip.history.ids import encode_canonical
    from whip.report.terminal.formatting import format_json

    if encode_canonical(current) != encode_canonical(to_json_value(previous)):
        message = f"nothing was saved: {subject} has been changed to {format_json(current)} since it was read"
        raise WhipError(message, "load it again, and repeat the edit")


def _merge_labels(old: Any, new: Any) -> Any:
    return old | new if isinstance(old, dict) and isinstance(new, dict) else old if new is None else new
