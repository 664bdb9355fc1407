import json
import re
import subprocess
import sys
from decimal import Decimal
from importlib.resources import files

import pytest
import yaml

from governor.contracts import Contract
from governor.failures.codes import LEVELS
from governor.protocol import json_schema, load, parse, warnings_for
from governor.protocol.actions import ACTION_KINDS
from tests.support.paths import ROOT

SHIPPED = ROOT / "protocols"


@pytest.fixture(scope="module")
def schema():
    return Contract(json_schema())


def load_as_yaml_1_2(text):
    return yaml.safe_load(re.sub(r"\bon:", '"on":', text))


@pytest.mark.parametrize(
    "name", ["starter", "research_assistant", "support_ticket", "airline", "mail_assistant"]
)
def test_a_shipped_protocol_loads_without_warning_and_matches_the_schema(schema, name):
    path = SHIPPED / f"{name}.yaml"
    assert warnings_for(load(path)) == []
    assert schema.violation(load_as_yaml_1_2(path.read_text())) is None


def test_the_starter_is_the_one_in_the_package():
    assert (SHIPPED / "starter.yaml").read_text() == (files("governor.protocol") / "starter.yaml").read_text()


def test_the_starter_works_with_its_samples_uncommented():
    text = re.sub(r"(?m)^  # ", "  ", (SHIPPED / "starter.yaml").read_text())
    protocol = parse(text, name="starter")
    assert protocol.tools["search"].idempotent
    assert protocol.budget.prices["my-model"].output == Decimal("0.4")


def test_the_schema_file_is_current():
    assert json.loads((SHIPPED / "protocol.schema.json").read_text()) == json_schema(), "Run `make schema`."


@pytest.mark.parametrize(
    "text",
    [
        "",
        "{version: 1, task: , budget: , tools: {a: }, rules: , mode: Shadow}",
        "budget: {total: $2.00, max_tokens: '5', warn_at: 80%, shared: [{window: none, total: 1}]}",
        "tools: {a: {constraints: {max_calls: 1, rate_limit_seconds: 2, approval: true, after: b}}}",
        "tools: {a: {untrusted: true, constraints: {grounded: {to: [user, a], cc: prompt}}}}",
        "tools: {a: {spec: {input: true, output: {type: object}}, sets: {n: 1, m: }}}",
        "llm: {on_failure: [{code: timeout, fallback_action: USE_VALUE, target: [1]}]}",
        "failure_states: {definitions: [{code: mine, level: fatal}], transitions: [{on: mine, to: x}]}",
    ],
)
def test_the_schema_and_the_loader_accept_the_usual_spellings(schema, text):
    parse(text, name="p")
    assert schema.violation(load_as_yaml_1_2(text)) is None


@pytest.mark.parametrize(
    "text",
    ["budgett: {}", "mode: loud", "budget: {total: -1}", "budget: {total: lots}", "rules: [{after: a}]"],
)
def test_the_schema_finds_mistakes(schema, text):
    assert schema.violation(load_as_yaml_1_2(text))


def test_every_key_code_and_action_is_described_and_in_the_manual():
    schema = json_schema()
    keys = [key for part in (schema, *schema["$defs"].values()) for key in part["properties"].items()]
    assert [name for name, described in keys if not described.get("description")] == []

    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", (ROOT / "docs/protocol.md").read_text()))))
    assert {*(name for name, _ in keys), *LEVELS, *ACTION_KINDS} - words == set()


def test_a_protocol_without_conditions_does_not_import_cel():
    code = "import sys, governor.protocol as p; p.load(sys.argv[1]); sys.exit('cel' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, SHIPPED / "starter.yaml"]).returncode == 0
