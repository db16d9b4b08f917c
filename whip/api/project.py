"""`Project`, the facade that exposes each service method as a sync and an async call.

To add a call, write it once as a method of a service and list it here. A new service is built in `services.py`.
"""

import os
from collections.abc import Callable, Coroutine
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, Self
from weakref import WeakSet

from whip.api.doctor import DoctorService
from whip.api.experiments import ExperimentService
from whip.api.gauges import GaugeService
from whip.api.improve import ImproveService
from whip.api.labels import LabelService
from whip.api.maintenance import MaintenanceService
from whip.api.monitoring import MonitoringService
from whip.api.pins import PinService
from whip.api.programs import ProgramService
from whip.api.redaction import RedactionService
from whip.api.release import ApprovalService, GateService
from whip.api.reports import ReportService
from whip.api.reviews import ReviewService
from whip.api.run_queries import RunQueryService
from whip.api.runs import RunService
from whip.api.services import Services
from whip.api.trace_import import ImportService
from whip.api.workspace import Workspace
from whip.config.settings import find_settings

type Method[S, **P, T] = Callable[Concatenate[S, P], T]
type AsyncMethod[S, **P, T] = Callable[Concatenate[S, P], Coroutine[Any, Any, T]]


def delegate_method[S, **P, T](method: Method[S, P, T]) -> Method[Project, P, T]:
    """Return a `Project` method that calls the service method `method`, with the same signature and docstring."""

    @wraps(method)
    def call_service(self: Project, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._services.get_owner(method), *args, **kwargs)

    return call_service


def expose_sync[S, **P, T](method: Method[S, P, T]) -> tuple[Method[Project, P, T], AsyncMethod[Project, P, T]]:
    """Return the sync and async `Project` methods for the blocking service method `method`."""
    call_service = delegate_method(method)

    @wraps(method)
    async def call_in_thread(self: Project, /, *args: P.args, **kwargs: P.kwargs) -> T:
        import asyncio

        return await asyncio.to_thread(call_service, self, *args, **kwargs)

    return call_service, call_in_thread


def expose_async[S, **P, T](method: AsyncMethod[S, P, T]) -> tuple[Method[Project, P, T], AsyncMethod[Project, P, T]]:
    """Return the sync and async `Project` methods for the async service method `method`."""

    @wraps(method)
    async def call_service(self: Project, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self._services.get_owner(method), *args, **kwargs)

    @wraps(method)
    def call_blocking(self: Project, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._services.runtime.run_sync(lambda: call_service(self, *args, **kwargs))

    return call_blocking, call_service


class Project:
    """A directory with programs, tools, pins and a store. Use it as a context manager, or call `close`."""

    def __init__(self, path: str | Path = ".") -> None:
        """Open the nearest directory at or above `path` that has a `whip.toml`, or else `path` itself."""
        self.settings = find_settings(Path(path))
        self.root = self.settings.root
        self._services = Services(Workspace(self.settings))
        _projects.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def close(self) -> None:
        """Wait for outward effects in progress, release ownership of unfinished runs, and close the store."""
        self._services.close()

    async def aclose(self) -> None:
        """Shut down the runs on the current event loop, then `close` the project."""
        try:
            await self._services.runtime.shut_down_manager()
        finally:
            self.close()

    check, acheck = expose_sync(ProgramService.check_programs)
    test, atest = expose_async(ProgramService.run_tests)
    graph, agraph = expose_sync(ProgramService.render_graph)

    run, arun = expose_async(RunService.run_program)
    run_many, arun_many = expose_async(RunService.run_batch)
    start, astart = expose_async(RunService.start_run)
    resume, aresume = expose_async(RunService.resume_run)
    signal, asignal = expose_async(RunService.send_signal)
    cancel, acancel = expose_async(RunService.cancel_run)
    resolve, aresolve = expose_async(RunService.resolve_effect)
    work, awork = expose_async(RunService.run_worker)
    worker = delegate_method(RunService.open_worker)

    runs, aruns = expose_sync(RunQueryService.list_runs)
    runs_csv, aruns_csv = expose_sync(RunQueryService.format_runs_csv)
    status, astatus = expose_sync(RunQueryService.get_status)
    log, alog = expose_sync(RunQueryService.read_log)
    conversation, aconversation = expose_sync(RunQueryService.read_conversation)
    facts, afacts = expose_sync(RunQueryService.list_facts)
    effects, aeffects = expose_sync(RunQueryService.list_effects)

    pin, apin = expose_sync(PinService.pin_run)
    pin_runs, apin_runs = expose_sync(PinService.pin_runs)
    pin_from, apin_from = expose_async(PinService.pin_dataset)
    pins, apins = expose_sync(PinService.list_pins)
    unpin, aunpin = expose_sync(PinService.remove_pins)
    redact, aredact = expose_sync(RedactionService.redact_pins)
    import_traces, aimport_traces = expose_sync(ImportService.import_traces)

    label, alabel = expose_sync(LabelService.apply_labels)
    label_run, alabel_run = expose_sync(LabelService.label_run)
    edit_pin, aedit_pin = expose_sync(LabelService.edit_pin)
    label_runs, alabel_runs = expose_sync(LabelService.label_runs)

    suppose, asuppose = expose_async(ExperimentService.suppose_pins)
    compare_models, acompare_models = expose_async(ExperimentService.compare_models)
    settle, asettle = expose_async(ExperimentService.settle_gauge)

    review, areview = expose_sync(ReviewService.record_review)
    undo_review, aundo_review = expose_sync(ReviewService.withdraw_review)
    review_case, areview_case = expose_sync(ReviewService.get_review_case)
    agreement, aagreement = expose_async(ReviewService.measure_agreement)

    gauges, agauges = expose_async(GaugeService.list_gauges)
    failing, afailing = expose_async(GaugeService.list_failing_runs)
    acknowledge_drift, aacknowledge_drift = expose_async(GaugeService.acknowledge_drift)
    judge_sample, ajudge_sample = expose_async(GaugeService.judge_sample)

    report, areport = expose_async(ReportService.write_report)
    diff, adiff = expose_sync(ReportService.diff_runs)

    gate, agate = expose_async(GateService.run_gate)
    compare, acompare = expose_sync(GateService.compare_outputs)

    approve, aapprove = expose_sync(ApprovalService.approve_version)
    trust, atrust = expose_sync(ApprovalService.check_trust)
    release, arelease = expose_async(ApprovalService.release_version)
    releases, areleases = expose_sync(ApprovalService.list_releases)
    rollback, arollback = expose_sync(ApprovalService.roll_back_release)

    claims, aclaims = expose_async(MonitoringService.check_claims)
    flags, aflags = expose_async(MonitoringService.list_flags)
    close_flag, aclose_flag = expose_async(MonitoringService.close_flag)
    reconcile, areconcile = expose_async(MonitoringService.reconcile_flags)

    improve, aimprove = expose_async(ImproveService.run_campaign)
    campaigns, acampaigns = expose_sync(ImproveService.list_campaigns)
    campaign, acampaign = expose_sync(ImproveService.get_campaign)
    adopt, aadopt = expose_sync(ImproveService.adopt_candidate)

    doctor, adoctor = expose_async(DoctorService.diagnose_project)
    verify, averify = expose_sync(MaintenanceService.verify_store)
    prune, aprune = expose_sync(MaintenanceService.prune_runs)
    forget, aforget = expose_sync(MaintenanceService.forget_input)
    copy_store, acopy_store = expose_sync(MaintenanceService.copy_store)


_projects: WeakSet[Project] = WeakSet()
_parent_services: list[Services] = []


def _reset_after_fork() -> None:
    """Give each project in a forked child its own store connection, event loops and owner id."""
    for project in _projects:
        # Keep a reference: garbage-collecting the parent's unfinished tasks would modify the parent's runs.
        _parent_services.append(project._services)
        project._services = Services(project._services.workspace)


os.register_at_fork(after_in_child=_reset_after_fork)
