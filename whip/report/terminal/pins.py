"""Formats the output of the pin commands."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from whip.report.terminal.formatting import escape_text, format_count, format_json, format_table, truncate_text

if TYPE_CHECKING:
    from whip.pins.builder import Corpus, Pinned, Unpinned

_MAX_ROWS = 10
_HINT = "\nhint: "
_RUN_ID_LENGTH = len("ins_8b3f28")


def format_pinned(pin: Pinned) -> str:
    cut = f"at mark `{pin.mark}` (cut seq {pin.cut_seq})" if pin.mark else "at its start (only the input is frozen)"
    return f"pinned `{pin.scenario}` from run {pin.run[:_RUN_ID_LENGTH]}… {cut}"


def format_corpus(corpus: Corpus, prefix: str, mark: str | None) -> Iterator[str]:
    pins = corpus.pins
    cut = f"at mark `{mark}`" if mark else "at their start (only the input is frozen)"
    if new := len(pins) - corpus.already:
        yield f"created {format_count(new, 'pin')} as `{prefix}-…` {cut}"
    else:
        yield "pinned nothing new" if pins else "pinned nothing"
    counts = {
        "there already, and left as they are": corpus.already,
        "with an expected value": sum(pin.expected is not None for pin in pins),
        "critical": sum(pin.critical for pin in pins),
        "sealed, for `whip settle --sealed`": sum(pin.sealed for pin in pins),
    }
    yield from (f"  · {count:,} {label}" for label, count in counts.items() if count)
    if corpus.model_calls:
        yield f"  · {format_count(corpus.model_calls, 'model call')}" + f", ${corpus.spend:.4f}" * bool(corpus.spend)


def format_pin_estimate(corpus: Corpus) -> str:
    already = f" ({corpus.already:,} more are pinned already)" if corpus.already else ""
    calls = format_count(corpus.model_calls, "model call")
    return f"dry run: would rehearse {format_count(corpus.rehearsals, 'row')}{already}, with at least {calls}"


def format_unpinned(rows: Sequence[Unpinned]) -> str:
    lines = [f"{format_count(len(rows), 'row')} could not be pinned; the same command resumes them"]
    for row in rows[:3]:
        lines.append(
            f"  line {row.line}: {row.status}: {escape_text(truncate_text(row.reason.partition(_HINT)[0], 300))}"
        )
    lines += [f"  … and {len(rows) - 3:,} more"] * (len(rows) > 3)
    hints = dict.fromkeys(filter(None, (row.reason.partition(_HINT)[2] for row in rows)))
    return "\n".join(lines + [f"hint: {escape_text(hint)}" for hint in list(hints)[:3]])


def format_unmatched(rows: Sequence[tuple[int, str]], key: str) -> str:
    lines = [f"no pin and no run matches {format_count(len(rows), 'row')}:"]
    lines += [f"  line {line}: {key} {format_json(value)}" for line, value in rows[:_MAX_ROWS]]
    return "\n".join(lines + [f"  … and {len(rows) - _MAX_ROWS:,} more: see --json"] * (len(rows) > _MAX_ROWS))


def format_pins(pins: Sequence[Pinned]) -> Iterator[str]:
    rows = [
        (
            pin.scenario,
            pin.workflow,
            pin.mark or "(input)",
            pin.run,
            ", ".join(["critical"] * pin.critical + ["sealed"] * pin.sealed),
            ", ".join(pin.tags),
            "" if pin.expected is None else format_json(pin.expected, 60),
        )
        for pin in pins
    ]
    return format_table(("pin", "workflow", "mark", "run", "flags", "tags", "expected"), rows)
