"""Builds a report's cases from a gate result, or from the regenerations that `suppose` and `settle` stored."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec import Struct, structs

from whip.errors import WhipError
from whip.experiments.case_result import UNFINISHED
from whip.experiments.case_runner import CaseRunner
from whip.experiments.regeneration_records import decode_metrics, decode_plan, select_representative
from whip.gate.decision import decide_gate
from whip.gate.removed_failures import add_removed_failures
from whip.gate.result import CaseSide, GateCase, GateResult, GaugeDefinition, VariantIdentity
from whip.pins.model import Pin, PinHeader
from whip.pins.repository import PinRepository
from whip.report.html.view_model import CHANGES, MAX_TEXT_LENGTH, Report, ReportCase, ReportReading, ReportSide
from whip.report.terminal.formatting import format_count
from whip.report.timeline import Timeline, build_timeline, read_stored_log
from whip.runtime.clock import get_time_micros
from whip.runtime.concurrency import map_concurrently
from whip.scoring.builtin_gauges import BUILTIN_GAUGES
from whip.scoring.cached_scorer import Scorer
from whip.scoring.gauge_set import find_paid_gauges
from whip.scoring.judge_input import get_case_status
from whip.scoring.readings import Reading
from whip.stats.bars import format_bar
from whip.store.log import Log
from whip.store.tables.evidence import RegenerationRecord

_CONCURRENCY = 8
_NOT_SCORED = Reading("missing", reason="no reading is stored, and a report calls no model: `whip suppose` does")
_WITHHELD = "the pin is sealed, so its content is left out"

_TimelinePair = tuple[Timeline | None, Timeline | None]


class StoredBaseline(Struct, frozen=True):
    """A version whose stored regenerations are the old side of a report, instead of the pins' recordings."""

    label: str
    version: str
    records: dict[str, RegenerationRecord]
    """By pin name."""


def build_gate_report(
    result: GateResult, pins: PinRepository | None = None, log: Log | None = None, *, sealed: bool = False
) -> Report:
    """Build the report of `result`. Inputs and timelines are read from `pins` and `log` where they still exist."""
    cases, hidden = [], set[str]()
    for case in result.cases:
        pin = _load_pin(case, pins)
        timelines = (
            (None, None)
            if pin is None
            else (_load_timeline(case.baseline, pin, log), _load_timeline(case.candidate, pin, log))
        )
        cases.append(_build_report_case(case, pin.header if pin else None, timelines, withhold=not sealed))
        hidden.update(case.findings if cases[-1].withheld else ())
    findings = [structs.replace(f, evidence=_WITHHELD) if f.fingerprint in hidden else f for f in result.findings]
    return Report(
        kind="gate",
        result=structs.replace(result, cases=[], findings=findings),
        cases=_sort_cases(cases),
        finding_cases=_map_findings_to_cases(result),
        duplicate_count=_count_duplicates(result.cases),
    )


def _map_findings_to_cases(result: GateResult) -> dict[str, str]:
    """Map each finding's fingerprint to the name of the case that lists it, or whose pin file it refers to."""
    by_file = {} if result.candidate.kind == "outputs" else {case.file: case.case for case in result.cases}
    names = {finding.fingerprint: by_file[finding.file] for finding in result.findings if finding.file in by_file}
    return names | {fingerprint: case.case for case in result.cases for fingerprint in case.findings}


def _count_duplicates(cases: Sequence[GateCase]) -> int:
    return len(cases) - len({case.input_key or case.input_hash for case in cases})


def _is_regression(case: GateCase) -> bool:
    marks = ((case.baseline.marks.get(name), mark) for name, mark in case.candidate.marks.items())
    return case.change == "regressed" or (case.change == "critical" and ("pass", "fail") in marks)


def _load_pin(case: GateCase, pins: PinRepository | None) -> Pin | None:
    with suppress(WhipError):  # A saved gate may outlive its pins.
        if pins and (pin := pins.load_pin(case.case)).recording.input_hash == case.input_hash:
            return pin
    return None


def _load_timeline(side: CaseSide, pin: Pin, log: Log | None) -> Timeline | None:
    if side.mode == "recording":
        return build_timeline(pin.recording.log, pin.cut_seq, MAX_TEXT_LENGTH)
    with suppress(WhipError):
        if log and side.run and (events := read_stored_log(log, side.run, pin)).commits:
            return build_timeline(events, max_length=MAX_TEXT_LENGTH)
    return None


def select_records(runner: CaseRunner, headers: Sequence[PinHeader]) -> dict[str, RegenerationRecord]:
    """Return the stored regeneration of each pin in `headers` that has one, by name."""
    records = {h.name: select_representative(runner.records.get(h.checksum, []), runner.loaded.files) for h in headers}
    return {name: record for name, record in records.items() if record}


async def build_stored_report(
    runner: CaseRunner, label: str, headers: Sequence[PinHeader], baseline: StoredBaseline | None, *, sealed: bool
) -> Report:
    """Build a report that compares each pin's stored regeneration with its recording or with that of `baseline`.

    The judges of `runner` score both sides, and no model is called.
    """
    loaded, workflow = runner.loaded, runner.loaded.workflow
    shown = [header for header in headers if sealed or not header.sealed]
    records = select_records(runner, shown)
    tried = [header for header in shown if header.name in records and (not baseline or header.name in baseline.records)]
    paid = find_paid_gauges(workflow)
    free_scorer = Scorer(runner.run_manager, loaded, [gauge for gauge in workflow.gauges if gauge not in paid])
    await free_scorer.preload_readings(header.checksum for header in tried)
    await runner.scorer.preload_readings(header.checksum for header in tried if paid)
    if baseline:
        await runner.scorer.preload_readings(record.run for record in baseline.records.values())
    timelines: dict[str, _TimelinePair] = {}

    unpaid = dict.fromkeys(paid, _NOT_SCORED)

    async def load_side(pin: Pin, record: RegenerationRecord | None) -> tuple[CaseSide, Timeline | None]:
        """Return the regeneration `record`, or the recording if it is None, with its timeline."""
        if record:
            side = await _load_regeneration(runner, free_scorer, pin, record)
            timeline = _load_timeline(side, pin, runner.run_manager.store.log)
            side.result = timeline and timeline.result
            side.readings = (unpaid if side.status not in UNFINISHED else {}) | side.readings
            return side, timeline
        state, readings = pin.trace.state, unpaid | await free_scorer.score_recording(pin)
        readings |= runner.scorer.get_stored_readings(pin.header.checksum, pin.header) if paid else {}
        side = CaseSide(get_case_status(state), state.result, state.start.run, mode="recording", readings=readings)
        return side, _load_timeline(side, pin, None)

    async def build_case(header: PinHeader) -> GateCase:
        pin, record = runner.pins.load_pin(header.name), records[header.name]
        old, old_timeline = await load_side(pin, baseline.records[pin.name] if baseline else None)
        new, new_timeline = await load_side(pin, record)
        timelines[pin.name] = old_timeline, new_timeline
        labels = header.critical, header.expected, header.tags
        return GateCase(
            pin.name,
            pin.name,
            record.input_hash,
            old,
            new,
            1,
            *labels,
            input_key=header.input_key,
            chosen=header.recorded.chosen,
        )

    try:
        cases = await map_concurrently(runner.run_manager, build_case, tried, _CONCURRENCY)
    finally:
        await free_scorer.flush_statements()
    # `settle` scores only its own gauge. Drop model gauges with no reading, or every case would be unverified.
    unscored = [
        gauge for gauge in paid if all(case.candidate.readings.get(gauge, _NOT_SCORED) is _NOT_SCORED for case in cases)
    ]
    unscored = sorted(unscored) if len(unscored) < len(workflow.gauges) else []
    scales = {name: scale for name, scale in runner.gauge_set.scales.items() if name not in unscored}
    definitions = [
        GaugeDefinition(name, name, scale, "whip" if name in BUILTIN_GAUGES else "both")
        for name, scale in scales.items()
    ]
    variants = (
        VariantIdentity("program", label, loaded.version),
        VariantIdentity("program", baseline.label, baseline.version)
        if baseline
        else VariantIdentity("recordings", "the recordings"),
    )
    result = GateResult(workflow=workflow.name, candidate=variants[0], baseline=variants[1], made_at=get_time_micros())
    add_removed_failures(result, definitions, runner.run_manager.store.db, runner.pins, headers)
    result = decide_gate(structs.replace(result, cases=cases), definitions)
    by_name = {header.name: header for header in shown}
    report_cases = [
        _build_report_case(case, by_name[case.case], timelines[case.case], withhold=False) for case in cases
    ]
    for report_case in report_cases:
        if report_case.change == "unchanged" and report_case.old.mark in ("unscored", "skipped"):
            report_case.change = "uncompared"
    notes = [
        f"`{gauge}` has no reading, because a report calls no model: `whip suppose` does" for gauge in unscored if cases
    ]
    if not workflow.gauges:
        notes.append("the program declares no gauge, so nothing says which result is better")
    if untried := len(shown) - len(records):
        notes.append(
            f"this version has not been tried on {format_count(untried, 'pin')}: `whip suppose --all` does that"
        )
    if baseline and (unpaired := len(records) - len(tried)):
        command = f"whip suppose --all --program {baseline.label}"
        notes.append(f"the baseline has not been tried on {format_count(unpaired, 'pin')}: `{command}` does that")
    if left_out := len(headers) - len(shown):
        notes.append(f"{format_count(left_out, 'sealed pin')} left out: `whip report --sealed` shows their content")
    return Report(
        kind="evidence",
        result=structs.replace(result, cases=[], findings=[]),
        cases=_sort_cases(report_cases),
        bars={name: format_bar(gauge.bar) for name, gauge in workflow.gauges.items() if gauge.bar},
        notes=notes,
        duplicate_count=_count_duplicates(cases),
    )


async def _load_regeneration(runner: CaseRunner, free_scorer: Scorer, pin: Pin, record: RegenerationRecord) -> CaseSide:
    plan, side = decode_plan(record.plan), CaseSide(record.status, run=record.run)
    side.mode, side.mode_reason = plan.mode, plan.reason or ""
    if plan.unexercised:
        side.mode_reason = f"it did not exercise {', '.join(plan.unexercised)}, so it counts toward no verdict"
    if record.pruned:
        side.reason = "its events have been pruned, and only its readings are kept"
    elif record.status != "completed" and (row := runner.run_manager.store.runs.get_run(record.run)):
        side.reason = row.reason or ""
    if record.status not in UNFINISHED:
        side.readings = (
            runner.scorer.get_stored_readings(record.run, pin.header) | decode_metrics(record.measures).get_readings()
        )
        if (
            not record.pruned and not free_scorer.gauge_set.gauges.keys() <= side.readings.keys()
        ):  # A judge or a label is new.
            side.readings = await free_scorer.score_regeneration(pin, record.run) | side.readings
    return side


def _build_report_case(
    case: GateCase, header: PinHeader | None, timelines: _TimelinePair, *, withhold: bool
) -> ReportCase:
    change, sealed, is_regression = case.change, bool(header and header.sealed), _is_regression(case)
    sides = case.baseline, case.candidate
    if sealed and withhold:
        old, new = (ReportSide(side.status, side.mark, measures=_build_side(side, None).measures) for side in sides)
        return ReportCase(
            case.case, change, old, new, critical=case.critical, sealed=True, withheld=True, is_regression=is_regression
        )
    run_input = next((timeline.input for timeline in timelines if timeline), None)
    old, new = map(_build_side, sides, timelines, strict=True)
    mark = header.recorded.mark if header else None
    return ReportCase(
        case.case,
        change,
        old,
        new,
        run_input,
        case.expected,
        case.tags,
        case.critical,
        sealed,
        mark=mark,
        note=case.note,
        is_regression=is_regression,
    )


def _build_side(side: CaseSide, timeline: Timeline | None) -> ReportSide:
    report_side = ReportSide(side.status, side.mark, side.result, side.run, side.reason, side.mode, side.mode_reason)
    report_side.timeline = timeline and Timeline(timeline.steps, timeline.cut, messages=timeline.messages)
    for name, reading in side.readings.items():
        if name not in BUILTIN_GAUGES:
            report_side.readings[name] = ReportReading(side.marks.get(name, "unscored"), reading.score, reading.reason)
        elif reading.score is not None:
            report_side.measures[name] = reading.score
    return report_side


def _sort_cases(cases: list[ReportCase]) -> list[ReportCase]:
    return sorted(cases, key=lambda case: (CHANGES.index(case.change), case.new.mark != "fail", case.case))
