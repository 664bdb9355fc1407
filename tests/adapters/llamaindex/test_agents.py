"""LlamaIndex's agents, with a real client on the mock provider or with a scripted LLM."""

import asyncio
import json
import re
from contextlib import nullcontext
from itertools import pairwise

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, CodeActAgent, FunctionAgent, ReActAgent
from llama_index.core.llms import MockLLM
from llama_index.core.memory import ChatMemoryBuffer
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context
from llama_index.core.workflow.errors import WorkflowCancelledByUser, WorkflowTimeoutError
from pydantic import BaseModel

from governor import Governor, RunStopped
from governor.testing import FakeClock, inject
from tests.adapters.llamaindex.parts import (
    APPROVAL,
    Shop,
    calls_in,
    governor,
    openai,
    outline,
    react,
    tool_results,
)
from tests.support.llamaindex import ScriptedLLM, call
from tests.support.paths import ROOT
from tests.support.providers.reply import Reply

LOOK, PAY = call("look", order=7), call("pay", amount=5)
ONE_CALL = {"budget": {"allocations": {"llm": {"max_calls": 1}}}}
streaming_or_not = pytest.mark.parametrize("streaming", [True, False], ids=["streaming", "whole"])


def team(shop, llm, **options):
    desk = FunctionAgent(name="desk", description="Takes requests.", llm=llm, **options)
    clerk = FunctionAgent(name="clerk", description="Looks.", llm=llm, tools=shop.tools, **options)
    return AgentWorkflow([desk, clerk], root_agent="desk")


AGENTS = {
    "function": (lambda shop, llm, **options: shop.agent(llm=llm, **options), [Reply(tool=LOOK)]),
    "react": (
        lambda shop, llm, **options: shop.agent(llm=llm, kind=ReActAgent, **options),
        [Reply(react("look", order=7))],
    ),
    "handoff": (team, [Reply(tool=call("handoff", to_agent="clerk", reason="orders")), Reply(tool=LOOK)]),
}


@streaming_or_not
@pytest.mark.parametrize("kind", AGENTS)
async def test_events_and_requests_are_the_same_as_bare(provider, kind, streaming):
    async def observed(gov):
        provider.reset()
        make, replies = AGENTS[kind]
        provider.script(*replies, Reply("Thought: Known.\nAnswer: Two rows."))
        agent = make(Shop(), openai(provider), streaming=streaming)
        handler = (gov.wrap(agent) if gov else agent).run("Go.")
        streamed = [each async for each in handler.stream_events()]
        events = [re.sub("[0-9a-f-]{36}", "", repr(each)) for each in streamed]  # ReAct's ids are random.
        # Governor asks a stream for its usage, and keeps that from the client.
        requests = [{**each.body, "stream_options": None} for each in provider.requests]
        return events, str(await handler), requests

    assert await observed(governor({"execution": {"max_steps": 9}})) == await observed(None)


@streaming_or_not
@pytest.mark.parametrize("kind", AGENTS)
async def test_each_request_is_one_step_that_is_charged_once_and_linked_to_its_tools(
    provider, kind, streaming
):
    make, replies = AGENTS[kind]
    provider.script(*replies, Reply("Thought: Known.\nAnswer: Two rows."))
    gov = governor({"budget": {"total": 0.05}})
    await gov.wrap(make(Shop(), openai(provider), streaming=streaming)).run("Go.")

    steps, spent = calls_in(gov), gov.report("last").spent
    assert [step.kind for step in steps] == [*["model", "tool"] * len(replies), "model"]
    assert all(
        earlier.id in later.upstream and earlier.id not in later.control for earlier, later in pairwise(steps)
    )
    assert (spent.usd, spent.tokens) == (provider.usd, provider.tokens)
    assert all(request.limit for request in provider.requests)


async def test_the_original_stays_ungoverned():
    gov, shop = governor({"tools": {"pay": {"constraints": {"requires": "false"}}}}), Shop()
    agent = shop.agent(PAY, "Done.", PAY, "Done.")
    wrapped = gov.wrap(agent)
    await wrapped.run("Go.")
    wrapped.system_prompt = "Changed."
    await agent.run("Go.")

    assert (shop.calls, len(gov.runs()), agent.system_prompt) == ([("pay", 5)], 1, None)
    assert isinstance(wrapped, FunctionAgent) and gov.wrap(wrapped) is wrapped


async def test_a_wrapped_agent_is_governed_in_a_team_that_is_not_wrapped():
    gov, shop = governor({"tools": {"pay": {"constraints": {"requires": "false"}}}}), Shop()
    await AgentWorkflow([gov.wrap(shop.agent(PAY, "No."))]).run("Go.")

    assert (shop.calls, outline(gov)[1]) == ([], ("pay", "refused"))


@pytest.mark.parametrize("protocol", [None, {"mode": "shadow", **APPROVAL}], ids=["no protocol", "shadow"])
async def test_a_run_is_only_recorded(protocol, provider):
    provider.script(Reply(tool=PAY), Reply("Done."))
    gov, shop = Governor(protocol, store="memory://", http=False), Shop()
    await gov.wrap(shop.agent(llm=openai(provider), streaming=False)).run("Go.")

    assert (shop.calls, gov.report("last").spent.usd) == ([("pay", 5)], provider.usd)


async def test_runs_at_the_same_time_are_kept_apart(provider):
    provider.default = lambda request: (
        Reply(tool=PAY) if len(request.body["messages"]) < 4 else Reply("Done.")
    )
    gov, shop = governor({"tools": {"pay": {"constraints": {"max_calls_per_task": 1}}}}), Shop()
    agent = gov.wrap(shop.agent(llm=openai(provider)))
    await asyncio.gather(*(agent.run("Go.") for _ in range(3)))

    assert len(shop.calls) == 3
    assert [[step.status for step in run.steps if step.kind == "tool"] for run in gov.runs()] == [
        ["ok", "refused"]
    ] * 3


# Stops


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
async def test_a_stop_inside_a_tool_reaches_the_caller_and_the_conversation_goes_on(kind):
    stop = {"code": "TOOL_CALL_INVALID", "action": "stop_and_report"}
    gov = governor(
        {"tools": {"pay": {"constraints": {"requires": "false"}}}, "failure_states": {"definitions": [stop]}}
    )
    first = [PAY, LOOK] if kind is FunctionAgent else react("pay", amount=5)
    agent, memory = (
        gov.wrap(Shop().agent(first, "Thought: Known.\nAnswer: Done.", kind=kind)),
        ChatMemoryBuffer.from_defaults(),
    )
    with pytest.raises(RunStopped) as stopped:
        await agent.run("Go.", ctx=(ctx := Context(agent)), memory=memory)

    assert (stopped.type, stopped.value.report.status) == (RunStopped, "stopped")
    assert "Done." in str(await agent.run("Again.", ctx=ctx, memory=memory))
    prompt = agent.llm.requests[-1]["messages"]
    assert prompt[-1].content == "Again." and "TOOL_CALL_INVALID" in str(prompt)
    assert [len(answers) for answers in tool_results(prompt)] == ([1, 1] if kind is FunctionAgent else [])


async def test_a_stop_that_the_agent_swallows_while_it_structures_its_answer_is_raised():
    class Answer(BaseModel):
        text: str

    agent = governor(ONE_CALL).wrap(Shop().agent("Done.", "{}", output_cls=Answer))
    with pytest.raises(RunStopped), pytest.warns(UserWarning, match="structured output"):
        await agent.run("Go.")


async def test_a_stream_ends_only_once_its_run_has():
    gov = governor(ONE_CALL)
    handler = gov.wrap(Shop().agent(LOOK)).run("Go.")
    events = [each async for each in handler.stream_events()]

    assert (type(events[-1]).__name__, gov.report("last").status) == ("WorkflowFailedEvent", "stopped")
    with pytest.raises(RunStopped):
        await handler


async def test_the_refusal_of_a_tool_that_returns_directly_goes_to_the_model():
    gov, shop = governor({"tools": {"pay": {"constraints": {"requires": "false"}}}}), Shop()
    tools = [FunctionTool.from_defaults(shop.pay, return_direct=True), shop.look]
    agent = gov.wrap(shop.agent([PAY, LOOK], "I cannot.", tools=tools))

    assert str(await agent.run("Go.")) == "I cannot."
    assert [len(answers) for answers in tool_results(agent.llm.requests[-1]["messages"])] == [1, 1]


@pytest.mark.parametrize(
    ("ending", "error", "status"),
    [
        ("cancel_run", WorkflowCancelledByUser, "cancelled"),
        ("task", asyncio.CancelledError, "cancelled"),
        ("workflow timeout", WorkflowTimeoutError, "failed"),
        ("protocol timeout", RunStopped, "stopped"),
    ],
)
async def test_a_cancellation_or_a_timeout_ends_the_run(ending, error, status):
    started = asyncio.Event()

    async def wait() -> None:
        """Wait."""
        started.set()
        await asyncio.Event().wait()

    gov = governor({"execution": {"timeout_seconds": 0.5}} if ending == "protocol timeout" else {})
    timeout = 0.5 if ending == "workflow timeout" else None
    handler = gov.wrap(FunctionAgent(llm=ScriptedLLM(call("wait")), tools=[wait], timeout=timeout)).run("Go.")
    task = asyncio.ensure_future(handler)
    if "timeout" not in ending:
        await started.wait()
        await handler.cancel_run() if ending == "cancel_run" else task.cancel()
    with pytest.raises(error):
        await task

    assert gov.report("last").status == status
    assert "timeout" in ending or outline(gov)[-1] == ("wait", "cancelled")


# Tools


async def test_rules_read_defaults_and_never_the_context():
    async def refund(ctx: Context, amount: int, currency: str = "EUR") -> str:
        """Refund."""
        await ctx.store.set("refunded", amount)
        return "ok"

    gov = governor({"tools": {"refund": {"constraints": {"requires": "args.currency == 'EUR'"}}}})
    handler = gov.wrap(Shop().agent(call("refund", amount=5), "Done.", tools=[refund])).run("Go.")
    await handler

    assert await handler.ctx.store.get("refunded") == 5
    assert json.loads(calls_in(gov)[1].input) == {"amount": 5}


@pytest.mark.parametrize("bad", [call("pay", amount="lots"), call("steal")], ids=["arguments", "tool"])
async def test_a_call_that_does_not_fit_the_tools_is_a_refused_step(bad):
    await (gov := governor()).wrap((shop := Shop()).agent(bad, "Done.")).run("Go.")

    assert (shop.calls, [each.code for each in calls_in(gov)[1].failures]) == ([], ["TOOL_CALL_INVALID"])


async def test_a_governed_function_in_a_wrapped_agent_is_one_step():
    gov, shop = governor({"tools": {"pay": {"constraints": {"max_calls_per_task": 1}}}}), Shop()
    await gov.wrap(shop.agent(PAY, "Done.", tools=[gov.function(shop.pay)])).run("Go.")

    assert outline(gov) == [("scripted", "ok"), ("pay", "ok"), ("scripted", "ok")]


async def test_another_tool_can_answer_in_place_of_one_that_fails():
    rule = {
        "code": "NETWORK_ERROR",
        "fallback_action": "use_tool",
        "target": "pay",
        "args": {"amount": "args.order"},
    }
    gov, shop = governor({"tools": {"look": {"on_failure": [rule]}}}), Shop()
    agent = gov.wrap(shop.agent(LOOK, "Done."))
    with inject(gov, "look", ConnectionError()):
        await agent.run("Go.")

    assert (shop.calls, tool_results(agent.llm.requests[-1]["messages"])) == ([("pay", 7)], [["paid"]])


async def test_an_agent_inside_a_tool_is_governed_in_the_same_run():
    shop = Shop()
    clerk = shop.agent(PAY, PAY, "Paid once.")

    async def delegate(task: str) -> str:
        """Ask the clerk."""
        return str(await clerk.run(task))

    gov = governor({"tools": {"pay": {"constraints": {"max_calls_per_task": 1}}}})
    with pytest.warns(UserWarning, match="'pay' matches nothing"):
        agent = gov.wrap(shop.agent(call("delegate", task="Pay."), "Done.", tools=[delegate]))
    await agent.run("Go.")

    assert (shop.calls, len(gov.runs()), gov.report("last").spent.tokens) == ([("pay", 5)], 1, 100)


# Data flow


async def test_an_error_that_repeats_an_argument_does_not_ground_it():
    def look(order: int) -> str:
        """Look up an order."""
        raise LookupError(f"There is no order {order}.")

    gov, shop = governor({"tools": {"pay": {"constraints": {"grounded": ["amount"]}}}}), Shop()
    await gov.wrap(
        shop.agent(call("look", order=999), call("pay", amount=999), "No.", tools=[look, shop.pay])
    ).run("Go.")

    assert shop.calls == []


TAINT = {"tools": {"look": {"untrusted": True}, "pay": {"constraints": {"requires": "!tainted"}}}}


@pytest.mark.parametrize("carried_by", ["context", "saved context", "memory", "chat_history"])
@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
async def test_taint_lasts_into_the_next_turn(kind, carried_by):
    look, pay = (LOOK, PAY) if kind is FunctionAgent else (react("look", order=7), react("pay", amount=5))
    agent = governor(TAINT).wrap(
        (shop := Shop()).agent(
            look, "Thought: Known.\nAnswer: Seen.", pay, "Thought: Known.\nAnswer: No.", kind=kind
        )
    )
    handler = agent.run("Look.", memory=(memory := ChatMemoryBuffer.from_defaults()))
    await handler
    earlier = {
        "context": {"ctx": handler.ctx},
        "saved context": {"ctx": Context.from_dict(agent, handler.ctx.to_dict())},
        "memory": {"memory": memory},
        "chat_history": {"chat_history": memory.get_all()},
    }
    await agent.run("Pay.", **earlier[carried_by])

    assert shop.calls == [("look", 7)]


async def test_the_calls_of_one_reply_do_not_taint_each_other():
    await governor(TAINT).wrap((shop := Shop()).agent([*[LOOK] * 4, PAY], "Done.")).run("Go.")

    assert ("pay", 5) in shop.calls


# Models


async def test_an_llm_that_reports_no_usage_and_sends_no_request_is_one_estimated_step():
    gov = governor({"budget": {"max_tokens": 100_000}})
    await gov.wrap(ReActAgent(llm=MockLLM(max_tokens=5))).run("Go.")

    (step,) = calls_in(gov)
    assert (step.name, step.status, step.cost.estimated) == ("MockLLM", "ok", True) and step.cost.tokens > 0


@streaming_or_not
async def test_use_model_sends_the_call_to_another_model(provider, streaming):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "use_model", "target": "gpt-4o-mini"}
    provider.script(Reply(status=500), Reply("Done."))
    agent = Shop().agent(llm=openai(provider, max_retries=0), streaming=streaming)

    assert str(await governor({"llm": {"on_failure": [rule]}}).wrap(agent).run("Go.")) == "Done."
    assert [(each.body["model"], len(each.body["tools"])) for each in provider.requests] == [
        ("gpt-4o", 2),
        ("gpt-4o-mini", 2),
    ]


@streaming_or_not
async def test_wrap_up_asks_for_an_answer_with_no_tools(provider, streaming):
    wrap_up = {"code": "MAX_ITERATIONS_REACHED", "action": "wrap_up"}
    gov = governor({"execution": {"max_steps": 2}, "failure_states": {"definitions": [wrap_up]}})
    provider.script(Reply(tool=LOOK), Reply("Two rows."))

    assert (
        str(await gov.wrap(Shop().agent(llm=openai(provider), streaming=streaming)).run("Go.")) == "Two rows."
    )
    last = provider.requests[-1].body
    assert not last.get("tools") and "[1, 2]" in json.dumps(last) and provider.rejections == []


# The shipped protocol


SEARCH = Reply(tool=call("search_knowledge_base", query="invoice in yen"))


@streaming_or_not
@pytest.mark.parametrize(
    ("reply", "errors", "states", "searches"),
    [
        (SEARCH, [], ("AWAITING_HUMAN",), 2),
        (SEARCH, [ConnectionError()] * 2, ("SYSTEM_ERROR", "AWAITING_HUMAN"), 0),
        (Reply(tool=("search_knowledge_base", '{"query": ')), [], ("AGENT_CONFUSED", "AWAITING_HUMAN"), 0),
    ],
    ids=["unsure", "down", "garbled"],
)
async def test_a_support_ticket_is_escalated(provider, streaming, reply, errors, states, searches):
    made = []

    def search_knowledge_base(query: str) -> dict:
        """Find an article."""
        made.append("search")
        return {"confidence": 0.3}

    def escalate_to_human(reason: str) -> str:
        """Hand the ticket to a person."""
        made.append("escalate")
        return "A person has the ticket."

    provider.default = reply
    gov = governor(ROOT / "protocols/support_ticket.yaml", clock=FakeClock())
    llm = openai(provider)
    agent = gov.wrap(
        FunctionAgent(llm=llm, tools=[search_knowledge_base, escalate_to_human], streaming=streaming)
    )
    with inject(gov, "search_knowledge_base", *errors) if errors else nullcontext():
        answer = await agent.run("Help.", memory=(memory := ChatMemoryBuffer.from_defaults()))

    run = gov.report("last")
    assert (run.status, run.states, run.spent.usd) == ("completed", states, provider.usd)
    assert made == [*["search"] * searches, "escalate"] and "AWAITING_HUMAN" in str(answer)
    assert {len(answers) for answers in tool_results(memory.get_all())} == {1}


async def test_a_flag_or_number_in_another_type_does_not_slip_past_a_rule():
    got = []

    def remove(count: int, force: bool = False) -> None:
        got.append((count, force))

    gov = governor(
        {"tools": {"remove": {"constraints": {"requires": "args.force != true && args.count < 5"}}}}
    )
    sent = [{"count": 1, "force": "true"}, {"count": 1, "force": 1}, {"count": "2", "force": "false"}]
    llm = ScriptedLLM(*(call("remove", **args) for args in sent), "Done.")
    await gov.wrap(FunctionAgent(llm=llm, tools=[remove])).run("Go.")

    assert got == [(2, False)]


@pytest.mark.filterwarnings("error:A CodeActAgent")
async def test_a_tool_that_generated_code_calls_is_reported_unless_it_is_a_governed_function():
    shop, gov = Shop(), governor({"tools": {"pay": {"constraints": {"requires": "args.amount < 5"}}}})
    pay, llm = gov.function(shop.pay), ScriptedLLM("<execute>pay(5)</execute>", "Done.")

    async def execute(code: str) -> str:
        return pay(5)

    with pytest.warns(match="code calls look directly"):
        gov.wrap(CodeActAgent(execute, llm=llm, tools=[shop.look]))
    await gov.wrap(CodeActAgent(execute, llm=llm, tools=[pay])).run("Go.")

    assert ("pay", "refused") in outline(gov) and shop.calls == []
