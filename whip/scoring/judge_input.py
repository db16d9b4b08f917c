"""The data about a run that a judge receives."""

from msgspec import Struct

from whip.history import events as ev
from whip.history.conversation import Conversation, build_conversation
from whip.history.run_state import Effect, RunState, get_failure
from whip.history.run_tree import RunTree
from whip.program.spec import WorkflowSpec
from whip.schema.types import Json
from whip.scoring.readings import Reading

NO_RESULT = Reading("failed", reason="the run gave no result")


class JudgeInput(Struct):
    run_tree: RunTree
    expected: Json = None
    pin_name: str | None = None
    """The pin's name, or None for a live run."""
    as_recorded: bool = True
    """Whether the output equals the recorded output. Computed only if there is a `labels` judge."""
    no_result: Reading = NO_RESULT
    """The reading to return if the judge needs a result and the run has none."""
    is_stuck: bool = False
    """Whether the run can never end although the recorded run ended."""
    _conversation: Conversation | None = None

    @property
    def conversation(self) -> Conversation:
        self._conversation = self._conversation or build_conversation(self.run_tree)
        return self._conversation

    @property
    def status(self) -> str:
        return get_case_status(self.run_tree.state)

    @property
    def failure(self) -> str | None:
        """The reason that the run failed, was cancelled or is stuck; otherwise None."""
        if self.is_stuck:
            return "the run is stuck: no rule is ready, and it awaits nothing"
        end = self.run_tree.state.end
        if isinstance(end, ev.RunFailed):
            return f"the run failed: {end.reason}"
        return "the run was cancelled" if isinstance(end, ev.RunCancelled) else None

    @property
    def crashed(self) -> bool:
        """Whether the run failed for a reason other than a `fail` statement."""
        end = self.run_tree.state.end
        return isinstance(end, ev.RunFailed) and end.kind != "fail"

    def build_variables(self, inputs: dict[str, Json]) -> dict[str, Json]:
        """Return the fields of the judge's record that are cheap to build: all but `facts` and `effects`."""
        state = self.run_tree.state
        return {
            "scenario": self.pin_name,
            "status": self.status,
            "input": state.start.input,
            "result": state.result,
            "expected": self.expected,
            "inputs": inputs,
        }

    def build_record(self, inputs: dict[str, Json]) -> dict[str, Json]:
        effects = [_describe_effect(effect, self.run_tree.state) for effect in self.run_tree.iter_effects()]
        return self.build_variables(inputs) | {"facts": self.run_tree.list_facts(), "effects": effects}


def get_case_status(state: RunState) -> str:
    return "waiting" if state.status == "running" else state.status


def is_unfinished(state: RunState, workflow: WorkflowSpec) -> bool:
    """Return whether the run is still waiting for an effect or a signal, and so cannot be judged yet.

    Return False for a `service` workflow, which never ends.
    """
    return not state.end and not workflow.service and bool(state.pending or workflow.signals)


def has_same_output(first: RunTree, second: RunTree) -> bool:
    """Compare two runs by result or, if not completed, by status, facts and outward requests."""

    def get_output(run_tree: RunTree) -> object:
        state = run_tree.state
        if state.status == "completed":
            return state.result
        requests = sorted(repr(effect.request) for effect in run_tree.iter_effects() if effect.outward)
        return state.status, sorted(state.facts), requests

    return get_output(first) == get_output(second)


def _describe_effect(effect: Effect, state: RunState) -> dict[str, Json]:
    request = effect.request
    failure = None if effect.status in ("completed", "pending") else get_failure(effect)
    return {
        "id": effect.id,
        "kind": request.kind,
        "target": request.target,
        "args": request.args,
        "prompt": request.prompt or None,
        "status": effect.status,
        "outward": effect.outward,
        "held": state.is_held(effect),
        "value": effect.outcome.value if effect.outcome else None,
        "failure": failure and {"kind": failure.kind, "reason": failure.reason},
    }
