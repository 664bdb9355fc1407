"""protocols/support_ticket.yaml. No model here ever chooses to escalate."""

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from governor.testing import call, inject
from tests.docs.examples.shipped import Shipped

SEARCH = "search_knowledge_base"
GOOD, POOR = call(SEARCH, query="known"), call(SEARCH, query="unknown")
GARBLED = AIMessage("", invalid_tool_calls=[{"name": SEARCH, "args": '{"query": ', "id": "1"}])


@pytest.fixture
def escalations():
    return []


@pytest.fixture
def ticket(drive, escalations):
    @tool
    def search_knowledge_base(query: str) -> dict:
        """Search."""
        return {"confidence": 0.6 if query == "known" else 0.59}

    @tool
    def escalate_to_human(reason: str) -> str:
        """Escalate."""
        escalations.append(reason)
        return "Escalated."

    return Shipped("support_ticket.yaml", [search_knowledge_base, escalate_to_human], drive)


def test_two_poor_results_in_a_row_escalate(ticket, escalations):
    ticket.run(POOR)
    assert escalations == ["Two searches in a row found nothing to rely on."]
    assert (ticket.report.status, ticket.report.states) == ("completed", ("AWAITING_HUMAN",))
    assert len(ticket.model.requests) == 2


@pytest.mark.parametrize("error", [ConnectionError("down"), TimeoutError("down")], ids=repr)
def test_a_knowledge_base_still_unreachable_after_one_retry_escalates(ticket, escalations, error):
    with inject(ticket.gov, SEARCH, error, error):
        ticket.run(GOOD)
    assert len(escalations) == 1 and "down" in escalations[0]
    assert ticket.statuses(SEARCH) == ["failed", "failed"]
    assert (ticket.report.status, ticket.report.states) == ("completed", ("SYSTEM_ERROR", "AWAITING_HUMAN"))


def test_a_reply_that_cannot_be_parsed_escalates(ticket, escalations):
    ticket.run(GARBLED)
    assert len(escalations) == 1 and "could not be parsed" in escalations[0]
    assert (ticket.report.status, ticket.report.states) == ("completed", ("AGENT_CONFUSED", "AWAITING_HUMAN"))


def test_poor_results_apart_and_a_retry_that_works_do_not_escalate(ticket, escalations):
    ticket.run(POOR, GOOD, POOR, "Answered.")
    with inject(ticket.gov, SEARCH, ConnectionError()):
        ticket.run(GOOD, "Answered.")
    assert escalations == []
    assert [(run.status, run.states) for run in ticket.gov.runs()] == [("completed", ())] * 2


def test_a_ticket_gets_five_model_calls_and_three_searches_a_second_apart(ticket):
    ticket.run(GOOD)
    assert len(ticket.model.requests) == 5
    assert ticket.statuses(SEARCH) == ["ok"] * 3 + ["refused"] * 2
    assert ticket.clock.slept == pytest.approx([1, 1])
    assert ticket.report.stopped_by.code == "MAX_ITERATIONS_REACHED"
