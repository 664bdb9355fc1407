import pytest

from governor import Governor
from tests.core.health.builders import Service, code, failures


@pytest.fixture
def calls(drive, clock, url):
    """`calls(entry, pattern)` makes a call for each letter, with a new Governor: fine (.), slow or failing."""

    def make(entry, pattern):
        gov, service = Governor({"tools": {"search": entry}}, store=url, clock=clock), Service()
        search = gov.wrap(service.tool())
        with gov.run() as run:
            for letter in pattern:
                service.error = OSError() if letter == "f" else None
                service.during = lambda letter=letter: clock.advance(letter == "s")
                assert code(drive, search) == ("OSError" if letter == "f" else "found")
        return [each for each in failures(gov, "SLO_BREACHED") if each in run.report.failures]

    return make


FAST, SOUND = {"slo": {"p95_ms": 800}}, {"slo": {"max_failure_rate": 0.01}}


def test_a_slow_tool_is_reported_once_it_has_enough_calls_and_then_only_now_and_again(calls, clock):
    (notice,) = calls(FAST, "s" * 30)
    assert (notice.step, notice.level, notice.action) == ("search#20", "WARNING", "continue_with_log")
    assert "20 of its last 20 calls took longer than its p95_ms of 800" in notice.message
    clock.advance(300)
    assert [each.step for each in calls(FAST, ".ss")] == ["search#2"]


def test_failures_are_counted_across_processes(calls):
    assert calls(SOUND, "f." * 9) == []
    (notice,) = calls(SOUND, ".f")
    assert "10 of its last 20 calls failed, and its max_failure_rate is 0.01" in notice.message


def test_a_few_bad_calls_that_chance_explains_are_no_breach(calls):
    assert calls({"slo": {"p95_ms": 800, "max_failure_rate": 0.01}}, "." * 17 + "ssf") == []


def test_waiting_for_a_turn_is_not_the_tools_latency(calls, clock):
    assert calls({**FAST, "constraints": {"rate_limit": "1 call per 2 seconds"}}, "." * 21) == []
    assert len(clock.slept) == 20


def test_a_breach_ends_when_the_tool_recovers(calls, cli, url):
    lenient = {"slo": {"max_failure_rate": 0.2}}
    assert len(calls(lenient, "." * 10 + "f" * 10)) == 1
    assert cli("tools", "--json", "--store", url).json[0]["health"] == "degraded"
    calls(lenient, "." * 30)
    assert cli("tools", "--json", "--store", url).json[0]["health"] == "ok"
