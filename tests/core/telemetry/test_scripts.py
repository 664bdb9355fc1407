"""What depends on a whole process: its environment, its global provider, its imports and its exit."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from governor import Governor
from tests.core.engine.pipeline.builders import Body, govern
from tests.support.redis import free_port

SCRIPT = """
from opentelemetry import trace
from governor import Governor

gov = Governor()
{before}
provider = trace.get_tracer_provider()

@gov.tool
def look() -> str:
    "Looks."
    return "ok"

look.invoke({{}})
assert trace.get_tracer_provider() is provider
"""


def run(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture(params=["http/protobuf", "grpc"])
def receiver(request):
    """An OTLP receiver on loopback: the variables that name it, and each request with its `x-key` header."""
    received = []

    class Http(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                received.append((self.headers["x-key"], messages.ExportTraceServiceRequest.FromString(body)))
            self.send_response_only(200)
            self.end_headers()

    class Grpc(service.TraceServiceServicer):
        def Export(self, body, context):
            received.append((dict(context.invocation_metadata())["x-key"], body))
            return messages.ExportTraceServiceResponse()

    if request.param == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(Grpc(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        request.addfinalizer(lambda: server.stop(0))
    else:
        server = ThreadingHTTPServer(("127.0.0.1", 0), Http)
        port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        request.addfinalizer(lambda: (server.shutdown(), server.server_close()))
    variables = {"ENDPOINT": f"http://127.0.0.1:{port}", "PROTOCOL": request.param, "HEADERS": "x-key=open"}
    return {f"OTEL_EXPORTER_OTLP_{name}": value for name, value in variables.items()}, received


@pytest.mark.slow
def test_the_standard_variables_deliver_the_spans_of_a_script_that_just_exits(receiver):
    variables, received = receiver
    run(SCRIPT.format(before=""), OTEL_SERVICE_NAME="shop", OTEL_METRICS_EXPORTER="none", **variables)

    resources = [each for _, body in received for each in body.resource_spans]
    spans = [span for each in resources for scope in each.scope_spans for span in scope.spans]
    report = Governor().report("last")
    assert {span.span_id.hex() for span in spans} == {report.span_id, report.steps[0].span_id}
    assert {key for key, _ in received} == {"open"}
    assert {each.key: each.value.string_value for each in resources[0].resource.attributes}[
        "service.name"
    ] == "shop"


def test_a_bad_setting_is_logged_and_the_run_goes_on(drive, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "10")  # less than one batch
    assert drive.invoke(govern().wrap(Body().tool("look")), {}) == "ok"
    assert "max_queue_size" in caplog.text


@pytest.mark.slow
def test_the_global_provider_is_used_even_if_it_is_set_later():
    set_up = """
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(TracerProvider())
exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name + ";")
trace.get_tracer_provider().add_span_processor(export.BatchSpanProcessor(exporter))
"""
    assert "execute_tool look;" in run(SCRIPT.format(before=set_up))


def test_the_core_imports_no_framework():
    modules = run("import sys, governor; governor.Governor({}).runs(); print(*sys.modules)").split()
    assert "governor.api" in modules
    assert [name for name in modules if name.startswith(("langchain", "langgraph", "openai"))] == []
