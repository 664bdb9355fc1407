"""A record is built off the hot path, and must still say what was so at the time."""

import multiprocessing
from typing import TypedDict

from langgraph.graph import START, MessagesState, StateGraph
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from governor import Governor
from governor.testing import ScriptedModel


def test_a_message_edited_by_a_later_node_is_recorded_as_it_was(drive):
    model = ScriptedModel(["as written"])

    def write(state):
        return {"messages": [model.invoke(state["messages"])]}

    def censor(state):
        for message in state["messages"]:
            message.content = "edited"

    gov = Governor(store="memory://")
    graph = StateGraph(MessagesState).add_sequence([write, censor]).add_edge(START, "write").compile()
    drive.invoke(gov.wrap(graph), {"messages": [("user", "as asked")]})

    node, call, _ = gov.report("last").steps
    assert all("as asked" in step.input and "as written" in step.output for step in (node, call))


def test_a_named_run_can_be_asked_for_before_its_first_step():
    gov = Governor(store="memory://")
    with gov.run(id="r1"):
        assert gov.report("r1").status == "running"


def test_a_child_forked_inside_a_run_has_its_own_under_the_same_labels():
    gov = Governor()
    echo = gov.tool(lambda text: text)
    with gov.run(tenant="acme") as run:
        echo.invoke("before")
        child = multiprocessing.get_context("fork").Process(target=echo.invoke, args=("child",))
        child.start()
        child.join()
        echo.invoke("after")

    found = {each.id == run.id: ([step.output for step in each.steps], each.labels) for each in gov.runs()}
    assert found == {
        True: (['"before"', '"after"'], {"tenant": "acme"}),
        False: (['"child"'], {"tenant": "acme"}),
    }


def test_a_value_changed_in_place_is_recorded_as_the_next_node_got_it(drive):
    class State(TypedDict):
        rows: list

    def spoil(state):
        state["rows"].clear()

    gov = Governor(store="memory://")
    graph = StateGraph(State).add_sequence([spoil, ("use", lambda state: None)]).add_edge(START, "spoil")
    drive.invoke(gov.wrap(graph.compile()), {"rows": list(range(1000))})

    assert gov.report("last").steps[-1].input == '{"rows":[]}'


def test_a_span_opened_inside_a_node_is_the_parent_of_the_calls_under_it(drive):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    gov = Governor(store="memory://", tracer_provider=provider)

    def work(state):
        with provider.get_tracer("app").start_as_current_span("mine"):
            ScriptedModel(["x"]).invoke("q")

    drive.invoke(
        gov.wrap(StateGraph(MessagesState).add_node(work).add_edge(START, "work").compile()), {"messages": []}
    )

    named = {span.name: span for span in spans.get_finished_spans()}
    assert named["chat scripted"].parent.span_id == named["mine"].context.span_id
    assert named["mine"].parent.span_id == named["invoke_workflow work"].context.span_id
