"""Builds the data of the `run` component, which shows a run or a pin's recording."""

from typing import Any

from whip.history.conversation import Message, build_conversation
from whip.history.run_tree import RunTree
from whip.report.timeline import Timeline


def build_run_data(tree: RunTree, timeline: Timeline) -> dict[str, Any]:
    return {
        "input": timeline.input,
        "result": timeline.result,
        "entries": _insert_marks(tree, build_conversation(tree).messages),
        "steps": timeline.steps,
        "cut": timeline.cut,
    }


def _insert_marks(tree: RunTree, messages: list[Message]) -> list[Message | str]:
    """Return `messages` with the name of each mark after the last message of an effect that precedes that mark."""
    effects, marks = tree.state.effects, list(tree.state.marks)
    entries: list[Message | str] = []
    for message in reversed(messages):
        effect = effects.get(message.effect) if message.depth == 0 else None
        while effect and marks and marks[-1].cut_seq >= effect.requested_seq:
            entries.append(marks.pop().name)
        entries.append(message)
    return [mark.name for mark in marks] + entries[::-1] if messages else []
