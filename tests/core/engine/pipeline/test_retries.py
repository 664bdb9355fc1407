"""Who is retried, when, and what a fallback does once no attempt is left."""

import pytest

from governor import StepFailed
from governor.testing import FakeClock, call
from tests.core.engine.pipeline.builders import (
    HELLO,
    Body,
    agent,
    answers,
    failures,
    govern,
    line,
    steps,
    told,
)


def on(code, fallback=None, **policy):
    return {"on_failure": [{"code": code, "retry_policy": policy, "fallback_action": fallback}]}


class TooManyRequests(Exception):
    status_code = 429

    def __init__(self, retry_after=None):
        self.headers = {"Retry-After": retry_after}


@pytest.mark.parametrize("protocol", [None, {}, {"tools": {"find": {"idempotent": True, **on("TIMEOUT")}}}])
def test_an_exception_that_the_protocol_does_not_name_goes_on_as_it_is(drive, protocol):
    gov, find = govern(protocol), Body(error := ConnectionError("down"))
    with pytest.raises(ConnectionError) as caught:
        drive.invoke(agent(gov, [call("find")], [find.tool("find")]), HELLO)
    assert (caught.value, len(find.calls)) == (error, 1)
    assert (gov.report("last").status, failures(gov)) == ("failed", [("NETWORK_ERROR", "raise")])


@pytest.mark.parametrize(
    ("policy", "waits"),
    [
        ({}, [0.5, 1]),
        ({"max_attempts": 4, "backoff_seconds": 2, "backoff_factor": 3}, [2, 6, 18]),
        ({"max_attempts": 1}, []),
    ],
)
def test_retries_back_off_and_then_the_model_is_told(drive, policy, waits):
    clock, find = FakeClock(), Body(ConnectionError("down"))
    gov = govern({"tools": {"find": on("TOOL_CALL_NETWORK_ERROR", **policy)}}, clock=clock)
    assert told(drive.invoke(agent(gov, [call("find")], [find.tool("find")]), HELLO)) == ["NETWORK_ERROR"]

    assert len(find.calls) == len(waits) + 1
    assert all(wait < slept < wait * 1.3 for wait, slept in zip(waits, clock.slept, strict=True))
    assert [action for _, action in failures(gov)] == ["retry"] * len(waits) + ["retry_or_degrade"]
    assert [step.attempt for step in steps(gov, "tool")] == list(range(1, len(waits) + 2))


def test_retry_after_wins_over_the_backoff(drive):
    clock = FakeClock()
    gov = govern({"tools": {"find": on("RATE_LIMITED")}}, clock=clock)
    assert drive.invoke(gov.wrap(Body(TooManyRequests("7"), "ok").tool("find")), {}) == "ok"
    assert clock.slept == [7]


@pytest.mark.parametrize("way", ["protocol", "code", "own policy"])
def test_a_tool_is_retried_if_idempotent_or_named(drive, way):
    own = {"protocol": {"idempotent": True}, "own policy": on("TIMEOUT")}.get(way, {})
    gov = govern({"tools": {"*": on("TIMEOUT"), "find": own}})
    find = Body(TimeoutError(), "ok").tool("find")
    find = gov.tool(find, idempotent=True) if way == "code" else find
    assert told(drive.invoke(agent(gov, [call("find")], [find]), HELLO)) == ["ok"]


@pytest.mark.parametrize("own", [{}, on("NETWORK_ERROR")], ids=["no policy", "one for another code"])
def test_a_payment_that_times_out_runs_once_and_its_outcome_is_called_unknown(drive, own):
    pay, gov = Body(TimeoutError()), govern({"tools": {"*": on("TIMEOUT"), "pay": own}})
    [answer] = answers(drive.invoke(agent(gov, [call("pay")], [pay.tool("pay")]), HELLO))
    assert (len(pay.calls), answer["code"]) == (1, "TIMEOUT")
    assert "outcome is unknown" in answer["error_message"]


def test_a_retry_is_admitted_again(drive):
    find = Body(ConnectionError())
    gov = govern({"tools": {"find": on("NETWORK_ERROR", max_attempts=5) | {"constraints": {"max_calls": 2}}}})
    assert told(drive.invoke(agent(gov, [call("find")], [find.tool("find")]), HELLO)) == ["TOOL_CALL_INVALID"]
    assert len(find.calls) == 2


def test_a_bad_result_can_be_retried_but_bad_arguments_are_not(drive):
    rules = on("OUTPUT_INVALID")["on_failure"] + on("TOOL_CALL_INVALID")["on_failure"]
    spec = {"input": {"required": ["q"]}, "output": {"minItems": 1}}
    gov = govern({"tools": {"find": {"spec": spec, "on_failure": rules}}})
    state = drive.invoke(agent(gov, [call("find"), call("find", q=1)], [Body([], [1]).tool("find")]), HELLO)
    assert told(state) == ["TOOL_CALL_INVALID", [1]]
    assert failures(gov) == [("TOOL_CALL_INVALID", "retry_or_degrade"), ("OUTPUT_INVALID", "retry")]


def test_a_node_is_retried_and_then_its_failure_is_raised(drive):
    gov = govern({"nodes": {"work": on("NETWORK_ERROR", max_attempts=2)}})
    error = ConnectionError("down")
    graph = gov.wrap(line(work=Body(error, {"n": 1}, error)))
    assert drive.invoke(graph, {}) == {"n": 1}
    with pytest.raises(StepFailed, match="NETWORK_ERROR at work#2") as caught:
        drive.invoke(graph, {})
    assert caught.value.__cause__ is error


@pytest.mark.parametrize("wrapped", [True, False], ids=["governed tool", "observed tool"])
@pytest.mark.parametrize("varying", [False, True], ids=["same arguments", "new arguments"])
def test_a_retried_node_does_not_repeat_a_tools_effect(drive, wrapped, varying):
    gov, pay, after = (
        govern({"nodes": {"work": on("NETWORK_ERROR")}}),
        Body("paid"),
        Body(ConnectionError(), 1),
    )
    paying = gov.wrap(pay.tool("pay")) if wrapped else pay.tool("pay")

    def work(state):
        return {"text": paying.invoke({"reference": len(after.calls) * varying}), "n": after(state)}

    graph = gov.wrap(line(work=work))
    if wrapped and not varying:
        assert drive.invoke(graph, {}) == {"text": "paid", "n": 1}
    else:
        with pytest.raises(StepFailed):
            drive.invoke(graph, {})
    assert len(pay.calls) == 1


@pytest.mark.parametrize(("header", "pause"), [(None, 5), ("12", 12)])
def test_pause_and_continue_waits_and_then_tells_the_model(drive, header, pause):
    clock, search = FakeClock(), Body(TooManyRequests(header))
    rule = {"code": "RATE_LIMITED", "fallback_action": "pause_and_continue", "backoff_seconds": 5}
    gov = govern({"tools": {"search": {"on_failure": [rule]}}}, clock=clock)
    assert told(drive.invoke(agent(gov, [call("search")], [search.tool("search")]), HELLO)) == [
        "RATE_LIMITED"
    ]
    assert (clock.slept, len(search.calls)) == ([pause], 1)
    assert failures(gov) == [("RATE_LIMITED", "pause_and_continue")]


def test_arguments_marked_unreachable_are_refused_for_the_rest_of_the_run(drive):
    fetch = Body(TimeoutError(), "ok")
    gov = govern({"tools": {"fetch": on("TIMEOUT", "mark_unreachable_and_continue", max_attempts=1)}})
    governed = agent(gov, [call("fetch", page=page) for page in (1, 2, 1)], [fetch.tool("fetch")])
    assert told(drive.invoke(governed, HELLO)) == ["TIMEOUT", "ok", "TOOL_UNAVAILABLE"]
    assert fetch.calls == [{"page": 1}, {"page": 2}]
    assert told(drive.invoke(governed, HELLO)) == ["ok"] * 3
