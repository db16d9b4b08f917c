"""The conversation of model calls that were recorded in each provider's own format."""

import json

import pytest

from whip.history import events as ev
from whip.history import model_exchanges
from whip.history.conversation import build_conversation
from whip.history.effects import EffectRequest, Failure
from whip.history.media import Media
from whip.history.run_state import RunState
from whip.history.run_tree import RunTree

IMAGE_URL = "data:image/png;base64,aGk="
ARGS = {"order": "A1"}


def record_conversation(*steps):
    """Return the conversation of `steps`: events, or the API, request body and response body of a model call."""
    events = [ev.RunStarted("run", "support", "", {})]
    for index, step in enumerate(steps):
        if isinstance(step, tuple):
            api, body, response = step
            effect, request = f"main@/{index}", EffectRequest("model.call", api, {"body": body})
            outcome = ev.EffectFailed(effect, response) if isinstance(response, Failure) else None
            events += ev.EffectRequested(effect, request), outcome or ev.EffectCompleted(effect, {"body": response})
        else:
            events.append(step)
    return build_conversation(RunTree("run", RunState.from_commits([ev.Commit(0, events)])))


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def build_chat_call(messages, reply):
    """`messages` alternate between the user and the assistant, unless they are dicts."""
    items = [
        m if isinstance(m, dict) else build_message(("user", "assistant")[i % 2], m) for i, m in enumerate(messages)
    ]
    message = reply if isinstance(reply, dict) else build_message("assistant", reply)
    return "chat", {"messages": items}, reply if isinstance(reply, Failure) else {"choices": [{"message": message}]}


def build_tool_request(name, args, call_id="c1"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
    return build_message("assistant", "Checking.", tool_calls=[call])


def list_contents(conversation):
    return [message.content for message in conversation.messages]


def build_chat_calls():
    parts = [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": IMAGE_URL}}]
    first = [build_message("developer", "Be brief."), build_message("user", parts)]
    request = build_tool_request("lookup", ARGS)
    second = [*first, request, build_message("tool", '{"days":2}', tool_call_id="c1")]
    return build_chat_call(first, request), build_chat_call(second, "Soon.")


def build_responses_calls(is_stateful=False):
    def build_output(text):
        return build_message("assistant", [{"type": "output_text", "text": text}], type="message")

    parts = [{"type": "input_text", "text": "Where?"}, {"type": "input_image", "image_url": IMAGE_URL}]
    first = {"instructions": "Be brief.", "input": [build_message("user", parts)]}
    call = {"type": "function_call", "id": "fc", "call_id": "c1", "name": "lookup", "arguments": json.dumps(ARGS)}
    output = [{"type": "reasoning", "summary": []}, build_output("Checking."), call]
    result = {"type": "function_call_output", "call_id": "c1", "output": '{"days":2}'}
    second = first | {"input": [result] if is_stateful else [*first["input"], *output, result]}
    return ("responses", first, {"output": output}), ("responses", second, {"output": [build_output("Soon.")]})


def build_anthropic_calls():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
    text = {"type": "text", "text": "Where?"}
    cached = build_message("user", [text, image | {"cache_control": {"type": "ephemeral"}}])
    call = {"type": "tool_use", "id": "c1", "name": "lookup", "input": ARGS}
    reply = build_message("assistant", [{"type": "thinking"}, {"type": "text", "text": "Checking."}, call])
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": '{"days":2}'}]}
    first = {"system": [{"type": "text", "text": "Be brief."}], "messages": [cached]}
    second = first | {"messages": [build_message("user", [text, image]), reply, build_message("user", [result])]}
    return ("messages", first, reply), ("messages", second, build_message("assistant", [text | {"text": "Soon."}]))


def build_gemini_calls():
    user = {"role": "user", "parts": [{"text": "Where?"}, {"inlineData": {"mimeType": "image/png", "data": "aGk="}}]}
    parts = [
        {"text": "Hmm", "thought": True},
        {"text": "Checking."},
        {"functionCall": {"name": "lookup", "args": ARGS}},
    ]
    reply = {"role": "model", "parts": parts}
    result = {"role": "user", "parts": [{"functionResponse": {"name": "lookup", "response": {"days": 2}}}]}
    first = {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [user]}
    last = {"candidates": [{"content": {"parts": [{"text": "Soon."}]}}]}
    second = first | {"contents": [user, reply, result]}
    return ("gemini", first, {"candidates": [{"content": reply}]}), ("gemini", second, last)


@pytest.mark.parametrize(
    "calls",
    [
        build_chat_calls(),
        build_responses_calls(),
        build_responses_calls(is_stateful=True),
        build_anthropic_calls(),
        build_gemini_calls(),
    ],
    ids=["chat", "responses", "stateful-responses", "messages", "gemini"],
)
@pytest.mark.parametrize("is_tool_effect", [False, True])
def test_every_api_gives_the_same_conversation(calls, is_tool_effect):
    request = ev.EffectRequested("main@/tool", EffectRequest("tool.call", "lookup", ARGS))
    tool_events = [request, ev.EffectCompleted("main@/tool", {"days": 2})] * is_tool_effect
    conversation = record_conversation(calls[0], *tool_events, calls[1])
    assert [(m.role, m.content, m.name, m.media) for m in conversation.messages] == [
        ("system", "Be brief.", "", []),
        ("user", "Where?", "", [Media("image", "image/png", IMAGE_URL)]),
        ("assistant", "Checking.", "", []),
        ("tool", '{"days":2}', "lookup", []),
        ("assistant", "Soon.", "", []),
    ]
    assert [(c.name, c.args, c.status, c.result) for c in conversation.tool_calls] == [
        ("lookup", ARGS, "completed", {"days": 2})
    ]


@pytest.mark.parametrize("window", [99, 3])
def test_repeated_words_are_new_turns_and_resent_turns_are_not(window):
    turns = ["yes", "OK"] * 4
    calls = [build_chat_call(turns[: index + 1][-window:], "OK") for index in range(0, 8, 2)]
    assert list_contents(record_conversation(*calls)) == turns


def test_summary_of_a_compacted_history_is_shown():
    calls = [build_chat_call(["a"], "b"), build_chat_call(["summary", "b", "c"], "d")]
    assert list_contents(record_conversation(*calls)) == ["a", "b", "summary", "c", "d"]


def test_supplied_history_has_no_calls_of_this_run():
    history = ["Refund it.", build_tool_request("refund", ARGS), build_message("tool", "done", tool_call_id="c1")]
    conversation = record_conversation(build_chat_call([*history, "Done.", "Thanks."], "Welcome."))
    assert list_contents(conversation) == ["Refund it.", "Checking.", "done", "Done.", "Thanks.", "Welcome."]
    assert conversation.tool_calls == []
    assert [bool(message.effect) for message in conversation.messages] == [False] * 5 + [True]


def test_handoff_shows_the_new_system_prompt_and_no_earlier_message():
    user, request = build_message("user", "Refund it."), build_tool_request("transfer_to_billing", {})
    result = build_message("tool", "transferred", tool_call_id="c1")
    calls = [
        build_chat_call([build_message("system", "Triage."), user], request),
        build_chat_call([build_message("system", "Billing."), user, request, result], "Done."),
    ]
    expected = ["Triage.", "Refund it.", "Checking.", "transferred", "Billing.", "Done."]
    assert list_contents(record_conversation(*calls)) == expected
    assert [message.agent for message in record_conversation(*calls).messages] == ["support"] * 4 + ["billing"] * 2


def test_agent_used_as_a_tool_is_nested_under_its_name():
    request = build_tool_request("ask_expert", {"input": "Is it allowed?"})
    calls = [
        build_chat_call(["Refund it."], request),
        build_chat_call(["Is it allowed?"], "Yes."),
        build_chat_call(["Refund it.", request, build_message("tool", "Yes.", tool_call_id="c1")], "Done."),
    ]
    speakers = [(message.agent, message.depth) for message in record_conversation(*calls).messages]
    assert speakers == [("support", 0)] * 2 + [("ask_expert", 1)] * 2 + [("support", 0)] * 2


def test_concurrent_agents_with_equal_calls_keep_their_own_results():
    request = build_tool_request("lookup", ARGS)
    first = [build_chat_call([name], request) for name in "ab"]
    second = [build_chat_call([n, request, build_message("tool", f"for {n}", tool_call_id="c1")], "OK") for n in "ab"]
    assert [call.result for call in record_conversation(*first, *second).tool_calls] == ["for a", "for b"]


def test_retry_after_a_failure_repeats_no_message():
    calls = [build_chat_call(["a"], "b"), *(build_chat_call("abc", reply) for reply in (Failure("refusal", "no"), "d"))]
    conversation = record_conversation(*calls)
    assert list_contents(conversation) == ["a", "b", "c", "no", "d"]
    assert conversation.messages[3].error


def test_signal_that_is_sent_to_the_model_appears_once():
    signal = ev.SignalReceived("message", {"text": "c"})
    conversation = record_conversation(build_chat_call(["a"], "b"), signal, build_chat_call("abc", "d"))
    assert [(m.content, m.name) for m in conversation.messages] == [("a", ""), ("b", ""), ("c", "message"), ("d", "")]


def test_each_message_is_converted_a_bounded_number_of_times(monkeypatch):
    converted, parse_item = [], model_exchanges.parse_item
    monkeypatch.setattr(model_exchanges, "parse_item", lambda item: converted.append(item) or parse_item(item))
    turns = [str(index) for index in range(400)]
    conversation = record_conversation(
        *(build_chat_call(turns[: index + 1], turns[index + 1]) for index in range(0, 400, 2))
    )
    assert list_contents(conversation) == turns
    assert len(converted) <= 4 * len(turns)
