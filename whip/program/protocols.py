"""The two protocols that a front end implements: a program, and an executor for one of its runs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

from msgspec import Struct

from whip.history import events as ev
from whip.history.effects import EffectRequest
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.program.diagnostics import Diagnostic
from whip.program.recorder import CommitListener, EventRecorder
from whip.program.spec import WorkflowSpec
from whip.schema.types import Json, Type

type Activity = Literal["idle", "running", "busy"]
"""What an executor's own code is doing, apart from the driver.

idle     Nothing, until an outcome, a timer or a signal arrives.
running  It is about to finish a step. The driver waits, so that the step's events follow its outcome directly.
busy     It may take long. The driver goes on, but neither suspends the run nor advances a virtual clock.
"""


class WorkflowExecutor(CommitListener, Protocol):
    """Decides what one run does next, and commits it through its `EventRecorder`."""

    @property
    def activity(self) -> Activity:
        """The executor's activity as of the last `step`. If not "idle", a change calls `recorder.wake_driver`."""

    @property
    def is_replaying(self) -> bool:
        """Whether the executor is still replaying the run's log, during which the driver starts none of its effects."""

    def start(self, started: ev.RunStarted, now: int, facts: Iterable[tuple[str, Json]] = ()) -> None:
        """Make the run's first commit, which begins with `started` and has any initial `facts`."""

    def step(self, now: int) -> bool:
        """Do the next piece of work, and return False if there is none. A `WhipError` stalls the run."""

    def get_local_effect(self, effect_id: str) -> Any:
        """Return the in-process `LocalEffect` that executes `effect_id`, or None if its request suffices."""

    def close(self) -> None:
        """Release resources. The driver has stopped, or is about to reload the run."""


class RecordedPrefix(Struct, frozen=True):
    """The part of a pin before its cut, which `WorkflowProgram.check_prefix` compares with a candidate program."""

    workflow: str
    mark: str | None
    commits: Sequence[ev.Commit]  # All of the recording, including those after the cut.
    state: RunState  # At the cut. It must not be changed.
    children: Sequence[RunTree]  # The child runs that the prefix invoked.
    used_components: Collection[str]  # The manifest keys that the prefix used.
    changed_components: frozenset[str]  # Those of them whose hashes differ in the candidate.


class PrefixCheck(Struct, frozen=True):
    edits: tuple[str, ...] = ()
    """Differences in the front end's own code that starting from the cut would not exercise."""
    incompatibility: str | None = None
    """Why the candidate cannot start from the cut at all."""


class WorkflowProgram(Protocol):
    """The interface to a program's workflows, written in Python or as rules. It excludes tool code and models."""

    @property
    def digest(self) -> str:
        """A hash of all of the program's own text that decides what a run does."""

    @property
    def workflows(self) -> Mapping[str, WorkflowSpec]: ...

    @property
    def warnings(self) -> Sequence[Diagnostic]:
        """What static checks found. A program with errors is not loaded."""

    @property
    def long_literals(self) -> Sequence[str]:
        """Long strings that many requests contain, which the store keeps once."""

    @property
    def is_reexecuted(self) -> bool:
        """Whether restoring a run from its log executes the program's code again."""

    def get_root(self, name: str | None = None) -> WorkflowSpec:
        """Return the workflow `name`, by default the only one that no other invokes."""

    def check_input(self, workflow: str, inputs: dict[str, Json]) -> None:
        """Raise `InvalidValueError` if `workflow` rejects `inputs`, which already have its declared types."""

    def check_recording(self, tree: RunTree) -> str | None:
        """Return how re-executing the run `tree`, which this program made, differs from it, or None."""

    def count_model_call_sites(self, workflow: str) -> int: ...

    def hash_components(self, workflow: str) -> Iterable[tuple[str, str]]:
        """Yield (component key, hash) for the parts of `workflow` that its language defines, such as rules.

        The runtime adds the hashes of tools, commands and models.
        """

    def list_used_components(self, state: RunState, effects: Sequence[Effect]) -> Iterable[str]:
        """Yield the keys from `hash_components` that a run used to reach `state` and to request `effects`."""

    def check_prefix(self, workflow: str, prefix: RecordedPrefix) -> PrefixCheck:
        """Return how `workflow` differs from the program that recorded `prefix`.

        An empty result asserts that this program would have produced the prefix, so that evidence from the cut holds
        for the whole program. The runtime never infers that from component hashes, which only a front end can
        interpret: it asks for every pin, and compares only tools, commands and models itself.
        """

    def get_result_type(self, workflow: str, request: EffectRequest) -> Type | None:
        """Return the type that the outcome of `request` must have, or None if it is not checked."""

    def uses_result(self, workflow: str, effect: Effect) -> bool:
        """Return whether the program may read the result of `effect`, so that holding it needs a substitute."""

    def find_failed_assertions(self, workflow: str, state: RunState) -> list[str]: ...

    def create_executor(self, recorder: EventRecorder) -> WorkflowExecutor:
        """Return an executor that continues the run of `recorder` from its current state."""
