"""The keys and value types that `whip.toml` accepts. The string in each `Annotated` completes "KEY must be …"."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

_NonBlank = Annotated[str, Meta(pattern=r"\A(?=\s*\S)[^\x00]*\Z")]
_PositiveInt = Annotated[int, Meta(ge=1, le=2**63 - 1)]
_WholeFloat = Annotated[float, Meta(ge=1, lt=2.0**63, multiple_of=1)]  # Such as 1e6.

Text = Annotated[_NonBlank | None, "text in quotes"]
TextList = Annotated[str | tuple[str, ...], 'a list of strings, such as ["a", "b"]']
CommandLine = Annotated[_NonBlank | tuple[str, ...] | None, "text in quotes or a list of strings"]
Count = Annotated[_PositiveInt | _WholeFloat | None, "a whole number of at least 1"]


class ExecTable(Struct, frozen=True):
    allow: TextList = ()
    repeatable: TextList = ()


class ToolTable(Struct, frozen=True):
    """A `[tools.NAME]` table of `whip.toml`: the options of an agent framework's tool that has no `@whip.tool`."""

    repeatable: Annotated[bool, "true or false"] = False
    inline: Annotated[bool, "true or false"] = False
    same_if: Annotated[tuple[_NonBlank, ...] | None, 'a list of argument names, such as ["id"]'] = None
    stand_in: Text = None


class HttpTable(Struct, frozen=True):
    repeatable: TextList = ()


class VersionTable(Struct, frozen=True):
    files: TextList = ()


class LimitsTable(Struct, frozen=True):
    commits: Count = None
    model_calls: Count = None
    logged_mb: Count = None
    stored_mb: Count = None


class ReleaseTable(Struct, frozen=True):
    approvers: Text = None
    publish: CommandLine = None


class CheckTable(Struct, frozen=True):
    id: Text = None
    check_id: Text = None
    name: Text = None
    command: CommandLine = None
    blocks: Annotated[bool, "true or false"] = True
    timeout: Annotated[float, Meta(gt=0, lt=1e6), "a number of seconds, above 0 and below 1,000,000"] = 600.0


class FlagsTable(Struct, frozen=True):
    exclude: TextList = ()


class OtelSettings(Struct, frozen=True):
    enabled: Annotated[bool | None, "true or false"] = None  # None defers to the application and the environment.
    content: Annotated[bool, "true or false"] = False


RedactionMode = Literal["refuse", "redact", "keep"]


class RedactionTable(Struct, frozen=True):
    mode: Annotated[RedactionMode, '"refuse", "redact" or "keep"'] = "refuse"
    fields: Annotated[tuple[_NonBlank, ...], 'a list of field paths, such as ["customer.name"]'] = ()
    function: Text = None


class RootTable(Struct, frozen=True):
    store: Text = None
    pins: Text = None
    program: Text = None
    models: Annotated[dict[str, Any], "a table, written [models.NAME]"] = {}
    exec: ExecTable = ExecTable()
    http: HttpTable = HttpTable()
    tools: Annotated[dict[str, ToolTable], "a table, written [tools.NAME]"] = {}
    version: VersionTable = VersionTable()
    limits: LimitsTable = LimitsTable()
    release: ReleaseTable = ReleaseTable()
    checks: list[CheckTable] = []
    flags: FlagsTable = FlagsTable()
    otel: OtelSettings = OtelSettings()
    redaction: RedactionTable = RedactionTable()
