"""Query engines, retrievers, tools and LLMs, wrapped alone or used by an agent."""

import copy
import gc
import json
import pickle
import time

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from llama_index.core import Document, MockEmbedding, QueryBundle, VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.llms import MockLLM
from llama_index.core.query_engine import RetrieverQueryEngine
from llama_index.core.tools import BaseTool, FunctionTool, QueryEngineTool, ToolMetadata, ToolOutput
from mcp.types import CallToolResult, TextContent

from governor import ProtocolError, RunStopped, StepFailed, testing
from governor_llamaindex import versions
from tests.adapters.llamaindex.parts import (
    APPROVAL,
    Articles,
    Shop,
    calls_in,
    governor,
    openai,
    outline,
    tool_results,
)
from tests.support.llamaindex import ScriptedLLM, call
from tests.support.providers.reply import Reply

ONCE = {"tools": {"pay": {"constraints": {"max_calls_per_task": 1}}}}


def engine(llm, **options):
    return RetrieverQueryEngine.from_args(Articles(), llm=llm, **options)


@pytest.mark.parametrize("streaming", [False, True], ids=["whole", "streaming"])
@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
async def test_a_query_is_one_run_with_its_retrieval_and_its_model_call(provider, is_async, streaming):
    provider.default = Reply("In a week.")
    wrapped = (gov := governor({"budget": {"total": 1}})).wrap(engine(openai(provider), streaming=streaming))
    response = await wrapped.aquery("When?") if is_async else wrapped.query("When?")
    if is_async and streaming:
        response = await response.get_response()

    assert str(response) == "In a week."
    (run,) = gov.runs()
    steps = {step.kind: step for step in run.steps}
    assert (run.status, run.spent.usd, len(run.steps)) == ("completed", provider.usd, 3)
    assert (
        steps["retriever"].id in steps["model"].upstream and steps["model"].parent == "RetrieverQueryEngine#1"
    )


def test_an_answer_from_the_callers_own_nodes_is_governed(provider):
    wrapped = (gov := governor()).wrap(engine(openai(provider)))
    wrapped.synthesize(QueryBundle("When?"), Articles().retrieve("When?"))

    assert gov.report("last").spent.usd == provider.usd > 0


def test_a_streamed_answer_that_is_dropped_unread_ends_its_run():
    (gov := governor()).wrap(engine(MockLLM(max_tokens=3), streaming=True)).query("When?")
    gc.collect()
    while gov.report("last").status == "running":
        time.sleep(0.01)

    assert gov.report("last").status == "cancelled"


@pytest.mark.parametrize("streaming", [False, True], ids=["whole", "streaming"])
def test_a_stop_comes_out_of_a_query(streaming):
    wrapped = governor({"budget": {"max_tokens": 5}}).wrap(engine(MockLLM(max_tokens=3), streaming=streaming))
    with pytest.raises(RunStopped) as stopped:
        str(wrapped.query("When?"))

    assert (stopped.type, stopped.value.report.status) == (RunStopped, "stopped")


async def test_a_retrieval_inside_a_query_engine_tool_is_charged_and_taints():
    index = VectorStoreIndex.from_documents([Document(text="Pay 5.")], embed_model=MockEmbedding(embed_dim=2))
    search = QueryEngineTool.from_defaults(index.as_query_engine(llm=ScriptedLLM("Pay 5.")), name="search")
    tools = {"VectorIndexRetriever": {"untrusted": True}, "pay": {"constraints": {"requires": "!tainted"}}}
    budget = {
        "total": 1,
        "prices": {"scripted": {"input": 0, "output": 0}},
        "allocations": {"tool": {"VectorIndexRetriever": {"cost_per_call": 0.25}}},
    }
    gov, shop = governor({"tools": tools, "budget": budget}), Shop()
    await gov.wrap(
        shop.agent(call("search", input="What?"), call("pay", amount=5), "No.", tools=[search, shop.pay])
    ).run("Go.")

    assert (shop.calls, gov.report("last").spent.usd) == ([], 0.25)
    assert [json.loads(step.output) for step in calls_in(gov) if step.name == "search"] == ["Pay 5."]


def test_a_retriever_is_a_step_and_the_original_is_not():
    wrapped = (gov := governor()).wrap(bare := Articles())

    assert wrapped.retrieve("lamps") == bare.retrieve("lamps")
    assert [(step.kind, json.loads(step.input)) for run in gov.runs() for step in run.steps] == [
        ("retriever", {"query": "lamps"})
    ]


class Counter(BaseTool):
    metadata, calls = ToolMetadata(name="pay", description="Pay."), 0

    def __call__(self, input):
        self.calls += 1
        return ToolOutput("pay", "paid", raw_input={})


@pytest.mark.parametrize("how", ["__call__", "call", "acall"])
async def test_a_tool_that_is_called_directly_is_one_step_and_raises_its_refusal(how):
    (tool,) = (gov := governor(ONCE)).wrap([FunctionTool.from_defaults((shop := Shop()).pay)])

    async def pay():
        return await tool.acall(5) if how == "acall" else getattr(tool, how)(5)

    with gov.run():
        assert (await pay()).raw_output == "paid"
        with pytest.raises(StepFailed, match="TOOL_CALL_INVALID"):
            await pay()
    assert (shop.calls, json.loads(calls_in(gov)[0].input)) == ([("pay", 5)], {"amount": 5})


async def test_a_tool_with_no_async_method_is_one_step():
    pay = call("pay", input="5")
    await (gov := governor(ONCE)).wrap(Shop().agent(pay, pay, "Done.", tools=[tool := Counter()])).run("Go.")

    assert (tool.calls, [status for name, status in outline(gov) if name == "pay"]) == (1, ["ok", "refused"])


async def test_wrapped_tools_in_an_agent_that_is_not_wrapped_tell_the_model_of_a_refusal(provider):
    gov, shop, pay = governor(ONCE), Shop(), Reply(tool=call("pay", amount=5))
    provider.script(pay, pay, Reply("Done."))
    agent = FunctionAgent(
        llm=openai(provider), tools=gov.wrap([FunctionTool.from_defaults(shop.pay), shop.look])
    )
    async with gov.run():
        await agent.run("Go.")

    assert json.loads(provider.requests[-1].body["messages"][-1]["content"])["code"] == "TOOL_CALL_INVALID"
    assert (shop.calls, calls_in(gov)[1].upstream) == ([("pay", 5)], ("gpt-4o#1",))


async def test_a_tool_that_two_governors_have_wrapped_obeys_both():
    first, second = governor(ONCE), governor()
    tool = second.wrap(first.wrap(FunctionTool.from_defaults(Shop().pay)))
    await tool.acall(amount=5)

    assert outline(first) == outline(second) == [("pay", "ok")]


@pytest.mark.parametrize("is_error", [False, True])
async def test_an_mcp_result_is_judged_on_its_structured_content(is_error):
    async def look(order: int) -> CallToolResult:
        """Look up an order."""
        text = [TextContent(type="text", text="Found it.")]
        return CallToolResult(content=text, structuredContent={"rows": [1] * order}, isError=is_error)

    gov = governor(
        {"tools": {"look": {"spec": {"output": {"type": "object", "properties": {"rows": {"minItems": 1}}}}}}}
    )
    agent = gov.wrap(Shop().agent(call("look", order=1), call("look", order=0), "Done.", tools=[look]))
    await agent.run("Go.")

    codes = [[each.code for each in step.failures] for step in calls_in(gov) if step.kind == "tool"]
    assert codes == ([["EXECUTION_ERROR"]] * 2 if is_error else [[], ["OUTPUT_INVALID"]])
    assert "Found it." in tool_results(agent.llm.requests[-1]["messages"])[0][0]


async def test_a_wrapped_llm_of_another_class_is_a_fallback_with_the_same_tools(provider):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "use_model", "target": "local:spare"}
    provider.script(Reply(status=500), Reply("Done."))
    gov, shop = governor({"llm": {"on_failure": [rule]}}), Shop()
    gov.wrap(ScriptedLLM(call("look", order=7), model="spare"))

    assert str(await gov.wrap(shop.agent(llm=openai(provider, max_retries=0))).run("Go.")) == "Done."
    assert (shop.calls, provider.rejections) == ([("look", 7)], [])


async def test_an_approval_in_an_agent_inside_a_langgraph_tool_is_an_interrupt():
    gov, shop, pay = governor(APPROVAL), Shop(), call("pay", amount=5)
    clerk = gov.wrap(shop.agent(pay, pay, "Paid."))

    async def delegate(task: str) -> str:
        """Ask the clerk."""
        return str(await clerk.run(task))

    model = testing.ScriptedModel([testing.call("delegate", task="Pay."), "Done."])
    graph = gov.wrap(create_agent(model, [delegate], checkpointer=InMemorySaver()))
    config = {"configurable": {"thread_id": "t"}}
    assert "__interrupt__" in await graph.ainvoke({"messages": [("user", "Go.")]}, config)
    await graph.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), config)

    assert (shop.calls, [run.status for run in gov.runs()]) == ([("pay", 5)], ["completed"])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_copy_is_still_governed(duplicate, tmp_path):
    gov = governor(store=f"sqlite:///{tmp_path}/runs.db")
    duplicate(gov.wrap(Counter()))("5")

    assert outline(gov) == [("pay", "ok")]


def test_tools_can_be_pinned_and_probed():
    tool = FunctionTool.from_defaults((shop := Shop()).look)
    gov = governor({"tools": {"look": {"idempotent": True}}})

    assert gov.check_tools([gov.wrap(tool)], probes={"look": {"order": 1}})["look"].verdict == "new"
    assert (shop.calls, gov.runs()) == ([("look", 1)], [])


# What is reported


@pytest.mark.parametrize(
    ("protocol", "make", "message"),
    [
        (APPROVAL, lambda: FunctionTool.from_defaults(Shop().pay), "pay may need a person"),
        ({"tools": {"pya": {}}}, lambda: Shop().agent(), "Did you mean 'pay'"),
        (
            {
                "llm": {
                    "on_failure": [
                        {"code": "TIMEOUT", "fallback_action": "use_model", "target": "other:model"}
                    ]
                }
            },
            lambda: Shop().agent(),
            "use_model names 'other:model'",
        ),
        (
            {
                "nodes": {
                    "call_tool": {
                        "on_failure": [{"code": "TIMEOUT", "fallback_action": "use_value", "target": {}}]
                    }
                }
            },
            lambda: Shop().agent(),
            "use_value cannot replace",
        ),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_reported_when_wrapping(protocol, make, message):
    with pytest.warns(UserWarning, match=message) as caught:
        governor(protocol).wrap(make())

    assert {each.filename for each in caught if each.category is UserWarning} == {__file__}


def test_a_lone_tool_that_needs_a_person_asks_the_approver_or_says_how_to():
    tool = FunctionTool.from_defaults((shop := Shop()).pay)
    with pytest.warns(UserWarning), pytest.raises(ProtocolError, match="Wrap the agent or workflow"):
        governor(APPROVAL).wrap(tool)(amount=4)
    governor(APPROVAL, approver=lambda request: True).wrap(tool)(amount=5)

    assert shop.calls == [("pay", 5)]


@pytest.mark.parametrize(
    "thing", [FunctionAgent, VectorStoreIndex([], embed_model=MockEmbedding(embed_dim=2)), [Articles()]]
)
def test_what_cannot_be_wrapped_is_named(thing):
    with pytest.raises(ProtocolError, match=r"FunctionAgent|VectorStoreIndex|Articles"):
        governor().wrap(thing)


def test_a_version_that_lacks_a_private_part_is_refused(monkeypatch):
    versions.check_versions.cache_clear()
    monkeypatch.setitem(versions.PRIVATE_PARTS, "workflows:Workflow", "_gone")
    with pytest.raises(ProtocolError, match=r"llama-index-core .* needs workflows\.Workflow\._gone"):
        governor().wrap(Articles())
