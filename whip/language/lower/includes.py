"""Parses a file and its includes, and pairs each declaration with its workflow."""

import posixpath
from collections.abc import Callable, Sequence

from whip.errors import WhipError
from whip.language import syntax as s
from whip.language.diagnostic_collector import DiagnosticCollector
from whip.language.limits import MAX_NESTING, MAX_SOURCE_CHARACTERS
from whip.language.lower.topological_sort import format_cycle
from whip.language.parse.declarations import ParsedFile, parse_file


class SourceBundle:
    def __init__(self, path: str, text: str, read: Callable[[str], str], report: DiagnosticCollector) -> None:
        self.files: dict[str, ParsedFile] = {}
        self.workflows: list[s.WorkflowDecl] = []
        self.declarations: list[tuple[s.WorkflowDecl | None, s.Declaration]] = []  # The workflow is None if shared.
        self.is_complete = True  # False if an include is unreadable, in which case unknown names are not reported.
        self._read, self._report = read, report
        self._included: set[tuple[s.WorkflowDecl | None, str]] = set()
        self._add_declarations(self._parse_source(path, text).declarations, None, [path])

    def _parse_source(self, path: str, text: str) -> ParsedFile:
        source = self._report.add_source(path, text.encode(errors="replace").decode())
        if source.text != text:
            position = source.base + next(offset for offset, char in enumerate(text) if char != source.text[offset])
            self._report.add_error("syntax", "unpaired surrogate in the source", s.Span(position, position + 1))
        if self._report.size > MAX_SOURCE_CHARACTERS:
            message = f"the program and its includes have more than {MAX_SOURCE_CHARACTERS:,} characters"
            start = s.Span(source.base, source.base)
            self._report.abort_check("too-large", message, start, "read large data with a tool")
        self.files[path] = parse_file(source, self._report)
        return self.files[path]

    def _add_declarations(
        self, declarations: Sequence[s.Declaration], owner: s.WorkflowDecl | None, files: list[str]
    ) -> None:
        for declaration in declarations:
            if isinstance(declaration, s.IncludeDecl):
                self._include_file(declaration.name, owner, files)
            elif isinstance(declaration, s.WorkflowDecl):
                self.workflows.append(declaration)
                self._add_declarations(declaration.body, declaration, files)
                owner = declaration if declaration.header else owner
            else:
                self.declarations.append((owner, declaration))

    def _include_file(self, path_node: s.Word, owner: s.WorkflowDecl | None, files: list[str]) -> None:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(files[-1]), path_node.text))
        include_chain = [posixpath.normpath(name) for name in files]
        if path in include_chain:
            message = f"a file includes itself: {format_cycle(include_chain, path)}"
            self._report.add_error("recursive-include", message, path_node)
            return
        if len(files) > MAX_NESTING:
            self._report.abort_check("too-deep", f"includes nest more than {MAX_NESTING} levels deep", path_node)
        file = self.files.get(path) or self._load_file(path, path_node)
        if file is None:
            self.is_complete = False
            return
        if any(isinstance(node, s.WorkflowDecl) for node in file.declarations):
            owner = None  # The file's other declarations must be visible to its workflows.
        if (owner, path) not in self._included and (None, path) not in self._included:
            self._included.add((owner, path))
            self._report.count_use(s.Span(file.source.base, file.source.base + len(file.source.text)), path_node)
            self._add_declarations(file.declarations, owner, [*files, path])

    def _load_file(self, path: str, path_node: s.Word) -> ParsedFile | None:
        try:
            return self._parse_source(path, self._read(path))
        except OSError as error:
            problem = error.strerror or "it cannot be read"
        except WhipError as error:
            problem = error.message
        except ValueError:
            problem = "it is not a file of UTF-8 text"
        hint = "the path is relative to the including file"
        self._report.add_error("bad-include", f"cannot include {path}: {problem}", path_node, hint)
        return None
