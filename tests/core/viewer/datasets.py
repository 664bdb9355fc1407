"""The data that the list pages are tested on. Each function fills a store."""

from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver

from governor import Failure, Governor, RunReport, Spent
from governor.queries.terms import index_terms
from governor.records import Deviation
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from tests.conformance.stores import samples
from tests.core.viewer.runs import ASK, add

PROTOCOL = {
    "task": "desk",
    "budget": {
        "prices": {"small": {"input": 10, "output": 20}, "large": {"input": 100, "output": 200}},
        "allocations": {"llm": {"max_output_tokens": 100}, "tool": {"add": {"cost_per_call": 0.002}}},
        "shared": [{"per": "tenant", "window": "month", "total": 1}],
    },
    "tools": {
        "refund": {"constraints": {"approval": "args.usd > 100"}},
        "add": {"constraints": {"max_calls": 3}},
        "track": {"on_failure": [{"code": "NETWORK_ERROR", "fallback_action": "retry_or_degrade"}]},
    },
}
LARGE_SIZE, LARGE_TENANTS = 2400, 23
"""More runs than two blocks of the index, and more tenants than one page."""
NOW = datetime.now(UTC)


@tool
def refund(usd: int, note: str = "") -> str:
    """Refunds an amount."""
    return "Done"


@tool
def track(parcel: str) -> str:
    """Finds a parcel."""
    raise ConnectionResetError("the carrier hung up")


def serve_ticket(gov, run_id, script, model="small", **labels):
    tools = [add, refund, track, gov.amendment_tool()]
    agent = create_agent(ScriptedModel([*script, "Done"], model=model), tools, checkpointer=InMemorySaver())
    with gov.run(id=run_id, **labels):
        gov.wrap(agent).invoke(ASK, {"configurable": {"thread_id": f"thread of {run_id}"}})


def ask_for_more(reason):
    return call("request_protocol_change", key="add.max_calls", value=9, reason=reason)


def empty(url):
    with closing(open_store(url)) as store:
        store.summaries(1)


def ordinary(url):
    """Real runs of an agent, on scripted models."""

    def search(query: str) -> str:
        return query

    def changed_search(text: str) -> str:
        return text

    with Governor(PROTOCOL, store=url) as gov:
        for version in (search, changed_search):
            gov.check_tools([StructuredTool.from_function(version, name="search", description="Searches.")])
        serve_ticket(gov, "sum", [call("add", a=1, b=2)], "large", tenant="acme", plan="pro")
        serve_ticket(gov, "lost-1", [call("track", parcel="p1")], tenant="acme", plan="pro")
        serve_ticket(gov, "lost-2", [call("track", parcel="p2")], tenant="globex", plan="free")
        serve_ticket(gov, "typo", [call("add", a="x", b=2), ask_for_more("Long sums.")], tenant="globex")
        serve_ticket(gov, "costly-refund", [call("refund", usd=340)], tenant="acme", plan="pro")
        gov.feedback("lost-1", ok=False, note="It never came.")


def large(url):
    """Synthetic runs, ten minutes apart. Then, for each tenant, a real one that spends and waits."""
    with closing(open_store(url)) as store:
        store.write([_synthetic_run(number) for number in range(LARGE_SIZE)])
    with Governor(PROTOCOL, store=url) as gov:
        for number in range(LARGE_TENANTS):
            serve_ticket(gov, f"waits-{number}", [call("refund", usd=101 + number)], tenant=f"t{number}")


def _synthetic_run(number):
    """The oldest alone calls `archive`, is the costliest, and has a suspect without a failure."""
    step = samples.step(1, span_id=samples.span_of(str(number)), duration_ms=30_000 if number == 7 else 40)
    if number == 0:
        found_nothing = Deviation(kind="empty", strength=0.9, message="it is empty")
        step = step.model_copy(update={"name": "archive", "deviations": (found_nothing,)})
    elif number % 5 == 1:
        failure = Failure(code="TIMEOUT", level="ERROR", message="too slow", step=step.id, action="raise")
        step = step.model_copy(update={"status": "failed", "failures": (failure,)})
    write = samples.run(
        f"r{number}",
        [step],
        status="completed" if step.status == "ok" else "failed",
        started_at=NOW - timedelta(minutes=10 * (LARGE_SIZE - number) - 5),
        labels={"tenant": f"t{number % LARGE_TENANTS}"},
        spent=Spent(usd=Decimal(number % 100 if number else 500) / 100),
        step_count=1,
        failure_counts={each.code: 1 for each in step.failures},
    )
    return replace(write, terms=index_terms(RunReport.of(write.summary, [step])))
