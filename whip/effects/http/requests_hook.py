"""Passes the requests of a `requests` session to the current interceptor, whatever its adapters."""

import io
import sys
from collections.abc import Callable
from http.client import HTTPMessage, responses
from types import SimpleNamespace
from typing import Any

from whip.effects.http.hooks import wrap_function
from whip.effects.http.protocols import HttpRequest, Interceptor, ResponseContent, run_blocking
from whip.scope import call_in_scope

_CHUNK_SIZE = 65536


def patch_requests(sessions: Any) -> None:
    def get_adapter(interceptor: Interceptor, original: Any, session: Any, url: str) -> Any:
        # Code that asks for an adapter to configure it must get the real one.
        is_sending = sys._getframe(2).f_code.co_name == "send"
        return (
            _CapturingAdapter(interceptor, lambda url: original(session, url)) if is_sending else original(session, url)
        )

    wrap_function(sessions.Session, "get_adapter", get_adapter)


class _CapturingAdapter:
    """Handles one request. It is an adapter for the session, and a `Transport` for the interceptor."""

    is_async = False

    def __init__(self, interceptor: Interceptor, get_adapter: Callable[[str], Any]) -> None:
        self._interceptor = interceptor
        self._get_adapter = get_adapter
        self._requests = sys.modules["requests"]

    def send(self, request: Any, **options: Any) -> Any:
        if not self._interceptor.should_capture(request.method, request.url):
            return self._get_adapter(request.url).send(request, **options)
        self._request, self._options = request, options
        headers = {name.lower(): _decode_header(value) for name, value in request.headers.items()}
        captured = HttpRequest(request.method, request.url, headers, _read_body(request.body))
        response = run_blocking(self._interceptor.send_request(captured, self))
        content = response.content
        raw = sys.modules["urllib3"].HTTPResponse(
            io.BytesIO(content) if isinstance(content, bytes) else _ContentFile(content),
            response.headers,
            response.status,
            reason=responses.get(response.status, ""),
            preload_content=False,
        )
        message = HTTPMessage()  # A session takes its cookies from here.
        for name, value in response.headers:
            message[name] = value
        raw._original_response = SimpleNamespace(msg=message, isclosed=lambda: False, close=lambda: None)
        result = self._requests.adapters.HTTPAdapter.build_response(self, request, raw)
        if not isinstance(content, bytes):  # urllib3 would wait until it has filled a whole chunk.
            raw.stream = lambda *_, **__: iter(lambda: run_blocking(content.read_chunk()), b"")
        return result

    async def send_request(self, request: HttpRequest) -> tuple[int, list[tuple[str, str]], ResponseContent]:
        sent = self._request.copy()
        sent.url, sent.body = request.url, request.content or None
        sent.headers = self._requests.structures.CaseInsensitiveDict(request.headers)
        if sent.headers.pop("transfer-encoding", None):
            sent.headers["content-length"] = str(len(request.content))
        response = call_in_scope(None, self._get_adapter(sent.url).send, sent, **self._options)
        headers = getattr(response.raw, "headers", response.headers).items()
        return response.status_code, [(name.lower(), value) for name, value in headers], _RequestsContent(response)

    def build_error(self, class_name: str, message: str) -> Exception:
        error: Exception = getattr(self._requests.exceptions, class_name, self._requests.ConnectionError)(message)
        return error


def _decode_header(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")


def _read_body(body: Any) -> bytes:
    if body is None or isinstance(body, bytes | bytearray | str):
        return body.encode() if isinstance(body, str) else bytes(body or b"")
    return _read_body(body.read()) if hasattr(body, "read") else b"".join(map(_read_body, body))


class _RequestsContent:
    def __init__(self, response: Any) -> None:
        self._response = response
        self._chunks = response.iter_content(None if getattr(response.raw, "chunked", False) else _CHUNK_SIZE)

    async def read_chunk(self) -> bytes:
        return next(self._chunks, b"")

    async def close(self) -> None:
        self._response.close()


class _ContentFile(io.RawIOBase):
    def __init__(self, content: ResponseContent) -> None:
        self._content = content
        self._unread = b""

    def readinto(self, buffer: Any) -> int:
        chunk = self._unread or run_blocking(self._content.read_chunk())
        size = min(len(buffer), len(chunk))
        buffer[:size], self._unread = chunk[:size], chunk[size:]
        return size

    def close(self) -> None:
        if not self.closed:
            super().close()
            run_blocking(self._content.close())
