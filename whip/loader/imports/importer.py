"""Imports a project's Python modules in isolation from other projects and from earlier versions of its files.

A `ModuleImporter` holds one set of imported modules. They resolve their `import` statements through it, including those
inside functions, so two projects can each have a `tools.py`. The modules of the most recently used importer are also in
`sys.modules`, where pickle, `importlib` and the host application look for them.
"""

import builtins
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, ClassVar

from whip.loader.dependencies.access_hooks import install_hooks
from whip.loader.dependencies.file_hashes import FileSnapshot, get_file_hashes
from whip.loader.dependencies.reachability import CodeAnalyzer
from whip.loader.dependencies.read_tracking import TRACKER_GLOBAL, FileReadTracker
from whip.loader.imports import host_modules
from whip.loader.imports.module_finder import ModuleFinder, ProjectModuleFinder, SourceFile, resolve_module_name

_lock = threading.RLock()
_importer_ids = count(1)


class ModuleImporter:
    active: ClassVar[ModuleImporter | None] = None
    _cache: ClassVar[dict[tuple[Path, Path, Path], ModuleImporter]] = {}

    def __init__(self, root: Path, program_directory: Path, pins_directory: Path) -> None:
        self.snapshot = FileSnapshot(get_file_hashes(root))
        self.source_finder = ModuleFinder(
            self.snapshot, tuple(dict.fromkeys((str(root), str(program_directory)))), _find_installed_spec
        )
        """Finds every module that this importer executes: the project's, and external ones such as siblings."""
        self._source_analyzer = CodeAnalyzer(self.source_finder)
        self.finder = ProjectModuleFinder(self.snapshot, self.source_finder)
        self.analyzer = CodeAnalyzer(self.finder)
        self._pins_directory = str(pins_directory)
        self._read_tracker: FileReadTracker | None = None
        self._initialized: dict[str, ModuleType] = {}
        self._registered: dict[str, ModuleType] = {}
        self._published: dict[str, ModuleType] = {}
        self._added_paths: list[str] = []
        self._builtins = {**vars(builtins), "__import__": self._handle_import}
        self._alias_prefix = f"_whip_{next(_importer_ids)}_"

    @classmethod
    def get_current(cls, root: Path, program_directory: Path, pins_directory: Path) -> ModuleImporter:
        """Return the cached importer for these directories, or a new one if a file that it used has changed."""
        with _lock:
            importer = cls._cache.get((root, program_directory, pins_directory))
            if importer is None or importer.snapshot.has_changed():
                if importer and importer._read_tracker:
                    importer._read_tracker.revert_stale_dotenv()
                importer = cls._cache[root, program_directory, pins_directory] = cls(
                    root, program_directory, pins_directory
                )
            return importer

    @property
    def read_tracker(self) -> FileReadTracker:
        """Created lazily, so that a process without Python tools installs no audit hook."""
        if self._read_tracker is None:
            self._read_tracker = FileReadTracker(self.snapshot, self._source_analyzer, self._pins_directory)
            install_hooks()
        return self._read_tracker

    def activate(self) -> None:
        if ModuleImporter.active is self:
            return
        with _lock:
            if ModuleImporter.active is not None:
                ModuleImporter.active._deactivate()
            if _FINDER not in sys.meta_path:
                sys.meta_path.insert(0, _FINDER)
            ModuleImporter.active = self
            for name, module in self._published.items():
                sys.modules.setdefault(name, module)
            # For subprocesses of tools. Appended, so that the project never shadows an installed package.
            self._added_paths = [
                directory for directory in self.source_finder.search_paths if directory not in sys.path
            ]
            sys.path.extend(self._added_paths)

    def import_module(self, name: str) -> ModuleType:
        """Import the project module `name`, falling back to the installed one."""
        module: ModuleType = self._handle_import(name, fromlist=("__name__",))
        return module

    def get_module(self, name: str) -> ModuleType | None:
        """Return the project module `name` if it has been imported."""
        return self._registered.get(name)

    def owns_module(self, name: str, module: ModuleType | None) -> bool:
        return module is not None and self._registered.get(name) is module

    def _deactivate(self) -> None:
        for name, module in self._published.items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
        for directory in self._added_paths:
            with suppress(ValueError):
                sys.path.remove(directory)

    def _handle_import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        self.activate()
        package = (globals or {}).get("__package__") or ""
        full_name = resolve_module_name(name, package, level)
        top_level_name = full_name.partition(".")[0]
        # Retry a failed lookup: a module may have extended `sys.path` since then.
        if (level and not package) or self.source_finder.find_module(
            top_level_name, retry_missing=top_level_name not in sys.modules
        ) is None:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        module = self._load_module(full_name)
        if not fromlist:
            return self._load_module(top_level_name)
        for member in getattr(module, "__all__", ()) if "*" in fromlist else fromlist:
            submodule_name = f"{full_name}.{member}"
            if not self.owns_module(submodule_name, vars(module).get(member)) and self._is_submodule(
                module, member, submodule_name
            ):
                setattr(module, member, self._load_module(submodule_name))
        return module

    def _is_submodule(self, package: ModuleType, member: str, name: str) -> bool:
        return (
            hasattr(package, "__path__")
            and not hasattr(package, member)
            and self.source_finder.find_module(name) is not None
        )

    def _load_module(self, name: str) -> ModuleType:
        if name in self._initialized:
            return self._initialized[name]
        with _lock:
            parent, _, stem = name.rpartition(".")
            package = self._load_module(parent) if parent else None
            if name in self._registered:  # A circular import, or its package has just imported it.
                return self._registered[name]
            source = self.source_finder.find_module(name, retry_missing=True)
            if source is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            self._track_dynamic_import(source)
            module = self._initialized[name] = self._reuse_host_module(source, package) or self._execute_module(source)
            if package is not None and (module.__name__ != name or stem not in vars(package)):
                setattr(package, stem, module)
            return module

    def _track_dynamic_import(self, source: SourceFile) -> None:
        """If `source` is imported by a computed name, track it as a file read, because no version hash covers it."""
        frame = _find_importing_frame()
        importing_file = frame and self.source_finder.find_module(frame.f_globals["__whip_name__"])
        if (
            frame
            and importing_file
            and not any(f"{name}.".startswith(f"{source.name}.") for name in importing_file.imported_names)
        ):
            for dependency in self.source_finder.find_import_closure([source.name]):
                if path := self.snapshot.files.locator.get_dependency_path(dependency.path or ""):
                    self.read_tracker.record_module_read(importing_file.name, frame.f_lineno, path, dependency.digest)

    def _execute_module(self, source: SourceFile) -> ModuleType:
        # If another module has the name, register under an alias: dataclasses and pickle look modules up by name.
        top_level_name = source.name.partition(".")[0]
        existing = sys.modules.get(top_level_name)
        is_free = source.name not in sys.modules and (existing is None or self.owns_module(top_level_name, existing))
        name = (
            source.name
            if is_free and top_level_name not in sys.stdlib_module_names
            else self._alias_prefix + source.name
        )
        if source.is_extension:
            spec = spec_from_file_location(source.name, source.path)
        else:
            spec = spec_from_file_location(name, source.path) if source.path else ModuleSpec(name, None)
        if spec is None:
            raise ImportError(f"{source.path} cannot be imported", name=source.name)
        spec.submodule_search_locations = list(source.search_paths) or None
        module = module_from_spec(spec)
        self._register_module(module, source)
        vars(module).update(__builtins__=self._builtins, __package__=source.package)
        sys.modules[name] = self._published[name] = module
        try:
            if source.is_extension and spec.loader is not None:
                spec.loader.exec_module(module)
            else:
                exec(compile(source.content, source.path or name, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del self._registered[source.name], self._published[name]
            sys.modules.pop(name, None)
            raise
        finally:
            self.read_tracker.finish_import(source.name)
        return module

    def _reuse_host_module(self, source: SourceFile, package: ModuleType | None) -> ModuleType | None:
        """Return the host application's module for `source` if it and its imports match the files, else None."""
        module = host_modules.get_host_module(source)
        if module is None or (
            package is not None and package.__name__.startswith(self._alias_prefix) and package.__file__
        ):
            return None
        closure = [
            (file, host_modules.get_host_module(file)) for file in self.source_finder.find_import_closure([source.name])
        ]
        shared = [
            (file, imported) for file, imported in closure if imported and not self.owns_module(file.name, imported)
        ]
        root = self.snapshot.files.root
        reads = [
            (file.name, *read)
            for file, _ in shared
            for read in host_modules.infer_file_reads(file, self._source_analyzer, root)
        ]
        if not all(host_modules.matches_source(imported, file) for file, imported in shared):
            return None
        if not all(
            host_modules.is_older_than_process(path) for _, _, path in reads if self.read_tracker.get_tracked_path(path)
        ):
            return None
        for name, line, path in reads:
            if relative := self.read_tracker.get_tracked_path(path):
                self.read_tracker.record_module_read(name, line, relative, self.snapshot.files.hash_path(relative))
        for file, imported in shared:
            self._register_module(imported, file)
        return module

    def _register_module(self, module: ModuleType, source: SourceFile) -> None:
        self._registered[source.name] = module
        vars(module).update({TRACKER_GLOBAL: self.read_tracker, "__whip_name__": source.name})


class _MetaPathFinder:
    """A meta path finder for the active project's modules. Without it `importlib` would execute an untracked copy."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        importer, top_level_name = ModuleImporter.active, name.partition(".")[0]
        if importer is None or target is not None or top_level_name in sys.stdlib_module_names:
            return None
        if not (
            importer.owns_module(top_level_name, sys.modules.get(top_level_name))
            if path
            else importer.source_finder.may_be_project_module(name) or _find_importing_frame()
        ):
            return None
        source, default_spec = importer.source_finder.find_module(name), PathFinder.find_spec(name, path)
        if source is None or (default_spec is not None and default_spec.origin != source.path):
            return None
        loader: Any = _DelegatingLoader(importer)
        if source.path is None:
            return ModuleSpec(name, loader, is_package=True)
        search_paths = list(source.search_paths) or None
        return spec_from_file_location(name, source.path, loader=loader, submodule_search_locations=search_paths)


class _DelegatingLoader:
    def __init__(self, importer: ModuleImporter) -> None:
        self._importer = importer

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._importer.import_module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Do nothing: `create_module` has already executed the module."""


_FINDER = _MetaPathFinder()


def _find_importing_frame() -> FrameType | None:
    """Return the project frame that triggered the current import, or None if whip triggered it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and TRACKER_GLOBAL not in frame.f_globals:
        name = str(frame.f_globals.get("__name__"))
        frame = None if name.startswith("whip.") and name != __name__ else frame.f_back
    return frame


def _find_installed_spec(name: str) -> ModuleSpec | None:
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not _FINDER)
    return next(filter(None, specs), None)
