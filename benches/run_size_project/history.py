"""Python workflows whose requests repeat a growing history or an image."""

from pathlib import Path

from history_tools import continue_transcript, fetch_page, measure_image

import whip

BASE_URL = Path(__file__).with_name("base_url.txt").read_text()
PARAMETERS = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOLS = [{"type": "function", "function": {"name": "fetch_page", "description": "A page.", "parameters": PARAMETERS}}]


@whip.workflow
def research(count: int) -> str:
    import json

    import openai

    client = openai.OpenAI(base_url=BASE_URL, api_key="none")
    messages = [{"role": "user", "content": str(count)}]
    while True:
        message = client.chat.completions.create(model="mock", messages=messages, tools=TOOLS).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            page = fetch_page(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": page})


@whip.tool(repeatable=True)
def choose_page(messages: list[dict]) -> int:
    return len(messages) // 2


@whip.workflow
def pass_history(count: int) -> int:
    messages = []
    while (number := choose_page(messages)) < count:
        messages.append({"role": "assistant", "calls": [{"name": "fetch_page", "args": {"number": number}}]})
        messages.append({"role": "tool", "content": fetch_page(number)})
    return len(messages)


@whip.workflow
def transcribe(count: int) -> int:
    transcript = ""
    for _ in range(count):
        transcript += continue_transcript(transcript)
    return len(transcript)


@whip.workflow
def describe(count: int, image: str) -> int:
    return measure_image(image) + measure_image(f"data:image/png;base64,{image}")
