"""The judges that are written in the rule language: an expression or a prompt."""

from contextlib import suppress

import msgspec

from whip.effects.budget import Budget
from whip.effects.dispatcher import Dispatcher
from whip.language import ir
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.rule_engine.compiler import compile_model_call
from whip.rule_engine.expressions import EvaluationScope, compile_expr
from whip.schema.digest import compute_digest
from whip.schema.types import Json
from whip.scoring.expression_dependencies import ExpressionDependencies
from whip.scoring.judge_input import JudgeInput
from whip.scoring.judges.base import Judge, ModelJudge, convert_outcome
from whip.scoring.label_comparisons import LabelComparisons
from whip.scoring.readings import Reading, encode_text, parse_answer


class ExprJudge(Judge):
    is_pure = True

    def __init__(self, declared: ir.ExprJudge, loaded: LoadedProgram) -> None:
        self.identity = compute_digest(declared)
        self._dependencies = ExpressionDependencies(declared.expr, loaded)
        self.reads_label, self.reads_name = self._dependencies.reads_label, self._dependencies.reads_name
        self._evaluate = compile_expr(declared.expr)
        self._label_comparisons = LabelComparisons(declared.expr)

    def get_skip_reason(self, pin_name: str | None, expected: Json) -> str | None:
        return self._dependencies.find_missing_label(expected)

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        if self._dependencies.reads_result and judge_input.status != "completed":
            return judge_input.no_result
        scope = EvaluationScope(judge_input.run_tree.state, self._dependencies.build_variables(judge_input, inputs))
        self._label_comparisons.check_types(scope)
        return parse_answer(self._evaluate(scope))


class PromptJudge(ModelJudge):
    def __init__(self, declared: ir.ModelJudge, loaded: LoadedProgram, dispatcher: Dispatcher) -> None:
        call = declared.call
        self.model = loaded.get_judge_model(call.provider)
        self.identity = (compute_digest(declared), self.model.compute_digest())
        # A function's prompt reads only its parameters, which may have any name.
        self._dependencies = ExpressionDependencies(call.args or call.prompt, loaded)
        self._is_prompt = call.name == "prompt"
        self._needs_record = (
            self._is_prompt and self._dependencies.reads_nothing
        )  # Otherwise the model never sees the run.
        if not self._needs_record:
            self.reads_label, self.reads_name = self._dependencies.reads_label, self._dependencies.reads_name
        self._dispatcher, self._returns, self._build_request = dispatcher, call.returns, compile_model_call(call)

    def get_skip_reason(self, pin_name: str | None, expected: Json) -> str | None:
        return self._dependencies.find_missing_label(expected)

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        if self._dependencies.reads_result and judge_input.status != "completed":
            return judge_input.no_result
        request, run = (
            self._build_request(
                EvaluationScope(judge_input.run_tree.state, self._dependencies.build_variables(judge_input, inputs))
            ),
            judge_input.run_tree.run,
        )
        if self._needs_record:
            prompt = f"{request.prompt}\n\nThe run to judge, as JSON:\n{encode_text(judge_input.build_record(inputs))}"
            request = msgspec.structs.replace(request, prompt=prompt)
        outcome = await self._call_model(run, request, self._returns, budget)
        if self._is_prompt and outcome.failure and outcome.failure.kind == "invalid_output":
            with suppress(msgspec.DecodeError, RecursionError):  # Accept every answer format that other judges may use.
                return parse_answer(msgspec.json.decode(outcome.failure.raw or ""))
        return convert_outcome(outcome)


def create_expression_judge(declared: spec.JudgeSpec, loaded: LoadedProgram, dispatcher: Dispatcher) -> Judge:
    match declared:
        case ir.ExprJudge():
            return ExprJudge(declared, loaded)
        case ir.ModelJudge():
            return PromptJudge(declared, loaded, dispatcher)
    raise TypeError(f"unknown kind of judge: {declared.kind!r}")
