"""A Python module's workflows as a `WorkflowProgram`, either imported or known only from stored declarations."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from whip.errors import WhipError, suggest_name
from whip.history.effects import EffectRequest
from whip.history.run_state import Effect, RunState
from whip.history.run_tree import RunTree
from whip.program.components import format_component_key
from whip.program.diagnostics import Diagnostic
from whip.program.protocols import PrefixCheck, RecordedPrefix
from whip.program.recorder import EventRecorder
from whip.program.spec import WorkflowSpec
from whip.python_workflow.execution import FunctionExecution, find_divergence
from whip.python_workflow.executor import PythonExecutor
from whip.python_workflow.functions import WorkflowFunction
from whip.schema.types import Json

type StartFunction = Callable[[RunState, Callable[[], None]], FunctionExecution]

_BODY_COMPONENT = "function"


class PythonProgram:
    """The `WorkflowProgram` of a Python module. `functions` and `starters` are filled in when it is imported."""

    long_literals = ()
    is_reexecuted = True

    def __init__(self, path: str, digest: str, workflows: Mapping[str, WorkflowSpec], root: str) -> None:
        self.digest = digest
        self.workflows = workflows
        self.functions: dict[str, WorkflowFunction] = {}
        self.starters: dict[str, StartFunction] = {}
        self.nested_tools: dict[str, dict[str, str]] = {}
        """By workflow and name, the hashes of the outward tools that are declared inside functions."""
        self.warnings: Sequence[Diagnostic] = ()
        self._path = path
        self._root = root

    def get_root(self, name: str | None = None) -> WorkflowSpec:
        if (name := name or self._root) not in self.workflows:
            raise WhipError(f"{self._path} has no workflow `{name}`", suggest_name(name, list(self.workflows)))
        return self.workflows[name]

    def check_input(self, workflow: str, inputs: dict[str, Json]) -> None:
        self.functions[workflow].decode_input(inputs)

    def count_model_call_sites(self, workflow: str) -> int:
        return 0

    def hash_components(self, workflow: str) -> Iterator[tuple[str, str]]:
        """Yield (component key, hash) for a constant that identifies Python pins, and for each nested tool."""
        yield format_component_key(_BODY_COMPONENT, workflow), "python"
        for name, digest in self.nested_tools.get(workflow, {}).items():
            yield format_component_key("tool", workflow, name), digest

    def list_used_components(self, state: RunState, effects: Sequence[Effect]) -> Iterator[str]:
        yield format_component_key(_BODY_COMPONENT, state.start.workflow)

    def check_prefix(self, workflow: str, prefix: RecordedPrefix) -> PrefixCheck:
        """Re-execute `workflow` against `prefix`, and report the first difference.

        Comparing code hashes would not suffice, because the code may read files or the environment.
        """
        if format_component_key(_BODY_COMPONENT, prefix.workflow) not in prefix.used_components:
            return PrefixCheck(incompatibility="the pin was recorded by a program in another language")
        runs = [(workflow, prefix.state)]
        runs += [(run.state.start.workflow, run.state) for child in prefix.children for run in child.list_runs()]
        difference = self._find_difference(runs)
        return PrefixCheck(incompatibility=difference and f"edited before the cut: {difference}")

    def check_recording(self, tree: RunTree) -> str | None:
        return self._find_difference([(run.state.start.workflow, run.state) for run in tree.list_runs()])

    def _find_difference(self, runs: list[tuple[str, RunState]]) -> str | None:
        for name, state in runs:
            if name not in self.starters:
                return f"there is no workflow `{name}`"
            if error := find_divergence(self.starters[name], state):
                return f"{error.message} ({error.hint})" if error.hint else error.message
        return None

    def get_result_type(self, workflow: str, request: EffectRequest) -> None:
        return None

    def uses_result(self, workflow: str, effect: Effect) -> bool:
        return bool(effect.request.shape)

    def find_failed_assertions(self, workflow: str, state: RunState) -> list[str]:
        return []

    def create_executor(self, recorder: EventRecorder) -> PythonExecutor:
        return PythonExecutor(self.starters.get(recorder.policy.spec.name, self._refuse_start), recorder)

    def _refuse_start(self, state: RunState, wake_driver: Callable[[], None]) -> FunctionExecution:
        raise WhipError(f"{self._path} has not been imported, so its workflows cannot run")
