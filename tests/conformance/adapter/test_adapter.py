"""What every adapter must do. Each test runs for each adapter, sync and async."""

import ast
import json
import subprocess
import sys

import pytest

from governor import Governor, RunStopped
from tests.conformance.adapter.harness import REPLY_TOKENS, ToolRequest
from tests.support.paths import ROOT

LOOK, PAY = ToolRequest("look", {"order": 7}), ToolRequest("pay", {"amount": 5})
APPROVAL = {"tools": {"pay": {"constraints": {"approval": True}}}}


class Shop:
    def __init__(self, rows=(1, 2), outages=0):
        self.calls = []

        def look(order: int) -> dict:
            """Look up an order."""
            self.calls.append(("look", order))
            if len(self.calls) <= outages:
                raise ConnectionResetError("reset")
            return {"rows": list(rows)}

        def pay(amount: int) -> str:
            """Pay."""
            self.calls.append(("pay", amount))
            return "paid"

        self.tools = [look, pay]


def governor(protocol):
    return Governor(protocol, store="memory://")


def calls_in(gov):
    return [step for step in gov.report("last").steps if step.kind != "node"]


def code_in(result):
    return json.loads(result)["code"]


def decision(kind, **fields):
    return {"decisions": [{"type": kind, **fields}]}


def test_where_no_rule_fires_the_agent_does_what_it_does_bare(conversation):
    def observed(gov):
        chat = conversation(gov, [LOOK, PAY, "Done."], (shop := Shop()).tools)
        return chat.say("Go."), chat.tool_results(), shop.calls

    assert observed(governor({"budget": {"max_tokens": 10**6}})) == observed(None)


def test_each_call_is_a_step_downstream_of_what_fed_it(conversation):
    conversation(gov := governor({}), [LOOK, "Done."], Shop().tools).say("Go.")

    first, tool, second = calls_in(gov)
    assert [(step.kind, step.status) for step in (first, tool, second)] == [
        ("model", "ok"),
        ("tool", "ok"),
        ("model", "ok"),
    ]
    assert (json.loads(tool.input), json.loads(tool.output)) == ({"order": 7}, {"rows": [1, 2]})
    assert first.id in tool.upstream and tool.id in second.upstream
    assert (gov.report("last").status, gov.report("last").spent.tokens) == ("completed", 2 * REPLY_TOKENS)


def test_a_run_block_gives_its_id_and_labels_to_all_its_turns(conversation):
    chat = conversation(gov := governor({}), ["One.", "Two."], Shop().tools)
    with gov.run(id="both", tenant="acme"):
        chat.say("Go.")
        chat.say("Again.")

    (run,) = gov.runs()
    assert (run.id, run.labels, run.spent.tokens) == ("both", {"tenant": "acme"}, 2 * REPLY_TOKENS)


def test_a_refused_call_does_not_run_and_the_model_is_told(conversation):
    gov = governor({"tools": {"pay": {"constraints": {"max_calls_per_task": 1}}}})
    chat = conversation(gov, [PAY, PAY, "Done."], (shop := Shop()).tools)

    assert chat.say("Go.").answer == "Done."
    assert shop.calls == [("pay", 5)]
    assert code_in(chat.tool_results()[1]) == "TOOL_CALL_INVALID"


def test_a_result_that_breaks_its_contract_does_not_reach_the_model(conversation):
    gov = governor({"tools": {"look": {"spec": {"output": {"properties": {"rows": {"minItems": 1}}}}}}})
    (chat := conversation(gov, [LOOK, "Done."], Shop(rows=()).tools)).say("Go.")

    assert code_in(chat.tool_results()[0]) == "OUTPUT_INVALID"


def test_a_retry_is_another_attempt(conversation):
    rule = {"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": 2, "backoff_seconds": 0}}
    gov = governor({"tools": {"look": {"on_failure": [rule]}}})
    (chat := conversation(gov, [LOOK, "Done."], Shop(outages=1).tools)).say("Go.")

    assert [(step.attempt, step.status) for step in calls_in(gov) if step.kind == "tool"] == [
        (1, "failed"),
        (2, "ok"),
    ]
    assert ast.literal_eval(chat.tool_results()[0]) == {"rows": [1, 2]}  # Not every framework writes JSON.


def test_a_fallback_value_replaces_a_failed_result(conversation):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "use_value", "target": {"rows": []}}
    chat = conversation(
        governor({"tools": {"look": {"on_failure": [rule]}}}), [LOOK, "Done."], Shop(outages=1).tools
    )
    chat.say("Go.")

    assert json.loads(chat.tool_results()[0]) == {"rows": []}


def test_an_action_can_call_another_tool(conversation):
    rule = {"code": "NETWORK_ERROR", "fallback_action": "call_tool", "target": "pay", "args": {"amount": "1"}}
    shop = Shop(outages=1)
    conversation(governor({"tools": {"look": {"on_failure": [rule]}}}), [LOOK, "Done."], shop.tools).say(
        "Go."
    )

    assert shop.calls == [("look", 7), ("pay", 1)]


def test_an_error_that_the_protocol_does_not_name_goes_where_it_does_bare(conversation):
    def observed(gov):
        chat = conversation(gov, [LOOK, "Done."], Shop(outages=1).tools)
        try:
            chat.say("Go.")
        except ConnectionResetError:
            return "failed", None
        return "completed", chat.tool_results()  # Some frameworks tell the model instead.

    status, _ = bare = observed(None)
    assert observed(gov := governor({})) == bare
    assert (gov.report("last").status, calls_in(gov)[1].status) == (status, "failed")


def test_output_is_clamped_to_what_the_budget_has_left(conversation):
    (chat := conversation(governor({"budget": {"max_tokens": 2000}}), ["Done."], [])).say("Go.")

    (limit,) = chat.output_limits()
    assert 1500 < limit < 2000


def test_a_stop_raises_and_the_thread_takes_a_next_turn(conversation):
    gov = governor({"budget": {"allocations": {"llm": {"max_calls": 2}}}})
    chat = conversation(gov, [LOOK, LOOK, "Done."], Shop().tools)
    with pytest.raises(RunStopped) as stopped:
        chat.say("Go.")

    assert (stopped.type, stopped.value.failure.code) == (RunStopped, "BUDGET_EXCEEDED_LLM")
    assert stopped.value.report.status == "stopped"
    assert len(chat.tool_results()) == 2 and None not in chat.tool_results()
    assert chat.say("Again.").answer == "Done."


def test_finish_returns_the_reason_instead_of_raising(conversation):
    chat = conversation(governor({"execution": {"max_steps": 1}}), [LOOK, "Done."], Shop().tools)

    assert "execution.max_steps" in chat.say("Go.").answer


def test_an_argument_can_be_grounded_in_what_the_user_said(conversation):
    gov = governor({"tools": {"pay": {"constraints": {"grounded": ["amount"]}}}})
    shop = Shop()
    conversation(gov, [ToolRequest("pay", {"amount": 6}), PAY, "Done."], shop.tools).say("Pay 5.")

    assert shop.calls == [("pay", 5)]


def test_an_untrusted_result_taints_the_calls_after_it(conversation):
    gov = governor({"tools": {"pay": {"untrusted": True, "constraints": {"requires": "!tainted"}}}})
    shop = Shop()
    conversation(gov, [PAY, ToolRequest("pay", {"amount": 6}), "Done."], shop.tools).say("Pay 5.")

    assert shop.calls == [("pay", 5)]


@pytest.mark.parametrize(
    ("answer", "paid"),
    [
        (decision("approve"), [("pay", 5)]),
        (decision("edit", edited_action={"name": "pay", "args": {"amount": 3}}), [("pay", 3)]),
        (decision("reject"), []),
    ],
    ids=["approve", "edit", "reject"],
)
def test_an_approval_pauses_the_run_and_its_answer_continues_it(conversation, answer, paid):
    chat = conversation(gov := governor(APPROVAL), [PAY, "Done."], (shop := Shop()).tools)

    (question,) = chat.say("Go.").questions.values()
    assert question["action_requests"][0]["args"] == {"amount": 5}
    assert (shop.calls, gov.report("last").status) == ([], "waiting")

    assert (chat.resume(answer).answer, shop.calls) == ("Done.", paid)
    assert [(run.status, run.spent.tokens) for run in gov.runs()] == [("completed", 2 * REPLY_TOKENS)]


def test_the_loop_adapter_works_without_langchain_being_imported():
    program = """
import sys, types
from governor import Governor
from governor.adapter import registry
from tests.conformance.adapter.loop_harness import LoopHarness

registry.ADAPTERS["tests.conformance.adapter.loop_framework"] = "tests.conformance.adapter.loop_adapter:LoopAdapter"
drive = types.SimpleNamespace(invoke=lambda agent, text: agent.invoke(text))
with Governor({"budget": {"max_tokens": 1000}}, store="memory://") as gov:
    print(LoopHarness(drive, gov, ["Done."], []).say("Go.").answer, gov.report("last").spent.tokens)
print([name for name in sys.modules if "langchain" in name or "langgraph" in name])
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"Done. {REPLY_TOKENS}", "[]"], done.stderr
