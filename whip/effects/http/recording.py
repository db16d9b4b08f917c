"""Converts requests and responses to and from the form in `history.http_calls`, without their credentials."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import msgspec

from whip.config.redaction import REDACTED, is_credential_name
from whip.effects.http.protocols import HttpRequest, detect_api
from whip.effects.model.response_parser import decode_body
from whip.history.effects import EffectRequest
from whip.history.http_calls import RecordedResponse, StreamEvent
from whip.schema.types import Json

_SHAPE = "http"
_CREDENTIAL_FIELD = re.compile(
    r"(?i)(.*[-_])?(api[-_]?key|(access|refresh|id|auth|authorization|security|session|bearer)[-_]?token|password"
    r"|passwd|secret|secret[-_]?(access[-_]?)?key|private[-_]?key|authorization|credential|client_assertion)"
)
_AMBIGUOUS_FIELDS = frozenset({"key", "token", "sig", "signature", "x-amz-signature", "x-goog-signature", "appid"})
_MIN_AMBIGUOUS_LENGTH = 20  # A shorter value of one of those fields is taken for an ordinary identifier.
_MIN_CREDENTIAL_LENGTH = 12
_WEBHOOK_SECRET = re.compile(r"(hooks\.slack\.com/services/\w+/\w+/|/api/webhooks/\d+/|/bot\d+:)[\w-]+")
_VARYING_HEADER = re.compile(
    r"host|user-agent|connection|content-length|accept-encoding|date|baggage|b3|x-(stainless|amzn?|b3|datadog)-.*"
    r"|.*(trace|request-id|correlation|idempotency|signature|timestamp|nonce|api-client).*"
)
_BETA_HEADERS = ("anthropic-beta", "openai-beta")
_MODEL_RESPONSE_HEADERS = frozenset({"content-type", "retry-after", "retry-after-ms", "request-id", "x-request-id"})
_MODEL_IN_PATH = re.compile(r"/(?:models|deployments)/([^/:]+)")
_EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


def build_effect_request(request: HttpRequest) -> EffectRequest:
    """Return `request` as a `model.call` if it is one, and otherwise as an `http.request`."""
    parts = urlsplit(request.url)
    url = _WEBHOOK_SECRET.sub(rf"\1{REDACTED}", f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")
    if (api := detect_api(request.method, request.url)) and isinstance(body := decode_body(request.content), dict):
        in_path = _MODEL_IN_PATH.search(parts.path)
        if isinstance(model := body.get("model") or (in_path and unquote(in_path[1])), str):
            args = {"url": url, "body": _redact_hosted_tools(body)}
            if headers := {name: request.headers[name] for name in _BETA_HEADERS if name in request.headers}:
                args["headers"] = headers
            return EffectRequest("model.call", api, args, provider=model, shape=_SHAPE)
    content_type, content = request.headers.get("content-type", ""), request.content
    headers = {
        name: value
        for name, value in request.headers.items()
        if not (is_credential_name(name) or _VARYING_HEADER.fullmatch(name) or value == "*/*")
    }
    if boundary := re.search(r'boundary="?([^";]+)', content_type):  # It is random.
        content = content.replace(boundary[1].encode(), b"boundary")
        headers["content-type"] = content_type.replace(boundary[1], "boundary")
    args = {"query": _parse_form(parts.query), "headers": headers}
    args = {name: value for name, value in args.items() if value}
    if "x-www-form-urlencoded" in content_type:
        args["form"] = _parse_form(content.decode(errors="backslashreplace"))
    elif content:
        args |= redact_credential_fields(encode_content(content, content_type))
    return EffectRequest("http.request", f"{request.method} {url}", args, shape=_SHAPE)


def _redact_hosted_tools(body: dict[str, Json]) -> dict[str, Json]:
    """Redact the credentials with which the provider reaches an MCP server."""
    for field in ("tools", "mcp_servers"):
        for tool in body[field] if isinstance(body.get(field), list) else ():
            if isinstance(tool, dict):
                tool.update({n: REDACTED for n in ("authorization", "authorization_token", "headers") if tool.get(n)})
    return body


def _parse_form(text: str) -> dict[str, Json]:
    fields: dict[str, list[Json]] = {}
    for name, value in parse_qsl(text, keep_blank_values=True, errors="backslashreplace"):
        fields.setdefault(name, []).append(REDACTED if _is_credential(name, value) else value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _is_credential(name: str, value: Json) -> bool:
    if not isinstance(value, str):
        return False
    is_ambiguous = name.lower() in _AMBIGUOUS_FIELDS
    return len(value) >= _MIN_AMBIGUOUS_LENGTH if is_ambiguous else bool(_CREDENTIAL_FIELD.fullmatch(name))


def redact_credential_fields(data: Any) -> Any:
    """Return the JSON `data` without the values of fields such as `password` and `access_token`."""
    if isinstance(data, dict):
        return {n: REDACTED if _is_credential(n, v) else redact_credential_fields(v) for n, v in data.items()}
    return list(map(redact_credential_fields, data)) if isinstance(data, list) else data


def list_credentials(request: HttpRequest) -> list[str]:
    """Return the credentials in the headers and query of `request`, which a server may quote in its response."""
    values = [value.rpartition(" ")[2] for name, value in request.headers.items() if is_credential_header(name)]
    if "?" in request.url:
        values += [value for name, value in parse_qsl(urlsplit(request.url).query) if _is_credential(name, value)]
    return [value for value in values if len(value) >= _MIN_CREDENTIAL_LENGTH]


def is_credential_header(name: str) -> bool:
    return not name.startswith("x-stainless-") and name != "idempotency-key" and is_credential_name(name)


def remove_query_credentials(url: str) -> str:
    parts = urlsplit(url)
    fields = [(name, value) for name, value in parse_qsl(parts.query) if name != "key"]
    return parts._replace(query=urlencode(fields)).geturl()


def encode_content(content: bytes, content_type: str) -> dict[str, Json]:
    """Return `content` as {"body": JSON}, {"text": ...} or {"base64": ...}."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(content).decode()}
    if "json" in content_type and isinstance(data := decode_body(content), dict | list):
        return {"body": data}
    return {"text": text}


def decode_content(response: RecordedResponse) -> bytes:
    if "body" in response:
        return msgspec.json.encode(response["body"])
    return base64.b64decode(response["base64"]) if "base64" in response else response.get("text", "").encode()


def select_response_headers(headers: Iterable[tuple[str, str]], *, is_model_call: bool) -> dict[str, str]:
    selected: dict[str, str] = {}
    for name, value in headers:
        if name in _MODEL_RESPONSE_HEADERS if is_model_call else not is_credential_name(name):
            selected[name] = f"{selected[name]}, {value}" if name in selected else value
    return selected


def is_event_stream(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").startswith("text/event-stream")


class EventParser:
    """Splits a `text/event-stream` into events. Comments and the `id` and `retry` fields are dropped."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def parse_chunk(self, chunk: bytes) -> list[StreamEvent]:
        """Return the events that `chunk` completes. An empty `chunk` ends the stream."""
        start = max(len(self._buffer) - 3, 0)
        self._buffer += chunk or b"\n\n"
        if not _EVENT_END.search(self._buffer, start):
            return []
        *blocks, rest = _EVENT_END.split(bytes(self._buffer))
        self._buffer = bytearray(rest)
        return list(filter(None, map(_parse_event, blocks)))


def _parse_event(block: bytes) -> StreamEvent | None:
    name, lines = b"", []
    for line in block.splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.strip()
    if not lines:
        return None
    content = b"\n".join(lines)
    data = decode_body(content) if content.startswith(b"{") else content.decode(errors="replace")
    return {"event": name.decode(errors="replace"), "data": data} if name else {"data": data}


def encode_event(event: StreamEvent) -> bytes:
    data = event["data"]
    content = data.replace("\n", "\ndata: ").encode() if isinstance(data, str) else msgspec.json.encode(data)
    return (f"event: {event['event']}\n".encode() if "event" in event else b"") + b"data: " + content + b"\n\n"
