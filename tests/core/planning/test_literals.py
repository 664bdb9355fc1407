"""`grounded` is checked on a plan's fixed values before it runs, with the request as a source."""

import pytest

from governor import Governor, PlanError, StepFailed
from governor.testing import ScriptedModel
from tests.core.planning.planning import asked, governor, shop
from tests.core.planning.samples import graph, step

REQUEST = "Refund $12.50 and tell Ann@example.org."
RULES = [["to"], {"to": ["user"]}]


def protocol(rule, **more):
    return {
        "tools": {
            "send": {"constraints": {"grounded": rule}},
            "refund": {"constraints": {"grounded": ["amount"]}},
        },
        **more,
    }


def lines(to="ann@example.org", amount=12.5):
    return f"back = refund({amount})\nsent = send({to!r}, 'Done', wait_for=back)"


@pytest.mark.parametrize("rule", RULES)
def test_a_value_from_the_request_runs_also_in_another_process(plan, rule, tmp_path):
    store, ran = f"sqlite:///{tmp_path}/plans.db", []
    with Governor(protocol(rule), store=store) as gov:
        dot = plan(gov, ScriptedModel([lines()]), REQUEST, None, shop())
    with Governor(protocol(rule), store=store) as gov:
        gov.execute(dot.replace("\n", "\r\n"), shop(ran))
        assert [name for name, _ in ran] == ["refund", "send"]
        with pytest.raises(StepFailed, match="not grounded"):
            gov.execute(dot.replace("ann@", "eve@"), shop(ran))
    assert len(ran) == 2


def test_a_plan_that_the_planner_did_not_check_has_no_request():
    dot = governor().planner(ScriptedModel([lines()]), shop()).plan(REQUEST)
    with pytest.raises(StepFailed, match="not grounded"):
        governor(**protocol(["to"])).execute(dot, shop())


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "reply",
    [
        lines(to="eve@example.org"),
        lines(to="n@example.org"),
        graph(step("A", "send", args='{"to": "eve", "text": ""}')),
    ],
)
def test_an_invented_value_is_insufficient_context(plan, rule, reply):
    model = ScriptedModel([reply], repeat=True)
    with pytest.raises(PlanError, match="insufficient_context: nothing gives `to` for `send`"):
        plan(governor(**protocol(rule)), model, REQUEST, None, shop())
    assert "the request does not give" in asked(model, 1)


def test_an_invented_value_can_be_repaired(plan):
    gov, model = governor(**protocol(["to"])), ScriptedModel([lines(amount=12), '{"amount": 12.5}'])
    assert gov.execute(plan(gov, model, REQUEST, None, shop()), shop())["back"] == {"amount": 12.5}


def test_a_value_that_must_come_from_a_tool_is_not_taken_from_the_request(plan):
    gov = governor(**protocol({"to": ["get_email"]}))
    model = ScriptedModel(
        [lines(), '{"to": null}', "mail = get_email('Ann')\nsent = send(mail.email, 'Done')"]
    )
    assert gov.execute(plan(gov, model, REQUEST, None, shop()), shop())["sent"]["to"] == "c@example.org"
    assert "must come from get_email" in asked(model, 1)


def test_in_shadow_mode_no_plan_is_rejected(plan):
    assert plan(
        governor(**protocol(["to"], mode="shadow")), ScriptedModel([lines("eve")]), REQUEST, None, shop()
    )


def test_the_record_holds_no_value(plan):
    gov = governor(**protocol(["to"]))
    plan(gov, ScriptedModel([lines()]), REQUEST, None, shop())
    (space,) = gov._engine.store.spaces('["planned"')
    assert gov._engine.store.get_all(space) == {
        "requested": b'{"format": 1, "whole": [1, 4], "part": [1, 4]}'
    }


def test_the_name_of_an_input_is_no_source(plan):
    with pytest.raises(PlanError, match="insufficient_context"):
        plan(
            governor(**protocol(RULES[1])),
            ScriptedModel([lines("name")], repeat=True),
            REQUEST,
            {"name": "x"},
            shop(),
        )


def test_a_part_of_a_value_passes_only_the_list_form(plan):
    rules = {
        "echo": {"constraints": {"grounded": ["value"]}},
        "send": {"constraints": {"grounded": RULES[1]}},
    }
    gov, ran = governor(tools=rules), []
    reply = "a = echo('root')\nb = send(a.value, 'Hi')"
    with pytest.raises(StepFailed, match=r"step b.*not grounded"):
        gov.execute(plan(gov, ScriptedModel([reply]), "Look at /home/root/x", None, shop()), shop(ran))
    assert ran == [("echo", {"value": "root"})]


def test_the_keys_that_the_request_gives(plan):
    gov = governor(tools={"echo": {"constraints": {"grounded": {"value": ["user"]}}}})
    dot = plan(gov, ScriptedModel(["a = echo({'colour': 'red'})"]), "Set colour to red", None, shop())
    assert gov.execute(dot, shop())["a"] == {"value": {"colour": "red"}}
