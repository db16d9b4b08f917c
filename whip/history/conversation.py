"""Presents a run as a conversation, in the same form for every provider, framework and front end."""

from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from itertools import takewhile
from operator import eq
from typing import Literal

from msgspec import Struct

from whip.history import events as ev
from whip.history.effects import MODEL_KINDS, EffectRequest, Outcome
from whip.history.ids import encode_canonical
from whip.history.media import Media, build_media
from whip.history.messages import StepMessage, decode_embedded_json, list_media, list_parts, list_texts
from whip.history.model_exchanges import ModelPrompt, read_prompt, read_reply
from whip.history.run_state import Effect, RunState, get_failure
from whip.history.run_tree import RunTree
from whip.schema.types import Json
from whip.schema.validation import render_value

_HANDOFF_PREFIX = "transfer_to_"  # The Agents SDK and LangGraph name a handoff tool after its target.
_MAX_CANDIDATES = 32
"""How many model calls that ended in the same reply are compared with a request that repeats this reply."""


class RequestedCall(Struct, frozen=True):
    id: str
    name: str
    args: Json


class Message(Struct):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    media: list[Media] = []
    tool_calls: list[RequestedCall] = []
    """The calls that an assistant's message requests. For a tool that no model requested, that tool's own call."""
    name: str = ""
    """The tool of a tool message, or the signal that brought a user message."""
    tool_call_id: str = ""
    error: bool = False
    held: bool = False
    agent: str = ""
    """The agent, the target of a handoff, or else the workflow or the tool that made the model call."""
    model: str = ""
    effect: str = ""
    """The effect that produced the message. Empty for what a request supplied, such as earlier turns."""
    depth: int = 0
    """How many child runs and tools enclose the message."""


class ToolCall(Struct):
    id: str
    name: str
    args: Json
    agent: str
    depth: int
    status: Literal["requested", "completed", "failed", "rejected"] = "requested"
    """"requested" has no outcome. "rejected" got an error without running, as for invalid arguments."""
    result: Json = None
    error: str | None = None
    outward: bool = False
    held: bool = False


class Conversation(Struct):
    messages: list[Message] = []
    tool_calls: list[ToolCall] = []
    """The calls that this run made or its models requested, in order. Those in a supplied history are omitted."""
    tools: list[str] = []
    """The names of the tools that were offered to a model."""


def build_conversation(tree: RunTree) -> Conversation:
    """Return the conversation of `tree`, in the order of its requests. A message that is resent appears once."""
    builder = _ConversationBuilder()
    builder.add_run(tree, 0)
    return Conversation([*filter(None, builder.messages)], builder.tool_calls, list(builder.tools))


def get_message_key(message: Message) -> Hashable:
    """Return what identifies `message` across versions: its content without ids, the model or whether it was held."""
    calls = encode_canonical([(call.name, call.args) for call in message.tool_calls])
    return message.role, message.content, tuple(message.media), calls, message.name, message.error


def find_first_difference(old: Sequence[Message], new: Sequence[Message]) -> int | None:
    """Return the index of the first message that differs or that only one side has, or None if there is none."""
    index = count_common_items(map(get_message_key, old), map(get_message_key, new))
    return None if index == len(old) == len(new) else index


class _Speaker(Struct, frozen=True):
    agent: str
    depth: int


class _OpenCall(Struct):
    """A requested tool call, with its tool message once there is one."""

    call: ToolCall
    message: Message | None = None
    is_answered: bool = False  # Whether a later request has returned its result to the model.


class _EarlierRequest(Struct, frozen=True):
    """An earlier model request that produced (`is_source`) or resent an assistant message with the tool `calls`."""

    prompt: ModelPrompt
    is_source: bool
    calls: deque[_OpenCall]
    caller: _Speaker  # The workflow or the tool that sent it.
    speaker: _Speaker


class _ConversationBuilder:
    """Builds one list of messages from a run's model requests, each of which may resend the conversation so far.

    A request is converted only from the first item in which it differs from the request that led to its last reply.
    """

    def __init__(self) -> None:
        self.messages: list[Message | None] = []
        self.tool_calls: list[ToolCall] = []
        self.tools: dict[str, None] = {}
        self._seen: set[Hashable] = set()
        self._requests_by_reply: dict[Hashable, deque[_EarlierRequest]] = {}
        self._previous = ModelPrompt("", [], False, [])
        self._unexecuted: dict[str, deque[_OpenCall]] = {}
        self._calls_by_id: dict[str, _OpenCall] = {}
        self._calls_by_argument: dict[str, _OpenCall] = {}
        self._signal_indexes: dict[str, deque[int]] = {}

    def add_run(self, tree: RunTree, depth: int) -> None:
        state = tree.state
        speaker = _Speaker(state.start.workflow, depth)
        for entry in _list_entries(state):
            if isinstance(entry, ev.SignalReceived):
                self._add_signal(entry, speaker)
            elif entry.request.kind in MODEL_KINDS:
                agent = entry.request.target if entry.request.kind == "agent.step" else speaker.agent
                self._add_model_call(entry.request, _get_outcome(entry), entry.id, _Speaker(agent, depth))
            elif entry.request.kind == "tool.call":
                self._add_tool_effect(entry, state.is_held(entry), speaker)
            elif child := tree.children.get(entry.id):
                self.add_run(child, depth + 1)

    def _append_message(self, message: Message, speaker: _Speaker) -> Message:
        message.agent, message.depth = speaker.agent, speaker.depth
        self.messages.append(message)
        return message

    def _add_signal(self, signal: ev.SignalReceived, speaker: _Speaker) -> None:
        content = "" if signal.data is None else render_value(signal.data)
        fields = signal.data.values() if isinstance(signal.data, dict) else ()
        for text in {content, *(field for field in fields if isinstance(field, str))}:
            self._signal_indexes.setdefault(text.strip(), deque()).append(len(self.messages))
        self._append_message(Message("user", content, name=signal.name), speaker)

    def _remove_signal(self, content: str) -> str:
        """Remove the message of the signal whose data is `content`, and return the signal's name, or "" if none.

        A model request has sent that data as a user message, so it would otherwise appear twice.
        """
        indexes = self._signal_indexes.get(content.strip())
        while indexes:
            if signal := self.messages[index := indexes.popleft()]:
                self.messages[index] = None
                return signal.name
        return ""

    def _add_tool_effect(self, effect: Effect, is_held: bool, speaker: _Speaker) -> None:
        request, outcome = effect.request, _get_outcome(effect)
        if open_call := self._pop_requested_call(request):
            call, own_calls = open_call.call, []
            call.args = (call.args if isinstance(call.args, dict) else {}) | request.args
            speaker = _Speaker(call.agent, call.depth)
        else:
            call = ToolCall(effect.id, request.target, request.args, speaker.agent, speaker.depth)
            open_call, own_calls = _OpenCall(call), [RequestedCall(call.id, call.name, call.args)]
            self.tool_calls.append(call)
        for nested in effect.outcome.calls if effect.outcome else ():
            self._add_model_call(nested.request, nested.outcome, effect.id, _Speaker(call.name, speaker.depth + 1))
        call.outward, call.held = effect.outward, is_held
        if outcome:
            call.status, call.result = "failed" if outcome.failure else "completed", outcome.value
            call.error = outcome.failure.reason if outcome.failure else None
        content = call.error or ("" if call.result is None else render_value(call.result))
        message = Message("tool", content, [], own_calls, call.name, call.id, call.status == "failed", is_held)
        message.effect = effect.id
        open_call.message = self._append_message(message, speaker)

    def _pop_requested_call(self, request: EffectRequest) -> _OpenCall | None:
        """Return the model's call that the tool effect `request` executes. The application may add arguments."""
        waiting = self._unexecuted.get(request.target) or self._unexecuted.get(request.target.rpartition(".")[2])
        while waiting and waiting[0].is_answered:
            waiting.popleft()
        if not waiting:
            return None
        matches = (
            index
            for index, other in enumerate(waiting)
            if not other.is_answered
            and isinstance(args := other.call.args, dict)
            and all(request.args.get(name) == value for name, value in args.items())
        )
        open_call = waiting[index := next(matches, 0)]
        del waiting[index]
        return open_call

    def _add_model_call(self, request: EffectRequest, outcome: Outcome | None, effect: str, caller: _Speaker) -> None:
        if request.kind == "model.call" and request.target == "embeddings":
            return
        prompt = read_prompt(request)
        self.tools |= dict.fromkeys(prompt.tools)
        speaker = self._add_prompt(prompt, caller, infers_agent=request.kind == "model.call")
        self._previous = prompt
        if outcome is None:
            return
        if outcome.failure:
            message = Message("assistant", outcome.failure.reason, error=True)
        else:
            message = _convert_message(read_reply(request, outcome))
            self._register_reply(message, prompt, caller, speaker)
        message.effect, message.model = effect, outcome.usage.model if outcome.usage else ""
        self._append_message(message, speaker)

    def _register_reply(self, message: Message, prompt: ModelPrompt, caller: _Speaker, speaker: _Speaker) -> None:
        calls = deque[_OpenCall]()
        for requested in message.tool_calls:
            open_call = _OpenCall(ToolCall(requested.id, requested.name, requested.args, speaker.agent, speaker.depth))
            calls.append(open_call)
            self.tool_calls.append(open_call.call)
            self._unexecuted.setdefault(requested.name, deque()).append(open_call)
            self._calls_by_id[requested.id] = open_call
            arguments = requested.args.values() if isinstance(requested.args, dict) else ()
            self._calls_by_argument |= {text: open_call for text in arguments if isinstance(text, str)}
        keys = _list_keys(message)
        self._seen.update(keys)
        self._register_request(keys[-1], _EarlierRequest(prompt, True, calls, caller, speaker))

    def _register_request(self, reply_key: Hashable, request: _EarlierRequest) -> None:
        self._requests_by_reply.setdefault(reply_key, deque(maxlen=_MAX_CANDIDATES)).appendleft(request)

    def _infer_speaker(self, prompt: ModelPrompt, earlier: _EarlierRequest | None, caller: _Speaker) -> _Speaker:
        """Infer which agent sent the model request `prompt`, from handoffs and tool arguments. Default to `caller`."""
        if earlier and earlier.caller == caller:
            names = (other.call.name for other in earlier.calls if other.call.name.startswith(_HANDOFF_PREFIX))
            return _Speaker(next(names, earlier.speaker.agent).removeprefix(_HANDOFF_PREFIX), earlier.speaker.depth)
        if len(prompt.items) == 1 and (messages := prompt.parse_items(0)):  # A sub-agent gets a tool's argument.
            delegating = self._calls_by_argument.get(_convert_message(messages[0]).content)
            if delegating and not (delegating.is_answered or delegating.message):
                return _Speaker(delegating.call.name, delegating.call.depth + 1)
        return caller

    def _add_prompt(self, prompt: ModelPrompt, caller: _Speaker, *, infers_agent: bool) -> _Speaker:
        """Append the messages of the model request `prompt` that the conversation lacks, and return its sender.

        These are all messages after its last assistant reply, and those before that which have not been seen.
        """
        end, reply_key = _find_last_reply(prompt)
        earlier, start = self._find_earlier_request(prompt, reply_key, end)
        speaker = self._infer_speaker(prompt, earlier, caller) if infers_agent else caller
        known_system = (earlier.prompt if earlier else self._previous).system
        system = [Message("system", prompt.system)] if prompt.system not in ("", known_system) else []
        calls = earlier.calls if earlier else deque()
        if reply_key is not None:
            self._register_request(reply_key, _EarlierRequest(prompt, False, calls, caller, speaker))
        elif start := len(self._previous.items):  # An application may resend its own messages and omit the replies.
            start *= start < len(prompt.items) and prompt.items[:start] == self._previous.items
        history = [*map(_convert_message, prompt.parse_items(start, end))]
        recent = [*map(_convert_message, prompt.parse_items(max(start, end)))]
        names = {call.id: call.name for message in history for call in message.tool_calls}
        added = [*system, *(message for message in history if not self._seen.issuperset(_list_keys(message)))]
        for message in (*history, *recent):
            message.name = message.name or names.get(message.tool_call_id, "") * (message.role == "tool")
            self._seen.update(_list_keys(message))
        for message in recent:
            if message.role == "user":
                message.name = self._remove_signal(message.content)
            open_call = self._pop_answered_call(message, calls if reply_key else None)
            if open_call is None:
                added.append(message)
            elif not _record_answer(open_call, message):  # It precedes the system prompt of a handoff.
                self._append_message(message, _Speaker(open_call.call.agent, open_call.call.depth))
        for message in added:
            self._append_message(message, speaker)
        return speaker

    def _find_earlier_request(
        self, prompt: ModelPrompt, reply_key: Hashable, reply_end: int
    ) -> tuple[_EarlierRequest | None, int]:
        """Return the earlier request that shares the most leading items with `prompt`, and the number of those items.

        Only the requests that produced or resent the assistant message `reply_key` are considered.
        """
        best, best_count = None, -1
        for earlier in self._requests_by_reply.get(reply_key, ()):
            old, new = earlier.prompt.items, prompt.items
            # Comparing only the ends of the request that produced the reply keeps the time linear.
            has_same_ends = 0 < len(old) < reply_end and (old[0], old[-1]) == (new[0], new[len(old) - 1])
            count = len(old) if earlier.is_source and has_same_ends else count_common_items(old, new)
            is_extended = count == len(old)
            count = min(count, reply_end - 1) if earlier.is_source else count
            if count > best_count:
                best, best_count = earlier, count
            if is_extended:
                break
        return best, max(best_count, 0)

    def _pop_answered_call(self, result: Message, calls: deque[_OpenCall] | None) -> _OpenCall | None:
        """Remove and return the tool call in `calls` that the tool message `result` answers, or None.

        `calls` is None if the request has no history because the server keeps it. The call is then found by id.
        """
        if result.role != "tool":
            return None
        if calls is None:
            return self._calls_by_id.pop(result.tool_call_id, None)
        by_id = (index for index, other in enumerate(calls) if result.tool_call_id == other.call.id != "")
        by_name = (index for index, other in enumerate(calls) if result.name == other.call.name)
        if (index := next(by_id, None)) is None and (index := next(by_name, None)) is None:
            return None
        open_call = calls[index]
        del calls[index]
        return open_call


def _record_answer(open_call: _OpenCall, result: Message) -> bool:
    """Record the tool message `result` as the answer to `open_call`.

    Return whether the conversation already has a message for that answer, which is then updated.
    """
    call, open_call.is_answered = open_call.call, True
    if message := open_call.message:
        message.content, message.media = result.content, result.media
        return True
    result.name, result.tool_call_id = call.name, call.id
    if result.error:
        call.status, call.error = "rejected", result.content
    else:
        call.status, call.result = "completed", decode_embedded_json(result.content)
    return False


def _list_entries(state: RunState) -> list[Effect | ev.SignalReceived]:
    """Return the effects and signals of `state` in order. A queued signal is placed after the wait that received it."""
    wait_seqs: dict[str, deque[int]] = {}
    entries: list[tuple[int, Effect | ev.SignalReceived]] = []
    for effect in state.effects.values():
        entries.append((effect.requested_seq, effect))
        if effect.request.kind == "signal.wait" and effect.status == "completed":
            wait_seqs.setdefault(effect.request.target, deque()).append(effect.settled_seq)
    for received in state.signals:
        if isinstance(signal := received.message, ev.SignalReceived):
            seqs = wait_seqs.get(signal.name)
            entries.append((seqs.popleft() if seqs else received.seq, signal))
    return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]


def _get_outcome(effect: Effect) -> Outcome | None:
    """Return the outcome that the program saw, or None if `effect` is pending."""
    return Outcome(failure=get_failure(effect)) if effect.status in ("timed_out", "cancelled") else effect.outcome


def _find_last_reply(prompt: ModelPrompt) -> tuple[int, Hashable]:
    """Return the index after the last assistant item of `prompt` and that item's key, or (0, None)."""
    for index in reversed(range(len(prompt.items))):
        for message in prompt.parse_items(index, index + 1):
            if message["role"] == "assistant":
                return index + 1, _list_keys(_convert_message(message))[-1]
    return 0, None


def _list_keys(message: Message) -> list[Hashable]:
    """Return keys of the parts of `message` that survive a framework's rewriting of ids and whitespace."""
    calls = (encode_canonical((call.name, call.args)) for call in message.tool_calls)
    return [(message.role, "".join(message.content.split()), *message.media), *calls]


def _convert_message(message: StepMessage) -> Message:
    content, parts = message.get("content"), message.get("media", [])
    if message["role"] == "tool" and (blocks := list_parts(content)):
        texts, parts = list_texts(blocks), list_media(blocks)
        content = "\n".join(texts) if texts or parts else content
    return Message(
        message["role"],
        "" if content is None else render_value(content),
        [*map(build_media, parts)],
        [RequestedCall(call["id"], call["name"], call["args"]) for call in message.get("calls", ())],
        message.get("name", ""),
        message.get("id", ""),
        bool(message.get("error")),
    )


def count_common_items(old: Iterable[object], new: Iterable[object]) -> int:
    return sum(takewhile(bool, map(eq, old, new, strict=False)))
