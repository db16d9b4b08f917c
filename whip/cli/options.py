"""The options, parameter types and project lookup that commands share. Heavy imports are deferred."""

import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from whip.cli.output import reserve_stdout
from whip.errors import WhipError

if TYPE_CHECKING:
    from pathlib import Path

    from whip.api.project import Project

_MAX_JSON_BYTES = 256 * 1024 * 1024


def open_project() -> Project:
    """Return the project that contains the working directory. It is closed when the command ends.

    User code may run after this call, so its prints are redirected to stderr.
    """
    from whip.api.project import Project

    ctx = click.get_current_context()
    reserve_stdout(ctx)
    return ctx.with_resource(Project("."))


# Parameter types


class _File(click.Path):
    """A path that is made absolute if it exists in the working directory and that is below the project root."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        from pathlib import Path

        from whip.config.settings import FILE_NAME

        if not str(value).strip():
            self.fail("the path is empty", param, ctx)
        path, working_directory = Path(value), Path.cwd()
        is_below_root = not (working_directory / FILE_NAME).exists() and any(
            (parent / FILE_NAME).exists() for parent in working_directory.parents
        )
        return (
            working_directory / path
            if is_below_root and os.path.lexists(re.sub(r"(?<=\.py):\w+$", "", str(value)))
            else path
        )


def _parse_count(value: str | int) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,8}", str(value)):
        raise ValueError(f"{value!r} is not a whole number from 1 to 999999999")
    return int(value)


class _Json(click.ParamType):  # type: ignore[type-arg]  # Older releases of click cannot subscript it.
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        import msgspec

        source = param.opts[0] if param else "the value"
        data = os.fsencode(value)
        if is_file := value == "-" or value.startswith("@"):
            path = value.removeprefix("@")
            source = "standard input" if path == "-" else path
            with click.open_file(path, "rb") as stream:
                data = stream.read(_MAX_JSON_BYTES + 1)
            if len(data) > _MAX_JSON_BYTES:
                raise WhipError(f"{source} is over the limit of {_MAX_JSON_BYTES:,} bytes")
        try:
            return msgspec.json.decode(data.decode("utf-8-sig"))
        except UnicodeDecodeError:
            raise WhipError(f"{source} is not UTF-8 text") from None
        except RecursionError:
            raise WhipError(f"{source} is nested too deeply") from None
        except msgspec.DecodeError as error:
            hint = """quote it for the shell, as in '{"name": "value"}'; @FILE reads a file"""
            cause = str(error).removeprefix("JSON is malformed: ") if data.strip() else "it is empty"
            if is_file:
                cause = re.sub(r"byte (\d+)", lambda match: f"line {data.count(10, 0, int(match[1])) + 1}", cause)
            raise WhipError(f"{source} is not valid JSON: {cause}", None if is_file else hint) from None


FILE = _File()
"""A file to read, from the working directory if it exists there, and otherwise from the project root."""
JSON = _Json()
"""A JSON literal, `@FILE`, or `-` for standard input."""
COUNT = click.types.FuncParamType(_parse_count)


def create_completer(kind: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a `shell_complete` callback for `kind`: pins, tags, marks, gauges, campaigns, signals, models or runs."""

    def complete_name(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
        from whip.cli.completion import list_candidates

        return [name for name in list_candidates(kind, ctx.params) if name.startswith(prefix) and name.isprintable()]

    return complete_name


# Options

run_argument = click.argument("run", shell_complete=create_completer("runs"))
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON: one object, or one per line.")
program_option = click.option(
    "--program", type=FILE, metavar="FILE", help="The program to use, if not the project's own."
)
cluster_option = click.option(
    "--cluster",
    metavar="ADDRESS",
    help="Run tools and judges on the Dask cluster with this scheduler; `local` uses this machine's cores.",
)
root_option = click.option("--root", metavar="WORKFLOW", help="The workflow to start, if the file has several.")
model_option = click.option(
    "--model",
    multiple=True,
    metavar="[A=]B",
    shell_complete=create_completer("models"),
    help="Answer model calls with [models.B]; with A=B, only those of provider A. Repeatable.",
)


def create_concurrency_option[F: Callable[..., Any]](default: int | None = None) -> Callable[[F], F]:
    help_text = "The maximum number of concurrent runs." + (f"  [default: {default}]" if default else "")
    return click.option("--concurrency", type=COUNT, default=default, metavar="N", help=help_text)


def add_search_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--contains`, `--where` and `--failing` to `command`."""
    contains_help = "Only runs with TEXT in an input, result, signal or message, in any case. Repeatable."
    where_help = "Only runs whose input or result has this value: id=T-1, or result.team=billing. Repeatable."
    for option in (
        click.option(
            "--failing", metavar="GAUGE", shell_complete=create_completer("gauges"), help="Only runs that fail it."
        ),
        click.option("--where", multiple=True, metavar="PATH=VALUE", help=where_help),
        click.option("--contains", multiple=True, metavar="TEXT", help=contains_help),
    ):
        command = option(command)
    return command


def add_cap_and_dry_run_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--max-calls`, `--max-spend` and `--dry-run` to `command`."""
    dry_run = click.option("--dry-run", is_flag=True, help="Estimate the model calls, and make none.")
    return add_cap_options(dry_run(command))


def add_cap_options[F: Callable[..., Any]](command: F) -> F:
    """Add `--max-calls` and `--max-spend` to `command`."""
    for option in (
        click.option("--max-spend", type=float, metavar="DOLLARS", help="Pause before models cost more than this."),
        click.option("--max-calls", type=int, metavar="N", help="Pause after this many model calls."),
    ):
        command = option(command)
    return command
