import json
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import pytest
from langchain_core.messages import AIMessage
from pydantic import AfterValidator, BaseModel, ConfigDict

from governor.contracts import Contract
from governor.errors import ProtocolError


class Quote(BaseModel):
    price: float
    at: datetime | None = None


@dataclass
class Point:
    x: int


class Colour(Enum):
    RED = "red"


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


INTEGER = {"type": "integer"}
NOW = datetime(2025, 1, 2, tzinfo=UTC)


@pytest.mark.parametrize(
    ("contract", "value"),
    [
        (True, object()),
        ({"multipleOf": 0.01}, 19.99),
        ({"type": "number"}, Decimal("1.5")),
        ({"type": "array", "items": INTEGER}, (1, 2**80)),
        ({"type": "array", "items": INTEGER}, {1, 2}),
        ({"type": "string"}, "\ud800"),
        ({"const": "red"}, Colour.RED),
        (
            having(price={"type": "number"}, at={"type": "string", "format": "date-time"}),
            Quote(price=1, at=NOW),
        ),
        (having(x=INTEGER), Point(1)),
        (having(messages={"items": having(type={"const": "ai"})}), {"messages": [AIMessage("hi")]}),
        (having(x=INTEGER, lock={}), {"x": 1, "lock": threading.Lock(), 5: None}),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [INTEGER]}, [1, "a"]),
        (float, 1),
        (datetime, "2025-01-02T00:00:00Z"),
        (Quote, {"price": 1, "at": "2025-01-02T00:00:00Z"}),
        (list[Quote], [Quote(price=1), {"price": 2, "at": NOW}]),
        (Point, {"x": 1}),
    ],
)
def test_valid_values(contract, value):
    assert Contract(contract).violation(value) is None


@pytest.mark.parametrize(
    ("contract", "value", "message"),
    [
        (having(n=INTEGER), {"n": "x"}, "n: expected integer, got a string of length 1"),
        (having(a={"items": having(b={})}), {"a": [{}]}, "a[0].b: is required, but missing"),
        ({"additionalProperties": False}, {"z": 1}, "z: is not allowed; leave it out"),
        ({"enum": ["a", "b"]}, "c", 'expected one of ["a", "b"], got a string of length 1'),
        ({"minimum": 2}, 1.5, "expected at least 2"),
        ({"format": "email"}, "", 'expected a string in the format "email", got a string of length 0'),
        ({"anyOf": [INTEGER, {"type": "null"}]}, [], "expected integer or null, got an array of length 0"),
        ({"anyOf": [having(n=INTEGER), {"type": "null"}]}, {"n": None}, "n: expected integer, got null"),
        ({"type": "number"}, float("nan"), "expected number, got a number that is not finite"),
        (having(s={"type": "string"}), {"s": object()}, "s: expected string, got a Python object"),
        (having(x=INTEGER), Point(True), "x: expected integer, got a boolean"),
        (int, "5", "should be a valid integer, got a string of length 1"),
        (float, object(), "should be a valid number, got a Python object"),
        (Quote, {"price": "1"}, "price: should be a valid number, got a string of length 1"),
        (list[Quote], [{}], "[0].price: is required, but missing"),
    ],
)
def test_a_violation_gives_the_path_what_was_expected_and_the_actual_type(contract, value, message):
    assert Contract(contract).violation(value) == message


@pytest.mark.parametrize("key", ["01", "7", "a/b", ""])
def test_odd_keys_are_still_described(key):
    assert "expected integer, got a string" in Contract(having(**{key: INTEGER})).violation({key: "x"})


@pytest.mark.parametrize("contract", [{"items": {"maxLength": 3}}, list[int], list[Literal["a"]]])
@pytest.mark.parametrize("count", [50, 20_000])
def test_a_message_is_short_and_quotes_no_value(contract, count):
    message = Contract(contract).violation(["hunter2" * 20] * count)
    assert message.startswith("[0]: ")
    assert "hunter2" not in message
    assert len(message) < 600


def test_a_type_can_hold_objects_that_json_cannot():
    class State(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        event: threading.Event
        n: int

    assert Contract(State).violation({"event": threading.Event(), "n": 1}) is None
    assert Contract(State).violation({"event": object(), "n": 1}).startswith("event: ")


@pytest.mark.parametrize("contract", [having(rows={"type": "array"}), dict[str, list[int]]])
def test_checking_neither_consumes_an_iterator_nor_follows_a_cycle(contract):
    value = {"rows": (n for n in range(3))}
    value["self"] = value
    assert "got a Python generator" in Contract(contract).violation(value)
    assert list(value["rows"]) == [0, 1, 2]


def test_a_validator_that_raises_is_a_violation():
    assert "ZeroDivisionError" in Contract(Annotated[int, AfterValidator(lambda n: 1 / n)]).violation(0)


@pytest.mark.parametrize(
    ("contract", "result", "fits"),
    [
        (having(n=INTEGER), '{"n": 1}', True),
        (having(n=INTEGER), "Error: no", False),
        ({"required": ["n"]}, "{}", False),
        ({"type": "string"}, '{"n": 1}', True),
        ({"type": ["string", "null"]}, "5", True),
        ({"enum": ["1", "2"]}, "1", True),
        ({"pattern": "^a"}, "5", False),
        ({"$ref": "#/$defs/s", "$defs": {"s": {"type": "string"}}}, "5", True),
        ({"type": "array"}, "[" * 5000, False),
        (Quote, '{"price": 1}', True),
        (int, "5", True),
        (str | None, "5", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_result_that_is_json_text_is_parsed_unless_a_string_is_wanted(contract, result, fits):
    assert (Contract(contract).result_violation(result) is None) is fits


@pytest.mark.parametrize(
    "contract",
    [
        {"type": "strng"},
        {"$ref": "https://example.invalid/s"},
        {"const": object()},
        5,
        "Quot",
        threading.Event,
    ],
)
def test_a_bad_contract_is_a_protocol_error(contract):
    with pytest.raises(ProtocolError):
        Contract(contract)


def test_the_json_schema_test_suite(shared_data):
    """All of draft 2020-12, except cases that need a remote document or expect `format` to be ignored."""
    wrong, checked = [], 0
    for path in sorted((shared_data / "json-schema-test-suite/draft2020-12").glob("*.json")):
        for group in json.loads(path.read_text(encoding="utf-8")):
            try:
                contract = Contract(group["schema"])
            except ProtocolError as error:
                assert "localhost:1234" in str(error)
                continue
            for case in group["tests"]:
                if "only an annotation" not in case["description"]:
                    checked += 1
                    message = contract.violation(case["data"])
                    if (message is None) != case["valid"] or "could not be checked" in (message or ""):
                        wrong.append((path.name, group["description"], case["description"]))
    assert wrong == []
    assert checked > 1000


def test_a_value_of_any_depth_is_validated_against_a_recursive_schema():
    value = []
    for _ in range(100_000):
        value = [value]
    assert "expected array" in Contract({"type": "array", "items": {"$ref": "#"}}).violation(value)
