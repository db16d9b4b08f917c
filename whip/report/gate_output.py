"""Writes the files of `whip gate --out` and `whip compare --out`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from whip.config.redaction import redact_secrets
from whip.errors import WhipError
from whip.files import write_files
from whip.gate.result import GateResult
from whip.maintenance.output_files import GATE_FILE_NAMES, register_output

if TYPE_CHECKING:
    from whip.report.html.view_model import Report


@contextmanager
def prepare_gate_outputs(
    root: Path, out: str | Path | None
) -> Iterator[Callable[[GateResult, Report | None], GateResult]]:
    """Yield a function that writes a gate's files to the directory `out` of the project `root`, if `out` is set.

    Existing files are deleted first, so that a gate that stops early does not leave an earlier pass behind.
    """
    if not out:
        yield lambda result, report: result
        return
    register_output(root, directory := root / out)
    with _convert_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for name in GATE_FILE_NAMES:
            (directory / name).unlink(missing_ok=True)
    try:
        yield lambda result, report: _write_outputs(result, report, directory)
    except WhipError as error:
        from whip.report.markdown import format_error_markdown

        with suppress(OSError):  # The summary tells the pull request why there is no verdict.
            summary = redact_secrets(format_error_markdown(error))
            write_files({directory / "summary.md": summary.encode(errors="replace")})
        raise


@contextmanager
def _convert_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WhipError(f"cannot write to {directory}: {error.strerror}") from None


def _write_outputs(result: GateResult, report: Report | None, directory: Path) -> GateResult:
    from whip.report.html.cases import build_gate_report
    from whip.report.html.renderer import render_page
    from whip.report.junit import format_gate_junit
    from whip.report.markdown import format_gate_markdown

    data = result.to_json()
    contents = {
        "findings.jsonl": msgspec.json.Encoder().encode_lines(data["findings"]),
        "junit.xml": format_gate_junit(result).encode(),
        "summary.md": format_gate_markdown(result).encode(),
        "report.html": render_page(report or build_gate_report(result)),
        "gate.json": msgspec.json.format(msgspec.json.encode(data), indent=1) + b"\n",
    }
    with _convert_write_errors(directory):
        write_files({directory / name: redact_secrets(content.decode()).encode() for name, content in contents.items()})
    return result
