"""Decides whether an exception from a tool or a judge is an outage of a service or an error of the program."""

import errno
import sys
from collections.abc import Iterator

from whip.errors import Outage

# By module. A module that is not imported cannot have raised, so none is imported here.
_OUTAGE_CLASSES = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "socket": ("gaierror",),
    "ssl": ("SSLEOFError",),
    "http.client": ("IncompleteRead",),
    "smtplib": ("SMTPServerDisconnected", "SMTPConnectError"),
    "urllib3.exceptions": ("TimeoutError", "ProtocolError", "ProxyError", "ResponseError"),
    "requests.exceptions": ("ConnectionError", "Timeout", "ChunkedEncodingError", "RetryError"),
    "httpx": ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),
    "httpx2": ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),
    "aiohttp": ("ClientConnectionError", "ClientPayloadError"),
    "openai": ("APIConnectionError",),
    "anthropic": ("APIConnectionError",),
}
_NETWORK_ERRNOS = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH})
# The attribute that holds the HTTP status, by module and class.
_STATUS_ATTRIBUTES = {
    ("urllib.error", "HTTPError"): "code",
    ("requests.exceptions", "HTTPError"): "response.status_code",
    ("httpx", "HTTPStatusError"): "response.status_code",
    ("httpx2", "HTTPStatusError"): "response.status_code",
    ("aiohttp", "ClientResponseError"): "status",
    ("openai", "APIStatusError"): "status_code",
    ("anthropic", "APIStatusError"): "status_code",
    ("google.genai.errors", "APIError"): "code",
}


def is_transient_status(status: int) -> bool:
    """Return whether the HTTP `status` reports a timeout, a rate limit or a server error."""
    return status in (408, 429) or status >= 500


def is_outage(error: BaseException) -> bool:
    """Return whether `error`, or an exception that caused it, is a connection error, a timeout, a 429 or a 5xx.

    An exception group is an outage only if all of its members are, so that an outage cannot hide a bug.
    """
    for cause in _walk_causes(error):
        if isinstance(cause, BaseExceptionGroup):
            return all(map(is_outage, cause.exceptions))
        if isinstance(cause, Outage) or (isinstance(cause, OSError) and cause.errno in _NETWORK_ERRNOS):
            return True
        if (status := _get_http_status(cause)) is not None:
            return is_transient_status(status)
        if any(_is_instance(cause, module, name) for module, names in _OUTAGE_CLASSES.items() for name in names):
            return True
    return False


def _walk_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and its causes. `__context__` is not one: a bug in an `except` block is still a bug."""
    seen: set[int] = set()
    cause: object = error
    while isinstance(cause, BaseException) and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or (
            getattr(cause, "reason", None) if _is_instance(cause, "urllib.error", "URLError") else None
        )


def _is_instance(error: BaseException, module: str, name: str) -> bool:
    error_class = getattr(sys.modules.get(module), name, None)
    return isinstance(error_class, type) and isinstance(error, error_class)


def _get_http_status(error: BaseException) -> int | None:
    for (module, name), path in _STATUS_ATTRIBUTES.items():
        if _is_instance(error, module, name):
            value: object = error
            for attribute in path.split("."):
                value = getattr(value, attribute, None)
            return value if isinstance(value, int) else None
    return None
