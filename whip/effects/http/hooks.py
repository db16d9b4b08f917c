"""Patches HTTP clients and model SDKs, as each is imported, so that they consult the current scope.

Without a scope that has an interceptor, every patched function calls the original.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

from whip.effects.http.protocols import Interceptor, detect_api
from whip.effects.import_hooks import register_import_hook
from whip.scope import current_scope, propagate_scope_to_threads

_PATCHES = {
    "httpx": "httpx_hook.patch_httpx",
    "httpx2": "httpx_hook.patch_httpx",
    "requests.sessions": "requests_hook.patch_requests",
    "openai._models": "hooks.patch_sdk_retries",
    "anthropic._models": "hooks.patch_sdk_retries",
    "google.genai._api_client": "hooks.patch_gemini",
    "litellm.rust_bridge.runtime": "unsupported_clients.patch_litellm",
    "websockets.asyncio.client": "unsupported_clients.patch_websockets",
    "websockets.sync.client": "unsupported_clients.patch_websockets",
    "websockets.legacy.client": "unsupported_clients.patch_websockets",
    "grpc._channel": "unsupported_clients.patch_grpc",
    "grpc.aio._channel": "unsupported_clients.patch_grpc",
    "aiohttp.client": "unsupported_clients.patch_aiohttp",
    "botocore.endpoint": "unsupported_clients.patch_botocore",
}

_sdk_retries: ContextVar[int | None] = ContextVar("whip_sdk_retries", default=None)


@cache
def install_http_hooks() -> None:

    propagate_scope_to_threads()
    for module_name, reference in _PATCHES.items():
        register_import_hook(module_name, partial(_apply_patch, reference))


def _apply_patch(reference: str, module: Any) -> None:
    module_name, _, function_name = reference.partition(".")
    getattr(import_module(f"{__package__}.{module_name}"), function_name)(module)


def get_interceptor() -> Interceptor | None:
    """Return the `http_interceptor` of the current scope, if it has one."""
    return getattr(current_scope.get(), "http_interceptor", None)


def wrap_function(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Patch the function `name` of `owner` to call `wrapper(interceptor, original, ...)`.

    While no HTTP interceptor is active, the patched function calls the original directly.
    """
    original = getattr(owner, name)

    @wraps(original)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        interceptor = get_interceptor()
        return original(*args, **kwargs) if interceptor is None else wrapper(interceptor, original, *args, **kwargs)

    setattr(owner, name, call_function)


def patch_sdk_retries(module: Any) -> None:
    """Move the retries of a model call from the SDK into its effect."""

    def get_max_retries(interceptor: Interceptor, original: Any, options: Any, max_retries: int) -> Any:
        retries = original(options, max_retries)
        url = str(options.url)
        is_model_call = detect_api(options.method, url) and interceptor.should_capture(options.method, url)
        if not is_model_call or type(retries) is not int or retries < 0:
            _sdk_retries.set(None)
            return retries
        _sdk_retries.set(retries)
        return 0

    wrap_function(module.FinalRequestOptions, "get_max_retries", get_max_retries)


def get_sdk_retries(headers: dict[str, str]) -> int | None:
    """Return the SDK's retry limit, which whip applies in the SDK's place, for the request with `headers`.

    Return None if the request does not come from an SDK whose retries `patch_sdk_retries` disables.
    """
    return _sdk_retries.get() if "x-stainless-retry-count" in headers else None


def patch_gemini(module: Any) -> None:
    """Make the Gemini SDK use its httpx client, although aiohttp is installed."""
    wrap_function(module.BaseApiClient, "_use_aiohttp", lambda *_: False)
