"""Uses every dependency once, through the public API only.

`make smoke` runs this file against an installed wheel, with the lowest and with the newest versions that
pyproject.toml allows. So it may import only pytest and what the package itself declares.
"""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc
import httpx
import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from pydantic import BaseModel

from governor import Governor, RunStopped
from governor.operations import AtomicOperation, http_get, sql_query
from governor.testing import ScriptedModel, call, inject

QUESTION = {"messages": [("user", "Refund order A-17.")]}
PROTOCOL = """
task: shop
budget:
  total: 0.50
tools:
  find_order:
    spec:
      output: {type: object, required: [total]}
    on_failure:
      - code: NETWORK_ERROR
        retry_policy: {max_attempts: 2, backoff_seconds: 0.01}
  refund:
    constraints:
      requires: args.amount <= results.find_order.total
      approval: args.amount > 100
"""
PLAN = r"""digraph {
  A [label="find_order\ninput: {order_id}\noutput: order"];
  B [label="refund\ninput: order.total\noutput: receipt"];
}"""
# The OTLP exporters last as long as their process, so those tests need one of their own.
SCRIPT = """
from governor import Governor

@Governor().tool
def refund(amount: int) -> str:
    "Refund an amount."
    return "done"

refund.invoke({"amount": 5})
"""


def find_order(order_id: str) -> dict:
    """Look up an order."""
    return {"total": 200} if order_id == "A-17" else {}


def refund(amount: int) -> str:
    """Refund an amount."""
    return f"refunded {amount}"


def run_python(*args, code=0):
    done = subprocess.run([sys.executable, *args], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (code, ""), done.stdout + done.stderr
    return done.stdout


def cli(*args, code=0):
    return run_python("-m", "governor", *args, code=code)


@pytest.fixture
def governor():
    """Creates Governors, by default with `PROTOCOL`, and closes them after the test."""
    Path("protocol.yaml").write_text(PROTOCOL)
    with ExitStack() as stack:
        yield lambda protocol="protocol.yaml", **options: stack.enter_context(
            closing(Governor(protocol, **options))
        )


@pytest.fixture
def http_server():
    """Answers each GET with JSON and keeps the body of each POST. Yields its URL and those bodies."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(b'{"rate": 2}')

        def do_POST(self):
            bodies.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


@pytest.mark.parametrize("streamed", [False, True], ids=["invoke", "stream"])
def test_an_openai_agent_is_charged_what_it_was_billed(governor, drive, openai_server, streamed):
    server = openai_server([call("find_order", order_id="A-17"), "It came to 200."])
    gov = governor({"budget": {"total": 0.5}})
    agent = gov.wrap(create_agent(server.model(), [find_order]))

    if streamed:
        chunks = drive.stream(agent, QUESTION, stream_mode="messages")
        answer = "".join(chunk.text for chunk, _ in chunks if chunk.type != "tool")
    else:
        answer = drive.invoke(agent, QUESTION)["messages"][-1].text

    report = gov.report("last")
    assert (answer, report.status) == ("It came to 200.", "completed")
    assert report.spent.tokens == server.billed.total
    assert float(report.spent.usd) == pytest.approx(
        server.billed.input * 2.5e-6 + server.billed.output * 1e-5
    )


def test_a_cap_stops_a_loop(governor, drive, openai_server):
    server = openai_server(lambda _: call("find_order", order_id="A-17"))
    gov = governor({"budget": {"max_tokens": 2000}})

    with pytest.raises(RunStopped) as stopped:
        drive.invoke(gov.wrap(create_agent(server.model(), [find_order])), QUESTION)

    assert stopped.value.failure.code == "BUDGET_EXCEEDED_LLM"
    assert 0 < server.billed.total <= 2000


def test_a_retry_a_contract_a_condition_and_an_approval(governor, drive):
    replies = [
        call("find_order", order_id="A-71"),
        call("find_order", order_id="A-17"),
        call("refund", amount=900),
        call("refund", amount=150),
        "Refunded.",
    ]
    gov = governor()
    model = ScriptedModel(replies, model="gpt-4o")
    agent = gov.wrap(create_agent(model, [find_order, refund], checkpointer=InMemorySaver()))
    thread = {"configurable": {"thread_id": "1"}}

    with inject(gov, "find_order", ConnectionError()):
        [request] = drive.invoke(agent, QUESTION, thread)["__interrupt__"]
    assert request.value["action_requests"][0]["args"] == {"amount": 150}

    state = drive.invoke(agent, Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert state["messages"][-2].content == "refunded 150"
    codes = [failure.code for failure in gov.report("last").failures]
    assert codes == ["NETWORK_ERROR", "OUTPUT_INVALID", "TOOL_CALL_INVALID"]


def test_a_pydantic_contract():
    class Order(BaseModel):
        count: int

    class Double(AtomicOperation):
        """Double an order."""

        name = "double"
        input_schema = Order
        output_schema = int

        def run(self, count):
            return 2 * count

    assert Double()(count=2) == {"status": "success", "data": 4}
    assert Double()(count="two")["code"] == "TOOL_CALL_INVALID"


def test_a_plan(governor, drive):
    gov = governor({})
    arguments = PLAN, [find_order, refund], {"order_id": "A-17"}
    outputs = drive.run(gov.aexecute(*arguments)) if drive.is_async else gov.execute(*arguments)
    assert outputs == {"order": {"total": 200}, "receipt": "refunded 200"}


def test_a_replay(governor, drive):
    gov = governor({"telemetry": {"capture": "full"}})
    model = ScriptedModel([call("find_order", order_id="A-17"), "It came to 200."])
    agent = gov.wrap(create_agent(model, [find_order]))
    drive.invoke(agent, QUESTION)

    replay = gov.replay("last", agent)
    assert replay.output["messages"][-1].text == "It came to 200."
    assert len(model.requests) == 2


def test_two_governors_share_a_cap(governor, drive, store_url):
    protocol = {
        "task": "shop",
        "budget": {
            "allocations": {"tool": {"refund": {"cost_per_call": 1}}},
            "shared": [{"per": "task", "total": 1}],
        },
    }
    first = governor(protocol, store=store_url)
    second = first if store_url == "memory://" else governor(protocol, store=store_url)

    assert drive.invoke(first.tool(refund), {"amount": 5}) == "refunded 5"
    with pytest.raises(RunStopped, match=r"budget\.shared"):
        drive.invoke(second.tool(refund), {"amount": 5})
    assert second.report("last").status == "stopped"


def test_http_get(http_server):
    url, _ = http_server
    assert http_get(allow_private=["127.0.0.1/32"])(url=url) == {"status": "success", "data": {"rate": 2}}


def test_sql_query():
    write = sql_query({"shop": "sqlite:///shop.db"}, name="write", read_only=False)
    write(query="CREATE TABLE orders (total integer)")
    write(query="INSERT INTO orders VALUES (:total)", params={"total": 200})

    read = sql_query({"shop": "sqlite:///shop.db"})
    rows = read(query="SELECT total FROM orders WHERE total IN :totals", params={"totals": [100, 200]})
    assert rows == {"status": "success", "data": [{"total": 200}]}
    assert "read-only" in read(query="DELETE FROM orders")["error_message"]


def span_names(requests):
    resources = [resource for request in requests for resource in request.resource_spans]
    return [span.name for resource in resources for scope in resource.scope_spans for span in scope.spans]


def test_spans_and_metrics_over_otlp_http(http_server, monkeypatch):
    url, bodies = http_server
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
    run_python("-c", SCRIPT)

    parse = trace_service_pb2.ExportTraceServiceRequest.FromString
    assert "execute_tool refund" in span_names(parse(body) for path, body in bodies if path == "/v1/traces")
    assert any(b"governor." in body for path, body in bodies if path == "/v1/metrics")


def test_spans_over_otlp_grpc(monkeypatch, request):
    received = []

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, body, context):
            received.append(body)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    request.addfinalizer(lambda: server.stop(0))
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    run_python("-c", SCRIPT)

    assert "execute_tool refund" in span_names(received)


def test_the_demo_and_the_commands():
    assert "BUDGET_EXCEEDED_LLM" in cli("demo")
    assert "query_orders#1" in cli("why", "last", code=1)
    assert "query_orders#1" in cli("show", "last")
    assert len(json.loads(cli("runs", "--limit", "3", "--json"))) == 3
    assert "--store" in cli("export", "--help")
    assert "resourceSpans" in json.loads(cli("export", "last", "--format", "otlp"))

    Path("protocol.yaml").write_text(cli("suggest", "--task", "demo_sales"))
    assert "valid" in cli("check")


def test_the_viewer(governor):
    gov = governor({"task": "shop"})
    gov.tool(refund).invoke({"amount": 5})
    run_id = gov.report("last").id

    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", "governor", "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as viewer:
        try:
            url = re.search(r"http://\S+", viewer.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                assert run_id in client.get("/").text
                assert "refund#1" in client.get("/data/run", params={"id": run_id}).text
                assert client.get("/spending").status_code == 200
        finally:
            viewer.terminate()
