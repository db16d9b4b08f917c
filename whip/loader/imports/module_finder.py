"""Finds a project's Python modules and their imports without executing them.

Each file is read once, and the same bytes are hashed and executed, so a hash always describes the code in this process.
No `.pyc` file is read or written.
"""

# Paths are strings, as in `file_hashes`.
# ruff: noqa: PTH118, PTH120

import ast
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from typing import NamedTuple

from whip.errors import WhipError
from whip.loader.dependencies.file_hashes import FileSnapshot, compute_hash


class ImportBinding(NamedTuple):
    """An import that binds `name` to `attribute` of `module`, or to `module` itself, and loads `imported_name`."""

    name: str
    module: str
    attribute: str | None
    imported_name: str


class SourceFile:
    """A module's path and content. A package has `search_paths`; a namespace package has no `path`."""

    def __init__(self, name: str, path: str | None, content: bytes, search_paths: tuple[str, ...] = ()) -> None:
        self.name = name
        self.path = path
        self.content = content
        self.search_paths = search_paths
        self.is_external = False
        """Whether it is outside both the project and the Python installation, as a sibling package is."""
        self.is_override = False
        """Whether `content` replaces that of the file, as a candidate's does."""
        self.package = name if search_paths else name.rpartition(".")[0]
        self._may_call_import = b"import_module" in content or b"__import__" in content
        self.is_extension = path is not None and path.endswith(tuple(EXTENSION_SUFFIXES))

    @cached_property
    def digest(self) -> str:
        return compute_hash(self.content)

    @cached_property
    def tree(self) -> ast.Module:
        """The module's AST; empty if it does not parse. The syntax error is reported when the module is executed."""
        try:
            return ast.parse(b"" if self.is_extension else self.content, self.path or "")
        except SyntaxError, ValueError, RecursionError:
            return ast.Module([], [])

    @cached_property
    def imported_names(self) -> list[str]:
        """The names of all modules that this file may import, including imports inside functions."""
        return [binding.imported_name for binding in self.iter_imports(self.tree)]

    def iter_imports(self, root: ast.AST) -> Iterator[ImportBinding]:
        for node in ast.walk(root) if self._may_call_import else list_statements(root):
            match node:
                case ast.Import(names):
                    for alias in names:
                        top_level_name = alias.name.partition(".")[0]
                        yield ImportBinding(
                            alias.asname or top_level_name,
                            alias.name if alias.asname else top_level_name,
                            None,
                            alias.name,
                        )
                case ast.ImportFrom(module, names, level):
                    origin = resolve_module_name(module or "", self.package, level)
                    for alias in names:
                        yield ImportBinding(alias.asname or alias.name, origin, alias.name, f"{origin}.{alias.name}")
                case ast.Call(
                    ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                    [ast.Constant(str(literal)), *_],
                ):
                    name = literal.lstrip(".")
                    origin = resolve_module_name(name, self.package, len(literal) - len(name))
                    yield ImportBinding("", origin, None, origin)


def list_statements(root: ast.AST) -> list[ast.AST]:
    """Return `root` and all statements nested in it. This is faster than `ast.walk` because it skips expressions."""
    statements = [root]
    for node in statements:  # Breadth-first: the loop appends to the list.
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            statements.extend(getattr(node, field, ()))
    return statements


def resolve_module_name(name: str, package: str, level: int) -> str:
    if level == 0:
        return name
    return ".".join(filter(None, (package.rsplit(".", level - 1)[0], name)))


class ModuleFinder:
    """Finds modules in `search_paths`. `find_installed` returns Python's own spec for a top-level module name."""

    def __init__(
        self,
        snapshot: FileSnapshot,
        search_paths: tuple[str, ...],
        find_installed: Callable[[str], ModuleSpec | None] = lambda name: None,
    ) -> None:
        self.search_paths = search_paths
        self._snapshot = snapshot
        self._find_installed = find_installed
        self._cache: dict[str, SourceFile | None] = {}

    def find_module(self, name: str, *, retry_missing: bool = False) -> SourceFile | None:
        """Return the project module `name`, or None. `retry_missing` repeats a lookup that failed earlier."""
        if name not in self._cache or (retry_missing and self._cache[name] is None):
            parent, _, stem = name.rpartition(".")
            if parent:
                package = self.find_module(parent)
                source = self._search_directories(name, stem, package.search_paths) if package else None
                if source and package:
                    source.is_external = package.is_external
                self._cache[name] = source
            else:
                self._cache[name] = self._find_top_level(name) if name not in ("", "whip") else None
        return self._cache[name]

    def override_module(self, source: SourceFile) -> None:
        """Use `source` for its module name, whatever the file has."""
        self._cache[source.name], source.is_override = source, True

    def may_be_project_module(self, name: str) -> bool:
        """Return whether the top-level `name` may be a project module, without calling Python's finders."""
        names = (name, f"{name}.py")
        listings = map(self._snapshot.files.list_directory, self.search_paths)
        return self._cache.get(name) is not None or any(entry in listing for listing in listings for entry in names)

    def find_import_closure(self, names: Iterable[str]) -> list[SourceFile]:
        """Return the project modules among `names`, their parent packages and their transitive imports."""
        reached: dict[str, SourceFile | None] = {}
        pending = list(names)
        while pending:
            name = pending.pop()
            if name and name not in reached:
                source = reached[name] = self.find_module(name)
                pending.append(name.rpartition(".")[0])
                pending.extend(source.imported_names if source else ())
        return [source for _, source in sorted(reached.items()) if source and source.path]

    def _read_module(self, name: str, path: str, search_paths: tuple[str, ...] = ()) -> SourceFile:
        try:
            return SourceFile(name, path, self._snapshot.read_file(path), search_paths)
        except OSError as error:
            raise WhipError(f"cannot read {path}: {error.strerror}") from None

    def _find_top_level(self, name: str) -> SourceFile | None:
        local = self._search_directories(name, name, self.search_paths)
        if local is not None and local.path is not None:
            return local
        if name in sys.stdlib_module_names or name == "__main__":
            return None
        spec = self._find_installed(name)
        if spec is None:
            return local
        # A file under the project root is project code even if found through an editable install or `sys.path`.
        search_paths = tuple(spec.submodule_search_locations or ())
        if spec.origin is not None and spec.has_location:
            if self._snapshot.files.get_project_path(spec.origin):
                return self._read_module(name, spec.origin, search_paths)
            is_external = self._is_external(search_paths or (spec.origin,))
            return _mark_external(self._read_module(name, spec.origin, search_paths)) if is_external else None
        project_paths = (
            *(local.search_paths if local else ()),
            *filter(self._snapshot.files.get_project_path, search_paths),
        )
        namespace = SourceFile(name, None, b"", tuple(dict.fromkeys((*project_paths, *search_paths))))
        if project_paths:
            return namespace
        return _mark_external(namespace) if search_paths and self._is_external(search_paths) else None

    def _is_external(self, paths: tuple[str, ...]) -> bool:
        """Return whether all `paths` are source on disk, and not installed in site-packages or by `pip --target`."""
        files = self._snapshot.files
        return all(
            files.locator.get_dependency_path(path)
            and os.access(path, os.R_OK)  # False inside a zip file.
            and not any(entry.endswith(".dist-info") for entry in files.list_directory(os.path.dirname(path)))
            for path in paths
        )

    def _search_directories(self, name: str, stem: str, search_paths: tuple[str, ...]) -> SourceFile | None:
        """Search `search_paths` in Python's order: a package, then a module, per directory; namespace packages last."""
        namespace_paths = []
        for directory in search_paths:
            base_path = os.path.join(directory, stem)
            if self._snapshot.is_directory(directory, stem):
                if self._snapshot.is_directory(base_path, "__init__.py") is False:
                    return self._read_module(name, os.path.join(base_path, "__init__.py"), (base_path,))
                namespace_paths.append(base_path)
            for suffix in (".py", *EXTENSION_SUFFIXES):
                if self._snapshot.is_directory(directory, stem + suffix) is False:
                    return self._read_module(name, base_path + suffix)
        return SourceFile(name, None, b"", tuple(namespace_paths)) if namespace_paths else None


class ProjectModuleFinder(ModuleFinder):
    """A view of `finder` without external modules. Versions and fingerprints cover only the modules that it finds."""

    def __init__(self, snapshot: FileSnapshot, finder: ModuleFinder) -> None:
        super().__init__(snapshot, finder.search_paths)
        self._finder = finder

    def find_module(self, name: str, *, retry_missing: bool = False) -> SourceFile | None:
        source = self._finder.find_module(name, retry_missing=retry_missing)
        return None if source is None or source.is_external else source


def _mark_external(source: SourceFile) -> SourceFile:
    source.is_external = True
    return source
