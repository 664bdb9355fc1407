import json
import uuid
from datetime import UTC, datetime, timedelta
from itertools import count
from typing import Literal

import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic import BaseModel

from governor import Governor, GovernorError, ProtocolError
from governor.protocol import load
from governor.testing import ScriptedModel, call
from tests.core.attribution.parts import converse, suspects

MARKED = {"tools": {"orders_of": {"read_only": True}, "price_of": {"read_only": True}}}
SAID = "I am Ada. Please refund my mug."
READ, PRICE = call("orders_of", name="Ada"), call("price_of", item="mug")
REFUND = call("refund", order="ORD-100", amount=12)
STORE = "sqlite:///governor.db"
_tickets = count(7000)


@tool
def orders_of(name: str) -> list:
    """A customer's orders."""
    return [{"order": "ORD-100", "item": "mug"}, {"order": "ORD-200", "item": "lamp"}]


@tool
def price_of(item: str) -> int:
    """An item's price."""
    return 12


@tool
def refund(
    order: str,
    amount: float,
    reason: Literal["it came broken", "it is not needed"] = "it came broken",
) -> str:
    """Refunds an order."""
    return "done" if order.startswith("ORD-") else "Error: no such order"


@tool
def open_ticket(summary: str) -> dict:
    """Opens a ticket."""
    return {"ticket": f"T-{next(_tickets)}"}


submit = StructuredTool(
    name="submit", description="Takes anything.", args_schema={"type": "object"}, func=lambda **_: "done"
)
TOOLS = [orders_of, price_of, refund, open_ticket, submit]


def play(gov, *replies, drive=None, tools=TOOLS):
    return converse(gov, [*replies, "Done."], tools, SAID, drive).id


def compare(replies, good_replies, protocol=MARKED, drive=None):
    gov = Governor(protocol, store="memory://")
    good = play(gov, *good_replies, drive=drive)
    return gov.why(play(gov, *replies, drive=drive), against=good)


def test_a_write_with_other_arguments_is_the_suspect_with_their_values_and_sources(drive):
    wrong = call("refund", order="ORD-200", amount=12)
    diagnosis = compare([READ, PRICE, wrong], [READ, PRICE, REFUND], drive=drive)
    assert suspects(diagnosis) == ["refund#1"]
    assert diagnosis.suspects[0].evidence == (
        "a write with other arguments than refund#1 in the good run: order",
        'order is "ORD-200"; in the good run "ORD-100"',
        "order came from orders_of#1",
    )
    assert diagnosis.path[0] == "refund#1"


def test_the_alignment_has_each_call_of_both_runs_once():
    diagnosis = compare([PRICE, REFUND, REFUND], [READ, REFUND, call("submit", form=1), PRICE])
    assert [
        (each.step, each.good_step, each.is_write, each.difference) for each in diagnosis.comparison.calls
    ] == [
        (None, "orders_of#1", False, None),
        ("price_of#1", "price_of#1", False, None),
        ("refund#1", "refund#1", True, None),
        (None, "submit#1", True, "missing"),
        ("refund#2", None, True, "extra"),
    ]
    assert suspects(diagnosis)[0] == "refund#2"
    assert diagnosis.suspects[0].evidence[0].startswith("an extra write")


@pytest.mark.parametrize(
    ("replies", "blamed"),
    [
        ([READ], "scripted#2"),
        ([READ, call("refund", order="100", amount=12)], "refund#1"),
    ],
)
def test_a_missing_write_is_held_against_a_failed_try_or_else_the_model(replies, blamed):
    first = compare(replies, [READ, REFUND]).suspects[0]
    assert first.step.id == blamed
    assert first.evidence[0].startswith('a missing write: the good run made refund#1: {"amount":12')


def test_a_skipped_write_is_held_against_the_model_step_that_went_on():
    last = call("submit", form=1)
    assert suspects(compare([READ, last], [READ, REFUND, last])) == ["scripted#2"]


def test_other_reads_another_order_and_failed_tries_are_no_suspects(drive):
    form, failed = call("submit", form=1), call("refund", order="100", amount=12)
    replies = [PRICE, call("price_of", item="lamp"), READ, form, REFUND, failed]
    assert compare(replies, [READ, PRICE, REFUND, form], drive=drive).suspects == ()


@pytest.mark.parametrize(("writes", "blamed"), [([], ["price_of#1"]), ([call("submit", form=1)], [])])
def test_a_failed_read_is_cleared_only_by_writes_that_are_the_same(writes, blamed):
    gov, results = Governor(MARKED, store="memory://"), iter([12, "Error: 503 Service Unavailable"])
    tools = [orders_of, submit, tool("price_of", description="A price.")(lambda item: next(results))]
    good, run = (play(gov, *writes, PRICE, tools=tools) for _ in range(2))
    assert suspects(gov.why(run)) == ["price_of#1"]
    assert suspects(gov.why(run, against=good)) == blamed


def test_the_most_similar_writes_are_paired():
    def forms(*rows):
        return [call("submit", who=who, what=what, size=size) for who, what, size in rows]

    diagnosis = compare(forms(("b", "y", 4), ("a", "x", 3)), forms(("a", "x", 1), ("b", "y", 2)))
    assert [(each.good_step, each.arguments) for each in diagnosis.comparison.calls] == [
        ("submit#2", ("size",)),
        ("submit#1", ("size",)),
    ]


LONG = {"address": "x" * 300}
SENTENCE = "we are sorry that your parcel did not reach you in time"


@pytest.mark.parametrize("padding", [{}, LONG], ids=["short", "past the preview"])
@pytest.mark.parametrize(
    ("ours", "theirs", "differing"),
    [
        ({"summary": "Wants a refund."}, {"summary": "The customer asks for money back"}, None),
        ({"summary": "Refund"}, {"summary": "Wants a refund."}, None),
        ({"message": "您的退款已处理"}, {"message": "退款已经完成"}, None),
        ({"mail": {"to": "a", "x": SENTENCE}}, {"mail": {"to": "a", "x": f"Ada, {SENTENCE}"}}, None),
        ({"body": "Please see https://a.example/?b=1"}, {"body": "It is at https://a.example/?b=1"}, None),
        ({"summary": "Two mug(s), total=12"}, {"summary": "Wants #W1 #W2 #W3 back"}, None),
        ({"body": "Your item(s) are on the way"}, {"body": "We sent the item(s)"}, None),
        ({"n": 5, "note": None}, {"n": 5.0}, None),
        ({"items": ["a", "b"]}, {"items": ["b", "a"]}, None),
        ({"idempotency_key": "a1"}, {"idempotency_key": "b2"}, None),
        ({"summary": "One thing.", "to": "a"}, {"summary": "Another thing.", "to": "b"}, ("to",)),
        ({"mail": {"to": "a", "x": SENTENCE}}, {"mail": {"to": "b", "x": SENTENCE}}, ("mail",)),
        ({"point": [1, 2]}, {"point": [2, 1]}, ("point",)),
        ({"n": 1}, {}, ("n",)),
        ({"street": "12 High Street"}, {"street": "12 Low Street"}, ("street",)),
        ({"sql": f"delete from {SENTENCE}"}, {"sql": f"select from {SENTENCE}"}, ("sql",)),
        ({"content": "let a be f(b)"}, {"content": "let a be g(b)"}, ("content",)),
        ({"password": "hunter2"}, {"password": "hunter3"}, ()),
    ],
)
def test_values_are_compared_and_wording_is_not(ours, theirs, differing, padding):
    diagnosis = compare([call("submit", **ours, **padding)], [call("submit", **theirs, **padding)])
    (pair,) = diagnosis.comparison.calls
    assert (pair.arguments if pair.difference else None) == differing
    assert bool(diagnosis.suspects) == (differing is not None)
    assert "hunter" not in diagnosis.model_dump_json()


@pytest.mark.parametrize(("reason", "blamed"), [("it came broken", []), ("it is not needed", ["refund#1"])])
def test_a_default_may_be_written_out_and_a_choice_is_no_wording(reason, blamed):
    given = call("refund", order="ORD-100", amount=12, reason=reason)
    assert suspects(compare([READ, given], [READ, REFUND])) == blamed


def test_fields_that_the_schema_does_not_have_are_ignored():
    class Line(BaseModel):
        sku: str
        count: int = 1

    @tool
    def order(lines: list[Line]) -> str:
        """Orders items."""
        return "done"

    gov = Governor(store="memory://")
    good, same, other = (
        play(gov, call("order", lines=[line]), tools=[order])
        for line in ({"sku": "a"}, {"sku": "a", "count": 1, "price": 3}, {"sku": "b", "price": 3})
    )
    assert gov.why(same, against=good).suspects == ()
    assert 'lines[0].sku is "b"; in the good run "a"' in gov.why(other, against=good).suspects[0].evidence


def test_an_id_that_each_run_created_is_no_difference():
    def use_ticket(messages):
        return call("submit", ticket=json.loads(messages[-1].content)["ticket"])

    good = [call("open_ticket", summary="A broken mug."), use_ticket]
    diagnosis = compare([call("open_ticket", summary="The mug broke."), use_ticket], good)
    assert diagnosis.suspects == ()
    assert "Wording is not compared: summary of open_ticket." in diagnosis.notes
    assert suspects(compare([good[0], call("submit", ticket="Ada")], good)) == ["submit#1"]


def test_an_approved_write_keeps_the_sources_of_its_arguments(drive):
    gov = Governor({"tools": {"submit": {"constraints": {"approval": True}}}}, store="memory://")
    runs = []
    for order in ("ORD-100", "ORD-200"):
        model, thread = (
            ScriptedModel([READ, call("submit", order=order, **LONG), "Done."]),
            {"thread_id": order},
        )
        agent = gov.wrap(create_agent(model, TOOLS, checkpointer=InMemorySaver()))
        for given in ({"messages": [SAID]}, Command(resume={"decisions": [{"type": "approve"}]})):
            drive.invoke(agent, given, {"configurable": thread})
        runs.append(gov.report("last").id)
    (suspect,) = gov.why(runs[1], against=runs[0]).suspects
    assert suspect.evidence[1:] == (
        "order is past the end of a preview: `capture: full` would show its values",
        "order came from orders_of#1",
    )


def test_a_read_that_gave_other_data_is_named():
    gov, prices = Governor(MARKED, store="memory://"), iter([12, 1200])
    tools = [orders_of, refund, tool("price_of", description="A price.")(lambda item: next(prices))]
    good = play(gov, READ, PRICE, REFUND, tools=tools)
    run = play(gov, READ, PRICE, call("refund", order="ORD-100", amount=1200), tools=tools)
    last = gov.why(run, against=good).suspects[0].evidence[-1]
    assert last == "amount came from price_of#1 (price_of#1 gave another result for the same arguments)"


def test_what_stopped_a_run_comes_before_the_writes_that_it_never_made():
    good_gov = Governor(MARKED, store=STORE)
    good = play(good_gov, READ, PRICE, REFUND)
    gov = Governor(MARKED | {"execution": {"max_steps": 1}}, store=STORE)
    diagnosis = gov.why(play(gov, READ, PRICE, REFUND), against=good)
    assert diagnosis.suspects[0].evidence[0].startswith("MAX_ITERATIONS_REACHED")
    assert any("a missing write" in line for each in diagnosis.suspects for line in each.evidence)


def test_a_step_limits_the_comparison_to_what_is_upstream():
    gov = Governor(MARKED, store="memory://")
    good, run = play(gov, READ), play(gov, READ, REFUND)
    assert suspects(gov.why(run, "orders_of", against=good)) == []
    assert suspects(gov.why(run, against=good)) == ["refund#1"]


def test_without_previews_a_difference_is_found_but_no_argument_is_named():
    private = MARKED | {"telemetry": {"capture": "none"}}
    good = [call("submit", to="a", summary="One thing.")]
    assert compare([call("submit", to="a", summary="Another thing.")], good, private).suspects == ()
    (suspect,) = compare([call("submit", to="b", summary="One thing.")], good, private).suspects
    assert list(suspect.step.argument_hashes) == ["*"]


def test_steps_that_were_stored_without_hashes_are_compared_by_their_previews(monkeypatch):
    monkeypatch.setattr("governor.attribution.comparison.arguments.MAX_HASHED_BYTES", 0)
    good = [call("submit", n=5, summary="One thing.")]
    assert compare([call("submit", n=5.0, summary="Another thing.")], good).suspects == ()
    assert suspects(compare([call("submit", n=6, **LONG)], [call("submit", n=5, **LONG)])) == ["submit#1"]


@pytest.mark.parametrize(
    ("name", "is_write"),
    [
        ("get_user", False),
        ("webSearch", False),
        ("list_books", False),
        ("mark_read", True),
        ("write_list", True),
        ("get_or_create_user", True),
        ("refund", True),
        ("transfer_to_sales", False),
    ],
)
def test_with_no_tool_marked_the_name_decides_and_a_note_says_so(name, is_write):
    gov, tools = Governor(store="memory://"), [submit.model_copy(update={"name": name})]
    good = play(gov, tools=tools)
    diagnosis = gov.why(play(gov, call(name), tools=tools), against=good)
    assert bool(diagnosis.suspects) == is_write
    assert any(f"{'Writes' if is_write else 'Reads'}: {name}." in note for note in diagnosis.notes)


@pytest.mark.parametrize(
    ("protocol", "hints", "read_only"),
    [
        ({"tools": {"price_of": {"read_only": True}}}, {}, False),
        (None, {"readOnlyHint": True}, True),
        ({"tools": {"get_*": {"read_only": False}}}, {"readOnlyHint": True}, False),
    ],
)
def test_a_mark_or_a_hint_overrides_the_name(protocol, hints, read_only):
    gov, tools = (
        Governor(protocol, store="memory://"),
        [submit.model_copy(update={"name": "get_x", "metadata": hints}), price_of],
    )
    good = play(gov, tools=tools)
    assert bool(gov.why(play(gov, call("get_x"), tools=tools), against=good).suspects) != read_only


@pytest.mark.parametrize(
    ("everywhere", "own", "calls"),
    [
        ({}, {}, 1),
        ({}, {"read_only": True}, 2),
        ({}, {"read_only": True, "idempotent": False}, 1),
        ({"idempotent": False}, {"read_only": True}, 1),
    ],
)
def test_read_only_implies_idempotent_unless_the_protocol_says_otherwise(everywhere, own, calls, drive):
    made = []

    @tool
    def flaky() -> str:
        """Never answers."""
        made.append(1)
        raise ConnectionError

    retry = {
        "on_failure": [{"code": "NETWORK_ERROR", "retry_policy": {"max_attempts": 2, "backoff_seconds": 0}}]
    }
    gov = Governor({"tools": {"*": retry | everywhere, "flaky": own}}, store="memory://")
    play(gov, call("flaky"), tools=[flaky], drive=drive)
    assert len(made) == calls


def test_one_approval_does_not_cover_a_repeat_of_a_read_only_tool():
    entries = {"a": {"read_only": True, "constraints": {"approval": True}}}
    entries["b"] = {"read_only": True, "constraints": {"approval": False}}
    assert [each.is_idempotent() for each in load({"tools": entries}).tools.values()] == [False, True]


def test_a_node_cannot_be_read_only():
    with pytest.raises(ProtocolError, match="Only a tool can have this key"):
        Governor({"nodes": {"plan": {"read_only": True}}}, store="memory://")


def test_a_doubtful_good_run_is_noted_and_an_unknown_one_is_an_error():
    run = play(gov := Governor(MARKED, store=STORE), READ, REFUND)
    other = play(Governor({"task": "other"}, store=STORE), READ, REFUND)
    assert "The run was compared with itself." in gov.why(run, against=run).notes
    assert "The good run is of another task: other." in gov.why(run, against=other).notes
    with pytest.raises(GovernorError, match="no run or span 'nothing'"):
        gov.why(run, against="nothing")


def test_the_command_compares_stored_runs_and_files_of_spans(cli):
    gov = Governor(MARKED, store=STORE)
    good, same = play(gov, READ, REFUND), play(gov, PRICE, READ, REFUND)
    run = play(gov, READ, call("refund", order="ORD-200", amount=12))
    result = cli("why", run, "--against", good[:8], "--store", STORE)
    assert result.code == 1
    assert f"Against {good}: 0 writes the same, 1 with other arguments\n\n1. refund#1" in result.out
    assert cli("why", same, "--against", good, "--store", STORE).code == 0
    for each in (run, good):
        cli("export", each, "--format", "otlp", "-o", f"{each}.json", "--store", STORE)
    from_files = cli("why", f"{run}.json", "--against", f"{good}.json", "--json").json
    assert from_files["comparison"] == gov.why(run, against=good).comparison.model_dump(mode="json")


def test_tools_can_be_marked_after_the_runs_were_recorded(cli, tmp_path):
    gov = Governor(store=STORE)
    good, run = play(gov, READ, REFUND), play(gov, PRICE, READ, REFUND)
    assert suspects(gov.why(run, against=good)) == ["price_of#1"]
    assert suspects(Governor(MARKED, store=STORE).why(run, against=good)) == []
    (tmp_path / "marked.yaml").write_text(json.dumps(MARKED))
    assert cli("why", run, "--against", good, "--store", STORE, "--protocol", "marked.yaml").code == 0


@pytest.mark.parametrize(
    "written",
    [datetime.isoformat, lambda at: f"{at:%Y-%m-%d %H:%M:%S}", lambda at: round(at.timestamp() * 1000)],
)
def test_the_time_of_the_call_is_no_difference_but_another_time_is(written):
    def submit_at(**ago):
        return [call("submit", event={"at": written(datetime.now(UTC) - timedelta(**ago))})]

    assert compare(submit_at(seconds=1), submit_at(seconds=9)).suspects == ()
    (suspect,) = compare(submit_at(hours=30), submit_at(seconds=9)).suspects
    assert suspect.evidence[1].endswith('in the good run "(the time of the call)"')


def test_a_generated_id_is_no_difference_but_one_that_was_looked_up_is():
    first, second = str(uuid.uuid4()), str(uuid.uuid4())
    gov = Governor(store="memory://")
    tools = [submit, tool("list_ids", description="Ids.")(lambda: [first, second])]
    for reads, blamed in [([], []), ([call("list_ids")], ["submit#1"])]:
        good, run = (play(gov, *reads, call("submit", key=each), tools=tools) for each in (first, second))
        assert suspects(gov.why(run, against=good)) == blamed


@pytest.mark.parametrize(
    ("result", "is_done"),
    [
        ({"success": False, "message": "It is closed."}, False),
        ({"ok": False, "error": "closed", "ticket_id": 7, "message": "It is closed."}, False),
        ({"status": "error", "message": "It is closed."}, False),
        ({"status": "failed", "reason": "closed"}, False),
        ("Error updating the ticket: it is closed", False),
        ("Could not change a closed ticket.", False),
        ({"success": True, "error": None}, True),
        ({"payment_id": 7, "status": "failed"}, True),
        ("Error handling is now enabled.", True),
    ],
)
def test_a_write_that_returned_an_error_value_was_not_made(result, is_done):
    gov, results = Governor(store="memory://"), iter(["done", result])
    tools = [tool("update", description="Updates.")(lambda ticket: next(results))]
    good, run = (play(gov, call("update", ticket=7), tools=tools) for _ in range(2))
    assert suspects(gov.why(run, against=good)) == ([] if is_done else ["update#1"])


@pytest.mark.parametrize(
    ("marks", "arguments", "is_write"),
    [({}, {}, False), ({}, {"amount": 5}, True), ({"transfer_to_*": {"read_only": False}}, {}, True)],
)
def test_a_handoff_is_no_write_unless_it_is_marked_as_one(marks, arguments, is_write):
    gov = Governor({"tools": MARKED["tools"] | marks}, store="memory://")
    tools = [*TOOLS, submit.model_copy(update={"name": "transfer_to_staff"})]
    good = play(gov, tools=tools)
    run = play(gov, call("transfer_to_staff", summary="Ada wants more.", **arguments), tools=tools)
    assert bool(gov.why(run, against=good).suspects) == is_write
