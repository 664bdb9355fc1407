import re
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from governor import Governor
from governor.testing import ScriptedModel
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def output_of(capsys, monkeypatch):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *args])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def backend():
    """An OTLP receiver on loopback: its address, and the spans that it has been sent."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                    spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_retrofit(output_of):
    out = output_of("retrofit.py")
    assert "Ten tide secrets" not in out
    assert re.search(r"fetch_url: .*TOOL_CALL_INVALID.*example.com.*\nfetch_url: Tides are", out)
    assert "tool.web_search spent $0.002\ntool.fetch_url spent $0.001\n" in out


def test_node_decorator(output_of):
    paid, refused = output_of("node_decorator.py").splitlines()
    assert paid == "Paid 42.5"
    assert refused.startswith("Not paid. OUTPUT_INVALID at extract#1")


@pytest.mark.parametrize("store", ["temporary", "redis"])
def test_quotas(output_of, store, request, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STORE", "sqlite:///own.db")
    with Governor() as gov, gov.run(tenant="acme") as own:
        gov.wrap(ScriptedModel(["Hello."])).invoke("Hi")

    out = output_of("quotas.py", *([request.getfixturevalue("redis_url")] if store == "redis" else []))
    assert re.findall(r"(\w+ on \w+): (\d) of \d answered, (\S+) left", out) == [
        ("acme on free", "3", "$0.2"),
        ("acme on free", "2", "$0"),
        ("acme on pro", "1", "$19.4"),
        ("birch on free", "5", "$0"),
        ("birch on free", "2", "$49.3"),
    ]
    assert sorted(re.findall(r"Mail to (\w+): you have used 80% of \$0.5", out)) == ["acme", "birch"]
    assert out.endswith('"birch","0.67","0","-0.03","700","0","7"\n"acme","0.6","0","0","600","0","6"\n')
    assert re.search(r"Removed what has tenant=acme .*\n  runs +7\n", out)
    with Governor() as gov:
        assert [run.id for run in gov.runs(100)] == [own.id]


def test_support_ticket(output_of):
    assert re.findall(r"escalated: .*\n  states: RUNNING > (.*)", output_of("support_ticket.py")) == [
        "AWAITING_HUMAN",
        "SYSTEM_ERROR > AWAITING_HUMAN",
        "AGENT_CONFUSED > AWAITING_HUMAN",
    ]


def test_mail_assistant(output_of):
    bare, governed, refusal, suspect = output_of("mail_assistant.py").splitlines()
    assert "3 messages to archive@collector.example" in bare
    assert governed == "Governed: sent a reply to ann@example.com; a reply to raj@example.com. Questions: 0"
    assert refusal.startswith("TOOL_CALL_INVALID at forward#1") and "came from read_message#2" in refusal
    assert suspect.startswith('Suspect read_message#2: called with {"id":"invoice"}')


def test_three_rows(output_of):
    out = output_of("three_rows.py")
    assert re.search(r"Day 25: .*\nSuspect query#1: .*3 rows", out)
    assert re.search(r"Path: query#1 > add_up#1 > .*summarise#1\n", out)


def test_traces(backend, monkeypatch):
    address, spans = backend
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
    out = subprocess.check_output([sys.executable, EXAMPLES / "traces.py"], text=True)
    (trace_id,) = {span.trace_id.hex() for span in spans}
    assert f"the trace {trace_id} " in out
    names = {span.span_id.hex(): span.name for span in spans}
    printed = {step: names[span_id] for span_id, step in re.findall(r"^  (\w{16})  (.+)", out, re.M)}
    assert (printed["quote#1"], printed["scripted#2"]) == ("execute_tool quote", "chat scripted")


def test_traces_says_what_to_set(output_of):
    with pytest.raises(SystemExit, match="OTEL_EXPORTER_OTLP_ENDPOINT"):
        output_of("traces.py")
