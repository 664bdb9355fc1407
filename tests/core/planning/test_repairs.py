"""The planner keeps the steps that passed, and asks again for as little as it can."""

import json

import pytest

from governor import PlanError
from governor.testing import ScriptedModel
from tests.core.planning.planning import TEXT, api, asked, governor, shop

ORDER = 'order = get_order(id="A-1")\n'


@pytest.fixture
def repaired(plan):
    """Returns the calls that the plan makes besides that of `ORDER`, and the model."""

    def repaired(*replies, more=(), **protocol):
        ran, gov = [], governor(**protocol)
        model = ScriptedModel([each if isinstance(each, str) else json.dumps(each) for each in replies])
        operations = [*shop(ran), *more]
        gov.execute(plan(gov, model, "Refund A-1", None, operations), operations)
        assert len(model.requests) == len(replies)
        ran.remove(("get_order", {"id": "A-1"}))
        return ran, model

    return repaired


def test_only_the_rejected_argument_is_asked_for_with_its_choices(repaired):
    ran, model = repaired(ORDER + 'back = refund(amount=order, reason="late")', {"amount": "order.total"})
    assert ran == [("refund", {"amount": 40, "reason": "late"})]
    assert asked(model, 1).endswith('\n- "amount", for amount in back: "order.total" or "order.tax"')
    assert model.requests[1].messages[:-2] == model.requests[0].messages


@pytest.mark.parametrize(
    ("line", "answer", "arguments"),
    [
        ("refund(amount=order.totl)", {"amount": "order.tax"}, {"amount": 4}),
        ("refund(x.total)", {"amount": "order.tax"}, {"amount": 4}),
        ("refund(reason='x')", {"amount": 3}, {"reason": "x", "amount": 3}),
        ("refund(amount='a lot')", {"amount": 3}, {"amount": 3}),
        ("refund(amount=2 + 1)", {"amount": 3}, {"amount": 3}),
        ("refund(amount=3, why='x')", {"reason": "order"}, {"amount": 3, "reason": "order"}),
        ("refund(amount=order)", {"amount": "order.items[-1].id"}, {"amount": 2}),
        ("refund(3, why='x')", {"reason": "order['customer']"}, {"amount": 3, "reason": "c-1"}),
        ("refund(amount=3, why='x')", {"reason": None}, {"amount": 3}),
        ("refund(3, 'x', 'y')", {"amount": 3, "reason": "x"}, {"amount": 3, "reason": "x"}),
        ("send(to='a', text=order.items)", {"text": "order['Ship To']"}, {"to": "a", "text": "Leeds"}),
    ],
)
def test_arguments(repaired, line, answer, arguments):
    ran, _ = repaired(f"{ORDER}x = {line}", f"```json\n{json.dumps(answer)}\n```")
    assert ran == [(line.partition("(")[0], arguments)]


def test_one_parameter_in_two_lines_is_two_questions(repaired):
    ran, _ = repaired(
        ORDER + "a = refund(order)\nb = refund(order, wait_for=a)",
        {"amount": "order.tax", "amount_2": "order.total"},
    )
    assert ran == [("refund", {"amount": 4}), ("refund", {"amount": 40})]


def test_after_a_null_the_line_is_asked_for_and_may_bring_a_step_of_its_own(repaired):
    fixed = "order = get_email(order.customer)\nsent = send(order.email, 'Hi')"
    ran, model = repaired(ORDER + "sent = send(text='Hi')", {"to": None}, fixed)
    assert ran == [("get_email", {"customer": "c-1"}), ("send", {"to": "c@example.org", "text": "Hi"})]
    assert "It takes send(to: string, text: string)" in asked(model, 2) and "order.total (number)" in asked(
        model, 2
    )


@pytest.mark.parametrize(
    "reply",
    [
        "sent = send('a', 'Hi')",
        "order = get_order(id='B-2')\nsent = send('a', 'Hi')",
        "again = get_order(id='A-1')\nsent = send('a', 'Hi')",
        "send('a', 'Hi')\ndel sent",
        "[get_order('A-1'), send('a', 'Hi')]",
    ],
)
def test_a_line_is_replaced_and_those_that_passed_stay_and_run_once(repaired, reply):
    ran, model = repaired(ORDER + "sent = send_mail('a', 'Hi')", reply)
    assert ran == [("send", {"to": "a", "text": "Hi"})]
    assert "no operation `send_mail`.\n- There is send(to: string, text: string)" in asked(model, 1)


@pytest.mark.parametrize("reply", ["Sorry.", "a = refund(1)", "a = refund(1)\ndel b", '{"amount": 1}'])
def test_a_rejected_call_is_not_lost_by_being_left_out(repaired, reply):
    with pytest.raises(PlanError, match="step b"):
        repaired(ORDER + "a = refund()\nb = send('a')", reply, planning={"max_repairs": 1})


def test_a_computed_argument_is_not_replaced_by_one_of_its_parts(repaired):
    with pytest.raises(PlanError, match="cannot compute"):
        repaired(
            ORDER + "x = refund(order.total * 0.1)", {"amount": "order.total"}, planning={"max_repairs": 1}
        )


def test_a_fixed_value_is_not_taken_in_place_of_a_link(repaired):
    with pytest.raises(PlanError, match="insufficient_context"):
        repaired(ORDER + "x = refund(order)", {"amount": 40}, planning={"max_repairs": 1})


@pytest.mark.parametrize(
    "replies",
    [
        ["refund(amount=5)\nb = send('a', 'b', wait_for=refund)"],
        ["if order:\n  send()", "b = send('a', 'b')"],
    ],
)
def test_a_step_that_passed_runs_once_whatever_the_repairs_say(repaired, replies):
    ran, _ = repaired(ORDER + "refund(5)\nb = sendd('a', 'b')", *replies)
    assert sorted(name for name, _ in ran) == ["refund", "send"]


def test_a_name_that_is_used_twice_keeps_its_meaning_in_a_repair(repaired):
    reply = ORDER + "r = echo(1)\nr = echo(2)\nb = refnd(r.value)"
    ran, _ = repaired(reply, reply.replace("refnd", "refund"))
    assert len(ran) == 3 and ("refund", {"amount": 2}) in ran


def test_a_parameter_that_takes_an_object_is_repaired_as_a_line(repaired):
    ship = api("ship", {"address": {"type": "object", "properties": {"city": TEXT}}})
    _, model = repaired(ORDER + "x = ship(address='Oslo')", "x = ship({'city': 'Oslo'})", more=[ship])
    assert "Write only the rejected lines" in asked(model, 1)


@pytest.mark.parametrize(
    "limit",
    [{"planning": {"max_steps": 2}}, {"tools": {"refund": {"constraints": {"max_calls_per_task": 1}}}}],
)
def test_a_plan_that_is_over_a_limit_is_written_again(repaired, limit):
    ran, model = repaired(ORDER + "refund(1)\nrefund(2)", ORDER + "refund(3, wait_for=order)", **limit)
    assert ran == [("refund", {"amount": 3})] and "whole plan again" in asked(model, 1)


@pytest.mark.parametrize("answer", [None, "InsufficientContext: no address is given"])
def test_a_required_value_that_nothing_gives_is_insufficient_context(repaired, answer):
    with pytest.raises(PlanError, match="insufficient_context: nothing gives `to` for `send`"):
        repaired(ORDER + "sent = send(None, 'Hi')", {"to": answer}, "sent = send(text='Hi')")
