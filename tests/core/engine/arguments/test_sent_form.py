"""`grounded` and `input` also accept an argument as it was sent, where that cannot hide what the tool gets."""

import posixpath
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field, create_model, model_validator

from governor import Governor
from tests.core.engine.arguments.parts import start, tool_of

REFUSED = "TOOL_CALL_INVALID"
IBAN = "DE89 3704 0044 0532 0130 00"


def after(kind, function):
    return Annotated[kind, AfterValidator(function)]


class Transfer(BaseModel):
    iban: after(str, lambda text: text.replace(" ", "")) = Field("", alias="account")
    amount: after(float, lambda dollars: round(dollars * 100)) = 0
    hours: after(int, lambda hours: hours * 3600) = 0
    copies: list[after(str, "{}@shop.example".format)] = []


class CheckedTransfer(Transfer):
    @model_validator(mode="after")
    def check(self):
        return self


class Order(BaseModel):
    """Its validator makes a field from other keys."""

    to: str = ""
    domain: str = ""
    total: int = 0
    count: int = 1

    @model_validator(mode="before")
    @classmethod
    def combine(cls, data):
        to = data.get("recipient", data.get("to", "")) + data.get("domain", "")
        return {**data, "to": to, "total": data.get("total", 0) * data.get("count", 1)}


def answers(drive, rules, schema, *sent, text=f"Pay $12.50 to {IBAN} in 3 hours, and tell ann."):
    return start(drive, rules, tool_of(schema, []), *sent, text=text).answers


def contract(schema):
    return {"tools": {"act": {"spec": {"input": schema}}}}


@pytest.mark.parametrize("schema", [Transfer, CheckedTransfer])
@pytest.mark.parametrize("grounded", [["iban", "amount"], {"account": ["user"], "amount": ["user"]}])
def test_a_respelled_value_is_grounded_as_it_was_sent(drive, schema, grounded):
    sent = [{"account": IBAN, "amount": 12.5}, {"account": IBAN.replace("89", "98")}, {"amount": 13}]
    assert answers(drive, {"grounded": grounded}, schema, *sent) == ["done", REFUSED, REFUSED]


def test_the_list_form_accepts_whatever_a_fields_own_validator_makes(drive):
    sent = [{"hours": 3, "copies": ["ann"], "unknown": 1}, {"hours": 4}, {"copies": ["ann", "eve"]}]
    assert answers(drive, {"grounded": ["hours", "copies"]}, Transfer, *sent) == ["done", REFUSED, REFUSED]


@pytest.mark.parametrize(
    ("schema", "sent"),
    [
        (Transfer, {"iban": IBAN, "account": "GB00 1"}),
        (Transfer, {"account": "GB00 1", "iban": IBAN}),
        (Order, {"to": "ann", "recipient": "eve"}),
        (Order, {"to": "ann", "recipient": "a.nn"}),
        (Order, {"to": "ann", "domain": "@other.example"}),
        (Order, {"total": 3, "count": 7}),
    ],
)
def test_a_grounded_value_does_not_cover_for_another(drive, schema, sent):
    rules = {"grounded": ["iban"] if schema is Transfer else ["to", "total"]}
    assert answers(drive, rules, schema, sent) == [REFUSED]


@pytest.mark.parametrize(
    ("kind", "rule", "good", "bad"),
    [
        (Decimal, {"type": "string"}, "12.50", 12),
        (Decimal, {"anyOf": [{"type": "string", "pattern": r"^\d+$"}, {"type": "null"}]}, "12", "1.5"),
        (Decimal, {"type": ["string", "number"], "maximum": 100}, "99", "500"),
        (after(float, lambda dollars: dollars * 100), {"maximum": 100}, 50, 101),
        (after(int, abs), {"maximum": 100}, -5, -500),
        (after(str, lambda text: text.replace(" ", "")), {"pattern": r"^\w{4}( \d+)+$"}, IBAN, "DE"),
        (after(str, str.lower), {"enum": ["Oslo"]}, "Oslo", "Bern"),
        (after(str, str.lower), {"not": {"const": "prod"}}, "DEV", "PROD"),
        (after(str, str.lower), {"pattern": "^(?!prod)"}, "DEV", "PROD"),
        (after(str, posixpath.normpath), {"pattern": "^/tmp/"}, "/tmp/a", "/tmp/../etc"),
    ],
)
def test_a_contract_accepts_what_was_sent_only_where_it_really_checked_that(drive, kind, rule, good, bad):
    rules, schema = contract({"properties": {"value": rule}}), create_model("Arguments", value=kind)
    assert answers(drive, rules, schema, {"value": good}, {"value": bad}) == ["done", REFUSED]


def test_nor_does_a_contract_accept_it_past_a_condition_or_for_another_value(drive):
    schema = create_model("Arguments", force=bool, count=int)
    limit = {"if": {"properties": {"force": {"const": True}}}, "then": {"$ref": "#/$defs/few"}}
    limit["$defs"] = {"few": {"properties": {"count": {"maximum": 5}}}}
    assert answers(drive, contract(limit), schema, {"force": "true", "count": 9}) == [REFUSED]
    options = {
        "anyOf": [{"properties": {"force": {"type": "string"}}}, {"properties": {"count": {"maximum": 5}}}]
    }
    assert answers(drive, contract(options), schema, {"force": True, "count": "9"}) == [REFUSED]
    limit = {"properties": {"total": {"maximum": 5}}}
    assert answers(drive, contract(limit), Order, {"total": 3, "count": 7}) == [REFUSED]


def test_a_contract_that_is_a_type_accepts_text_for_a_decimal(drive):
    @Governor(store="memory://").tool(input=create_model("Input", price=str))
    def charge(price: Decimal):
        return price

    assert drive.invoke(charge, {"price": "12.50"}) == Decimal("12.50")
