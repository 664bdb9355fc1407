"""The same agent, governed in each of the ways that there are."""

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from tests.adapters.langchain.graphs import react
from tests.adapters.langchain.parts import line


def by_hand(model, tools, decorate=lambda function: function, **options):
    def chat(state):
        return {"messages": [model.invoke(state["messages"])]}

    builder = StateGraph(MessagesState).add_node(decorate(chat)).add_node("tools", ToolNode(tools))
    builder.add_edge(START, "chat").add_conditional_edges("chat", tools_condition)
    return builder.add_edge("tools", "chat").compile(**options)


def agent(gov, model, tools, **options):
    return gov.wrap(create_agent(model, tools, **options))


def react_agent(gov, model, tools, **options):
    return gov.wrap(react(model, tools, **options))


def graph(gov, model, tools, **options):
    return gov.wrap(by_hand(model, tools, **options))


def subgraph(gov, model, tools, **options):
    return gov.wrap(line(("child", create_agent(model, tools)), state=MessagesState, **options))


def middleware(gov, model, tools, **options):
    return create_agent(model, tools, middleware=[gov.middleware()], **options)


def model_and_tools(gov, model, tools, **options):
    return create_agent(gov.wrap(model), gov.wrap(tools), **options)


def decorators(gov, model, tools, **options):
    return by_hand(model, [gov.tool(each) for each in tools], gov.node, **options)


def all_at_once(gov, model, tools, **options):
    inner = create_agent(gov.wrap(model), gov.wrap(tools), middleware=[gov.middleware()], **options)
    return gov.wrap(gov.wrap(inner))


WAYS = [agent, react_agent, graph, subgraph, middleware, model_and_tools, decorators, all_at_once]
every_way = pytest.mark.parametrize("way", WAYS)
