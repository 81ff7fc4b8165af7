"""What an ingress tells the operator about each request that ends."""

import json
import logging
from typing import TYPE_CHECKING

from contracts.errors import StartupError
from contracts.settings import Settings
from serve_app.telemetry.records import EndedRequest

if TYPE_CHECKING:
    from serve_app.telemetry.traces import Traces

log = logging.getLogger("stillup")


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self._writes_lines = settings.enable_log_requests
        endpoint = settings.otlp_traces_endpoint
        self._traces = _traces_to(endpoint) if endpoint else None

    def add(self, request: EndedRequest) -> None:
        trace_id = self._traces.add(request) if self._traces else None
        if self._writes_lines:
            log.info(_line(request, trace_id))

    def close(self) -> None:
        """It waits for the last traces to be sent, so call it from a thread."""
        if self._traces:
            self._traces.close()


def _traces_to(endpoint: str) -> "Traces":
    try:
        from serve_app.telemetry.traces import Traces
    except ImportError as error:
        message = f"otlp_traces_endpoint needs the extra otel: pip install '.[otel]' ({error})."
        raise StartupError(message) from None
    return Traces(endpoint)


def _line(request: EndedRequest, trace_id: str | None) -> str:
    """Values are JSON, so that no id of a client's can break the line or forge another field."""
    fields = {
        "id": request.id or None,
        "x_request_id": request.caller.x_request_id or None,
        "trace_id": trace_id,
        "tenant": request.caller.tenant,
        "model": request.model,
        "priority": request.priority or None,
        "engines": ",".join(request.engines),
        "finish": ",".join(sorted(set(request.finish_reasons))),
        "prompt_tokens": request.prompt_tokens,
        "cached_tokens": request.cached_tokens,
        "completion_tokens": request.completion_tokens,
        "queue_ms": _milliseconds(request.queue_seconds),
        "first_token_ms": _milliseconds(request.first_token_seconds),
        "total_ms": _milliseconds(request.total_seconds),
    }
    known = (f"{name}={json.dumps(value)}" for name, value in fields.items() if value is not None)
    return f"Request {' '.join(known)}"


def _milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(1000 * seconds)
