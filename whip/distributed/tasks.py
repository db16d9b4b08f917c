"""The tasks that a Dask worker runs in its own copy of the project: one tool or command call, or one judge call."""

import asyncio
import pickle
import threading
from concurrent.futures import wait
from functools import cache
from pathlib import Path

from msgspec import Struct, structs

from whip.config.settings import FILE_NAME, ExecSettings, read_settings
from whip.effects.call import Call
from whip.effects.dispatcher import Dispatcher
from whip.errors import WhipError
from whip.history.effects import Outcome
from whip.loader.program_loader import LoadedProgram, ProgramLoader, ProgramSource
from whip.schema.types import Json
from whip.scoring.judges.base import BrokenJudge, format_error
from whip.scoring.judges.code import RecordJudge
from whip.scoring.judges.factory import create_judge
from whip.scoring.readings import Reading


class ProjectSpec(Struct, frozen=True):
    """Tells a worker where to find the program, and which version to expect."""

    root: Path
    is_local: bool
    """Whether the client started the worker, which then uses the client's copy of the project."""
    exec: ExecSettings
    source: ProgramSource
    is_saved: bool
    """Whether `source` equals the files on disk. False for a baseline from git or a campaign's candidate."""
    version: str


class EffectTask(Struct, frozen=True):
    workflow: str
    call: Call


class JudgeTask(Struct, frozen=True):
    gauge: str
    identity: object
    run: str
    record: Json


class TaskRefusal(Struct, frozen=True):
    reason: str


_POLL_SECONDS = 0.05
_loop_lock = threading.Lock()


def run_task(payload: bytes) -> tuple[str, bytes]:
    """Run the pickled task in `payload`, and return this worker's address and the pickled result.

    Both directions use bytes, so that Dask cannot interpret user data as a task graph.
    """
    from distributed import get_worker

    with _loop_lock:
        loop = _get_loop()
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    future = asyncio.run_coroutine_threadsafe(_execute_task(*pickle.loads(payload)), loop)
    while not wait([future], _POLL_SECONDS).done:
        if task.state == "cancelled":  # For example after a timeout. Free the thread for the next task.
            future.cancel()
            return worker.address, b""
    return worker.address, pickle.dumps(future.result())


@cache
def _get_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop that all tasks share, since an async tool may keep a client bound to its first loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="whip-tasks", daemon=True).start()
    return loop


async def _execute_task(project: ProjectSpec, task: EffectTask | JudgeTask) -> Outcome | Reading | TaskRefusal:
    try:
        loaded = _load_project(project)
    except WhipError as error:
        return TaskRefusal(f"its copy of the project cannot be used: {format_error(error)}")
    copy = f"its copy of the project in {loaded.settings.root}"
    if loaded.version != project.version:
        return TaskRefusal(f"{copy} has version {loaded.version[:12]}, not {project.version[:12]}")
    dispatcher = Dispatcher(loaded.settings)
    if isinstance(task, EffectTask):
        return await dispatcher.execute_effect(
            loaded, task.workflow, structs.replace(task.call, models=loaded.model_resolver)
        )
    gauge = loaded.workflow.gauges.get(task.gauge)
    judge = create_judge(gauge, loaded, dispatcher) if gauge else None
    if isinstance(judge, BrokenJudge):
        return TaskRefusal(f"{copy} cannot judge `{task.gauge}`: {judge.reason}")
    if not isinstance(judge, RecordJudge) or judge.identity != task.identity:
        return TaskRefusal(f"{copy} has another version of the judge of `{task.gauge}`")
    return await judge.evaluate_record(task.run, task.record)


def _load_project(project: ProjectSpec) -> LoadedProgram:
    """Load `project` from the worker's working directory, or else from the client's path, as on a shared disk."""
    source, directories = project.source, [project.root] if project.is_local else [Path.cwd(), project.root]
    root = next(
        (
            directory
            for marker in (source.path, FILE_NAME)
            for directory in directories
            if (directory / marker).exists()
        ),
        directories[0],
    )
    loader = _get_loader(root, project.exec, _read_settings_text(root))
    if project.is_saved and (root / source.path).exists():
        return loader.load_program(source.path, root=source.root, models=source.swaps)
    return loader.restore_program(source)


def _read_settings_text(root: Path) -> bytes:
    return (root / FILE_NAME).read_bytes() if (root / FILE_NAME).is_file() else b""


@cache
def _get_loader(root: Path, allowed: ExecSettings, settings_text: bytes) -> ProgramLoader:
    """Return a cached loader. `settings_text` is in the cache key because `whip.toml` may change while workers run."""
    return ProgramLoader(structs.replace(read_settings(root), exec=allowed))
