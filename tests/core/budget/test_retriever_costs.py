"""A retriever's `cost_per_call`."""

import json
import warnings
from decimal import Decimal

import pytest
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import create_retriever_tool
from langgraph.graph import START, StateGraph

from governor import Governor, RunStopped
from governor.protocol import load, warnings_for
from governor.tuning.audit.auditor import audit
from governor.tuning.history.sources import from_store
from tests.core.cli.conftest import cli  # noqa: F401

CENT = Decimal("0.01")
WAYS = {
    "wrapped": lambda gov, retriever: gov.wrap(retriever),
    "in a chain": lambda gov, retriever: gov.wrap(retriever | RunnableLambda(len)),
    "observed": lambda gov, retriever: retriever,
    "in a tool": lambda gov, retriever: gov.wrap(create_retriever_tool(retriever, "search", "Searches.")),
}


class Docs(BaseRetriever):
    queries: list

    def _get_relevant_documents(self, query, *, run_manager):
        self.queries.append(query)
        return [Document(query)]


def priced(pool=None, name="Docs", **budget):
    return {"budget": {"allocations": {"tool": {name: {"cost_per_call": 0.01, **(pool or {})}}}, **budget}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "protocol",
    [priced(total=0.025), priced({"total": 0.025}), priced(shared=[{"total": 0.025}])],
    ids=["run", "pool", "shared"],
)
def test_it_is_held_against_each_cap(drive, way, protocol):
    gov, retriever = Governor(protocol, store="memory://"), Docs(queries=[])
    search = WAYS[way](gov, retriever)
    with pytest.raises(RunStopped, match="Docs may cost"), gov.run():
        for query in "abc":
            drive.invoke(search, query)
    report = gov.report("last")
    assert (retriever.queries, report.spent.usd) == (["a", "b"], 2 * CENT)
    assert [step.cost.usd for step in report.steps if step.kind == "retriever"] == [CENT, CENT, 0]


def test_it_is_in_the_balances_and_the_spend_report(tmp_path, cli):  # noqa: F811
    url = f"sqlite:///{tmp_path}/governor.db"
    with Governor(priced(shared=[{"total": 1}]), store=url) as gov:
        gov.wrap(Docs(queries=[])).batch(["a", "b"])
        assert gov.balances()[0].spent == 2 * CENT
    assert "0.02" in json.dumps(json.loads(cli("spend", "--json", "--store", url).out))


@pytest.mark.parametrize(("name", "cents"), [("*", 1), ("Do*", 1), ("Docs", 1), ("other", 0)])
def test_a_tool_and_its_retriever_are_charged_once(name, cents):
    gov = Governor(priced(name=name), store="memory://")
    gov.wrap(
        create_retriever_tool(Docs(queries=[]), "search" if name == "*" else "Docs", "Searches.")
    ).invoke("a")
    assert gov.report("last").spent.usd == cents * CENT


@pytest.mark.parametrize("name", ["Docs", "manuals"])
def test_no_check_takes_its_name_for_a_mistake(name):
    protocol = priced({"total": 1}, name)
    assert warnings_for(load(protocol)) == []
    chain = RunnableLambda(lambda state: state["query"]) | Docs(queries=[], name="manuals") | str
    graph = StateGraph(dict).add_node("search", chain).add_edge(START, "search").compile()
    with warnings.catch_warnings(action="error", category=UserWarning):
        Governor(protocol, store="memory://").wrap(graph)


def test_an_audit_counts_it():
    gov = Governor(store="memory://")
    with gov.run():
        Docs(queries=[]).invoke("a")
    [run] = audit(load(priced(total=0.005)), list(from_store(gov._flushed_store())))
    assert [(each.step, each.rule) for each in run.findings] == [("Docs#1", "budget.total")]
