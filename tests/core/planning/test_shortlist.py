"""With many operations, the model is shown those that the request is about, and more if they do not do."""

import re

import pytest

from governor import PlanError
from governor.planning.catalog import catalog
from governor.planning.shortlist import MAX_LISTING_CHARACTERS, rank_operations
from governor.testing import ScriptedModel
from tests.core.planning.planning import TEXT, api, asked, governor, shop

DECLINED = "[ERROR] insufficient_context: nothing sends mail"
MANY = [*(api(f"report_{n}", {"day": TEXT}, description="Lists figures. " * 20) for n in range(80)), *shop()]


def shown(model, number=0):
    return re.findall(r"^(\w+)\(", asked(model, number), re.M)


def test_a_shortlist_has_what_the_request_is_about(plan):
    plan(governor(), model := ScriptedModel(["get_order('A')"]), "Look up my orders, and mail me", None, MANY)
    assert {"get_order", "send"} <= set(shown(model)) and len(asked(model)) < MAX_LISTING_CHARACTERS + 200


def test_it_is_widened_twice_before_the_planner_gives_up(plan):
    model = ScriptedModel([DECLINED], repeat=True)
    with pytest.raises(PlanError, match="insufficient_context: nothing sends mail"):
        plan(governor(), model, "Escríbele", None, MANY)
    first, second, last = (set(shown(model, number)) for number in range(len(model.requests)))
    assert first < second < last and len(last) == len(MANY)


def test_it_is_widened_when_the_repairs_are_used_up(plan):
    model = ScriptedModel(["mail()", "mail()", "send('a', 'b')"])
    assert "send" in plan(governor(planning={"max_repairs": 1}), model, "Escríbele", None, MANY)
    assert len(shown(model, 2)) > len(shown(model))


def test_a_macro_names_the_operations_that_the_model_may_use(plan):
    macros = [{"match": "order", "operations": ["get_*", "refund"]}, {"match": ".", "operations": ["gone"]}]
    gov = governor(planning={"macros": macros, "max_repairs": 0})
    model = ScriptedModel(["get_order('A')", "send('a', 'b')"])
    plan(gov, model, "My order", None, MANY)
    assert shown(model) == ["get_order", "get_email", "refund"]
    with pytest.raises(PlanError, match="no operation `send`"):
        plan(gov, model, "My order", None, MANY)
    with pytest.raises(PlanError, match=r"operations \(gone\) match none"):
        plan(gov, model, "Else", None, MANY)


@pytest.mark.parametrize("text", ["", '"; DROP TABLE', "NEAR(a b) OR * NOT ^x:", "\0\ud800", "getEmail"])
def test_any_text_is_only_words_to_the_search(text):
    signatures = catalog(shop()).signatures
    ranked = rank_operations(text, signatures)
    assert sorted(ranked) == sorted(signatures) and (text != "getEmail" or ranked[0] == "get_email")
