"""Applies the judges of `whip.judges` to a run."""

from functools import partial

import msgspec

from whip.config.redaction import redact_text
from whip.effects.budget import Budget
from whip.effects.dispatcher import Dispatcher
from whip.judges.arguments import MissingValueError, iter_label_paths, resolve_labels
from whip.judges.library import LibraryJudge
from whip.loader.dependencies.file_hashes import compute_hash
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.schema.types import Json
from whip.scoring.judge_input import JudgeInput
from whip.scoring.judge_record import LazyRecord, build_conversation_fields
from whip.scoring.judges.base import Judge, ModelJudge, convert_outcome
from whip.scoring.readings import Reading, parse_answer
from whip.scoring.rubric import RUBRIC_PROMPT, VERDICT_TYPE, build_rubric_request


class CheckJudge(Judge):
    """A judge of `whip.judges`. It runs none of the user's code, and its identity is its name and its arguments."""

    reads_name = False

    def __init__(self, declared: spec.CheckJudge, loaded: LoadedProgram) -> None:
        self._judge = LibraryJudge(declared.check, msgspec.json.decode(declared.arguments))
        self._loaded = loaded
        self.identity = declared.check, declared.arguments
        self.reads_label = any(True for _ in iter_label_paths(self._judge.arguments))

    def get_skip_reason(self, pin_name: str | None, expected: Json) -> str | None:
        try:
            resolve_labels(self._judge.arguments, expected)
        except MissingValueError as error:
            return f"it has no `{error}`"
        return None

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        if self._judge.arguments.get("of", "").startswith("result") and judge_input.status != "completed":
            return judge_input.no_result
        load_conversation = partial(build_conversation_fields, judge_input, self._loaded)
        record = LazyRecord(judge_input.build_variables(inputs), load_conversation)
        return await self._evaluate_record(judge_input.run_tree.run, record, budget)

    async def _evaluate_record(self, run: str, record: LazyRecord, budget: Budget | None) -> Reading:
        reading = parse_answer(self._judge(record))
        return msgspec.structs.replace(reading, reason=redact_text(reading.reason, self._loaded.settings))


class RubricJudge(CheckJudge, ModelJudge):
    def __init__(self, declared: spec.RubricJudge, loaded: LoadedProgram, dispatcher: Dispatcher) -> None:
        super().__init__(declared, loaded)
        self.model, self._dispatcher = loaded.get_judge_model(self._judge.arguments["model"]), dispatcher
        self.identity = (self.identity, compute_hash(RUBRIC_PROMPT), self.model.compute_digest())

    async def _evaluate_record(self, run: str, record: LazyRecord, budget: Budget | None) -> Reading:
        try:
            request = build_rubric_request(record, **self._judge.resolve_arguments(record["expected"]))
        except MissingValueError as error:
            return Reading("scored", False, reason=f"`{error}` is absent or empty")
        return convert_outcome(await self._call_model(run, request, VERDICT_TYPE, budget))
