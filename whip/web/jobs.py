"""Runs one experiment at a time on a background thread."""

import asyncio
import threading
import traceback
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from whip.api.project import Project
from whip.errors import Outage, WhipError
from whip.experiments.settle import Settlement
from whip.experiments.suppose import Supposition


class ExperimentForm(Struct, frozen=True):
    command: Literal["suppose", "settle"]
    program: str = ""
    model: str = ""
    """Model swaps, separated by whitespace."""
    gauge: str = ""
    tag: str = ""
    audit: bool = False
    max_spend: float | None = None
    max_calls: int | None = None


class Job(Struct):
    form: ExperimentForm
    is_running: bool = True
    completed: int = 0
    total: int = 0
    result: Supposition | Settlement | None = None
    error: WhipError | None = None

    def update_progress(self, completed: int, total: int) -> None:
        self.completed, self.total = completed, total


class JobRunner:
    def __init__(self, root: Path) -> None:
        self.job: Job | None = None
        """The running job, or else the last one."""
        self._root = root
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._stop_requested = threading.Event()

    def start_job(self, form: ExperimentForm) -> None:
        if form.max_spend is None and form.max_calls is None:
            raise WhipError("an experiment needs a cap", "set the maximum spend, the maximum model calls, or both")
        with self._lock:
            if self.job and self.job.is_running:
                raise WhipError(f"a `{self.job.form.command}` is still running", "wait for it, or stop it")
            self.job = job = Job(form)
            self._stop_requested.clear()
            self._thread = threading.Thread(target=lambda: asyncio.run(self._run_job(job)), name="whip-experiment")
            self._thread.start()

    def wait_for_job(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)

    def stop_job(self) -> None:
        """Cancel the running job, if any, and wait for it. Its finished cases stay in the store."""
        with self._lock:
            self._stop_requested.set()
            if self._thread:
                self._thread.join()

    async def _run_job(self, job: Job) -> None:
        task = asyncio.create_task(self._call_project(job))
        watcher = asyncio.create_task(asyncio.to_thread(self._stop_requested.wait))
        watcher.add_done_callback(lambda _: task.cancel())
        try:
            job.result = await task
        except asyncio.CancelledError:
            job.error = WhipError("the experiment was stopped", "start it again to resume: finished cases are kept")
        except WhipError as error:
            job.error = error
        except Exception:
            traceback.print_exc()
            job.error = Outage("internal error in whip; see the traceback in the terminal of `whip ui`")
        finally:
            self._stop_requested.set()
            await watcher
            job.is_running = False

    async def _call_project(self, job: Job) -> Supposition | Settlement:
        form = job.form
        options: dict[str, Any] = {
            "program": form.program or None,
            "model": form.model.split(),
            "max_spend": form.max_spend,
            "max_calls": form.max_calls,
            "progress": job.update_progress,
        }
        async with Project(self._root) as project:  # Its own store connection, so that pages do not wait for it.
            if form.command == "suppose":
                return await project.asuppose(all=not form.tag, tag=form.tag or None, **options)
            return await project.asettle(form.gauge, audit=form.audit, **options)
