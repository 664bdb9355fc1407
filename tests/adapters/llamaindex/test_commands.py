"""What reads stored runs, on runs of a LlamaIndex agent."""

import asyncio
import json
from contextlib import suppress

import pytest
from llama_index.core.agent.workflow import FunctionAgent, ReActAgent

from governor.cli import main
from governor.viewer.conversation import conversation, first_request
from tests.adapters.llamaindex.parts import APPROVAL, Shop, governor, questions, react, save
from tests.support.llamaindex import call

pytestmark = pytest.mark.slow


@pytest.fixture
def command(capsys):
    def run(*args):
        with suppress(SystemExit):
            main(args)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
def test_why_names_the_tool_that_returned_bad_data_and_the_other_commands_read_its_runs(
    kind, tmp_path, command
):
    gov, shop = governor({"task": "shop"}, store=None), Shop()
    request = call if kind is FunctionAgent else react

    async def serve():
        for order, rows in enumerate([*range(40, 52), 2]):
            assert order < 12 or not gov.why("last").suspects
            shop.rows = list(range(rows))
            replies = request("look", order=order), request("pay", amount=5), f"Thought: So.\nAnswer: {rows}."
            await gov.wrap(shop.agent(*replies, kind=kind)).run(f"Pay for order {order}.")

    asyncio.run(serve())
    run = gov.report("last")

    assert gov.why(run).suspects[0].step.id == "look#1" and "look#1" in command("why", "last")
    assert "look:" in command("suggest")
    (tmp_path / "strict.yaml").write_text(
        "task: shop\ntools: {pay: {constraints: {requires: 'args.amount < 5'}}}"
    )
    assert (
        "13 runs" in (audit := command("audit", "strict.yaml")) and "tools.pay.constraints.requires" in audit
    )
    speakers = [each["speaker"] for each in conversation(run)["entries"] if each["role"] != "unknown"]
    assert speakers == ["User", "Assistant", "look", "Assistant", "pay", "Assistant"]
    assert first_request(run) == "Pay for order 12."


async def test_the_list_of_approvals_shows_how_to_answer_in_llamaindex(command):
    gov = governor(APPROVAL, store=None)
    (question,) = await questions(handler := gov.wrap(Shop().agent(call("pay", amount=5))).run("Go."))
    await save(handler)

    assert f"HumanResponseEvent(id='{question.id}'" in command("approvals")
    assert json.loads(command("approvals", "--json"))[0]["interrupt"] == question.id
