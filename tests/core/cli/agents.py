"""Real runs for the commands to read. They go to the default store, in the test's own folder."""

from langchain.agents import create_agent
from langchain_core.tools import tool

from governor.testing import ScriptedModel, call

PRICES = {"scripted": {"input": 1, "output": 2}}
HOSTILE = "[red]a[/b] :smile: \x1b]0;title\x07 \x9b2J \u202e\nforged"
HOSTILE_SHOWN = r"[red]a[/b] :smile: \x1b]0;title\x07 \x9b2J \u202e\nforged"


@tool
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def adder(gov, *replies, tools=(add,), **options):
    model = ScriptedModel(replies or [call("add", a=1, b=2), "3"], repeat=True)
    return gov.wrap(create_agent(model, tools, **options))


def ask(gov, agent=None, config=None, **run):
    with gov.run(**run) as this:
        (agent or adder(gov)).invoke({"messages": [("user", "add")]}, config)
    return this.report


def line_with(text, out):
    """The words of the one line that has `text`."""
    (line,) = [line for line in out.splitlines() if text in line]
    return line.split()
