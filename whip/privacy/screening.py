"""The check that every new pin passes through. It refuses or redacts personal data and keys."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import batched, chain

import msgspec
from msgspec.structs import replace

from whip.config.file_schema import RedactionMode
from whip.config.redaction import redact_secrets
from whip.config.settings import Settings
from whip.datasets.inputs import DatasetRow
from whip.errors import WhipError
from whip.history import events as ev
from whip.history.ids import compute_short_hash
from whip.history.run_tree import RunTree
from whip.pins.builder import compute_row_hash
from whip.pins.capture import CapturedRun
from whip.pins.model import RecordedLog, Recording, Redaction, compact_text, fold_log
from whip.pins.repository import PinRepository
from whip.privacy.detection import Finding, detect_personal_data
from whip.privacy.finder import PersonalDataFinder
from whip.privacy.keys import KEY_VARIABLE, load_redaction_key
from whip.privacy.replay_check import find_divergence
from whip.privacy.rewriting import iter_events, map_data, rewrite_recording
from whip.privacy.surrogates import Replacer, compute_key_id, derive_surrogate
from whip.program.components import get_request_component
from whip.runtime.context import RuntimeContext
from whip.runtime.executable_program import ExecutableProgram, get_component_hash
from whip.schema.types import Json

_MAX_LISTED_FIELDS = 8
_COMMITS_PER_BATCH = 16
_CHOICES = (
    "pass --redact to replace it with surrogates, or --keep-personal-data to keep it, "
    'or set [redaction] mode = "redact" or "keep" in whip.toml'
)


class PrivacyError(WhipError):
    pass


class PinScreen:
    def __init__(
        self, settings: Settings, get_context: Callable[[], RuntimeContext], mode: RedactionMode | None = None
    ) -> None:
        """`mode` overrides the project's `[redaction] mode`. `get_context` is called on first use of the store."""
        if mode not in (None, "refuse", "redact", "keep"):
            raise WhipError(f'`personal_data` must be "refuse", "redact" or "keep", not {mode!r}')
        self._get_context = get_context
        self._settings = settings
        self._screened_names: list[str] = []
        self._mode = mode or self._settings.redaction.mode
        self._finder = PersonalDataFinder(self._settings)
        self._load_program = lru_cache(maxsize=16)(self._load_recorded_program)

    @cached_property
    def _key(self) -> bytes:
        return load_redaction_key(self._get_context().store.db)

    @contextmanager
    def undo_on_refusal(self, repository: PinRepository) -> Iterator[None]:
        """If a pin is refused, remove the new pins before it: pins without personal data are a biased sample."""
        try:
            yield
        except PrivacyError:
            repository.remove_pins(filter(repository.has_pin, self._screened_names))
            raise

    def screen_pin(self, name: str, captured: CapturedRun, expected: Json) -> tuple[CapturedRun, Json]:
        """Return the recording and the label to write as the pin `name`, or raise `PrivacyError`.

        Keys are refused unless the mode is "redact". Personal data is refused unless it is from a rehearsal.
        """
        self._screened_names.append(name)
        recording, expected = _redact_recording(captured.recording), redact_secrets(expected)
        is_checked = self._mode == "redact" or (self._mode == "refuse" and not _is_rehearsal(recording))
        findings = self._finder.search_recording(recording, personal=is_checked)
        label_findings = self._finder.search_label(expected, recording, personal=is_checked)
        if self._mode != "redact" or not (findings or label_findings):
            _refuse_findings(f"`{name}` (run {recording.run}) was not pinned", label_findings | findings)
            return CapturedRun(recording, captured.warnings), expected
        replacer = self._create_replacer(name, recording, label_findings | findings)
        expected = map_data(expected, (), lambda _, text: replacer.replace_values(text))
        run = self._derive_run_id(recording.run, recording.log.commits[0].events[0])
        # A data set row's name, key and run id derive from an unkeyed hash, which a search over values could reverse.
        row_hash = new_hash = compute_row_hash(recording.input)
        is_input_redacted = (
            map_data(recording.input, (), lambda _, text: replacer.replace_values(text)) != recording.input
        )
        if is_input_redacted and row_hash in (_get_start(recording).key or ""):
            run, new_hash = self.hash_run_id(recording.run), self._hash_with_key(row_hash)[: len(row_hash)]
        redacted = rewrite_recording(
            recording, lambda text: replacer.replace_values(text).replace(row_hash, new_hash), run
        )
        if redacted == recording:
            return CapturedRun(recording, captured.warnings), expected
        surrogates = {compact_text(text) for finding, text in replacer.surrogates.items() if finding.kind != "key"}
        surrogates.update(recording.redaction.surrogates if recording.redaction else ())
        redaction = Redaction(compute_key_id(self._key), tuple(sorted(filter(None, surrogates))))
        warnings = list(captured.warnings)
        if recording.chosen != "trace":  # A trace has no program of its own to replay.
            program, manifest = self._load_program(_get_start(recording).edition, recording.program, recording.workflow)
            tools = _hash_tools(fold_log(run, redacted.log)[1], redaction, manifest)
            redacted = replace(redacted, executors=tools | recording.executors)  # Format 1 recorded none.
            warnings += _check_replay(name, recording, redacted, program)
        return CapturedRun(replace(redacted, redaction=redaction), warnings, name.replace(row_hash, new_hash)), expected

    def list_redacted_names(self, rows: Sequence[tuple[str, DatasetRow]]) -> list[str]:
        """Return the name that the pin of each (name, row) in `rows` has if its input is redacted."""
        hashes = ((name, compute_row_hash(row.input)) for name, row in rows)
        return [name.replace(row_hash, self._hash_with_key(row_hash)[: len(row_hash)]) for name, row_hash in hashes]

    def require_same_key(self, repository: PinRepository, prefix: str, known_names: set[str]) -> None:
        """Raise if a pin named `prefix-<hash>` that is not in `known_names` was redacted with a different key.

        The hash in the name depends on the redaction key, so that pin's data set row would be pinned twice.
        """
        for name in repository.list_names():
            if name not in known_names and re.fullmatch(rf"{re.escape(prefix)}-[0-9a-f]{{12}}(-\d+)?", name):
                self._require_key(name, repository.load_pin(name).recording)

    def hash_run_id(self, run: str) -> str:
        """Return the id that replaces `run` in a pin if `run` is derived from personal data."""
        return f"ins_{self._hash_with_key(run)}"

    def screen_label(self, name: str, recording: Recording, expected: Json) -> Json:
        """Return the label `expected` for the existing pin `name`, redacted if its `recording` is."""
        expected, is_redacted = redact_secrets(expected), self._mode == "redact" or recording.redaction is not None
        is_checked = is_redacted or (self._mode == "refuse" and not _is_rehearsal(recording))
        if not (findings := self._finder.search_label(expected, recording, personal=is_checked)):
            return expected
        if is_redacted:
            replacer = self._create_replacer(name, recording, findings)
            return map_data(expected, (), lambda _, text: replacer.replace_values(text))
        if self._finder.search_recording(recording, personal=True):  # It was pinned with its personal data.
            findings = {finding: field for finding, field in findings.items() if finding.kind == "key"}
        _refuse_findings(f"`{name}` was not labelled", findings, 'set [redaction] mode = "redact" or "keep"')
        return expected

    def screen_reason(self, reason: str, recording: Recording | None) -> str:
        """Return the `reason` of a review, or raise `PrivacyError`. It may quote the surrogates of `recording`."""
        reason = redact_secrets(reason)
        if findings := self._finder.search_label(reason, recording, personal=self._mode != "keep"):
            kinds = ", ".join(sorted({finding.kind for finding in findings}))
            message = f"the verdict was not recorded: its reason would put sensitive data ({kinds}) into git"
            raise PrivacyError(message, "describe the problem without quoting that value")
        return reason

    def get_pinned_run_id(self, run: str) -> str:
        """Return the id under which the stored run `run` is pinned."""
        if self._mode != "redact":
            return run
        return self._derive_run_id(run, self._get_context().store.log.read_start_event(run))

    def index_by_surrogate(self, values: Iterable[str], field: str) -> dict[str, str]:
        """Map each redacted form that one of `values` may have, as `compact_text`, to the original value.

        `field` is the name of the field that holds the values.
        """
        index = {}
        for value in values:
            if findings := detect_personal_data(value, field):
                index[compact_text(Replacer(findings, self._key).replace_values(value))] = value
            index[compact_text(derive_surrogate(Finding("personal data", value.lower()), self._key))] = value
        return index

    def _derive_run_id(self, run: str, start: ev.Event) -> str:
        """Return `run`, or a keyed hash of it if it is the hash of an idempotency key that holds personal data."""
        if isinstance(start, ev.RunStarted) and start.key and self._finder.has_personal_key(start):
            return self.hash_run_id(run)
        return run

    def _hash_with_key(self, text: str) -> str:
        return compute_short_hash(self._key + text.encode())

    def _create_replacer(self, name: str, recording: Recording, findings: Iterable[Finding]) -> Replacer:
        self._require_key(name, recording)
        return Replacer(findings, self._key)

    def _require_key(self, name: str, recording: Recording) -> None:
        if recording.redaction and recording.redaction.key_id != compute_key_id(self._key):
            raise PrivacyError(f"`{name}` was redacted with another key", f"set {KEY_VARIABLE} to that key")

    def _load_recorded_program(
        self, edition: str, path: str, workflow: str
    ) -> tuple[ExecutableProgram, dict[str, str]]:
        """Return the program and component hashes stored under the id `edition`, or else those of the file `path`."""
        context = self._get_context()
        if context.store.has_edition(edition):
            manifest = msgspec.json.decode(context.store.get_edition(edition).manifest, type=dict[str, str])
            return ExecutableProgram(context.loader.restore_program(context.get_source(edition))), manifest
        program = ExecutableProgram(context.loader.load_program(self._settings.root / path, root=workflow))
        return program, program.manifest


def _redact_recording(recording: Recording) -> Recording:
    """Return `redact_secrets(recording)`, without encoding all of a long log at once."""

    def redact_log(log: RecordedLog) -> RecordedLog:
        batches = map(redact_secrets, batched(log.commits, _COMMITS_PER_BATCH, strict=False))
        children = {redact_secrets(key): redact_log(child) for key, child in log.children.items()}
        return RecordedLog(list(chain.from_iterable(batches)), children)

    return replace(redact_secrets(replace(recording, log=RecordedLog([]))), log=redact_log(recording.log))


def _get_start(recording: Recording) -> ev.RunStarted:
    return next(event for event in iter_events(recording.log) if isinstance(event, ev.RunStarted))


def _is_rehearsal(recording: Recording) -> bool:
    return recording.chosen != "trace" and _get_start(recording).mode != "live"


def _refuse_findings(subject: str, findings: dict[Finding, str], hint: str = _CHOICES) -> None:
    """Raise if there are `findings`, naming the field of each. The message never contains a value."""
    if not findings:
        return
    fields = list(dict.fromkeys(f"{field} ({finding.kind})" for finding, field in findings.items()))
    listed = ", ".join(fields[:_MAX_LISTED_FIELDS]) + ", …" * (len(fields) > _MAX_LISTED_FIELDS)
    if any(finding.kind == "key" for finding in findings):
        raise PrivacyError(f"{subject}: it holds what looks like a key: {listed}", "revoke the key, and pass --redact")
    raise PrivacyError(f"{subject}: it holds personal data, and pins go into git: {listed}", hint)


def _hash_tools(tree: RunTree, redaction: Redaction, manifest: dict[str, str]) -> dict[str, str]:
    components = {
        get_request_component(run.state.start.workflow, effect.request)
        for run in tree.list_runs()
        for effect in run.state.effects.values()
        if redaction.contains_surrogate(effect.request)
    }
    return {component: get_component_hash(manifest, component) for component in sorted(filter(None, components))}


def _check_replay(name: str, original: Recording, redacted: Recording, program: ExecutableProgram) -> list[str]:
    """Raise if `redacted` does not replay although `original` does. If neither does, return a warning."""
    if (divergence := find_divergence(redacted, program)) is None:
        return []
    if reason := find_divergence(original, program):
        return [f"the redacted recording could not be checked, because the original does not replay: {reason}"]
    raise PrivacyError(
        f"`{name}` cannot be redacted: with surrogates, {divergence}",
        "the program computes with the personal value itself: move that step into a tool, or pass --keep-personal-data",
    )
