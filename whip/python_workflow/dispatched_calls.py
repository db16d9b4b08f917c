"""What a call that an agent framework dispatched has beyond a direct one: a context, a state and a call id."""

from collections.abc import Awaitable

from msgspec.structs import replace

from whip.history.effects import CONTEXT_TAG, Outcome
from whip.python_workflow.context_changes import ContextTracker
from whip.python_workflow.values import ValueCodec, get_record_fields
from whip.schema.types import Json
from whip.schema.validation import InvalidValueError, check_size
from whip.scope import DispatchedTool

_CALL_ID = "tool_call_id"
_MESSAGES = "messages"


class DispatchedCall:
    """A tool call made by an agent framework. Records the tool's changes to its context object, and replays them."""

    def __init__(self, tool: DispatchedTool, codec: ValueCodec) -> None:
        self._tool = tool
        self._codec = codec
        self._state = tool.state if isinstance(tool.state, dict) else get_record_fields(tool.state) or {}
        namespaces = (getattr(tool.function, "__globals__", {}), vars(codec.main_module))
        shared_ids = {id(value) for namespace in namespaces for value in list(namespace.values())}
        self._tracker = ContextTracker(tool.context, codec, shared_ids)

    async def extend_outcome(self, pending: Awaitable[Outcome]) -> Outcome:
        """Await the tool's outcome `pending`, and attach the context and state changes for `restore_outcome`."""
        outcome = await pending
        changes, state = self._tracker.list_changes(), self._get_updated_state(outcome.value)
        try:
            if self._quotes_conversation(outcome.value):
                raise InvalidValueError(f"it has the agent's messages; {self._suggest_inline()}")
            if not (changes or state):
                return outcome
            recorded = list(self._codec.encode_value({"changes": changes, "state": state}))
            check_size(recorded)
        except InvalidValueError as error:
            recorded = [None, ["unrecordable", error.message]]
        if failure := outcome.failure:
            return replace(outcome, failure=replace(failure, fields=failure.fields | {CONTEXT_TAG: recorded}))
        return replace(outcome, types=[CONTEXT_TAG, outcome.types, *recorded])

    def restore_outcome(self, outcome: Outcome) -> Outcome:
        """Apply the context changes in the recorded `outcome`, and return the outcome adapted to the current call's id.

        Raise `InvalidValueError` if the context or state differs from the recorded one.
        """
        recorded = outcome.failure and outcome.failure.fields.get(CONTEXT_TAG)
        if outcome.types and outcome.types[0] == CONTEXT_TAG:
            recorded, outcome = outcome.types[2:], replace(outcome, types=outcome.types[1])
        if recorded:
            context = self._codec.decode_value(*recorded)
            try:
                for name, data in self._get_updated_state(outcome.value).items():
                    if context["state"].get(name) != data:
                        raise InvalidValueError(f"it updated `{name}` in the state, which has another value here")
                self._tracker.apply_changes(context["changes"])
            except InvalidValueError as error:
                raise InvalidValueError(f"{error.message}; {self._suggest_inline()}") from None
        call_id = self._tool.call_id
        return (
            replace(outcome, value=_replace_call_id(outcome.value, call_id)) if call_id and outcome.types else outcome
        )

    def _get_updated_state(self, result: Json) -> dict[str, Json]:
        """Return the current data of the state's fields that `result`, a LangGraph `Command`, updates."""
        names = (name for name in _get_update(result) if name != _MESSAGES and self._state)
        return {name: self._codec.encode_argument(self._state.get(name)) for name in names}

    def _quotes_conversation(self, result: Json) -> bool:
        """Return whether `result` includes a message from the agent's state, whose id differs between executions."""
        messages = _get_update(result).get(_MESSAGES)
        if not isinstance(messages, list):
            return False
        known_ids = {getattr(message, "id", None) for message in self._state.get(_MESSAGES, ())} - {None}
        return any(isinstance(message, dict) and message.get("id") in known_ids for message in messages)

    def _suggest_inline(self) -> str:
        return f"if the tool does no I/O itself, add to whip.toml: [tools.{self._tool.name}] inline = true"


def _get_update(result: Json) -> dict[str, Json]:
    update = result.get("update") if isinstance(result, dict) and "goto" in result else None
    return update if isinstance(update, dict) else {}


def _replace_call_id(data: Json, call_id: str) -> Json:
    """Return `data` with its tool messages addressed to `call_id`, because a regenerated model call has new ids."""
    if isinstance(data, list):
        return [_replace_call_id(item, call_id) for item in data]
    if isinstance(data, dict):
        return {name: call_id if name == _CALL_ID else _replace_call_id(item, call_id) for name, item in data.items()}
    return data
