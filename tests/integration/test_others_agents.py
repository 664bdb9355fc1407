"""Agents that other libraries build are equal to bare when no rule fires, and are stopped by a budget."""

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver

from governor import RunStopped
from governor_langchain.testing import call
from tests.adapters.langchain.parts import (
    GENEROUS,
    THREAD,
    add,
    assert_valid,
    comparable,
    governor,
    model_calls,
    only_run,
    question,
    scripted,
    steps,
)
from tests.integration.needs import need

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*cannot be applied")


def deep():
    need("deepagents")
    from deepagents import create_deep_agent

    model = scripted(
        [
            call("write_file", file_path="/plan.txt", content="Add them."),
            call("task", description="Add 1 and 2.", subagent_type="general-purpose"),
            call("add", a=1, b=2),
            "It is 3.",
            "The answer is 3.",
        ]
    )
    return create_deep_agent(model, [add], checkpointer=InMemorySaver()), model


def supervisor():
    need("langgraph_supervisor")
    from langgraph_supervisor import create_supervisor

    model = scripted([call("transfer_to_adder"), call("add", a=1, b=2), "It is 3.", "The answer is 3."])
    builder = create_supervisor([create_agent(model, [add], name="adder")], model=model)
    return builder.compile(checkpointer=InMemorySaver()), model


every_library = pytest.mark.parametrize("build", [deep, supervisor])


@every_library
def test_equal_to_bare(build, drive):
    def seen(wrap):
        agent, model = build()
        agent = wrap(agent)
        chunks = drive.stream(
            agent, question(), THREAD, stream_mode=["values", "updates", "messages"], subgraphs=True
        )
        drawing = agent.get_graph(xray=True).draw_mermaid()
        return comparable([model.requests, chunks, list(agent.get_state_history(THREAD)), drawing])

    gov, expected = governor(GENEROUS), seen(lambda agent: agent)
    assert seen(gov.wrap) == expected
    report = only_run(gov)
    assert (report.status, report.failures) == ("completed", ())
    assert len(steps(report, "model")) == len(expected[0])
    assert [step.name for step in steps(report, "tool")].count("add") == 1


@every_library
@pytest.mark.parametrize("action", ["stop_and_report", "finish"])
def test_a_budget_stops_it_inside_a_subagent(build, action, drive):
    (agent, model), allowed = build(), 3 if build is deep else 2
    gov = governor(model_calls(allowed, action))
    agent = gov.wrap(agent)
    if action == "finish":
        assert "max_calls" in drive.invoke(agent, question(), THREAD)["messages"][-1].text
    else:
        with pytest.raises(RunStopped, match="BUDGET_EXCEEDED_LLM"):
            drive.invoke(agent, question(), THREAD)
    assert (len(model.requests), only_run(gov).status) == (allowed, "stopped")
    assert_valid(agent.get_state(THREAD).values["messages"])
    history = drive.invoke(agent, question("again"), THREAD)["messages"]
    assert_valid(history)
    assert history[-1].text == "It is 3."
