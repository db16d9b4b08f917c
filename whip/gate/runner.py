"""Runs `whip gate`: validates the pins, runs the static checks, then evaluates both versions on every pin."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct

from whip.config.settings import FILE_NAME, Settings
from whip.effects.budget import Budget
from whip.errors import WhipError, suggest_name
from whip.experiments.audit import require_pass_fail_bar
from whip.experiments.selection import filter_workflow_pins, load_program_for_pins
from whip.gate.baseline import Baseline, BaselineLoader
from whip.gate.decision import decide_gate, format_brief, matches_any_glob, sort_result
from whip.gate.definition_changes import DefinitionCheck
from whip.gate.evidence import EvidenceCollector
from whip.gate.findings import Finding, Severity
from whip.gate.outward_requests import add_outward_findings
from whip.gate.paired_evaluation import PairedEvaluation
from whip.gate.portable_reads import add_basis_reads
from whip.gate.records import GateRecord, GaugeSnapshot, ReleaseHistory
from whip.gate.requirements import parse_requirement, select_definitions
from whip.gate.result import GateBasis, GateResult, VariantIdentity
from whip.gate.static_checks import convert_diagnostics, run_checks, run_test_blocks
from whip.gate.suite_changes import (
    GAUGE_EDITS,
    PinChanges,
    PinSnapshot,
    build_definitions,
    find_check_changes,
    find_gauge_changes,
    find_lost_gauges,
    validate_accepted_names,
)
from whip.gate.variant import LocalVariant, Progress, describe_gauges
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.program_loader import LoadedProgram
from whip.pins.model import PinHeader
from whip.pins.repository import PinRepository
from whip.program.diagnostics import CheckFailedError
from whip.receipts import git
from whip.replay.regenerator import read_regeneration
from whip.runtime.clock import get_time_micros
from whip.runtime.run_manager import RunManager
from whip.scoring.gauge_set import GaugeSet
from whip.stats.betting import check_alpha


class GateRequest(Struct, frozen=True, kw_only=True):
    program: str | Path | None
    root: str | None
    models: Sequence[str]
    baseline: str | Path | None
    names: Sequence[str]
    tags: Sequence[str]
    require: Sequence[str]
    accepted_gauges: Sequence[str]
    accepted_pins: Sequence[str]
    accepted_tools: Sequence[str]
    accept_regressions: bool
    alpha: float
    again: bool
    dry_run: bool
    concurrency: int


def build_basis(gauge_set: GaugeSet, headers: Sequence[PinHeader]) -> GateBasis:
    """Return the hashes of the pins and gauges. File reads are added after the cases have run."""
    pins = {header.name: compute_hash((header.checksum, header.expected, header.critical))[:16] for header in headers}
    return GateBasis(pins, {name: gauge.digest for name, gauge in describe_gauges(gauge_set).items()})


class GateRunner:
    def __init__(self, run_manager: RunManager, pins: PinRepository, request: GateRequest, budget: Budget) -> None:
        self._run_manager, self._pins, self._request, self._budget = run_manager, pins, request, budget
        self._settings = run_manager.context.loader.settings
        self._history = ReleaseHistory(run_manager.store.db, self._settings)
        self._pin_directory = run_manager.context.loader.get_relative_path(pins.directory)
        self._requirements = [parse_requirement(text) for text in request.require]
        self._result = GateResult(
            candidate=VariantIdentity("program", ""),
            baseline=VariantIdentity("none", ""),
            alpha=check_alpha(request.alpha),
            filters=(*request.names, *(f"--tag {tag}" for tag in request.tags)),
            accepted_gauge_changes=tuple(request.accepted_gauges),
            accepted_pin_changes=tuple(request.accepted_pins),
            accepted_regressions=request.accept_regressions,
        )

    async def run_gate(self, progress: Progress | None) -> GateResult:
        request, result = self._request, self._result
        all_pins = await self._run_manager.writer.call_store(lambda: self._pins.load_headers(verify=True))
        selected = self._select_pins(all_pins)
        try:
            loaded = load_program_for_pins(
                self._run_manager.context.loader, selected, request.program, request.root, request.models
            )
        except CheckFailedError as failure:
            return await self._report_compile_errors(failure)
        workflow_pins, selected = (
            filter_workflow_pins(loaded, all_pins),
            self._select_pins(filter_workflow_pins(loaded, all_pins), loaded.workflow.name),
        )
        result.workflow = loaded.workflow.name
        result.candidate = VariantIdentity(
            "program", loaded.source.path, loaded.version, git.resolve_commit(self._settings.root)
        )
        gauge_set = GaugeSet(loaded, self._run_manager.context.dispatcher)
        result.basis = build_basis(gauge_set, workflow_pins)
        if other_count := len(all_pins) - len(workflow_pins):
            result.notes.append(f"pins of other workflows were left out: {other_count:,}")
        async with AsyncExitStack() as stack:
            baseline = await self._load_baseline(
                BaselineLoader(stack, self._run_manager, loaded, self._pins, self._budget), workflow_pins
            )
            result.baseline = baseline.identity
            candidate = LocalVariant(self._run_manager, loaded, self._pins, self._budget)
            evaluation = PairedEvaluation(candidate, baseline, request.concurrency, progress, selected)
            definition_check = DefinitionCheck(result, self._run_manager.store, gauge_set, candidate.profile, baseline)
            definition_check.accept_tools(request.accepted_tools)
            self._check_suite(baseline, evaluation, filter_workflow_pins(loaded, list(baseline.iter_pins())), all_pins)
            collector = EvidenceCollector(
                result, evaluation, selected, workflow_pins, self._run_manager.store.db, self._pins
            )
            audited = sorted({requirement.gauge for requirement in self._requirements if requirement.kind == "audited"})
            for gauge in audited:
                require_pass_fail_bar(loaded.workflow, gauge)
            if request.dry_run:
                result.estimate, result.findings = await collector.estimate_cost(audited, again=request.again), []
                return result
            result.findings += convert_diagnostics(loaded.program.warnings, loaded.source.path)
            result.findings += await run_test_blocks(loaded)
            result.findings += await asyncio.to_thread(run_checks, self._settings, result)
            bar_evidence = await collector.collect_evidence(
                candidate, self._pin_directory, request.concurrency, again=request.again
            )
            audits = await evaluation.audit_candidate(audited, workflow_pins, result.alpha)
        result.findings += await self._run_manager.writer.call_store(
            self._find_false_assertions, loaded, evaluation, selected
        )
        for cases in filter(None, (evaluation.sampled_cases, evaluation.candidate_cases)):
            await asyncio.to_thread(add_basis_reads, result.basis, loaded, cases, self._pins)
        result.findings += find_gauge_changes(*evaluation.gauges, evaluation.disputed, request.accepted_gauges)
        await self._run_manager.writer.call_store(definition_check.add_findings, workflow_pins)
        add_outward_findings(result, candidate.profile, evaluation.baseline_cases, evaluation.candidate_cases)
        result.notes += _iter_notes(result, evaluation)
        result.made_at = get_time_micros()
        decide_gate(result, collector.definitions, self._requirements, bar_evidence, audits)
        await self._run_manager.writer.call_store(self._store_result, all_pins)
        await self._run_manager.writer.call_store(self._store_gauge_snapshot, loaded)
        await self._run_manager.writer.call_store(definition_check.save_acceptances)
        return result

    def _select_pins(self, headers: list[PinHeader], workflow: str = "") -> list[PinHeader]:
        """Return the `headers` that match the requested names and tags, critical pins first so that they run first."""
        names, tags, qualifier = self._request.names, self._request.tags, f" of `{workflow}`" if workflow else ""
        if not headers:
            message = f"there are no pins{qualifier} in {self._pin_directory}/, and a gate cannot pass on nothing"
            raise WhipError(message, "pin some runs first: `whip pin last --as NAME`")
        known = {tag for header in headers for tag in header.tags}
        errors = [f"no pin{qualifier} has the tag `{tag}`" for tag in tags if tag not in known]
        names_in_use = [header.name for header in headers]
        errors += [
            f"no pin{qualifier} matches `{glob}`"
            for glob in names
            if not any(matches_any_glob(name, [glob]) for name in names_in_use)
        ]
        if errors:
            hint = suggest_name((*tags, *names)[0], known | set(names_in_use[:5000]))
            raise WhipError("\n".join(errors), hint or "`whip pins` lists them")
        selected = [
            pin
            for pin in headers
            if not (names or tags) or matches_any_glob(pin.name, names) or set(tags) & set(pin.tags)
        ]
        return sorted(selected, key=lambda header: not header.critical)

    async def _report_compile_errors(self, failure: CheckFailedError) -> GateResult:
        result = self._result
        program = self._run_manager.context.loader.get_relative_path(
            self._request.program or self._settings.program or ""
        )
        result.candidate = VariantIdentity("program", failure.diagnostics[0].file if program == "." else program)
        result.findings += convert_diagnostics(failure.diagnostics, result.candidate.label)
        result.findings += await asyncio.to_thread(run_checks, self._settings, result)
        result.notes.append("the program has errors, so no case was run")
        result.made_at = get_time_micros()
        return sort_result(result)

    async def _load_baseline(self, loader: BaselineLoader, headers: list[PinHeader]) -> Baseline:
        request = self._request
        if request.baseline is not None:
            return await loader.load_named(request.baseline, same_path=request.program is not None)
        # A renamed workflow keeps its pins, so also look for a release under the names that they record.
        for workflow in dict.fromkeys((self._result.workflow, *(header.recorded.workflow for header in headers))):
            if release := await self._run_manager.writer.call_store(self._history.get_current_release, workflow):
                return await loader.load_release(release)
        return await loader.load_recordings(headers, self._result.basis.gauges)

    def _check_suite(
        self, baseline: Baseline, evaluation: PairedEvaluation, old_pins: list[PinHeader], new_pins: list[PinHeader]
    ) -> None:
        """Validate the request and report changes to pins, checks and approved gauges, before any case runs."""
        request, result, (old_gauges, new_gauges) = self._request, self._result, evaluation.gauges
        checks = _get_blocking_checks(self._settings)
        old_checks = _get_blocking_checks(baseline.settings or self._settings)
        approved = baseline.approved_gauges
        pinned = {name for header in new_pins if header.definitions for name in header.definitions.judges}
        validate_accepted_names(request.accepted_gauges, [*old_gauges, *new_gauges, *approved, *old_checks, *pinned])
        for requirement in self._requirements:
            select_definitions(requirement, build_definitions(old_gauges, new_gauges, (), request.accepted_gauges))
        changes = PinChanges(self._snapshot_pins(old_pins), self._snapshot_pins(new_pins), request.accepted_pins)
        if changes.removed:
            names = ", ".join(f"`{pin.name}`" for pin in changes.removed)
            hint = "restore or merge them, or if they were removed on purpose, name them with --accept-pin-change"
            raise WhipError(f"pins that the baseline has are missing from {self._pin_directory}/: {names}", hint)
        result.findings += changes.iter_findings("the baseline", blocking=True)
        result.findings += find_check_changes(old_checks, checks, FILE_NAME, request.accepted_gauges)
        file, accepted = result.candidate.label, request.accepted_gauges
        result.findings += find_lost_gauges(approved, old_gauges, file, accepted)
        if baseline.gauges_from:
            result.notes.append(f"the baseline's judges and bars are those of {baseline.gauges_from}")
        elif baseline.identity.kind == "recordings":
            result.notes.append("only the candidate's own judges and bars applied: --baseline holds it to earlier ones")

    def _find_false_assertions(
        self, loaded: LoadedProgram, evaluation: PairedEvaluation, headers: list[PinHeader]
    ) -> list[Finding]:
        """Return a finding for each candidate run with a false assertion, for which `whip run` would exit 1."""
        rules, findings = self._run_manager.context.get_executable(loaded).get_workflow(loaded.workflow.name), []
        for header in headers if loaded.workflow.assertions else ():
            if (case := evaluation.candidate_cases[header.name]).status in ("completed", "failed", "waiting"):
                run_tree = read_regeneration(self._run_manager.store.log, case.run, self._pins.load_pin(header.name))
                if violations := rules.find_failed_assertions(run_tree.state):
                    severity: Severity = "error" if header.critical else "warning"
                    file = f"{self._pin_directory}/{header.name}.json"
                    findings.append(Finding("asserts", severity, file, 1, "false-assertion", "; ".join(violations)))
        return findings

    def _store_result(self, headers: list[PinHeader]) -> None:
        """Store the gate, and report changes to pins that this version failed earlier, which needs no git baseline."""
        result, current = self._result, self._snapshot_pins(headers)
        earlier = self._history.get_latest_gate(result.workflow, result.candidate.version or "")
        failed_before = (
            [pin for pin in earlier.failed if not matches_any_glob(pin.name, result.accepted_pin_changes)]
            if earlier
            else []
        )
        reported = {finding.fingerprint for finding in result.findings}
        changed = PinChanges(failed_before, current, ()).iter_findings("this version failed it", blocking=False)
        if findings := [finding for finding in changed if finding.fingerprint not in reported]:
            result.findings += findings
            result.needs_review = True
            sort_result(result)
        if result.passed and earlier and earlier.error_count:
            result.notes.append(f"the gate before this one blocked the same version (errors: {earlier.error_count})")
        failing = {case.case for case in result.cases if case.candidate.mark == "fail"}
        failed = dict.fromkeys((*failed_before, *(pin for pin in current if pin.name in failing)))
        self._history.add_gate(GateRecord.from_result(result, failed))

    def _store_gauge_snapshot(self, loaded: LoadedProgram) -> None:
        """Store the digests of the gauges of `loaded`, against which later gates detect gauge edits.

        Skip this if the gate found a gauge edit or had an outage, unless it passed without filters.
        """
        result = self._result
        is_edited = any(finding.rule.startswith(GAUGE_EDITS) for finding in result.findings)
        is_whole_pass = result.passed and not result.filters
        if is_whole_pass or not (is_edited or result.outages):
            identity = (
                result.workflow,
                loaded.version,
                loaded.source.path,
                self._run_manager.context.get_executable(loaded).id,
            )
            self._history.add_snapshot(GaugeSnapshot(*identity, result.basis.gauges, is_whole_pass), result.made_at)

    def _snapshot_pins(self, headers: list[PinHeader]) -> list[PinSnapshot]:
        return [PinSnapshot.from_header(header, self._pin_directory) for header in headers]


def _get_blocking_checks(settings: Settings) -> dict[str, str]:
    return {check.id: check.command for check in settings.checks if check.blocks}


def _iter_notes(result: GateResult, evaluation: PairedEvaluation) -> Iterator[str]:
    if result.baseline.version == result.candidate.version:
        yield "both sides are the same version: only their gauges, and files that their tools read, can differ"
    if evaluation.held:
        yield f"held on both sides, because one of them declares it outward: {', '.join(sorted(evaluation.held))}"
    for role in ("baseline", "candidate"):
        sides = [getattr(case, role) for case in result.cases]
        if reused := [side.reused_from for side in sides if side.reused_from]:
            since = datetime.fromtimestamp(min(reused) // 10**6, UTC).strftime("%Y-%m-%d %H:%M UTC")
            yield f"{role}: reused {len(reused):,} of {len(sides):,} cases, from {since} on (--again makes new ones)"
        # A baseline that fails on a file missing from git would make any candidate look better.
        for reason, count in Counter(side.reason for side in sides if side.status == "failed").most_common(1):
            yield f"{role}: {count:,} of {len(sides):,} runs failed" + f": {format_brief(reason)}" * bool(reason)
        reasons = Counter(side.mode_reason for side in sides if side.mode == "input-replay")
        yield from (f"{role}: {count:,} by input-replay: {reason}" for reason, count in reasons.most_common(3))
    if held := sum(len(case.candidate.held) for case in result.cases):
        yield f"candidate: outward requests that were held, not executed: {held:,}"
