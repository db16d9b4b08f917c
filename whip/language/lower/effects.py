"""Type-checks and lowers effects, and computes their result and failure types."""

from collections import Counter

from msgspec import Struct
from msgspec.structs import replace

from whip.language import ir
from whip.language import syntax as s
from whip.language.lower.assignability import merge_types
from whip.language.lower.commands import split_command
from whip.language.lower.expressions import ExpressionChecker
from whip.language.lower.literals import OPTIONAL_HINT
from whip.language.lower.pattern_expansion import DeclarationUnit
from whip.language.lower.scope import NULL, OutcomeValues, Scope, TypedExpr
from whip.language.lower.type_resolution import AGENT_TURN, resolve_type
from whip.schema import types as t
from whip.schema.validation import format_type

_EXIT_TYPE = t.make_record_type({"exit_code": t.INT, "stdout": t.STRING})
_FAILURE_FIELDS: dict[str, t.Type] = dict.fromkeys(("reason", "summary", "kind", "effect_id", "run_id"), t.STRING)
_TOOL_FAILURE: dict[str, t.Type] = {"error_class": t.STRING, "http_status": t.INT}
_MODEL_FAILURE = _TOOL_FAILURE | {"raw": t.STRING}
_COMMAND_FAILURE: dict[str, t.Type] = {"exit_code": t.INT, "raw": t.STRING}


class CoerceFunction(Struct, frozen=True):
    """A `coerce` declaration."""

    params: dict[str, t.Type]
    returns: t.Type
    prompt: ir.Expr
    provider: str


class LoweredEffect(Struct, frozen=True):
    effect: ir.Effect
    target: str  # The slot name if the request has no binding.
    result_type: t.Type
    failure: dict[str, t.Type] | None = None  # Failure fields specific to the effect's kind; None if it cannot fail.
    child: DeclarationUnit | None = None


_INVALID_EFFECT = LoweredEffect(ir.Timer(NULL), "", t.ANY)


class EffectHandle(Struct, frozen=True):
    """A requested effect, as referenced by `after`, `case` and `cancel`."""

    slot: str
    lowered: LoweredEffect

    def get_value(self) -> TypedExpr:
        return TypedExpr(ir.ValueOf(self.slot), self.lowered.result_type, by_shape=self.lowered.child is not None)

    def get_failure(self) -> TypedExpr:
        if self.is_invalid():
            return TypedExpr(NULL, t.ANY)
        fields, failure = _FAILURE_FIELDS | (self.lowered.failure or {}), ir.FailureOf(self.slot)
        record = ir.RecordOf({name: ir.Field(failure, name) for name in fields})
        return TypedExpr(record, t.make_record_type(fields), by_shape=self.lowered.child is not None)

    def get_outcome(self) -> TypedExpr:
        return TypedExpr(ir.StatusOf(self.slot), t.STRING, outcome=OutcomeValues(self.get_value(), self.get_failure()))

    def is_invalid(self) -> bool:
        return self.lowered is _INVALID_EFFECT


class EffectChecker:
    """Lowers the effects of one rule."""

    def __init__(self, expressions: ExpressionChecker) -> None:
        self.exprs, self.report = expressions, expressions.report
        self.invoked: list[tuple[str, s.Span]] = []
        self.recorded: dict[str, s.Span] = {}  # The fact names that the rule can record, each with a source span.
        self._name_counts: Counter[tuple[str, str]] = Counter()

    def allocate_name(self, kind: str, name: str) -> str:
        self._name_counts[kind, name] += 1
        return name if self._name_counts[kind, name] == 1 else f"{name}~{self._name_counts[kind, name]}"

    def lower_effect(self, effect: s.Effect, scope: Scope) -> LoweredEffect:
        check_expr = self.exprs.check_expr
        match effect:
            case s.CallNode():
                return self._lower_call(effect, scope)
            case s.PromptEffect():
                return self._lower_prompt(effect, scope)
            case s.ExecEffect():
                return self._lower_exec(effect, scope)
            case s.InvokeEffect():
                return self._lower_invoke(effect, scope)
            case s.EachEffect():
                return self._lower_each(effect, scope)
            case s.TimerEffect(until=until):
                value = check_expr(effect.value, scope, t.TIME if until else t.DURATION, f"a `timer{' until' * until}`")
                return LoweredEffect(ir.Timer(value, until), "timer", t.NULL)
        signal = scope.names.require_entry("signal", effect.signal)
        if signal is None:
            return _INVALID_EFFECT
        if isinstance(effect, s.WaitEffect):
            return LoweredEffect(ir.Wait(signal.name), signal.name, signal.definition)
        recipient = check_expr(effect.to, scope, t.STRING, "the run to signal")
        data = self.exprs.check_fields(effect.data, signal.definition, scope)
        return LoweredEffect(ir.EmitSignal(signal.name, recipient, data), signal.name, t.NULL, {})

    def _lower_call(self, call: s.CallNode, scope: Scope) -> LoweredEffect:
        entry = scope.names.require_entry("tool" if call.verb == "call" else "function", call.name)
        if entry is None:
            for arg in call.args:
                self.exprs.infer_expr(arg, scope)
            return _INVALID_EFFECT
        args = self.exprs.check_arguments(call, entry.definition.params, scope)
        if call.verb == "call":
            returns = entry.definition.returns or t.NULL
            return LoweredEffect(ir.ToolCall(entry.name, args), entry.name, returns, _TOOL_FAILURE)
        function: CoerceFunction = entry.definition
        provider = call.provider or function.provider
        model_call = ir.ModelCall(entry.name, provider, args, function.prompt, function.returns)
        return LoweredEffect(model_call, entry.name, function.returns, _MODEL_FAILURE)

    def _lower_prompt(self, effect: s.PromptEffect, scope: Scope) -> LoweredEffect:
        returns = resolve_type(effect.returns, scope.names) if effect.returns else None
        prompt = self.exprs.lower_prompt(effect.prompt, scope, returns or t.STRING)
        if effect.agent is None:
            model_call = ir.ModelCall(effect.verb, effect.provider or "default", {}, prompt, returns or t.STRING)
            return LoweredEffect(model_call, effect.verb, model_call.returns, _MODEL_FAILURE)
        agent = self.lower_agent(effect.agent, scope)
        self.recorded[ir.AGENT_TURN_FACT] = effect
        target = str(agent.value) if isinstance(agent, ir.Const) else "tell"
        return LoweredEffect(ir.Tell(agent, prompt, returns), target, returns or AGENT_TURN, _MODEL_FAILURE)

    def lower_agent(self, node: s.Expr, scope: Scope) -> ir.Expr:
        if isinstance(node, s.Word):
            bound = scope.values.get(node.text)
            is_reference = bound and isinstance(bound.type, t.Choice) and bound.type.kind == "agent"
            if not is_reference and (not bound or scope.names.find_entry("agent", node.text)):
                entry = scope.names.require_entry("agent", node)
                return ir.Const(entry.name) if entry else NULL
        value = self.exprs.infer_expr(node, scope)
        if isinstance(value.type, t.Choice) and value.type.kind == "agent":
            for name in map(str, value.type.values):
                if ("agent", name) in scope.names.top.private and not scope.has_matched(value.expr, name):
                    scope.names.require_entry("agent", s.Word(node.start, node.end, name))
        elif value.type != t.ANY:
            hint = OPTIONAL_HINT if isinstance(value.type, t.OptionalType) else "name one, or use an `AgentRef<a | b>`"
            self.report.add_error("wrong-type", f"expected an agent, but this is {format_type(value.type)}", node, hint)
        return value.expr

    def _lower_exec(self, command: s.ExecEffect, scope: Scope) -> LoweredEffect:
        argv: list[ir.Expr] = []
        for argument in split_command(command.command, self.report):
            parts = [ir.Const(p) if isinstance(p, str) else self.exprs.infer_expr(p, scope).expr for p in argument]
            is_text = all(isinstance(part, str) for part in argument)
            argv.append(ir.Const("".join(map(str, argument))) if is_text else ir.Template(tuple(parts)))
        stdin = self.exprs.infer_expr(command.stdin, scope).expr if command.stdin else None
        returns = resolve_type(command.returns, scope.names) if command.returns else None
        result_type = returns or _EXIT_TYPE
        if command.each and command.returns:
            if isinstance(returns, t.ClassType) and scope.names.find_entry("type", returns.name):
                self.recorded[returns.name] = command.returns
            elif returns != t.ANY:
                message = f"`-> each` makes facts and needs a class, but this is {format_type(result_type)}"
                self.report.add_error("wrong-type", message, command.returns)
            result_type = t.ListType(result_type)
        effect = ir.Exec(command.command.value, tuple(argv), stdin, returns, command.each)
        return LoweredEffect(effect, "exec", result_type, _COMMAND_FAILURE)

    def _lower_invoke(self, invoke: s.InvokeEffect, scope: Scope) -> LoweredEffect:
        entry = scope.names.require_entry("workflow", invoke.workflow)
        if entry is None:
            return _INVALID_EFFECT
        child: DeclarationUnit = entry.definition
        if "private" in child.tags:
            message = f"workflow `{entry.name}` is `@private`, so no other may invoke it"
            self.report.add_error("private-workflow", message, invoke.workflow)
        self.invoked.append((entry.name, invoke.workflow))
        if child.is_incomplete:
            return _INVALID_EFFECT
        inputs = t.make_record_type(child.get_definitions("input"))
        owner = f"the input of `{entry.name}`"
        input_record = self.exprs.check_fields(invoke.input, inputs, replace(scope, by_shape=True), owner)
        failure = merge_types([_wrap_in_record(contract.definition) for contract in child.get_entries("failure")])
        failure_fields = failure.fields if isinstance(failure, t.ClassType) else {}
        fields = {name: field.type for name, field in failure_fields.items()}
        result_type = merge_types(list(child.get_definitions("output").values()))
        return LoweredEffect(ir.Invoke(entry.name, input_record.fields), entry.name, result_type, fields, child)

    def _lower_each(self, loop: s.EachEffect, scope: Scope) -> LoweredEffect:
        items = self.exprs.infer_expr(loop.items, scope)
        if not isinstance(items.type, t.ListType) and items.type != t.ANY:
            hint = OPTIONAL_HINT if isinstance(items.type, t.OptionalType) else None
            message = f"`each` needs a list, but this is {format_type(items.type)}"
            self.report.add_error("wrong-type", message, loop.items, hint)
        local = self.allocate_name("local", loop.item.text)
        type = items.type.item if isinstance(items.type, t.ListType) else t.ANY
        if isinstance(items.expr, ir.ListOf) and type == t.STRING:
            literals = [item.value for item in items.expr.items if isinstance(item, ir.Const)]
            type = t.Choice(tuple(dict.fromkeys(literals))) if len(literals) == len(items.expr.items) else type
        item_value = TypedExpr(ir.Local(local), type, items.by_shape)
        inner = self.lower_effect(loop.effect, scope.bind_values({loop.item.text: item_value}))
        if inner is _INVALID_EFFECT:
            return inner
        list_expr = items.expr if items.type != t.ANY else ir.Convert(items.expr, t.ListType(t.ANY))
        effect = ir.Each(local, list_expr, loop.limit, inner.effect)
        return LoweredEffect(effect, inner.target, t.ListType(inner.result_type), inner.failure, inner.child)


def _wrap_in_record(type: t.Type) -> t.Type:
    return type if isinstance(type, t.ClassType) else t.make_record_type({"value": type})
