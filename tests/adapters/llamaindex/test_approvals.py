"""Approvals through LlamaIndex's own events, on a live workflow and on a saved context."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.memory import Memory
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent
from llama_index.core.workflow.errors import WorkflowTimeoutError

from governor import ProtocolError, ResumeConflict
from governor.engine.approvals import pending_approvals
from tests.adapters.llamaindex.parts import (
    APPROVAL,
    Shop,
    calls_in,
    governor,
    openai,
    questions,
    react,
    resume,
    save,
    tool_results,
)
from tests.support.llamaindex import call
from tests.support.paths import ROOT
from tests.support.providers.reply import Reply

LOOK, PAY = call("look", order=7), call("pay", amount=5)
YES = HumanResponseEvent(response="yes")


def yes_to(question):
    return HumanResponseEvent(id=question.id, response="yes")


def waiting(gov):
    return [each["args"]["amount"] for each in pending_approvals(gov._engine.store)]


@pytest.mark.parametrize(
    ("answer", "paid", "told"),
    [
        ({"response": "Yes."}, [5], "paid"),
        ({"response": False}, [], "APPROVAL_DENIED"),
        ({"response": "yes, but not today"}, [], "not today"),
        (
            {"decisions": [{"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 3}}}]},
            [3],
            "changed",
        ),
        ({"decisions": [{"type": "respond", "message": "Paid in cash."}]}, [], "Paid in cash."),
    ],
)
async def test_a_live_workflow_takes_an_answer(answer, paid, told):
    agent = (gov := governor(APPROVAL)).wrap((shop := Shop()).agent(PAY, "Done."))
    (question,) = await questions(handler := agent.run("Go."))
    assert type(question) is InputRequiredEvent and '"amount": 5' in question.prefix
    assert (gov.report("last").status, waiting(gov), shop.calls) == ("waiting", [5], [])

    handler.ctx.send_event(HumanResponseEvent(**answer))
    assert (str(await handler), [amount for _, amount in shop.calls]) == ("Done.", paid)
    assert told in agent.llm.requests[-1]["messages"][-1].content
    assert ([run.status for run in gov.runs()], waiting(gov)) == (["completed"], [])


@pytest.mark.parametrize("restored", [False, True], ids=["live", "restored"])
async def test_each_of_many_parallel_calls_gets_its_own_answer(restored):
    reply = [LOOK, *(call("pay", amount=each) for each in range(6))]
    agent = (gov := governor(APPROVAL)).wrap((shop := Shop()).agent(reply, "Done."))
    asked = await questions(handler := agent.run("Go."), 6)
    with pytest.raises(ProtocolError, match="6 questions wait"):
        handler.ctx.send_event(YES)
    answers = [
        HumanResponseEvent(id=each.id, response=each.action_requests[0]["args"]["amount"] % 2 == 0)
        for each in asked
    ]
    if restored:
        handler = resume(agent, await save(handler))
    for answer in (*answers, *answers):
        handler.ctx.send_event(answer)

    assert str(await handler) == "Done."
    assert sorted(shop.calls) == [("look", 7), ("pay", 0), ("pay", 2), ("pay", 4)]
    assert [len(each) for each in tool_results(agent.llm.requests[-1]["messages"])] == [1] * 7
    assert [run.status for run in gov.runs()] == ["completed"]


async def test_a_context_can_be_saved_at_the_first_of_several_questions():
    agent = governor(APPROVAL).wrap(
        (shop := Shop()).agent([call("pay", amount=each) for each in range(6)], "Done.")
    )
    (first,) = await questions(handler := agent.run("Go."))
    handler = resume(agent, await save(handler))
    handler.ctx.send_event(yes_to(first))
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            handler.ctx.send_event(yes_to(event))

    assert (str(await handler), sorted(amount for _, amount in shop.calls)) == ("Done.", list(range(6)))


async def test_a_run_keeps_its_limits_and_its_edges_through_two_restores():
    protocol = {"tools": {"pay": {"constraints": {"approval": True, "max_calls_per_task": 2}}}}
    replies = [react("pay", amount=each) for each in (1, 2, 3)]
    agent = (gov := governor(protocol)).wrap(
        (shop := Shop()).agent(*replies, "Thought: Known.\nAnswer: Done.", kind=ReActAgent)
    )
    handler = agent.run("Go.")
    for _ in range(2):
        await questions(handler)
        handler = resume(agent, await save(handler), YES)

    assert (str(await handler), shop.calls, len(gov.runs())) == ("Done.", [("pay", 1), ("pay", 2)], 1)
    assert agent.llm.requests[-1]["messages"][1].content == "Go."
    steps = {step.id: step for step in calls_in(gov)}
    assert "scripted#1" in steps["pay#2"].upstream and "pay#2" in steps["scripted#2"].upstream


@pytest.mark.parametrize("other", ["later", "at once", "the live one"])
async def test_a_context_that_is_resumed_twice_has_one_effect(other):
    agent = (gov := governor(APPROVAL)).wrap((shop := Shop()).agent(PAY, "Done."))
    await questions(live := agent.run("Go."))
    saved = json.dumps(live.ctx.to_dict())
    first = resume(agent, saved, YES)
    if other != "at once":
        await first
    if other == "the live one":
        live.ctx.send_event(YES)
    second = live if other == "the live one" else resume(agent, saved, YES)
    results = await asyncio.gather(first, second, return_exceptions=True)
    await live.cancel_run()

    assert sorted(type(each).__name__ for each in results) == ["AgentOutput", ResumeConflict.__name__]
    assert (shop.calls, [run.status for run in gov.runs()]) == ([("pay", 5)], ["completed"])


async def test_a_resume_that_fails_after_the_call_can_be_made_again_without_a_second_effect():
    agent = governor(APPROVAL).wrap((shop := Shop()).agent(PAY, ConnectionError(), "Done."))
    await questions(handler := agent.run("Go."))
    saved = await save(handler)
    with pytest.raises(ConnectionError):
        await resume(agent, saved, YES)

    assert (str(await resume(agent, saved, YES)), shop.calls) == ("Done.", [("pay", 5)])


RESUMER = """
import asyncio, sys
from pathlib import Path
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.workflow import Context, HumanResponseEvent
from governor import Governor
from tests.support.llamaindex import ScriptedLLM
import json

def pay(amount: int, currency: str = "USD") -> str:
    with open("payments", "a") as file:
        print(amount, file=file)
    return "paid"

async def main():
    with Governor(json.loads(sys.argv[1]), store=sys.argv[2]) as gov:
        agent = gov.wrap(FunctionAgent(llm=ScriptedLLM("Done."), tools=[pay]))
        handler = agent.run(ctx=Context.from_dict(agent, json.loads(Path("saved.json").read_text())))
        handler.ctx.send_event(HumanResponseEvent(response="yes"))
        (result,) = await asyncio.gather(handler, return_exceptions=True)
    print(type(result).__name__, [name for name in sys.modules if name.startswith(("langchain", "langgraph"))])

asyncio.run(main())
"""


@pytest.mark.slow
async def test_two_other_processes_resume_one_context_without_langchain(tmp_path):
    store = f"sqlite:///{tmp_path}/runs.db"
    agent = (gov := governor(APPROVAL, store=store)).wrap(Shop().agent(PAY))
    await questions(handler := agent.run("Go."))
    Path("saved.json").write_text(await save(handler))
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-c", RESUMER, json.dumps(APPROVAL), store]
    processes = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for _ in range(2)]

    assert sorted(each.communicate()[0] for each in processes) == ["AgentOutput []\n", "ResumeConflict []\n"]
    assert Path("payments").read_text() == "5\n"
    assert [(run.status, run.spent.tokens) for run in gov.runs()] == [("completed", 40)]


async def test_a_bad_answer_raises_and_the_saved_context_still_waits():
    agent = (gov := governor(APPROVAL)).wrap((shop := Shop()).agent(PAY, "Done."))
    await questions(handler := agent.run("Go."))
    saved = await save(handler)
    with pytest.raises(ProtocolError, match="was not taken"):
        await resume(agent, saved, HumanResponseEvent(decisions=[{"type": "maybe"}]))

    assert (waiting(gov), shop.calls) == ([5], [])
    assert str(await resume(agent, saved, YES)) == "Done."


@pytest.mark.parametrize("restored", [False, True], ids=["live", "restored"])
async def test_an_approved_tool_can_ask_a_question_of_its_own(restored):
    paid = []

    async def pay(ctx: Context, amount: int) -> str:
        """Pay."""
        card = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Which card?"))
        paid.append(card.response)
        return "paid"

    agent = (gov := governor(APPROVAL)).wrap(Shop().agent(PAY, "Done.", tools=[pay]))
    handler = agent.run("Go.")
    for answer in ("yes", "visa"):
        await questions(handler)
        assert gov.report("last").status == "waiting"
        handler = resume(agent, await save(handler)) if restored else handler
        handler.ctx.send_event(HumanResponseEvent(response=answer))

    assert (str(await handler), paid, len(gov.runs())) == ("Done.", ["visa"], 1)


async def test_an_approval_inside_an_agent_that_is_a_tool_reaches_the_caller():
    shop = Shop()
    clerk = shop.agent(LOOK, PAY, LOOK, PAY, "Paid.")

    async def delegate(task: str) -> str:
        """Ask the clerk."""
        return str(await clerk.run(task))

    agent = governor(APPROVAL).wrap(
        shop.agent(call("delegate", task="Pay."), "Done.", tools=[delegate, shop.pay])
    )
    await questions(handler := agent.run("Go."))

    assert str(await resume(agent, await save(handler), YES)) == "Done."
    assert shop.calls == [("look", 7), ("pay", 5)]


async def test_a_budget_can_be_topped_up():
    ask = {"code": "BUDGET_EXCEEDED", "action": "ask_human"}
    agent = governor({"budget": {"max_tokens": 10}, "failure_states": {"definitions": [ask]}}).wrap(
        Shop().agent("Done.")
    )
    (question,) = await questions(handler := agent.run("Go."))
    handler.ctx.send_event(YES)

    assert (question.action_requests[0]["name"], str(await handler)) == ("raise_budget", "Done.")


@pytest.mark.slow
async def test_a_workflow_that_times_out_unsaved_leaves_no_question():
    handler = (gov := governor(APPROVAL)).wrap(Shop().agent(PAY, timeout=1)).run("Go.")
    await questions(handler)
    with pytest.raises(WorkflowTimeoutError):
        await handler

    assert (gov.report("last").status, waiting(gov)) == ("cancelled", [])


async def test_new_input_replaces_a_turn_that_was_cancelled_while_it_waited():
    agent = (gov := governor(APPROVAL)).wrap((shop := Shop()).agent(PAY, "Not paid."))
    await questions(handler := agent.run("Pay."))
    await handler.cancel_run()

    assert str(await agent.run("Never mind.", ctx=handler.ctx)) == "Not paid."
    prompt = agent.llm.requests[-1]["messages"]
    assert [each.role.value for each in prompt] == ["user", "assistant", "tool", "user"]
    assert ([run.status for run in gov.runs()], waiting(gov), shop.calls) == (
        ["completed", "cancelled"],
        [],
        [],
    )


async def test_a_memory_that_is_set_before_a_resume_gets_the_rest_of_the_turn():
    agent, memory = governor(APPROVAL).wrap(Shop().agent(PAY, "Done.")), Memory.from_defaults()
    await questions(handler := agent.run("Go.", memory=memory))
    handler = resume(agent, await save(handler))
    await handler.ctx.store.set("memory", memory)
    handler.ctx.send_event(YES)
    await handler

    assert (await handler.ctx.store.get("memory")).session_id == memory.session_id
    assert [each.content for each in await memory.aget_all()][-1] == "Done."


@pytest.mark.parametrize("verbose", [False, True])
async def test_a_run_block_keeps_its_labels_through_a_restore(verbose):
    agent = (gov := governor(APPROVAL)).wrap(Shop().agent(PAY, "Done.", verbose=verbose))
    async with gov.run(tenant="acme") as block:
        await questions(handler := agent.run("Go."))
        saved = await save(handler)
    assert gov.report(block.id).status == "waiting"
    async with gov.run():
        await resume(agent, saved, YES)

    assert [(run.id, run.status, run.labels) for run in gov.runs()] == [
        (block.id, "completed", {"tenant": "acme"})
    ]


async def test_a_context_is_resumed_once_on_redis(redis_url):
    first, second = (governor(APPROVAL, store=redis_url) for _ in range(2))
    bare = (shop := Shop()).agent(PAY, "Done.")
    await questions(handler := first.wrap(bare).run("Go."))
    saved = await save(handler)
    await asyncio.gather(
        *(resume(gov.wrap(bare), saved, YES) for gov in (first, second)), return_exceptions=True
    )

    assert shop.calls == [("pay", 5)]


async def test_a_call_that_was_cancelled_is_not_made_again_when_its_context_is_resumed():
    started = asyncio.Queue()

    async def pay(amount: int) -> str:
        """Pay."""
        started.put_nowait(amount)
        await asyncio.Event().wait()

    agent = (gov := governor()).wrap(Shop().agent(PAY, "Check first.", tools=[pay]))
    handler = agent.run("Go.")
    await started.get()
    memory, handler = await handler.ctx.store.get("memory"), resume(agent, await save(handler))
    await handler.ctx.store.set("memory", memory)

    assert (str(await handler), started.empty(), len(gov.runs())) == ("Check first.", True, 1)
    assert "outcome is unknown" in agent.llm.requests[-1]["messages"][-1].content


async def test_an_approval_after_a_handoff_is_resumed_with_the_agent_that_has_the_turn(provider):
    shop, llm = Shop(), openai(provider)
    desk = FunctionAgent(name="desk", description="Takes requests.", llm=llm)
    team = AgentWorkflow([desk, shop.agent(llm=llm, name="clerk", description="Pays.")], root_agent="desk")
    provider.script(
        Reply(tool=call("handoff", to_agent="clerk", reason="money")), Reply(tool=PAY), Reply("Done.")
    )
    await questions(handler := (team := (gov := governor(APPROVAL)).wrap(team)).run("Go."))
    answer = await resume(team, await save(handler), YES)

    assert (answer.current_agent_name, shop.calls, provider.rejections) == ("clerk", [("pay", 5)], [])
    roles = [each["role"] for each in provider.requests[-1].body["messages"]]
    assert (roles, gov.report("last").spent.usd) == (["user", *["assistant", "tool"] * 2], provider.usd)


async def test_a_turn_is_stored_after_each_step_only_once_its_context_has_been_saved(monkeypatch):
    gov, shop, saved, writes = governor({"tools": {"look": {"idempotent": True}}}), Shop(), [], []
    store = gov._runtime.engine.store
    put_if = store.put_if
    monkeypatch.setattr(
        store, "put_if", lambda *args, **kwargs: writes.append(args) or put_if(*args, **kwargs)
    )

    async def look(order: int) -> str:
        before = len(writes)
        handler.ctx.to_dict()
        saved.append((before, len(writes)))
        return "Found."

    handler = gov.wrap(shop.agent(call("look", order=7), "Done.", tools=[look])).run("Go.")
    await handler

    assert saved == [(0, 1)] and len(writes) > 2
