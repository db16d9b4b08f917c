"""Makes a call of a `@whip.workflow` function from an application a durable live run in the nearest project."""

import atexit
import inspect
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whip.api.project import Project
from whip.api.services import Services
from whip.errors import BlockedError, WhipError
from whip.history import events as ev
from whip.python_workflow.body import Completion
from whip.python_workflow.exceptions import decode_exception
from whip.python_workflow.executor import completions
from whip.python_workflow.loading import LoadedPythonProgram
from whip.python_workflow.values import ValueCodec
from whip.runtime.run_manager import DriveResult
from whip.scope import Arguments

_projects: dict[Path, Project] = {}
_programs: dict[Callable[..., Any], tuple[Project, LoadedPythonProgram]] = {}
_lock = threading.Lock()


def call_workflow(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Run the sync workflow `function` to its end, and return its result or raise its exception."""
    services, loaded = _load_workflow(function)
    return _get_result(services.runtime.run_sync(lambda: _run_to_end(services, loaded, arguments)))


async def await_workflow(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Run the async workflow `function` to its end. Its async tools run on the caller's event loop."""
    services, loaded = _load_workflow(function)
    completion = await _run_to_end(services, loaded, arguments)
    await services.runtime.writer.flush()
    return _get_result(completion)


def _get_result(completion: Completion) -> Any:
    if completion.error is not None:
        raise completion.error
    return completion.result


def _load_workflow(function: Callable[..., Any]) -> tuple[Services, LoadedPythonProgram]:
    """Load the program of `function` once, as Python imports a module once."""
    with _lock:
        if function not in _programs:
            original = inspect.unwrap(function)
            file = Path(original.__globals__.get("__file__") or "").absolute()
            if "." in original.__qualname__ or file.suffix != ".py":
                message = f"the workflow `{original.__qualname__}` could not be found again after a restart"
                raise WhipError(message, "define it at the top level of a .py file")
            project = Project(file)
            if _projects.setdefault(project.root, project) is project:
                atexit.register(project.close)
            project = _projects[project.root]
            services = project._services
            loaded = services.workspace.load_program(file, original.__name__, check=services.runtime.before_live_run)
            assert isinstance(loaded, LoadedPythonProgram) and loaded.inventory is not None
            if loaded.inventory.functions[loaded.workflow.name].function is not function:
                message = f"{file.name}, or a file that it uses, may have changed since this process imported it"
                raise WhipError(message, "restart the process, so that a run is recorded under the code that made it")
            _programs[function] = project, loaded
    project, loaded = _programs[function]
    return project._services, loaded


async def _run_to_end(services: Services, loaded: LoadedPythonProgram, arguments: Arguments) -> Completion:
    runtime, inventory = services.runtime, loaded.inventory
    assert inventory is not None
    inputs = inventory.functions[loaded.workflow.name].encode_input(arguments)
    ended: dict[str, Completion] = {}
    token = completions.set(ended)
    try:
        manager = runtime.manager
        result = await manager.execute_run(await runtime.prepare_program(loaded, live=True), inputs)
        while result.row.status == "waiting" and not result.stalled:
            result = await manager.resume_when_due(result.row.id)
    finally:
        completions.reset(token)
    return ended.get(result.row.id) or _decode_ending(result, inventory.codec)


def _decode_ending(result: DriveResult, codec: ValueCodec) -> Completion:
    """Return the outcome of a run whose result object is not in this process."""
    end, row = result.tree.state.end, result.row
    if isinstance(end, ev.RunCompleted):
        return Completion(codec.decode_value(end.result, end.types))
    if isinstance(end, ev.RunFailed) and end.error:
        return Completion(error=decode_exception(end.error, codec))
    message = f"run {row.id} is {row.status}" + (f": {row.reason}" if row.reason else "")
    return Completion(error=WhipError(message) if end else BlockedError(message, f"see `whip status {row.id}`"))
