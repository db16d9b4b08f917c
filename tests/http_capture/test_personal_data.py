"""Personal data in a captured response is found however the response splits or escapes it."""

import json
import re
from itertools import batched

import pytest

from tests.support.model_server import RawResponse

TEXT = "Write to annabel@shop.test or pay with 4111 1111 1111 1111."
FRAGMENTS = ["".join(characters) for characters in batched(TEXT, 3, strict=False)]
TOKENS = [
    {"token": token, "logprob": -1.0, "bytes": list(token.encode()), "top_logprobs": [{"token": token}]}
    for token in FRAGMENTS
]
PROGRAM = """
import httpx

def post() -> str:
    return httpx.post(URL + {path!r}, json={{"model": "large", "messages": [], "stream": {is_stream}}}).text

@whip.workflow
def ask(question: str) -> bool:
    text = {call}()
    whip.mark("asked")
    return bool(text)

@whip.tool(repeatable=True)
def post_in_tool() -> bool:
    return bool(post())
"""


def build_stream(items):
    events = "".join(f"data: {item if isinstance(item, str) else json.dumps(item)}\n\n" for item in items)
    return RawResponse(events.encode(), headers={"content-type": "text/event-stream"})


def build_chat_stream(choices):
    choices = [*choices, {"delta": {"content": "Done."}, "finish_reason": "stop"}]
    return build_stream([*({"choices": [{"index": 0, "delta": {}} | choice]} for choice in choices), "[DONE]"])


CHAT = "/v1/chat/completions"
CHOICE = {"message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop", "logprobs": {"content": TOKENS}}
RESPONSES = {
    "content": (CHAT, build_chat_stream({"delta": {"content": text}} for text in FRAGMENTS)),
    "reasoning": (CHAT, build_chat_stream({"delta": {"reasoning_details": [{"text": text}]}} for text in FRAGMENTS)),
    "streamed logprobs": (CHAT, build_chat_stream({"logprobs": {"content": [token]}} for token in TOKENS)),
    "logprobs": (CHAT, RawResponse({"choices": [CHOICE]})),
    "other API": ("/assistant", build_stream({"index": n, "answer": text} for n, text in enumerate(FRAGMENTS))),
}


def iter_values(data, name):
    for key, item in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield from [item] if key == name else iter_values(item, name)


@pytest.mark.parametrize(
    ("kind", "call"), [*((kind, "post") for kind in RESPONSES), ("streamed logprobs", "post_in_tool")]
)
def test_fragments_are_refused_and_redacted(workspace, server, write_app, kind, call):
    path, response = RESPONSES[kind]
    server.answer = lambda request: response
    write_app(PROGRAM.format(path=path, is_stream=kind != "logprobs", call=call))
    assert workspace.project.run(None, {"question": "How?"}).result is True

    error = workspace.cli("pin", "last", "at", "asked", "--as", "case").assert_exit_code(2).err
    assert "(email address)" in error and "(payment card)" in error
    assert workspace.cli("pin", "last", "at", "asked", "--as", "case", "--redact").assert_ok().err == ""

    pin = json.loads((workspace.root / "pins/case.json").read_text())
    fragments = [value for name in ("text", "token", "answer") for value in iter_values(pin, name)]
    content = json.dumps(pin) + "".join(value for value in fragments if isinstance(value, str))
    assert re.findall("annabel|shop.test|1111 1111", content) == []
    assert re.search(r"Write to \w+@\w+\.example or pay with 41\d\d( \d{4}){3}\.", content)
    assert not any(iter_values(pin, "bytes"))


def test_values_in_embedded_json_are_redacted_and_it_stays_valid(workspace, write_app):
    code = """
    @whip.tool(repeatable=True)
    def encode(name: str, address: str) -> str:
        note = "Mail:\\nann@shop.test\\n4111 1111 1111 1111\\t\\u201cbob@shop.test\\u201d"
        return json.dumps([name, address, note])

    @whip.workflow
    def decode(name: str, address: str, email: str) -> list:
        return json.loads(encode(name, address))
    """
    write_app(code, settings='[redaction]\nfields = ["name", "address"]')
    workspace.project.run(None, {"name": "Jos\u00e9 Quint", "address": "1 Elm Road\nLeeds", "email": "ann@shop.test"})
    assert workspace.cli("pin", "last", "--as", "case", "--redact").assert_ok().err == ""

    content = (workspace.root / "pins/case.json").read_text()
    assert re.findall("Quint|Leeds|shop.test|1111 1111", content) == []
    pin = json.loads(content)
    (inputs,), (encoded,) = iter_values(pin, "input"), iter_values(pin, "value")
    name, address, note = json.loads(encoded)
    assert (name, address, note.split("\n")[1]) == (inputs["name"], inputs["address"], inputs["email"])
