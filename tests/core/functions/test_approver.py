"""`Governor(approver=...)`, for where nothing can pause."""

import asyncio
import json

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from governor import ProtocolError, RunStopped
from governor.testing import FakeClock, call
from tests.core.engine.pipeline.builders import HELLO, agent, govern, thread
from tests.core.functions import postponed
from tests.core.functions.agents import calls, connect, edges, own_loop, pydantic_agent, steps
from tests.support.providers.reply import Reply

OSLO = postponed.Address(city="Oslo")
SHIP = {"tools": {"ship": {"constraints": {"approval": "args.count > 1", "requires": "args.count < 9"}}}}
TRACK = {"tools": {"track": {"constraints": {"approval": True}}}}


def shipped(approver, protocol=SHIP, **options):
    with (gov := govern(protocol, approver=approver, **options)).run(tenant="acme"):
        return gov.function(postponed.ship)(OSLO, 2)


def edit(**args):
    return {"type": "edit", "edited_action": {"name": "ship", "args": args}}


def test_it_is_shown_the_call_and_its_approval_runs_that():
    asked = []
    assert shipped(lambda request: asked.append(request) or True) == "2 to Oslo, slow"

    (request,) = asked
    assert (request.name, request.args) == ("ship", {"to": {"city": "Oslo"}, "count": 2, "speed": "slow"})
    assert request.labels == {"tenant": "acme"} and "args.count > 1" in request.description


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (False, "APPROVAL_DENIED"),
        ({"type": "reject", "message": "Not today."}, "Not today."),
        ({"type": "respond", "message": "Sent by hand."}, "Sent by hand."),
        ({"decisions": [{"type": "approve"}]}, "2 to Oslo, slow"),
        (edit(to={"city": "Rome"}, count=3), "3 to Rome, slow"),
        (edit(to={"city": "Oslo"}, count=2, speed="fast"), "2 to Oslo, fast"),
        (edit(to={"city": "Oslo"}, count=9), "TOOL_CALL_INVALID"),
        (edit(to="Oslo", count=2), "TOOL_CALL_INVALID"),
    ],
)
def test_each_decision_is_applied(answer, expected):
    assert expected in shipped(lambda request: answer)


@pytest.mark.parametrize(
    "approver", [lambda _: None, lambda _: "no", lambda _: {"type": "edit"}, lambda _: 1 / 0]
)
def test_anything_but_a_decision_refuses_the_call(approver, caplog):
    assert json.loads(shipped(approver))["code"] == "APPROVAL_DENIED"
    assert "The approver" in caplog.records[0].message


def test_with_none_the_call_is_refused():
    with pytest.warns(match="approver="):
        assert json.loads(shipped(None))["code"] == "APPROVAL_DENIED"


def test_one_approval_covers_one_call():
    answers = iter([True, False])
    with (gov := govern(SHIP, approver=lambda _: next(answers))).run():
        ship = gov.function(postponed.ship)
        assert ["APPROVAL_DENIED" in ship(OSLO, 2) for _ in range(2)] == [False, True]


def test_the_wait_is_not_counted_against_the_runs_timeout():
    clock, protocol = FakeClock(), {**SHIP, "execution": {"timeout_seconds": 60}}
    assert shipped(lambda _: clock.advance(3600) or True, protocol, clock=clock) == "2 to Oslo, slow"


def test_it_must_be_callable():
    with pytest.raises(ProtocolError, match="approver must be a function"):
        govern(approver=True)


def test_an_async_approver_serves_sync_code():
    async def approve(request):
        await asyncio.sleep(0)
        return True

    async def on_a_loop():
        return shipped(approve)

    assert shipped(approve) == asyncio.run(on_a_loop()) == "2 to Oslo, slow"


def test_a_sync_approver_does_not_block_the_loop():
    async def track():
        async with (gov := govern(TRACK, approver=lambda _: asyncio._get_running_loop() is None)).run():
            return await gov.function(postponed.track)(1)

    assert asyncio.run(track()) == {"parcel": 1}


def test_an_async_approver_runs_on_the_applications_loop_though_the_tool_is_in_a_thread(provider):
    async def converse():
        loop = asyncio.get_running_loop()

        async def approve(request):
            return asyncio.get_running_loop() is loop

        async with (gov := govern(SHIP, approver=approve)).run(), connect(provider) as client:
            await pydantic_agent(client, [gov.function(postponed.ship)]).run("Go.")
        return gov

    provider.script(calls("ship", to={"city": "Oslo"}, count=2), Reply("Done."))
    gov = asyncio.run(converse())
    assert steps(gov)[1:3] == [("ship#1", "interrupted"), ("ship#2", "ok")]
    assert edges(gov)["gpt-4o#2"] == {"gpt-4o#1", "ship#2"}


@pytest.mark.slow
def test_an_async_approver_is_asked_even_if_the_loop_is_blocked():
    from concurrent.futures import ThreadPoolExecutor

    async def approve(request):
        return True

    async def blocking():
        with (gov := govern(SHIP, approver=approve)).run(), ThreadPoolExecutor() as pool:
            return pool.submit(gov.function(postponed.ship), OSLO, 2).result()

    assert asyncio.run(blocking()) == "2 to Oslo, slow"


def test_it_is_asked_about_a_failure():
    protocol = {"failure_states": {"definitions": [{"code": "NETWORK_ERROR", "action": "ask_human"}]}}
    answers = iter([True, False])

    @(gov := govern(protocol, approver=lambda _: next(answers))).function
    def down():
        raise ConnectionError

    with gov.run():
        assert json.loads(down())["code"] == "NETWORK_ERROR"
    assert [status for _, status in steps(gov)] == ["failed", "failed", "refused"]


def test_it_tops_up_the_budget_of_a_request(provider):
    protocol = {
        "budget": {"max_tokens": 10},
        "failure_states": {"definitions": [{"code": "BUDGET_EXCEEDED", "action": "ask_human"}]},
    }
    provider.default = Reply("Done.")
    with govern(protocol, approver=lambda request: request.name == "raise_budget").run():
        assert own_loop(provider, []) == "Done."
    with pytest.raises(RunStopped, match="declined"), govern(protocol, approver=lambda _: False).run():
        own_loop(provider, [])

    assert len(provider.requests) == 1


def test_a_graph_asks_it_only_if_it_cannot_pause():
    gov, turns = govern(SHIP, approver=lambda _: True), [call("ship", to={"city": "Oslo"}, count=2)]

    assert agent(gov, turns, [postponed.ship]).invoke(HELLO)["messages"][-2].text == "2 to Oslo, slow"
    pausing = agent(gov, turns, [postponed.ship], checkpointer=InMemorySaver())
    assert "__interrupt__" in pausing.invoke(HELLO, thread("t"))
