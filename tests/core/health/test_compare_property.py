"""Random schemas and edits, with a validator as the oracle."""

import copy
import os
import random
from collections import Counter

import jsonschema_rs
import pytest

from governor.health.definitions import ToolDefinition, compare

SCALARS = [None, True, False, -1, 0, 1, 2, 3, 4, 0.5, 2.5, "", "a", "b", "ab", "abc"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
KEYS = ["a", "b", "c"]
"""Every schema that lists properties lists these, and calls use no others. Edits may add `new`."""
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"]


def keyword(rng, depth):
    def inner():
        return schema(rng, depth - 1)

    flat = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES, 3)},
        lambda: {"enum": rng.sample([*SCALARS, [1], {"a": 1}], 4)},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: {rng.choice([*BOUNDS, "minItems", "maxItems", "maxProperties"]): rng.randrange(4)},
        lambda: {"multipleOf": rng.choice([0.5, 1, 2])},
        lambda: {"pattern": rng.choice(["^a", "b$"])},
        lambda: {"uniqueItems": rng.random() < 0.5},
        lambda: {"required": rng.sample(KEYS, rng.randrange(3))},
        lambda: {"description": str(rng.random())},
    ]
    nested = [
        lambda: {"properties": {key: inner() for key in KEYS}},
        lambda: {"items": inner()},
        lambda: {"prefixItems": [inner()]},
        lambda: {"additionalProperties": rng.choice([False, inner()])},
        lambda: {"patternProperties": {rng.choice(["^a", "^[ab]"]): inner()}},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: {rng.choice(["not", "contains", "if", "then"]): inner()},
        lambda: {"items": {"$ref": "#/$defs/shared"}},
    ]
    return rng.choice(flat + nested * (depth > 0))()


def schema(rng, depth):
    return {key: value for _ in range(rng.randrange(1, 4)) for key, value in keyword(rng, depth).items()}


def parts(node):
    """The schemas within a schema."""
    yield node
    for key, value in node.items():
        named = key in ("properties", "patternProperties", "$defs")
        inner = value.values() if named else value if isinstance(value, list) else [value]
        for each in () if key in ("enum", "const") else inner:
            if isinstance(each, dict):
                yield from parts(each)


def edited(rng, old):
    new = copy.deepcopy(old)
    part, roll = rng.choice(list(parts(new))[1:]), rng.random()
    if roll < 0.35:
        del part[rng.choice(list(part))]
    elif roll < 0.45:
        rng.choice([each for each in parts(new) if "properties" in each])["properties"]["new"] = schema(
            rng, 1
        )
    elif roll < 0.6:
        wrapped = {rng.choice(["anyOf", "oneOf"]): [dict(part), schema(rng, 1)]}
        part.clear()
        part.update(wrapped)
    else:
        part.update(keyword(rng, 1))
    return new


def value(rng, depth):
    roll = rng.random()
    if depth == 0 or roll < 0.5:
        return rng.choice(SCALARS)
    if roll < 0.75:
        return [value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


@pytest.mark.slow
def test_a_compatible_change_rejects_no_arguments_that_were_valid():
    rng, tally = random.Random(1), Counter()
    calls = [{"x": each} for each in (*SCALARS, *(value(rng, 3) for _ in range(400)))]
    for _ in range(int(os.environ.get("GOVERNOR_TEST_EDITS", 1500))):
        x = rng.choice([schema(rng, 2), {"$ref": "#/$defs/shared"}])
        old = {"type": "object", "properties": {"x": x}, "$defs": {"shared": schema(rng, 2)}}
        new = edited(rng, old)
        verdict = compare(ToolDefinition(parameters=old), ToolDefinition(parameters=new)).verdict
        before, after = map(jsonschema_rs.validator_for, (old, new))
        rejected = [call for call in calls if before.is_valid(call) and not after.is_valid(call)]
        assert verdict == "breaking" or not rejected, (old, new, rejected[0])
        tally[verdict, bool(rejected)] += 1
    # Calling everything breaking would pass too, and so would edits that never break.
    assert tally["compatible", False] > 3 * tally["breaking", False]
    assert tally["breaking", True] > 100
