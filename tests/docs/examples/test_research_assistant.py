"""protocols/research_assistant.yaml"""

from decimal import Decimal

import httpx
import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from governor import RunStopped
from governor.testing import Delay, call, inject
from tests.docs.examples.shipped import Shipped

PAGE = "https://en.wikipedia.org/wiki/Tide"
SEARCH, FETCH = call("web_search", query="tides"), call("fetch_url", url=PAGE)
DOWN = ConnectionError("down")


@tool
def web_search(query: str) -> list[dict]:
    """Search."""
    return [{"url": PAGE}, {"url": "https://wikipedia.org.example.com/"}]


@tool
def fetch_url(url: str) -> str:
    """Fetch."""
    return "The page."


@pytest.fixture
def assistant(drive):
    return Shipped("research_assistant.yaml", [web_search, fetch_url], drive)


def test_each_tool_is_charged_its_price(assistant):
    assistant.run(SEARCH, FETCH, FETCH, FETCH, "Done.")
    pools = assistant.report.spent.pools
    assert (pools["tool.web_search"].usd, pools["tool.fetch_url"].usd) == (Decimal("0.002"), Decimal("0.003"))


def test_a_run_stops_short_of_two_dollars(assistant):
    def longest_reply(_):
        written = assistant.model.requests[-1].kwargs["max_tokens"]
        usage = {"input_tokens": 1, "output_tokens": written, "total_tokens": written + 1}
        return AIMessage("", tool_calls=[FETCH], usage_metadata=usage)

    with pytest.raises(RunStopped, match=r"BUDGET_EXCEEDED.*budget\.total"):
        assistant.run(longest_reply)
    assert Decimal("1.95") < assistant.report.spent.usd <= 2
    assert max(step.cost.usd for step in assistant.report.steps) <= Decimal("0.05")


def test_a_model_call_that_may_cost_over_five_cents_is_not_made(assistant):
    with pytest.raises(RunStopped, match=r"max_per_call is \$0\.05"):
        assistant.run("Done.", question="word " * 20_000)
    assert assistant.model.requests == []


def test_ten_searches_run_two_seconds_apart_and_no_more(assistant):
    answers = assistant.run(*[SEARCH] * 11, "Done.")
    assert assistant.statuses("web_search") == ["ok"] * 10 + ["refused"]
    assert "max_calls_per_task" in answers[-1]["error_message"]
    assert assistant.clock.slept == pytest.approx([2] * 9)


def test_other_domains_are_neither_found_nor_fetched(assistant):
    hits, refusal = assistant.run(SEARCH, call("fetch_url", url="https://example.com/"), "Done.")
    assert hits == [{"url": PAGE}]
    assert "allowed_domains" in refusal["error_message"] and assistant.statuses("fetch_url") == ["refused"]


def test_a_search_is_retried_after_a_network_error(assistant):
    with inject(assistant.gov, "web_search", DOWN, DOWN):
        assert assistant.run(SEARCH, "Done.") == [[{"url": PAGE}]]
    assert assistant.statuses("web_search") == ["failed", "failed", "ok"]


def test_a_search_that_stays_down_is_served_from_the_cache(assistant):
    with inject(assistant.gov, "web_search", [{"url": PAGE, "title": "Kept"}], DOWN, DOWN, DOWN):
        _, served = assistant.run(SEARCH, SEARCH, "Done.")
    assert "Kept" in str(served)
    assert [step.id for step in assistant.report.steps if "stale" in step.marks] == ["web_search#4"]


@pytest.mark.parametrize(("headers", "seconds"), [({}, 5), ({"Retry-After": "12"}, 12)])
def test_a_rate_limited_search_pauses_and_tells_the_model(assistant, headers, seconds):
    response = httpx.Response(429, headers=headers)
    with inject(
        assistant.gov, "web_search", httpx.HTTPStatusError("slow down", request=None, response=response)
    ):
        (answer,) = assistant.run(SEARCH, "Done.")
    assert answer["code"] == "RATE_LIMITED"
    assert assistant.clock.slept == [seconds]


def test_a_page_that_takes_over_ten_seconds_is_marked_unreachable(assistant):
    with inject(assistant.gov, "fetch_url", Delay(10.5), Delay(9)):
        late, again, other = assistant.run(FETCH, FETCH, call("fetch_url", url=PAGE + "s"), "Done.")
    assert late["code"] == "TIMEOUT" and "unreachable" in again["error_message"] and other == "The page."
    assert assistant.statuses("fetch_url") == ["failed", "refused", "ok"]
