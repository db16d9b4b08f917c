"""Finds what a tool's outcome depends on besides its own code and the data in its request.

A tool can also use the methods of an argument's class, an object that is not data, a captured variable, or a global
that the body has changed. Each is attributed to the top-level definition that provides it. If there is none, the
workflow has built it, and the outcome depends on all of the workflow's code.
"""

import ast
import sys
from collections.abc import Iterable
from functools import cached_property

from whip.decorators import DECLARATIONS_GLOBAL
from whip.loader.dependencies.ast_analysis import ModuleOutline, TopLevelStatement
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.imports.importer import ModuleImporter
from whip.scope import ToolDeclaration


class HiddenInputs:
    """Finds what a tool call depends on beyond its JSON arguments: objects, globals and context variables.

    `reference` names the workflow function. References have the form "module:name".
    """

    def __init__(self, importer: ModuleImporter, reference: str) -> None:
        self.reference = reference
        self._importer = importer
        self._changed_by_body: dict[str, bool] = {}

    def find_references(self, tool: str, objects: Iterable[object], variables: Iterable[object]) -> set[str]:
        """Return the "module:name" of each definition that a call of `tool` depends on through its argument `objects`.

        The workflow itself is included if it mutates their globals, or sets one of the project's context `variables`.
        """
        references = {reference for value in objects if (reference := self._find_definition(value))}
        uses_own_variable = any(id(variable) in self._globals for variable in variables)
        if uses_own_variable or any(map(self._is_changed_by_body, {tool, *references} - {self.reference})):
            references.add(self.reference)
        return references

    def hash_code(self, references: Iterable[str]) -> str:
        return compute_hash(sorted(self._importer.analyzer.analyze_function(name).digest for name in references))[:12]

    def collect_reads(self, references: Iterable[str]) -> dict[str, str]:
        """Return the hashes of the files, variables and packages that the definitions `references` were built from."""
        tracker = self._importer.read_tracker
        return {key: digest for name in references for key, digest in tracker.collect_hashes(name, {}).items()}

    def _find_definition(self, value: object) -> str | None:
        """Return "module:name" of the global holding `value`, else of the workflow. A library's class gives None."""
        if isinstance(value, type) and not hasattr(sys.modules.get(value.__module__), "__whip_name__"):
            return None
        return self._globals.get(id(value), (self.reference,))[0]

    @cached_property
    def _outlines(self) -> list[ModuleOutline]:
        sources = self._importer.finder.find_import_closure([self.reference.partition(":")[0]])
        return list(filter(None, (self._importer.analyzer.get_outline(source.name) for source in sources)))

    def _get_namespace(self, outline: ModuleOutline) -> dict[str, object]:
        return getattr(self._importer.get_module(outline.source.name), "__dict__", {})

    @cached_property
    def _globals(self) -> dict[int, tuple[str, object]]:
        """Maps the id of each module-level object to ("module:name", object). Holding the object prevents id reuse."""
        return {
            id(value): (f"{outline.source.name}:{name}", value)
            for outline in self._outlines
            for name, value in self._get_namespace(outline).copy().items()
            if name in outline.definitions and name not in outline.reassigned_names
        }

    def _is_changed_by_body(self, reference: str) -> bool:
        if reference not in self._changed_by_body:
            self._changed_by_body[reference] = any(
                not self._mutated_names.isdisjoint(_list_variables(statement))
                for statement in self._importer.analyzer.analyze_function(reference).stateful_statements
            )
        return self._changed_by_body[reference]

    @cached_property
    def _mutated_names(self) -> set[str]:
        """The globals that the body's own code, and not a tool, may assign or mutate."""
        analyzer = self._importer.analyzer
        statements = set(analyzer.analyze_function(self.reference).statements)
        for outline in self._outlines:
            for declaration, line in getattr(self._importer.get_module(outline.source.name), DECLARATIONS_GLOBAL, ()):
                if isinstance(declaration, ToolDeclaration) and (statement := outline.find_statement(line)):
                    statements -= analyzer.analyze_statement(statement).statements
        definitions = [statement for statement in statements if _is_definition(statement)]
        return {
            name
            for statement in definitions
            for names in (statement.global_names, *statement.mutated_names)
            for name in names
        }


def _is_definition(statement: TopLevelStatement) -> bool:
    return isinstance(statement.node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)


def _list_variables(statement: TopLevelStatement) -> list[str]:
    """Return the globals that `statement` defines, or [] for a function, because calling one does not mutate it."""
    if isinstance(statement.node, ast.FunctionDef | ast.AsyncFunctionDef):
        return []
    return [name for name, statements in statement.outline.definitions.items() if statement in statements]
