"""A program of any front end, with the project's limits and its rule for which effects are outward."""

from collections.abc import Callable
from functools import partial

from whip.history.effects import PERFORMED_KINDS, EffectRequest
from whip.history.run_state import RunState
from whip.program.protocols import WorkflowProgram
from whip.program.recorder import LoopLimits
from whip.schema.types import Json, Type
from whip.schema.validation import get_validator


class BoundWorkflow:
    """The `WorkflowPolicy` of the workflow `name` in `program`, with the project's `limits` and `is_outward`."""

    def __init__(
        self, program: WorkflowProgram, name: str, limits: LoopLimits, is_outward: Callable[[str, str], bool]
    ) -> None:
        self.spec = program.workflows[name]
        self.limits = limits
        self._program = program
        self._is_outward = is_outward
        self._validators: dict[str, Callable[[Json], Json]] = {}

    def is_outward(self, request: EffectRequest) -> bool:
        return request.kind in PERFORMED_KINDS and self._is_outward(request.kind, request.target)

    def get_result_type(self, request: EffectRequest) -> Type | None:
        return self._program.get_result_type(self.spec.name, request)

    def validate_result(self, request: EffectRequest, value: Json) -> Json:
        if request.shape not in self._validators:
            returns = self.get_result_type(request)
            self._validators[request.shape] = get_validator(returns) if returns else lambda unchecked: unchecked
        return self._validators[request.shape](value)

    def find_failed_assertions(self, state: RunState) -> list[str]:
        return self._program.find_failed_assertions(self.spec.name, state)


class CompiledProgram:
    has_fast_start = False
    """Whether the first effect of the last run on an idle event loop finished before that loop had to wait."""

    def __init__(
        self,
        program: WorkflowProgram,
        limits: LoopLimits,
        is_outward: Callable[[str, str, str], bool] = lambda workflow, kind, target: False,
    ) -> None:
        """Wrap `program` with the project's run `limits` and its `is_outward(workflow, kind, target)` predicate.

        The predicate is not part of the program, so that a program cannot declare its own effects repeatable.
        """
        self.program = program
        self.workflows = program.workflows
        self._limits = limits
        self._is_outward = is_outward
        self._bound: dict[str, BoundWorkflow] = {}

    def get_workflow(self, name: str) -> BoundWorkflow:
        if name not in self._bound:
            self._bound[name] = BoundWorkflow(self.program, name, self._limits, partial(self._is_outward, name))
        return self._bound[name]
