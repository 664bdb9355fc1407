"""Three tickets that protocols/support_ticket.yaml hands to a person, though the model never chooses to.

The model is scripted, and the fake clock skips the second between searches.
"""

from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from governor import Governor
from governor.testing import FakeClock, ScriptedModel, call, inject

gov = Governor(Path(__file__).parents[1] / "protocols" / "support_ticket.yaml", clock=FakeClock())


@tool
def search_knowledge_base(query: str) -> dict[str, object]:
    """Find the article that best answers a question."""
    return {"article": "Resetting your password", "confidence": 0.9 if "password" in query else 0.3}


@tool
def escalate_to_human(reason: str) -> str:
    """Hand the ticket to a person."""
    print(f"  escalated: {reason}")
    return "A person has the ticket."


def handle(ticket: str, model: ScriptedModel) -> None:
    print(ticket)
    agent = gov.wrap(create_agent(model, [search_knowledge_base, escalate_to_human]))
    with gov.run() as run:
        agent.invoke({"messages": [("user", ticket)]})
    print(f"  states: {' > '.join(('RUNNING', *run.report.states))}")


def searching(query: str) -> ScriptedModel:
    return ScriptedModel([call("search_knowledge_base", query=query)], repeat=True)


handle("The knowledge base has no good answer", searching("invoice in yen"))

with inject(gov, "search_knowledge_base", ConnectionError("refused"), ConnectionError("refused")):
    handle("The knowledge base is down", searching("password"))

garbled = AIMessage(
    "", invalid_tool_calls=[{"name": "search_knowledge_base", "args": '{"query": ', "id": "1"}]
)
handle("The model's reply is garbled", ScriptedModel([garbled], repeat=True))
