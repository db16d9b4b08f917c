"""A loopback mock of the OpenAI, Anthropic and Gemini APIs that returns scripted replies and records requests.

    with ModelServer(lambda request: {"priority": "urgent"}) as server:
        (directory / "whip.toml").write_text(server.format_toml())
        server.queue_replies(ErrorResponse(429), Truncated())  # The next two replies; then the function again.
        ...
        assert len(server.requests) == 3

A reply is a `Completion`, `Refusal`, `Truncated`, `ErrorResponse`, `RawResponse`, `Hang` or `Disconnect`.
A string is sent as the completion text, and other data as JSON text.
The default reply is a minimal value that matches the request's schema.
A request for a stream gets its completion word by word. Any other path is answered too, as `RawResponse` says.
"""

import asyncio
import json
import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from tests.support.model_streams import encode_events


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict
    method: str = "POST"

    @property
    def endpoint(self):
        """The last segment of the path, such as `completions`. For Gemini's generation methods, `gemini`."""
        return "gemini" if "enerateContent" in self.path else self.path.partition("?")[0].rpartition("/")[2]

    @property
    def api(self):
        return {"messages": "anthropic", "gemini": "gemini"}.get(self.endpoint, "openai")

    @property
    def is_stream(self):
        return ":streamGenerateContent" in self.path or (isinstance(self.body, dict) and bool(self.body.get("stream")))

    @property
    def is_responses_api(self):
        return self.path.endswith("/responses")

    @property
    def model(self):
        return self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0]

    @property
    def prompt(self):
        """The content of the first user message."""
        if self.api == "gemini":
            return self.body["contents"][0]["parts"][0]["text"]
        messages = self.body["input" if "input" in self.body else "messages"]
        if isinstance(messages, str):
            return messages
        return next(message["content"] for message in messages if message.get("role") == "user")

    @property
    def schema(self):
        if self.api == "anthropic":
            return self.body.get("output_config", {}).get("format", {}).get("schema")
        if self.is_responses_api:
            return self.body.get("text", {}).get("format", {}).get("schema")
        return self.body.get("response_format", {}).get("json_schema", {}).get("schema")

    @property
    def tools(self):
        return [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]

    @property
    def tool_results(self):
        """The text of each tool result so far."""
        if self.is_responses_api:
            items = [] if isinstance(self.body["input"], str) else self.body["input"]
            return [item["output"] for item in items if item.get("type") == "function_call_output"]
        if self.api == "gemini":
            parts = [part for content in self.body["contents"] for part in content["parts"]]
            return [json.dumps(part["functionResponse"]["response"]) for part in parts if "functionResponse" in part]
        messages = self.body["messages"]
        if self.api == "openai":
            return [message["content"] for message in messages if message["role"] == "tool"]
        blocks = [block for message in messages if isinstance(message["content"], list) for block in message["content"]]
        return [block["content"] for block in blocks if block["type"] == "tool_result"]


@dataclass
class Completion:
    """A completion. `calls` are (tool, arguments) pairs, `usage` is (input, output) tokens, `cached` is cache reads."""

    text: Any = None
    calls: list = field(default_factory=list)
    usage: tuple | None = (100, 20)
    cached: int = 0
    delay: float = 0.0
    on_event: Any = None
    """Called on a thread with each stream event's index, before it is sent. If it returns False, the stream breaks."""


@dataclass
class Refusal(Completion):
    text: Any = "I cannot help with that."


@dataclass
class Truncated(Completion):
    text: Any = '{"priority": "urg'


@dataclass
class ErrorResponse:
    status: int
    message: str = "something went wrong"
    code: str = "server_error"
    retry_after: str | None = "0"


@dataclass
class RawResponse:
    """A verbatim HTTP response. `body` is bytes, or data to encode as JSON."""

    body: Any
    status: int = 200
    headers: dict = field(default_factory=dict)


class Hang:
    """Sends no response until the client disconnects."""


class Disconnect:
    """Closes the connection without a response."""


QUOTA = ErrorResponse(429, "You exceeded your current quota.", "insufficient_quota")


def build_minimal_value(schema):
    if schema is None:
        return "mock answer"
    if "enum" in schema:
        return schema["enum"][0]
    if "anyOf" in schema:
        return None if {"type": "null"} in schema["anyOf"] else build_minimal_value(schema["anyOf"][0])
    if schema["type"] == "object":
        return {name: build_minimal_value(subschema) for name, subschema in schema["properties"].items()}
    return {"string": "mock", "integer": 1, "number": 1.0, "boolean": True, "array": []}[schema["type"]]


class ModelServer:
    def __init__(self, answer=None, *, delay=0.0):
        self.answer = answer or (lambda request: build_minimal_value(request.schema))
        self.delay = delay
        self.requests = []
        self.max_in_flight = 0
        self.connections = 0  # Currently open.
        self._in_flight = 0
        self._script = deque()
        self._errors = []

    def queue_replies(self, *replies):
        self._script.extend(replies)

    def base_url(self, api="openai"):
        return f"http://127.0.0.1:{self.port}" + ("/v1" if api == "openai" else "")

    def build_settings(self, api="openai", **settings):
        return {"api": api, "model": "mock", "base_url": self.base_url(api), **settings}

    def format_toml(self, name="default", api="openai", **settings):
        lines = [f"{key} = {_format_toml(value)}" for key, value in self.build_settings(api, **settings).items()]
        return "\n".join([f"[models.{name}]", *lines, ""])

    def __enter__(self):
        listening = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listening)), daemon=True)
        self._thread.start()
        listening.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self._errors:
            raise self._errors[0]

    async def _serve(self, listening):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._handle_connection, "127.0.0.1", 0, backlog=1024)
        self.port = server.sockets[0].getsockname()[1]
        listening.set()
        await self._stop.wait()
        server.close()

    async def _handle_connection(self, reader, writer):
        self.connections += 1
        try:
            while await self._respond(await _read_request(reader), reader, writer):
                pass
        except asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError:
            pass
        except Exception as error:  # A bug in the test callback, raised by `__exit__`.
            self._errors.append(error)
        finally:
            self.connections -= 1
            writer.close()

    async def _respond(self, request, reader, writer):
        """Answer `request`, and return whether the connection stays open."""
        self.requests.append(request)
        number = len(self.requests)
        self._in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self._in_flight)
        try:
            reply = self._script.popleft() if self._script else self.answer(request)
            if isinstance(reply, Hang):
                await reader.read()
            if isinstance(reply, Hang | Disconnect):
                return False
            reply = reply if isinstance(reply, Completion | ErrorResponse | RawResponse) else Completion(reply)
            await asyncio.sleep(self.delay + getattr(reply, "delay", 0))
            response = _build_response(reply, request, number)
            if request.is_stream and isinstance(reply, Completion):
                return await _write_stream(writer, encode_events(request, response.body), reply.on_event)
            writer.write(_encode_response(response))
            return True
        finally:
            self._in_flight -= 1


def _format_toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value)


async def _read_request(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    content = await reader.readexactly(int(headers.get("content-length", 0)))
    body = json.loads(content) if content.startswith((b"{", b"[")) else {"content": content}
    return RecordedRequest(first.split()[1], headers, body, first.split()[0])


async def _write_stream(writer, events, on_event):
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    for index, event in enumerate(events):
        if on_event and await asyncio.to_thread(on_event, index) is False:
            return False
        writer.write(b"%x\r\n%b\r\n" % (len(event), event))
        await writer.drain()
    writer.write(b"0\r\n\r\n")
    return True


def _encode_response(raw):
    body = raw.body if isinstance(raw.body, bytes) else json.dumps(raw.body).encode()
    headers = {"content-type": "application/json", "content-length": len(body), **raw.headers}
    lines = [f"HTTP/1.1 {raw.status} Status", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    return "\r\n".join(lines).encode() + body


def _build_response(reply, request, number):
    if isinstance(reply, RawResponse):
        return reply
    if isinstance(reply, ErrorResponse):
        error = {"message": reply.message, "type": reply.code}
        body = {"type": "error", "error": error} if request.api == "anthropic" else {"error": error}
        return RawResponse(body, reply.status, {"retry-after": reply.retry_after} if reply.retry_after else {})
    text = reply.text if reply.text is None or isinstance(reply.text, str) else json.dumps(reply.text)
    calls = [(f"call_{number}_{index}", *call) for index, call in enumerate(reply.calls)]
    if request.api == "gemini":
        return RawResponse({"modelVersion": request.model, **_build_gemini_body(reply, text, calls)})
    builders = {"messages": _build_anthropic_body, "responses": _build_responses_body, "embeddings": _build_embeddings}
    body = builders.get(request.endpoint, _build_openai_body)(reply, text, calls)
    return RawResponse({"id": f"reply_{number}", "model": request.model, **body})


def _build_embeddings(reply, text, calls):
    data = [{"object": "embedding", "index": 0, "embedding": [0.25, 0.5]}]
    return {"object": "list", "data": data, "usage": {"prompt_tokens": reply.usage[0], "total_tokens": reply.usage[0]}}


def _build_gemini_body(reply, text, calls):
    parts = [] if text is None else [{"text": text}]
    parts += [{"functionCall": {"name": name, "args": args}} for _, name, args in calls]
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0}
    usage = {"promptTokenCount": reply.usage[0], "candidatesTokenCount": reply.usage[1]}
    return {"candidates": [candidate], "usageMetadata": usage}


def _build_openai_body(reply, text, calls):
    message = {
        "role": "assistant",
        **({"content": None, "refusal": text} if type(reply) is Refusal else {"content": text}),
    }
    for id, name, args in calls:
        function = {"name": name, "arguments": args if isinstance(args, str) else json.dumps(args)}
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
    finish = "length" if type(reply) is Truncated else "tool_calls" if calls else "stop"
    usage = reply.usage and {
        "prompt_tokens": reply.usage[0],
        "completion_tokens": reply.usage[1],
        "total_tokens": sum(reply.usage),
        "prompt_tokens_details": {"cached_tokens": reply.cached},
    }
    choices = [{"index": 0, "message": message, "finish_reason": finish}]
    return {"object": "chat.completion", "created": 1799462400, "choices": choices, "usage": usage}


def _build_responses_body(reply, text, calls):
    part = {"type": "refusal", "refusal": text} if type(reply) is Refusal else {"type": "output_text", "text": text}
    message = {"type": "message", "id": "msg", "role": "assistant", "status": "completed"}
    output = [] if text is None else [message | {"content": [part | {"annotations": []}]}]
    for id, name, args in calls:
        arguments = args if isinstance(args, str) else json.dumps(args)
        output.append({"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": arguments})
    usage = reply.usage and {
        "input_tokens": reply.usage[0],
        "output_tokens": reply.usage[1],
        "total_tokens": sum(reply.usage),
        "input_tokens_details": {"cached_tokens": reply.cached, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    incomplete = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    status = incomplete if type(reply) is Truncated else {"status": "completed"}
    return {"object": "response", "created_at": 1799462400, "error": None, "output": output, "usage": usage, **status}


def _build_anthropic_body(reply, text, calls):
    content = [] if text is None else [{"type": "text", "text": text}]
    content += [{"type": "tool_use", "id": id, "name": name, "input": args} for id, name, args in calls]
    stop = {Refusal: "refusal", Truncated: "max_tokens"}.get(type(reply), "tool_use" if calls else "end_turn")
    usage = reply.usage and {
        "input_tokens": reply.usage[0] - reply.cached,
        "output_tokens": reply.usage[1],
        "cache_read_input_tokens": reply.cached,
    }
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": stop, "usage": usage}
