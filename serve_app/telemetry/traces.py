"""An OpenTelemetry span for each request, under vLLM's names. It needs the extra `otel`."""

import os
import time

from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc
from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from contracts.errors import StartupError
from serve_app.telemetry.records import EndedRequest

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


class Traces:
    """Spans are sent by a thread, and dropped if the collector can't keep up."""

    def __init__(self, endpoint: str) -> None:
        # OpenTelemetry's own variables, such as OTEL_SERVICE_NAME, win.
        resource = Resource.create({SERVICE_NAME: "stillup"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("stillup")

    def add(self, request: EndedRequest) -> str:
        """Returns the id of its trace, which is the caller's if that sent a `traceparent`."""
        attributes: dict[str, str | float | list[str] | None] = {
            "gen_ai.request.id": request.id,
            "gen_ai.request.n": len(request.finish_reasons),
            "gen_ai.response.model": request.model,
            "gen_ai.response.finish_reasons": request.finish_reasons,
            "gen_ai.usage.prompt_tokens": request.prompt_tokens,
            "gen_ai.usage.completion_tokens": request.completion_tokens,
            "gen_ai.latency.time_in_queue": request.queue_seconds,
            "gen_ai.latency.time_to_first_token": request.first_token_seconds,
            "gen_ai.latency.e2e": request.total_seconds,
            "stillup.cached_tokens": request.cached_tokens,
            "stillup.engines": request.engines,
            "stillup.priority": request.priority,
            "stillup.tenant": request.caller.tenant,
            "stillup.x_request_id": request.caller.x_request_id or None,
        }
        span = self._tracer.start_span(
            "llm_request",
            TraceContextTextMapPropagator().extract(request.caller.trace_headers),
            SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=time.time_ns() - round(1e9 * request.total_seconds),
        )
        if "error" in request.finish_reasons:
            span.set_status(StatusCode.ERROR)
        span.end()
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()


def _exporter(endpoint: str) -> SpanExporter:
    protocol = os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    if protocol == "grpc":
        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"))
    if protocol == "http/protobuf":
        return over_http.OTLPSpanExporter(endpoint)
    raise StartupError(f"{_PROTOCOL} must be grpc or http/protobuf, not {protocol}.")
