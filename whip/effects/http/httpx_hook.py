"""Passes the requests of `httpx` and `httpx2` clients to the current interceptor, whatever their transport."""

import asyncio
import copy
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from whip.effects.http.hooks import get_sdk_retries, wrap_function
from whip.effects.http.protocols import HttpRequest, Interceptor, ResponseContent, run_blocking
from whip.scope import current_scope


def patch_httpx(httpx: Any) -> None:
    class SyncStream(httpx.SyncByteStream):  # type: ignore[misc]
        def __init__(self, content: ResponseContent) -> None:
            self._content = content

        def __iter__(self) -> Iterator[bytes]:
            while chunk := run_blocking(self._content.read_chunk()):
                yield chunk

        def close(self) -> None:
            run_blocking(self._content.close())

    class AsyncStream(httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, content: ResponseContent) -> None:
            self._content = content

        async def __aiter__(self) -> AsyncIterator[bytes]:
            while chunk := await self._content.read_chunk():
                yield chunk

        async def aclose(self) -> None:
            await self._content.close()

    def get_transport(interceptor: Interceptor, original: Any, client: Any, url: Any) -> Any:
        is_async = isinstance(client, httpx.AsyncClient)
        stream_class = AsyncStream if is_async else SyncStream
        return _CapturingTransport(httpx, interceptor, partial(original, client), stream_class, is_async)

    for client_class in (httpx.Client, httpx.AsyncClient):
        wrap_function(client_class, "_transport_for_url", get_transport)


class _CapturingTransport:
    """Handles one request. It is a transport for the client, and a `Transport` for the interceptor."""

    def __init__(
        self,
        httpx: Any,
        interceptor: Interceptor,
        get_transport: Callable[[Any], Any],
        stream_class: Any,
        is_async: bool,
    ) -> None:
        self.is_async = is_async
        self._httpx = httpx
        self._interceptor = interceptor
        self._get_transport = get_transport
        self._stream_class = stream_class

    def handle_request(self, request: Any) -> Any:
        if not self._interceptor.should_capture(request.method, str(request.url)):
            return self._get_transport(request.url).handle_request(request)
        return run_blocking(self._capture_request(request, request.read()))

    async def handle_async_request(self, request: Any) -> Any:
        if not self._interceptor.should_capture(request.method, str(request.url)):
            return await self._get_transport(request.url).handle_async_request(request)
        return await self._capture_request(request, await request.aread())

    async def _capture_request(self, request: Any, content: bytes) -> Any:
        self._request, headers = request, dict(request.headers)
        captured = HttpRequest(request.method, str(request.url), headers, content, get_sdk_retries(headers))
        response = await self._interceptor.send_request(captured, self)
        is_whole = isinstance(response.content, bytes)
        stream = (self._httpx.ByteStream if is_whole else self._stream_class)(response.content)
        return self._httpx.Response(response.status, headers=_encode_headers(response.headers), stream=stream)

    async def send_request(self, request: HttpRequest) -> tuple[int, list[tuple[str, str]], ResponseContent]:
        headers = [header for header in request.headers.items() if header[0] != "transfer-encoding"]
        sent = self._httpx.Request(
            request.method,
            request.url,
            headers=_encode_headers(headers),
            content=request.content,
            extensions=self._request.extensions,
        )
        transport = self._get_transport(sent.url)
        token = current_scope.set(None)  # A transport may send through a client of its own.
        try:
            if not self.is_async:
                response = transport.handle_request(sent)
            elif not isinstance(transport, self._httpx.AsyncHTTPTransport):
                response = await transport.handle_async_request(sent)
            else:
                response = await (await _get_loop_transport(transport)).handle_async_request(sent)
        finally:
            current_scope.reset(token)
        response.request = sent
        return response.status_code, response.headers.multi_items(), _HttpxContent(response, self.is_async)

    def build_error(self, class_name: str, message: str) -> Exception:
        error_class = getattr(self._httpx, class_name, None)
        is_known = isinstance(error_class, type) and issubclass(error_class, self._httpx.RequestError)
        error: Exception = (error_class if error_class and is_known else self._httpx.ConnectError)(message)
        return error


def _encode_headers(headers: list[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode()) for name, value in headers]


class _HttpxContent:
    def __init__(self, response: Any, is_async: bool) -> None:
        self._response = response
        self._is_async = is_async
        self._chunks = response.aiter_bytes() if is_async else response.iter_bytes()

    async def read_chunk(self) -> bytes:
        chunk: bytes = await anext(self._chunks, b"") if self._is_async else next(self._chunks, b"")
        return chunk

    async def close(self) -> None:
        await self._response.aclose() if self._is_async else self._response.close()


type _LoopTransport = tuple[Any, AsyncGenerator[None]]
_loop_transports: weakref.WeakKeyDictionary[Any, dict[asyncio.AbstractEventLoop, _LoopTransport]] = (
    weakref.WeakKeyDictionary()
)


async def _get_loop_transport(transport: Any) -> Any:
    """Return a copy of `transport` with a connection pool for the running loop.

    A connection belongs to the loop that opened it, and the application may use `transport` on a loop of its own.
    """
    loop, copies = asyncio.get_running_loop(), _loop_transports.setdefault(transport, {})
    if loop not in copies:
        for closed_loop in [other for other in list(copies) if other.is_closed()]:
            copies.pop(closed_loop, None)
        duplicate = copy.copy(transport)
        duplicate._pool = pool = copy.copy(transport._pool)
        pool._connections, pool._requests = [], []
        copies[loop] = duplicate, (lifetime := _close_when_finalized(pool))
        await anext(lifetime)
    return copies[loop][0]


async def _close_when_finalized(pool: Any) -> AsyncGenerator[None]:
    """Close `pool` when this generator is finalized: when its transport is collected, or the loop shuts down."""
    try:
        yield
    finally:
        with suppress(OSError):
            await pool.aclose()
