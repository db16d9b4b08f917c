"""The interface of a judge. A failure inside one produces an error reading, never a score."""

from abc import ABC, abstractmethod

import msgspec

from whip.config.models import ModelSettings
from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.dispatcher import Dispatcher
from whip.errors import WhipError
from whip.history.effects import EffectRequest, Outcome
from whip.schema.types import Json, Type
from whip.schema.validation import get_validator
from whip.scoring.judge_input import JudgeInput
from whip.scoring.readings import Reading, build_error_reading, parse_answer


class Judge(ABC):
    identity: object
    """A value that changes whenever the judge's answers can, except through files that it reads at run time."""
    is_pure = False
    """Whether its reading depends on the run alone, and so can be recomputed at no cost."""
    reads_label = True
    reads_name = True

    def get_skip_reason(self, pin_name: str | None, expected: Json) -> str | None:
        """Return why the judge does not apply to this pin, or None. The answer must not depend on the run."""
        return None

    @abstractmethod
    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        """Return the reading for `judge_input`, given the values of the gauge's `inputs`. May raise `WhipError`."""


def format_error(error: WhipError) -> str:
    return f"{error.message} ({error.hint})" if error.hint else error.message


class BrokenJudge(Judge):
    """Replaces a judge that failed to load, so that live runs and the other gauges continue."""

    def __init__(self, reason: str) -> None:
        self.reason = self.identity = reason

    async def evaluate_run(self, judge_input: JudgeInput, inputs: dict[str, Json], budget: Budget | None) -> Reading:
        return build_error_reading(self.reason)


class RefusedJudge(BrokenJudge):
    """Replaces a judge whose code is unapproved. It keeps the judge's `identity`, so stored readings still match."""

    def __init__(self, reason: str, identity: object) -> None:
        super().__init__(reason)
        self.identity = identity


class ModelJudge(Judge):
    """A judge that calls `model`. Its readings cost money, and a certificate that rests on them needs an audit."""

    model: ModelSettings
    _dispatcher: Dispatcher

    async def _call_model(self, run: str, request: EffectRequest, returns: Type, budget: Budget | None) -> Outcome:
        outcome = await self._dispatcher.models.call_model(self.model, Call(run, run, request, returns), budget=budget)
        return (
            outcome
            if outcome.failure
            else msgspec.structs.replace(outcome, value=get_validator(returns)(outcome.value))
        )


def convert_outcome(outcome: Outcome) -> Reading:
    reading = (
        build_error_reading(f"the judge failed: {outcome.failure.reason}")
        if outcome.failure
        else parse_answer(outcome.value)
    )
    return msgspec.structs.replace(reading, reads=outcome.reads, fixture=bool(outcome.usage and outcome.usage.fixture))
