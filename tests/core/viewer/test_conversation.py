"""The conversation that is read from a run's steps."""

from contextlib import closing

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from openai import OpenAI

from governor import Governor
from governor.export import without_content
from governor.testing import ScriptedModel, call
from governor.viewer.conversation import MAX_TEXT_LENGTH, conversation, first_request
from tests.core.viewer import runs

FULL = {"telemetry": {"capture": "full"}}
THREAD = {"configurable": {"thread_id": "1"}}


@tool
def read(length: int) -> str:
    """Gives a text of this length."""
    return "x" * length


def talk(protocol, script, questions=("Go on",), *, in_one_run=True, **options):
    with closing(Governor(protocol, store="memory://")) as gov:
        graph = create_agent(ScriptedModel(script), [runs.add, read], checkpointer=InMemorySaver(), **options)
        agent = gov.wrap(graph)
        for group in [questions] if in_one_run else [[each] for each in questions]:
            with gov.run():
                for question in group:
                    agent.invoke({"messages": [("user", question)]}, THREAD)
        return gov.report("last")


def lines(report):
    entries = conversation(report)["entries"]
    return [(each["speaker"], *(part["text"] for part in each["parts"])) for each in entries]


def notes(report):
    return " ".join(conversation(report)["notes"])


@pytest.mark.parametrize("protocol", [{}, FULL])
def test_each_message_is_listed_once_even_if_the_user_repeats_it(protocol):
    report = talk(protocol, [call("add", a=1, b=2), "3", "Still 3"], ["Yes", "Yes"], system_prompt="Add.")
    assert lines(report) == [
        ("System", "Add."),
        ("User", "Yes"),
        ("Assistant", "add"),
        ("add", '{"a":1,"b":2}', "3"),
        ("Assistant", "3"),
        ("User", "Yes"),
        ("Assistant", "Still 3"),
    ]
    assert notes(report) == ""


def test_earlier_turns_of_the_thread_come_first():
    report = talk(FULL, [call("add", a=1, b=2), "3", "No"], ["Add", "More?"], in_one_run=False)
    assert [line[0] for line in lines(report)] == [
        "User",
        "Assistant",
        "Tool",
        "Assistant",
        "User",
        "Assistant",
    ]


def test_a_prompt_that_changes_adds_only_its_system_message():
    numbered = dynamic_prompt(lambda request: f"{len(request.messages)} so far")
    report = talk(FULL, [call("add", a=1, b=2), "3"], middleware=[numbered])
    assert [line for line in lines(report) if line[0] in ("System", "User")] == [
        ("System", "1 so far"),
        ("User", "Go on"),
        ("System", "3 so far"),
    ]


def test_a_retry_does_not_repeat_the_prompt():
    retry = {"code": "NETWORK_ERROR", "retry_policy": {"backoff_seconds": 0}}
    report = talk({"llm": {"on_failure": [retry]}}, [ConnectionResetError("reset"), "Hello"])
    assert lines(report) == [("User", "Go on"), ("Assistant",), ("Assistant", "Hello")]
    assert conversation(report)["entries"][1]["failures"][0][0] == "NETWORK_ERROR"


def test_previews_say_where_they_end_and_still_show_the_question():
    report = talk({}, [call("read", length=900), "y" * 900], system_prompt="Be kind. " * 100)
    assert [line[0] for line in lines(report)] == ["Message", "User", "Assistant", "read", "Assistant"]
    cut = [each["speaker"] for each in conversation(report)["entries"] if each["parts"][-1]["remark"]]
    assert cut == ["Message", "read", "Assistant"]
    assert "4 of 6 inputs and outputs were cut at 240 characters by `capture: preview`" in notes(report)


def test_an_earlier_question_is_not_taken_for_the_request_when_the_preview_ends_before_it():
    script, questions = ["y" * 900, "No"], ["First", "Second"]
    assert first_request(talk(FULL, script, questions, in_one_run=False)) == "Second"
    assert first_request(talk({}, script, questions, in_one_run=False)) is None
    assert first_request(talk({}, script, ["First"], system_prompt="Be kind. " * 100)) == "First"


def test_without_content_the_calls_are_listed_with_their_sizes():
    script = [call("add", a=1, b=2), "Three"]
    for report in talk({"telemetry": {"capture": "none"}}, script), without_content(talk(FULL, script)):
        assert lines(report) == [("Assistant", ""), ("add", "", ""), ("Assistant", "")]
        assert conversation(report)["entries"][1]["parts"][0]["remark"] == "Not recorded: 13 bytes."
        assert "6 of 6 inputs and outputs have only a hash" in notes(report)


def test_a_long_text_and_a_secret_are_marked():
    report = talk(FULL, [call("read", length=MAX_TEXT_LENGTH + 5), "Done"], ["My password: plum"])
    assert conversation(report)["entries"][2]["parts"][1]["remark"] == "And 5 more characters."
    assert "plum" not in str(lines(report)) and "Secrets were replaced" in notes(report)


def test_requests_made_with_an_sdk_are_read_in_its_format(openai_server):
    client = OpenAI(base_url=openai_server([call("add", a=1, b=2), "Three"]).url, api_key="none")
    messages = [{"role": "developer", "content": "Add."}, {"role": "user", "content": "1 and 2"}]
    with closing(Governor(FULL, store="memory://")) as gov, closing(client):
        with gov.run():
            reply = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "3"}
            client.chat.completions.create(model="gpt-4o", messages=[*messages, reply, result])
        assert lines(gov.report("last")) == [
            ("System", "Add."),
            ("User", "1 and 2"),
            ("Assistant", "add"),
            ("Tool", "3"),
            ("Assistant", "Three"),
        ]
