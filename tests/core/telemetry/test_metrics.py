import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from opentelemetry import metrics
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from governor import Governor
from governor.records import Cost
from governor.telemetry.metrics import MAX_FAILED_NAMES, MAX_NAMES, OTHER, Instruments
from governor.telemetry.otlp import provider_from_environment
from governor.testing import ScriptedModel, call
from tests.conformance.stores import samples
from tests.core.viewer import runs


class Measured:
    def __init__(self):
        self._reader = InMemoryMetricReader()
        self.provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def points(self, name=None):
        [scope] = self._reader.get_metrics_data().resource_metrics[0].scope_metrics
        return [
            point for each in scope.metrics if name in (None, each.name) for point in each.data.data_points
        ]

    def by(self, name, label, field="value"):
        found = {}
        for point in self.points(name):
            key = point.attributes.get(label)
            found[key] = found.get(key, 0) + getattr(point, field)
        return found

    def agent(self, **given):
        return runs.agent("memory://", options={"meter_provider": self.provider}, **given)


@pytest.fixture
def measured():
    return Measured()


def test_the_metrics_agree_with_the_report(measured):
    report = measured.agent(id="the-run", tenant="the-tenant")
    costs = [step.cost for step in report.steps]
    assert measured.by("governor.cost", "gen_ai.operation.name") == pytest.approx(
        {"chat": float(report.spent.pools["llm"].usd), "execute_tool": 0.004}
    )
    assert measured.by("gen_ai.client.token.usage", "gen_ai.token.type", "sum") == {
        "input": sum(cost.input_tokens for cost in costs),
        "output": sum(cost.output_tokens for cost in costs),
    }
    seconds = sum(step.duration_ms for step in report.steps if step.kind == "model") / 1000
    durations = measured.by("gen_ai.client.operation.duration", "gen_ai.request.model", "sum")
    assert durations == pytest.approx({"scripted": seconds})
    assert measured.by("gen_ai.execute_tool.duration", "gen_ai.tool.name", "count") == {"add": 2}
    nodes = measured.by("gen_ai.invoke_workflow.duration", "gen_ai.workflow.name", "count")
    assert nodes == {"model": 3, "tools": 3}
    assert measured.by("governor.refusals", "error.type") == {"TOOL_CALL_INVALID": 1}
    assert measured.by("governor.failures", "governor.failure.action") == {"retry_or_degrade": 1}
    assert measured.by("governor.run.duration", "governor.run.status", "count") == {"completed": 1}
    values = {value for point in measured.points() for value in point.attributes.values()}
    assert not values & {"the-run", "the-tenant", report.failures[0].message}


def test_credits_and_a_failed_call_are_measured(measured):
    protocol = {
        "budget": {"credits": {"total": 100, "per_1k_input": 1, "per_1k_output": 1}},
        "tools": {"add": {"spec": {"output": {"maximum": 1}}}},
    }
    report = measured.agent(protocol=protocol, script=[call("add", a=1, b=2), AIMessage("Done")])
    assert report.spent.credits > 0
    assert measured.by("governor.credits", "governor.task") == pytest.approx(
        {"default": float(report.spent.credits)}
    )
    assert measured.by("gen_ai.execute_tool.duration", "error.type", "count") == {"OUTPUT_INVALID": 1}
    assert not measured.points("governor.refusals")


def test_an_estimate_is_a_cost_but_no_token_usage(measured):
    instruments = Instruments(measured.provider.get_meter("governor"))
    instruments.step_ended("t", samples.step(1, kind="model", cost=Cost(usd=2, tokens=9, estimated=True)))
    assert measured.by("governor.cost", "governor.cost.estimated") == {True: 2}
    assert not measured.points("gen_ai.client.token.usage")


def test_a_paused_run_and_its_call_count_once(measured, drive):
    protocol = {"tools": {"add": {"constraints": {"approval": True}}}}
    model, thread = ScriptedModel([call("add", a=1, b=2), "Done"]), {"configurable": {"thread_id": "t"}}
    with closing(Governor(protocol, store="memory://", meter_provider=measured.provider)) as gov:
        agent = gov.wrap(create_agent(model, [runs.add], checkpointer=InMemorySaver()))
        drive.invoke(agent, runs.ASK, thread)
        drive.invoke(agent, Command(resume={"decisions": [{"type": "approve"}]}), thread)
    assert measured.by("governor.run.duration", "governor.run.status", "count") == {"completed": 1}
    assert measured.by("gen_ai.execute_tool.duration", "error.type", "count") == {None: 1}


def test_invented_tools_are_capped_across_governors_and_leave_room_for_real_ones(measured):
    for batch in "ab":
        measured.agent(script=[[call(f"{batch}{n}") for n in range(MAX_FAILED_NAMES)], "Done"])
    measured.agent(script=[call("add", a=1, b=2), "Done"])
    names = {point.attributes.get("gen_ai.tool.name") for point in measured.points()} - {None}
    assert names == {"add", OTHER, *(f"a{n}" for n in range(MAX_FAILED_NAMES))}


def test_names_that_work_are_capped_too(measured):
    instruments = Instruments(measured.provider.get_meter("governor"))
    for number in range(MAX_NAMES + 5):
        instruments.step_ended("t", samples.step(number, name=f"{number}{'x' * 500}"))
    counts = measured.by("gen_ai.execute_tool.duration", "gen_ai.tool.name", "count")
    assert (len(counts), counts[OTHER], max(map(len, counts))) == (MAX_NAMES + 1, 5, 128)


@pytest.mark.parametrize("part", ["MeterProvider.get_meter", "_internal.instrument.Histogram.record"])
def test_a_broken_provider_costs_a_run_only_one_warning(measured, monkeypatch, caplog, part):
    monkeypatch.setattr(f"opentelemetry.sdk.metrics.{part}", lambda *args, **kwargs: 1 / 0)
    assert measured.agent().status == "completed"
    assert caplog.text.count("Metrics could not be recorded: ZeroDivisionError") == 1


def test_the_global_provider_is_found_even_when_it_is_set_late():
    program = """
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from governor import Governor

reader = InMemoryMetricReader()
with Governor(store="memory://") as gov:
    try:
        with gov.run():
            1 / 0
    except ZeroDivisionError:
        assert gov.report("last").status == "failed"
    metrics.set_meter_provider(MeterProvider([reader]))
    with gov.run():
        pass
print(reader.get_metrics_data())
"""
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert ("'completed'" in printed, "'failed'" in printed) == (True, False)


@pytest.mark.parametrize(("exporter", "sent"), [("otlp", True), ("none", False)])
def test_the_otlp_variables_alone_send_metrics_and_leave_the_global_provider(monkeypatch, exporter, sent):
    names = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportMetricsServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            names.extend(each.name for each in request.resource_metrics[0].scope_metrics[0].metrics)
            self.send_response(200)
            self.end_headers()

    before = metrics.get_meter_provider()
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", f"http://127.0.0.1:{server.server_port}/v1/metrics"
        )
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", exporter)
        runs.agent("memory://")
        assert ("governor.cost" in names) == sent
        if provider := provider_from_environment("METRICS"):
            provider.shutdown()  # or it would go on sending for the rest of the tests
        server.shutdown()
    assert metrics.get_meter_provider() is before


def test_connecting_does_not_delay_the_thread_that_stores_steps():
    threads = []

    class Provider(MeterProvider):
        def get_meter(self, *args, **kwargs):
            threads.append(threading.current_thread())
            return super().get_meter(*args, **kwargs)

    with Governor(store="memory://", meter_provider=Provider(shutdown_on_exit=False)) as gov:
        gov.wrap(ScriptedModel(["Hi"])).invoke("Hello")
    assert threads == [threading.current_thread()]
