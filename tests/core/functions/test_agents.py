"""Governed functions in real frameworks, on the mock provider."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Annotated

import pytest
from agents import RunContextWrapper
from pydantic import BaseModel, Field
from pydantic_ai import ApprovalRequired, DeferredToolRequests, ModelRetry, RunContext, ToolReturn

from governor import GovernorError, RunStopped
from governor.cli import main
from governor.testing import inject
from governor.viewer.conversation import conversation, first_request
from tests.core.engine.pipeline.builders import govern
from tests.core.functions.agents import (
    AGENTS,
    agents_sdk,
    calls,
    connect,
    edges,
    pydantic_agent,
    pydantic_ai,
    results_sent,
    steps,
)
from tests.support.paths import ROOT
from tests.support.providers.reply import Reply

DONE = Reply("Done.")
STOP_AT_LIMIT = {
    "tools": {"look": {"constraints": {"max_calls_per_task": 0}}},
    "failure_states": {"definitions": [{"code": "TOOL_CALL_INVALID", "action": "stop_and_report"}]},
}
WITH_CONTEXT = pytest.mark.parametrize(
    ("ask", "kind", "data"),
    [(pydantic_ai, RunContext, "deps"), (agents_sdk, RunContextWrapper, "context")],
    ids=["pydantic-ai", "Agents SDK"],
)


@pytest.fixture(params=AGENTS)
def ask(request, provider):
    return functools.partial(AGENTS[request.param], provider)


def look(order: int) -> dict:
    """Look up an order."""
    return {"order": order, "account": "AC-4471"}


async def pay(account: str, note: str = "none") -> str:
    """Pay into an account."""
    return "paid"


@dataclasses.dataclass
class User:
    name: str


def test_where_no_rule_fires_the_requests_are_those_of_the_bare_agent(ask, provider):
    def sent(tools):
        provider.reset()
        provider.script(calls("look", order=7), calls("pay", account="a"), DONE)
        assert ask(tools) == "Done."
        return [request.body for request in provider.requests]

    gov = govern({"tools": {"*": {"constraints": {"max_repeats": 2}}}})
    with gov.run() as run:
        governed = sent([gov.function(look), gov.function(pay)])

    assert run.report.spent.usd == provider.usd
    assert edges(gov) == {
        "gpt-4o#1": set(),
        "look#1": {"gpt-4o#1"},
        "gpt-4o#2": {"gpt-4o#1", "look#1"},
        "pay#1": {"gpt-4o#2"},
        "gpt-4o#3": {"gpt-4o#2", "pay#1"},
    }
    assert governed == sent([look, pay])


def test_a_refusal_reaches_the_model_with_its_code(ask, provider):
    gov = govern({"tools": {"look": {"constraints": {"max_calls_per_task": 1}}}})
    provider.script(calls("look", order=7), calls("look", order=8), DONE)
    with gov.run():
        assert ask([gov.function(look)]) == "Done."

    assert ["TOOL_CALL_INVALID" in each for each in results_sent(provider)] == [False, True]


def test_a_stop_reaches_the_application_and_no_more_is_sent(ask, provider):
    gov = govern(STOP_AT_LIMIT)
    provider.script(calls("look", order=7), DONE)
    with pytest.raises(RunStopped) as stopped, gov.run():
        ask([gov.function(look)])

    assert (stopped.type, stopped.value.failure.code) == (RunStopped, "TOOL_CALL_INVALID")
    assert (stopped.value.report.status, len(provider.requests)) == ("stopped", 1)


def test_a_stop_that_the_application_has_caught_is_not_raised_again(ask, provider):
    gov = govern(STOP_AT_LIMIT)
    provider.script(calls("look", order=7), DONE)
    with gov.run() as run, pytest.raises(RunStopped):
        ask([gov.function(look)])

    assert run.report.status == "stopped"


@pytest.mark.parametrize(
    "options",
    [{"tool_use_behavior": "stop_on_first_tool"}, {"tool_options": {"failure_error_function": None}}],
    ids=["swallowed", "wrapped"],
)
def test_a_stop_that_the_framework_hides_is_raised_by_the_block(provider, options):
    gov = govern(STOP_AT_LIMIT)
    provider.script(calls("look", order=7))
    with pytest.raises(RunStopped, match="max_calls_per_task"), gov.run():
        agents_sdk(provider, [gov.function(look)], **options)


def test_an_argument_is_grounded_in_the_user_or_a_result_but_not_in_a_refusal(ask, provider):
    rule = {"grounded": ["account", "note"], "allowed_domains": ["shop.test"]}
    gov = govern({"tools": {"pay": {"constraints": rule}}, "execution": {"max_refusals": 9}})
    made_up = calls("pay", account="https://other.test/a")
    provider.script(calls("pay", account="AC-4471"), made_up, calls("pay", account="other.test"))
    provider.script(
        calls("look", order=7), calls("pay", account="AC-4471"), calls("pay", account="ZZ-1"), DONE
    )
    with gov.run(), pytest.warns(match="found nothing to check"):
        ask([gov.function(look), gov.function(pay)], "Mine is ZZ-1.")

    assert [status for id, status in steps(gov) if "pay" in id] == ["refused"] * 3 + ["ok"] * 2


def test_a_frameworks_report_of_an_error_grounds_nothing(provider):
    def find(account: str) -> str:
        raise ModelRetry(f"There is no account {account}")

    gov = govern({"tools": {"pay": {"constraints": {"grounded": ["account"]}}}})
    provider.script(calls("find", account="ZZ-1"), calls("pay", account="ZZ-1"), DONE)
    with gov.run():
        pydantic_ai(provider, [gov.function(find), gov.function(pay)])

    assert ("pay#1", "refused") in steps(gov)


def test_an_untrusted_result_taints_the_calls_after_it(ask, provider):
    gov = govern({"tools": {"look": {"untrusted": True}, "pay": {"constraints": {"requires": "!tainted"}}}})
    provider.script(calls("pay", account="a"), calls("look", order=7), calls("pay", account="b"), DONE)
    with gov.run():
        ask([gov.function(look), gov.function(pay)])

    assert [status for id, status in steps(gov) if "pay" in id] == ["ok", "refused"]
    assert "look#1" in results_sent(provider)[-1]


@pytest.mark.parametrize("trouble", ["poor results", "outage", "garbled reply"])
def test_the_support_ticket_is_escalated(ask, provider, trouble):
    gov, reasons = govern(ROOT / "protocols/support_ticket.yaml"), []

    @gov.function
    def search_knowledge_base(query: str) -> dict:
        """Search."""
        return {"confidence": 0.3}

    @gov.function
    async def escalate_to_human(reason: str) -> str:
        """Escalate."""
        reasons.append(reason)
        return "Escalated."

    name = "search_knowledge_base"
    provider.default = Reply(tool=(name, '{"query": ' if trouble == "garbled reply" else {"query": "yen"}))
    faults = (
        inject(gov, name, ConnectionError, ConnectionError)
        if trouble == "outage"
        else contextlib.nullcontext()
    )
    with pytest.raises(RunStopped) as stopped, faults, gov.run() as run:
        ask([search_knowledge_base, escalate_to_human])

    states, requests = {"poor results": ((), 2), "outage": (("SYSTEM_ERROR",), 1)}.get(
        trouble, (("AGENT_CONFUSED",), 1)
    )
    assert (run.report.status, run.report.states) == ("completed", (*states, "AWAITING_HUMAN"))
    assert (len(reasons), len(provider.requests), run.report.spent.usd) == (1, requests, provider.usd)
    assert stopped.value.failure.action == "finish"


@pytest.mark.slow
def test_why_names_a_function_that_silently_returned_bad_data(ask, provider):
    gov, scale = govern(), 1

    @gov.function
    def price(item: int) -> dict:
        """The price of an item."""
        return {"usd": scale * (20 + item % 5)}

    tools = [price]
    for item in range(26):
        scale = 100 if item == 25 else 1
        provider.script(calls("price", item=item), DONE)
        with gov.run() as run:
            ask(tools)

    assert gov.why(run).suspects[0].step.id == "price#1"


@WITH_CONTEXT
def test_a_context_is_passed_through_unrecorded_and_to_a_forced_call(provider, ask, kind, data):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "call_tool", "target": "page", "args": {"level": "2"}}
    spec = {"input": {"properties": {"order": {}}, "additionalProperties": False}}
    gov, seen = govern({"tools": {"find": {"spec": spec, "on_failure": [rule]}}}), []

    @gov.function
    async def find(ctx: kind[User], order: int) -> str:
        seen.append((getattr(ctx, data), order))
        raise ConnectionError

    def page(ctx: kind[User], level: int) -> str:
        seen.append((getattr(ctx, data), level))
        return "paged"

    with pytest.warns(match="When the protocol calls page, its parameter 'ctx'"):
        gov.function(page)
    provider.script(calls("find", order=7), DONE)
    with gov.run() as run:
        ask(provider, [find], context=User("user-one"))

    assert seen == [(User("user-one"), 7), (User("user-one"), 2)]
    assert [json.loads(step.input) for step in run.report.steps[1:3]] == [{"order": 7}, {"level": 2}]
    assert "user-one" not in run.report.model_dump_json()


@WITH_CONTEXT
def test_a_cached_result_goes_only_to_the_user_that_it_was_for(provider, ask, kind, data):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "use_cached_if_available"}
    gov, is_down = govern({"tools": {"inbox": {"cache": {"scope": "task"}, "on_failure": [rule]}}}), False

    @gov.function
    def inbox(ctx: kind[User]) -> User:
        if is_down:
            raise ConnectionError
        return getattr(ctx, data)

    def result_for(name):
        provider.script(calls("inbox"), DONE)
        with gov.run():
            ask(provider, [inbox], context=User(name))
        return results_sent(provider)[-1]

    result_for("ada")
    is_down = True
    assert json.loads(result_for("bob"))["code"] == "NETWORK_ERROR"
    assert json.loads(result_for("ada"))["data"] == {"name": "ada"}


def test_model_retry_passes_and_the_call_counts(provider):
    rules = {
        "constraints": {"max_calls_per_task": 1},
        "on_failure": [{"code": "EXECUTION_ERROR", "fallback_action": "finish"}],
    }
    gov = govern({"tools": {"find": rules}})

    @gov.function
    def find(order: int) -> str:
        raise ModelRetry("Try another.")

    provider.script(calls("find", order=1), calls("find", order=2), DONE)
    with gov.run():
        assert pydantic_ai(provider, [find]) == "Done."

    first, second = results_sent(provider)
    assert "Try another." in first and "max_calls_per_task" in second


def test_pydantic_ais_own_approval_passes_and_the_call_counts_once(provider):
    gov = govern({"tools": {"refund": {"constraints": {"max_calls_per_task": 1}}}})

    @gov.function
    def refund(ctx: RunContext, amount: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return "refunded"

    async def converse():
        async with connect(provider) as client, gov.run():
            agent = pydantic_agent(client, [refund], output_type=[str, DeferredToolRequests])
            paused = await agent.run("Go.")
            answers = paused.output.build_results(approve_all=True)
            await agent.run(message_history=paused.all_messages(), deferred_tool_results=answers)

    provider.script(calls("refund", amount=5), DONE)
    asyncio.run(converse())
    assert steps(gov)[1:3] == [("refund#1", "interrupted"), ("refund#2", "ok")]
    assert edges(gov)["refund#2"] == {"gpt-4o#1"} and "refund#2" in edges(gov)["gpt-4o#2"]


def test_a_lone_model_parameter_and_a_tool_return_are_read(provider):
    class Order(BaseModel):
        number: int

    gov = govern({"tools": {"find": {"constraints": {"ensures": "result.number == args.order.number"}}}})

    @gov.function
    def find(order: Order) -> ToolReturn:
        return ToolReturn({"number": order.number}, metadata="kept")

    provider.script(calls("find", number=7), DONE)
    with gov.run():
        pydantic_ai(provider, [find])

    assert json.loads(results_sent(provider)[0]) == {"number": 7}
    assert edges(gov)["find#1"] == {"gpt-4o#1"}


def test_a_function_that_the_framework_has_renamed_is_linked_and_its_other_name_is_reported(provider):
    gov = govern({"tools": {"lookup": {"constraints": {"max_calls_per_task": 1}}}})
    provider.script(calls("lookup", order=7), DONE)
    with gov.run(), pytest.warns(match="has called lookup, and no governed tool"):
        agents_sdk(provider, [gov.function(look)], tool_options={"name_override": "lookup"})

    assert edges(gov)["look#1"] == {"gpt-4o#1"} and "look#1" in edges(gov)["gpt-4o#2"]


@pytest.mark.parametrize("protocol", [{"tools": {"look": {"idempotent": True}}}, {"unlisted_tools": "deny"}])
def test_a_tool_that_has_rules_and_was_not_wrapped_is_reported(provider, protocol):
    provider.script(calls("look", order=7), DONE)
    with govern(protocol).run(), pytest.warns(match="has called look, and no governed tool"):
        pydantic_ai(provider, [look])


def test_a_rule_for_every_tool_is_reported_for_one_that_was_not_wrapped(provider):
    provider.script(calls("look", order=7), DONE)
    gov = govern({"tools": {"*": {"constraints": {"approval": True}}}})
    with gov.run(), pytest.warns(match="has called look, and no governed tool"):
        agents_sdk(provider, [look])


def test_an_agent_that_was_given_the_original_function_is_reported(provider):
    gov = govern(STOP_AT_LIMIT)
    gov.function(look)
    provider.script(calls("look", order=7), DONE)
    with gov.run(), pytest.warns(match="If the agent has the original"):
        pydantic_ai(provider, [look])


@pytest.mark.parametrize("ask", [agents_sdk, functools.partial(pydantic_ai, retries=5)])
def test_arguments_that_the_framework_rejects_are_a_refused_step(provider, ask):
    gov = govern({"execution": {"max_refusals": 2}, "telemetry": {"capture": "full"}})

    @gov.function
    def find(order: Annotated[int, Field(gt=0)]) -> str:
        return "Found."

    provider.script(calls("find", order=7), calls("find", order="seven"), calls("find", order=0), DONE)
    with pytest.raises(RunStopped, match="max_refusals"), gov.run():
        ask(provider, [find])

    found = [step for step in gov.report("last").steps if step.kind == "tool"]
    assert [step.status for step in found] == ["ok", "refused", "refused"]
    assert "order: Input should be greater than 0" in found[2].failures[0].message
    assert (edges(gov)["find#2"], edges(gov)["gpt-4o#3"]) == ({"gpt-4o#2"}, {"gpt-4o#2", "find#2"})


def test_a_rejection_grounds_nothing_and_is_replayed(provider):
    gov = govern(
        {"tools": {"pay": {"constraints": {"grounded": ["account"]}}}, "telemetry": {"capture": "full"}}
    )
    ask = functools.partial(pydantic_ai, provider, [gov.function(pay)])
    provider.script(calls("pay", account=["ZZ-9"]), calls("pay", account="ZZ-9"), DONE)
    with gov.run():
        ask()

    assert [status for step, status in steps(gov) if step.startswith("pay")] == ["refused", "refused"]
    replay = gov.replay("last", ask)
    assert (replay.output, replay.stopped, replay.changes) == ("Done.", None, ())


def test_an_audit_agrees_with_enforcement_on_grounding(ask, provider, capsys):
    rules = {"tools": {"pay": {"constraints": {"grounded": ["account"]}}}}
    provider.script(calls("pay", account="ZZ-1"), calls("pay", account="ZZ-2"), DONE)
    with govern({"telemetry": {"capture": "full"}}, store=None) as gov, gov.run():
        ask([gov.function(pay)], "Mine is ZZ-1.")
    Path("rules.yaml").write_text(json.dumps({"version": "1.0", **rules}))
    with pytest.raises(SystemExit):
        main(["audit", "rules.yaml"])

    assert re.findall(r"(pay#\d) refused", capsys.readouterr().out) == ["pay#2"]


def test_an_audit_sees_a_system_prompt_that_is_sent_beside_the_messages(provider, capsys):
    rules = {"tools": {"pay": {"constraints": {"grounded": {"account": ["prompt"]}}}}}
    provider.script(calls("pay", account="ZZ-1"), calls("pay", account="ZZ-2"), DONE)
    with govern({"telemetry": {"capture": "full"}}, store=None) as gov, gov.run() as run:
        agents_sdk(provider, [gov.function(pay)], instructions="Our account is ZZ-1.")
    Path("rules.yaml").write_text(json.dumps(rules))
    with pytest.raises(SystemExit):
        main(["audit", "rules.yaml"])

    assert re.findall(r"(pay#\d) refused", capsys.readouterr().out) == ["pay#2"]
    assert [step.id for step in run.report.steps if "Our account" in step.input] == ["gpt-4o#1"]


def test_a_long_system_prompt_leaves_the_users_words_in_a_preview(provider):
    with govern({}).run() as run:
        agents_sdk(provider, [], "Where is it?", instructions="Be kind. " * 100)

    assert first_request(run.report) == "Where is it?"
    assert [each["speaker"] for each in conversation(run.report)["entries"]] == [
        "System",
        "User",
        "Assistant",
    ]


def test_a_run_is_replayed_by_a_function_that_runs_the_agent(ask, provider):
    gov, ran = govern({"telemetry": {"capture": "full"}}), []

    @gov.function
    def find(order: int) -> dict:
        ran.append(order)
        return {"order": order}

    provider.script(calls("find", order=7), DONE)
    with gov.run():
        ask([find])
    replay = gov.replay("last", lambda: ask([find]))

    assert (replay.output, replay.stopped, replay.changes, replay.unused) == ("Done.", None, (), ())
    assert (ran, len(provider.requests), len(gov.runs())) == ([7], 2, 1)
    assert "its prompt has changed" in gov.replay("last", lambda: ask([find]), set={"find": {}}).stopped
    with pytest.raises(GovernorError, match="a function that takes no arguments"):
        gov.replay("last", find)


def test_a_run_of_requests_alone_is_replayed_by_an_async_function(provider):
    async def answer():
        async with connect(provider) as client:
            return (await pydantic_agent(client, []).run("Go.")).output

    provider.script(DONE)
    with (gov := govern({"telemetry": {"capture": "full"}})).run():
        asyncio.run(answer())

    assert (gov.replay("last", answer).output, len(provider.requests)) == ("Done.", 1)


def test_a_cached_result_depends_on_whatever_else_the_function_reads_of_its_context(provider):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "use_cached_if_available"}
    gov, answers = govern({"tools": {"inbox": {"cache": {"scope": "task"}, "on_failure": [rule]}}}), ["first"]

    @gov.function
    def inbox(ctx: RunContext[str]) -> str:
        if not answers:
            raise ConnectionError
        return f"{answers.pop()} for {ctx.prompt}"

    def result_for(text):
        provider.script(calls("inbox"), DONE)
        with gov.run():
            pydantic_ai(provider, [inbox], text, context="the same for all")
        return results_sent(provider)[-1]

    assert ["first for ada" in result_for(text) for text in ("ada", "bob", "ada")] == [True, False, True]


def test_a_subagent_whose_tool_has_no_step_is_upstream_and_is_not_the_user(provider):
    from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool

    gov = govern({"tools": {"pay": {"constraints": {"grounded": {"account": ["user"]}}}}})

    async def converse():
        async with connect(provider) as client, gov.run():
            model, config = OpenAIResponsesModel("gpt-4o", client), RunConfig(tracing_disabled=True)
            cashier = Agent("cashier", model=model, tools=[function_tool(gov.function(pay))])
            manager = Agent(
                "manager", model=model, tools=[cashier.as_tool("cashier", "Pays.", run_config=config)]
            )
            await Runner.run(manager, "Pay me.", run_config=config)

    provider.script(calls("cashier", input="Pay ZZ-1."), calls("pay", account="ZZ-1"), DONE, DONE)
    asyncio.run(converse())

    assert ("pay#1", "refused") in steps(gov)
    assert gov.report("last").steps[-1].upstream == ("gpt-4o#1", "gpt-4o#3")


def test_a_function_that_no_model_requested_is_upstream_of_the_next_request(provider):
    enrich = (gov := govern()).function(pay)

    def look(order: int):
        return order

    governed = gov.function(look)

    @functools.wraps(look)
    def with_more(order):
        return governed(order), asyncio.run(enrich("a"))

    provider.script(calls("look", order=7), DONE)
    with gov.run() as run:
        AGENTS["own loop"](provider, [with_more])

    assert run.report.steps[-1].upstream == ("gpt-4o#1", "look#1", "pay#1")


@pytest.mark.slow
@pytest.mark.parametrize("wraps", [False, True], ids=["bare", "wrapped"])
def test_in_llama_index_each_call_is_one_step(provider, wraps):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    gov = govern({"tools": {"look": {"constraints": {"max_calls_per_task": 1}}}})

    async def converse():
        llm = OpenAI("gpt-4o", api_key="key", api_base=f"{provider.url}/v1", reuse_client=True)
        agent = FunctionAgent(tools=[gov.function(look)], llm=llm)
        async with llm._get_aclient(), gov.run():
            await (gov.wrap(agent) if wraps else agent).run("Go.")

    provider.script(calls("look", order=7), calls("look", order=8), DONE)
    asyncio.run(converse())

    assert [each for each in steps(gov) if "look" in each[0]] == [("look#1", "ok"), ("look#2", "refused")]
    assert edges(gov)["look#1"] == {"gpt-4o#1"} and "TOOL_CALL_INVALID" in results_sent(provider)[1]


def test_wrap_up_ends_the_run_since_it_can_have_no_last_call(provider):
    definition = {"code": "TOOL_CALL_INVALID", "action": "wrap_up"}
    gov = govern({**STOP_AT_LIMIT, "failure_states": {"definitions": [definition]}})
    provider.default = calls("look", order=7)
    with pytest.warns(match="wrap_up cannot be applied"), pytest.raises(RunStopped) as stopped, gov.run():
        pydantic_ai(provider, [gov.function(look)])

    assert (stopped.value.failure.code, len(provider.requests)) == ("TOOL_CALL_INVALID", 1)
