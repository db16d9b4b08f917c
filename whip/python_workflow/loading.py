"""Loads a Python file as a program. Its version is computed, and may be refused, before any of it runs."""

import ast
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec import UNSET, structs

from whip.config.redaction import KEY_PATTERN
from whip.config.settings import Settings
from whip.errors import WhipError, suggest_name
from whip.loader.dependencies.file_hashes import FileSnapshot, compute_hash
from whip.loader.discovery import read_program_text
from whip.loader.imports.importer import ModuleImporter
from whip.loader.imports.module_finder import SourceFile
from whip.loader.program_loader import LoadedProgram, PreImportCheck, ProgramLoader, ProgramSource, split_program_name
from whip.loader.tool_binding import BoundTool, import_module
from whip.program.diagnostics import CheckFailedError, Diagnostic
from whip.program.spec import SourceLocation, WorkflowSpec
from whip.python_workflow.inventory import Inventory
from whip.python_workflow.nested_tools import hash_nested_tools
from whip.python_workflow.program import PythonProgram
from whip.python_workflow.source_scan import FunctionNode, WhipNames, hash_module_code, list_root_workflows
from whip.python_workflow.static_checks import find_unrecorded_calls
from whip.python_workflow.stored_spec import decode_specs, encode_specs
from whip.scope import Arguments, Scope, ToolDeclaration, call_in_scope


class LoadedPythonProgram(LoadedProgram):
    def __init__(
        self,
        settings: Settings,
        source: ProgramSource,
        program: PythonProgram,
        importer: ModuleImporter,
        snapshot: FileSnapshot,
        sources: list[SourceFile],
        inventory: Inventory | None,
    ) -> None:
        self.inventory = inventory
        self._sources = sources
        super().__init__(settings, source, program, importer, snapshot, imports=inventory is not None)

    def _bind_tools(self) -> dict[tuple[str, str], BoundTool]:
        return self.inventory.tools if self.inventory else {}

    def _find_source_files(self) -> list[SourceFile]:
        return self._sources

    def _hash_modules(self) -> dict[str, str]:
        return {}  # The program's digest covers them.


class _ImportScope(Scope):
    """The scope during a module's import. It rejects calls of workflows and outward tools from top-level code.

    Every experiment and worker imports the module, and would repeat those calls.
    """

    is_inherited = False

    def call_tool(self, tool: ToolDeclaration, arguments: Arguments) -> Any:
        return super().call_tool(tool, arguments) if tool.repeatable else self.call_workflow(tool.function, arguments)

    def call_workflow(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        name = getattr(function, "__name__", "a tool")
        raise RuntimeError(f'`{name}` is called at import; move the call under `if __name__ == "__main__":`')


def load_program(
    settings: Settings, source: ProgramSource, snapshot: FileSnapshot, pre_import_check: PreImportCheck
) -> LoadedProgram:
    """Load the Python program `source`, using its text even if the file on disk differs.

    An empty `source.root` selects the only root workflow.
    """
    text = source.files[source.path]
    if key := re.search(KEY_PATTERN, text):
        location_text = f"{source.path}:{text.count('\n', 0, key.start()) + 1}"
        message = f"{location_text} has text in the format of a key, and a program's source is saved in the store"
        raise WhipError(message, "read the key from an environment variable or from `.env`")
    workflows = list_workflows(source.path, text)
    root, location = _select_root(source.path, workflows, source.root)
    source = structs.replace(source, root=root, spec=UNSET)
    file = Path(os.path.normpath(settings.root / source.path))
    directory, module_name = _locate_module(file)

    def create_importer(*, is_shared: bool) -> ModuleImporter:
        create = ModuleImporter.get_current if is_shared else ModuleImporter
        importer = create(settings.root, directory, settings.pins)
        module = importer.finder.find_module(module_name)
        if module and module.path == str(file) and module.content.decode("utf-8-sig", "replace") == text:
            return importer
        importer = ModuleImporter(settings.root, directory, settings.pins)
        packages = (str(file.parent),) if file.stem == "__init__" else ()
        importer.source_finder.override_module(SourceFile(module_name, str(file), text.encode(), packages))
        return importer

    def load_with(importer: ModuleImporter, *, imports: bool) -> LoadedProgram:
        stand_in_modules = [table.stand_in.partition(":")[0] for table in settings.tools.values() if table.stand_in]
        sources = importer.finder.find_import_closure([module_name, *stand_in_modules])
        digest = compute_hash({"" if s.name == module_name else s.name: hash_module_code(s) for s in sources})
        digest = compute_hash((digest, settings.tools)) if settings.tools else digest
        program = PythonProgram(source.path, digest, {root: WorkflowSpec(root, location)}, root)
        program.warnings = list(find_unrecorded_calls(source.path, text, workflows.values()))
        stored, inventory = source, None
        if imports:
            module = call_in_scope(_ImportScope(), import_module, module_name, importer, settings)
            inventory = Inventory(module, root, sources, importer, settings)
            program.workflows, program.functions = inventory.specs, inventory.functions
            program.starters = inventory.starters
            for name, function in inventory.functions.items():
                module_reference = inspect.unwrap(function.function).__globals__["__whip_name__"]
                program.nested_tools[name] = hash_nested_tools(importer.analyzer, f"{module_reference}:{name}")
            stored = structs.replace(source, spec=encode_specs(inventory.specs))
        return LoadedPythonProgram(settings, stored, program, importer, snapshot, sources, inventory)

    if pre_import_check and settings.release.approvers:
        pre_import_check(load_with(create_importer(is_shared=False), imports=False))
    return load_with(create_importer(is_shared=True), imports=True)


def check_program(
    loader: ProgramLoader,
    program: str | Path,
    root: str | None,
    guard: Callable[[Callable[[PreImportCheck], LoadedProgram]], object],
) -> list[Diagnostic]:
    """Return the errors and warnings of the Python `program`. `guard` wraps its import, and may refuse it."""
    file, name = split_program_name(program)
    path = loader.resolve_path(file)
    text = read_program_text(path, loader.settings.root / path)
    try:
        workflows = list_workflows(path, text)
    except CheckFailedError as error:
        return list(error.diagnostics)
    name, location = _select_root(path, workflows, name or root or next(iter(workflows), ""))
    diagnostics = list(find_unrecorded_calls(path, text, workflows.values()))
    try:
        guard(lambda check: loader.load_program(path, root=name, pre_import_check=check))
    except WhipError as error:
        line = text.splitlines()[location.line - 1]
        diagnostics.append(
            Diagnostic("error", "load", error.message, path, location.line, 1, len(line), line, error.hint)
        )
    return diagnostics


def compile_source(source: ProgramSource) -> PythonProgram:
    """Return the stored `source` as a program that can be inspected and not run."""
    return PythonProgram(source.path, compute_hash(source.files), decode_specs(source.spec or {}), source.root)


def list_workflows(path: str, text: str) -> dict[str, FunctionNode]:
    """Return the workflows that the module `text` defines. Raise `CheckFailedError` if it does not parse."""
    try:
        tree = ast.parse(text, path)
    except SyntaxError as error:
        line, column, excerpt = error.lineno or 1, error.offset or 1, (error.text or "").rstrip()
        raise CheckFailedError([Diagnostic("error", "syntax", error.msg, path, line, column, 1, excerpt)]) from None
    return {node.name: node for node in WhipNames(tree).find_decorated(tree, "workflow")}


def _select_root(path: str, workflows: dict[str, FunctionNode], name: str) -> tuple[str, SourceLocation]:
    if not workflows:
        raise WhipError(f"{path} defines no workflow", "put @whip.workflow above a function at module level")
    if not name:
        name, *others = list_root_workflows(workflows.values())
        if others:
            choices = " or ".join(f"`{root}`" for root in (name, *others))
            raise WhipError(f"{path} could start with {choices}", f"name one, as in {path}:{name}")
    if name not in workflows:
        hint = suggest_name(name, list(workflows)) or f"it has `{'`, `'.join(workflows)}`"
        raise WhipError(f"{path} has no workflow `{name}`", hint)
    return name, SourceLocation(path, workflows[name].lineno, 1)


def _locate_module(file: Path) -> tuple[Path, str]:
    """Return the directory from which `file` is imported, and its module name there."""
    directory, names = file.parent, [] if file.stem == "__init__" else [file.stem.replace(".", "_")]
    while (directory / "__init__.py").is_file() and directory.name.isidentifier():
        directory, names = directory.parent, [directory.name, *names]
    return directory, ".".join(names)
