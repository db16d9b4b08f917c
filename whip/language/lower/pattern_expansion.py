"""Assigns declarations to workflows, and expands pattern applications."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector, format_count
from whip.language.limits import MAX_NESTING
from whip.language.lower.includes import SourceBundle
from whip.language.lower.symbols import Namespace, SymbolEntry
from whip.language.lower.topological_sort import sort_topologically
from whip.schema.types import Type

_CHECKED_ONCE = (
    s.ClassDecl,
    s.EnumDecl,
    s.SignalDecl,
    s.CoerceDecl,
    s.ToolDecl,
    s.AgentDecl,
    s.PatternDecl,
    s.ActionDecl,
    s.TestDecl,
    s.InvalidDecl,
)
"""Declaration types that are checked once when shared. Other shared declarations are checked once per workflow."""
_MIN_DECLARATION_SIZE = 8  # In characters.
_NEVER_RENAMED = ("signal", "input", "output", "failure")  # External callers refer to these by name.


class DeclarationUnit:
    """The declarations of one workflow, or those that all workflows share."""

    def __init__(self, name: s.Word, tags: frozenset[str], names: Namespace) -> None:
        self.name, self.tags, self.names = name, tags, names
        self.entries: dict[str, list[SymbolEntry]] = {}
        self.milestones: dict[str, Type] | None = None
        self.arguments: list[tuple[s.Type, Namespace]] = []  # Each `apply` argument, with its namespace.
        self.is_incomplete = False  # True if an error hid a declaration, so checks for missing ones are skipped.

    def get_entries(self, kind: str) -> list[SymbolEntry]:
        return self.entries.get(kind, [])

    def get_definitions(self, kind: str) -> dict[str, Any]:
        return {entry.name: entry.definition for entry in self.get_entries(kind)}

    def add_declarations(self, declarations: list[tuple[s.Declaration, bool]]) -> None:
        """Declare `declarations`, which are `(declaration, is_shared)` pairs, and expand their patterns."""
        entries = self._declare_entries(declarations, self.names)
        self._check_recursion(entries)
        for entry in self._expand_entries(entries, ()):
            self.entries.setdefault(entry.kind, []).append(entry)
        for kind, kind_entries in self.entries.items():
            self._shorten_names(kind, kind_entries)
        for entry in self.get_entries("type"):
            for variant, _ in entry.declaration.variants if isinstance(entry.declaration, s.EnumDecl) else ():
                self.names.add_name("variant", variant.text, entry)

    def _declare_entries(self, declarations: list[tuple[s.Declaration, bool]], names: Namespace) -> list[SymbolEntry]:
        entries = []
        for declaration, is_shared in declarations:
            if isinstance(declaration, s.InvalidDecl):
                self.names.invalid_names.add(declaration.name.text)
                self.is_incomplete = True
            elif isinstance(declaration, s.IncludeDecl):
                hint = "move it to the top of the file"
                names.report.add_error("misplaced", "an `include` is not allowed in a pattern", declaration, hint)
            elif not isinstance(declaration, s.WorkflowDecl):
                entry = SymbolEntry(declaration, names, is_shared)
                namespace = self.names if entry.kind in _NEVER_RENAMED else names
                if namespace.declare_entry(entry, entry.name):
                    entries.append(entry)
        return entries

    def _check_recursion(self, entries: list[SymbolEntry]) -> None:
        patterns = {
            entry.name: [
                (node.pattern.text, node.pattern) for node in entry.declaration.body if isinstance(node, s.ApplyDecl)
            ]
            for entry in entries
            if entry.kind == "pattern"
        }
        sort_topologically(patterns, self.names.report, "recursive-pattern", "a pattern applies itself")

    def _expand_entries(
        self, entries: list[SymbolEntry], enclosing: tuple[s.PatternDecl, ...]
    ) -> Iterator[SymbolEntry]:
        for entry in entries:
            if entry.kind != "application":
                yield entry
                continue
            prefix = f"{entry.name}."
            for inner in self._apply_pattern(entry, enclosing):
                if inner.kind not in _NEVER_RENAMED:
                    inner.name = prefix + inner.name
                    entry.namespace.declare_entry(inner, inner.name)
                yield inner

    def _apply_pattern(self, entry: SymbolEntry, enclosing: tuple[s.PatternDecl, ...]) -> Iterator[SymbolEntry]:
        apply: s.ApplyDecl = entry.declaration
        report, pattern_entry = self.names.report, entry.namespace.require_entry("pattern", apply.pattern)
        pattern: s.PatternDecl | None = pattern_entry.declaration if pattern_entry else None
        if pattern and len(pattern.params) != len(apply.args):
            message = f"pattern `{pattern.name.text}` takes {format_count(len(pattern.params), 'argument')}"
            report.add_error("wrong-arguments", f"{message}, not {len(apply.args)}", apply.pattern)
        elif pattern in enclosing:
            if not report.error_count:
                report.add_error("recursive-pattern", f"pattern `{apply.pattern.text}` applies itself", apply.pattern)
        elif pattern:
            if len(enclosing) == MAX_NESTING:
                report.abort_check("too-deep", f"patterns nest more than {MAX_NESTING} levels deep", apply.pattern)
            report.count_use(pattern, apply.pattern)
            self.names.top.applied_patterns.add(pattern)
            pairs = (*zip(pattern.params, apply.args, strict=True), *apply.names)
            arguments = {name.text: argument for name, argument in pairs}
            self.arguments += [(argument, entry.namespace) for argument in apply.args]
            names = Namespace(report, entry.namespace, arguments)
            entries = self._declare_entries([(node, entry.is_shared) for node in pattern.body], names)
            return self._expand_entries(entries, (*enclosing, pattern))
        self.names.invalid_names.add(entry.name)
        self.is_incomplete = True
        return iter(())

    def _shorten_names(self, kind: str, entries: list[SymbolEntry]) -> None:
        """Rename each of `entries`, declared by an applied pattern, to its unprefixed name if that is unique.

        Rules keep the prefix.
        """
        uses = Counter(entry.declaration.name.text for entry in entries)
        for entry in entries if kind != "rule" else ():
            short_name = entry.declaration.name.text
            if entry.name != short_name and uses[short_name] == 1 and not self.names.find_entry(kind, short_name):
                entry.name = short_name
                self.names.add_name(kind, short_name, entry)


def build_pattern_unit(pattern: s.PatternDecl, workflow: DeclarationUnit) -> DeclarationUnit:
    """Return the declarations of `pattern` as a unit inside `workflow`, to type-check them without an `apply`.

    The parameters have no arguments, so any use of one is accepted.
    """
    report = workflow.names.report
    report.count_use(pattern, pattern.name)
    names = Namespace(report, workflow.names, {})
    names.invalid_names = {param.text for param in pattern.params}
    names.is_complete = report.get_source(pattern.start).base == 0  # A library may use names that this program lacks.
    unit = DeclarationUnit(pattern.name, frozenset(), names)
    unit.is_incomplete = True
    unit.add_declarations([(node, False) for node in pattern.body])
    return unit


def build_units(bundle: SourceBundle, report: DiagnosticCollector) -> tuple[DeclarationUnit, list[DeclarationUnit]]:
    """Return the shared unit and one unit per workflow of `bundle`. A sole workflow owns every declaration."""
    top = Namespace(report)
    top.is_complete = bundle.is_complete
    shared = DeclarationUnit(s.Word(0, 0, ""), frozenset(), top)
    is_single = len(bundle.workflows) == 1
    shared_declarations: list[tuple[s.Declaration, bool]] = []
    common = []
    own: dict[s.WorkflowDecl, list[tuple[int, s.Declaration, bool]]] = {workflow: [] for workflow in bundle.workflows}
    for order, (owner, declaration) in enumerate(bundle.declarations):
        if owner or is_single:
            own[owner or bundle.workflows[0]].append((order, declaration, False))
        elif isinstance(declaration, _CHECKED_ONCE):
            shared_declarations.append((declaration, True))
        else:
            common.append((order, declaration, True))
    shared.add_declarations(shared_declarations)
    units = []
    for workflow, declarations in own.items():
        entry = SymbolEntry(workflow, top)
        unit = entry.definition = DeclarationUnit(workflow.name, workflow.tags, Namespace(report, top))
        unit.is_incomplete = shared.is_incomplete or not bundle.is_complete
        report.count_expansion(_MIN_DECLARATION_SIZE * len(common), workflow.name)
        unit.add_declarations([(declaration, is_shared) for _, declaration, is_shared in sorted(declarations + common)])
        if top.declare_entry(entry, entry.name):
            units.append(unit)
        if not is_single:
            top.private |= {
                (kind, member.name): entry.name for kind in unit.entries for member in unit.get_entries(kind)
            }
    return shared, units
