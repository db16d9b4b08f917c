"""Selects the tracer and exporter. OpenTelemetry is not imported while tracing is disabled."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from whip.config.settings import Settings
from whip.errors import WhipError, format_install_hint
from whip.runtime.driver import Driver

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_UNTRACED = nullcontext()
_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")


class Tracing:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._exports = settings.otel.enabled or _is_enabled_by_environment()
        self._tracer: Tracer | None = None

    def trace_driver(self, driver: Driver) -> AbstractContextManager[None]:
        """Return a context manager that records spans for `driver`, or a no-op one if tracing is disabled."""
        if self._tracer is None:
            # An application may set its tracer provider after opening the project, so check on every call.
            if self._settings.otel.enabled is False or not (self._exports or "opentelemetry.trace" in sys.modules):
                return _UNTRACED
            self._tracer = self._find_tracer()
            if self._tracer is None:
                return _UNTRACED
        from whip.runtime.tracing.spans import SpanRecorder

        return SpanRecorder(self._tracer, driver, self._settings).record_spans()

    def _find_tracer(self) -> Tracer | None:
        try:
            from opentelemetry import trace

            if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
                return trace.get_tracer("whip")
            return _create_tracer() if self._exports else None
        except ImportError:
            if self._settings.otel.enabled:
                hint = format_install_hint("otel")
                raise WhipError("[otel] is enabled in whip.toml, but OpenTelemetry is not installed", hint) from None
            self._exports = False  # The variables may be meant for other programs on this machine.
            return None


def _is_enabled_by_environment() -> bool:
    has_endpoint = any(os.environ.get(name) for name in _ENDPOINT_VARIABLES)
    return has_endpoint and "otlp" in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp").split(",")


@cache
def _create_tracer() -> Tracer:
    """Create a tracer that exports over OTLP from a thread and flushes at exit. The global provider is unchanged."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "whip"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return provider.get_tracer("whip")
