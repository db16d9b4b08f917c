"""Lowers the statements of one rule: inlines actions, and pairs each `after` with its request."""

from collections import ChainMap, deque
from itertools import product

from msgspec import Struct
from msgspec.structs import replace

from whip.language import ir
from whip.language import syntax as s
from whip.language.diagnostic_collector import format_names
from whip.language.limits import MAX_BLOCK_DEPTH
from whip.language.lower.actions import collect_milestones, get_action_namespace
from whip.language.lower.blocks import BlockBuilder
from whip.language.lower.cases import CaseChecker
from whip.language.lower.effects import EffectChecker, EffectHandle
from whip.language.lower.expressions import ExpressionChecker
from whip.language.lower.scope import ERROR_VALUE, NULL, Scope, TypedExpr, is_path
from whip.language.lower.type_resolution import require_class, resolve_type
from whip.schema import types as t

_BLOCK_DEPTH = 2  # The depth that a nested block or an action adds. A `then` adds 1.

type _Reference = s.AfterStmt | s.CancelStmt  # A statement that refers to an effect by name.


class _Frame(Struct, frozen=True):
    """The scope and the named effect requests of a rule body, or of one action call that is inlined in it."""

    prefix: str
    scope: Scope
    actions: tuple[s.ActionDecl, ...]
    requests: dict[str, list[_Requested]] = {}
    unresolved: dict[str, list[tuple[_Reference, _Context]]] = {}
    """By effect name, the `after` and `cancel` statements whose effect is not requested in an enclosing block."""


class _Context(Struct, frozen=True):
    """The block that receives the next statement, and the bindings and effects visible to it."""

    block: BlockBuilder
    scope: Scope
    effects: ChainMap[str, _Requested]
    frame: _Frame
    depth: int = 0
    follows: tuple[s.AfterStmt, ...] = ()  # The `after` blocks from `_Frame.unresolved` that must run first.


class _Requested(Struct, frozen=True):
    request: s.RequestStmt
    handle: EffectHandle
    ctx: _Context
    siblings: s.Block
    handled: set[str] = set()


class BodyChecker(EffectChecker):
    def __init__(self, expressions: ExpressionChecker) -> None:
        super().__init__(expressions)
        self.consumed: set[int] = set()
        self.can_end = False
        self.inlined: set[s.ActionDecl] = set()
        self._requested: list[_Requested] = []
        self._frames: list[_Frame] = []
        self._pairs: deque[tuple[_Reference, _Context, _Requested]] = deque()

    @property
    def has_effects(self) -> bool:
        return bool(self._requested)

    def lower_block(self, statements: s.Block, scope: Scope) -> tuple[ir.Statement, ...]:
        block = BlockBuilder()
        self._lower_frame(statements, scope, block, "", (), 0)
        while self._pairs:
            self._lower_pair(*self._pairs.popleft())
        for frame in self._frames:
            self._report_unresolved(frame)
        for requested in self._requested:
            self._warn_if_unhandled(requested)
        return block.build_statements(self.report)

    def _lower_frame(
        self,
        statements: s.Block,
        scope: Scope,
        block: BlockBuilder,
        prefix: str,
        actions: tuple[s.ActionDecl, ...],
        depth: int,
    ) -> _Context:
        bindings = (node.binding for node in s.iter_statements(statements) if isinstance(node, s.RequestStmt))
        scope = replace(scope, in_body=True, effects=frozenset(word.text for word in bindings if word))
        self._frames.append(_Frame(prefix, scope, actions))
        return self._lower_statements(statements, _Context(block, scope, ChainMap(), self._frames[-1], depth))

    def _lower_statements(self, statements: s.Block, ctx: _Context) -> _Context:
        for statement in statements:
            if ctx.depth > MAX_BLOCK_DEPTH:
                message = f"this is more than {MAX_BLOCK_DEPTH} steps deep in its rule"
                self.report.abort_check("too-deep", message, statement, "record a fact, and go on in another rule")
            match statement:
                case s.RequestStmt():
                    ctx = self._lower_request(statement, ctx, statements)
                case s.CallNode():
                    ctx = self._inline_action(statement, ctx)
                case s.AfterStmt() | s.CancelStmt():
                    self._lower_reference(statement, ctx, statements)
                case s.CaseStmt():
                    self._lower_case(statement, ctx)
                case s.RecordStmt():
                    self._lower_record(statement, ctx)
                case s.DoneStmt():
                    self._lower_done(statement.binding, ctx)
                case s.FinishStmt():
                    self._lower_finish(statement, ctx)
                case s.MilestoneStmt():
                    type = resolve_type(statement.type, ctx.scope.names) if statement.type else t.ANY
                    value = self.exprs.check_expr(statement.value, ctx.scope, type, "the milestone")
                    ctx.block.add_statement(ir.EmitMilestone(statement.name, type, value))
        return ctx

    def _nest_context(self, ctx: _Context, block: BlockBuilder, scope: Scope, depth: int = _BLOCK_DEPTH) -> _Context:
        return _Context(block, scope, ctx.effects.new_child(), ctx.frame, ctx.depth + depth, ctx.follows)

    def _lower_record(self, record: s.RecordStmt, ctx: _Context) -> None:
        if type := require_class(record.name, ctx.scope.names):
            self.recorded.setdefault(type.name, record.name)
            ctx.block.add_statement(ir.Record(type, self.exprs.check_fields(record.value, type, ctx.scope)))

    def _lower_done(self, name: s.Word, ctx: _Context) -> None:
        value = ctx.scope.values.get(name.text)
        if value and value.trigger is None:  # A later binding may shadow the matched fact.
            value = ctx.frame.scope.values.get(name.text, value)
        facts = [binding for binding, bound in ctx.scope.values.items() if bound.trigger is not None]
        hint = "only a fact that `when … as x` matched can be consumed"
        if value and value.trigger is not None:
            self.consumed.add(value.trigger)
            ctx.block.add_statement(ir.Done(value.trigger))
        elif value is None and name.text not in ctx.scope.effects:
            self.report.add_unknown("unknown-name", f"there is no name `{name.text}`", name, name.text, facts, hint)
        elif value is not ERROR_VALUE:
            self.report.add_error("not-a-fact", f"`{name.text}` is not a matched fact", name, hint)

    def _lower_finish(self, finish: s.FinishStmt, ctx: _Context) -> None:
        self.can_end, ctx.block.ending = True, ctx.block.ending or finish
        kind, name, names = "output" if finish.how == "complete" else "failure", finish.name, ctx.scope.names
        if contract := names.find_entry(kind, name.text):
            value = self.exprs.check_expr(finish.value, ctx.scope, contract.definition, f"`{name.text}`")
            ctx.block.add_statement(ir.Finish(finish.how, contract.name, contract.definition, value))
        else:
            names.report_missing(kind, name, names.iter_names(kind), f"declare it: `{kind} {name.text} T`")

    def _capture_value(self, value: TypedExpr, name: str, ctx: _Context) -> TypedExpr:
        """Store `value` in a local unless it is immutable, so that later blocks read its current value."""
        if is_path(value.expr) or isinstance(value.expr, ir.Const | ir.StatusOf):
            return value
        local = self.allocate_name("local", name)
        # A chain of actions that each pass on `[x, x]` grows a value exponentially, so its size is checked.
        may_grow = isinstance(value.expr, ir.ListOf | ir.RecordOf | ir.Index | ir.Convert)
        ctx.block.add_statement(ir.Let(local, ir.Builtin("bounded", (value.expr,)) if may_grow else value.expr))
        return replace(value, expr=ir.Local(local))

    def _lower_case(self, case: s.CaseStmt, ctx: _Context) -> None:
        subject = ctx.scope.values.get(case.subject.text) if isinstance(case.subject, s.Word) else None
        if not subject or not subject.outcome:
            subject = self._capture_value(self.exprs.infer_expr(case.subject, ctx.scope), "case", ctx)
        patterns, arms = CaseChecker(case, subject, self.exprs), []
        for arm in case.arms:
            condition, scope = patterns.lower_arm(arm, ctx.scope)
            arms.append((condition, BlockBuilder()))
            self._lower_statements(arm.body, self._nest_context(ctx, arms[-1][1], scope))
        patterns.check_exhaustive()
        ctx.block.add_branch(arms)

    def _inline_action(self, call: s.CallNode, ctx: _Context) -> _Context:
        entry = ctx.scope.names.require_entry("action", call.name)
        if entry is None or entry.declaration in ctx.frame.actions:
            if entry and not self.report.error_count:
                self.report.add_error("recursive-action", f"action `{entry.name}` calls itself", call.name)
            self.can_end = True
            return ctx
        action: s.ActionDecl = entry.declaration
        self.report.count_use(action, call.name)
        self.inlined.add(action)
        values = {}
        for name, type, arg in self.exprs.pair_arguments(call, entry.definition):
            argument = self.exprs.infer_expr(arg, ctx.scope, type) if arg else TypedExpr(NULL, type)
            converted = self.exprs.convert_value(argument, type, arg or call, ctx.scope, f"`{name}` of `{entry.name}`")
            value = TypedExpr(converted, type, trigger=argument.trigger)
            has_error = argument is ERROR_VALUE or type == t.ANY
            values[name] = ERROR_VALUE if has_error else self._capture_value(value, f"{entry.name}.{name}", ctx)
        scope = Scope(get_action_namespace(entry, ctx.scope.names), values, ctx.scope.non_null, ctx.scope.arms)
        prefix, actions = f"{self.allocate_name('action', entry.name)}.", (*ctx.frame.actions, action)
        end = self._lower_frame(action.body, scope, ctx.block, prefix, actions, ctx.depth + _BLOCK_DEPTH)
        # A `then` in the action also delays the caller's remaining statements.
        return replace(ctx, block=end.block, depth=end.depth - _BLOCK_DEPTH)

    # Effects

    def _lower_request(self, request: s.RequestStmt, ctx: _Context, siblings: s.Block) -> _Context:
        lowered, name, frame = self.lower_effect(request.effect, ctx.scope), request.binding, ctx.frame
        timeout = None
        if request.timeout:
            timeout = self.exprs.check_expr(request.timeout, ctx.scope, t.DURATION, "a timeout")
        slot = self.allocate_name("slot", frame.prefix + (name.text if name else lowered.target))
        handle = EffectHandle(slot, lowered)
        ctx.block.add_statement(ir.Request(handle.slot, lowered.effect, timeout))
        ctx.block.request = ctx.block.request or request
        self._requested.append(requested := _Requested(request, handle, ctx, siblings))
        if name is None:
            return ctx
        if name.text in ctx.effects.maps[0]:
            self.report.add_error("duplicate", f"two effects in this block are called `{name.text}`", name)
        ctx.effects[name.text] = requested
        frame.requests.setdefault(name.text, []).append(requested)
        self._queue_pairs(frame.unresolved.get(name.text, []), [requested])
        if not request.then:
            return ctx
        continuation = ctx.block.add_after(self._build_after_header(handle, "succeeds"))
        return self._nest_context(ctx, continuation, ctx.scope.bind_values({name.text: handle.get_value()}), 1)

    def _build_after_header(self, handle: EffectHandle, on: s.AfterEvent, milestone: str = "") -> ir.After:
        name = f"{handle.slot} {on} {milestone}" if milestone else f"{handle.slot} {on}"
        return ir.After(self.allocate_name("block", name), handle.slot, on, (), milestone)

    def _lower_reference(self, statement: _Reference, ctx: _Context, siblings: s.Block) -> None:
        name, frame = statement.effect.text, ctx.frame
        requested = ctx.effects.get(name)
        if requested is None:
            ctx = replace(ctx, block=ctx.block.add_placeholder())
            frame.unresolved.setdefault(name, []).append((statement, ctx))
            self._queue_pairs([(statement, ctx)], frame.requests.get(name, []))
        elif isinstance(statement, s.CancelStmt):
            ctx.block.add_statement(ir.Cancel(requested.handle.slot))
        else:
            # Statements after a `then` run only on success, so a block for another outcome is hoisted out.
            is_hoisted = requested.request.then and requested.siblings is siblings and statement.on != "succeeds"
            self._lower_after(statement, requested.ctx if is_hoisted else ctx, requested)

    def _queue_pairs(self, unresolved: list[tuple[_Reference, _Context]], requests: list[_Requested]) -> None:
        for (statement, ctx), requested in product(unresolved, requests):
            self.report.count_use(statement, statement.effect)
            self._pairs.append((statement, ctx, requested))

    def _lower_pair(self, statement: _Reference, ctx: _Context, requested: _Requested) -> None:
        """Lower the `after` or `cancel` `statement` for the effect `requested`.

        That effect has the name that `statement` uses, but is requested in a block that does not enclose it.
        """
        if isinstance(statement, s.CancelStmt):
            ctx.block.add_statement(ir.Cancel(requested.handle.slot))
            return
        origin, local_scope = requested.ctx, ctx.scope
        if statement in origin.follows:
            return
        frame_values = ctx.frame.scope.values
        own = {name: value for name, value in local_scope.values.items() if value is not frame_values.get(name)}
        non_null, arms = local_scope.non_null | origin.scope.non_null, local_scope.arms | origin.scope.arms
        scope = replace(origin.scope.bind_values(own), non_null=non_null, arms=arms)
        maps = {id(mapping): mapping for mapping in (*origin.effects.maps, *ctx.effects.maps)}
        effects = ChainMap({statement.effect.text: requested}, *maps.values())
        follows = tuple(dict.fromkeys((*origin.follows, *ctx.follows, statement)))
        depth = max(ctx.depth, origin.depth - 1)
        self._lower_after(statement, _Context(ctx.block, scope, effects, ctx.frame, depth, follows), requested)

    def _lower_after(self, after: s.AfterStmt, ctx: _Context, requested: _Requested) -> None:
        handle, values = requested.handle, {}
        requested.handled.add(after.on)
        if after.milestone:
            bound = self._resolve_milestone(after.effect, after.milestone, handle)
        elif after.on in ("succeeds", "completes"):
            bound = values[after.effect.text] = handle.get_value() if after.on == "succeeds" else handle.get_outcome()
        else:
            bound = handle.get_failure()
        if after.binding:
            values[after.binding.text] = bound
        milestone = after.milestone.text if after.milestone else ""
        block = ctx.block.add_after(self._build_after_header(handle, after.on, milestone))
        self._lower_statements(after.body, self._nest_context(ctx, block, ctx.scope.bind_values(values)))

    def _resolve_milestone(self, effect: s.Word, name: s.Word, handle: EffectHandle) -> TypedExpr:
        child = handle.lowered.child
        if child is None or not isinstance(handle.lowered.effect, ir.Invoke):
            if not handle.is_invalid():
                message = f"`{effect.text}` is not an `invoke`, so it has no milestones"
                self.report.add_error("wrong-type", message, effect)
            return ERROR_VALUE
        emitted = collect_milestones(child)
        if name.text not in emitted:
            message = f"workflow `{child.name.text}` emits no milestone `{name.text}`"
            hint = f"it emits {format_names(emitted)}" if emitted else None
            self.report.add_unknown("unknown-milestone", message, name, name.text, emitted, hint)
            return ERROR_VALUE
        return TypedExpr(ir.MilestoneOf(handle.slot, name.text), emitted[name.text], by_shape=True)

    def _report_unresolved(self, frame: _Frame) -> None:
        unresolved = [node for name in frame.unresolved.keys() - frame.requests for node, _ in frame.unresolved[name]]
        unknown = [statement for statement in unresolved if statement.effect.text not in frame.scope.effects]
        self.can_end = self.can_end or bool(unresolved)  # Their blocks were not lowered, and may end the run.
        for statement in sorted(unknown or unresolved, key=lambda statement: statement.start):
            word = statement.effect
            if unknown:
                message, hint = f"there is no effect `{word.text}`", f"name an effect with `as {word.text}`"
                self.report.add_unknown("unknown-effect", message, word, word.text, frame.scope.effects, hint)
            else:
                message = f"`{word.text}` is requested only in a block that waits for it, so this never runs"
                self.report.add_error("unknown-effect", message, word)

    def _warn_if_unhandled(self, requested: _Requested) -> None:
        request = requested.request
        if request.then or requested.handle.is_invalid() or "completes" in requested.handled:
            return
        if requested.handle.lowered.failure is not None and "fails" not in requested.handled:
            outcome, on = "failure", "fails"
        elif request.timeout and "times_out" not in requested.handled:
            outcome, on = "timeout", "times out"
        else:
            return
        name = request.binding.text if request.binding else "x"
        hint = f"add `after {name} {on} {{ … }}`, or write `then {name} <- …` if a {outcome} should fail the run"
        self.report.add_warning("unhandled-failure", f"no block handles a {outcome} of this effect", request, hint)
