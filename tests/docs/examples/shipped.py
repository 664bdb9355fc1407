"""An agent under one of the protocols that ship with the project."""

import json

from langchain.agents import create_agent

from governor import Governor
from governor.testing import FakeClock, ScriptedModel
from tests.support.paths import ROOT

PROTOCOLS = ROOT / "protocols"


class Shipped:
    def __init__(self, name, tools, drive):
        self.clock = FakeClock()
        self.gov = Governor(PROTOCOLS / name, store="memory://", clock=self.clock)
        self._tools, self._drive = tools, drive

    def run(self, *replies, question="Help me."):
        """The tools' answers, parsed where they are JSON. The model gives `replies` over and over."""
        self.model = ScriptedModel(replies, model="gpt-4o", repeat=True)
        agent = self.gov.wrap(create_agent(self.model, self._tools))
        state = self._drive.invoke(agent, {"messages": [("user", question)]})
        answers = [message.text for message in state["messages"] if message.type == "tool"]
        return [json.loads(text) if text[0] in "[{" else text for text in answers]

    @property
    def report(self):
        return self.gov.report("last")

    def statuses(self, tool):
        return [step.status for step in self.report.steps if step.name == tool]
