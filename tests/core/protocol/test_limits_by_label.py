"""Limits by label, and thresholds, in `budget.shared`."""

from decimal import Decimal

import pytest

from governor import ProtocolError
from governor.protocol import load, parse


def cap(text):
    return parse(f"budget:\n  shared:\n    - {text}\n", name="p")


def test_a_limit_by_label_is_parsed_in_its_unit_and_survives_a_dump():
    protocol = cap(
        "{total: {by: plan, values: {1: $5}, default: 0}, max_tokens: {by: plan, values: {a: 1e3}}}"
    )
    (entry,) = protocol.budget.shared
    assert (entry.total.values, entry.total.default) == ({"1": Decimal(5)}, 0)
    assert (entry.max_tokens.values, entry.max_tokens.default) == ({"a": 1000}, None)
    assert load(protocol.model_dump(mode="json", by_alias=True, exclude_unset=True)).hash == protocol.hash


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("total: {by: plan}", "total.values: This key is required"),
        ("total: {by: plan, values: {}}", "total.values: This has no values"),
        ("total: {by: plan, values: {free: -1}}", "total.values.free: `-1` is negative"),
        ("max_tokens: {by: plan, values: {free: 1.5}}", "values.free: `1.5` is not a whole number"),
        ("{total: 1, at: [{share: 80}]}", "at[0].share: `80` is above 100%"),
        ("{total: 1, at: [{share: 0.8}, {share: 80%}]}", "at[1].share: An earlier threshold"),
    ],
)
def test_a_mistake_gets_one_error(text, message):
    with pytest.raises(ProtocolError) as caught:
        cap(text)
    (line,) = str(caught.value).splitlines()
    assert message in line
