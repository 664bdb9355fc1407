import operator
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from governor import Governor, GovernorError, RunStopped
from governor.testing import ScriptedModel, call
from tests.core.replay.parts import ASK, FULL, THREAD, adding_model
from tests.support.openai_server import Reply

FREE = {"scripted": {"input": 0, "output": 0}}


class Quote(BaseModel):
    price: float


class State(TypedDict, total=False):
    region: str
    rows: list
    price: float
    notes: list
    answer: str
    log: Annotated[list, operator.add]


@pytest.fixture
def pipeline(sales, effects):
    """A graph whose own code calls a tool, a retriever and a model, none of them wrapped."""
    model = ScriptedModel(lambda messages: f"Seen: {messages[-1].content}", max_tokens=50)

    @tool
    def quote() -> Quote:
        """The price."""
        effects.append("quote")
        return Quote(price=2.0)

    class Notes(BaseRetriever):
        def _get_relevant_documents(self, query):
            effects.append("notes")
            return [Document("net of tax", metadata={"page": 1})]

    def fetch(state):
        try:
            rows = sales.invoke(state["region"])
        except ConnectionError as error:
            return {"rows": [], "log": [str(error)]}
        return {"rows": rows, "price": quote.invoke({}).price, "notes": Notes().invoke("sales")}

    def total(state):
        return {"log": [sum(state["rows"]) * state.get("price", 0)]}

    def write(state):
        return {"answer": "".join(chunk.text for chunk in model.stream(str(state["log"])))}

    def build(decorate=lambda node: node):
        nodes = [(node.__name__, decorate(node)) for node in (fetch, total, write)]
        return StateGraph(State).add_sequence(nodes).add_edge(START, "fetch").compile()

    build.model = model
    return build


@pytest.mark.parametrize("way", ["wrap", "middleware"])
def test_an_unchanged_replay_gives_the_same_state_and_calls_nothing(drive, way, store_url, sales, effects):
    gov, model = Governor(FULL, store=store_url), adding_model()
    if way == "wrap":
        agent = gov.wrap(create_agent(model, [sales]))
    else:
        agent = create_agent(model, [sales], middleware=[gov.middleware()])
    original = drive.invoke(agent, ASK)

    replay = gov.replay("last", agent)

    assert replay.output == original
    assert replay.output["messages"][1].id == original["messages"][1].id
    assert (replay.changes, replay.stopped, replay.error, replay.live) == ((), None, None, ())
    assert (len(model.requests), effects, len(gov.runs())) == (2, ["north"], 1)


def test_a_providers_replies_are_replayed_whole_and_a_retried_call_once(drive, openai_server, sales):
    busy = Reply(status=429, headers={"retry-after-ms": "1"})
    server, gov = (
        openai_server([busy, call("sales", region="north"), "Six."]),
        Governor(FULL, store="memory://"),
    )
    agent = gov.wrap(create_agent(server.model(), [sales]))
    original = drive.invoke(agent, ASK)

    replay = gov.replay("last", agent)

    assert (replay.output, replay.changes, len(server.requests)) == (original, (), 3)


@pytest.mark.parametrize("way", ["wrap", "node"])
@pytest.mark.parametrize("region", ["north", "down"])
def test_calls_and_errors_in_a_users_own_code_are_replayed(drive, way, region, pipeline, effects):
    gov = Governor(FULL, store="memory://")
    graph = gov.wrap(pipeline()) if way == "wrap" else pipeline(gov.node)
    original, invoke = drive.invoke(graph, {"region": region}), BaseChatModel.invoke
    made = list(effects)

    replay = gov.replay("last", graph)

    assert (replay.stopped, replay.error, replay.output, replay.changes) == (None, None, original, ())
    assert (effects, len(pipeline.model.requests)) == (made, 1)
    assert BaseChatModel.invoke is invoke


def test_a_changed_result_shows_downstream_and_stops_where_the_recording_ends(drive, pipeline):
    gov = Governor(FULL, store="memory://")
    graph = gov.wrap(pipeline())
    drive.invoke(graph, {"region": "north"})

    replay = gov.replay("last", graph, set={"sales#1": [10, 20]})

    changes = {each.step.id: (each.recorded.output, each.step.output) for each in replay.changes}
    assert list(changes) == ["fetch#1", "sales#1", "total#1"]
    assert changes["total#1"] == ('{"log":[12.0]}', '{"log":[60.0]}')
    assert "cannot answer scripted#1" in replay.stopped
    assert (replay.output, len(pipeline.model.requests)) == (None, 1)


@pytest.mark.parametrize("change", [{"sales": [10, 20]}, {"total#1": {"log": [60.0]}}])
def test_live_makes_only_the_calls_that_were_not_recorded(drive, pipeline, effects, change):
    gov = Governor(FULL, store="memory://")
    graph = gov.wrap(pipeline())
    drive.invoke(graph, {"region": "north"})

    replay = gov.replay("last", graph, set=change, live=True)

    assert (replay.output["answer"], replay.live) == ("Seen: [60.0]", ("scripted#1",))
    assert effects == ["north", "quote", "notes"]


def test_a_later_turn_starts_from_its_threads_past_and_leaves_the_thread_alone(drive, sales):
    gov = Governor(FULL, store="memory://")
    agent = gov.wrap(create_agent(adding_model(), [sales], checkpointer=InMemorySaver()))
    drive.invoke(agent, ASK, THREAD)
    second = drive.invoke(agent, {"messages": [("user", "Once more.")]}, THREAD)
    checkpoints = len(list(agent.get_state_history(THREAD)))

    assert gov.replay("last", agent).output == second
    assert len(list(agent.get_state_history(THREAD))) == checkpoints


def test_approvals_and_answers_to_interrupts_are_not_asked_for_again(drive, sales, effects):
    gov = Governor({**FULL, "tools": {"sales": {"constraints": {"approval": True}}}}, store="memory://")
    sales = gov.wrap(sales)

    def fetch(state):
        return {"rows": sales.invoke({"region": "north"}), "answer": interrupt("Publish?")}

    graph = gov.wrap(StateGraph(State).add_node(fetch).add_edge(START, "fetch").compile(InMemorySaver()))
    drive.invoke(graph, {}, THREAD)
    drive.invoke(graph, Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    original = drive.invoke(graph, Command(resume="yes"), THREAD)

    assert gov.replay("last", graph).output == original == {"rows": [1, 2, 3], "answer": "yes", "log": []}
    assert effects == ["north"]


def test_a_replay_is_stopped_where_the_run_was_and_charges_no_shared_cap(drive, sales):
    budget = {"allocations": {"llm": {"max_calls": 1}, "tool": {"sales": {"cost_per_call": 1}}}}
    gov = Governor(
        {**FULL, "budget": {**budget, "shared": [{"total": 1.5}], "prices": FREE}}, store="memory://"
    )
    agent = gov.wrap(create_agent(adding_model(), [sales]))
    with pytest.raises(RunStopped) as stopped:
        drive.invoke(agent, ASK)

    replay = gov.replay("last", agent)

    assert (replay.error, replay.stopped, replay.changes) == (f"RunStopped: {stopped.value}", None, ())


def test_secrets_stay_out_of_the_recording_and_the_replay_says_so(drive, tmp_path):
    @tool
    def sales(region: str) -> dict:
        """Logs in."""
        return {"total": 6, "token": "hunter2hunter2"}

    gov = Governor(FULL, store="sqlite:///runs.db")
    agent = gov.wrap(create_agent(ScriptedModel([call("sales", region="north"), "Six."]), [sales]))
    drive.invoke(agent, ASK)

    replay = gov.replay("last", agent)

    assert (replay.output["messages"][-1].content, replay.redacted) == ("Six.", True)
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.glob("runs.db*"))


def test_an_application_that_was_not_wrapped_is_told_so():
    gov, agent = Governor(FULL, store="memory://"), create_agent(ScriptedModel(["Six."]), [])
    gov.wrap(agent).invoke(ASK)

    assert gov.replay("last", agent).stopped.endswith("Give the application that gov.wrap returned")


def test_a_call_that_no_governor_saw_is_not_made(pipeline, effects):
    gov = Governor(FULL, store="memory://")
    graph = pipeline(lambda node: node if node.__name__ == "fetch" else gov.node(node))
    graph.invoke({"region": "north"})

    replay = gov.replay("last", graph)

    assert "sales is called outside any governed step" in replay.stopped
    assert effects.count("north") == 1


@pytest.mark.parametrize(
    ("protocol", "change", "hint"),
    [({}, {}, "capture: full"), (FULL, {"sails": 1}, "sales#1"), (FULL, {"scripted": "x"}, "scripted#2")],
)
def test_what_cannot_be_replayed_names_the_fix(sales, protocol, change, hint):
    gov = Governor(protocol, store="memory://")
    agent = gov.wrap(create_agent(adding_model(), [sales]))
    agent.invoke(ASK)

    with pytest.raises(GovernorError, match=hint):
        gov.replay("last", agent, set=change)
