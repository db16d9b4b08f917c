"""Builds the services behind `Project`, and defines the hooks around a live run."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from whip.api.doctor import DoctorService
from whip.api.experiments import ExperimentService
from whip.api.gauges import GaugeService, LiveScoring
from whip.api.improve import ImproveService
from whip.api.labels import LabelService
from whip.api.maintenance import MaintenanceService
from whip.api.monitoring import FlagRecorder, MonitoringService
from whip.api.pins import PinService
from whip.api.programs import ProgramService
from whip.api.redaction import RedactionService
from whip.api.release import ApprovalPolicy, ApprovalService, GateService
from whip.api.reports import ReportService
from whip.api.resources import LazyStore, Runtime
from whip.api.reviews import ReviewService
from whip.api.run_queries import RunQueryService
from whip.api.runs import RunService
from whip.api.trace_import import ImportService
from whip.api.workspace import Workspace

if TYPE_CHECKING:
    from whip.history.run_tree import RunTree
    from whip.loader.program_loader import LoadedProgram


class Services:
    """The services of one project in one process. Constructing them performs no I/O."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.store = store = LazyStore(workspace.settings.store)
        self.runtime = runtime = Runtime(
            workspace, store, before_live_run=self._before_live_run, after_live_run=self._after_live_run
        )
        self._approval_policy = ApprovalPolicy(workspace.settings)
        self._flag_recorder = FlagRecorder(store, workspace.settings)
        self._scoring = scoring = LiveScoring(runtime, on_failed_reading=self._flag_recorder.build_flag_statements)

        gauges = GaugeService(workspace, store, runtime, scoring)
        queries = RunQueryService(workspace, store, runtime, gauges)
        reports = ReportService(workspace, store, runtime, scoring, queries)
        services = (
            queries,
            gauges,
            reports,
            ProgramService(workspace),
            RunService(workspace, runtime, queries),
            PinService(workspace, store, runtime, queries),
            LabelService(workspace, store, runtime, scoring, queries),
            ImportService(workspace, runtime),
            RedactionService(workspace, store, runtime),
            ExperimentService(workspace, runtime),
            ReviewService(workspace, runtime, queries),
            GateService(workspace, runtime, reports),
            ApprovalService(workspace, store, runtime, scoring, self._approval_policy),
            MonitoringService(workspace, store, runtime, scoring, self._flag_recorder),
            ImproveService(workspace, store, runtime),
            MaintenanceService(workspace, store, runtime),
            DoctorService(workspace, store),
        )
        self._by_class_name = {type(service).__name__: service for service in services}

    def get_owner(self, method: Callable[..., object]) -> Any:
        """Return the service whose class defines `method`."""
        return self._by_class_name[method.__qualname__.partition(".")[0]]

    def _before_live_run(self, loaded: LoadedProgram) -> None:
        """Raise `Refused` if `loaded` needs an approval that it lacks."""
        self._approval_policy.require_approval(loaded)
        self._flag_recorder.record_exclusions_once()  # An exclusion must be stored before the first run it applies to.

    async def _after_live_run(self, loaded: LoadedProgram, trace: RunTree) -> None:
        """Score a live run that has finished or is suspended."""
        await self._scoring.score_run(loaded, trace)

    def close(self) -> None:
        """Write the buffered scores, then close the runtime and the store."""
        try:
            self._scoring.write_buffered_scores()
        finally:
            self.runtime.close()
