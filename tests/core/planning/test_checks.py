import pickle
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from langchain_core.tools import InjectedToolCallId, StructuredTool, Tool, tool
from pydantic import BaseModel, Field

from governor import Governor, PlanError, ProtocolError
from governor.contracts.schema_view import SchemaView
from governor.operations import AtomicOperation
from governor.planning.catalog import catalog
from governor.protocol import load
from tests.core.planning.samples import CLEAN, OPERATIONS, checked, echo, graph, problems, step

SALES, RATES = step("A", "fetch_sales", "{user_id}", "sales"), step("B", "fetch_rates", output="rates")


def arguments(text, operations=OPERATIONS, outputs=(), inputs=(), memory=()):
    known = dict(outputs), dict(inputs), dict(memory)
    result = checked(graph(text), operations, produced=known[0], inputs=known[1], memory=known[2])
    return result.steps[-1].arguments(*known)


def test_steps_come_in_dependency_order_with_or_without_arrows():
    lines = CLEAN.splitlines()
    result = checked(graph(lines[3], lines[2], lines[1]))
    assert [(each.id, each.needs) for each in result.steps] == [("A", ()), ("B", ()), ("C", ("A", "B"))]
    assert result.inputs == ("user_id",)


@pytest.mark.parametrize(
    ("value", "resolved"),
    [
        ('["$sales.1", {"at": "$rates.usd"}]', [20, {"at": 2}]),
        ('"$sales[0] at ${rates.usd}x, of $sales."', "10 at 2x, of [10,20]."),
    ],
)
def test_an_argument_that_refers_to_two_steps_resolves_both_and_needs_both(value, resolved):
    last = checked(graph(SALES, RATES, step("C", "echo", args=f'{{"value": {value}}}'))).steps[-1]
    assert last.needs == ("A", "B")
    assert last.arguments({"sales": [10, 20], "rates": {"usd": 2}}, {}, {}) == {"value": resolved}


@pytest.mark.parametrize("value", ['["$sales", "$rats"]', '"$sales and $rats.usd"'])
def test_an_unknown_reference_beside_a_known_one_rejects_the_plan(value):
    (found,) = problems(graph(SALES, RATES, step("C", "echo", args=f'{{"value": {value}}}')))
    assert found == ("Nothing gives `rats`. Did you mean `rates`?", "C", 4)


def test_an_input_that_was_left_out_is_named_as_one():
    (found,) = problems(graph(step("A", "echo", "{sku}", "item")), inputs={})
    assert found.message.startswith("Nothing gives `{sku}`. It is not among the caller's inputs. A fixed")


def test_every_problem_is_listed_by_step():
    found = problems(
        graph(
            step("A", "fetch_sale", output="sales"),
            step("B", "fetch_sales", "{user}", "sales"),
            step("C", "echo", "d", "c"),
            step("D", "echo", "c", "d"),
            step("E", "convert", args='{"rows": 3, "rates": 1}'),
            step("F", "echo", args="{x"),
            step("G", "echo", "g", "g"),
        ),
        inputs={"user_id": 1},
    )
    expected = [
        ("A", "no operation `fetch_sale`. Did you mean `fetch_sales`?"),
        ("B", "Step A also has the output `sales`"),
        ("B", "Nothing gives `{user}`. Did you mean `{user_id}`?"),
        ("C", "the cycle C -> D -> C"),
        ("E", "no parameter `rates`. Did you mean `rate`?"),
        ("E", "`rows`: should be a valid list"),
        ("E", "`rate`: is required"),
        ("F", "not a JSON object"),
        ("G", "the cycle G -> G"),
    ]
    for problem, (id, words) in zip(found, expected, strict=True):
        assert problem.step == id and words in problem.message
    assert pickle.loads(pickle.dumps(PlanError(*found))).problems == found


def test_an_arrow_against_the_data_is_a_cycle():
    assert "cycle" in problems(CLEAN.replace("A -> C", "C -> A"))[0].message


@pytest.mark.slow
def test_the_longest_chain_needs_no_recursion():
    steps = [step(f"s{n}", "echo", f"v{n + 1}", f"v{n}") for n in range(1999)]
    assert checked(graph(*steps, step("z", "fetch_rates", output="v1999"))).steps[-1].id == "s0"
    assert len(problems(graph(*steps, step("z", "echo", "v0", "v1999")))) == 1


# Binding inputs to parameters


def test_inputs_go_by_name_and_a_single_one_to_the_single_required_parameter():
    known = {"inputs": {"limit": 3, "who": 7, "user": {"user_id": 8}}, "memory": {"user_id": 9}}
    for inputs, args, expected in [
        ("{who}", "", {"user_id": 7}),
        ("{limit}, {memory.user_id}", "", {"limit": 3, "user_id": 9}),
        ("{user.user_id}, {limit}", "", {"limit": 3, "user_id": 8}),
        ("{who}", '{"limit": 1}', {"limit": 1, "user_id": 7}),
        ("{who}", '{"user_id": "$memory.user_id"}', {"user_id": 9}),
    ]:
        assert arguments(step("A", "fetch_sales", inputs, args=args), **known) == expected


def test_an_input_with_no_parameter_is_an_error():
    found = problems(graph(SALES, RATES, step("C", "convert", "sales, rates")))
    assert [each.message[:44] for each in found] == [
        "The input `sales` has no parameter of its na",
        "The input `rates` has no parameter of its na",
    ]


@pytest.mark.parametrize("text", ["{who}", "Dear {who},", "who"])
def test_an_input_that_args_names_without_a_dollar_is_not_passed_as_text(text):
    (found,) = problems(graph(step("A", "echo", "{who}", args=f'{{"value": "{text}"}}')))
    assert "Write `$who`" in found.message


def test_a_fixed_value_does_not_silently_replace_an_input():
    (found,) = problems(graph(step("A", "fetch_sales", "{user_id}", args='{"user_id": 123}')))
    assert "fixed value in place of the input `{user_id}`" in found.message


def test_the_label_says_whether_a_name_is_an_input_or_an_output():
    known = {"outputs": {"x": "output"}, "inputs": {"x": "input"}}
    for inputs, expected in [("{x}", "input"), ("x", "output"), ("", "output")]:
        assert arguments(step("A", "echo", inputs, args='{"value": "$x"}'), **known) == {"value": expected}


def test_dollar_signs_that_are_not_references_and_values_that_look_like_them():
    text = step("A", "echo", args='{"value": {"$gt": ["$5, $ and $$x", "$x", "is $x"]}}')
    assert arguments(text, inputs={"x": "$x"}) == {"value": {"$gt": ["$5, $ and $x", "$x", "is $x"]}}


def test_a_path_follows_data_and_nothing_else():
    @dataclass
    class Box:
        inside: object

    class Row(BaseModel):
        n: str

    value = Box([Row(n='{"deep": {"3": 4}}')])
    assert arguments(step("A", "echo", "{x.inside.0.n.deep.3}"), inputs={"x": value}) == {"value": 4}
    for path in ("__class__", "inside.1", "inside.0.model_fields"):
        assert "has no" in problems(graph(step("A", "echo", f"{{x.{path}}}")), inputs={"x": value})[0].message


def test_a_value_keeps_the_structure_of_a_url_and_never_enters_sql():
    marks = {"url": {"format": "uri"}, "query": {"contentMediaType": "application/sql"}}
    fetch = StructuredTool(name="fetch", description="", args_schema={"properties": marks}, func=dict)
    inputs = {"base": "http://a.example/v1", "id": "../x?y=1 #"}
    found = arguments(step("A", "fetch", args='{"url": "$base/users/$id"}'), [fetch], inputs=inputs)
    assert found == {"url": "http://a.example/v1/users/..%2Fx%3Fy%3D1%20%23"}
    (refused,) = problems(graph(step("A", "fetch", args='{"query": "SELECT $id"}')), [fetch], inputs=inputs)
    assert "bound parameter" in refused.message
    climbing = graph(step("A", "fetch", args='{"url": "http://a.example/users/$id"}'))
    assert "change the URL's path" in problems(climbing, [fetch], inputs={"id": ".."})[0].message


# Schemas


class Cat(BaseModel):
    lives: int


class Dog(BaseModel):
    tricks: list[float]


class Frame:
    pass


def typed(
    n: Annotated[int, Field(ge=1)] = 1,
    mode: Literal["a", "b"] = "a",
    day: date | None = None,
    pet: Cat | Dog | None = None,
    cat: Cat | None = None,
    rows: list[float] | None = None,
    frame: Frame | None = None,
) -> Frame: ...


SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer"}, "rows": {"type": "array", "items": {"type": "number"}}},
    "required": ["n"],
}
served = StructuredTool(name="served", description="", args_schema=SCHEMA, func=dict)


class StepSpec(AtomicOperation):
    """Has its own schemas."""

    name, input_schema, output_schema = "declared", SCHEMA, Cat

    def run(self, **args): ...


def with_sources(operation, args):
    sources = SALES, RATES, step("D", "declared", output="cat", args='{"n": 1}')
    sources += step("E", "typed", output="frame"), step("F", "echo", "sales", "anything")
    return graph(*sources, step("Z", operation, args=args)), [*OPERATIONS, typed, served, StepSpec()]


@pytest.mark.parametrize(
    ("operation", "args"),
    [
        ("typed", '{"n": "5", "day": "2025-01-02", "mode": "$rates.date"}'),
        ("typed", '{"n": "$rates.usd", "day": "$rates.date", "rows": "$sales"}'),
        ("typed", '{"pet": {"tricks": ["$rates.usd"]}, "cat": "$cat", "frame": "$frame"}'),
        ("typed", '{"n": "$anything.at.all", "rows": [1, "$sales.0"]}'),
        ("served", '{"n": "$cat.lives", "rows": ["$rates.usd"]}'),
    ],
)
def test_arguments_that_may_be_valid_pass(operation, args):
    assert checked(*with_sources(operation, args)).steps[-1].id == "Z"


@pytest.mark.parametrize(
    ("operation", "args", "words"),
    [
        ("typed", '{"n": 0}', "greater than or equal to 1"),
        ("typed", '{"mode": "c", "n": "$anything"}', "'a' or 'b'"),
        ("typed", '{"n": "$sales"}', "expected integer, but `sales` is array"),
        ("typed", '{"n": ["$anything"]}', "expected integer, but it is array"),
        ("typed", '{"rows": "all $sales"}', "but it is string"),
        ("typed", '{"rows": ["$rates"]}', "`rows.0`: expected number"),
        ("typed", '{"cat": {"live": "$anything"}}', "`cat.lives`: is required"),
        ("typed", '{"n": "$rates.usdd"}', "`rates` has no `usdd`. Did you mean `usd`?"),
        ("typed", '{"n": "$sales.total"}', "`sales` has no `total`. It is array"),
        ("typed", '{"n": "$cat.age"}', "`cat` has no `age`"),
        ("served", '{"n": "5"}', "expected integer"),
        ("served", '{"rows": "$sales"}', "`n`: is required"),
        ("declared", '{"n": "$anything", "rows": ["$rates.usd", "x"]}', "`rows.1`: expected number"),
    ],
)
def test_arguments_that_cannot_be_valid_are_rejected(operation, args, words):
    (found,) = problems(*with_sources(operation, args))
    assert found.step == "Z" and words in found.message


def test_the_callers_values_are_checked_where_they_are_known():
    assert "valid integer" in problems(CLEAN, inputs={"user_id": "seven"})[0].message
    assert checked(CLEAN, inputs=["user_id"]).steps
    assert (
        "Nothing gives `{memory.k}`" in problems(graph(step("A", "echo", "{memory.k}")), memory=())[0].message
    )


def test_tools_of_each_kind_give_signatures():
    @tool
    def injected(text: str, call_id: Annotated[str, InjectedToolCallId]) -> str:
        """Takes an id that no plan gives."""

    async def later(text: str): ...

    governed = Governor(store="memory://").wrap(injected)
    for operations in ([injected], [governed], [later], [Tool("old", str, "One string")], {"f": lambda x: x}):
        (name,) = catalog(operations).tools
        assert list(arguments(step("A", name, "{it}"), operations, inputs={"it": "x"}).values()) == ["x"]


@pytest.mark.parametrize(
    ("operations", "words"),
    [
        (echo, "as a list"),
        (StepSpec, "not as a class"),
        ([StepSpec], "Pass an instance"),
        ([3], "not int"),
        ([lambda: 1], "no name"),
        ([echo, tool(echo)], "Two operations are named `echo`"),
        ({"other": served}, "holds `served`"),
    ],
)
def test_invalid_operation_lists_are_rejected(operations, words):
    with pytest.raises(ProtocolError, match=words):
        catalog(operations)


# The protocol


def priced(total, **pools):
    return {"budget": {"total": total, "allocations": {"tool": {"fetch_*": {"cost_per_call": 0.1}, **pools}}}}


@pytest.mark.parametrize(
    ("protocol", "at", "words"),
    [
        (priced(0.19), None, "costs $0.20, above the $0.19 of `budget.total`"),
        (priced(1, fetch_rates={"total": 0.05}), "B", "above its `total` of $0.05"),
        ({"planning": {"max_steps": 2}}, None, "3 steps, and `planning.max_steps` is 2"),
        ({"unlisted_tools": "deny", "tools": {"fetch_*": {}}}, "C", "does not list `convert`"),
        ({"tools": {"convert": {"constraints": {"max_calls": 0}}}}, "C", "`max_calls_per_task` is 0"),
        ({"tools": {"fetch_sales": {"spec": {"input": {"required": ["limit"]}}}}}, "A", "`spec.input`"),
    ],
)
def test_protocol_limits_are_checked_before_the_run(protocol, at, words):
    (found,) = problems(CLEAN, protocol=load(protocol))
    assert found.step == at and words in found.message


def test_a_plan_may_cost_all_that_is_left():
    assert checked(CLEAN, protocol=load(priced(0.2))).cost == Decimal("0.2")
    assert "$0.19 left" in problems(CLEAN, protocol=load(priced(0.2)), spent=Decimal("0.01"))[0].message


# Resuming an earlier plan


def test_finished_steps_are_left_out_whatever_their_ids():
    earlier = {"produced": {"sales": [1.0]}, "finished": [checked(CLEAN).steps[0].key]}
    result = checked(CLEAN.replace("A", "X"), protocol=load(priced(0.1)), **earlier)
    assert [(each.id, each.needs) for each in result.steps] == [("B", ()), ("C", ("B",))]
    assert checked(graph(step("A", "echo", "sales")), **earlier).steps[0].reads == ("sales",)
    assert (
        "already gave `sales`" in problems(graph(step("A", "fetch_rates", "", "sales")), **earlier)[0].message
    )


def test_the_same_call_twice_is_two_steps():
    text = graph(step("A", "fetch_rates"), step("B", "fetch_rates"))
    assert [each.id for each in checked(text, finished=[checked(text).steps[0].key]).steps] == ["B"]


@pytest.mark.parametrize(
    ("parameter", "types"),
    [
        ({"anyOf": [{"type": "string"}, {"$ref": "#/$defs/count"}]}, ("string", "integer")),
        ({"allOf": [{"$ref": "#/$defs/count"}]}, ()),
        ({"$ref": "#/$defs/loop"}, ()),
        ({"$ref": "#/$defs/missing"}, ()),
        ({"anyOf": 5}, ()),
    ],
)
def test_a_union_keeps_its_order_and_a_schema_that_is_not_explicit_allows_any_type(parameter, types):
    definitions = {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}
    assert SchemaView({"properties": {"x": parameter}, "$defs": definitions}).child("x").types == types
