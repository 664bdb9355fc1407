"""A command's messages are handled alike as objects, dicts or tuples, in a list or not."""

import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.types import Command, interrupt

from governor import Governor
from governor.testing import ScriptedModel, call
from governor_langchain.messages import answer_superseded_calls

THREAD = {"configurable": {"thread_id": "t"}}
HELLO = {"messages": [("user", "Hello")]}
TEXT = '{"ticket": "T-731"}'


def as_object(id, **fields):
    return ToolMessage(TEXT, tool_call_id=id, **fields)


def as_dict(id, **fields):
    return {"role": "tool", "content": TEXT, "tool_call_id": id, **fields}


UPDATES = {
    "objects": lambda past, *a, **k: {"messages": [*past, as_object(*a, **k)]},
    "dicts": lambda past, *a, **k: {"messages": [*past, as_dict(*a, **k)]},
    "dict and tuple": lambda past, *a, **k: {"messages": [*past, as_dict(*a, **k), ("user", "Go on")]},
    "one dict": lambda past, *a, **k: {"messages": as_dict(*a, **k)},
    "pairs": lambda past, *a, **k: (("messages", [*past, as_dict(*a, **k)]),),
    "one object in a pair": lambda past, *a, **k: (("messages", as_object(*a, **k)),),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*matches nothing")


@pytest.fixture(params=UPDATES)
def update(request):
    return UPDATES[request.param]


@tool
def lookup() -> str:
    """Looks the customer up."""
    return "Ada"


@tool
def close(ticket: str) -> str:
    """Closes a ticket."""
    return "closed"


def handoff_tool(update, ran=None, **fields):
    @tool
    def transfer(state: Annotated[dict, InjectedState], id: Annotated[str, InjectedToolCallId]) -> Command:
        """Hands over to billing."""
        (ran if ran is not None else []).append(id)
        return Command(goto="billing", graph=Command.PARENT, update=update(state["messages"], id, **fields))

    return transfer


def team(update, **fields):
    front = create_agent(
        ScriptedModel([call("lookup"), call("transfer"), "Failed."]), [lookup, handoff_tool(update, **fields)]
    )
    billing = create_agent(ScriptedModel([call("close", ticket="T-731"), "Done."]), [close])
    graph = StateGraph(MessagesState).add_node("front", front, destinations=("billing",))
    return graph.add_node("billing", billing).add_edge(START, "front").compile()


def run(drive, update, tools, **fields):
    gov = Governor({"tools": tools, "telemetry": {"capture": "full"}}, store="memory://")
    messages = drive.invoke(gov.wrap(team(update, **fields)), HELLO)["messages"]
    return gov, gov.report("last"), [(each.type, each.text) for each in messages]


def test_its_result_is_its_own_message_and_the_history_is_as_bare(drive, update):
    rules = {"spec": {"output": {"type": "object", "required": ["ticket"]}}, "sets": {"t": "result.ticket"}}
    limits = {"requires": "args.ticket == vars.t", "grounded": {"ticket": ["transfer"]}}
    _, report, history = run(drive, update, {"transfer": rules, "close": {"constraints": limits}})
    assert not report.failures
    assert history == [(each.type, each.text) for each in team(update).invoke(HELLO)["messages"]]
    assert history[-1] == ("ai", "Done.")


def test_a_contract_rejects_it(drive, update):
    _, report, history = run(drive, update, {"transfer": {"spec": {"output": {"required": ["agent"]}}}})
    assert ([each.code for each in report.failures], history[-1]) == (["OUTPUT_INVALID"], ("ai", "Failed."))


def test_its_error_status_is_seen(drive, update):
    _, report, _ = run(drive, update, {}, status="error")
    assert [(each.step, each.code) for each in report.failures] == [("transfer#1", "EXECUTION_ERROR")]


def test_it_taints_what_follows(drive, update):
    tools = {"transfer": {"untrusted": True}, "close": {"constraints": {"requires": "!tainted"}}}
    [failure] = run(drive, update, tools)[1].failures
    assert (failure.step, "transfer#1" in failure.message) == ("close#1", True)


@pytest.mark.parametrize("form", ["dicts", "pairs"])
def test_its_steps_have_the_same_edges_and_outputs(drive, form):
    def steps(update):
        return [
            (each.id, each.upstream, each.output_hash)
            for each in run(drive, update, {}, name="transfer")[1].steps
        ]

    assert steps(UPDATES[form]) == steps(UPDATES["objects"])


def test_it_is_replayed(update, drive):
    gov, report, _ = run(drive, update, {})
    assert [step.id for step in gov.replay(report.id, gov.wrap(team(update))).steps] == [
        step.id for step in report.steps
    ]


class Unconverted(TypedDict):
    messages: Annotated[list, operator.add]


@pytest.mark.parametrize(
    "result",
    [
        lambda id: Command(update={"messages": [as_dict(id), ("user", "Go on")]}),
        lambda id: Command(update=(("messages", [as_dict(id)]),)),
        lambda id: [as_object(id, name="transfer"), Command(update={"messages": [("user", "Go on")]})],
    ],
    ids=["dict and tuple", "pairs", "several commands"],
)
def test_it_is_kept_as_written_for_a_resume(drive, result):
    ran = []

    @tool
    def transfer(id: Annotated[str, InjectedToolCallId]):
        """Hands over."""
        ran.append(id)
        return result(id)

    @tool
    def confirm() -> str:
        """Asks a person."""
        return interrupt("Sure?")

    def history(wrap):
        graph = (
            StateGraph(Unconverted).add_node("tools", ToolNode([transfer, confirm])).add_edge(START, "tools")
        )
        graph = wrap(graph.compile(checkpointer=InMemorySaver()))
        calls = [{"name": name, "args": {}, "id": name} for name in ("transfer", "confirm")]
        drive.invoke(graph, {"messages": [AIMessage("", tool_calls=calls)]}, THREAD)
        return drive.invoke(graph, Command(resume="yes"), THREAD)["messages"]

    gov = Governor({}, store="memory://")
    governed = history(gov.wrap)
    assert (ran, gov.report("last").failures) == (["transfer"], ())
    assert governed == history(lambda graph: graph)


def test_a_call_beside_it_that_new_input_replaced_is_answered():
    calls = [{"name": name, "args": {}, "id": name} for name in ("transfer", "refund")]
    history = [AIMessage("", tool_calls=calls), as_dict("transfer"), ("user", "Never mind")]
    *before, answer, last = answer_superseded_calls(history)
    assert ([*before, last], answer.tool_call_id) == (history, "refund")
    results = [{"type": "tool_result", "tool_use_id": each["id"], "content": "ok"} for each in calls]
    for answered in ({"role": "user", "content": results}, HumanMessage(results)):
        assert answer_superseded_calls([history[0], answered]) == [history[0], answered]
