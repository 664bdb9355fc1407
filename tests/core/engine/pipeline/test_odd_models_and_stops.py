import asyncio
import time

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel, FakeListChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import StructuredTool

from governor import Governor, GovernorError, RunStopped
from governor.testing import ScriptedModel, call

ASK = {"messages": [("user", "Go.")]}


def governor(**protocol):
    return Governor(protocol, store="memory://")


def agent_with(function, coroutine=None):
    tool = StructuredTool.from_function(function, coroutine, name="work", description="Works.")
    return create_agent(ScriptedModel([call("work", query="x"), "Done."]), [tool])


@pytest.mark.filterwarnings("ignore:.*reported no usage")
def test_a_model_that_keeps_its_place_in_a_field_moves_on_under_a_budget(drive):
    class Counting(FakeListChatModel):
        stream_usage: bool | None = None

    model = governor(budget={"max_tokens": 100_000}).wrap(Counting(responses=["a", "b", "c"]))
    assert [drive.invoke(model, "q").content for _ in range(3)] == ["a", "b", "c"]


def test_a_model_that_takes_no_keywords_is_held_but_not_clamped(drive):
    class Plain(BaseChatModel):
        _llm_type = "plain"

        def _generate(self, messages, stop=None, run_manager=None):
            return ChatResult(generations=[ChatGeneration(message=AIMessage("ok"))])

    with pytest.warns(UserWarning) as warned:
        assert drive.invoke(governor(budget={"max_tokens": 100_000}).wrap(Plain()), "q").content == "ok"
    text = " ".join(str(each.message) for each in warned)
    assert "cannot be clamped" in text
    assert "stream_usage=True" in text


def test_an_unnamed_exception_that_leads_to_a_final_state_finishes_the_run(drive):
    def work(query: str):
        raise ConnectionError

    states = {"transitions": [{"on": "NETWORK_ERROR", "to": "OVER"}], "states": {"OVER": {"final": True}}}
    gov = governor(failure_states=states)
    messages = drive.invoke(gov.wrap(agent_with(work)), ASK)["messages"]

    assert [each.type for each in messages] == ["human", "ai", "tool", "ai"]
    assert gov.report("last").status == "completed"


def test_a_deadline_names_the_call_that_it_cut_and_stops_the_run_at_once(drive):
    async def awork(query: str):
        await asyncio.sleep(5)

    gov = governor(execution={"timeout_seconds": 0.5})
    agent = gov.wrap(agent_with(lambda query: time.sleep(5), awork))
    with pytest.raises(RunStopped) as stopped, gov.run():
        drive.invoke(agent, ASK)

    report = stopped.value.report
    assert (report.status, [each.code for each in report.failures]) == ("stopped", ["RUN_TIMEOUT"])


def test_a_misspelt_name_in_a_rule_draws_a_warning(drive):
    gov = governor(
        tools={"work": {"constraints": {"grounded": "qery"}}},
        rules=[{"after": "wrok", "raise": "BUDGET_LOW"}],
    )
    with pytest.warns(UserWarning, match="'wrok' matches nothing.*'work'"):
        agent = gov.wrap(agent_with(lambda query: "ok"))
    with pytest.warns(UserWarning, match="no argument 'qery', only query"):
        drive.invoke(agent, ASK)


def test_grounding_a_tool_without_arguments_draws_a_warning(drive):
    agent = governor(tools={"work": {"constraints": {"grounded": "id"}}}).wrap(agent_with(lambda: "ok"))
    with pytest.warns(UserWarning, match="no argument 'id', nor any other"):
        drive.invoke(agent, ASK)


def test_a_report_is_asked_for_by_id():
    with pytest.raises(GovernorError, match=r"report\.id"):
        governor().report(None)
