"""Calls share a cap fairly, and failures of unknown cost are charged as the protocol says."""

import asyncio
import base64
import threading
from contextlib import suppress
from decimal import Decimal

import pytest
from langchain_core.messages import HumanMessage

from governor import RunStopped
from tests.adapters.http.builders import CHAT, HI, capped, chat_model, model_steps, sdk, spent, tenant_cap
from tests.core.engine.pipeline.builders import failures, govern
from tests.support.providers.clients import CLIENTS
from tests.support.providers.reply import Reply
from tests.support.redis import wait_until


@pytest.mark.parametrize(("name", "model"), [("ChatOpenAI", "gpt-5"), ("ChatAnthropic", "claude-sonnet-4-6")])
async def test_of_20_cheap_calls_under_a_shared_cap_8_are_in_flight_and_none_is_refused(
    provider, name, model
):
    provider.default = Reply(wait=(answer := threading.Event()))
    governed = tenant_cap().wrap(chat_model(provider, name, model=model))
    calls = asyncio.gather(*(governed.ainvoke("Hi") for _ in range(20)))
    await asyncio.to_thread(wait_until, lambda: len(provider.requests) >= 8, "8 requests")
    answer.set()
    assert len(await calls) == len(provider.requests) == 20


async def test_calls_that_queue_for_a_runs_cap_then_share_it(provider):
    provider.script(Reply(wait=(first := threading.Event())))
    provider.default, gov = Reply(wait=(others := threading.Event())), capped()
    model = chat_model(provider, model="gpt-5")
    async with gov.run():
        calls = asyncio.gather(*(model.ainvoke("Hi") for _ in range(20)))
        await asyncio.to_thread(wait_until, lambda: provider.requests, "the first request")
        first.set()
        await asyncio.to_thread(wait_until, lambda: len(provider.requests) > 8, "8 more")
        others.set()
        await calls
    assert spent(gov).usd == provider.usd


def test_a_reply_that_needs_more_than_its_share_is_asked_for_again(drive, provider):
    provider.default, gov = Reply(tokens=9000), tenant_cap()
    model = gov.wrap(chat_model(provider, model="gpt-5"))
    with gov.run(), sdk(provider).chat.completions.create(model="gpt-5", messages=HI, stream=True):
        assert drive.invoke(model, "Hi").response_metadata["finish_reason"] == "stop"
        drive.invoke(model, "Hi")  # It is now held for as much from the start.
    assert (failures(gov), len(provider.requests)) == ([("OUTPUT_CLAMPED", "retry")], 4)


def test_a_call_that_is_alone_under_a_shared_cap_gets_half_of_it(provider):
    provider.default = Reply(tokens=20_000)
    with (gov := tenant_cap(0.5)).run():
        sdk(provider).chat.completions.create(model="gpt-5", messages=HI)
    assert (provider.requests[0].limit, failures(gov)) == (25_000, [])


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_call_that_is_cancelled_while_it_waits_for_its_hold_is_free(provider, wrapped):
    provider.default, gov = Reply(hang=True), capped(total=0.15)
    model = gov.wrap(chat_model(provider)) if wrapped else chat_model(provider)
    async with gov.run():
        calls = [asyncio.ensure_future(model.ainvoke("Hi")) for _ in range(10)]
        await asyncio.to_thread(wait_until, lambda: provider.requests, "the first request")
        await asyncio.sleep(0.1)
        for each in calls:
            each.cancel()
        await asyncio.wait(calls)
    assert sum(step.cost.usd > 0 for step in model_steps(gov)) == 1 and spent(gov).usd <= Decimal("0.15")


def test_a_reply_that_the_cap_cut_is_not_asked_for_again(drive, provider):
    provider.default, gov = Reply(tokens=15_000), tenant_cap(0.05)
    drive.invoke(gov.wrap(chat_model(provider)), "Hi")
    assert [code for code, _ in failures(gov)] == ["BUDGET_LOW", "OUTPUT_CLAMPED"]
    assert (failures(gov)[-1][1], len(provider.requests)) == ("continue_with_log", 1)


PDF = base64.b64encode(b"%PDF-1.4\n1 0 obj <</Type /Page>> endobj\n%%EOF").decode()


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "file", "base64": PDF, "mime_type": "application/pdf"}],
        [{"type": "image", "base64": "AAAA", "mime_type": "image/png"}],
        "The report says that sales rose in the spring, and fell again after the summer. " * 1000,
    ],
    ids=["PDF", "image", "long prompt"],
)
def test_an_affordable_call_is_not_refused(provider, content):
    gov = capped(total=0.15)
    gov.wrap(chat_model(provider, "ChatAnthropic")).invoke([HumanMessage(content)])
    assert (spent(gov).usd, failures(gov)) == (provider.usd, [])


DROP, GATEWAY = Reply(drop=True), Reply(status=504)


@pytest.mark.parametrize(
    ("setting", "cap", "failure", "at_hold"),
    [
        (None, capped, DROP, True),
        (None, capped, GATEWAY, True),
        (None, tenant_cap, DROP, True),
        (None, tenant_cap, GATEWAY, False),
        ("hold", tenant_cap, GATEWAY, True),
        ("typical", capped, DROP, False),
        ("typical", tenant_cap, DROP, False),
    ],
)
@pytest.mark.parametrize("name", [CHAT, "ChatOpenAI"])
def test_a_failure_of_unknown_cost_is_charged_by_the_setting(provider, name, setting, cap, failure, at_hold):
    provider.script(Reply(tokens=100), failure)
    client = CLIENTS[name](provider, max_tokens=3000)
    with (gov := cap(total=1, unknown_cost=setting)).run(), suppress(Exception):
        client.invoke(), client.invoke()
    cost = model_steps(gov)[1].cost
    assert (cost.estimated, cost.output_tokens) == (True, 3000 if at_hold else 100)


@pytest.mark.parametrize("status", [429, 500, 503, 504])
def test_an_outage_does_not_drain_a_shared_cap(provider, status):
    provider.default, gov, total = Reply(status=status), tenant_cap(), Decimal(0)
    for _ in range(15):
        with gov.run() as run, suppress(Exception):
            sdk(provider).chat.completions.create(model="gpt-5", messages=HI)
        total += run.report.spent.usd
    assert len(provider.requests) == 15 and total < Decimal("0.05")


@pytest.mark.parametrize("name", [CHAT, "ChatOpenAI", "ChatBedrockConverse"])
def test_a_clients_retries_are_numbered_attempts(provider, backoffs, name):
    provider.script(Reply(status=429), Reply(status=503))
    with (gov := capped()).run():
        CLIENTS[name](provider, retries=2).invoke()
    steps = model_steps(gov)
    assert [(step.attempt, step.status) for step in steps] == [(1, "failed"), (2, "failed"), (3, "ok")]
    assert [failure.code for failure in gov.report("last").failures] == ["RATE_LIMITED", "NETWORK_ERROR"]
    assert steps[1].id in steps[2].upstream


def test_a_fallback_action_waits_for_the_clients_retries(provider, backoffs):
    rule = {"code": "RATE_LIMITED", "retry_policy": {"max_attempts": 3}, "fallback_action": "stop_and_report"}
    provider.default = Reply(status=429)
    with pytest.raises(RunStopped, match="RATE_LIMITED"), govern({"llm": {"on_failure": [rule]}}).run():
        CLIENTS[CHAT](provider, retries=9).invoke()
    assert len(provider.requests) == 3


def test_a_refused_request_falls_back_to_a_cheaper_model(drive, provider):
    rule = {"code": "BUDGET_EXCEEDED_LLM", "fallback_action": "use_model", "target": "gpt-4o-mini"}
    gov = govern({"budget": {"total": 0.001}, "llm": {"on_failure": [rule]}})
    assert drive.invoke(gov.wrap(chat_model(provider)), "Hi").text
    assert [(step.name, step.status) for step in model_steps(gov)] == [
        ("gpt-4o", "refused"),
        ("gpt-4o-mini", "ok"),
    ]
    assert spent(gov).usd == provider.usd


@pytest.mark.parametrize(("llm", "least"), [({}, 64), ({"min_output_tokens": 256}, 256)])
def test_short_replies_lower_only_the_default_least_output(provider, llm, least):
    gov, client = capped(max_tokens=1000, allocations={"llm": llm}), CLIENTS[CHAT](provider)
    with pytest.raises(RunStopped), gov.run():
        for _ in range(99):
            client.invoke()
    assert least <= min(request.limit for request in provider.requests) < least + 40
