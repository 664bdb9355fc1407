import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import add

import openai
import pytest
from langchain_core.runnables import RunnableLambda

from governor_langchain.testing import call
from tests.support.openai_server import Reply


def test_text_and_tool_calls_read_the_same_streamed_or_not(drive, openai_server):
    calls = [call("find", q="é") | {"id": "a"}, {"name": "find", "args": "not json", "id": "b"}]
    server = openai_server(lambda body: Reply("Looking it up.", calls))
    model = server.model(stream_usage=True)
    whole, streamed = drive.invoke(model, "Go."), reduce(add, drive.stream(model, "Go."))
    for message in (whole, streamed):
        assert message.text == "Looking it up."
        assert [each["args"] for each in message.tool_calls] == [{"q": "é"}]
        assert [each["args"] for each in message.invalid_tool_calls] == ["not json"]
        assert message.response_metadata["model_name"] == "gpt-4o-2024-08-06"
        assert message.usage_metadata["total_tokens"] * 2 == server.billed.total


@pytest.mark.parametrize(("asked", "offered"), [(False, True), (True, False)])
def test_a_stream_has_usage_only_if_asked_and_offered(drive, openai_server, asked, offered):
    server = openai_server(["Done."], stream_usage=offered)
    assert reduce(add, drive.stream(server.model(stream_usage=asked), "Go.")).usage_metadata is None
    assert server.billed.output == 2


def test_it_obeys_max_tokens_and_counts_the_prompt(drive, openai_server):
    server = openai_server(["x" * 100])
    message = drive.invoke(server.model(), "y" * 4000, max_tokens=5)
    assert (message.text, message.response_metadata["finish_reason"]) == ("x" * 20, "length")
    assert server.billed.output == 5
    assert 1000 < server.billed.input < 1020


def test_an_error_is_not_billed_and_running_out_is_one(drive, openai_server):
    server = openai_server([Reply(status=429, headers={"retry-after-ms": 1})])
    with pytest.raises(openai.BadRequestError, match="no reply for request 2"):
        drive.invoke(server.model(), "Go.")
    assert server.billed.calls == 0


def test_a_reply_that_waits_does_not_hold_up_others(openai_server):
    arrived, release = threading.Event(), threading.Event()
    model = openai_server([lambda body: arrived.set() or Reply("First.", wait=release), "Second."]).model()
    with ThreadPoolExecutor() as pool:
        first = pool.submit(model.invoke, "Go.")
        arrived.wait()
        second, waiting = model.invoke("Go."), not first.done()
        release.set()
    assert (waiting, first.result().text, second.text) == (True, "First.", "Second.")


def test_drive_sees_the_callers_current_context(drive):
    variable = contextvars.ContextVar("variable")
    for value in (1, 2):
        variable.set(value)
        assert drive.invoke(RunnableLambda(lambda _: variable.get()), None) == value
