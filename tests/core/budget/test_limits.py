"""Each limit of `budget` stops a run before it is passed."""

from decimal import Decimal

import pytest
import yaml

from governor import RunStopped
from governor.testing import ScriptedModel, call
from tests.core.budget.wire import LONG, PRICES, bill, budgeted, limit_in, usd
from tests.core.engine.pipeline.builders import HELLO, Body, agent, failures, govern, steps, told
from tests.support.openai_server import Reply


def stopped(drive, runnable, given=HELLO):
    with pytest.raises(RunStopped) as caught:
        drive.invoke(runnable, given)
    assert caught.value.report.status == "stopped"
    return caught.value


def credits(server):
    return Decimal(server.billed.input + 2 * server.billed.output) / 1000


@pytest.mark.parametrize(
    ("budget", "setting", "cap", "billed"),
    [
        ({"total": 0.02}, "budget.total", Decimal("0.02"), bill),
        ({"total": 5, "llm": {"total": 0.02}}, "llm.total", Decimal("0.02"), bill),
        ({"max_tokens": 5000}, "budget.max_tokens", 5000, lambda server: server.billed.total),
        ({"credits": {"total": 6, "per_1k_input": 1, "per_1k_output": 2}}, "credits.total", 6, credits),
    ],
)
def test_an_agent_that_never_ends_is_stopped_within_its_cap(
    drive, openai_server, budget, setting, cap, billed
):
    server = openai_server(lambda body: Reply("word " * 160, calls=[call("look")]))
    gov = budgeted(**budget)
    stop = stopped(drive, agent(gov, server.model(), [Body().tool("look")]))

    assert stop.failure.code == "BUDGET_EXCEEDED_LLM"
    assert setting in stop.failure.message
    assert cap / 2 < billed(server) <= cap
    spent = stop.report.spent
    assert (spent.usd, spent.tokens) == (bill(server), server.billed.total)
    assert spent.credits == (credits(server) if "credits" in budget else 0)
    assert spent.pools["llm"].usd == spent.usd


def test_max_calls_counts_model_calls(drive):
    model = ScriptedModel([call("look")], repeat=True)
    stop = stopped(drive, agent(budgeted({"max_calls": 3}), model, [Body().tool("look")]))
    assert (stop.failure.code, len(model.requests)) == ("BUDGET_EXCEEDED_LLM", 3)


@pytest.mark.parametrize(
    ("total", "pool_total", "setting"), [(0.005, None, "budget.total"), (1, 0.005, "tool.search.total")]
)
def test_a_tool_is_paid_for_from_its_pool_and_the_total(drive, total, pool_total, setting):
    search, free = Body(), {"scripted": {"input": 0, "output": 0}}
    pools = {"search": {"cost_per_call": 0.002, "total": pool_total}}
    gov = govern({"budget": {"total": total, "prices": free, "allocations": {"tool": pools}}})
    stop = stopped(drive, agent(gov, [call("search")] * 5, [search.tool("search")]))

    assert (stop.failure.code, len(search.calls)) == ("BUDGET_EXCEEDED_TOOL", 2)
    assert setting in stop.failure.message
    assert stop.report.spent.usd == stop.report.spent.pools["tool.search"].usd == Decimal("0.004")


def test_each_attempt_at_a_tool_is_paid_for_and_a_refused_call_is_not(drive):
    search = Body(ConnectionError(), "found").tool("search", {"properties": {}, "required": ["q"]})
    gov = govern(
        {
            "budget": {"allocations": {"tool": {"s*": {"cost_per_call": 0.25}}}},
            "tools": {"search": {"on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {}}]}},
        }
    )
    state = drive.invoke(agent(gov, [call("search"), call("search", q="x")], [search]), HELLO)
    assert told(state) == ["TOOL_CALL_INVALID", "found"]
    assert [step.cost.usd for step in steps(gov, "tool")] == [0, Decimal("0.25"), Decimal("0.25")]


def test_max_per_call_clamps_one_call(drive, openai_server):
    server = openai_server([LONG])
    drive.invoke(budgeted({"max_per_call": 0.005}).wrap(server.model()), "Hello")
    assert Decimal("0.0049") < usd(0, server.billed.output) < Decimal("0.005")


def test_max_per_call_is_judged_on_the_typical_estimate(drive, openai_server):
    server = openai_server(["Fine"])
    model = budgeted({"max_per_call": 0.01}).wrap(server.model())
    assert drive.invoke(model, "word " * 4000).text == "Fine"  # 5,000 tokens, but a bound of 20,000
    assert "max_per_call" in stopped(drive, model, "word " * 8000).failure.message
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("estimate", "cap", "requests"),
    [("strict", 15_000, 0), (None, 15_000, 1), ("bound", 15_000, 1), (None, 5500, 0), ("typical", 5500, 1)],
)
def test_totals_are_held_on_the_estimate(drive, openai_server, estimate, cap, requests):
    server = openai_server(["Fine"])
    model = budgeted(max_tokens=cap, estimate=estimate).wrap(server.model())
    (drive.invoke if requests else lambda *given: stopped(drive, *given))(model, "word " * 4000)
    assert len(server.requests) == requests


@pytest.mark.parametrize(("own", "sent"), [(None, 100), (500, 100), (40, 40)])
def test_max_output_tokens_needs_no_other_limit(drive, openai_server, own, sent):
    server = openai_server([LONG])
    drive.invoke(budgeted({"max_output_tokens": 100}).wrap(server.model(max_tokens=own)), "Hello")
    assert limit_in(server.requests[0]) == sent


@pytest.mark.parametrize(
    ("llm", "own", "admitted"),
    [
        ({}, None, False),
        ({"min_output_tokens": 100}, None, True),
        ({"max_output_tokens": 100}, None, True),
        ({}, 100, True),
        ({"min_output_tokens": 250}, 1000, False),
    ],
)
def test_a_call_that_cannot_afford_the_least_output_is_refused(drive, openai_server, llm, own, admitted):
    server = openai_server(["Fine"])
    model = budgeted(llm, max_tokens=300).wrap(server.model(max_tokens=own))
    (drive.invoke if admitted else lambda *given: stopped(drive, *given))(model, "Hello")
    assert len(server.requests) == admitted


@pytest.mark.parametrize(("warn_at", "at"), [(None, "search#8"), (0.3, "search#3")])
def test_a_budget_that_runs_low_warns_once(drive, warn_at, at):
    pools = {"tool": {"search": {"cost_per_call": 1, "total": 10}}}
    gov = govern({"budget": {"warn_at": warn_at, "allocations": pools}})
    assert (
        told(drive.invoke(agent(gov, [call("search")] * 10, [Body().tool("search")]), HELLO)) == ["ok"] * 10
    )
    [low] = gov.report("last").failures
    assert (low.code, low.level, low.step, low.action) == ("BUDGET_LOW", "WARNING", at, "continue_with_log")


def test_max_tokens_may_be_a_float(drive, openai_server):
    server = openai_server(["Fine"])
    model = budgeted(max_tokens=100_000).wrap(server.model().bind(max_tokens=1000 / 2))
    assert drive.invoke(model, "Hello").text == "Fine"


# Prices


@pytest.mark.parametrize("budget", [{"total": 1}, {"allocations": {"llm": {"max_per_call": 1}}}])
def test_an_unknown_price_is_refused_with_the_lines_that_fix_it(drive, openai_server, budget):
    server = openai_server(["Fine"])
    model = server.model(model="house: 7b")
    failure = stopped(drive, govern({"budget": budget}).wrap(model), "Hello").failure
    assert (failure.code, server.requests) == ("PRICE_UNKNOWN", [])

    hint = yaml.safe_load("\n".join(failure.message.splitlines()[1:4]))
    gov = govern({"budget": budget | hint["budget"]})
    assert drive.invoke(gov.wrap(model), "Hello").text == "Fine"
    assert gov.report("last").spent.usd > 0


def test_a_budget_in_tokens_needs_no_price(drive, openai_server):
    server, gov = openai_server(["Fine"]), govern({"budget": {"max_tokens": 1000}})
    drive.invoke(gov.wrap(server.model(model="house")), "Hello")
    assert (gov.report("last").spent.tokens, failures(gov)) == (server.billed.total, [])


@pytest.mark.parametrize(("prices", "cost"), [(None, Decimal("0.0035")), (PRICES, usd(1000, 100))])
def test_prices_override_the_built_in_table(drive, openai_server, prices, cost):
    server = openai_server([Reply("Fine", usage={"prompt_tokens": 1000, "completion_tokens": 100})])
    gov = govern({"budget": {"prices": prices}})
    drive.invoke(gov.wrap(server.model()), "Hello")
    assert gov.report("last").spent.usd == cost


class Nameless(ScriptedModel):
    def _get_ls_params(self, **_):
        return {}


@pytest.mark.parametrize(("kind", "rate"), [(Nameless, 1), (ScriptedModel, 2)])
def test_the_pools_model_prices_only_a_call_that_names_none(drive, kind, rate):
    prices = {"acme:house": {"input": 1, "output": 1}, "scripted": {"input": 2, "output": 2}}
    gov = budgeted({"provider": "acme", "model": "house"}, total=1, prices=prices)
    drive.invoke(gov.wrap(kind(["Fine"])), "Hello")
    spent = gov.report("last").spent
    assert spent.usd == Decimal(spent.tokens * rate) / 10**6 > 0
