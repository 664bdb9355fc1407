"""protocols/support_ticket.yaml, unchanged, gives the same outcome on every framework. The model is scripted."""

import json
from contextlib import suppress

import pytest

from governor import Governor, RunStopped
from governor.testing import FakeClock
from tests.integration.frameworks.agents import FRAMEWORKS, on_llamaindex
from tests.support.paths import ROOT
from tests.support.providers.reply import Reply

pytestmark = pytest.mark.slow

SEARCH, ESCALATE = "search_knowledge_base", "escalate_to_human"
ANSWER = Reply(text="Use the link on the sign-in page.")


def searches(query):
    return Reply(tool=(SEARCH, {"query": query}))


class HelpDesk:
    """The two tools, an agent that has them, and what they were called with."""

    def __init__(self, framework, provider, gov):
        self.provider, self.gov = provider, gov
        self.queries, self.escalations, self.changes = [], [], {}

        def search_knowledge_base(query: str) -> dict:
            """Find the article that best answers a question."""
            self.queries.append(query)
            if query == "down":
                raise ConnectionError("refused")
            confidence = {"unknown": 0.3, "invalid": 90}.get(query, 0.9)
            article = {"title": f"About {query}", "updated": f"2025-03-{len(self.queries):02}"}
            return article | {"confidence": confidence} | self.changes

        def escalate_to_human(reason: str) -> str:
            """Hand the ticket to a person."""
            self.escalations.append(reason)
            return "A person has the ticket."

        self.ask = framework(f"{provider.url}/v1", [search_knowledge_base, escalate_to_human], gov)

    async def handle(self, *replies):
        """The report of one ticket. The model gives `replies`, and then repeats the last."""
        self.provider.reset()
        self.provider.script(*replies[:-1])
        self.provider.default, self.answer = replies[-1], None
        with suppress(RunStopped):
            async with self.gov.run() as run:
                self.answer = await self.ask("I cannot sign in.")
        assert self.provider.rejections == []
        assert (run.report.spent.usd, run.report.spent.tokens) == (self.provider.usd, self.provider.tokens)
        return run.report


@pytest.fixture(params=FRAMEWORKS, ids=lambda framework: framework.__name__)
def framework(request):
    return request.param


@pytest.fixture
def desk(framework, provider):
    with Governor(ROOT / "protocols/support_ticket.yaml", store="memory://", clock=FakeClock()) as gov:
        yield HelpDesk(framework, provider, gov)


def tool_steps(report):
    return [(step.name, step.status) for step in report.steps if step.kind == "tool"]


def sent(provider, framework):
    """LlamaIndex streams without asking for usage, so Governor has to ask in order to know the bill."""
    bodies = [request.body for request in provider.requests]
    ignored = {"stream_options"} if framework is on_llamaindex else set()
    return [{key: value for key, value in body.items() if key not in ignored} for body in bodies]


async def test_where_no_rule_fires_the_requests_are_those_of_the_bare_agent(desk, framework, provider):
    replies = searches("password"), searches("sign-in"), ANSWER
    provider.script(*replies)
    answer = await HelpDesk(framework, provider, None).ask("I cannot sign in.")
    bare = sent(provider, framework)

    report = await desk.handle(*replies)

    assert len(bare) == 3 and sent(provider, framework) == bare
    assert (desk.answer, report.status, report.failures) == (answer, "completed", ())


async def test_the_fourth_search_is_refused_and_the_sixth_model_call_stops_the_run(desk, provider):
    report = await desk.handle(searches("password"))

    assert tool_steps(report) == [(SEARCH, "ok")] * 3 + [(SEARCH, "refused")] * 2
    assert (len(desk.queries), len(provider.requests)) == (3, 5)
    assert json.dumps(provider.requests[-1].body).count("TOOL_CALL_INVALID") == 1
    assert report.stopped_by.code == "MAX_ITERATIONS_REACHED"


async def test_a_result_that_breaks_its_contract_does_not_reach_the_model(desk, provider):
    report = await desk.handle(searches("invalid"), ANSWER)

    shown = json.dumps(provider.requests[-1].body)
    assert [failure.code for failure in report.failures] == ["OUTPUT_INVALID"]
    assert "OUTPUT_INVALID" in shown and "About invalid" not in shown
    assert desk.answer == ANSWER.text


async def test_two_poor_results_escalate(desk, provider):
    report = await desk.handle(searches("unknown"))

    assert desk.escalations == ["Two searches in a row found nothing to rely on."]
    assert tool_steps(report) == [(SEARCH, "ok"), (SEARCH, "ok"), (ESCALATE, "ok")]
    assert (report.status, report.states, len(provider.requests)) == ("completed", ("AWAITING_HUMAN",), 2)


async def test_an_outage_escalates_after_one_retry(desk, provider):
    report = await desk.handle(searches("down"))

    assert len(desk.escalations) == 1 and "could not reach its service" in desk.escalations[0]
    assert tool_steps(report) == [(SEARCH, "failed"), (SEARCH, "failed"), (ESCALATE, "ok")]
    assert (report.status, report.states) == ("completed", ("SYSTEM_ERROR", "AWAITING_HUMAN"))
    assert len(provider.requests) == 1


async def test_a_reply_that_cannot_be_parsed_escalates(desk, provider):
    report = await desk.handle(Reply(tool=(SEARCH, '{"query": password}')))

    assert len(desk.escalations) == 1 and "could not be parsed" in desk.escalations[0]
    assert (report.status, report.states) == ("completed", ("AGENT_CONFUSED", "AWAITING_HUMAN"))
    assert (desk.queries, len(provider.requests)) == ([], 1)


async def test_why_names_the_search_that_silently_returned_bad_data(desk):
    for topic in ["password", "invoice", "refund", "address", "export", "language"]:
        good = await desk.handle(searches(topic), searches(f"{topic} help"), ANSWER)
    desk.changes = {"updated": 1741000000}

    report = await desk.handle(searches("billing"), ANSWER)

    diagnosis = desk.gov.why(report.id)
    assert (report.status, report.failures) == ("completed", ())
    assert diagnosis.suspects[0].step.id == f"{SEARCH}#1"
    assert len(diagnosis.path) > 1  # It leads on to the answer.
    assert not desk.gov.why(good.id).suspects
