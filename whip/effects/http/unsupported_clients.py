"""Reports clients whose traffic cannot be captured to the current interceptor, before they send anything."""

import re
from functools import partial
from typing import Any

from whip.effects.http.hooks import wrap_function
from whip.effects.http.protocols import Interceptor, detect_api

_HTTP_HINT = "call the model through the openai, anthropic or google-genai SDK over HTTP"
_LOCAL_LITELLM_ROUTES = ("tokenizer", "token_counter")
_MODEL_SOCKET_PATH = re.compile(r"/realtime|/responses|BidiGenerate")
_MODEL_GRPC_METHOD = re.compile(r"generativelanguage|PredictionService|xai_api|GRPCInferenceService|vllm")
_GRPC_CALLABLES = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")


def patch_litellm(runtime: Any) -> None:
    def call_native(interceptor: Interceptor, original: Any, **arguments: Any) -> Any:
        route = arguments["context"].route
        if arguments["native_call"] is not None and route not in _LOCAL_LITELLM_ROUTES:
            hint = "use litellm.completion or litellm.acompletion, or the provider's own SDK"
            interceptor.check_client(f"LiteLLM's Rust client (the `{route}` route)", hint, is_model_call=True)
        return original(**arguments)

    wrap_function(runtime, "attempt", call_native)
    wrap_function(runtime, "aattempt", call_native)


def patch_websockets(client: Any) -> None:
    def parse_uri(interceptor: Interceptor, original: Any, uri: str) -> Any:
        _check_websocket(interceptor, uri)
        return original(uri)

    wrap_function(client, "parse_uri", parse_uri)  # Every `connect` calls it before it opens a socket.


def _check_websocket(interceptor: Interceptor, path: str) -> None:
    interceptor.check_client("a WebSocket", _HTTP_HINT, is_model_call=bool(_MODEL_SOCKET_PATH.search(path)))


def patch_grpc(channel: Any) -> None:
    def call_method(interceptor: Interceptor, original: Any, stub: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = stub._method.decode()
        is_model_call = bool(_MODEL_GRPC_METHOD.search(method))
        interceptor.check_client(f"gRPC (`{method}`)", _HTTP_HINT, is_model_call=is_model_call)
        return original(stub, *args, **kwargs)

    for name, cls in vars(channel).items():
        if name.endswith(tuple(f"{kind}MultiCallable" for kind in _GRPC_CALLABLES)):
            for method in vars(cls).keys() & {"__call__", "with_call", "future"}:
                wrap_function(cls, method, call_method)


def patch_aiohttp(client: Any) -> None:
    def send_request(is_websocket: bool, interceptor: Interceptor, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_websocket:
            _check_websocket(interceptor, str(args[1]))
        elif detect_api(args[1], str(args[2])):
            interceptor.check_client("aiohttp", _HTTP_HINT, is_model_call=True, may_report_usage=True)
        return original(*args, **kwargs)

    wrap_function(client.ClientSession, "_request", partial(send_request, False))
    wrap_function(client.ClientSession, "_ws_connect", partial(send_request, True))


def patch_botocore(endpoint: Any) -> None:
    def make_request(interceptor: Interceptor, original: Any, client: Any, operation: Any, request: Any) -> Any:
        if operation.service_model.service_name == "bedrock-runtime":
            interceptor.check_client("boto3 (Bedrock)", _HTTP_HINT, is_model_call=True, may_report_usage=True)
        return original(client, operation, request)

    wrap_function(endpoint.Endpoint, "make_request", make_request)
