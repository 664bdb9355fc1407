"""What follows a node's failure."""

from typing import TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, RunStopped, StepFailed
from governor.testing import FakeClock
from tests.core.engine.rules.support import APPROVE, DOWN, REJECT, THREAD, chain, make_tools


class State(TypedDict, total=False):
    key: str
    found: str
    done: bool


@pytest.fixture(params=["wrap", "decorator"])
def pipeline(request, drive):
    """`fetch` and then `close`. Gives a function that runs them, and the log of tool calls."""

    def make(entry, *outcomes, **protocol):
        gov = Governor({"nodes": {"fetch": entry}, **protocol}, store="memory://", clock=FakeClock())
        left, ran = list(outcomes), []
        gov.wrap(make_tools(ran))

        def fetch(state):
            if isinstance(outcome := left.pop(0), Exception):
                raise outcome
            return {"found": outcome}

        def close(state):
            return {"done": True}

        decorate, wrap = (
            (gov.node, lambda graph: graph) if request.param == "decorator" else (lambda f: f, gov.wrap)
        )
        graph = wrap(chain(decorate(fetch), decorate(close), state=State, checkpointer=InMemorySaver()))
        return lambda input=None: drive.invoke(graph, input or {"key": "a"}, THREAD), ran

    return make


def falling_back(action, **more):
    return {"on_failure": [{"code": "NETWORK_ERROR", "fallback_action": action, **more}]}


@pytest.mark.parametrize(
    ("entry", "state"),
    [
        (falling_back("stop_and_report", retry_policy={}), {"found": "second", "done": True}),
        (falling_back("continue_with_log"), {"done": True}),
        (falling_back("use_value", target={"found": "nothing"}), {"found": "nothing", "done": True}),
        (falling_back("finish"), {}),
    ],
    ids=["retry", "continue_with_log", "use_value", "finish"],
)
def test_actions_that_return_a_state(pipeline, entry, state):
    run, _ = pipeline(entry, DOWN, "second")
    assert run() == {"key": "a", **state}


@pytest.mark.parametrize(
    ("action", "error"), [("retry_or_degrade", StepFailed), ("stop_and_report", RunStopped)]
)
def test_actions_that_raise(pipeline, action, error):
    run, _ = pipeline(falling_back(action), DOWN)
    with pytest.raises(error) as caught:
        run()
    assert (caught.value.failure.code, caught.value.failure.step) == ("NETWORK_ERROR", "fetch#1")


def test_use_cached_if_available(pipeline):
    run, _ = pipeline(falling_back("use_cached_if_available"), "first", DOWN, DOWN)
    given = {"key": "a", "found": "", "done": False}
    run(given)
    assert run(given)["found"] == "first"
    with pytest.raises(StepFailed):
        run({**given, "key": "b"})


def test_call_tool(pipeline):
    run, ran = pipeline(falling_back("call_tool", target="escalate", args={"reason": "args.key"}), DOWN)
    assert (run(), ran) == ({"key": "a", "done": True}, [("escalate", "a")])


@pytest.mark.parametrize(
    ("entry", "outcomes"),
    [(falling_back("ask_human"), [DOWN, "it"]), ({"constraints": {"approval": True}}, ["it"])],
)
def test_a_person_lets_a_node_run_or_not(pipeline, entry, outcomes):
    run, _ = pipeline(entry, *outcomes * 2)
    assert "__interrupt__" in run()
    assert run(Command(resume={"decisions": [APPROVE]}))["found"] == "it"
    assert "__interrupt__" in run()
    with pytest.raises(StepFailed):
        run(Command(resume={"decisions": [REJECT]}))


@pytest.mark.parametrize(
    ("constraints", "code"),
    [
        ({"requires": "args.key == 'b'"}, "INPUT_INVALID"),
        ({"after": ["look"]}, "INPUT_INVALID"),
        ({"ensures": "result.found == 'other'"}, "OUTPUT_INVALID"),
    ],
)
def test_a_node_is_held_to_its_constraints(pipeline, constraints, code):
    run, _ = pipeline({"constraints": constraints}, "it")
    with pytest.raises(StepFailed, match=code):
        run()


def test_a_node_can_enter_a_final_state(pipeline):
    run, _ = pipeline({"enters": "FOUND"}, "it", failure_states={"states": {"FOUND": {"final": True}}})
    assert run() == {"key": "a", "found": "it"}


@pytest.mark.parametrize("governed", [True, False])
def test_retrying_a_node_does_not_repeat_a_tool_call_inside_it(drive, governed):
    protocol = {"nodes": {"work": falling_back("continue_with_log", retry_policy={})}}
    gov, ran, attempts = Governor(protocol, store="memory://", clock=FakeClock()), [], []
    pay = make_tools(ran)[2]

    def work(state):
        attempts.append((gov.wrap(pay) if governed else pay).invoke({"amount": 5}))
        raise DOWN

    drive.invoke(gov.wrap(chain(work, state=State)), {})
    assert (ran, attempts) == ([("pay", 5)], ["pay 5"] * (3 if governed else 1))
