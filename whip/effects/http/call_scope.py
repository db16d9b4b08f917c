"""The scope of a tool or a judge, which captures the model calls that it makes."""

import asyncio
from collections import deque
from collections.abc import Container
from time import time_ns
from typing import TYPE_CHECKING, Self

from whip.effects.budget import Budget
from whip.effects.frameworks.hooks import intercept_frameworks
from whip.effects.http.hooks import install_http_hooks
from whip.effects.http.protocols import HttpRequest, HttpResponse, Transport, detect_api
from whip.errors import BlockedError, WhipError
from whip.history.effects import EffectRequest, NestedCall
from whip.loader.model_resolution import ModelResolver
from whip.scope import CallScope

if TYPE_CHECKING:
    from whip.effects.http.exchange import Exchange


class CapturingScope(CallScope):
    """A context manager that records the model calls that the code in its block sends over HTTP.

    Each is counted against `budget` before it is sent. Other requests pass through. If a cap is reached, or a call in
    an experiment ends in an outage, the `with` block raises even if the code in it catches the error.
    """

    def __init__(
        self,
        models: ModelResolver,
        budget: Budget | None,
        caller: str,
        holds_outward: bool,
        executable_tools: Container[str] = (),
        *,
        may_swap: bool = True,
    ) -> None:
        """Install the HTTP hooks. Call this on the event loop that owns `budget`."""
        super().__init__(caller, holds_outward, executable_tools)
        install_http_hooks()
        self._loop = asyncio.get_running_loop()
        self._models = models
        self._budget = budget
        self._may_swap = may_swap
        self._capture_error: WhipError | None = None
        self.http_interceptor: CapturingScope | None = None
        self._exchanges: list[tuple[EffectRequest, Exchange, list[int]]] = []
        """Each call with its start time and, once it has ended, its end time."""

    def __enter__(self) -> Self:
        intercept_frameworks(self)
        self.http_interceptor = self
        return super().__enter__()

    def __exit__(self, *error: object) -> None:
        self.http_interceptor = None
        outages: list[tuple[EffectRequest, WhipError]] = []
        for request, exchange, _ in self._exchanges:
            exchange.release_reservation()
            outages = [outage for outage in outages if outage[0] != request]  # The caller has retried that one.
            if self._holds_outward and (outage := exchange.build_outage_error()):
                outages.append((request, outage))
        super().__exit__()
        if self._capture_error or outages:
            raise self._capture_error or outages[0][1]

    def collect_calls(self) -> tuple[NestedCall, ...]:
        """Return the model calls so far. A stream that is still open is recorded as far as it has arrived."""
        return tuple(
            NestedCall(request, exchange.stop(), times[0], times[-1]) for request, exchange, times in self._exchanges
        )

    def collect_reads(self) -> dict[str, str]:
        return {key: digest for _, exchange, _ in self._exchanges for key, digest in exchange.stop().reads.items()}

    def should_capture(self, method: str, url: str) -> bool:
        return detect_api(method, url) is not None

    def check_client(self, client: str, hint: str, *, is_model_call: bool, may_report_usage: bool = False) -> None:
        is_affected = (self._may_swap and self._models.has_overrides) or bool(self._budget and self._budget.has_cap)
        if is_model_call and (is_affected or (self._holds_outward and not may_report_usage)):
            self._capture_error = BlockedError(
                f"{self._caller} calls a model through {client}, which whip cannot intercept", hint
            )
            raise self._capture_error

    async def send_request(self, request: HttpRequest, transport: Transport) -> HttpResponse:
        from whip.effects.http.exchange import Exchange, ExchangeOptions
        from whip.effects.http.recording import build_effect_request

        recorded = build_effect_request(request)
        if recorded.kind != "model.call":
            return HttpResponse(*await transport.send_request(request))
        if self._capture_error:
            raise self._capture_error
        # Only this caller can finish its own open stream, so waiting for that stream's money would never end.
        may_wait = not any(exchange.response and not exchange.outcome for _, exchange, _ in self._exchanges)
        options = ExchangeOptions(self._loop, self._models, self._budget, self._holds_outward, self._may_swap, may_wait)
        times = [time_ns() // 1000]
        try:
            exchange = Exchange(request, recorded, transport, options)
            self._exchanges.append((recorded, exchange, times))
            await exchange.send_request()
        except WhipError as error:
            self._capture_error = self._capture_error or error
            raise
        times.append(time_ns() // 1000)
        if exchange.response is None:
            raise exchange.error or AssertionError("the exchange has neither a response nor an error")
        if exchange.outcome:
            return exchange.response
        return HttpResponse(exchange.response.status, exchange.response.headers, _StreamContent(self, exchange, times))

    def set_error(self, error: WhipError) -> None:
        self._capture_error = self._capture_error or error


class _StreamContent:
    def __init__(self, scope: CapturingScope, exchange: Exchange, times: list[int]) -> None:
        self._scope = scope
        self._exchange = exchange
        self._times = times
        self._chunks: deque[bytes] = deque()

    async def read_chunk(self) -> bytes:
        from whip.effects.http.recording import encode_event
        from whip.effects.model.streams import is_final_event

        exchange, is_ending = self._exchange, False
        # A client stops reading at the final event, and the usage can follow that.
        while not exchange.outcome and (is_ending or not self._chunks):
            try:
                events = await exchange.read_events()
            except WhipError as error:
                self._scope.set_error(error)
                raise
            self._chunks.extend(map(encode_event, events))
            self._times[-1], is_ending = time_ns() // 1000, is_ending or any(map(is_final_event, events))
        if not self._chunks and exchange.error:
            raise exchange.error
        return self._chunks.popleft() if self._chunks else b""

    async def close(self) -> None:
        self._exchange.stop()
        await self._exchange.close()
