"""Finds the personal data and keys of a recording, with the built-in detectors and the project's own rules."""

import re
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache, partial
from typing import Any

from whip.config.settings import Settings
from whip.errors import WhipError
from whip.history import events as ev
from whip.history.effects import CONTEXT_TAG
from whip.history.shared_values import RepetitionFilter
from whip.history.text_overlap import count_common_prefix
from whip.loader.imports.importer import ModuleImporter
from whip.loader.tool_binding import describe_error, import_object
from whip.pins.model import Recording, compact_text
from whip.privacy.detection import Finding, detect_keys, detect_personal_data
from whip.privacy.escapes import decode_escapes
from whip.privacy.fragments import list_fragmented_texts
from whip.privacy.rewriting import FieldPath, iter_events, map_data, map_event_data
from whip.schema.types import Json

_CONTEXT_LENGTH = 4096  # Longer than any value that the built-in detectors find, such as a private key.
_PARTIAL_VALUE_LENGTH = 512


class PersonalDataFinder:
    """Finds credentials and personal data. Each search maps a finding to the first field that contains it.

    A search with `personal=False` finds only credentials.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._fields = [f".{field}." for field in settings.redaction.fields]
        self._detect_cached = lru_cache(maxsize=4096)(self._detect_text)

    def search_recording(self, recording: Recording, *, personal: bool) -> dict[Finding, str]:
        findings: dict[Finding, str] = {}
        targets: dict[str, str] = {}
        repetitions, collect = RepetitionFilter(), partial(self._collect_new_findings, findings, personal, {})
        for event in iter_events(recording.log):
            target = targets.get(event.effect, "") if type(event) is ev.EffectCompleted else ""
            fields = repetitions.get_new_fields(event, target)
            fields.pop("types", None)  # A type descriptor has class names under the field names of its data.
            if (types := getattr(event, "types", None)) and types[0] == CONTEXT_TAG:
                fields[CONTEXT_TAG] = types[2]
            if type(event) is ev.EffectRequested:
                targets[event.effect] = event.request.target
            elif type(event) is ev.EffectCompleted:
                fields["target"] = target
            map_event_data(fields, collect)
            for text in list_fragmented_texts(event):
                self._collect_findings(findings, personal, ("response",), text)
        return _exclude_surrogates(findings, recording)

    def search_label(self, expected: Json, recording: Recording | None, *, personal: bool) -> dict[Finding, str]:
        findings: dict[Finding, str] = {}
        map_data(expected, ("expected",), partial(self._collect_findings, findings, personal))
        return _exclude_surrogates(findings, recording)

    def has_personal_key(self, start: ev.RunStarted) -> bool:
        """Return whether the idempotency key of `start` contains personal data detected in it or in the input."""
        findings: dict[Finding, str] = {}
        map_data({"input": start.input, "key": start.key}, (), partial(self._collect_findings, findings, True))
        return any(compact_text(finding.identity) in compact_text(start.key or "") for finding in findings)

    def _collect_new_findings(
        self, findings: dict[Finding, str], personal: bool, previous: dict[FieldPath, str], path: FieldPath, text: str
    ) -> str:
        """Add the personal data and credentials in `text` to `findings`, and return `text`.

        `previous` has the last long text at each `path`. The prefix that `text` shares with it is not scanned again.
        """
        start = 0
        if len(text) > _CONTEXT_LENGTH and not (personal and (self._is_listed(path) or self._function)):
            start = count_common_prefix(text, previous.get(path, "")) - _CONTEXT_LENGTH
            previous[path] = text
        if start <= 0:
            return self._collect_findings(findings, personal, path, text)
        new_findings, cut_findings = dict[Finding, str](), dict[Finding, str]()
        self._collect_findings(new_findings, personal, path, text[start:])
        self._collect_findings(cut_findings, personal, path, text[start : start + _PARTIAL_VALUE_LENGTH])
        for finding, field in new_findings.items():
            if finding not in cut_findings:  # It has been found already, or is the end of a longer value.
                findings.setdefault(finding, field)
        return text

    def _collect_findings(self, findings: dict[Finding, str], personal: bool, path: FieldPath, text: str) -> str:
        for finding in self._detect_cached(
            text, path[-1] if path else "", personal, personal and self._is_listed(path)
        ):
            findings.setdefault(finding, ".".join(name if name.isidentifier() else "*" for name in path))
        return text

    def _is_listed(self, path: FieldPath) -> bool:
        return any(field in f".{'.'.join(path)}." for field in self._fields)

    def _detect_text(self, text: str, field: str, personal: bool, is_listed: bool) -> list[Finding]:
        findings = detect_keys(text, field)
        if (decoded := decode_escapes(text)) != text:
            findings += (finding for finding in detect_keys(decoded) if finding.identity in text)
        if personal:
            findings += detect_personal_data(decoded, field)
            for value in [decoded] if is_listed else self._call_function(decoded):
                if compact_text(value) and not _is_builtin_value(value, findings):
                    findings.append(Finding("personal data", value.strip().lower()))
        return findings

    @cached_property
    def _importer(self) -> ModuleImporter:
        return ModuleImporter.get_current(self._settings.root, self._settings.root, self._settings.pins)

    @cached_property
    def _function(self) -> Callable[[str], Any] | None:
        reference = self._settings.redaction.function
        return import_object(reference, self._importer, self._settings) if reference else None

    def _call_function(self, text: str) -> list[str]:
        """Return the substrings of `text` that the project's `[redaction] function` reports."""
        if self._function is None:
            return []
        subject = f"the redaction function `{self._settings.redaction.function}`"
        try:
            self._importer.activate()
            result = self._function(text)
            values = list(result) if isinstance(result, Iterable) and not isinstance(result, str) else [None]
        except Exception as error:
            raise WhipError(f"{subject} failed: {describe_error(error, self._importer)}") from None
        if not all(isinstance(value, str) and value in text for value in values):
            raise WhipError(f"{subject} must return a list of substrings of its argument")
        return [str(value) for value in values]


def _is_builtin_value(value: str, findings: list[Finding]) -> bool:
    """Return whether a built-in detector has already reported `value` in `findings`.

    The built-in finding is preferred, because its replacement keeps more of the value's format.
    """
    prefixes = (compact_text(value).rpartition(compact_text(finding.identity)) for finding in findings)
    return any(identity and not suffix and re.fullmatch(r"\d{0,6}", prefix) for prefix, identity, suffix in prefixes)


def _exclude_surrogates(findings: dict[Finding, str], recording: Recording | None) -> dict[Finding, str]:
    surrogates = set(recording.redaction.surrogates if recording and recording.redaction else ())
    return {finding: field for finding, field in findings.items() if compact_text(finding.identity) not in surrogates}
