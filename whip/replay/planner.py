"""Chooses between prefix-replay and input-replay for a pin under a candidate program."""

from typing import Literal

from msgspec import Struct, field

from whip.loader.dependencies.keys import describe_key
from whip.pins.capture import list_prefix_children
from whip.pins.model import Pin, RecordedEffect
from whip.program.components import describe_component, format_component_key, get_request_component
from whip.program.protocols import RecordedPrefix
from whip.runtime.executable_program import ExecutableProgram

_EFFECT_COMPONENTS = ("tool ", "command ", "model ")


class ReplayPlan(Struct, frozen=True):
    mode: Literal["prefix-replay", "input-replay"]
    reason: str | None = None
    """The reason for input-replay."""
    unexercised: tuple[str, ...] = ()
    """Edits before the cut that prefix-replay skips. If there are any, the reading does not count toward a verdict."""
    reexecute: frozenset[int] = field(default=frozenset(), name="afresh")
    """Indexes of the prefix's repeatable effects that must be re-executed instead of replayed."""
    degraded: bool = False
    """True if prefix-replay was impossible, False if input-replay was chosen."""
    follow: int = 0
    """Repeatable effects after the cut are replayed too if their index is lower. Such a run never counts for a bar."""
    sample_id: str = ""
    """The sample of shared answers to use, if it is not the version's own. Such a run never counts for a bar."""

    def may_replay(self, pin: Pin, recorded: RecordedEffect) -> bool:
        """Return whether an equal request may reuse the outcome of the repeatable effect `recorded`."""
        return recorded.index not in self.reexecute if pin.is_in_prefix(recorded) else recorded.index < self.follow


_PREFIX_REPLAY = ReplayPlan("prefix-replay")


def plan_replay(
    pin: Pin, program: ExecutableProgram, *, from_start: bool, require_full_coverage: bool, reexecute: frozenset[int]
) -> ReplayPlan:
    if not pin.cut_seq:
        return ReplayPlan("input-replay", "the pin has no mark, so only its input is frozen")
    comparison = _PrefixComparison(pin, program)
    check = program.program.check_prefix(program.loaded.workflow.name, comparison.prefix)
    edits, incompatibility = tuple(dict.fromkeys((*check.edits, *comparison.list_edits()))), check.incompatibility
    if not (incompatibility or from_start or reexecute or (require_full_coverage and edits)):
        return ReplayPlan("prefix-replay", unexercised=edits) if edits else _PREFIX_REPLAY
    if incompatibility:
        reason = incompatibility
    elif from_start:
        reason = "replay from the input was requested"
    elif require_full_coverage and edits:
        reason = f"edited before the cut: {', '.join(edits)}"
    else:
        reason = "the other version re-executes part of the prefix, so this one does too"
    return ReplayPlan("input-replay", reason, (), reexecute | comparison.find_stale_effects(), bool(incompatibility))


class _PrefixComparison:
    """Compares the tools, commands, models and files that a pin's prefix used with those of a candidate."""

    def __init__(self, pin: Pin, program: ExecutableProgram) -> None:
        self._pin = pin
        self._program = program
        recording, used = pin.recording, pin.recording.used
        is_renamed = recording.workflow != program.loaded.workflow.name
        self._changed = frozenset(
            key
            for key, digest in used.items()
            if program.get_component_hash(self._rename_component(key) if is_renamed else key) != digest
        )
        children = list_prefix_children(pin.trace, pin.cut_seq)
        self.prefix = RecordedPrefix(
            recording.workflow, recording.mark, recording.log.commits, pin.prefix, children, used, self._changed
        )

    def _rename_component(self, key: str) -> str:
        """Return the component `key` (`KIND WORKFLOW.NAME`) with the root workflow renamed as in the candidate."""
        kind, _, qualified_name = key.partition(" ")
        workflow, _, local_name = qualified_name.partition(".")
        is_own = kind != "model" and workflow == self._pin.recording.workflow
        return format_component_key(kind, self._program.loaded.workflow.name, local_name) if is_own else key

    def list_edits(self) -> list[str]:
        """Describe the tools, commands, models and files that the prefix used and that differ in the candidate."""
        pin = self._pin
        keys = [key for key in sorted(self._changed) if key.startswith(_EFFECT_COMPONENTS)]
        effects = filter(pin.is_in_prefix, pin.recorded_effects) if pin.trace.reads else ()
        paths = sorted({path for recorded in effects for path in self._list_stale_reads(recorded)})
        return [describe_component(key, pin.recording.workflow) for key in keys] + list(map(describe_key, paths))

    def _list_stale_reads(self, recorded: RecordedEffect) -> list[str]:
        outcome = recorded.effect.outcome
        return self._program.loaded.find_changed_reads(outcome.reads) if outcome else []

    def find_stale_effects(self) -> frozenset[int]:
        """Return the indexes of the prefix's effects whose tool, model or input files have changed."""
        return frozenset(
            recorded.index
            for recorded in filter(self._pin.is_in_prefix, self._pin.recorded_effects)
            if get_request_component(recorded.workflow, recorded.effect.request) in self._changed
            or self._list_stale_reads(recorded)
        )
