"""Formats a gate result as Markdown, for a pull request comment."""

import re
from collections.abc import Iterable, Iterator, Sequence

from whip.errors import WhipError
from whip.gate.decision import format_brief
from whip.gate.result import GateResult
from whip.report.terminal import gate

_MAX_FINDINGS, _MAX_CASES, _MAX_GAUGES = 30, 30, 30
_MAX_CHARACTERS = 65_000  # GitHub rejects a longer comment.


def format_gate_markdown(result: GateResult) -> str:
    text = "\n".join(_format_sections(result)) + "\n"
    if len(text) > _MAX_CHARACTERS:
        return text[: text.rindex("\n", 0, _MAX_CHARACTERS)] + "\n\nThe rest is in `gate.json`.\n"
    return text


def format_error_markdown(error: WhipError) -> str:
    reasons = "".join(f"- {format_code(line)}\n" for line in str(error).splitlines()[:_MAX_FINDINGS])
    return f"## ❌ whip gate: STOPPED (exit {error.exit_code})\n\n{reasons}"


def _format_sections(result: GateResult) -> Iterator[str]:
    yield f"## {'✅' if result.passed else '❌'} whip {gate.format_headline(result)}"
    yield from _format_table(
        ("Severity", "Where", "Rule", "Evidence"),
        [
            (f.severity, format_code(f"{f.file}:{f.line}"), format_code(f.rule), format_code(f.evidence))
            for f in result.findings[:_MAX_FINDINGS]
        ],
        len(result.findings),
    )
    if result.cases:
        yield f"\n**Cases passed: {gate.format_totals(result.baseline_total, result.candidate_total)}**\n"
        yield f"- baseline: {gate.format_counts(result.baseline_total)}"
        yield f"- candidate: {gate.format_counts(result.candidate_total)}"
    changed = [case for case in result.cases if case.change != "unchanged"]
    yield from _format_table(
        ("Change", "Case", "Verdict", "Baseline", "Candidate"),
        [
            (
                c.change,
                format_code(c.case),
                gate.format_marks(c),
                format_code(format_brief(c.baseline.result)),
                format_code(format_brief(c.candidate.result)),
            )
            for c in changed[:_MAX_CASES]
        ],
        len(changed),
    )
    gauges = gate.select_gauges(result)
    yield from _format_table(
        ("Gauge", "Total", "Baseline", "Candidate", "Pairs", "Bar"),
        [
            (
                format_code(summary.exam.name),
                gate.format_totals(summary.baseline, summary.candidate),
                gate.format_counts(summary.baseline),
                gate.format_counts(summary.candidate),
                gate.format_pairs(summary.pairs),
                gate.format_bar_status(summary.standing) if summary.standing else "",
            )
            for summary in gauges[:_MAX_GAUGES]
        ],
        len(gauges),
    )
    yield ""
    yield from (f"- {format_code(line, 400)}" for line in gate.format_context(result))


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]], total: int) -> Iterator[str]:
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    if total:
        yield ""
        yield from lines
    if total > len(lines) - 2:
        yield f"\n… and {total - len(lines) + 2:,} more in `gate.json`."


def format_code(text: str, limit: int = 300) -> str:
    """Return `text` as a code span of at most `limit` characters, which disables links, mentions and HTML."""
    line = "".join(char if char.isprintable() else " " for char in text[: limit + 1]).strip()
    line = (f"{line[: limit - 1]}…" if len(line) > limit else line).replace("|", "¦")  # `|` would end a table cell.
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    pad = " " if "`" in line else ""
    return f"{fence}{pad}{line}{pad}{fence}" if line else ""
