import jsonschema_rs
from hypothesis import given, settings
from hypothesis import strategies as st

from governor.contracts import Contract

NAMES = st.sampled_from("abc")
TYPES = st.sampled_from(["object", "array", "string", "integer", "null", ["string", "object"]])
VALUES = st.recursive(
    st.sampled_from([None, 1, 1.5, "", "text"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner),
    max_leaves=6,
)
SCHEMAS = st.recursive(
    st.sampled_from([True, False, {}, {"minLength": 1}, {"minItems": 1}]) | st.builds(dict, type=TYPES),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "type": TYPES,
            "required": st.lists(NAMES, unique=True),
            "properties": st.dictionaries(NAMES, inner),
            "additionalProperties": inner,
            "maxProperties": st.integers(0, 2),
        },
    ),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(SCHEMAS, st.lists(VALUES, min_size=3, max_size=3))
def test_a_verdict_is_the_validators_on_the_whole_value(schema, values):
    contract = Contract(schema)
    for value in values:
        assert (contract.violation(value) is None) == jsonschema_rs.is_valid(schema, value)


def test_a_part_that_the_schema_does_not_describe_is_not_read():
    read = []

    class Array:
        def tolist(self):
            read.append(self)

    assert Contract({"type": "object", "required": ["pixels"]}).violation({"pixels": Array()}) is None
    assert not read
