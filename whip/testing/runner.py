"""Executes `test` blocks line by line on the production driver."""

from itertools import takewhile
from typing import cast

from whip.errors import WhipError
from whip.history import events as ev
from whip.language import tests as t
from whip.program.protocols import WorkflowProgram
from whip.program.recorder import LoopLimits
from whip.rule_engine.commit_builder import CommitBuilder
from whip.rule_engine.executor import RuleExecutor
from whip.rule_engine.program import RuleProgram
from whip.runtime.active_run import ActiveRun
from whip.runtime.clock import VirtualClock
from whip.runtime.compiled_program import CompiledProgram
from whip.runtime.driver import Driver
from whip.runtime.event_queue import Action
from whip.schema.types import Json
from whip.schema.validation import parse_time
from whip.testing.expectations import Expectation, check_expectation, describe_status, summarize_run
from whip.testing.results import BlockProblem, BlockResult, BlockStatus
from whip.testing.stubs import InvalidTestError, StubHandler

DEFAULT_START_TIME = "2026-01-01T00:00:00Z"
"""The default start time of a test. It is fixed so that tests are deterministic."""

_RUN_ID = "ins_test"
_LAST_ORDER = 1 << 63  # A test step runs after all other events scheduled for the same time.
_SETUP_STEPS = (t.GivenInput, t.GivenFact, t.GivenClock, t.Stub, t.Send)


async def run_tests(program: WorkflowProgram, limits: LoopLimits) -> list[BlockResult]:
    """Run the `test` blocks of `program`. Only the rule language has any."""
    compiled, tests = (
        CompiledProgram(program, limits),
        program.checked.tests if isinstance(program, RuleProgram) else (),
    )
    return [await run_test(test, compiled) for test in tests]


async def run_test(test: t.Test, program: CompiledProgram) -> BlockResult:
    if test.problems:
        check_problems = [
            BlockProblem(p.file, p.line, p.column, p.source.strip(), p.message, p.hint) for p in test.problems
        ]
        return _build_result(test, "invalid", check_problems)
    heading = t.Line(test.location, f'test "{test.name}"')
    if not any(isinstance(s, Expectation) or (isinstance(s, t.RunStep) and s.until != "idle") for s in test.steps):
        hint = "add a line such as `expect workflow completed`"
        return _build_result(test, "invalid", [_build_problem(heading, "it expects nothing, so it cannot fail", hint)])

    setup_steps = list(takewhile(lambda step: isinstance(step, _SETUP_STEPS), test.steps))
    execution, problems, line = _TestExecution(test, program), [], heading
    try:
        execution.start_run(setup_steps)
        for line in test.steps[len(setup_steps) :]:
            if mismatch := await execution.execute_step(line):
                problems.append(_build_problem(line, mismatch))
    except WhipError as error:
        error_line = (error.line if isinstance(error, InvalidTestError) else None) or line
        return _build_result(test, "invalid", [_build_problem(error_line, error.message, error.hint)])
    if problems:
        return _build_result(test, "failed", problems, execution.summarize_run())
    return _build_result(test, "passed", [])


class _TestExecution:
    """The execution of one test. `advance` and `send` only schedule events; the next `run` or `expect` runs them."""

    def __init__(self, test: t.Test, program: CompiledProgram) -> None:
        self._workflow = test.workflow
        self._handler = StubHandler(lambda error: self._driver.mark_stalled(error))
        setup_steps = takewhile(lambda step: isinstance(step, _SETUP_STEPS), test.steps)
        start = [DEFAULT_START_TIME, *(step.time for step in setup_steps if isinstance(step, t.GivenClock))][-1]
        self._time = parse_time(start) * 1000
        self._clock = VirtualClock(self._time, self._time)
        self._driver: Driver = Driver(program, self._handler, self._clock)
        self._needs_drive = not any(isinstance(step, t.RunStep) for step in test.steps)

    def start_run(self, setup_steps: list[t.Step]) -> None:
        inputs = {name: value for s in setup_steps if isinstance(s, t.GivenInput) for name, value in s.input.items()}
        facts: list[tuple[str, Json]] = [(s.name, s.value) for s in setup_steps if isinstance(s, t.GivenFact)]
        self._driver.start_run(_RUN_ID, ev.RunStarted(_RUN_ID, self._workflow, "", inputs, "test"), facts)
        for step in setup_steps:
            if isinstance(step, t.Stub):
                self._handler.add_stub(step)
            elif isinstance(step, t.Send):
                self._driver.deliver_signal(self._driver.root, ev.SignalReceived(step.signal, step.data), self._time)

    async def execute_step(self, step: t.Step) -> str | None:
        """Execute `step`. Return a description of the actual state if it fails, otherwise None."""
        driver = self._driver
        match step:
            case t.GivenInput():
                raise InvalidTestError("the run has started, and input is given at its start", "move this line up")
            case t.Stub():
                self._handler.add_stub(step)
            case t.GivenFact():
                self._schedule_action(_build_fact_action(step))
            case t.Send():
                signal = ev.SignalReceived(step.signal, step.data)
                self._schedule_action(lambda run, now: driver.deliver_signal(run, signal, now))
            case t.GivenClock():
                self._advance_clock(parse_time(step.time) * 1000)
            case t.Advance():
                self._advance_clock(self._time + step.millis * 1000)
            case t.RunStep():
                return await self._execute_run_step(step)
            case _:
                if self._needs_drive:
                    await self._drive_run()
                return check_expectation(step, driver.root.build_tree(), self._time)
        return None

    def summarize_run(self) -> list[str]:
        return summarize_run(self._driver.root.build_tree(), self._time)

    def _schedule_action(self, action: Action) -> None:
        self._driver.schedule_action(self._time, self._driver.root, action, order=_LAST_ORDER)
        self._needs_drive = True

    def _advance_clock(self, time: int) -> None:
        if time < self._time:
            raise InvalidTestError("the clock cannot go back")
        self._time = time
        self._schedule_action(lambda run, now: None)  # The driver's time advances only to scheduled events.

    async def _execute_run_step(self, step: t.RunStep) -> str | None:
        state = self._driver.root.state
        if step.steps is not None:
            self._needs_drive = False
            for _ in range(step.steps):
                fired = len(state.fired)
                await self._drive_run(firings=1)
                if len(state.fired) == fired:
                    break
            return None
        await self._drive_run(until_finished=step.until != "idle")
        return (
            None
            if step.until in ("idle", state.status)
            else describe_status(self._driver.root.build_tree(), self._time)
        )

    async def _drive_run(self, *, firings: int | None = None, until_finished: bool = False) -> None:
        driver = self._driver
        cast(RuleExecutor, driver.root.executor).remaining_firings = firings
        self._clock.horizon = None if until_finished else self._time
        await driver.drive_tree()
        self._time, self._needs_drive = max(self._time, self._clock.now()), False
        if driver.stalled:
            raise driver.stalled


def _build_fact_action(fact: t.GivenFact) -> Action:
    def commit_fact(run: ActiveRun, now: int) -> None:
        builder = CommitBuilder(run.state, now)
        builder.record_fact(fact.name, fact.value)
        run.recorder.commit_events(builder.events, now)

    return commit_fact


def _build_problem(line: t.Line, message: str, hint: str | None = None) -> BlockProblem:
    return BlockProblem(line.location.file, line.location.line, line.location.column, line.text, message, hint)


def _build_result(
    test: t.Test, status: BlockStatus, problems: list[BlockProblem], summary: list[str] | None = None
) -> BlockResult:
    lines: list[str] = []
    for problem in problems:
        lines.append(f"{problem.file}:{problem.line}:{problem.column}: {problem.source}")
        lines.append(f"  {'but ' * bool(summary)}{problem.message}")
        lines += [f"  hint: {problem.hint}"] if problem.hint else []
    lines += [f"· {entry}" for entry in summary or () if all(entry != problem.message for problem in problems)]
    message = "\n".join(line.replace("\n", "\\n") for line in lines)
    return BlockResult(
        test.name, test.workflow, test.location.file, test.location.line, status, message, tuple(problems)
    )
