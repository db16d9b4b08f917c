"""Sends one captured request with its retries, within the budget, and builds its outcome."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from whip.config.redaction import redact_json, redact_secrets
from whip.effects.budget import Budget, Reservation
from whip.effects.http import recording
from whip.effects.http.model_route import ModelRoute
from whip.effects.http.protocols import HttpRequest, HttpResponse, ResponseContent, Transport
from whip.effects.model import streams
from whip.effects.model.endpoint import MAX_RETRY_AFTER_SECONDS, build_no_price_error, compute_backoff, may_lose_answer
from whip.effects.model.errors import ProviderOutage
from whip.effects.model.prices import build_usage
from whip.effects.model.response import RequestFailure, TokenCounts
from whip.effects.model.response_parser import count_tokens, find_aborted_generation, find_failure, get_served_model
from whip.effects.outages import is_transient_status
from whip.errors import describe_exception
from whip.history.effects import EffectRequest, Failure, Outcome
from whip.history.http_calls import CapturedApi, RecordedResponse, StreamEvent
from whip.loader.dependencies.keys import CONSTANT, build_served_model_reads
from whip.loader.model_resolution import ModelResolver
from whip.scope import is_in_coroutine

_EXPERIMENT_RETRIES = 2  # An outage stalls an experiment before a client's own retry could happen.
_FAILURE_KINDS = {"request": "bad_request", "generation": "invalid_output"}
_CANCELLED = "cancelled"
_UNSENT_ERRORS = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ConnectionError")
_ENCODING_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


class ExchangeOptions(Struct, frozen=True):
    loop: asyncio.AbstractEventLoop
    """The event loop that owns `budget` and on which `on_retry` is called."""
    models: ModelResolver
    budget: Budget | None
    is_experiment: bool
    may_swap: bool = True
    may_wait: bool = True
    """Whether it may wait for other calls to release money. If not, the cap pauses it."""
    on_retry: Callable[[int, str], None] | None = None


class Exchange:
    """Sends one intercepted HTTP request and converts its response to the `outcome` of an effect.

    Call `send_request`. If `outcome` is still None, the response is a stream: call `read_events` until it is set.
    """

    def __init__(
        self, request: HttpRequest, recorded: EffectRequest, transport: Transport, options: ExchangeOptions
    ) -> None:
        self.outcome: Outcome | None = None
        self.response: HttpResponse | None = None
        """The response as it arrived, with no content if it is a stream."""
        self.error: Exception | None = None
        """What the transport raised."""
        self._request = request
        self._recorded = recorded
        self._transport = transport
        self._options = options
        is_model_call = recorded.kind == "model.call"
        self._route = ModelRoute(request, recorded, options.models, options.may_swap) if is_model_call else None
        self._failure: RequestFailure | None = None
        self._reservation: Reservation | None = None
        self._lowered_limit: int | None = None
        self._content: ResponseContent | None = None
        self._parser = recording.EventParser()
        self._events: list[StreamEvent] = []
        self._is_stream = self._is_stopped = False

    async def send_request(self) -> None:
        retries = self._request.retries
        if retries is None:
            retries = _EXPERIMENT_RETRIES if self._options.is_experiment and self._route else 0
        for attempt in range(1, retries + 2):
            await self._attempt_request()
            failure = self._failure
            if failure is None or failure.category != "transient" or attempt > retries or self._is_stopped:
                return
            if (failure.retry_after or 0) > MAX_RETRY_AFTER_SECONDS:
                return
            if on_retry := self._options.on_retry:
                self._options.loop.call_soon_threadsafe(on_retry, attempt, self._redact(str(failure)))
            delay = compute_backoff(attempt) if failure.retry_after is None else failure.retry_after
            await asyncio.sleep(delay) if self._transport.is_async else time.sleep(delay)
            if self._is_stopped:
                return

    async def _attempt_request(self) -> None:
        self.outcome = self.response = self.error = self._failure = None
        if self._route:
            await self._reserve_budget(self._route)
            self._request = self._route.build_request(self._lowered_limit)
        try:
            status, headers, self._content = await self._transport.send_request(self._request)
            headers = [header for header in headers if header[0] not in _ENCODING_HEADERS]
            self.response = HttpResponse(status, headers, b"")
            self._is_stream = status == 200 and recording.is_event_stream(dict(headers))
            if self._is_stream:
                return
            chunks = []
            while chunk := await self._content.read_chunk():
                chunks.append(chunk)
            self.response = HttpResponse(status, headers, b"".join(chunks))
        except Exception as error:
            self.response, self.error = None, error
        except BaseException:
            await self.close()
            raise
        await self._finish()

    async def read_events(self) -> list[StreamEvent]:
        """Return the events in the next chunk of the stream, which may be none."""
        assert self._content is not None
        try:
            chunk = await self._content.read_chunk()
        except Exception as error:
            self.error = error
            await self._finish()
            return []
        events = self._parser.parse_chunk(chunk)
        self._events += events
        if not chunk:
            await self._finish()
        return self._select_visible(events)

    def stop(self) -> Outcome:
        """Stop retrying and reading, from any thread. Return the outcome, with the part of the stream that arrived."""
        self._is_stopped = True
        outcome = self.outcome = self.outcome or self._build_outcome()
        return outcome

    async def close(self) -> None:
        self.release_reservation()
        content, self._content = self._content, None
        if content:
            await content.close()

    def release_reservation(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation and (budget := self._options.budget):
            usage = self.outcome and self.outcome.usage
            reservation.cost = usage.spend if usage else None
            if _get_running_loop() is self._options.loop or not budget.has_cap:
                budget.release_reservation(reservation)
            else:
                with suppress(RuntimeError):  # The loop has closed.
                    self._options.loop.call_soon_threadsafe(budget.release_reservation, reservation)

    def build_outage_error(self) -> ProviderOutage | None:
        """Return a `ProviderOutage` if this is a model call that failed with an outage, else None."""
        failure = self.outcome and self.outcome.failure
        if not (failure and failure.kind == "outage" and self._failure and self._route):
            return None
        hint = f"check the server at {self._route.model.url} and its key, then try again"
        return ProviderOutage(failure.reason, hint, lost_answer=may_lose_answer(self._failure))

    async def _finish(self) -> None:
        try:
            self.outcome = self.outcome or self._build_outcome()
        finally:
            await self.close()
        usage, budget = self.outcome.usage, self._options.budget
        if budget and usage and self._lowered_limit and (usage.output_tokens or 0) >= self._lowered_limit:
            raise budget.build_truncation_error()

    async def _reserve_budget(self, route: ModelRoute) -> None:
        budget, loop = self._options.budget, self._options.loop
        if budget is None:
            return
        prompt_cost = token_cost = min_tokens = 0.0
        if budget.max_spend is not None:
            if route.pricing is None:
                raise build_no_price_error(route.model)
            prompt_cost, token_cost, min_tokens = route.compute_cost_bounds()
        costs = prompt_cost + token_cost * route.output_limit, prompt_cost + token_cost * min_tokens
        is_on_loop, is_async = _get_running_loop() is loop, self._transport.is_async
        if not budget.has_cap or (is_on_loop and not is_async):  # A sync client blocks the loop, so nothing can end.
            reservation = budget.reserve_now(*costs)
        elif is_on_loop:
            reservation = await budget.wait_for_reservation(*costs, may_wait=self._options.may_wait)
        else:
            pending = budget.wait_for_reservation(*costs, may_wait=self._options.may_wait)
            future = asyncio.run_coroutine_threadsafe(pending, loop)
            reservation = await asyncio.wrap_future(future) if is_async else future.result()
        self._reservation, is_short = reservation, token_cost and reservation.amount < costs[0]
        self._lowered_limit = max(1, int((reservation.amount - prompt_cost) / token_cost)) if is_short else None

    def _select_visible(self, events: list[StreamEvent]) -> list[StreamEvent]:
        is_filtered = self._route and self._route.adds_usage_event
        return [event for event in events if not streams.is_usage_event(event)] if is_filtered else events

    def _redact[T](self, data: T) -> T:
        redacted: T = redact_json(data, recording.list_credentials(self._request))
        return redacted

    def _build_recorded_response(self, response: HttpResponse, events: list[StreamEvent]) -> RecordedResponse:
        headers = recording.select_response_headers(response.headers, is_model_call=bool(self._route))
        fields: dict[str, Any] = {"status": response.status, "headers": headers}
        if not self._is_stream:
            assert isinstance(response.content, bytes)
            content_type = "json" if self._route else headers.get("content-type", "")
            fields |= recording.encode_content(response.content, content_type)
        elif self._route:
            fields["body"] = streams.assemble_stream(cast("CapturedApi", self._route.api), events)
            fields["events"], fields["deltas"] = streams.split_deltas(self._select_visible(events))
        else:
            fields["events"] = events
        if self._is_stream and self._is_stopped and not any(map(streams.is_final_event, events)):
            fields["is_partial"] = True
        return cast(
            "RecordedResponse", fields if self._route else self._redact(recording.redact_credential_fields(fields))
        )

    def _build_outcome(self) -> Outcome:
        events, route = self._events.copy(), self._route
        response = self._build_recorded_response(self.response, events) if self.response else None
        body = response and response.get("body", response.get("text"))
        self._failure = failure = self._find_failure(response, events)
        outcome = Outcome(response)
        if route:
            tokens = count_tokens(cast("CapturedApi", route.api), body)
            is_unbilled = failure is not None and not failure.maybe_billed
            usage = build_usage(route.model, route.pricing, TokenCounts(0, 0) if is_unbilled else tokens)
            reads = build_served_model_reads(route.model.model, get_served_model(body))
            if self._options.may_swap:
                reads[self._options.models.build_override_key(route.api, self._recorded.provider)] = CONSTANT
            outcome = Outcome(response, None, usage, reads)
        if failure is None:
            return outcome
        subject = f"model `{route.model.model}`" if route else self._recorded.target
        kind = _CANCELLED if failure.error_class == _CANCELLED else _FAILURE_KINDS.get(failure.category, "outage")
        fields: dict[str, Any] = {"response": response} if response else {}
        fields |= {"transport_error": failure.message} if self.error else {}
        recorded = Failure(kind, f"{subject} failed: {failure}", failure.error_class, None, failure.http_status)
        return replace(outcome, value=None, failure=redact_secrets(self._redact(replace(recorded, fields=fields))))

    def _find_failure(self, response: RecordedResponse | None, events: list[StreamEvent]) -> RequestFailure | None:
        if self.error is None and (response is None or (self._is_stopped and not self._is_stream)):
            return RequestFailure("transient", "the caller stopped waiting", _CANCELLED, maybe_billed=True)
        if self.error or response is None:
            class_name = type(self.error).__name__
            message = describe_exception(self.error) if self.error else ""
            return RequestFailure("transient", message, class_name, maybe_billed=class_name not in _UNSENT_ERRORS)
        status, route = response["status"], self._route
        if route is None:
            return (
                RequestFailure("transient", "the server is unavailable", "error", status)
                if is_transient_status(status)
                else None
            )
        assert self.response is not None
        if 300 <= status < 400:  # The client follows the redirect with a request of its own.
            return None
        failure = find_failure(status, dict(self.response.headers), response.get("body", response.get("text")))
        if failure and failure.category == "setup" and status in (400, 422) and not route.override:
            return replace(failure, category="request")  # The program wrote all of the request.
        is_cut_off = self._is_stream and not self._is_stopped and not any(map(streams.is_final_event, events))
        if failure is None and (is_cut_off or "body" not in response):
            return RequestFailure(
                "transient", "the response is incomplete", "malformed_reply", status, maybe_billed=True
            )
        return failure or find_aborted_generation(status, response.get("body"))


def _get_running_loop() -> asyncio.AbstractEventLoop | None:
    return asyncio.get_running_loop() if is_in_coroutine() else None
