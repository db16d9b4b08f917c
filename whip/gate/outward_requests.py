"""Finds the cases whose outward requests changed while their result did not. A judge of results cannot see that."""

from collections import defaultdict
from collections.abc import Mapping

from whip.experiments.case_result import Case
from whip.gate.decision import build_undecided_finding
from whip.gate.findings import OUTWARD_DROPPED, Finding
from whip.gate.net_loss import format_names
from whip.gate.result import GateResult
from whip.gate.variant import VariantProfile


def add_outward_findings(
    result: GateResult, candidate: VariantProfile, old_cases: Mapping[str, Case], new_cases: Mapping[str, Case]
) -> None:
    """Add a finding to `result` for each outward tool or command whose requests changed in a case with the same result.

    The finding is an error if the candidate never requests that tool or command, and otherwise a warning.
    """
    repeatable = {effect.target for effect in candidate.effects if not effect.outward}
    changed, dropped = defaultdict[str, list[str]](list), set[str]()
    for name in (case.case for case in result.cases if case.reached):
        old, new = old_cases[name], new_cases[name]
        if old.status == new.status == "completed" and old.result == new.result:
            for target in {target for target, _ in old.outward.items() ^ new.outward.items()} - repeatable:
                changed[target].append(name)
            if new.outward.keys() <= old.outward.keys():  # Otherwise another tool may have replaced it.
                dropped |= old.outward.keys() - new.outward.keys()
    dropped -= {target for case in new_cases.values() for target in case.outward}
    for target, names in sorted(changed.items()):
        cases = f"in {len(names):,} of {len(result.cases):,} cases: {format_names(names)}"
        if target in dropped:
            evidence = f"the candidate never requests outward `{target}`, but the baseline does for the same result"
            rule = f"{OUTWARD_DROPPED}:{target}"
            result.findings.append(build_undecided_finding(result, candidate.program, 1, rule, f"{evidence}, {cases}"))
        else:
            evidence = f"the requests to outward `{target}` changed while the result did not, {cases}"
            rule = f"outward-changed:{target}"
            result.findings.append(Finding("gauges", "warning", candidate.program, 1, rule, evidence))
            result.needs_review = True
