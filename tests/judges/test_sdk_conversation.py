"""The conversation of an agent that calls its model through an SDK, with an image and a model call inside a tool."""

import pytest

from tests.support.model_server import Completion, ModelServer

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
APP = """
import json, openai, whip

client = openai.OpenAI(base_url=URL, api_key="none")
INSTRUCTION = "Answer in English."

def ask(messages):
    tools = [{"type": "function", "function": {"name": name}} for name in ("inspect_parcel", "escalate")]
    with client.chat.completions.stream(model="mock", messages=messages, tools=tools) as stream:
        message = stream.get_final_completion().choices[0].message
    messages.append(message.model_dump(include={"role", "content", "tool_calls"}))
    return message

@whip.tool(repeatable=True)
def inspect_parcel(order: str) -> str:
    messages = [{"role": "user", "content": f"Assess {order}."}]
    return client.chat.completions.create(model="mock", messages=messages).choices[0].message.content[:7]

@whip.workflow
def support(question: str) -> int:
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PIXEL"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": question}, image]}]
    (call,) = ask(messages).tool_calls
    result = inspect_parcel(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    whip.mark("inspected")
    messages.append({"role": "user", "content": INSTRUCTION})
    return len(ask(messages).content)

whip.gauge(support)(whip.judges.called("inspect_parcel", {"order": "A1"}, times=1))
whip.gauge(support)(whip.judges.not_called("escalate"))
whip.gauge(support)(whip.judges.max_steps(2))
whip.gauge(support)(whip.judges.contains("Désolé", of="reply"))
"""


def build_reply(request):
    if request.prompt == "Assess A1.":
        return "Crushed at one corner."
    if not request.tool_results:
        return Completion(calls=[("inspect_parcel", {"order": "A1"})])
    return "Désolé." if "French" in str(request.body) else "Sorry <b>about that</b>."


@pytest.fixture
def supposition(workspace):
    with ModelServer(build_reply) as server:
        workspace.write("app.py", APP.replace("URL", repr(server.base_url())).replace("PIXEL", PIXEL))
        workspace.write_variant("English", "French", of="app.py", name="new.py")
        run = workspace.project.run("app.py", {"question": "Is it broken?"})
        workspace.project.pin(run.id, name="case", at="inspected")
        return workspace.project.suppose("case", program="new.py")


@pytest.mark.slow
def test_judges_log_diff_and_search_read_captured_calls(workspace, supposition):
    verdicts = {name: reading.ok for name, reading in supposition.cases[0].readings.items() if "." not in name}
    expected = {"called_inspect_parcel": True, "not_called_escalate": True, "max_steps": False, "reply_contains": True}
    assert verdicts == expected
    (run,) = workspace.project.runs()
    assert workspace.cli("log", run.id).assert_ok().out.splitlines() == [
        "user       Is it broken?",
        "           [image/png, 70 bytes, checksum fd3ff068]",
        "[support · mock]",
        'assistant  calls inspect_parcel(order "A1")',
        "    user       Assess A1.",
        "    [inspect_parcel · mock]",
        "    assistant  Crushed at one corner.",
        "tool       inspect_parcel -> Crushed",
        "user       Answer in English.",
        "assistant  Sorry <b>about that</b>.",
    ]
    assert "effect.requested" in workspace.cli("log", run.id, "--events").out
    assert workspace.cli("log", run.id, "--json").rows[0]["type"] == "run.started"
    assert workspace.cli("diff", "case").out.splitlines()[-5:] == [
        "── the conversations part at message 6 ──",
        "- user       Answer in English.",
        "- assistant  Sorry <b>about that</b>.",
        "+ user       Answer in French.",
        "+ assistant  Désolé.",
    ]
    texts = ("in english", "about that", "one corner", "assess a1", "escalate", PIXEL[:20], "127.0.0.1", "assistant")
    assert [text for text in texts if workspace.project.runs(contains=text)] == list(texts[:4])


@pytest.mark.browser
def test_report_shows_the_image_and_marks_where_the_versions_part(workspace, supposition, browser):
    workspace.project.report("new.py")
    assert (workspace.root / "report.html").read_text().count(PIXEL) == 1
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.goto((workspace.root / "report.html").as_uri())
        page.locator("button.case").click()
        dialog = page.get_by_role("dialog")
        assert dialog.locator(".message img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 1
        assert dialog.locator("div.parting").inner_text() == "the conversations part at message 6"
        assert dialog.locator("li.parting :is(del, ins)").all_text_contents() == ["English", "French"]
        assert dialog.locator(".old .assistant .content").inner_text() == "Sorry <b>about that</b>."
