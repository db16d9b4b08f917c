"""Sends requests to one model, with its concurrency limit, rate limit, retries and budget."""

import asyncio
import random
from time import monotonic
from typing import Any

import msgspec

from whip.config.models import ModelSettings
from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.model.connection import Connector, read_api_key
from whip.effects.model.errors import ProviderOutage, QuotaSpent
from whip.effects.model.messages import ModelRequest, build_outcome
from whip.effects.model.prices import TokenPricing, build_usage, load_pricing
from whip.effects.model.response import ModelResponse, RequestFailure
from whip.errors import WhipError
from whip.history.effects import Failure, Outcome
from whip.schema.types import Json

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8.0
MAX_RETRY_AFTER_SECONDS = 120.0  # A longer Retry-After is reported as an outage.

# A server can send these after its model has generated an answer. It sends 401, 429, 503 and the like before.
_GENERATION_STATUSES = frozenset({400, 408, 422, 424, 500, 502, 504, 524})

# The minimum interval between request starts, about the CPU time of one call. Without it, no request of a burst is sent
# until the SDK has prepared all of them. Spacing by loop iterations would make each call wait for a store sync.
_SPACING_SECONDS = 0.001

# A prompt has at most one token per byte. These bound the tokens that a server adds: its template and its tool prompt.
_TEMPLATE_TOKENS = 64
_TOOL_PROMPT_TOKENS = 1024
_MIN_OUTPUT_TOKENS = 256


class ModelState:
    """The state of a model that outlives an event loop. The constructor is slow."""

    def __init__(self, model: ModelSettings) -> None:
        self.model = model
        self.connector = Connector(model)
        self.pricing: TokenPricing | None = load_pricing(model)
        self.not_before = 0.0  # The earliest monotonic time of the next request, set by `rpm` and by Retry-After.


class Endpoint:
    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._model = state.model
        self._semaphore = asyncio.Semaphore(self._model.concurrency)
        self._rate_limit_lock = asyncio.Lock()
        self._next_start = 0.0
        # Each call in flight has its own client, because a shared pool scans all its connections twice per request.
        self._idle_clients: dict[str | None, list[Any]] = {}
        self._clients: list[Any] = []

    async def call_model(self, call: Call, request: ModelRequest, budget: Budget, keys: list[str]) -> Outcome:
        model = self._model
        if budget.max_spend is not None and self._state.pricing is None:
            raise build_no_price_error(model)
        body = self._state.connector.api.build_request_body(model, request)
        attempt = 0
        async with self._semaphore:  # Held during backoff too, to reduce the load on a failing server.
            while isinstance(result := await self._attempt_request(call, request, body, budget, keys), RequestFailure):
                attempt += 1
                if result.category == "request":
                    reason = f"{model.label} rejected the request: {result.message}"
                    return Outcome(failure=Failure("bad_request", reason, result.error_class, None, result.http_status))
                too_long = (result.retry_after or 0) > MAX_RETRY_AFTER_SECONDS
                if result.category != "transient" or attempt > model.retries or too_long:
                    raise _build_outage_error(model, result, attempt)
                if call.on_retry:
                    call.on_retry(attempt, str(result))
                budget.check_calls()
                await self._back_off(attempt, result)
        return result

    async def aclose(self) -> None:
        clients, self._clients, self._idle_clients = self._clients, [], {}
        for client in clients:
            await client.close()

    async def _attempt_request(
        self, call: Call, request: ModelRequest, body: dict[str, Json], budget: Budget, keys: list[str]
    ) -> Outcome | RequestFailure:
        model = self._model
        prompt_cost = token_cost = 0.0
        if budget.max_spend is not None and self._state.pricing:
            prompt_cost, token_cost = compute_cost_bounds(self._state.pricing, body, model.max_tokens)
        min_tokens = compute_min_output_tokens(body, model.max_tokens)
        max_cost, min_cost = (prompt_cost + token_cost * n for n in (model.max_tokens, min_tokens))
        async with budget.reserve_call(max_cost, min_cost) as reservation:
            limit = model.max_tokens
            if token_cost and reservation.amount < max_cost:  # Lower the output limit to fit the remaining budget.
                limit = max(1, int((reservation.amount - prompt_cost) / token_cost))
            reservation.cost = 0.0
            await self._wait_for_rate_limit()
            reservation.cost = None
            response = await self._send_request({**body, model.token_limit_field: limit}, keys)
            usage = build_usage(model, self._state.pricing, response.tokens)
            if isinstance(response, RequestFailure):
                reservation.cost = usage.spend if response.maybe_billed else 0.0
                return response
            reservation.cost = usage.spend
        # A server that rejects its model's output reports no usage, and the cause can be the token limit.
        is_rejected = response.status == "invalid_output" and response.tokens.output is None
        if limit < model.max_tokens and (response.status == "truncated" or is_rejected):
            raise budget.build_truncation_error()
        return build_outcome(request, response, usage, call, model)

    async def _send_request(self, body: dict[str, Json], keys: list[str]) -> ModelResponse | RequestFailure:
        connector, key = self._state.connector, read_api_key(self._model)
        idle = self._idle_clients.setdefault(key, [])
        if not idle:
            idle.append(connector.create_client(key))
            self._clients.append(idle[0])
        client = idle.pop()
        try:
            return await connector.send_request(client, body, keys)
        finally:
            idle.append(client)

    async def _wait_for_rate_limit(self) -> None:
        state, now = self._state, monotonic()
        start = max(now, self._next_start)
        self._next_start = start + _SPACING_SECONDS
        if start > now:
            await asyncio.sleep(start - now)
        async with self._rate_limit_lock:
            while (delay := state.not_before - monotonic()) > 0:
                await asyncio.sleep(delay)
            if self._model.rpm:
                state.not_before = monotonic() + 60 / self._model.rpm

    async def _back_off(self, attempt: int, failure: RequestFailure) -> None:
        if failure.retry_after is None:
            await asyncio.sleep(compute_backoff(attempt))
        else:  # The rate limit applies to the account, so every call to this model waits.
            self._state.not_before = max(self._state.not_before, monotonic() + failure.retry_after)


def compute_cost_bounds(pricing: TokenPricing, body: dict[str, Json], max_tokens: int) -> tuple[float, float]:
    """Return upper bounds, in dollars, on the cost of the prompt in `body` and of each output token."""
    added = _TOOL_PROMPT_TOKENS if "tools" in body or "output_config" in body else _TEMPLATE_TOKENS
    tokens = len(msgspec.json.encode(body)) + added
    prompt_cost = pricing.compute_max_cost(tokens, 0)
    return prompt_cost, (pricing.compute_max_cost(tokens, max_tokens) - prompt_cost) / max_tokens


def compute_min_output_tokens(body: dict[str, Json], max_tokens: int) -> int:
    """Return the lowest value to which a spending cap may reduce `max_tokens` for the request `body`.

    With a thinking budget it is not reduced, because that budget must stay below `max_tokens`.
    """
    return max_tokens if "thinking" in body else min(max_tokens, _MIN_OUTPUT_TOKENS)


def compute_backoff(attempt: int) -> float:
    """Return the seconds to wait after the failed attempt number `attempt`, which starts at 1."""
    return min(FIRST_BACKOFF_SECONDS * 2.0 ** (attempt - 1), MAX_BACKOFF_SECONDS) * random.uniform(0.75, 1)


def may_lose_answer(failure: RequestFailure) -> bool:
    """Return whether the model may have generated an answer that never arrived because of `failure`."""
    return failure.category != "quota" and (failure.maybe_billed or failure.http_status in _GENERATION_STATUSES)


def build_no_price_error(model: ModelSettings) -> WhipError:
    hint = f"add price = {{ input = …, output = … }} (dollars per million tokens) or price = 0 to {model.label}"
    return WhipError(
        f"--max-spend cannot be enforced: `{model.model}` has no known price", f"{hint}, or use --max-calls"
    )


def _build_outage_error(model: ModelSettings, failure: RequestFailure, attempts: int) -> ProviderOutage:
    error_type, hint = ProviderOutage, f"check that {model.url} is up, then try again"
    summary = f"gave no answer in {attempts} attempt{'s' * (attempts != 1)}"
    if failure.category == "quota":
        error_type, summary, hint = (
            QuotaSpent,
            "has no quota left",
            "add credit or raise the account's limit, then try again",
        )
    elif failure.http_status in (401, 403):
        variable = model.key_variable
        summary = "was refused access"
        hint = f"check the key in {variable}" if variable else "name the key's variable with `api_key_env`"
    elif failure.http_status == 404 and "v1/responses" not in failure.message:
        summary, hint = "was not found", f"check `model` ({model.model}) and `base_url` ({model.url})"
    elif failure.category == "setup":
        summary, hint = "rejected the request", f"check the settings in {model.label}"
        if any(word in failure.message for word in ("response_format", "json_schema", "output_config")):
            hint = 'if this server cannot enforce a schema, set structured_output = "json" or "prompt"'
        elif model.request_api == "chat" and "v1/responses" in failure.message:
            hint = f'set wire_api = "responses" in {model.label}'
        elif model.request_api == "responses" and "Responses API" in failure.message:
            hint = f'set wire_api = "chat" in {model.label}'
    elif (failure.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
        summary, hint = f"asks for a wait of {failure.retry_after:.0f} s", "try again after that"
    return error_type(
        f"{model.label} {summary}: {failure}",
        hint,
        http_status=failure.http_status,
        error_class=failure.error_class,
        lost_answer=may_lose_answer(failure),
    )
