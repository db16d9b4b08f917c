"""Helpers that compile in-memory programs and run them on the rule engine, without a store."""

import random
from pathlib import Path

from whip.config.settings import Limits
from whip.history import events as ev
from whip.history.effects import Failure, Outcome
from whip.history.run_state import RunState
from whip.language import ir
from whip.language.compiler import check_source
from whip.rule_engine.expressions import EvaluationError, EvaluationScope, compile_expr
from whip.rule_engine.program import RuleProgram
from whip.runtime.active_run import ActiveRun
from whip.runtime.compiled_program import CompiledProgram
from whip.schema import types as t
from whip.schema.validation import get_validator

VALID_DIRECTORY = Path(__file__).parent / "valid"
_LIMITS = Limits(commits=60, model_calls=20)
_SAMPLES = {
    "string": ["", "a", "urgent", "ü {{ x }}"],
    "int": [0, 1, 2, -3, 2**62],
    "float": [0.0, 0.5, -2.0, 1e300],
    "bool": [True, False],
    "time": ["2027-01-31T09:00:00Z", "9999-12-31T23:59:59+01:00"],
    "duration": ["0s", "30s", "900000d"],
    "null": [None],
    "any": [None, 1, "a", [], {"a": 1}],
}


def check_text(text, **files):
    def read_file(path):
        if path.removesuffix(".whip") not in files:
            raise FileNotFoundError(2, "No such file or directory")
        return files[path.removesuffix(".whip")]

    return check_source("main.whip", text, read_file)


def check_file(directory, name, text=None):
    def read_file(path):
        return (directory / path).read_text(encoding="utf-8")

    return check_source(name, read_file(name) if text is None else text, read_file)


def compile_text(text, **files):
    result = check_text(text, **files)
    assert not result.errors, "\n".join(error.render() for error in result.errors)
    return result.program


def get_codes(text, severity="error", **files):
    return [diagnostic.code for diagnostic in check_text(text, **files).diagnostics if diagnostic.severity == severity]


def sample_value(type, rng, depth=0):
    """Return a random value of `type`. Raise RecursionError if it has no finite value."""
    if depth > 12:
        raise RecursionError
    size = 0 if depth > 3 else rng.randrange(3)
    match type:
        case t.Scalar(name):
            return rng.choice(_SAMPLES[name])
        case t.Choice(values):
            return rng.choice(values)
        case t.OptionalType(inner):
            return sample_value(inner, rng, depth + 1) if size else None
        case t.ListType(item):
            return [sample_value(item, rng, depth + 1) for _ in range(size)]
        case t.MapType(item):
            return {key: sample_value(item, rng, depth + 1) for key in "ab"[:size]}
        case t.SumType():
            name = rng.choice(list(type.variants))
            return {"variant": name, **sample_value(type.variants[name], rng, depth + 1)}
    record = {name: sample_value(field.type, rng, depth + 1) for name, field in type.fields.items()}
    absent = [name for name, field in type.fields.items() if field.when and record[field.when[0]] != field.when[1]]
    return record | dict.fromkeys(absent)


def start_run(program, workflow, input, facts=()):
    compiled = CompiledProgram(RuleProgram(program), _LIMITS)
    run = ActiveRun("run", compiled, workflow.name, RunState(), None, lambda: None)
    inputs = {name: get_validator(workflow.inputs[name].type)(value) for name, value in input.items()}
    run.executor.start(ev.RunStarted("run", workflow.name, "edition", inputs), 0, facts)
    return run


def run_program(text, input=None, respond=lambda request: None, **files):
    """Run `text` until it ends or is idle, and return its state. `respond` returns an effect's value or `Failure`."""
    program = compile_text(text, **files)
    run = start_run(program, program.get_root(), input or {})
    while True:
        while run.executor.step(0):
            pass
        pending = _get_pending_effects(run)
        if run.state.end or not pending:
            return run.state
        response = respond(pending[0].request)
        run.recorder.record_outcome(
            pending[0], Outcome(failure=response) if isinstance(response, Failure) else Outcome(response), 0
        )


def _get_pending_effects(run):
    return [effect for effect in run.state.pending.values() if effect.request.kind not in ("each", "agent.tell")]


def run_at_random(program, workflow, seed):
    """Run `workflow` with random well-typed inputs and outcomes from `seed`, then evaluate its expression judges."""
    rng = random.Random(seed)

    def sample_valid_value(type):
        return None if type is None else get_validator(type)(sample_value(type, rng))

    try:
        input = {name: sample_valid_value(declared.type) for name, declared in workflow.inputs.items()}
        facts = [(name, sample_valid_value(type)) for name, type in workflow.facts.items() if rng.random() < 0.2]
    except RecursionError:
        return None
    run = start_run(program, workflow, input, facts)
    for now in range(30):
        while run.executor.step(now):
            pass
        run.recorder.drain_commits()
        if run.state.end or not (pending := _get_pending_effects(run)):
            break
        _settle_at_random(run, rng.choice(pending), rng, now)
    run.policy.find_failed_assertions(run.state)
    record = {"input": input, "result": run.state.result, "expected": sample_value(t.ANY, rng), "inputs": {}}
    for gauge in workflow.gauges.values():
        if isinstance(gauge.judge, ir.ExprJudge):
            try:
                compile_expr(gauge.judge.expr)(EvaluationScope(run.state, record))
            except EvaluationError:
                continue
    return run.state


def _settle_at_random(run, effect, rng, now):
    request, probability = effect.request, rng.random()
    if probability < 0.15:
        return run.recorder.record_outcome(effect, Outcome(failure=Failure("tool_error", "it broke")), now)
    if probability < 0.25:
        return run.recorder.record_timeout(effect, now)
    returns = run.policy.get_result_type(request) or run.policy.spec.signals.get(request.target)
    try:
        value = sample_value(returns or t.NULL, rng)
    except RecursionError:
        value = None
    if request.kind == "agent.step":
        value = {"content": "done", "calls": [], "value": value}
    elif request.kind == "exec.command" and returns is None:
        value = {"exit_code": 0, "stdout": "out"}
    return run.recorder.record_outcome(effect, Outcome(value), now)
