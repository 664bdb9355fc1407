"""What a model call is charged, however it ends."""

import asyncio
import threading
import uuid

import openai
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from governor.testing import call
from tests.core.budget.wire import LONG, PRICES, bill, budgeted, limit_in, usd
from tests.core.engine.pipeline.builders import HELLO, Body, agent, failures, govern, line, steps
from tests.support.openai_server import Reply
from tests.support.redis import free_port, wait_until


def cost_of(gov):
    [step] = steps(gov, "model")
    assert (step.cost.usd, step.cost.tokens) == (
        gov.report("last").spent.usd,
        gov.report("last").spent.tokens,
    )
    return step.cost


def assert_charged_at_hold(gov, server):
    cost = cost_of(gov)
    assert cost.estimated
    assert cost.output_tokens == limit_in(server.requests[0])
    assert cost.input_tokens >= server.billed.input
    assert cost.usd == usd(cost.input_tokens, cost.output_tokens)


@pytest.mark.parametrize("mode", ["values", "messages"])
def test_an_agent_costs_what_was_billed_streamed_or_not(drive, openai_server, mode):
    server, gov = openai_server([call("look"), "All is well"]), budgeted(total=1)
    drive.stream(agent(gov, server.model(), [Body().tool("look")]), HELLO, stream_mode=mode)
    assert [bool(each.get("stream")) for each in server.requests] == [mode == "messages"] * 2
    spent = gov.report("last").spent
    assert (spent.usd, spent.tokens) == (bill(server), server.billed.total)
    assert not any(step.cost.estimated for step in steps(gov, "model"))


def assert_charged_for_what_was_seen(gov, server):
    cost = cost_of(gov)
    assert cost.estimated and cost.usd == usd(cost.input_tokens, cost.output_tokens)
    assert cost.input_tokens >= server.billed.input
    assert server.billed.output <= cost.output_tokens <= 4 * server.billed.output


def test_a_stream_without_usage_is_charged_for_what_was_seen(drive, openai_server):
    server, gov = openai_server(["Fine, thank you for asking"], stream_usage=False), budgeted(total=1)
    drive.stream(gov.wrap(server.model(max_tokens=500)), "Hello")
    assert_charged_for_what_was_seen(gov, server)


@pytest.mark.parametrize("http", [True, False])
def test_a_stream_in_user_code_is_never_free(drive, openai_server, http):
    server, gov = openai_server(["Fine"]), govern({"budget": {"total": 1, "prices": PRICES}}, http=http)
    model = server.model(max_tokens=500)
    drive.invoke(gov.wrap(line(ask=lambda state: {"n": len(list(model.stream("Hello")))})), {})
    if http:
        assert cost_of(gov).usd == bill(server)
    else:
        assert_charged_for_what_was_seen(gov, server)


def test_cached_and_reasoning_tokens_are_parts_of_the_totals(drive, openai_server):
    usage = {
        "prompt_tokens": 1000,
        "completion_tokens": 300,
        "prompt_tokens_details": {"cached_tokens": 800},
        "completion_tokens_details": {"reasoning_tokens": 200},
    }
    server, gov = openai_server([Reply("Fine", usage=usage)]), budgeted(total=1)
    drive.invoke(gov.wrap(server.model()), "word " * 800)
    assert (cost_of(gov).tokens, cost_of(gov).usd) == (1300, usd(200 + 80, 300))


@pytest.mark.parametrize("total", [1, 0.01], ids=["ample", "clamped"])
def test_a_hit_in_langchains_cache_is_free(drive, openai_server, total):
    server, gov = openai_server(["Fine", "Fine"]), budgeted(total=total)
    model = gov.wrap(server.model(cache=InMemoryCache()))
    drive.invoke(model, "Hello")
    assert cost_of(gov).usd == bill(server)
    drive.invoke(model, "Hello")
    assert (len(server.requests), cost_of(gov).usd, cost_of(gov).tokens) == (1, 0, 0)


@pytest.mark.parametrize(
    ("reply", "how"),
    [
        (Reply("Fine", delay=60), "invoke"),
        (Reply("Fine", drop=True), "invoke"),
        (Reply("Fine", cut=True), "invoke"),
        (Reply("one two three four", cut=True), "stream"),
        (Reply("The gateway timed out", status=504), "invoke"),
    ],
    ids=["timeout", "dropped", "cut", "cut stream", "gateway"],
)
def test_a_call_that_may_have_been_billed_is_charged_at_its_hold(drive, openai_server, reply, how):
    server, gov = openai_server([reply]), budgeted(total=1)
    model = server.model(max_tokens=500, max_retries=0, timeout=0.3 if reply.delay else None)
    with pytest.raises(Exception, match=r"(?i)timed out|connection"):
        getattr(drive, how)(gov.wrap(model), "Hello")
    wait_until(lambda: server.requests, "the request")
    assert_charged_at_hold(gov, server)


async def test_a_cancelled_call_is_charged_at_its_hold_once(openai_server):
    server, gov = openai_server([Reply("Fine", wait=threading.Event())]), budgeted(total=1)
    task = asyncio.create_task(agent(gov, server.model(max_tokens=500)).ainvoke(HELLO))
    await asyncio.to_thread(wait_until, lambda: server.billed.calls, "the request")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert gov.report("last").status == "cancelled"
    assert_charged_at_hold(gov, server)


@pytest.mark.parametrize("http", [True, False])
def test_an_abandoned_stream_is_charged_for_what_was_seen(drive, openai_server, http):
    server, gov = openai_server(["one two"]), govern({"budget": {"total": 1, "prices": PRICES}}, http=http)
    model = gov.wrap(server.model(max_tokens=500))

    async def abandon():
        chunks = model.astream("Hello")
        for _ in range(3):
            await anext(chunks)
        await chunks.aclose()

    if drive.is_async:
        drive.run(abandon())
    else:
        chunks = model.stream("Hello")
        next(chunks), next(chunks), next(chunks)
        chunks.close()
    assert_charged_for_what_was_seen(gov, server)


@pytest.mark.parametrize("status", [400, 401, 429, 500, None], ids=lambda status: str(status or "unreached"))
def test_a_rejected_call_is_free_and_gives_its_hold_back(drive, openai_server, status):
    server, gov = openai_server([Reply(status=status), LONG] if status else [LONG]), budgeted(max_tokens=700)
    url = server.url if status else f"http://127.0.0.1:{free_port()}"
    with gov.run() as run:
        with pytest.raises(openai.APIError):
            drive.invoke(gov.wrap(server.model(base_url=url, max_retries=0)), "Hello")
        assert run.report.spent.tokens == 0
        drive.invoke(gov.wrap(server.model()), "Hello")
    assert 600 < run.report.spent.tokens == server.billed.total <= 700


def test_a_bill_above_the_hold_is_recorded_and_flagged(drive, openai_server):
    server = openai_server([Reply("Fine", usage={"completion_tokens": 5000})])
    gov = budgeted(max_tokens=700)
    drive.invoke(gov.wrap(server.model()), "Hello")
    assert (cost_of(gov).tokens, cost_of(gov).over_hold) == (server.billed.total, True)


# The bound


def one_token_a_byte(body):
    """The most that any tokenizer makes of a request's text."""

    def size(value):
        if isinstance(value, dict):
            return sum(map(size, value.values()))
        return sum(map(size, value)) if isinstance(value, list) else len(str(value or "").encode())

    sent = [body.get(key) for key in ("messages", "tools", "response_format")]
    return Reply("word " * 10, usage={"prompt_tokens": size(sent)})


IDS = [str(uuid.UUID(int=number * 7**40)) for number in range(50)]
WIDE = Body().tool("wide", {"properties": {each: {"description": "預算" * 20} for each in IDS}})
SCHEMA = {"type": "function", "function": {"name": "wide", "parameters": WIDE.args_schema}}
PROMPTS = {
    "Chinese": ("預算不能超過上限。" * 200, {}, {}),
    "UUIDs": (" ".join(IDS), {}, {}),
    "tool schemas": ("Hello", {}, {"tools": [SCHEMA]}),
    "tool schemas in model_kwargs": ("Hello", {"model_kwargs": {"tools": [SCHEMA]}}, {}),
    "tool calls": (
        [
            AIMessage("", tool_calls=[call("wide", q="預算") | {"id": each} for each in IDS]),
            *(ToolMessage("ok", tool_call_id=each) for each in IDS),
        ],
        {},
        {},
    ),
}


@pytest.mark.parametrize("kind", PROMPTS)
def test_the_bound_is_never_below_the_count(drive, openai_server, kind):
    prompt, fields, bound = PROMPTS[kind]
    server, gov = openai_server(one_token_a_byte), budgeted(max_tokens=10**6)
    drive.invoke(gov.wrap(server.model(max_tokens=1, **fields).bind(**bound)), prompt)
    assert cost_of(gov).input_tokens > 1000
    assert not cost_of(gov).over_hold


@pytest.mark.parametrize("change", ["grown", "edited in place"])
def test_the_bound_follows_a_conversation(drive, openai_server, change):
    server, gov = openai_server(one_token_a_byte), budgeted(max_tokens=10**6)
    model, history = gov.wrap(server.model(max_tokens=1)), [{"role": "user", "content": "Hello"}]
    with gov.run():
        drive.invoke(model, history)
        if change == "grown":
            history.append({"role": "user", "content": "預算" * 500})
        else:
            history[0]["content"] += "預算" * 500
        drive.invoke(model, history)
    first, second = steps(gov, "model")
    assert not second.cost.over_hold
    assert first.input_hash != second.input_hash


def test_the_providers_count_makes_the_next_bound_tight(drive, openai_server):
    server, gov = openai_server(["Fine"] * 3), budgeted(max_tokens=21_000)
    model, history = gov.wrap(server.model()), [HumanMessage("word " * 4000)]
    with gov.run():
        for _ in range(3):  # 5,000 tokens each, with a first bound of 20,000
            history += [drive.invoke(model, history), HumanMessage("More")]
    assert server.billed.calls == 3


@pytest.mark.parametrize(("name", "tokens"), [("gpt-4o", 1445), ("gpt-4o-mini", 48_169)])
def test_an_image_is_held_by_its_tokens_not_its_bytes(drive, openai_server, name, tokens):
    server = openai_server(lambda body: Reply("A cat", usage={"prompt_tokens": tokens}))
    gov = budgeted(max_tokens=tokens * 5)
    for url in ("https://example.org/cat.png", "data:image/png;base64," + "A" * 400_000):
        picture = HumanMessage([{"type": "image_url", "image_url": {"url": url}}])
        drive.invoke(gov.wrap(server.model(model=name, max_tokens=2)), [picture])
        assert not cost_of(gov).over_hold


# The retries of the provider's SDK

NOW = {"retry-after-ms": "1"}


@pytest.mark.parametrize(("status", "max_retries"), [(500, None), (429, 1), (503, 0), (400, None)])
def test_the_sdks_retries_become_attempts_that_end_in_its_own_error(
    drive, openai_server, status, max_retries
):
    bare, governed = (openai_server(lambda body: Reply(status=status, headers=NOW)) for _ in range(2))
    gov = govern({})
    with pytest.raises(openai.APIStatusError) as expected:
        drive.invoke(bare.model(max_retries=max_retries), "Hello")
    with pytest.raises(openai.APIStatusError) as caught:
        drive.invoke(agent(gov, governed.model(max_retries=max_retries)), HELLO)

    assert (type(caught.value), str(caught.value)) == (type(expected.value), str(expected.value))
    assert len(governed.requests) == len(bare.requests)
    assert [step.attempt for step in steps(gov, "model")] == list(range(1, len(bare.requests) + 1))


@pytest.mark.parametrize("how", ["invoke", "stream"])
def test_each_retry_is_held_and_paid_for(drive, openai_server, how):
    server, gov = openai_server([Reply("Fine", drop=True), "Fine"]), budgeted(total=1)
    getattr(drive, how)(gov.wrap(server.model(max_tokens=500)), "Hello")
    lost, good = steps(gov, "model")
    assert (lost.cost.estimated, good.cost.estimated, good.upstream) == (True, False, (lost.id,))
    assert gov.report("last").spent.usd == lost.cost.usd + good.cost.usd > bill(server)
    assert failures(gov) == [("NETWORK_ERROR", "retry")]


@pytest.mark.parametrize("rules", [[], [{"code": "RATE_LIMITED", "retry_policy": {}}]])
def test_an_empty_account_is_not_retried(drive, openai_server, rules):
    server = openai_server(lambda body: Reply(status=429, code="insufficient_quota"))
    with pytest.raises(openai.RateLimitError):
        drive.invoke(govern({"llm": {"on_failure": rules}}).wrap(server.model()), "Hello")
    assert len(server.requests) == 1


@pytest.mark.parametrize("attempts", [1, 5])
def test_the_protocols_policy_replaces_the_sdks(drive, openai_server, attempts):
    server = openai_server(lambda body: Reply(status=429))
    rule = {"code": "RATE_LIMITED", "retry_policy": {"max_attempts": attempts}}
    with pytest.raises(openai.RateLimitError):
        drive.invoke(govern({"llm": {"on_failure": [rule]}}).wrap(server.model()), "Hello")
    assert len(server.requests) == attempts
