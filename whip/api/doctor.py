"""Diagnoses a project's setup. It runs no workflow, and calls a model only on request."""

from __future__ import annotations  # `inspect.signature` must not evaluate what only type checkers import.

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from msgspec import Struct, structs

from whip.api.resources import LazyStore
from whip.api.workspace import Workspace
from whip.config.settings import FILE_NAME
from whip.errors import WhipError
from whip.program.diagnostics import CheckFailedError

if TYPE_CHECKING:
    from whip.config.models import ModelSettings
    from whip.loader.program_loader import LoadedProgram

type Status = Literal["ok", "warning", "error"]
_MODEL_TIMEOUT_SECONDS = 30.0


class Check(Struct, frozen=True):
    area: str
    """One of settings, programs, judges, exec, models, store, pins and release."""
    status: Status
    message: str
    hint: str | None = None


class Diagnosis(Struct):
    checks: list[Check] = []

    @property
    def ok(self) -> bool:
        """Whether no check has the status "error"."""
        return not any(check.status == "error" for check in self.checks)

    def add(self, area: str, status: Status, message: str, hint: str | None = None) -> None:
        if (check := Check(area, status, message, hint)) not in self.checks:
            self.checks.append(check)

    @contextmanager
    def capture_errors(self, area: str, status: Status = "error") -> Iterator[None]:
        """Record a `WhipError` raised in the block as a check of `area` with `status`, and suppress it."""
        try:
            yield
        except WhipError as error:
            self.add(area, status, error.message, error.hint)


class DoctorService(Struct, frozen=True):
    workspace: Workspace
    store: LazyStore

    async def diagnose_project(self, *, call_models: bool = False) -> Diagnosis:
        """Check the settings, programs, tools, judges, commands, models, store, pins and approvers.

        With `call_models`, send each configured model one short, billable request.
        """
        diagnosis = Diagnosis()
        if (self.workspace.root / FILE_NAME).exists():
            diagnosis.add("settings", "ok", f"read {self.workspace.root / FILE_NAME}")
        else:
            diagnosis.add(
                "settings", "ok", f"there is no {FILE_NAME} at or above {self.workspace.root}, so the defaults hold"
            )
        programs = self._check_programs(diagnosis)
        used = {name for loaded in programs for name in self._check_dependencies(diagnosis, loaded)}
        for name, model in self.workspace.settings.models.items():
            with diagnosis.capture_errors("models", "error" if name in used or call_models else "warning"):
                diagnosis.add("models", "ok", await self._check_model(model, call_models))
        with diagnosis.capture_errors("store"):
            diagnosis.add("store", "ok", self._check_store())
        with diagnosis.capture_errors("pins"):
            self._check_pins(diagnosis, programs)
        self._check_release(diagnosis, programs)
        return diagnosis

    def _check_programs(self, diagnosis: Diagnosis) -> list[LoadedProgram]:
        from whip.loader.program_loader import split_program_name

        programs, configured = list["LoadedProgram"](), split_program_name(self.workspace.settings.program)[0]
        default = Path(configured) if configured else None
        if default and not default.is_file():
            name = self.workspace.loader.get_relative_path(default)
            diagnosis.add("programs", "error", f"{FILE_NAME} names the program {name}, which is no file")
            default = None
        with diagnosis.capture_errors("programs"):
            for name, file, workflows in self._find_programs(diagnosis, default):
                for workflow in workflows:
                    with diagnosis.capture_errors("programs"):
                        programs.append(loaded := self.workspace.inspect_program(file, workflow))
                        tools = ", ".join(loaded.workflow.tools) or "none"
                        if loaded.imports:
                            diagnosis.add("programs", "ok", f"{name}: `{workflow}` loads, with its tools ({tools})")
                        else:
                            message = f"{name}: no receipt covers the tools of `{workflow}`, so they were not imported"
                            diagnosis.add("programs", "warning", message, "`whip suppose` or `whip gate` imports them")
        return programs

    def _find_programs(self, diagnosis: Diagnosis, default: Path | None) -> Iterator[tuple[str, Path, list[str]]]:
        """Yield the name, path and workflows of each program of this project. Report those that do not compile."""
        from whip.loader.discovery import check_programs, read_program_text, split_python_programs
        from whip.python_workflow.loading import list_workflows

        root = self.workspace.root
        python_paths, other_paths = split_python_programs(root, [root, *filter(None, [default])])
        results = check_programs(root, other_paths)
        if not (results or python_paths):
            raise WhipError(f"there is no program in {root}", "`whip init` makes one")
        for name in dict.fromkeys([*map(self.workspace.loader.get_relative_path, python_paths), *results]):
            local_file = Path.cwd() / name
            is_local = name in results and local_file.is_file() and local_file.is_relative_to(root)
            file = local_file if is_local else root / name
            parents = (directory for directory in file.parents if root in directory.parents)
            if file != default and any((directory / FILE_NAME).exists() for directory in parents):
                continue  # The file belongs to a nested project.
            try:
                if name not in results:
                    yield name, file, list(list_workflows(name, read_program_text(name, file))) or [""]
                elif program := results[name].program:
                    yield name, file, list(program.workflows)
                else:
                    raise CheckFailedError(results[name].errors)
            except CheckFailedError as error:
                message = f"{name} does not check: {error.diagnostics[0].message}"
                diagnosis.add("programs", "error", message, f"`whip check {name}` shows every error")

    def _check_dependencies(self, diagnosis: Diagnosis, loaded: LoadedProgram) -> Iterator[str]:
        """Check the judges and commands of `loaded`, and yield the names of the models that it uses."""
        from whip.effects.dispatcher import Dispatcher
        from whip.scoring.gauge_set import GaugeSet
        from whip.scoring.judges.base import BrokenJudge, RefusedJudge

        gauges = GaugeSet(loaded, Dispatcher(self.workspace.settings))
        for judge in gauges.judges.values():
            if isinstance(judge, BrokenJudge):
                diagnosis.add("judges", "warning" if isinstance(judge, RefusedJudge) else "error", judge.reason)
        yield from (judge.model.name for judge in gauges.model_judges.values())
        for provider in loaded.workflow.providers:
            with diagnosis.capture_errors("models"):
                yield loaded.get_model(provider).name
        for command, argv in loaded.workflow.commands.items():
            with diagnosis.capture_errors("exec"):
                if not loaded.allows_command(command):
                    hint = f"add a glob for it to [exec] allow in {FILE_NAME}, or to WHIP_EXEC_ALLOW"
                    raise WhipError(f"`{command}` is not allowed", hint)
                self._check_command(command, argv)
                diagnosis.add("exec", "ok", f"`{command}` is allowed")

    def _check_command(self, command: str, argv: list[str]) -> None:
        from shutil import which

        program, *arguments = argv
        if "*" not in program and not which(self.workspace.root / program if "/" in program else program):
            raise WhipError(f"`{command}` runs {program}, which is not found or not executable")
        for script in arguments[:1]:
            if (
                script.endswith((".py", ".sh", ".js"))
                and "*" not in script
                and not (self.workspace.root / script).is_file()
            ):
                raise WhipError(f"`{command}` names {script}, which is no file")

    async def _check_model(self, model: ModelSettings, call: bool) -> str:
        from whip.effects.call import Call
        from whip.effects.model.registry import ModelRegistry
        from whip.history.effects import EffectRequest
        from whip.schema.types import STRING

        if model.api == "fixture":
            return f"{model.label} is the fixture model, whose readings never count"
        models, variable = ModelRegistry(self.workspace.settings), model.key_variable
        models.check_ready(model)
        key = f"its key in {variable}" if variable and os.environ.get(variable, "").strip() else "no key"
        message = f"{model.label}: {model.model} at {model.url}, with {key}"
        if not call:
            return f"{message}; not called"
        single_attempt = structs.replace(model, retries=0, timeout=min(model.timeout, _MODEL_TIMEOUT_SECONDS))
        request = EffectRequest("schema.coerce", "prompt", prompt="Answer with one word: ok")
        try:
            outcome = await models.call_model(single_attempt, Call("doctor", "doctor", request, STRING))
        finally:
            await models.aclose()
        if outcome.failure:
            raise WhipError(f"{model.label} gave no usable answer: {outcome.failure.reason}")
        return f"{message}; it answered"

    def _check_store(self) -> str:
        label = self.workspace.settings.store_label
        if "://" not in label:
            nearest = next(path for path in (Path(label), *Path(label).parents) if path.exists())
            if not os.access(nearest, os.W_OK) or (nearest != Path(label) and not nearest.is_dir()):
                raise WhipError(f"the store {label} cannot be written, because of {nearest}")
            if nearest != Path(label):
                return f"{label} will be made by the first run"
        if parked := self.store.runs.search_runs(statuses=("parked",), limit=1):
            return f"{label} opens; some runs are parked, such as {parked[0].id}: `whip runs --status parked`"
        return f"{label} opens"

    def _check_pins(self, diagnosis: Diagnosis, programs: list[LoadedProgram]) -> None:
        from whip.experiments.selection import filter_workflow_pins
        from whip.report.terminal.formatting import format_count, format_list

        headers = self.workspace.pins.load_headers(verify=True)
        message = f"{format_count(len(headers), 'pin')}, none damaged" if headers else "there are no pins yet"
        diagnosis.add("pins", "ok", message)
        matched = {header.name for loaded in programs for header in filter_workflow_pins(loaded, headers)}
        if programs and (unmatched := [header.name for header in headers if header.name not in matched]):
            diagnosis.add("pins", "warning", f"no program that loads has the workflow of {format_list(unmatched, 5)}")

    def _check_release(self, diagnosis: Diagnosis, programs: list[LoadedProgram]) -> None:
        from shlex import split
        from shutil import which

        settings = self.workspace.settings
        for command in filter(None, (settings.release.publish, *(check.command for check in settings.checks))):
            with diagnosis.capture_errors("release"):
                self._check_command(command, split(command))
        approvers = settings.release.approvers
        if not which("ssh-keygen"):
            message = "ssh-keygen is not found, so nothing can be approved or trusted"
            diagnosis.add("release", "error" if approvers else "warning", message, "install OpenSSH 8.2 or later")
        elif approvers is None:
            diagnosis.add("release", "ok", "no approvers are set, so live runs need no approval")
        else:
            with diagnosis.capture_errors("release"):
                if not (names := _read_approvers(approvers)):
                    raise WhipError(f"{approvers} lists no approver", "a line is a name, a key's type and the key")
                diagnosis.add("release", "ok", f"{approvers} lists {', '.join(names)}")
                for loaded in programs:
                    is_default = (
                        settings.program
                        and self.workspace.loader.get_relative_path(settings.program) == loaded.source.path
                    )
                    trust = self.workspace.receipts.check_trust(loaded.workflow.name, loaded.version)
                    if is_default and not trust.trusted:
                        hint = "`whip gate`, then `whip approve`"
                        diagnosis.add("release", "warning", f"no live run may start: {trust.summary}", hint)


def _read_approvers(file: Path) -> list[str]:
    try:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise WhipError(f"cannot read the approvers' file {file}: {error.strerror}") from None
    # A bare public key starts with its key type and has no principal, so ssh-keygen accepts no signature for it.
    return re.findall(r"(?m)^[ \t]*([^#\s]\S*)[ \t].*[ \t]AAAA[A-Za-z0-9+/]{20}", text)
