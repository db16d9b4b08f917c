"""One support agent, written against each SDK. It has a reading tool, a writing tool and a mark between them."""

from textwrap import dedent

from tests.support.model_server import Completion

_AGENT = """
INSTRUCTION = "Offer an aisle seat."

@whip.tool(repeatable=True)
def find_booking(name: str) -> str:
    called("find_booking", name)
    return f"booking of {name}"

@whip.tool(stand_in=lambda name, seat: f"moved {name} to {seat}")
def change_seat(name: str, seat: str) -> str:
    called("change_seat", name, seat)
    return f"moved {name} to {seat}"

TOOLS = {"find_booking": find_booking, "change_seat": change_seat}

@whip.workflow
ASYNC def support(name: str) -> str:
    messages = [{"role": "user", "content": name}]
    while True:
        text, calls = AWAIT ask(messages)
        if not calls:
            return text
        for call_id, tool, arguments in calls:
            messages.append(format_result(call_id, TOOLS[tool](**arguments)))
            if tool == "find_booking":
                whip.mark("found")
                messages.append({"role": "user", "content": INSTRUCTION})

@whip.gauge(support, at_least=0.5)
def has_window(record):
    return record["result"] == f"I moved {record['input']['name']} to window"
"""
_CHAT = """
def format_result(call_id, result):
    return {"role": "tool", "tool_call_id": call_id, "content": result}

ASYNC def ask(messages):
    reply = AWAIT create(model=MODEL, messages=messages, stream=STREAM)
    text, calls = "", []
    if STREAM:
        ASYNC for chunk in reply:
            text += chunk.choices[0].delta.content or ""
            for part in chunk.choices[0].delta.tool_calls or ():
                calls += [[part.id, part.function.name, ""]] * bool(part.id)
                calls[-1][2] += part.function.arguments
    else:
        text = reply.choices[0].message.content
        calls = [(c.id, c.function.name, c.function.arguments) for c in reply.choices[0].message.tool_calls or ()]
    tool_calls = [{"id": i, "type": "function", "function": {"name": n, "arguments": a}} for i, n, a in calls]
    messages.append({"role": "assistant", "content": text, "tool_calls": tool_calls})
    return text, [(i, n, json.loads(a)) for i, n, a in calls]
"""
_OPENAI = """
import openai
MODEL, client = "large", openai.PREFIXOpenAI(base_url=URL + "/v1", api_key="none")
create = client.chat.completions.create
"""
_LITELLM = """
import functools, litellm
MODEL = "{provider}/large"
create = functools.partial(litellm.acompletion if "ASYNC" else litellm.completion, api_base={url}, api_key="none")
"""
_RESPONSES = """
def format_result(call_id, result):
    return {"type": "function_call_output", "call_id": call_id, "output": result}

ASYNC def ask(messages):
    if STREAM:
        ASYNC with client.responses.stream(model=MODEL, input=messages) as stream:
            reply = AWAIT stream.get_final_response()
    else:
        reply = AWAIT client.responses.create(model=MODEL, input=messages)
    calls = [item for item in reply.output if item.type == "function_call"]
    messages += [call.model_dump(include={"type", "call_id", "name", "arguments"}) for call in calls]
    return reply.output_text, [(call.call_id, call.name, json.loads(call.arguments)) for call in calls]
"""
_MESSAGES = """
import anthropic
client = anthropic.PREFIXAnthropic(base_url=URL, api_key="none")

def format_result(call_id, result):
    return {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]}

ASYNC def ask(messages):
    if STREAM:
        ASYNC with client.messages.stream(model="large", messages=messages, max_tokens=100) as stream:
            reply = AWAIT stream.get_final_message()
    else:
        reply = AWAIT client.messages.create(model="large", messages=messages, max_tokens=100)
    messages.append({"role": "assistant", "content": reply.content})
    text = "".join(block.text for block in reply.content if block.type == "text")
    return text, [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
"""
_CLIENTS = {
    "chat": _OPENAI + _CHAT,
    "responses": _OPENAI + _RESPONSES,
    "messages": _MESSAGES,
    "litellm-openai": _LITELLM.format(provider="openai", url='URL + "/v1"') + _CHAT,
    "litellm-anthropic": _LITELLM.format(provider="anthropic", url="URL") + _CHAT,
}


def select_mode(code, *, is_async, is_stream=False):
    """Return `code` with its placeholders ASYNC, AWAIT, PREFIX and STREAM filled in."""
    words = {"ASYNC ": "async ", "ASYNC": "async", "AWAIT ": "await ", "PREFIX": "Async"}
    code = dedent(code).replace("STREAM", str(is_stream))
    for placeholder, word in words.items():
        code = code.replace(placeholder, word * is_async)
    return code


def build_agent(client, *, is_async=False, is_stream=False):
    return select_mode(_CLIENTS[client] + _AGENT, is_async=is_async, is_stream=is_stream)


def answer_as_agent(request):
    """Find the booking, move the passenger to the seat that the instruction names, and report that."""
    name = request.prompt if isinstance(request.prompt, str) else request.prompt[0]["text"]
    if not request.tool_results:
        return Completion(calls=[("find_booking", {"name": name})])
    if len(request.tool_results) == 1:
        seat = "window" if "Offer a window" in str(request.body) else "aisle"
        return Completion(calls=[("change_seat", {"name": name, "seat": seat})])
    result = request.tool_results[1]
    return f"I {result if isinstance(result, str) else result[0]['text']}"
