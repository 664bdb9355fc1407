import asyncio
import threading

import pytest
from langchain_core.tools import ToolException

from governor import Governor, GovernorError, ProtocolError
from governor.testing import ScriptedModel
from tests.core.health.builders import QUESTION, Service, answer, code, offered, request


@pytest.fixture
def gov(url, clock):
    return Governor({}, store=url, clock=clock)


def asynchronous(function):
    async def probe():
        await asyncio.sleep(0)
        return function()

    return probe


@pytest.mark.parametrize("kind", [lambda function: function, asynchronous], ids=["function", "coroutine"])
def test_a_tool_whose_probe_fails_is_refused_and_withheld_until_it_recovers(drive, check, gov, clock, kind):
    service, ping = Service(), Service(ConnectionError("refused"))
    tools = [service.tool(), service.tool(name="other")]
    found = check(gov, tools, probes={"search": kind(ping)})
    assert [each.verdict for each in found.values()] == ["unhealthy", "new"]
    assert found["search"].reasons[0] == "its probe failed (ConnectionError: refused)"
    ping.error = None
    assert (code(drive, gov.wrap(tools[0])), offered(drive, gov, tools)) == ("TOOL_UNAVAILABLE", ["other"])
    assert (service.calls, ping.calls) == (0, 1)
    clock.advance(30)
    assert (offered(drive, gov, tools), code(drive, gov.wrap(tools[0]))) == (["search", "other"], "found")
    assert ping.calls == 2


def test_a_governed_agents_briefing_leaves_out_a_tool_that_is_down(drive, check, gov):
    model, tools = ScriptedModel(["Done."]), [Service().tool(), Service().tool(name="other")]
    check(gov, tools, probes={"search": lambda: False})
    drive.invoke(gov.agent(model, tools), QUESTION)
    assert "you can use now: other." in model.requests[0].messages[-1].text


def test_a_probe_that_hangs_fails_at_its_timeout(check, gov):
    release, service = threading.Event(), Service()
    probes = {"a": release.wait, "b": lambda: asyncio.sleep(60), "c": lambda: False}
    found = check(gov, [service.tool(name=name) for name in probes], probes=probes, timeout=0.3)
    release.set()
    overdue = "its probe failed (TimeoutError: no answer within 0.3 seconds)"
    assert [each.reasons[0] for each in found.values()] == [overdue, overdue, "its probe returned False"]


def test_sample_arguments_call_an_idempotent_tool_outside_any_run(check, gov):
    service = Service(ToolException("no index"))
    search = gov.tool(service.tool().model_copy(update={"handle_tool_error": True}), idempotent=True)
    with gov.run() as run:
        assert "no index" in check(gov, [search], probes={"search": {"query": "a"}})["search"].reasons[0]
        service.error = None
        assert check(gov, [search])["search"].verdict == "ok"
    assert (service.calls, run.report.steps) == (2, ())


def test_a_probe_can_call_the_governed_tool_while_that_is_down(drive, check, gov, clock):
    service = Service(ConnectionError())
    search = gov.wrap(service.tool())
    check(gov, [search], probes={"search": lambda: search.invoke({"query": "a"})})
    assert code(drive, search) == "TOOL_UNAVAILABLE"
    service.error = None
    clock.advance(30)
    assert code(drive, search) == "found"


def test_a_failed_call_has_the_tool_probed_before_the_next(drive, check, gov):
    service = Service()
    search = gov.wrap(service.tool())
    check(gov, [search], probes={"search": service})
    service.error = ConnectionError()
    assert [code(drive, search), code(drive, search)] == ["ConnectionError", "TOOL_UNAVAILABLE"]


def test_parallel_calls_wait_for_one_probe(drive, check, gov, clock):
    ping, search = Service(), gov.wrap(Service().tool())
    check(gov, [search], probes={"search": ping})
    ping.error, ping.during = ConnectionError(), lambda: threading.Event().wait(0.1)
    clock.advance(30)
    assert {each.status for each in drive.batch(search, [request(search)] * 4)} == {"error"}
    assert ping.calls == 2


def test_another_process_goes_by_a_failed_probe_for_a_while(drive, check, gov, url, clock, cli):
    search = Service().tool()
    check(Governor({}, store=url, clock=clock), [search], probes={"search": lambda: False})
    assert code(drive, gov.wrap(search)) == "TOOL_UNAVAILABLE"
    clock.advance(30)
    assert cli("tools", "--store", url).code == 1
    assert code(drive, gov.wrap(search)) == "found"
    assert cli("tools", "--store", url).code == 0


def test_a_listing_shows_tools_that_are_retired_or_added(drive, check, gov, clock):
    service = Service()
    listed = [service.tool()]
    search = gov.wrap(listed[0])
    assert check(gov, listed.copy)["search"].verdict == "new"
    listed[0] = service.tool(name="find")
    clock.advance(30)
    assert "its server no longer lists it" in answer(drive, search)["error_message"]
    found = check(gov, listed.copy)
    assert {name: each.verdict for name, each in found.items()} == {"search": "unhealthy", "find": "ok"}


def test_a_listing_that_fails_the_first_time_is_an_error(check, gov):
    with pytest.raises(GovernorError, match="cannot be listed: ConnectionError: refused"):
        check(gov, Service(ConnectionError("refused")))


@pytest.mark.parametrize(
    "protocol",
    [
        {"mode": "shadow"},
        {
            "tools": {
                "search": {
                    "on_failure": [{"code": "TOOL_UNAVAILABLE", "fallback_action": "use_value", "target": 1}]
                }
            }
        },
    ],
    ids=["in shadow mode", "with a fallback"],
)
def test_a_tool_that_is_down_is_still_offered(drive, check, protocol):
    gov, tools = Governor(protocol, store="memory://"), [Service().tool()]
    assert check(gov, tools, probes={"search": lambda: False})["search"].verdict == "unhealthy"
    assert offered(drive, gov, tools) == ["search"]


def test_a_probes_error_is_redacted(check, gov):
    found = check(gov, [Service().tool()], probes={"search": Service(OSError("bad login, password=hunter2"))})
    assert "bad login" in found["search"].reasons[0]
    assert "hunter2" not in found["search"].reasons[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": {"serch": print}}, "Did you mean .search."),
        ({"probes": {"search": {"query": "a"}}}, "not declared idempotent"),
        ({"probes": {"search": "a"}}, "must be a function, or a dict"),
        ({"probes": [print]}, "probes maps a tool's name"),
        ({"every": -1}, "every is a number of seconds"),
        ({"timeout": 0}, "timeout is a number of seconds"),
    ],
)
def test_bad_options_are_refused(gov, options, message):
    service = Service()
    with pytest.raises(ProtocolError, match=message):
        gov.check_tools([service.tool()], **options)
    assert service.calls == 0
