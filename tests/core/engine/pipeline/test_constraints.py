"""Limits on which calls are made, how often and for how long."""

import asyncio
import threading
import time
import warnings

import pytest
from langchain_core.callbacks import BaseCallbackHandler

from governor import RunStopped, StepFailed
from governor.testing import FakeClock, ScriptedModel, call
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
from tests.support.openai_server import Reply
from tests.support.warned import user_warnings


def constrained(name, clock=None, section="tools", **constraints):
    return govern({section: {name: {"constraints": constraints}}}, clock=clock or FakeClock())


@pytest.fixture
def hang():
    """Blocks until the test is over."""
    over = threading.Event()
    yield lambda: over.wait(60)
    over.set()


@pytest.mark.parametrize("key", ["max_calls_per_task", "max_calls"])
def test_of_32_parallel_calls_10_run_and_all_are_answered(drive, key):
    search, gov = Body(), constrained("search", **{key: 10})
    governed = agent(gov, [[call("search", page=page) for page in range(32)]], [search.tool("search")])
    for runs in (1, 2):  # The limit is for one run.
        state = drive.invoke(governed, HELLO)
        assert sorted(told(state)) == ["TOOL_CALL_INVALID"] * 22 + ["ok"] * 10
        assert len(search.calls) == 10 * runs
    assert "max_calls_per_task" in gov.report("last").failures[0].message


def test_a_refused_call_does_not_use_up_the_limit(drive):
    search = Body().tool("search", {"properties": {}, "required": ["q"]})
    turns = [call("search"), call("search", q=1), call("search", q=2)]
    state = drive.invoke(agent(constrained("search", max_calls=1), turns, [search]), HELLO)
    assert told(state) == ["TOOL_CALL_INVALID", "ok", "TOOL_CALL_INVALID"]


def test_a_node_has_a_call_limit(drive):
    gov = constrained("work", section="nodes", max_calls=1)
    graph = gov.wrap(line(work=Body({"n": 1})))
    with gov.run(), pytest.raises(StepFailed, match=r"INPUT_INVALID at work#2.*max_calls_per_task"):
        drive.invoke(graph, {})
        drive.invoke(graph, {})


@pytest.mark.parametrize("section", ["tools", "nodes"])
@pytest.mark.parametrize("limit", [{"rate_limit": "1 call per 2 seconds"}, {"rate_limit_seconds": 2}])
def test_a_rate_limit_paces_calls_across_runs(drive, section, limit):
    clock, times = FakeClock(1000), []
    body = Body(lambda: times.append(clock.now()))
    gov = constrained("work", clock, section, **limit)
    governed = gov.wrap(body.tool("work") if section == "tools" else line(work=body))
    for _ in range(3):
        drive.invoke(governed, {})
    assert times == pytest.approx([1000, 1002, 1004], abs=0.01)


@pytest.mark.parametrize(
    ("period", "max_wait", "second"), [(29, None, "ok"), (31, None, "RATE_LIMITED"), (31, 60, "ok")]
)
def test_a_call_waits_for_its_turn_no_longer_than_max_wait_seconds(drive, period, max_wait, second):
    clock = FakeClock()
    gov = constrained("search", clock, rate_limit_seconds=period, max_wait_seconds=max_wait)
    state = drive.invoke(agent(gov, [call("search")] * 2, [Body().tool("search")]), HELLO)
    assert told(state) == ["ok", second]
    assert sum(clock.slept) == pytest.approx(period if second == "ok" else 0, abs=0.01)


def test_a_tool_that_hangs_times_out_and_its_sibling_finishes(drive, hang):
    async def never():
        await asyncio.Event().wait()

    tools = [Body(hang).tool("slow", coroutine=never), Body().tool("quick")]
    gov = constrained("slow", timeout_seconds=0.05)
    state = drive.invoke(agent(gov, [[call("slow"), call("quick")]], tools), HELLO)
    assert told(state) == ["TIMEOUT", "ok"]
    assert "timeout_seconds" in answers(state)[0]["error_message"]


def test_a_node_that_hangs_times_out(drive, hang):
    gov = constrained("slow", section="nodes", timeout_seconds=0.05)
    with pytest.raises(StepFailed, match="TIMEOUT at slow#1"):
        drive.invoke(gov.wrap(line(slow=Body(hang))), {})


@pytest.mark.filterwarnings("ignore:.*matches nothing")
def test_a_tool_in_user_code_cannot_be_timed_out_and_that_is_said(drive):
    slow, gov = Body().tool("slow"), constrained("slow", timeout_seconds=5)
    with pytest.warns(UserWarning, match=r"timeout_seconds.*gov\.wrap"):
        drive.invoke(gov.wrap(line(work=lambda state: {"text": slow.invoke({})})), {})


# allowed_domains


@pytest.mark.parametrize(
    ("url", "answer"),
    [
        ("https://example.org/a", "ok"),
        ("https://docs.example.org/a", "ok"),
        ("https://example.org.example.com/", "TOOL_CALL_INVALID"),
        ("https://example.org@example.com/", "TOOL_CALL_INVALID"),
    ],
)
def test_a_url_elsewhere_is_refused(drive, url, answer):
    fetch, gov = Body(), constrained("fetch", allowed_domains=["*.example.org"])
    assert told(drive.invoke(agent(gov, [call("fetch", url=url)], [fetch.tool("fetch")]), HELLO)) == [answer]
    assert len(fetch.calls) == (answer == "ok")


INSIDE = {"url": "https://example.org/1"}
FOUND = [INSIDE, {"link": "https://example.com/2"}, {"href": "https://example.net/3"}]


@pytest.mark.parametrize(
    ("result", "kept"), [(FOUND, [INSIDE]), ({"results": FOUND, "n": 3}, {"results": [INSIDE], "n": 3})]
)
def test_a_search_loses_its_records_from_elsewhere(drive, result, kept):
    gov, search = constrained("search", allowed_domains=["example.org"]), Body(result).tool("search")
    assert told(drive.invoke(agent(gov, [call("search", q="cats")], [search]), HELLO)) == [kept]
    assert drive.invoke(gov.wrap(search), {"q": "cats"}) == kept
    assert "filtered" in steps(gov, "tool")[0].marks


def test_a_search_with_nothing_to_check_is_warned_of_once(drive):
    governed = agent(
        constrained("search", allowed_domains=["example.org"]), [call("search")] * 2, [Body().tool("search")]
    )
    with pytest.warns(UserWarning, match="nothing to check") as seen:
        assert told(drive.invoke(governed, HELLO)) == ["ok", "ok"]
    assert len(user_warnings(seen)) == 1


# Which entries apply


@pytest.mark.parametrize(
    ("unlisted", "third"), [(None, "ok"), ("allow", "ok"), ("deny", "TOOL_CALL_INVALID")]
)
def test_unlisted_tools(drive, unlisted, third):
    names = ["find", "web_search", "delete"]
    entries = {"*": {"idempotent": True}, "find": {}, "web_*": {"description": "Reads the web."}}
    gov = govern({"unlisted_tools": unlisted, "tools": entries})
    state = drive.invoke(agent(gov, [[*map(call, names)]], [*map(Body().tool, names)]), HELLO)
    assert told(state) == ["ok", "ok", third]


def test_the_most_specific_entry_wins_key_by_key(drive):
    entries = {
        "web_search": {"constraints": {"max_calls": 3}},
        "web_*": {"constraints": {"max_calls": 2, "allowed_domains": ["example.org"]}},
        "*": {"constraints": {"max_calls": 1}},
    }
    bodies = {name: Body() for name in ("find", "web_fetch", "web_search")}
    turns = [call("web_search", url="https://example.com"), [call(name, **INSIDE) for name in bodies] * 4]
    tools = [body.tool(name) for name, body in bodies.items()]
    drive.invoke(agent(govern({"tools": entries}), turns, tools), HELLO)
    assert [body.calls for body in bodies.values()] == [[INSIDE], [INSIDE] * 2, [INSIDE] * 3]


@pytest.mark.parametrize(
    ("section", "typed", "meant"), [("tools", "serch", "search"), ("nodes", "modl", "model")]
)
def test_an_entry_that_matches_nothing_draws_a_warning(section, typed, meant):
    tools, entry = [Body().tool("search")], {"constraints": {"max_calls": 1}}
    with pytest.warns(UserWarning, match=f"{typed}.*{meant}"):
        agent(govern({section: {typed: entry}}), [], tools)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        agent(govern({section: {meant: entry, f"{meant[:2]}*": entry, "*": entry}}), [], tools)


# execution


@pytest.mark.parametrize("action", [None, "continue_with_log"])
def test_max_steps_ends_the_run_with_a_valid_history(drive, action):
    model = ScriptedModel([call("look")], repeat=True)
    definitions = [{"code": "MAX_ITERATIONS_REACHED", "action": action}] if action else []
    gov = govern({"execution": {"max_steps": 3}, "failure_states": {"definitions": definitions}})
    state = drive.invoke(agent(gov, model, [Body().tool("look")]), HELLO)
    assert (len(model.requests), told(state)) == (3, ["ok"] * 3)
    assert "max_steps" in state["messages"][-1].text
    assert (gov.report("last").status, failures(gov)) == ("stopped", [("MAX_ITERATIONS_REACHED", "finish")])


@pytest.mark.parametrize(("limit", "turns"), [(None, 10), (2, 2)])
def test_turns_in_which_every_call_is_refused_stop_the_run(drive, limit, turns):
    model = ScriptedModel([[call("look"), call("look")]], repeat=True)
    gov = govern({"execution": {"max_refusals": limit}, "unlisted_tools": "deny"})
    with pytest.raises(RunStopped, match="TOO_MANY_REFUSALS"):
        drive.invoke(agent(gov, model, [Body().tool("look")]), HELLO)
    assert len(model.requests) == turns


def test_one_call_that_runs_starts_the_count_of_refusals_again(drive):
    gov = govern({"execution": {"max_refusals": 2}, "unlisted_tools": "deny", "tools": {"find": {}}})
    turns = [call("look"), [call("look"), call("find")]] * 3
    drive.invoke(agent(gov, turns, [Body().tool("look"), Body().tool("find")]), HELLO)
    assert gov.report("last").status == "completed"


def test_a_run_that_is_out_of_time_is_stopped(drive):
    clock = FakeClock()
    look = Body(lambda: clock.advance(250))
    gov = govern({"execution": {"timeout_seconds": 600}}, clock=clock)
    with pytest.raises(RunStopped, match="RUN_TIMEOUT"):
        drive.invoke(agent(gov, [call("look")] * 5, [look.tool("look")]), HELLO)
    assert len(look.calls) == 3


@pytest.mark.timeout(30)
@pytest.mark.parametrize("hanging", ["tool", "model"])
def test_the_runs_deadline_cuts_a_call_short(drive, hanging, openai_server, hang):
    gov = govern({"execution": {"timeout_seconds": 0.2}})
    model = openai_server([Reply("Late", delay=60)]).model()
    with pytest.raises(RunStopped, match="RUN_TIMEOUT"):
        turns = [call("slow")] if hanging == "tool" else model
        drive.invoke(agent(gov, turns, [Body(hang).tool("slow")]), HELLO)


def test_the_runs_deadline_cuts_a_stream_short(drive):
    words = []

    class Slowly(BaseCallbackHandler):
        def on_llm_new_token(self, token, **_):
            words.append(token)
            time.sleep(0.02)

    model = govern({"execution": {"timeout_seconds": 0.1}}).wrap(ScriptedModel(["word " * 50]))
    with pytest.raises(RunStopped, match="RUN_TIMEOUT"):
        drive.stream(model, "Hello", {"callbacks": [Slowly()]})
    assert len(words) < 10
