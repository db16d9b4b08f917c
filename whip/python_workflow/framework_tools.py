"""Binds the tools of agent frameworks to their options, which come from `@whip.tool` or else from `whip.toml`."""

import os
from collections.abc import Iterator

from whip.config.file_schema import ToolTable
from whip.config.settings import Settings
from whip.effects.frameworks.inspection import is_control_flow
from whip.errors import WhipError
from whip.loader.dependencies.ast_analysis import TopLevelStatement
from whip.loader.imports.importer import ModuleImporter
from whip.loader.tool_binding import import_object
from whip.program.spec import SourceLocation
from whip.python_workflow.functions import FrameworkTool
from whip.python_workflow.tool_discovery import FRAMEWORK_PACKAGES, find_defined_tool, list_passed_names
from whip.python_workflow.values import ValueCodec
from whip.scope import DispatchedTool, ToolDeclaration


class FrameworkToolBinder:
    def __init__(self, codec: ValueCodec, importer: ModuleImporter, settings: Settings) -> None:
        self._codec = codec
        self._importer = importer
        self._settings = settings

    def bind_tool(self, tool: DispatchedTool, reference: str, location: SourceLocation) -> FrameworkTool | None:
        """Return `tool` with its options, or None if it is inline: part of the workflow's body, and not an effect."""
        try:
            if (declaration := self._get_declaration(tool)) is None:
                return None
            environment = self._codec, self._importer, self._settings
            return FrameworkTool(tool.injected, declaration, tool.name, reference, location, *environment)
        except WhipError as error:
            message = f"{location.file}:{location.line}: tool `{tool.name}`: {error.message}"
            raise WhipError(message, error.hint) from None

    def _get_declaration(self, tool: DispatchedTool) -> ToolDeclaration | None:
        if tool.declaration:  # Its wrapper then runs within this effect, where it only makes the call.
            return tool.declaration._replace(function=tool.function)
        table = self._settings.tools.get(tool.name)
        if table.inline if table else is_control_flow(tool.function):
            return None
        table = table or ToolTable()
        stand_in = import_object(table.stand_in, self._importer, self._settings) if table.stand_in else None
        return ToolDeclaration(tool.function, table.repeatable, False, table.same_if, stand_in)

    def iter_defined_tools(self, workflow_reference: str) -> Iterator[FrameworkTool]:
        """Yield the module-level framework tools that the workflow references, so that each is hashed separately."""
        reachable = self._importer.analyzer.analyze_function(workflow_reference)
        if FRAMEWORK_PACKAGES.isdisjoint(name.partition(".")[0] for name in reachable.imported_modules):
            return
        passed_names = {name for statement in reachable.statements for name in list_passed_names(statement)}
        for statement in sorted(reachable.statements, key=lambda s: (s.outline.source.name, s.node.lineno)):
            if tool := self._bind_defined_tool(statement, passed_names):
                yield tool

    def _bind_defined_tool(self, statement: TopLevelStatement, passed_names: set[str]) -> FrameworkTool | None:
        source, node = statement.outline.source, statement.node
        namespace = getattr(self._importer.get_module(source.name), "__dict__", {})
        if (found := find_defined_tool(statement, namespace, passed_names)) is None:
            return None
        file = os.path.relpath(source.path or "", self._importer.snapshot.files.root)
        reference = f"{source.name}:{getattr(node, 'name', '')}"
        return self.bind_tool(
            DispatchedTool(*found, frozenset({"self"})), reference, SourceLocation(file, node.lineno, 1)
        )
