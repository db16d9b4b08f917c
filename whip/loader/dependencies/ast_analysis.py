"""Analyses the top-level statements of a Python module: the names they define and use, and the state they may hold."""

import ast
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.imports.module_finder import ImportBinding, SourceFile, list_statements

type DottedName = tuple[str, ...]  # `a.b.c`

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MUTABLE = (ast.List, ast.Set, ast.Dict, *_COMPREHENSIONS)
_STATELESS_CALLS = frozenset(
    {"Path", "abspath", "absolute", "compile", "dirname", "float", "frozenset", "getLogger", "getenv", "int", "join"}
    | {"joinpath", "realpath", "resolve", "str", "with_name", "with_suffix"}
)
_STATELESS_DECORATORS = frozenset({"classmethod", "dataclass", "property", "staticmethod"})


class TopLevelStatement:
    def __init__(self, node: ast.stmt, outline: ModuleOutline) -> None:
        self.node = node
        self.outline = outline
        self.decorators = [
            decorator for decorator in getattr(node, "decorator_list", ()) if not outline.is_whip_decorator(decorator)
        ]
        self.has_whip_decorator = len(self.decorators) < len(getattr(node, "decorator_list", ()))
        self.registrations = [
            decorator
            for decorator in self.decorators
            if isinstance(callee := getattr(decorator, "func", decorator), ast.Attribute)
            and callee.attr in ("tool", "tool_plain")
        ]
        """Decorators such as `@agent.tool`. The agent depends on the function, and the function not on the agent."""
        self.global_names = _find_global_names(node)

    @cached_property
    def child_nodes(self) -> list[ast.AST]:
        """The child nodes, without whip's decorators: those say when a function may run, not what it does."""
        declarations = [
            decorator for decorator in getattr(self.node, "decorator_list", ()) if decorator not in self.decorators
        ]
        return [child for child in ast.iter_child_nodes(self.node) if child not in (*declarations, *self.registrations)]

    @cached_property
    def used_names(self) -> set[DottedName]:
        return _find_free_names(self.node, self.child_nodes)

    @cached_property
    def imports(self) -> list[ImportBinding]:
        return list(self.outline.source.iter_imports(self.node))

    @cached_property
    def digest(self) -> str:
        """A hash that ignores comments, formatting and position. `ast.dump` is not stable across Python versions."""
        tokens: list[str] = []
        pending: list[object] = [self.node]
        while pending:
            item = pending.pop()
            if not isinstance(item, ast.AST):
                tokens.append(str(item))
            elif isinstance(item, ast.Constant):
                tokens.append(hex(item.value) if type(item.value) is int else ascii(item.value))
            else:
                tokens.append(type(item).__name__)
                pending.append(")")
                for field, value in ast.iter_fields(item):
                    children = self.decorators if item is self.node and field == "decorator_list" else value
                    if children is not None and children != []:
                        pending.extend((*(children if isinstance(children, list) else [children]), field))
        return compute_hash(tokens)

    @cached_property
    def holds_state(self) -> bool:
        """Whether a value stored here may outlive a call. True unless the syntax rules it out."""
        if not self.outline.reassigned_names.isdisjoint(_find_bound_names(self.node)) or self.global_names:
            return True
        return _may_hold_state(self.node, self.decorators)

    @cached_property
    def import_time_targets(self) -> set[DottedName]:
        """The names whose values this statement may mutate at import time, such as a registry."""
        if isinstance(self.node, _DEFINITIONS):
            return _find_free_names(ast.Pass(), [*(self.registrations if self.has_whip_decorator else self.decorators)])
        if self.mutated_variable:
            return {(self.mutated_variable,)}
        return self.used_names if any(map(_is_mutation, _walk_scope(self.node))) else set()

    @cached_property
    def mutated_names(self) -> set[DottedName]:
        """The module-level names that this statement assigns into, or calls for a side effect, at any depth."""
        targets = (
            node.value if isinstance(node, ast.Expr) else node for node in ast.walk(self.node) if _is_mutation(node)
        )
        roots = set(map(_get_root_name, targets))
        return {dotted_name for dotted_name in self.used_names if dotted_name[0] in roots}

    @cached_property
    def runs_code(self) -> bool:
        """Whether executing this statement may run project code: through a call, a base class or a metaclass."""
        if isinstance(self.node, _DEFINITIONS):
            return isinstance(self.node, ast.ClassDef) and bool(self.node.bases or self.node.keywords)
        return any(isinstance(node, ast.Call) for node in ast.walk(self.node))

    @cached_property
    def declares_gauges(self) -> bool:
        """Whether this is only `whip.gauge(…)(judge)`, or a loop over such calls, which affects no other code."""
        match self.node:
            case ast.For(body=body, orelse=[]):
                return all(map(self.outline.is_gauge_call, body))
        return self.outline.is_gauge_call(self.node)

    @cached_property
    def lists_subclasses(self) -> bool:
        return any(isinstance(node, ast.Attribute) and node.attr == "__subclasses__" for node in ast.walk(self.node))

    @cached_property
    def mutated_variable(self) -> str | None:
        """The module variable `X` if this statement is `X.method(…)`, `X[key] = …` or `X.field = …`, else None."""
        match self.node:
            case ast.Expr(ast.Call(ast.Attribute(base))) | ast.Assign([ast.Subscript(base) | ast.Attribute(base)]):
                if any(definition.holds_state for definition in self.outline.definitions.get(_get_root_name(base), ())):
                    return _get_root_name(base)
        return None

    @property
    def has_global_effect(self) -> bool:
        """Whether this statement may affect any tool, as `random.seed(0)` or `set_up()` may."""
        return bool(self.import_time_targets) and not isinstance(self.node, _DEFINITIONS) and not self.mutated_variable


class ModuleOutline:
    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.imports: dict[str, list[ImportBinding]] = {}
        self.definitions: dict[str, list[TopLevelStatement]] = {}
        body = [node for node in source.tree.body if not _is_main_guard(node)]
        for node in body:
            for inner in _walk_scope(node):
                for binding in source.iter_imports(inner) if isinstance(inner, ast.Import | ast.ImportFrom) else ():
                    self.imports.setdefault(binding.name, []).append(binding)
        self.statements = [
            TopLevelStatement(node, self) for node in body if not isinstance(node, ast.Import | ast.ImportFrom)
        ]
        self.reassigned_names = {name for statement in self.statements for name in statement.global_names}
        for statement in self.statements:
            # A tool that assigns a global does not define it, so two tools that share a counter stay independent.
            for name in _find_bound_names(statement.node) | (
                set() if statement.has_whip_decorator else statement.global_names
            ):
                self.definitions.setdefault(name, []).append(statement)

    def find_statement(self, line: int) -> TopLevelStatement | None:
        index = bisect_left(self.statements, line, key=lambda statement: statement.node.end_lineno or 0)
        return self.statements[index] if index < len(self.statements) else None

    def is_gauge_call(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr(ast.Call(ast.Call() as gauge)) | ast.Assign([ast.Name()], ast.Call(ast.Call() as gauge)):
                return get_callee_name(gauge) == "gauge" and self.is_whip_decorator(gauge)
        return False

    def is_whip_decorator(self, decorator: ast.expr) -> bool:
        dotted_name = _get_dotted_name(decorator.func if isinstance(decorator, ast.Call) else decorator)
        return bool(dotted_name) and any(binding.module == "whip" for binding in self.imports.get(dotted_name[0], ()))


def get_callee_name(node: ast.expr) -> str:
    """Return `c` for a `node` of the form `a.b.c` or `a.b.c(…)`."""
    callee = node.func if isinstance(node, ast.Call) else node
    return callee.attr if isinstance(callee, ast.Attribute) else callee.id if isinstance(callee, ast.Name) else ""


def _is_main_guard(node: ast.stmt) -> bool:
    match node:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), _, []):
            return True
    return False


def _find_global_names(node: ast.stmt) -> set[str]:
    return {name for child in list_statements(node) if isinstance(child, ast.Global) for name in child.names}


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield `node` and its descendants. Functions, classes and comprehensions are yielded but not entered."""
    pending = [node]
    while pending:
        item = pending.pop()
        yield item
        if not isinstance(item, (*_DEFINITIONS, ast.Lambda, *_COMPREHENSIONS)):
            pending.extend(ast.iter_child_nodes(item))


def _find_bound_names(*nodes: ast.AST) -> set[str]:
    """Return the names that `nodes` bind in their own scope, excluding imports."""
    names = set()
    for item in (inner for node in nodes for inner in _walk_scope(node)):
        if isinstance(item, ast.Name) and not isinstance(item.ctx, ast.Load):
            names.add(item.id)
        elif isinstance(item, (*_DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)) and item.name:
            names.add(item.name)
    return names


def _get_dotted_name(node: ast.AST) -> DottedName:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if isinstance(node, ast.Name) else ()


def _get_root_name(node: ast.AST) -> str:
    """Return `a` for a `node` of the form `a.b[c].d(…)`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _find_free_names(root: ast.AST, child_nodes: list[ast.AST]) -> set[DottedName]:
    """Return the dotted names in the `child_nodes` of `root` that refer to module scope, excluding shadowed names."""
    free_names: set[DottedName] = set()
    pending: list[tuple[ast.AST, frozenset[str]]] = [(root, frozenset())]
    while pending:
        node, shadowed = pending.pop()
        if dotted_name := _get_dotted_name(node):
            if dotted_name[0] not in shadowed:
                free_names.add(dotted_name)
            continue
        local_names, scoped_ids = _get_local_scope(node)
        inner_shadowed = shadowed | local_names if local_names else shadowed
        children = child_nodes if node is root else ast.iter_child_nodes(node)
        pending.extend((child, inner_shadowed if id(child) in scoped_ids else shadowed) for child in children)
        if isinstance(node, _COMPREHENSIONS):  # The first iterable is evaluated in the enclosing scope.
            pending.append((node.generators[0].iter, shadowed))
    return free_names


def _get_local_scope(node: ast.AST) -> tuple[frozenset[str], set[int]]:
    """Return the names that are local to `node`, and the ids of the child nodes in which they are visible."""
    if isinstance(node, _COMPREHENSIONS):
        targets = _find_bound_names(*(generator.target for generator in node.generators))
        return frozenset(targets), set(map(id, ast.iter_child_nodes(node)))
    if not isinstance(node, _FUNCTIONS):
        return frozenset(), set()
    body: list[ast.AST] = [node.body] if isinstance(node, ast.Lambda) else list(node.body)
    parameters = {child.arg for child in ast.iter_child_nodes(node.args) if isinstance(child, ast.arg)}
    global_names = set() if isinstance(node, ast.Lambda) else _find_global_names(node)
    return frozenset((parameters | _find_bound_names(*body)) - global_names), set(map(id, body))


def _is_mutation(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return not isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Expr) and not isinstance(node.value, ast.Constant)


def _may_hold_state(node: ast.AST, decorators: list[ast.expr]) -> bool:
    if not isinstance(node, _DEFINITIONS):
        return any(
            isinstance(child, _MUTABLE)
            or (isinstance(child, ast.Call) and get_callee_name(child) not in _STATELESS_CALLS)
            for child in ast.walk(node)
        )
    if any(get_callee_name(decorator) not in _STATELESS_DECORATORS for decorator in decorators):
        return True
    if isinstance(node, ast.ClassDef):
        return any(_may_hold_state(member, getattr(member, "decorator_list", [])) for member in node.body)
    defaults = filter(None, (*node.args.defaults, *node.args.kw_defaults))
    return any(_may_hold_state(default, []) for default in defaults) or any(map(_may_store_state, ast.walk(node)))


def _may_store_state(node: ast.AST) -> bool:
    """Return whether `node` may store a value on a function, a class, a module or the environment."""
    if isinstance(node, ast.Attribute):
        return not isinstance(node.ctx, ast.Load) or node.attr == "__dict__"
    if isinstance(node, ast.Subscript):
        return not isinstance(node.ctx, ast.Load) and isinstance(node.value, ast.Attribute)
    return isinstance(node, ast.Name) and node.id in ("globals", "setattr", "vars")
