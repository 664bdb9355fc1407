"""A reference reaches any part of a result, or rejects the plan. It never becomes text."""

import re

import pytest
from pydantic import BaseModel

from governor import Governor, PlanError, PlanFailed
from governor.plan_format.model import Plan, PlanStep
from governor.plan_format.reader import read_plan
from governor.plan_format.writer import write_plan
from tests.core.planning.running import dot

QUOTE = {
    "Unit Price": 2,
    "1. open": {"a.b": 3},
    "it's [*]": 4,
    "*": 5,
    'say "$q"': 6,
    "größe in €": 7,
    "rows": [{"id": 1, "tags": ["a"]}, {"id": 7, "tags": ["b", "c"]}],
    "text": '[{"id": 8}]',
    "none": [],
}


def quote():
    """A quote."""
    return QUOTE


def echo(value=None):
    """Returns its argument."""
    return value


def run(plan, operations=(quote, echo), **options):
    return Governor(store="memory://").execute(plan, list(operations), **options)["got"]


def plan_with(value):
    steps = PlanStep("A", "quote", output="q"), PlanStep("B", "echo", output="got", args={"value": value})
    return write_plan(Plan(steps))


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("${q.Unit Price}", 2),
        ("${ q.Unit Price }", 2),
        ("$q['Unit Price']", 2),
        ('$q["Unit Price"]', 2),
        ('${q[ "Unit Price" ]}', 2),
        ("$q['1. open']['a.b']", 3),
        ("${q.1. open.a.b}", 3),
        (r"$q['it\'s [*]']", 4),
        ("$q['*']", 5),
        ("""$q['say "$q"']""", 6),
        ("${q.größe in €}", 7),
        ("$q.rows[-1].id", 7),
        ("$q.rows[-2].tags[-1]", "a"),
        ("$q.rows[*].id", [1, 7]),
        ("$q.rows[*].tags[*]", [["a"], ["b", "c"]]),
        ("$q.text[*].id", [8]),
        ("$q.none[*].id", []),
        ("${q.Unit Price} each for $q.rows[*].id.", "2 each for [1,7]."),
        ("${q.Unit Price}[1] and **$q.rows[0].id.**", "2[1] and **1.**"),
    ],
)
def test_each_form_gives_its_part(written, value):
    assert run(plan_with(written)) == value


@pytest.mark.parametrize(
    "text", ["${HOME:-/root}", "${other.Unit Price}", "${a b}", "$5[0]", "${", "a$", "${}"]
)
def test_other_text_with_a_dollar_sign_stays_text(text):
    assert run(plan_with(text)) == text


@pytest.mark.parametrize(
    "written",
    [
        *("$q.rows[1:]", "$q[Unit Price]", "$q['Unit Price]", "$q.rows[", "$q.rows[?id]", "$q.rows[].id"),
        *("$q.rows.*.id", "$q.rows.-1", "$q.['rows']", '$q."Unit Price"', "${q.rows", "${q rows}", "${q.}"),
        *("${q.rows[x]}", "See ${q | upper}", "${user:-1}", "$user[x]", "${memory.a[x]}"),
        pytest.param("$q" + ".a" * 200_000, id="too long"),
    ],
)
def test_what_starts_as_a_reference_and_cannot_be_read_rejects_the_plan(written):
    with pytest.raises(PlanError, match="cannot be read") as caught:
        run(plan_with(written), inputs={"user": 7})
    assert [problem.step for problem in caught.value.problems] == ["B"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("$q.rows[-3]", "`q.rows` has no `-3`. It is a list of length 2."),
        ("$q.rows[*].name", "`q.rows.0` has no `name`."),
        ("$q[*]", "`q` is not a list"),
        ("${q.Unit Prize}", "Did you mean `Unit Price`?"),
    ],
)
def test_a_part_that_is_not_there_fails_the_step(written, message):
    with pytest.raises(PlanFailed, match=re.escape(message)):
        run(plan_with(written))


@pytest.mark.parametrize(
    ("written", "value"), [("q['Unit Price']", 2), ("q.rows[-1].id", 7), ("q.rows[*].id", [1, 7])]
)
def test_the_forms_work_in_a_label_and_in_args_without_quotes(written, value):
    in_label = dot("A: quote -> q", f"B: echo({written}) -> got")
    bare = plan_with("HERE").replace(r"\"HERE\"", f"${written}")
    assert run(in_label) == run(write_plan(read_plan(in_label))) == run(bare) == value


def test_inputs_and_memory_have_parts_too():
    from langgraph.store.memory import InMemoryStore

    memory = InMemoryStore()
    memory.put(("memory",), "home address", {"zip code": "10115"})
    plan = dot(("B: echo -> got", {"value": ["${user.first name}", "${memory.home address.zip code}"]}))
    assert run(plan, inputs={"user": {"first name": "A"}}, memory=memory) == ["A", "10115"]


class Row(BaseModel):
    price: int


def test_the_forms_are_checked_against_the_type_of_an_output():
    def rows() -> list[Row]:
        """Rows."""
        return [Row(price=3)]

    def double(value: int) -> int:
        """Doubles."""
        return 2 * value

    def plan(written):
        return dot("A: rows -> rows", ("B: double -> got", {"value": written}))

    assert run(plan("$rows[-1].price"), [rows, double]) == 6
    for written, message in {
        "$rows[*].price": "expected integer, but `rows[*].price` is array",
        "$rows[*].prize": "Did you mean `price`?",
        "$rows[0].price[*]": "has no `[*]`. It is integer.",
    }.items():
        with pytest.raises(PlanError, match=re.escape(message)):
            run(plan(written), [rows, double])
