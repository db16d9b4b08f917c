"""The pin model. A pin contains a run's complete recording, so using it needs no store."""

import re
from collections.abc import Iterator
from functools import cached_property
from hashlib import sha256
from typing import Literal

from msgspec import Struct, structs

from whip.errors import WhipError
from whip.history.effects import PERFORMED_KINDS, EffectRequest
from whip.history.events import Commit, RunStarted
from whip.history.ids import derive_child_run_id, encode_canonical
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.program.spec import Bar
from whip.schema.types import Json

FORMAT = 2
_COMMITS_PER_PART = 8

type SelectionMethod = Literal["hand", "all", "sample", "failing", "dataset", "trace"]


class RecordedLog(Struct, frozen=True, omit_defaults=True):
    commits: list[Commit]
    children: dict[str, RecordedLog] = {}
    """The logs of child runs, by the id of the invoking effect."""

    def iter_commits(self) -> Iterator[Commit]:
        """Yield the commits of this run and of its descendants."""
        yield from self.commits
        for child in self.children.values():
            yield from child.iter_commits()


class RecordingSummary(Struct, frozen=True):
    """The metadata of a recording, without its events."""

    run: str
    workflow: str
    program: str
    """The path of the run's program, relative to the project."""
    version: str | None
    input_hash: str
    chosen: SelectionMethod
    """How the run was selected, which determines what a certificate over it can claim."""
    mark: str | None
    cut_seq: int
    """The sequence number of the prefix's last event; 0 if the pin has no mark."""


class Redaction(Struct, frozen=True):
    """Lists the surrogates (fake values derived from a secret key) that replace personal data in a recording."""

    key_id: str
    surrogates: tuple[str, ...]
    """Each surrogate, as `compact_text` returns it."""

    def contains_surrogate(self, request: EffectRequest) -> bool:
        """Return whether `request` is a tool call or a command that has a surrogate in its arguments."""
        if request.kind not in ("tool.call", "exec.command"):
            return False
        text = compact_text(encode_canonical(request.args).decode().replace("%40", ""))
        return any(surrogate in text for surrogate in self.surrogates)


def compact_text(text: str) -> str:
    """Return the letters and digits of `text` in lower case, which are the same for all spellings of a value."""
    return re.sub(r"\\[nrt]|[\W_]", "", text).lower()


class Recording(RecordingSummary, frozen=True, omit_defaults=True):
    """The part of a pin that the checksum covers."""

    used: dict[str, str]
    """The hash of each rule, tool, model and table that the prefix used."""
    log: RecordedLog
    executors: dict[str, str] = {}
    """The hash of each tool, command and model that the whole run used. Empty in format 1."""
    redaction: Redaction | None = None

    @property
    def input(self) -> dict[str, Json]:
        started = self.log.commits[0].events[0]
        return started.input if isinstance(started, RunStarted) else {}


class Definitions(Struct, frozen=True):
    """The judges, bars and outward tools in effect when a pin was made, so that the gate can report changes to them.

    The pin's checksum does not cover these fields.
    """

    judges: dict[str, str] = {}
    """The hash of each gauge's judge when the run was pinned."""
    bars: dict[str, Bar] = {}
    outward: dict[str, str] = {}
    """The hash of each outward tool and command when the run started."""
    judge_files: dict[str, dict[str, str]] = {}
    """By gauge, the hash of each data file that its judge's code names."""
    outward_files: dict[str, dict[str, str]] = {}
    """The same by outward tool or command."""


class PinHeader(Struct, frozen=True):
    name: str
    checksum: str
    recorded: RecordingSummary
    expected: Json = None
    critical: bool = False
    sealed: bool = False
    tags: tuple[str, ...] = ()
    input_key: str = ""
    """Equal for pins that count as one distinct input. `PinRepository` derives it from the recording."""
    definitions: Definitions | None = None
    """None in format 1."""


class RecordedEffect(Struct, frozen=True, gc=False):
    """A recorded model call, tool call, command or emitted signal, with its outcome."""

    index: int
    workflow: str
    effect: Effect
    top_level: Effect
    """The top-level effect of the pinned run that is, or contains, `effect`."""


def compute_checksum(recording: Recording) -> str:
    """Hash the canonical encoding of `recording`, so that reformatting a pin file keeps its checksum."""
    head, tail = encode_canonical(structs.replace(recording, log=RecordedLog([]))).split(b'"log":{"commits":[]}', 1)
    digest = sha256(head + b'"log":')
    for text in _iter_canonical_log(recording.log):
        digest.update(text)
    digest.update(tail)
    return digest.hexdigest()[:32]


def _iter_canonical_log(log: RecordedLog) -> Iterator[bytes]:
    """Yield `encode_canonical(log)` in parts. Events share values, so the whole text can be far larger than `log`."""
    yield b'{"commits":['
    for start in range(0, len(log.commits), _COMMITS_PER_PART):
        yield b"," * bool(start) + encode_canonical(log.commits[start : start + _COMMITS_PER_PART])[1:-1]
    yield b"]"
    for index, key in enumerate(sorted(log.children)):
        yield (b"," if index else b',"children":{') + encode_canonical(key) + b":"
        yield from _iter_canonical_log(log.children[key])
    yield b"}}" if log.children else b"}"


class Pin:
    def __init__(self, header: PinHeader, recording: Recording) -> None:
        self.header = header
        self.name = header.name
        self.recording = recording
        self.cut_seq = recording.cut_seq

    @property
    def prefix(self) -> RunState:
        """The state at the cut. `fork` it before changing it."""
        return self._folded[0]

    @property
    def trace(self) -> RunTree:
        """The complete recorded run tree."""
        return self._folded[1]

    @cached_property
    def _folded(self) -> tuple[RunState, RunTree]:
        try:
            return fold_log(self.recording.run, self.recording.log, self.cut_seq)
        except (LookupError, AttributeError) as error:
            raise WhipError(f"the pin `{self.name}` is damaged: its events are inconsistent ({error})") from None

    @cached_property
    def recorded_effects(self) -> list[RecordedEffect]:
        """The performed effects of the run tree, in request order."""
        state = self.trace.state
        entries = [
            (state.start.workflow, effect, get_top_level_effect(effect, state)) for effect in state.effects.values()
        ]
        for key, child in self.trace.children.items():
            top = get_top_level_effect(state.effects[key], state)
            entries += [(m.state.start.workflow, e, top) for m in child.list_runs() for e in m.state.effects.values()]
        if self.trace.children:
            entries.sort(key=lambda entry: entry[1].requested_at)
        performed = [entry for entry in entries if entry[1].request.kind in PERFORMED_KINDS]
        return [RecordedEffect(index, *entry) for index, entry in enumerate(performed)]

    def is_in_prefix(self, recorded: RecordedEffect) -> bool:
        """Return whether `recorded`, or the top-level effect that it is part of, was requested before the cut."""
        return recorded.top_level.requested_seq <= self.cut_seq

    def list_repeatable_prefix_indexes(self) -> frozenset[int]:
        """Return the indexes of the prefix's repeatable effects that have an outcome."""
        prefix = filter(self.is_in_prefix, self.recorded_effects)
        return frozenset(
            recorded.index for recorded in prefix if recorded.effect.outcome and not recorded.effect.outward
        )


def get_top_level_effect(effect: Effect, state: RunState) -> Effect:
    while effect.parent_id:
        effect = state.effects[effect.parent_id]
    return effect


def fold_log(run: str, log: RecordedLog, cut_seq: int = 0) -> tuple[RunState, RunTree]:
    """Fold `log` in one pass and return the state at `cut_seq` and the complete run tree."""
    state = RunState()
    prefix = None if cut_seq else RunState()
    for commit in log.commits:
        state.apply_commit(commit)
        if state.seq == cut_seq:
            prefix = state.fork()
    if prefix is None:
        raise LookupError(f"no commit ends at {cut_seq}")
    children = {key: fold_log(derive_child_run_id(run, key), child)[1] for key, child in log.children.items()}
    return prefix, RunTree(run, state, children)
