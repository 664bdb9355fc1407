"""A rule that can never apply is reported."""

import pytest

from governor.live_protocol.document import ProtocolDocument
from governor.protocol import load, warnings_for


def reading(condition):
    tools = {"login": {"sets": {"verified": "true"}, "enters": "open"}}
    return warnings_for(load({"tools": tools | {"pay": {"constraints": {"requires": condition}}}}))


@pytest.mark.parametrize(
    "form", ["vars.@", "has(vars.@)", "vars['@']", '"@" in vars', "!(r'@' in vars)", "[1].all(n, vars . @)"]
)
def test_a_variable_that_nothing_sets(form):
    assert reading(form.replace("@", "verified")) == []
    assert reading(form.replace("@", "verifed")) == [
        "tools.pay.constraints.requires: Nothing sets the variable `verifed`. Did you mean `verified`?"
    ]


@pytest.mark.parametrize(
    "condition",
    [
        "args.note != 'vars.other'",
        "args.vars.other",
        "vars.size() > 0 // vars.other",
        "'other' in vars.verified",
        "vars[args.name]",
        "state == 'OPEN' && args.state == 'late'",
        "calls.login > 0 && calls.lookup == 0",
    ],
)
def test_what_only_looks_like_an_unknown_name(condition):
    assert reading(condition) == []


@pytest.mark.parametrize(
    ("protocol", "path"),
    [
        ({"nodes": {"a": {"constraints": {"ensures": "vars.x"}}}}, "nodes.a.constraints.ensures"),
        ({"tools": {"a": {"constraints": {"approval": "vars.x"}}}}, "tools.a.constraints.approval"),
        ({"tools": {"a": {"error_when": "vars.x"}}}, "tools.a.error_when"),
        ({"tools": {"a": {"sets": {"other": "vars.x"}}}}, "tools.a.sets.other"),
        ({"rules": [{"after": "a", "when": "vars.x", "raise": "TIMEOUT"}]}, "rules[0].when"),
        (
            {
                "failure_states": {
                    "definitions": [
                        {"code": "TIMEOUT", "action": "call_tool", "target": "a", "args": {"n": "vars.x"}}
                    ]
                }
            },
            "failure_states.definitions[0].args.n",
        ),
    ],
)
def test_every_expression_is_checked(protocol, path):
    assert warnings_for(load(protocol)) == [
        f"{path}: Nothing sets the variable `x`. Add it to a step's `sets`."
    ]


@pytest.mark.parametrize(
    ("condition", "hint"),
    [
        ("state != 'open'", "Did you mean `OPEN`?"),
        ("state in ['RUNNING', 'OPENED']", "Did you mean `OPEN`?"),
        ("calls.loginn < 3", "Did you mean `login`?"),
        ("has(results.Login)", "Did you mean `login`?"),
    ],
)
def test_a_misspelt_state_or_step(condition, hint):
    (warning,) = reading(condition)
    assert hint in warning


@pytest.mark.parametrize(("glob", "name"), [("*", "send_mail"), ("send_*", "send_mail"), ("*", "send_*")])
@pytest.mark.parametrize(
    ("key", "inherited", "dropping", "keeping"),
    [
        ("requires", "args.a", ["args.b", "args.a || args.b", "args.ab"], ["args.b && (args.a)", True]),
        ("ensures", "args.a && text != 'x'", ["args.a"], ['args.b&&text!="x"&&args.a']),
        ("requires", "args.a || args.b", ["args.a || args.b && args.c"], ["(args.a || args.b) && args.c"]),
        ("approval", "args.a", ["args.a && args.b"], ["args.b || args.a", True, False]),
        ("approval", True, ["args.a"], [False]),
        ("after", ["login"], ["quote"], [["quote", "login"], []]),
        ("grounded", ["to"], ["cc"], [["cc", "to"], []]),
        ("deny_content", ["secrets"], ["ibans"], [["ibans", "secrets"], []]),
        ("allowed_domains", "*.a.example", ["b.example"], ["api.a.example", "*.api.a.example", [], "*"]),
        ("allowed_domains", "a.example", ["*.a.example"], ["a.example"]),
        ("timeout_seconds", 5, [], [30]),
    ],
)
def test_a_rule_under_a_glob_that_is_replaced(glob, name, key, inherited, dropping, keeping):
    def warnings(own):
        tools = {name: {"constraints": {key: own}}, glob: {"constraints": {key: inherited}}}
        return warnings_for(load({"tools": tools}))

    for own in dropping:
        (warning,) = warnings(own)
        assert warning.startswith(
            f"tools.{name}.constraints.{key}: This replaces `tools.{glob}.constraints.{key}`"
        )
    assert [own for own in keeping if warnings(own)] == []


def test_two_globs_that_meet_in_one_name():
    rules = {"send_*": {"error_when": "text == 'a'"}, "*_mail": {"error_when": "text == 'b'"}}
    assert warnings_for(load({"tools": rules})) == []
    (warning,) = warnings_for(load({"tools": rules | {"send_mail": {}}}))
    assert "does not apply to `send_mail`" in warning


@pytest.mark.parametrize(
    ("protocol", "told"),
    [
        ({"tools": {"a": {"cache": {"scope": "task"}}}}, "reads the cache"),
        (
            {"nodes": {"a": {"on_failure": [{"code": "PRICE_UNKNOWN"}]}}},
            "A node never fails with PRICE_UNKNOWN",
        ),
        ({"tools": {"a": {"constraints": {"deny_content": ["phone_numbers"]}}}}, "only the word itself"),
        ({"failure_states": {"transitions": [{"on": "TIMEOUT", "to": to} for to in "AB"]}}, "never fires"),
        ({"tools": {"*": {"spec": {"input": {"maxProperties": 3}}}, "a": {"spec": {"input": {}}}}}, "allOf"),
    ],
)
def test_other_settings_without_effect(protocol, told):
    (warning,) = warnings_for(load(protocol))
    assert told in warning


def test_a_version_with_no_keys_that_is_already_stored_still_opens():
    assert ProtocolDocument.of("stored", "{}", {}).protocol.hash == load({}).hash


@pytest.mark.parametrize(
    ("response", "count"),
    [
        ({"code": "BUDGET_LOW", "fallback_action": "use_model", "target": "small"}, 0),
        ({"code": "BUDGET_LOW", "fallback_action": "wrap_up"}, 0),
        ({"code": "BUDGET_LOW", "fallback_action": "use_value", "target": "No."}, 1),
        ({"code": "BUDGET_LOW", "retry_policy": {}}, 1),
        ({"code": "MODEL_SWITCHED", "fallback_action": "finish"}, 1),
    ],
)
def test_an_action_that_its_code_ignores(response, count):
    found = warnings_for(load({"llm": {"on_failure": [response]}}))
    assert [each.split(":")[0] for each in found] == ["llm.on_failure[0]"] * count
