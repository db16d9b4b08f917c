"""Sends one request to a model through its official SDK."""

import asyncio
import os
import ssl
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import msgspec

from whip.config.models import ModelSettings
from whip.config.redaction import redact_json, replace_secrets
from whip.effects.model.response import ModelResponse, RequestFailure
from whip.effects.model.response_parser import APIS, decode_body, parse_http_response
from whip.errors import WhipError, format_install_hint
from whip.schema.types import Json
from whip.scope import current_scope

_CONNECT_SECONDS = 10.0
_NO_KEY = "none"


def check_installed(model: ModelSettings) -> None:
    if find_spec(model.api) is None:
        hint = format_install_hint(model.api)
        raise WhipError(f"{model.label} needs the `{model.api}` package, which is not installed", hint)


def read_api_key(model: ModelSettings) -> str | None:
    variable = model.key_variable
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not key and not model.is_local:
        hint = f"export {variable}=…, or name another variable with `api_key_env`"
        raise WhipError(f"{model.label} takes its key from {variable}, which is not set", hint)
    if not (key.isascii() and key.isprintable()):
        raise WhipError(f"{variable} contains a line break or another invalid character", "copy the key again")
    return key or None


class Connector:
    """Creates and uses a model's SDK clients. The constructor is slow: it imports the SDK and loads certificates."""

    def __init__(self, model: ModelSettings) -> None:
        import httpx2

        self.model = model
        self.api = APIS[model.request_api]
        self.sdk = import_module(model.api)
        # Loading certificates is slow, and an http:// URL needs none. An empty context trusts no certificate.
        is_plain = model.url.startswith("http://")
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else httpx2.create_ssl_context()

    def create_client(self, key: str | None) -> Any:
        import httpx2

        http_client = self.sdk.DefaultAsyncHttpxClient(  # It has the SDK's socket options, such as TCP keepalive.
            verify=self._tls,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            trust_env=not self.model.is_local,  # A proxy cannot reach this machine's loopback.
            follow_redirects=False,  # A prompt is sent only to the configured URL.
        )
        # Without a key, an SDK looks for one in the environment and on disk, and sends it to any URL.
        key = key or _NO_KEY
        headers = dict.fromkeys(self._get_vendor_headers(), self.sdk.omit)
        headers |= {"Authorization": f"Bearer {key}", **self.model.headers}
        return self.api.create_client(
            self.model, api_key=key, max_retries=0, default_headers=headers, http_client=http_client
        )

    def _get_vendor_headers(self) -> list[str]:
        """Return the names of the headers that the SDK sets from the environment and that only the vendor may receive.

        The list is empty if requests go to the vendor.
        """
        if self.model.base_url is None or self.model.is_hosted:
            return []
        lines = os.environ.get(f"{self.model.api.upper()}_CUSTOM_HEADERS", "").splitlines()
        names = [line.partition(":")[0].strip() for line in lines]
        return [name for name in names if name and name.lower() != "authorization"] + self.api.AMBIENT_HEADERS

    async def send_request(self, client: Any, body: dict[str, Json], keys: list[str]) -> ModelResponse | RequestFailure:
        """Post `body` with `client`, and return the response or the failure with all of `keys` redacted."""
        import httpx2

        # The SDK's typed methods spend more CPU on converting parameters and replies than on the request itself.
        options = {**self.api.OPTIONS, "headers": {"Content-Type": "application/json"}}
        request = client.post(
            self.api.PATH, cast_to=httpx2.Response, content=msgspec.json.encode(body), options=options
        )
        token = current_scope.set(None)  # A tool may have started this run, and must not capture its calls again.
        try:
            async with asyncio.timeout(self.model.timeout):
                response = await request
        except TimeoutError:
            return RequestFailure(
                "transient", f"no answer within {self.model.timeout:g} s", "timeout", maybe_billed=True
            )
        except self.sdk.APIStatusError as error:
            response = error.response
        except self.sdk.APIConnectionError as error:
            cause = error.__cause__ or error
            was_sent = not isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout)
            message = replace_secrets(str(cause) or type(cause).__name__, keys)
            return RequestFailure("transient", message, "connection_error", maybe_billed=was_sent)
        finally:
            current_scope.reset(token)
        return self._read_response(response, keys, client.api_key)

    def _read_response(self, response: Any, keys: list[str], request_key: str) -> ModelResponse | RequestFailure:
        try:
            data = redact_json(decode_body(response.content), keys)
        except RecursionError:
            data = replace_secrets(response.text, keys)
        if request_key != _NO_KEY and (not response.is_success or (isinstance(data, dict) and data.get("error"))):
            # Redact the request's own key from an error even if it is short enough to match ordinary text.
            data = redact_json(data, [request_key])
        return parse_http_response(self.model.request_api, response.status_code, response.headers, data)
