"""The abstract syntax tree. Every node is a `Span` with its start and end position in the source."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct


class Span(Struct, frozen=True, eq=False, gc=False):
    start: int
    end: int


class Word(Span, frozen=True):
    """A name, which may be dotted."""

    text: str


# Expressions


class Value(Span, frozen=True):
    value: int | float | bool | None


class Duration(Span, frozen=True):
    text: str


class Text(Span, frozen=True):
    """A string literal. `parts` alternates text and `{{ }}` expressions, and starts and ends with text."""

    value: str
    parts: tuple[str | Expr, ...]


class ListExpr(Span, frozen=True):
    items: tuple[Expr, ...]


type Entry = tuple[Word, Expr]  # A field's name and value. For a bare name, both are the same node.


class RecordExpr(Span, frozen=True):
    """A record literal `{ … }`, optionally preceded by a class or variant `name`, or by `from source`."""

    fields: tuple[Entry, ...]
    name: Word | None = None
    source: Expr | None = None
    by_lines: tuple[Entry, ...] = ()  # After `from`, an alternative parse in which a name that ends a line is bare.


class MemberAccess(Span, frozen=True):
    base: Expr
    name: Word


class Subscript(Span, frozen=True):
    base: Expr
    key: Expr


class Unary(Span, frozen=True):
    op: Literal["not", "-"]
    operand: Expr


class BinaryExpr(Span, frozen=True):
    op: str
    left: Expr
    right: Expr


class Logical(Span, frozen=True):
    op: Literal["and", "or"]
    operands: tuple[Expr, ...]


class BuiltinCall(Span, frozen=True):
    """A call of `count`, `empty`, `exists` or `collect`. The type checker decides if `subject` is a value or class."""

    name: Literal["count", "empty", "exists", "collect"]
    subject: Expr
    where: Expr | None = None
    effects: bool = False  # The subject is a kind of effect.


type Expr = (
    Word
    | Value
    | Duration
    | Text
    | ListExpr
    | RecordExpr
    | MemberAccess
    | Subscript
    | Unary
    | BinaryExpr
    | Logical
    | BuiltinCall
)


# Types


class Wrapped(Span, frozen=True):
    kind: Literal["list", "map", "optional"]
    inner: Type


class LiteralUnion(Span, frozen=True):
    values: tuple[str | int | bool, ...]


class AgentRef(Span, frozen=True):
    agents: tuple[Word, ...]


class FieldNode(Span, frozen=True):
    name: Word
    type: Type
    when: tuple[Word, Word] | None = None


class Inline(Span, frozen=True):
    fields: tuple[FieldNode, ...]


type Type = Word | Wrapped | LiteralUnion | AgentRef | Inline


# Effects


class CallNode(Span, frozen=True):
    """A call of a tool, a `coerce` function or, as a statement, an action."""

    verb: Literal["call", "coerce", "action"]
    name: Word
    args: tuple[Expr, ...]
    provider: str | None = None


class PromptEffect(Span, frozen=True):
    verb: Literal["decide", "prompt", "tell"]
    prompt: Text
    returns: Type | None = None
    provider: str | None = None
    agent: Expr | None = None


class ExecEffect(Span, frozen=True):
    command: Text
    stdin: Expr | None = None
    returns: Type | None = None
    each: bool = False


class TimerEffect(Span, frozen=True):
    value: Expr
    until: bool


class WaitEffect(Span, frozen=True):
    signal: Word


class InvokeEffect(Span, frozen=True):
    workflow: Word
    input: RecordExpr


class EmitEffect(Span, frozen=True):
    signal: Word
    to: Expr
    data: RecordExpr


class EachEffect(Span, frozen=True):
    item: Word
    items: Expr
    limit: int | None
    effect: Effect


type Effect = CallNode | PromptEffect | ExecEffect | TimerEffect | WaitEffect | InvokeEffect | EmitEffect | EachEffect


# Statements


class RequestStmt(Span, frozen=True):
    effect: Effect
    binding: Word | None
    timeout: Expr | None
    then: bool = False


class RecordStmt(Span, frozen=True):
    name: Word
    value: RecordExpr


class DoneStmt(Span, frozen=True):
    binding: Word


class FinishStmt(Span, frozen=True):
    how: Literal["complete", "fail"]
    name: Word
    value: Expr


class CaseArm(Span, frozen=True):
    pattern: Word | Value | Text
    binding: Word | None
    where: Expr | None
    body: Block


class CaseStmt(Span, frozen=True):
    subject: Expr
    arms: tuple[CaseArm, ...]


type AfterEvent = Literal["succeeds", "fails", "times_out", "cancelled", "completes", "reaches"]


class AfterStmt(Span, frozen=True):
    effect: Word
    on: AfterEvent
    milestone: Word | None
    binding: Word | None
    body: Block


class CancelStmt(Span, frozen=True):
    effect: Word


class MilestoneStmt(Span, frozen=True):
    name: str
    type: Type | None
    value: RecordExpr


type Statement = (
    RequestStmt | RecordStmt | DoneStmt | FinishStmt | CaseStmt | AfterStmt | CancelStmt | MilestoneStmt | CallNode
)
type Block = tuple[Statement, ...]


class Clause(Span, frozen=True):
    """One `when` clause. `subject` is a fact name or an agent, and is unused if `kind` is "started"."""

    kind: Literal["started", "fact", "available", "turn"]
    subject: Expr
    binding: Word | None
    where: Expr | None


# Declarations


class Declaration(Span, frozen=True):
    """The base of all declarations. For an unnamed declaration, `name` is its keyword."""

    name: Word


class InvalidDecl(Declaration, frozen=True):
    """A declaration with a syntax error. Its `name` is kept to suppress unknown-name errors at its uses."""


class ClassDecl(Declaration, frozen=True):
    fields: tuple[FieldNode, ...]


class SignalDecl(Declaration, frozen=True):
    fields: tuple[FieldNode, ...]


class EnumDecl(Declaration, frozen=True):
    variants: tuple[tuple[Word, tuple[FieldNode, ...] | None], ...]


class ContractDecl(Declaration, frozen=True):
    kind: str  # input, output or failure
    type: Type


class TableDecl(Declaration, frozen=True):
    class_name: Word
    rows: tuple[RecordExpr, ...]


class CoerceDecl(Declaration, frozen=True):
    params: tuple[FieldNode, ...]
    returns: Type
    prompt: Text
    provider: str


class ToolDecl(Declaration, frozen=True):
    params: tuple[FieldNode, ...]
    returns: Type | None
    python: str


class AgentDecl(Declaration, frozen=True):
    provider: str = "default"
    capacity: int = 1
    tools: tuple[Word, ...] = ()
    max_turns: int = 8
    instructions: str = ""


class IncludeDecl(Declaration, frozen=True):
    pass


class PatternDecl(Declaration, frozen=True):
    params: tuple[Word, ...]
    body: tuple[Declaration, ...]


class ApplyDecl(Declaration, frozen=True):
    pattern: Word
    args: tuple[Type, ...]
    names: tuple[tuple[Word, Word], ...]


class ActionDecl(Declaration, frozen=True):
    params: tuple[FieldNode, ...]
    body: Block


class AssertDecl(Declaration, frozen=True):
    condition: Expr


class MarkDecl(Declaration, frozen=True):
    rule: Word


class RuleDecl(Declaration, frozen=True):
    tags: frozenset[str]
    clauses: tuple[Clause, ...]
    body: Block
    is_partial: bool  # Whether statements with syntax errors were omitted from `body`.


class WorkflowDecl(Declaration, frozen=True):
    tags: frozenset[str]
    body: tuple[Declaration, ...]
    header: bool


class LibraryCall(Span, frozen=True):
    """A call of a function of `whip.judges`. A positional argument has no name."""

    args: tuple[tuple[Word | None, Expr], ...]


class JudgeClause(Span, frozen=True):
    kind: str  # expr, python, exec, labels, coerce, prompt, or the name of a function of `whip.judges`
    definition: Expr | CallNode | PromptEffect | LibraryCall


class BarClause(Span, frozen=True):
    statistic: Literal["rate", "mean", "quantile"]
    direction: Literal["at least", "at most"]
    threshold: float
    field: str
    quantile: float


class GaugeDecl(Declaration, frozen=True):
    on: Word | None
    judge: JudgeClause
    inputs: tuple[Word, ...]
    range: tuple[float, float] | None
    bar: BarClause | None


class CampaignDecl(Declaration, frozen=True):
    ascend: tuple[Word, ...]
    reach: tuple[tuple[Word, Literal["at least", "at most"], float], ...]
    guard: tuple[tuple[Word, float], ...]
    sacrifice: tuple[Word, ...]
    redacted: bool


class StepNode(Span, frozen=True):
    """One step of a `test` block. `form` is its keywords, such as "given fact" or "expect rule"."""

    form: str
    name: Word
    value: Expr | None = None
    outcome: str = ""
    count: int | None = None


class TestDecl(Declaration, frozen=True):
    workflow: Word | None
    steps: tuple[StepNode, ...]


def get_dotted_name(expr: Expr) -> Word | None:
    """Return `expr` as one `Word` if it is a name or a member chain such as `a.b.c`, else None."""
    if isinstance(expr, MemberAccess) and (base := get_dotted_name(expr.base)):
        return Word(expr.start, expr.end, f"{base.text}.{expr.name.text}")
    return expr if isinstance(expr, Word) else None


def iter_statements(block: Block) -> Iterator[Statement]:
    """Yield the statements of `block` and of all its nested blocks."""
    pending = list(block)
    while pending:
        statement = pending.pop()
        yield statement
        if isinstance(statement, AfterStmt):
            pending.extend(statement.body)
        elif isinstance(statement, CaseStmt):
            pending.extend(inner for arm in statement.arms for inner in arm.body)
