"""A request's line in the log, and its span as a collector receives it."""

import json
import logging
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from contracts.errors import RequestError, StartupError
from contracts.settings import Settings
from serve_app.telemetry.request_log import RequestLog
from tests.support.scripted import ASKING, scripted_server
from tests.support.server import wait_for

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


@contextmanager
def served(tiny, **settings):
    request_log = RequestLog(Settings(model="any", **settings))
    with scripted_server(tiny, request_log=request_log, tenant_keys={"search": "key"}) as server:
        server.http.headers["Authorization"] = "Bearer key"
        yield server
    request_log.close()


@pytest.fixture(scope="module")
def server(tiny):
    with served(tiny, enable_log_requests=True) as server:
        yield server


@pytest.fixture
def logged(caplog, monkeypatch):
    """Waits for the one line that the test's request leaves, and returns its fields."""
    caplog.set_level(logging.INFO, "stillup")
    monkeypatch.setattr(logging.getLogger("stillup"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("stillup"), "propagate", False)

    def logged():
        [line] = wait_for(lambda: [m for m in caplog.messages if m.startswith("Request ")])
        assert "\n" not in line and "Hello" not in line
        fields = re.findall(r' (\w+)=("(?:\\.|[^"\\])*"|\S+)', line)
        return {name: json.loads(value) for name, value in fields}

    return logged


@pytest.mark.parametrize("way", ASKING)
def test_a_line_has_the_replys_id_the_tenant_and_the_counts(server, logged, way):
    path, body = ASKING[way]
    server.engine.cached_tokens = 2
    reply = server.http.post(path, json=body, headers={"X-Request-Id": "from a proxy"})
    line = logged()
    assert f'"id":"{line["id"]}"' in reply.text
    assert 0 <= line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"] < 60_000
    expected = {"x_request_id": "from a proxy", "tenant": "search", "model": "tiny"}
    expected |= {"prompt_tokens": len(server.submission.prompt), "cached_tokens": 2}
    expected |= {"completion_tokens": len(server.tokens("Hello.")) + 1, "finish": "stop"}
    assert expected.items() <= line.items()


def test_a_request_that_fails_before_its_first_token_has_a_line_too(server, logged):
    server.will_say(RequestError("Lost.", 503))
    assert server.complete(prompt="Hello", request_id='a\n" tenant="b').status_code == 503
    line = logged()
    assert (line["finish"], line["completion_tokens"], line["tenant"]) == ("error", 0, "search")
    assert line["id"] == 'cmpl-a\n" tenant="b' and "first_token_ms" not in line


@contextmanager
def grpc_collector(exports):
    class Collector(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(None)


@contextmanager
def http_collector(exports):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"


@pytest.mark.parametrize(
    ("protocol", "collector"), [("grpc", grpc_collector), ("http/protobuf", http_collector)]
)
def test_a_span_continues_the_callers_trace(tiny, monkeypatch, protocol, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exports = []
    with collector(exports) as endpoint, served(tiny, otlp_traces_endpoint=endpoint) as server:
        server.http.headers["traceparent"] = f"00-{TRACE}-{PARENT}-01"
        reply = server.chat().json()
    [export] = exports
    [span] = export.resource_spans[0].scope_spans[0].spans
    assert (span.name, span.trace_id.hex(), span.parent_span_id.hex()) == (
        "llm_request",
        TRACE,
        PARENT,
    )
    values = {each.key: each.value for each in span.attributes}
    assert values["gen_ai.request.id"].string_value == reply["id"]
    assert values["stillup.tenant"].string_value == "search"
    for name in ("prompt_tokens", "completion_tokens"):
        assert values[f"gen_ai.usage.{name}"].int_value == reply["usage"][name]
    lasted = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert lasted >= values["gen_ai.latency.e2e"].double_value > 0
    assert "Hello" not in str(export)


def test_tracing_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "serve_app.telemetry.traces", None)
    with pytest.raises(StartupError, match=r"pip install '.\[otel\]'"):
        RequestLog(Settings(model="any", otlp_traces_endpoint="127.0.0.1:1"))
