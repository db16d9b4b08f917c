"""Reads what is needed from Python source without running it: its workflows, marks, signals and code hash."""

import ast
import io
import tokenize
from collections import Counter
from collections.abc import Iterable, Iterator

from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.imports.module_finder import SourceFile

type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

_IGNORED_TOKENS = frozenset({tokenize.COMMENT, tokenize.NL, tokenize.ENCODING, tokenize.ENDMARKER})


class WhipNames:
    """Recognises references to whip's own functions in the module `tree`, however they were imported."""

    def __init__(self, tree: ast.Module) -> None:
        self._modules, self._functions = set[str](), dict[str, str]()
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self._modules |= {alias.asname or alias.name for alias in node.names if alias.name == "whip"}
            elif isinstance(node, ast.ImportFrom) and node.module == "whip":
                self._functions |= {alias.asname or alias.name: alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module == "whip.judges":
                self._functions |= {alias.asname or alias.name: "judges" for alias in node.names}

    def get_name(self, node: ast.AST) -> str | None:
        """Return the name of the whip function that `node` references or calls ("mark" for `whip.mark`), or None."""
        match node.func if isinstance(node, ast.Call) else node:
            case ast.Attribute(ast.Name(module), name) if module in self._modules:
                return name
            case ast.Name(name):
                return self._functions.get(name)
        return None

    def find_decorated(self, tree: ast.Module, decorator: str) -> Iterator[FunctionNode]:
        for node in tree.body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and decorator in map(
                self.get_name, node.decorator_list
            ):
                yield node

    def find_calls(self, node: ast.AST, function: str) -> Iterator[ast.Call]:
        return (call for call in ast.walk(node) if isinstance(call, ast.Call) and self.get_name(call) == function)


def list_root_workflows(workflows: Iterable[FunctionNode]) -> list[str]:
    """Return the names of the `workflows` that no other workflow references, or all names if each is referenced."""
    nodes = {node.name: node for node in workflows}
    mentioned = {
        inner.id
        for node in nodes.values()
        for inner in ast.walk(node)
        if isinstance(inner, ast.Name) and inner.id != node.name
    }
    return [name for name in nodes if name not in mentioned] or list(nodes)


def list_declared_names(text: str, kind: str) -> list[str]:
    """Return the names of the "gauges", "marks", "signals" or other `kind` that the module `text` itself declares."""
    try:
        names = WhipNames(tree := ast.parse(text))
    except SyntaxError:
        return []
    if kind == "gauges":
        return [gauge.name for gauge in names.find_decorated(tree, "gauge")]
    calls = names.find_calls(tree, {"marks": "mark", "signals": "wait_for_signal"}.get(kind, kind))
    return [name for call in calls if (name := get_literal_text(get_argument(call, 0, "name")))]


def get_argument(call: ast.Call, index: int, name: str) -> ast.expr | None:
    keywords = (keyword.value for keyword in call.keywords if keyword.arg == name)
    return call.args[index] if index < len(call.args) else next(keywords, None)


def get_literal_text(node: ast.expr | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def hash_module_code(source: SourceFile) -> str:
    """Hash the tokens of `source` without its comments, layout, gauges and marks, which decide nothing in a run.

    Tokens are used because the dump of a syntax tree differs between Python versions.
    """
    if not source.tree.body:
        return source.digest
    names = WhipNames(source.tree) if b"whip" in source.content else None
    excluded: set[int] = set()
    for gauge in _find_inert_gauges(source.tree, names) if names else ():
        excluded.update(range(gauge.decorator_list[0].lineno, (gauge.end_lineno or 0) + 1))
    for statement in _find_library_gauges(source.tree, names) if names else ():
        excluded.update(range(statement.lineno, (statement.end_lineno or 0) + 1))
    statements, tokens, depth = list[tuple[int, list[str]]](), list[str](), 0
    for token in tokenize.tokenize(io.BytesIO(source.content).readline):
        if token.type in (tokenize.INDENT, tokenize.DEDENT):
            depth += 1 if token.type == tokenize.INDENT else -1
        elif token.type == tokenize.NEWLINE:
            if token.start[0] not in excluded and not _is_mark_statement(tokens):
                statements.append((depth, tokens))
            tokens = []
        elif token.type not in _IGNORED_TOKENS:
            tokens.append(token.string.replace("\r\n", "\n"))
    return compute_hash(statements)


def _find_inert_gauges(tree: ast.Module, names: WhipNames) -> Iterator[FunctionNode]:
    """Yield the gauges of `tree` that cannot affect a run: their definitions call nothing, and no code names them."""
    gauges = list(names.find_decorated(tree, "gauge"))
    other_nodes = (node for statement in tree.body if statement not in gauges for node in ast.walk(statement))
    mentioned = {getattr(node, "id", None) or getattr(node, "name", None) for node in other_nodes if gauges}
    for gauge in gauges:
        decorator, *other_decorators = gauge.decorator_list
        evaluated = filter(None, (decorator, *gauge.args.defaults, *gauge.args.kw_defaults))
        nodes = (node for expression in evaluated for node in ast.walk(expression) if node is not decorator)
        has_effect = other_decorators or any(isinstance(node, ast.Call | ast.NamedExpr) for node in nodes)
        if not has_effect and gauge.name not in mentioned:
            yield gauge


def _find_library_gauges(tree: ast.Module, names: WhipNames) -> Iterator[ast.stmt]:
    """Yield each `whip.gauge(…)(whip.judges.…)` of `tree` that calls nothing else and has its lines to itself."""

    def has_effect(node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.NamedExpr)
        return "judges" not in (names.get_name(node), names.get_name(getattr(node.func, "value", node)))

    statement_counts = Counter(line for node in tree.body for line in {node.lineno, node.end_lineno})
    for node in tree.body:
        match node:
            case ast.Expr(ast.Call(ast.Call() as gauge, [ast.Call()]) as call) if names.get_name(gauge) == "gauge":
                is_alone = statement_counts[node.lineno] == statement_counts[node.end_lineno] == 1
                if is_alone and not any(has_effect(inner) for inner in ast.walk(call) if inner not in (call, gauge)):
                    yield node


def _is_mark_statement(tokens: list[str]) -> bool:
    return len(tokens) == 6 and tokens[:4] == ["whip", ".", "mark", "("]
