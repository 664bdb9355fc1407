"""Calls that the user's own code makes, and subagents, count against the run that they are made in."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph

from governor import RunStopped, StepFailed
from governor_langchain.testing import call
from tests.adapters.langchain.parts import (
    Counting,
    add,
    calling,
    governor,
    line,
    model_calls,
    only_run,
    question,
    scripted,
    steps,
)


def plainly(model, config):
    model.invoke("hi")


def with_its_own_callbacks(model, config):
    model.invoke("hi", {"callbacks": [BaseCallbackHandler()]})


def streaming(model, config):
    list(model.stream("hi"))


def in_a_batch(model, config):
    model.batch(["hi"])


def in_a_thread_with_the_config(model, config):
    with ThreadPoolExecutor() as pool:
        pool.submit(model.invoke, "hi", config).result()


def in_a_thread_with_the_context(model, config):
    with ContextThreadPoolExecutor() as pool:
        pool.submit(model.invoke, "hi").result()


def on_a_loop_of_its_own(model, config):
    asyncio.run(model.ainvoke("hi"))


CALLERS = [
    plainly,
    with_its_own_callbacks,
    streaming,
    in_a_batch,
    in_a_thread_with_the_config,
    in_a_thread_with_the_context,
    on_a_loop_of_its_own,
]


def assert_stopped_at_the_third_call(gov, model, graph, drive):
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        drive.invoke(graph, {"n": 0})
    report = only_run(gov)
    assert [step.status for step in steps(report, "model")] == ["ok", "ok", "refused"]
    assert len(model.requests) == 2
    assert report.spent.tokens == 2 * scripted(["ok"]).invoke("hi").usage_metadata["total_tokens"]


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("way", ["graph", "node", "graph_and_model"])
def test_a_model_called_in_a_node_is_metered_and_refused(caller, way, drive):
    gov, model = governor(model_calls(2)), scripted(["ok"])
    used = gov.wrap(model) if way == "graph_and_model" else model

    def work(state, config: RunnableConfig):
        for _ in range(3):
            caller(used, config)

    graph = line(gov.node(work)) if way == "node" else gov.wrap(line(work))
    assert_stopped_at_the_third_call(gov, model, graph, drive)
    if caller is not in_a_thread_with_the_config:
        assert {step.parent for step in steps(only_run(gov), "model")} == {"work#1"}


@pytest.mark.parametrize("caller", [plainly, with_its_own_callbacks])
def test_a_model_called_in_a_router_is_metered_and_refused(caller, drive):
    gov, model = governor(model_calls(2)), scripted(["ok"])
    builder = StateGraph(Counting).add_node("work", lambda state: {"n": 1}).add_edge(START, "work")
    builder.add_conditional_edges("work", lambda state: caller(model, None) or "work", ["work", END])
    assert_stopped_at_the_third_call(gov, model, gov.wrap(builder.compile()), drive)


def test_a_model_called_in_a_functional_task_is_metered_and_refused(drive):
    gov, model = governor(model_calls(2)), scripted(["ok"])
    write = task(lambda: model.invoke("hi"), name="write")
    flow = entrypoint()(lambda input: [write().result() for _ in range(3)])
    assert_stopped_at_the_third_call(gov, model, gov.wrap(flow), drive)


@pytest.mark.parametrize("caller", [plainly, in_a_thread_with_the_config])
@pytest.mark.parametrize("holder", [tool, RunnableLambda], ids=["tool", "chain"])
def test_a_model_called_in_a_tool_or_a_chain_is_metered_and_refused(holder, caller, drive):
    gov, model = governor(model_calls(2)), scripted(["ok"])

    def think(n: int, config: RunnableConfig):
        """Think it over."""
        return [caller(model, config) for _ in range(3)]

    assert_stopped_at_the_third_call(gov, model, gov.wrap(holder(think)), drive)


@pytest.mark.filterwarnings("ignore:.*matches nothing")
def test_a_tool_called_in_a_node_is_checked_before_it_runs(drive):
    gov, ran = governor({"tools": {"pay": {"constraints": {"max_calls": 1}}}}), []
    pay = tool("pay", description="Pay.")(lambda amount: ran.append(amount))
    with pytest.raises(StepFailed, match="TOOL_CALL_INVALID"):
        drive.invoke(gov.wrap(line(("work", lambda state: [pay.invoke({"amount": n}) for n in (1, 2)]))), {})
    assert ran == [1]


def test_a_retriever_is_a_step(drive):
    class Shelf(BaseRetriever):
        def _get_relevant_documents(self, query):
            return [Document(f"about {query}")]

    gov = governor()
    drive.invoke(gov.wrap(line(("work", lambda state: {"log": Shelf().invoke("cats")}))), {})
    [step] = steps(only_run(gov), "retriever")
    assert (step.id, step.parent, step.status) == ("Shelf#1", "work#1", "ok")
    assert "about cats" in step.output


def as_a_tool(child):
    @tool
    def delegate() -> str:
        """Hand the work over."""
        return child.invoke(question())["messages"][-1].text

    return create_agent(scripted([call("delegate"), "done"], model="parent"), [delegate])


def as_a_node(child):
    def chat(state):
        scripted(["ok"], model="parent").invoke("hi")

    return line(chat, ("child", child), ("again", chat), state=MessagesState)


@pytest.mark.parametrize("parent", [as_a_tool, as_a_node])
@pytest.mark.parametrize("child_is", ["bare", "wrapped", "another_governor_s"])
class TestSubagent:
    def build(self, gov, parent, child_is):
        self.model, self.other = calling(), governor({})
        wrap = {"bare": lambda x: x, "wrapped": gov.wrap, "another_governor_s": self.other.wrap}[child_is]
        return gov.wrap(parent(wrap(create_agent(self.model, [add]))))

    def test_its_calls_are_steps_of_the_parent_s_run(self, parent, child_is, drive):
        gov = governor({})
        drive.invoke(self.build(gov, parent, child_is), question())
        report = only_run(gov)
        assert [step.name for step in steps(report, "model")] == ["parent", "scripted", "scripted", "parent"]
        assert [step.name for step in steps(report, "tool")].count("add") == 1
        assert all(step.cost.tokens for step in steps(report, "model"))
        if child_is == "another_governor_s":
            assert [step.name for step in steps(only_run(self.other), "model")] == ["scripted"] * 2

    @pytest.mark.parametrize("action", ["stop_and_report", "finish"])
    def test_it_is_stopped_by_the_parent_s_budget(self, parent, child_is, action, drive):
        gov = governor(model_calls(2, action))
        graph = self.build(gov, parent, child_is)
        if action == "finish":
            assert "max_calls" in drive.invoke(graph, question())["messages"][-1].text
        else:
            with pytest.raises(RunStopped):
                drive.invoke(graph, question())
        assert (len(self.model.requests), only_run(gov).status) == (1, "stopped")
        assert "running" not in [run.status for run in self.other.runs()]
