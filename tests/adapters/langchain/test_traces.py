"""However an agent is driven, its spans make one connected trace."""

import asyncio
import logging

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from governor_langchain.testing import call
from tests.adapters.langchain.parts import GENEROUS, THREAD, add, calling, governor, only_run, question, steps
from tests.adapters.langchain.ways import every_way

RETRYING = {
    "tools": {
        "*": {
            "idempotent": True,
            "on_failure": [{"code": "EXECUTION_ERROR", "retry_policy": {"max_attempts": 3}}],
        }
    }
}


class Traced:
    def __init__(self, protocol=GENEROUS):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.gov, self.tracer = governor(protocol, tracer_provider=provider), provider.get_tracer("app")

    def spans(self):
        self.gov.close()
        return {f"{span.context.span_id:016x}": span for span in self._exporter.get_finished_spans()}

    def assert_connected(self):
        report, spans = only_run(self.gov), self.spans()
        assert {f"{span.context.trace_id:032x}" for span in spans.values()} == {report.trace_id}
        parents = [span.parent and f"{span.parent.span_id:016x}" for span in spans.values()]
        assert [parent for parent in parents if parent not in spans] == [None]
        assert {step.span_id for step in report.steps} < spans.keys()
        assert not trace.get_current_span().get_span_context().is_valid


@pytest.fixture(autouse=True)
def _no_context_is_lost(caplog):
    yield
    assert [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


@every_way
def test_parallel_tools_and_their_own_spans(way, drive):
    traced = Traced()

    @tool
    def query() -> str:
        """Ask the database."""
        with traced.tracer.start_as_current_span("select"):
            return "rows"

    agent = way(traced.gov, calling(*[call("query")] * 4), [query])
    with traced.tracer.start_as_current_span("request"):
        drive.invoke(agent, question())
    traced.assert_connected()
    own = {f"{span.parent.span_id:016x}" for span in traced.spans().values() if span.name == "select"}
    assert own == {step.span_id for step in steps(only_run(traced.gov), "tool")}
    assert len(own) == 4


@every_way
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "forgotten"])
def test_a_stream_dropped_half_way(way, closed, drive):
    traced = Traced()
    agent, options = way(traced.gov, calling(), [add]), {"subgraphs": True}

    async def drop():
        stream = agent.astream(question(), **options)
        await anext(stream)
        assert not trace.get_current_span().get_span_context().is_valid
        if closed:
            await stream.aclose()
        del stream
        async with asyncio.timeout(10):
            while only_run(traced.gov).status == "running":  # The loop closes a forgotten one in a task.
                await asyncio.sleep(0.01)

    if drive.is_async:
        drive.run(drop())
    else:
        stream = agent.stream(question(), **options)
        next(stream)
        assert not trace.get_current_span().get_span_context().is_valid
        if closed:
            stream.close()
        del stream
    assert only_run(traced.gov).status == "cancelled"
    traced.assert_connected()


@every_way
async def test_a_cancelled_invocation(way):
    traced, begun = Traced(), asyncio.Event()

    @tool
    async def hang() -> str:
        """Never answer."""
        begun.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(way(traced.gov, calling(call("hang")), [hang]).ainvoke(question()))
    await begun.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    report = only_run(traced.gov)
    assert (report.status, steps(report, "tool")[0].status) == ("cancelled", "cancelled")
    traced.assert_connected()


@every_way
def test_an_interrupt_under_a_retry_policy_is_a_pause_and_no_error(way, drive):
    traced, entered = Traced(RETRYING), []

    @tool
    def confirm() -> str:
        """Ask a person."""
        entered.append(1)
        return interrupt("sure?")

    agent = way(traced.gov, calling(call("confirm")), [confirm], checkpointer=InMemorySaver())
    [asked] = drive.invoke(agent, question(), THREAD)["__interrupt__"]
    assert (asked.value, len(entered), only_run(traced.gov).status) == ("sure?", 1, "waiting")
    assert drive.invoke(agent, Command(resume="yes"), THREAD)["messages"][2].text == "yes"
    report = only_run(traced.gov)
    assert ([step.status for step in steps(report, "tool")], report.failures) == (["interrupted", "ok"], ())
    assert all(span.status.is_ok for span in traced.spans().values())
    traced.assert_connected()
