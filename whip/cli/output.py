"""Terminal output for commands. Results go to stdout and everything else to stderr."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import click

from whip.errors import Paused, WhipError
from whip.report.terminal.formatting import escape_text

if TYPE_CHECKING:
    from rich.progress import Progress

_STDOUT_KEY = "whip.output"
_CHARACTERS_PER_WRITE = 1 << 16
_BAR_DELAY_SECONDS = 0.4  # Shorter operations do not pay for importing rich.
# JSON allows these control characters unescaped, but a terminal may interpret them.
_UNSAFE_IN_JSON = "[\x7f-\x9f\u2028-\u202e\u2066-\u2069]"


def reserve_stdout(ctx: click.Context) -> None:
    """Redirect stdout to stderr until `ctx` closes, except for the results that this module prints."""
    from whip.effects.stdout_redirect import redirect_stdout_to_stderr

    if _STDOUT_KEY not in ctx.meta:
        ctx.meta[_STDOUT_KEY] = ctx.with_resource(redirect_stdout_to_stderr())


def _get_stdout() -> TextIO:
    ctx = click.get_current_context(silent=True)
    stream: TextIO = ctx.meta[_STDOUT_KEY] if ctx and _STDOUT_KEY in ctx.meta else sys.stdout
    return stream


def print_lines(lines: str | Iterable[str]) -> None:
    """Print `lines` to stdout, escaping the control characters and line breaks in each."""
    _write_lines(map(escape_text, [lines] if isinstance(lines, str) else lines))


def print_csv(text: str) -> None:
    """Print the CSV `text`. A file starts with a byte order mark, without which Excel does not read it as UTF-8."""
    _write_lines(iter(["\ufeff" * (not _get_stdout().isatty()) + text.removesuffix("\n")]))


def print_json(value: Any) -> None:
    """Print `value`, which may contain Structs and dataclasses, as one line of JSON."""
    print_json_lines([value])


def print_json_lines(values: Iterable[Any]) -> None:
    """Print each item of `values` as one line of JSON."""
    from msgspec.json import Encoder

    encode = Encoder(enc_hook=os.fspath).encode
    is_utf8 = (_get_stdout().encoding or "utf-8").lower().startswith("utf")

    def encode_line(value: Any) -> str:
        text = encode(value).decode()
        if text.isascii() and "\x7f" not in text:
            return text
        return re.sub(_UNSAFE_IN_JSON if is_utf8 else "[^\x00-\x7e]", _escape_json_character, text)

    _write_lines(map(encode_line, values))


def print_result(as_json: bool, data: Any, lines: str | Iterable[str]) -> None:
    """Print `data` as JSON if `as_json` is set, one line per item of a list. Otherwise print `lines`."""
    if as_json:
        print_json_lines(data if isinstance(data, list) else [data])
    else:
        print_lines(lines)


def _escape_json_character(match: re.Match[str]) -> str:
    return "\\u" + match[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")


def _redact_output(text: str) -> str:
    from whip.config.redaction import redact_secrets

    return redact_secrets(text)


def _take_batch(lines: Iterator[str]) -> list[str]:
    batch, length = [], 0
    for line in lines:
        batch.append(line)
        if (length := length + len(line) + 1) >= _CHARACTERS_PER_WRITE:
            break
    return batch


def _write_lines(lines: Iterator[str]) -> None:
    stdout = _get_stdout()
    while batch := _take_batch(lines):
        stdout.write(_redact_output("\n".join(batch)) + "\n")
    stdout.flush()


def print_stderr(text: str) -> None:
    """Print `text` to stderr, escaping control characters but keeping line breaks."""
    print("\n".join(map(escape_text, _redact_output(text).split("\n"))), file=sys.stderr, flush=True)


def print_note(text: str) -> None:
    print_stderr(f"note: {escape_text(text)}")


def print_warning(text: str) -> None:
    print_stderr(f"warning: {text}")


def print_error(error: WhipError) -> None:
    if error.message.startswith(("error[", "warning[")):  # Compiler diagnostics are already formatted.
        return print_stderr(str(error))
    # Continuation lines are indented, so that a line break in user text cannot imitate a line of whip's output.
    message, hint = (re.sub(r"\n(?!\s|hint: )", "\n  ", text) for text in (error.message, error.hint or ""))
    prefix = "paused" if isinstance(error, Paused) else "error"
    return print_stderr(f"{prefix}: {message}" + f"\nhint: {hint}" * bool(hint))


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a `progress` callback that draws a bar after `_BAR_DELAY_SECONDS`, if stderr is a terminal."""
    show_at = time.monotonic() + _BAR_DELAY_SECONDS if sys.stderr.isatty() else float("inf")
    bar: Progress | None = None

    def update_bar(completed: int, total: int) -> None:
        nonlocal bar
        if bar is None and completed < total and time.monotonic() >= show_at:
            bar = _start_bar(label)
        if bar is not None:
            bar.update(bar.task_ids[0], completed=completed, total=total)

    try:
        yield update_bar
    finally:
        if bar is not None:
            bar.stop()


def _start_bar(label: str) -> Progress:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(file=sys.stderr),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(escape_text(label))
    bar.start()
    return bar
