import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware
from langchain_core.tools import tool
from pydantic import ValidationError

from governor import Governor, ProtocolError
from governor.testing import ScriptedModel, call
from tests.core.health.builders import QUESTION, TEXT, Service, answer, code, failures


@pytest.fixture
def gov(url, clock):
    return Governor({"task": "shop"}, store=url, clock=clock)


@pytest.fixture
def service():
    return Service()


def in_code(parameter):
    functions = {"query": lambda query: "found", "text": lambda text: "found"}
    return tool("search", description="Searches.")(functions[parameter])


def test_the_first_sight_pins_and_later_ones_are_compared(check, store_url, service):
    gov = Governor(store=store_url)
    versions = [service.tool(), service.tool(), service.tool(description="Finds."), service.tool("q")]
    found = [check(gov, [each])["search"] for each in (*versions, versions[-1], versions[0])]
    assert [each.verdict for each in found] == ["new", "ok", "compatible", "breaking", "breaking", "ok"]
    assert found[3].reasons == ("`query` is gone", "`q` is newly required")
    with pytest.raises(ValidationError, match="frozen"):
        found[3].verdict = "ok"


def test_a_renamed_parameter_is_refused_before_the_call_and_a_rewording_is_not(drive, gov, service):
    assert code(drive, gov.wrap(service.tool())) == "found"
    assert code(drive, gov.wrap(service.tool(description="Finds."))) == "found"
    refusal = answer(drive, gov.wrap(service.tool("q")))
    assert (refusal["code"], service.calls) == ("TOOL_DRIFTED", 2)
    assert "`query` is gone" in refusal["error_message"]
    assert "`governor tools --task shop --accept search`" in refusal["error_message"]


def test_a_tool_that_is_supplied_while_the_agent_runs_is_checked(drive, gov, service):
    versions = iter([service.tool(), service.tool("q")])

    class Supplying(AgentMiddleware):
        def wrap_tool_call(self, request, handler):
            return handler(request.override(tool=next(versions)))

        async def awrap_tool_call(self, request, handler):
            return await self.wrap_tool_call(request, handler)

    model = ScriptedModel([call("search", query="a"), call("search", query="b"), "Done."])
    drive.invoke(gov.wrap(create_agent(model, [], middleware=[Supplying()])), QUESTION)
    assert ([each.step for each in failures(gov, "TOOL_DRIFTED")], service.calls) == (["search#2"], 1)


def test_a_tool_in_code_is_held_to_a_pin_only_once_it_has_been_checked(drive, check, gov, service):
    assert code(drive, gov.wrap(service.tool())) == "found"
    assert (
        code(drive, gov.wrap(in_code("query"))) == code(drive, gov.wrap(in_code("text")), text="a") == "found"
    )
    check(gov, [service.tool()])
    assert code(drive, gov.wrap(in_code("text")), text="a") == "TOOL_DRIFTED"


def test_wrapping_a_tool_does_not_change_its_definition(check, gov):
    def search(query: str) -> str:
        """Searches."""

    found = [check(gov, each)["search"].verdict for each in ([search], [gov.tool(search)], tool(search))]
    assert found == ["new", "ok", "ok"]


def test_an_acceptance_elsewhere_takes_effect_within_a_second(drive, gov, service, cli, url, clock):
    old, new = gov.wrap([service.tool(), service.tool("q")])
    assert [code(drive, old), code(drive, new, q="a")] == ["found", "TOOL_DRIFTED"]
    assert cli("tools", "--accept", "search", "--store", url).code == 0
    clock.advance(1)
    assert code(drive, new, q="a") == "found"
    assert "must load its tools again" in answer(drive, old)["error_message"]


def test_accepting_a_compatible_change_blocks_no_older_tool_object(drive, gov, service, cli, url, clock):
    old, new = gov.wrap([service.tool(), service.tool(page=TEXT)])
    assert [code(drive, old), code(drive, new)] == ["found", "found"]
    assert "`page` is a new optional parameter" in cli("tools", "--accept", "search", "--store", url).out
    clock.advance(1)
    assert [code(drive, old), code(drive, new)] == ["found", "found"]


def test_what_a_check_finds_binds_tool_objects_that_were_loaded_earlier(
    drive, check, gov, service, url, clock
):
    loaded = gov.wrap(service.tool())
    assert code(drive, loaded) == "found"
    checker = Governor({"task": "shop"}, store=url)
    for served, expected in ((service.tool("q"), "TOOL_DRIFTED"), (service.tool(), "found")):
        check(checker, [served])
        clock.advance(1)
        assert code(drive, loaded) == expected


def test_a_tool_object_that_is_newer_than_the_last_check_is_judged_by_the_pin(drive, check, gov, service):
    check(gov, [service.tool()])
    assert code(drive, gov.wrap(service.tool(page=TEXT))) == "found"


def test_each_task_has_its_own_pins(drive, gov, url, service):
    other = Governor({"task": "bank"}, store=url)
    assert (
        code(drive, gov.wrap(service.tool())) == code(drive, other.wrap(service.tool("q")), q="a") == "found"
    )


@pytest.mark.parametrize(("protocol", "noted"), [(None, []), ({"mode": "shadow"}, [True])])
def test_drift_blocks_nothing_unless_a_protocol_is_enforced(drive, check, service, protocol, noted):
    gov = Governor(protocol, store="memory://")
    check(gov, [service.tool()])
    assert code(drive, gov.wrap(service.tool("q")), q="a") == "found"
    assert [each.shadow for each in failures(gov, "TOOL_DRIFTED")] == noted


def test_a_healthy_tool_does_not_ask_the_store_on_each_call(drive, gov, service, monkeypatch):
    search = gov.wrap(service.tool())
    code(drive, search)
    asked = []
    for method in ("get", "get_all"):
        real = getattr(gov._engine.store, method)
        spy = lambda *args, real=real: asked.append(args[0]) or real(*args)  # noqa: E731
        monkeypatch.setattr(gov._engine.store, method, spy)
    for seconds in (0, *[3600] * 9):  # The cache has expired for the first call only.
        monkeypatch.setattr("governor.health.monitor.CACHE_SECONDS", seconds)
        code(drive, search)
    assert len([space for space in asked if "shop" in space]) == 3


def test_a_served_tool_works_while_the_store_is_down(drive, tmp_path, service):
    (tmp_path / "bad.db").write_text("This is no database." * 100)
    assert code(drive, Governor({}, store=f"sqlite:///{tmp_path}/bad.db").wrap(service.tool())) == "found"


@pytest.mark.parametrize("tools", ["search", None, {"search": 1}, [3], lambda: "search"])
def test_what_is_no_list_of_tools_is_refused(check, gov, tools):
    with pytest.raises(ProtocolError, match=r"list of tools|A tool is a function"):
        check(gov, tools)


def test_two_different_tools_of_one_name_are_refused(check, gov, service):
    with pytest.raises(ProtocolError, match="Two of these tools are named search"):
        check(gov, [service.tool(), service.tool("q")])
