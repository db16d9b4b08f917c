"""Loads and caches programs with their tools, models and version hash."""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH100, PTH112, PTH113, PTH118

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from msgspec import UNSET, Struct, UnsetType, structs

from whip.config.models import ModelSettings
from whip.config.settings import Settings
from whip.errors import WhipError, suggest_name
from whip.loader.dependencies.file_hashes import FileHashes, FileSnapshot, compute_hash, get_file_hashes
from whip.loader.dependencies.script_hashes import hash_scripts
from whip.loader.discovery import read_program_text
from whip.loader.imports.importer import ModuleImporter
from whip.loader.imports.module_finder import SourceFile
from whip.loader.model_resolution import ModelResolver
from whip.loader.tool_binding import BoundTool, import_object
from whip.program.protocols import WorkflowProgram
from whip.program.spec import Tool, WorkflowSpec

_CACHE_SIZE = 128  # Programs per loader. A campaign may load thousands.
_PYTHON_SUFFIX = ".py"
_SDK_MODULES = ("agents", "anthropic", "google.genai", "langchain", "langgraph", "litellm", "openai", "pydantic_ai")


class ProgramSource(Struct, frozen=True):
    """The stored form of a program: file contents by project-relative path, root workflow and model overrides."""

    path: str
    files: dict[str, str]
    root: str
    swaps: tuple[str, ...] = ()
    spec: dict[str, Any] | UnsetType = UNSET
    """The declarations of a Python program, which its text gives only when it is imported."""

    @property
    def is_python(self) -> bool:
        return self.path.endswith(_PYTHON_SUFFIX)


class LoadedProgram:
    """An immutable compiled program with its tools, models and version. `Loader` builds a new one after an edit."""

    def __init__(
        self,
        settings: Settings,
        source: ProgramSource,
        program: WorkflowProgram,
        importer: ModuleImporter,
        snapshot: FileSnapshot,
        imports: bool = True,
    ) -> None:
        """If `imports` is false, run no Python: `tools` is empty and the version ignores tools' `sys.path` edits."""
        self.imports = imports
        self.judge_refusal: str | None = None
        """Why the program's Python and command judges must not be imported or run, if they must not."""
        self.settings = settings
        self.source = source
        self.source_hash = compute_hash(source)
        self.program = program
        self.workflow = program.get_root(source.root)
        self.reachable_workflows = _find_reachable_workflows(program, self.workflow)
        self.files = snapshot.files
        self.importer = importer
        self._snapshot = snapshot
        self.model_resolver = ModelResolver(settings, _list_providers(self.reachable_workflows), source.swaps)
        self._fingerprints: dict[tuple[str, str, str, str], str] = {}
        # Hash the `[version] files` first, because importing the tools may read them.
        self._version_file_hashes = {
            path: digest
            for glob in settings.version.files
            for path, digest in importer.snapshot.hash_matching_files(glob).items()
        }
        self.tools = self._bind_tools()
        self.source_files = self._find_source_files()
        self.script_hashes_by_command = {
            command: hash_scripts(argv, snapshot)
            for workflow in self.reachable_workflows
            for command, argv in workflow.commands.items()
        }
        self.version = self._compute_version()

    def get_model(self, provider: str) -> ModelSettings:
        """Return the model for the workflow's calls to `provider`, with `--model` overrides applied."""
        return self.model_resolver.resolve_model(provider)

    def get_judge_model(self, provider: str) -> ModelSettings:
        """Return the model configured for `provider`. `--model` overrides do not apply to judges."""
        return self.model_resolver.get_model(provider)

    def require_models(self) -> dict[str, ModelSettings]:
        """Return the model of each provider that the program may call. Raise if one is not configured."""
        return {provider: self.get_model(provider) for provider in self.model_resolver.used_providers}

    def is_outward(self, workflow: str, kind: str, target: str) -> bool:
        if kind == "tool.call":
            tool = self.tools.get((workflow, target))
            return tool is None or not tool.repeatable
        if kind == "exec.command":
            return not self.settings.exec.is_repeatable(target)
        if kind == "http.request":
            return not self.settings.http.is_repeatable(target)
        return kind == "signal.emit"

    def find_changed_reads(self, reads: Mapping[str, str]) -> list[str]:
        """Return the keys of `reads` that are stale: changed files, and models that this program swaps differently."""
        return self.files.find_changed_paths(reads) + self.model_resolver.find_changed_overrides(reads)

    def validate_overrides(self) -> None:
        """Raise if `--model` names an unknown model, or has no call to apply to."""
        if self.model_resolver.has_overrides:
            client_sources = [source.content for source in self.source_files] if self.imported_libraries else []
            self.model_resolver.validate_overrides(client_sources)

    @cached_property
    def imported_libraries(self) -> set[str]:
        """The third-party modules that the program's Python code imports. Any of them may call a model."""
        names = {name for source in self.source_files for name in source.imported_names}
        packages = {name.partition(".")[0] for name in names} - {"", "whip", *sys.stdlib_module_names}
        libraries = {package for package in packages if self.importer.finder.find_module(package) is None}
        return {name for name in names if name.partition(".")[0] in libraries}

    @property
    def imports_sdk(self) -> bool:
        """Whether one of `imported_libraries` is a well-known SDK or agent framework."""
        return any(name.startswith(_SDK_MODULES) for name in self.imported_libraries)

    def is_idempotent(self, workflow: str, kind: str, target: str) -> bool:
        """Return whether `target` is a tool declared with `idempotent=True`."""
        tool = self.tools.get((workflow, target)) if kind == "tool.call" else None
        return tool is not None and tool.idempotent

    def allows_command(self, command: str) -> bool:
        return self.settings.exec.allows_command(command)

    def get_fingerprint(self, workflow: str, kind: str, target: str, provider: str = "") -> str:
        """Return a hash of what executes the effect: the tool's code, the command's scripts or the model's settings.

        Return "" for any other `kind`, and for a `target` or `provider` that this program does not have.
        """
        key = (workflow, kind, target, provider)
        if key not in self._fingerprints:
            self._fingerprints[key] = self._compute_fingerprint(*key)
        return self._fingerprints[key]

    def import_object(self, reference: str) -> Any:
        """Import and return the object that `reference` ("module:function") names."""
        return import_object(reference, self.importer, self.settings)

    def hash_code(self, reference: str) -> str:
        """Hash the function `reference` ("module:function") and the project code that is reachable from it."""
        if self.imports:
            self.importer.activate()
        is_project_code = self.importer.finder.find_module(reference.partition(":")[0]) is not None
        name = reference.partition(":")[2]
        return compute_hash(
            (name, self.importer.analyzer.analyze_function(reference).digest) if is_project_code else reference
        )[:16]

    def hash_command(self, argv: Sequence[str]) -> str:
        """Hash `argv`, the scripts that it names and the modules that they import."""
        return compute_hash((argv, hash_scripts(argv, self._snapshot)))[:16]

    def is_current(self) -> bool:
        return not self._snapshot.has_changed() and not self.importer.snapshot.has_changed()

    def _bind_tools(self) -> dict[tuple[str, str], BoundTool]:
        workflows = self.reachable_workflows if self.imports else ()
        return {(flow.name, name): self._bind_tool(tool) for flow in workflows for name, tool in flow.tools.items()}

    def _find_source_files(self) -> list[SourceFile]:
        tools = (tool for workflow in self.reachable_workflows for tool in workflow.tools.values())
        return self.importer.finder.find_import_closure(tool.python.partition(":")[0] for tool in tools)

    def _hash_modules(self) -> dict[str, str]:
        return {source.name: source.digest for source in self.source_files}

    def _bind_tool(self, tool: Tool) -> BoundTool:
        try:
            return BoundTool(tool, self.importer, self.settings)
        except WhipError as error:
            location = f"{tool.location.file}:{tool.location.line}: tool `{tool.name}`"
            raise WhipError(f"{location}: {error.message}", error.hint) from error.__cause__

    def _compute_version(self) -> str:
        return compute_hash(
            {
                "program": self.program.digest,
                "root": self.workflow.name,
                "models": self.model_resolver.hash_models(imports_sdk=self.imports_sdk),
                "modules": self._hash_modules(),
                "scripts": {
                    path: digest for hashes in self.script_hashes_by_command.values() for path, digest in hashes.items()
                },
                "files": self._version_file_hashes,
            }
        )

    def _compute_fingerprint(self, workflow: str, kind: str, target: str, provider: str) -> str:
        if kind == "tool.call" and (workflow, target) in self.tools:
            code = self.hash_code(self.tools[workflow, target].reference)
            return compute_hash((code, self._version_file_hashes))[:16]
        if kind == "exec.command" and target in self.script_hashes_by_command:
            return compute_hash((self.script_hashes_by_command[target], self._version_file_hashes))[:16]
        return self.model_resolver.hash_model(provider) if kind in ("schema.coerce", "agent.step") else ""


PreImportCheck = Callable[[LoadedProgram], None] | None
"""A callback that may reject a program before any of its Python runs. It is called only if approvers are configured."""


def _list_providers(workflows: Iterable[WorkflowSpec]) -> tuple[str, ...]:
    return tuple(sorted({provider for workflow in workflows for provider in workflow.providers}))


def _find_reachable_workflows(program: WorkflowProgram, root: WorkflowSpec) -> list[WorkflowSpec]:
    """Return `root` and every workflow that it may invoke, directly or transitively."""
    names = [root.name]
    for name in names:  # Breadth-first: the loop appends to the list.
        names += [child for child in program.workflows[name].children if child not in names]
    return [program.workflows[name] for name in names]


class ProgramLoader:
    """Loads and caches a project's programs. Each cache hit is validated against the files with `stat` calls."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.files: FileHashes = get_file_hashes(settings.root)
        self._cache: dict[object, LoadedProgram] = {}

    def load_program(
        self,
        path: str | Path | None,
        *,
        root: str | None = None,
        models: Sequence[str] = (),
        pre_import_check: PreImportCheck = None,
        is_stored: bool = False,
    ) -> LoadedProgram:
        """Load the program at `path` (relative to the project, else to the cwd). None means `program` in whip.toml.

        `app.py:triage` names both the file and the workflow, which then overrides `root`. With `is_stored`, as for an
        earlier revision, only errors that prevent execution are raised.
        """
        file, workflow = split_program_name(self.settings.program if path is None else path)
        workflow = (root or workflow) if path is None else (workflow or root)
        return self._get_or_load(
            (path, root, *models, is_stored),
            lambda: self._compile_and_load(
                self.resolve_path(file), None, workflow, models, pre_import_check, is_stored
            ),
        )

    def load_text(
        self, path: str | Path, text: str, *, root: str | None = None, models: Sequence[str] = ()
    ) -> LoadedProgram:
        """Load `text` as if it were the content of `path`."""
        return self._get_or_load(
            ((path, text), root, *models),
            lambda: self._compile_and_load(self.get_relative_path(path), text, root, models),
        )

    def restore_program(
        self, source: ProgramSource, *, models: Sequence[str] | None = None, pre_import_check: PreImportCheck = None
    ) -> LoadedProgram:
        """Load the stored `source` with the current tools and settings. `models` replaces its model overrides."""
        if models is not None:
            source = structs.replace(source, swaps=tuple(models))
        key = (ProgramSource, source.path, *source.files.items(), source.root, source.swaps)
        return self._get_or_load(
            key, lambda: self._build_loaded_program(source, None, FileSnapshot(self.files), pre_import_check)
        )

    def load_for_resume(self, source: ProgramSource, pre_import_check: PreImportCheck = None) -> LoadedProgram:
        """Load the program with which to resume a run of `source`.

        A `.whip` program is restored from its stored text. A Python program is loaded from its current file.
        """
        if not source.is_python:
            return self.restore_program(source, pre_import_check=pre_import_check)
        return self.load_program(source.path, root=source.root, models=source.swaps, pre_import_check=pre_import_check)

    def get_relative_path(self, path: str | Path) -> str:
        directory, name = os.path.split(os.path.join(self.settings.root, split_program_name(path)[0] or path))
        relative_path = os.path.relpath(os.path.join(directory, name), self.settings.root)
        if relative_path.startswith("../"):  # `path` may reach the project through a symlink.
            return os.path.relpath(os.path.join(os.path.realpath(directory), name), self.settings.root)
        return relative_path

    def _get_or_load(self, key: object, load: Callable[[], LoadedProgram]) -> LoadedProgram:
        self.files.clear_glob_cache()
        loaded = self._cache.get(key)
        if loaded is None or not loaded.is_current():
            loaded = self._cache[key] = load()
            for evicted_key in list(self._cache)[:-_CACHE_SIZE]:
                self._cache.pop(evicted_key, None)
        return loaded

    def resolve_path(self, path: str | Path | None) -> str:
        if path is None:
            raise WhipError("no program was given", 'name one, or put program = "app.py" in whip.toml')
        for candidate in (os.path.join(self.settings.root, path), os.path.abspath(path)):
            if os.path.isfile(candidate):
                return self.get_relative_path(candidate)
        raise _build_missing_program_error(os.path.join(self.settings.root, path), str(path), self.files)

    def _compile_and_load(
        self,
        path: str,
        text: str | None,
        root: str | None,
        models: Sequence[str],
        pre_import_check: PreImportCheck = None,
        is_stored: bool = False,
    ) -> LoadedProgram:
        snapshot, texts = FileSnapshot(self.files), {}

        def read_file(name: str) -> str:
            texts[name] = read_program_text(name, self.settings.root / name, snapshot.read_file)
            return texts[name]

        try:
            texts[path] = read_file(path) if text is None else text
        except OSError as error:
            raise WhipError(f"cannot read {path}: {error.strerror}") from None
        if path.endswith(_PYTHON_SUFFIX):
            source = ProgramSource(path, texts, root or "", tuple(models))
            loaded = self._build_loaded_program(source, None, snapshot, pre_import_check)
        else:
            program = _compile_rules(path, texts[path], read_file, is_stored=is_stored)
            source = ProgramSource(path, texts, program.get_root(root).name, tuple(models))
            loaded = self._build_loaded_program(source, program, snapshot, pre_import_check)
        loaded.validate_overrides()
        return loaded

    def _build_loaded_program(
        self,
        source: ProgramSource,
        program: WorkflowProgram | None,
        snapshot: FileSnapshot,
        pre_import_check: PreImportCheck,
    ) -> LoadedProgram:
        if source.is_python:
            return _import_python_front_end().load_program(self.settings, source, snapshot, pre_import_check)
        program = program or compile_source(source)
        root = self.settings.root
        program_directory = Path(os.path.normpath(root / source.path)).parent
        if pre_import_check and self.settings.release.approvers:
            # Use a separate importer: it caches failed lookups, which may succeed once the tools are imported.
            pre_import_check(
                LoadedProgram(
                    self.settings,
                    source,
                    program,
                    ModuleImporter(root, program_directory, self.settings.pins),
                    snapshot,
                    imports=False,
                )
            )
        return LoadedProgram(
            self.settings,
            source,
            program,
            ModuleImporter.get_current(root, program_directory, self.settings.pins),
            snapshot,
        )


class _FrontEnd(Protocol):
    def load_program(
        self, settings: Settings, source: ProgramSource, snapshot: FileSnapshot, pre_import_check: PreImportCheck
    ) -> LoadedProgram: ...

    def compile_source(self, source: ProgramSource) -> WorkflowProgram: ...


def _import_python_front_end() -> _FrontEnd:
    """Import the module that loads Python workflows.

    It is imported lazily, because it imports this module, and a project without Python workflows does not need it.
    """
    return import_module("whip.python_workflow.loading")


def split_program_name(program: str | Path | None) -> tuple[str | Path | None, str | None]:
    """Return the file and the workflow of `app.py:triage`. For a plain path, the workflow is None."""
    file, _, workflow = str(program).rpartition(":")
    return (file, workflow) if file.endswith(_PYTHON_SUFFIX) and workflow.isidentifier() else (program, None)


def compile_source(source: ProgramSource) -> WorkflowProgram:
    """Compile the stored `source` without importing its Python code, which may have been deleted."""
    if source.is_python:
        return _import_python_front_end().compile_source(source)
    return _compile_stored(source.path, tuple(source.files.items()))


@lru_cache(maxsize=_CACHE_SIZE)
def _compile_stored(path: str, files: tuple[tuple[str, str], ...]) -> WorkflowProgram:
    texts = dict(files)

    def read_file(name: str) -> str:
        if name not in texts:
            raise FileNotFoundError(2, "it was not stored with the program", name)
        return texts[name]

    return _compile_rules(path, texts[path], read_file, is_stored=True)


def _compile_rules(path: str, text: str, read_file: Callable[[str], str], *, is_stored: bool) -> WorkflowProgram:
    from whip.language.compiler import compile_program
    from whip.rule_engine.program import RuleProgram

    return RuleProgram(compile_program(path, text, read_file, is_stored=is_stored))


def _build_missing_program_error(path: str, argument: str, files: FileHashes) -> WhipError:
    directory, name = os.path.split(path)
    candidates = [entry for entry in files.list_directory(directory) if Path(entry).suffix in (".whip", _PYTHON_SUFFIX)]
    message = f"{argument} is a directory, not a program" if os.path.isdir(path) else f"there is no file {argument}"
    return WhipError(message, suggest_name(name, candidates))
