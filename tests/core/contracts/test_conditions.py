import pytest

from governor.contracts.conditions import ACTION_VARIABLES, AFTER_CALL, BEFORE_CALL, Condition, ConditionError
from governor.errors import ProtocolError

CONTEXT = {"args": {"n": 100, "x": 99.5, "items": [1, 2], "s": "Error: no", "none": None}}


@pytest.mark.parametrize(
    "source",
    [
        "args.n > args.x && args.x < 100 && args.n >= 100.0",
        "args.n == 100.0 && args.n != 99.5 && 2.0 in args.items",
        "double(args.n) * 0.5 == 50",
        "args.s.startsWith('Error') && args.s.matches('no$') && size(args.items) == 2",
        "args.items.all(i, i > 0) && !has(args.other) && args.none == null",
        "type(args.n) == int",
        "timestamp('2025-01-02T00:00:00Z').getFullYear() == 2025",
    ],
)
def test_conditions_that_hold(source):
    assert Condition(source, BEFORE_CALL).holds(CONTEXT) is True
    assert Condition(f"!({source})", BEFORE_CALL).holds(CONTEXT) is False


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("true", set()),
        ("args.result == 'text' // state", {"args"}),
        ("args.a.all(x, x.b.exists(y, y == (x.c)) && vars.v)", {"args", "vars"}),
        ("args.a.all(text, text != ')')", {"args"}),
        ("args.a.all(text, text != '') && text == r'\\'", {"args", "text"}),
        ("result.map(result, result.n).size() > 0", {"result"}),
        ("failure.message", {"failure"}),
    ],
)
def test_names_are_the_variables_that_it_reads(source, names):
    assert Condition(source, ACTION_VARIABLES).names == names


def test_only_those_variables_are_touched():
    touched = []

    class Context(dict):
        def __missing__(self, name):
            touched.append(name)
            return {"n": 1}

    assert Condition("[vars.n, 'args']", AFTER_CALL).value(Context()) == [1, "args"]
    assert touched == ["vars"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("args.a.all(x, x > 0) && x > 0", "Unknown variable `x`"),
        ("args.s.startswith('a')", "Did you mean `startsWith`"),
        ("args.a and args.b", "Write `&&`"),
        ("args.a = 1", "Compare with `==`"),
        ("args.a == True", "Did you mean `true`"),
        ("args.a >", "column 9"),
        ("1" + "+1" * 50_000, "limit of 2,000"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_condition_is_refused_with_a_hint(source, words):
    with pytest.raises(ProtocolError, match=words):
        Condition(source, BEFORE_CALL)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("args.absent > 1", "there is no `absent`"),
        ("state == 'A'", "there is no `state`"),
        ("args.s > 1", "a type that it does not take"),
        ("args.n.startsWith('a')", "a type that it does not take"),
        ("args.x * 2 > 1", "convert with double"),
        ("args.n / 0 > 1", "division by zero"),
        ("args.n", "not true or false"),
    ],
)
def test_a_condition_that_cannot_be_evaluated_gives_the_reason(source, reason):
    with pytest.raises(ConditionError, match=reason):
        Condition(source, BEFORE_CALL).holds(CONTEXT)
