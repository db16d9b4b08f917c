"""Summarizes the errors of a blocked gate in one sentence."""

from collections import defaultdict

from whip.gate.findings import NET_LOSS, OUTWARD_DROPPED, UNSCORED_CHANGE, UNVERIFIED, Finding
from whip.gate.result import GateResult
from whip.report.terminal.formatting import format_count

# Reasons by rule prefix; the first match applies. `{name}` is the rest of the rule.
_REASONS = {
    "critical-regression:": "{critical_cases} regressed",
    "critical-failure:": "{critical_cases} failed",
    "worse:": "`{name}` is proven worse",
    "bar-refuted:": "`{name}` misses its bar",
    "demand:": "the requirement `{name}` is not met",
    f"{NET_LOSS}:": "`{name}` may have regressed",
    f"{OUTWARD_DROPPED}:": "`{name}` is never requested",
    UNSCORED_CHANGE: "results changed that no gauge scores",
    f"{UNVERIFIED}no-gauge": "no gauge applies to any case",
}


def explain_block(result: GateResult) -> str:
    """Return a sentence that gives each kind of error in `result` once, in the order of the findings."""
    subjects = defaultdict[tuple[str, str], set[str]](set)
    for finding in result.findings:
        if finding.severity == "error":
            # A pin can have an error for each gauge. The cases of saved outputs all share one file.
            is_by_file = result.candidate.kind != "outputs"
            subjects[_get_reason(finding)].add(finding.file if is_by_file else finding.fingerprint)
    *others, last = [
        template.format(
            name=name,
            cases=format_count(len(cases), "case"),
            critical_cases=format_count(len(cases), "critical case"),
        )
        for (template, name), cases in subjects.items()
    ]
    return f"Blocked because {', '.join(others)}{' and ' * bool(others)}{last}."


def _get_reason(finding: Finding) -> tuple[str, str]:
    """Return the template of the reason for `finding`, and the value of its `{name}` if it has one."""
    for prefix, template in _REASONS.items():
        if finding.rule.startswith(prefix):
            return template, finding.rule.removeprefix(prefix) if "{name}" in template else ""
    if finding.check_id == "cases":
        return "{cases} could not be verified", ""
    return "the `{name}` check failed", finding.check_id
