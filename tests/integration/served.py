"""The graphs that `test_server.py` has the LangGraph server load."""

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.types import interrupt

from governor import Governor
from governor_langchain.testing import ScriptedModel, call


@tool
def confirm(ask: bool) -> str:
    """Confirm, with a person if asked to."""
    return interrupt("sure?") if ask else "confirmed"


def reply(messages):
    wish = next(message.text for message in reversed(messages) if message.type == "human")
    if messages[-1].type == "tool" and wish != "for ever":
        return AIMessage("all done", id=f"reply-{len(messages)}")
    calls = [call("confirm", ask=wish == "ask") | {"id": f"call-{len(messages)}"}]
    return AIMessage("", tool_calls=calls, id=f"reply-{len(messages)}")


BUDGET = {
    "total": 1,
    "prices": {"scripted": {"input": 1, "output": 2}},
    "allocations": {"llm": {"max_calls": 3}},
}
FINISH = {"escalation_policy": {"on_fatal": "finish"}}

bare = create_agent(ScriptedModel(reply, max_tokens=100), [confirm])
governed = Governor({"budget": BUDGET}).wrap(bare)
finishing = Governor({"budget": BUDGET, "failure_states": FINISH}).wrap(bare)
