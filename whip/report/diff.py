"""Compares the inputs, results and steps of two runs, for `whip diff`."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal

from msgspec import UNSET, Struct, structs

from whip.history.conversation import Message, find_first_difference, get_message_key
from whip.receipts.repository import VERSION_DIGITS
from whip.report.changes import Change, count_common_prefix, find_changes
from whip.report.terminal.conversation import format_message
from whip.report.terminal.formatting import escape_text, format_count, format_json, truncate_text
from whip.report.timeline import Step, Timeline

_WIDTH, _CONTEXT, _MAX_LINES = 140, 2, 200
_SIGNS = {"both": " ", "a": "-", "b": "+"}


class ComparedRun(Struct):
    """One of the two runs in a `Difference`."""

    run: str
    mode: str
    """The run's mode, or "recording" for a pin."""
    scenario: str | None
    program: str
    version: str | None
    status: str
    timeline: Timeline


class AlignedStep(Struct, frozen=True):
    side: Literal["both", "a", "b"]
    step: Step


class Difference(Struct):
    same: bool
    """Whether the runs are equal, ignoring times, ids and whether outward effects were held."""
    a: ComparedRun
    b: ComparedRun
    changes: list[Change]
    """The differences in the input, the status and the result."""
    steps: list[AlignedStep]
    first_different_message: int | None = None
    """The index in each `timeline.messages` at which the two conversations part, if they do."""


def compare_runs(a: ComparedRun, b: ComparedRun) -> Difference:
    old, new = ({"input": run.timeline.input, "status": run.status, "result": run.timeline.result} for run in (a, b))
    changes = [change for part in old for change in find_changes(part, old[part], new[part])]
    steps = list(_align_steps(a.timeline.steps, b.timeline.steps))
    message_index = find_first_difference(a.timeline.messages, b.timeline.messages)
    is_same = not changes and message_index is None and all(aligned.side == "both" for aligned in steps)
    return Difference(is_same, a, b, changes, steps, message_index)


def _align_steps(old: list[Step], new: list[Step]) -> Iterator[AlignedStep]:
    a, b = ([structs.replace(step, world="", source="") for step in steps] for steps in (old, new))
    for tag, a_from, a_to, b_from, b_to in SequenceMatcher(None, a, b).get_opcodes():
        if tag != "equal":
            yield from (AlignedStep("a", step) for step in old[a_from:a_to])
        yield from (AlignedStep("both" if tag == "equal" else "b", step) for step in new[b_from:b_to])


def format_diff(difference: Difference, *, full: bool) -> Iterator[str]:
    yield f"- {_format_title(difference.a)}"
    yield f"+ {_format_title(difference.b)}"
    if difference.same:
        yield f"no difference in the input, the result or the {format_count(len(difference.steps), 'step')}"
        return
    changes = [line for change in difference.changes for line in _format_change(change, full)]
    parts = [changes or ["the same input and result"]]
    if (index := difference.first_different_message) is not None:
        parts.append(
            list(_format_messages(difference.a.timeline.messages, difference.b.timeline.messages, index, full))
        )
    if full or index is None:
        parts.append(list(_format_steps(difference.steps, full)))
    for part in parts:
        yield ""
        yield from part if full else part[:_MAX_LINES]
        if not full and part[_MAX_LINES:]:
            yield f"… and {format_count(len(part) - _MAX_LINES, 'more line')}: --full shows them"


def _format_title(run: ComparedRun) -> str:
    labels = {"recording": f"the pin `{run.scenario}`, run", "regen": f"regeneration of `{run.scenario}`,"}
    version = f"version {run.version[:VERSION_DIGITS]}" if run.version else "no version"
    return f"{labels.get(run.mode, f'{run.mode} run')} {run.run} ({run.program}, {version}): {run.status}"


def _format_change(change: Change, full: bool) -> Iterator[str]:
    old, new = ("absent" if value is UNSET else format_json(value, None) for value in (change.a, change.b))
    if len(old) + len(new) <= _WIDTH - len(change.path):
        yield f"{change.path}: {old} -> {new}"
    else:
        yield f"{change.path}:"
        yield f"-   {old if full else _truncate_around_difference(old, new)}"
        yield f"+   {new if full else _truncate_around_difference(new, old)}"


def _truncate_around_difference(text: str, other: str) -> str:
    """Truncate `text` to `_WIDTH`, keeping the first position where it differs from `other` visible."""
    prefix_length = count_common_prefix(text, other)
    if len(text) > _WIDTH and prefix_length > _WIDTH * 2 // 3:
        text = f"{text[:30]}…{text[prefix_length - 30 :]}"
    return truncate_text(text, _WIDTH)


def _format_messages(old: list[Message], new: list[Message], first_index: int, full: bool) -> Iterator[str]:
    def iter_lines(sign: str, messages: list[Message], others: list[Message]) -> Iterator[str]:
        for index, message in enumerate(messages):
            content, other = message.content, "".join(other.content for other in others[index : index + 1])
            if not full:
                content = _truncate_around_difference(escape_text(content), escape_text(other))
            yield from (f"{sign} {line}" for line in format_message(message, content, full=full))

    def iter_common_lines(messages: list[Message], head: int, tail: int) -> Iterator[str]:
        hidden_count = 0 if full else len(messages) - head - tail
        if hidden_count > 1:
            yield from iter_lines(" ", messages[:head], [])
            yield f"  … {hidden_count:,} identical messages"
            messages = messages[head + hidden_count :]
        yield from iter_lines(" ", messages, [])

    yield from iter_common_lines(new[:first_index], 0, _CONTEXT)
    yield f"── the conversations part at message {first_index + 1:,} ──"
    old, new = old[first_index:], new[first_index:]
    matcher = SequenceMatcher(None, [*map(get_message_key, old)], [*map(get_message_key, new)])
    for tag, a_from, a_to, b_from, b_to in matcher.get_opcodes():
        if tag == "equal":
            yield from iter_common_lines(new[b_from:b_to], _CONTEXT, _CONTEXT)
        else:
            yield from iter_lines("-", old[a_from:a_to], new[b_from:b_to])
            yield from iter_lines("+", new[b_from:b_to], old[a_from:a_to])


def _format_steps(steps: list[AlignedStep], full: bool) -> Iterator[str]:
    blocks = [(same, list(group)) for same, group in groupby(steps, lambda aligned: aligned.side == "both")]
    for number, (same, block) in enumerate(blocks):
        texts = {side: [_format_step(aligned.step) for aligned in block if aligned.side == side] for side in _SIGNS}
        lines = [
            f"{_SIGNS[side]} "
            + (text if full else _truncate_around_difference(text, "".join(texts[other][index : index + 1])))
            for side, other in (("both", "a"), ("a", "b"), ("b", "a"))
            for index, text in enumerate(texts[side])
        ]
        head, tail = _CONTEXT * (number > 0), _CONTEXT * (number < len(blocks) - 1)
        if same and not full and (hidden := len(lines) - head - tail) > 1:
            lines[head : head + hidden] = [f"  … {hidden:,} identical steps"]
        yield from lines


def _format_step(step: Step) -> str:
    indent = "    " * step.depth + "  " * (step.kind not in ("rule", "end"))
    if step.kind == "effect":
        remarks = [remark for remark in (step.status, step.world) if remark not in ("", "completed")]
        return indent + step.text + f" -> {step.value}" * bool(step.value) + "".join(f" ({r})" for r in remarks)
    return f"{indent}{'' if step.kind == 'end' else f'{step.kind} '}{step.text} {step.value}".rstrip()
