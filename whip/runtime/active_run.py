"""The in-memory state of one run while a driver executes it."""

from collections.abc import Callable, Iterator

from whip.history import events as ev
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.program.recorder import EventRecorder
from whip.runtime.compiled_program import CompiledProgram


class ActiveRun:
    __slots__ = ("children", "executor", "id", "parent", "policy", "postponed", "recorder", "state", "unsaved")

    def __init__(
        self,
        run_id: str,
        program: CompiledProgram,
        workflow: str,
        state: RunState,
        parent: tuple[str, str] | None,
        wake_driver: Callable[[], None],
    ) -> None:
        self.id = run_id
        self.state = state
        self.policy = program.get_workflow(workflow)
        self.recorder = EventRecorder(self.policy, state, wake_driver)
        self.executor = self.recorder.listener = program.program.create_executor(self.recorder)
        self.parent = parent
        """The ids of the parent run and of its effect that invoked this run."""
        self.children: dict[str, ActiveRun] = {}
        self.unsaved: list[ev.Commit] = []
        self.postponed: list[tuple[Effect, bool]] = []
        """Effects to start when the executor has caught up with the log, each with whether it may have started."""

    @property
    def workflow(self) -> str:
        return self.policy.spec.name

    def build_tree(self) -> RunTree:
        return RunTree(self.id, self.state, {effect: child.build_tree() for effect, child in self.children.items()})

    def walk_effect(self, effect: Effect) -> Iterator[tuple[ActiveRun, Effect]]:
        """Yield (run, effect) for `effect` and, recursively, for its parts and its child run's effects."""
        yield self, effect
        for part in effect.parts.effects if effect.parts else ():
            yield from self.walk_effect(part)
        if child := self.children.get(effect.id):
            for inner in child.state.effects.values():
                if inner.parent_id is None:
                    yield from child.walk_effect(inner)
