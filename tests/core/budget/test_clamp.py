"""The output that a budget can afford reaches the provider as the request's limit."""

import json
import warnings

import pytest
from langchain.agents import create_agent
from openai import BadRequestError, LengthFinishReasonError
from pydantic import BaseModel

from governor import RunStopped
from governor.testing import ScriptedModel
from tests.core.budget.wire import LONG, budgeted, limit_in
from tests.core.engine.pipeline.builders import HELLO, Body, agent, failures, line, steps
from tests.support.openai_server import Reply


class Answer(BaseModel):
    text: str


MODELS = {
    "plain": lambda make: make(),
    "own limit": lambda make: make(max_tokens=5000),
    "bound max_tokens": lambda make: make().bind(max_tokens=5000),
    "bound max_completion_tokens": lambda make: make().bind(max_completion_tokens=5000),
    "extra_body": lambda make: make(extra_body={"max_tokens": 5000}),
    "bound extra_body": lambda make: make().bind(extra_body={"max_completion_tokens": 5000}),
    "tools": lambda make: make().bind_tools([Body().tool("look")]),
    "streaming": lambda make: make(streaming=True),
}


@pytest.mark.parametrize("how", ["invoke", "stream"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_clamp_reaches_the_request(drive, openai_server, kind, how):
    server, gov = openai_server([LONG[:4000]]), budgeted(max_tokens=700, warn_at=1)
    getattr(drive, how)(gov.wrap(MODELS[kind](server.model)), "Hello")
    assert 256 <= limit_in(server.requests[0]) < 700
    assert gov.report("last").spent.tokens == server.billed.total <= 700
    assert failures(gov) == [("OUTPUT_CLAMPED", "continue_with_log")]


def test_the_clamp_reaches_the_request_through_middleware(drive, openai_server):
    server, gov = openai_server([LONG]), budgeted(max_tokens=700)
    drive.invoke(create_agent(server.model(), middleware=[gov.middleware()]), HELLO)
    assert 256 <= server.billed.total <= 700


@pytest.mark.parametrize("make", [lambda make: make(n=3), lambda make: make().bind(n=3)])
def test_several_choices_share_what_is_affordable(drive, openai_server, make):
    server = openai_server(["Fine"])
    drive.invoke(budgeted(max_tokens=3000).wrap(make(server.model)), "Hello")
    assert 2700 < 3 * limit_in(server.requests[0]) < 3000


@pytest.mark.parametrize(
    ("fields", "own"),
    [
        ({}, {}),
        ({"max_tokens": 5000}, {}),
        ({"model_kwargs": {"max_output_tokens": 5000}}, {}),
        ({}, {"max_output_tokens": 5000}),
    ],
)
def test_the_clamp_reaches_the_responses_api(drive, openai_server, fields, own):
    server = openai_server([Reply(status=400)])
    model = budgeted(max_tokens=700).wrap(server.model(use_responses_api=True, **fields).bind(**own))
    with pytest.raises(BadRequestError):
        drive.invoke(model, "Hello")
    assert 256 <= server.requests[0]["max_output_tokens"] == limit_in(server.requests[0]) < 700


@pytest.mark.parametrize("how", ["invoke", "stream"])
def test_structured_output_that_the_clamp_cut_says_so(drive, openai_server, how):
    server, gov = openai_server([json.dumps({"text": LONG[:4000]})]), budgeted(max_tokens=700)
    with pytest.raises(LengthFinishReasonError):
        getattr(drive, how)(gov.wrap(server.model()).with_structured_output(Answer), "Hello")
    [step] = steps(gov, "model")
    assert step.cost.estimated if how == "stream" else step.cost.tokens == server.billed.total
    assert server.billed.total <= step.cost.tokens <= 700
    assert "OUTPUT_CLAMPED" in dict(failures(gov))


def test_a_call_that_names_another_model_is_not_trusted_to_the_first_ones_limit(drive, openai_server):
    server = openai_server([LONG])
    drive.invoke(budgeted(max_tokens=20_000).wrap(server.model()).bind(model="gpt-4.1"), "Hello")
    assert server.billed.total <= 20_000


def test_an_ample_budget_leaves_the_request_as_it_was(drive, openai_server):
    server = openai_server(["Fine", "Fine"])
    drive.invoke(server.model(), "Hello")
    drive.invoke(budgeted(total=5).wrap(server.model()), "Hello")
    assert server.requests[0] == server.requests[1]


def test_a_reply_cut_by_its_own_max_tokens_is_no_failure(drive, openai_server):
    server, gov = openai_server([LONG]), budgeted(total=5)
    reply = drive.invoke(gov.wrap(server.model(max_tokens=20)), "Hello")
    assert (reply.response_metadata["finish_reason"], failures(gov)) == ("length", [])


def test_a_clamp_that_the_reply_fits_in_is_no_failure(drive, openai_server):
    server, gov = openai_server(["Fine"]), budgeted(max_tokens=700)
    drive.invoke(agent(gov, server.model()), HELLO)
    assert limit_in(server.requests[0]) < 700
    assert failures(gov) == []


# A model inside the user's own code


def calling(drive, model):
    async def ask(state):
        return {"text": (await model.ainvoke("Hello")).text}

    return line(ask=ask if drive.is_async else lambda state: {"text": model.invoke("Hello").text})


@pytest.mark.parametrize(
    ("model", "llm", "held"),
    [
        ({"max_tokens": 2000}, {"max_output_tokens": 1000}, 2000),
        ({}, {"max_output_tokens": 1000}, 1000),
        ({}, {}, 16_384),
        ({"model": "house"}, {}, 4096),
    ],
)
@pytest.mark.filterwarnings("ignore:.*inside your own code")
def test_without_the_hooks_a_model_in_user_code_is_held_at_the_most_it_may_write(
    drive, openai_server, model, llm, held
):
    server = openai_server(["Fine"])
    graph = calling(drive, server.model(**model))
    with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM") as caught:
        drive.invoke(budgeted(llm, http=False, max_tokens=held).wrap(graph), {})
    assert ("gov.wrap(model)" in caught.value.failure.message) == ("max_tokens" not in model)
    assert server.requests == []

    gov = budgeted(llm, http=False, max_tokens=held + 200)
    assert drive.invoke(gov.wrap(graph), {}) == {"text": "Fine"}
    assert limit_in(server.requests[0]) == model.get("max_tokens")
    assert gov.report("last").spent.tokens == server.billed.total


@pytest.mark.parametrize(("max_tokens", "expected"), [(None, 1), (50, 0)])
def test_a_model_that_cannot_be_limited_is_warned_of_once(drive, max_tokens, expected):
    model = ScriptedModel(["Fine"], repeat=True, max_tokens=max_tokens)
    graph = budgeted(max_tokens=100_000).wrap(calling(drive, model))
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        drive.batch(graph, [{}, {}])
    advice = [str(each.message) for each in seen if "gov.wrap(model)" in str(each.message)]
    assert len(advice) == expected
    assert all("max_tokens" in each for each in advice)


def test_a_wrapped_model_in_user_code_is_clamped_and_charged_once(drive, openai_server):
    server, gov = openai_server([LONG]), budgeted(max_tokens=700)
    drive.invoke(gov.wrap(calling(drive, gov.wrap(server.model()))), {})
    [step] = steps(gov, "model")
    assert step.cost.tokens == gov.report("last").spent.tokens == server.billed.total <= 700
