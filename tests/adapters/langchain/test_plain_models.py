"""A cheaper model, a last answer and a breaker's fallback, where only a hand-written graph is wrapped."""

import json
from decimal import Decimal

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from governor.testing import ScriptedModel
from tests.adapters.langchain.test_wrap_up import (
    ANSWER,
    Findings,
    after_steps,
    assert_answered,
    searches_if_it_can,
    searching,
    wrapping_up,
)
from tests.core.engine.pipeline.builders import HELLO, govern, steps
from tests.support.providers.clients import CLIENTS
from tests.support.providers.reply import Reply

SONNET, HAIKU, GEMINI = "claude-sonnet-4-6", "claude-haiku-4-5", "gemini-3.5-flash"


def switching_to(target):
    return {"budget": {"shared": [{"total": 1, "at": [{"share": 0.00001, "use_model": target}]}]}}


def graph_around(model, *, streams=False):
    def think(state):
        given = state["messages"]
        return {"messages": [join(list(model.stream(given))) if streams else model.invoke(given)]}

    async def athink(state):
        given = state["messages"]
        reply = join([each async for each in model.astream(given)]) if streams else await model.ainvoke(given)
        return {"messages": [reply]}

    def join(chunks):
        return sum(chunks[1:], chunks[0])

    graph = StateGraph(MessagesState).add_node("think", RunnableLambda(think, athink))
    graph.add_node("tools", ToolNode([searching()])).add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile()


def models_called(gov):
    return [each.name for each in steps(gov, "model") if each.status == "ok"]


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("client", "own"), [("ChatAnthropic", SONNET), ("ChatGoogleGenerativeAI", GEMINI)])
def test_a_threshold_switches_it(drive, provider, client, own, streams):
    gov = govern(switching_to(HAIKU))
    gov.wrap(CLIENTS["ChatAnthropic"](provider).build(model=HAIKU))
    model = CLIENTS[client](provider).build().bind_tools([searching()])
    provider.script(searches_if_it_can, Reply(ANSWER))
    assert assert_answered(drive.invoke(gov.wrap(graph_around(model, streams=streams)), HELLO)) == 1
    assert (models_called(gov), provider.requests[1].body["model"]) == ([own, HAIKU], HAIKU)
    assert gov.balances()[0].spent == provider.usd


def test_it_gives_the_last_answer(drive, provider):
    gov, provider.default = govern(wrapping_up(budget={"total": 0.05})), searches_if_it_can
    app = gov.wrap(graph_around(CLIENTS["ChatAnthropic"](provider).build().bind_tools([searching()])))
    assert assert_answered(drive.invoke(app, HELLO)) > 1
    assert provider.usd == gov.report("last").spent.usd <= Decimal("0.05")


def test_an_open_breaker_sends_it_to_the_fallback(drive, provider):
    to_haiku = {"code": "NETWORK_ERROR", "fallback_action": "use_model", "target": HAIKU}
    gov = govern(
        {"llm": {"circuit_breaker": {"failures": 1, "reset_seconds": 600}, "on_failure": [to_haiku]}}
    )
    app = gov.wrap(graph_around(CLIENTS["ChatAnthropic"](provider).build()))
    provider.script(Reply(status=529))
    for _ in range(2):
        drive.invoke(app, HELLO)
    assert [each.body["model"] for each in provider.requests] == [SONNET, HAIKU, HAIKU]


def summarizing(model):
    return graph_around(model.with_structured_output(Findings) | (lambda found: AIMessage(found.summary)))


def test_its_structured_answer_survives_the_last_call(drive, provider):
    provider.default = Reply(tool=("Findings", {"summary": ANSWER}))
    app = govern(after_steps(1)).wrap(summarizing(CLIENTS["ChatAnthropic"](provider).build()))
    assert_answered(drive.invoke(app, HELLO))
    assert [each["name"] for each in provider.requests[0].body["tools"]] == ["Findings"]


def test_its_structured_answer_survives_a_switch_of_provider(drive, provider):
    gov, provider.default = govern(switching_to(HAIKU)), Reply(json.dumps({"summary": ANSWER}))
    gov.wrap(CLIENTS["ChatAnthropic"](provider).build(model=HAIKU))
    app = gov.wrap(summarizing(CLIENTS["ChatOpenAI"](provider).build()))
    for _ in range(2):
        assert_answered(drive.invoke(app, HELLO))
    assert (models_called(gov), b"summary" in provider.requests[1].raw) == ([HAIKU], True)


def test_a_subclass_that_overrides_invoke_runs_it_once():
    class Polite(ScriptedModel):
        def invoke(self, input, config=None, **kwargs):
            return super().invoke([("system", "Be polite."), *input], config, **kwargs)

    model = Polite([ANSWER])
    govern(after_steps(5)).wrap(graph_around(model)).invoke(HELLO)
    assert [each.text for each in model.requests[0].messages] == ["Be polite.", "Hello"]


def test_under_any_other_protocol_it_is_only_observed(drive, provider):
    app = graph_around(CLIENTS["ChatAnthropic"](provider).build())
    govern(after_steps(5)).wrap(app)
    to_haiku = {"code": "NETWORK_ERROR", "fallback_action": "use_model", "target": HAIKU}
    provider.script(Reply(status=529))
    with pytest.raises(Exception, match="Overloaded"):
        drive.invoke(govern({"llm": {"on_failure": [to_haiku]}}).wrap(app), HELLO)
    assert len(provider.requests) == 1
