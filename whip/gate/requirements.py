"""Parses and evaluates `--require`: the statistical claims that a gate must prove."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from whip.errors import WhipError, suggest_name
from whip.gate.result import GaugeDefinition, RequirementResult
from whip.gate.statistics import GaugeStatistics
from whip.stats.audit import format_audit_status
from whip.stats.betting import MAX_ADDITIONAL_READINGS, EProcess
from whip.stats.pairs import PairedDifferences

_SYNTAX_HINT = "write GAUGE:certified, GAUGE:audited, GAUGE:better or GAUGE:non-inferior:0.05"
_NO_RECORDINGS = (
    "recordings cannot prove it, because a run that is pinned for its outcome tends to come out otherwise next time; "
    "give --baseline, so that both versions are regenerated"
)


class Requirement(Struct, frozen=True):
    gauge: str
    kind: Literal["certified", "audited", "better", "non-inferior"]
    margin: float = 0.0

    def __str__(self) -> str:
        return f"{self.gauge}:{self.kind}" + (f":{self.margin:g}" if self.kind == "non-inferior" else "")


def parse_requirement(text: str) -> Requirement:
    match [part.strip() for part in text.split(":")]:
        case [gauge, "certified"]:
            return Requirement(gauge, "certified")
        case [gauge, "audited"]:
            return Requirement(gauge, "audited")
        case [gauge, "better"]:
            return Requirement(gauge, "better")
        case [gauge, "non-inferior", margin_text]:
            try:
                margin = float(margin_text)
            except ValueError:
                raise WhipError(f"--require {text}: the margin is not a number", _SYNTAX_HINT) from None
            PairedDifferences().build_non_inferiority_test(
                margin
            )  # Rejects an out-of-range margin before any case runs.
            return Requirement(gauge, "non-inferior", margin)
    raise WhipError(f"--require {text} is not a demand", _SYNTAX_HINT)


def select_definitions(requirement: Requirement, definitions: Sequence[GaugeDefinition]) -> list[GaugeDefinition]:
    """Return the `definitions` of the gauge that the `--require` option `requirement` names. Raise if there is none."""
    named = [
        definition for definition in definitions if definition.gauge == requirement.gauge and not definition.waived
    ]
    if not named:
        known = list(dict.fromkeys(definition.gauge for definition in definitions if not definition.waived))
        hint = suggest_name(requirement.gauge, known) or f"the gauges are {', '.join(known)}"
        raise WhipError(f"--require {requirement}: there is no gauge `{requirement.gauge}`", hint)
    if requirement.kind not in ("certified", "audited"):
        return named
    with_bar = [definition for definition in named if definition.scale.bar]
    if requirement.kind == "audited":  # Reviews are requested under the candidate's judge.
        with_bar = [definition for definition in with_bar if definition.owner != "baseline"]
    if not with_bar:
        raise WhipError(f"--require {requirement}: `{requirement.gauge}` has no bar to certify")
    return with_bar


def evaluate_requirement(
    requirement: Requirement, statistics: GaugeStatistics, *, against_recordings: bool
) -> RequirementResult:
    if requirement.kind == "audited" and (audit := statistics.audit) and audit.pending_reviews:
        reason = (
            f"the audit is waiting for human verdicts ({len(audit.pending_reviews):,}): "
            f"`whip settle {audit.gauge} --audit --program {audit.program}` lists them"
        )
        return RequirementResult(
            str(requirement), statistics.definition.name, False, reason, pending_reviews=tuple(audit.pending_reviews)
        )
    if requirement.kind in ("certified", "audited"):
        met, reason, more_needed = _test_certified(statistics)
    elif against_recordings:
        met, reason, more_needed = False, _NO_RECORDINGS, None
    else:
        pairs = statistics.build_pairs(missing_difference=-1)
        e_process = (
            pairs.build_superiority_test()
            if requirement.kind == "better"
            else pairs.build_non_inferiority_test(requirement.margin)
        )
        met, reason, more_needed = _test_paired(e_process, statistics)
    return RequirementResult(str(requirement), statistics.definition.name, met, reason, more_needed)


def _test_certified(statistics: GaugeStatistics) -> tuple[bool, str, int | None]:
    evidence = statistics.audit or statistics.evidence
    if evidence is None or not evidence.certifiable:
        return False, "no sample can certify a bar that allows no failure", None
    message = f"{evidence.verdict} at N={evidence.n} ({format_audit_status(statistics.audit is not None)})"
    if evidence.verdict != "undetermined":
        return evidence.verdict == "certified", message, None
    return False, *_describe_shortfall(message, evidence.more_at_pace, evidence.more_needed)


def _test_paired(e_process: EProcess, statistics: GaugeStatistics) -> tuple[bool, str, int | None]:
    pair_count = e_process.n - statistics.missing_count
    unit = "pair" if pair_count == 1 else "pairs"
    strength = f"E={e_process.e:.3g}, and {1 / statistics.alpha:.3g} is needed; N={pair_count} {unit}"
    if e_process.is_significant(statistics.alpha):
        return True, f"proven ({strength})", None
    if statistics.missing_count:
        name = statistics.definition.name
        sides = (side for case in statistics.cases for side in (case.candidate, case.baseline))
        reason = next((side.readings[name].reason for side in sides if side.marks[name] == "unscored"), "")
        return False, f"undetermined ({strength}): {statistics.missing_count} more could not be scored: {reason}", None
    return False, *_describe_shortfall(
        f"undetermined ({strength})",
        e_process.estimate_needed_at_current_rate(statistics.alpha),
        e_process.estimate_needed_best_case(statistics.alpha),
    )


def _describe_shortfall(message: str, at_pace: int | None, at_best: int | None) -> tuple[str, int | None]:
    if at_pace is not None:
        return f"{message}: about {format_more_pins(at_pace)} would prove it at this pace", at_pace
    if at_best is not None:
        return f"{message}: it needs at least {format_more_pins(at_best)}, and at this pace no number will do", at_best
    return f"{message}: not even {format_more_pins(MAX_ADDITIONAL_READINGS)} could prove it", None


def format_more_pins(count: int) -> str:
    return f"{count:,} more {'pin' if count == 1 else 'pins'}"
