"""The boundary between an HTTP client library and the scope that captures its requests.

Sync and async clients share one implementation, written as coroutines. With a sync `Transport` those coroutines block
and never suspend, so `run_blocking` runs them without an event loop.
"""

import re
from collections.abc import Coroutine
from functools import lru_cache
from typing import Any, Protocol

from msgspec import Struct

from whip.history.http_calls import CapturedApi

_API_PATHS: dict[CapturedApi, str] = {
    "chat": r"/chat/completions",
    "responses": r"/v1/(?:[\w-]+/)?responses|/openai/responses|^/responses",
    "messages": r"/v1/messages|/anthropic/models/[^/]+:(?:streamR|r)awPredict",
    "gemini": r"/models/[^/]+:(?:streamG|g)enerateContent",
    "embeddings": r"/embeddings|/models/[^/]+:(?:embedContent|batchEmbedContents)",
}
_API_PATTERN = re.compile("|".join(f"(?P<{api}>{path})/?$" for api, path in _API_PATHS.items()))


class HttpRequest(Struct, frozen=True):
    method: str
    url: str
    headers: dict[str, str]  # The names are lowercase.
    content: bytes
    retries: int | None = None
    """The retries that the SDK has left to whip. None if the client retries by itself."""


class ResponseContent(Protocol):
    async def read_chunk(self) -> bytes:
        """Return the next part of the decompressed content, or b"" at its end."""

    async def close(self) -> None: ...


class HttpResponse(Struct, frozen=True):
    status: int
    headers: list[tuple[str, str]]  # The names are lowercase.
    content: bytes | ResponseContent


class Transport(Protocol):
    """The client's own way to send a request, with its proxies, certificates and timeouts."""

    @property
    def is_async(self) -> bool: ...

    async def send_request(self, request: HttpRequest) -> tuple[int, list[tuple[str, str]], ResponseContent]:
        """Return the status, headers and unread content of the response."""

    def build_error(self, class_name: str, message: str) -> Exception:
        """Return the client's exception `class_name`, or else its exception for a failed connection."""


class Interceptor(Protocol):
    def should_capture(self, method: str, url: str) -> bool: ...

    async def send_request(self, request: HttpRequest, transport: Transport) -> HttpResponse: ...

    def check_client(self, client: str, hint: str, *, is_model_call: bool, may_report_usage: bool = False) -> None:
        """Raise and stop the run if it must not use `client`, a library whose requests whip cannot intercept.

        `may_report_usage` is true for a general HTTP client, since a tool that uses one can report its own model usage.
        """


@lru_cache(maxsize=1024)
def detect_api(method: str, url: str) -> CapturedApi | None:
    """Return the model API whose endpoint `url` (or a path alone) looks like, or None."""
    path = re.sub(r"^\w+://[^/]*|[?#].*", "", url)
    match = _API_PATTERN.search(path) if method.upper() == "POST" else None
    return next(api for api in _API_PATHS if match[api]) if match else None


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a coroutine with a sync transport suspended")
