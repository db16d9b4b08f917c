"""Repeats the critical cases that fail under both versions although their recording passed."""

from collections.abc import Sequence

from whip.gate.paired_evaluation import PairedEvaluation
from whip.gate.result import GateCase, GaugeDefinition

MAX_REPEATS = 3


async def repeat_critical_failures(
    evaluation: PairedEvaluation, cases: Sequence[GateCase], definitions: Sequence[GaugeDefinition]
) -> None:
    """Rerun the critical `cases` that fail a gauge under both versions although their recording passes it.

    Set each case's `repeats`, and add the gauge to its `flaky` if a rerun passes. `mark_side` must have been applied.
    """
    declared = [definition for definition in definitions if definition.owner != "whip"]
    by_name = {case.case: case for case in cases if case.critical and _list_common_failures(case, declared)}
    recordings = await evaluation.score_recordings(list(by_name), declared)
    failures = {
        name: [gauge for gauge in _list_common_failures(case, declared) if recordings[name].marks[gauge] == "pass"]
        for name, case in by_name.items()
    }
    for repeat in range(1, MAX_REPEATS + 1):
        options = {name: evaluation.options[name] for name, gauges in failures.items() if gauges}
        for name, side in (await evaluation.sample_candidate(options, declared, repeat)).items():
            case = by_name[name]
            case.repeats = repeat
            case.flaky += tuple(gauge for gauge in failures[name] if side.marks[gauge] == "pass")
            failures[name] = [gauge for gauge in failures[name] if gauge not in case.flaky]


def _list_common_failures(case: GateCase, definitions: Sequence[GaugeDefinition]) -> list[str]:
    names = (definition.name for definition in definitions)
    return [name for name in names if case.baseline.marks[name] == case.candidate.marks[name] == "fail"]
