"""Decides whether an edited rule program would have produced a pin's prefix, and can continue from its cut."""

from collections.abc import Collection, Iterator

from whip.history import events as ev
from whip.history.ids import parse_fact_ids, parse_rule_name
from whip.history.run_state import Effect, Firing, RunState
from whip.language import ir
from whip.language.walk import walk_nodes
from whip.program.components import PROGRAM_COMPONENT, describe_component, format_component_key
from whip.program.protocols import PrefixCheck, RecordedPrefix
from whip.rule_engine.compiler import CompiledWorkflow
from whip.rule_engine.matcher import Matcher, RuleMatch
from whip.schema.validation import InvalidValueError, get_validator


def check_prefix(prefix: RecordedPrefix, rules: CompiledWorkflow, workflows: Collection[str]) -> PrefixCheck:
    """Compare `prefix` with `rules`, the candidate's root. `workflows` names all of the candidate's workflows."""
    matching, changed = format_component_key("matching", prefix.workflow), prefix.changed_components
    if format_component_key("inputs", prefix.workflow) not in prefix.used_components:
        return PrefixCheck(incompatibility="the pin was recorded by a program in another language")
    own = [key for key in sorted(changed - {matching}) if key.partition(" ")[0] in _OWN_KINDS]
    edits = [describe_component(key, prefix.workflow) for key in own]
    if matching in changed and (rule := _find_first_divergence(prefix, rules)):
        edits.append(f"rule `{rule}`")
    incompatibilities = _iter_incompatibilities(prefix, rules, workflows) if PROGRAM_COMPONENT in changed else iter(())
    return PrefixCheck(tuple(edits), next(incompatibilities, None))


_OWN_KINDS = frozenset({"inputs", "tables", "matching", "rule", "agent"})


def _iter_incompatibilities(
    prefix: RecordedPrefix, rules: CompiledWorkflow, workflows: Collection[str]
) -> Iterator[str]:
    state, workflow = prefix.state, rules.workflow
    if state.has_live_trigger(prefix.mark):
        yield f"the rule marked `{prefix.mark}` left its trigger live, and the program has changed"
    changed = prefix.changed_components
    edited = {rule for rule in state.firings_by_rule if format_component_key("rule", prefix.workflow, rule) in changed}
    for firing in sorted(firing for firing in state.fired if parse_rule_name(firing) in edited) if edited else ():
        facts = parse_fact_ids(firing)
        if not _has_matching_rule(firing, state, rules) and all(fact in state.live_facts for fact in facts):
            successor = any(not r.triggers and r.name not in state.firings_by_rule for r in workflow.rules)
            if facts or successor:
                yield f"rule `{parse_rule_name(firing)}` fired on facts that are still live, and has been removed"
    for fact in () if state.end else state.live_facts.values():
        try:
            get_validator(workflow.facts[fact.name])(fact.value)
        except KeyError:
            yield f"a `{fact.name}` is live at the cut, and the program has no such class"
        except InvalidValueError as error:
            yield f"a `{fact.name}` that is live at the cut does not match its class: {error.message}"
    for waiting in state.open_firings.values():
        if waiting.rule in edited and not _can_resume_firing(waiting, state, rules):
            yield f"a block of rule `{waiting.rule}` is waiting at the cut, and the edited rule cannot resume it"
    for effect in (state.pending | state.unhandled).values():
        if not _is_declared(effect, rules, workflows):
            target = effect.request.target or effect.request.kind
            yield f"`{target}` is in flight at the cut, and its declaration has changed"


def _has_matching_rule(firing: str, prefix: RunState, rules: CompiledWorkflow) -> bool:
    rule = rules.rules.get(parse_rule_name(firing))
    return rule is not None and list(rule.triggers) == [prefix.facts[fact].name for fact in parse_fact_ids(firing)]


def _can_resume_firing(firing: Firing, prefix: RunState, rules: CompiledWorkflow) -> bool:
    """Return whether the edited rule still has the waiting blocks of `firing`, with compatible inputs for them."""
    if not _has_matching_rule(firing.id, prefix, rules):
        return False
    blocks = rules.get_body(firing.rule).blocks
    if not all(name in blocks for name in firing.waits):
        return False
    waiting_nodes = list(walk_nodes(tuple(blocks[name].after for name in firing.waits)))
    future_slots = {node.slot for node in waiting_nodes if isinstance(node, ir.Request)}
    future_locals = {node.name for node in waiting_nodes if isinstance(node, ir.Let)}
    read_slots = {
        node.slot for node in waiting_nodes if isinstance(node, ir.After | ir.ValueOf | ir.FailureOf | ir.StatusOf)
    }
    read_locals = {node.name for node in waiting_nodes if isinstance(node, ir.Local)}
    for node in walk_nodes(rules.rules[firing.rule].body):
        if isinstance(node, ir.Let) and node.name in read_locals - future_locals and node.name not in firing.bindings:
            return False
        if isinstance(node, ir.Request):
            effect = prefix.effects.get(f"{firing.id}/{node.slot}")
            if effect is None and node.slot in read_slots - future_slots:
                return False
            if effect and (node.slot in future_slots or effect.request.shape != rules.get_effect_shape(node.effect)):
                return False
    return True


def _is_declared(effect: Effect, rules: CompiledWorkflow, workflows: Collection[str]) -> bool:
    workflow = rules.workflow
    declared: dict[str, Collection[str]] = {
        "tool.call": workflow.tools,
        "agent.tell": workflow.agents,
        "agent.step": workflow.agents,
        "workflow.invoke": workflows,
    }
    return parse_rule_name(effect.id) in rules.rules and all(
        (request.kind not in declared or request.target in declared[request.kind])
        and (not request.shape or rules.get_result_type(request) is not None)
        for request in (effect.request, *effect.request.items)
    )


def _find_first_divergence(prefix: RecordedPrefix, rules: CompiledWorkflow) -> str | None:
    """Return the name of the first rule that `rules` would fire in a different order than in `prefix`, or None.

    Only the rules' conditions are evaluated, not their bodies.
    """
    state = RunState()
    matcher = Matcher(rules.patterns, state)
    for commit in prefix.commits:
        if state.seq >= prefix.state.seq:
            break
        first = commit.events[0]
        if isinstance(first, ev.RuleCommitted) and first.after is None:
            match = _pop_valid_match(matcher)
            if match is None or match.firing != first.firing:
                return match.rule if match else first.rule
        elif _is_external_input(first, state) and (match := _pop_valid_match(matcher)):
            return match.rule
        state.apply_commit(commit)
        for event in commit.events:
            if isinstance(event, ev.FactRecorded):
                matcher.add_fact(state.facts[event.fact])
    return None


def _pop_valid_match(matcher: Matcher) -> RuleMatch | None:
    while (match := matcher.pop_match()) and match.error:
        pass
    return match


def _is_external_input(event: ev.Event, state: RunState) -> bool:
    """Return whether `event` is an external input, which the driver admits only when no rule can fire."""
    if isinstance(event, ev.EffectCompleted | ev.EffectFailed):
        return state.effects[event.effect].request.kind not in ("each", "agent.tell")
    return isinstance(event, ev.InboxTaken | ev.EffectTimedOut | ev.EffectReached | ev.FactConsumed)
