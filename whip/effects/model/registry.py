"""The entry point for a project's model calls."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence

import msgspec

from whip.config.models import ModelSettings
from whip.config.redaction import HasModels, list_secrets, redact_json
from whip.effects.budget import Budget
from whip.effects.call import Call
from whip.effects.model.connection import check_installed, read_api_key
from whip.effects.model.endpoint import Endpoint, ModelState, build_no_price_error
from whip.effects.model.fixture import build_fixture_outcome
from whip.effects.model.messages import build_model_request
from whip.effects.model.prices import load_pricing
from whip.history.effects import Outcome
from whip.program.spec import Tool


class ModelRegistry:
    """Holds the endpoint of each model, per event loop. A loop's connections close when the loop shuts down."""

    def __init__(self, settings: HasModels) -> None:
        self._settings = settings
        self._states: dict[bytes, ModelState] = {}
        self._loops: dict[asyncio.AbstractEventLoop, _LoopEndpoints] = {}

    def check_ready(self, model: ModelSettings, budget: Budget | None = None) -> None:
        """Raise `WhipError` if `model` lacks its SDK, its key, or a price that `budget` needs."""
        if model.api != "fixture":
            check_installed(model)
            read_api_key(model)
            if budget and budget.max_spend is not None and load_pricing(model) is None:
                raise build_no_price_error(model)

    async def call_model(
        self,
        model: ModelSettings,
        call: Call,
        *,
        budget: Budget | None = None,
        tools: Sequence[Tool] = (),
        docs: Mapping[str, str | None] | None = None,
    ) -> Outcome:
        """Send `call` to `model`. Raise `ProviderOutage` if there is no response, and `Paused` at a cap.

        `tools` are an agent's tools, and `docs` maps their names to docstrings.
        """
        budget = budget or Budget()
        if model.api == "fixture":
            async with budget.reserve_call() as reservation:
                reservation.cost = 0.0
                return build_fixture_outcome(call)
        endpoint = await self._get_endpoint(model)
        keys = list_secrets([model, *self._settings.models.values()])
        outcome = await endpoint.call_model(call, build_model_request(model, call, tools, docs or {}), budget, keys)
        # The response is already redacted, but JSON nested in its text can encode a key with escape sequences.
        return msgspec.structs.replace(outcome, value=redact_json(outcome.value, keys))

    async def aclose(self) -> None:
        """Close the running loop's connections. A later call opens new ones."""
        if endpoints := self._loops.pop(asyncio.get_running_loop(), None):
            await endpoints.lifetime.aclose()

    async def _get_endpoint(self, model: ModelSettings) -> Endpoint:
        loop = asyncio.get_running_loop()
        if (endpoints := self._loops.get(loop)) is None:
            for closed_loop in [other for other in list(self._loops) if other.is_closed()]:
                self._loops.pop(closed_loop, None)
            endpoints = self._loops[loop] = _LoopEndpoints()
            await anext(endpoints.lifetime)
        identity = msgspec.json.encode(model)
        if identity not in endpoints.by_model:
            async with endpoints.creation_lock:
                if identity not in self._states:
                    self.check_ready(model)
                    self._states[identity] = await asyncio.to_thread(ModelState, model)
                if identity not in endpoints.by_model:
                    endpoints.by_model[identity] = Endpoint(self._states[identity])
        return endpoints.by_model[identity]


class _LoopEndpoints:
    """The endpoints of one event loop."""

    def __init__(self) -> None:
        self.by_model: dict[bytes, Endpoint] = {}
        self.creation_lock = asyncio.Lock()
        self.lifetime = self._close_on_shutdown()

    async def _close_on_shutdown(self) -> AsyncGenerator[None]:
        """Close the endpoints when this generator is finalized, which the event loop does as it shuts down."""
        try:
            yield
        finally:
            for endpoint in list(self.by_model.values()):
                await endpoint.aclose()
