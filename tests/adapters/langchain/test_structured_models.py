"""`LLM_RESPONSE_MALFORMED` covers each method of `with_structured_output`, on the providers' own classes."""

import json

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.prompts import ChatPromptTemplate
from pydantic import BaseModel, ValidationError, field_validator

from governor import Governor
from governor.testing import ScriptedModel, call
from tests.adapters.langchain.test_structured_agents import malformed
from tests.support.providers.clients import CLIENTS
from tests.support.providers.reply import Reply

ALL = ("function_calling", "json_schema", "json_mode")
METHODS = {
    "ChatOpenAI": ALL,
    "ChatOpenAI, Responses": ALL,
    "AzureChatOpenAI": ALL,
    "ChatAnthropic": ALL[:2],
    "ChatGoogleGenerativeAI": ALL,
    "ChatBedrockConverse": ALL[:2],
    "ChatBedrock": ALL[:1],
    "ChatOllama": ALL,
    "ChatMistralAI": ALL,
}
RETRY = malformed(retry_policy={"backoff_seconds": 0})


class Rating(BaseModel):
    """A rating."""

    stars: int

    @field_validator("stars")
    @classmethod
    def at_most_five(cls, stars):
        if stars > 5:
            raise ValueError("five is the most")
        return stars


def answer(method, stars):
    data = {"stars": stars}
    return Reply(tool=("Rating", data)) if method == "function_calling" else Reply(json.dumps(data))


def governed(protocol):
    return Governor(protocol, store="memory://")


def failures(gov):
    return [(each.code, each.action) for each in gov.report("last").failures]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"), [(name, each) for name, listed in METHODS.items() for each in listed]
)
def test_an_answer_that_the_parser_rejects_is_retried(provider, drive, name, method):
    gov = governed(RETRY)
    model = gov.wrap(CLIENTS[name](provider).build())
    for include_raw in (False, True):
        provider.script(answer(method, 9), answer(method, 4))
        chain = model.with_structured_output(Rating, method=method, include_raw=include_raw)
        result = drive.invoke(chain, "Rate it, in JSON.")
        assert (result["parsed"] if include_raw else result) == Rating(stars=4)
        assert failures(gov) == [("LLM_RESPONSE_MALFORMED", "retry")]
    assert provider.rejections == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ALL)
@pytest.mark.parametrize(
    ("first", "second"),
    [("ChatOpenAI", "ChatAnthropic"), ("ChatAnthropic", "ChatOpenAI"), ("ChatOpenAI", "ChatOllama")],
)
@pytest.mark.filterwarnings("ignore:Unrecognized structured output method")
def test_a_model_of_another_provider_is_asked_for_the_same_format(provider, drive, method, first, second):
    gov = governed(malformed(fallback_action="use_model", target=CLIENTS[second].model))
    model, _ = (gov.wrap(CLIENTS[name](provider).build()) for name in (first, second))
    provider.script(answer(method, 9), answer(method, 4))
    assert drive.invoke(model.with_structured_output(Rating, method=method), "Rate it, in JSON.") == Rating(
        stars=4
    )
    assert provider.requests[1].body["model"] == CLIENTS[second].model
    assert b'"stars"' in provider.requests[1].raw


@pytest.mark.slow
@pytest.mark.parametrize("method", ALL)
def test_use_value_is_parsed_like_an_answer(provider, drive, method):
    model = governed(malformed(fallback_action="use_value", target={"stars": 0})).wrap(
        CLIENTS["ChatOpenAI"](provider).build()
    )
    provider.script(answer(method, 9))
    assert drive.invoke(model.with_structured_output(Rating, method=method), "JSON") == Rating(stars=0)


@pytest.mark.slow
@pytest.mark.parametrize("include_raw", [False, True])
@pytest.mark.filterwarnings("ignore:You are attempting")
def test_a_thinking_model_that_calls_no_tool_is_retried(provider, drive, include_raw):
    model = CLIENTS["ChatAnthropic"](provider).build(
        thinking={"type": "enabled", "budget_tokens": 1024}, max_tokens=2000
    )
    provider.script(Reply("Very good!"), answer("function_calling", 4))
    result = drive.invoke(
        governed(RETRY).wrap(model).with_structured_output(Rating, include_raw=include_raw), "Go."
    )
    assert (result["parsed"] if include_raw else result) == Rating(stars=4)


@pytest.mark.parametrize("bad", [call("Rating", stars="many"), call("Other"), "Very good!"])
@pytest.mark.parametrize("schema", [Rating, Rating.model_json_schema()], ids=["class", "dict"])
def test_a_wrong_or_missing_tool_call_is_retried(drive, bad, schema):
    model = governed(RETRY).wrap(ScriptedModel([bad, call("Rating", stars=4)]))
    assert dict(drive.invoke(model.with_structured_output(schema), "Go.")) == {"stars": 4}


@pytest.mark.parametrize("include_raw", [False, True])
def test_a_chain_that_was_built_first_is_covered_and_its_own_steps_run_once(drive, include_raw):
    results, model = [], ScriptedModel([call("Rating", stars=9), call("Rating", stars="4")])
    chain = (
        ChatPromptTemplate(["Go."])
        | model.with_structured_output(Rating, include_raw=include_raw)
        | results.append
    )
    drive.invoke(governed(RETRY).wrap(chain), {})
    assert [each["parsed"] if include_raw else each for each in results] == [Rating(stars=4)]


def test_a_protocol_that_does_not_name_the_code_only_records_it(drive):
    gov = governed({"task": "rate"})
    model = gov.wrap(ScriptedModel([call("Rating", stars=9)], repeat=True))
    with pytest.raises(ValidationError, match="five is the most"):
        drive.invoke(model.with_structured_output(Rating), "Go.")
    assert isinstance(
        drive.invoke(model.with_structured_output(Rating, include_raw=True), "Go.")["parsing_error"],
        ValidationError,
    )
    assert failures(gov) == [("LLM_RESPONSE_MALFORMED", "continue_with_log")]


def test_handlers_see_the_same_runs_as_without_governor(drive):
    class Names(BaseCallbackHandler):
        def __init__(self):
            self.seen = []

        def on_chain_start(self, serialized, inputs, *, name=None, **event):
            self.seen.append(name)

    def names_for(model):
        drive.invoke(model.with_structured_output(Rating), "Go.", {"callbacks": [names := Names()]})
        return names.seen

    model = ScriptedModel([call("Rating", stars=4)], repeat=True)
    assert names_for(governed(RETRY).wrap(governed(RETRY).wrap(model))) == names_for(model) != []
