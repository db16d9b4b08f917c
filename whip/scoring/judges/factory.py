"""Creates the judge that a gauge declares."""

from whip.effects.dispatcher import Dispatcher
from whip.errors import WhipError
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.scoring.judges.base import BrokenJudge, Judge, RefusedJudge, format_error
from whip.scoring.judges.code import ExecJudge, PythonJudge, identify_code_judge
from whip.scoring.judges.labels import LabelsJudge
from whip.scoring.judges.ready_made import CheckJudge, RubricJudge


def create_judge(gauge: spec.Gauge, loaded: LoadedProgram, dispatcher: Dispatcher) -> Judge:
    declared = gauge.judge
    try:
        match declared:
            case spec.RubricJudge():
                return RubricJudge(declared, loaded, dispatcher)
            case spec.CheckJudge():
                return CheckJudge(declared, loaded)
            case spec.PythonJudge() | spec.ExecJudge() if loaded.judge_refusal:
                reason = f"the judge of `{gauge.name}` was not run: {loaded.judge_refusal}"
                return RefusedJudge(reason, identify_code_judge(declared, loaded))
            case spec.PythonJudge():
                return PythonJudge(declared, loaded)
            case spec.ExecJudge():
                return ExecJudge(declared, loaded)
            case spec.LabelsJudge():
                return LabelsJudge(declared, gauge.location, loaded)
        from whip.scoring.judges.expressions import create_expression_judge  # It imports the rule language.

        return create_expression_judge(declared, loaded, dispatcher)
    except WhipError as error:
        return BrokenJudge(f"{gauge.location.file}:{gauge.location.line}: {format_error(error)}")
