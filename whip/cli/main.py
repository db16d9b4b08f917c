"""The `whip` entry point: loads a subcommand lazily, and converts its result or exception to an exit code.

A subcommand is the `click.Command` of that name in the module that `COMMAND_GROUPS` lists. It returns its exit code,
or None for 0, and raises `WhipError` for invalid input.
"""

import errno
import gc
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import TYPE_CHECKING

import click

from whip.errors import Outage, WhipError, suggest_name

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Heading -> command -> (module, summary). The summaries are here so that `whip --help` imports no command module.
COMMAND_GROUPS: dict[str, dict[str, tuple[str, str]]] = {
    "Write": {
        "init": ("init", "Make a small working project."),
        "check": ("programs", "Find every error in a program without running it."),
        "test": ("programs", "Run a program's `test` blocks."),
        "graph": ("programs", "Print a program's rules, facts and marks as Mermaid."),
    },
    "Run": {
        "run": ("runs", "Run a program on one input, or on a file of them."),
        "runs": ("runs", "List and search runs, newest first."),
        "status": ("runs", "Show a run's status."),
        "log": ("runs", "Show a run's events."),
        "facts": ("runs", "Show a run's facts."),
        "effects": ("runs", "Show a run's calls, commands and timers."),
    },
    "Operate": {
        "worker": ("run_control", "Fire timers, deliver signals and recover runs."),
        "signal": ("run_control", "Send a signal to a run."),
        "cancel": ("run_control", "Cancel a run."),
        "resolve": ("run_control", "Record the outcome of the effect that parked a run."),
    },
    "Pin": {
        "pin": ("pins", "Keep a run as a test case."),
        "import": ("trace_import", "Make pins from another tool's traces."),
        "label": ("pins", "Set the expected values of pins and runs."),
        "edit": ("pins", "Change a pin's expected value, tags or critical flag."),
        "pins": ("pins", "List the pins."),
        "redact": ("redaction", "Replace the personal data in pins."),
        "unpin": ("pins", "Remove pins."),
    },
    "Suppose and settle": {
        "suppose": ("evidence", "See what a change would have done to pinned runs."),
        "settle": ("evidence", "Decide whether a gauge meets its bar."),
        "review": ("reviews", "Record a person's verdict on a run's output."),
        "agreement": ("reviews", "Compare a gauge's judge with the human verdicts."),
        "gauges": ("evidence", "Show each gauge's readings."),
        "diff": ("reports", "Compare two runs, or a pin and its regeneration."),
        "report": ("reports", "Write the cases and the verdict as one web page."),
        "ui": ("ui", "Label, pin, review and experiment in a browser."),
    },
    "Gate and release": {
        "gate": ("release", "Check a candidate against a baseline on every pin."),
        "compare": ("release", "Compare outputs that another tool saved."),
        "approve": ("release", "Sign a version whose gate passed."),
        "trust": ("release", "Check whether the version on disk is approved."),
        "release": ("release", "Make a trusted version current."),
        "releases": ("release", "List the releases and rollbacks."),
        "rollback": ("release", "Make an earlier version current again."),
    },
    "Watch": {
        "claims": ("monitoring", "Check the claims of releases against live runs."),
        "flags": ("monitoring", "List the problems that live runs have raised."),
        "reconcile": ("monitoring", "Retire the flags whose cause is fixed or excluded."),
    },
    "Improve": {
        "improve": ("improve", "Search for a better program."),
        "campaigns": ("improve", "List the campaigns and their results."),
        "adopt": ("improve", "Write a campaign's candidate into the program."),
    },
    "Maintain": {
        "doctor": ("doctor", "Diagnose the project's setup."),
        "verify": ("maintenance", "Check the log, and the tables derived from it."),
        "prune": ("maintenance", "Delete old finished runs."),
        "forget": ("maintenance", "Delete all stored data about an input."),
        "store": ("store", "Manage the store."),
    },
}
COMMANDS = {name: entry for commands in COMMAND_GROUPS.values() for name, entry in commands.items()}

_SIGNAL_EXIT_BASE = 128  # Shells report 128 + N for a process that signal N terminated.
_COMPLETION_VARIABLE = "_WHIP_COMPLETE"
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)

_EPILOG = """\
\b
Start with `whip init`. `whip COMMAND --help` shows an example, and every command takes --json.
Exit codes: 0 done or passed, 1 a negative verdict, 2 bad usage or input, 3 undetermined, 4 an outage.
"""


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            hint = suggest_name(cmd_name, list(COMMANDS)) or "`whip --help` lists them"
            raise WhipError(f"there is no command `{cmd_name}`", hint)
        members = vars(import_module(f"whip.cli.{COMMANDS[cmd_name][0]}")).values()
        return next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for heading, commands in COMMAND_GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), summary) for name, (_, summary) in commands.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name, help=line) for name, (_, line) in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)


@click.group(
    "whip",
    cls=_LazyGroup,
    epilog=_EPILOG,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="whip-runtime", message="whip %(version)s")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Run LLM workflows so that every run is already a test case.

    \b
    run -> pin -> suppose -> settle -> gate -> approve -> release -> watch
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command line and return its exit code."""
    if _COMPLETION_VARIABLE in os.environ:
        cli.main(argv, prog_name="whip", complete_var=_COMPLETION_VARIABLE)
    if argv is None:  # Only in whip's own process. The default threshold triggers many collections during imports.
        gc.set_threshold(50_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    received_signals: list[int] = [signal.SIGINT]
    try:
        with _handle_sigterm_as_sigint(received_signals):
            code = _invoke_command(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KeyboardInterrupt, click.Abort:
        print("interrupted: all that was committed is kept", file=sys.stderr)
        return _SIGNAL_EXIT_BASE + received_signals[-1]
    except BrokenPipeError:
        _drop_unwritten_output()
        return _SIGNAL_EXIT_BASE + signal.SIGPIPE
    except Exception as error:
        return _report_error(error)
    return code


@contextmanager
def _handle_sigterm_as_sigint(received_signals: list[int]) -> Iterator[None]:
    """Handle SIGTERM like SIGINT, appending it to `received_signals`.

    Exiting immediately would leave outward effects in progress without an outcome, which parks their runs.
    """

    def handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
        received_signals.append(signal_number)
        sigint_handler = signal.getsignal(signal.SIGINT)
        (sigint_handler if callable(sigint_handler) else signal.default_int_handler)(signal.SIGINT, frame)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _invoke_command(arguments: list[str]) -> int:
    try:
        with cli.make_context("whip", arguments) as ctx:
            return int(cli.invoke(ctx) or 0)
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code


def _report_error(error: Exception) -> int:
    """Print `error` to stderr and return its exit code."""
    from whip.cli.output import print_error, print_stderr

    if isinstance(error, click.exceptions.NoArgsIsHelpError):
        print_stderr(error.format_message())
        return WhipError.exit_code
    if isinstance(error, click.ClickException):
        ctx = getattr(error, "ctx", None)
        message = re.sub(r"(?i)(postgres\S*?://)\S*[^\s)'.]", r"\1…", error.format_message())  # Hide any password.
        error = WhipError(message, f"see `{ctx.command_path} --help`" if ctx else None)
    elif isinstance(error, OSError):
        error_class = Outage if error.errno in _DISK_ERRNOS else WhipError
        error = error_class(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    elif not isinstance(error, WhipError):
        import traceback

        # Python would exit with 1, which callers would read as a negative verdict.
        print_stderr("".join(traceback.format_exception(error)).rstrip())
        error = Outage("internal error in whip; see the traceback above")
    try:
        sys.stdout.flush()
    except OSError:
        _drop_unwritten_output()
    print_error(error)
    return error.exit_code


def _drop_unwritten_output() -> None:
    """Redirect stdout to /dev/null, so that flushing it at interpreter exit does not fail with a traceback."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
