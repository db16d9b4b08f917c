"""Gates, approvals, releases and rollbacks, and the approval check for live runs."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from whip.api.arguments import (
    DEFAULT_CONCURRENCY,
    ModelSwaps,
    ProgramPath,
    Progress,
    require_positive,
    to_tuple,
)
from whip.api.gauges import LiveScoring
from whip.api.reports import ReportService
from whip.api.resources import LazyStore, Runtime
from whip.api.workspace import Workspace
from whip.config.settings import Settings, find_settings
from whip.errors import Refused, WhipError

if TYPE_CHECKING:
    from whip.gate.result import GateBasis, GateResult
    from whip.loader.program_loader import LoadedProgram
    from whip.receipts.release_files import Release
    from whip.receipts.repository import Receipt, ReceiptRepository, Trust
    from whip.release.service import Approval, Released, ReleaseService


class ApprovalPolicy:
    """Decides whether a version may run live, from the project's signed receipts."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._exempt_paths: set[str] = set()  # Programs known not to belong to another project that has approvers.

    @cached_property
    def receipts(self) -> ReceiptRepository:
        from whip.receipts.repository import ReceiptRepository

        return ReceiptRepository(self._settings)

    def require_approval(self, loaded: LoadedProgram) -> None:
        """Raise `Refused` if `loaded` lacks a required receipt, or belongs to another project that has approvers."""
        settings = self._settings
        if settings.release.approvers is not None:
            self.receipts.require_trust(loaded)
        elif (path := loaded.source.path) not in self._exempt_paths:
            owner = find_settings(file) if (file := settings.root / path).is_file() else settings
            if owner.root != settings.root and owner.release.approvers is not None:
                message = f"no live run may start: {path} is of the project in {owner.root}, which asks for approval"
                raise Refused(message, "run it from that project")
            self._exempt_paths.add(path)


class GateService(Struct, frozen=True):
    workspace: Workspace
    runtime: Runtime
    reports: ReportService

    async def run_gate(
        self,
        program: ProgramPath = None,
        *,
        baseline: str | Path | None = None,
        root: str | None = None,
        model: ModelSwaps = None,
        names: str | Sequence[str] = (),
        tags: str | Sequence[str] = (),
        require: str | Sequence[str] = (),
        accept_gauge_change: str | Sequence[str] = (),
        accept_pin_change: str | Sequence[str] = (),
        accept_tool_change: str | Sequence[str] = (),
        accept_regressions: bool = False,
        alpha: float = 0.05,
        again: bool = False,
        concurrency: int = DEFAULT_CONCURRENCY,
        max_calls: int | None = None,
        max_spend: float | None = None,
        dry_run: bool = False,
        cluster: str | None = None,
        out: str | Path | None = None,
        progress: Progress | None = None,
    ) -> GateResult:
        """Evaluate `program` and `baseline` on every pin. A blocking gate is a result; invalid data raises an error.

        `baseline` is a file, a git revision or "REVISION:FILE"; by default the current release, else the recordings.
        `model` applies only to the candidate. A gate that is filtered by `names` or `tags` cannot be approved.
        `dry_run` executes nothing, and returns a result that has only an `estimate`.
        """
        from whip.distributed.context import use_cluster
        from whip.effects.budget import Budget
        from whip.gate.runner import GateRequest, GateRunner
        from whip.report.gate_output import prepare_gate_outputs

        out = None if dry_run else out
        with prepare_gate_outputs(self.workspace.root, out) as write_outputs:
            request = GateRequest(
                program=program,
                root=root,
                models=to_tuple(model),
                baseline=baseline,
                names=to_tuple(names),
                tags=to_tuple(tags),
                require=to_tuple(require),
                accepted_gauges=to_tuple(accept_gauge_change),
                accepted_pins=to_tuple(accept_pin_change),
                accepted_tools=to_tuple(accept_tool_change),
                accept_regressions=accept_regressions,
                alpha=alpha,
                again=again,
                dry_run=dry_run,
                concurrency=require_positive("concurrency", concurrency),
            )
            gate = GateRunner(self.runtime.manager, self.workspace.pins, request, Budget(max_calls, max_spend))
            async with use_cluster(None if dry_run else cluster):
                result = await gate.run_gate(progress)
            return write_outputs(result, await self.reports.build_gate_report(result)) if out else result

    def compare_outputs(
        self,
        old: str | Path,
        new: str | Path,
        *,
        cases: str | Path | None = None,
        require: str | Sequence[str] = (),
        alpha: float = 0.05,
        score_range: tuple[float, float] | None = None,
        lower_is_better: bool = False,
        old_column: str | None = None,
        new_column: str | None = None,
        accept_regressions: bool = False,
        out: str | Path | None = None,
    ) -> GateResult:
        """Apply the gate's statistics to the output files `old` and `new`. No program or store is needed."""
        from whip.gate.external.compare import compare_outputs
        from whip.report.gate_output import prepare_gate_outputs

        with prepare_gate_outputs(self.workspace.root, out) as write_outputs:
            result = compare_outputs(
                self.workspace.find_relative_file(old),
                self.workspace.find_relative_file(new),
                cases=self.workspace.find_relative_file(cases) if cases else None,
                require=to_tuple(require),
                alpha=alpha,
                score_range=score_range,
                lower_is_better=lower_is_better,
                old_column=old_column,
                new_column=new_column,
                accept_regressions=accept_regressions,
            )
            return write_outputs(result, None)


class ApprovalService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore
    runtime: Runtime
    scoring: LiveScoring
    policy: ApprovalPolicy

    def approve_version(
        self,
        program: ProgramPath = None,
        *,
        key: str | Path,
        gate: str | Path | None = None,
        root: str | None = None,
        model: ModelSwaps = None,
    ) -> Approval:
        """Sign a receipt for `program` with `key`. Raise `Refused` unless its latest gate passed and is up to date."""
        from whip.experiments.selection import filter_workflow_pins
        from whip.gate.runner import build_basis
        from whip.scoring.gauge_set import GaugeSet

        loaded = self.workspace.load_release_candidate(program, root, model)

        def compute_basis() -> GateBasis:
            headers = filter_workflow_pins(loaded, self.workspace.pins.load_headers(verify=True))
            return build_basis(GaugeSet(loaded, self.runtime.context.dispatcher), headers)

        return self._releaser.approve_version(
            loaded, compute_basis, self._find_key_file(key), self.workspace.find_file(gate) if gate else None
        )

    def check_trust(self, program: ProgramPath = None, *, root: str | None = None, model: ModelSwaps = None) -> Trust:
        """Return whether a listed approver has signed the version of `program` on disk. No store is needed."""
        from whip.loader.program_loader import split_program_name
        from whip.receipts.repository import Trust, UntrustedError

        try:
            loaded = self.workspace.load_release_candidate(program, root, model, self.policy.receipts.require_trust)
        except UntrustedError as refusal:
            return refusal.trust
        except WhipError as error:
            path = program or self.workspace.settings.program
            if path is None or not self.workspace.find_file(split_program_name(path)[0] or path).is_file():
                raise
            cause = error.message.partition("\n")[0]
            return Trust(False, self.workspace.loader.get_relative_path(path), "", f"it cannot be loaded: {cause}")
        return self.policy.receipts.check_trust(loaded.workflow.name, loaded.version)

    async def release_version(
        self,
        program: ProgramPath = None,
        *,
        root: str | None = None,
        model: ModelSwaps = None,
        claims: Sequence[tuple[str, str]] = (),
        note: str | None = None,
        ledger: str | Path | None = None,
        metrics: str | Path | None = None,
        republish: bool = False,
    ) -> Released:
        """Make the trusted version of `program` current, then publish it. Raise `Refused` if it is not trusted.

        Each item of `claims` is a metric and "up" or "down". Claims are added to the `ledger` file with `note`, and
        with baselines from live runs or from the file `metrics`. If publishing fails, the result's `problem` is set.
        """
        import asyncio

        from whip.release.pending_claims import ClaimOptions, PendingClaims
        from whip.release.service import NOT_RELEASED

        check = partial(self.policy.receipts.require_trust, refused=NOT_RELEASED)
        loaded = await asyncio.to_thread(self.workspace.load_release_candidate, program, root, model, check)
        if claims and not metrics:
            await self.scoring.refresh_scores()

        def publish_release() -> Released:
            claim_options = ClaimOptions(
                claims, " ".join((note or "").split()), self.workspace.find_relative_file(metrics) if metrics else None
            )
            pending_claims = PendingClaims(
                self.workspace.find_claims_file(ledger), loaded, self.store.db, claim_options
            )
            return self._releaser.release_version(
                loaded, self.runtime.context.get_executable(loaded).id, pending_claims, republish=republish
            )

        return await asyncio.to_thread(publish_release)

    def list_releases(self) -> list[Release]:
        """Return releases and rollbacks, newest first. The first entry of each workflow is its current release."""
        from whip.gate.records import ReleaseHistory

        return ReleaseHistory(self.store.db, self.workspace.settings).list_releases()[::-1]

    def roll_back_release(self, version: str, *, key: str | Path) -> Released:
        """Make the earlier release `version`, which may be a prefix, current again, and sign that with `key`."""

        def load_receipt_program(receipt: Receipt) -> LoadedProgram | None:
            with suppress(WhipError):
                return self.workspace.load_release_candidate(
                    receipt.program, receipt.workflow, receipt.models, self.policy.receipts.require_trust
                )
            return None

        return self._releaser.roll_back(version, self._find_key_file(key), load_receipt_program)

    @property
    def _releaser(self) -> ReleaseService:
        from whip.gate.records import ReleaseHistory
        from whip.release.service import ReleaseService

        settings = self.workspace.settings
        return ReleaseService(settings, ReleaseHistory(self.store.db, settings), self.policy.receipts)

    def _find_key_file(self, key: str | Path) -> Path:
        return self.workspace.find_file(Path(key).expanduser()).absolute()
