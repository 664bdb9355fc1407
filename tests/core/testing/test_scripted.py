import asyncio
import copy
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import add

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, message_chunk_to_message
from langchain_core.tools import tool
from pydantic import BaseModel

from governor.errors import GovernorError
from governor_langchain.testing import ScriptedModel, call

ASK = {"messages": [HumanMessage("Go.", id="ask")]}


@tool
def greet(name: str) -> str:
    """Greets someone."""
    return f"Hello, {name}."


def test_it_drives_an_agent_and_keeps_the_requests(drive):
    model = ScriptedModel(
        [
            call("greet", name="A"),
            [call("greet", name="B"), call("greet", name="C")],
            lambda seen: seen[-1].text,
        ]
    )
    messages = drive.invoke(create_agent(model, [greet]), ASK)["messages"]
    assert [m.text for m in messages if m.type == "tool"] == ["Hello, A.", "Hello, B.", "Hello, C."]
    assert messages[-1].text == "Hello, C."
    assert [len(request.messages) for request in model.requests] == [1, 3, 6]
    assert model.requests[0].kwargs["tools"][0]["function"]["name"] == "greet"


def test_equal_scripts_give_equal_messages_and_ids_do_not_repeat(drive):
    def play(reply):
        model = ScriptedModel([reply], repeat=True)
        return [drive.invoke(model, "Go.") for _ in range(2)]

    first = play(call("greet", name="A"))
    assert first == play(call("greet", name="A"))
    both = first + play(call("greet", name="B"))
    assert len({m.id for m in both}) == len({m.tool_calls[0]["id"] for m in both}) == 4


@pytest.mark.parametrize(
    "reply",
    [
        " Three  short words\n",
        [call("greet", name="Zoë"), call("greet")],
        AIMessage("Both.", tool_calls=[{"name": "greet", "args": {}, "id": "mine"}]),
    ],
)
def test_the_chunks_add_up_to_the_unstreamed_reply(drive, reply):
    chunks = drive.stream(ScriptedModel([reply]), "Go.")
    assert len(chunks) > 3
    assert message_chunk_to_message(reduce(add, chunks)) == drive.invoke(ScriptedModel([reply]), "Go.")


def test_an_exception_is_raised_and_the_script_goes_on(drive):
    model = ScriptedModel([TimeoutError("slow"), "Fine."])
    with pytest.raises(TimeoutError, match="slow"):
        drive.invoke(model, "Go.")
    assert drive.invoke(model, "Go.").text == "Fine."


def test_running_out_and_a_wrong_reply_name_the_fix(drive):
    model = ScriptedModel([lambda messages: None])
    with pytest.raises(GovernorError, match="cannot reply with None"):
        drive.invoke(model, "Go.")
    with pytest.raises(GovernorError, match="repeat=True"):
        drive.invoke(model, "Go.")


def test_one_function_answers_every_request(drive):
    model = ScriptedModel(lambda messages: messages[-1].text.upper())
    assert [m.text for m in drive.batch(model, ["a", "b", "c"])] == ["A", "B", "C"]


async def test_an_async_function_is_awaited():
    model = ScriptedModel(lambda messages: asyncio.sleep(0, "Late."))
    assert (await model.ainvoke("Go.")).text == "Late."


def test_usage_is_counted_in_bytes_unless_the_reply_has_its_own():
    own = {"input_tokens": 7, "output_tokens": 900, "total_tokens": 907}
    model = ScriptedModel(["x" * 40, AIMessage("x", usage_metadata=own)])
    assert model.invoke("é" * 199).usage_metadata == {
        "input_tokens": 100,
        "output_tokens": 10,
        "total_tokens": 110,
    }
    assert model.invoke("Go.").usage_metadata == own


def test_max_tokens_cuts_the_reply_and_the_keyword_beats_the_field(drive):
    model = ScriptedModel(["x" * 40], max_tokens=3, repeat=True)
    cut, whole = drive.invoke(model, "Go."), drive.invoke(model, "Go.", max_tokens=10)
    assert (cut.text, cut.usage_metadata["output_tokens"]) == ("x" * 12, 3)
    assert [m.response_metadata["finish_reason"] for m in (cut, whole)] == ["length", "stop"]


def test_copies_and_threads_share_one_script():
    model = ScriptedModel([str(n) for n in range(60)])
    copies = [model, model.model_copy(update={"max_tokens": 5}), copy.deepcopy(model)] * 20
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda each: int(each.invoke("Go.").text), copies)) == list(range(60))
    assert len(model.requests) == 60


def test_structured_output_works():
    class Person(BaseModel):
        name: str

    model = ScriptedModel([call("Person", name="A")])
    assert model.with_structured_output(Person).invoke("Go.") == Person(name="A")
