"""`gov.agent` tells its model what is left, and keeps the provider's prompt cache warm."""

import itertools
import re

from governor.testing import call
from tests.core.engine.rules.support import APPROVE, Agent, limits, merged

SCRIPT = [call("look", key="a"), call("pay", amount=5), "done"]
PROTOCOL = merged(
    {
        "budget": {"total": 1, "prices": {"scripted": {"input": 100, "output": 100}}},
        "execution": {"max_steps": 5},
    },
    limits("look", max_calls=1),
    {
        "tools": {"pay": {"enters": "PAID"}},
        "failure_states": {"states": {"PAID": {"allow_tools": ["escalate"]}}},
    },
)


def own(gov, model, tools, saver):
    return gov.agent(model, tools, system_prompt="Be brief.", checkpointer=saver)


def test_each_request_ends_with_the_budget_and_the_tools_that_are_left(drive):
    it = Agent(drive, own, PROTOCOL, SCRIPT).say()
    notes = [request.messages[-1].content for request in it.model.requests]
    dollars = [float(re.search(r"\$([\d.]+\d|\d)", note)[1]) for note in notes]
    assert 1 == dollars[0] > dollars[1] > dollars[2]
    assert [re.search(r"(\d+) model calls", note)[1] for note in notes] == ["5", "4", "3"]
    usable = [re.findall("look|pay|escalate", note) for note in notes]
    assert usable == [["look", "pay", "escalate"], ["pay", "escalate"], ["escalate"]]
    assert [message.type for message in it.messages].count("human") == 1


def test_without_limits_there_is_no_note(drive):
    it = Agent(drive, own, {}, ["done"]).say()
    assert [message.content for message in it.model.requests[0].messages] == ["Be brief.", "hello"]


def test_the_note_grounds_nothing(drive):
    it = Agent(drive, own, merged(PROTOCOL, limits("pay", grounded=["amount"])), SCRIPT).say()
    assert it.ran == [("look", "a")]


def test_each_request_but_for_its_note_is_a_prefix_of_the_next(drive, openai_server):
    server = openai_server([*SCRIPT, "again"])
    Agent(drive, own, merged(PROTOCOL, limits("pay", approval=True)), server.model()).say().decide(
        APPROVE
    ).say()
    assert len(server.requests) == 4
    for earlier, later in itertools.pairwise(server.requests):
        *kept, note = earlier["messages"]
        assert "model calls" in note["content"]
        assert (later["messages"][: len(kept)], later["tools"]) == (kept, earlier["tools"])
