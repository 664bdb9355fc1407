from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor.testing import ScriptedModel
from tests.conformance.adapter.harness import REPLY_TOKENS, Harness, Turn

THREAD = {"configurable": {"thread_id": "t"}}
USAGE = {"input_tokens": REPLY_TOKENS // 2, "output_tokens": REPLY_TOKENS // 2, "total_tokens": REPLY_TOKENS}


def message(number, reply):
    if isinstance(reply, str):
        return AIMessage(reply, usage_metadata=USAGE)
    return AIMessage("", tool_calls=[{"id": f"call{number}", **reply._asdict()}], usage_metadata=USAGE)


class LangChainHarness(Harness):
    def __init__(self, drive, gov, replies, tools):
        self.drive, self.model = drive, ScriptedModel([message(*each) for each in enumerate(replies)])
        agent = create_agent(self.model, tools, checkpointer=InMemorySaver())
        self.agent = agent if gov is None else gov.wrap(agent)

    def say(self, text):
        return self._invoke({"messages": [("user", text)]})

    def resume(self, answer):
        return self._invoke(Command(resume=answer))

    def _invoke(self, input):
        state = self.drive.invoke(self.agent, input, THREAD)
        questions = {each.id: each.value for each in state.get("__interrupt__", ())}
        return Turn(None if questions else state["messages"][-1].text, questions)

    def tool_results(self):
        history = self.agent.get_state(THREAD).values["messages"]
        results = {each.tool_call_id: each.text for each in history if each.type == "tool"}
        return [results.get(call["id"]) for each in history if each.type == "ai" for call in each.tool_calls]

    def output_limits(self):
        return [request.kwargs.get("max_tokens") for request in self.model.requests]
