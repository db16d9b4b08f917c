"""`whip doctor`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from whip.cli.options import (
    json_option,
    open_project,
)
from whip.cli.output import (
    print_result,
)
from whip.errors import Refused, WhipError
from whip.report.terminal.formatting import format_count

if TYPE_CHECKING:
    from whip.api.doctor import Diagnosis

_STATUS_SYMBOLS = {"ok": "✓", "warning": "!", "error": "✗"}


@click.command()
@click.option("--call-models", is_flag=True, help="Ask each configured model one short question, which is paid for.")
@json_option
def doctor(call_models: bool, as_json: bool) -> int:
    """Diagnose the project's setup: settings, programs, tools, judges, commands, models, store, pins, approvers.

    It runs no workflow, and contacts no model server unless asked. It exits with 1 if it finds an error.

    \b
    Example:
      whip doctor --call-models
    """
    from whip.api.doctor import Check, Diagnosis

    try:
        project = open_project()
    except WhipError as error:  # Every other check depends on the settings.
        diagnosis = Diagnosis([Check("settings", "error", error.message, error.hint)])
    else:
        diagnosis = project.doctor(call_models=call_models)
    print_result(as_json, {"ok": diagnosis.ok, "checks": diagnosis.checks}, _format_diagnosis(diagnosis))
    return 0 if diagnosis.ok else Refused.exit_code


def _format_diagnosis(diagnosis: Diagnosis) -> Iterator[str]:
    for check in diagnosis.checks:
        first, *other_lines = check.message.split("\n") + [f"hint: {check.hint}"] * bool(check.hint)
        yield f"{_STATUS_SYMBOLS[check.status]} {check.area:<8}  {first}"
        yield from (f"{'':<12}{line}" for line in other_lines)
    counts = {status: sum(check.status == status for check in diagnosis.checks) for status in ("error", "warning")}
    yield f"doctor: {', '.join(format_count(count, status) for status, count in counts.items())}"
