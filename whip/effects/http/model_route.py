"""Decides where a captured model call goes under `--model`, what it may cost, and how it is priced."""

import re
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from whip.config.models import ModelSettings
from whip.effects.http.protocols import HttpRequest
from whip.effects.http.recording import is_credential_header, remove_query_credentials
from whip.effects.model.connection import read_api_key
from whip.effects.model.endpoint import compute_cost_bounds, compute_min_output_tokens
from whip.effects.model.prices import get_cached_pricing
from whip.effects.model.response_parser import decode_body
from whip.errors import WhipError
from whip.history.effects import EffectRequest
from whip.history.http_calls import OUTPUT_LIMIT_FIELDS, get_output_limit
from whip.loader.model_resolution import ModelResolver
from whip.schema.types import Json

_PATHS = {"chat": "/chat/completions", "responses": "/responses", "embeddings": "/embeddings"}
_ENDPOINT = re.compile(r"/(chat/completions|responses|embeddings|messages|models/[^/]+)/?$")
_MODEL_IN_PATH = re.compile(r"(?<=/models/)[^/:]+(?=:\w+)")

_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "x-goog-user-project")


class ModelRoute:
    """Determines the `model` that receives an intercepted model call, and the HTTP request to send to it.

    They differ from the logged request `recorded` if, for example, `--model` overrides the model.
    """

    def __init__(self, request: HttpRequest, recorded: EffectRequest, models: ModelResolver, may_swap: bool) -> None:
        self.api = recorded.target
        self.override = models.find_override(self.api, recorded.provider) if may_swap else None
        self.model = self.override or find_requested_model(recorded, models)
        self.pricing = get_cached_pricing(self.model)
        self._request = request
        self._body: dict[str, Json] = recorded.args["body"]
        self._changes: dict[str, Json] = {}
        if self.override:
            self._apply_override(self.override, recorded)
        # A chat stream has no usage unless it is asked for. Servers that whip does not know may reject the option.
        options = self._body.get("stream_options") or {}
        self.adds_usage_event = bool(
            self.api == "chat"
            and self._body.get("stream")
            and (self.model.name or self.model.is_hosted)
            and self.pricing
            and "include_usage" not in options
        )
        if self.adds_usage_event:
            self._changes["stream_options"] = options | {"include_usage": True}

    def _apply_override(self, model: ModelSettings, recorded: EffectRequest) -> None:
        request, names_model_in_path = self._request, bool(_MODEL_IN_PATH.search(self._request.url))
        is_same_server = _get_origin(model.url) == _get_origin(request.url) if model.api != "fixture" else False
        expected_api = "anthropic" if self.api == "messages" else "openai"
        if not (is_same_server if names_model_in_path else model.api == expected_api):
            requirement = "a base_url on the same server" if names_model_in_path else f'api = "{expected_api}"'
            raise WhipError(
                f"`--model {model.name}` cannot replace `{recorded.provider}`, which is called through the "
                f"{self.api} API: a call through an SDK can be swapped only within one API",
                f"choose a model that has {requirement}",
            )
        if names_model_in_path:
            self._request = replace(request, url=_MODEL_IN_PATH.sub(lambda _: model.model, request.url))
            return
        self._changes = {**model.params, "model": model.model}
        headers = request.headers
        if model.api_key_env or not is_same_server:  # The application's key must not reach another server.
            headers = {n: v for n, v in headers.items() if not (is_credential_header(n) or n in _ACCOUNT_HEADERS)}
            if key := read_api_key(model):
                headers |= {"x-api-key": key} if self.api == "messages" else {}
                headers |= {"authorization": f"Bearer {key}"}
        base_url = _ENDPOINT.sub("", model.url)
        url = f"{base_url.removesuffix('/v1')}/v1/messages" if self.api == "messages" else base_url + _PATHS[self.api]
        if is_same_server and (query := urlsplit(request.url).query):
            url = remove_query_credentials(f"{url}?{query}") if model.api_key_env else f"{url}?{query}"
        headers = {name: value for name, value in headers.items() if name != "host"}
        self._request = replace(request, url=url, headers=headers | {n.lower(): v for n, v in model.headers.items()})

    @property
    def output_limit(self) -> int:
        """The request's limit on output tokens, or else the model's configured `max_tokens`."""
        return get_output_limit(self._body) or self.model.max_tokens

    def compute_cost_bounds(self) -> tuple[float, float, int]:
        """Return the maximum dollar cost of the prompt and of one output token, and the minimum output token limit."""
        assert self.pricing is not None
        prompt_cost, token_cost = compute_cost_bounds(self.pricing, self._body, self.output_limit)
        choice_count = 0 if self.api == "embeddings" else self._body.get("n") or 1
        return prompt_cost, token_cost * choice_count, compute_min_output_tokens(self._body, self.output_limit)

    def build_request(self, output_limit: int | None = None) -> HttpRequest:
        """Return the request to send. `output_limit` replaces its limit on output tokens."""
        changes = self._changes
        if output_limit and self.api == "gemini":
            config = (self._body.get("generationConfig") or {}) | {"maxOutputTokens": output_limit}
            changes = changes | {"generationConfig": config}
        elif output_limit:
            chat_field = "max_completion_tokens" if self.model.is_hosted and self.api == "chat" else "max_tokens"
            default_field = "max_output_tokens" if self.api == "responses" else chat_field
            changes = changes | {next(filter(self._body.get, OUTPUT_LIMIT_FIELDS), default_field): output_limit}
        if not changes:
            return self._request
        content = msgspec.json.encode(decode_body(self._request.content) | changes)
        headers = self._request.headers | {"content-length": str(len(content))}
        return replace(self._request, headers=headers, content=content)


def find_requested_model(request: EffectRequest, models: ModelResolver) -> ModelSettings:
    """Return the settings in whip.toml of the model that the `model.call` `request` names, or else default ones."""
    url = request.args["url"]
    candidates = [model for model in models.list_models() if model.model == request.provider]
    if candidates:
        return next((model for model in candidates if url.startswith(model.url)), candidates[0])
    base_url = _ENDPOINT.sub("", url)
    return ModelSettings("anthropic" if request.target == "messages" else "openai", request.provider, base_url)


def _get_origin(url: str) -> tuple[str, str]:
    parts = urlsplit(url)
    return parts.scheme, parts.netloc
