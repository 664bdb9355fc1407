from decimal import Decimal

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from governor import Governor, RunStopped
from governor.testing import call
from tests.core.cli.agents import HOSTILE, PRICES, adder, ask, line_with

APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@pytest.fixture
def gov():
    return Governor({"task": "sums", "tools": {"add": {"constraints": {"approval": "args.a > 0"}}}})


@pytest.fixture
def agent(gov):
    return adder(gov, call("add", a=1, b=2), checkpointer=InMemorySaver())


def on(thread, **labels):
    return {"configurable": {"thread_id": thread, "governor_labels": labels}}


def pause(gov, agent, thread, **labels):
    agent.invoke({"messages": [("user", "add")]}, on(thread, **labels))
    return gov.report("last").id


def test_approvals_lists_pending_questions_and_reasons(cli, gov, agent):
    run = pause(gov, agent, "t1")
    out = cli("approvals").out
    assert out.startswith('add {"a": 1, "b": 2}\n')
    assert "args.a > 0" in out and run in out
    (question,) = cli("approvals", "--json").json
    assert (question["run"], question["thread"], question["args"]) == (run, "t1", {"a": 1, "b": 2})


@pytest.mark.parametrize("thread", ["t1", "it's " + HOSTILE], ids=["plain", "hostile"])
def test_the_code_that_approvals_prints_resumes_the_run(cli, gov, thread):
    agent = adder(gov, checkpointer=InMemorySaver())
    run = pause(gov, agent, thread)
    code = cli("approvals").out.rpartition("application:")[2]
    exec("\n".join(map(str.strip, code.splitlines())), {"agent": agent})
    assert gov.report(run).status == "completed"
    assert cli("approvals") == (0, "There are no pending approvals.\n", "")


def test_budget_shows_each_owners_cap(cli):
    shared = [{"per": "tenant", "window": "month", "total": 50}, {"per": "task", "max_tokens": 90_000}]
    gov = Governor({"task": "sums", "budget": {"prices": PRICES, "shared": shared}})
    spent = [ask(gov, tenant=tenant).spent for tenant in ("acme", "acme", "zenith")]
    caps = {cap["owner"]: cap for cap in cli("budget", "--json").json}
    assert Decimal(caps["acme"]["spent"]) == spent[0].usd + spent[1].usd
    assert Decimal(caps["zenith"]["left"]) == 50 - spent[2].usd
    out, tokens = cli("budget").out, sum(each.tokens for each in spent)
    assert line_with("zenith", out)[:5] == ["tenant=zenith", "month", "$50.00", f"${spent[2].usd}", "$0.00"]
    assert line_with("whole task", out)[3:] == [
        "90,000",
        "tokens",
        str(tokens),
        "0",
        f"{90_000 - tokens:,}",
        "never",
    ]
    assert "No shared cap of the task 'other'" in cli("budget", "--task", "other").out


def test_budget_shows_what_a_call_in_flight_holds(cli):
    seen = []

    @tool
    def look() -> str:
        """Look."""
        seen.extend(cli("budget", "--json").json)
        return "seen"

    pool = {"tool": {"look": {"cost_per_call": 0.25}}}
    Governor({"budget": {"allocations": pool, "shared": [{"per": "task", "total": 1}]}}).wrap(look).invoke({})
    assert [(cap["spent"], cap["held"], cap["left"]) for cap in seen] == [("0", "0.25", "0.75")]


def test_stop_ends_a_run_at_its_next_step(cli):
    @tool
    def work() -> str:
        """Work."""
        assert gov.report("job").status == "running"
        assert "Asked 1 run to stop" in cli("stop", "job", "--reason", "wrong input").out
        return "done"

    gov = Governor({})
    with pytest.raises(RunStopped, match=r"STOPPED_BY_OPERATOR.*wrong input") as stopped:
        ask(gov, adder(gov, call("work"), tools=[work]), id="job")
    assert [step.id for step in stopped.value.report.steps if step.name == "work"] == ["work#1"]


def test_stop_by_label_reaches_only_open_runs_with_all_the_labels(cli, gov, agent):
    ask(Governor(), tenant="a=b", tier="free")
    reached = pause(gov, agent, "t1", tenant="a=b", tier="free")
    spared = pause(gov, agent, "t2", tenant="a=b", tier="paid")
    told = cli("stop", "--label", "tenant=a=b", "--label", "tier=free", "--json")
    assert [run["id"] for run in told.json] == [reached]
    with pytest.raises(RunStopped):
        agent.invoke(APPROVE, on("t1"))
    agent.invoke(APPROVE, on("t2"))
    assert gov.report(spared).status == "waiting"


def test_stop_says_when_there_is_nothing_to_stop(cli):
    ask(Governor())
    assert "already ended, as completed" in cli("stop", "last").out
    assert "No running or waiting run" in cli("stop", "--label", "tenant=acme").out


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["nope"], "no run or span 'nope'"),
        ([], "Name one run"),
        (["last", "--label", "a=b"], "Name one run"),
        (["--label", "acme"], "NAME=VALUE"),
        (["--label", "a=1", "--label", "a=2"], "only one value"),
    ],
)
def test_stop_refuses_wrong_usage(cli, args, cause):
    ask(Governor())
    code, out, err = cli("stop", *args)
    assert (code, out) == (2, "") and cause in err
