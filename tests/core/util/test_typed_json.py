"""A stored value comes back equal, and of the same types."""

import json
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime
from enum import Flag
from fractions import Fraction
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, RootModel

from governor.util import typed_json


def restored(value):
    return typed_json.load(json.loads(json.dumps(typed_json.dump(value))))


class Pair(NamedTuple):
    left: Any
    right: Any


class Access(Flag):
    READ = 1
    WRITE = 2


class Page(list):
    def __init__(self, rows, cursor):
        super().__init__(rows)
        self.cursor = cursor


class Code(str):
    pass


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")
    net: int = Field(alias="total")
    total: int = Field(alias="gross")
    note: str = ""
    _seen: Any = PrivateAttr(None)


@dataclass
class Box:
    token_usage: int

    def __post_init__(self):
        self.double = 2 * self.token_usage


KEYS = st.sampled_from(
    [
        "$type",
        "$input",
        "$output",
        "$usage",
        "token_usage",
        "input_token_details",
        "text",
        "items",
        "base",
        1,
        None,
    ]
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.recursive(
        KEYS, lambda each: st.dictionaries(KEYS, each) | st.lists(each) | st.tuples(each), max_leaves=6
    )
)
def test_no_key_has_a_meaning_of_its_own(value):
    assert repr(restored(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Pair(1, (2,)),
        OrderedDict(b=1, a={"$input": 2}),
        defaultdict(list, a=[1]),
        Counter("aab"),
        deque([1, 2], maxlen=3),
        Code("a"),
        [Access.READ, Access.READ | Access.WRITE, Access(0)],
        datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        [bytearray(b"\xff"), Fraction(1, 3), 1 - 2j, -0.0],
        RootModel(root={"$usage": 1}),
    ],
    ids=repr,
)
def test_types_are_kept(value):
    again = restored(value)
    assert (again, type(again), repr(again)) == (value, type(value), repr(value))


def test_attributes_beside_the_data_are_kept():
    order = Order(**{"total": 10, "gross": 12, "$input": 1})
    order._seen = {"a"}
    again, box, page = restored([order, Box(2), Page([1], "next")])
    assert (again, again._seen, again.model_fields_set) == (order, {"a"}, order.model_fields_set)
    assert (box, box.double) == (Box(2), 4)
    assert (page, type(page), page.cursor) == ([1], Page, "next")


def test_a_subclass_that_cannot_be_rebuilt_comes_back_as_its_data():
    class Local(dict):
        pass

    again = restored([Local(a=1), Page([1], threading.Lock())])
    assert (again, list(map(type, again))) == ([{"a": 1}, [1]], [dict, list])


def test_the_short_keys_of_stored_replies_still_load():
    stored = {"$usage": {"$input": 1, "$output": 2}}
    assert typed_json.load(stored) == {"token_usage": {"input_token_details": 1, "output_token_details": 2}}
