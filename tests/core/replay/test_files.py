"""A recording as a file: exported, and replayed with no store."""

import json
import sys
from pathlib import Path

import pytest
from langchain.agents import create_agent

from governor import Governor, GovernorError
from governor.testing import ScriptedModel, assert_replays, call
from tests.core.replay.parts import ASK, FULL, adding_model, one_node

STORE = "sqlite:///runs.db"
FILE = Path("run.json")


@pytest.fixture
def record(cli):
    def run(app, given=ASK, protocol=FULL):
        with Governor(protocol, store=STORE) as gov:
            output = gov.wrap(app).invoke(given)
        assert cli("export", "last", "--format", "recording", "-o", str(FILE), "--store", STORE).code == 0
        for path in Path().glob("runs.db*"):
            path.unlink()
        return output

    return run


def test_a_file_replays_with_no_store_and_writes_nothing(record, sales, effects):
    original = record(create_agent(adding_model(), [sales]))

    with Governor() as gov:
        agent = gov.wrap(create_agent(model := adding_model(), [sales]))
        replays = [assert_replays(FILE, agent), gov.replay(FILE, agent), gov.replay(str(FILE), agent)]

    assert [replay.output for replay in replays] == [original] * 3
    assert (model.requests, effects, list(Path().iterdir())) == ([], ["north"], [FILE])
    assert json.loads(FILE.read_text())["version"] == 1


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (lambda sales: sum(sales.invoke("north")) + 1, r'work#1 changed\n  - {"value":6}\n  \+ {"value":7}'),
        (lambda sales: sum(sales.invoke("south")), "cannot answer sales#1"),
        (lambda sales: 6, "sales#1 was not called"),
        (lambda sales: sum(sales.invoke("north")) / 0, "raised ZeroDivisionError"),
    ],
)
def test_the_helper_fails_with_what_differs(record, gov, sales, node, words):
    record(one_node(lambda state: {"value": sum(sales.invoke("north"))}), {})

    with pytest.raises(AssertionError, match=words):
        assert_replays(FILE, gov.wrap(one_node(lambda state: {"value": node(sales)})))


def test_secrets_stay_out_of_the_file_and_it_still_replays(record, gov):
    def log_in() -> dict:
        """Logs in."""
        return {"user": "ada", "token": "hunter2hunter2"}

    agent = create_agent(ScriptedModel([call("log_in"), "Done."]), [log_in])
    record(agent, {"messages": [("user", "My password: plum-9-pudding")]})

    assert assert_replays(FILE, gov.wrap(agent)).redacted
    assert ("hunter2" in FILE.read_text(), "pudding" in FILE.read_text()) == (False, False)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: text[:-20], "not JSON"),
        (lambda text: "[]", "not a recording.*--format recording"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*Upgrade"),
        (lambda text: text.replace('"calls"', '"cells"'), r"damaged \(calls: Field required"),
        (lambda text: text.replace('"cue"', '"key"'), "damaged.*lacks the request"),
        (lambda text: text.replace('"async"', '"sync"'), "damaged.*input"),
    ],
)
def test_a_bad_file_names_the_cause(record, gov, sales, damage, words):
    record(agent := create_agent(adding_model(), [sales]))
    FILE.write_text(damage(FILE.read_text()))

    with pytest.raises(GovernorError, match=rf"run\.json.*{words}"):
        gov.replay(str(FILE), gov.wrap(agent))


def test_a_class_that_a_file_names_is_not_imported_or_called(record, gov, sales, effects):
    record(agent := create_agent(adding_model(), [sales]))
    FILE.write_text(FILE.read_text().replace("langchain_core.messages.tool:ToolMessage", "this:Message"))

    assert "has not imported" in gov.replay(FILE, gov.wrap(agent), live=True).stopped
    assert ("this" in sys.modules, effects) == (False, ["north"])


def test_a_run_may_be_named_like_a_file(gov):
    Path("orders.json").write_text("[]")
    with gov.run(id="orders.json"):
        (graph := gov.wrap(one_node(lambda state: {"value": 1}))).invoke({})

    assert gov.replay("orders.json", graph).output == {"value": 1}
    with pytest.raises(GovernorError, match=r"missing\.json cannot be read"):
        gov.replay("missing.json", graph)


def test_export_names_its_file_and_refuses_what_could_not_be_replayed(cli):
    for name, protocol in [("preview", {}), ("full", FULL)]:
        with Governor(protocol) as gov, gov.run(id=name):
            gov.wrap(one_node(lambda state: {})).invoke({})

    assert [cli("export", "full", "-f", "recording").code for _ in range(2)] == [0, 0]
    assert "capture: full" in cli("export", "preview", "-f", "recording").err
    assert "--no-content" in cli("export", "full", "-f", "recording", "--no-content").err
    assert list(Path().glob("run-*")) == [Path("run-full.recording.json")]
