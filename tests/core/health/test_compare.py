import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from governor.health.definitions import ToolDefinition, compare
from tests.core.health.builders import TEXT, obj

INTEGER, NUMBER, NULL = {"type": "integer"}, {"type": "number"}, {"type": "null"}
CAT, DOG = (obj(["kind"], kind={"const": kind}) for kind in ("cat", "dog"))


def judged(old, new):
    return compare(ToolDefinition(parameters=old), ToolDefinition(parameters=new))


def array(items, **more):
    return {"type": "array", "items": items, **more}


NARROWED = [
    (NUMBER, INTEGER, "`a` no longer takes fractions"),
    ({"anyOf": [TEXT, NULL]}, TEXT, "`a` no longer takes null"),
    ({"type": ["string", "number"]}, TEXT, "`a` no longer takes number"),
    ({"enum": ["x", "y"]}, {"enum": ["x"]}, '`a` no longer takes "y"'),
    ({"enum": [1, True]}, {"enum": [1]}, "`a` no longer takes true"),
    ({"enum": [[1], [2]]}, {"const": [1]}, "`a` no longer takes [2]"),
    ({"type": "boolean"}, {"const": True}, "`a` no longer takes false"),
    (TEXT, {"enum": ["x"]}, '`a` now takes only "x"'),
    (TEXT, {**TEXT, "maxLength": 3}, "`a` now has `maxLength` 3"),
    (TEXT, {**TEXT, "pattern": "^x"}, '`a` has a new `pattern` "^x"'),
    (TEXT, {**TEXT, "format": "date"}, '`a` has a new `format` "date"'),
    (TEXT, {**TEXT, "not": {"const": "x"}}, "`a` has a new `not`"),
    ({**NUMBER, "maximum": 9}, {**NUMBER, "maximum": 5}, "`a` now has `maximum` 5"),
    ({**NUMBER, "minimum": 0}, {**NUMBER, "exclusiveMinimum": 0}, "`a` now has `exclusiveMinimum` 0"),
    ({**NUMBER, "minimum": 0}, {**NUMBER, "minimum": 0, "exclusiveMinimum": True}, "`a` now has `minimum` 0"),
    ({**NUMBER, "multipleOf": 0.01}, {**NUMBER, "multipleOf": 0.1}, "`a` now has `multipleOf` 0.1"),
    (array(TEXT), array(TEXT, minItems=1), "`a` now has `minItems` 1"),
    (array(TEXT), array(TEXT, uniqueItems=True), "`a` has a new `uniqueItems`"),
    (array(obj(b=TEXT, c=TEXT)), array(obj(b=TEXT)), "`a[].c` is gone"),
    (array(NUMBER), array(NUMBER, prefixItems=[INTEGER]), "`a[0]` no longer takes fractions"),
    (obj(b=TEXT), obj(["b"], b=TEXT), "`a.b` is newly required"),
    (obj(b=TEXT), {"allOf": [obj(b=TEXT), {"required": ["b"]}]}, "`a.b` is newly required"),
    (obj(), {**obj(), "additionalProperties": False}, "`a` no longer takes keys that are not declared"),
    (
        {"type": "object", "additionalProperties": NUMBER},
        {"type": "object", "additionalProperties": INTEGER},
        "`a.*` no longer takes fractions",
    ),
    ({"oneOf": [CAT, DOG]}, {"oneOf": [CAT]}, '`a.kind` no longer takes "dog"'),
    ({"anyOf": [NUMBER, INTEGER]}, {"oneOf": [NUMBER, INTEGER]}, "`a` has a new `oneOf`"),
]


@pytest.mark.parametrize(("wide", "narrow", "reason"), NARROWED, ids=[case[2] for case in NARROWED])
def test_narrowing_is_breaking_and_widening_is_not(wide, narrow, reason):
    found = judged(obj(a=wide), obj(a=narrow))
    assert (found.verdict, found.reasons) == ("breaking", (reason,))
    assert judged(obj(a=narrow), obj(a=wide)).verdict == "compatible"


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({**TEXT, "description": "This.", "title": "A"}, {**TEXT, "description": "That.", "x-order": 1}),
        ({"anyOf": [TEXT, NULL]}, {"type": ["null", "string"]}),
        ({"enum": ["x", "y"]}, {"anyOf": [{"const": "y"}, {**TEXT, "const": "x"}]}),
        ({**INTEGER, "exclusiveMinimum": 0}, {**INTEGER, "minimum": 1}),
        ({"items": [TEXT], "additionalItems": False}, {"prefixItems": [TEXT], "items": False}),
        ({"not": {**TEXT, "description": "This."}}, {"not": {**TEXT, "description": "That."}}),
        ({"$ref": "other.json", "title": "A"}, {"$ref": "other.json"}),
        (TEXT, {**TEXT, "default": "x"}),
    ],
)
def test_another_way_to_say_the_same_is_compatible(one, other):
    assert (
        judged(obj(a=one), obj(a=other)).verdict == judged(obj(a=other), obj(a=one)).verdict == "compatible"
    )


def test_a_renamed_parameter_is_breaking():
    assert judged(obj(["q"], q=TEXT), obj(["query"], query=TEXT)).reasons == (
        "`q` is gone",
        "`query` is newly required",
    )


@pytest.mark.parametrize("name", ["description", "title", "default", "properties"])
def test_a_parameter_may_have_a_keywords_name(name):
    assert judged(obj(**{name: TEXT}), {"type": "object"}).reasons == (f"`{name}` is gone",)


def test_a_compatible_verdict_says_what_changed():
    old = ToolDefinition(description="This.", parameters=obj(["a"], a=INTEGER))
    assert compare(old, old).verdict == "ok"
    assert compare(old, ToolDefinition(description="That.", parameters=obj(a=NUMBER, b=TEXT))).reasons == (
        "the description is reworded",
        "`a` takes more than before",
        "`b` is a new optional parameter",
        "`a` is no longer required",
    )


def test_another_default_changes_what_a_call_means():
    old, new = ({"type": "boolean", "default": default} for default in (True, False))
    assert judged(obj(dry=old), obj(dry=new)).reasons == ("`dry` has another default: false, not true",)
    assert judged(obj(["dry"], dry=old), obj(["dry"], dry=new)).verdict == "compatible"


def test_a_new_key_narrows_an_object_that_took_any():
    assert judged(obj(a={"type": "object"}), obj(a=obj(b=TEXT))).verdict == "breaking"
    assert judged({"type": "object"}, obj(b=TEXT)).verdict == "compatible"


def test_references_are_followed_whatever_they_are_named():
    def schema(name, unit):
        inner = create_model(name, unit=(unit, Field(description=name)))
        return create_model("Args", sizes=(list[inner] | None, None)).model_json_schema()

    old = schema("Size", Literal["cm", "in"])
    assert judged(old, schema("Length", Literal["cm", "in", "m"])).verdict == "compatible"
    assert judged(old, schema("Size", Literal["cm"])).reasons == ('`sizes[].unit` no longer takes "in"',)


def test_a_recursive_schema_is_compared():
    class Tree(BaseModel):
        size: float
        children: list["Tree"] = []

    old = Tree.model_json_schema()
    new = json.loads(json.dumps(old).replace("number", "integer"))
    assert "`size` no longer takes fractions" in judged(old, new).reasons
    assert judged(new, old).verdict == "compatible"


def test_definitions_that_all_refer_to_each_other_are_compared():
    def schema(leaf):
        links = {f"to{at}": {"$ref": f"#/$defs/{at}"} for at in range(12)}
        return {"$defs": {str(at): obj(leaf=leaf, **links) for at in range(12)}, **obj(**links)}

    assert judged(schema(INTEGER), schema(NUMBER)).verdict == "compatible"
    found = judged(schema(NUMBER), schema(INTEGER))
    assert found.verdict == "breaking"
    assert found.reasons[0] == "`to0.leaf` no longer takes fractions"


@pytest.mark.parametrize(
    "bad",
    [
        {"$ref": "#/properties/a"},
        {"type": 3},
        {**TEXT, "maxLength": "3"},
        {"allOf": [{"anyOf": [{"minLength": at}, {"maxLength": at}]} for at in range(40)]},
    ],
)
def test_a_schema_that_cannot_be_compared_is_breaking_only_if_it_changed(bad):
    assert "malformed or too complex" in judged(obj(a=TEXT), obj(a=bad)).reasons[0]
    reworded = ToolDefinition(description="That.", parameters=obj(a=bad))
    assert compare(ToolDefinition(parameters=obj(a=bad)), reworded).verdict == "compatible"


def test_real_edits_that_lose_or_require_a_parameter_are_breaking(shared_data):
    seen = 0
    for line in (shared_data / "github-mcp-tools/changes.jsonl").read_text("utf-8").splitlines():
        old, new = (json.loads(line)[side]["inputSchema"] or {} for side in ("before", "after"))
        lost = set(old.get("properties", ())) - set(new.get("properties", ()))
        if lost or set(new.get("required", ())) - set(old.get("required", ())):
            seen += 1
            assert judged(old, new).verdict == "breaking"
    assert seen
