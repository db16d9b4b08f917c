"""Compiles a workflow's rules to closures. Each rule is compiled once, when it first fires."""

from collections.abc import Callable
from functools import cached_property
from typing import assert_never

from msgspec import Struct

from whip.history import events as ev
from whip.history.effects import EffectRequest
from whip.history.run_state import RunState
from whip.language import ir
from whip.language.walk import walk_nodes
from whip.rule_engine.commit_builder import CommitBuilder
from whip.rule_engine.expressions import CompiledExpr, EvaluationError, EvaluationScope, compile_expr
from whip.rule_engine.matcher import WorkflowPatterns
from whip.schema import validation
from whip.schema.digest import compute_digest
from whip.schema.types import DURATION, TIME, Json, ListType, Type, make_record_type

type Action = Callable[[CommitBuilder], None]


class CompiledBlock(Struct, frozen=True):
    after: ir.After
    run: Action


class CompiledBody(Struct, frozen=True):
    run: Action
    blocks: dict[str, CompiledBlock]


class CompiledWorkflow:
    def __init__(self, workflow: ir.Workflow, workflows: dict[str, ir.Workflow]) -> None:
        self.workflow = workflow
        self.patterns = WorkflowPatterns(workflow)
        self.rules = {rule.name: rule for rule in workflow.rules}
        self.marks: dict[str, list[str]] = {}
        for mark, rule in workflow.marks.items():
            self.marks.setdefault(rule, []).append(mark)
        self._workflows = workflows
        self._bodies: dict[str, CompiledBody] = {}
        self._shapes: dict[str, Type] = {}
        self._tool_calls: dict[str, Callable[[Json], EffectRequest]] = {}

    def get_body(self, rule: str) -> CompiledBody:
        if rule not in self._bodies:
            blocks: dict[str, CompiledBlock] = {}
            self._bodies[rule] = CompiledBody(self._compile_statements(self.rules[rule].body, blocks), blocks)
        return self._bodies[rule]

    def get_result_type(self, request: EffectRequest) -> Type | None:
        """Return the result type of `request`; None if it is untyped or this program has no such type."""
        if request.shape and request.shape not in self._shapes:
            self._register_all_shapes()
        return self._shapes.get(request.shape)

    def get_effect_shape(self, effect: ir.Effect) -> str:
        match effect:
            case ir.ToolCall(tool):
                return self.register_shape(self.workflow.tools[tool].returns)
            case ir.Exec(returns=returns, each=True) if returns:
                return self.register_shape(ListType(returns))
            case ir.ModelCall() | ir.Tell() | ir.Exec():
                return self.register_shape(effect.returns)
            case ir.Invoke(name) if len(outputs := self._workflows[name].outputs) == 1:
                return self.register_shape(*outputs.values())
        return ""

    def register_shape(self, returns: Type | None) -> str:
        if returns is None:
            return ""
        name = compute_digest(returns)[:8]
        self._shapes[name] = returns
        return name

    def _register_all_shapes(self) -> None:
        for tool in self.workflow.tools.values():
            self.register_shape(tool.returns)
        for node in walk_nodes(tuple(rule.body for rule in self.workflow.rules)):
            if isinstance(node, ir.ModelCall | ir.Tell | ir.Exec | ir.Invoke):
                self.get_effect_shape(node)

    def compile_tool_call(self, name: str) -> Callable[[Json], EffectRequest]:
        """Return a function that validates the arguments of tool `name` and builds its request."""
        if name not in self._tool_calls:
            tool = self.workflow.tools[name]
            validate, shape = validation.get_validator(make_record_type(tool.params)), self.register_shape(tool.returns)
            self._tool_calls[name] = lambda args: EffectRequest("tool.call", name, validate(args), "", "", shape)
        return self._tool_calls[name]

    def find_failed_assertions(self, state: RunState) -> list[str]:
        failures = []
        for assertion, condition in self._assertions:
            description = f"{assertion.location.file}:{assertion.location.line}: assert {assertion.text}"
            try:
                if not condition(EvaluationScope(state)):
                    failures.append(description)
            except EvaluationError as error:
                failures.append(f"{description} ({error.message})")
        return failures

    @cached_property
    def _assertions(self) -> list[tuple[ir.Assertion, CompiledExpr]]:
        return [(assertion, compile_expr(assertion.condition)) for assertion in self.workflow.assertions]

    def _compile_statements(self, statements: tuple[ir.Statement, ...], blocks: dict[str, CompiledBlock]) -> Action:
        actions = [self._compile_statement(statement, blocks) for statement in statements]

        def run_statements(builder: CommitBuilder) -> None:
            for action in actions:
                action(builder)

        return run_statements

    def _compile_statement(self, statement: ir.Statement, blocks: dict[str, CompiledBlock]) -> Action:
        match statement:
            case ir.Let(name, value):
                compute = compile_expr(value)
                return lambda builder: builder.locals.__setitem__(name, compute(builder))
            case ir.Record(type_, value):
                fact, build_value = type_.name, _compile_validated(value, type_, f"`{type_.name}`")
                return lambda builder: builder.record_fact(fact, build_value(builder))
            case ir.Done(trigger):
                return lambda builder: builder.consume_fact(builder.facts[trigger])
            case ir.Finish():
                return _compile_finish(statement)
            case ir.Branch(arms):
                return _compile_branch(
                    [(compile_expr(arm.when), self._compile_statements(arm.body, blocks)) for arm in arms]
                )
            case ir.Request():
                return self._compile_request(statement)
            case ir.After(block, body=body):
                blocks[block] = CompiledBlock(statement, self._compile_statements(body, blocks))
                return lambda builder: builder.waits.append(block)
            case ir.Cancel(slot):
                return lambda builder: builder.cancels.append(f"{builder.firing}/{slot}")
            case ir.EmitMilestone(name, type_, value):
                build_milestone = _compile_validated(value, type_, f"milestone `{name}`")
                return lambda builder: builder.events.append(ev.MilestoneEmitted(name, build_milestone(builder)))
        assert_never(statement)

    def _compile_request(self, statement: ir.Request) -> Action:
        slot, build_request = statement.slot, self._compile_effect(statement.effect)
        timeout = statement.timeout and compile_expr(statement.timeout)

        def request_effect(builder: CommitBuilder) -> None:
            deadline = builder.now + _parse_microseconds(timeout(builder)) if timeout else None
            effect, request = f"{builder.firing}/{slot}", build_request(builder)
            is_outward = builder.is_outward(request)
            builder.events.append(build_request_event(effect, request, is_outward, builder.now, deadline))

        return request_effect

    def _compile_effect(self, effect: ir.Effect) -> Callable[[EvaluationScope], EffectRequest]:
        shape = self.get_effect_shape(effect)
        match effect:
            case ir.ToolCall(tool, args):
                call, build_args = self.compile_tool_call(tool), compile_expr(ir.RecordOf(args))
                return lambda scope: call(build_args(scope))
            case ir.ModelCall():
                return compile_model_call(effect, shape)
            case ir.Tell(agent, prompt):
                target, text = compile_expr(agent), compile_expr(prompt)
                return lambda scope: EffectRequest(
                    "agent.tell", self._check_agent_name(target(scope)), {}, text(scope), "", shape
                )
            case ir.Exec(command, argv, stdin, _, each):
                fields: dict[str, ir.Expr] = {"argv": ir.ListOf(tuple(ir.Template((arg,)) for arg in argv))}
                fields |= ({"stdin": stdin} if stdin else {}) | ({"each": ir.Const(True)} if each else {})
                build_args = compile_expr(ir.RecordOf(fields))
                return lambda scope: EffectRequest("exec.command", command, build_args(scope), shape=shape)
            case ir.Timer(value, until):
                when: dict[str, Type] = {"until" if until else "after": TIME if until else DURATION}
                build_args = _compile_validated(
                    ir.RecordOf(dict.fromkeys(when, value)), make_record_type(when), "`timer`"
                )
                return lambda scope: EffectRequest("timer.wait", "", build_args(scope))
            case ir.Wait(signal):
                return lambda _: EffectRequest("signal.wait", signal)
            case ir.Invoke(name, inputs):
                declared = {key: parameter.type for key, parameter in self._workflows[name].inputs.items()}
                build_args = _compile_validated(
                    ir.RecordOf(inputs), make_record_type(declared), f"the input of `{name}`"
                )
                return lambda scope: EffectRequest("workflow.invoke", name, build_args(scope), shape=shape)
            case ir.EmitSignal(signal, to, data):
                run, payload = compile_expr(to), _compile_validated(data, self.workflow.signals[signal], f"`{signal}`")
                return lambda scope: EffectRequest("signal.emit", signal, {"to": run(scope), "data": payload(scope)})
            case ir.Each():
                return _compile_each(effect, self._compile_effect(effect.effect))
        assert_never(effect)

    def _check_agent_name(self, name: Json) -> str:
        if not isinstance(name, str) or name not in self.workflow.agents:
            raise EvaluationError(f"there is no agent {validation.render_value(name)!r}")
        return name


def build_request_event(
    effect: str, request: EffectRequest, is_outward: bool, now: int, deadline: int | None = None
) -> ev.EffectRequested:
    due = None
    if request.kind == "timer.wait":
        until = request.args.get("until")
        due = validation.parse_time(until) * 1000 if until else now + _parse_microseconds(request.args["after"])
    return ev.EffectRequested(effect, request, is_outward, due, deadline)


def compile_model_call(call: ir.ModelCall, shape: str = "") -> Callable[[EvaluationScope], EffectRequest]:
    arguments, prompt = compile_expr(ir.RecordOf(call.args)), compile_expr(call.prompt)

    def build_request(scope: EvaluationScope) -> EffectRequest:
        args = arguments(scope)
        inner = EvaluationScope(scope.state, scope.locals | args, scope.facts, scope.firing)
        return EffectRequest("schema.coerce", call.name, args, prompt(inner), call.provider, shape)

    return build_request


def _compile_each(
    each: ir.Each, build_item_request: Callable[[EvaluationScope], EffectRequest]
) -> Callable[[EvaluationScope], EffectRequest]:
    items, args = compile_expr(each.items), {"limit": each.limit} if each.limit else {}

    def build_request(scope: EvaluationScope) -> EffectRequest:
        inner, requests = EvaluationScope(scope.state, dict(scope.locals), scope.facts, scope.firing), []
        for item in items(scope) or ():
            inner.locals[each.local] = item
            requests.append(build_item_request(inner))
        return EffectRequest("each", "", args, items=tuple(requests))

    return build_request


def _compile_finish(statement: ir.Finish) -> Action:
    name, build_value = statement.name, _compile_validated(statement.value, statement.type, f"`{statement.name}`")

    def finish_run(builder: CommitBuilder) -> None:
        if builder.terminal:
            return
        value = build_value(builder)
        if statement.how == "complete":
            builder.terminal = ev.RunCompleted(name, value)
        else:
            reason = value.get("reason") if isinstance(value, dict) else None
            builder.terminal = ev.RunFailed("fail", validation.render_value(reason or value), name, value)

    return finish_run


def _compile_branch(arms: list[tuple[CompiledExpr, Action]]) -> Action:
    def run_first_match(builder: CommitBuilder) -> None:
        for condition, run in arms:
            if condition(builder):
                return run(builder)
        return None

    return run_first_match


def _compile_validated(value: ir.Expr, type_: Type, description: str) -> CompiledExpr:
    compute, validate = compile_expr(value), validation.get_validator(type_)

    def evaluate_and_validate(scope: EvaluationScope) -> Json:
        try:
            return validate(compute(scope))
        except validation.InvalidValueError as error:
            raise EvaluationError(f"{description} is invalid: {error.message}") from None

    return evaluate_and_validate


_MAX_WAIT_MS = 1000 * 365 * 24 * 3600 * 1000  # Keeps a deadline within a database's integers.


def _parse_microseconds(duration: Json) -> int:
    if not isinstance(duration, str):
        raise EvaluationError(f"{validation.render_value(duration)} is not a duration")
    return min(validation.parse_duration(duration), _MAX_WAIT_MS) * 1000
