"""Formats a gate result as JUnit XML. A confirmed finding is a `failure`, and an unverified one is an `error`."""

import re
from collections import defaultdict
from itertools import chain
from xml.etree import ElementTree as xml

from whip.gate.findings import Finding
from whip.gate.result import GateResult

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def format_gate_junit(result: GateResult) -> str:
    """Return `result` as JUnit XML. Each error finding is one test, so failures and errors sum to `error_count`."""
    by_fingerprint: dict[str, list[Finding]] = defaultdict(list)
    for finding in result.findings:
        by_fingerprint[finding.fingerprint].append(finding)
    name = _sanitize_text(result.workflow or result.candidate.label)
    suite = xml.Element("testsuite", name=name)
    for case in result.cases:
        findings = [finding for fingerprint in case.findings for finding in by_fingerprint.pop(fingerprint, [])]
        errors = [finding for finding in findings if finding.severity == "error"]
        notes = [finding for finding in findings if finding.severity != "error"]
        test = _add_testcase(suite, f"{name}.cases", case.case, errors[:1], notes)
        if not errors and case.candidate.mark == "skipped":
            xml.SubElement(test, "skipped", message="no gauge applies")
        for error in errors[1:]:
            _add_testcase(suite, f"{name}.cases", f"{case.case} ({error.rule})", [error], [])
    for finding in chain.from_iterable(by_fingerprint.values()):
        errors_and_notes = ([finding], []) if finding.severity == "error" else ([], [finding])
        _add_testcase(
            suite, f"{name}.{finding.check_id}", f"{finding.rule} ({finding.file}:{finding.line})", *errors_and_notes
        )
    counts = {"tests": len(suite)} | {
        total: len(suite.findall(f"*/{tag}"))
        for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped"))
    }
    suite.attrib |= {total: str(count) for total, count in counts.items()}
    root = xml.Element("testsuites", {key: value for key, value in suite.attrib.items() if key != "skipped"})
    root.append(suite)
    xml.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{xml.tostring(root, encoding="unicode")}\n'


def _add_testcase(
    suite: xml.Element, group: str, name: str, errors: list[Finding], notes: list[Finding]
) -> xml.Element:
    test = xml.SubElement(suite, "testcase", classname=_sanitize_text(group), name=_sanitize_text(name))
    for error in errors:
        tag = "error" if error.unverified else "failure"
        xml.SubElement(
            test, tag, type=_sanitize_text(error.rule), message=_sanitize_text(error.evidence)
        ).text = _format_finding(error)
    if notes:
        xml.SubElement(test, "system-out").text = "\n".join(map(_format_finding, notes))
    return test


def _format_finding(finding: Finding) -> str:
    return _sanitize_text(f"{finding.file}:{finding.line}: {finding.severity}[{finding.rule}]: {finding.evidence}")


def _sanitize_text(text: str) -> str:
    """Replace the characters of `text` that XML does not allow even when escaped."""
    return _NOT_XML.sub("\ufffd", text)
