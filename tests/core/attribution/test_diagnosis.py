from itertools import pairwise
from typing import Any, TypedDict

import pytest
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import ToolException, tool
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

from governor import Governor, GovernorError, RunStopped
from governor.attribution.diagnosis import diagnose
from governor.attribution.evidence import evidence_kinds
from governor.testing import ScriptedModel, call
from tests.core.attribution.parts import Shop, converse, find_order, get_order, sales, step_of, suspects

WRONG, RIGHT = (call("get_order", order_id=each) for each in ("ORD-1000", "ORD-7731"))
RETRY = {"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": 2, "backoff_seconds": 0}}


class State(TypedDict, total=False):
    a: list
    b: list


def governor(protocol=None):
    return Governor(protocol, store="memory://")


def flaky(failures):
    left = [ConnectionError("reset")] * failures

    @tool
    def fetch() -> str:
        """Fails at first."""
        if left:
            raise left.pop()
        return "fine"

    return fetch


@tool("get_order")
def raising(order_id: str) -> str:
    """An order's state."""
    if order_id != "ORD-7731":
        raise ToolException("no such order")
    return "shipped"


raising.handle_tool_error = True


@tool
def refund() -> str:
    """Always breaks."""
    raise ValueError("the ledger is closed")


@pytest.mark.parametrize("rejecting", [get_order, raising], ids=["returned", "raised"])
def test_an_error_that_the_agent_corrected_is_not_the_cause_of_a_later_failure(rejecting, drive):
    gov = governor({})
    replies = [WRONG, call("find_order", name="Ada"), RIGHT, call("refund")]
    with pytest.raises(ValueError, match="ledger"):
        converse(gov, replies, [rejecting, find_order, refund], drive=drive)
    diagnosis = gov.why("last")
    assert (suspects(diagnosis), diagnosis.path) == (["refund#1"], ("refund#1", "tools#4"))
    assert diagnosis.suspects[0].evidence == (
        "EXECUTION_ERROR: refund raised ValueError: the ledger is closed.",
    )
    assert diagnosis.notes[0].startswith("Recovered, and so not suspected: get_order#1")


def test_an_uncorrected_error_is_attributed_to_the_model_that_invented_the_id():
    gov = governor()
    converse(gov, [WRONG, "It has shipped."], [get_order])
    assert suspects(gov.why("last")) == ["scripted#1", "get_order#1"]


def test_a_successful_sibling_is_not_a_correction():
    gov = governor()
    with pytest.raises(ValueError, match="ledger"):
        converse(gov, [[WRONG, RIGHT], call("refund")], [get_order, refund], "ORD-1000 and ORD-7731")
    assert [each.step.input for each in gov.why("last").suspects] == ["{}", '{"order_id":"ORD-1000"}']


@pytest.mark.parametrize("rejecting", [get_order, raising], ids=["returned", "raised"])
def test_a_business_error_is_a_suspect_only_if_the_agent_keeps_getting_it(rejecting, drive):
    gov = governor()
    converse(gov, [WRONG, "There is no such order."], [rejecting], "ORD-1000", drive)
    diagnosis = gov.why("last")
    assert diagnosis.suspects == () and "not suspected: get_order#1" in diagnosis.notes[0]
    converse(gov, [WRONG, WRONG, WRONG, RIGHT, "Shipped."], [rejecting], "ORD-1000 or ORD-7731", drive)
    (suspect,) = gov.why("last").suspects
    assert suspect.evidence == ("get_order returned an error for 3 of its 4 calls, starting here",)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("Error: connection refused", ["look#1"]),
        ("<html><head><title>502 Bad Gateway</title></head></html>", ["look#1"]),
        ({"message": "Too Many Requests"}, ["look#1"]),
        ({"error": "the total is 503, but 500 was paid"}, []),
        ("Rate limits are listed on the pricing page.", []),
    ],
)
def test_a_failing_service_is_a_suspect_even_if_the_next_call_works(result, expected):
    @tool
    def look(page: int) -> Any:
        """A page."""
        return result if page == 1 else "fine"

    gov = governor()
    converse(gov, [call("look", page=1), call("look", page=2), "Done."], [look])
    assert suspects(gov.why("last")) == expected


def test_an_error_that_code_takes_for_data_is_a_suspect_unless_the_tool_often_gives_one():
    shop, error = Shop(), {"error": "no such day"}
    assert suspects(shop.why(error))[0] == "query#1"
    assert shop.why(error).suspects == ()


def test_an_error_that_the_agent_worked_around_ranks_below_the_one_that_ended_the_run():
    gov = governor()
    with pytest.raises(ValueError, match="ledger"):
        replies = [WRONG, call("find_order", name="Ada"), call("refund")]
        converse(gov, replies, [raising, find_order, refund], "ORD-1000")
    assert suspects(gov.why("last")) == ["refund#1", "get_order#1"]


@pytest.mark.parametrize(
    ("failures", "rule", "expected"),
    [
        (1, RETRY, []),
        (2, RETRY, ["fetch#2"]),
        (2, RETRY | {"fallback_action": "use_value", "target": "none"}, []),
        (2, RETRY | {"fallback_action": "use_tool", "target": "spare"}, []),
    ],
)
def test_an_error_is_no_suspect_once_a_retry_or_fallback_has_recovered_it(failures, rule, expected):
    gov = governor({"tools": {"fetch": {"on_failure": [rule]}}})
    spare = flaky(0).model_copy(update={"name": "spare"})
    converse(gov, [call("fetch"), "Done."], [flaky(failures), spare])
    assert suspects(gov.why("last")) == expected


def test_a_node_that_the_graph_retried_is_recovered_with_all_inside_it():
    gov, fetch = governor(), flaky(1)
    graph = StateGraph(State).add_edge(START, "load")
    graph.add_node("load", lambda state: {"a": [fetch.invoke({})]}, retry_policy=RetryPolicy(0, jitter=False))
    gov.wrap(graph.compile()).invoke({})
    assert [step.status for step in gov.report("last").steps] == ["failed", "failed", "ok", "ok"]
    assert gov.why("last").suspects == ()


def test_a_run_stopped_by_its_budget_says_where_the_budget_went():
    gov = governor(
        {
            "budget": {
                "total": 0.1,
                "allocations": {"tool": {"find_order": {"cost_per_call": 0.03}}},
                "prices": {"scripted": {"input": 0, "output": 0}},
            }
        }
    )
    with pytest.raises(RunStopped):
        converse(gov, lambda messages: call("find_order", name="Ada"), [find_order])
    (suspect,) = gov.why("last").suspects
    assert (suspect.step.id, suspect.evidence[0].split(":")[0]) == ("find_order#4", "BUDGET_EXCEEDED_TOOL")
    assert suspect.evidence[1:] == (
        "most went to find_order: $0.09 in 3 calls",
        "find_order was called 3 times with the same arguments",
    )


def test_in_shadow_mode_only_real_errors_are_evidence():
    rules = {"find_order": {"spec": {"output": {"type": "array"}}}, "fetch": {"on_failure": [RETRY]}}
    gov = governor({"mode": "shadow", "tools": rules})
    assert converse(gov, [call("find_order", name="Ada"), "Done."], [find_order, flaky(0)]).failures
    assert gov.why("last").suspects == ()
    with pytest.raises(ConnectionError):
        converse(gov, [call("fetch")], [find_order, flaky(1)])
    assert suspects(gov.why("last")) == ["fetch#1"]


def test_bad_retrieval_is_distinguished_from_the_model_that_read_it():
    class Library(BaseRetriever):
        def _get_relevant_documents(self, query, **_):
            return [Document(row["id"]) for row in sales(int(query))]

    gov, model = governor(), ScriptedModel(lambda messages: messages[-1].text)
    answer = gov.node(lambda size: model.invoke(f"{Library().invoke(size)}").text, name="answer")
    for size in ["8"] * 10 + ["0"]:
        answer(size)
    assert suspects(gov.why("last"))[0] == "Library#1"


def test_only_what_is_upstream_of_the_step_asked_about_is_suspected():
    gov, sizes = governor(), {"a": 60, "b": 60}
    graph = StateGraph(State)
    for key in sizes:
        graph.add_node(f"load_{key}", lambda state, key=key: {key: sales(sizes[key])}).add_edge(
            START, f"load_{key}"
        )
    graph.add_node("report", lambda state: None if state["b"] else {}).add_edge("load_b", "report")
    app = gov.wrap(graph.compile())
    for size in [60] * 10 + [3]:
        sizes["a"] = size
        app.invoke({})
    assert suspects(gov.why("last")) == ["load_a#1"]
    assert suspects(gov.why("last", "report")) == []
    assert gov.why(step_of(gov.report("last"), "load_a#1").span_id).path == ("load_a#1",)


def test_weights_by_kind_of_evidence_change_the_order_of_suspects():
    report = Shop().warm(10).run(sales(3))
    kinds = evidence_kinds(report)
    assert {("query", "rows", ""), ("fetch", "rows", "rows")} <= kinds
    weights = {kind: 0.3 for kind in kinds if kind.name == "query"}
    assert suspects(diagnose(report))[0] == "query#1"
    assert suspects(diagnose(report, weights=weights))[:2] == ["fetch#1", "query#1"]


def test_a_run_that_failed_in_no_step_says_so():
    gov, graph = governor(), StateGraph(State).add_node("spin", lambda state: {})
    with pytest.raises(GraphRecursionError):
        gov.wrap(graph.add_edge(START, "spin").add_edge("spin", "spin").compile()).invoke(
            {}, {"recursion_limit": 3}
        )
    assert gov.why("last").notes[0].startswith("The run failed outside its steps")


def test_a_bare_name_means_its_last_step_and_an_unknown_one_gets_the_nearest():
    gov = governor()
    converse(gov, [WRONG, WRONG, "Done."], [get_order])
    assert gov.why("last", "get_order").path[-1] == "get_order#2"
    for wanted in ("get_ordr", "get_order#9"):
        with pytest.raises(GovernorError, match=f"no step '{wanted}'. The nearest: get_order#2"):
            gov.why("last", wanted)


def test_a_very_long_chain_and_a_cycle_are_traversed():
    report = Shop().warm(10).run(sales(3))
    first, plain = step_of(report, "query#1"), step_of(Shop().run(), "tally#1")
    ids = [first.id, *(f"next#{at}" for at in range(20_000))]
    chain = [plain.model_copy(update={"id": b, "upstream": (a,)}) for a, b in pairwise(ids)]
    for upstream in [(), (ids[-1],)]:
        steps = (first.model_copy(update={"upstream": upstream}), *chain)
        assert diagnose(report.model_copy(update={"steps": steps})).path == tuple(ids)
