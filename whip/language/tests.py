"""The type-checked form of a `test` block: names are resolved, and values are normalized plain data."""

from typing import Literal

from msgspec import Struct

from whip.language.ir import Expr
from whip.program.diagnostics import Diagnostic
from whip.program.spec import SourceLocation
from whip.schema.types import Json


class Line(Struct, frozen=True):
    location: SourceLocation
    text: str  # The step's source text, with whitespace collapsed.


class GivenInput(Line, frozen=True):
    input: dict[str, Json]  # By input name. Inputs that the test omits are absent.


class GivenFact(Line, frozen=True):
    name: str
    value: Json


class GivenClock(Line, frozen=True):
    time: str


class Stub(Line, frozen=True):
    """The stubbed outcome of the effects that match `kind` and `target`.

    `target` is a function, tool or agent name, "prompt", "decide", or a command's source text (`*` matches any).
    `value` is the result, the agent turn's summary or the failure reason. It is type-checked only for `coerce`
    functions and tools, which declare a return type.
    """

    kind: Literal["schema.coerce", "tool.call", "agent.tell", "exec.command"]
    target: str
    outcome: Literal["returns", "succeeds", "fails", "times_out"]
    value: Json = None


class RunStep(Line, frozen=True):
    until: Literal["idle", "completed", "failed"]
    steps: int | None = None


class Advance(Line, frozen=True):
    millis: int


class Send(Line, frozen=True):
    """A `send` or `given signal` step."""

    signal: str
    data: Json


class ExpectWorkflow(Line, frozen=True):
    status: Literal["completed", "failed", "waiting"]


class ExpectRule(Line, frozen=True):
    rule: str
    times: int | None  # None means at least once.


class ExpectEffect(Line, frozen=True):
    """Expects an effect of `kind` with `status`. "requested" matches any status, and "none" encodes `expect no`."""

    kind: str
    status: Literal["completed", "failed", "timed_out", "cancelled", "requested", "none"]


class ExpectFacts(Line, frozen=True):
    """Expects `count` matching live facts or effects. `matches` evaluates to their number and needs no locals."""

    name: str
    matches: Expr
    count: int | None  # None means at least one.


class ExpectDiagnostic(Line, frozen=True):
    code: str


type Step = (
    GivenInput | GivenFact | GivenClock | Stub | RunStep | Advance | Send
    | ExpectWorkflow | ExpectRule | ExpectEffect | ExpectFacts | ExpectDiagnostic
)  # fmt: skip


class Test(Struct, frozen=True):
    """A `test` block. `problems` are its name and type errors, which fail `whip check` but do not prevent runs."""

    name: str
    workflow: str
    steps: tuple[Step, ...]  # In source order.
    location: SourceLocation
    problems: tuple[Diagnostic, ...] = ()
