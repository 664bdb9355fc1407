"""Which requests belong to a run, and to which of its steps."""

import asyncio
import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_openai import ChatOpenAI, OpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import RunStopped
from tests.adapters.http.builders import CHAT, HI, capped, chat_model, in_node, model_steps, sdk, spent
from tests.core.engine.pipeline.builders import failures, govern, line, thread
from tests.support.providers.clients import CLIENTS
from tests.support.providers.reply import Reply
from tests.support.warned import user_warnings

REPLY = {
    "id": "1",
    "model": "gpt-4o",
    "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Fine"}}],
    "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
}


def ask(provider):
    return CLIENTS[CHAT](provider).invoke().text


def test_a_request_outside_a_run_is_untouched(provider):
    gov = capped(max_tokens=10)
    assert ask(provider)
    assert (provider.requests[0].limit, gov.runs()) == (None, [])


def test_the_switch_turns_it_off(provider):
    gov = govern({"budget": {"max_tokens": 10}}, http=False)
    assert in_node(gov, lambda: ask(provider)).invoke({})["text"]
    assert (provider.requests[0].limit, model_steps(gov)) == (None, [])


@pytest.mark.parametrize(
    ("method", "path", "content"),
    [
        ("GET", "/v1/chat/completions", None),
        ("POST", "/orders", json.dumps({"model": "gpt-4o", "messages": HI})),
        ("POST", "/v1/messages", json.dumps({"to": "ann", "text": "Hi"})),
        ("POST", "/api/generate", json.dumps({"model": "sdxl", "prompt": "A cat"})),
        ("POST", "/v1/responses", json.dumps([1, 2])),
        ("POST", "/v1/chat/completions", "not JSON"),
    ],
)
def test_other_traffic_is_untouched(method, path, content):
    gov, seen = capped(max_tokens=10), []
    client = httpx.Client(
        transport=httpx.MockTransport(lambda sent: seen.append(sent) or httpx.Response(204))
    )
    request = client.build_request(method, f"http://127.0.0.1{path}", content=content)
    in_node(gov, lambda: client.send(request).status_code).invoke({})
    assert (seen, model_steps(gov)) == ([request], [])


def test_calls_from_a_thread_pool_belong_to_the_run_and_its_later_work_does_not(provider):
    gov = capped()
    with ThreadPoolExecutor(2) as pool, warnings.catch_warnings(action="error", category=UserWarning):
        in_node(gov, lambda: list(pool.map(ask, [provider] * 4))).invoke({})
        billed = provider.usd
        pool.submit(ask, provider).result()
    assert [step.parent for step in model_steps(gov)] == ["work#1"] * 4
    assert spent(gov).usd == billed < provider.usd


async def test_a_call_from_run_in_executor_belongs_to_the_run(provider):
    async def work(state):
        return {"text": await asyncio.get_running_loop().run_in_executor(None, ask, provider)}

    gov = capped()
    await gov.wrap(line(work=work)).ainvoke({})
    assert spent(gov).usd == provider.usd > 0


def test_a_call_from_a_bare_thread_is_warned_of_once(provider):
    def work():
        for _ in range(2):
            (other := threading.Thread(target=ask, args=[provider])).start()
            other.join()

    with pytest.warns(UserWarning, match="ThreadPoolExecutor") as seen:
        in_node(capped(), work).invoke({})
    assert (len(user_warnings(seen)), len(provider.requests)) == (1, 2)


def test_an_api_that_is_not_covered_is_warned_of_once():
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json={})))
    with pytest.warns(UserWarning, match="images/generations.*cost_per_call") as seen, capped().run():
        for _ in range(2):
            client.post("http://127.0.0.1/v1/images/generations", json={"prompt": "A cat"})
    assert len(user_warnings(seen)) == 1


def test_a_model_with_no_price_is_warned_of_and_not_refused(openai_server):
    server, gov = openai_server(["Fine"] * 2), capped()
    create = server.model().root_client.chat.completions.create
    with pytest.warns(UserWarning, match='"house": {input') as seen, gov.run():
        for _ in range(2):
            create(model="house", messages=HI)
    assert server.requests == [{"model": "house", "messages": HI}] * 2
    assert (len(user_warnings(seen)), [step.marks for step in model_steps(gov)]) == (1, [("unpriced",)] * 2)
    assert spent(gov).tokens == server.billed.total


def test_embeddings_count_towards_money_and_tokens_but_not_steps(provider):
    gov = govern({"execution": {"max_steps": 1}, "budget": {"total": 1}})
    embed = CLIENTS["OpenAI SDK, embeddings"](provider).invoke
    assert in_node(gov, lambda: embed(["a"]) and ask(provider) and embed(["b"]) and "Done").invoke({})["text"]
    assert (spent(gov).usd, spent(gov).tokens, failures(gov)) == (provider.usd, provider.tokens, [])


def test_requests_count_towards_max_steps(provider):
    gov = govern({"execution": {"max_steps": 2}})
    in_node(gov, lambda: [ask(provider) for _ in range(5)]).invoke({})
    assert (len(provider.requests), gov.report("last").stopped_by.code) == (2, "MAX_ITERATIONS_REACHED")


class Committee(BaseChatModel):
    """Asks each member, and passes on the last one's message, usage included."""

    members: list[Any]
    model: str = "gpt-4o"

    @property
    def _llm_type(self):
        return "committee"

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        replies = [member.invoke(messages) for member in self.members]
        return ChatResult(generations=[ChatGeneration(message=replies[-1])])


@pytest.mark.parametrize("wrap_inner", [False, True], ids=["plain members", "wrapped members"])
@pytest.mark.parametrize("wrap_outer", [False, True], ids=["plain", "wrapped"])
@pytest.mark.filterwarnings("ignore:.*cannot be clamped")
def test_calls_inside_another_model_are_each_charged_once(drive, provider, wrap_outer, wrap_inner):
    gov = capped(total=0.06)
    members = [chat_model(provider), chat_model(provider, model="gpt-4o-mini"), chat_model(provider)]
    model = Committee(members=list(map(gov.wrap, members)) if wrap_inner else members)
    with gov.run():
        drive.invoke(gov.wrap(model) if wrap_outer else model, "Hi")
    assert (len(provider.requests), spent(gov).usd) == (3, provider.usd)
    assert not any(step.cost.over_hold for step in model_steps(gov))


def test_two_governors_each_charge_a_request_and_the_lower_clamp_is_sent(provider):
    outer, inner = capped(max_tokens=2000), capped(max_tokens=1000)
    provider.default = Reply(tokens=5000)
    with outer.run():
        in_node(inner, lambda: ask(provider)).invoke({})
    assert spent(outer).tokens == spent(inner).tokens == provider.tokens <= 1000


@pytest.mark.timeout(25)  # less than the wait for a hold
@pytest.mark.parametrize("wrapped", [False, True])
def test_generate_with_many_prompts_is_charged_for_those_that_are_sent(drive, provider, wrapped):
    gov, provider.default = capped(total=0.1), Reply(tokens=2000)
    model, prompts = chat_model(provider, max_tokens=2000), [[HumanMessage("Hi")]] * 12
    model = gov.wrap(model) if wrapped else model
    with pytest.raises(RunStopped), gov.run():
        drive.run(model.agenerate(prompts)) if drive.is_async else model.generate(prompts)
    assert 0.085 < spent(gov).usd == provider.usd <= 0.1


def test_each_prompt_of_a_batch_gets_its_own_charge_and_a_cache_hit_none(drive, provider):
    gov, model = capped(total=0.1), chat_model(provider, cache=InMemoryCache())
    model.invoke("cached")
    prompts = [[HumanMessage(text)] for text in ("cached", "a" * 400, "b" * 4000)]
    with gov.run():
        drive.run(model.agenerate(prompts)) if drive.is_async else model.generate(prompts)
    sent = sorted(request.usd for request in provider.requests[1:])
    assert [step.cost.usd for step in model_steps(gov)] == [0, *sent]


def test_the_cache_is_hit_as_the_budget_runs_down_and_after_it_has(drive, provider):
    provider.default, bare = Reply(tokens=400), chat_model(provider, cache=InMemoryCache())
    model = (gov := capped(max_tokens=600)).wrap(bare)
    with gov.run():
        for _ in range(3):
            drive.invoke(model, "Hi")
    drive.invoke(bare, "Hi")
    assert (len(provider.requests), spent(gov).tokens) == (1, provider.tokens)


class OwnTransport(httpx.BaseTransport):
    def handle_request(self, request):
        return httpx.Response(200, json=REPLY)


def test_a_model_whose_requests_cannot_be_seen_is_charged_and_then_held():
    gov = capped(max_tokens=320)
    model = gov.wrap(
        ChatOpenAI(
            model="gpt-4o",
            api_key="none",
            base_url="http://127.0.0.1/v1",
            http_client=httpx.Client(transport=OwnTransport()),
        )
    )
    with pytest.raises(RunStopped), pytest.warns(UserWarning, match="standard transport"), gov.run():
        for _ in range(30):
            model.invoke("Hi")
    assert 15 <= spent(gov).tokens == 15 * (len(model_steps(gov)) - 1) <= 320


@pytest.mark.parametrize("name", [CHAT, "Anthropic SDK", "ChatAnthropic", "boto3, Converse"])
def test_a_person_can_top_up_the_budget_of_a_request(provider, name):
    ask_human = {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "ask_human"}]}
    gov = govern({"budget": {"max_tokens": 100}, "failure_states": ask_human})
    client = CLIENTS[name](provider, retries=2)
    graph = in_node(gov, lambda: client.invoke().text, InMemorySaver())
    [question] = graph.invoke({}, thread("1"))["__interrupt__"]
    assert (question.value["action_requests"][0]["name"], provider.requests) == ("raise_budget", [])
    assert graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), thread("1"))["text"]
    assert spent(gov).tokens == provider.tokens > 0


def test_a_stop_that_the_node_swallows_still_ends_the_run(provider):
    def work():
        for _ in range(3):
            try:
                sdk(provider).chat.completions.create(model="gpt-4o", messages=HI)
            except Exception:
                continue

    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        in_node(capped(max_tokens=10), work).invoke({})
    assert provider.requests == []


def test_shadow_mode_changes_no_request(provider):
    gov = govern({"mode": "shadow", "budget": {"max_tokens": 10}})
    for name in (CHAT, "ChatOpenAI"):
        (client := CLIENTS[name](provider)).stream()
        in_node(gov, lambda client=client: client.stream().text).invoke({})
        assert provider.requests[-1].raw == provider.requests[-2].raw
        assert ("BUDGET_EXCEEDED_LLM", "stop_and_report") in failures(gov)


def test_a_cached_reply_that_has_no_usage_is_free(drive, provider):
    model = (gov := capped()).wrap(chat_model(provider, streaming=True, cache=InMemoryCache()))
    with gov.run():
        drive.invoke(model, "Hi"), drive.invoke(model, "Hi")
    assert [step.cost.usd for step in model_steps(gov)] == [provider.usd, 0]


def test_a_model_that_sends_no_request_is_held_from_its_first_call():
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
        capped(max_tokens=10).wrap(FakeListChatModel(responses=["Fine"])).invoke("Hi")


def test_a_completion_models_batch_is_charged_once():
    reply = {"model": "gpt-3.5-turbo-instruct", "usage": REPLY["usage"]}
    reply["choices"] = [{"index": index, "text": "Fine", "finish_reason": "stop"} for index in range(3)]
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json=reply)))
    with (gov := capped()).run():
        assert OpenAI(api_key="none", base_url="http://127.0.0.1/v1", http_client=client).batch([*"abc"])
    assert spent(gov).tokens == 15


def test_a_worker_leaves_the_run_that_started_it_when_that_ends(provider):
    gov, ended = capped(), threading.Event()
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="before the run ends"):
        with gov.run() as run:
            late = pool.submit(lambda: ended.wait() and ask(provider) and in_node(gov, lambda: 1).invoke({}))
        ended.set()
        late.result()
    assert (run.report.steps, provider.requests[0].limit, len(gov.runs())) == ((), None, 2)


def through_a_library(provider):
    """As LiteLLM does."""
    try:
        return ask(provider)
    except Exception as error:
        raise type("APIError", (Exception,), {"__module__": "litellm.exceptions"})(str(error))  # noqa: B904


def test_a_stop_or_a_pause_that_a_library_wraps_is_still_one(provider):
    with pytest.raises(RunStopped), capped(max_tokens=10).run():
        through_a_library(provider)
    ask_human = {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "ask_human"}]}
    gov = govern({"budget": {"max_tokens": 10}, "failure_states": ask_human})
    graph = in_node(gov, lambda: through_a_library(provider), InMemorySaver())
    assert "__interrupt__" in graph.invoke({}, thread("1"))


def test_the_applications_own_error_for_a_stop_is_kept(provider):
    with pytest.raises(PermissionError), capped(max_tokens=10).run():
        try:
            ask(provider)
        except RunStopped as stop:
            raise PermissionError from stop
