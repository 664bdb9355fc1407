import hashlib
import json
import os
import subprocess
import sys
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePosixPath
from types import MappingProxyType
from typing import Any
from unittest.mock import MagicMock
from uuid import UUID

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, SecretStr

from governor.util.serialization import (
    MAX_BYTES,
    canonical_json,
    fix_surrogates,
    maybe_parse_json,
    to_jsonable,
    to_payload,
)

NAN = float("nan")


@dataclass
class Pair:
    z: Any
    a: Any = None


class Model(BaseModel, extra="allow"):
    z: Any
    hidden: str = Field("kept out", exclude=True)


class Kind(Enum):
    ONE = 1
    ODD = NAN


class Text(str):
    def __str__(self):
        return "something else"


WRITTEN = [
    ({"b": (1, 2.5), "a": None}, '{"a":null,"b":[1,2.5]}'),
    (Pair(1), '{"a":null,"z":1}'),
    (Model(z=Pair(NAN), b=2), '{"b":2,"z":{"a":null,"z":"NaN"}}'),
    (RootModel[list[int]]([1]), "[1]"),
    ({"b", 3, "a"}, '["a","b",3]'),
    ([NAN, float("inf"), float("-inf"), None], '["NaN","Infinity","-Infinity",null]'),
    ([Kind.ONE, Kind.ODD], '[1,"NaN"]'),
    ([2**64, -(2**63) - 1], "[18446744073709551616,-9223372036854775809]"),
    ({2: "a", None: "b", (1, 2): "c"}, '{"2":"a","[1,2]":"c","null":"b"}'),
    ({1: "a", "1": "b"}, '{"1#0":"a","1#1":"b"}'),
    ({"\ud800": "é\udfff"}, r'{"\\ud800":"é\\udfff"}'),
    (b"ab\xff", '"abÿ"'),
    (Text("own"), '"own"'),
    ([Decimal("1.10"), PurePosixPath("a/b"), timedelta(seconds=1)], '["1.10","a/b","0:00:01"]'),
    (UUID(int=0), '"00000000-0000-0000-0000-000000000000"'),
    (
        [datetime(2020, 1, 2, tzinfo=UTC), time(3, tzinfo=UTC)],
        '["2020-01-02T00:00:00+00:00","03:00:00+00:00"]',
    ),
    ([OrderedDict(b=1, a=NAN), MappingProxyType({"a": 1})], '[{"a":"NaN","b":1},{"a":1}]'),
    ([deque([1]), namedtuple("Point", "x")(2), {"a": 3}.values()], "[[1],[2],[3]]"),
    ([numpy.array([[1, NAN], [2, 3]]).T, numpy.int8(4), numpy.float64(5)], '[[[1.0,2.0],["NaN",3.0]],4,5.0]'),
]


@pytest.mark.parametrize(("value", "text"), WRITTEN, ids=range(len(WRITTEN)))
def test_each_type_has_one_encoding_in_any_container(value, text):
    data = text.encode()
    found = to_payload(value)
    assert (found.data, found.size, found.opaque) == (data, len(data), False)
    assert found.hash == "sha256:" + hashlib.sha256(data).hexdigest()
    assert canonical_json([value, NAN]) == b'[%s,"NaN"]' % data  # NaN takes the whole value off the fast path


def test_what_cannot_be_written_is_named_and_left_untouched():
    numbers = (n for n in range(3))
    found = to_payload([Model(z=numbers), object(), SecretStr("hunter2"), Pair])
    assert (found.data, found.opaque) == (b'[{"z":"<generator>"},"<object>","<SecretStr>","<type>"]', True)
    assert list(numbers) == [0, 1, 2]


@pytest.mark.parametrize("kind", [dict, str, Model, numpy.ndarray])
def test_an_object_that_only_claims_a_type_is_opaque(kind):
    assert to_payload(MagicMock(spec=kind)).opaque


def test_cycles_and_great_depth_give_no_data():
    loop, pair, deep = [], Pair(None), []
    loop += [loop, loop]
    pair.z = pair.a = pair
    for _ in range(5000):
        deep = [deep]
    for value in (loop, pair, deep):
        found = to_payload(value)
        assert (canonical_json(value), to_jsonable(value), found.data, found.opaque) == (
            None,
            None,
            None,
            True,
        )


@pytest.mark.parametrize(
    "make", [bytes, lambda n: "x" * n, lambda n: ["x" * n], lambda n: numpy.zeros(n, numpy.int8)]
)
def test_a_huge_value_is_identified_by_type_and_size(make):
    found = to_payload(make(MAX_BYTES + 1))
    assert (found.data, found.opaque) == (None, True)
    assert found.size > MAX_BYTES
    assert found.hash != to_payload(make(MAX_BYTES + 2)).hash


def test_the_hash_is_the_same_in_every_process():
    code = (
        "from governor.util.serialization import to_payload;"
        "print(to_payload({frozenset('abcdef'): [set('uvwxyz'), object(), print]}).hash)"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


@settings(derandomize=True, deadline=None)
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=12,
    )
)
def test_json_data_comes_back_as_it_was(value):
    assert (
        to_jsonable(value)
        == json.loads(canonical_json(value))
        == maybe_parse_json(json.dumps(value))
        == value
    )


def test_an_integer_too_long_to_print_still_has_its_own_hash():
    assert canonical_json(10**5000) != canonical_json(10**5000 + 1)


@pytest.mark.parametrize("value", ["", "plain", '{"a": 1} and more', "NaN", "[" * 9999, "\ud800", b"1", None])
def test_only_json_text_is_parsed(value):
    assert maybe_parse_json(value) is value


def test_fix_surrogates_replaces_only_lone_surrogates():
    assert fix_surrogates("é😀\ud800") == "é😀\ufffd"
