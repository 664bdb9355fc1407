import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from governor import Governor, ProtocolError
from governor.testing import Delay, FakeClock, ScriptedModel, call, inject

SEARCH = {
    "spec": {"output": {"type": "array", "minItems": 1}},
    "constraints": {"timeout_seconds": 10},
    "on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": 3}}],
}


@tool
def search() -> list[str]:
    """Search."""
    return ["real"]


@tool
def other() -> str:
    """Another tool."""
    return "other"


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def gov(clock):
    return Governor({"tools": {"search": SEARCH}}, store="memory://", clock=clock)


@pytest.fixture
def outcomes(gov, drive):
    """Runs an agent that was wrapped beforehand, and gives each attempt's failure or else its result."""
    model = ScriptedModel([call("other"), call("search"), "done"], repeat=True)
    agent = gov.wrap(create_agent(model, [search, other]))

    def run():
        drive.invoke(agent, {"messages": [("user", "go")]})
        attempts = [step for step in gov.report("last").steps if step.name == "search"]
        return [step.failures[0].code if step.failures else step.output for step in attempts]

    return run


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ([ConnectionError(), ConnectionError], ["NETWORK_ERROR", "NETWORK_ERROR", '["real"]']),
        ([["injected"]], ['["injected"]']),
        ([[]], ["OUTPUT_INVALID"]),
        ([Delay(9)], ['["real"]']),
        ([Delay(3600)], ["TIMEOUT"]),
    ],
)
def test_faults_take_the_step_path_in_turn(gov, outcomes, faults, expected):
    with inject(gov, "search", *faults):
        assert outcomes() == expected


def test_a_delay_passes_on_the_governors_clock(gov, clock, outcomes):
    with inject(gov, "search", Delay(9)):
        outcomes()
    assert clock.slept == [9]


def test_unused_faults_end_with_the_block(gov, outcomes):
    with inject(gov, "search", [], []):
        outcomes()
    assert outcomes() == ['["real"]']


def test_a_tool_that_never_ran_is_an_error(gov, outcomes):
    with pytest.raises(ProtocolError, match="'serach'"), inject(gov, "serach", []):
        outcomes()


def test_the_clock_moves_only_when_told():
    clock = FakeClock(100)
    clock.advance(1)
    clock.sleep(3600)
    asyncio.run(clock.asleep(7200))
    assert (clock.now(), clock.slept) == (10_901, [3600, 7200])
    with pytest.raises(ProtocolError, match="forward"):
        clock.advance(-1)


def test_the_clock_counts_every_threads_sleep():
    clock = FakeClock(0)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(clock.sleep, [1] * 2000))
    assert clock.now() == len(clock.slept) == 2000
