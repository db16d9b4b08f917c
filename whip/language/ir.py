"""The intermediate representation (IR): a type-checked program, as the rule engine executes it.

Names are resolved; includes, patterns and actions are expanded; `then` is a `Request` and an `After`; `case` is a
`Branch`. A rule body has no loops, so each statement runs at most once per firing and one flat set of slots and locals
suffices for a rule. Bodies contain no source positions, so moving a rule does not change its hash.

The class names, field names and field order of `Node` subclasses are hashed into versions, pins and receipts.
"""

from typing import ClassVar, Literal

from msgspec import Struct

from whip.program.spec import (
    Agent,
    Campaign,
    Gauge,
    Input,
    SourceLocation,
    Tool,
)
from whip.schema.types import ClassType, Json, Type


class Node(Struct, frozen=True, gc=False, tag=True, tag_field="node"):
    pass


# Expressions


class Const(Node, frozen=True):
    value: Json


class Template(Node, frozen=True):
    """An interpolated string. A part whose value is not a string is rendered as JSON."""

    parts: tuple[Expr, ...]


class ListOf(Node, frozen=True):
    items: tuple[Expr, ...]


class RecordOf(Node, frozen=True):
    fields: dict[str, Expr]


class Trigger(Node, frozen=True):
    """An expression for the fact that matched the rule's `when` clause `Rule.triggers[index]`."""

    index: int


class Row(Node, frozen=True):
    """An expression for the fact or effect that the enclosing `Query` at nesting level `depth` is examining."""

    depth: int


class Local(Node, frozen=True):
    """A local variable: a `Let`, the item of an `each`, a prompt parameter or a judge input."""

    name: str


class ValueOf(Node, frozen=True):
    """The result of the effect in `slot`. Valid only after the effect has succeeded."""

    slot: str


class FailureOf(Node, frozen=True):
    """The failure fields of the effect in `slot`, once it has failed, timed out or been cancelled."""

    slot: str


class StatusOf(Node, frozen=True):
    """The final status of the effect in `slot`: "completed", "failed", "timed_out" or "cancelled"."""

    slot: str


class MilestoneOf(Node, frozen=True):
    slot: str
    name: str


class Field(Node, frozen=True):
    """Access to the declared field `name` of `base`. Evaluates to null if `base` is null."""

    base: Expr
    name: str


class Index(Node, frozen=True):
    """Lookup of `key` in a list, a map or an untyped value. A missing key is an evaluation error."""

    base: Expr
    key: Expr


class Binary(Node, frozen=True):
    """A binary operation. `not in` lowers to `not` of `in`; times and durations are compared as milliseconds."""

    op: Literal["+", "-", "*", "/", "==", "!=", "<", "<=", ">", ">=", "in", "and", "or"]
    left: Expr
    right: Expr


class Builtin(Node, frozen=True):
    """A built-in function call. `millis` and `epoch_millis` convert a duration and a time to milliseconds, `duration`
    converts back, and `shift(time, millis)` adds to a time. `bounded` returns its argument, or fails if too large."""

    name: Literal["not", "negate", "count", "empty", "exists", "millis", "epoch_millis", "duration", "shift", "bounded"]
    args: tuple[Expr, ...]


class Convert(Node, frozen=True):
    """Validation of `value` against `type`. Evaluates to the normalized value."""

    value: Expr
    type: Type


type QueryOp = Literal["count", "empty", "exists", "collect"]


class Query(Node, frozen=True):
    """A query over the live facts of one class, or over the effects of one kind.

    An effect's row has `id`, `kind`, `target` and `status` ("pending" or as in `StatusOf`).
    """

    op: QueryOp
    over: Literal["facts", "effects"]
    name: str
    where: Expr | None
    depth: int


type Expr = (
    Const | Template | ListOf | RecordOf | Trigger | Row | Local | ValueOf | FailureOf | StatusOf | MilestoneOf
    | Field | Index | Binary | Builtin | Convert | Query
)  # fmt: skip


# Effects


class ToolCall(Node, frozen=True):
    tool: str
    args: dict[str, Expr]


class ModelCall(Node, frozen=True):
    """A model call. `name` is a `coerce` function's name, "decide" or "prompt". `prompt` reads `args` as locals."""

    name: str
    provider: str
    args: dict[str, Expr]
    prompt: Expr
    returns: Type


class Tell(Node, frozen=True):
    agent: Expr
    prompt: Expr
    returns: Type | None  # If None, the result is an `AgentTurn`.


class Exec(Node, frozen=True):
    command: str  # The source text, including `{{ }}`. `[exec]` globs are matched against it.
    argv: tuple[Expr, ...]
    stdin: Expr | None
    returns: Type | None  # If None, the result is `{ exit_code, stdout }`.
    each: bool = False  # `returns` is then a class, and every item becomes a fact of it.


class Timer(Node, frozen=True):
    value: Expr  # A duration, or a time if `until`.
    until: bool = False


class Wait(Node, frozen=True):
    signal: str


class Invoke(Node, frozen=True):
    workflow: str
    input: dict[str, Expr]


class EmitSignal(Node, frozen=True):
    signal: str
    to: Expr
    data: Expr


class Each(Node, frozen=True):
    local: str
    items: Expr
    limit: int | None
    effect: Effect


type Effect = ToolCall | ModelCall | Tell | Exec | Timer | Wait | Invoke | EmitSignal | Each


# Statements


class Let(Node, frozen=True):
    """Binds `value` to `name` for the rest of the firing. `name` is unique within the rule."""

    name: str
    value: Expr


class Record(Node, frozen=True):
    type: ClassType  # Its name is the fact's name.
    value: Expr


class Done(Node, frozen=True):
    trigger: int


class Finish(Node, frozen=True):
    how: Literal["complete", "fail"]
    name: str
    type: Type
    value: Expr


class Arm(Node, frozen=True):
    when: Expr
    body: tuple[Statement, ...]


class Branch(Node, frozen=True):
    """Runs the first arm whose condition holds."""

    arms: tuple[Arm, ...]


class Request(Node, frozen=True):
    """Requests `effect`. `slot` identifies it within the rule, contains no `/`, and is stable under unrelated edits.

    `slot` is the binding, or else the target's name, with the suffix `~2`, `~3`, … if that is already in use.
    """

    slot: str
    effect: Effect
    timeout: Expr | None = None  # A duration.


class After(Node, frozen=True):
    """A block that runs once, in its own commit, when the effect in `slot` has the event `on`. `block` is its ID."""

    block: str
    slot: str
    on: Literal["succeeds", "fails", "times_out", "cancelled", "completes", "reaches"]
    body: tuple[Statement, ...]
    milestone: str = ""


class Cancel(Node, frozen=True):
    slot: str


class EmitMilestone(Node, frozen=True):
    name: str
    type: Type
    value: Expr


type Statement = Let | Record | Done | Finish | Branch | Request | After | Cancel | EmitMilestone


# Declarations

AGENT_TURN_FACT = "agent.turn.completed"


class Rule(Struct, frozen=True):
    """A rule. With no `triggers` (only `when started` or availability clauses) it fires once."""

    name: str
    triggers: tuple[str, ...]  # Fact names: classes, signals or AGENT_TURN_FACT.
    guard: Expr | None  # Every clause's `where`, joined with `and` in the order written.
    available: tuple[Expr, ...]  # Agents that must have spare capacity.
    body: tuple[Statement, ...]
    location: SourceLocation


class Table(Struct, frozen=True):
    name: str
    type: ClassType
    rows: tuple[Json, ...]  # Validated and normalized.


class Assertion(Struct, frozen=True):
    condition: Expr
    text: str
    location: SourceLocation


class ExprJudge(Node, frozen=True):
    """A judge expression over the locals `input`, `result`, `expected`, `status` and `inputs`, and the live facts."""

    kind: ClassVar[str] = "expr"
    expr: Expr


class ModelJudge(Node, frozen=True):
    """A judge that calls a model. `call` reads the locals of `ExprJudge`, plus `record` (the whole judge input) and
    `facts` (the last recorded fact of each class). A `prompt` judge returns `{ ok, score?, reason }`."""

    kind: ClassVar[str] = "model"
    call: ModelCall


class Workflow(Struct, frozen=True, eq=False):
    """One workflow, including the shared declarations visible to it. Dicts are in declaration order."""

    name: str
    service: bool
    inputs: dict[str, Input]
    outputs: dict[str, Type]
    failures: dict[str, Type]
    facts: dict[str, ClassType]  # Types by fact name: classes, signals, inputs and AGENT_TURN_FACT.
    signals: dict[str, ClassType]
    tables: tuple[Table, ...]
    tools: dict[str, Tool]
    agents: dict[str, Agent]
    rules: tuple[Rule, ...]
    marks: dict[str, str]  # Rule names by mark name.
    assertions: tuple[Assertion, ...]
    gauges: dict[str, Gauge]  # Sorted so that each gauge follows its `inputs`.
    campaigns: dict[str, Campaign]
    location: SourceLocation
