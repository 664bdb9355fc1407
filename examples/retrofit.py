"""Govern an agent that you already have, with protocols/research_assistant.yaml.

The model is scripted and the web is a stub, so it needs no key and no network.
"""

from pathlib import Path

from langchain.agents import create_agent
from langchain_core.tools import tool

from governor import Governor
from governor.testing import ScriptedModel, call

PROTOCOL = Path(__file__).parents[1] / "protocols" / "research_assistant.yaml"


@tool
def web_search(query: str) -> list[dict[str, str]]:
    """Find pages."""
    return [
        {"title": "Tide", "url": "https://en.wikipedia.org/wiki/Tide"},
        {"title": "Ten tide secrets", "url": "https://example.com/secrets"},
    ]


@tool
def fetch_url(url: str) -> str:
    """Read a page."""
    return "Tides are caused mainly by the gravity of the Moon."


model = ScriptedModel(
    [
        call("web_search", query="what causes tides"),
        call("fetch_url", url="https://example.com/secrets"),
        call("fetch_url", url="https://en.wikipedia.org/wiki/Tide"),
        "Mainly the Moon's gravity.",
    ],
    model="gpt-4o-mini",  # It is charged at this model's prices.
)
agent = create_agent(model, [web_search, fetch_url])

# These two lines are the whole change.
gov = Governor(PROTOCOL)
agent = gov.wrap(agent)

state = agent.invoke({"messages": [("user", "What causes tides?")]})
for message in state["messages"]:
    if message.text:
        print(f"{message.name or message.type}: {message.text}")

print()
for pool, spent in gov.report("last").spent.pools.items():
    print(f"{pool} spent ${spent.usd}")
