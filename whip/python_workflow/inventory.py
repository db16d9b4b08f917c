"""Collects the workflows, tools and gauges that an imported Python program declares."""

import ast
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from whip.config.settings import Settings
from whip.decorators import DECLARATIONS_GLOBAL, Declaration, GaugeDeclaration, WorkflowDeclaration
from whip.errors import WhipError
from whip.judges.library import LibraryJudge
from whip.loader.dependencies.ast_analysis import TopLevelStatement
from whip.loader.imports.importer import ModuleImporter
from whip.loader.imports.module_finder import SourceFile
from whip.loader.tool_binding import BoundTool
from whip.program import spec
from whip.python_workflow.annotations import describe_annotation
from whip.python_workflow.execution import FunctionExecution
from whip.python_workflow.framework_tools import FrameworkToolBinder
from whip.python_workflow.functions import PythonTool, WorkflowFunction
from whip.python_workflow.program import StartFunction
from whip.python_workflow.source_scan import WhipNames, get_argument, get_literal_text
from whip.python_workflow.values import ValueCodec
from whip.schema.types import ANY, Type
from whip.scope import DispatchedTool, ToolDeclaration


class _Site:
    """A declaration, with the module and the line that made it."""

    def __init__(self, declaration: Declaration, source: SourceFile, line: int, importer: ModuleImporter) -> None:
        self.declaration = declaration
        self.module = source.name
        self.location = spec.SourceLocation(os.path.relpath(source.path or "", importer.snapshot.files.root), line, 1)
        outline = importer.analyzer.get_outline(source.name)
        self.statement = outline and outline.find_statement(line)
        name = getattr(declaration.function, "__qualname__", "")
        self.reference = f"{source.name}:{name}" if outline and name.partition(".")[0] in outline.definitions else None


class Inventory:
    """The `FunctionRegistry` of the program whose main module is `module` and whose root workflow is `root`."""

    def __init__(
        self, module: ModuleType, root: str, sources: list[SourceFile], importer: ModuleImporter, settings: Settings
    ) -> None:
        self.codec = ValueCodec(module, importer.import_module)
        self.tools: dict[tuple[str, str], BoundTool] = {}
        self.functions: dict[str, WorkflowFunction] = {}
        self.starters: dict[str, StartFunction] = {}
        self._importer = importer
        self._settings = settings
        self._framework_tools = FrameworkToolBinder(self.codec, importer, settings)
        self._names: dict[str, WhipNames] = {}
        self._bound_tools: dict[Callable[..., Any], PythonTool] = {}
        self._workflow_sites: dict[str, _Site] = {}
        self._sites = [
            _Site(declaration, source, line, importer)
            for source in sorted(sources, key=lambda source: source.name != module.__whip_name__)
            for declaration, line in getattr(importer.get_module(source.name), DECLARATIONS_GLOBAL, ())
        ]
        for site in self._sites:
            if isinstance(site.declaration, WorkflowDeclaration) and site.reference:
                self._add_workflow(site, site.reference)
        if root not in self.functions:
            raise WhipError(f"importing `{module.__whip_name__}` did not declare the workflow `{root}`")
        self.specs = {name: self._build_spec(name, site) for name, site in self._workflow_sites.items()}

    def _add_workflow(self, site: _Site, reference: str) -> None:
        name = site.declaration.function.__name__
        if name not in self.functions or self._workflow_sites[name].module == site.module:
            self.functions[name] = function = WorkflowFunction(site.declaration.function)
            self.starters[name] = partial(FunctionExecution, self, self._importer, function, reference)
            self._workflow_sites[name] = site

    def find_workflow(self, function: Callable[..., Any]) -> WorkflowFunction | None:
        workflow = self.functions.get(function.__name__)
        return workflow if workflow and workflow.function is function else None

    def get_tool(self, workflow: str, declaration: ToolDeclaration) -> PythonTool:
        """Return the tool for `declaration`, also if it was declared while the program ran."""
        tool = self._bound_tools.get(declaration.function)
        if tool is None or tool.declaration != declaration:
            site = self._workflow_sites[workflow]
            tool = self._bind_tool(declaration, declaration.name, site.reference or "", site.location)
            tool.is_declared = False
        self.tools.setdefault((workflow, tool.name), tool)
        return tool

    def get_dispatched_tool(self, workflow: str, dispatched: DispatchedTool) -> PythonTool | None:
        """Return the tool for a framework's call, or None if its function is part of the workflow's body."""
        site, defined = self._workflow_sites[workflow], self.specs[workflow].tools.get(dispatched.name)
        origin = (defined.python, defined.location) if defined else (site.reference or "", site.location)
        if tool := self._framework_tools.bind_tool(dispatched, *origin):
            self.tools.setdefault((workflow, tool.name), tool)
        return tool

    def _bind_tool(
        self, declaration: ToolDeclaration, name: str, reference: str, location: spec.SourceLocation
    ) -> PythonTool:
        try:
            return PythonTool(declaration, name, reference, location, self.codec, self._importer, self._settings)
        except WhipError as error:
            raise WhipError(f"{location.file}:{location.line}: tool `{name}`: {error.message}", error.hint) from None

    def _build_spec(self, name: str, own_site: _Site) -> spec.WorkflowSpec:
        reference, function = own_site.reference or "", self.functions[name]
        statements = self._importer.analyzer.analyze_function(reference).statements
        reachable = [site for site in self._sites if site.statement in statements]
        tools = {}
        for site in reachable:
            if isinstance(declaration := site.declaration, ToolDeclaration):
                key = f"{site.module}.{declaration.name}" if declaration.name in tools else declaration.name
                if declaration.function not in self._bound_tools:
                    tool = self._bind_tool(declaration, key, site.reference or reference, site.location)
                    self._bound_tools[declaration.function] = tool
                tool = self.tools[name, key] = self._bound_tools[declaration.function]
                tools[key] = tool.spec
        for tool in self._framework_tools.iter_defined_tools(reference):
            if tool.name not in tools:
                self.tools[name, tool.name], tools[tool.name] = tool, tool.spec
        ordered = sorted(statements, key=lambda statement: (statement.outline.source.name, statement.node.lineno))
        marks = (get_literal_text(get_argument(call, 0, "name")) for _, call in self._find_calls(ordered, "mark"))
        return spec.WorkflowSpec(
            name,
            own_site.location,
            function.inputs,
            {"result": describe_annotation(function.returns)},
            self._describe_signals(ordered),
            tools,
            marks=tuple(dict.fromkeys(filter(None, marks))),
            gauges=self._build_gauges(function),
            children=tuple(
                child for child, site in self._workflow_sites.items() if site in reachable and child != name
            ),
            needs_seed=True,
            resolution_types={
                key: describe_annotation(bound.result_annotation)
                for key in tools
                if isinstance(bound := self.tools[name, key], PythonTool) and not bound.repeatable
            },
        )

    def _find_calls(self, statements: list[TopLevelStatement], function: str) -> Iterator[tuple[str, ast.Call]]:
        """Yield each call of whip's `function` in `statements`, with the name of its module."""
        for statement in statements:
            source = statement.outline.source
            if function.encode() in source.content:
                if source.name not in self._names:
                    self._names[source.name] = WhipNames(source.tree)
                yield from (
                    (source.name, call) for call in self._names[source.name].find_calls(statement.node, function)
                )

    def _describe_signals(self, statements: list[TopLevelStatement]) -> dict[str, Type]:
        annotations: dict[str, Any] = {}
        for module, call in self._find_calls(statements, "wait_for_signal"):
            name, annotation = get_literal_text(get_argument(call, 0, "name")) or spec.ANY_SIGNAL, Any
            node = get_argument(call, 1, "type")
            if node and not any(isinstance(inner, ast.Call) for inner in ast.walk(node)):
                with suppress(Exception):  # It names a local variable, so the data is checked only on delivery.
                    code = compile(ast.Expression(node), "<signal type>", "eval")
                    annotation = eval(code, dict(getattr(self._importer.get_module(module), "__dict__", {})))
            annotations[name] = annotation if annotations.get(name, annotation) == annotation else Any
        return {name: describe_annotation(annotation) or ANY for name, annotation in annotations.items()}

    def _build_gauges(self, workflow: WorkflowFunction) -> dict[str, spec.Gauge]:
        gauges: dict[str, spec.Gauge] = {}
        for site in self._sites:
            gauge, location = site.declaration, f"{site.location.file}:{site.location.line}"
            if not isinstance(gauge, GaugeDeclaration) or gauge.workflow is not workflow.function:
                continue
            judge: spec.JudgeSpec
            if isinstance(gauge.function, LibraryJudge):
                judge = gauge.function.build_spec()
            elif site.reference is None:
                raise WhipError(f"{location}: a gauge must be a function defined at module level")
            else:
                judge = spec.PythonJudge(site.reference, is_in_program=True)
            name, bar = gauge.name or gauge.function.__name__, gauge.bar and spec.Bar(*gauge.bar)
            if name in gauges:
                message = f"{location}: `{workflow.name}` already has a gauge `{name}`"
                raise WhipError(message, f'name this one: whip.gauge({workflow.name}, name="…")')
            gauges[name] = spec.Gauge(name, judge, site.location, range=gauge.range, bar=bar)
        return gauges
