"""Records the OpenTelemetry spans of a run, from when it starts or resumes until it finishes or suspends.

An executed effect runs inside its span, so a tool's own spans become its children. Spans of other effects (timers,
waits, and replayed or held effects) are built from the run's state when the driver stops.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from time import time_ns

from msgspec import Struct
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context, use_span

from whip.config.models import ModelSettings
from whip.config.redaction import redact_text
from whip.config.settings import Settings
from whip.effects.http.model_route import find_requested_model
from whip.errors import WhipError
from whip.history import events as ev
from whip.history.effects import MODEL_KINDS, EffectRequest, NestedCall, Outcome
from whip.history.run_state import Effect
from whip.runtime.active_run import ActiveRun
from whip.runtime.driver import Driver
from whip.runtime.handlers.executing import ExecutingHandler
from whip.runtime.persistence.run_writer import get_status
from whip.runtime.tracing import attributes
from whip.schema.validation import render_value


class _OpenSpan(Struct):
    """A span that has not ended. Times are nanoseconds since the epoch."""

    span: Span
    parent: _OpenSpan | None
    started_at: int
    last_active: int


class SpanRecorder:
    def __init__(self, tracer: Tracer, driver: Driver, settings: Settings) -> None:
        self._tracer = tracer
        self._driver = driver
        self._settings = settings
        self._handler = driver.handler if isinstance(driver.handler, ExecutingHandler) else None
        self._is_live = driver.root.state.start.mode == "live"
        self._initial_seq = {
            run_id: run.state.seq - sum(len(commit.events) for commit in run.unsaved)
            for run_id, run in driver.runs.items()
        }
        self._executed: set[tuple[str, str]] = set()
        self._open_spans: dict[tuple[str, str], _OpenSpan] = {}
        self._root_span: _OpenSpan

    @contextmanager
    def record_spans(self) -> Iterator[None]:
        root, started_at = self._driver.root, time_ns()
        initial = attributes.build_run_attributes(
            root.id, root.state.start, self._handler.loaded.version if self._handler else None
        )
        span = self._tracer.start_span(f"invoke_workflow {root.workflow}", attributes=initial, start_time=started_at)
        self._root_span = _OpenSpan(span, None, started_at, started_at)
        if self._handler:
            self._handler.wrapper = self._trace_effect
        with self._activate_span(span):
            try:
                yield
            finally:
                self._end_effect_spans()
            self._record_status(span)

    async def _trace_effect(self, run: ActiveRun, effect: Effect, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        self._executed.add((run.id, effect.id))
        open_span = self._start_span(run, effect, time_ns())
        with self._activate_span(open_span.span):
            try:
                outcome = await work()
                self._record_outcome(open_span.span, effect.request, outcome, executed=True)
                for call in outcome.calls:
                    self._record_nested_call(call)
                return outcome
            finally:
                self._record_request(open_span.span, effect)
                parent_span: _OpenSpan | None = open_span
                while parent_span:
                    parent_span.last_active, parent_span = time_ns(), parent_span.parent

    def _record_nested_call(self, call: NestedCall) -> None:
        """Record a model call that a tool made, as a child of the current span."""
        if model := self._get_model(call.request):
            name, initial = attributes.build_model_attributes(call.request, model)
            span = self._tracer.start_span(name, None, SpanKind.CLIENT, initial, start_time=call.started_at * 1000)
            self._record_outcome(span, call.request, call.outcome, executed=True)
            if self._settings.otel.content:
                self._record_content(span, attributes.build_request_content(call.request))
            span.end(call.ended_at * 1000)

    @contextmanager
    def _activate_span(self, span: Span) -> Iterator[None]:
        # The SDK would record an exception's message, which can quote a prompt.
        with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except Exception as error:
                self._record_error(span, type(error).__name__, str(error))
                raise

    def _start_span(self, run: ActiveRun, effect: Effect, now: int | None) -> _OpenSpan:
        """Start the span of `effect`. `now` is the real time if an effect is executing, and otherwise None."""
        if effect.parent_id:
            parent_span = self._get_or_start_span(run, run.state.effects[effect.parent_id], now)
        elif run.parent:
            parent = self._driver.runs[run.parent[0]]
            parent_span = self._get_or_start_span(parent, parent.state.effects[run.parent[1]], now)
        else:
            parent_span = self._root_span
        started_at = now or max(parent_span.started_at, effect.requested_at * 1000 if self._is_live else 0)
        model = self._get_model(effect.request)
        name, initial = attributes.build_effect_attributes(run.id, effect, model)
        kind = SpanKind.CLIENT if model else SpanKind.INTERNAL
        span = self._tracer.start_span(
            name, set_span_in_context(parent_span.span), kind, initial, start_time=started_at
        )
        return _OpenSpan(span, parent_span, started_at, started_at)

    def _get_or_start_span(self, run: ActiveRun, effect: Effect, now: int | None) -> _OpenSpan:
        if (key := (run.id, effect.id)) not in self._open_spans:
            self._open_spans[key] = self._start_span(run, effect, now)
        return self._open_spans[key]

    def _get_model(self, request: EffectRequest) -> ModelSettings | None:
        if self._handler is None or request.kind not in MODEL_KINDS:
            return None
        models = self._handler.loaded.model_resolver
        try:
            if request.kind == "model.call":
                return models.find_override(request.target, request.provider) or find_requested_model(request, models)
            return models.resolve_model(request.provider)
        except WhipError:  # Replaying a recorded outcome does not require a configured model.
            return None

    def _end_effect_spans(self) -> None:
        runs = self._driver.runs
        for run_id, run in runs.items():
            for effect in run.state.effects.values():
                if effect.settled_seq > self._initial_seq.get(run_id, 0) and (run_id, effect.id) not in self._executed:
                    self._get_or_start_span(run, effect, None)
        for (run_id, key), open_span in self._open_spans.items():
            ended_at = open_span.last_active
            if run_id in runs and key in runs[run_id].state.effects:
                effect = runs[run_id].state.effects[key]
                self._record_request(open_span.span, effect)
                if effect.outcome:
                    self._record_outcome(open_span.span, effect.request, effect.outcome, executed=False)
                else:
                    open_span.span.set_attribute("whip.effect.status", effect.status)
                ended_at = max(ended_at, effect.settled_at * 1000 if self._is_live else 0)
            open_span.span.end(ended_at)

    def _record_request(self, span: Span, effect: Effect) -> None:
        span.set_attributes(attributes.build_progress_attributes(effect, held=self._driver.root.state.is_held(effect)))
        if self._settings.otel.content:
            self._record_content(span, attributes.build_request_content(effect.request))

    def _record_outcome(self, span: Span, request: EffectRequest, outcome: Outcome, *, executed: bool) -> None:
        span.set_attribute("whip.effect.status", "failed" if outcome.failure else "completed")
        if executed and outcome.usage and outcome.usage.calls > len(outcome.calls):  # Else its child spans have it.
            span.set_attributes(attributes.build_usage_attributes(outcome.usage))
        if executed and request.kind in MODEL_KINDS:
            span.set_attribute("gen_ai.response.finish_reasons", [attributes.get_finish_reason(request, outcome)])
        if outcome.failure:
            self._record_error(span, outcome.failure.kind, outcome.failure.reason)
        if self._settings.otel.content:
            self._record_content(span, attributes.build_outcome_content(request, outcome))

    def _record_status(self, span: Span) -> None:
        state = self._driver.root.state
        span.set_attribute("whip.run.status", get_status(state, parked=self._driver.is_parked)[0])
        if isinstance(state.end, ev.RunFailed):
            self._record_error(span, state.end.kind, state.end.reason)
        elif state.stall and state.stall.cause == "error":
            self._record_error(span, "outage", state.stall.reason)
        if self._settings.otel.content:
            self._record_content(span, {"whip.run.input": state.start.input, "whip.run.result": state.result})

    def _record_error(self, span: Span, kind: str, reason: str) -> None:
        """Mark `span` as failed. `reason` can quote user or model text, so it is exported only with `otel.content`."""
        span.set_attribute("error.type", kind)
        span.set_status(StatusCode.ERROR, redact_text(reason, self._settings) if self._settings.otel.content else kind)

    def _record_content(self, span: Span, content: dict[str, object]) -> None:
        for name, value in content.items():
            if value is not None:
                span.set_attribute(name, redact_text(render_value(value), self._settings))
