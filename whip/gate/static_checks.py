"""The checks that run before the cases: compiler diagnostics, `test` blocks and user-defined check commands."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import structs

from whip.config.redaction import list_secrets, redact_json, redact_text
from whip.config.settings import FILE_NAME, CheckSettings, Settings
from whip.effects.subprocess_runner import run_process
from whip.gate.decision import format_brief
from whip.gate.findings import KEYS, UNVERIFIED, Finding, Route
from whip.gate.result import GateResult
from whip.loader.program_loader import LoadedProgram
from whip.program.diagnostics import Diagnostic
from whip.schema.types import Json
from whip.testing.runner import run_tests


def convert_diagnostics(diagnostics: Iterable[Diagnostic], program: str) -> Iterator[Finding]:
    """Convert compiler `diagnostics` to findings, whose route is "upstream" if their file is not `program`."""
    for diagnostic in diagnostics:
        message = diagnostic.message + (f" ({diagnostic.hint})" if diagnostic.hint else "")
        route: Route = "local" if diagnostic.file == program else "upstream"
        # The fingerprint excludes the line, so names from the message distinguish errors with the same code and file.
        names = "".join(f":{name}" for name in re.findall("`([^`]+)`", diagnostic.message)[:2])
        yield Finding(
            "check", diagnostic.severity, diagnostic.file, diagnostic.line, f"{diagnostic.code}{names}", message, route
        )


async def run_test_blocks(loaded: LoadedProgram) -> list[Finding]:
    rules = {"failed": "test-failed:", "invalid": f"{UNVERIFIED}test:"}
    findings = []
    for test in await run_tests(loaded.program, loaded.settings.limits):
        if test.status != "passed":
            message = "; ".join(problem.message for problem in test.problems) or test.message
            findings.append(Finding("tests", "error", test.file, test.line, rules[test.status] + test.name, message))
    return findings


def run_checks(settings: Settings, gate: GateResult) -> list[Finding]:
    variables = {
        "WHIP_PROGRAM": gate.candidate.label,
        "WHIP_VERSION": gate.candidate.version or "",
        "WHIP_BASELINE_REVISION": gate.baseline.revision or "",
    }
    return [finding for check in settings.checks for finding in _run_check(check, settings, variables)]


def _run_check(check: CheckSettings, settings: Settings, variables: Mapping[str, str]) -> list[Finding]:
    finished = run_process(shlex.split(check.command), None, settings.root, check.timeout, env=variables)
    findings, parse_error = _parse_findings(check, finished.stdout, list_secrets(settings.models.values()))
    # Linters exit 1 when they report an error. After any other failure, the output may be incomplete.
    explained = finished.exit_code > 0 and not finished.stop_reason and any(f.severity == "error" for f in findings)
    if problem := (None if explained else finished.error_message) or parse_error:
        message = redact_text(f"`{check.command}` {problem}", settings)[:2000]
        findings.append(Finding(check.id, "error", FILE_NAME, 1, f"{UNVERIFIED}{check.id}", message))
    return findings if check.blocks else [_make_advisory(finding) for finding in findings]


def _make_advisory(finding: Finding) -> Finding:
    return structs.replace(finding, severity="warning", follow_up=True) if finding.severity == "error" else finding


def _parse_findings(check: CheckSettings, stdout: bytes, keys: list[str]) -> tuple[list[Finding], str | None]:
    """Return the findings in `stdout`, and a description of the first invalid item, which could hide an error."""
    try:
        items = _split_items(stdout.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return [], "printed something that is not UTF-8 text"
    findings, problems = [], []
    for item in items:
        try:
            findings.append(_convert_item(check, redact_json(item, keys)))
        except (ValueError, RecursionError) as error:
            problems.append(
                f"printed something that is not a finding ({error}): {format_brief(redact_json(item, keys))}"
            )
    return findings, next(iter(problems), None)


def _split_items(text: str) -> list[Json]:
    document = _decode_item(text)
    if isinstance(document, list | dict):
        return document if isinstance(document, list) else [document]
    return [_decode_item(line) for line in text.split("\n") if line.strip()]


def _decode_item(text: str) -> Json:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError, RecursionError:
        return text.strip()


def _convert_item(check: CheckSettings, item: Json) -> Finding:
    if not isinstance(item, dict):
        raise ValueError("only JSON objects go to stdout; send other text to stderr")
    fields = {key: value for key, value in item.items() if value is not None or key not in KEYS}
    if isinstance(fields.get("severity"), str):
        fields["severity"] = fields["severity"].lower()
    defaults = {"check_id": check.id, "file": "", "line": 1, "rule": check.id, "evidence": ""}
    try:
        finding = Finding.from_json(defaults | fields)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
    return structs.replace(finding, severity="error") if finding.unverified else finding
