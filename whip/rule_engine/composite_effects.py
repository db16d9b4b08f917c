"""Effects that consist of other effects: `each` and agent turns.

The next part of each is derived from the log alone, so recovery and regeneration only have to handle model calls,
tool calls and commands.

An `agent.step` is one model call of an agent turn. Its messages are
`{role: "user", content}`, `{role: "assistant", content, calls: [{id, name, args}]}` and
`{role: "tool", id, content, error}`, and its value is `{content, calls, value}`.
"""

from collections import deque

from whip.history.effects import EffectRequest, Failure, Outcome
from whip.history.run_state import Effect, EffectParts, RunState, get_failure
from whip.program.spec import Agent
from whip.rule_engine.compiler import CompiledWorkflow
from whip.schema.digest import compute_digest
from whip.schema.types import Json
from whip.schema.validation import InvalidValueError, render_value

type Progress = dict[str, EffectRequest] | Outcome
"""The parts to request next, by id (possibly none), or the outcome of the composite effect."""


class TurnQueue:
    """A FIFO queue of one run's agent turns that enforces each agent's capacity."""

    def __init__(self, agents: dict[str, Agent]) -> None:
        self._agents = agents
        self._waiting: dict[str, deque[Effect]] = {}
        self._running: dict[str, list[Effect]] = {}

    def add_turn(self, turn: Effect) -> None:
        if turn.started:
            self._running.setdefault(turn.request.target, []).append(turn)
        else:
            self._waiting.setdefault(turn.request.target, deque()).append(turn)

    def pop_startable_turn(self) -> Effect | None:
        for name, waiting in self._waiting.items():
            running = self._running[name] = [t for t in self._running.get(name, ()) if t.status == "pending"]
            while waiting and len(running) < self._agents[name].capacity:
                if (turn := waiting.popleft()).status == "pending":
                    running.append(turn)
                    return turn
        return None


def advance_each(each: Effect) -> Progress:
    items, parts = each.request.items, each.parts or EffectParts()
    if parts.first_failed:
        return Outcome(failure=get_failure(parts.first_failed))
    requested_count = len(parts.effects)
    if requested_count == len(items) and not parts.pending:
        return Outcome([part.outcome and part.outcome.value for part in parts.effects])
    free_slots = each.request.args.get("limit", len(items)) - parts.pending
    end = min(requested_count + free_slots, len(items))
    return {f"{each.id}/{index + 1}": items[index] for index in range(requested_count, end)}


def advance_turn(turn: Effect, state: RunState, rules: CompiledWorkflow) -> Progress:
    parts, agent = turn.parts or EffectParts(), rules.workflow.agents[turn.request.target]
    if parts.pending or not turn.started:
        return {}
    steps = [part for part in parts.effects if part.request.kind == "agent.step"]
    if not steps:
        messages: list[Json] = [{"role": "user", "content": turn.request.prompt}]
        return {f"{turn.id}/1": _build_step_request(turn, agent, messages, rules)}
    last = steps[-1]
    if last.status != "completed" or last.outcome is None:
        return Outcome(failure=get_failure(last))
    response = last.outcome.value
    if not response.get("calls"):
        return Outcome(response.get("value") if turn.request.shape else build_turn_fact(turn))
    if len(steps) >= agent.max_turns:  # Checked first, so that no tool runs whose result the model would never see.
        return Outcome(failure=Failure("max_turns", f"`{agent.name}` had not finished after {len(steps)} turns"))

    calls = {f"{last.id}.{number}": call for number, call in enumerate(response["calls"], 1)}
    new_requests = {
        key: _build_tool_request(call, agent, rules) for key, call in calls.items() if key not in state.effects
    }
    if requests := {key: request for key, request in new_requests.items() if isinstance(request, EffectRequest)}:
        return requests
    assistant_message = {"role": "assistant"} | {key: value for key, value in response.items() if key != "value"}
    results = [_build_tool_message(call, state.effects.get(key), new_requests.get(key)) for key, call in calls.items()]
    messages = [*last.request.args["messages"], assistant_message, *results]
    return {f"{turn.id}/{len(steps) + 1}": _build_step_request(turn, agent, messages, rules)}


def build_turn_fact(turn: Effect, value: Json = None) -> dict[str, Json]:
    """Build the `AgentTurn` fact of the finished `turn`."""
    last = turn.parts.effects[-1].outcome if turn.parts else None
    summary = (last.value.get("content") if last else None) or ("" if value is None else render_value(value))
    return {"agent": turn.request.target, "summary": summary}


def _build_step_request(turn: Effect, agent: Agent, messages: list[Json], rules: CompiledWorkflow) -> EffectRequest:
    args = {"instructions": agent.instructions, "tools": list(agent.tools), "messages": messages}
    if agent.tools:  # The model sees the tool signatures, so they are part of the request's identity.
        args["signatures"] = compute_digest([rules.workflow.tools[name].params for name in agent.tools])
    return EffectRequest("agent.step", agent.name, args, "", agent.provider, turn.request.shape)


def _build_tool_request(call: Json, agent: Agent, rules: CompiledWorkflow) -> EffectRequest | str:
    """Return the request for the model's tool `call`, or an error message for the model if the call is invalid."""
    if call["name"] not in agent.tools:
        return f"there is no tool {call['name']!r}; the tools are: {', '.join(agent.tools) or 'none'}"
    try:
        return rules.compile_tool_call(call["name"])(call["args"])
    except InvalidValueError as error:
        return f"invalid arguments: {error.message}"


def _build_tool_message(call: Json, effect: Effect | None, rejection: EffectRequest | str | None) -> dict[str, Json]:
    if effect and effect.status == "completed" and effect.outcome:
        content, error = "done" if effect.outcome.value is None else render_value(effect.outcome.value), False
    else:
        content, error = get_failure(effect).reason if effect else str(rejection), True
    return {"role": "tool", "id": call["id"], "content": content, "error": error}
