"""Parses and validates one `[models.NAME]` table of `whip.toml`."""

import os
import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from whip.errors import WhipError, suggest_name

type WireApi = Literal["chat", "responses", "messages"]

_Rate = Annotated[float, Meta(ge=0, le=1e12)]
_Positive = Annotated[float, Meta(gt=0, le=1e9)]


class Price(Struct, frozen=True, forbid_unknown_fields=True):
    """US dollars per million tokens. A cache rate that is not set defaults to the `input` rate."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    api: Literal["openai", "anthropic", "fixture"]
    model: str = ""
    base_url: str | None = None
    api_key_env: str | None = None
    retries: Annotated[int, Meta(ge=0, le=100)] = 3
    concurrency: Annotated[int, Meta(ge=1)] = 128
    rpm: _Positive | None = None
    timeout: _Positive = 300.0  # Seconds, for one attempt.
    price: Price | None = None
    max_tokens: Annotated[int, Meta(ge=1)] = 4096  # Always sent, so that the cost of a call has a bound.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    structured_output: Literal["schema", "json", "prompt"] = "schema"
    params: dict[str, Any] = {}  # Sent unchanged in the request body.
    headers: dict[str, str] = {}
    wire_api: Literal["chat", "responses"] | None = None
    name: str = ""  # NAME in `[models.NAME]`, for error messages.

    @property
    def label(self) -> str:
        return f"[models.{self.name}]" if self.name else f"model `{self.model}`"

    @property
    def url(self) -> str:
        """`base_url`, else the vendor SDK's environment variable (it may name a gateway), else the vendor's URL."""
        return (self.base_url or os.environ.get(f"{self.api.upper()}_BASE_URL") or _VENDORS[self.api][0]).rstrip("/")

    @property
    def is_local(self) -> bool:
        return re.fullmatch(r"localhost|127(\.\d+){3}|::1|0\.0\.0\.0", _get_hostname(self.url)) is not None

    @property
    def is_hosted(self) -> bool:
        """Whether `url` belongs to OpenAI, Anthropic or Azure's model service."""
        return _get_hostname(self.url).endswith(_HOSTED_DOMAINS)

    @property
    def request_api(self) -> WireApi:
        """The API that requests are sent to."""
        return "messages" if self.api == "anthropic" else self.wire_api or self._default_wire_api

    @property
    def _default_wire_api(self) -> WireApi:
        """Return the OpenAI API to use if none is configured: "responses" or "chat" (Chat Completions).

        It is "responses" at OpenAI's own URL, unless the model has a setting that only Chat Completions accepts.
        """
        if self.url.endswith("/responses"):
            return "responses"
        needs_chat = (
            self.url.endswith("/chat/completions")
            or not CHAT_ONLY_PARAMS.isdisjoint(self.params)
            or isinstance(self.params.get("tool_choice"), dict)
            or self.max_tokens_field == "max_tokens"
            or self.max_tokens < _MIN_RESPONSES_TOKENS
            or re.search("audio|-search", self.model)
        )
        return "responses" if _get_hostname(self.url).endswith(".openai.com") and not needs_chat else "chat"

    @property
    def key_variable(self) -> str | None:
        """The environment variable with the API key. The vendor's default is never sent to another `base_url`."""
        vendor_url, variable = _VENDORS[self.api]
        if self.api_key_env is not None:
            return self.api_key_env or None
        is_vendor_url = self.base_url is None or self.url.removesuffix("/v1") == vendor_url.removesuffix("/v1")
        return variable if is_vendor_url else None

    @property
    def token_limit_field(self) -> str:
        """The request field for the token limit. OpenAI's reasoning models reject `max_tokens`; Ollama requires it."""
        if self.api != "openai":
            return "max_tokens"
        if self.request_api == "responses":
            return "max_output_tokens"
        return self.max_tokens_field or ("max_completion_tokens" if self.is_hosted else "max_tokens")

    def requests_json_output(self, *, with_tools: bool) -> bool:
        """Return whether to ask the API to enforce JSON output.

        A request `with_tools` to a self-hosted server does not, because enforced JSON would prevent tool calls there.
        """
        return self.structured_output != "prompt" and (self.is_hosted or not with_tools)

    def compute_digest(self) -> str:
        """Hash the settings that can affect a response. Retries, rate limits, timeout and price are excluded."""
        request_settings = (
            self.api,
            self.model,
            self.url,
            self.max_tokens,
            self.max_tokens_field,
            self.structured_output,
        )
        hashed_values = ("fixture",) if self.api == "fixture" else (*request_settings, self.params, self.headers)
        override = [self.wire_api] if self.wire_api not in (None, self._default_wire_api) else []
        return sha256(msgspec.json.encode((*hashed_values, *override), order="sorted")).hexdigest()[:16]


FIXTURE = ModelSettings(api="fixture", model="fixture", name="fixture")

_VENDORS: dict[str, tuple[str, str | None]] = {
    "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": ("https://api.anthropic.com", "ANTHROPIC_API_KEY"),
    "fixture": ("", None),
}
VENDOR_KEY_VARIABLES = tuple(variable for _, variable in _VENDORS.values() if variable)

CHAT_ONLY_PARAMS = frozenset({
    "audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs", "modalities", "prediction",
    "presence_penalty", "seed", "stop", "web_search_options",
})  # fmt: skip
_MIN_RESPONSES_TOKENS = 16
_RESPONSES_RESERVED_PARAMS = frozenset({"background", "conversation", "input", "instructions", "previous_response_id"})
_HOSTED_DOMAINS = (
    ".openai.com", ".anthropic.com", ".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com",
)  # fmt: skip

_SETTING_KEYS = frozenset(ModelSettings.__struct_fields__) - {"name"}
_PARAM_TABLES = ("params", "parameters", "settings", "options", "extra", "extra_body")
_KEY_ALIASES = {"max_retries": "retries", "api_base": "base_url", "url": "base_url", "extra_headers": "headers"}
_PRICE_ALIASES = {"cached": "cache_read", "cached_input": "cache_read", "prompt": "input", "completion": "output"}
_RESERVED_PARAMS = frozenset({"messages", "model", "n", "response_format", "stream", "system", "tools"})
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_KEY_HINT = 'keep the key in an environment variable and give its name: api_key_env = "OPENAI_API_KEY"'


def _get_hostname(url: str) -> str:
    from urllib.parse import urlsplit

    return urlsplit(url).hostname or ""


def parse_model_settings(name: str, table: object) -> ModelSettings:
    """Parse the `[models.NAME]` `table`. Keys that whip does not define become request parameters."""
    try:
        if not isinstance(table, Mapping):
            raise WhipError("must be a table", 'write [models.default] and, under it, api = "openai" and model = "…"')
        settings = msgspec.convert({**_normalize_table(table), "name": name}, ModelSettings)
        _validate_settings(settings)
    except msgspec.ValidationError as error:
        hint = 'api is "openai" (for any compatible server), "anthropic" or "fixture"'
        cause = str(error).replace("`$.", "`")
        raise WhipError(f"[models.{name}]: {cause}", hint if "`api`" in cause else None) from None
    except WhipError as error:
        raise WhipError(f"[models.{name}]: {error.message}", error.hint) from None
    return settings


def _normalize_table(table: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    params: dict[str, Any] = {}
    for key, value in table.items():
        key = _KEY_ALIASES.get(key, key)
        if key in _PARAM_TABLES:
            if not isinstance(value, Mapping):
                raise WhipError(f"`{key}` must be a table")
            params.update(value)
        elif key in _SETTING_KEYS:
            fields[key] = value
        else:
            _reject_misspelled_key(key)
            params[key] = value
    if "max_tokens" in params:
        fields["max_tokens"] = params.pop("max_tokens")
    if "max_output_tokens" in params:
        fields["max_tokens"] = params.pop("max_output_tokens")
    if "max_completion_tokens" in params:
        fields.update(max_tokens=params.pop("max_completion_tokens"), max_tokens_field="max_completion_tokens")
    if isinstance(fields.get("api"), str):
        fields["api"] = fields["api"].lower()
    if isinstance(fields.get("timeout"), str):
        fields["timeout"] = _parse_seconds(fields["timeout"])
    if "price" in fields:
        fields["price"] = _normalize_price(fields["price"])
    return {**fields, "params": params}


def _reject_misspelled_key(key: str) -> None:
    """Raise if `key` looks like a misspelled setting, which many servers would silently ignore as a parameter."""
    from difflib import get_close_matches

    if key in ("provider", "name"):
        raise WhipError(f"unknown key `{key}`", f"did you mean `{'api' if key == 'provider' else 'model'}`?")
    valid_keys = _SETTING_KEYS | {"temperature"}
    if key not in valid_keys and not _is_credential(key) and get_close_matches(key.lower(), valid_keys, cutoff=0.76):
        raise WhipError(
            f"unknown key `{key}`", f"{suggest_name(key, valid_keys)} To send it as it is, put it in `params`."
        )


def _is_credential(key: str) -> bool:
    return re.fullmatch(r"(.*[-_])?((api)?key|token|secret|password|authorization)", key.lower()) is not None and (
        not key.endswith(("cache_key", "eos_token"))
    )


def _parse_seconds(text: str) -> float:
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h)", text):
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
    raise WhipError('`timeout` must be a number of seconds or a duration such as "30s"')


def _normalize_price(price: object) -> object:
    if isinstance(price, Mapping):
        keys = (re.sub(r"(_per)?_(mtok|million|1m)(_tokens)?$", "", key) for key in price)
        return {_PRICE_ALIASES.get(key, key): rate for key, rate in zip(keys, price.values(), strict=True)}
    if price == 0 and price is not False:
        return {"input": 0, "output": 0}
    raise WhipError(
        "`price` must be 0 or a table", "dollars per million tokens: price = { input = 0.15, output = 0.6 }"
    )


def _validate_settings(settings: ModelSettings) -> None:
    # Never quote a value in these messages: it could be a misplaced API key.
    for key in (*settings.params, *settings.headers):
        if _is_credential(key):
            raise WhipError(f"`{key}` would put a key in a file", _KEY_HINT)
    if settings.api_key_env and not re.fullmatch(r"(?![a-z]+_[A-Za-z0-9]{24})[A-Za-z_]\w*", settings.api_key_env):
        raise WhipError("`api_key_env` must be the name of a variable, not its value", _KEY_HINT)

    for header, value in settings.headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_-]+", header) or not re.fullmatch(r"[ -~]*", value):
            raise WhipError(f"header {header!r} must be plain ASCII on one line")
    if settings.api != "fixture" and not settings.model:
        raise WhipError("`model` is missing", 'give the name that the server knows it by: model = "…"')
    if settings.base_url is not None:
        _validate_url(settings.base_url)
    _validate_params(settings)


def _validate_params(settings: ModelSettings) -> None:
    """Raise if `settings.params` has a parameter that whip sets itself or that the API rejects."""
    params, is_responses = settings.params, settings.request_api == "responses"
    if settings.wire_api and settings.api != "openai":
        raise WhipError('`wire_api` applies only to api = "openai"', "remove it")
    reserved_params = _RESERVED_PARAMS | _RESPONSES_RESERVED_PARAMS if is_responses else _RESERVED_PARAMS
    if reserved := sorted(reserved_params & params.keys()):
        raise WhipError(f"`{reserved[0]}` cannot be passed on, because whip writes that part of the request")
    if is_responses and (rejected := sorted(CHAT_ONLY_PARAMS & params.keys())):
        raise WhipError(f"the Responses API has no `{rejected[0]}`", 'remove it, or set wire_api = "chat"')
    for name in ("reasoning", "text") if is_responses else ():
        if not isinstance(params.get(name, {}), dict):
            raise WhipError(f"`{name}` must be a table")
    is_anthropic = settings.api == "anthropic" and (settings.is_hosted or "claude" in settings.model.lower())
    if is_anthropic and (rejected := sorted({"temperature", "top_k", "top_p"} & params.keys())):
        raise WhipError(f"Anthropic rejects every request that sets `{rejected[0]}`", "remove it")


def _validate_url(url: str) -> None:
    from urllib.parse import urlsplit

    hint = 'for example base_url = "http://127.0.0.1:8080/v1"'
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"\s", url):
        raise WhipError("`base_url` must be an http or https address", hint)
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise WhipError("`base_url` may hold no password or query", _KEY_HINT)
