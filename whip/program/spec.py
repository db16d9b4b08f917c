"""What a workflow declares, as plain data that is the same for every front end.

The field names and field order of `Tool`, `Agent` and `Input` are hashed into versions and pins.
"""

from typing import ClassVar, Literal, Protocol

from msgspec import Struct

from whip.schema.types import Type

ANY_SIGNAL = "*"
"""The key in `WorkflowSpec.signals` that stands for names that are computed at run time."""


class SourceLocation(Struct, frozen=True):
    file: str
    line: int
    column: int


class Tool(Struct, frozen=True):
    name: str
    params: dict[str, Type]
    returns: Type | None
    python: str  # "module:function"
    location: SourceLocation


class Agent(Struct, frozen=True):
    name: str
    provider: str = "default"
    capacity: int = 1
    tools: tuple[str, ...] = ()
    max_turns: int = 8
    instructions: str = ""


class Input(Struct, frozen=True):
    """A workflow input, recorded as a fact named `fact`. A value that is not a record is wrapped as `{ value }`."""

    type: Type
    fact: str


class JudgeSpec(Protocol):
    """The definition of a judge. `kind` is "python", "exec", "labels", "check", "expr" or "model"."""

    kind: ClassVar[str]


class PythonJudge(Struct, frozen=True, tag=True, tag_field="node"):
    """A judge that is the Python function `python` ("module:function")."""

    kind: ClassVar[str] = "python"
    python: str
    is_in_program: bool = False  # Whether a Python program declares it, so that a copy of that file has the same judge.


class CheckJudge(Struct, frozen=True, tag=True, tag_field="node"):
    """A judge that is the function `check` of `whip.judges`. `arguments` is a JSON object, as canonical text."""

    kind: ClassVar[str] = "check"
    check: str
    arguments: str


class RubricJudge(CheckJudge, frozen=True):
    kind: ClassVar[str] = "model"


class ExecJudge(Struct, frozen=True, tag=True, tag_field="node"):
    """A judge that is a command."""

    kind: ClassVar[str] = "exec"
    command: str
    argv: tuple[str, ...]


class LabelsJudge(Struct, frozen=True, tag=True, tag_field="node"):
    """A judge that reads verdicts from the file `path`."""

    kind: ClassVar[str] = "labels"
    path: str


class Bar(Struct, frozen=True):
    """A gauge's bar. `statistic` is "rate" for `P(field)` and "quantile" for `p90`. Durations are in milliseconds."""

    statistic: Literal["rate", "mean", "quantile"]
    direction: Literal["at least", "at most"]
    threshold: float
    field: str = "ok"
    quantile: float = 0.0  # 90.0 for p90.


class Gauge(Struct, frozen=True):
    name: str
    judge: JudgeSpec
    location: SourceLocation
    on: str | None = None
    inputs: tuple[str, ...] = ()
    range: tuple[float, float] | None = None  # 0 to 1 if absent.
    bar: Bar | None = None


class Reach(Struct, frozen=True):
    gauge: str
    direction: Literal["at least", "at most"]
    threshold: float


class Campaign(Struct, frozen=True):
    name: str
    ascend: tuple[str, ...] = ()
    reach: tuple[Reach, ...] = ()
    guard: tuple[tuple[str, float], ...] = ()  # A gauge and its band, in percent.
    sacrifice: tuple[str, ...] = ()
    redacted: bool = False


class WorkflowSpec(Struct, frozen=True, eq=False):
    """The declarations of one workflow. Dicts are in declaration order."""

    name: str
    location: SourceLocation
    inputs: dict[str, Input] = {}
    outputs: dict[str, Type] = {}
    signals: dict[str, Type] = {}
    tools: dict[str, Tool] = {}
    agents: dict[str, Agent] = {}
    marks: tuple[str, ...] = ()
    gauges: dict[str, Gauge] = {}  # Sorted so that each gauge follows its `inputs`.
    campaigns: dict[str, Campaign] = {}
    providers: tuple[str, ...] = ()  # Those that the workflow may call, without those of its judges.
    commands: dict[str, list[str]] = {}  # By command, its arguments with `*` for each interpolated part.
    children: tuple[str, ...] = ()  # The workflows that it may invoke.
    service: bool = False
    assertions: tuple[str, ...] = ()  # Their text.
    needs_seed: bool = False  # Whether its runs draw random values, for which each gets a `seed`.
    resolution_types: dict[str, Type] = {}  # By tool, what `resolve` must be given, if its outcomes are not checked.

    def get_signal_type(self, name: str) -> Type | None:
        """Return the type of the data of the signal `name`, or None if the workflow takes no such signal."""
        return self.signals.get(name) or self.signals.get(ANY_SIGNAL)
