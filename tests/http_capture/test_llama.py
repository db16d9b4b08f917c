"""Calls through the SDKs against a real llama-server. `.ci/llama` provides the server and a small model."""

import pytest

pytestmark = pytest.mark.llama

APP = """
import anthropic, openai, whip

def ask(text):
    messages = [{"role": "user", "content": text}]
    if "API" == "messages":
        with anthropic.Anthropic(base_url="URL", api_key="none").messages.stream(
            model="small", messages=messages, max_tokens=12
        ) as stream:
            return "".join(stream.text_stream)
    client = openai.OpenAI(base_url="URL/v1", api_key="none")
    stream = client.chat.completions.create(model="small", messages=messages, max_tokens=12, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

@whip.workflow
def quiz(country: str) -> list[str]:
    city = ask(f"What is the capital of {country}?")
    whip.mark("recalled")
    return [city, ask(f"{city} Which city was that?")]
"""


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_streamed_prefix_is_replayed_without_request(workspace, llama, api):
    workspace.write("whip.toml", llama.format_toml("openai", 12))
    workspace.write("app.py", APP.replace("URL", llama.address).replace("API", api))
    workspace.write_variant("Which city", "Which capital", of="app.py", name="new.py")
    run = workspace.project.run("app.py", {"country": "France"})
    workspace.project.pin(run.id, at="recalled", name="case")
    assert llama.count_new_requests() == 2
    assert all(effect.usage.input_tokens and effect.usage.output_tokens for effect in workspace.project.effects(run.id))

    case = workspace.project.suppose("case", program="new.py").cases[0]

    assert (case.mode, case.result[0], llama.count_new_requests()) == ("prefix-replay", run.result[0], 1)
