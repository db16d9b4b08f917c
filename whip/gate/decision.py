"""Derives findings from the readings of both sides, for `gate` and `compare`. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import msgspec
from msgspec import structs

from whip.experiments.case_result import UNFINISHED
from whip.experiments.settle import Settlement
from whip.gate.findings import NET_LOSS, SEVERITIES, UNSCORED_CHANGE, UNVERIFIED, Finding, Severity
from whip.gate.net_loss import explain_net_loss, explain_unscored_changes
from whip.gate.requirements import Requirement, evaluate_requirement, format_more_pins, select_definitions
from whip.gate.result import CHANGES, CaseSide, Change, GateCase, GateResult, GaugeDefinition, GaugeSummary
from whip.gate.statistics import GaugeStatistics, count_marks, mark_side
from whip.schema.types import Json
from whip.scoring.readings import NOT_JUDGED
from whip.stats.audit import format_audit_status
from whip.stats.sequential import BarEvidence

_COUNTED = ("pass", "fail", "scored")
_EXCEPTION_KINDS = frozenset({"tool_error", "nonzero_exit", "outage", "child_failed", "exception"})
_FLAKY = "flaky-critical:"
_ON_FIXTURE = "the reading rests on the fixture model, which never counts"


def decide_gate(
    result: GateResult,
    definitions: Sequence[GaugeDefinition],
    requirements: Sequence[Requirement] = (),
    bar_evidence: Mapping[str, BarEvidence] | None = None,
    audits: Mapping[str, Settlement] | None = None,
) -> GateResult:
    """Decide the gate: add pass/fail marks, statistics and findings to `result`, which already has its cases.

    A bar is decided by its gauge's entry in `audits`, else by its definition's in `bar_evidence`, else by the cases.
    """
    _GateDecision(result, definitions, requirements).complete_result(bar_evidence or {}, audits or {})
    return sort_result(result)


def sort_result(result: GateResult) -> GateResult:
    """Sort the findings and cases of `result` by severity, critical regressions first, and update `needs_review`."""

    def get_sort_key(finding: Finding) -> tuple[int, bool, bool]:
        starts = finding.rule.startswith
        return SEVERITIES.index(finding.severity), not starts("critical-regression:"), not starts("critical-")

    result.findings.sort(key=get_sort_key)
    result.cases.sort(
        key=lambda case: (CHANGES.index(case.change), case.baseline.mark != "pass", case.candidate.mark != "fail")
    )
    result.needs_review |= any(finding.extra.get("needs_review") is True for finding in result.findings)
    return result


def build_undecided_finding(result: GateResult, file: str, line: int, rule: str, evidence: str) -> Finding:
    """Return a finding for a possible regression: an error, or a warning under `--accept-regressions`."""
    if result.accepted_regressions:
        return Finding("gauges", "warning", file, line, rule, f"{evidence} (accepted by --accept-regressions)")
    return Finding("gauges", "error", file, line, rule, evidence)


def matches_any_glob(name: str, globs: Sequence[str]) -> bool:
    return any(name == glob or fnmatchcase(name, glob) for glob in globs)


class _GateDecision:
    def __init__(
        self, result: GateResult, definitions: Sequence[GaugeDefinition], requirements: Sequence[Requirement]
    ) -> None:
        self.result = result
        self.definitions = definitions
        self.requirements = [
            (requirement, definition)
            for requirement in dict.fromkeys(requirements)
            for definition in select_definitions(requirement, definitions)
        ]
        self.declared = [definition for definition in definitions if definition.owner != "whip"]

    def complete_result(self, bar_evidence: Mapping[str, BarEvidence], audits: Mapping[str, Settlement]) -> None:
        result = self.result
        for case in result.cases:
            mark_side(case.baseline, self.definitions)
            mark_side(case.candidate, self.definitions)
            findings = list(self._check_case(case))
            case.change = self._classify_change(case, findings)
            case.note = (
                min(findings, key=lambda finding: SEVERITIES.index(finding.severity)).evidence if findings else ""
            )
            case.findings = tuple(finding.fingerprint for finding in findings)
            result.findings += findings
        result.baseline_total = count_marks(case.baseline.mark for case in result.cases)
        result.candidate_total = count_marks(case.candidate.mark for case in result.cases)
        statistics_by_name = {
            definition.name: GaugeStatistics(
                definition, result.cases, result.alpha, result.removed_failures.get(definition.name, 0)
            )
            for definition in self.definitions
        }
        for name, bar in bar_evidence.items():
            statistics_by_name[name].sampled_evidence = bar
        for requirement, definition in self.requirements:
            if requirement.kind == "audited":
                statistics_by_name[definition.name].audit = audits[definition.gauge]
        result.gauges = {name: statistics.build_summary() for name, statistics in statistics_by_name.items()}
        for summary in result.gauges.values():
            result.findings += self._check_gauge(summary, statistics_by_name[summary.exam.name])
        for requirement, definition in self.requirements:
            result.findings += self._check_requirement(requirement, statistics_by_name[definition.name])
        result.findings += self._check_baseline_ran()
        is_unjudged = (NOT_JUDGED in case.candidate.readings.values() for case in result.cases)
        if result.candidate_total.skipped == result.candidate_total.all and not any(is_unjudged):
            message = "no gauge applied to any case, so nothing was verified: declare one, or give the cases `expected`"
            result.findings.append(
                Finding("gauges", "error", result.candidate.label, 1, f"{UNVERIFIED}no-gauge", message)
            )
        elif evidence := explain_unscored_changes(result.cases):
            result.findings.append(
                build_undecided_finding(result, result.candidate.label, 1, UNSCORED_CHANGE, evidence)
            )

    def _check_baseline_ran(self) -> Iterator[Finding]:
        """Report a baseline that raised on every case, since any candidate would be proven better than it."""
        cases = self.result.cases
        if cases and all(case.baseline.failure_kind in _EXCEPTION_KINDS for case in cases):
            is_recorded = self.result.baseline.kind == "recordings"
            hint = "add pins of runs that completed" if is_recorded else "once the cause is fixed, pass --again"
            message = f"the baseline failed with an exception on every case ({cases[0].baseline.reason}); {hint}"
            yield Finding("cases", "error", self.result.candidate.label, 1, f"{UNVERIFIED}baseline-failed", message)

    def _check_case(self, case: GateCase) -> Iterator[Finding]:
        old, new = case.baseline, case.candidate
        for role, side in (("candidate", new), ("baseline", old)):
            if side.status in UNFINISHED:
                outage, label = (True, "errored") if side.status == "error" else (False, "blocked")
                self.result.outages += outage
                message = f"the {role} is {label}: " + side.reason.replace("\nhint: ", "; ")
                yield self._build_finding(case, "error", f"{UNVERIFIED}{label}:{role}", message, upstream=outage)
        if new.status in UNFINISHED:
            return
        distinct: dict[object, GaugeDefinition] = {}  # Report a failure once if both definitions of a gauge agree.
        for definition in sorted(self.declared, key=lambda definition: definition.waived):
            distinct.setdefault((definition.gauge, old.marks[definition.name], new.marks[definition.name]), definition)
        findings = [finding for definition in distinct.values() for finding in self._check_readings(case, definition)]
        yield from findings
        if case.critical and new.mark in ("scored", "skipped"):
            message = "the case is critical, and no gauge gave it a pass or a fail"
            yield self._build_finding(case, "error", f"{UNVERIFIED}critical", message)
        elif not findings and new.status != "completed" and old.status == "completed":
            message = f"completed -> {new.status}: {new.reason}".removesuffix(": ")
            yield self._build_finding(case, "warning", "regression:run", message)

    def _check_readings(self, case: GateCase, definition: GaugeDefinition) -> Iterator[Finding]:
        name, old, new = definition.name, case.baseline, case.candidate
        old_mark, new_mark = old.marks[name], new.marks[name]
        severity: Severity = "warning" if definition.waived else "error"
        if new.readings[name].status == "error":
            yield self._report_judge_error(case, definition, "candidate", severity)
        elif new_mark == "unscored" or (new_mark == "skipped" and old_mark in _COUNTED):
            reading = new.readings[name]
            reason = _ON_FIXTURE if reading.fixture else reading.reason or "the gauge does not apply"
            scored = "scored for the baseline and not for the candidate" if old_mark in _COUNTED else "not scored"
            yield self._build_finding(case, severity, f"{UNVERIFIED}unscored:{name}", f"{scored}: {reason}")
        elif new_mark == "fail" and (case.critical or old_mark == "pass"):
            yield self._report_failure(case, definition)
        elif new_mark == "scored" and old_mark == "pass" and case.critical:
            message = "the baseline passed, and the candidate has a score but no pass or fail"
            yield self._build_finding(case, severity, f"{UNVERIFIED}critical:{name}", message)
        if old.status not in UNFINISHED and old.readings[name].status == "error" != new.readings[name].status:
            # A new judge was not written for the baseline's output.
            is_new = definition.owner == "candidate"
            yield self._report_judge_error(case, definition, "baseline", "warning" if is_new else severity)

    def _report_failure(self, case: GateCase, definition: GaugeDefinition) -> Finding:
        old_mark = case.baseline.marks[definition.name]
        message = f"{old_mark.upper()} -> FAIL: {_explain_failure(case, case.candidate, definition)}"
        if not case.critical:
            self.result.needs_review |= definition.by_model
            return self._build_finding(case, "warning", f"regression:{definition.name}", message)
        if definition.name in case.flaky:
            self.result.needs_review = True
            message += "; its recording passed, and so did a repeat on other answers"
            return self._build_finding(case, "warning", f"{_FLAKY}{definition.name}", message)
        if case.repeats:
            message += f"; its recording passed, but it failed {case.repeats} repeats too"
        # Accepting a gauge change does not accept a critical regression under the old gauge.
        is_accepted = definition.waived and (
            old_mark != "pass" or matches_any_glob(case.case, self.result.accepted_pin_changes)
        )
        rule = "critical-regression" if old_mark == "pass" else "critical-failure"
        return self._build_finding(case, "warning" if is_accepted else "error", f"{rule}:{definition.name}", message)

    def _report_judge_error(
        self, case: GateCase, definition: GaugeDefinition, role: str, severity: Severity
    ) -> Finding:
        self.result.outages += severity == "error"
        reading = (case.candidate if role == "candidate" else case.baseline).readings[definition.name]
        message = f"the judge could not score the {role}: {reading.reason}"
        if definition.owner == "baseline" and severity == "error" and not reading.outage:
            message += (
                f"; if the baseline's judge was replaced on purpose, pass --accept-gauge-change {definition.gauge}"
            )
        return self._build_finding(
            case, severity, f"{UNVERIFIED}judge:{definition.name}", message, upstream=definition.by_model
        )

    def _build_finding(
        self, case: GateCase, severity: Severity, rule: str, message: str, *, upstream: bool = False
    ) -> Finding:
        if self.result.candidate.kind == "outputs":  # All cases share one file, so the rule must make them unique.
            rule = f"{rule}:{case.case}"
        return Finding("cases", severity, case.file, case.line, rule, message, "upstream" if upstream else "local")

    def _classify_change(self, case: GateCase, findings: list[Finding]) -> Change:
        if any(finding.rule.startswith("critical-") and finding.severity == "error" for finding in findings):
            return "critical"
        if not all(finding.unverified or finding.rule.startswith(_FLAKY) for finding in findings):
            return "regressed"
        if findings:
            return "unverified"
        old, new = case.baseline, case.candidate
        counted = (
            definition
            for definition in self.declared
            if old.marks[definition.name] in _COUNTED and new.marks[definition.name] in _COUNTED
        )
        winners = {
            definition.scale.find_winner(old.readings[definition.name], new.readings[definition.name])
            for definition in counted
            if not definition.waived
        }
        return "regressed" if -1 in winners else "improved" if 1 in winners else "unchanged"

    def _check_gauge(self, summary: GaugeSummary, statistics: GaugeStatistics) -> Iterator[Finding]:
        definition, pairs, standing = summary.exam, summary.pairs, summary.standing
        template = Finding("gauges", "warning", definition.file or self.result.candidate.label, definition.line, "", "")
        severity: Severity = "warning" if definition.waived or definition.owner == "whip" else "error"
        # The sides run sequentially, so machine load alone could make one significantly slower.
        if pairs.worse and definition.name != "std.latency":
            message = f"proven worse: it lost {pairs.losses} pairs, won {pairs.wins} and tied {pairs.ties}"
            if definition.owner == "whip":
                direction = "higher" if definition.scale.lower_is_better else "lower"
                message = (
                    f"{direction} than the baseline's in {pairs.losses} of {pairs.losses + pairs.wins + pairs.ties} "
                    "pairs; a `std.` gauge blocks only with --require"
                )
            yield structs.replace(template, severity=severity, rule=f"worse:{definition.name}", evidence=message)
        against_recordings = self.result.baseline.kind == "recordings"
        if severity == "error" and (
            loss := explain_net_loss(summary, statistics, against_recordings=against_recordings)
        ):
            rule = f"{NET_LOSS}:{definition.name}"
            yield build_undecided_finding(self.result, template.file, template.line, rule, loss)
        if standing is None or standing.verdict == "certified":
            return
        bar_label = "the baseline's bar" if definition.owner == "baseline" else "the bar"
        message = (
            f"{bar_label} `{standing.bar}` is {standing.verdict} at N={standing.n} "
            f"({format_audit_status(standing.audited)})"
        )
        if standing.verdict == "refuted":
            yield structs.replace(template, severity=severity, rule=f"bar-refuted:{definition.name}", evidence=message)
        elif not definition.waived:
            message += f": it needs at least {format_more_pins(standing.more_needed)}" if standing.more_needed else ""
            yield structs.replace(template, rule=f"bar-undetermined:{definition.name}", evidence=message)

    def _check_requirement(self, requirement: Requirement, statistics: GaugeStatistics) -> Iterator[Finding]:
        definition, result = statistics.definition, self.result
        outcome = evaluate_requirement(requirement, statistics, against_recordings=result.baseline.kind == "recordings")
        result.demands.append(outcome)
        if outcome.met:
            return
        sides = (side for case in result.cases for side in (case.baseline, case.candidate))
        has_errors = (side.status == "error" or side.readings[definition.name].status == "error" for side in sides)
        result.outages += bool(result.outages) and any(has_errors)
        rule = f"demand:{structs.replace(requirement, gauge=definition.name)}"
        yield Finding(
            "demands", "error", definition.file or result.candidate.label, definition.line, rule, outcome.reason
        )


def _explain_failure(case: GateCase, side: CaseSide, definition: GaugeDefinition) -> str:
    if reason := side.readings[definition.name].reason:
        return reason
    actual, expected = side.result, case.expected
    if isinstance(actual, dict) and isinstance(expected, dict):
        differing = [key for key in expected if key in actual and actual[key] != expected[key]]
        if len(differing) == 1:
            actual, expected = actual[differing[0]], expected[differing[0]]
    if expected is None or actual == expected:
        return "no reason was given" if actual is None else f"the result was {format_brief(actual)}"
    return f"{format_brief(actual)} where {format_brief(expected)} was expected"


def format_brief(value: Json, limit: int = 200) -> str:
    """Format `value` in at most `limit` characters: printable, trimmed text as it is, and anything else as JSON."""
    is_plain = isinstance(value, str) and value and value == value.strip() and value.isprintable()
    text: str = value if is_plain else msgspec.json.encode(value).decode()
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
