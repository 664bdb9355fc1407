"""Where no rule fires, wrapped chains, models, tools and executors cannot be told from the bare ones."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.tools import Tool, ToolException, tool
from langgraph.types import Command

from governor_langchain.testing import call
from tests.adapters.langchain.graphs import Total, answer
from tests.adapters.langchain.parts import GENEROUS, add, calling, comparable, executor, governor, scripted

PROMPT = ChatPromptTemplate([("user", "{x}")])
X = {"x": "hi"}


def model():
    return scripted(lambda messages: "three short words")


def chain():
    return PROMPT | model() | StrOutputParser()


def shout(chunks):
    return chunks.upper()


def total():
    return scripted(lambda messages: call("Total", total=3))


def called(name, **args):
    return call(name, **args) | {"id": "call_1"}


@tool(response_format="content_and_artifact")
def page(url: str):
    """Fetch a page."""
    return "a page", {"bytes": b"\x00\xff"}


@tool
def leave() -> Command:
    """Go elsewhere."""
    return Command(goto="elsewhere", update={"n": 1})


def refuse(text):
    raise ToolException("not today")


# Each takes the function that wraps, and gives a Runnable with its input.
CASES = {
    "lambda": lambda wrap: (wrap(RunnableLambda(shout)), "hi"),
    "prompt": lambda wrap: (wrap(PROMPT), X),
    "chain": lambda wrap: (wrap(chain()), X),
    "chain_first_in_a_pipe": lambda wrap: (wrap(chain()) | StrOutputParser(), X),
    "chain_last_in_a_pipe": lambda wrap: ((lambda x: {"x": x}) | wrap(chain()), "hi"),
    "assign": lambda wrap: (wrap(RunnablePassthrough.assign(y=chain())), X),
    "retry": lambda wrap: (wrap(chain().with_retry()), X),
    "configured_chain": lambda wrap: (wrap(chain().with_config(tags=["a"])).with_config(run_name="b"), X),
    "fallbacks": lambda wrap: (wrap(scripted([ValueError("down")]).with_fallbacks([model()])), "hi"),
    "fallbacks_then_tools": lambda wrap: (wrap(total().with_fallbacks([model()])).bind_tools([Total]), "hi"),
    "model": lambda wrap: (wrap(model()), [("system", "Be brief."), {"role": "user", "content": "hi"}]),
    "model_that_cannot_stream": lambda wrap: (wrap(scripted(["ok"], disable_streaming=True)), "hi"),
    "model_in_a_pipe": lambda wrap: (PROMPT | wrap(model()) | StrOutputParser(), X),
    "model_then_tools": lambda wrap: (wrap(total()).bind_tools([Total], tool_choice="any"), "hi"),
    "model_with_tools": lambda wrap: (wrap(total().bind_tools([Total])), "hi"),
    "model_then_structure": lambda wrap: (wrap(total()).with_structured_output(Total), "hi"),
    "model_with_structure": lambda wrap: (wrap(total().with_structured_output(Total)), "hi"),
    "tool": lambda wrap: (wrap(add), {"a": 1, "b": "2"}),
    "tool_call": lambda wrap: (wrap(add), called("add", a=1, b=2)),
    "tool_of_text": lambda wrap: (wrap(Tool("shout", shout, "Shout.")), "hi"),
    "tool_with_artifact": lambda wrap: (wrap(page), called("page", url="u")),
    "tool_with_command": lambda wrap: (wrap(leave), called("leave")),
    "tool_in_a_list": lambda wrap: (wrap([add, answer])[1], called("answer", text="3")),
    "tool_in_a_pipe": lambda wrap: ((lambda n: {"a": n, "b": n}) | wrap(add) | str, 1),
    "executor": lambda wrap: (
        wrap(executor(calling(), [add], return_intermediate_steps=True)),
        {"input": "hi"},
    ),
    "executor_returning_directly": lambda wrap: (
        wrap(executor(calling(call("answer", text="3")), [answer])),
        {"input": "hi"},
    ),
}


def cases(but="none"):
    return pytest.mark.parametrize(
        "case", [pytest.param(CASES[n], id=n) for n in CASES if not n.startswith(but)]
    )


def assert_transparent(case, watch, runs=1):
    expected = comparable(watch(*case(lambda thing: thing)))
    for gov in (governor(), governor(GENEROUS)):
        assert comparable(watch(*case(gov.wrap))) == expected
        assert [report.status for report in gov.runs()] == ["completed"] * runs


@cases()
def test_results(case, drive):
    assert_transparent(case, drive.invoke)


@cases()
def test_chunks(case, drive):
    assert_transparent(case, drive.stream)


@cases()
def test_batches(case, drive):
    def watch(runnable, input):
        return drive.batch(runnable, [input] * 2, {"max_concurrency": 1})

    assert_transparent(case, watch, runs=2)


@cases(but="chain_")  # A bare chain melts into the pipe that holds it; a wrapped one has events of its own.
@pytest.mark.parametrize("drive", ["async"], indirect=True)
def test_events(case, drive):
    async def events(runnable, input):
        return sorted([comparable(each) async for each in runnable.astream_events(input)], key=repr)

    assert_transparent(case, lambda *args: drive.run(events(*args)))


@cases()
def test_drawing_and_schemas(case):
    def watch(runnable, input):
        return (
            sorted(runnable.get_graph().draw_mermaid().splitlines()),
            runnable.get_name(),
            runnable.get_input_jsonschema(),
        )

    assert_transparent(case, watch, runs=0)


def test_generate(drive):
    def watch(model, prompts):
        return drive.run(model.agenerate(prompts)) if drive.is_async else model.generate(prompts)

    echo = scripted(lambda messages: AIMessage(messages[0].text, id="reply"))
    assert_transparent(lambda wrap: (wrap(echo), [[HumanMessage("a")], [HumanMessage("b")]]), watch)
