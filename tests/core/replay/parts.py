from typing import Any, TypedDict

from langgraph.graph import START, StateGraph

from governor.testing import ScriptedModel, call

FULL = {"telemetry": {"capture": "full"}}
ASK = {"messages": [("user", "Add up the sales.")]}
THREAD = {"configurable": {"thread_id": "t"}}


class Value(TypedDict, total=False):
    value: Any


def one_node(node, checkpointer=None):
    return StateGraph(Value).add_node("work", node).add_edge(START, "work").compile(checkpointer)


def adding_model(region="north"):
    def reply(messages):
        last = messages[-1]
        return f"It is {last.content}." if last.type == "tool" else call("sales", region=region)

    return ScriptedModel(reply)
