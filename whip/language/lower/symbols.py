"""The symbol table: declarations by kind and name, in nested namespaces."""

from collections.abc import Iterator
from typing import Any

from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector

_KINDS: dict[type, str] = {
    s.ClassDecl: "type", s.EnumDecl: "type", s.SignalDecl: "signal", s.TableDecl: "table", s.CoerceDecl: "function",
    s.ToolDecl: "tool", s.AgentDecl: "agent", s.PatternDecl: "pattern", s.ApplyDecl: "application", s.RuleDecl: "rule",
    s.ActionDecl: "action", s.MarkDecl: "mark", s.GaugeDecl: "gauge", s.CampaignDecl: "campaign", s.TestDecl: "test",
    s.WorkflowDecl: "workflow", s.AssertDecl: "assertion",
}  # fmt: skip
_KIND_LABELS = {"fact": "class or signal", "function": "`coerce` function", "kind": "kind of effect"}
_UNNAMED = ("assertion", "test")
_USAGE_HINTS = {
    "tool": "run it with `call`",
    "function": "run it with `coerce`",
    "workflow": "run it with `invoke`",
    "agent": "ask it with `tell`",
    "action": "write just its name and arguments",
    "output": "end with it by `complete`",
    "failure": "end with it by `fail`",
}


class SymbolEntry:
    """A declaration in one namespace. A declaration in a pattern has one entry per `apply`."""

    __slots__ = ("declaration", "definition", "is_shared", "kind", "name", "namespace")

    def __init__(self, declaration: s.Declaration, namespace: Namespace, is_shared: bool = False) -> None:
        self.declaration: Any = declaration
        self.kind = declaration.kind if isinstance(declaration, s.ContractDecl) else _KINDS[type(declaration)]
        self.namespace = namespace
        self.name = declaration.name.text  # The name at run time, which may have an application prefix.
        self.is_shared = is_shared  # Whether it is at the top level of a program with several workflows.
        self.definition: Any = None  # The type-checked form, or None until it is resolved.


class Namespace:
    """The names of the top level, of a workflow, or of one application of a pattern."""

    def __init__(
        self, report: DiagnosticCollector, outer: Namespace | None = None, arguments: dict[str, s.Type] | None = None
    ) -> None:
        self.report, self.outer = report, outer
        self.arguments = arguments or {}  # A pattern's arguments by parameter name, to be resolved in `outer`.
        self.is_pattern = arguments is not None
        self.top: Namespace = outer.top if outer else self
        self.entries: dict[str, dict[str, SymbolEntry]] = {}
        self.invalid_names: set[str] = set()  # Names of invalid declarations, whose uses are not reported.
        self.is_complete = True
        self.private: dict[tuple[str, str], str] = {}  # Top level only: the owning workflow by `(kind, name)`.
        self.applied_patterns: set[s.PatternDecl] = set()  # Top level only.

    def declare_entry(self, entry: SymbolEntry, name: str) -> bool:
        if entry.kind in _UNNAMED:
            return True
        earlier = self.entries.get(entry.kind, {}).get(name) if self.is_pattern else self.find_entry(entry.kind, name)
        if earlier is None:
            self.add_name(entry.kind, name, entry)
        elif earlier.declaration is not entry.declaration:  # The same file may be included twice.
            first, second = sorted((earlier.declaration.name, entry.declaration.name), key=lambda word: word.start)
            location = self.report.get_location(first)
            hint = f"the other is at {location.file}:{location.line}"
            self.report.add_error("duplicate", f"the {entry.kind} `{name}` is declared twice", second, hint)
        return earlier is None

    def add_name(self, kind: str, name: str, entry: SymbolEntry) -> None:
        """Register `entry` under `kind` and `name`, unless that name is already in use."""
        self.entries.setdefault(kind, {}).setdefault(name, entry)

    def find_entry(self, kind: str, name: str) -> SymbolEntry | None:
        names: Namespace | None = self
        while names:
            if kind in names.entries and name in names.entries[kind]:
                return names.entries[kind][name]
            if names.is_pattern and isinstance(argument := names.arguments.get(name), s.Word):
                name = argument.text
            names = names.outer
        return None

    def is_declared(self, name: str) -> bool:
        """Return whether `name` resolves to a declaration of any kind."""
        return any(self.find_entry(kind, name) for names in self._iter_enclosing() for kind in names.entries)

    def resolve_argument(self, word: s.Word) -> s.Word:
        """Return the argument passed for `word` if it is a pattern parameter, else `word`."""
        for names in self._iter_enclosing():
            if isinstance(argument := names.arguments.get(word.text), s.Word):
                word = argument
        return word

    def require_entry(self, kind: str, word: s.Word) -> SymbolEntry | None:
        entry = self.find_entry(kind, word.text)
        if entry is None:
            self.report_missing(kind, word, self.iter_names(kind))
        return entry

    def report_missing(self, kind: str, word: s.Word, candidates: Iterator[str], hint: str | None = None) -> None:
        word = self.resolve_argument(word)
        spellings = {word.text, word.text.partition(".")[0]}
        if any(not names.is_complete or spellings & names.invalid_names for names in self._iter_enclosing()):
            return
        code, message = f"unknown-{kind}", f"there is no {_KIND_LABELS.get(kind, kind)} `{word.text}`"
        other_kinds = _USAGE_HINTS if kind in _USAGE_HINTS else ()
        other = next((other for other in other_kinds if self.find_entry(other, word.text)), None)
        if other:
            self.report.add_error(code, message, word, f"the {other} `{word.text}` exists: {_USAGE_HINTS[other]}")
        elif owner := self.top.private.get(("type" if kind in ("fact", "class") else kind, word.text)):
            hint = f"the one in workflow `{owner}` is private to it; declarations at the top level are shared"
            self.report.add_error(code, f"{message} here", word, hint)
        else:
            self.report.add_unknown(code, message, word, word.text, candidates, hint)

    def iter_names(self, *kinds: str) -> Iterator[str]:
        for names in self._iter_enclosing():
            yield from names.arguments
            for kind in kinds:
                yield from names.entries.get(kind, ())

    def _iter_enclosing(self) -> Iterator[Namespace]:
        names: Namespace | None = self
        while names:
            yield names
            names = names.outer
