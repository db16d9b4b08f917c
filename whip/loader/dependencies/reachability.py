"""Finds the top-level statements that a function reaches by name, across a project's modules.

The analysis over-approximates: an extra statement only causes a re-execution, whereas a missed one would hide an edit.
"""

import ast
from collections.abc import Iterable
from functools import cached_property

from whip.loader.dependencies.ast_analysis import DottedName, ModuleOutline, TopLevelStatement
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.imports.module_finder import ImportBinding, ModuleFinder

_DYNAMIC_LOOKUPS = (("globals",), ("eval",), ("exec",), ("sys", "modules"))
_UNPICKLERS = frozenset({"cloudpickle", "dill", "joblib", "pickle", "torch"})


class ReachableCode:
    def __init__(self, analyzer: CodeAnalyzer) -> None:
        self.statements: set[TopLevelStatement] = set()
        self.modules: set[ModuleOutline] = set()
        self.has_dynamic_class_lookup = False
        """Whether the code may obtain a class without naming it, by unpickling or through `__subclasses__`."""
        self._analyzer = analyzer
        self._imports: set[tuple[str, str, str]] = set()
        self._seen: set[tuple[str, DottedName]] = set()
        self._pending: list[tuple[str, DottedName]] = []

    @cached_property
    def stateful_statements(self) -> frozenset[TopLevelStatement]:
        """The reachable statements that may hold state between calls."""
        return frozenset(statement for statement in self.statements if statement.holds_state)

    @property
    def imported_modules(self) -> set[str]:
        """The names of the modules that the reachable statements use, including installed ones."""
        return {module for _, module, _ in self._imports}

    @cached_property
    def digest(self) -> str:
        by_module = [
            [statement.digest for statement in outline.statements if statement in self.statements]
            or ([outline.source.digest] if outline.source.is_extension else [])
            for outline in self.modules
        ]
        return compute_hash((sorted(filter(None, by_module)), sorted(self._imports)))

    def include_names(self, module: str, dotted_names: Iterable[DottedName]) -> None:
        """Add all code reachable from `dotted_names` in `module`. An empty dotted name means the whole module."""
        self._pending.extend((module, dotted_name) for dotted_name in dotted_names)
        while self._pending:
            use = self._pending.pop()
            if use not in self._seen:
                self._seen.add(use)
                if outline := self._analyzer.get_outline(use[0]):
                    self.modules.add(outline)
                    self._resolve_name(outline, use[1])

    def include_statement(self, statement: TopLevelStatement) -> None:
        self._add_statement(statement)
        self.include_names("", ())

    def _resolve_name(self, outline: ModuleOutline, dotted_name: DottedName) -> None:
        module = outline.source.name
        if not dotted_name:
            self._pending.extend((module, (name,)) for name in (*outline.definitions, *outline.imports))
            for binding in outline.imports.get("*", ()):
                self._pending.append((binding.module, ()))
            return
        name, attributes = dotted_name[0], dotted_name[1:]
        definitions, imports = outline.definitions.get(name, []), outline.imports.get(name, [])
        for statement in definitions:
            self._add_statement(statement)
        for binding in imports:
            self._follow_import(binding, attributes)
        if not definitions and all(binding.module == module for binding in imports):
            self._pending.append((f"{module}.{name}", attributes))
            self._pending.extend((binding.module, dotted_name) for binding in outline.imports.get("*", ()))
            self._pending.extend([(module, ("__getattr__",))] if "__getattr__" in outline.definitions else [])
            self._pending.extend([(module, ())] if name == "__dict__" else [])

    def _add_statement(self, statement: TopLevelStatement) -> None:
        if statement in self.statements:
            return
        self.statements.add(statement)
        self.has_dynamic_class_lookup |= statement.lists_subclasses
        self.modules.add(statement.outline)
        module = statement.outline.source.name
        for dotted_name in statement.used_names:
            self._pending.append((module, () if dotted_name[:2] in _DYNAMIC_LOOKUPS else dotted_name))
        for binding in statement.imports:
            uses = (
                [dotted_name[1:] for dotted_name in statement.used_names if dotted_name[0] == binding.name]
                if binding.name
                else [()]
            )
            for attributes in uses:
                self._follow_import(binding, attributes)

    def _follow_import(self, binding: ImportBinding, attributes: DottedName) -> None:
        self.has_dynamic_class_lookup |= binding.module in _UNPICKLERS
        self._imports.add((binding.name, binding.module, binding.attribute or ""))
        self._pending.append((binding.module, (binding.attribute, *attributes) if binding.attribute else attributes))


class CodeAnalyzer:
    """Computes and caches module outlines and reachable code for the modules that `finder` locates."""

    def __init__(self, finder: ModuleFinder) -> None:
        self.finder = finder
        self._outlines: dict[str, ModuleOutline | None] = {}
        self._reachable_by_reference: dict[str, ReachableCode] = {}
        self._mutated_state: dict[TopLevelStatement, frozenset[TopLevelStatement]] = {}

    def get_outline(self, module: str) -> ModuleOutline | None:
        if module not in self._outlines:
            source = self.finder.find_module(module)
            self._outlines.setdefault(module, ModuleOutline(source) if source else None)
        return self._outlines[module]

    def analyze_function(self, reference: str) -> ReachableCode:
        """Return the code reachable from `reference` ("module:function"), plus import-time code that initializes it."""
        if reference not in self._reachable_by_reference:
            module, _, name = reference.partition(":")
            reachable = ReachableCode(self)
            reachable.include_names(module, [tuple(name.split("."))])
            outlines = filter(
                None, (self.get_outline(source.name) for source in self.finder.find_import_closure([module]))
            )
            candidates = [statement for outline in outlines for statement in outline.statements]
            while initializers := [statement for statement in candidates if self._is_initializer(statement, reachable)]:
                for statement in initializers:
                    reachable.include_statement(statement)
                candidates = [statement for statement in candidates if statement not in reachable.statements]
            self._reachable_by_reference[reference] = reachable
        return self._reachable_by_reference[reference]

    def analyze_statement(self, statement: TopLevelStatement) -> ReachableCode:
        reachable = ReachableCode(self)
        reachable.include_statement(statement)
        return reachable

    def _is_initializer(self, statement: TopLevelStatement, reachable: ReachableCode) -> bool:
        outline = statement.outline
        if statement.declares_gauges:
            return False
        if reachable.has_dynamic_class_lookup and isinstance(statement.node, ast.ClassDef):
            return True
        # Mutating an imported module, as in setting `os.environ`, affects code outside the mutating module.
        if statement.has_global_effect and (
            outline in reachable.modules
            or any(dotted_name[0] in outline.imports for dotted_name in statement.mutated_names)
        ):
            return True
        if statement not in self._mutated_state:
            targets = ReachableCode(self)
            targets.include_names(outline.source.name, statement.import_time_targets)
            for callee in self.analyze_statement(statement).statements - {statement} if statement.runs_code else ():
                targets.include_names(callee.outline.source.name, callee.mutated_names)
            self._mutated_state[statement] = targets.stateful_statements
        return not self._mutated_state[statement].isdisjoint(reachable.statements)
