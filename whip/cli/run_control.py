"""`whip worker`, `signal`, `cancel` and `resolve`."""

from contextlib import suppress
from importlib import import_module
from signal import SIG_BLOCK, SIG_SETMASK, SIGINT, SIGTERM, pthread_sigmask
from typing import TYPE_CHECKING, Any

import click

from whip.cli.options import (
    JSON,
    create_completer,
    create_concurrency_option,
    json_option,
    open_project,
    run_argument,
)
from whip.cli.output import (
    print_error,
    print_result,
    print_stderr,
)
from whip.report.terminal import runs as formatter

if TYPE_CHECKING:
    from whip.runtime.views import Run


@click.command()
@click.option("--until-idle", is_flag=True, help="Stop when nothing is due now. Later timers stay in the store.")
@create_concurrency_option(64)
@click.option(
    "--grace",
    type=click.IntRange(0, 86_400),
    default=10,
    metavar="SECONDS",
    help="On stopping, how long repeatable effects may continue.  [default: 10]",
)
@json_option
def worker(until_idle: bool, concurrency: int, grace: int, as_json: bool) -> None:
    """Serve started runs, signals and timers, and recover the runs of processes that died.

    It prints each run as it finishes or waits. On SIGTERM or Ctrl-C it takes no more work, waits for the outward
    effects under way, and exits 0. Any number of workers may share a store.

    \b
    Example:
      whip worker
      whip worker --until-idle
    """

    def print_run(run: Run) -> None:
        print_result(as_json, run, formatter.format_run_line(run))

    with suppress(KeyboardInterrupt):  # The signal arrived before the worker started, so no work is in progress.
        # Block the signals during imports, which can swallow a `KeyboardInterrupt` and leave the worker running.
        previous_mask = pthread_sigmask(SIG_BLOCK, (SIGTERM, SIGINT))
        try:
            project = open_project()
            for module in ("whip.api.sync_runner", "whip.runtime.worker"):
                import_module(module)
        finally:
            pthread_sigmask(SIG_SETMASK, previous_mask)
        if not until_idle:
            print_stderr(f"worker serving {project.settings.store_label}; Ctrl-C stops it")
        project.work(
            until_idle=until_idle,
            concurrency=concurrency,
            grace=grace,
            stop_on=(SIGTERM, SIGINT),
            on_run=print_run,
            on_error=print_error,
        )


@click.command()
@run_argument
@click.argument("name", shell_complete=create_completer("signals"))
@click.option("--data", type=JSON, help="The signal's fields: JSON, @FILE, or - for standard input.")
@click.option("--key", metavar="K", help="One key sends one signal, however often it is given.")
@click.option(
    "--wait", is_flag=True, help="Wait until the run finishes or waits again. Without a worker, drive it here."
)
@json_option
def signal(run: str, name: str, data: Any, key: str | None, wait: bool, as_json: bool) -> None:
    """Send the signal NAME to RUN. It is durable on return, and a worker acts on it.

    \b
    Example:
      whip signal ins_8b3f28 refund.decision --data '{"approved": true}'
    """
    project = open_project()
    target = project.status(run)  # Resolve `last` once, so that each call below refers to the same run.
    sent = project.signal(target.id, name, data, key=key)
    lines = [f"sent `{name}` to {target.id}" if sent else f"`{name}` was sent to {target.id} before, under that key"]
    result: dict[str, Any] = {"run": target.id, "signal": name, "sent": sent}
    if wait:
        resumed = project.resume(target.id)
        lines += formatter.format_outcome(resumed)
        result |= {"status": resumed.status, "result": resumed.result}
    elif sent:
        lines.append("  · a worker acts on it; if none is running: whip worker --until-idle")
    print_result(as_json, result, lines)


@click.command()
@run_argument
@click.option("--reason", default="", metavar="TEXT", help="Why, for the log.")
@json_option
def cancel(run: str, reason: str, as_json: bool) -> None:
    """End RUN and its children. An outward effect that has started still has its outcome logged.

    \b
    Example:
      whip cancel ins_8b3f28 --reason "the customer withdrew"
    """
    cancelled = open_project().cancel(run, reason)
    print_result(as_json, cancelled, formatter.format_outcome(cancelled))


@click.command()
@run_argument
@click.option("--completed", is_flag=True, help="It happened.")
@click.option("--value", type=JSON, help="It happened, and returned this.")
@click.option("--failed", metavar="REASON", help="It failed. The program receives this reason.")
@click.option("--retry", is_flag=True, help="It never ran. whip runs it now.")
@click.option("--effect", metavar="ID", help="Which one, by its id or its tool's name, if several are unknown.")
@json_option
def resolve(run: str, as_json: bool, **options: Any) -> None:
    """Record the outcome of an outward effect whose outcome is unknown, and resume RUN.

    After a crash or a timeout whip cannot know whether such an effect happened, so it parks the run. Find out from
    the system that was called: the recorded outcome cannot be changed.

    \b
    Example:
      whip resolve ins_8b3f28 --completed --value '{"id": "re_123"}'
      whip resolve ins_8b3f28 --retry
    """
    resumed = open_project().resolve(run, **options)
    print_result(as_json, resumed, formatter.format_outcome(resumed))
