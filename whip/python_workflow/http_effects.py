"""Turns the HTTP requests of a workflow's body into effects, and their outcomes into responses."""

import asyncio
from collections import deque
from contextlib import suppress
from functools import partial

from whip.effects.call import Call, LocalEffect
from whip.effects.http import recording
from whip.effects.http.exchange import Exchange, ExchangeOptions
from whip.effects.http.protocols import HttpRequest, HttpResponse, Transport, run_blocking
from whip.effects.model.streams import is_final_event, join_deltas
from whip.effects.thread_pool import run_in_thread
from whip.errors import BlockedError
from whip.history.effects import Outcome, describe_request
from whip.history.http_calls import RecordedResponse, StreamEvent, get_response, is_partial_stream
from whip.python_workflow.body import Body, Invocation, Progress
from whip.python_workflow.subscription import Subscription
from whip.scope import current_scope


class HttpEffect:
    """An HTTP request of the workflow function, run as an effect. It is the `ResponseContent` of a streamed response.

    Stream events reach the function as they arrive. The final event and any later ones wait until the outcome is
    logged, so whatever the function does with the complete response follows that outcome in the log.
    """

    def __init__(self, body: Body, request: HttpRequest, transport: Transport, open_streams: set[HttpEffect]) -> None:
        self._body = body
        self._request = request
        self._transport = transport
        self._open_streams = open_streams
        self._invocation = Invocation(recording.build_effect_request(request), LocalEffect(self._execute_request))
        self._invocation.on_match = self._publish_recorded_events
        self.subscription = Subscription(body, self._invocation, is_async=transport.is_async)
        # Used on the driver's side.
        self._exchange: Exchange | None = None
        self._stop: asyncio.Future[None] | None = None
        self._published_count = 0
        # Used on the body's side.
        self._events: deque[StreamEvent] = deque()
        self._outcome: Outcome | None = None
        self._is_closed = False

    async def send_request(self) -> HttpResponse:
        update = await self.subscription.start()
        if isinstance(update, Progress):
            self._open_streams.add(self)
            head: HttpResponse = update.value
            return HttpResponse(head.status, head.headers, self)
        exchange = self._exchange if self._invocation.is_executed else None
        if (response := self._get_response(update)) is None:
            raise self._build_error(update)
        if "events" in response:
            self._accept_outcome(update)
            return HttpResponse(response["status"], list(response["headers"].items()), self)
        if exchange and exchange.response:  # It has the cookies and tokens that are not recorded.
            return exchange.response
        return HttpResponse(response["status"], list(response["headers"].items()), recording.decode_content(response))

    async def read_chunk(self) -> bytes:
        while not self._events and self._outcome is None:
            if isinstance(update := await self.subscription.get_update(), Progress):
                self._events += update.value
            else:
                self._accept_outcome(update)
        if self._events:
            return recording.encode_event(self._events.popleft())
        assert self._outcome is not None
        if self._outcome.failure and "transport_error" in self._outcome.failure.fields:
            raise self._build_error(self._outcome)
        if not self._is_closed and is_partial_stream(self._invocation.request, self._outcome):
            request = describe_request(self._invocation.request)
            message = f"the recorded run stopped reading the stream of {request}, and this one reads further"
            raise self._body.block_run(BlockedError(message))
        return b""

    async def close(self) -> None:
        """Stop the stream, and wait until what has arrived is logged."""
        if self._outcome is not None:
            return
        self._is_closed = True
        if stop := self._stop:
            with suppress(RuntimeError):  # The driver's loop has closed.
                stop.get_loop().call_soon_threadsafe(stop.cancel)
        # The garbage collector can close a response on any thread.
        while self._outcome is None and current_scope.get() is self._body and self._body.is_open:
            if not isinstance(update := await self.subscription.get_update(), Progress):
                self._accept_outcome(update)

    def _accept_outcome(self, outcome: Outcome) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._open_streams.discard(self)
            self._events += _list_events(self._get_response(outcome))[self._published_count :]

    def _get_response(self, outcome: Outcome) -> RecordedResponse | None:
        effect = self._invocation.effect
        if effect and effect.source == "resolved" and not outcome.failure:  # A person gave the content as JSON.
            return {"status": 200, "headers": {"content-type": "application/json"}, "body": outcome.value}
        return get_response(outcome)

    def _build_error(self, outcome: Outcome) -> Exception:
        failure = outcome.failure
        assert failure is not None
        message = failure.fields.get("transport_error", failure.reason)
        return self._transport.build_error(failure.error_class or "", message)

    # Called on the driver's side

    def _publish_recorded_events(self, outcome: Outcome) -> None:
        """Pass the stream events in the recorded `outcome` to the workflow function ahead of the outcome itself.

        The recorded run may have read them, and made further requests, before the stream ended.
        """
        response = self._get_response(outcome)
        if response and "events" in response:
            self.subscription.publish(HttpResponse(response["status"], list(response["headers"].items()), b""))
            self._publish_events(_list_events(response))

    def _publish_events(self, events: list[StreamEvent]) -> bool:
        """Pass the `events` before the stream's final event to the workflow. Return whether all were passed."""
        count = next((index for index, event in enumerate(events) if is_final_event(event)), len(events))
        if count:
            self._published_count += count
            self.subscription.publish(events[:count])
        return count == len(events)

    async def _execute_request(self, call: Call) -> Outcome:
        loop = asyncio.get_running_loop()
        assert call.models is not None
        options = ExchangeOptions(loop, call.models, call.budget, call.holds_outward, on_retry=call.on_retry)
        self._exchange = exchange = Exchange(self._request, self._invocation.request, self._transport, options)
        self._stop = stop = loop.create_future()
        transfer = self._transfer_response(exchange, loop)
        task = loop.create_task(transfer) if self._transport.is_async else run_in_thread(run_blocking, transfer)
        try:
            await asyncio.wait((task, stop), return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
        finally:
            stop.cancel()
            task.cancel()
            outcome = exchange.stop()
        if call.holds_outward and (outage := exchange.build_outage_error()):
            raise outage
        return outcome

    async def _transfer_response(self, exchange: Exchange, loop: asyncio.AbstractEventLoop) -> None:
        is_publishing = True

        def publish_events(events: list[StreamEvent]) -> None:
            nonlocal is_publishing
            if is_publishing and self._stop and not self._stop.done():
                is_publishing = self._publish_events(events)

        call_on_loop = loop.call_soon if self._transport.is_async else loop.call_soon_threadsafe
        try:
            await exchange.send_request()
            if exchange.outcome is None:
                call_on_loop(partial(self.subscription.publish, exchange.response))
            while exchange.outcome is None:
                call_on_loop(publish_events, await exchange.read_events())
        finally:
            await exchange.close()


def _list_events(response: RecordedResponse | None) -> list[StreamEvent]:
    return join_deltas(response.get("events", []), response.get("deltas", {})) if response else []
